"""The conversation: messages, and the tool calls in them."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import attrs

from .attachments import Attachment
from .copies import copied_on_read
from .jsontext import dumps, loads


def _as_json_text(arguments: str | Mapping[str, Any] | None) -> str:
    return arguments if isinstance(arguments, str) else dumps(arguments or {})


@attrs.frozen
class ToolCall:
    """A request to run a tool."""

    id: str
    """Names the call within its run."""
    name: str
    """The tool's id."""
    arguments: str = attrs.field(default="{}", converter=_as_json_text)
    """The arguments as JSON text. If you give a mapping, it is encoded."""

    @property
    def input(self) -> Any:
        """The arguments, parsed again each time. Blank text and `null` give `{}`.

        Raises:
            ValueError: They are not JSON. That never happens for a call that is part of a run.
        """
        value = loads(self.arguments) if self.arguments.strip() else None
        return {} if value is None else value


if TYPE_CHECKING:  # type checkers do not understand `tuple` as a converter

    def as_calls(calls: Iterable[ToolCall]) -> tuple[ToolCall, ...]: ...

else:
    as_calls = tuple


@copied_on_read("parts", "positions")
@attrs.frozen
class Native:
    """A reply as its provider wrote it. It is sent back to that provider, and to no other.

    The engine may correct the ids and arguments of calls, so a client must take those from the
    message's `tool_calls`, and not from `parts`.
    """

    origin: str
    """Identifies the provider and the protocol."""
    parts: tuple[Any, ...]
    """The pieces of the reply, as JSON values."""
    positions: dict[str, int] = attrs.Factory(dict)
    """The index in `parts` of the reply's `"message"`, its `"reasoning"` and each `"call:n"`."""


@attrs.frozen
class Message:
    """One message of a conversation. Instructions are not a message.

    Two messages are equal if they say the same, whatever their `id` and `created_at`.
    """

    role: Literal["user", "assistant", "tool"]
    """Who wrote it. A `tool` message is the result of one call."""
    text: str = ""
    """What it says."""
    tool_calls: tuple[ToolCall, ...] = attrs.field(default=(), converter=as_calls)
    """The calls that an assistant's message makes."""
    tool_call_id: str | None = None
    """The call that a tool's message answers."""
    is_error: bool = False
    """Whether a tool's message reports a failure."""
    attachments: tuple[Attachment, ...] = ()
    """Images and files."""
    native: Native | None = None
    """An assistant's message as its provider wrote it."""
    id: str | None = attrs.field(default=None, eq=False)
    """Set when the message joins a run. It stays the same in stores, in JSON and in `history`."""
    created_at: float | None = attrs.field(default=None, eq=False)
    """When the message joined a run, in seconds since the epoch."""
    from_library: bool = attrs.field(default=False, eq=False)
    """True for a `user` message that this library wrote, such as a request to fix an answer."""
    pinned: bool = attrs.field(default=False, eq=False)
    """True for a tool's result that no history strategy may clear or leave out."""
    unanswered: tuple[tuple[str, str], ...] = attrs.field(default=(), eq=False, repr=False)
    """For each of `tool_calls` that has no result yet: its id, and what the model is told about it
    if the message is passed as `history`."""
