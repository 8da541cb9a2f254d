"""A five-step booking whose effects go to a file, for the tests that kill its process."""

import collections
import os
from pathlib import Path

import trio

from trio_agent import RunConflictError, ToolContext, ToolError, define_tool, tool
from trio_agent.stores import open_store

from .scenes import agent_with, calling

STEPS = "hold_seat", "hold_room", "charge", "issue_ticket", "send_mail"


def booking_agent(ledger):
    """The charge needs approval, the ticket comes by a webhook, and the last step fails."""

    async def effect(line):
        await trio.sleep(0.002)
        descriptor = os.open(ledger, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.write(descriptor, f"{line}\n".encode())
        os.close(descriptor)
        await trio.sleep(0.002)

    def step(name):
        async def do(input, context):
            if name == "send_mail":
                raise ToolError("the mail server refused")
            await effect(f"do {name}")

        async def undo(input, result, context):
            await effect(f"undo {name}")

        return define_tool(id=name, execute=do, undo=undo, require_approval=name == "charge")

    steps = [step(name) for name in STEPS]

    @tool(durable=True)
    async def book(context: ToolContext):
        for each in steps[:4]:
            await context.call(each, {})
        await context.wait_for("ticket")
        await context.call(steps[4], {})

    return agent_with(book)


async def carry_on(store, run_id, ledger):
    """Play the application, the approver and the webhook, from wherever the run stands."""
    agent, given = booking_agent(ledger), {"client": calling("book"), "store": store}
    while (run := await store.load(run_id)) is None or run.status != "completed":
        decisions = {"approvals": [], "rejections": []}
        for pending in run.pause.pending_tool_calls if run and run.pause else ():
            if pending.kind == "delivery":
                await store.deliver(run_id, "ticket")
            else:  # nobody knows whether an interrupted call happened, so it must not run again
                choice = "approvals" if pending.kind == "approval" else "rejections"
                decisions[choice].append(pending.call.id)
        try:
            if run is None:
                await agent.run("go", run_id=run_id, **given)
            else:
                await agent.continue_run(run, **given, **decisions)
        except RunConflictError:  # the lease of the killed process has not lapsed, or ours has
            await trio.sleep(0.05)
    return run


async def book_in_child(url, run_id, ledger, pipe):
    async with open_store(url, lease=0.3) as store:
        pipe.send("started")
        began = trio.current_time()
        await carry_on(store, run_id, ledger)
        return trio.current_time() - began


def check(run, ledger):
    """No effect happened twice, and each was undone or reported. Returns how many were reported."""
    path = Path(ledger)
    lines = path.read_text().splitlines() if path.exists() else []
    counts, unknown = collections.Counter(lines), 0
    [told] = [message.text for message in run.messages if message.role == "tool"]
    may_have_happened = told.partition("May have happened: ")[2].partition(".")[0]
    for name in STEPS:
        done, undone = counts[f"do {name}"], counts[f"undo {name}"]
        assert done <= 1, lines
        assert done or not undone, lines
        if done and not undone:
            assert name in may_have_happened, (lines, told)
            unknown += 1
    return unknown
