"""`TextFile`: a file's text as a model sees it, and the way back to the same bytes.

The model sees no byte order mark, and every line end as a newline. An edit changes only the
characters that differ, so the rest of the file stays byte for byte as it was.
"""

import codecs
import itertools
import operator
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import attrs

from trio_agent import ToolError

# UTF-32 comes first, because its little-endian mark starts with that of UTF-16.
_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
    b"": "utf-8",
}
_UNDECODED = re.compile("[\udc80-\udcff]")  # how `surrogateescape` keeps a byte that is not UTF-8


@attrs.frozen
class TextFile:
    """A decoded file. `raw` has its own line ends, and `mark` is its byte order mark."""

    raw: str
    mark: bytes = b""

    @classmethod
    def decode(cls, data: bytes, path: Path) -> "TextFile":
        """Raises `ToolError` if the file is binary."""
        mark = next(each for each in _ENCODINGS if data.startswith(each))
        try:
            raw = data[len(mark) :].decode(_ENCODINGS[mark], _error_handler(mark))
        except UnicodeError:
            raw = "\0"
        if "\0" in raw:
            raise ToolError(
                f"{path} is a binary file of {len(data):,} bytes, or text in UTF-16 that lacks a "
                "byte order mark. Use a command such as file, xxd or iconv on it."
            )
        return cls(raw, mark)

    def encode(self) -> bytes:
        return self.mark + self.raw.encode(_ENCODINGS[self.mark], _error_handler(self.mark))

    @property
    def text(self) -> str:
        """What the model is shown. A byte that could not be decoded is U+FFFD."""
        return _UNDECODED.sub("\ufffd", self.raw.replace(self._other_line_end, "\n"))

    @property
    def is_unicode(self) -> bool:
        """False if the file is in an older encoding, of which we can only know the ASCII."""
        return not _UNDECODED.search(self.raw)

    @property
    def _other_line_end(self) -> str:
        return "\r\n" if "\n" in self.raw else "\r"

    def with_text(self, text: str) -> "TextFile":
        """A file that holds `text`, with this one's line ends unless `text` has a `\\r`."""
        end = self._other_line_end
        if "\r" not in text and 2 * self.raw.count(end) > self.raw.count("\n"):
            text = text.replace("\n", end)
        return TextFile(text.removeprefix("\ufeff") if self.mark else text, self.mark)

    def edited(self, old: str, new: str, path: Path) -> "TextFile":
        """Replace the one place that holds `old`. Raises `ToolError`."""
        text = self.text
        old, new = (each.replace(self._other_line_end, "\n") for each in (old, new))
        if not old:
            raise ToolError("`old` is empty. Give the text to replace, or use write_file.")
        if (start := text.find(old)) < 0:
            raise ToolError(
                f"The text of `old` was not found in {path}. It must match exactly, whitespace "
                "included. Nothing was changed."
            )
        if (again := text.find(old, start + 1)) >= 0:
            first, second = (text.count("\n", 0, each) + 1 for each in (start, again))
            raise ToolError(
                f"The text of `old` is ambiguous: it occurs {max(text.count(old), 2)} times in "
                f"{path}, first at lines {first} and {second}. Add the lines around it, so that it "
                "occurs once. Nothing was changed."
            )
        same_start, same_end = common_ends(old, new)
        inserted = new[same_start : len(new) - same_end]
        if not inserted.isascii() and not self.is_unicode:
            raise ToolError(
                f"{path} is not UTF-8, so only ASCII can be put into it. Convert it with a command "
                "such as iconv first. Nothing was changed."
            )
        before = self.raw[: self._raw_index(text, start + same_start)]
        after = self.raw[self._raw_index(text, start + len(old) - same_end) :]
        inserted = inserted.replace("\n", self._line_end_near(len(before)))
        return TextFile(before + inserted + after, self.mark)

    def _raw_index(self, text: str, index: int) -> int:
        """The place in `raw` of `text[index]`."""
        if "\r\n" not in self.raw:
            return index
        rest = self.raw.split("\n", text.count("\n", 0, index))[-1]
        return len(self.raw) - len(rest) + index - (text.rfind("\n", 0, index) + 1)

    def _line_end_near(self, index: int) -> str:
        """The end of the line that holds `raw[index]`, or else of the line before."""
        found = self.raw.find("\n", index)
        if found < 0 and (found := self.raw.rfind("\n")) < 0:
            return "\r" if "\r" in self.raw else "\n"
        return "\r\n" if self.raw.endswith("\r", 0, found) else "\n"


def _error_handler(mark: bytes) -> str:
    return "surrogateescape" if _ENCODINGS[mark] == "utf-8" else "strict"


def common_ends(old: Sequence[str], new: Sequence[str]) -> tuple[int, int]:
    """How many items the two share at their start, and how many more at their end."""
    start = _count_shared(old, new)
    return start, _count_shared(reversed(old[start:]), reversed(new[start:]))


def _count_shared(old: Iterable[str], new: Iterable[str]) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, old, new)))


def lines_of(text: str) -> list[str]:
    """Lines with their ends, counted as editors count them: a form feed does not end one."""
    *whole, last = text.split("\n")
    return [f"{line}\n" for line in whole] + ([last] if last else [])
