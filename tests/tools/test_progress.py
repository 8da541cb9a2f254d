import itertools

import pytest
import trio

from tests.scripts import failure, outcomes, run_calls, told
from trio_agent import (
    Final,
    Limits,
    SchemaValidationError,
    ToolFailedError,
    ToolTimeoutError,
    define_tool,
)


def make(execute, **options):
    return define_tool(id="t", execute=execute, **options)


async def test_progress_is_live_and_on_the_step(autojump_clock):
    live = []

    async def execute(input, context):
        phase = {"phase": "scan"}
        yield phase
        await trio.sleep(1)
        phase["phase"] = "embed"
        context.emit_progress(phase)
        await trio.sleep(1)
        yield Final({"indexed": 248})

    def on_event(event):
        if event.type in ("tool.preliminary_result", "tool.completed"):
            live.append((trio.current_time(), event.result))

    run = await run_calls(make(execute), on_event=on_event)
    assert live == [(0, {"phase": "scan"}), (1, {"phase": "embed"}), (2, {"indexed": 248})]
    assert run.steps[0].preliminary_results == {"c1": [{"phase": "scan"}, {"phase": "embed"}]}
    assert told(run) == ['{"indexed":248}']


async def test_a_plain_generator_reports_from_its_thread():
    def execute(input, context):
        yield 1
        context.emit_progress(2)
        yield Final("done")

    run = await run_calls(make(execute))
    assert (run.steps[0].preliminary_results, told(run)) == ({"c1": [1, 2]}, ["done"])


async def test_a_call_keeps_its_latest_progress_and_says_how_much_it_dropped():
    async def execute(input):
        for number in range(10):
            yield number
        yield Final(None)

    events = []
    limits = Limits(max_preliminary_results=3)
    run = await run_calls(make(execute), limits=limits, on_event=events.append)
    (result,) = run.steps[0].tool_results
    assert (result.preliminary_results, result.preliminary_results_dropped) == ([7, 8, 9], 7)
    assert sum(event.type == "tool.preliminary_result" for event in events) == 10


@pytest.mark.parametrize(("values", "said"), [([1], "yield Final"), ([Final(1)] * 2, "twice")])
async def test_a_generator_must_give_exactly_one_final(values, said):
    async def execute(input):
        for value in values:
            yield value

    await failure(run_calls(make(execute)), ToolFailedError, said)


async def test_a_generator_is_run_to_its_end_and_a_failure_there_counts():
    async def execute(input):
        yield Final("kept")
        raise OSError("commit failed")

    error = await failure(run_calls(make(execute)), ToolFailedError, "commit failed")
    assert error.run.steps[0].tool_results[0].result == "kept"


async def test_a_generator_may_yield_inside_its_own_scope_and_nursery(autojump_clock):
    async def execute(input):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.sleep, 1)
            with trio.move_on_after(2.5):
                for number in itertools.count():
                    yield number
                    await trio.sleep(1)
        yield Final("done")

    run = await run_calls(make(execute))
    assert (run.steps[0].preliminary_results, told(run)) == ({"c1": [0, 1, 2]}, ["done"])


async def test_invalid_progress_fails_the_call_even_inside_its_nursery():
    async def execute(input):
        async with trio.open_nursery():
            yield "five"

    events = []
    run = run_calls(make(execute, event_schema=int), on_event=events.append)
    assert (await failure(run, SchemaValidationError)).target == "tool_event"
    assert not any(event.type == "tool.preliminary_result" for event in events)


@pytest.mark.parametrize("kind", ["async", "plain"])
async def test_a_generator_that_never_awaits_can_still_time_out(kind):
    closed = []

    def plain(input):
        try:
            yield from itertools.count()
        finally:
            closed.append(kind)

    async def never_awaits(input):
        try:
            while True:
                yield 0
        finally:
            closed.append(kind)

    execute = plain if kind == "plain" else never_awaits
    error = await failure(run_calls(make(execute, timeout=0.05)), ToolTimeoutError)
    assert (closed, outcomes(error.run)) == ([kind], ["timed_out"])
