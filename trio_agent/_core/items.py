"""Items: what a run produced, as one flat sequence of typed values."""

from collections.abc import Iterator
from typing import Any, ClassVar, Literal

import attrs

from .copies import copied_on_read
from .messages import ToolCall
from .model import Citation, HostedCall
from .record import CallRecord, StepRecord


@attrs.frozen
class MessageItem:
    """Text that the model wrote."""

    type: ClassVar[Literal["message"]] = "message"
    text: str
    """The text."""
    raw_provider_item: Any = None
    """The provider's own JSON for it, if the client kept that."""
    citations: tuple[Citation, ...] = ()
    """The sources that the provider names for it."""


@attrs.frozen
class ReasoningItem:
    """The model's reasoning, as far as its provider shows it."""

    type: ClassVar[Literal["reasoning"]] = "reasoning"
    text: str
    """The reasoning."""
    raw_provider_item: Any = None
    """The provider's own JSON for it, if the client kept that."""


@attrs.frozen
class HostedCallItem:
    """A call that the provider ran by itself, such as a web search."""

    type: ClassVar[Literal["hosted_call"]] = "hosted_call"
    raw_provider_item: ClassVar[None] = None
    """Always `None` for this kind of item."""
    call: HostedCall
    """The call and its output."""


@attrs.frozen
class ToolCallItem:
    """A call that the model made."""

    type: ClassVar[Literal["tool_call"]] = "tool_call"
    call: ToolCall
    """The call."""
    raw_provider_item: Any = None
    """The provider's own JSON for it, if the client kept that."""


@copied_on_read("result")
@attrs.frozen
class ToolResultItem:
    """The result of a call that completed."""

    type: ClassVar[Literal["tool_result"]] = "tool_result"
    raw_provider_item: ClassVar[None] = None
    """Always `None` for this kind of item."""
    tool_call_id: str
    """The call's id."""
    tool_name: str
    """The tool's id."""
    result: Any
    """What the tool returned, as JSON values."""


@attrs.frozen
class ErrorItem:
    """The error of a call that did not complete."""

    type: ClassVar[Literal["error"]] = "error"
    raw_provider_item: ClassVar[None] = None
    """Always `None` for this kind of item."""
    tool_call_id: str
    """The call's id."""
    tool_name: str
    """The tool's id."""
    message: str
    """What went wrong."""


@attrs.frozen
class OutputItem:
    """The run's output."""

    type: ClassVar[Literal["output"]] = "output"
    raw_provider_item: ClassVar[None] = None
    """Always `None` for this kind of item."""
    value: Any
    """The same as `run.output`."""


Item = (
    MessageItem
    | ReasoningItem
    | HostedCallItem
    | ToolCallItem
    | ToolResultItem
    | ErrorItem
    | OutputItem
)
"""Any of the kinds of item. Each has a `type` to tell it by."""


def reply_items(step: StepRecord) -> Iterator[Item]:
    response = step.reply.response
    native = response.native
    parts = dict(enumerate(native.parts)) if native else {}
    raw = {key: parts.get(place) for key, place in native.positions.items()} if native else {}
    refused = step.review is not None and step.review.refused
    if not refused and (response.reasoning or "reasoning" in raw):
        yield ReasoningItem(response.reasoning, raw.get("reasoning"))
    yield from map(HostedCallItem, response.hosted_calls)
    if not refused and response.text:
        yield MessageItem(response.text, raw.get("message"), response.citations)
    for number, call in enumerate(step.calls.values()):
        yield ToolCallItem(call.call, raw.get(f"call:{number}"))


def result_items(call: CallRecord) -> Iterator[Item]:
    if call.ended is None:
        return
    if call.ended.outcome == "completed":
        yield ToolResultItem(call.call.id, call.call.name, call.ended.result)
    else:
        yield ErrorItem(call.call.id, call.call.name, call.ended.error or call.ended.outcome)
