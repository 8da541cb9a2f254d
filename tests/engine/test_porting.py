"""Habits from other agent libraries either work, or get an error that says what to write."""

import pytest

from tests.scripts import told
from trio_agent import ToolCall, create_agent
from trio_agent.testing import ScriptedClient

AGENT = create_agent(id="a")


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ({"max_turns": 3}, "did you mean max_steps"),
        ({"system_prompt": "Be brief."}, "did you mean instructions"),
        ({"context": object()}, "did you mean deps"),
        ({"client": "openai:gpt-5.5"}, "async with open_client"),
        ({"history": [{"role": "user", "content": "Hi"}]}, "from_chat_messages"),
    ],
)
def test_an_argument_from_another_library_is_refused_with_advice(arguments, advice):
    with pytest.raises(TypeError, match=advice):
        AGENT.run_sync("go", **{"client": ScriptedClient()} | arguments)


def test_an_option_is_not_suggested_where_it_would_be_refused_too():
    with pytest.raises(TypeError, match=r"unexpected option: context$"):
        create_agent(id="a", context=object())


def test_a_run_given_as_history_is_refused_with_advice():
    run = AGENT.run_sync("go", client=ScriptedClient("done"))
    with pytest.raises(TypeError, match=r"such as run\.messages, not Run"):
        AGENT.run_sync("again", client=ScriptedClient(), history=run)


def test_an_agent_with_spaces_in_its_id_can_be_a_tool():
    agent = create_agent(id="a", tools=[create_agent(id="Seat Agent").as_tool()])
    client = ScriptedClient(ToolCall("1", "Seat_Agent", {"input": "A seat?"}), "4A", "done")
    assert told(agent.run_sync("go", client=client)) == ["4A"]
