"""Gets one reply from the model.

From the outside in, a request goes through:

    ask                the handoff's filter, and parallel and output guardrails
    _within_window     the history hook, and smaller requests if the context window is full
    _Attempts.reply    retries, and fallback models
    _Attempts._try     events, model middleware and the client

Streamed text goes the other way, through `_Deltas`, which holds it back until it may be shown.
"""

import functools
import operator
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Protocol

import attrs
import msgspec
import trio

from .._core import events as e, journal as j
from .._core.copies import copy_json
from .._core.errors import (
    AgentError,
    ContextWindowError,
    ModelError,
    Ungrouped,
    describe,
    raise_as_it_was,
    ungroup,
)
from .._core.history import Sendable, sendable, size_of
from .._core.internal import internal
from .._core.jsontext import encode, valid_text
from .._core.messages import Message, Native, ToolCall
from .._core.model import (
    Citation,
    HostedCall,
    ModelClient,
    ModelRequest,
    ModelResponse,
    Sink,
    Usage,
)
from .._core.patches import Edit, make_patch
from .._core.requests import stored_messages, stored_settings
from .._schema.schema import Invalid
from .._schema.values import to_json
from .._tools.callbacks import invoke
from .._tools.checks import check_type
from .._tools.context import as_json
from .hooks import HistoryHook, HistoryView, ModelMiddleware
from .inbox import Inbox, apply_guardrails
from .options import find_agent
from .parts import Role, RunParts
from .publisher import Publisher
from .settings import Settings


class CallWatcher(Protocol):
    """Is shown a reply's calls as they arrive. See `eager.py`."""

    def offer(self, tool_call: ToolCall) -> None: ...
    def discard(self) -> None: ...


@internal
class Question:
    """What one step asks, and of whom."""

    role: Role
    settings: Settings
    unchecked: Sequence[Message]  # input that parallel guardrails have yet to pass
    watcher: CallWatcher | None = None


async def ask(
    parts: RunParts, question: Question, inbox: Inbox, scratch: dict[Any, Any]
) -> j.Replied:
    """Ask the model, and return the entry for its reply, which is not written yet."""
    hooks, writer = question.role.hooks, parts.writer
    holds = bool(question.unchecked) + bool(hooks.output_guardrails) + bool(hooks.reviewers)
    streamed = parts.publisher.feed is not None or question.watcher is not None
    deltas = _Deltas(parts.publisher, len(parts.record.steps), holds) if streamed else None
    whole = (*parts.record.messages, *question.unchecked)
    attempts = _Attempts(parts, question, parts.client, deltas, whole)
    messages, input_index = _filtered(whole, parts)
    request = ModelRequest(messages=messages, **question.settings.request)

    response = None
    try:
        if not question.unchecked:
            response = await _within_window(attempts, request, input_index, scratch)
        else:
            with Ungrouped():
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(_release_once_checked, inbox, deltas)
                    response = await _within_window(attempts, request, input_index, scratch)
        if hooks.output_guardrails:
            response = await _guard_output(response, parts, question.role, deltas)
    except BaseException as error:
        if response is not None:
            writer.write(j.Spent(response.usage))
        elif deltas and deltas.were_read and isinstance(ungroup(error), trio.Cancelled):
            writer.write(attempts.entry_for(deltas.so_far()))  # what a reader saw stays in the run
        raise
    return attempts.entry_for(response)


def _filtered(messages: tuple[Message, ...], parts: RunParts) -> tuple[tuple[Message, ...], int]:
    """The `messages` that the active agent sees, and where the run's input is among them."""
    record, handoff = parts.record, parts.record.handoff
    if handoff is None or (keep := _history_filter(parts)) is None:
        return messages, record.input_index
    kept = (*sendable(keep(messages[: handoff.position])), *messages[handoff.position :])
    if not kept:
        raise ValueError("filter_history left no message to send")
    ids = [each.id for each in messages[record.input_index : record.input_index + 1]]
    return kept, next((index for index, each in enumerate(kept) if each.id in ids), 0)


