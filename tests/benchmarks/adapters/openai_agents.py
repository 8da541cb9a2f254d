"""openai-agents."""

import asyncio

from agents import (
    Agent,
    Model,
    ModelResponse,
    OpenAIChatCompletionsModel,
    OpenAIResponsesModel,
    Runner,
    Usage,
    function_tool,
    set_tracing_disabled,
)
from openai.types.responses import (
    Response,
    ResponseCompletedEvent,
    ResponseFunctionToolCall,
    ResponseOutputMessage,
    ResponseOutputText,
    ResponseTextDeltaEvent,
)

from .. import workloads as w
from ..runtimes import Asyncio
from . import BaseAdapter

set_tracing_disabled(True)


def message(text):
    content = [ResponseOutputText(type="output_text", text=text, annotations=[])]
    return ResponseOutputMessage(
        id="msg", type="message", role="assistant", status="completed", content=content
    )


class ScriptedModel(Model):
    def __init__(self, script):
        self.script, self.workload = script, script.workload

    async def get_response(self, system_instructions, input, *args, **kwargs):
        if self.workload.latency:
            await asyncio.sleep(self.workload.latency)
        output = [
            ResponseFunctionToolCall(
                type="function_call", call_id=id, name=name, arguments=self.script.arguments
            )
            for id, name in self.script.next_calls(input[-1].get("call_id"))
        ]
        if not output:
            seen = sum(item.get("type") == "function_call_output" for item in input)
            output = [message(self.script.answer(seen))]
        usage = Usage(requests=1, input_tokens=w.INPUT_TOKENS, output_tokens=w.OUTPUT_TOKENS)
        return ModelResponse(output=output, usage=usage, response_id=None)

    async def stream_response(self, *args, **kwargs):
        count = self.workload.deltas
        for index in range(count):
            yield ResponseTextDeltaEvent(
                type="response.output_text.delta", delta=w.DELTA, item_id="msg", output_index=0,
                content_index=0, logprobs=[], sequence_number=index,
            )  # fmt: skip
        response = Response(
            id="resp", object="response", created_at=0, model="fake", tools=[], tool_choice="auto",
            parallel_tool_calls=True, output=[message(w.DELTA * count)],
        )  # fmt: skip
        yield ResponseCompletedEvent(
            type="response.completed", response=response, sequence_number=count
        )


class Adapter(BaseAdapter):
    runtime = Asyncio
    sleep = asyncio.sleep

    def define(self):
        chat = self.workload.protocol == "chat"
        kind = OpenAIChatCompletionsModel if chat else OpenAIResponsesModel
        model = kind("fake", self.openai_client()) if self.base_url else ScriptedModel(self.script)
        tools = [function_tool(fn) for fn in self.functions]
        self.agent = Agent(name="bench", model=model, tools=tools)

    async def run(self):
        return (await Runner.run(self.agent, w.PROMPT, max_turns=w.MAX_TURNS)).final_output

    async def stream(self, on_delta):
        async for event in Runner.run_streamed(self.agent, w.PROMPT).stream_events():
            raw = event.type == "raw_response_event"
            if raw and event.data.type == "response.output_text.delta":
                on_delta(event.data.delta)


FEATURES = dict.fromkeys([None, "chat", "cancel", "plain", "responses", "types"], Adapter)
