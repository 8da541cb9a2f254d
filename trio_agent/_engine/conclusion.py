"""What the end of a call means: its journal entry, and the errors that fail the run.

In order of precedence:

    the timeout came first       timed_out (or abandoned), whatever the tool did afterwards
    its thread is still running  abandoned
    it raised ToolError          failed, and its caller is always told
    it raised, or was invalid    failed
    it paused                    it waits
    it returned                  completed, unless it had seen its cancellation
    anything else                cancelled

The caller is the model, or a durable tool. A durable tool is told of every failure. The model is
told under `return-to-model`, and otherwise the run fails. A call whose caller is not told stays
open, for a continuation to deal with.
"""

import logging
from collections.abc import Sequence
from typing import Any, Literal

import attrs
from msgspec.structs import replace

from .._core import journal as j
from .._core.errors import (
    AgentError,
    SchemaValidationError,
    ToolError,
    ToolFailedError,
    ToolTimeoutError,
    describe,
    logger,
    ungroup,
)
from .._core.internal import internal
from .._core.jsontext import dumps, shorten, valid_text
from .._core.messages import ToolCall
from .._schema.schema import Invalid
from .._tools.definition import Tool
from .._tools.signal import CancelReason
from .parts import Site

_STILL_RUNNING = "Its thread is still running, so the work may still happen."
_ASYNCIO_SIGNS = ("no running event loop", "no current event loop", "unrecognized yield message")
_ASYNCIO_ADVICE = (
    ". The tool seems to await asyncio code, and tools run on Trio: see call_asyncio and "
    "asyncio_tool in trio_agent.integrations.asyncio"
)


class Suspended(BaseException):
    """The call cannot finish until its run is continued. `on` names the nested calls that wait."""

    def __init__(self, kind: Literal["hitl", "nested"], on: Sequence[str] = ()) -> None:
        self.kind = kind
        self.on = tuple(on)


@attrs.define(eq=False)
class Observations:
    """What was seen of one start of a call."""

    returned: bool = False
    result: Any = None  # as JSON
    attachments: tuple[Any, ...] = ()
    invalid_result: Invalid | None = None
    invalid_progress: SchemaValidationError | None = None
    errors: list[Exception] = attrs.Factory(list)
    interruption: BaseException | None = None  # anything raised that is not an error
    cancel_reason: CancelReason | None = None
    saw_signal: bool = False
    abandoned: bool = False
    timeout: float | None = None  # None if the call timed out in its middleware
    progress: tuple[tuple[float, Any], ...] = ()
    progress_dropped: int = 0

    def forget_errors(self) -> None:
        self.errors = []
        self.interruption = self.invalid_result = self.invalid_progress = None

    def caught(self, error: BaseException) -> None:
        error = ungroup(error)
        if isinstance(error, ExceptionGroup) and error.split(ToolError)[1] is None:
            for each in error.exceptions:
                self.caught(each)
        elif isinstance(error, Exception):
            self.errors.append(error)
        else:
            self.interruption = error


@internal
class Conclusion:
    entry: j.CallEnded | j.CallWaits | None  # None if there is nothing to journal
    failures: Sequence[AgentError] = ()  # these fail the run
    interruption: BaseException | None = None  # a cancellation, Ctrl-C or an exit
    cause: Exception | None = None  # the first thing that the tool raised


def conclude(seen: Observations, tool: Tool, call: ToolCall, site: Site) -> Conclusion:
    """`call` has the id that it has in the journal."""
    now, shown_id = site.now(), site.id_prefix + call.id
    ended = j.CallEnded(
        call.id,
        "completed",
        now,
        seen.result,
        attachments=seen.attachments,
        progress=seen.progress,
        progress_dropped=seen.progress_dropped,
        max_chars=tool.max_result_chars,
        steers=bool(tool.next_turn_params),
        pinned=tool.pinned,
    )
    failures: list[AgentError] = []
    entry: j.CallEnded | j.CallWaits = ended
    paused = seen.interruption if isinstance(seen.interruption, Suspended) else None
    if seen.cancel_reason == "timeout":
        entry, failures = _timed_out(ended, seen, tool, shown_id, _tells(tool, site))
    elif seen.abandoned:
        entry = _unfinished(ended, seen, "abandoned", f"The call was cancelled. {_STILL_RUNNING}")
        failures = [_failure(error, seen, tool, shown_id) for error in seen.errors]
    elif seen.errors or seen.invalid_result:
        entry, failures = _failed(ended, seen, tool, site)
    elif paused is not None:
        until = site.role.hooks.pause_deadline(now) if paused.kind == "hitl" else None
        entry = j.CallWaits(call.id, paused.kind, now, until, on=paused.on)
    elif not seen.returned or seen.saw_signal:
        sibling = seen.cancel_reason == "sibling_failed"
        why = "another call of its turn failed" if sibling else "its run was"
        entry = _unfinished(ended, seen, "cancelled", f"The call was cancelled, as {why}.")
    cause = seen.errors[0] if seen.errors else None
    return Conclusion(entry, failures, None if paused else seen.interruption, cause)


