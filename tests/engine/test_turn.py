import traceback

import pytest
import trio
import trio.testing

from tests.scripts import calls, failure, outcomes, pending, run_calls, sleeper, told, types
from trio_agent import (
    ModelResponse,
    ToolCancelled,
    ToolError,
    ToolFailedError,
    create_agent,
    define_tool,
)
from trio_agent.stores import MemoryStore
from trio_agent.testing import ScriptedClient


@pytest.mark.parametrize(("concurrency", "took"), [(1, 6), (2, 3), (3, 3)])
async def test_results_keep_call_order_while_calls_overlap(autojump_clock, concurrency, took):
    tools = sleeper("a", 3), sleeper("b", 1), sleeper("c", 2)
    run = await run_calls(*tools, tool_concurrency=concurrency)
    assert (told(run), trio.current_time()) == (["a", "b", "c"], took)


@pytest.mark.parametrize("stored", [False, True])
async def test_calls_start_in_call_order_whatever_trio_does(autojump_clock, stored):
    for _ in range(20):
        log = []
        tools = [sleeper(f"t{n}", 1, log=log) for n in range(9)]
        await create_agent(id="a", tools=tools, tool_concurrency=4).run(
            "go",
            client=ScriptedClient(calls(*[tool.id for tool in tools]), "done"),
            store=MemoryStore() if stored else None,
        )
        assert [line for line in log if "started" in line] == [f"t{n} started" for n in range(9)]


async def test_events_come_in_the_order_of_finishing_and_results_in_call_order(autojump_clock):
    events = []
    tools = [sleeper("slow", 2), sleeper("fast", 1), sleeper("gated", require_approval=True)]
    agent = create_agent(id="a", tools=tools, tool_concurrency=3)
    client = ScriptedClient(calls("slow", "fast", "gated"), "done")
    run = await agent.run("go", client=client, on_event=events.append)
    run = await agent.continue_run(run, client=client, rejections={"c3": "no"})
    assert [e.tool_name for e in events if e.type == "tool.completed"] == ["fast", "slow"]
    assert told(run) == ["slow", "fast", "The call was rejected: no"]


def a_b_c(log):
    return sleeper("a", 1), sleeper("b", 2, KeyError("b")), sleeper("c", 9, log=log)


async def test_a_failure_cancels_its_siblings_and_keeps_what_had_finished(autojump_clock):
    log = []
    error = await failure(run_calls(*a_b_c(log), tool_concurrency=3), ToolFailedError, "'b'")
    assert isinstance(error.__cause__, KeyError)
    assert (trio.current_time(), log) == (2, ["c started", "c cleaned up"])
    assert (outcomes(error.run), told(error.run)) == (["completed", "failed", "cancelled"], ["a"])


async def test_under_return_to_model_the_model_gets_all_three(autojump_clock):
    run = await run_calls(*a_b_c([]), tool_concurrency=3, on_tool_error="return-to-model")
    assert told(run) == ["a", "KeyError: 'b'", "c"]
    assert [m.is_error for m in run.messages[2:5]] == [False, True, False]


async def test_a_tools_on_error_overrides_the_agents():
    strict = sleeper("t", 0, OSError(), on_error="fail-run")
    await failure(run_calls(strict, on_tool_error="return-to-model"), ToolFailedError)


async def test_tool_error_always_goes_to_the_model_even_from_a_nursery():
    async def execute(input):
        async with trio.open_nursery():
            raise ToolError("no such ticket")

    assert told(await run_calls(define_tool(id="t", execute=execute))) == ["no such ticket"]


