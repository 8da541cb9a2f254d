"""A model that says what the test tells it to."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import cast

import attrs
import trio

from .._core.jsontext import shorten
from .._core.messages import ToolCall
from .._core.model import NO_USAGE, ModelRequest, ModelResponse, Sink, Usage
from .._tools.checks import check_seconds, check_type
from ._histories import HistoryChecker

_ARGUMENT_CHARS = 16  # the size of each streamed piece of a call's arguments


@attrs.frozen
class Reasoning:
    """A piece of the model's reasoning, in a `Streamed` reply."""

    delta: str
    """The text."""


Piece = str | Reasoning | ToolCall | float | BaseException


class Streamed:
    """A reply that arrives piece by piece.

    A request that is not streamed takes as long and ends in the same way, but sees no deltas.

    Args:
        *pieces: Each is text, `Reasoning`, a `ToolCall`, seconds to wait, or an exception to raise.
        usage: What the reply costs.
        finish_reason: By default, `tool_calls` if there are calls, and otherwise `stop`.
    """

    def __init__(
        self, *pieces: Piece, usage: Usage = NO_USAGE, finish_reason: str | None = None
    ) -> None:
        for piece in pieces:
            check_type("a piece", piece, Piece | int, "text, Reasoning, a call, a wait or an error")
        calls = [piece for piece in pieces if isinstance(piece, ToolCall)]
        self.pieces = pieces
        self.response = ModelResponse(
            "".join(piece for piece in pieces if isinstance(piece, str)),
            calls,
            usage,
            finish_reason or ("tool_calls" if calls else "stop"),
            "".join(piece.delta for piece in pieces if isinstance(piece, Reasoning)),
        )


Failure = BaseException | type[BaseException]
Said = str | ToolCall | Sequence[ToolCall] | ModelResponse | Streamed | Failure
Reply = Said | Callable[[ModelRequest], Said | Awaitable[Said]]


class ScriptedClient:
    """A `ModelClient` that gives each of `replies` in turn.

    Args:
        *replies: Each is text, calls, a `ModelResponse`, `Streamed`, or an exception (or its
            class) to raise. It can also be `fn(request)`, plain or async, that returns one of them.
        repeat: With `True`, the last reply answers every later request too.
        latency: Seconds before each reply begins.
    """

    requests: list[ModelRequest]
    """Every request so far, in order."""

    def __init__(self, *replies: Reply, repeat: bool = False, latency: float = 0) -> None:
        self._replies = [reply if _is_function(reply) else _checked(reply) for reply in replies]
        self._repeat = repeat
        self._latency = check_seconds("latency", latency, zero=True)
        self._histories = HistoryChecker()
        self.requests = []

    async def generate(self, request: ModelRequest, sink: Sink | None = None) -> ModelResponse:
        """Give the next reply, which is used up even if the request is cancelled.

        Args:
            request: What is asked.
            sink: Gets the reply's pieces, if the request is streamed.

        Raises:
            ModelError: A provider would refuse the request's history.
            AssertionError: The script has run out.
        """
        number, count = len(self.requests), len(self._replies)
        self.requests.append(request)
        await trio.sleep(self._latency)
        self._histories.check(request.messages)
        if number >= count and not (self._repeat and count):
            raise AssertionError(_ran_out(count, number, request))
        said: object = self._replies[min(number, count - 1)]
        if callable(said):
            said = said(request)
            said = _checked(await said if inspect.isawaitable(said) else said)
        if isinstance(said, Streamed):
            await _play(said.pieces, request, sink)
            return said.response
        assert isinstance(said, ModelResponse)
        if sink is not None:
            await _play([Reasoning(said.reasoning), said.text, *said.tool_calls], request, sink)
        return said


async def _play(pieces: Iterable[Piece], request: ModelRequest, sink: Sink | None) -> None:
    """Deliver each piece as a streaming client would."""
    for piece in pieces:
        match piece:
            case BaseException():
                raise piece
            case int() | float():
                await trio.sleep(piece)
            case str() if sink is not None and piece:
                sink.text(piece)
            case Reasoning(delta) if sink is not None and delta:
                sink.reasoning(delta)
            case ToolCall() if sink is not None:
                _stream_call(piece, request)


def _stream_call(call: ToolCall, request: ModelRequest) -> None:
    if request.on_tool_arguments is not None:
        for start in range(0, len(call.arguments), _ARGUMENT_CHARS):
            delta = call.arguments[start : start + _ARGUMENT_CHARS]
            request.on_tool_arguments(call.id or "", call.name or "", delta)
    if request.on_tool_call is not None:
        request.on_tool_call(call)


def _is_function(reply: object) -> bool:
    return callable(reply) and not isinstance(reply, type)


def _checked(said: object) -> ModelResponse | Streamed:
    match said:
        case ModelResponse() | Streamed():
            return said
        case BaseException():
            return Streamed(said)
        case type() if issubclass(said, BaseException):
            return Streamed(said("a scripted failure"))
        case str():
            return ModelResponse(said, finish_reason="stop")
        case ToolCall():
            return _checked([said])
        case [*calls] if all(isinstance(call, ToolCall) for call in calls):
            return ModelResponse(tool_calls=cast(list[ToolCall], calls), finish_reason="tool_calls")
    raise TypeError(
        "a reply is a text, a list of ToolCall, a ModelResponse, Streamed, an exception or "
        f"a function, not {shorten(repr(said), 200)}"
    )


def _ran_out(count: int, number: int, request: ModelRequest) -> str:
    text = f"the script ran out: it has {count} replies, and this is request {number + 1}"
    if request.messages:
        last = request.messages[-1]
        text += f", which ends with the {last.role} message {shorten(last.text, 200)!r}"
    return f"{text}. Add a reply, or pass repeat=True"
