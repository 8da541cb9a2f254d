"""The desk's agent. Its `deps` are the customer's `Account`, so it can reach no other orders."""

from collections.abc import AsyncIterator
from typing import Any

import trio
from shop import Account

from trio_agent import Final, ToolContext, ToolError, create_agent, tool


@tool(read_only=True, timeout=30)
async def look_up_order(order: str, context: ToolContext[Account]) -> AsyncIterator[object]:
    """Find an order, and ask the carrier where it is."""
    found = await trio.to_thread.run_sync(context.deps.find, order)
    for number, doing in enumerate(["Finding the order", "Asking the carrier", "Reading scans"]):
        yield {"doing": doing, "fraction": (number + 1) / 4}
        await trio.sleep(0.4)
    yield Final(found)


@tool(read_only=True, timeout=30)
def price_refund(order: str, context: ToolContext[Account]) -> dict[str, Any]:
    """Say what a refund would pay, if the order can be refunded."""
    found = context.deps.find(order)
    if found["status"] == "refunded":
        raise ToolError(f"Order {order} has already been refunded.")
    return {"order": order, "item": found["item"], "dollars": found["dollars"]}


@tool(require_approval=True, idempotent=True, timeout=30)
def pay_refund(order: str, item: str, dollars: int, context: ToolContext[Account]) -> None:
    """Pay a refund. The manager is shown this input, and the approval covers exactly that."""
    context.deps.refund(order, context.idempotency_key)  # the same key again after a crash


def explain(refusal: ToolError) -> str:
    """A manager always gives a reason, so a rejection without one is the customer's own."""
    if (why := str(refusal)) == "The call was rejected.":
        return "The request was withdrawn."
    return why.removeprefix("The call was rejected: ")


@tool(durable=True)
async def refund(order: str, context: ToolContext[Account]) -> dict[str, Any]:
    """Refund an order in full. A manager must approve, and the customer may withdraw."""
    try:
        # The amount comes from the shop. The model can neither choose it nor call `pay_refund`.
        price = await context.call(price_refund, {"order": order})
        await context.call(pay_refund, price)
    except ToolError as refusal:
        return {"refunded": False, "why": explain(refusal)}
    return {"refunded": True, "dollars": price["dollars"]}


agent = create_agent(
    id="support-desk",
    instructions="You work at a kitchen shop's support desk. Look an order up before a refund.",
    tools=[look_up_order, refund],
    tool_concurrency=1,  # so that a chat has one refund at a time in the manager's queue
    on_tool_error="return-to-model",
    hide_tool_errors=True,
)
