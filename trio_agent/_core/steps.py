"""Steps and the results of calls: read-only views of a record."""

from collections.abc import Callable, Iterator
from typing import Any

import attrs

from . import journal as j
from .attachments import Attachment
from .copies import copied_on_read
from .messages import ToolCall
from .model import Citation, HostedCall, ModelRequest, Usage
from .record import UNDO, CallRecord, Record
from .requests import read_request


@copied_on_read("result", "preliminary_results")
@attrs.frozen
class ToolResult:
    """How a call ended. Two results are equal whatever their times, and whoever decided them."""

    tool_call_id: str
    """The call's id. For a call inside a durable tool, this is its key."""
    tool_name: str
    """The tool's id."""
    outcome: j.Outcome
    """`completed`, `failed`, `timed_out`, `cancelled`, `rejected` or `abandoned`."""
    result: Any = None
    """What the tool returned, as JSON values. It is kept even if it came too late."""
    error: str | None = None
    """What went wrong, unless the call completed."""
    preliminary_results: list[Any] = attrs.Factory(list)
    """The latest progress that the call published."""
    preliminary_results_dropped: int = 0
    """How many earlier values of progress did not fit the limits."""
    attachments: tuple[Attachment, ...] = ()
    """The images and files that the tool returned."""
    started_at: float | None = attrs.field(default=None, eq=False)
    """When the tool was entered, in seconds since the epoch. `None` if it never was."""
    ended_at: float | None = attrs.field(default=None, eq=False)
    """When the call ended."""
    decision: j.Decision | None = attrs.field(default=None, eq=False)
    """The latest decision on the call: `approval`, `edit`, `rerun`, `rejection` or `output`."""
    decided_by: str | None = attrs.field(default=None, eq=False)
    """The `by` of the continuation that made that decision."""
    decided_at: float | None = attrs.field(default=None, eq=False)
    """When it was made."""
    calls: "tuple[ToolResult, ...]" = attrs.field(default=(), eq=False, repr=False)
    """The results of the calls and waits inside a durable tool or a sub-agent."""
    undo: "ToolResult | None" = attrs.field(default=None, eq=False, repr=False)
    """How the call's `undo` ended, if that ran."""


@attrs.frozen
class FailedAttempt:
    """An attempt at a request that got no reply."""

    error: str
    """The type and message of the error, or `cancelled`."""
    model: str | None
    """The model that was asked."""
    status: int | None
    """The HTTP status, if there was one."""
    request_id: str | None
    """The provider's id for the request, if it gave one."""
    requested_at: float
    """When the attempt began, in seconds since the epoch."""
    failed_at: float
    """When it failed."""


@attrs.frozen
class SideRequest:
    """A request that a history hook made, such as one for a summary."""

    request: ModelRequest | None = attrs.field(eq=False)
    """What was sent, or `None` if that was not kept."""
    text: str
    """The reply's text."""
    usage: Usage
    """What it cost."""
    requested_at: float | None
    """When it was sent, in seconds since the epoch."""
    replied_at: float | None
    """When the reply was complete."""


class _LazyRequest:
    # A request holds the whole conversation, so building one for each step would be quadratic.
    __slots__ = ("_read_request",)
    _read_request: Callable[[], ModelRequest | None]

    @property
    def request(self) -> ModelRequest | None:
        """Exactly what the model was sent for this step, or `None` if that was not kept."""
        return self._read_request() if hasattr(self, "_read_request") else None


