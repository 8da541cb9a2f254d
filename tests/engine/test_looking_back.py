"""What was sent to the model, when things happened, and forks."""

import pickle

import attrs
import hypothesis
import pytest
import trio
from hypothesis import strategies as st

from tests.engine.travel import CHARGE, EMAIL, SEAT, Trip, durable
from tests.scripts import calls, failure, pending, sleeper, told
from trio_agent import (
    Message,
    ModelError,
    ModelRequest,
    Review,
    Run,
    RunConflictError,
    ToolCall,
    clear_tool_results,
    create_agent,
    define_tool,
    summarize_history,
    trim_history,
)
from trio_agent._core.jsontext import dumps, loads
from trio_agent._core.patches import apply_patch, make_patch
from trio_agent.stores import MemoryStore
from trio_agent.testing import ScriptedClient


def comparable(request):
    tools = [(each.id, each.description, each.parameters) for each in request.tools]
    return attrs.evolve(request, tools=tools, messages=tuple(request.messages), extra_body=None)


async def add_a_reminder(request, sink, call_next):
    messages = (*request.messages, Message("user", "Be brief."))
    return await call_next(attrs.evolve(request, messages=messages, model="cheap"), sink)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shape_history": trim_history(400)},
        {"shape_history": clear_tool_results(200)},
        {"shape_history": lambda view: [m for m in view.messages if m.role != "tool"]},
        {"model_middleware": add_a_reminder, "extra_body": {"key": "a secret"}},
        {
            "instructions": lambda turn: "Long. " * 99 + str(turn.step_index),
            "stop": ["x"],
            "seed": 0,
        },
    ],
)
async def test_each_step_shows_exactly_what_the_model_was_sent(options):
    agent = create_agent(id="a", tools=[sleeper("t", result="word " * 50)], **options)
    store, client = MemoryStore(), ScriptedClient("Hi.", *[calls("t")] * 9, "done")
    await agent.run("Hello.", client=client, store=store, conversation="c")
    run = await agent.run("go", client=client, store=store, conversation="c")
    for each in (run, await store.load(run.id), pickle.loads(pickle.dumps(run))):
        assert [comparable(step.request) for step in each.steps] == list(
            map(comparable, client.requests[1:])
        )
    assert "a secret" not in run.to_json(requests=True)


async def test_changing_a_request_that_a_client_was_given_does_not_change_the_run():
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    tools = [define_tool(id="t", execute=lambda input: 1, parameters=schema)]
    agent = create_agent(id="a", tools=tools, output_schema=schema)
    run = await agent.run("go", client=(client := ScriptedClient('{"n": 1}')))
    before = run.to_json(requests=True)
    client.requests[0].tools[0].parameters["properties"].clear()
    client.requests[0].output_schema["properties"].clear()
    assert run.to_json(requests=True) == before
    assert '"n":{"type":"integer"}' in before


async def test_requests_are_left_out_of_json_unless_asked_for_and_can_be_turned_off(clock):
    trip = Trip(CHARGE, instructions="the house rules", store=MemoryStore())
    run = await trip.start()
    assert "house rules" not in run.to_json()
    assert (
        Run.from_json(run.to_json(requests=True)).steps[0].request.instructions == "the house rules"
    )
    run = await trip.go_on(Run.from_json(run.to_json()), approvals=["c1"])
    assert [step.request is None for step in run.steps] == [True, False]
    assert all(step.request for step in (await trip.store.load("r")).steps)
    assert (await Trip(EMAIL, record_requests=False).start()).steps[1].request is None


async def test_only_what_changed_in_a_request_or_the_state_is_stored():
    async def note(input, context):
        context.update_state(lambda state: state["notes"].append("n" * 500))

    tools = [define_tool(id="t", execute=note, description="Long. " * 10_000)]
    agent = create_agent(id="a", tools=tools, max_steps=999)
    client = ScriptedClient(*[calls("t")] * 200, "done")
    run = await agent.run("go", client=client, state={"notes": []})
    assert len(saved := run.to_json(requests=True)) < 60_000 + 200 * 1500
    assert Run.from_json(saved).state == {"notes": ["n" * 500] * 200}


LEAVES = st.sampled_from([None, True, 1, 1.0, 0, False, "a", "a" * 300, "a" * 300 + "b"])
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from("xyz"), inner),
)


@hypothesis.settings(derandomize=True, database=None, deadline=None, max_examples=300)
@hypothesis.given(VALUES, VALUES, VALUES)
def test_a_patch_gives_exactly_the_new_value_and_leaves_the_old_alone(a, b, shared):
    for old, new in ((a, b), ([shared, a], [shared, b, shared]), ({"x": shared, "y": a}, {"x": b})):
        before = dumps(old)
        assert dumps(apply_patch(old, loads(dumps(make_patch(old, new))))) == dumps(new)
        assert dumps(old) == before


