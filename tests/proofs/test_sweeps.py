"""Every kind of tool, pause, stream, store and hook, cancelled at every checkpoint.

After each cancellation the guarantees are checked, and the run is continued to its answer.
"""

import os
import re

import pytest
import trio

from trio_agent import GuardrailError, Review, define_tool
from trio_agent.stores import open_store
from trio_agent.testing import run_seeded, sweep_cancellation, sweep_tool

from .actors import ACTS, TOO_LONG, Do, FrailStore, Model
from .bookings import BOOKINGS, Booking
from .world import World

SEEDS = range(int(os.environ.get("TRIO_AGENT_SCHEDULES", 1)))


def without_times(run):
    """Most moments leave the same journal as the one before, but for its times and ids."""
    return re.sub(r'"(\w*at|elapsed|owner)":[^,}]*|\[\d{10}[.\d]*', "", run.to_json())


def sweep(*calls, how="run", listener="plain", failures=(), store=None, executions=1, **options):
    worlds, endings, finished = [], set(), set()

    async def scenario():
        worlds.append(world := World(Model([calls], failures), store and store(), **options))
        for _ in range(executions):
            if world.run is None or world.run.status != "completed":
                await world.execute(how, listener, **world.decide([0]))
                world.check()

    def check():
        world = worlds.pop()
        world.check()
        endings.add(world.run and world.run.status)
        if (journal := world.run and without_times(world.run)) not in finished:
            finished.add(journal)
            world.time = world.executions[-1].ended_at // 1 + 1
            world.step(world.finish)

    sweep_cancellation(scenario, check=check, seeds=SEEDS)
    assert "cancelled" in endings
    return endings


@pytest.mark.parametrize(
    "kind", ["task", "generator", "safe", "limited", "thread", "thread_generator", "process"]
)
def test_each_kind_of_tool(kind):
    assert "completed" in sweep(Do(kind), Do(kind, seconds=0), tool_concurrency=2)


@pytest.mark.slow
def test_an_isolated_tool():
    def no_child_is_left():
        assert children() == before

    def children():
        pids = filter(str.isdigit, os.listdir("/proc") if os.path.isdir("/proc") else ())
        return {pid for pid in pids if is_child(int(pid))}

    def is_child(pid):
        try:
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return False
        return True

    before = children()
    isolated = define_tool(id="t", execute=lambda input: 1, isolation="process")
    assert sweep_tool(isolated, check=no_child_is_left, seeds=SEEDS) > 10


@pytest.mark.parametrize("act", ACTS[1:])
def test_a_call_that_misbehaves_among_its_siblings(act):
    sweep(Do("task", seconds=2), Do("task", act), Do("task"), tool_concurrency=2)


@pytest.mark.parametrize("act", ["return", "swallow", "shield"])
@pytest.mark.parametrize("on_error", ["fail-run", "return-to-model"])
def test_a_timeout(act, on_error):
    sweep(Do("task", act, TOO_LONG), Do("task"), on_tool_error=on_error)


@pytest.mark.parametrize("kind", ["gated", "manual", "hitl"])
@pytest.mark.parametrize("store", [None, FrailStore])
def test_each_kind_of_pause_and_its_continuation(kind, store):
    endings = sweep(Do(kind), Do("task"), executions=2, store=store)
    assert "completed" in endings


def test_a_review_and_its_continuation():
    async def review(request):
        await trio.sleep(1)
        return Review("look") if request.step_index == 0 else None

    assert "completed" in sweep(Do("task"), executions=2, human_review=review)


@pytest.mark.parametrize(
    ("how", "listener"), [("stream", None), ("stream", "slow"), ("run", "slow")]
)
def test_streams_and_slow_listeners(how, listener):
    sweep(Do("generator"), Do("task"), how=how, listener=listener, tool_concurrency=2)


def test_a_continued_stream():
    assert "completed" in sweep(Do("gated"), how="stream", executions=2)


@pytest.mark.parametrize("failure", ["early", "late"])
@pytest.mark.parametrize("how", ["run", "stream"])
def test_a_request_that_fails(how, failure):
    sweep(Do("task"), how=how, failures=[failure])


def test_a_slow_store():
    sweep(Do("task"), Do("limited"), Do("task"), store=lambda: FrailStore(0.25), tool_concurrency=2)


@pytest.mark.slow
def test_sqlite(tmp_path):
    worlds, url = [], f"sqlite:///{tmp_path}/runs.db"

    async def scenario():
        worlds.append(world := World(Model([[Do("task")]])))
        async with open_store(url) as world.store:
            await world.execute()

    def check():
        async def finish():
            async with open_store(url) as world.store:
                await world.finish()
                await world.store.delete(world.run.id)

        (world := worlds.pop()).check()
        if world.executions:
            world.step(finish)

    assert sweep_cancellation(scenario, check=check, seeds=SEEDS) > 20


@pytest.mark.parametrize(
    "inner", [Do("generator"), Do("gated"), Do("task", "raise")], ids=lambda do: do.tool
)
@pytest.mark.parametrize("store", [None, FrailStore])
@pytest.mark.slow
def test_a_sub_agent(inner, store):
    sweep(Do("child", child=(inner,)), Do("task"), executions=2, store=store, tool_concurrency=2)


@pytest.mark.parametrize("failures", [[], ["late"]])
@pytest.mark.parametrize("store", [None, FrailStore])
def test_an_eager_turn(failures, store):
    calls = Do("safe", seconds=0), Do("safe"), Do("task")
    sweep(*calls, failures=failures, store=store, eager_tools=True, tool_concurrency=2)


@pytest.mark.parametrize("kind", ["input_guardrails", "parallel_guardrails", "output_guardrails"])
@pytest.mark.parametrize("how", ["run", "stream"])
def test_a_guardrail(kind, how):
    async def guard(text):
        await trio.sleep(0.75)
        if "forbidden" in text:
            raise GuardrailError(text)

    assert "completed" in sweep(Do("task"), how=how, **{kind: [guard]})


def test_middleware():
    async def around(*arguments):
        *given, call_next = arguments
        await trio.sleep(1)
        return await call_next(*given[: len(arguments) // 3 * 2])

    async def around_tool(input, context, call_next):
        await trio.lowlevel.checkpoint()
        return await call_next(input)

    hooks = {"run_middleware": around, "model_middleware": around, "tool_middleware": around_tool}
    assert "completed" in sweep(Do("task"), **hooks)


@pytest.mark.parametrize("name", BOOKINGS)
@pytest.mark.slow
def test_a_booking(name):
    bookings, seen = [], set()

    async def scenario():
        # A store doubles the checkpoints, so most bookings have one only in a longer search.
        bookings.append(booking := Booking(name, stored=len(SEEDS) > 1))
        await booking.go_to_the_end()

    async def finish(booking):
        await trio.sleep(300)  # a new `trio.run` begins at the same time as the last did
        await booking.check_store()
        await booking.go_to_the_end()

    def check():
        (booking := bookings.pop()).check()
        if booking.run is not None and (journal := without_times(booking.run)) not in seen:
            seen.add(journal)
            run_seeded(finish, booking)
            booking.check()

    assert sweep_cancellation(scenario, check=check, seeds=SEEDS) > 20