@copied_on_read("response_meta")
@attrs.frozen
class Step(_LazyRequest):
    """One reply of the model, and the results of its calls."""

    index: int
    """The step's place in the run, from 0."""
    text: str
    """What the model wrote."""
    reasoning: str
    """The model's reasoning, as far as its provider shows it."""
    tool_calls: tuple[ToolCall, ...]
    """The calls that it made."""
    tool_results: tuple[ToolResult, ...]
    """Their results, in call order. A call that has not ended, or never started, has none."""
    usage: Usage
    """What the request cost."""
    finish_reason: str | None
    """Why the reply ended; see `ModelResponse`."""
    model: str | None
    """The model that replied."""
    provider: str | None
    """The provider that served it."""
    request_id: str | None
    """The id to quote to the provider's support."""
    native_response_id: str | None
    """The provider's id for the reply."""
    model_attempts: int
    """How many attempts the request took."""
    response_meta: dict[str, Any]
    """Whatever else the provider reported."""
    agent_id: str
    """The agent that had the conversation."""
    hosted_calls: tuple[HostedCall, ...] = ()
    """The calls that the provider ran by itself."""
    citations: tuple[Citation, ...] = ()
    """The sources that the provider names for `text`."""
    requested_at: float | None = attrs.field(default=None, eq=False)
    """When the attempt that got the reply began, in seconds since the epoch."""
    replied_at: float | None = attrs.field(default=None, eq=False)
    """When the reply was complete."""
    reviewed_by: str | None = attrs.field(default=None, eq=False)
    """Who accepted or refused the reply, if `human_review` held it."""
    withheld: bool = attrs.field(default=False, eq=False)
    """True if the reply has yet to pass `human_review`, or was refused. Do not show it to users."""
    failed_attempts: tuple[FailedAttempt, ...] = attrs.field(default=(), eq=False, repr=False)
    """The attempts that failed since the step before."""
    side_requests: tuple[SideRequest, ...] = attrs.field(default=(), eq=False, repr=False)
    """The requests that a history hook made for this step."""

    @property
    def preliminary_results(self) -> dict[str, list[Any]]:
        """The progress of each call that published any, by call id."""
        progress = {each.tool_call_id: each.preliminary_results for each in self.tool_results}
        return {call_id: values for call_id, values in progress.items() if values}


def view_result(call: CallRecord, ended: j.CallEnded) -> ToolResult:
    decided, undo = call.decided, call.calls.get(UNDO)
    steps = call.child.steps if call.child else ()
    inner = [each for step in steps for each in step.calls.values()]
    inner += [each for each in call.calls.values() if each is not undo]
    return ToolResult(
        call.call.id,
        call.call.name,
        ended.outcome,
        ended.result,
        ended.error,
        [value for _, value in ended.progress],
        ended.progress_dropped,
        ended.attachments,
        started_at=call.started_at,
        ended_at=ended.at,
        decision=decided.decision if decided else None,
        decided_by=decided.by if decided else None,
        decided_at=decided.at if decided else None,
        calls=tuple(view_result(each, each.ended) for each in inner if each.ended),
        undo=view_result(undo, undo.ended) if undo and undo.ended else None,
    )


def latest_results(record: Record) -> Iterator[ToolResult]:
    """The completed calls of a run and of its durable tools, latest first, as they stand now."""
    calls = [call for step in record.steps for call in step.calls.values()]
    for call in calls:  # which grows as the calls inside are found
        calls += call.calls.values()
    calls.sort(key=lambda call: call.end_order, reverse=True)
    endings = [(call, call.ended) for call in calls]
    return (view_result(call, end) for call, end in endings if end and end.outcome == "completed")


def view_step(record: Record, index: int) -> Step:
    step = record.steps[index]
    response, calls = step.reply.response, step.calls.values()
    view = Step(
        index,
        response.text,
        response.reasoning,
        tuple([call.call for call in calls]),
        tuple([view_result(call, call.ended) for call in calls if call.ended]),
        response.usage,
        response.finish_reason,
        response.model,
        response.provider,
        response.request_id,
        response.native_response_id,
        step.reply.attempts,
        response.response_meta or {},
        step.agent_id,
        response.hosted_calls,
        response.citations,
        step.reply.requested_at,
        step.reply.at,
        step.review.by if step.review else None,
        step.withheld,
        tuple([view_attempt(each) for each in step.lead_up if type(each) is j.RequestFailed]),
        tuple([view_side_request(each) for each in step.lead_up if type(each) is j.Spent]),
    )
    if (stored := step.request) is not None:
        messages, end, origin = record.messages, step.position, record.input_index
        object.__setattr__(
            view, "_read_request", lambda: read_request(stored, messages[:end], origin)
        )
    return view


def view_attempt(entry: j.RequestFailed) -> FailedAttempt:
    return FailedAttempt(
        entry.error, entry.model, entry.status, entry.request_id, entry.requested_at, entry.at
    )


def view_side_request(entry: j.Spent) -> SideRequest:
    request = None if entry.request is None else read_request(entry.request)
    return SideRequest(request, entry.text, entry.usage, entry.requested_at, entry.at)


def view_steps(record: Record) -> tuple[Step, ...]:
    if not record.steps:
        return ()
    last, views = len(record.steps) - 1, record.step_views
    views += [view_step(record, index) for index in range(len(views), last)]
    return (*views, view_step(record, last))
