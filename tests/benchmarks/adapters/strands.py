"""strands-agents. A model is always passed: the default one would reach for AWS."""

import asyncio

from strands import Agent, tool
from strands.agent.conversation_manager import NullConversationManager
from strands.models import Model
from strands.telemetry.metrics import EventLoopMetrics

from .. import workloads as w
from ..runtimes import Asyncio
from . import BaseAdapter

USAGE = {
    "inputTokens": w.INPUT_TOKENS,
    "outputTokens": w.OUTPUT_TOKENS,
    "totalTokens": w.INPUT_TOKENS + w.OUTPUT_TOKENS,
}


class ScriptedModel(Model):
    def __init__(self, script):
        self.script = script

    def get_config(self):
        return {}

    def update_config(self, *args, **kwargs):
        raise NotImplementedError

    structured_output = update_config

    async def stream(self, messages, *args, **kwargs):
        script, workload = self.script, self.script.workload
        if workload.latency:
            await asyncio.sleep(workload.latency)
        last = messages[-1]["content"][-1]
        calls = script.next_calls(last.get("toolResult", {}).get("toolUseId"))
        yield {"messageStart": {"role": "assistant"}}
        for id, name in calls:
            yield {"contentBlockStart": {"start": {"toolUse": {"toolUseId": id, "name": name}}}}
            yield {"contentBlockDelta": {"delta": {"toolUse": {"input": script.arguments}}}}
            yield {"contentBlockStop": {}}
        if not calls:
            seen = sum("toolResult" in block for m in messages for block in m["content"])
            for text in [w.DELTA] * workload.deltas or [script.answer(seen)]:
                yield {"contentBlockDelta": {"delta": {"text": text}}}
            yield {"contentBlockStop": {}}
        yield {"messageStop": {"stopReason": "tool_use" if calls else "end_turn"}}
        yield {"metadata": {"usage": USAGE, "metrics": {"latencyMs": 0}}}


class Adapter(BaseAdapter):
    runtime = Asyncio
    """An Agent holds one conversation, so idle ones are wiped and used again."""

    sleep = asyncio.sleep

    def define(self):
        self.tools = [tool(fn) for fn in self.functions]
        self.model = ScriptedModel(self.script)
        if self.base_url:
            from strands.models.openai import OpenAIModel

            streams = bool(self.workload.deltas)
            self.model = OpenAIModel(client=self.openai_client(), model_id="fake", stream=streams)
        self.idle = [self.build()]

    def build(self):
        return Agent(
            model=self.model,
            tools=self.tools,
            callback_handler=None,
            conversation_manager=NullConversationManager(),
        )

    def release(self, agent):
        agent.messages.clear()
        agent.event_loop_metrics = EventLoopMetrics()
        self.idle.append(agent)

    async def run(self):
        agent = self.idle.pop() if self.idle else self.build()
        result = await agent.invoke_async(w.PROMPT)
        self.release(agent)
        return result.message["content"][0]["text"]

    async def stream(self, on_delta):
        agent = self.idle.pop()
        async for event in agent.stream_async(w.PROMPT):
            if event.get("data"):
                on_delta(event["data"])
        self.release(agent)


FEATURES = dict.fromkeys([None, "chat", "plain", "types"], Adapter)
