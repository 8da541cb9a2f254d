"""The conversation: messages and the tool calls in them."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import attrs

from .attachments import Attachment
from .jsontext import dumps, loads

T = TypeVar("T")


def _as_json_text(arguments: str | Mapping[str, Any] | None) -> str:
    return arguments if isinstance(arguments, str) else dumps(arguments or {})


@attrs.frozen
class ToolCall:
    """The model's request to run a tool. `arguments` is JSON text; a mapping is encoded."""

    id: str
    name: str
    arguments: str = attrs.field(default="{}", converter=_as_json_text)

    @property
    def input(self) -> Any:
        """A fresh parse of `arguments`, with blank and `null` read as `{}`.

        Raises `ValueError` if they are not JSON, which is never so for a call in a run.
        """
        value = loads(self.arguments) if self.arguments.strip() else None
        return {} if value is None else value


if TYPE_CHECKING:  # type checkers cannot see through `tuple` as a converter

    def as_calls(calls: Iterable[ToolCall]) -> tuple[ToolCall, ...]: ...

else:
    as_calls = tuple


@attrs.frozen
class Native:
    """A reply as its provider wrote it, to be sent back to that provider and no other.

    `origin` identifies the provider and protocol. `positions` says which of `parts` is behind
    the reply's `"message"`, its `"reasoning"` and its nth call, `"call:n"`. The message's own
    `tool_calls` overrule the ids and arguments in `parts`, since the engine may mend those.
    """

    origin: str
    parts: tuple[Any, ...]
    positions: dict[str, int] = attrs.Factory(dict)


@attrs.frozen
class Message:
    """One message of a conversation. Instructions are not a message."""

    role: Literal["user", "assistant", "tool"]
    text: str = ""
    tool_calls: tuple[ToolCall, ...] = attrs.field(default=(), converter=as_calls)
    tool_call_id: str | None = None
    is_error: bool = False
    attachments: tuple[Attachment, ...] = ()
    native: Native | None = None
    _memo: Any = attrs.field(default=(None, None), init=False, eq=False, repr=False)

    def encoded(self, encoder: Callable[["Message"], T]) -> T:
        """`encoder(self)`, remembered, so that a client encodes a message once, not every turn."""
        return encode_all((self,), encoder)[0]

    def _encode(self, encoder: Callable[["Message"], T]) -> T:
        encoding = encoder(self)
        object.__setattr__(self, "_memo", (encoder, encoding))
        return encoding

    def __reduce__(self) -> tuple[Any, ...]:
        # Leaves out the memo, whose encoder belongs to a live client.
        return Message, attrs.astuple(self, recurse=False)[:-1]


def encode_all(messages: Iterable[Message], encoder: Callable[[Message], T]) -> list[T]:
    """`Message.encoded` for a whole history, with no call for a message that was sent before."""
    return [
        memo[1] if (memo := message._memo)[0] is encoder else message._encode(encoder)
        for message in messages
    ]
