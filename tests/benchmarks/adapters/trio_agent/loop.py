"""The plain loop, which every other adapter builds on."""

import trio

from trio_agent import ModelResponse, Run, ToolCall, Usage, create_agent, tool

from ... import workloads as w
from ...runtimes import Trio
from .. import BaseAdapter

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


class Planned:
    """A model that makes the given calls, one in each turn, and then repeats the last result."""

    def __init__(self, *calls):
        self.calls = [ToolCall(f"call_{n}", *call) for n, call in enumerate(calls)]

    async def generate(self, request, sink):
        if (done := count_results(request.messages)) < len(self.calls):
            return ModelResponse("", [self.calls[done]], USAGE)
        return ModelResponse(request.messages[-1].text, usage=USAGE)


def count_results(messages):
    return sum(message.role == "tool" for message in messages)


class Adapter(BaseAdapter):
    runtime = Trio
    sleep = trio.sleep

    def define(self):
        options = {"tool_concurrency": 16, "max_steps": w.MAX_TURNS} | self.agent_options()
        self.agent = create_agent(id="bench", tools=self.tools(), **options)
        self.run_options = {"client": self.model()}

    def agent_options(self):
        return {}

    def tools(self):
        # The model is shown the whole of a large result, as it is by the peers.
        return [tool(fn, timeout=30, max_result_chars=2**30) for fn in self.functions]

    def model(self):
        if not self.base_url:
            return ScriptedModel(self.script)
        from trio_agent.clients import open_client

        return open_client(f"{self.workload.protocol}:fake", self.base_url, "unused")

    async def connect(self):
        if self.base_url:
            await self.stack.enter_async_context(self.run_options["client"])
        if self.database:
            from trio_agent.stores import open_store

            self.store = await self.stack.enter_async_context(open_store(self.database))
            self.run_options["store"] = self.store

    async def whole_run(self):
        return await self.agent.run(w.PROMPT, **self.run_options)

    async def run(self):
        return (await self.agent.run(w.PROMPT, **self.run_options)).output

    async def results(self):
        return [each.text for each in (await self.whole_run()).messages if each.role == "tool"]

    async def stream(self, first, *others):
        async def read(on_delta):
            async for delta in stream.text():
                on_delta(delta)

        streaming = self.agent.stream(w.PROMPT, **self.run_options)
        async with streaming as stream, trio.open_nursery() as nursery:
            for on_delta in others:
                nursery.start_soon(read, on_delta)
            await read(first)

    def to_json(self, run):
        return run.to_json()

    def count_results(self, text):
        return count_results(Run.from_json(text).messages)
