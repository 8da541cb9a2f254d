"""The conversation: messages and the tool calls in them."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import attrs

from .attachments import Attachment
from .jsontext import dumps, loads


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
