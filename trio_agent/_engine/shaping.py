"""The history hook: it shapes what each request carries, while the journal keeps everything."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import attrs

from .._core import journal as j
from .._core.errors import ContextWindowError
from .._core.history import sendable
from .._core.jsontext import encode, valid_text
from .._core.messages import Message
from .._core.model import ModelClient, ModelRequest, ModelResponse, Usage
from .._schema.values import to_json
from .._tools.callbacks import MaybeAwaitable, invoke
from .._tools.context import as_json
from .execution import Execution
from .requesting import Attempts

# What a message and an attachment are taken to cost, in bytes of text.
FRAMING = 16
ATTACHMENT = 6000


class Sendable(tuple[Message, ...]):
    """Messages that are known to need no mending. A slice or a sum of them is a plain tuple."""

    __slots__ = ()


@attrs.frozen
class HistoryView:
    """What a `shape_history` hook is given. The hook returns the messages to send.

    `request` is the whole request, unshaped. `overflows` counts the times that the provider has
    found it too long in this step: the hook must then return less than it did the last time. If it
    does not, nothing is sent, and that counts as another overflow.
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
    def input_index(self) -> int:
        """Where this run's input is in `messages`. What comes before it is earlier history."""
        record = self._x.record
        return len(record.inherited) + len(record.began.history)

    @property
    def scratch(self) -> dict[Any, Any]:
        """A place for the hook's caches. It starts empty in each run and each continuation."""
        if self._x.scratch is None:
            self._x.scratch = {}
        return self._x.scratch

    @property
    def last_usage(self) -> Usage | None:
        """What the provider counted for the run's latest reply, if there is one."""
        steps = self._x.record.steps
        return steps[-1].reply.response.usage if steps else None

    def recall(self, key: str) -> Any:
        """What was last remembered under `key` in this run or its conversation, else `None`."""
        return to_json(self._x.record.notes.get(key))

    def remember(self, key: str, value: Any) -> None:
        """Journal a JSON value, so that it is not worked out again after a pause or a crash.

        Raises `ValueError` if `value` is not JSON.
        """
        self._x.log.write(j.Noted(valid_text(key), as_json(value, "a note")))
        self._x.log.save_soon()

    async def generate(
        self, request: ModelRequest, client: ModelClient | None = None
    ) -> ModelResponse:
        """Make a request of the hook's own, with the run's client unless you give another.

        It is retried like any other, and its usage counts towards the run's. Raises `ModelError`.
        It is cancelled with the run.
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
    messages = await _shape(x, hook, request, 0)
    retries = iter(range(1, x.agent.limits.max_context_retries + 1))
    while True:
        try:
            return await attempts.reply(attrs.evolve(request, messages=messages))
        except ContextWindowError as error:
            if attempts.deltas is not None and attempts.deltas.published:
                raise
            refused = sum(map(size_of, messages))
            for overflows in retries:
                messages = await _shape(x, hook, request, overflows)
                if sum(map(size_of, messages)) < refused:
                    break
            else:
                error.add_note(
                    "shape_history gave no request that fits, within Limits.max_context_retries."
                )
                raise


async def _shape(
    x: Execution, hook: HistoryHook, request: ModelRequest, overflows: int
) -> tuple[Message, ...]:
    whole = tuple(request.messages)
    shaped = await invoke(hook, HistoryView(whole, request, overflows, x))
    if shaped is None:
        raise TypeError("shape_history must return the messages to send, not None")
    messages = shaped if shaped is whole or type(shaped) is Sendable else tuple(sendable(shaped))
    if not messages:
        raise ValueError("shape_history left no message to send")
    return messages


def size_of(message: Message) -> int:
    """About how many bytes of a request `message` takes."""
    size = text_size(message.text) + len(message.tool_call_id or "")
    for call in message.tool_calls:
        size += FRAMING + len(call.id) + len(call.name) + text_size(call.arguments)
    if message.native is not None:  # which may repeat the text and the calls
        size = max(size, len(encode(message.native.parts)))
    return FRAMING + size + ATTACHMENT * len(message.attachments)


def text_size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))
