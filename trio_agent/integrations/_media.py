"""Decides which data from outside may become an attachment.

If a provider cannot read one attachment, it refuses the whole request, and then every later
request of that conversation. So only types that models commonly read are let through.
"""

from trio_agent import File, Image

_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")


def as_attachment(data: bytes, media_type: str, name: str | None = None) -> Image | File | None:
    """Return an image, a PDF or a text file as an attachment, and `None` for anything else."""
    kind = _without_parameters(media_type)
    if data and kind in _IMAGES:
        return Image(data, kind, name=name)
    if data and (kind == "application/pdf" or is_text(kind)):
        return File(data, kind, name=name)
    return None


def is_text(media_type: str) -> bool:
    kind = _without_parameters(media_type)
    return kind.startswith("text/") or kind.endswith(("json", "xml", "yaml"))


def _without_parameters(media_type: str) -> str:
    return media_type.partition(";")[0].strip().lower()