@pytest.mark.parametrize("limiter", [None, trio.CapacityLimiter(1)])
async def test_no_queued_call_starts_after_a_failure_and_it_runs_on_continuing(limiter):
    for _ in range(30):
        log = []
        tools = [
            sleeper("bad", 0, OSError(), limiter=limiter),
            sleeper("next", 0, None, log, limiter=limiter),
        ]
        agent = create_agent(id="a", tools=tools, tool_concurrency=2 if limiter else 1)
        client = ScriptedClient(calls("bad", "next"))
        error = await failure(agent.run("go", client=client))
        assert log == []
        run = await agent.continue_run(error.run, client=client)
        # One at a time, it does not overtake the interrupted call.
        assert (told(run), pending(run)) == (["next"] if limiter else [], [("c1", "interrupted")])
        run = await agent.continue_run(run, client=ScriptedClient("done"), rejections=["c1"])
        assert told(run)[1] == "next"


async def test_further_failures_are_on_the_first_in_call_order(autojump_clock):
    def fails_in_cleanup(id, seconds):
        async def execute(input, context):
            with trio.CancelScope(shield=True):
                await trio.sleep(seconds)
            raise OSError(f"{id} after {context.signal.reason}")

        return define_tool(id=id, execute=execute)

    tools = fails_in_cleanup("a", 3), sleeper("b", 1, KeyError()), fails_in_cleanup("c", 2)
    error = await failure(run_calls(*tools, tool_concurrency=3), ToolFailedError)
    assert [each.tool_name for each in (error, *error.others)] == ["b", "a", "c"]
    assert "c after sibling_failed" in "".join(traceback.format_exception(error))


async def test_shielded_work_that_finishes_is_kept_as_completed(autojump_clock):
    async def pay(input):
        with trio.CancelScope(shield=True):
            await trio.sleep(5)
        return "paid"

    tools = define_tool(id="pay", execute=pay), sleeper("bad", 1, OSError())
    error = await failure(run_calls(*tools, tool_concurrency=2))
    assert (trio.current_time(), told(error.run)) == (5, ["paid"])


async def test_a_tool_that_gives_up_on_seeing_the_signal_has_not_completed(autojump_clock):
    async def search(input, context):
        with trio.CancelScope(shield=True):
            await context.signal.wait()
        return "half of it"

    tools = define_tool(id="search", execute=search), sleeper("bad", 1, OSError())
    run = (await failure(run_calls(*tools, tool_concurrency=2))).run
    assert (outcomes(run), told(run)) == (["cancelled", "failed"], [])
    assert run.steps[0].tool_results[0].result == "half of it"


async def test_a_cancelled_run_has_cleaned_up_when_it_ends(autojump_clock):
    log, events = [], []
    with trio.move_on_after(1) as scope:
        await run_calls(sleeper("t", 9, log=log), on_event=events.append)
    assert scope.cancelled_caught
    assert log == ["t started", "t cleaned up"]
    assert types(events)[-3:] == ["tool.cancelled", "step.cancelled", "run.cancelled"]


async def test_a_real_error_wins_over_a_cancellation(autojump_clock):
    async def execute(input):
        try:
            await trio.sleep_forever()
        finally:
            raise OSError

    with trio.move_on_after(1):
        error = await failure(run_calls(define_tool(id="t", execute=execute)), ToolFailedError)
    assert error.run.status == "failed"


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
async def test_an_interrupt_in_a_tool_passes_bare_after_cleanup(autojump_clock, kind):
    log, events = [], []
    tools = sleeper("a", 1, kind()), sleeper("b", 9, log=log)
    await failure(run_calls(*tools, tool_concurrency=2, on_event=events.append), kind)
    assert (log[-1], events[-1].type) == ("b cleaned up", "run.cancelled")


async def test_run_is_a_checkpoint_even_if_the_client_is_not():
    class Instant:
        async def generate(self, request, sink):
            return ModelResponse("hi")

    with trio.testing.assert_checkpoints():
        await create_agent(id="a").run("go", client=Instant())


async def test_tool_errors_from_several_child_tasks_all_go_to_the_model():
    async def refuse(text):
        raise ToolError(text)

    async def fan_out(input):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(refuse, "a")
            nursery.start_soon(refuse, "b")

    assert told(await run_calls(define_tool(id="t", execute=fan_out))) in (["a; b"], ["b; a"])


