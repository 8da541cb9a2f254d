"""A user's module, which the tests copy to the folder that the command runs in."""

from pathlib import Path

import trio

from trio_agent import Review, ToolContext, ToolError, create_agent, define_tool, tool


def record(line):
    with Path("done.txt").open("a") as file:
        file.write(line + "\n")


@tool(require_approval=True)
def refund(amount: int, note: str = ""):
    record(f"refund {amount}")
    return "refunded"


@tool
async def count(context: ToolContext):
    context.emit_progress("counting")
    context.update_state(lambda total: (total or 0) + 1)
    return context.state


@tool
async def hang(context: ToolContext):
    context.defer(record, "cleaned up")
    context.emit_progress("hanging")
    await trio.sleep_forever()


@tool
async def flood(context: ToolContext):
    for number in range(50):
        context.emit_progress(f"report {number}")


@tool
def echo(text: str, context: ToolContext, then: str = "return"):
    context.emit_progress(text)
    if then != "return":
        raise (ToolError if then == "refuse" else RuntimeError)(text)
    return text


@tool(undo=lambda _input, _result, _context: record("released"))
def hold():
    record("held")


@tool(durable=True)
async def book(context: ToolContext, nap: float | None = None, pay: bool = False):
    await context.call(hold, {})
    if pay:
        await context.call(refund, {"amount": 1})
    if nap is not None:
        await context.sleep(nap)
    return await context.wait_for("ticket")


weigh = define_tool(id="weigh", execute=False, output_schema=int)
agent = create_agent(id="shop", tools=[refund, count, hang, flood, echo, weigh, book])
boss = create_agent(id="boss", tools=[agent.as_tool()])
reviewed = create_agent(id="reviewed", tools=[count], human_review=lambda _: Review("Look first"))
