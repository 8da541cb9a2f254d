"""The tools that read, write and edit a file. They are plain functions, so they run in threads."""

import contextlib
import difflib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from trio_agent import File, Image, Message, ToolContext, ToolError

from .._folder import MAX_FILE_BYTES, Folder, MissingFileError
from .._pages import as_attachment, read_page
from .._text import TextFile, common_ends, lines_of
from .versions import last_seen, version_of

_MAX_COMPARED_LINES = 2000  # `difflib` can take quadratic time, or worse
_CONTEXT_LINES = 3


@attrs.frozen
class Files:
    """The file tools of one turn, whose conversation is `messages`."""

    folder: Folder
    messages: Sequence[Message] = ()

    def read_file(
        self, path: str, first_line: int = 1, max_lines: int = 2000
    ) -> str | tuple[str, Image | File]:
        """Read a text file, an image or a PDF. The note in brackets at the end is not part of it.

        Args:
            path: The file, relative to the workspace.
            first_line: The line to start at, from 1.
            max_lines: The most lines to read.
        """
        place = self.folder.locate(path)
        data = self.folder.read(place)
        attachment = as_attachment(data, place)
        if attachment is None:
            page = read_page(data, place, first_line, max_lines)
            text, note = page.text, page.note
        else:
            text, note = "", f"{place} is attached"
        text += _with_version(note, place, data)
        return text if attachment is None else (text, attachment)

    def write_file(self, path: str, content: str, context: ToolContext) -> str:
        """Create a text file and any folders above it, or replace all that a file holds.

        Args:
            path: The file, relative to the workspace.
            content: Its whole text.
        """
        place = self._locate_file(path)
        before = self._read_if_there(place)
        after = _as_text(before, place).with_text(content).encode()
        if after != before:  # they are equal when a call that was cut short runs again
            self._check_unchanged(place, before, context)
            self._replace(place, after, context)
        verb = "Created" if before is None else "Wrote"
        return _with_version(f"{verb} {place}", place, after)

    def edit_file(self, path: str, old: str, new: str, context: ToolContext) -> str:
        """Replace one piece of a text file. Read the file first.

        Args:
            path: The file, relative to the workspace.
            old: The exact text to replace. It must occur once, so include enough lines.
            new: The text to put in its place.
        """
        place = self._locate_file(path)
        before = self.folder.read(place)
        self._check_unchanged(place, before, context)
        after = TextFile.decode(before, place).edited(old, new, place).encode()
        self._replace(place, after, context)
        return _with_version(f"Edited {place}", place, after)

    def diff(self, tool_name: str, input: Mapping[str, Any]) -> str:
        """What a call of `write_file` or `edit_file` would change now. Raises `ToolError`."""
        place = self._locate_file(input["path"])
        if tool_name == "edit_file":
            data: bytes | None = self.folder.read(place)
            before = TextFile.decode(data or b"", place)
            after = before.edited(input["old"], input["new"], place)
        else:
            before = _as_text(data := self._read_if_there(place), place)
            after = before.with_text(input["content"])
        name = str(place) if str(place).isprintable() else ascii(str(place))
        header = f"--- {'/dev/null' if data is None else name}\n+++ {name}\n"
        if data and data != before.encode():
            header += f"@@ replaces {len(data):,} bytes of binary data @@\n"
        return header + _hunks(lines_of(before.text), lines_of(after.text))

    def _locate_file(self, path: str) -> Path:
        if path.endswith("/"):
            raise ToolError(f"{path} names a folder, not a file.")
        return self.folder.locate(path)

    def _read_if_there(self, place: Path) -> bytes | None:
        try:
            return self.folder.read(place)
        except MissingFileError:
            return None

    def _check_unchanged(self, place: Path, data: bytes | None, context: ToolContext) -> None:
        if data is None:  # creating a file again overwrites nobody's work
            return
        if last_seen(place, context, self.messages) not in (None, version_of(place, data)):
            raise ToolError(
                f"{place} has changed since it was read. Read it again first. Nothing was written."
            )

    def _replace(self, place: Path, data: bytes, context: ToolContext) -> None:
        if len(data) > MAX_FILE_BYTES:
            raise ToolError(f"{place} would be over the limit of {MAX_FILE_BYTES:,} bytes.")
        # The last look at the signal. A write that has begun is finished, and reported as done.
        context.signal.raise_if_cancelled()
        self.folder.write(place, data)


def _with_version(note: str, place: Path, data: bytes) -> str:
    return f"[{note}; version {version_of(place, data)}]"


def _as_text(data: bytes | None, place: Path) -> TextFile:
    """What `write_file` replaces. A binary file has no encoding or line ends to keep."""
    with contextlib.suppress(ToolError):
        return TextFile.decode(data or b"", place)
    return TextFile("")


def _hunks(old: list[str], new: list[str]) -> str:
    """The body of a unified diff."""
    same_start, same_end = common_ends(old, new)
    start, end = max(same_start - _CONTEXT_LINES, 0), max(same_end - _CONTEXT_LINES, 0)
    old, new = old[start : len(old) - end], new[start : len(new) - end]
    groups: list[list[tuple[Any, int, int, int, int]]] = [[("replace", 0, len(old), 0, len(new))]]
    if max(len(old), len(new)) <= _MAX_COMPARED_LINES:
        groups = list(difflib.SequenceMatcher(None, old, new).get_grouped_opcodes(_CONTEXT_LINES))
    lines = []
    for group in groups:
        (_, a, _, b, _), (_, _, a_end, _, b_end) = group[0], group[-1]
        lines.append(f"@@ -{_span(start + a, a_end - a)} +{_span(start + b, b_end - b)} @@\n")
        for kind, a, a_end, b, b_end in group:
            lines += [(" " if kind == "equal" else "-") + line for line in old[a:a_end]]
            lines += [] if kind == "equal" else [f"+{line}" for line in new[b:b_end]]
    no_end = "\n\\ No newline at end of file\n"
    return "".join(line if line.endswith("\n") else line + no_end for line in lines)


def _span(start: int, length: int) -> str:
    return f"{start + bool(length)},{length}"