async def test_an_interrupt_outranks_an_earlier_error_and_mentions_it(autojump_clock):
    async def interrupted_in_cleanup(input):
        try:
            await trio.sleep_forever()
        finally:
            raise KeyboardInterrupt

    tools = define_tool(id="a", execute=interrupted_in_cleanup), sleeper("b", 1, OSError("disk"))
    interrupt = await failure(run_calls(*tools, tool_concurrency=2), KeyboardInterrupt)
    assert "disk" in interrupt.__notes__[0]


async def test_a_tool_cannot_end_its_call_by_raising_tool_cancelled_itself():
    await failure(run_calls(sleeper("t", 0, ToolCancelled())), ToolFailedError, "not by the signal")


@pytest.mark.parametrize("plain", [False, True])
async def test_a_call_that_was_given_its_slot_does_not_start_after_a_failure(plain):
    async def attempt(ticks):
        events = []

        async def fail(input):
            for _ in range(ticks):
                await trio.lowlevel.checkpoint()
            events.append("failed")
            raise KeyError

        async def note_start(input, context, call_next):
            events.append(context.tool_call.name)
            return await call_next(input)

        last = define_tool(id="last", execute=lambda input: 1) if plain else sleeper("last")
        tools = sleeper("quick"), define_tool(id="bad", execute=fail), last
        await failure(run_calls(*tools, tool_concurrency=2, tool_middleware=note_start))
        return events[-1]

    assert {await attempt(ticks) for ticks in range(8) for _ in range(20)} == {"failed"}


async def test_an_error_that_a_tool_raises_on_seeing_its_signal_is_no_answer(autojump_clock):
    async def gives_up(input, context):
        try:
            await trio.sleep_forever()
        finally:
            raise ToolError(f"stopped: {context.signal.reason}")

    tools = define_tool(id="t", execute=gives_up), sleeper("bad", 1, KeyError())
    error = await failure(run_calls(*tools, tool_concurrency=2), ToolFailedError, "'bad'")
    assert (outcomes(error.run), told(error.run), error.others) == (["cancelled", "failed"], [], ())


async def test_runs_of_different_concurrency_side_by_side_each_keep_their_own(
    autojump_clock,
):
    took = {}

    async def timed(number):
        began, concurrency = trio.current_time(), (1, 2, 3, 6)[number % 4]
        run = await run_calls(*[sleeper("t", 1, number)] * 6, tool_concurrency=concurrency)
        took[number] = (trio.current_time() - began) * concurrency, told(run)

    async def cancelled():
        with trio.move_on_after(1.5):
            await run_calls(*[sleeper("t", 1)] * 6, tool_concurrency=2)

    for wave in (range(100), range(100, 200)):
        async with trio.open_nursery() as nursery:
            for number in wave:
                nursery.start_soon(timed, number)
                nursery.start_soon(cancelled)
    assert took == {number: (6, [str(number)] * 6) for number in range(200)}


async def test_a_cancellation_while_many_calls_are_checked_keeps_the_reply_and_starts_none():
    def cancel(input):
        scope.cancel()
        return input

    log, events = [], []
    checked = sleeper("t", log=log, input_schema=cancel)
    with trio.CancelScope() as scope:
        await run_calls(*[checked] * 100, on_event=events.append)
    run = events[-1].run
    assert (run.status, len(run.steps[0].tool_calls), log) == ("cancelled", 100, [])
    agent = create_agent(id="agent", tools=[checked])
    assert told(await agent.continue_run(run, client=ScriptedClient("done"))) == ["t"] * 100


async def test_a_handlers_error_wins_over_the_cancellation_that_follows_it():
    def handler(event):
        if event.type == "tool.started":
            scope.cancel()
            raise KeyError("handler")

    with trio.CancelScope() as scope:
        error = await failure(run_calls(sleeper("t", 9), on_event=handler), match="handler")
    assert error.run.status == "failed"
