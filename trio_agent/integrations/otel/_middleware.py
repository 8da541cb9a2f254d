"""`instrument`, and the middleware that traces runs, requests and calls.

Because it is middleware, each span opens and closes in the task that does its work.
"""

import contextvars
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import attrs
import trio
from opentelemetry import metrics, trace

from trio_agent import (
    Agent,
    ModelError,
    ModelRequest,
    ModelResponse,
    Sink,
    ToolContext,
    Turn,
    Usage,
)

from . import _attributes as attributes
from ._attributes import Attributes, known
from ._durable import note_run_span, observe, waits_of_call
from ._recorder import Recorder

Output = TypeVar("Output")
Deps = TypeVar("Deps")


@attrs.define
class _TracedRun:
    span: trace.Span
    usage: Usage = attrs.Factory(Usage)


_INNERMOST_RUN = contextvars.ContextVar[_TracedRun | None]("innermost run", default=None)


def instrument(
    agent: Agent[Output, Deps],
    *,
    tracer_provider: trace.TracerProvider | None = None,
    meter_provider: metrics.MeterProvider | None = None,
    capture_content: bool = False,
    provider: str | None = None,
) -> Agent[Output, Deps]:
    """Return a copy of `agent` that reports its runs, requests, calls, waits and undos.

    Its sub-agents are reported too. Instrumenting an agent again replaces the earlier settings.
    The instrumentation never waits, and lets errors and cancellation through unchanged.

    Args:
        agent: The agent to copy.
        tracer_provider: Where spans go. By default, OpenTelemetry's global provider.
        meter_provider: Where metrics go. By default, OpenTelemetry's global provider.
        capture_content: Whether to record messages, instructions, arguments, results and the
            text of errors.
        provider: Reported as `gen_ai.provider.name`. By default, that comes from the client and
            its replies.

    Raises:
        TypeError: An argument has the wrong type.
    """
    if not isinstance(agent, Agent):
        raise TypeError(f"agent must come from create_agent, not be {type(agent).__name__}")
    if not isinstance(capture_content, bool):
        raise TypeError(f"capture_content must be a bool, not {type(capture_content).__name__}")
    recorder = Recorder(tracer_provider, meter_provider, capture_content, provider)

    def outermost(hook: _Hook, others: Any) -> Any:
        return (hook, *(each for each in others if not isinstance(each, _Hook)))

    return attrs.evolve(
        agent,
        run_middleware=outermost(_Hook(recorder, _trace_run), agent.run_middleware),
        model_middleware=outermost(_Hook(recorder, _trace_request), agent.model_middleware),
        tool_middleware=outermost(_Hook(recorder, _trace_call), agent.tool_middleware),
        observers=outermost(_Hook(recorder, observe), agent.observers),
    )


@attrs.frozen
class _Hook:
    """Hooks with equal recorders are equal, so an instrumented sub-agent is reported only once."""

    recorder: Recorder
    function: Callable[..., Any]

    def __call__(self, *args: Any) -> Any:
        return self.function(self.recorder, *args)


async def _trace_run(
    recorder: Recorder, turn: Turn[Any], call_next: Callable[[], Awaitable[None]]
) -> None:
    labels = {"gen_ai.agent.name": turn.agent_id}
    details = {
        "trio_agent.run.id": turn.run_id,
        "gen_ai.conversation.id": turn.conversation,
        "gen_ai.provider.name": recorder.provider,
    }
    with recorder.operation("invoke_agent", turn.agent_id, labels, details) as span:
        note_run_span(recorder, turn.run_id, span)
        token = _INNERMOST_RUN.set(run := _TracedRun(span))
        try:
            await call_next()
        finally:
            _INNERMOST_RUN.reset(token)
            span.set_attributes(attributes.of_usage(run.usage))


async def _trace_request(
    recorder: Recorder,
    request: ModelRequest,
    sink: Sink | None,
    call_next: Callable[[ModelRequest, Sink | None], Awaitable[ModelResponse]],
) -> ModelResponse:
    destination = attributes.of_client(request) | known({"gen_ai.provider.name": recorder.provider})
    if (run := _INNERMOST_RUN.get()) is not None:
        run.span.set_attributes(destination)
    labels = {"gen_ai.request.model": request.model} | destination
    details = attributes.of_request(request, streamed=sink is not None)
    with recorder.operation("chat", labels["gen_ai.request.model"], labels, details) as span:
        if recorder.shows_content(span):
            span.set_attributes(attributes.request_content(request))
        timed = None if sink is None else _TimedSink(sink, trio.current_time())
        try:
            response = await call_next(request, timed)
        except ModelError as error:
            labels |= known({"gen_ai.provider.name": recorder.provider_name(error.provider)})
            labels["gen_ai.request.model"] = labels["gen_ai.request.model"] or error.model
            raise
        if isinstance(response, ModelResponse):  # the engine refuses anything else
            _note_reply(recorder, span, labels, response, timed.first_chunk if timed else None)
        return response


def _note_reply(
    recorder: Recorder,
    span: trace.Span,
    labels: Attributes,
    response: ModelResponse,
    first_chunk: float | None,
) -> None:
    labels |= known({"gen_ai.provider.name": recorder.provider_name(response.provider)})
    labels["gen_ai.response.model"] = response.model
    if labels["gen_ai.request.model"] is None and response.model:  # the client chose it
        span.update_name(f"chat {response.model}")
    span.set_attributes(attributes.of_reply(response, first_chunk))
    if recorder.shows_content(span):
        span.set_attributes(attributes.reply_content(response))
    usage = response.usage
    if (run := _INNERMOST_RUN.get()) is not None:
        run.usage += usage
    labels = known(labels)
    if first_chunk is not None:
        recorder.first_chunk.record(first_chunk, labels)
    if usage.total_tokens:
        recorder.tokens.record(usage.input_tokens, labels | {"gen_ai.token.type": "input"})
        recorder.tokens.record(usage.output_tokens, labels | {"gen_ai.token.type": "output"})


async def _trace_call(
    recorder: Recorder,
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
            with waits_of_call(recorder):
                result = await call_next(input)
        finally:
            if context.signal.reason == "timeout":  # whatever the tool did afterwards
                labels["error.type"] = "timeout"
        if recorder.shows_content(span):
            span.set_attributes(attributes.result_content(result))
        return result


@attrs.define
class _TimedSink:
    """Passes a streamed reply on, and notes how long its first piece took."""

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
