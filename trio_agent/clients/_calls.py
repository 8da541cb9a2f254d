"""Assembling a tool call from the pieces that a server sends. No I/O."""

import re
from binascii import b2a_base64
from typing import Any

import msgspec

from .._core.errors import ModelError
from .._core.jsontext import dumps, loads
from .._core.messages import ToolCall
from ._fields import string

_QUOTES_AND_ESCAPES = re.compile(r'"|\\.?', re.DOTALL)


def ambiguous(what: str) -> ModelError:
    return ModelError(
        f"The reply is ambiguous: {what}. None of its calls was accepted. Try again.",
        retryable=True,
    )


def parsed(text: str) -> Any:
    """Return the value of JSON text, or the text itself if it is not JSON."""
    try:
        return loads(text)
    except ValueError:
        return text


def is_object(arguments: str) -> bool:
    return type(parsed(arguments)) is dict


def arguments_text(value: Any) -> str:
    """Return a call's arguments as text. Some servers send them parsed."""
    return value if type(value) is str else "" if value is None else dumps(value)


def identifier(value: object) -> str:
    """Return an id or a name as text. Some servers send a number."""
    return str(value) if type(value) is int else string(value)


def short_id(seed: str) -> str:
    """Return a call id that every provider accepts. Mistral demands nine letters or digits."""
    from hashlib import sha256

    digest = sha256(seed.encode(errors="replace")).digest()
    return re.sub(r"\W", "", b2a_base64(digest).decode())[:9]


def meaning(call: ToolCall) -> tuple[str, bytes]:
    """Return a value that is equal for calls that differ only in their ids and JSON layout."""
    return call.name, msgspec.json.encode(parsed(call.arguments), order="sorted")


def is_new(call: ToolCall, seen: set[object]) -> bool:
    """Record `call`, and return `False` if the same id and arguments have come before."""
    size = len(seen)
    seen.add((call.id, meaning(call)))
    return len(seen) > size


def tool_call(call_id: str, name: str, arguments: str) -> ToolCall:
    arguments = arguments.strip()
    # Some servers encode the arguments twice.
    if arguments[:1] == '"' and type(inner := parsed(arguments)) is str and is_object(inner):
        arguments = inner
    return ToolCall(call_id, name, arguments or "{}")


class Arguments:
    """A call's arguments while they stream.

    Most servers send each part once. Some send everything so far in each delta, some repeat the
    whole at the end, and some send `{}` before or after the real arguments.
    """

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._length = 0
        # The reading in which a piece that starts with all the text before it replaces that text.
        # It is `None` until a piece does so.
        self._restated: list[str] | None = None
        # The last character that is not a space, and whether the pieces end inside a string.
        self._last = ""
        self._in_string = False
        self._backslash = ""
        self._shown = 0
        self._shown_text: list[str] = []

    def __bool__(self) -> bool:
        return bool(self._pieces)

    def text(self) -> str:
        joined = "".join(self._pieces)
        if self._restated is not None and not is_object(joined):
            return "".join(self._restated)
        half = joined[: len(joined) // 2]
        return half if half * 2 == joined and is_object(half) else joined

    def is_whole(self) -> bool:
        # The cheap tests come first, so that the text is not parsed again for every piece.
        outside_strings = self._restated is not None or not self._in_string
        return self._last == "}" and outside_strings and is_object(self.text())

    def is_followed_by(self, piece: str) -> bool:
        """Whether the arguments are a whole object, and `piece` starts another."""
        return piece.lstrip().startswith("{") and self.is_whole()

    def add(self, piece: str) -> None:
        """Raises `ModelError` if `piece` is a second, different object."""
        if not (piece if self._pieces else piece.strip()):
            return
        if self.is_followed_by(piece):
            text = self.text()
            if parsed(piece) in ({}, parsed(text)):
                return
            if parsed(text) and is_object(piece):
                raise ambiguous("one call was given two different sets of arguments")
            if not parsed(text):
                self._pieces, self._length, self._restated = [], 0, None
        if self._restated is not None:
            replaces = piece[0] == "{" and piece.startswith("".join(self._restated).lstrip())
            if replaces:
                self._restated.clear()
            self._restated.append(piece)
        elif 0 < self._length <= len(piece) and piece.startswith("".join(self._pieces)):
            self._restated = [piece]
        self._pieces.append(piece)
        self._length += len(piece)
        self._last = piece.rstrip()[-1:] or self._last
        marks = _QUOTES_AND_ESCAPES.findall(self._backslash + piece)
        self._in_string ^= marks.count('"') % 2 == 1
        self._backslash = "\\" if marks[-1:] == ["\\"] else ""

    def replace(self, whole: str) -> None:
        """Take the server's final statement of the arguments, unless that is empty."""
        if whole:
            self._pieces, self._length, self._restated = [whole], len(whole), [whole]
            self._last = whole.rstrip()[-1:]

    def unshown(self, final: bool) -> str:
        """Return the text that has become certain since the last call."""
        if final:
            text, shown = self.text(), "".join(self._shown_text)
            new = text[len(shown) :] if text.startswith(shown) else ""
        elif self._restated is not None or self._pieces == ["{}"]:
            return ""
        else:
            new = "".join(self._pieces[self._shown :])
        self._shown = len(self._pieces)
        self._shown_text.append(new)
        return new
