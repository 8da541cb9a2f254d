"""pydantic-ai-slim."""

import asyncio

from pydantic_ai import (
    Agent,
    ModelMessagesTypeAdapter,
    ModelResponse,
    RequestUsage,
    TextPart,
    Tool,
    ToolCallPart,
    UsageLimits,
)
from pydantic_ai.models.function import FunctionModel

from .. import workloads as w
from ..hosting import on_uvicorn
from ..runtimes import Asyncio, Uvloop
from ..tools import MCP_SERVER, counter, weather
from . import BaseAdapter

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
    runtime = Asyncio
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
        if self.workload.protocol == "gemini":
            from pydantic_ai.models.google import GoogleModel
            from pydantic_ai.providers.google import GoogleProvider

            provider = GoogleProvider(api_key="unused", base_url=self.base_url)
            return GoogleModel("fake", provider=provider)
        if self.workload.protocol == "bedrock":
            import boto3
            from pydantic_ai.models.bedrock import BedrockConverseModel
            from pydantic_ai.providers.bedrock import BedrockProvider

            keys = {"aws_access_key_id": "unused", "aws_secret_access_key": "unused"}
            client = boto3.client(
                "bedrock-runtime", "us-east-1", endpoint_url=self.base_url, **keys
            )
            return BedrockConverseModel("fake", provider=BedrockProvider(bedrock_client=client))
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


class Served(Adapter):
    runtime = Uvloop

    def define(self):
        from pydantic_ai.ui.ag_ui import AGUIAdapter
        from starlette.applications import Starlette
        from starlette.routing import Route

        async def chat(request):
            return await AGUIAdapter.dispatch_request(request, agent=agent)

        agent = Agent(self.model(), name="bench", tools=[weather])
        self.app = Starlette(routes=[Route("/", chat, methods=["POST"])])

    async def connect(self):
        self.address = await self.stack.enter_async_context(on_uvicorn(self.app)) + "/"


class CodeMode(Adapter):
    def define(self):
        from pydantic_ai_harness import CodeMode

        async def reply(messages, _info):
            if len(messages) == 1:
                code = w.counting_script(self.workload.nested)
                return ModelResponse([ToolCallPart("run_code", {"code": code})])
            return ModelResponse([TextPart(str(messages[-1].parts[0].content))])

        mode = CodeMode(max_tool_calls=self.workload.nested)
        self.agent = Agent(FunctionModel(reply), tools=[counter(self.script)], capabilities=[mode])


class Search(Adapter):
    def define(self):
        async def reply(messages, info):
            self.script.notes.append([each.name for each in info.function_tools])
            parts = {
                1: ToolCallPart("search_tools", {"queries": ["lookup_0"]}),
                3: ToolCallPart("lookup_0", self.script.arguments),
            }
            usage = RequestUsage(input_tokens=w.INPUT_TOKENS, output_tokens=w.OUTPUT_TOKENS)
            return ModelResponse([parts.get(len(messages), TextPart("found"))], usage=usage)

        tools = [Tool(fn, defer_loading=True) for fn in self.functions]
        self.agent = Agent(FunctionModel(reply), name="bench", tools=tools)


class Mcp(Adapter):
    def define(self):
        from fastmcp.client.transports import StdioTransport
        from pydantic_ai.mcp import MCPToolset

        server = MCPToolset(StdioTransport(MCP_SERVER[0], MCP_SERVER[1:]))
        self.agent = Agent(self.model(), name="bench", toolsets=[server])

    async def connect(self):
        await self.stack.enter_async_context(self.agent)

    async def results(self):
        parts = [part for each in (await self.whole_run()).all_messages() for part in each.parts]
        return [part.content for part in parts if part.part_kind == "tool-return"]


FEATURES = dict.fromkeys(
    [
        None,
        "chat",
        "bedrock",
        "cancel",
        "gemini",
        "json",
        "messages",
        "plain",
        "responses",
        "types",
    ],
    Adapter,
)
FEATURES |= {"code": CodeMode, "mcp": Mcp, "search": Search, "served": Served}