def _history_filter(parts: RunParts) -> Callable[[Sequence[Message]], Sequence[Message]] | None:
    """The `filter_history` of the handoff that gave the active agent the conversation."""
    record = parts.record
    if record.handoff is None or record.handoff.by is None:
        return None
    for each in find_agent(parts.agent, record.handoff.by).compiled.handoffs:
        if each.agent.id == record.active_agent_id and each.filter_history is not None:
            return each.filter_history
    return None


async def _release_once_checked(inbox: Inbox, deltas: "_Deltas | None") -> None:
    await inbox.wait()
    if deltas is not None:
        deltas.release()


async def _guard_output(
    response: ModelResponse, parts: RunParts, role: Role, deltas: "_Deltas | None"
) -> ModelResponse:
    guardrails = role.hooks.output_guardrails
    text = await apply_guardrails(guardrails, response.text, parts) if response.text else ""
    if text != response.text:
        # The reasoning and the provider's own parts would still hold what was taken out.
        response = attrs.evolve(response, text=text, reasoning="", native=None, citations=())
        if deltas is not None:
            deltas.forget()
            deltas.complete(response)
    if deltas is not None:
        deltas.release()
    return response


# The history hook


def _within_window(
    attempts: "_Attempts", request: ModelRequest, input_index: int, scratch: dict[Any, Any]
) -> Awaitable[ModelResponse]:
    if (hook := attempts.question.role.agent.shape_history) is None:
        return attempts.reply(request)
    shape = functools.partial(_shape, hook, attempts, request, input_index, scratch)
    return _shrink_until_it_fits(attempts, request, shape)


async def _shrink_until_it_fits(
    attempts: "_Attempts",
    request: ModelRequest,
    shape: Callable[[int], Awaitable[tuple[Message, ...]]],
) -> ModelResponse:
    agent = attempts.question.role.agent
    messages = await shape(0)
    overflows = iter(range(1, agent.limits.max_context_retries + 1))
    while True:
        try:
            return await attempts.reply(attrs.evolve(request, messages=messages))
        except ContextWindowError as error:
            if not attempts.may_try_again:
                raise
            refused = sum(map(size_of, messages))
            for count in overflows:
                messages = await shape(count)
                if sum(map(size_of, messages)) < refused:
                    break
            else:
                error.add_note(
                    "shape_history gave no request that fits, within Limits.max_context_retries."
                )
                raise


async def _shape(
    hook: HistoryHook,
    attempts: "_Attempts",
    request: ModelRequest,
    input_index: int,
    scratch: dict[Any, Any],
    overflows: int,
) -> tuple[Message, ...]:
    parts, whole = attempts.parts, tuple(request.messages)
    steps, handoff = parts.record.steps, parts.record.handoff
    view = HistoryView(
        whole,
        request,
        overflows,
        attempts.question.role.agent.id,
        parts.deps,
        input_index,
        steps[-1].reply.response.usage if steps else None,
        scratch,
        _HistoryHost(parts, attempts.question),
        handoff.by if handoff and _history_filter(parts) else None,
    )
    shaped = await invoke(hook, view)
    if shaped is None:
        raise TypeError("shape_history must return the messages to send, not None")
    messages = shaped if shaped is whole or type(shaped) is Sendable else tuple(sendable(shaped))
    if not messages:
        raise ValueError("shape_history left no message to send")
    return messages


@internal
class _HistoryHost:
    parts: RunParts
    question: Question

    def recall(self, key: str) -> Any:
        return copy_json(self.parts.record.notes.get(key))

    def remember(self, key: str, value: Any) -> None:
        self.parts.writer.write(j.Noted(valid_text(key), as_json(value, "a note")))
        self.parts.writer.save_soon()

    def announce(self, how: str, count: int) -> None:
        self.parts.publisher.emit(e.HistoryShortenedEvent, len(self.parts.record.steps), how, count)

    async def generate(self, request: ModelRequest, client: ModelClient | None) -> ModelResponse:
        parts = self.parts
        attempts = _Attempts(parts, self.question, client or parts.client, is_side_request=True)
        response = await attempts.reply(request)
        # A request that quotes unchecked input must not put that input in the journal.
        stored = attempts.stored_request() if parts.record.has_input else None
        now = parts.sources.now()
        parts.writer.write(
            j.Spent(response.usage, attempts.requested_at, now, response.text, stored)
        )
        return response


