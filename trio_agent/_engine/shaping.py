"""The history hook: it shapes what each request carries, while the journal keeps everything."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import attrs

from .._core import journal as j
from .._core.errors import ContextWindowError
from .._core.history import sendable
from .._core.jsontext import valid_text
from .._core.messages import Message
from .._core.model import ModelClient, ModelRequest, ModelResponse, Usage
from .._schema.values import to_json
from .._tools.callbacks import MaybeAwaitable, invoke
from .._tools.context import as_json
from .execution import Execution
from .requesting import Attempts


@attrs.frozen
class HistoryView:
    """What a `shape_history` hook is given. The hook returns the messages to send.

    `request` is the whole request, unshaped. `overflows` counts the times that the provider has
    found it too long in this step: the hook must then return less than it did the last time.
    """

    messages: tuple[Message, ...]
    request: ModelRequest
    overflows: int
    _x: Execution = attrs.field(repr=False)

    @property
    def deps(self) -> Any:
        """The run's `deps`."""
        return self._x.deps

    @property
    def last_usage(self) -> Usage | None:
        """What the provider counted for the run's latest reply, if there is one."""
        steps = self._x.record.steps
        return steps[-1].reply.response.usage if steps else None

    def recall(self, key: str) -> Any:
        """What was last remembered under `key` in this run or its conversation, else `None`."""
        return to_json(self._x.record.notes.get(key))

    def remember(self, key: str, value: Any) -> None:
        """Journal a JSON value, so that it is not worked out again after a pause or a crash."""
        self._x.log.write(j.Noted(valid_text(key), as_json(value, "a note")))
        self._x.log.save_soon()

    async def generate(
        self, request: ModelRequest, client: ModelClient | None = None
    ) -> ModelResponse:
        """Make a request of the hook's own, with the run's client unless you give another.

        It is retried like any other, and its usage counts towards the run's.
        """
        response = await Attempts(self._x, aside_client=client or self._x.client).reply(request)
        self._x.log.write(j.Spent(response.usage))
        return response


HistoryHook = Callable[[HistoryView], MaybeAwaitable[Sequence[Message]]]


def request_within_window(
    x: Execution, attempts: Attempts, request: ModelRequest
) -> Awaitable[ModelResponse]:
    hook = x.agent.shape_history
    return attempts.reply(request) if hook is None else _shaped(x, hook, attempts, request)


async def _shaped(
    x: Execution, hook: HistoryHook, attempts: Attempts, request: ModelRequest
) -> ModelResponse:
    overflows = 0
    messages = await _shape(x, hook, request, overflows)
    while True:
        try:
            return await attempts.reply(attrs.evolve(request, messages=messages))
        except ContextWindowError:
            published = attempts.deltas is not None and attempts.deltas.published
            if published or overflows == x.agent.limits.max_context_retries:
                raise
            overflows += 1
            smaller = await _shape(x, hook, request, overflows)
            if _size(smaller) >= _size(messages):
                raise
            messages = smaller


async def _shape(
    x: Execution, hook: HistoryHook, request: ModelRequest, overflows: int
) -> tuple[Message, ...]:
    whole = tuple(request.messages)
    shaped = await invoke(hook, HistoryView(whole, request, overflows, x))
    messages = whole if shaped is whole else tuple(sendable(shaped))
    if not messages:
        raise ValueError("shape_history left no message to send")
    return messages


def _size(messages: Sequence[Message]) -> int:
    return sum(
        1 + len(message.text) + len(message.attachments)
        + sum(len(call.arguments) for call in message.tool_calls)
        for message in messages
    )  # fmt: skip
