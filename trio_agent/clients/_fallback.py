"""Fallback from one client to the next."""

from collections.abc import Callable

import attrs

from .._core.errors import ModelError
from .._core.messages import ToolCall
from .._core.model import ModelClient, ModelRequest, ModelResponse, Sink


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

    A model named by the agent goes to the first client only: the others use their own.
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
        errors: list[ModelError] = []
        for client in self._clients:
            try:
                return await client.generate(request, witness)
            except ModelError as error:
                errors.append(error)
            if witness and witness.published:
                chosen = errors[-1]
                break
            request = attrs.evolve(request, model=None)
        else:
            chosen = next((error for error in errors if error.retryable), errors[0])
        for number, other in enumerate(errors, 1):
            if other is not chosen:
                chosen.add_note(f"Client {number} failed too: {other}")
        raise chosen