# Retries


@attrs.define(eq=False)
class _Attempts:
    """Every try at one reply. A history hook's side request has no events and no fallbacks."""

    parts: RunParts
    question: Question
    client: ModelClient
    deltas: "_Deltas | None" = None
    conversation: Sequence[Message] = ()  # as it was before any hook or filter
    is_side_request: bool = False
    count: int = 0
    requested_at: float = 0.0
    _sent: ModelRequest | None = None

    @property
    def may_try_again(self) -> bool:
        return self.deltas is None or not self.deltas.were_read

    async def reply(self, request: ModelRequest) -> ModelResponse:
        fallbacks = iter(() if self.is_side_request else self.question.settings.fallback_models)
        retries = 0
        while True:
            try:
                return await self._try(request)
            except ModelError as error:
                if not self.may_try_again:
                    raise
                if self.deltas is not None:
                    self.deltas.forget()
                if (delay := self._delay(error, retries)) is not None:
                    retries += 1
                elif (model := next(fallbacks, None)) is not None:
                    request, retries, delay = attrs.evolve(request, model=model), 0, 0
                else:
                    raise
            self._emit(e.RetryScheduledEvent, self.count + 1, delay, request.model)
            await trio.sleep(delay)

    def entry_for(self, response: ModelResponse) -> j.Replied:
        record, now = self.parts.record, self.parts.sources.now()
        stored = self.stored_request()
        request: dict[str, Any] | list[Edit] | None = stored
        if stored is not None and record.steps and (last := record.steps[-1].request) is not None:
            request = [] if stored == last else make_patch(last, stored)
        needs_review = bool(self.question.role.hooks.reviewers)
        return j.Replied(response, self.requested_at, now, self.count, needs_review, request)

    def stored_request(self) -> dict[str, Any] | None:
        hooks, settings, sent = self.question.role.hooks, self.question.settings, self._sent
        if sent is None or not hooks.record_requests:
            return None
        try:
            messages = stored_messages(
                sent.messages, self.conversation, self.parts.record.input_index
            )
            if hooks.model_middleware or self.is_side_request:  # which may have put anything in it
                tools = settings.stored_tools
                if sent.tools is not settings.request["tools"]:
                    tools = to_json([[t.id, t.description, t.parameters] for t in sent.tools])
                stored = to_json(stored_settings(sent))
                return {**stored, "tools": tools, "messages": to_json(messages)}
            fallback = {"model": sent.model} if sent.model is not None else {}
            return {**settings.stored, **fallback, "messages": messages}
        except (Invalid, TypeError, AttributeError, UnicodeError):
            return None

    def _delay(self, error: ModelError, retries: int) -> float | None:
        policy = self.question.role.agent.model_retry
        retryable = error.retryable if policy.retry_on is None else policy.retry_on(error)
        if not retryable or retries >= policy.max_retries:
            return None
        if (named := error.retry_after) is not None:
            return max(named, 0) if named <= policy.max_retry_after else None
        ceiling = max(policy.max_backoff, policy.backoff)
        longest = min(policy.backoff * 2.0 ** min(retries, 64), ceiling)
        return longest * (1 - policy.jitter * self.parts.sources.random())

    async def _try(self, request: ModelRequest) -> ModelResponse:
        parts, watcher = self.parts, None if self.is_side_request else self.question.watcher
        await parts.publisher.catch_up()
        await trio.lowlevel.checkpoint_if_cancelled()
        self.count += 1
        self.requested_at, self._sent = parts.sources.now(), request
        self._emit(e.ModelRequestedEvent, self.count, request.model)
        if self.deltas is not None:
            offer = watcher.offer if watcher is not None and self.count == 1 else None
            request = attrs.evolve(
                request, on_tool_call=offer, on_tool_arguments=self.deltas.arguments
            )
        try:
            if parts.publisher.listener is not None:  # which may have just failed the run
                await trio.lowlevel.checkpoint_if_cancelled()
            if middleware := self.question.role.hooks.model_middleware:
                request = attrs.evolve(request, client=self.client)
            response = _checked(await self._through(middleware, request, self.deltas))
        except BaseException as error:  # rebound, so that leaving the clause leaves no cycle
            error = _as_model_error(ungroup(error))
            self._note_failure(error, request)
            if watcher is not None:
                watcher.discard()
            raise_as_it_was(error)
        if self.deltas is not None:
            self.deltas.complete(response)
        if parts.publisher.active:
            hidden = attrs.evolve(response, text="", reasoning="", native=None, citations=())
            self._emit(
                e.ModelCompletedEvent, self.count, hidden if self._hides_text() else response
            )
        return response

    def _hides_text(self) -> bool:
        hooks = self.question.role.hooks
        return bool(hooks.output_guardrails or hooks.reviewers) or not self.parts.record.has_input

    def _through(
        self, middleware: Sequence[ModelMiddleware], request: ModelRequest, sink: Sink | None
    ) -> Awaitable[ModelResponse]:
        if not middleware:
            self._sent = request
            return self.client.generate(request, sink)
        call_next = functools.partial(self._through, middleware[1:])
        return invoke(middleware[0], request, sink, call_next)

    def _note_failure(self, error: BaseException, request: ModelRequest) -> None:
        text = describe(error) if isinstance(error, Exception) else "cancelled"
        known = error_details(error) or {}
        model, now = known.get("model", request.model), self.parts.sources.now()
        status, request_id = known.get("status"), known.get("request_id")
        self.parts.writer.write(
            j.RequestFailed(text, model, self.requested_at, now, status, request_id)
        )
        self._emit(e.ModelFailedEvent, self.count, text)

    def _emit(self, kind: type[e.StepEvent], *fields: object) -> None:
        if self.parts.publisher.active and not self.is_side_request:
            self.parts.publisher.emit(kind, len(self.parts.record.steps), *fields)


