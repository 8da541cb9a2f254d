"""Nothing that waits for a person goes on without a decision that names it."""

import itertools

import attrs
import pytest
import trio

from tests.engine.test_stream import Typist, read
from tests.engine.test_teams import delegate
from tests.engine.travel import CHARGE, EMAIL, SLOW, Mortal, Trip, effect, kill
from tests.scripts import calls, failure, pending, sleeper, told
from trio_agent import (
    Review,
    Run,
    RunConflictError,
    ToolCall,
    create_agent,
    define_tool,
    tool,
)
from trio_agent.stores import MemoryStore
from trio_agent.testing import ScriptedClient, Streamed


def hold_calls(review):
    return Review("money") if review.response.tool_calls else None


async def test_only_its_own_id_accepts_a_held_reply_and_only_once(clock):
    trip = Trip(EMAIL, human_review=hold_calls, store=MemoryStore())
    client = ScriptedClient(calls("email"), calls("email"), "done")
    [first] = (await trip.start(client=client)).pause.reviews
    assert ((await trip.go_on(client=client)).pause.reviews, trip.ledger) == ((first,), [])
    await failure(trip.go_on(reruns=[first.id]), ValueError, "is a review")
    run = await trip.go_on(client=client, approvals=[first.id], by="boss")
    await failure(trip.go_on(client=client, approvals=[first.id]), RunConflictError)
    assert (trip.ledger, run.steps[0].reviewed_by) == (["email"], "boss")


async def test_a_decision_for_one_sub_agent_accepts_nothing_of_its_siblings(clock):
    held = create_agent(id="child", tools=[EMAIL], human_review=hold_calls)

    def model(request):
        if request.messages[1:]:
            return "done"
        return calls("email") if request.messages[0].text == "task" else delegate("a", "b")

    trip, client = Trip(held.as_tool(), tool_concurrency=2), ScriptedClient(model, repeat=True)
    run = await trip.start(client=client)
    assert [each.id for each in run.pause.reviews] == ["a/review:0", "b/review:0"]
    run = await trip.go_on(run, client=client, approvals=["b/review:0"])
    assert ([each.id for each in run.pause.reviews], trip.ledger) == (["a/review:0"], ["email"])
    await trip.go_on(run, client=client, rejections=["a/review:0"])
    assert trip.ledger == ["email"]


async def test_a_refused_answer_is_asked_for_again_with_the_reason():
    agent = create_agent(id="a", human_review=lambda r: None if r.step_index else Review("?"))
    client = ScriptedClient("We promise.", lambda request: request.messages[-1].text)
    run = await agent.run("go", client=client)
    run = await agent.continue_run(run, client=client, rejections={"review:0": "Promise less."})
    assert ("Promise less." in run.output, run.messages[-2].from_library) == (True, True)


@pytest.mark.parametrize("held", [False, True])
async def test_text_is_not_streamed_until_its_review_passes(clock, held):
    async def review(request):
        await trio.sleep(10)
        return Review("look") if held else None

    agent = create_agent(id="a", human_review=review)
    async with agent.stream("go", client=Typist()) as stream:
        live = [(trio.current_time(), delta) async for delta in stream.text()]
    assert live == ([] if held else [(13, "abc")])
    if held:
        assert await read(stream.items()) == []
        run = await stream.result()
        async with agent.continue_stream(run, client=Typist(), approvals=["review:0"]) as stream:
            assert await read(stream.text()) == ["abc"]
        assert await read(stream.items()) == list((await stream.result()).items)


async def test_a_model_cannot_give_a_call_the_id_of_a_review(clock):
    trip = Trip(CHARGE)
    run = await trip.start(client=ScriptedClient(ToolCall("review:0", "charge")))
    assert pending(run) == [("call_1", "approval")]


def transfer(default, ran):
    async def send(amount: int, fee: int = default):
        ran.append((amount, fee))

    def described(default):
        return {"properties": {"fee": {"type": "integer", "default": default}}}

    async def execute(input):
        await send(**input)

    return {
        "function": tool(send, require_approval=True),
        "schema": define_tool(
            id="send", execute=execute, parameters=described(default), require_approval=True
        ),
    }


@pytest.mark.parametrize("kind", ["function", "schema"])
async def test_a_deploy_that_changes_a_default_asks_for_approval_again(kind):
    ran, client = [], ScriptedClient(ToolCall("1", "send", {"amount": 5}), "done")
    old, new = (create_agent(id="a", tools=[transfer(fee, ran)[kind]]) for fee in (0, 99))
    run = Run.from_json((await old.run("go", client=client)).to_json())
    assert run.pause.pending_tool_calls[0].input == {"amount": 5, "fee": 0}
    run = await new.continue_run(run, client=client, approvals=["1"])
    assert (run.pause.pending_tool_calls[0].input, ran) == ({"amount": 5, "fee": 99}, [])
    await new.continue_run(run, client=client, approvals=["1"])
    assert ran == [(5, 99)]


async def test_a_default_that_differs_every_time_runs_as_it_was_shown():
    @attrs.frozen
    class Order:
        number: int = attrs.Factory(itertools.count().__next__)

    async def execute(order):
        return order.number

    gated = define_tool(id="t", execute=execute, input_schema=Order, require_approval=True)
    agent, client = create_agent(id="a", tools=[gated]), ScriptedClient(calls("t"), "done")
    run = await agent.run("go", client=client)
    shown = run.pause.pending_tool_calls[0].input["number"]
    assert told(await agent.continue_run(run, client=client, approvals=["c1"])) == [str(shown)]


