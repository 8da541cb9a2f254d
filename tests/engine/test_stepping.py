import pytest

from trio_agent import MaxStepsError, ToolCall, create_agent, define_tool
from trio_agent.testing import ScriptedClient

AGENT = create_agent(id="a", tools=[define_tool(id="t", execute=lambda _: 1)], max_steps=3)


async def test_a_stop_between_steps_holds_for_one_call_only():
    client = ScriptedClient(ToolCall("1", "t"), ToolCall("2", "t"), "Done")
    run = await AGENT.run("Go", client=client, stop_between_steps="mine")
    assert (run.status, run.stop_reason, len(run.steps)) == ("stopped", "mine", 1)
    assert (await AGENT.continue_run(run, client=client)).output == "Done"


async def test_an_answer_after_a_mistake_is_not_stopped():
    client = ScriptedClient(ToolCall("1", "missing"), "Done")
    assert (await AGENT.run("Go", client=client, stop_between_steps="mine")).output == "Done"


async def test_used_steps_count_towards_max_steps():
    client = ScriptedClient(ToolCall("1", "t"), "Done")
    with pytest.raises(MaxStepsError, match="made 3 requests"):
        await AGENT.run("Go", client=client, stop_between_steps="mine", steps_used=2)
    with pytest.raises(ValueError, match="steps_used"):
        await AGENT.run("Go", client=client, steps_used=-1)
