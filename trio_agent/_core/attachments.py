"""Images and files, for a run's input and for tool results."""

import os
from pathlib import Path
from typing import Self

import msgspec


class _Attachment(msgspec.Struct, frozen=True, omit_defaults=True):
    data: bytes | None = None
    media_type: str | None = None
    url: str | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        kind = type(self).__name__
        if (self.data is None) == (self.url is None):
            raise ValueError(f"{kind} takes either data or url")
        if self.data is not None and not isinstance(self.data, bytes):
            raise TypeError(f"{kind}'s data must be bytes: use url= or {kind}.from_path()")
        if self.data is not None and not self.media_type:
            raise ValueError(f"{kind} needs the media_type of its data, such as 'image/png'")

    def __repr__(self) -> str:
        source = self.url if self.data is None else f"{len(self.data):,} bytes"
        return f"<{type(self).__name__} {self.name or self.media_type or ''}: {source}>"

    @classmethod
    def from_path(cls, path: str | os.PathLike[str], media_type: str | None = None) -> Self:
        """Read a file now. Its media type comes from its name unless you give one."""
        import mimetypes

        path = Path(path)
        return cls(path.read_bytes(), media_type or mimetypes.guess_type(path)[0], name=path.name)


class Image(_Attachment, frozen=True, tag="image"):
    """A picture: `Image(data, media_type)`, `Image(url=...)` or `Image.from_path(path)`.

    A URL is passed to the provider; the library never fetches it.
    """


class File(_Attachment, frozen=True, tag="file"):
    """A document: `File(data, media_type, name=...)`, `File(url=...)` or `File.from_path(path)`.

    A URL is passed to the provider; the library never fetches it.
    """
