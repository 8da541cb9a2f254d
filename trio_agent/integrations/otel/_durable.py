"""Spans for waits and undos. No middleware wraps those, so the spans are made from events.

Each span is written once its operation has ended, with the start time that was noted earlier.
"""

import contextlib
import contextvars
import time
from collections.abc import Iterator

import attrs
import trio
from opentelemetry import context, trace

import trio_agent as ta

from ._attributes import Attributes, known, of_ending
from ._recorder import Recorder

_UNDO = "/(undo)"  # an undo's id is the id of the call that it reverses, followed by this


@attrs.frozen
class _Started:
    """An operation whose span has not been written yet."""

    name: str
    attributes: Attributes
    parent: context.Context = attrs.Factory(context.get_current)
    time_ns: int = attrs.Factory(time.time_ns)
    trio_time: float = attrs.Factory(trio.current_time)


@attrs.define
class _RunState:
    """What one recorder knows about a run in progress. Its sub-agents share this."""

    run_id: str
    span: trace.Span | None = None
    undos: dict[str, _Started] = attrs.Factory(dict)


# These have an entry for each recorder. The dicts are replaced, never changed.
_RUNS = contextvars.ContextVar[dict[Recorder, list[_RunState]]]("runs in progress")
_WAITS = contextvars.ContextVar[dict[Recorder, dict[str, _Started]]]("open waits of a call")


def observe(recorder: Recorder, event: ta.Event) -> None:
    """The observer that `instrument` adds to an agent."""
    match event:
        case ta.RunStartedEvent() | ta.RunResumedEvent() if not event.path:
            _set_runs(recorder, [*_runs(recorder), _RunState(event.run_id)])
        case ta.RunEndedEvent() if not event.path:
            _set_runs(recorder, [run for run in _runs(recorder) if run.run_id != event.run_id])
        case ta.WaitEvent():
            _observe_wait(recorder, event)
        case ta.ToolEvent() if event.tool_call_id.endswith(_UNDO):
            _observe_undo(recorder, event)


def note_run_span(recorder: Recorder, run_id: str, span: trace.Span) -> None:
    """Remember a run's span. A cancelled run may still undo calls after that span has ended."""
    for run in _runs(recorder):
        if run.run_id == run_id:
            run.span = span


@contextlib.contextmanager
def waits_of_call(recorder: Recorder) -> Iterator[None]:
    """Wrap a call, and write the spans of the waits that it leaves open."""
    waits: dict[str, _Started] = {}
    token = _WAITS.set(_WAITS.get({}) | {recorder: waits})
    ending = {"trio_agent.outcome": "cancelled"}
    try:
        yield
    except BaseException as error:
        ending = of_ending(error) if not isinstance(error, Exception) else ending
        raise
    finally:
        _WAITS.reset(token)
        for wait in waits.values():
            _write_span(recorder, wait, ending)


def _runs(recorder: Recorder) -> list[_RunState]:
    """The runs that the current task is inside, outermost first."""
    return _RUNS.get({}).get(recorder, [])


def _set_runs(recorder: Recorder, runs: list[_RunState]) -> None:
    _RUNS.set({key: each for key, each in (_RUNS.get({}) | {recorder: runs}).items() if each})


def _observe_wait(recorder: Recorder, event: ta.WaitEvent) -> None:
    waits = _WAITS.get({}).get(recorder, {})
    about = {"trio_agent.wait.id": event.wait_id, "trio_agent.wait.name": event.name}
    wait = _Started("sleep" if event.name is None else "wait_for", known(about))
    if isinstance(event, ta.WaitBeganEvent):
        wait.attributes.update(known({"trio_agent.wait.until": event.until}))
        waits[event.wait_id] = wait
    elif isinstance(event, ta.WaitEndedEvent):
        ending = {"error.type": "timeout"} if event.outcome == "timed_out" else {}
        _write_span(recorder, waits.pop(event.wait_id, wait), ending)


def _observe_undo(recorder: Recorder, event: ta.ToolEvent) -> None:
    # If only a sub-agent is instrumented, its calls are undone outside any run that we know.
    run = (_runs(recorder) or [_RunState(event.run_id)])[-1]
    labels = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": event.tool_name,
        "gen_ai.tool.type": "function",
        "gen_ai.agent.name": event.agent_id,
    }
    ids = {
        "gen_ai.tool.call.id": event.tool_call_id,
        "trio_agent.undoes": event.tool_call_id.removesuffix(_UNDO),
    }
    parent = context.get_current()
    if run.span is not None and not run.span.is_recording():  # it has ended, so it is not current
        parent = trace.set_span_in_context(run.span)
    undo = _Started(f"execute_tool {event.tool_name}", labels | ids, parent)
    key = f"{event.path}/{event.tool_call_id}"
    match event:
        case ta.ToolStartedEvent():
            run.undos[key] = undo
            return
        case ta.ToolCompletedEvent():
            ending = {}
        case ta.ToolFailedEvent():
            ending = {"error.type": "_OTHER" if event.outcome == "failed" else "timeout"}
        case ta.ToolCancelledEvent():
            ending = {"trio_agent.outcome": "cancelled"}
        case _:
            return
    undo = run.undos.pop(key, undo)
    _write_span(recorder, undo, ending)
    seconds = trio.current_time() - undo.trio_time
    recorder.durations["execute_tool"].record(seconds, labels | ending)


def _write_span(recorder: Recorder, started: _Started, ending: Attributes) -> None:
    span = recorder.tracer.start_span(
        started.name,
        started.parent,
        attributes=started.attributes | ending,
        start_time=started.time_ns,
    )
    if "error.type" in ending:
        span.set_status(trace.StatusCode.ERROR)
    span.end()
