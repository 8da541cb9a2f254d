"""The seam between the HTTP client and a provider's protocol.

A `Codec` says where a request goes, what it holds, and how the reply is framed and read. It does
no I/O. A `Signer` adds the headers that prove who is asking, and may do I/O. The client does the
rest in the same way for every protocol: connections, deadlines, rate limits and prices.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, ClassVar, Protocol, Self

import attrs

from .._core.errors import ModelError
from .._core.model import ModelRequest, Sink
from ._endpoint import Endpoint
from ._failures import refused
from ._overlay import json_object
from ._reply import Reply
from ._sse import EventParser


@attrs.frozen
class HttpRequest:
    """A POST request that is about to be sent."""

    url: str = attrs.field(repr=False)
    """The full address."""
    headers: Mapping[str, str] = attrs.field(repr=False)
    """The headers so far, with lower-case names."""
    body: bytes = attrs.field(repr=False)
    """The exact bytes that will be sent."""


Signer = Callable[[HttpRequest], Awaitable[Mapping[str, str]]]
"""An async function that returns the headers that authenticate a request."""


class Framing(Protocol):
    """Splits a streamed body into events. Each event is a name, which may be empty, and data."""

    def feed(self, chunk: bytes, /) -> Iterable[tuple[bytes, bytes]]:
        """Return the events that `chunk` completes. A chunk can end anywhere."""

    def close(self) -> Iterable[tuple[bytes, bytes]]:
        """Return any events that are left when the body ends."""


def is_stream_of(kind: str, content_type: str, asked_for_stream: bool) -> bool:
    """Whether a body is that `kind` of stream. An unknown type is taken as what was asked for."""
    is_document = "json" in content_type or "html" in content_type
    return kind in content_type or (asked_for_stream and not is_document)


class Codec(ABC):
    """One protocol. Subclass this, and pass the class to `open_client` as `protocol`.

    A subclass sets `protocol`, `path` and `reply_type`, and implements `body`. The other methods
    have defaults that suit a JSON API with server-sent events.

    Args:
        endpoint: The server that requests go to.
        extra_body: The client's `extra_body`.
        strict: Whether the provider may be asked to enforce schemas.

    Raises:
        TypeError: `extra_body` holds a value that is not JSON.
    """

    protocol: ClassVar[str]
    """The protocol's name."""
    path: ClassVar[str] = ""
    """What `url` adds to the client's `base_url`."""
    reply_type: ClassVar[type[Reply]]
    """The class that reads a reply."""
    key_header: ClassVar[str] = "authorization"
    """The header that carries `api_key`. In `authorization`, the key is a bearer token."""

    def __init__(self, endpoint: Endpoint, extra_body: Mapping[str, Any], strict: bool) -> None:
        self.endpoint = endpoint
        """The server that requests go to."""
        self.origin = endpoint.origin(self.protocol)
        """The `Native.origin` of replies that came from this server on this protocol."""
        self.extra_body = json_object(extra_body)
        """A copy of the client's `extra_body`."""
        self.strict = strict
        """Whether the provider may be asked to enforce schemas."""

    @abstractmethod
    def body(self, request: ModelRequest, model: str, stream: bool) -> bytes:
        """Encode `request` for `model`. Raise `ModelError` if the protocol cannot express it."""

    def for_model(self, model: str) -> Self:
        """Return the codec that writes requests for `model`. The client remembers the result."""
        return self

    def url(self, model: str, stream: bool) -> str:
        """Return the address that a request is posted to."""
        return self.endpoint.url(self.path)

    def headers(self, headers: dict[str, str]) -> dict[str, str]:
        """Return a request's headers, given the client's. Names are in lower case."""
        return headers

    def must_stream(self, request: ModelRequest, model: str) -> bool:
        """Whether to ask for a stream even when the caller wants only the finished reply."""
        return False

    def reply(self, request: ModelRequest, model: str, sink: Sink | None) -> Reply:
        """Return a new reader for the reply to `request`."""
        if sink is None:
            return self.reply_type(None, None)
        return self.reply_type(sink, request.on_tool_call, request.on_tool_arguments)

    def framing(self, content_type: str, stream: bool) -> Framing | None:
        """Return the parser for a reply's body, or `None` if the body is one JSON value.

        The content type decides. `stream`, which is what was asked for, matters only when the
        server does not say what it sent.
        """
        return EventParser() if is_stream_of("event-stream", content_type, stream) else None

    def error(self, status: int, headers: Mapping[str, str], body: bytes) -> ModelError:
        """Return the error for a reply with a status of 300 or more."""
        return refused(status, headers, body)

    def after_refusal(self, refusal: str, request: ModelRequest) -> Self | None:
        """Return a codec that leaves out what the server refused with HTTP 400 or 422, or `None`.

        The client sends `request` again with that codec, if its body differs. If that works, the
        client keeps the codec for the model. Only leave out what the application did not ask for.
        """
        return None
