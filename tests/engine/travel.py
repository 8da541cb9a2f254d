"""A small travel agency whose effects go into a ledger, and ways to run and kill it."""

import contextlib

import trio

from trio_agent import (
    AgentError,
    ToolCall,
    ToolContext,
    ToolError,
    create_agent,
    define_tool,
    tool,
)
from trio_agent.stores import MemoryStore
from trio_agent.testing import ScriptedClient


def effect(name, seconds=0, *, fails=None, undo=True, undo_fails=False, **options):
    """A tool that writes its name in the ledger, which is `deps`. Its undo writes "-name"."""

    async def execute(input, context):
        await trio.sleep(seconds)
        if fails is not None:
            raise fails
        context.deps.append(name)
        return {"did": name, **input}

    async def reverse(input, result, context):
        await trio.sleep(0.25)
        if undo_fails:
            raise OSError("no way back")
        context.deps.append(f"-{result['did']}")

    return define_tool(id=name, execute=execute, undo=reverse if undo else None, **options)


SEAT, HOTEL, CAR = effect("seat"), effect("hotel"), effect("car")
EMAIL = effect("email", undo=False)
CHARGE = effect("charge", require_approval=True)
SLOW = effect("slow", 60)
SOLD_OUT = effect("sold_out", fails=ToolError("sold out"))
BROKEN = effect("broken", fails=OSError("disk"))


def durable(*steps, id="book", **options):
    """A durable tool that calls each tool of `steps`, and awaits `step(context)` for the rest."""

    async def body(context: ToolContext):
        return [
            await (context.call(step) if hasattr(step, "durable") else step(context))
            for step in steps
        ]

    return tool(body, id=id, durable=True, **options)


class Trip:
    """One run of an agent whose model calls each of `tools` once, and then repeats the results."""

    def __init__(self, *tools, store=None, **options):
        self.agent = create_agent(id="desk", tools=tools, **options)
        self.ledger, self.events, self.store = [], [], store
        self.calls = [ToolCall(f"c{n}", each.id) for n, each in enumerate(tools, 1)]
        self.client = ScriptedClient(self._reply, repeat=True)

    def _reply(self, request):
        results = [each.text for each in request.messages if each.role == "tool"]
        return " | ".join(results) if results else self.calls

    @property
    def options(self):
        return {
            "client": self.client,
            "deps": self.ledger,
            "store": self.store,
            "on_event": self.events.append,
        }

    def start(self, **options):
        return self.agent.run("go", run_id="r", **self.options | options)

    def stream(self, **options):
        return self.agent.stream("go", run_id="r", **self.options | options)

    def go_on(self, run="r", **options):
        return self.agent.continue_run(run, **self.options | options)


class Mortal(MemoryStore):
    """While it is `dead`, nothing that a run writes is kept, as after `kill -9`."""

    dead = False

    async def commit(self, commit):
        if self.dead:
            raise OSError("killed")
        await super().commit(commit)


async def kill(trip, awaitable, after):
    """Kill the run `after` some seconds, and wait for its lease to lapse. Needs `seeded_clock`."""

    async def run():
        with contextlib.suppress(AgentError):
            await awaitable

    async with trio.open_nursery() as nursery:
        nursery.start_soon(run)
        await trio.sleep(after)
        trip.store.dead, ledger = True, trip.ledger.copy()
        nursery.cancel_scope.cancel()
    trip.ledger[:], trip.store.dead = ledger, False  # a dead process cleans nothing up
    await trio.sleep(trip.store.lease)