def error_details(error: BaseException | None) -> dict[str, Any] | None:
    """What a `ModelError` knows about its request, as JSON."""
    if not isinstance(error, ModelError):
        return None
    details: dict[str, Any] = {}
    for name in ("request_id", "provider", "model"):
        if isinstance(value := getattr(error, name), str):
            details[name] = valid_text(value)
    if isinstance(error.status, int):
        details["status"] = int(error.status)
    for name, value in error.diagnostics.items():
        try:
            plain = to_json(value)
        except Invalid:
            plain = valid_text(repr(value))
        details.setdefault("diagnostics", {})[valid_text(str(name))] = plain
    return details or None


def _as_model_error(error: BaseException) -> BaseException:
    if not isinstance(error, Exception):
        return error
    if not isinstance(error, AgentError):
        wrapped = ModelError(f"the model client raised {describe(error)}")
        wrapped.__cause__ = error
        return wrapped
    if isinstance(error, ModelError) and error.has_run:
        # A client may raise one object again and again, and each run needs an error of its own.
        own = type(error).__new__(type(error), *error.args)
        vars(own).update(vars(error), run=None, others=(), __notes__=[])
        own.__cause__ = error.__cause__
        return own.with_traceback(error.__traceback__)
    return error


# Checking what a client returns

_numbers_of = operator.attrgetter(*attrs.fields_dict(Usage))
_names_of = operator.attrgetter(
    "finish_reason", "model", "provider", "request_id", "native_response_id"
)
_read_numbers_and_names = msgspec.json.Decoder(
    tuple[tuple[int, int, int, float | None, int, int], list[str | None]]
).decode
_read_extras = msgspec.json.Decoder(
    tuple[dict[str, Any] | None, Native | None, tuple[HostedCall, ...], tuple[Citation, ...]]
).decode


