"""A browser's request, in a form that is the same for both protocols."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar

import attrs
import msgspec
from starlette.exceptions import HTTPException

from trio_agent import File, Image, Message
from trio_agent.toolsets import is_allowance

from .._media import as_attachment
from ._transcript import HIDDEN

T = TypeVar("T")
Id = Annotated[str, msgspec.Meta(max_length=512)]
ThreadId = Annotated[str, msgspec.Meta(min_length=1, max_length=512)]

LEFT_OUT = "[An attachment was left out: only inline images, PDFs and text files are read.]"


class Refusal(Exception):
    """A well-formed request that does not fit its thread. The text is safe to show."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class Wire(msgspec.Struct, frozen=True, rename="camel"):
    """The base of the structs that a request's JSON is decoded into."""


def decode(body: bytes, shape: type[T], protocol: str) -> T:
    try:
        return msgspec.json.decode(body, type=shape)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise HTTPException(400, f"The body is not valid {protocol} input: {error}") from None


def digest(*values: object) -> str:
    """An id that is derived from `values`, and so is the same in every process."""
    return hashlib.blake2b(msgspec.json.encode(values), digest_size=16).hexdigest()


@attrs.frozen
class Upload:
    """An attachment as it was posted."""

    media_type: str | None = None
    base64: str | None = None  # None for a URL, which would make the provider fetch what it names

    def read(self) -> Image | File | None:
        if self.base64 is None:
            return None
        if not self.media_type:
            raise ValueError("it has no media type")
        return as_attachment(base64.b64decode(self.base64, validate=True), self.media_type)


@attrs.frozen
class Posted:
    """A message that the browser says its user or the model wrote."""

    id: str
    role: Literal["user", "assistant"]
    text: str
    uploads: Sequence[Upload] = ()

    @property
    def fingerprint(self) -> str:
        """Tells an edit from a repeat. It is too short to give away text that was redacted."""
        return digest(self.text, self.uploads)[:8]

    @property
    def has_reserved_id(self) -> bool:
        """Whether the id has a meaning, so that only the server may give it to a message."""
        return self.id.startswith(HIDDEN) or is_allowance(Message(self.role, id=self.id))

    def as_message(self) -> Message:
        """An attachment that models cannot read is not an error. A note takes its place."""
        lines, attachments = [self.text], []
        for upload in self.uploads:
            try:
                attachment = upload.read()
            except ValueError as error:
                problem = f"An attachment of message {self.id!r} is not valid: {error}."
                raise HTTPException(400, problem) from None
            if attachment is None:
                lines.append(LEFT_OUT)
            else:
                attachments.append(attachment)
        text = "\n".join(filter(None, lines))
        return Message(self.role, text, attachments=tuple(attachments), id=self.id or None)


def join(posted: Sequence[Posted]) -> Message:
    """Several of the user's messages as one, which has the id of the last."""
    messages = [each.as_message() for each in posted]
    text = "\n\n".join(each.text for each in messages if each.text)
    attachments = tuple(found for each in messages for found in each.attachments)
    if not text and not attachments:
        raise HTTPException(400, "The user's message is empty.")
    return Message("user", text, attachments=attachments, id=messages[-1].id)


class Answer(Wire, frozen=True):
    """The answer to one question of a paused run."""

    interrupt_id: str
    status: Literal["resolved", "cancelled"]
    payload: Any = None


@attrs.frozen
class Output:
    """What the browser says that a call gave."""

    value: Any = None
    error: str | None = None


@attrs.frozen(kw_only=True)
class ChatRequest:
    thread_id: str
    request_id: str = ""
    """The same for a request that is sent again."""
    messages: Sequence[Posted] = ()
    answers: Sequence[Answer] = ()
    outputs: Mapping[str, Output] = attrs.Factory(dict)
    """By the id of the call."""
    regenerate: Literal["no", "maybe", "yes"] = "no"
    """Whether a last message that the server has already is a request for another answer."""
    uses_interrupts: bool = False
    """Whether each open question must be answered, by its id, before the thread can go on."""
    tools: Any = None
    context: Any = None
    state: Any = None

    @property
    def unanswered(self) -> Sequence[Posted]:
        """The user's messages that come after the model's last."""
        start = len(self.messages)
        while start and self.messages[start - 1].role == "user":
            start -= 1
        return self.messages[start:]
