"""A booking that waits for a ticket which never comes, and is undone after a restart.

It runs on the seeded clock, so the day of waiting takes no time.
"""

import tempfile

import trio

from trio_agent import ToolCall, ToolContext, ToolError, create_agent, tool
from trio_agent.stores import open_store
from trio_agent.testing import ScriptedClient, run_seeded

DAY = 86_400


async def release_seat(input: dict, result: dict, context: ToolContext) -> None:
    print("released", result["seat"])


async def refund(input: dict, result: str, context: ToolContext) -> None:
    print("refunded", input["cents"])


@tool(undo=release_seat)
async def hold_seat(flight: str) -> dict:
    print("held 4A")
    return {"seat": "4A", "cents": 12_000}


@tool(require_approval=True, undo=refund)
async def charge(cents: int, context: ToolContext) -> str:
    print("charged", cents, "with the key", context.idempotency_key)
    return "charged"


@tool(durable=True)
async def book(flight: str, context: ToolContext) -> str:
    """Book a seat on a flight."""
    held = await context.call(hold_seat, {"flight": flight})
    await context.call(charge, {"cents": held["cents"]})
    try:
        return await context.wait_for("ticket", timeout=DAY)
    except trio.TooSlowError:
        raise ToolError("The airline sent no ticket.") from None


agent = create_agent(id="travel", tools=[book])
client = ScriptedClient(
    ToolCall("1", "book", {"flight": "LH7"}), lambda request: request.messages[-1].text
)


async def main(url: str) -> None:
    async with open_store(url) as store:
        run = await agent.run("Book LH7.", client=client, store=store, run_id="trip-1")
        approvals = [pending.call.id for pending in run.pause.pending_tool_calls]
        run = await agent.continue_run(run, client=client, approvals=approvals, by="manager")
        print("the run is", run.status)

    await trio.sleep(DAY)  # the airline's webhook would call store.deliver("trip-1", "ticket", ...)

    async with open_store(url) as store:
        run = await agent.continue_run("trip-1", client=client, store=store)
        print("the model was told:", run.output)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        run_seeded(main, f"sqlite:///{folder}/runs.db")