def log_errors(seen: Observations, tool: Tool, site: Site) -> None:
    """For errors that do not fail the run, whose tracebacks nobody would see otherwise."""
    for error in seen.errors:
        hidden = site.role.hooks.hide_tool_errors and not isinstance(error, ToolError)
        level, run_id = logging.ERROR if hidden else logging.INFO, site.parts.record.began.run_id
        logger.log(level, "tool %r raised in run %s", tool.id, run_id, exc_info=error)


def _tells(tool: Tool, site: Site) -> bool:
    return site.is_nested or _returns_to_model(tool, site)


def _returns_to_model(tool: Tool, site: Site) -> bool:
    return (tool.on_error or site.role.agent.on_tool_error) == "return-to-model"


def _unfinished(
    ended: j.CallEnded, seen: Observations, outcome: j.Outcome, error: str
) -> j.CallEnded:
    late = seen.returned and seen.invalid_result is None
    return replace(
        ended, outcome=outcome, error=error, told=False, late=late, attachments=(), pinned=False
    )


def _timed_out(
    ended: j.CallEnded, seen: Observations, tool: Tool, shown_id: str, tell: bool
) -> tuple[j.CallEnded, list[AgentError]]:
    state = _STILL_RUNNING if seen.abandoned else "The work may have happened."
    when = "in its middleware" if seen.timeout is None else f"after {seen.timeout:g} s"
    timeout = ToolTimeoutError(
        f"tool {tool.id!r} timed out {when}. {state}",
        tool_name=tool.id,
        tool_call_id=shown_id,
        timeout=seen.timeout or 0,
    )
    failures = [timeout, *(_failure(error, seen, tool, shown_id) for error in seen.errors)]
    outcome: j.Outcome = "abandoned" if seen.abandoned else "timed_out"
    ended = _unfinished(ended, seen, outcome, " ".join(map(str, failures)))
    if not tell:
        return ended, failures
    told = str(timeout)
    if seen.progress:
        told += f" Its latest progress: {shorten(dumps(seen.progress[-1][1]), 2000)}"
    return replace(ended, told=True, told_instead=told), []


def _failed(
    ended: j.CallEnded, seen: Observations, tool: Tool, site: Site
) -> tuple[j.CallEnded, list[AgentError]]:
    errors, shown_id = seen.errors, site.id_prefix + ended.call_id
    failures = [_failure(e, seen, tool, shown_id) for e in errors if not isinstance(e, ToolError)]
    texts = [valid_text(str(e)) if isinstance(e, ToolError) else describe(e) for e in errors]
    if seen.invalid_result:
        failures.insert(0, tool.compiled.error("tool_output", shown_id, seen.invalid_result))
        texts.insert(0, valid_text(str(failures[0])))
    ended = _unfinished(ended, seen, "failed", "; ".join(texts) or "The tool failed.")
    if failures and not _tells(tool, site):
        return ended, failures
    if seen.saw_signal:  # it failed because it was cancelled, so this is no answer for its caller
        return replace(ended, outcome="cancelled"), []

    kind: j.ErrorKind | None = None if failures else "tool_error"
    instead = None
    if any(isinstance(failure, SchemaValidationError) for failure in failures):
        kind = "tool_output" if seen.invalid_result else "tool_event"
        instead = f"Tool {tool.id!r} ran, but gave an invalid result, which is withheld."
    elif failures and (site.role.hooks.hide_tool_errors or not _returns_to_model(tool, site)):
        instead = "; ".join(
            text if isinstance(error, ToolError) else f"{type(error).__name__} (text withheld)"
            for error, text in zip(errors, texts, strict=True)
        )
    return replace(ended, told=True, told_instead=instead, error_kind=kind), []


def _failure(error: Exception, seen: Observations, tool: Tool, shown_id: str) -> AgentError:
    if error is seen.invalid_progress:
        return seen.invalid_progress
    text = describe(error)
    if isinstance(error, RuntimeError | TypeError) and any(s in text for s in _ASYNCIO_SIGNS):
        text += _ASYNCIO_ADVICE
    failure = ToolFailedError(
        f"tool {tool.id!r} raised {text}", tool_name=tool.id, tool_call_id=shown_id
    )
    failure.__cause__ = error
    return failure
