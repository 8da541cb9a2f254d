"""What is undone when a durable call does not complete."""

import threading

import pytest
import trio

from tests.engine.travel import (
    BROKEN,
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
    kill,
)
from tests.scripts import failure, pending, told
from trio_agent import (
    Run,
    RunConflictError,
    StoreError,
    ToolCall,
    ToolFailedError,
    ToolTimeoutError,
    create_agent,
    define_tool,
)
from trio_agent.stores import MemoryStore
from trio_agent.testing import ScriptedClient

BOTH_UNDONE = ["seat", "hotel", "-hotel", "-seat"]


async def test_a_failure_undoes_last_first_and_the_model_is_told_what_stands(clock):
    trip = Trip(durable(SEAT, EMAIL, HOTEL, SOLD_OUT))
    run = await trip.start()
    assert trip.ledger == ["seat", "email", "hotel", "-hotel", "-seat"]
    assert told(run) == [
        "sold out. Undone: seat (seat:1), hotel (hotel:1). Ran, and still stands: email (email:1). "
        "Failed: sold_out (sold_out:1)."
    ]
    undos = [e.tool_name for e in trip.events if e.type == "tool.completed"][-2:]
    assert undos == ["undo_hotel", "undo_seat"]
    assert run.steps[0].tool_results[0].calls[0].undo.outcome == "completed"


async def test_after_an_undo_only_reruns_starts_it_again_with_new_keys_and_approvals(clock):
    keys, steps = [], [BROKEN]

    async def note_key(input, context, call_next):
        keys.append(context.idempotency_key)
        return await call_next(input)

    trip = Trip(durable(CHARGE, lambda c: c.call(steps[-1])), tool_middleware=note_key)
    approve = trip.go_on(await trip.start(), approvals=["c1/charge:1"])
    error = await failure(approve, ToolFailedError, "Undone: charge.*May have happened: broken")
    run = await trip.go_on(error.run)
    assert (pending(run), trip.ledger) == ([("c1", "interrupted")], ["charge", "-charge"])
    steps.append(EMAIL)
    run = await trip.go_on(run, reruns=["c1"])
    await trip.go_on(run, approvals=["c1/charge:1"])
    assert trip.ledger == ["charge", "-charge", "charge", "email"]
    assert [key for key in keys if "charge" in key] == ["r:c1/charge:1", "r:c1~1/charge:1"]


async def test_a_timeout_undoes_and_so_does_a_result_that_came_late(clock):
    async def stubborn(input, context):
        with trio.CancelScope(shield=True):
            await trio.sleep(5)
        context.deps.append("hotel")
        return {"did": "hotel"}

    late = define_tool(id="hotel", execute=stubborn, undo=HOTEL.undo, timeout=1)
    trip = Trip(durable(SEAT, late, timeout=2))
    await failure(trip.start(), ToolTimeoutError, "Undone")
    assert trip.ledger == BOTH_UNDONE


@pytest.mark.parametrize("how", ["scope", "cancel", "leave", "interrupt", "sibling", "ctrl-c"])
async def test_every_cancellation_undoes(clock, how):
    sibling = {"sibling": OSError(), "ctrl-c": KeyboardInterrupt()}.get(how)
    other = effect("other", 1 if sibling else 99, fails=sibling)
    trip = Trip(durable(SEAT, HOTEL, SLOW), other, tool_concurrency=2, store=MemoryStore())
    with trio.move_on_after(1 if how == "scope" else 999):
        if sibling:
            await failure(trip.start(), (ToolFailedError, KeyboardInterrupt))
        else:
            async with trip.stream() as stream:
                await trio.sleep(1.5)
                if how == "cancel":
                    stream.cancel()
                if how == "interrupt":
                    stream.send("stop", interrupt=True)
                    assert "Undone: seat" in (await stream.result()).output
    assert trip.ledger == BOTH_UNDONE


@pytest.mark.parametrize(
    ("on_cancel", "status"), [("suspend", "cancelled"), ("release", "running")]
)
@pytest.mark.parametrize("streamed", [False, True])
async def test_a_shutdown_undoes_nothing_and_the_call_goes_on_later(
    clock, on_cancel, status, streamed
):
    trip = Trip(durable(SEAT, effect("slow", 9, idempotent=True)), store=MemoryStore())
    with trio.move_on_after(1):
        if not streamed:
            await trip.start(on_cancel=on_cancel)
        async with trip.stream(on_cancel=on_cancel) as stream:
            await stream.result()
    run = await trip.store.load("r")
    assert (run.status, run.crashes, trip.ledger) == (status, 0, ["seat"])
    assert ((await trip.go_on()).status, trip.ledger) == ("completed", ["seat", "slow"])


async def test_a_store_error_undoes_nothing(clock):
    async def lose_the_store(context):
        trip.store.dead = not trip.ledger.count("email")
        trip.ledger.append("email")

    trip = Trip(durable(SEAT, lose_the_store, HOTEL), store=Mortal())
    error = await failure(trip.start(), StoreError)
    trip.store.dead = False
    await trip.go_on(error.run)
    assert [each for each in trip.ledger if each != "email"] == ["seat", "hotel"]


