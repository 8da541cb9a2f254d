"""Fallback from one client to the next."""

from collections.abc import Callable

import attrs

from .._core.errors import ModelError
from .._core.messages import ToolCall
from .._core.model import ModelClient, ModelRequest, ModelResponse, Sink
from ._client import HttpClient


@attrs.define
class _Witness:
    """Passes a reply on, and remembers whether any of it has been."""

    sink: Sink
    on_call: Callable[[ToolCall], None] | None
    published: bool = False

    def text(self, delta: str) -> None:
        self.published = True
        self.sink.text(delta)

    def reasoning(self, delta: str) -> None:
        self.published = True
        self.sink.reasoning(delta)

    def call(self, call: ToolCall) -> None:
        if self.on_call is not None:
            self.published = True
            self.on_call(call)


class FallbackClient:
    """Tries each client in turn until one answers. You open and close the clients.

    A model named by the agent goes to the first client only: the others use their own. A client
    that is cooling down after a 429 is tried last.
    """

    def __init__(self, first: ModelClient, /, *others: ModelClient) -> None:
        self._clients = (first, *others)
        for client in self._clients:
            if not callable(getattr(client, "generate", None)):
                raise TypeError(f"FallbackClient takes clients, not {type(client).__name__}")

    async def generate(self, request: ModelRequest, sink: Sink | None = None, /) -> ModelResponse:
        """Make one attempt with each client, but none after part of a reply was published.

        Raises a `ModelError` that has the other clients' as notes: the one that cut a reply short,
        else the first that is retryable, else the first. Cancellation passes through.
        """
        witness = None if sink is None else _Witness(sink, request.on_tool_call)
        if witness and request.on_tool_call:
            request = attrs.evolve(request, on_tool_call=witness.call)
        first, *others = self._clients
        own_model = attrs.evolve(request, model=None)
        attempts = [(first, request), *((client, own_model) for client in others)]
        errors: list[ModelError] = []
        for client, its_request in sorted(attempts, key=_must_wait):
            try:
                return await client.generate(its_request, witness)
            except ModelError as error:
                errors.append(error)
            if witness and witness.published:
                chosen = errors[-1]
                break
        else:
            chosen = next((error for error in errors if error.retryable), errors[0])
        for other in errors:
            if other is not chosen:
                chosen.add_note(f"Another client failed too: {other}")
        raise chosen


def _must_wait(attempt: tuple[ModelClient, ModelRequest]) -> bool:
    client, request = attempt
    return isinstance(client, HttpClient) and client.is_cooling_down(request.model)
