"""A real model behind a real server. It is tiny, so the prompts are pinned and the checks loose."""

import pytest

from trio_agent import ContextWindowError, create_agent, tool
from trio_agent.clients import open_client

pytestmark = pytest.mark.server
each_protocol = pytest.mark.parametrize("protocol", ["chat", "responses", "messages"])


async def finish(agent, prompt, client, streaming):
    if not streaming:
        return await agent.run(prompt, client=client)
    async with agent.stream(prompt, client=client) as stream:
        deltas = [delta async for delta in stream.text()]
        run = await stream.result()
    assert len(deltas) > 1
    assert "".join(deltas) == "".join(step.text for step in run.steps)
    return run


@each_protocol
@pytest.mark.parametrize("streaming", [False, True])
async def test_the_model_calls_a_tool_and_answers_from_its_result(llama_url, protocol, streaming):
    asked = []

    @tool
    async def get_weather(city: str):
        """Get the weather in a city."""
        asked.append(city)
        return "sunny"

    agent = create_agent(id="weather", tools=[get_weather], max_output_tokens=60, max_steps=3)
    async with open_client(f"{protocol}:smol", llama_url) as client:
        run = await finish(agent, "What is the weather in Paris?", client, streaming)
    assert (asked, run.status) == (["Paris"], "completed")
    assert "sunny" in run.output
    assert all(step.usage.input_tokens and step.usage.output_tokens for step in run.steps)


@each_protocol
@pytest.mark.parametrize("streaming", [False, True])
async def test_a_full_context_window_is_recognised(llama_url, protocol, streaming):
    async with open_client(f"{protocol}:smol", llama_url) as client:
        with pytest.raises(ContextWindowError):
            await finish(create_agent(id="a"), "word " * 3000, client, streaming)


async def test_the_server_enforces_an_output_schema(llama_url):
    schema = {
        "type": "object",
        "properties": {"colour": {"type": "string", "enum": ["red", "blue"]}},
        "required": ["colour"],
        "additionalProperties": False,
    }
    agent = create_agent(id="a", output_schema=schema, max_output_tokens=60, max_repairs=0)
    async with open_client("chat:smol", llama_url) as client:
        run = await agent.run("Name a colour.", client=client)
    assert run.output["colour"] in ("red", "blue")
