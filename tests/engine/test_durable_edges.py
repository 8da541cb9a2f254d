"""Durable tools that misbehave, or that meet a deploy, an outage or Ctrl-C at a bad moment."""

import attrs
import pytest
import trio

from tests.engine.travel import (
    CAR,
    CHARGE,
    EMAIL,
    HOTEL,
    SEAT,
    SLOW,
    SOLD_OUT,
    Mortal,
    Trip,
    durable,
    effect,
)
from tests.scripts import failure, pending, told
from trio_agent import (
    Run,
    StoreError,
    ToolCall,
    ToolContext,
    ToolFailedError,
    create_agent,
    define_tool,
    tool,
)
from trio_agent.stores import MemoryStore
from trio_agent.testing import ScriptedClient


async def test_a_durable_tools_events_come_before_those_of_its_calls(clock):
    async def report(context):
        context.emit_progress("next, a hotel")

    for _ in range(20):  # Trio runs tasks in a random order
        trip = Trip(durable(SEAT, report, HOTEL))
        await trip.start()
        seen = [f"{e.type[5:10]} {e.tool_name}" for e in trip.events if e.type.startswith("tool.")]
        assert seen == [
            "start book",
            "start seat",
            "compl seat",
            "preli book",
            "start hotel",
            "compl hotel",
            "compl book",
        ]


async def test_a_context_that_outlives_its_tool_can_make_no_calls_and_change_nothing(clock):
    contexts = []

    async def keep(context):
        contexts.append(context)

    trip = Trip(durable(keep))
    run = await trip.start(state={"n": 1})
    with pytest.raises(RuntimeError, match="only while the durable tool is running"):
        await contexts[0].call(SEAT)
    contexts[0].set_state({"n": 2})
    assert (trip.ledger, run.state) == ([], {"n": 1})


async def test_a_call_in_a_task_that_outlives_its_tool_is_refused(clock, nursery):
    errors = []

    async def straggle(call):
        try:
            await call
        except RuntimeError as error:
            errors.append(str(error))

    async def leave_behind(context):
        call = context.call(SEAT)
        context.defer(straggle, call)

    trip = Trip(durable(leave_behind))
    await trip.start()
    assert trip.ledger == []
    assert "durable tool" in errors[0]


async def test_a_tool_that_shields_itself_from_a_pause_still_pauses_and_starts_nothing(clock):
    @tool(durable=True)
    async def stubborn(context: ToolContext):
        with trio.CancelScope(shield=True):
            try:
                await context.call(CHARGE)
            finally:
                await context.call(EMAIL)

    trip = Trip(stubborn)
    run = await trip.start()
    assert (pending(run), trip.ledger) == ([("c1/charge:1", "approval")], [])
    await trip.go_on(run, approvals=["c1/charge:1"])
    assert trip.ledger == ["charge", "email"]


async def test_a_tool_that_shields_itself_cannot_get_past_a_key_with_another_input(clock):
    inputs = [{"n": 1}]

    @tool(durable=True)
    async def stubborn(context: ToolContext):
        with trio.CancelScope(shield=True):
            await context.call(SEAT, inputs[-1])
            await context.call(CHARGE)

    trip = Trip(stubborn)
    run = await trip.start()
    inputs.append({"n": 2})
    await failure(trip.go_on(run, approvals=["c1/charge:1"]), ToolFailedError, "another input")
    assert trip.ledger == ["seat"]


async def test_two_tasks_cannot_use_one_key_at_once(clock):
    async def twice(context):
        async with trio.open_nursery() as nursery:
            for _ in range(2):
                nursery.start_soon(context.call, SLOW, None, "same")

    trip = Trip(durable(twice))
    await failure(trip.start(), ToolFailedError, "'same' is in use")
    assert trip.ledger == []


async def test_middleware_can_answer_for_a_sub_agent(clock):
    async def cached(input, context, call_next):
        return "cached" if context.tool_call.name == "clerk" else await call_next(input)

    clerk = create_agent(id="clerk")
    trip = Trip(durable(lambda c: c.run(clerk, "go")), tool_middleware=cached)
    assert told(await trip.start()) == ['["cached"]']


async def test_a_durable_call_that_has_begun_cannot_be_edited_when_it_is_asked_about_again(clock):
    @tool(id="book", durable=True, require_approval=True)
    async def with_a_new_parameter(context: ToolContext, cents: int = 2):
        await context.call(SEAT)

    trip = Trip(durable(SEAT, lambda context: context.sleep(5), require_approval=True))
    run = await trip.go_on(await trip.start(), approvals=["c1"])
    trip.agent = attrs.evolve(trip.agent, tools=[with_a_new_parameter])
    await trio.sleep(5)
    run = await trip.go_on(run)
    assert pending(run) == [("c1", "approval")]
    await failure(trip.go_on(run, edits={"c1": {"cents": 3}}), ValueError, "cannot be edited")
    run = await trip.go_on(run, rejections=["c1"])
    assert trip.ledger == ["seat", "-seat"]


