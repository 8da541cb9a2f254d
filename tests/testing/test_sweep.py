import inspect
import threading
import time
from functools import partial

import pytest
import trio

from trio_agent import (
    Final,
    SchemaValidationError,
    ToolContext,
    ToolError,
    ToolFailedError,
    create_agent,
    define_tool,
    tool,
)
from trio_agent.stores import MemoryStore
from trio_agent.testing import ScriptedClient, call_tool, sweep_cancellation, sweep_tool


def marked(fn):
    """The place of the line of `fn` that has the comment."""
    lines, first = inspect.getsourcelines(fn)
    [offset] = [number for number, line in enumerate(lines) if "# here" in line]
    return f"{__file__}:{first + offset},"


def first_place(caught):
    return str(caught.value).splitlines()[1].split()[1]


def test_the_scenario_is_cancelled_at_every_await_and_checked_after_each_run():
    reached, checked = [], []

    async def scenario():
        reached.append(0)
        for wait in (trio.Lock().acquire, trio.lowlevel.checkpoint, partial(trio.sleep, 3600)):
            await wait()
            reached[-1] += 1

    runs = sweep_cancellation(scenario, check=lambda: checked.append(reached[-1]))
    assert set(checked) == {0, 1, 2, 3}
    assert runs == len(checked) == len(reached)


@pytest.mark.parametrize("kind", ["scenario", "task", "tool", "generator"])
def test_a_failure_names_the_await_that_was_cancelled(kind):
    held = []

    async def leaky():
        await trio.sleep(1)
        held.append(1)
        await trio.sleep(1)  # here
        held.pop()
        await trio.sleep(1)

    async def leaky_generator(input):
        yield "progress"
        held.append(1)
        await trio.sleep(1)  # here
        held.pop()
        yield Final(1)

    async def in_a_task():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(leaky)

    scenario = {
        "scenario": leaky,
        "task": in_a_task,
        "tool": lambda: call_tool(tool(leaky)),
        "generator": lambda: call_tool(define_tool(id="t", execute=leaky_generator)),
    }[kind]
    with pytest.raises(AssertionError, match=r"returned False\n.*seeds=\[0\]") as caught:
        sweep_cancellation(scenario, check=lambda: not held)
    assert first_place(caught) == marked(leaky_generator if kind == "generator" else leaky)


def test_a_cancellation_that_is_put_off_is_named_where_it_is_raised():
    async def scenario():
        scenario.lock = lock = trio.Lock()
        await lock.acquire()
        await trio.lowlevel.checkpoint()  # here
        lock.release()

    def check():
        if scenario.lock.locked():
            pytest.fail("locked")

    with pytest.raises(AssertionError, match="Failed: locked") as caught:
        sweep_cancellation(scenario, check=check)
    assert first_place(caught) == marked(scenario)


def test_several_schedules_are_tried():
    orders, order = set(), []

    async def note(name):
        order.append(name)

    async def scenario():
        order.clear()
        async with trio.open_nursery() as nursery:
            for name in "abcd":
                nursery.start_soon(note, name)

    sweep_cancellation(scenario, check=lambda: orders.add(tuple(order)))
    assert len(orders) == 3


def test_a_scenario_with_threads_is_swept_without_a_false_timeout():
    reached = set()

    async def scenario():
        reached.add("before")
        with trio.fail_after(600):
            await trio.to_thread.run_sync(time.sleep, 0.002)
            reached.add("between")
            await call_tool(define_tool(id="t", execute=lambda _: time.sleep(0.002), timeout=600))
        reached.add("after")

    assert sweep_cancellation(scenario, seeds=[0], patience=0.001) > 5
    assert len(reached) == 3


def test_a_leak_in_a_thread_is_not_blamed_on_the_beginning():
    held = []

    def leaky(input, context):
        held.append(1)
        context.signal.on_cancel((cancelled := threading.Event()).set)
        if checked and cancelled.wait(60):
            return
        held.pop()

    checked = []
    with pytest.raises(AssertionError, match="in a tool's thread"):
        sweep_tool(define_tool(id="t", execute=leaky), check=lambda: checked.append(1) or not held)


def test_the_runs_of_a_sweep_can_share_a_store():
    store, client = MemoryStore(), ScriptedClient("done", repeat=True)
    sweep_cancellation(lambda: create_agent(id="a").run("hi", client=client, store=store))
    assert {run.status for run in trio.run(store.list)} == {"completed", "cancelled"}


def test_a_scenario_with_no_checkpoint_is_still_checked():
    async def scenario():
        pass

    with pytest.raises(AssertionError, match="not cancelled"):
        sweep_cancellation(scenario, check=lambda: False)
    assert sweep_cancellation(scenario, seeds=[0]) == 3


