"""Reads from the keyboard and writes to the screen, for every command.

All output passes through `visible`, so callers need not know which text came from a model.
"""

import contextlib
import datetime
import enum
import json
import os
import re
import shutil
import sys
import unicodedata
from typing import Any, Protocol, TextIO

INTERRUPTED = 130  # the exit status after Ctrl-C

# Controls other than tab and newline; what reorders or hides text; halves of surrogate pairs.
_UNSEEN = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\xad\u061c\u180e\u200b\u200e\u200f\u2028-\u202e\u2060-\u206f"
    r"\ud800-\udfff\ufeff\ufff9-\ufffb\U000e0000-\U000e007f]"
)
_PASSWORD = re.compile(r"(://[^\s:/]*:)\S*(?=@)|(password=)[^\s&]*")


class CommandError(Exception):
    """The command cannot go on. The message is the one line that the user sees."""


class Style(enum.StrEnum):
    PLAIN = ""
    BOLD = "1"
    DIM = "2"
    RED = "31"
    GREEN = "32"
    YELLOW = "33"
    CYAN = "36"


Part = str | tuple[Style, str]


def visible(text: str) -> str:
    """`text` with each control character spelled out as in JSON, so that JSON stays JSON.

    It looks at one character at a time, so it does not matter where a stream was cut.
    """
    return _UNSEEN.sub(lambda match: json.dumps(match[0])[1:-1], text)


def one_line(text: str) -> str:
    return visible(text).replace("\n", r"\n").replace("\t", r"\t")


def as_text(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent)


def as_time(timestamp: float) -> str:
    """A time in seconds since the epoch, as a local date and time."""
    try:
        return f"{datetime.datetime.fromtimestamp(timestamp):%Y-%m-%d %H:%M:%S}"
    except (ValueError, OverflowError, OSError):
        return "a time after the year 9999"


def clip(text: str, columns: int) -> str:
    """As much of `text` as fits in that many columns of one line."""
    text, used = one_line(text[: columns + 1]), 0
    for index, character in enumerate(text):
        used += 2 if unicodedata.east_asian_width(character) in "WF" else 1
        if used > columns or (used == columns and index + 1 < len(text)):
            return text[:index] + "…"
    return text


class LineEditor(Protocol):
    def discard_typeahead(self) -> None: ...
    async def read(self, prompt: str, is_message: bool) -> str: ...


class Terminal:
    def __init__(self, output: TextIO) -> None:
        self.editor: LineEditor | None = None
        self._output = output
        self.is_screen = output.isatty() and os.environ.get("TERM") != "dumb"
        self._coloured = self.is_screen and not os.environ.get("NO_COLOR")
        self._line_is_open = False
        self._line_is_passing = False

    @property
    def width(self) -> int:
        return shutil.get_terminal_size((120, 24)).columns

    @property
    def interactive(self) -> bool:
        return sys.stdin.isatty()

    def line(self, *parts: Part, passing: bool = False) -> None:
        """Write exactly one line. On a screen, whatever comes next replaces a `passing` one."""
        self.end_line()
        passing = passing and self.is_screen
        self._send("".join(map(self._paint, parts)) + ("" if passing else "\n"))
        self._line_is_passing = passing

    def block(self, text: str, indent: str = "", style: Style = Style.PLAIN) -> None:
        """Write all of `text`, however long, as whole lines."""
        self.end_line()
        lines = visible(text.replace("\r\n", "\n")).split("\n")
        self._send("".join(f"{indent}{self._colour(style, line)}\n" for line in lines))

    def label(self, part: Part) -> None:
        """Begin a line for `flow` to go on with."""
        self.end_line()
        self._send(self._paint(part))
        self._line_is_open = True

    def flow(self, text: str, indent: str = "") -> None:
        """Write the next piece of a streamed text, with `indent` before each of its lines."""
        if self._line_is_passing:
            self.end_line()
        if text := visible(text.replace("\r", "")):
            indented = re.sub(r"\n(?!\Z)", f"\n{indent}", text)
            self._send(indented if self._line_is_open else indent + indented)
            self._line_is_open = not text.endswith("\n")

    def erase_echo(self) -> None:
        """Have the next line replace the `^C` that a screen has just echoed."""
        self._line_is_passing = self.is_screen and not self._line_is_open

    def end_line(self) -> None:
        if self._line_is_open or self._line_is_passing:
            self._send("\r\x1b[K" if self._line_is_passing else "\n")
        self._line_is_open = self._line_is_passing = False

    def discard_typeahead(self) -> None:
        """Call this before showing a question, so that nothing typed earlier can answer it."""
        if self.editor is not None:
            self.editor.discard_typeahead()

    async def ask(self, prompt: str, *, is_message: bool = False) -> str:
        """Read a line. Raises `EOFError`, or `KeyboardInterrupt`."""
        self.end_line()
        if self.editor is not None:
            return await self.editor.read(one_line(prompt), is_message)
        return self._input(prompt)

    def _input(self, prompt: str) -> str:
        """This blocks Trio's thread, as `readline` and Ctrl-C need. No run is at work meanwhile."""
        if not self.interactive:
            try:
                answer = input()
            except UnicodeError:
                raise CommandError("standard input is not UTF-8 text") from None
            self.line((Style.BOLD, prompt), answer)
            return answer
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (it gives `input` editing, and lines of any length)
        try:
            return input(one_line(prompt))
        except (EOFError, KeyboardInterrupt):
            self._send("\n")
            raise

    def _paint(self, part: Part) -> str:
        if isinstance(part, str):
            return one_line(part)
        return self._colour(part[0], one_line(part[1]))

    def _colour(self, style: Style, text: str) -> str:
        return f"\x1b[{style}m{text}\x1b[0m" if self._coloured and style and text else text

    def _send(self, text: str) -> None:
        try:
            self._output.write(text)
            self._output.flush()
        except OSError as error:
            # Python would try to flush the rest on its way out, and print that failure too.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._output.fileno())
            raise CommandError(f"cannot write the output: {error.strerror}") from None


def complain(message: str) -> None:
    """Tell the user what went wrong, on one line of standard error."""
    message = _PASSWORD.sub(r"\1\2***", message)  # a store's URL in the wrong place gets quoted
    with contextlib.suppress(CommandError):
        Terminal(sys.stderr).line((Style.RED, "trio-agent: "), " ".join(message.splitlines()))
