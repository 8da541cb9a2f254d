"""A model that says what the test tells it to."""

import inspect
from collections.abc import Awaitable, Callable, Sequence

import trio

from .._core.messages import ToolCall
from .._core.model import ModelRequest, ModelResponse, Sink

Said = str | ToolCall | Sequence[ToolCall] | ModelResponse | BaseException
Reply = Said | Callable[[ModelRequest], Said | Awaitable[Said]]


class ScriptedClient:
    """Gives each reply in turn: a text, calls, a `ModelResponse`, an exception or `fn(request)`.

    It records `requests`. With `repeat=True` the last reply is given for ever.
    """

    def __init__(self, *replies: Reply, repeat: bool = False) -> None:
        self._replies = replies
        self._repeat = repeat
        self.requests: list[ModelRequest] = []

    async def generate(self, request: ModelRequest, sink: Sink | None) -> ModelResponse:
        number = len(self.requests)
        self.requests.append(request)
        await trio.lowlevel.checkpoint()
        if number >= len(self._replies) and not (self._repeat and self._replies):
            raise AssertionError(f"the script has {len(self._replies)} replies, and ran out")
        reply = self._replies[min(number, len(self._replies) - 1)]
        said = reply(request) if callable(reply) else reply
        if inspect.isawaitable(said):
            said = await said
        if isinstance(said, BaseException):
            raise said
        if isinstance(said, ModelResponse):
            return said
        if isinstance(said, str):
            return ModelResponse(said, finish_reason="stop")
        calls = [said] if isinstance(said, ToolCall) else said
        return ModelResponse(tool_calls=calls, finish_reason="tool_calls")