def test_a_scenario_that_fails_by_itself_raises_its_own_error():
    async def scenario():
        await trio.sleep(1)
        raise KeyError

    with pytest.raises(KeyError) as caught:
        sweep_cancellation(scenario)
    assert "by itself" in caught.value.__notes__[0]


def test_an_error_in_cleanup_is_a_failure():
    async def scenario():
        try:
            await trio.sleep(1)  # here
            opened = True
        finally:
            assert opened

    with pytest.raises(AssertionError, match="raised UnboundLocalError") as caught:
        sweep_cancellation(scenario)
    assert first_place(caught) == marked(scenario)


def test_a_scenario_that_waits_for_ever_is_swept_up_to_that_wait():
    ended = []

    async def scenario():
        try:
            await trio.sleep(1)
            await trio.sleep_forever()
        finally:
            ended.append(trio.current_time())

    sweep_cancellation(scenario, seeds=[0], patience=0.01)
    assert set(ended) == {0, 1}


def test_a_shield_that_never_ends_is_reported_instead_of_hanging():
    async def scenario():
        with trio.CancelScope(shield=True):
            await trio.sleep_forever()  # here

    with pytest.raises(AssertionError, match="hung") as caught:
        sweep_cancellation(scenario, patience=0.01)
    assert marked(scenario) in str(caught.value).partition("hung")[2]


def test_a_scenario_without_an_end_is_refused():
    async def scenario():
        while True:  # noqa: ASYNC110
            await trio.sleep(1)

    with pytest.raises(ValueError, match="max_checkpoints"):
        sweep_cancellation(scenario)


async def test_a_sweep_that_could_not_check_anything_is_refused():
    with pytest.raises(TypeError, match="plain function"):
        sweep_cancellation(trio.lowlevel.checkpoint, check=trio.lowlevel.checkpoint)
    with pytest.raises(ValueError, match="seeds"):
        sweep_cancellation(trio.lowlevel.checkpoint, seeds=[])
    with pytest.raises(RuntimeError, match="not async"):
        sweep_cancellation(trio.lowlevel.checkpoint)


def test_one_tool_can_be_swept_alone():
    async def book(deferring: bool, context: ToolContext):
        context.deps.append("seat")
        if deferring:
            context.defer(context.deps.pop)
        await trio.sleep(1)  # here
        if not deferring:
            context.deps.pop()

    held = []
    assert sweep_tool(tool(book), {"deferring": True}, deps=held, check=lambda: not held) > 3
    with pytest.raises(AssertionError) as caught:
        sweep_tool(tool(book), {"deferring": False}, deps=held, check=lambda: not held)
    assert first_place(caught) == marked(book)


@tool(require_approval=True)
async def divide(by: int, context: ToolContext):
    if by < 0:
        raise ToolError("too low")
    context.emit_progress("dividing")
    context.set_state(context.state + 1)
    return context.deps // by


async def test_a_tool_called_alone_has_a_real_context():
    called = await call_tool(divide, {"by": 2}, deps=10, state=1)
    assert (called.result, called.preliminary_results, called.state) == (5, ["dividing"], 2)


async def test_a_tool_called_alone_fails_as_it_would_in_a_run():
    assert (await call_tool(divide, {"by": -1})).error == "too low"
    with pytest.raises(SchemaValidationError):
        await call_tool(divide, {"by": "2"})
    with pytest.raises(ToolFailedError, match="ZeroDivisionError"):
        await call_tool(divide, {"by": 0}, deps=1, state=0)
    with pytest.raises(ValueError, match="paused"):
        await call_tool(define_tool(id="manual", execute=False))


@tool(require_approval=True, undo=lambda input, result, context: context.deps.clear())
async def hold(context: ToolContext):
    context.deps.append("seat")


@tool(durable=True)
async def book(context: ToolContext):
    await context.call(hold)
    await context.sleep(86_400)
    try:
        ticket = await context.wait_for("ticket", timeout=60)
    except trio.TooSlowError:
        ticket = "late"
    context.deps.append(ticket)
    return trio.current_time()


@pytest.mark.parametrize(
    ("deliveries", "ticket", "time"), [({"ticket": 7}, 7, 0), ({}, "late", 60)]
)
async def test_a_durable_tool_called_alone_is_approved_and_waited_for(
    deliveries, ticket, time, virtual_clock
):
    called = await call_tool(book, deps=(held := []), deliveries=deliveries)
    assert (called.result, held) == (pytest.approx(86_400 + time), ["seat", ticket])


def test_a_durable_tool_that_is_cancelled_while_paused_is_undone():
    held, endings = [], set()

    def check():
        endings.add(tuple(held))
        held.clear()

    sweep_tool(book, deps=held, check=check, deliveries={"ticket": 7}, seeds=[0])
    assert endings == {(), ("seat", 7)}
