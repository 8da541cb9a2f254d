"""`FallbackClient`: tries another provider when one fails."""

from collections.abc import Callable
from typing import ParamSpec

import attrs

from .._core.errors import ModelError
from .._core.model import ModelClient, ModelRequest, ModelResponse, Sink
from ._client import HttpClient

P = ParamSpec("P")


@attrs.define
class _Relay:
    """Passes a streamed reply on, and records whether any part of it was published."""

    sink: Sink
    request: ModelRequest
    published: bool = False

    def text(self, delta: str) -> None:
        self.published = True
        self.sink.text(delta)

    def reasoning(self, delta: str) -> None:
        self.published = True
        self.sink.reasoning(delta)

    def _watched(self, callback: Callable[P, None] | None) -> Callable[P, None] | None:
        if callback is None:
            return None

        def relay(*args: P.args, **kwargs: P.kwargs) -> None:
            self.published = True
            callback(*args, **kwargs)

        return relay

    def watched_request(self) -> ModelRequest:
        return attrs.evolve(
            self.request,
            on_tool_call=self._watched(self.request.on_tool_call),
            on_tool_arguments=self._watched(self.request.on_tool_arguments),
        )


class FallbackClient:
    """Tries each client in turn until one answers. You open and close the clients.

    A model that the agent names goes only to the first client. The others use their own. A client
    on which the current key is cooling down after a 429 is tried last.

    Args:
        first: The preferred client.
        others: The clients to fall back on, in order.

    Raises:
        TypeError: An argument is not a client.
    """

    def __init__(self, first: ModelClient, /, *others: ModelClient) -> None:
        self._clients = (first, *others)
        for client in self._clients:
            if not callable(getattr(client, "generate", None)):
                raise TypeError(f"FallbackClient takes clients, not {type(client).__name__}")

    async def generate(self, request: ModelRequest, sink: Sink | None = None, /) -> ModelResponse:
        """Make one attempt with each client. Stop once part of a reply has been published.

        Cancellation passes through to the client that is being tried.

        Args:
            request: What to ask the model.
            sink: Receives the reply as it arrives.

        Raises:
            ModelError: No client answered. This is the error that interrupted a published reply,
                else the first retryable error, else the first. The others are added as notes.
        """
        relay = None if sink is None else _Relay(sink, request)
        errors: list[ModelError] = []
        for client, attempt in await self._attempts(relay.watched_request() if relay else request):
            try:
                return await client.generate(attempt, relay)
            except ModelError as error:
                errors.append(error)
            if relay and relay.published:
                chosen = errors[-1]
                break
        else:
            chosen = next((error for error in errors if error.retryable), errors[0])
        for other in errors:
            if other is not chosen:
                chosen.add_note(f"Another client failed too: {other}")
        raise chosen

    async def _attempts(self, request: ModelRequest) -> list[tuple[ModelClient, ModelRequest]]:
        ready: list[tuple[ModelClient, ModelRequest]] = []
        cooling: list[tuple[ModelClient, ModelRequest]] = []
        for client in self._clients:
            waits = isinstance(client, HttpClient) and await client.would_wait(request.model)
            (cooling if waits else ready).append((client, request))
            request = attrs.evolve(request, model=None)
        return ready + cooling
