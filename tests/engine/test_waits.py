"""Timers, deliveries and pauses that expire."""

import pytest
import trio

from tests.engine.travel import CHARGE, EMAIL, SEAT, Trip, durable, effect
from tests.scripts import failure, pending, told, types
from trio_agent import Review, Run, RunConflictError, ToolFailedError, current_timestamp
from trio_agent.stores import MemoryStore

DAY = 86_400


async def test_a_sleep_pauses_the_run_until_its_deadline_as_first_saved(clock):
    seconds = [30 * DAY]
    trip = Trip(durable(SEAT, lambda c: c.sleep(seconds[-1]), EMAIL), store=MemoryStore())
    run = await trip.start()
    assert (run.status, run.wake_at - run.started_at, run.pause.reason) == (
        "waiting",
        30 * DAY,
        "sleep",
    )
    assert [each for each in types(trip.events) if each != "checkpoint.saved"][-4:] == [
        "wait.began",
        "tool.cancelled",
        "step.completed",
        "run.waiting",
    ]

    await trio.sleep(29 * DAY)
    seconds.append(-1)
    assert await trip.go_on(run) is run
    async with trip.agent.continue_stream("r", **trip.options) as stream:
        assert await stream.result() == run == await trip.store.load("r")
    await trio.sleep(DAY)
    assert ((await trip.go_on(run)).status, trip.ledger) == ("completed", ["seat", "email"])


async def test_a_sleep_that_ends_while_another_call_is_at_work_does_not_pause(clock):
    async def both(context):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(context.sleep, 1)
            nursery.start_soon(context.call, effect("slow", 5))

    assert (await Trip(durable(both, lambda c: c.sleep(0))).start()).status == "completed"


async def test_parallel_sleeps_each_keep_their_own_deadline(clock):
    async def later(context, seconds, name):
        await context.sleep(seconds)
        await context.call(effect(name))

    async def both(context):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(later, context, 100, "second")
            nursery.start_soon(later, context, 10, "first")

    trip = Trip(durable(both))
    run = await trip.start()
    for seconds, ledger in ((10, ["first"]), (90, ["first", "second"])):
        await trio.sleep(seconds)
        run = await trip.go_on(run)
        assert trip.ledger == ledger


async def ticket(context):
    try:
        return await context.wait_for("ticket", timeout=100)
    except trio.TooSlowError:
        return "too slow"


@pytest.mark.parametrize(("at", "result"), [(0, "first"), (99, "first"), (101, "too slow")])
async def test_a_delivery_before_the_deadline_wins_however_late_the_run_wakes(clock, at, result):
    trip = Trip(durable(ticket), store=MemoryStore())
    assert pending(await trip.start()) == [("c1/ticket", "delivery")]
    await trio.sleep(at)
    assert [await trip.store.deliver("r", "ticket", each) for each in ("first", "second")] == [
        True,
        False,
    ]
    await trio.sleep(DAY)
    assert (await trip.go_on()).steps[0].tool_results[0].result == [result]


async def test_a_delivery_may_come_before_the_wait(clock):
    trip = Trip(durable(CHARGE, ticket), store=MemoryStore())
    await trip.start()
    await trip.store.deliver("r", "ticket", {"seat": "4A"})
    run = await trip.go_on(approvals=["c1/charge:1"])
    assert run.steps[0].tool_results[0].result[1] == {"seat": "4A"}


@pytest.mark.parametrize("id", ["c1/ticket", "ticket"])
async def test_without_a_store_tool_outputs_supplies_the_value(clock, id):
    trip = Trip(durable(ticket))
    run = Run.from_json((await trip.start()).to_json())
    assert told(await trip.go_on(run, tool_outputs={id: 7})) == ["[7]"]


