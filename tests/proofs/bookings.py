"""Bookings that use durable tools, undos, waits, reviews and guardrails.

The sweeps cancel each one at every checkpoint, and `interrupting.py` sends it a SIGINT at every
line. Either way, `check` holds the run to the ledger of what its tools did.
"""

import functools

import trio

from tests.engine.travel import CAR, CHARGE, EMAIL, HOTEL, SEAT, SOLD_OUT, Trip, durable, effect
from trio_agent import Review, RunEndedEvent, ToolCall, create_agent
from trio_agent.stores import MemoryStore
from trio_agent.testing import ScriptedClient

from .guarantees import check_event_structure

UNDOABLE = ("seat", "hotel", "car", "charge", "visa")
CLERK = create_agent(id="clerk", instructions="clerk", tools=[HOTEL, CHARGE])


async def at_once(context):
    async with trio.open_nursery() as nursery:
        for tool in (durable(CAR, id="inner"), effect("visa", 1), CHARGE):
            nursery.start_soon(context.call, tool)


async def redact(text):
    await trio.sleep(0.25)
    return text.replace("4111", "****")


def hold_first_reply(request):
    return Review("look") if request.step_index == 0 else None


WAITS = (lambda context: context.sleep(100), lambda context: context.wait_for("ticket", 1000))
GUARDED = {"input_guardrails": [redact], "output_guardrails": [redact]}
# The durable tool's steps, what people do at a pause, and the options of the run.
BOOKINGS = {
    "undo": ((SEAT, EMAIL, HOTEL, SOLD_OUT), "agree", {}),
    "nested approval": ((SEAT, CHARGE), "agree", {"store": None}),
    "rejection": ((SEAT, CHARGE), "reject", {}),
    "store.cancel": ((SEAT, HOTEL, CHARGE), "cancel", {}),
    "parallel calls": ((SEAT, at_once), "agree", {}),
    "waits": ((SEAT, *WAITS), "agree", {}),
    "context.run": ((SEAT, lambda context: context.run(CLERK, "go"), SOLD_OUT), "agree", {}),
    "shutdown": ((SEAT, HOTEL), "agree", {"on_cancel": "suspend"}),
    "review": ((SEAT, CHARGE), "agree", {"human_review": hold_first_reply}),
    "guarded message": ((SEAT, CHARGE), "write", GUARDED),
}


class Booking:
    def __init__(self, name, stored=True):
        steps, self._people, options = BOOKINGS[name]
        store = MemoryStore() if stored or name in ("waits", "store.cancel") else None
        self._trip = trip = Trip(durable(*steps), on_tool_error="return-to-model")
        self._options = {"store": store, "client": ScriptedClient(_reply, repeat=True)}
        self._options |= {"deps": trip.ledger, **options}
        self._executions = []  # the events of each
        self.run = None

    async def go_to_the_end(self):
        for _ in range(8):
            if self.run is not None and self.run.status == "completed":
                return
            await self._go_on()
        raise AssertionError(f"8: the run cannot be finished: {self.run}")

    async def _go_on(self):
        def note(event):
            events.append(event)
            if isinstance(event, RunEndedEvent):
                self.run = event.run

        agent, decisions = self._trip.agent, {} if self.run is None else await self._decide()
        self._executions.append(events := [])
        if self.run is None:
            go = functools.partial(agent.run, "card 4111", run_id=f"r{len(self._executions)}")
        else:
            go = functools.partial(agent.continue_run, self.run, **decisions)
        await go(on_event=note, **self._options)

    async def _decide(self):
        run, store = self.run, self._options["store"]
        if run.pause is None:
            return {} if run.messages else {"human_input": "card 4111"}
        kinds = {each.call.id: each.kind for each in run.pause.pending_tool_calls}
        if "interrupted" in kinds.values():
            return {"rejections": list(kinds)}
        if "delivery" in kinds.values():
            await store.deliver(run.id, "ticket", 1)
            await trio.sleep(2000)  # the run wakes after its deadline, and the delivery still wins
        elif run.status == "waiting":
            await trio.sleep(101)
        elif self._people == "cancel":
            await store.cancel(run.id)
        elif self._people == "reject":
            return {"rejections": ["c1"]}
        else:
            message = {"human_input": "or card 4111 2"} if self._people == "write" else {}
            return {"approvals": [*kinds, *(each.id for each in run.pause.reviews)], **message}
        return {}

    def check(self, may_lose_a_result=False):
        """Ctrl-C can land between a tool's `return` and the engine's next line."""
        run, ledger = self.run, self._trip.ledger
        for events in filter(None, self._executions):
            check_event_structure(events, events[0].type == "run.started", events[-1].run)
        assert len(ledger) == len(set(ledger)), "6: something happened twice"
        undone = [each[1:] for each in ledger if each.startswith("-")]
        assert undone == [each for each in reversed(ledger) if each in undone], "undone in order"
        if run is None:
            assert not ledger, "9: something ran, with no last event"
            return
        assert "nothing was delivered" not in run.to_json(), "a delivery that was in time was lost"
        if "input_guardrails" in self._options:
            saved = run.to_json(requests=True)  # whose random ids may hold the digits alone
            assert "card 4111" not in saved, "what a guardrail removed was kept"
        if "on_cancel" in self._options and run.status == "cancelled":
            assert (run.stop_reason, undone) == ("shutdown", []), "a shutdown undid"
            return
        results = run.steps[0].tool_results if run.steps else ()
        if results and results[0].outcome == "completed":
            assert not undone, "a call that completed was undone"
        elif run.status in ("cancelled", "completed"):
            report = results[0].error if results else ""
            unknown = report.partition("May have happened:")[2] if may_lose_a_result else ""
            standing = [each for each in ledger if each in UNDOABLE and each not in undone]
            assert all(each in unknown for each in standing), f"{standing} was not undone"
            assert all(each in report for each in ledger if each[0] != "-"), "an effect is hidden"

    async def check_store(self):
        if self._options["store"] is not None and self.run is not None:
            assert await self._options["store"].load(self.run.id) == self.run, "the store is behind"


def _reply(request):
    if any(each.role == "tool" for each in request.messages):
        return "done"
    names = ("hotel", "charge") if request.instructions == "clerk" else ("book",)
    return [ToolCall(f"c{number}", name) for number, name in enumerate(names, 1)]
