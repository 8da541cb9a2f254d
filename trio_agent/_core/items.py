"""Items: what a run produced, as one flat sequence of typed values."""

from collections.abc import Iterator
from typing import Any, ClassVar, Literal

import attrs

from .messages import ToolCall
from .record import CallRecord, StepRecord


@attrs.frozen
class MessageItem:
    """Text that the model wrote."""

    type: ClassVar[Literal["message"]] = "message"
    text: str
    raw_provider_item: Any = None


@attrs.frozen
class ReasoningItem:
    """The model's reasoning, as far as its provider shows it."""

    type: ClassVar[Literal["reasoning"]] = "reasoning"
    text: str
    raw_provider_item: Any = None


@attrs.frozen
class ToolCallItem:
    """A call that the model made."""

    type: ClassVar[Literal["tool_call"]] = "tool_call"
    call: ToolCall
    raw_provider_item: Any = None


@attrs.frozen
class ToolResultItem:
    """The result of a call that completed."""

    type: ClassVar[Literal["tool_result"]] = "tool_result"
    raw_provider_item: ClassVar[None] = None
    tool_call_id: str
    tool_name: str
    result: Any


@attrs.frozen
class ErrorItem:
    """The error of a call that did not complete."""

    type: ClassVar[Literal["error"]] = "error"
    raw_provider_item: ClassVar[None] = None
    tool_call_id: str
    tool_name: str
    message: str


@attrs.frozen
class OutputItem:
    """The run's output."""

    type: ClassVar[Literal["output"]] = "output"
    raw_provider_item: ClassVar[None] = None
    value: Any


Item = MessageItem | ReasoningItem | ToolCallItem | ToolResultItem | ErrorItem | OutputItem


def reply_items(step: StepRecord) -> Iterator[Item]:
    response = step.reply.response
    native = response.native
    parts = dict(enumerate(native.parts)) if native else {}
    raw = {key: parts.get(place) for key, place in native.positions.items()} if native else {}
    if response.reasoning or "reasoning" in raw:
        yield ReasoningItem(response.reasoning, raw.get("reasoning"))
    if response.text:
        yield MessageItem(response.text, raw.get("message"))
    for number, call in enumerate(step.calls.values()):
        yield ToolCallItem(call.call, raw.get(f"call:{number}"))


def result_items(call: CallRecord) -> Iterator[Item]:
    if call.ended is None:
        return
    if call.ended.outcome == "completed":
        yield ToolResultItem(call.call.id, call.call.name, call.ended.result)
    else:
        yield ErrorItem(call.call.id, call.call.name, call.ended.error or call.ended.outcome)