async def test_one_at_a_time_only_a_read_only_call_overtakes_an_approval(clock):
    trip = Trip(CHARGE, EMAIL, effect("look", read_only=True), effect("pay", require_approval=True))
    run = await trip.go_on(await trip.start(), approvals=["c4"])
    assert (pending(run), trip.ledger) == ([("c1", "approval")], ["look"])
    await trip.go_on(run, approvals=["c1"])
    assert trip.ledger == ["look", "charge", "email", "pay"]


@pytest.mark.parametrize(
    "decisions", [{"rejections": ["c1", "c2"]}, {"rejections": ["c1"], "human_input": "Don't!"}]
)
async def test_a_queued_call_can_be_rejected_and_is_skipped_for_a_message(clock, decisions):
    trip = Trip(SLOW, EMAIL)
    async with trip.stream() as stream:
        await trio.sleep(1)
        stream.cancel("Esc")
        run = await stream.result()
    assert (run.status, run.stop_reason) == ("cancelled", "Esc")
    started, queued = told(await trip.go_on(run, **decisions))
    assert ("may or may not" in started, "may or may not" in queued, trip.ledger) == (
        True,
        False,
        [],
    )


async def test_a_message_skips_a_sub_agents_queued_calls_but_leaves_what_waits(clock):
    trip = Trip(create_agent(id="child", tools=[CHARGE, EMAIL]).as_tool())
    client = ScriptedClient(delegate("p"), calls("charge", "email"), "ok", "done")
    run = await trip.go_on(await trip.start(client=client), client=client, human_input="No email!")
    await trip.go_on(run, client=client, approvals=["p/c1"])
    assert (trip.ledger, client.requests[-1].messages[-1].text) == (["charge"], "No email!")


async def test_an_interrupting_message_cancels_the_calls_skips_the_rest_and_asks_the_model(clock):
    trip = Trip(SLOW, EMAIL, CHARGE, store=MemoryStore())
    async with trip.stream() as stream:
        await trio.sleep(1)
        stream.send("Stop that.", interrupt=True)
        run = await stream.result()
    started, *rest = told(run)
    assert (run.status, trio.current_time(), trip.ledger) == ("completed", 1, [])
    assert "may or may not" in started
    assert all("did not run" in text for text in rest)
    assert trip.client.requests[-1].messages[-1].text == "Stop that."


@pytest.mark.parametrize("at", [0.5, 1.5, 20])
async def test_an_interrupting_message_cuts_a_reply_or_its_review_short(clock, at):
    async def slow_review(request):
        await trio.sleep(0 if request.messages[1:-1] else 99)

    agent = create_agent(id="a", human_review=slow_review if at == 20 else None)
    client = ScriptedClient(Streamed(1, "Once ", 9, "upon"), "Hello.")
    async with agent.stream("go", client=client) as stream:
        await trio.sleep(at)
        stream.send("Just say hello.", interrupt=True)
        run = await stream.result()
    assert (run.output, run.messages[-2].text, trio.current_time()) == (
        "Hello.",
        "Just say hello.",
        at,
    )


@pytest.mark.parametrize("deployed", ["renamed", "removed", "world"])
async def test_a_call_that_started_is_interrupted_whatever_todays_tools_say(clock, deployed):
    trip = Trip(effect("pay", 9, idempotent=deployed == "world"), store=Mortal())
    await kill(trip, trip.start(), after=1)
    today = effect("pay", parameters={"required": ["cents"]}, idempotent=deployed == "world")
    trip.agent = create_agent(id="desk", tools=[] if deployed == "removed" else [today])
    assert pending(await trip.go_on()) == [("c1", "interrupted")]
    assert told(await trip.go_on(tool_outputs={"c1": "paid"})) == ["paid"]


@pytest.mark.parametrize("through", ["conversation", "history"])
async def test_a_later_run_is_told_which_calls_did_not_run(clock, through):
    trip = Trip(SLOW, CHARGE, tool_concurrency=2, store=MemoryStore())
    with trio.move_on_after(1):
        await trip.start(conversation="c")
    earlier = {"conversation": "c", "history": trip.events[-1].run.messages}[through]
    started, waiting = told(await trip.agent.run("hi", **trip.options, **{through: earlier}))
    assert ("may or may not" in started, waiting) == (True, "This call did not run.")


@pytest.mark.parametrize("latency", [None, 0, 5])
@pytest.mark.parametrize(("fails_after", "entered"), [(None, False), (1, True)])
async def test_a_store_does_not_change_which_tools_are_entered(
    clock, latency, fails_after, entered
):
    class Slow(MemoryStore):
        async def commit(self, commit):
            await trio.sleep(latency)
            await super().commit(commit)

    async def check(input):
        if fails_after:
            await trio.sleep(fails_after)
        raise OSError

    for _ in range(10):
        log, tools = [], [define_tool(id="check", execute=check)]
        store = None if latency is None else Slow()
        await failure(
            Trip(*tools, sleeper("t", 9, log=log), tool_concurrency=2, store=store).start()
        )
        assert bool(log) == entered


async def test_a_refused_reply_is_marked_and_its_text_is_in_no_item():
    agent = create_agent(
        id="a", human_review=lambda asked: Review("why") if asked.step_index == 0 else None
    )
    client = ScriptedClient("Free money!", "Sorry.")
    run = await agent.run("go", client=client)
    assert [step.withheld for step in run.steps] == [True]
    refusing = agent.continue_stream(run, client=client, rejections=[run.pause.reviews[0].id])
    async with refusing as stream:
        items = [item async for item in stream.items()]
        run = await stream.result()
    assert [step.withheld for step in run.steps] == [True, False]
    assert tuple(items) == tuple(run.items)
    assert "Free money" not in repr(items)
