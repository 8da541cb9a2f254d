"""A real client's requests and replies as a file, and a client that plays the file back.

Recording is done at the `ModelClient` seam, where there are no headers. An exchange that `follows`
an earlier one holds only its new messages and changed settings, so the file grows with the run.
"""

import difflib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, Self

import attrs
import msgspec
import trio

from .._core.attachments import read_attachment
from .._core.errors import ContextWindowError, ModelError
from .._core.jsontext import dumps, encode, loads, shorten
from .._core.messages import Message, ToolCall
from .._core.model import ModelClient, ModelRequest, ModelResponse, Sink
from .scripted import Piece, Reasoning, play

_SETTINGS = [
    field.name
    for field in attrs.fields(ModelRequest)
    if field.name not in ("messages", "tools", "on_tool_call", "on_tool_arguments", "client")
]
_SHORTEST_KEY = 8  # less is a stand-in such as "none", and would be found all over the place


class _Failure(msgspec.Struct, omit_defaults=True):
    message: str
    status: int | None = None
    request_id: str | None = None
    retryable: bool = False
    diagnostics: dict[str, Any] | None = None
    retry_after: float | None = None
    context_window: bool = False


class _Exchange(msgspec.Struct, omit_defaults=True, kw_only=True):
    """With neither `response` nor `error`, the request was cancelled."""

    follows: int | None = None
    settings: dict[str, Any] = {}
    messages: list[Any]
    stream: list[tuple[Literal["text", "reasoning", "call"], Any]] = []
    response: ModelResponse | None = None
    error: _Failure | None = None


class _File(msgspec.Struct):
    format: Literal[1]
    exchanges: list[_Exchange]


_read_file = msgspec.json.Decoder(_File, dec_hook=lambda _, stored: read_attachment(stored)).decode


@attrs.frozen
class _Asked:
    """A request as JSON values."""

    settings: dict[str, Any]
    messages: list[Any]

    def lines(self) -> list[str]:
        return _readable(encode(self)).splitlines()


