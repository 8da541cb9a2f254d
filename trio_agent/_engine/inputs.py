"""From whatever a caller gives as input to a user's message."""

from .._core.attachments import File, Image
from .._core.jsontext import dumps, valid_text
from .._core.messages import Message
from .._tools.context import as_json


def user_message(input: object) -> Message:
    """Text, images and files, a list of those, a `Message`, or any other value as JSON."""
    if isinstance(input, str):
        return Message("user", valid_text(input))
    if isinstance(input, Message):
        if input.role != "user":
            raise ValueError(f"input must be a user's message, not a {input.role!r} one")
        return Message("user", valid_text(input.text), attachments=tuple(input.attachments))
    if input is None:
        raise TypeError("input must be text, an Image, a File, a list of those, or JSON, not None")
    parts = input if isinstance(input, list | tuple) else [input]
    if any(isinstance(part, Message) for part in parts):
        raise TypeError("input is one message: pass earlier ones as history=")
    attachments = tuple(part for part in parts if isinstance(part, Image | File))
    if not attachments:
        return Message("user", dumps(as_json(input, "input")))
    texts = [user_message(part).text for part in parts if not isinstance(part, Image | File)]
    return Message("user", "\n".join(texts), attachments=attachments)
