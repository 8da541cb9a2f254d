"""Steps and pauses: read-only views of a record."""

from typing import Any, cast

import attrs

from .attachments import File, Image
from .journal import CallEnded, Outcome, PendingKind
from .messages import Message, ToolCall
from .model import Usage
from .record import Record


@attrs.frozen
class ToolResult:
    """How a call ended. `result` is a JSON value, and is kept even if it came too late.

    `preliminary_results` are the latest that the call published; `preliminary_results_dropped`
    counts the earlier ones that did not fit the limit.
    """

    tool_call_id: str
    tool_name: str
    outcome: Outcome
    result: Any = None
    error: str | None = None
    preliminary_results: list[Any] = attrs.Factory(list)
    preliminary_results_dropped: int = 0
    attachments: tuple[Image | File, ...] = ()


@attrs.frozen
class Step:
    """One reply of the model, and the results of its calls in call order.

    A call that has not ended yet, or never started, has no result.
    """

    index: int
    text: str
    reasoning: str
    tool_calls: tuple[ToolCall, ...]
    tool_results: tuple[ToolResult, ...]
    usage: Usage
    finish_reason: str | None
    model: str | None
    provider: str | None
    request_id: str | None
    native_response_id: str | None
    model_attempts: int
    response_meta: dict[str, Any]
    agent_id: str

    @property
    def preliminary_results(self) -> dict[str, list[Any]]:
        """The progress of each call that published any, by call id."""
        return {
            result.tool_call_id: result.preliminary_results
            for result in self.tool_results
            if result.preliminary_results
        }


@attrs.frozen
class PendingToolCall:
    """A call that waits for a decision.

    `kind` is `approval`, `hitl`, `manual`, or `interrupted`: it started, and its outcome is
    unknown. A sub-agent's call has the id `"parent call/own id"`.
    """

    call: ToolCall
    kind: PendingKind


@attrs.frozen
class Pause:
    """What a run is waiting for: a review, decisions on calls, or both.

    In a review, `held_reply` has the text and the calls that go ahead if it is accepted, and
    `reason` and `payload` are the `Review`'s. Otherwise `reason` is the first pending call's kind.
    """

    reason: str
    payload: Any = None
    pending_tool_calls: tuple[PendingToolCall, ...] = ()
    held_reply: Message | None = None


def view_result(call: ToolCall, ended: CallEnded) -> ToolResult:
    progress = [value for _, value in ended.progress]
    return ToolResult(
        call.id, call.name, ended.outcome, ended.result, ended.error,
        progress, ended.progress_dropped, ended.attachments,
    )  # fmt: skip


def view_step(record: Record, index: int) -> Step:
    step = record.steps[index]
    response, calls = step.reply.response, step.calls.values()
    return Step(
        index,
        response.text,
        response.reasoning,
        tuple([call.call for call in calls]),
        tuple([view_result(call.call, call.ended) for call in calls if call.ended]),
        response.usage,
        response.finish_reason,
        response.model,
        response.provider,
        response.request_id,
        response.native_response_id,
        step.reply.attempts,
        response.response_meta or {},
        step.agent_id,
    )


def view_steps(record: Record) -> tuple[Step, ...]:
    if not record.steps:
        return ()
    last = len(record.steps) - 1
    record.views += [view_step(record, index) for index in range(len(record.views), last)]
    return (*record.views, view_step(record, last))


def _renamed(call: ToolCall, call_id: str) -> ToolCall:
    return call if call.id == call_id else attrs.evolve(call, id=call_id)


def view_pause(record: Record) -> Pause | None:
    pending = tuple(
        PendingToolCall(_renamed(call.call, call_id), cast(PendingKind, call.waits))
        for call_id, call in record.open_tree()
        if call.waits not in (None, "sub_agent")
    )
    if (step := record.held_step()) and step.held:
        calls = [call.call for call in step.calls.values() if call.message is None]
        reply = Message("assistant", step.reply.response.text, calls)
        return Pause(step.held.reason or "", step.held.payload, pending, reply)
    return Pause(pending[0].kind, None, pending) if pending else None
