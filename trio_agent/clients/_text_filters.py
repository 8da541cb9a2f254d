"""Filters that turn the text that a model wrote into the answer, a piece at a time. No I/O.

Each gives the same result however its input is cut, so a streamed reply and a whole one agree.
`feed` returns as much of the output as is certain, and `close` returns what was held back.
"""

import re
from collections.abc import Callable, Sequence
from typing import Literal

from .._core.jsontext import dumps
from ._strict import StrictOutput

_OPEN, _CLOSE = "<think>", "</think>"


def _held_length(text: str, marks: Sequence[str]) -> int:
    """Return the length of the longest end of `text` that could be the start of a mark."""
    sizes = (n for mark in marks for n in range(1, len(mark)) if text.endswith(mark[:n]))
    return max(sizes, default=0)


class _ThinkBlock:
    """Removes a leading `<think>` block, and passes its content to `on_reasoning`."""

    def __init__(self, on_reasoning: Callable[[str], object]) -> None:
        self._on_reasoning = on_reasoning
        self._spaces: list[str] = []
        self._held = ""
        # Not a bound method, whose cycle would leave the whole run to the garbage collector.
        self._state: Literal["before", "inside", "after", "answer"] = "before"

    @property
    def is_over(self) -> bool:
        return self._state == "answer"

    def feed(self, piece: str) -> str:
        match self._state:
            case "before":
                return self._before(piece)
            case "inside":
                return self._inside(piece)
            case "after":
                return self._after(piece)
        return piece

    def _before(self, piece: str) -> str:
        if not self._held:
            rest = piece.lstrip()
            self._spaces.append(piece[: len(piece) - len(rest)])
            piece = rest
        text, self._held = self._held + piece, ""
        if text.startswith(_OPEN):
            self._spaces.clear()
            self._state = "inside"
            return self._inside(text.removeprefix(_OPEN))
        if _OPEN.startswith(text):
            self._held = text
            return ""
        self._state = "answer"
        return "".join(self._spaces) + text

    def _inside(self, piece: str) -> str:
        reasoning, closed, rest = (self._held + piece).partition(_CLOSE)
        end = len(reasoning) - (0 if closed else _held_length(reasoning, [_CLOSE]))
        if end:
            self._on_reasoning(reasoning[:end])
        self._held = reasoning[end:]
        if not closed:
            return ""
        self._state = "after"
        return self._after(rest)

    def _after(self, piece: str) -> str:
        if piece := piece.lstrip():
            self._state = "answer"
        return piece

    def close(self) -> str:
        if self._state == "before":
            return "".join(self._spaces) + self._held
        if self._held:
            self._on_reasoning(self._held)
        return ""


def without_think_block(text: str) -> str:
    block = _ThinkBlock(lambda reasoning: None)
    return block.feed(text) + block.close()


