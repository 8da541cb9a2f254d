"""phaseo-agent-sdk, which is synchronous and speaks only the Responses API.

Its defaults are also its cheapest: nothing is validated, and one tool runs at a time.
"""

import json
import time

from phaseo_agent import (
    AgentMessage,
    AgentModelResponse,
    AgentTool,
    AgentToolCall,
    create_agent,
    create_gateway_agent_client,
)

from .. import workloads as w
from ..runtimes import Threads
from ..tools import DESCRIPTION, json_schema
from . import BaseAdapter

USAGE = {"input_tokens": w.INPUT_TOKENS, "output_tokens": w.OUTPUT_TOKENS}


class ScriptedClient:
    def __init__(self, script):
        self.script, self.workload = script, script.workload

    def generate(self, request):
        script = self.script
        if self.workload.latency:
            time.sleep(self.workload.latency)
        calls = [
            AgentToolCall(id, name, json.loads(script.arguments))
            for id, name in script.next_calls(request.messages[-1].tool_call_id)
        ]
        text = "" if calls else script.answer(sum(m.role == "tool" for m in request.messages))
        return AgentModelResponse(AgentMessage("assistant", text, calls), USAGE)

    def stream(self, request):
        for _ in range(self.workload.deltas):
            yield {"type": "response.output_text.delta", "delta": w.DELTA}


class Adapter(BaseAdapter):
    runtime = Threads

    def define(self):
        script, workload = self.script, self.workload

        def lookup(arguments, context):
            return script.lookup(**arguments)

        def generate(arguments, context):
            for done in range(workload.progress):
                yield {"done": done}
            return script.lookup(**arguments)

        execute, asks = generate if workload.progress else lookup, self.feature == "approval"
        tools = [
            AgentTool(
                fn.__name__, execute, DESCRIPTION, json_schema(workload), require_approval=asks
            )
            for fn in self.functions
        ]
        self.agent = create_agent({"id": "bench", "tools": tools, "max_steps": w.MAX_TURNS})
        self.client, self.on_event = ScriptedClient(script), None
        if self.base_url:
            options = {"api_key": "unused", "base_url": self.base_url}
            self.client = create_gateway_agent_client(model="fake", client_options=options)
        if self.feature in ("events", "progress"):
            wanted = "tool.completed" if self.feature == "events" else "tool.preliminary_result"
            self.on_event = lambda event: event["type"] == wanted and script.notes.append(event)
        elif asks:
            self.run = self.run_with_approval

    async def run(self):
        return self.agent.run(input=w.PROMPT, client=self.client, on_event=self.on_event).output

    async def stream(self, *readers):
        stream = self.agent.stream(input=w.PROMPT, client=self.client)
        for on_delta in readers:  # each replays from the start, which is cheaper than threads
            for delta in stream.text_stream():
                on_delta(delta)

    async def run_with_approval(self):
        result = self.agent.run(input=w.PROMPT, client=self.client)
        self.script.notes.append(result.run.pause)
        while result.run.pause:
            ids = [pending.call.id for pending in result.run.pause.pending_tool_calls]
            result = self.agent.continue_run(run=result, client=self.client, approvals=ids)
        return result.output


FEATURES = dict.fromkeys(
    [None, "chat", "approval", "events", "plain", "progress", "readers", "responses"], Adapter
)