class _Redactor:
    def __init__(self, secrets: Iterable[str]) -> None:
        if isinstance(secrets, str):
            raise TypeError("secrets must be a list of strings, not one string")
        endings = ("_API_KEY", "_AUTH_TOKEN")
        keys = [key for name, key in os.environ.items() if name.upper().endswith(endings)]
        found = {*filter(None, secrets), *(key for key in keys if len(key) >= _SHORTEST_KEY)}
        # A secret in a call's arguments is inside JSON text, so it may be escaped.
        found |= {dumps(secret)[1:-1] for secret in found}
        self._secrets = sorted(found, key=len, reverse=True)
        self._messages: dict[int, tuple[Message, Any]] = {}  # by id, so each is encoded once

    def clean(self, value: Any) -> Any:
        """The JSON form of `value`, without the secrets."""
        return self._scrub(loads(encode(value)))

    def _scrub(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._scrub(key): self._scrub(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self._scrub(each) for each in value]
        if isinstance(value, str):
            for secret in self._secrets:
                value = value.replace(secret, "[redacted]")
        return value

    def asked(self, request: ModelRequest) -> _Asked:
        settings = {name: getattr(request, name) for name in _SETTINGS}
        settings["tools"] = [
            {"id": tool.id, "description": tool.description, "parameters": dict(tool.parameters)}
            for tool in request.tools
        ]
        return _Asked(self.clean(settings), list(map(self._message, request.messages)))

    def _message(self, message: Message) -> Any:
        if id(message) not in self._messages:
            # The provider's own parts are in the reply that brought them.
            parts = self.clean(message) | dict.fromkeys(
                ("native", "id", "created_at", "from_library", "pinned")
            )
            self._messages[id(message)] = message, {k: part for k, part in parts.items() if part}
        return self._messages[id(message)][1]


class RecordingClient:
    """Passes requests on to `client`. Use it in a `with` block, whose end writes `path`.

    The values of environment variables named `*_API_KEY` or `*_AUTH_TOKEN`, and any `secrets`,
    are redacted wherever they appear. A block that made no request leaves the file alone.
    """

    def __init__(
        self, client: ModelClient, path: str | os.PathLike[str], *, secrets: Iterable[str] = ()
    ) -> None:
        self._client = client
        self._path = Path(path)
        self._redactor = _Redactor(secrets)
        self._asked: list[_Asked] = []
        self._exchanges: list[_Exchange] = []
        self._open = False

    def __enter__(self) -> Self:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._open = True
        return self

    def __exit__(self, *_raised: object) -> None:
        self._open = False
        if self._exchanges:
            for exchange in self._exchanges:
                exchange.stream = self._without_split_secrets(exchange.stream)
            document = encode(self._redactor.clean(_File(1, self._exchanges)))
            self._path.write_text(_readable(document) + "\n", encoding="utf-8")

    async def generate(self, request: ModelRequest, sink: Sink | None = None) -> ModelResponse:
        """Ask the real client, and keep its reply, its `ModelError`, or that it was cancelled."""
        if not self._open:
            raise RuntimeError("use RecordingClient in a `with` block, or nothing would be written")
        exchange = self._begin(self._redactor.asked(request))
        tap = None if sink is None else _Tap(exchange, request, sink)
        if tap and request.on_tool_call:
            request = attrs.evolve(request, on_tool_call=tap.call)
        try:
            exchange.response = await self._client.generate(request, tap)
        except ModelError as error:
            exchange.error = _Failure(
                str(error), error.status, error.request_id, error.retryable, error.diagnostics,
                error.retry_after, isinstance(error, ContextWindowError),
            )  # fmt: skip
            raise
        except Exception as error:
            exchange.error = _Failure(f"the model client raised {type(error).__name__}")
            raise
        return exchange.response

    def _begin(self, asked: _Asked) -> _Exchange:
        follows, before = None, _NOTHING
        for number in reversed(range(len(self._asked))):
            earlier = self._asked[number]
            if asked.messages[: len(earlier.messages)] == earlier.messages:
                follows, before = number, earlier
                break
        changed = {k: value for k, value in asked.settings.items() if value != before.settings[k]}
        messages = asked.messages[len(before.messages) :]
        self._asked.append(asked)
        self._exchanges.append(_Exchange(follows=follows, settings=changed, messages=messages))
        return self._exchanges[-1]

    def _without_split_secrets(self, stream: list[Any]) -> list[Any]:
        for kind in ("reasoning", "text"):
            whole = "".join(delta for each, delta in stream if each == kind)
            if self._redactor.clean(whole) != whole:
                stream = [(kind, whole), *(piece for piece in stream if piece[0] != kind)]
        return stream


_NOTHING = _Asked({**dict.fromkeys(_SETTINGS), "tools": []}, [])


@attrs.frozen
class _Tap:
    _exchange: _Exchange
    _request: ModelRequest
    _sink: Sink

    def text(self, delta: str, /) -> None:
        self._exchange.stream.append(("text", delta))
        self._sink.text(delta)

    def reasoning(self, delta: str, /) -> None:
        self._exchange.stream.append(("reasoning", delta))
        self._sink.reasoning(delta)

    def call(self, call: ToolCall) -> None:
        assert self._request.on_tool_call is not None
        self._exchange.stream.append(("call", attrs.asdict(call)))
        self._request.on_tool_call(call)


class ReplayClient:
    """Answers from the file that a `RecordingClient` wrote, with no network and no delay.

    Each recorded exchange is used once, by an equal request, in whatever order those come.
    Raises `OSError` if the file cannot be read, and `ValueError` if it is not a recording.
    """

    def __init__(self, path: str | os.PathLike[str], *, secrets: Iterable[str] = ()) -> None:
        self._path = path
        self._redactor = _Redactor(secrets)
        self._unused: list[tuple[_Asked, _Exchange]] = []
        try:
            for exchange in _read_file(Path(path).read_bytes()).exchanges:
                before = _NOTHING if exchange.follows is None else self._unused[exchange.follows][0]
                settings = before.settings | exchange.settings
                asked = _Asked(settings, before.messages + exchange.messages)
                self._unused.append((asked, exchange))
        except (msgspec.DecodeError, IndexError) as error:
            raise ValueError(f"{path} is not a recording, or it is damaged: {error}") from None

    @property
    def unused(self) -> int:
        """How many recorded exchanges no request has asked for yet."""
        return len(self._unused)

    async def generate(self, request: ModelRequest, sink: Sink | None = None) -> ModelResponse:
        """Give the recorded reply or error; a request that was cancelled waits to be again.

        Raises `AssertionError`, with the difference, if no recorded request is equal.
        """
        await trio.lowlevel.checkpoint()
        exchange = self._take(self._redactor.asked(request))
        await play([_piece(kind, value) for kind, value in exchange.stream], request, sink)
        if exchange.error is not None:
            fields = msgspec.structs.asdict(exchange.error)
            raise (ContextWindowError if fields.pop("context_window") else ModelError)(**fields)
        if exchange.response is None:
            await trio.sleep_forever()
        return exchange.response

    def _take(self, asked: _Asked) -> _Exchange:
        for position, (recorded, _) in enumerate(self._unused):
            if recorded == asked:
                return self._unused.pop(position)[1]
        problem = f"{self._path} has no more requests"
        if self._unused:
            nearest = min((each for each, _ in self._unused), key=lambda x: _distance(x, asked))
            lines = difflib.unified_diff(
                nearest.lines(), asked.lines(), "recorded", "requested", lineterm=""
            )
            problem = f"the request differs from the one in {self._path}:\n" + "\n".join(lines)
        raise AssertionError(f"{shorten(problem, 10_000)}\nIf the change is meant, record again.")


def _piece(kind: str, value: Any) -> Piece:
    return ToolCall(**value) if kind == "call" else value if kind == "text" else Reasoning(value)


def _distance(one: _Asked, other: _Asked) -> int:
    same = sum(a == b for a, b in zip(one.messages, other.messages, strict=False))
    return max(len(one.messages), len(other.messages)) - same + (one.settings != other.settings)


def _readable(document: bytes) -> str:
    return msgspec.json.format(document).decode()
