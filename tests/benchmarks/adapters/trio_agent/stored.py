"""Runs in a store."""

import contextlib
import os

from trio_agent import (
    Image,
    MaxStepsError,
    ModelResponse,
    ToolCall,
    ToolContext,
    define_tool,
    tool,
    trim_history,
)

from ... import workloads as w
from ...tools import counter
from .loop import USAGE, Adapter, Planned, count_results


class Resumable(Adapter):
    async def save_run(self, steps):
        with contextlib.suppress(MaxStepsError):
            await self.agent.run(w.PROMPT, run_id="long", max_steps=steps, **self.run_options)

    async def take_a_step(self):
        try:
            await self.agent.continue_run("long", max_steps=1, **self.run_options)
        except MaxStepsError as error:
            return count_results(error.run.messages)


class Nested(Adapter):
    def tools(self):
        count = tool(counter(self.script), timeout=30)

        @tool(durable=True)
        async def count_up(context: ToolContext):
            n = 0
            for _ in range(self.workload.nested):
                n = await context.call(count, {"n": n})
            return n

        return [count_up]

    def model(self):
        return Planned(("count_up", {}))


class Replier:
    """A model that makes one call for each message, and answers with how many results it saw."""

    def __init__(self, script):
        self.script = script

    async def generate(self, request, sink):
        if request.messages[-1].role == "tool":
            return ModelResponse(str(count_results(request.messages)), usage=USAGE)
        id = f"call_{len(self.script.tool_log)}"
        return ModelResponse("", [ToolCall(id, "lookup_0", self.script.arguments)], USAGE)


class Conversation(Adapter):
    def agent_options(self):
        return {"shape_history": trim_history(8000)}

    def model(self):
        return Replier(self.script)

    async def say(self, conversation):
        run = await self.agent.run(w.PROMPT, conversation=conversation, **self.run_options)
        return run.output


class GrowingState(Adapter):
    def tools(self):
        async def note(context: ToolContext):
            context.update_state(lambda notes: [*notes, os.urandom(250).hex()])

        return [tool(note)]

    def model(self):
        return Planned(*[("note", {})] * self.workload.messages)

    async def save_and_count(self):
        run = await self.agent.run(w.PROMPT, state=[], **self.run_options)
        return len((await self.store.load(run.id)).state)


class Images(Adapter):
    async def save_and_count(self):
        history = ()
        for _ in range(self.workload.messages):
            image = Image(data=os.urandom(200_000), media_type="image/png")
            run = await self.agent.run([w.PROMPT, image], history=history, **self.run_options)
            history = run.messages
        return sum(len(each.attachments) for each in (await self.store.load(run.id)).messages)


class SameTools(Adapter):
    def tools(self):
        return [
            define_tool(id=f"tool_{n}", description=os.urandom(2500).hex(), execute=False)
            for n in range(100)
        ]

    async def save_and_count(self):
        ids = [(await self.whole_run()).id for _ in range(self.workload.messages)]
        runs = [await self.store.load(id) for id in ids]
        return sum(len(run.steps[0].request.tools) == 100 for run in runs)
