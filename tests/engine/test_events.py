import pytest
import trio

from tests.scripts import calls, failure, run_calls, sleeper, types
from trio_agent import RunEndedEvent, ToolCompletedEvent, create_agent
from trio_agent.testing import ScriptedClient


async def test_a_run_tells_its_story_in_numbered_frozen_events():
    events = []
    run = await run_calls(sleeper("t"), on_event=events.append)
    step = ["step.started", "model.requested", "model.completed"]
    assert types(events) == [
        "run.started", *step, "tool.started", "tool.completed", "step.completed",
        *step, "step.completed", "run.completed",
    ]  # fmt: skip
    assert [(e.seq, e.run_id, e.agent_id) for e in events] == [
        (seq, run.id, "agent") for seq in range(12)
    ]
    match events[5], events[-1]:
        case ToolCompletedEvent(tool_name="t", result="t"), RunEndedEvent(run=last):
            assert last is run
        case other:
            pytest.fail(repr(other))
    with pytest.raises(AttributeError):
        events[0].seq = 1


async def test_a_slow_handler_gets_one_event_at_a_time_and_times_no_tool_out(autojump_clock):
    log = []

    async def on_event(event):
        log.append(event.seq)
        await trio.sleep(10)
        log.append(event.seq)

    await run_calls(sleeper("t", 1, timeout=2), on_event=lambda event: on_event(event))
    assert log == sorted([*range(12)] * 2)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("at", range(11))
async def test_a_handler_that_raises_fails_the_run_and_is_not_called_again(
    autojump_clock, at, is_async
):
    seen = []

    def on_event(event):
        seen.append(event.seq)
        assert event.seq != at

    async def later(event):
        await trio.sleep(1)
        on_event(event)

    error = await failure(run_calls(sleeper("t", 1), on_event=later if is_async else on_event))
    assert (type(error.__cause__), error.run.status, seen[-1]) == (AssertionError, "failed", at)


async def test_a_handler_that_raises_on_the_last_event_is_logged(caplog):
    def on_event(event):
        assert event.type != "run.completed"

    assert (await run_calls(sleeper("t"), on_event=on_event)).status == "completed"
    assert "on_event raised" in caplog.text


@pytest.mark.parametrize(("pace", "ends"), [(0, 1), (1000, 6)])
async def test_after_a_cancellation_a_handler_is_shielded_for_five_seconds(
    autojump_clock, pace, ends
):
    seen = []

    async def on_event(event):
        seen.append(event.type)
        await trio.sleep(pace if event.type.startswith("tool") else 0)

    with trio.move_on_after(1):
        await run_calls(sleeper("t", 9), on_event=on_event)
    assert (seen[-1], trio.current_time()) == ("run.cancelled", ends)


async def test_a_cancelled_request_is_model_failed(autojump_clock):
    events = []
    with trio.move_on_after(1):
        client = ScriptedClient("late", latency=9)
        await create_agent(id="a").run("go", client=client, on_event=events.append)
    assert types(events)[-3:] == ["model.failed", "step.cancelled", "run.cancelled"]


async def test_a_continuation_takes_up_the_paused_step():
    events = []
    agent = create_agent(id="a", tools=[sleeper("t", require_approval=True)])
    client = ScriptedClient(calls("t"), "done")
    run = await agent.run("go", client=client)
    await agent.continue_run(run, client=client, approvals=["c1"], on_event=events.append)
    assert (events[0].type, events[0].previous_status) == ("run.resumed", "waiting_for_human")
    assert [(e.type, e.step_index) for e in events[1:5]] == [
        ("step.started", 0), ("tool.started", 0), ("tool.completed", 0), ("step.completed", 0),
    ]  # fmt: skip
