"""The guarantees, as checks of the engine's account against what its tools saw.

Each message begins with the number of the guarantee in docs/guarantees.md.
"""

import collections
import json

from trio_agent import (
    AgentError,
    ModelError,
    RunEndedEvent,
    SchemaValidationError,
    StoreError,
    ToolFailedError,
    ToolTimeoutError,
)

from .actors import CHILD, REAL, TIMEOUT, TOO_LONG, FrailStore

FAILS = ("raise", "invalid", "bad progress", "bad cleanup")


def permits_in(run, decisions):
    pending = run.pause.pending_tool_calls if run and run.pause else ()
    ids = [id for name in ("approvals", "edits", "reruns") for id in decisions.get(name, ())]
    return collections.Counter(
        each.call.input.get("key") for each in pending if each.call.id in ids
    )


def check_nothing_is_left(world):
    world.expect(all(each.cleaned is not None for each in world.starts), "1: a call lives")
    world.expect(all(each.returncode is not None for each in world.processes), "1: a process lives")
    world.expect(not world.limiter.borrowed_tokens, "1: a limiter is held")


def check_start(world, start):
    """What must hold as a tool is entered."""
    expect, in_child = world.expect, "/" in start.run_id
    agent = CHILD if in_child else world.agent
    turn = [
        each
        for each in world.executions[-1].starts
        if (each.run_id, each.step) == (start.run_id, start.step) and not each.early
    ]
    live = [each for each in world.starts if each.cleaned is None]
    slots = sum(each.run_id == start.run_id for each in live)
    if not agent.eager_tools:  # the calls of a reply that failed may still be cleaning up
        expect(slots < agent.tool_concurrency, "4: over tool_concurrency")
    if start.tool == "limited":
        expect(all(each.tool != "limited" for each in live), "4: over the limiter")
    elif "thread" not in start.tool and not start.early:
        expect(all(each.key < start.key for each in turn), "4: started out of order")
    if agent.on_tool_error == "fail-run" and len(turn) >= agent.tool_concurrency:
        expect(all(each.failed is None for each in turn), "5: started after a failure")

    if start.tool != "safe":
        allowed = world.permits[start.key] + (start.tool != "gated")
        expect(sum(each.key == start.key for each in world.starts) < allowed, "6: ran again")
    expect(start.key not in world.kept, "6: ran after it had completed")
    if isinstance(world.store, FrailStore) and not (start.tool == "safe" and agent.eager_tools):
        entries = world.store._runs[start.run_id.partition("/")[0]].entries
        mark = b'"call_started","call_id":%b' % json.dumps(start.call_id).encode()
        expect(any(mark in entry for entry in entries), "6: ran before its start was saved")


def check_execution(world, x):
    check_requests(world.client.requests)
    world.client.requests.clear()
    check_time(world, x)
    if x.error is not None:
        check_error(world, x)
    if x.events:
        check_events(x)
    if x.run is not None:
        check_results(world, x)
    elif x.error is not None:
        assert not x.starts, "6: something ran, though the run could not begin"


def check_requests(requests):
    # `ScriptedClient` has checked the rest of guarantee 7, and `check_error` would see its refusal.
    for request in requests:
        asked = [call for message in request.messages for call in message.tool_calls]
        results = [message for message in request.messages if message.role == "tool"]
        assert [each.id for each in asked] == [each.tool_call_id for each in results], "4, 7"
        for call, result in zip(asked, results, strict=True):
            if not result.is_error and call.name != "child":
                assert json.loads(result.text) == {"of": call.input["key"]}, "3: wrong result"


def check_time(world, x):
    if world.run and any(call.name in REAL for step in world.run.steps for call in step.tool_calls):
        return
    if world.store is not None and not isinstance(world.store, FrailStore):
        return
    assert (x.ended_at * 16).is_integer(), "10: a wait was not on Trio's clock"
    for start in x.starts:
        took = start.ended_at - start.began_at
        if start.act != "shield":
            assert took <= TIMEOUT, "2: ran past its timeout"
        if start.reason == "timeout":
            assert took >= TIMEOUT, "2: timed out early"
        assert start.reason or took < TIMEOUT, "2: no signal at the timeout"
        if x.cancelled_at is not None and start.act != "shield":
            assert start.ended_at <= x.cancelled_at, "1: worked on after its cancellation"
        if x.cancelled_at is not None and x.cancelled_at < start.began_at + TIMEOUT:
            assert start.reason != "timeout", "2: the first cause did not fix the reason"
    if x.cancelled_at is not None:
        assert x.ended_at - x.cancelled_at <= TOO_LONG + 6, "1: slow to end"


