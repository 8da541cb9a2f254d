"""Mistakes in an application's own code: each is named, and nothing is lost."""

import json

import attrs
import pytest

from tests.engine.travel import CHARGE, EMAIL, SEAT, Trip
from tests.scripts import failure, pending
from trio_agent import (
    AgentError,
    File,
    Handoff,
    Message,
    ModelResponse,
    Run,
    SchemaValidationError,
    ToolCall,
    Usage,
    create_agent,
    define_tool,
    tool,
)
from trio_agent.testing import ScriptedClient

AGENT = create_agent(id="a")


@pytest.mark.parametrize(
    ("input", "options", "said"),
    [
        ("go", {"on_cancel": "stop"}, "on_cancel must be one of"),
        (Message("assistant", "hi"), {}, "must be a user's message"),
        (Message("user", "hi", attachments=("a.png",)), {}, "an Image or a File"),
    ],
)
async def test_a_wrong_argument_of_a_run_is_named(input, options, said):
    running = AGENT.run(input, client=ScriptedClient(), **options)
    await failure(running, (TypeError, ValueError), said)


def test_a_tool_cannot_be_decorated_twice():
    with pytest.raises(TypeError, match="is a tool already"):
        tool(SEAT)


def test_an_attachments_text_must_be_text():
    with pytest.raises(TypeError, match="name"):
        File(data=b"x", name=5)


async def test_one_tool_can_be_given_without_a_list_and_true_asks_about_every_call():
    agent = create_agent(id="a", tools=SEAT, require_approval=True)
    run = await agent.run("go", client=ScriptedClient(ToolCall("c", "seat")))
    assert pending(run) == [("c", "approval")]


async def test_a_filter_that_leaves_no_message_fails_the_run():
    desk = create_agent(id="desk", handoffs=[Handoff(AGENT, filter_history=lambda messages: [])])
    client = ScriptedClient(ToolCall("h", "transfer_to_a"))
    await failure(desk.run("go", client=client), AgentError, "left no message")


async def test_a_call_whose_tool_has_gone_cannot_be_edited():
    trip = Trip(CHARGE, EMAIL)
    run = await trip.start()
    trip.agent = attrs.evolve(trip.agent, tools=[EMAIL])
    await failure(trip.go_on(run, edits={"c1": {}}), ValueError, "no longer has")


async def test_an_approval_covers_what_is_json_of_an_input_that_is_not():
    def validator(value):
        return {"cents": value["cents"] * 100, "connection": object()}

    pay = define_tool(
        id="pay",
        input_schema=validator,
        execute=lambda input: input["cents"],
        require_approval=True,
    )
    agent = create_agent(id="a", tools=[pay])
    client = ScriptedClient(ToolCall("c", "pay", {"cents": 5}), "paid")
    run = await agent.run("go", client=client)
    assert run.pause.pending_tool_calls[0].input == {"cents": 500}
    run = await agent.continue_run(run, client=client, approvals=["c"])
    assert run.steps[0].tool_results[0].result == 500


async def test_an_approval_of_an_input_that_is_no_object_covers_that_value():
    pay = define_tool(
        id="pay", input_schema=lambda value: value["cents"], execute=str, require_approval=True
    )
    client = ScriptedClient(ToolCall("c", "pay", {"cents": 5}))
    run = await create_agent(id="a", tools=[pay]).run("go", client=client)
    assert run.pause.pending_tool_calls[0].input == 5


async def test_the_cost_is_known_only_if_every_reply_had_a_price():
    for cost, known in ((0.5, True), (None, False)):
        run = await AGENT.run(
            "go", client=ScriptedClient(ModelResponse("hi", (), Usage(cost=cost)))
        )
        assert run.cost_is_known is known


async def test_an_output_that_was_not_saved_is_parsed_again_or_refused():
    def agent(parse):
        return create_agent(id="a", parse_output=parse)

    run = await agent(lambda text: object()).run("go", client=ScriptedClient("hi"))
    run = Run.from_json(run.to_json())
    assert (await agent(str.upper).restore(run)).output == "HI"
    await failure(agent(int).restore(run), SchemaValidationError, "the answer is invalid")


@pytest.mark.parametrize(
    "damage",
    [
        lambda journal: journal.append(journal[0]),
        lambda journal: journal.insert(3, {"type": "call_withdrawn", "call_id": "c1"}),
        lambda journal: journal.append({"type": "state_patched", "patch": [["set", [1, 2], 3]]}),
    ],
)
async def test_a_journal_that_makes_no_sense_is_refused(clock, damage):
    saved = json.loads((await Trip(SEAT).start()).to_json())
    damage(saved["journal"])
    with pytest.raises(ValueError, match="does not follow"):
        Run.from_json(json.dumps(saved))
