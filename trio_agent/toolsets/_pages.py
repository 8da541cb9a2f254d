"""What a model gets when it reads a file: a page of its lines, or an attachment."""

import re
from pathlib import Path

import attrs

from trio_agent import File, Image, ToolError

from ._text import TextFile, lines_of

MAX_PAGE_CHARS = 100_000
_MAX_LINE_CHARS = 10_000
_MAX_IMAGE_BYTES = 3_750_000  # 5 MB as base64. One refused image would fail every later request.
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
    "application/pdf": rb"%PDF-\d",
}


@attrs.frozen
class Page:
    """Some lines of a file, and a note that says which."""

    text: str
    note: str


def as_attachment(data: bytes, path: Path) -> Image | File | None:
    """The file as an attachment, if its content is a PDF or an image that models take."""
    media_type = next((kind for kind, start in _SIGNATURES.items() if re.match(start, data)), None)
    if media_type is None:
        return None
    if media_type == "application/pdf":
        return File(data, media_type, name=path.name)
    if len(data) > _MAX_IMAGE_BYTES:
        raise ToolError(
            f"{path} is too large: it has {len(data):,} bytes, and the limit for an image is "
            f"{_MAX_IMAGE_BYTES:,}. Make a smaller copy."
        )
    return Image(data, media_type, name=path.name)


def read_page(data: bytes, path: Path, first_line: int, max_lines: int) -> Page:
    """Raises `ToolError` if the file is binary, or has no such line."""
    if first_line < 1 or max_lines < 1:
        raise ToolError("first_line and max_lines must be 1 or more.")
    file = TextFile.decode(data, path)
    if not (lines := lines_of(file.text)):
        return Page("", "The file is empty")
    if first_line > len(lines):
        raise ToolError(f"{path} has only {len(lines):,} lines.")
    shown: list[str] = []
    room = MAX_PAGE_CHARS
    for line in lines[first_line - 1 : first_line - 1 + max_lines]:
        if (excess := len(line.removesuffix("\n")) - _MAX_LINE_CHARS) > 0:
            line = f"{line[:_MAX_LINE_CHARS]}[{excess:,} more characters on this line]\n"
        if (room := room - len(line)) < 0:
            break
        shown.append(line)
    last = first_line + len(shown) - 1
    note = f"Lines {first_line}-{last} of {len(lines)}"
    if last < len(lines):
        note += f"; for more, use first_line={last + 1}"
    if not file.is_unicode:
        note += "; the file is not UTF-8, so some bytes are shown as \ufffd"
    return Page("".join(shown).removesuffix("\n") + "\n", note)
