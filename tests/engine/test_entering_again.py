"""A durable tool that is entered again sees what it saw before, and its undos are found."""

import itertools

import attrs
import pytest
import trio

from tests.engine.travel import (
    BROKEN,
    CHARGE,
    EMAIL,
    HOTEL,
    SEAT,
    SLOW,
    SOLD_OUT,
    Trip,
    durable,
    effect,
)
from tests.scripts import failure, pending, told
from trio_agent import (
    LateDecisionError,
    Run,
    ToolCall,
    ToolError,
    ToolFailedError,
    create_agent,
    define_tool,
    tool_thread_limiter,
)
from trio_agent.stores import MemoryStore
from trio_agent.testing import ScriptedClient


def together(*tasks):
    async def step(context):
        async with trio.open_nursery() as nursery:
            for task in tasks:
                nursery.start_soon(task, context)

    return step


def ticket(context):
    return context.wait_for("ticket")


@pytest.mark.parametrize("decision", ["approvals", "rejections"])
async def test_parallel_tasks_neither_lose_nor_repeat_a_change_of_state(clock, decision):
    async def long(context):
        for _ in range(12):
            await context.call(EMAIL)
        context.update_state(lambda state: [*state, "long"])

    async def short(context):
        try:
            await context.call(CHARGE)
        except ToolError:
            context.emit_progress("refused")
        context.update_state(lambda state: [*state, "short"])

    trip = Trip(durable(together(long, short)))
    run = await trip.go_on(await trip.start(state=[]), **{decision: ["c1/charge:1"]})
    assert run.state == ["long", "short"]


@pytest.mark.parametrize("seconds", [[5, 1, 3, 2, 4], [1, 1, 1, 1, 1]])
async def test_results_come_in_the_order_that_they_first_came(clock, seconds):
    async def collect(context):
        async def one(name, delay):
            order.append((await context.call(effect(name, delay)))["did"])

        orders.append(order := [])
        async with trio.open_nursery() as nursery:
            for name, delay in zip("abcde", seconds, strict=True):
                nursery.start_soon(one, name, delay)

    for _ in range(10):  # Trio runs tasks in a random order
        orders, trip = [], Trip(durable(collect, CHARGE))
        await trip.go_on(Run.from_json((await trip.start()).to_json()), approvals=["c1/charge:1"])
        assert orders[1] == orders[0]


async def test_an_approved_call_runs_though_its_task_is_slow_to_arrive(clock):
    async def slow_to_ask(context):
        await trio.sleep(1)
        await context.call(CHARGE)

    async def waits(context):
        await context.call(SLOW)
        await ticket(context)

    trip = Trip(durable(together(slow_to_ask, waits)))
    run = await trip.go_on(await trip.start(), approvals=["c1/charge:1"])
    assert (trip.ledger, pending(run)) == (["slow", "charge"], [("c1/ticket", "delivery")])


async def test_waiting_for_a_call_that_a_deploy_removed_does_not_time_the_tool_out(clock):
    trip = Trip(durable(CHARGE, timeout=2))
    run = await trip.start()
    trip.agent = attrs.evolve(trip.agent, tools=[durable(ticket, timeout=2)])
    assert pending(await trip.go_on(run)) == [("c1/ticket", "delivery")]


async def gives_up_on_a_call(context):
    with trio.move_on_after(30):
        await context.call(SLOW)


async def depends_on_the_state(context):
    count = context.state
    context.set_state(count + 1)
    await context.call(effect("note", undo=False), {"count": count})


@pytest.mark.parametrize("first", [gives_up_on_a_call, depends_on_the_state])
async def test_undos_are_found_beyond_a_call_that_does_not_replay(clock, first):
    trip = Trip(durable(first, SEAT, HOTEL, ticket), store=MemoryStore())
    await trip.start(state=0)
    await trip.store.cancel("r")
    assert (await trip.go_on()).status == "cancelled"
    assert trip.ledger[-4:] == ["seat", "hotel", "-hotel", "-seat"]


async def test_undos_are_found_however_long_the_tool_had_worked(clock):
    trip = Trip(durable(SLOW, SLOW, SEAT, ticket), store=MemoryStore())
    await trip.start()
    await trip.store.cancel("r")
    await trip.go_on()
    assert trip.ledger == ["slow", "slow", "seat", "-seat", "-slow", "-slow"]


async def test_an_undo_and_a_durable_tool_get_the_defaults_that_they_started_with(clock):
    numbers, seen = itertools.count(), []

    @attrs.frozen
    class Order:
        number: int = attrs.Factory(lambda: next(numbers))

    async def note(input, *_):
        seen.append(input.number)

    async def book(input, context):
        await context.call(EMAIL, {"order": input.number})
        await context.call(reserve)
        await context.call(CHARGE)

    reserve = define_tool(id="reserve", input_schema=Order, execute=note, undo=note)
    trip = Trip(define_tool(id="book", input_schema=Order, execute=book, durable=True))
    run = Run.from_json((await trip.start()).to_json())
    assert (await trip.go_on(run, rejections=["c1/charge:1"])).status == "completed"
    assert seen == [seen[0]] * 2


async def test_a_rerun_is_not_served_by_a_delivery_that_has_been_used(clock):
    trip = Trip(durable(SEAT, ticket, EMAIL, BROKEN), store=MemoryStore())
    await trip.start()
    await trip.store.deliver("r", "ticket", "for the first seat")
    await failure(trip.go_on(), ToolFailedError, "disk")
    await failure(trip.go_on(reruns=["c1"]), ToolFailedError, "each name serves one wait")
    assert trip.ledger == ["seat", "email", "-seat", "seat", "-seat"]


