"""The base class of the readers of replies, and what the built-in readers share. No I/O."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence

import attrs

from .._core.errors import ModelError
from .._core.messages import Message, Native, ToolCall
from .._core.model import CUT_SHORT, NO_USAGE, Citation, HostedCall, Sink, Usage
from ._calls import is_object, short_id
from ._fields import Json, amount, count, details, label, malformed
from ._prices import Billing
from ._strict import StrictOutput
from ._text_filters import AnswerFilter

# Separates passages of text that had something else between them, such as a hosted tool's work.
PARAGRAPH = "\n\n"
# Compatible servers pass on the words of whichever engine or provider is behind them.
_FINISH_REASONS = {
    "stop": r"stop(_sequence|_word)?|end(_turn)?|eos(_token)?|complete(d)?|normal|finished",
    "tool_calls": r"tool_(calls?|use)|function_call",
    "length": r"length|model_length|max_(output_)?tokens|model_context_window_exceeded|repetition",
    "content_filter": r"content_filter(ed)?|sensitive|safety|recitation|guardrail_intervened",
    "refusal": r"refusal",
}


def finish_reason(word: str) -> str:
    """Translate a provider's reason for stopping. An unknown one may mean half an answer."""
    if word in _FINISH_REASONS:
        return word
    known = (name for name, words in _FINISH_REASONS.items() if re.fullmatch(words, word.lower()))
    return next(known, "incomplete")


@attrs.frozen
class Content:
    """What a reply holds."""

    text: str
    """What the model wrote."""
    reasoning: str
    """The model's reasoning, as far as the provider shows it."""
    calls: list[ToolCall]
    """The calls that the application is to run."""
    parts: Sequence[Json]
    """The reply as the provider wrote it. This becomes `Native.parts`."""
    positions: dict[str, int]
    """The index in `parts` of the `"message"`, the `"reasoning"` and each `"call:n"`."""
    hosted_calls: tuple[HostedCall, ...] = ()
    """The calls that the provider ran by itself."""
    citations: tuple[Citation, ...] = ()
    """The sources that the provider names for `text`."""


@attrs.frozen
class Asked:
    """What a reader needs to know about the request that it reads the reply to."""

    tool_names: frozenset[str] = frozenset()
    # The form in which the output schema was sent, if it was rewritten.
    output: StrictOutput | None = None
    # Stop sequences that the provider could not be given.
    stop: Sequence[str] = ()
    # Whether several alternative replies were requested.
    alternatives: bool = False
    # Differs between the requests of a conversation, so that invented call ids do too.
    id_seed: str = ""


