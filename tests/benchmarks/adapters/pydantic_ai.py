"""pydantic-ai-slim."""

import asyncio

from pydantic_ai import (
    Agent,
    ModelMessagesTypeAdapter,
    ModelResponse,
    RequestUsage,
    TextPart,
    ToolCallPart,
    UsageLimits,
)
from pydantic_ai.models.function import FunctionModel

from .. import workloads as w
from ..runtimes import Asyncio
from . import BaseAdapter

RUNTIME = Asyncio
FEATURES = {"cancel", "json", "messages", "plain", "responses", "types"}
LIMITS = UsageLimits(request_limit=w.MAX_TURNS)


def count_results(messages):
    return sum(part.part_kind == "tool-return" for message in messages for part in message.parts)


def scripted_model(script):
    workload = script.workload

    async def reply(messages, _info):
        if workload.latency:
            await asyncio.sleep(workload.latency)
        calls = script.next_calls(getattr(messages[-1].parts[-1], "tool_call_id", None))
        parts = [ToolCallPart(name, script.arguments, id) for id, name in calls]
        # Without usage, FunctionModel would estimate it from the whole history each turn.
        usage = RequestUsage(input_tokens=w.INPUT_TOKENS, output_tokens=w.OUTPUT_TOKENS)
        parts = parts or [TextPart(script.answer(count_results(messages)))]
        return ModelResponse(parts, usage=usage)

    async def stream(_messages, _info):
        for _ in range(workload.deltas):
            yield w.DELTA

    return FunctionModel(reply, stream_function=stream)


class Adapter(BaseAdapter):
    sleep = asyncio.sleep

    def define(self):
        self.agent = Agent(self.model(), name="bench", tools=self.functions)

    def model(self):
        if not self.base_url:
            return scripted_model(self.script)
        if self.workload.protocol == "messages":
            from pydantic_ai.models.anthropic import AnthropicModel
            from pydantic_ai.providers.anthropic import AnthropicProvider

            provider = AnthropicProvider(anthropic_client=self.anthropic_client())
            return AnthropicModel("fake", provider=provider, settings={"max_tokens": 4096})
        from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
        from pydantic_ai.providers.openai import OpenAIProvider

        kind = OpenAIChatModel if self.workload.protocol == "chat" else OpenAIResponsesModel
        return kind("fake", provider=OpenAIProvider(openai_client=self.openai_client()))

    async def run(self):
        return (await self.whole_run()).output

    async def stream(self, on_delta):
        async with self.agent.run_stream(w.PROMPT) as result:
            async for delta in result.stream_text(delta=True, debounce_by=None):
                on_delta(delta)

    async def whole_run(self):
        return await self.agent.run(w.PROMPT, usage_limits=LIMITS)

    def to_json(self, run):
        return run.all_messages_json()

    def count_results(self, text):
        return count_results(ModelMessagesTypeAdapter.validate_json(text))