async def test_a_sub_agents_run_id_can_be_delivered_to(clock):
    ids, store = [], MemoryStore()

    async def register(context):
        ids.append(context.run_id)

    helper = create_agent(id="helper", tools=[durable(register, ticket)])
    agent = create_agent(id="desk", tools=[helper.as_tool(id="help")])
    calls = ToolCall("h", "help", {"input": "go"}), ToolCall("b", "book")
    options = {"client": ScriptedClient(*calls, "Booked.", "Done."), "store": store}
    run = await agent.run("go", run_id="tenant/7", **options)
    with pytest.raises(ValueError, match="no run 'tenant/7/other'"):
        await store.deliver("tenant/7/other", "ticket", 0)
    assert await store.deliver(ids[0], "ticket", 1)
    assert (await agent.continue_run(run, **options)).output == "Done."


async def test_a_sub_agents_output_need_not_have_a_json_form(clock):
    class Parsed:
        def __init__(self, text):
            self.text = text

    async def ask(context):
        return (await context.run(create_agent(id="helper", parse_output=Parsed), "go")).text

    client = ScriptedClient(ToolCall("c1", "book"), "parsed", "Done.")
    run = await create_agent(id="desk", tools=[durable(ask)]).run("go", client=client)
    assert told(run) == ['["parsed"]']


async def test_an_approval_that_crosses_with_a_cancellation_is_late(clock):
    trip = Trip(CHARGE, store=MemoryStore())
    await trip.start()
    await trip.store.cancel("r", "fraud")
    await failure(trip.go_on(approvals=["c1"]), LateDecisionError, "was cancelled")
    assert trip.ledger == []
    await trip.go_on(await trip.go_on(), approvals=["c1"])
    assert trip.ledger == ["charge"]


async def test_a_copy_of_a_stored_run_goes_on_only_in_a_store_that_has_the_run(clock):
    trip = Trip(CHARGE, store=MemoryStore())
    copy = Run.from_json((await trip.start()).to_json())
    await failure(trip.go_on(copy, approvals=["c1"], store=MemoryStore()), ValueError, "no run")
    await trip.go_on(copy, approvals=["c1"])
    await trip.store.delete("r")
    await failure(trip.go_on(copy, approvals=["c1"]), ValueError, "no run")
    assert trip.ledger == ["charge"]


async def test_cleanup_at_a_pause_does_not_hide_a_later_change_or_progress(clock):
    async def step(context):
        def note(word):
            context.update_state(lambda state: [*state, word])
            context.emit_progress(word)

        context.defer(note, "deferred")
        try:
            await context.call(CHARGE)
            note("charged")
        finally:
            note("finally")

    trip = Trip(durable(step))
    run = await trip.go_on(await trip.start(state=[]), approvals=["c1/charge:1"])
    assert run.state == ["deferred", "charged", "finally", "deferred"]
    assert run.steps[0].preliminary_results == {"c1": ["charged", "finally"]}


async def test_cleanup_at_a_shutdown_does_not_hide_a_later_change(clock):
    async def step(context):
        try:
            await context.call(effect("slow", 60, idempotent=True))
            context.update_state(lambda state: state | {"done": True})
        finally:
            context.update_state(lambda state: state | {"busy": False})

    trip = Trip(durable(step), store=MemoryStore())
    with trio.move_on_after(1):
        await trip.start(state={}, on_cancel="release")
    assert (await trip.go_on()).state == {"busy": False, "done": True}


async def test_calls_whose_outputs_were_supplied_are_undone_and_reported(clock):
    seat, email = attrs.evolve(SEAT, execute=False), attrs.evolve(EMAIL, execute=False)
    trip = Trip(durable(seat, email, SOLD_OUT))
    run = await trip.go_on(await trip.start(), tool_outputs={"c1/seat:1": {"did": "seat"}})
    [text] = told(await trip.go_on(run, tool_outputs={"c1/email:1": "sent"}))
    assert trip.ledger == ["-seat"]
    assert "Undone: seat (seat:1). Ran, and still stands: email (email:1)." in text


async def test_a_plain_undo_does_not_queue_behind_other_tools_threads():
    undone, limiter = [], tool_thread_limiter()
    limiter.total_tokens = 1
    seat = attrs.evolve(SEAT, undo=lambda input, result, context: undone.append(result["did"]))
    async with limiter:
        await Trip(durable(seat, SOLD_OUT)).start()
    assert undone == ["seat"]


@pytest.mark.parametrize(("delivered_after", "winner"), [(9, "ticket"), (11, "timer")])
async def test_of_waits_that_race_the_first_due_wins_however_late_the_run_wakes(
    clock, delivered_after, winner
):
    async def race(context):
        send, receive = trio.open_memory_channel(2)

        async def report(name, wait, argument):
            await wait(argument)
            await send.send(name)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(report, "ticket", context.wait_for, "ticket")
            nursery.start_soon(report, "timer", context.sleep, 10)
            winners.append(await receive.receive())
            nursery.cancel_scope.cancel()

    for _ in range(10):  # Trio runs tasks in a random order
        winners, trip = [], Trip(durable(race, CHARGE), store=MemoryStore())
        await trip.start()
        await trio.sleep(delivered_after)
        await trip.store.deliver("r", "ticket")
        await trio.sleep(100)
        await trip.go_on(await trip.go_on(), approvals=["c1/charge:1"])
        assert winners == [winner, winner]


async def test_a_state_change_just_after_a_cancellation_arrives_is_not_repeated(clock):
    scope = trio.CancelScope()

    async def count(context):
        scope.cancel()
        context.update_state(lambda state: state + 1)

    trip = Trip(durable(count, SEAT), store=MemoryStore())
    with scope:
        await trip.start(state=0, on_cancel="suspend")
    assert (await trip.go_on()).state == 1