@attrs.define(eq=False, repr=False)
class Reply(ABC):
    """Builds one reply, from a whole body or from a stream's events.

    A subclass implements `read_body`, `read_event` and `content`, which raise only `ModelError`.
    It sets `complete` when the reply has ended, and publishes pieces with `say`, `think`,
    `show_arguments` and `announce`. A leading `<think>` block in the text becomes reasoning.

    It is made as `Reply(sink, on_call, on_arguments=None)`. `sink` receives text and reasoning as
    they arrive, `on_call` each call once its arguments are complete, and `on_arguments` a call's
    id, its name and each piece of its arguments.
    """

    _sink: Sink | None
    _on_call: Callable[[ToolCall], None] | None
    _on_arguments: Callable[[str, str, str], None] | None = None
    complete: bool = attrs.field(default=False, init=False)
    """Whether the whole reply has been read."""
    finish_reason: str | None = attrs.field(default=None, init=False)
    """One of the values of `ModelResponse.finish_reason`."""
    usage: Usage = attrs.field(default=NO_USAGE, init=False)
    """The tokens and cost reported so far."""
    id: str | None = attrs.field(default=None, init=False)
    """The provider's id for the reply."""
    request_id: str | None = attrs.field(default=None, init=False)
    """The id to quote to the provider's support, if the body has one."""
    model: str | None = attrs.field(default=None, init=False)
    """The model that replied."""
    provider: str | None = attrs.field(default=None, init=False)
    """The provider behind a gateway."""
    meta: Json | None = attrs.field(default=None, init=False)
    """Whatever else the provider reported."""
    said: list[str] = attrs.field(factory=list, init=False)
    """The pieces that were passed to `say`."""
    thought: list[str] = attrs.field(factory=list, init=False)
    """The pieces that were passed to `think`."""
    announced: list[ToolCall] = attrs.field(factory=list, init=False)
    """The calls that `announce` has published."""
    billing: Billing = attrs.field(factory=Billing, init=False)
    """What else the price depends on. Only the built-in readers use this."""
    asked: Asked = attrs.field(default=Asked(), init=False)
    """What the request asked for. Only the built-in codecs set this."""
    _announcing: bool = attrs.field(default=True, init=False)
    _filter: AnswerFilter | None = attrs.field(default=None, init=False)

    @abstractmethod
    def read_body(self, body: Json) -> None:
        """Read a reply that was not streamed."""

    @abstractmethod
    def read_event(self, name: bytes, data: bytes) -> bool:
        """Read one event. Return whether it was progress, and not just a keep-alive."""

    @abstractmethod
    def content(self) -> Content:
        """Return everything that has been read."""

    def read_end(self) -> None:  # noqa: B027
        """Called when a stream's HTTP body has ended and is known not to have been cut short."""

    def resume(self, origin: str) -> Message | None:
        """If the provider only paused, return the message that makes it continue this reply."""
        return None

    def say(self, delta: str) -> None:
        """Publish the next piece of the text."""
        if delta:
            self.said.append(delta)
            if (sink := self._sink) is not None:
                if self._filter is None:
                    self._filter = AnswerFilter(sink.reasoning, self.asked.stop, self.asked.output)
                if self._filter.is_transparent or (delta := self._filter.feed(delta)):
                    sink.text(delta)

    def think(self, delta: str) -> None:
        """Publish the next piece of the reasoning."""
        if delta:
            self.thought.append(delta)
            if self._sink is not None:
                self._sink.reasoning(delta)

    def show_arguments(self, call_id: str, name: str, delta: str) -> None:
        """Publish the next piece of a call's arguments."""
        if delta and self._on_arguments is not None:
            self._on_arguments(call_id, name, delta)

    def announce(self, calls: Iterable[ToolCall]) -> None:
        """Publish the calls that follow those already announced, until one is not complete."""
        if not self._announcing or self._on_call is None:
            return
        for call in calls:
            if not call.name or not is_object(call.arguments):
                self._announcing = False  # This call and later ones wait for the reply's end.
                return
            self.announced.append(call)
            self._on_call(call)

    def invent_id(self, number: int) -> str:
        """Return an id for the reply's nth call, for when the server gives none."""
        return short_id(f"{self.asked.id_seed}/{number}")

    def identify(self, body: Json) -> None:
        """Read the fields `id`, `model`, `provider` and `service_tier`, where they are present."""
        self.id = label(body.get("id")) or self.id
        self.model = label(body.get("model")) or self.model
        self.provider = label(body.get("provider")) or self.provider
        self.billing.note_tier(body)

    def finish(self) -> Content:
        """Publish whatever has not been published yet, and return the reply's content.

        Raises:
            ModelError: The reply is incomplete or malformed.
        """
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
            if self._filter is not None and (held := self._filter.close()):
                self._sink.text(held)
        content = self._filtered(content)
        if self.finish_reason not in CUT_SHORT:
            self.finish_reason = "tool_calls" if calls else self.finish_reason and "stop"
            if self._on_call is not None:
                for call in calls[len(self.announced) :]:
                    self._on_call(call)
        return content

    def _filtered(self, content: Content) -> Content:
        if not content.text:
            return content
        reasoning = [content.reasoning]
        answer = AnswerFilter(reasoning.append, self.asked.stop, self.asked.output)
        text = answer.feed(content.text) + answer.close()
        if answer.has_stopped and self.finish_reason == "length" and not content.calls:
            self.finish_reason = "stop"
        if text == content.text:
            return content
        citations = tuple(attrs.evolve(each, start=None, end=None) for each in content.citations)
        return attrs.evolve(content, text=text, reasoning="".join(reasoning), citations=citations)


def _rest(whole: str, published: list[str]) -> str:
    start = "".join(published)
    return whole[len(start) :] if whole.startswith(start) else ""


def native(origin: str, content: Content) -> Native:
    return Native(origin, tuple(content.parts), content.positions)


def openai_citation(annotation: Json, offset: int) -> Citation:
    """Read an annotation of text that starts at `offset` in the reply's text."""
    start, end = (
        offset + index
        if type(index := annotation.get(key, annotation.get("index"))) is int
        else None
        for key in ("start_index", "end_index")
    )
    title = label(annotation.get("title")) or label(annotation.get("filename"))
    quote = label(annotation.get("content"))
    return Citation(label(annotation.get("url")), title, quote, start, end)


def openai_usage(usage: Json, prompt: str, completion: str) -> Usage:
    """Read usage from either of OpenAI's protocols, given its words for input and output."""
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
