"""Receives one HTTP reply: enforces its deadlines and size limit, and passes it to a `Reply`."""

import math
from collections.abc import Callable

import attrs
import trio

from .._core.errors import ModelError
from ._fields import parse
from ._protocol import Codec, Framing
from ._reply import Reply

# How long to wait for the body to end after a stream's last event, so as to reuse the connection.
_LINGER_SECONDS = 1
# An error's status matters more than its body, so the body gets little room and time.
_ERROR_BYTES, _ERROR_SECONDS = 2**20, 5


@attrs.frozen
class Limits:
    """How long, in seconds, and how large a reply may be."""

    max_bytes: int
    # For the whole of a reply that is not streamed.
    plain: float = 900
    # For the whole of a stream. The longest replies of slow models take more than an hour.
    stream: float = 7200
    # For a stream that sends nothing at all.
    silence: float = 300
    # For a stream that sends only keep-alives, as Claude's does while it thinks in private.
    no_progress: float = 1200

    @classmethod
    def of(cls, timeout: float | None, idle_timeout: float | None, max_bytes: int) -> "Limits":
        """Apply the client's options. Each timeout that is set replaces two defaults."""
        limits = cls(max_bytes)
        if timeout is not None:
            limits = attrs.evolve(limits, plain=timeout, stream=timeout)
        if idle_timeout is not None:
            limits = attrs.evolve(limits, silence=idle_timeout, no_progress=idle_timeout)
        return limits


class Exchange:
    """One request's reply. Post the request inside `scope`, and then call `finish`."""

    def __init__(
        self,
        codec: Codec,
        reply: Reply,
        limits: Limits,
        stream: bool,
        on_accepted: Callable[[], None],
    ) -> None:
        self.status: int | None = None
        self.headers: dict[str, str] = {}
        self.scope = trio.CancelScope()
        self._codec = codec
        self.reply = reply
        self._limits = limits
        self._stream = stream
        self._on_accepted = on_accepted
        self._room = limits.max_bytes
        self._framing: Framing | None = None
        self._chunks: list[bytes] = []
        self._total = limits.stream if stream else limits.plain
        self._progress_at = now = trio.current_time()
        self._ends_at = now + self._total
        self._renew_at = -math.inf
        # A plain reply sends nothing until it is finished, so its silence is no sign of trouble.
        self.scope.deadline = min(self._ends_at, now + limits.silence if stream else math.inf)

    @property
    def is_stream(self) -> bool:
        """Whether the reply has turned out to be a stream of events."""
        return self._framing is not None

    def start(self, status: int, headers: dict[str, str]) -> None:
        """Receive the status and the headers, whose names are in lower case."""
        self.status, self.headers = status, headers
        if status >= 300:
            self._room = _ERROR_BYTES
            self.scope.deadline = min(self.scope.deadline, trio.current_time() + _ERROR_SECONDS)
        else:
            self._on_accepted()
            content_type = headers.get("content-type", "").lower()
            self._framing = self._codec.framing(content_type, self._stream)

    def feed(self, chunk: bytes) -> None:
        """Receive the next piece of the body."""
        self._room -= len(chunk)
        if self._room < 0:
            raise ModelError(
                f"The reply is larger than max_reply_bytes ({self._limits.max_bytes:,}). "
                "Set max_output_tokens, or raise that limit."
            )
        if self._framing is None:
            self._chunks.append(chunk)
            return
        now = trio.current_time()
        for name, data in self._framing.feed(chunk):
            if self.reply.read_event(name, data):
                self._progress_at = now
        if self.reply.complete:
            self.scope.deadline = min(self._ends_at, self._progress_at + _LINGER_SECONDS)
        elif now >= self._renew_at:
            # Moving a deadline costs as much as reading an event, so a burst moves it only once.
            limits = self._limits
            self._renew_at = now + min(0.05, limits.silence / 100)
            self.scope.deadline = min(
                self._ends_at, now + limits.silence, self._progress_at + limits.no_progress
            )

    def finish(self, error: ModelError | None) -> None:
        """Raise `ModelError` unless the reply arrived. `error` is what the post raised, if any."""
        if self.status is not None and self.status >= 300:
            raise self._codec.error(self.status, self.headers, b"".join(self._chunks))
        if error is not None:
            # A connection that breaks after the last event has lost nothing. An error with a
            # status was reported by the provider, and counts even then.
            if not self.reply.complete or error.status is not None:
                raise error
        elif self.scope.cancelled_caught:
            if not self.reply.complete:
                raise self._timeout_error()
        elif self._framing is None:
            self.reply.read_body(parse(b"".join(self._chunks)))
        else:
            for name, data in self._framing.close():
                self.reply.read_event(name, data)
            if self._is_known_whole():
                self.reply.read_end()

    def _is_known_whole(self) -> bool:
        # Without either header, a body ends when the connection closes, which is also how a cut
        # looks. Then the evidence is the usage, which providers send last.
        has_length = "content-length" in self.headers or "transfer-encoding" in self.headers
        return has_length or self.reply.usage.total_tokens > 0

    def _timeout_error(self) -> ModelError:
        if self.scope.deadline < self._ends_at:
            what = f"The stream made no progress for {self.scope.deadline - self._progress_at:g} s"
            option = "idle_timeout"
        else:
            what, option = f"The reply took more than {self._total:g} s", "timeout"
        return ModelError(f"{what}. Try again, or raise the client's {option}.", retryable=True)
