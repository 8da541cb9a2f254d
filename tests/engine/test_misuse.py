"""Mistakes in an application's own code: each is named, and nothing is lost."""

import json

import attrs
import pytest
import trio
import trio.testing

from tests.engine.travel import CHARGE, EMAIL, SEAT, SLOW, Trip, durable
from tests.scripts import failure, pending
from trio_agent import (
    AgentError,
    File,
    Handoff,
    Image,
    Message,
    ModelResponse,
    Run,
    SchemaValidationError,
    StoreError,
    ToolCall,
    ToolContext,
    ToolError,
    Usage,
    create_agent,
    define_tool,
    open_process,
    tool,
)
from trio_agent.stores import MemoryStore, open_store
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


def test_a_class_cannot_stand_for_a_functions_arguments():
    with pytest.raises(TypeError, match="annotate a parameter with that class"):
        tool(lambda usage: None, id="t", input_schema=Usage)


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


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"cleanup_timeout": -1}, "cleanup_timeout must be 0 or more"),
        ({"pass_env": "PATH"}, "takes a list of names"),
    ],
)
async def test_a_wrong_option_of_a_process_is_named(options, said):
    with pytest.raises((TypeError, ValueError), match=said):
        async with open_process(["true"], **options):
            pass


async def test_a_saved_attachment_of_an_unknown_kind_is_refused():
    image = Image(url="https://example.com/a.png")
    text = (await AGENT.run(image, client=ScriptedClient("a cat"))).to_json()
    assert Run.from_json(text).messages[0].attachments == (image,)
    with pytest.raises(ValueError, match="'image' or 'file'"):
        Run.from_json(text.replace('"image"', '"video"'))


async def test_a_context_that_has_ended_reports_no_progress_and_spends_nothing(nursery):
    contexts, later = [], trio.Event()

    async def run_later():
        await later.wait()
        await AGENT.run("go", client=ScriptedClient(ModelResponse("hi", (), Usage(5, 5))))

    @tool
    async def leak(context: ToolContext):
        contexts.append(context)
        nursery.start_soon(run_later)
        return [each.result for each in context.earlier_results()]

    run = await Trip(EMAIL, leak).start()
    before = run.to_json()
    later.set()
    contexts[0].emit_progress("late")
    await trio.testing.wait_all_tasks_blocked()
    assert run.steps[0].tool_results[1].result == [{"did": "email"}]
    assert run.to_json() == before


async def test_a_store_that_cannot_hold_conversations_is_named():
    class Partial:
        lease = timeout = 30

        async def commit(self, commit):
            raise AssertionError("nothing may be saved")

    running = AGENT.run("go", client=ScriptedClient(), store=Partial(), conversation="c")
    await failure(running, StoreError, "does not subclass Store")


async def test_two_errors_of_a_middlewares_own_tasks_are_both_kept():
    async def fail(text):
        raise AgentError(text)

    async def middleware(turn, call_next):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(fail, "first")
            nursery.start_soon(fail, "second")

    error = await failure(AGENT.run("go", client=ScriptedClient(), run_middleware=middleware))
    assert sorted(map(str, (error, *error.others))) == ["first", "second"]


async def test_a_tool_that_steers_the_next_turn_does_so_only_if_it_completed():
    def refuse(input):
        raise ToolError("no")

    steer = define_tool(id="steer", execute=refuse, next_turn_params={"model": "big"})
    trip = Trip(steer, EMAIL, model="small")
    await trip.start()
    assert [request.model for request in trip.client.requests] == ["small", "small"]


async def test_a_wait_without_a_store_is_not_due_until_its_value_is_given(clock):
    trip = Trip(durable(lambda context: context.wait_for("ticket")))
    run = await trip.start()
    assert await trip.go_on(run) is run


async def test_a_released_run_has_a_break_in_its_timeline(clock):
    trip = Trip(SLOW, store=MemoryStore())
    with trio.move_on_after(1):
        await trip.start(on_cancel="release")
    assert "released" in repr((await trip.store.load("r")).timeline)


async def test_input_that_format_1_saved_unchecked_passes_the_guardrails_first(clock):
    saved = json.loads((await Trip(CHARGE).start()).to_json())
    [given] = [each for each in saved["journal"] if each["type"] == "input"]
    given = {**given, "message": {"role": "user", "text": "card 4111"}, "unchecked": True}
    saved["journal"].insert(-1, given)
    trip = Trip(CHARGE, input_guardrails=lambda text: text.replace("4111", "****"))
    await trip.go_on(Run.from_json(json.dumps(saved)), approvals=["c1"])
    assert [m.text for m in trip.client.requests[-1].messages if m.role == "user"] == [
        "go",
        "card ****",
    ]


async def test_a_long_conversation_is_read_whole_by_a_process_that_never_saw_it(tmp_path):
    url = f"sqlite:///{tmp_path}/runs.db"
    client = ScriptedClient("ok", repeat=True)
    for runs in (70, 1):
        async with open_store(url) as store:
            for _ in range(runs):
                run = await AGENT.run("go", client=client, store=store, conversation="c")
    assert len(run.messages) == 142