class _StopSequences:
    """Ends the text at the first stop sequence, for an API that cannot do so itself."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
        self._stops = list(filter(None, stops))
        self._held = ""

    def feed(self, piece: str) -> str:
        if self.stopped:
            return ""
        text = self._held + piece
        # The model would have stopped at the sequence that it completed first.
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self.stopped, self._held = True, ""
            return text[: min(found)[1]]
        end = len(text) - _held_length(text, self._stops)
        self._held = text[end:]
        return text[:end]

    def close(self) -> str:
        return self._held


_STRING_PART = re.compile(r'[^"\\]*(?:\\.[^"\\]*)*', re.DOTALL)


class _OriginalForm:
    """Rewrites JSON that follows a `StrictOutput` as JSON that follows the original schema.

    It removes the wrapper, and the properties whose `null` means "left out". Text that does not
    start with an object passes through, and invalid JSON stays invalid.
    """

    def __init__(self, output: StrictOutput) -> None:
        self._wrapper = output.wrapper and dumps(output.wrapper)
        self._omitted = set(map(dumps, output.omitted_if_null))
        self._state: Callable[[str, int], int] = self._start
        self._out: list[str] = []
        # For each open array `None`, and for each open object whether it has a member so far.
        self._open: list[bool | None] = []
        self._unwrapping = False
        # A member's name is held until the first character of its value shows whether to keep it.
        self._name: list[str] | None = None
        self._unread = ""

    def feed(self, piece: str) -> str:
        text, self._unread, at = self._unread + piece, "", 0
        while at < len(text):
            at = self._state(text, at)
        out = "".join(self._out)
        self._out.clear()
        return out

    def close(self) -> str:
        held = "{" if self._wrapper and self._open == [False] else ""
        return held + "".join(self._name or ()) + self._unread

    def _start(self, text: str, at: int) -> int:
        if text[at].isspace():
            return at + 1
        self._state = self._structure if text[at] == "{" else self._rest
        return at

    def _rest(self, text: str, at: int) -> int:
        self._out.append(text[at:])
        return len(text)

    def _structure(self, text: str, at: int) -> int:
        character = text[at]
        if character == '"':
            self._state = self._string
        elif character == "{":
            self._open.append(False)
            self._state = self._member
            if self._wrapper and len(self._open) == 1:
                return at + 1  # Its first name will show whether this is the wrapper.
        elif character == "[":
            self._open.append(None)
        elif character in "}]":
            if self._wrapper and self._open == [False]:
                self._out.append("{")
            self._open.pop()
            if not self._open:
                self._state = self._rest
                if self._unwrapping:
                    return at + 1
        elif character == "," and self._open[-1] is not None:
            self._state = self._member
            return at + 1
        self._out.append(character)
        return at + 1

    def _member(self, text: str, at: int) -> int:
        if text[at].isspace():
            return at + 1
        if text[at] != '"':
            self._state = self._structure
            return at
        self._name, self._state = ['"'], self._string
        return at + 1

    def _string(self, text: str, at: int) -> int:
        match = _STRING_PART.match(text, at)
        assert match is not None
        end = match.end()
        closed = text[end : end + 1] == '"'
        (self._out if self._name is None else self._name).append(text[at : end + closed])
        if closed:
            self._state = self._structure if self._name is None else self._value
            return end + 1
        self._unread = text[end:]  # A backslash waits for the character that it escapes.
        return len(text)

    def _value(self, text: str, at: int) -> int:
        if text[at].isspace() or text[at] == ":":
            return at + 1
        name = "".join(self._name or ())
        if name in self._omitted and "null".startswith(word := text[at : at + 4]):
            if word != "null":
                self._unread = word
                return len(text)
            at += 4
        elif self._wrapper and self._open == [False]:
            self._unwrapping = name == self._wrapper
            self._out.append("" if self._unwrapping else f"{{{name}:")
            self._open[-1] = True
        else:
            self._out.append(f",{name}:" if self._open[-1] else f"{name}:")
            self._open[-1] = True
        self._name, self._state = None, self._structure
        return at


class AnswerFilter:
    """Applies the filters that one reply needs, in order."""

    def __init__(
        self,
        on_reasoning: Callable[[str], object],
        stop: Sequence[str],
        output: StrictOutput | None,
    ) -> None:
        # Once this is true, `feed` would return each piece unchanged, and need not be called.
        self.is_transparent = False
        self._think = _ThinkBlock(on_reasoning)
        self._stop = _StopSequences(stop)
        self._later: list[_StopSequences | _OriginalForm] = [self._stop] if stop else []
        if output is not None and (output.wrapper or output.omitted_if_null):
            self._later.append(_OriginalForm(output))

    @property
    def has_stopped(self) -> bool:
        return self._stop.stopped

    def feed(self, piece: str) -> str:
        piece = self._think.feed(piece)
        self.is_transparent = self._think.is_over and not self._later
        for each in self._later:
            piece = each.feed(piece)
        return piece

    def close(self) -> str:
        piece = self._think.close()
        for each in self._later:
            piece = each.feed(piece) + each.close()
        return piece