async def test_the_wait_that_won_a_race_wins_again_and_the_loser_wakes_nobody(clock):
    async def race(context):
        async def entrant(name, wait):
            await wait()
            winners.append(name)
            nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(entrant, "timer", lambda: context.sleep(10))
            nursery.start_soon(entrant, "reply", lambda: context.wait_for("reply"))

    winners, trip = [], Trip(durable(race, CHARGE), store=MemoryStore())
    await trip.start()
    await trip.store.deliver("r", "reply")
    assert (await trip.go_on()).wake_at is None
    await trio.sleep(DAY)
    await trip.go_on(approvals=["c1/charge:1"])
    assert winners == ["reply", "reply"]


@pytest.mark.parametrize(
    "tools", [[durable(ticket, ticket)], [durable(ticket), durable(ticket, id="b")]]
)
async def test_a_name_serves_one_wait_of_a_run(clock, tools):
    trip = Trip(*tools, store=MemoryStore())

    async def finish():
        await trip.start()
        await trip.store.deliver("r", "ticket")
        await trip.go_on()

    await failure(finish(), ToolFailedError, "each name serves one wait")


async def test_a_wrong_delivery_is_named_and_changes_nothing(clock):
    trip = Trip(durable(ticket), store=MemoryStore())
    await trip.start()
    deep = []
    for _ in range(300):
        deep = [deep]
    for value in (object(), float("nan"), deep):
        await failure(trip.store.deliver("r", "ticket", value), ValueError, "delivered as 'ticket'")
    await failure(trip.store.deliver("r", 5), TypeError, "name")
    await failure(trip.store.deliver("nobody", "ticket"), ValueError, "no run 'nobody'")
    assert await trip.store.deliver("r", "ticket", 1)
    await trip.go_on()
    await failure(trip.store.deliver("r", "other"), RunConflictError, "completed")


async def test_a_waiting_run_keeps_its_conversation_and_queues_human_input(clock):
    trip = Trip(durable(ticket), store=MemoryStore())
    await trip.start(conversation="c")
    await failure(trip.agent.run("hi", conversation="c", **trip.options), RunConflictError)
    assert (await trip.go_on(human_input="any news?")).status == "waiting"
    await trip.store.deliver("r", "ticket")
    await trip.go_on()
    assert trip.client.requests[-1].messages[-1].text == "any news?"


async def test_what_waits_too_long_for_a_person_is_rejected_and_a_late_decision_refused(clock):
    trip = Trip(durable(SEAT, CHARGE), pause_timeout=DAY, store=MemoryStore())
    run = await trip.start()
    assert run.wake_at == run.pause.pending_tool_calls[0].expires_at == run.started_at + DAY
    await trio.sleep(DAY / 2)
    assert (await trip.go_on()).wake_at == run.wake_at
    await trio.sleep(DAY / 2)
    await failure(trip.go_on(approvals=["c1/charge:1"]), RunConflictError, "expired")
    assert "expired" in told(await trip.go_on())[0]
    assert trip.ledger == ["seat", "-seat"]


async def test_a_review_expires_too(clock):
    trip = Trip(SEAT, pause_timeout=9, human_review=lambda r: None if r.step_index else Review("?"))
    run = await trip.start()
    await trio.sleep(9)
    await failure(trip.go_on(run, approvals=[run.pause.reviews[0].id]), ValueError, "expired")
    assert ("expired" in told(await trip.go_on(run))[0], trip.ledger) == (True, [])


async def test_state_that_is_given_to_a_waiting_run_is_saved_and_seen_by_its_tools(clock):
    async def read(context):
        await context.sleep(10)
        return context.state

    trip = Trip(durable(read), store=MemoryStore())
    run = await trip.start(state={"seat": "12A"})
    assert run.wake_at == current_timestamp() + 10
    await trip.go_on(state={"seat": "1B"})
    await trio.sleep(10)
    async with trip.agent.continue_stream("r", **trip.options) as stream:
        assert stream.state == {"seat": "1B"}
        assert told(await stream.result()) == ['[{"seat":"1B"}]']
