"""Images and files, for a run's input and for tool results."""

import base64
import os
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
            media_type: Its media type. By default it is guessed from the file's name.

        Raises:
            OSError: The file cannot be read.
            ValueError: The media type was not given and cannot be guessed.
        """
        import mimetypes

        path = Path(path)
        return cls(path.read_bytes(), media_type or mimetypes.guess_type(path)[0], name=path.name)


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