async def test_undos_go_on_after_a_kill_and_the_tool_never_goes_forward_again(clock):
    trip = Trip(durable(SEAT, HOTEL, CAR, SOLD_OUT, EMAIL), store=Mortal())
    await kill(trip, trip.start(), after=0.3)
    assert trip.ledger == ["seat", "hotel", "car", "-car"]
    run = await trip.go_on()
    assert trip.ledger == ["seat", "hotel", "car", "-car", "-hotel", "-seat"]
    assert told(run)[0].startswith("sold out. Undone")


async def test_calls_at_any_depth_are_undone_in_a_process_that_never_saw_them(clock):
    clerk = create_agent(id="clerk", tools=[CAR, durable(HOTEL, id="stay")])
    trip = Trip(durable(durable(SEAT, id="fly"), lambda c: c.run(clerk, "go"), CHARGE))
    client = ScriptedClient(trip.calls, ToolCall("s", "stay"), ToolCall("c", "car"), "ok", "done")
    run = Run.from_json((await trip.start(client=client)).to_json())
    run = await trip.go_on(run, client=client, rejections={"c1": "no trip"})
    assert trip.ledger == ["seat", "hotel", "car", "-car", "-hotel", "-seat"]
    assert told(run)[0].startswith("The call was rejected: no trip")
    assert Run.from_json(run.to_json()) == run


async def test_an_undo_that_fails_or_hangs_is_reported_and_the_rest_still_run(clock, caplog):
    async def hang(input, result, context):
        await trio.sleep_forever()

    stuck = define_tool(id="stuck", execute=SEAT.execute, undo=hang)
    trip = Trip(durable(HOTEL, effect("car", undo_fails=True), stuck, SOLD_OUT))
    [text] = told(await trip.start())
    assert trip.ledger[-1] == "-hotel"
    assert "undo failed, so it may still stand: car (car:1), stuck (stuck:1)" in text
    assert ("no way back" in caplog.text, "no way back" in text) == (True, False)


async def test_a_plain_undo_gets_the_input_and_the_result_in_a_thread():
    def release(input, result, context):
        context.deps.append((input, result["did"], threading.current_thread() is main))

    main, held = (
        threading.current_thread(),
        define_tool(id="seat", execute=SEAT.execute, undo=release),
    )
    trip = Trip(durable(lambda c: c.call(held, {"row": 4}), SOLD_OUT))
    await trip.start()
    assert trip.ledger == ["seat", ({"row": 4}, "seat", False)]


async def test_a_sub_agent_that_ends_without_an_answer_is_undone_like_any_durable_call(clock):
    clerk = create_agent(id="clerk", tools=[SEAT], max_steps=1)
    trip = Trip(clerk.as_tool(), on_tool_error="return-to-model")
    client = ScriptedClient(ToolCall("c1", "clerk", {"input": "go"}), ToolCall("s", "seat"), "done")
    assert "Undone: seat ({})" in told(await trip.start(client=client))[0]
    assert trip.ledger == ["seat", "-seat"]


async def test_cancelling_a_run_undoes_its_paused_calls_too(clock):
    trip = Trip(durable(SEAT, HOTEL, CHARGE), SLOW, tool_concurrency=2)
    with trio.move_on_after(1):
        await trip.start()
    assert trip.ledger == BOTH_UNDONE


async def test_a_request_to_cancel_is_carried_out_by_whoever_continues_the_run(clock):
    trip = Trip(durable(SEAT, HOTEL, CHARGE, EMAIL), store=MemoryStore())
    await trip.start(conversation="c")
    next_run = trip.agent.run("hello?", conversation="c", **trip.options)
    await failure(next_run, RunConflictError, "durable call")
    await trip.store.cancel("r", "changed my mind")
    assert [each.id for each in await trip.store.list(due_by=0)] == ["r"]
    run = await trip.go_on(approvals=["c1/charge:1"])
    assert (run.status, run.stop_reason, trip.ledger) == (
        "cancelled",
        "changed my mind",
        BOTH_UNDONE,
    )
    run = await trip.agent.run("hello?", conversation="c", **trip.options)
    assert "Undone: seat" in run.output


async def test_an_owner_sees_a_request_to_cancel_by_its_next_renewal(clock):
    trip = Trip(durable(SEAT, HOTEL, SLOW), store=MemoryStore(lease=3))
    async with trip.stream() as stream:
        await trio.sleep(1.5)
        await trip.store.cancel("r", "enough")
        run = await stream.result()
    assert (run.stop_reason, trip.ledger, trio.current_time()) == ("enough", BOTH_UNDONE, 2.5)


async def test_a_paused_run_with_nothing_to_undo_is_cancelled_at_once(clock):
    trip = Trip(CHARGE, store=MemoryStore())
    await trip.start()
    await trip.store.cancel("r", "no")
    run = await trip.store.load("r")
    assert (run.status, run.stop_reason) == ("cancelled", "no")
    assert pending(await trip.go_on()) == [("c1", "approval")]
