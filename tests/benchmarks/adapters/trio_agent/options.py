"""The loop with one option of the agent, a run or a tool."""

import trio

from trio_agent import Final, ModelResponse, create_agent, tool, trim_history

from ... import workloads as w
from .loop import USAGE, Adapter, Planned


class Events(Adapter):
    wanted = "tool.completed"

    def define(self):
        super().define()
        notes, wanted = self.script.notes, self.wanted
        self.run_options["on_event"] = lambda event: event.type == wanted and notes.append(event)


class Progress(Events):
    wanted = "tool.preliminary_result"

    def tools(self):
        async def lookup_0(query: str, limit: int):
            for done in range(self.workload.progress):
                yield {"done": done}
            yield Final(self.script.lookup(query, limit))

        return [tool(lookup_0, timeout=30)]


class Approval(Adapter):
    def tools(self):
        return [tool(fn, timeout=30, require_approval=True) for fn in self.functions]

    async def run(self):
        run = await self.whole_run()
        self.script.notes.append(run.pause)
        while run.pause:
            ids = [pending.call.id for pending in run.pause.pending_tool_calls]
            run = await self.agent.continue_run(run, approvals=ids, **self.run_options)
        return run.output


class AllAtOnce(Adapter):
    def agent_options(self):
        return {"tool_concurrency": self.workload.width}


class Trimmed(Adapter):
    def agent_options(self):
        return {"shape_history": trim_history(8000)}


class Varying(Adapter):
    def agent_options(self):
        return {
            "instructions": lambda turn: f"This is step {turn.step_index}.",
            "model_middleware": [lambda request, sink, call_next: call_next(request, sink)],
        }


class Hooks(Adapter):
    def agent_options(self):
        note = self.script.notes.append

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


class SubAgent(Adapter):
    def define(self):
        super().define()
        inner = self.agent.as_tool(timeout=30, **self.run_options)
        self.agent = create_agent(id="outer", tools=[inner])
        self.run_options = {"client": Planned(("bench", {"input": w.PROMPT}))}


class Traced(Adapter):
    def define(self):
        from opentelemetry.sdk.metrics import MeterProvider, export
        from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

        from trio_agent.integrations.otel import instrument

        notes = self.script.notes

        class Noting(SpanProcessor):
            def on_end(self, span):
                notes.append(span)

        super().define()
        tracing, metering = TracerProvider(), MeterProvider([export.InMemoryMetricReader()])
        tracing.add_span_processor(Noting())
        self.agent = instrument(self.agent, tracer_provider=tracing, meter_provider=metering)


class Isolation(Adapter):
    def tools(self):
        def lookup_0(query: str, limit: int):
            return query * limit

        return [tool(lookup_0, timeout=30, isolation="process")]


class Lister:
    """A model that streams a JSON array, an item at a time, and lets readers run in between."""

    def __init__(self, items):
        self.pieces = [f'["{w.DELTA}"', *[f', "{w.DELTA}"'] * (items - 1), "]"]

    async def generate(self, request, sink):
        for piece in self.pieces:
            sink.text(piece)
            await trio.lowlevel.checkpoint()
        return ModelResponse("".join(self.pieces), usage=USAGE)


class PartialOutput(Adapter):
    def agent_options(self):
        return {"output_schema": list[str]}

    def model(self):
        return Lister(self.workload.deltas)

    async def read_partial_output(self):
        count, last = 0, None
        async with self.agent.stream(w.PROMPT, **self.run_options) as stream:
            async for value in stream.partial_output():
                count, last = count + 1, value
        return count, last
