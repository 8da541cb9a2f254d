"""Spans and metrics, by OpenTelemetry's semantic conventions for generative AI.

It is all middleware, so each span opens and closes in the task that does its work.
"""

import contextlib
import contextvars
import json
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

import attrs
import msgspec
import trio

from trio_agent import (
    Agent,
    Final,
    Image,
    Message,
    ModelError,
    ModelRequest,
    ModelResponse,
    Sink,
    ToolCancelled,
    ToolContext,
    Turn,
    Usage,
)

try:
    from opentelemetry import metrics, trace
except ImportError as error:
    raise ImportError("tracing needs OpenTelemetry: pip install 'trio-agent[otel]'") from error

__all__ = ["instrument"]

Output = TypeVar("Output")
_Attributes = dict[str, Any]

_SECONDS = [0.01 * 2**power for power in range(14)]
_RUN_SECONDS = [0.1 * 2**power for power in range(16)]
_TOKENS = [4**power for power in range(14)]
_PROVIDERS = {
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "xai": "x_ai",
    "azure": "azure.ai.openai",
}
_SPENT = contextvars.ContextVar[list[Usage]]("usage of the innermost run")


def instrument(
    agent: Agent[Output],
    *,
    tracer_provider: trace.TracerProvider | None = None,
    meter_provider: metrics.MeterProvider | None = None,
    capture_content: bool = False,
    provider: str | None = None,
) -> Agent[Output]:
    """A copy of `agent` that reports its runs, requests and calls, and those of its sub-agents.

    OpenTelemetry's global providers are the default. Messages, instructions, arguments, results
    and the text of errors are recorded only with `capture_content`. `provider` is reported as
    `gen_ai.provider.name`; without it that comes from each reply, so a failed request has none.

    Instrumenting an agent again replaces the earlier settings. Raises `TypeError` for a bad
    argument. The middleware never waits, and lets errors and cancellation through unchanged.
    """
    if not isinstance(agent, Agent):
        raise TypeError(f"agent must come from create_agent, not be {type(agent).__name__}")
    if not isinstance(capture_content, bool):
        raise TypeError(f"capture_content must be a bool, not {type(capture_content).__name__}")
    recorder = _Recorder(tracer_provider, meter_provider, capture_content, provider)

    def outermost(hook: _Hook, others: Any) -> Any:
        return (hook, *(each for each in others if not isinstance(each, _Hook)))

    return attrs.evolve(
        agent,
        run_middleware=outermost(_Hook(recorder, _trace_run), agent.run_middleware),
        model_middleware=outermost(_Hook(recorder, _trace_request), agent.model_middleware),
        tool_middleware=outermost(_Hook(recorder, _trace_call), agent.tool_middleware),
    )


