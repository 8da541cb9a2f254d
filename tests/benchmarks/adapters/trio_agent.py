"""trio-agent, with validation, a timeout and the limiter on."""

import contextlib

import trio
from msgspec import json

import trio_agent
from trio_agent import Final, MaxStepsError, ModelResponse, Run, ToolCall, Usage, create_agent, tool

from .. import workloads as w
from ..runtimes import Trio
from . import BaseAdapter

RUNTIME = Trio
FEATURES = {workload.feature for workload in w.WORKLOADS.values()}
USAGE = Usage(w.INPUT_TOKENS, w.OUTPUT_TOKENS)


class ScriptedModel:
    def __init__(self, script):
        self.script, self.workload = script, script.workload

    async def generate(self, request, sink):
        script, workload = self.script, self.workload
        if workload.latency:
            await trio.sleep(workload.latency)
        if workload.deltas:
            for _ in range(workload.deltas):
                sink.text(w.DELTA)
            return ModelResponse(w.DELTA * workload.deltas, usage=USAGE)
        calls = [
            ToolCall(id, name, script.arguments)
            for id, name in script.next_calls(request.messages[-1].tool_call_id)
        ]
        text = "" if calls else script.answer(count_results(request.messages))
        return ModelResponse(text, calls, USAGE)


class Delegator:
    """A model that hands the question to its one tool, and repeats the answer."""

    async def generate(self, request, sink):
        if (last := request.messages[-1]).role == "tool":
            return ModelResponse(last.text, usage=USAGE)
        return ModelResponse("", [ToolCall("call", "bench", {"input": last.text})], USAGE)


def count_results(messages):
    return sum(message.role == "tool" for message in messages)


def hooks(note):
    def middleware(*arguments):
        note("middleware")
        *passed, call_next = arguments
        return call_next(*passed)

    return {
        "input_guardrails": [lambda text: note(text)],
        "output_guardrails": [lambda text: note(text)],
        "run_middleware": [lambda turn, call_next: middleware(call_next)],
        "model_middleware": [middleware],
        "tool_middleware": [lambda input, context, call_next: middleware(input, call_next)],
    }


def traced(agent, note):
    from opentelemetry.sdk.metrics import MeterProvider, export
    from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

    from trio_agent.integrations.otel import instrument

    class Noting(SpanProcessor):
        def on_end(self, span):
            note(span)

    tracing, metering = TracerProvider(), MeterProvider([export.InMemoryMetricReader()])
    tracing.add_span_processor(Noting())
    return instrument(agent, tracer_provider=tracing, meter_provider=metering)


class Adapter(BaseAdapter):
    sleep = trio.sleep

    def define(self):
        script, workload, feature = self.script, self.workload, self.feature
        self.client, self.options, options = ScriptedModel(script), {}, {}

        async def lookup_0(query: str, limit: int):
            for done in range(workload.progress):
                yield {"done": done}
            yield Final(script.lookup(query, limit))

        match feature:
            case "events" | "progress":
                wanted = "tool.completed" if feature == "events" else "tool.preliminary_result"
                self.options["on_event"] = lambda e: e.type == wanted and script.notes.append(e)
            case "cancel":
                options = {"tool_concurrency": workload.width}
            case "hooks":
                options = hooks(script.notes.append)
            case "trim":
                options = {"shape_history": trio_agent.trim_history(8000)}
        # The model is shown the whole of a large result, as it is by the peers.
        tools = [
            tool(fn, timeout=30, require_approval=feature == "approval", max_result_chars=2**30)
            for fn in ([lookup_0] if workload.progress else self.functions)
        ]
        options = {"tool_concurrency": 16, "max_steps": w.MAX_TURNS} | options
        self.agent = create_agent(id="bench", tools=tools, **options)

        if feature == "sub-agent":
            inner = self.agent.as_tool(client=self.client, timeout=30)
            self.agent, self.client = create_agent(id="outer", tools=[inner]), Delegator()
        elif feature == "otel":
            self.agent = traced(self.agent, script.notes.append)
        elif feature == "web":
            from trio_agent.integrations.asgi import create_app

            self.app, self.run = create_app(self.agent, client=self.client), self.post
        elif feature == "approval":
            self.run = self.run_with_approval
        elif self.base_url:
            from trio_agent.clients import open_client

            self.client = open_client(f"{workload.protocol}:fake", self.base_url, "unused")

    async def __aenter__(self):
        self.stack = contextlib.AsyncExitStack()
        if self.base_url:
            await self.stack.enter_async_context(self.client)
        if self.database:
            from trio_agent.stores import open_store

            self.options["store"] = await self.stack.enter_async_context(open_store(self.database))

    async def __aexit__(self, *exc_info):
        await self.stack.aclose()

    async def run(self):
        return (await self.agent.run(w.PROMPT, client=self.client, **self.options)).output

    async def stream(self, first, *others):
        async def read(on_delta):
            async for delta in stream.text():
                on_delta(delta)

        streaming = self.agent.stream(w.PROMPT, client=self.client)
        async with streaming as stream, trio.open_nursery() as nursery:
            for on_delta in others:
                nursery.start_soon(read, on_delta)
            await read(first)

    async def run_with_approval(self):
        run = await self.whole_run()
        self.script.notes.append(run.pause)
        while run.pause:
            ids = [pending.call.id for pending in run.pause.pending_tool_calls]
            run = await self.agent.continue_run(run, client=self.client, approvals=ids)
        return run.output

    async def whole_run(self):
        return await self.agent.run(w.PROMPT, client=self.client)

    def to_json(self, run):
        return run.to_json()

    def count_results(self, text):
        return count_results(Run.from_json(text).messages)

    async def save_run(self, steps):
        with contextlib.suppress(MaxStepsError):
            await self.agent.run(
                w.PROMPT, client=self.client, run_id="long", max_steps=steps, **self.options
            )

    async def take_a_step(self):
        try:
            await self.agent.continue_run("long", client=self.client, max_steps=1, **self.options)
        except MaxStepsError as error:
            return count_results(error.run.messages)

    async def post(self):
        """Call the app as a server would, and read the text out of its events."""
        message = {"id": "m", "role": "user", "content": w.PROMPT}
        body = json.encode({"threadId": "t", "runId": "r", "messages": [message]})
        headers = [(b"content-type", b"application/json")]
        scope = {
            "type": "http",
            "method": "POST",
            "path": "/",
            "headers": headers,
            "query_string": b"",
        }
        unread, sent = [{"type": "http.request", "body": body}], []

        async def receive():
            return unread.pop() if unread else await trio.sleep_forever()

        async def send(message):
            sent.append(message.get("body", b""))

        await self.app(scope, receive, send)
        lines = [line for line in b"".join(sent).splitlines() if b"TEXT_MESSAGE_CONTENT" in line]
        return "".join(json.decode(line.removeprefix(b"data:"))["delta"] for line in lines)