async def test_an_undo_whose_tool_has_gone_is_reported_and_not_forgotten(clock):
    steps = [SEAT, HOTEL]
    trip = Trip(durable(lambda c: c.call(steps[0]), lambda c: c.call(steps[1]), CHARGE))
    run = Run.from_json((await trip.start()).to_json())
    steps[1] = attrs.evolve(HOTEL, undo=None)
    [text] = told(await trip.go_on(run, rejections=["c1"]))
    assert trip.ledger == ["seat", "hotel", "-seat"]
    assert "Undone: seat (seat:1). Ran, and its undo failed, so it may still stand: hotel" in text


@pytest.mark.parametrize("deploy", ["removed", "broken"])
async def test_the_calls_of_a_sub_agent_that_cannot_be_rebuilt_are_reported(clock, deploy):
    def broken(turn):
        raise OSError("no tools today")

    clerk = create_agent(id="clerk", tools=[SEAT, CHARGE])
    trip = Trip(clerk.as_tool())
    client = ScriptedClient(
        ToolCall("c1", "clerk", {"input": "go"}),
        ToolCall("s", "seat"),
        ToolCall("p", "charge"),
        "ok",
    )
    run = await trip.start(client=client)
    tools = [] if deploy == "removed" else [attrs.evolve(clerk, tools=broken).as_tool()]
    trip.agent = attrs.evolve(trip.agent, tools=tools)
    [text] = told(await trip.go_on(run, client=client, rejections=["c1"]))
    assert trip.ledger == ["seat"]
    assert "may still stand: seat" in text


async def test_recalling_a_tool_for_its_undos_changes_no_state_and_waits_for_nothing(clock):
    async def count(context):
        context.update_state(lambda state: state + 1)

    async def hotel_or_a_webhook(context):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(context.wait_for, "never")
            await context.call(HOTEL)

    trip = Trip(durable(count, SEAT, hotel_or_a_webhook))
    run = Run.from_json((await trip.start(state=0)).to_json())
    run = await trip.go_on(run, rejections=["c1"])
    assert (trip.ledger, run.state) == (["seat", "hotel", "-hotel", "-seat"], 1)


async def test_an_outage_during_the_undos_leaves_the_rest_for_the_next_owner(clock):
    trip = Trip(durable(SEAT, HOTEL, CAR, SOLD_OUT), store=Mortal())

    def cut_off(event):
        trip.store.dead |= event.type == "tool.completed" and event.tool_name == "undo_car"

    error = await failure(trip.start(on_event=cut_off), StoreError)
    assert trip.ledger == ["seat", "hotel", "car", "-car"]
    trip.store.dead = False
    await trip.go_on(error.run)
    assert trip.ledger == ["seat", "hotel", "car", "-car", "-hotel", "-seat"]


async def test_an_outage_during_the_undos_of_a_rejected_call_leaves_the_rest_too(clock):
    trip = Trip(durable(SEAT, HOTEL, CHARGE), store=Mortal())

    def cut_off(event):
        trip.store.dead |= event.type == "tool.completed" and event.tool_name == "undo_hotel"

    await trip.start()
    error = await failure(trip.go_on(rejections=["c1"], on_event=cut_off), StoreError)
    trip.store.dead = False
    await trip.go_on(error.run)
    assert trip.ledger == ["seat", "hotel", "-hotel", "-seat"]


@pytest.mark.parametrize("paused", [False, True])
async def test_ctrl_c_during_an_undo_lets_the_others_run_and_is_raised_after_them(clock, paused):
    async def interrupted(input, result, context):
        raise KeyboardInterrupt

    car = define_tool(id="car", execute=CAR.execute, undo=interrupted)
    trip = Trip(durable(SEAT, car, CHARGE if paused else SOLD_OUT))
    running = trip.go_on(await trip.start(), rejections=["c1"]) if paused else trip.start()
    await failure(running, KeyboardInterrupt)
    assert trip.ledger == ["seat", "car", "-seat"]


async def test_ctrl_c_in_a_run_that_suspends_undoes_nothing(clock):
    trip = Trip(durable(SEAT, effect("stop", fails=KeyboardInterrupt())), store=MemoryStore())
    await failure(trip.start(on_cancel="suspend"), KeyboardInterrupt)
    assert trip.ledger == ["seat"]
    assert pending(await trip.go_on()) == [("c1/stop:1", "interrupted")]


async def test_an_interrupting_message_undoes_a_call_that_was_only_waiting(clock):
    trip = Trip(durable(SEAT, CHARGE), SLOW, tool_concurrency=2)
    async with trip.stream() as stream:
        await trio.sleep(1)
        stream.send("never mind", interrupt=True)
        assert "Undone: seat" in (await stream.result()).output
    assert trip.ledger == ["seat", "-seat"]


async def test_a_store_that_fails_to_give_deliveries_fails_the_run_and_not_the_tool(clock):
    class Unreadable(MemoryStore):
        broken = False

        async def read(self, *arguments):
            if self.broken:
                raise OSError("down")
            return await super().read(*arguments)

    async def wait(context):
        store.broken = not trip.ledger.count("tried")
        trip.ledger.append("tried")
        return await context.wait_for("ticket")

    trip = Trip(durable(SEAT, wait), store=(store := Unreadable()))
    error = await failure(trip.start(), StoreError, "down")
    store.broken = False
    await store.deliver("r", "ticket", "T-1")
    assert "T-1" in (await trip.go_on(error.run)).output
    assert "-seat" not in trip.ledger