@attrs.define
class _Recorder:
    tracer_provider: trace.TracerProvider | None
    meter_provider: metrics.MeterProvider | None
    capture_content: bool
    provider: str | None

    tracer: trace.Tracer = attrs.field(init=False, eq=False)
    durations: dict[str, metrics.Histogram] = attrs.field(init=False, eq=False)
    first_chunk: metrics.Histogram = attrs.field(init=False, eq=False)
    tokens: metrics.Histogram = attrs.field(init=False, eq=False)

    def __attrs_post_init__(self) -> None:
        self.tracer = trace.get_tracer("trio_agent", tracer_provider=self.tracer_provider)
        meter = metrics.get_meter("trio_agent", meter_provider=self.meter_provider)

        def histogram(name: str, unit: str, bounds: Any) -> metrics.Histogram:
            return meter.create_histogram(name, unit, explicit_bucket_boundaries_advisory=bounds)

        self.durations = {
            "invoke_agent": histogram("gen_ai.invoke_agent.duration", "s", _RUN_SECONDS),
            "chat": histogram("gen_ai.client.operation.duration", "s", _SECONDS),
            "execute_tool": histogram("gen_ai.execute_tool.duration", "s", _SECONDS),
        }
        self.first_chunk = histogram("gen_ai.client.operation.time_to_first_chunk", "s", _SECONDS)
        self.tokens = histogram("gen_ai.client.token.usage", "{token}", _TOKENS)

    def shows_content(self, span: trace.Span) -> bool:
        return self.capture_content and span.is_recording()

    @contextlib.contextmanager
    def operation(
        self, kind: str, subject: str | None, labels: _Attributes, details: _Attributes
    ) -> Iterator[trace.Span]:
        """A current span, and its duration as a metric.

        `labels` go on both, as they stand at the end of the block. `details` are for the span.
        """
        labels["gen_ai.operation.name"] = kind
        began = trio.current_time()
        with self.tracer.start_as_current_span(
            f"{kind} {subject}" if subject else kind,
            kind=trace.SpanKind.CLIENT if kind == "chat" else trace.SpanKind.INTERNAL,
            attributes=_known(labels | details),
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                yield span
            except BaseException as error:
                if "error.type" not in labels:
                    labels |= _ending(error)
                if isinstance(error, Exception) and self.shows_content(span):
                    span.record_exception(error)
                raise
            finally:
                if "error.type" in labels:
                    span.set_status(trace.StatusCode.ERROR)
                span.set_attributes(known := _known(labels))
                self.durations[kind].record(trio.current_time() - began, known)


@attrs.frozen
class _Hook:
    """Hooks with equal settings are equal, so a sub-agent that has its own is not traced twice."""

    recorder: _Recorder
    trace: Callable[..., Awaitable[Any]]

    async def __call__(self, *args: Any) -> Any:
        return await self.trace(self.recorder, *args)


async def _trace_run(
    recorder: _Recorder, turn: Turn[Any], call_next: Callable[[], Awaitable[None]]
) -> None:
    labels = {"gen_ai.agent.name": turn.agent_id}
    details = {"trio_agent.run.id": turn.run_id, "gen_ai.provider.name": recorder.provider}
    with recorder.operation("invoke_agent", turn.agent_id, labels, details) as span:
        token = _SPENT.set(spent := list[Usage]())
        try:
            await call_next()
        finally:
            _SPENT.reset(token)
            span.set_attributes(_usage(sum(spent, Usage())))


async def _trace_request(
    recorder: _Recorder,
    request: ModelRequest,
    sink: Sink | None,
    call_next: Callable[[ModelRequest, Sink | None], Awaitable[ModelResponse]],
) -> ModelResponse:
    labels = {"gen_ai.provider.name": recorder.provider, "gen_ai.request.model": request.model}
    details = {
        "gen_ai.request.temperature": request.temperature,
        "gen_ai.request.top_p": request.top_p,
        "gen_ai.request.max_tokens": request.max_output_tokens,
        "gen_ai.request.stream": None if sink is None else True,
        "gen_ai.output.type": "json" if request.output_schema else None,
    }
    with recorder.operation("chat", request.model, labels, details) as span:
        if recorder.shows_content(span):
            span.set_attributes(_request_content(request))
        timed = None if sink is None else _TimedSink(sink, trio.current_time())
        response = await call_next(request, timed)
        if isinstance(response, ModelResponse):  # the engine reports on anything else
            _note_reply(recorder, span, labels, response, timed.first_chunk if timed else None)
        return response


def _note_reply(
    recorder: _Recorder,
    span: trace.Span,
    labels: _Attributes,
    response: ModelResponse,
    first_chunk: float | None,
) -> None:
    provider = _PROVIDERS.get(response.provider or "", response.provider)
    labels["gen_ai.provider.name"] = recorder.provider or provider
    labels["gen_ai.response.model"] = response.model
    if labels["gen_ai.request.model"] is None and response.model:  # the client chose it
        span.update_name(f"chat {response.model}")
    details = {
        "gen_ai.response.id": response.native_response_id,
        "gen_ai.response.finish_reasons": response.finish_reason and [response.finish_reason],
        "gen_ai.response.time_to_first_chunk": first_chunk,
    }
    span.set_attributes(_known(details) | _usage(usage := response.usage))
    if recorder.shows_content(span):
        span.set_attribute("gen_ai.output.messages", _json([_reply_content(response)]))
    _SPENT.get([]).append(usage)
    known = _known(labels)
    if first_chunk is not None:
        recorder.first_chunk.record(first_chunk, known)
    if usage.total_tokens:
        recorder.tokens.record(usage.input_tokens, known | {"gen_ai.token.type": "input"})
        recorder.tokens.record(usage.output_tokens, known | {"gen_ai.token.type": "output"})


async def _trace_call(
    recorder: _Recorder,
    input: Any,
    context: ToolContext[Any],
    call_next: Callable[[Any], Awaitable[Any]],
) -> Any:
    call = context.tool_call
    labels = {
        "gen_ai.tool.name": call.name,
        "gen_ai.tool.type": "function",
        "gen_ai.agent.name": context.agent_id,
    }
    details = {"gen_ai.tool.call.id": call.id}
    with recorder.operation("execute_tool", call.name, labels, details) as span:
        if recorder.shows_content(span):
            span.set_attribute("gen_ai.tool.call.arguments", call.arguments)
        try:
            result = await call_next(input)
        finally:
            if context.signal.reason == "timeout":  # whatever the tool did afterwards
                labels["error.type"] = "timeout"
        if recorder.shows_content(span):
            value = result.value if isinstance(result, Final) else result
            # A result that is not JSON is for the engine to refuse, naming the tool.
            with contextlib.suppress(Exception):
                text = value if isinstance(value, str) else _json(value)
                span.set_attribute(
                    "gen_ai.tool.call.result", text.encode(errors="replace").decode()
                )
        return result


@attrs.define
class _TimedSink:
    sink: Sink
    began: float
    first_chunk: float | None = None

    def text(self, delta: str, /) -> None:
        self._note()
        self.sink.text(delta)

    def reasoning(self, delta: str, /) -> None:
        self._note()
        self.sink.reasoning(delta)

    def _note(self) -> None:
        if self.first_chunk is None:
            self.first_chunk = trio.current_time() - self.began


def _ending(error: BaseException) -> _Attributes:
    """Only an `Exception` is an error. The engine pauses a call with a `BaseException`."""
    while isinstance(error, BaseExceptionGroup):
        error = (error.subgroup(Exception) or error).exceptions[0]
    if isinstance(error, ModelError) and error.status is not None:
        return {"error.type": str(error.status)}
    if isinstance(error, Exception):
        return {"error.type": type(error).__qualname__}
    cancelled = isinstance(error, trio.Cancelled | ToolCancelled | KeyboardInterrupt | SystemExit)
    return {"trio_agent.outcome": "cancelled" if cancelled else "paused"}


def _known(attributes: _Attributes) -> _Attributes:
    return {name: value for name, value in attributes.items() if value is not None}


def _usage(usage: Usage) -> _Attributes:
    if not usage.total_tokens:  # the provider did not say
        return {}
    counts = {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens or None,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens or None,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens or None,
        "trio_agent.usage.cost": usage.cost,
    }
    return _known(counts)


def _request_content(request: ModelRequest) -> _Attributes:
    instructions = request.instructions and [{"type": "text", "content": request.instructions}]
    tools = [
        {"type": "function", "name": t.id, "description": t.description, "parameters": t.parameters}
        for t in request.tools
    ]
    content = {
        "gen_ai.system_instructions": instructions,
        "gen_ai.input.messages": [_message_content(each) for each in request.messages],
        "gen_ai.tool.definitions": tools,
    }
    return {name: _json(value) for name, value in content.items() if value}


def _reply_content(response: ModelResponse) -> _Attributes:
    content = _message_content(Message("assistant", response.text, response.tool_calls))
    if response.reasoning:
        content["parts"].insert(0, {"type": "reasoning", "content": response.reasoning})
    reason = response.finish_reason or ("tool_calls" if response.tool_calls else "stop")
    return content | {"finish_reason": "tool_call" if reason == "tool_calls" else reason}


def _message_content(message: Message) -> _Attributes:
    parts: list[_Attributes] = []
    if message.role == "tool":
        about = {"id": message.tool_call_id, "response": message.text}
        parts.append({"type": "tool_call_response", **about})
    elif message.text:
        parts.append({"type": "text", "content": message.text})
    for call in message.tool_calls:
        try:
            arguments = call.input
        except ValueError:
            arguments = call.arguments
        parts.append(
            {"type": "tool_call", "id": call.id, "name": call.name, "arguments": arguments}
        )
    for each in message.attachments:  # their bytes would not fit a span
        modality = "image" if isinstance(each, Image) else "document"
        parts.append({"type": "attachment", "modality": modality, "mime_type": each.media_type})
    return {"role": message.role, "parts": parts}


def _json(value: Any) -> str:
    """ASCII, so that half a surrogate pair from a model cannot break an exporter."""
    return json.dumps(value, separators=(",", ":"), default=_plain)


def _plain(value: Any) -> Any:
    return msgspec.to_builtins(value, enc_hook=str)
