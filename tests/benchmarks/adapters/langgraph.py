"""LangGraph, through LangChain's create_agent. Only the stored rows have a checkpointer."""

import asyncio
import contextlib
import json
import uuid
from typing import Any

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.tools import tool

from .. import workloads as w
from ..runtimes import Asyncio
from . import BaseAdapter

CONFIG = {"recursion_limit": 2 * w.MAX_TURNS}


def count_results(messages):
    return sum(message.type == "tool" for message in messages)


def reply(script, messages):
    calls = [
        {"id": id, "name": name, "args": json.loads(script.arguments)}
        for id, name in script.next_calls(getattr(messages[-1], "tool_call_id", None))
    ]
    return AIMessage("" if calls else script.answer(count_results(messages)), tool_calls=calls)


class ScriptedModel(BaseChatModel):
    script: Any

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **kwargs):
        return self

    def _generate(self, *args, **kwargs):
        raise NotImplementedError

    async def _agenerate(self, messages, stop=None, run_manager=None, **kwargs):
        if self.script.workload.latency:
            await asyncio.sleep(self.script.workload.latency)
        return ChatResult(generations=[ChatGeneration(message=reply(self.script, messages))])

    async def _astream(self, messages, stop=None, run_manager=None, **kwargs):
        for _ in range(self.script.workload.deltas):
            yield ChatGenerationChunk(message=AIMessageChunk(w.DELTA))


@contextlib.asynccontextmanager
async def open_checkpointer(database):
    if database.startswith("sqlite:///"):
        from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

        opening = AsyncSqliteSaver.from_conn_string(database.removeprefix("sqlite:///"))
    else:
        from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver

        opening = AsyncPostgresSaver.from_conn_string(database)
    async with opening as checkpointer:
        await checkpointer.setup()
        yield checkpointer


class Adapter(BaseAdapter):
    runtime = Asyncio
    sleep = asyncio.sleep
    checkpointer = state_schema = None

    def define(self):
        tools = [tool(fn) for fn in self.functions]
        self.agent = create_agent(
            self.model(), tools, checkpointer=self.checkpointer, state_schema=self.state_schema
        )

    def model(self):
        if not self.base_url:
            return ScriptedModel(script=self.script)
        from langchain_openai import ChatOpenAI

        client = self.openai_client()
        return ChatOpenAI(
            model="fake", base_url=self.base_url, api_key="unused", use_responses_api=False,
            root_async_client=client, async_client=client.chat.completions,
        )  # fmt: skip

    async def connect(self):
        if self.database:
            opening = open_checkpointer(self.database)
            self.checkpointer = await self.stack.enter_async_context(opening)
            self.define()

    async def invoke(self, input, thread_id, **options):
        if self.checkpointer is None:
            return (await self.agent.ainvoke(input, CONFIG))["messages"]
        # "sync" saves each step before the next begins, as trio-agent does.
        config = CONFIG | {"configurable": {"thread_id": thread_id or uuid.uuid4().hex}}
        return (await self.agent.ainvoke(input, config, durability="sync", **options))["messages"]

    async def run(self):
        return (await self.invoke({"messages": [("user", w.PROMPT)]}, None))[-1].content

    async def stream(self, on_delta):
        request = {"messages": [("user", w.PROMPT)]}
        async for chunk, _ in self.agent.astream(request, CONFIG, stream_mode="messages"):
            if chunk.content:
                on_delta(chunk.content)

    async def save_run(self, steps):
        """Only the latest checkpoint is loaded, so the earlier steps are given as its input."""
        messages = [("user", w.PROMPT)]
        for _ in range(steps - 1):
            asked = reply(self.script, messages)
            result = json.dumps(self.script.lookup("", 0))
            messages += [asked, ToolMessage(result, tool_call_id=asked.tool_calls[0]["id"])]
        await self.invoke({"messages": messages}, "long", interrupt_after=["tools"])

    async def take_a_step(self):
        return count_results(await self.invoke(None, "long", interrupt_after=["tools"]))


FEATURES = dict.fromkeys([None, "chat", "cancel", "plain", "store", "types"], Adapter)
