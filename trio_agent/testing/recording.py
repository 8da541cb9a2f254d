"""Records a real client's requests and replies in a file, and plays that file back.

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

# `extra_body` may hold credentials, so it is neither recorded nor compared.
_NOT_SETTINGS = ("messages", "tools", "extra_body", "client", "on_tool_call", "on_tool_arguments")
_SETTINGS = [field.name for field in attrs.fields(ModelRequest) if field.name not in _NOT_SETTINGS]
_SHORTEST_KEY = 8  # a shorter one is a placeholder such as "none", which ordinary text contains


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
    messages: list[dict[str, Any]]
    stream: list[tuple[Literal["text", "reasoning", "arguments", "call"], Any]] = []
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
            # `native` is recorded with the reply, and the rest is not sent to the model.
            parts = self.clean(message) | dict.fromkeys(
                ("native", "id", "created_at", "from_library", "pinned", "unanswered")
            )
            self._messages[id(message)] = message, _without_blanks(parts)
        return self._messages[id(message)][1]


def _without_blanks(message: dict[str, Any]) -> dict[str, Any]:
    """Leave out empty fields, so that a field which a later release adds changes no recording."""
    kept = {name: value for name, value in message.items() if value}
    if "attachments" in kept:
        kept["attachments"] = list(map(_without_blanks, kept["attachments"]))
    return kept


class RecordingClient:
    """Passes requests on to `client`. Use it in a `with` block, whose end writes `path`.

    Args:
        client: The real client.
        path: The file to write. A block that makes no request leaves it alone.
        secrets: Texts to redact wherever they appear. The values of environment variables named
            `*_API_KEY` or `*_AUTH_TOKEN` are always redacted.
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
        """Ask the real client, and record its reply, its error, or the request's cancellation.

        Args:
            request: What to ask.
            sink: Gets the reply's pieces, if the request is streamed.

        Raises:
            ModelError: The real client raised it.
            RuntimeError: This client is not inside its `with` block.
        """
        if not self._open:
            raise RuntimeError("use RecordingClient in a `with` block, or nothing would be written")
        exchange = self._begin(self._redactor.asked(request))
        tap = None if sink is None else _Tap(exchange, request, sink)
        if tap and request.on_tool_call:
            request = attrs.evolve(request, on_tool_call=tap.call)
        if tap and request.on_tool_arguments:
            request = attrs.evolve(request, on_tool_arguments=tap.arguments)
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
        arguments: dict[str, str] = {}
        for call_id, _name, delta in (value for kind, value in stream if kind == "arguments"):
            arguments[call_id] = arguments.get(call_id, "") + delta
        if self._redactor.clean(arguments) != arguments:  # the reply has them whole, and redacted
            stream = [piece for piece in stream if piece[0] != "arguments"]
        return stream


# A setting that a recording does not mention has its default, even if it is newer than the file.
_NOTHING = _Redactor(()).asked(ModelRequest())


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

    def arguments(self, call_id: str, name: str, delta: str) -> None:
        assert self._request.on_tool_arguments is not None
        self._exchange.stream.append(("arguments", [call_id, name, delta]))
        self._request.on_tool_arguments(call_id, name, delta)

    def call(self, call: ToolCall) -> None:
        assert self._request.on_tool_call is not None
        self._exchange.stream.append(("call", attrs.asdict(call)))
        self._request.on_tool_call(call)


class ReplayClient:
    """Answers from the file that a `RecordingClient` wrote, with no network and no delay.

    Each recorded exchange answers one equal request. The requests may come in any order.

    Args:
        path: The recording.
        secrets: The `secrets` that it was recorded with.

    Raises:
        OSError: The file cannot be read.
        ValueError: It is not a recording.
    """

    def __init__(self, path: str | os.PathLike[str], *, secrets: Iterable[str] = ()) -> None:
        self._path = path
        self._redactor = _Redactor(secrets)
        self._unused: list[tuple[_Asked, _Exchange]] = []
        try:
            for exchange in _read_file(Path(path).read_bytes()).exchanges:
                before = _NOTHING if exchange.follows is None else self._unused[exchange.follows][0]
                settings = before.settings | exchange.settings
                messages = list(map(_without_blanks, exchange.messages))
                asked = _Asked(settings, before.messages + messages)
                self._unused.append((asked, exchange))
        except (msgspec.DecodeError, IndexError) as error:
            raise ValueError(f"{path} is not a recording, or it is damaged: {error}") from None

    @property
    def unused(self) -> int:
        """How many recorded exchanges no request has asked for yet."""
        return len(self._unused)

    async def generate(self, request: ModelRequest, sink: Sink | None = None) -> ModelResponse:
        """Give the recorded reply. If the recorded request was cancelled, wait to be cancelled.

        Args:
            request: What is asked.
            sink: Gets the recorded pieces, if the request is streamed.

        Raises:
            ModelError: The recorded request failed.
            AssertionError: No recorded request is equal. The message shows the difference.
        """
        await trio.lowlevel.checkpoint()
        exchange = self._take(self._redactor.asked(request))
        if sink is not None:
            _play(exchange, request, sink)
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
        raise AssertionError(f"{shorten(problem, 10_000)}\nIf that is intended, record again.")


def _play(exchange: _Exchange, request: ModelRequest, sink: Sink) -> None:
    for kind, value in exchange.stream:
        if kind == "text":
            sink.text(value)
        elif kind == "reasoning":
            sink.reasoning(value)
        elif kind == "arguments" and request.on_tool_arguments is not None:
            request.on_tool_arguments(*value)
        elif kind == "call" and request.on_tool_call is not None:
            request.on_tool_call(ToolCall(**value))


def _distance(one: _Asked, other: _Asked) -> int:
    same = sum(a == b for a, b in zip(one.messages, other.messages, strict=False))
    return max(len(one.messages), len(other.messages)) - same + (one.settings != other.settings)


def _readable(document: bytes) -> str:
    return msgspec.json.format(document).decode()