async def test_a_request_whose_messages_were_deleted_is_none_and_never_wrong():
    agent, store = create_agent(id="a"), MemoryStore()
    for id in "abc":
        await agent.run(id, client=ScriptedClient("ok"), store=store, conversation="c", run_id=id)
    await store.delete("b")
    assert (await store.load("c")).steps[0].request is None


async def test_summary_requests_and_failed_attempts_are_on_the_step_that_they_led_to(clock):
    busy = ModelError("busy", status=503, request_id="req_1", retryable=True, retry_after=2)
    client, events = ScriptedClient("the notes", busy, "done"), []
    history = [Message(role, "word " * 60) for role in ("user", "assistant") * 4]
    agent = create_agent(id="a", model="m", shape_history=summarize_history(500))
    [step] = (await agent.run("go", client=client, history=history, on_event=events.append)).steps
    [summary], [attempt] = step.side_requests, step.failed_attempts
    assert (summary.text, comparable(summary.request)) == (
        "the notes",
        comparable(client.requests[0]),
    )
    assert (attempt.model, attempt.status, attempt.request_id) == ("m", 503, "req_1")
    assert step.requested_at - attempt.failed_at == 2
    assert [(e.attempt, e.delay) for e in events if e.type == "retry.scheduled"] == [(2, 2)]


async def test_a_failed_run_keeps_what_the_provider_said():
    error = ModelError("no", status=402, request_id="r", diagnostics={"id": "g", "odd": object})
    run = (await failure(create_agent(id="a").run("go", client=ScriptedClient(error)))).run
    diagnostics = {"id": "g", "odd": "<class 'object'>"}
    details = {"status": 402, "request_id": "r", "diagnostics": diagnostics}
    assert Run.from_json(run.to_json()).error_details == details


async def test_times_deciders_and_message_ids_are_kept(clock):
    trip = Trip(sleeper("t", 2, require_approval=True), store=MemoryStore())
    await trip.start()
    await trio.sleep(100)
    run = await trip.go_on(approvals=["c1"], by="ada")
    loaded = await trip.store.load("r")
    [result] = loaded.steps[0].tool_results
    times = (result.decided_at, result.started_at, result.ended_at, loaded.ended_at)
    assert [each - run.started_at for each in times] == [100, 100, 102, 102]
    assert (result.decision, result.decided_by) == ("approval", "ada")
    later = await trip.agent.run("more", client=trip.client, history=run.messages)
    ids = [[(m.id, m.created_at) for m in each.messages[:4]] for each in (run, loaded, later)]
    assert ids[0] == ids[1] == ids[2]
    assert len({each.id for each in later.messages}) == 6


@pytest.mark.parametrize("step", [0, 1, 2])
async def test_a_fork_holds_the_first_steps_and_the_state_as_it_was_then(step):
    async def count(input, context):
        context.update_state(lambda n: n + 1)
        return context.idempotency_key

    agent, store = create_agent(id="a", tools=[define_tool(id="t", execute=count)]), MemoryStore()
    options = {"store": store, "conversation": "c"}
    await agent.run("before", client=ScriptedClient("ok"), **options)
    run = await agent.run(
        "go", client=ScriptedClient(calls("t"), calls("t"), "done"), state=0, **options
    )
    fork = await agent.fork(run, step=step, store=store)
    assert (fork.steps, fork.state, fork.forked_from) == (run.steps[:step], step, run.id)
    assert [each.request.messages for each in fork.steps] == [
        each.request.messages for each in run.steps[:step]
    ]
    client = ScriptedClient(ToolCall("new", "t"), "other")
    fork = await agent.continue_run(fork.id, client=client, store=store)
    assert (fork.output, told(fork)[-1], fork.messages[0].text) == (
        "other",
        f"{fork.id}:new",
        "before",
    )
    assert await store.load(run.id) == run


async def test_a_fork_inherits_no_approvals_and_no_undos(clock):
    trip = Trip(
        durable(SEAT, CHARGE), CHARGE, store=MemoryStore(), human_review=lambda r: Review("?")
    )
    await trip.start()
    await trip.go_on(approvals=["review:0"])
    run = await trip.go_on(approvals=["c2"])
    fork = await trip.agent.fork(run, store=trip.store, run_id="f")
    await failure(trip.agent.fork(run, store=trip.store, run_id="f"), RunConflictError)
    assert (await trip.go_on(fork)).pause.reviews
    assert pending(await trip.go_on("f", approvals=["review:0"])) == [("c2", "approval")]
    await trip.store.cancel("f")
    assert ((await trip.store.load("f")).status, trip.ledger) == ("cancelled", ["seat"])


async def test_a_wrong_fork_is_named():
    agent = create_agent(id="a")
    run = await agent.run("go", client=ScriptedClient("ok"))
    await failure(agent.fork(run, step=2), ValueError, "only 1 steps")
    await failure(create_agent(id="b").fork(run), ValueError, "belongs to")
    fork = await agent.continue_run(
        await agent.fork(run), client=ScriptedClient("b"), human_input="a"
    )
    assert [each.text for each in fork.messages] == ["go", "ok", "a", "b"]
    assert isinstance(fork.steps[1].request, ModelRequest)
