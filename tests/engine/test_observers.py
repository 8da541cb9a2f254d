import pytest

from trio_agent import ToolCall, create_agent
from trio_agent.testing import ScriptedClient


async def test_an_observer_sees_each_event_once_including_those_of_sub_agents():
    seen = []
    child = create_agent(id="b", observers=[seen.append])
    agent = create_agent(id="a", tools=[child.as_tool()], observers=[seen.append])
    client = ScriptedClient(ToolCall("c", "b", {"input": "x"}), "Hi", "Done")
    async with agent.stream("Go", client=client) as stream:
        events = [event async for event in stream.events(nested=True)]
    assert seen == events
    assert {event.path for event in seen} == {"", "c"}


async def test_the_observers_of_an_agent_that_takes_a_handoff_see_the_rest_of_the_run():
    first, second = [], []
    other = create_agent(id="b", observers=[second.append])
    agent = create_agent(id="a", handoffs=[other], observers=[first.append])
    await agent.run("Go", client=ScriptedClient(ToolCall("h", "transfer_to_b"), "Done"))
    assert second == [event for event in first if event.agent_id == "b"]
    assert second[-1].type == "run.completed"


async def test_an_observer_that_raises_is_logged_and_the_run_goes_on(caplog):
    agent = create_agent(id="a", observers=[lambda _: 1 / 0])
    assert (await agent.run("Go", client=ScriptedClient("Hi"))).output == "Hi"
    assert "ZeroDivisionError" in caplog.text


def test_an_async_observer_is_refused():
    async def observer(_event):
        pass

    with pytest.raises(TypeError, match="observers must be plain functions"):
        create_agent(id="a", observers=[observer])
