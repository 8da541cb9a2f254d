"""What the three protocols' replies have in common. No I/O."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs

from .._core.errors import ModelError
from .._core.jsontext import dumps, loads
from .._core.messages import Message, Native, ToolCall
from .._core.model import NO_USAGE, REFUSED, Citation, HostedCall, Sink, Usage
from ._fields import Json, amount, count, details, label, malformed
from ._prices import Billing

# Stands between passages that something else separated, such as a hosted tool's work.
PARAGRAPH = "\n\n"
CUT_SHORT = ("length", *REFUSED)


@attrs.frozen
class Content:
    """What the model said."""

    text: str
    reasoning: str
    calls: list[ToolCall]
    parts: Sequence[Json]
    positions: dict[str, int]
    hosted_calls: tuple[HostedCall, ...] = ()
    citations: tuple[Citation, ...] = ()


class Reply(ABC):
    """Builds one reply, from a whole body or from a stream's events. Raises only `ModelError`."""

    def __init__(
        self,
        sink: Sink | None,
        on_call: Callable[[ToolCall], None] | None,
        on_arguments: Callable[[str, str, str], None] | None = None,
    ) -> None:
        self.complete = False
        self.finish_reason: str | None = None
        self.usage = NO_USAGE
        self.billing = Billing()
        self.id: str | None = None
        self.request_id: str | None = None
        self.model: str | None = None
        self.provider: str | None = None
        self.meta: Json | None = None
        self.said: list[str] = []
        self.thought: list[str] = []
        self.announced: list[ToolCall] = []
        self._sink = sink
        self._on_call = on_call
        self._on_arguments = on_arguments
        self._announcing = on_call is not None

    @abstractmethod
    def read_body(self, body: Json) -> None: ...

    @abstractmethod
    def read_event(self, name: bytes, data: bytes) -> bool:
        """Take one event, and say whether it was progress rather than a keep-alive."""

    @abstractmethod
    def content(self) -> Content: ...

    def read_end(self) -> None:  # noqa: B027
        """Called when a stream's HTTP body has ended and is known not to have been cut short."""

    def resume(self, origin: str) -> Message | None:
        """If the provider only paused, the message that makes it go on, into this same reply."""
        return None

    def say(self, delta: str) -> None:
        if delta:
            self.said.append(delta)
            if self._sink is not None:
                self._sink.text(delta)

    def think(self, delta: str) -> None:
        if delta:
            self.thought.append(delta)
            if self._sink is not None:
                self._sink.reasoning(delta)

    def show_arguments(self, call_id: str, name: str, delta: str) -> None:
        """Publish the next piece of a call's arguments."""
        if delta and self._on_arguments is not None:
            self._on_arguments(call_id, name, delta)

    def announce(self, calls: Iterable[ToolCall]) -> None:
        """Pass on `calls`, which follow those announced, until one proves not to be whole."""
        if not self._announcing or self._on_call is None:
            return
        for call in calls:
            if not call.name or not is_object(call.arguments):
                self._announcing = False  # It and the later ones wait for the reply's end.
                return
            self.announced.append(call)
            self._on_call(call)

    def identify(self, body: Json) -> None:
        self.id = label(body.get("id")) or self.id
        self.model = label(body.get("model")) or self.model
        self.provider = label(body.get("provider")) or self.provider
        self.billing.note_tier(body)

    def finish(self) -> Content:
        """The reply's content, once whatever was not published on the way has been."""
        if not self.complete:
            raise ModelError(
                "The stream ended before its last event, so the reply is incomplete. Try again.",
                retryable=True,
            )
        content = self.content()
        calls = content.calls
        if calls[: len(self.announced)] != self.announced:
            raise malformed("a tool call changed after it was complete")
        if self._sink is not None:
            self.think(_rest(content.reasoning, self.thought))
            self.say(_rest(content.text, self.said))
        if self.finish_reason not in CUT_SHORT:
            self.finish_reason = "tool_calls" if calls else self.finish_reason and "stop"
            if self._on_call is not None:
                for call in calls[len(self.announced) :]:
                    self._on_call(call)
        return content


def _rest(whole: str, published: list[str]) -> str:
    start = "".join(published)
    return whole[len(start) :] if whole.startswith(start) else ""


def native(origin: str, content: Content) -> Native:
    return Native(origin, tuple(content.parts), content.positions)


def is_object(arguments: str) -> bool:
    try:
        return type(loads(arguments)) is dict
    except ValueError:
        return False


def arguments_text(value: Any) -> str:
    """A call's arguments, which some servers send parsed."""
    return value if type(value) is str else "" if value is None else dumps(value)


def tool_call(number: int, call_id: str, name: str, arguments: str) -> ToolCall:
    return ToolCall(call_id or f"call_{number}", name, arguments.strip() or "{}")


def openai_usage(usage: Json, prompt: str, completion: str) -> Usage:
    """Usage on OpenAI's two protocols, which differ in their words for input and output."""
    read = details(usage.get(f"{prompt}_tokens_details"))
    written = details(usage.get(f"{completion}_tokens_details"))
    input_tokens = count(usage.get(f"{prompt}_tokens"))
    output_tokens = count(usage.get(f"{completion}_tokens"))
    # Gemini and xAI bill for reasoning, but count it only in the total.
    unlisted = max(0, count(usage.get("total_tokens")) - input_tokens - output_tokens)
    cost = amount(usage.get("cost"))
    if cost is None and (ticks := amount(usage.get("cost_in_usd_ticks"))) is not None:
        cost = ticks / 1e10
    elif cost is not None and usage.get("is_byok"):  # OpenRouter's figure is then only its fee.
        cost += amount(details(usage.get("cost_details")).get("upstream_inference_cost")) or 0
    return Usage(
        input_tokens,
        output_tokens + (unlisted if input_tokens else 0),
        count(
            read.get("cached_tokens")
            or usage.get("prompt_cache_hit_tokens")
            or usage.get("num_cached_tokens")
            or usage.get("cached_tokens")
        ),
        cost,
        count(read.get("cache_write_tokens")),
        count(written.get("reasoning_tokens")),
    )
