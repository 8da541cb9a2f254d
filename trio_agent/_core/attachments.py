"""Images and files, for a run's input and for tool results."""

import base64
import codecs
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import attrs

from .jsontext import valid_text

if not TYPE_CHECKING:
    # msgspec cannot choose between two attrs classes when it reads a journal. Given a plain base
    # class, it asks `read_attachment` instead. Type checkers see the union at the end of this file.
    class Attachment:
        """An `Image` or a `File`."""

        __slots__ = ()

    _Base = Attachment
else:
    _Base = object

# Python's own table lacks these, or leaves them to /etc/mime.types, which differs between machines.
_MEDIA_TYPES = {
    ".aac": "audio/aac",
    ".avif": "image/avif",
    ".csv": "text/csv",
    ".docx": "application/vnd.openxmlformats-officedocument.wordprocessingml.document",
    ".flac": "audio/flac",
    ".js": "text/javascript",
    ".jsonl": "application/jsonl",
    ".m4a": "audio/mp4",
    ".markdown": "text/markdown",
    ".md": "text/markdown",
    ".ogg": "audio/ogg",
    ".pptx": "application/vnd.openxmlformats-officedocument.presentationml.presentation",
    ".toml": "application/toml",
    ".wav": "audio/wav",
    ".webp": "image/webp",
    ".xlsx": "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",
    ".yaml": "application/yaml",
    ".yml": "application/yaml",
} | dict.fromkeys(
    (".cpp", ".go", ".ini", ".java", ".log", ".rb", ".rs", ".rst", ".sh", ".sql", ".ts", ".tsx"),
    "text/plain",
)
_TEXT_TYPE = re.compile(r"text/.*|.*[/+.-](jsonl?|ndjson|xml|yaml|toml|javascript)")
# UTF-32 comes first, because its little-endian mark starts with that of UTF-16.
_BYTE_ORDER_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8-sig": (codecs.BOM_UTF8,),
}
_CHARSET_PARAMETER = re.compile(r""";\s*charset\s*=\s*["']?([\w.:-]+)""", re.IGNORECASE)
_CHARSET_IN_MARKUP = re.compile(
    r"""(?:<\?xml[^>]*encoding|<meta[^>]*charset)\s*=\s*["']?([\w.:-]+)""", re.IGNORECASE
)


def _guess_media_type(path: Path) -> str | None:
    import mimetypes

    guess, compression = mimetypes.guess_type(path)
    # For "table.csv.gz" the guess describes the content after decompression.
    return _MEDIA_TYPES.get(path.suffix.lower(), None if compression else guess)


def _charset(data: bytes, media_type: str) -> str:
    for charset, marks in _BYTE_ORDER_MARKS.items():
        if data.startswith(marks):
            return charset
    declared = _CHARSET_PARAMETER.search(media_type)
    if declared is None and ("xml" in media_type or "html" in media_type):
        declared = _CHARSET_IN_MARKUP.search(data[:1024].decode("latin-1"))
    return declared[1] if declared else "utf-8"


def _optional_text(value: str | os.PathLike[str] | None) -> str | None:
    """File names come as paths, and may hold bytes that are not valid in any encoding."""
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike):
        raise TypeError(
            "an attachment's name, media_type, url and file_id must be strings, "
            f"not {type(value).__name__}"
        )
    return valid_text(os.fsdecode(value))


@attrs.frozen(repr=False)
class _Content(_Base):
    data: bytes | None = None
    """The content itself."""
    media_type: str | None = attrs.field(default=None, converter=_optional_text)
    """Such as `image/png`. It is required with `data`."""
    url: str | None = attrs.field(default=None, converter=_optional_text)
    """Where the provider can fetch the content. The library never fetches it."""
    name: str | None = attrs.field(default=None, converter=_optional_text)
    """A file name to show to the model."""
    file_id: str | None = attrs.field(default=None, converter=_optional_text)
    """The id that the provider gave the content when you uploaded it."""

    def __attrs_post_init__(self) -> None:
        kind = type(self).__name__
        if (self.data, self.url, self.file_id).count(None) != 2:
            raise ValueError(f"{kind} takes either data or url or file_id")
        if self.data is not None and not isinstance(self.data, bytes):
            raise TypeError(f"{kind}'s data must be bytes: use url= or {kind}.from_path()")
        if self.data is not None and not self.media_type:
            raise ValueError(f"{kind} needs the media_type of its data, such as 'image/png'")

    def __repr__(self) -> str:
        source = (self.url or self.file_id) if self.data is None else f"{len(self.data):,} bytes"
        return f"<{type(self).__name__} {self.name or self.media_type or ''}: {source}>"

    @classmethod
    def from_path(cls, path: str | os.PathLike[str], media_type: str | None = None) -> Self:
        """Read a file now.

        Args:
            path: The file to read.
            media_type: Its media type, such as `"text/csv; charset=cp1252"`. By default it is
                guessed from the file's name.

        Raises:
            OSError: The file cannot be read.
            ValueError: The media type was not given and cannot be guessed, or the file is text
                that cannot be decoded.
        """
        path = Path(path)
        content = cls(path.read_bytes(), media_type or _guess_media_type(path), name=path.name)
        content.as_text()  # Report a wrong encoding here, and not in the middle of a run.
        return content

    def as_text(self) -> str | None:
        """Return the decoded content of a text file, or `None` for anything else.

        The encoding comes from a byte order mark, the media type's `charset`, or a declaration in
        XML or HTML, in that order. Without any of them it is UTF-8.

        Raises:
            ValueError: The bytes are not text in that encoding.
        """
        media_type = (self.media_type or "").lower()
        if self.data is None or not _TEXT_TYPE.fullmatch(media_type.partition(";")[0].strip()):
            return None
        charset = _charset(self.data, media_type)
        try:
            text = self.data.decode(charset)
        except (LookupError, UnicodeError) as error:
            problem = str(error)
        else:
            if "\0" not in text:
                return text
            problem = "it has NUL characters, as UTF-16 does"
        raise ValueError(
            f"Cannot decode {self.name or 'a text file'} as {charset} ({problem}). "
            "Give its encoding in the media type, such as 'text/csv; charset=cp1252'."
        )


@attrs.frozen(repr=False)
class Image(_Content):
    """A picture: `Image(data, media_type)`, `Image(url=...)` or `Image.from_path(path)`."""

    type: Literal["image"] = attrs.field(default="image", init=False)
    """Tells an `Image` from a `File` in JSON."""


@attrs.frozen(repr=False)
class File(_Content):
    """A document or a sound: `File(data, media_type)`, `File(url=...)` or `File.from_path(p)`."""

    type: Literal["file"] = attrs.field(default="file", init=False)
    """Tells a `File` from an `Image` in JSON."""


if TYPE_CHECKING:
    Attachment = Image | File


def read_attachment(stored: Any) -> Image | File:
    """Build an attachment from its JSON form. Raises `TypeError` or `ValueError`."""
    fields = dict(stored)
    kind = fields.pop("type", None)
    if kind not in ("image", "file"):
        raise ValueError(f"an attachment's type is 'image' or 'file', not {kind!r}")
    if fields.get("data") is not None:
        fields["data"] = base64.b64decode(fields["data"], validate=True)
    return Image(**fields) if kind == "image" else File(**fields)
