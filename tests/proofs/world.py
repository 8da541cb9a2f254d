"""One run, through all of its continuations, with a note of everything that really happened."""

import collections
import contextlib
import functools
import itertools

import attrs
import trio

from trio_agent import AgentError, RunConflictError, RunEndedEvent
from trio_agent.testing import ScriptedClient, run_seeded
from trio_agent.testing._killing import task_tree

from . import guarantees
from .actors import AGENT, Boom, Start


@attrs.define(eq=False)
class Execution:
    """What was seen of one `run`, `continue_run` or stream."""

    before: object  # the run that was continued
    decisions: dict
    events: list = attrs.Factory(list)
    starts: list = attrs.Factory(list)
    run: object = None
    error: BaseException | None = None
    cancelled_at: float | None = None
    ended_at: float | None = None


class World:
    """It is the tools' `deps`. `options` are the agent's."""

    def __init__(self, model, store=None, **options):
        self.client = ScriptedClient(model, repeat=True)
        self.agent = attrs.evolve(AGENT, **options) if options else AGENT
        self.store = store
        self.limiter = trio.CapacityLimiter(1)
        self.tick = itertools.count().__next__
        self.run = None
        self.executions = []
        self.unchecked = []
        self.starts = []
        self.processes = []
        self.violations = []
        self.permits = collections.Counter()  # approvals and reruns, by key
        self.kept = {}  # the results that have been reported, by call id
        self.sent = 0
        self.time = 0

    def expect(self, truth, guarantee):
        """For use inside the run, where the engine would catch an `AssertionError`."""
        if not truth:
            self.violations.append(guarantee)

    def enter(self, input, context):
        call, steps = context.tool_call, context._host.site.parts.record.steps
        start = Start(
            input["key"], call.name, input["act"], context.run_id, context.step_index, call.id,
            self.tick(), self.clock.current_time(), len(steps) <= context.step_index,
        )  # fmt: skip
        guarantees.check_start(self, start)
        self.starts.append(start)
        self.executions[-1].starts.append(start)
        return start

    async def execute(self, how="run", listener="plain", cancel=None, **decisions):
        """Begin or continue the run. `cancel` is given the way to cancel it.

        `how` is "run" or "stream"; or, for a stream, what to do in place of cancelling its scope:
        "leave" it, or call its "cancel", "stop" or "send".
        """
        self.clock = trio.lowlevel.current_clock()
        self.executions.append(x := Execution(self.run, decisions))
        self.unchecked.append(x)
        given = guarantees.permits_in(self.run, decisions)
        self.permits += given

        def plain(event):
            x.events.append(event)
            if isinstance(event, RunEndedEvent):
                x.run = event.run
                guarantees.check_nothing_is_left(self)

        async def slow(event):
            await trio.sleep(0.0625)
            plain(event)

        options = {"client": self.client, "deps": self, "store": self.store, **decisions}
        rivals_options = options.copy()

        async def rival(event):
            if event.type == "run.resumed":
                with contextlib.suppress(RunConflictError):
                    await self.agent.continue_run(x.before, **rivals_options)
                    self.expect(False, "6: two continuations both won")
            plain(event)

        def broken(event):
            if event.type == "tool.preliminary_result":
                x.cancelled_at = trio.current_time() if x.cancelled_at is None else x.cancelled_at
                raise Boom("listener")

        listeners = {"plain": plain, "slow": slow, "rival": rival, "broken": broken}
        options["on_event"] = listeners.get(listener)
        if self.run is None:
            subject, run, stream = "go", self.agent.run, self.agent.stream
            options |= {"state": [], "run_id": f"run{len(self.executions)}"}
        else:
            subject, run, stream = self.run, self.agent.continue_run, self.agent.continue_stream

        def arm(fn):
            def cancel_now():
                if x.ended_at is None:
                    if how not in ("stop", "send") and x.cancelled_at is None:
                        x.cancelled_at = trio.current_time()
                    fn()

            if cancel is not None:
                cancel(cancel_now)

        tasks, opened = trio.lowlevel.current_statistics().tasks_living, None
        try:
            with trio.CancelScope() as scope:
                if how in ("run", "stream"):
                    arm(scope.cancel)
                if how == "run":
                    x.run = await run(subject, **options)
                else:
                    async with stream(subject, **options) as opened:
                        with trio.CancelScope() as reading:
                            if how == "send":
                                arm(functools.partial(self._send, opened))
                            elif how != "stream":
                                arm(reading.cancel if how == "leave" else getattr(opened, how))
                            x.run = await opened.result()
        except AgentError as error:
            x.error = error
            x.run = error.run if error.has_run else None
        finally:
            x.ended_at = trio.current_time()
            guarantees.check_nothing_is_left(self)
            self.expect(trio.lowlevel.current_statistics().tasks_living == tasks, "1: a task lives")
            with trio.CancelScope(shield=True, relative_deadline=60):
                await self._take_stock(x, opened)
            if x.run is None:
                self.permits -= given

    def _send(self, stream):
        with contextlib.suppress(RunConflictError):
            stream.send("and another thing")
            self.sent += 1

    async def _take_stock(self, x, stream):
        if stream is not None:
            events = []
            try:
                async for event in stream.events():
                    events.append(event)
            except AgentError as error:
                self.expect(error is x.error, "5: the stream's error was not raised")
            self.expect(x.events in ([], events), "9: the listener and the stream disagree")
            x.events, x.run = events, events[-1].run
        if x.run is not None:
            self.run = x.run
            if self.store is not None and not getattr(self.store, "refused", False):
                self.expect(await self.store.load(x.run.id) == x.run, "5: the store is behind")

    def step(self, fn, seed=0):
        """Run `fn` in a `trio.run` of its own, as a new process would, and check the guarantees."""

        async def watch(task, scope):
            await trio.sleep(80_000)
            self.expect(False, "1: the run hung")
            scope.cancel()
            for each in task_tree(task):
                drop_shields(each)

        async def main():
            trio.lowlevel.current_clock().jump(self.time)
            with trio.CancelScope() as scope:
                trio.lowlevel.spawn_system_task(watch, trio.lowlevel.current_task(), scope)
                await fn()
            self.time = trio.current_time()

        run_seeded(main, seed=seed * 1000 + len(self.executions))
        self.check()

    def check(self):
        assert not self.violations, self.violations
        while self.unchecked:
            guarantees.check_execution(self, self.unchecked.pop())

    def pending(self):
        return self.run.pause.pending_tool_calls if self.run and self.run.pause else ()

    def decide(self, choices):
        """A decision for each pending call: 0 is yes, 1 no, 2 an edit or an output, 3 none."""
        decisions = {
            "approvals": [], "reruns": [], "rejections": {}, "tool_outputs": {}, "edits": {},
        }  # fmt: skip
        for pending, choice in zip(self.pending(), itertools.cycle(choices)):
            id, input = pending.call.id, pending.call.input
            if choice == 1:
                decisions["rejections"][id] = "no"
            elif choice == 3:
                continue
            elif pending.kind == "approval" and choice == 2:
                decisions["edits"][id] = input | {"act": "return", "seconds": 0}
            elif pending.kind == "approval":
                decisions["approvals"].append(id)
            elif pending.kind == "interrupted" and choice == 0:
                decisions["reruns"].append(id)
            else:
                decisions["tool_outputs"][id] = {"of": input.get("key", "child")}
        for review in self.run.pause.reviews if self.run and self.run.pause else ():
            decisions["approvals"].append(review.id)
        return decisions if self.run else {}

    async def finish(self):
        """Guarantee 8: from wherever it is, the run can be brought to its answer."""
        agent = self.agent
        for _ in range(40):
            if self.run is not None and self.run.status == "completed":
                assert self.run.output == "sorted"
                said = sum(each.text == "and another thing" for each in self.run.messages)
                assert said == self.sent, "5: a message was lost"
                return
            # A tool that always fails would hold the run up for ever, unless the model is told.
            self.agent = attrs.evolve(agent, on_tool_error="return-to-model")
            await self.execute(**self.decide([2]))
            self.check()
        raise AssertionError(f"8: the run cannot be finished: {self.run}, {self.run.error}")


def drop_shields(task):
    """Let a cancellation reach the task through all of its shields."""
    status = task._cancel_status
    while status is not None:
        status._scope.shield = False
        status = status.parent