def _checked(r: ModelResponse) -> ModelResponse:
    """A copy of `r` that can be journalled and read back. Raises `ModelError`."""
    if not isinstance(r, ModelResponse):
        raise ModelError(f"the model client returned {type(r).__name__}, not ModelResponse")
    try:
        check_type("usage", r.usage, Usage, "a Usage")
        _read_numbers_and_names(encode((_numbers_of(r.usage), _names_of(r))))
    except (msgspec.ValidationError, TypeError, UnicodeError) as error:
        raise ModelError(
            f"a ModelResponse needs a Usage of numbers, and valid text for its names: {error}"
        ) from None
    for call in r.tool_calls:
        if not isinstance(call, ToolCall):
            raise ModelError(f"tool_calls holds ToolCall objects, not {type(call).__name__}")
    text, reasoning = valid_text(r.text), valid_text(r.reasoning)
    extras = (r.response_meta, r.native, r.hosted_calls, r.citations)
    if text is r.text and reasoning is r.reasoning and extras == (None, None, (), ()):
        return r
    if not isinstance(extras[0], Mapping | None):
        raise ModelError("response_meta must be a dict")
    try:
        meta, native, hosted_calls, citations = _read_extras(encode(to_json(extras)))
    except (Invalid, msgspec.ValidationError) as problem:
        raise ModelError(
            f"a reply's response_meta, native, hosted_calls and citations must be JSON: {problem}"
        ) from None
    return attrs.evolve(
        r,
        text=text,
        reasoning=reasoning,
        response_meta=meta,
        native=native,
        hosted_calls=hosted_calls,
        citations=citations,
    )


# Streaming


class _Deltas:
    """The sink of one request. Its pieces are kept back until each of its `holds` is released."""

    def __init__(self, publisher: Publisher, index: int, holds: int) -> None:
        self._publisher = publisher
        self._index = index
        self._holds = holds
        self._held: list[Callable[[], None]] = []
        held, emit = self._held, publisher.emit
        self._publish: Callable[..., None] = (
            (lambda *event: held.append(functools.partial(emit, *event))) if holds else emit
        )
        self._texts: list[str] = []
        self._reasonings: list[str] = []
        self._has_arguments = False

    @property
    def were_read(self) -> bool:
        """Whether the run's reader may have seen some text. A sub-agent's is not its answer."""
        shown = not self._holds and bool(self._texts or self._reasonings)
        return shown and not self._publisher.path

    def text(self, delta: str, /) -> None:
        if delta and self._publisher.feed is not None:
            self._texts.append(delta := delta if delta.isascii() else valid_text(delta))
            self._publish(e.TextDeltaEvent, self._index, delta)

    def reasoning(self, delta: str, /) -> None:
        if delta and self._publisher.feed is not None:
            self._reasonings.append(delta := valid_text(delta))
            self._publish(e.ReasoningDeltaEvent, self._index, delta)

    def arguments(self, call_id: str, name: str, delta: str) -> None:
        if delta and self._publisher.feed is not None:
            self._has_arguments = True
            texts = map(valid_text, (call_id, name, delta))
            self._publish(e.ToolArgumentsDeltaEvent, self._index, *texts)

    def complete(self, response: ModelResponse) -> None:
        """Publish what the client did not stream."""
        if not self._reasonings:
            self.reasoning(response.reasoning)
        if not self._texts:
            self.text(response.text)
        if not self._has_arguments:
            for call in response.tool_calls:
                self.arguments(call.id or "", call.name or "", call.arguments)

    def so_far(self) -> ModelResponse:
        text, reasoning = "".join(self._texts), "".join(self._reasonings)
        return ModelResponse(text, finish_reason="cancelled", reasoning=reasoning)

    def forget(self) -> None:
        self._texts, self._reasonings, self._has_arguments = [], [], False
        self._held.clear()

    def release(self) -> None:
        self._holds -= 1
        if not self._holds:
            self._publish = self._publisher.emit
            for publish in self._held:
                publish()
            self._held.clear()


def publish_reviewed_reply(parts: RunParts) -> None:
    """Stream the last reply, which was kept back until its review passed."""
    index = len(parts.record.steps) - 1
    _Deltas(parts.publisher, index, holds=0).complete(parts.record.steps[index].reply.response)
    parts.publisher.emit_items()
