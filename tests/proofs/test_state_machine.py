"""Random turns, failures, timeouts, cancellations, crashes, decisions and JSON round trips.

For a longer search, set TRIO_AGENT_CASES to the number of cases and TRIO_AGENT_SEED to a new seed.
"""

import functools
import json
import math
import os
import sys

import hypothesis
import pytest
import trio
from hypothesis import stateful, strategies as st

from trio_agent import Run, RunConflictError

from .actors import ACTS, TOO_LONG, Do, FrailStore, Model
from .world import World

KINDS = ("task", "task", "generator", "safe", "gated", "limited", "manual", "hitl")
# One draw for a whole call, since drawing is most of what a case costs.
PLAIN_CALLS = st.sampled_from(
    [
        Do(kind, act, seconds)
        for act in ("return", "return", "return", *ACTS)
        for seconds in (0, 1, 2, TOO_LONG)
        for kind in KINDS
    ]
    + [Do("mistaken"), Do("unknown")] * 8
)
CHILDREN = st.lists(PLAIN_CALLS, max_size=2).map(lambda calls: Do("child", child=tuple(calls)))
CALLS = st.integers(0, 7).flatmap(lambda number: CHILDREN if number == 7 else PLAIN_CALLS)
WAYS = st.sampled_from(
    [("run", "plain"), ("run", "plain"), ("run", "slow"), ("run", "rival"), ("stream", "broken")]
    + [(how, to) for how in ("stream", "cancel", "leave", "stop", "send") for to in (None, "slow")]
)
CHOICES = st.lists(st.integers(0, 3), min_size=1, max_size=3)


class After(trio.abc.Instrument):
    """Calls a function after a number of task steps."""

    def __init__(self, steps, fn):
        self.steps, self.fn = steps, fn
        trio.lowlevel.add_instrument(self)

    def after_task_step(self, task):
        self.steps -= 1
        if self.steps == 0:
            self.fn()


def unfinished(machine):
    return machine.world.run is None or machine.world.run.status != "completed"


class Runs(stateful.RuleBasedStateMachine):
    world = None

    @stateful.initialize(
        turns=st.lists(st.lists(CALLS, min_size=1, max_size=4), min_size=1, max_size=2),
        failures=st.lists(st.sampled_from([None, "early", "late", "fatal"]), max_size=3),
        latency=st.sampled_from([None, 0, 0.25]),
        concurrency=st.integers(1, 3),
        on_error=st.sampled_from(["fail-run", "return-to-model"]),
        oddity=st.sampled_from([None, None, "eager", "same ids"]),
        seed=st.integers(0, 99),
    )
    def begin(self, turns, failures, latency, concurrency, on_error, oddity, seed):
        self.seed = seed
        self.world = World(
            Model(turns, failures, same_ids=oddity == "same ids"),
            None if latency is None else FrailStore(latency),
            tool_concurrency=concurrency,
            on_tool_error=on_error,
            eager_tools=oddity == "eager",
        )

    def execute(self, way, choices, cancel=None):
        world = self.world
        if unfinished(self):
            execute = functools.partial(world.execute, *way, cancel, **world.decide(choices))
            world.step(execute, self.seed)

    @stateful.rule(way=WAYS, choices=CHOICES)
    def go_on(self, way, choices):
        self.execute(way, choices)

    @stateful.rule(way=WAYS, choices=CHOICES, steps=st.integers(1, 60))
    def go_on_and_cancel(self, way, choices, steps):
        self.execute(way, choices, functools.partial(After, steps))

    @stateful.precondition(lambda self: self.world.store)
    @stateful.rule(way=WAYS, choices=CHOICES, commits=st.integers(0, 8), killed=st.booleans())
    def lose_the_store(self, way, choices, commits, killed):
        """If `killed`, only what the store has is left, as after the death of the process."""
        world, store = self.world, self.world.store
        store.commits_left = commits
        self.execute(way, choices)
        store.commits_left = math.inf

        async def recover():
            await trio.sleep(store.lease)
            world.run, world.executions[-1].run = await store.load(world.run.id), None
            if world.run is None:
                return  # it was never saved, so nothing has run
            world.sent = sum(each.text == "and another thing" for each in world.run.messages)
            saved = {call.input.get("key") for call in _completed(world.run)}
            world.kept = {key: result for key, result in world.kept.items() if key in saved}

        if killed and store.refused and world.run is not None:
            world.step(recover)
        store.refused = False

    @stateful.precondition(lambda self: self.world.run)
    @stateful.rule()
    def go_through_json(self):
        run = self.world.run
        self.world.run = copy = Run.from_json(run.to_json())
        for name in ("status", "messages", "steps", "items", "pause", "usage", "state", "output"):
            assert getattr(copy, name) == getattr(run, name)

    @stateful.precondition(lambda self: self.world.pending())
    @stateful.rule(wrong=st.sampled_from(["approvals", "tool_outputs", "edits"]))
    def decide_wrongly(self, wrong):
        world = self.world
        first, *_, last = [*world.pending()] * 2
        decisions = {"rejections": [first.call.id] if first != last else []}
        decisions[wrong] = ["nobody"] if wrong == "approvals" else {last.call.id: {"of": 5}}
        if wrong == "tool_outputs" and last.call.name == "child":
            return  # a sub-agent may answer anything

        async def refused():
            with pytest.raises(ValueError):  # noqa: PT011
                await self.continue_run(world.run, **decisions)

        self.changes_nothing(refused)

    @stateful.precondition(lambda self: self.world.executions)
    @stateful.rule()
    def continue_a_stale_copy(self):
        last = self.world.executions[-1]

        async def refused():
            with pytest.raises(RunConflictError):
                await self.continue_run(last.before, **last.decisions)

        if last.before is not None and last.run is not None and self.has_moved_on(last.before):
            self.changes_nothing(refused)

    def has_moved_on(self, run):
        """It has not if the store refused the continuation's claim, since then nobody won."""
        if self.world.store is None:
            return True
        stored = self.world.store._runs.get(run.id)
        return bool(stored) and len(stored.entries) > len(json.loads(run.to_json())["journal"])

    def continue_run(self, run, **decisions):
        world = self.world
        return world.agent.continue_run(
            run, client=world.client, deps=world, store=world.store, **decisions
        )

    def changes_nothing(self, fn):
        world = self.world

        def facts():
            stored = world.store and [list(run.entries) for run in world.store._runs.values()]
            return len(world.starts), world.run.to_json(), stored

        before = facts()
        world.step(fn)
        assert facts() == before

    def teardown(self):
        if self.world is not None and sys.exc_info()[1] is None:
            self.world.step(self.world.finish, self.seed)


def _completed(run):
    for step in run.steps:
        done = {each.tool_call_id for each in step.tool_results if each.outcome == "completed"}
        yield from (call for call in step.tool_calls if call.id in done)


def test_the_guarantees_hold_whatever_happens():
    settings = hypothesis.settings(
        max_examples=int(os.environ.get("TRIO_AGENT_CASES", 200)),
        stateful_step_count=6,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
        report_multiple_bugs=False,
        phases=["generate"]
        if os.environ.get("TRIO_AGENT_NO_SHRINKING")
        else list(hypothesis.Phase),
    )
    seeded = hypothesis.seed(int(os.environ.get("TRIO_AGENT_SEED", 0)))(Runs)
    stateful.run_state_machine_as_test(seeded, settings=settings)
