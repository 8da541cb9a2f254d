"""The form in which a journal keeps what was sent to the model.

A request is kept as a JSON object, so that each step can store a patch to the one before. Most of
its messages are in the run already, so `messages` is a list of two kinds of item:

    [start, stop, id]   a slice of the conversation. The indexes count from the run's own first
                        message, so deleting old runs of the conversation does not move them. A
                        `stop` of null means "up to the reply". `id` is that of its first message.
                        A fourth value is a text that replaced each larger result in the slice.
    {...}               a message that a hook made or changed
"""

from collections.abc import Sequence
from typing import Any

import attrs
import msgspec

from . import journal as j
from .copies import copy_json
from .history import Sendable, Span, can_clear, cleared
from .jsontext import encode, loads
from .messages import Message
from .model import ModelRequest, ToolDefinition

_SETTINGS = (
    "model", "instructions", "temperature", "max_output_tokens", "top_p", "tool_choice",
    "reasoning_effort", "output_schema", "parallel_tool_calls", "seed", "loaded_tools",
)  # fmt: skip
_LOOK_BACK = 64  # how many messages in a row a hook may drop before the rest are stored as copies


def stored_settings(request: ModelRequest) -> dict[str, Any]:
    """The stored form of `request`, but for its tools and messages."""
    stored = {name: value for name in _SETTINGS if (value := getattr(request, name)) is not None}
    if request.stop:
        stored["stop"] = list(request.stop)
    return stored


def stored_messages(
    sent: Sequence[Message], conversation: Sequence[Message], origin: int
) -> list[Any]:
    """The stored form of `sent`. `origin` is the index of the run's own first message."""
    if sent is conversation and sent:
        return [[-origin, None, sent[0].id]]
    items: list[Any] = []
    for part in _known_layout(sent, conversation) or _find_layout(sent, conversation):
        if isinstance(part, Span):
            stop = None if part.stop == len(conversation) else part.stop - origin
            texts = [] if part.text is None else [part.text]
            items.append([part.start - origin, stop, conversation[part.start].id, *texts])
        else:
            items.append(loads(encode(part)))
    return items


def _known_layout(
    sent: Sequence[Message], conversation: Sequence[Message]
) -> Sequence[Span | Message]:
    """The layout of `sent`, if it equals the conversation or a strategy made it from that."""
    if not isinstance(sent, Sendable):
        return [Span(0, len(sent))] if sent and tuple(sent) == conversation else ()
    if sent.source is conversation:
        return sent.layout
    spans = (slice(part.start, part.stop) for part in sent.layout if isinstance(part, Span))
    fits = all(tuple(sent.source[span]) == conversation[span] for span in spans)
    return sent.layout if fits and len(sent.source) == len(conversation) else ()


def _find_layout(sent: Sequence[Message], conversation: Sequence[Message]) -> list[Span | Message]:
    layout: list[Span | Message] = []
    stop, remaining = len(conversation), len(sent)
    while remaining:
        message = sent[remaining - 1]
        nearby = range(stop - 1, max(stop - 1 - _LOOK_BACK, -1), -1)
        index = next((i for i in nearby if conversation[i].id == message.id), -1)
        text = None if index < 0 or conversation[index] == message else message.text
        count = 0
        while count < min(remaining, index + 1) and _is_shown_as(
            conversation[index - count], sent[remaining - 1 - count], text
        ):
            count += 1
        layout.append(Span(index + 1 - count, index + 1, text) if count else message)
        remaining -= count or 1
        stop = stop if index < 0 else index + 1 - (count or 1)
    return layout[::-1]


def _is_shown_as(original: Message, sent: Message, text: str | None) -> bool:
    """Whether a slice whose results were replaced by `text` would turn `original` into `sent`."""
    if text is not None and can_clear(original, text):
        original = cleared(original, text)
    return original is sent or (original.id == sent.id and original == sent)


@attrs.frozen
class MessageRange:
    """Messages that were sent as the conversation has them: `messages[start:stop]`."""

    start: int
    """The index of the first."""
    stop: int
    """The index after the last."""
    cleared_to: str | None = None
    """If set, this was sent instead of each tool's result that is not pinned, and is longer than
    this or has attachments."""


@attrs.frozen
class RequestOutline:
    """A request that refers to the conversation, and does not repeat it."""

    settings: ModelRequest
    """The request without its messages. Steps in a row share one object until it changes."""
    messages: tuple[MessageRange | Message, ...]
    """What was sent, in order. A `Message` here is one that a hook made or changed."""
    available: int
    """How many messages the conversation had at the time."""


class OutlineReader:
    """Reads a run's stored requests in order, and decodes what they share only once."""

    def __init__(self, conversation: Sequence[Message], origin: int) -> None:
        self._conversation, self._origin = conversation, origin
        self._messages: dict[int, Message] = {}  # by the `id()` of items that the record keeps
        self._stored: dict[str, Any] = {}
        self._settings = ModelRequest()

    def read(self, stored: dict[str, Any], available: int) -> RequestOutline | None:
        """The outline of `stored`, or `None` if its messages have been deleted."""
        parts: list[MessageRange | Message] = []
        for item in stored["messages"]:
            if isinstance(item, dict):
                if id(item) not in self._messages:
                    self._messages[id(item)] = j.decode(encode(item), Message)
                parts.append(self._messages[id(item)])
                continue
            start, stop, first_id, *texts = item
            start, stop = self._origin + start, available if stop is None else self._origin + stop
            if not 0 <= start < min(stop, available) or self._conversation[start].id != first_id:
                return None
            parts.append(MessageRange(start, stop, *texts))
        return RequestOutline(self._read_settings(stored), tuple(parts), available)

    def _read_settings(self, stored: dict[str, Any]) -> ModelRequest:
        before, self._stored = self._stored, {**stored, "messages": None}
        if self._stored != before:
            tools = self._settings.tools
            if stored["tools"] != before.get("tools"):
                tools = tuple(ToolDefinition(*msgspec.to_builtins(t)) for t in stored["tools"])
            self._settings = ModelRequest(
                tools=tools,
                stop=tuple(stored.get("stop", ())),
                **{name: copy_json(stored.get(name)) for name in _SETTINGS},
            )
        return self._settings


def read_request(
    stored: dict[str, Any], conversation: Sequence[Message] = (), origin: int = 0
) -> ModelRequest | None:
    """The request that was stored, or `None` if its messages have been deleted."""
    if (outline := OutlineReader(conversation, origin).read(stored, len(conversation))) is None:
        return None
    messages: list[Message] = []
    for part in outline.messages:
        if isinstance(part, Message):
            messages.append(part)
            continue
        found = conversation[part.start : part.stop]
        if (text := part.cleared_to) is not None:
            found = [cleared(each, text) if can_clear(each, text) else each for each in found]
        messages += found
    return attrs.evolve(outline.settings, messages=tuple(messages))
