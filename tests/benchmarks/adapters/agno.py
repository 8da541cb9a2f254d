"""Agno, with no database."""

import asyncio
import json
from dataclasses import dataclass
from typing import Any

from agno.agent import Agent
from agno.models.base import Model
from agno.models.response import ModelResponse
from agno.run.agent import CustomEvent, RunOutput
from agno.tools import tool

from .. import workloads as w
from ..hosting import on_uvicorn
from ..runtimes import Asyncio, Uvloop
from ..tools import weather
from . import BaseAdapter


@dataclass
class Progress(CustomEvent):
    done: int = 0


@dataclass
class ScriptedModel(Model):
    script: Any = None

    async def ainvoke(self, messages, **kwargs):
        script = self.script
        if script.workload.latency:
            await asyncio.sleep(script.workload.latency)
        calls = [
            {
                "id": id,
                "type": "function",
                "function": {"name": name, "arguments": script.arguments},
            }
            for id, name in script.next_calls(messages[-1].tool_call_id)
        ]
        text = None if calls else script.answer(sum(m.role == "tool" for m in messages))
        return ModelResponse(role="assistant", content=text, tool_calls=calls)

    async def ainvoke_stream(self, messages, **kwargs):
        for _ in range(self.script.workload.deltas):
            yield ModelResponse(content=w.DELTA)
        if not self.script.workload.deltas:
            yield await self.ainvoke(messages)

    def invoke(self, *args, **kwargs):
        raise NotImplementedError

    invoke_stream = _parse_provider_response = _parse_provider_response_delta = invoke


class Adapter(BaseAdapter):
    runtime = Asyncio
    sleep = asyncio.sleep

    def define(self):
        async def lookup_0(query: str, limit: int):
            for done in range(self.workload.progress):
                yield Progress(done=done)
            yield str(self.script.lookup(query, limit))

        decorate = tool(requires_confirmation=True) if self.feature == "approval" else tool
        tools = [decorate(fn) for fn in ([lookup_0] if self.workload.progress else self.functions)]
        self.agent = Agent(model=self.model(), tools=tools, telemetry=False)
        if self.feature in ("events", "progress"):
            self.run = self.run_with_events
        elif self.feature == "approval":
            self.run = self.run_with_approval

    def model(self):
        if not self.base_url:
            return ScriptedModel(id="fake", script=self.script)
        if self.workload.protocol == "messages":
            from agno.models.anthropic import Claude

            return Claude(id="fake", api_key="unused", async_client=self.anthropic_client())
        if self.workload.protocol == "gemini":
            from agno.models.google import Gemini

            options = {"http_options": {"base_url": self.base_url}}
            return Gemini(id="fake", api_key="unused", client_params=options)
        from agno.models.openai import OpenAIChat, OpenAIResponses

        kind = OpenAIChat if self.workload.protocol == "chat" else OpenAIResponses
        client = self.openai_client()
        return kind(id="fake", base_url=self.base_url, api_key="unused", async_client=client)

    async def run(self):
        return (await self.agent.arun(w.PROMPT)).content

    async def stream(self, on_delta):
        async for event in self.agent.arun(w.PROMPT, stream=True):
            if event.event == "RunContent" and event.content:
                on_delta(event.content)

    async def run_with_events(self):
        wanted = "ToolCallCompleted" if self.feature == "events" else "CustomEvent"
        async for event in self.agent.arun(w.PROMPT, stream=True, stream_events=True):
            if event.event == wanted:
                self.script.notes.append(event)
        return event.content

    async def run_with_approval(self):
        run = await self.whole_run()
        self.script.notes.append(run.requirements)
        while run.is_paused:
            for requirement in run.active_requirements:
                requirement.confirm()
            run = await self.agent.acontinue_run(run)
        return run.content

    async def whole_run(self):
        return await self.agent.arun(w.PROMPT)

    def to_json(self, run):
        return run.to_json(indent=None)

    def count_results(self, text):
        return sum(m.role == "tool" for m in RunOutput.from_dict(json.loads(text)).messages)


class Served(Adapter):
    runtime = Uvloop

    def define(self):
        from agno.os.interfaces.agui import AGUI
        from fastapi import FastAPI

        agent = Agent(model=self.model(), tools=[weather], telemetry=False)
        self.app = FastAPI()
        self.app.include_router(AGUI(agent=agent).get_router())

    async def connect(self):
        self.address = await self.stack.enter_async_context(on_uvicorn(self.app)) + "/agui"


FEATURES = dict.fromkeys(
    [
        None,
        "chat",
        "approval",
        "cancel",
        "events",
        "gemini",
        "json",
        "messages",
        "plain",
        "progress",
        "responses",
        "types",
    ],
    Adapter,
)
FEATURES["served"] = Served
