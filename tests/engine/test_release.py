"""A run that met an error is freed with its last reference, not at some later collection."""

import contextlib
import gc
import weakref

import pytest
import trio

from trio_agent import (
    AgentError,
    ModelError,
    ModelResponse,
    ToolCall,
    ToolError,
    create_agent,
    define_tool,
)


class Model:
    async def generate(self, request, sink):
        if request.model == "broken":
            raise ModelError("down")
        if len(request.messages) > 1:
            return ModelResponse("done")
        return ModelResponse(tool_calls=[ToolCall("1", "t")])


async def work(input):
    await trio.sleep(1)


async def hang(input):
    await trio.sleep_forever()


async def refuse(input):
    raise ToolError("no")


async def crash(input):
    raise KeyError


@pytest.mark.parametrize(
    ("tool", "options"),
    [
        ({"execute": refuse}, {}),
        ({"execute": crash}, {}),
        ({"execute": crash, "on_error": "return-to-model"}, {}),
        ({"execute": work, "timeout": 0.5}, {}),
        ({"execute": work, "parameters": {"required": ["a"]}}, {}),
        ({"execute": work, "output_schema": str, "on_error": "return-to-model"}, {}),
        ({"execute": hang}, {}),
        ({"on_tool_called": lambda input: None}, {}),
        ({"execute": work}, {"model": "broken"}),
        ({"execute": work}, {"max_steps": 1}),
    ],
)
async def test_a_run_lets_go_of_its_deps_however_it_went(autojump_clock, tool, options):
    agent = create_agent(id="a", tools=[define_tool(id="t", **tool)], **options)

    async def run():
        deps = Model()
        with trio.move_on_after(9), contextlib.suppress(AgentError):
            await agent.run("go", client=Model(), deps=deps)
        return weakref.ref(deps)

    gc.disable()
    try:
        deps = await run()
        await trio.sleep(1)  # Trio's run loop still names the last task that it ran
        assert deps() is None
    finally:
        gc.enable()