def errors_of(x):
    return [] if x.error is None else [x.error, *x.error.others]


def check_error(world, x):
    for error in errors_of(x):
        while isinstance(error, ToolFailedError) and isinstance(error.__cause__, AgentError):
            error = error.__cause__
        if isinstance(error, ModelError):
            assert str(error) == "scripted", "7: a request was refused"
        elif isinstance(error, StoreError):
            assert world.store.refused
        elif type(error) in (ToolFailedError, AgentError):
            assert "Boom" in str(error), error
        else:
            assert isinstance(error, ToolTimeoutError | SchemaValidationError), error
    assert x.run is None or x.run.status == "failed"


def check_results(world, x):
    run = x.run
    results = {each.tool_call_id: each for step in run.steps for each in step.tool_results}
    keys = {call.id: call.input.get("key") for step in run.steps for call in step.tool_calls}
    for result in results.values():
        assert all(type(each) is int for each in result.preliminary_results), "3: progress"
        if result.outcome == "completed" and result.tool_name != "child":
            assert result.result == {"of": keys[result.tool_call_id]}, "3: result"
    done = {keys[id]: each for id, each in results.items() if each.outcome == "completed"}
    done.pop(None, None)
    assert world.kept.items() <= done.items(), "5: a result was lost or changed"
    world.kept = done
    if x.error is None:
        assert run.status != "failed", "5: the run failed in silence"

    blamed = {getattr(error, "tool_call_id", None): error for error in errors_of(x)}
    for start in x.starts:
        if start.run_id != run.id or start.early:
            continue
        result = results.get(start.call_id)
        assert result is not None, f"5: no result for {start.key}"
        assert start.key in run.state, "5: a change of state was lost"
        fails_run = world.agent.on_tool_error == "fail-run"
        if start.reason == "timeout":
            assert result.outcome == "timed_out", "2: a timeout was not a timeout"
            assert not fails_run or start.call_id in blamed, "2: no ToolTimeoutError"
        elif start.act == "bad cleanup" or (start.how != "cancelled" and start.act in FAILS):
            assert result.outcome in ("failed", "cancelled"), "3, 5: a failure was passed over"
            assert not fails_run or start.call_id in blamed, "5: an error was lost"
        elif start.how == "returned":
            assert result.result == {"of": start.key}, "5: finished work was lost"
            # A thread can be cancelled between any two of its lines.
            cancelled = start.reason or "thread" in start.tool
            assert result.outcome == "completed" or cancelled, "5: finished work is not complete"
        elif start.how == "cancelled":
            assert result.outcome == "cancelled"
            assert start.reason, "2: cancelled with no reason"
    if world.agent.on_tool_error == "fail-run":
        _check_siblings(x)


def _check_siblings(x):
    timed = [each for each in x.starts if "thread" not in each.tool and not each.early]
    for failed in timed:
        if failed.failed is not None and failed.run_id == x.run.id:
            for sibling in timed:
                late = sibling.ended_at > failed.ended_at and sibling.act != "shield"
                assert not late, "5: a sibling was not cancelled"


def check_events(x):
    events = x.events
    check_event_structure(events, x.before is None, x.run)
    announced = {event.tool_call_id for event in events if event.type == "tool.started"}
    for start in x.starts:
        assert start.run_id != x.run.id or start.early or start.call_id in announced, "9: unseen"


def check_event_structure(events, is_new, run):
    assert [event.seq for event in events] == list(range(len(events))), "9: seq"
    assert events[0].type == ("run.started" if is_new else "run.resumed"), "9: first"
    assert [event for event in events if isinstance(event, RunEndedEvent)] == events[-1:], "9: last"
    status = "cancelled" if run.status == "running" else run.status  # it was released
    assert events[-1].type == f"run.{status}", "9: the last event is not the run's status"
    times = [event.timestamp for event in events]
    assert times == sorted(times), "4: events are out of order"
    opened = set()
    for event in events:
        family, _, what = event.type.partition(".")
        if family not in ("step", "model", "tool"):
            continue
        key = family, event.step_index, getattr(event, "tool_call_id", None)
        if what in ("started", "requested"):
            assert key not in opened, f"9: {event.type} twice"
            opened.add(key)
        else:
            assert key in opened, f"9: {event.type} of something that had not started"
            if what == "preliminary_result":
                assert type(event.result) is int, "3: invalid progress was published"
            else:
                opened.remove(key)
                assert family != "step" or not opened, "9: a step ended before its parts"
    assert not opened, "9: something started and did not end"
