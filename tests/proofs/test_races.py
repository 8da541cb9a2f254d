"""Narrow races that the sweeps and the state machine have found."""

import signal
import threading
import weakref

import attrs
import pytest
import trio

from tests.engine.travel import CHARGE, SEAT, SLOW, SOLD_OUT, Trip, durable, effect
from tests.scripts import failure, pending
from trio_agent import (
    Final,
    Review,
    StoreError,
    ToolCall,
    ToolFailedError,
    create_agent,
    define_tool,
)
from trio_agent.stores import MemoryStore
from trio_agent.testing import ScriptedClient, call_tool, run_seeded

from .actors import FrailStore


async def test_a_thread_that_returned_just_before_a_cancellation_has_completed():
    interrupted, entered, may_return, let_go = [], *(threading.Event() for _ in range(3))

    def execute(input, context):
        context.signal.on_cancel(callback := lambda: interrupted.append(True))
        weakref.finalize(callback, let_go.set)
        entered.set()
        may_return.wait(30)
        return "done"

    agent = create_agent(id="a", tools=[define_tool(id="t", execute=execute, cleanup_timeout=60)])
    async with agent.stream("hi", client=ScriptedClient(ToolCall("1", "t"))) as stream:
        await trio.to_thread.run_sync(entered.wait, 30)
        may_return.set()
        let_go.wait(30)  # this blocks Trio, so that it cannot hear of the return first
        stream.cancel()
        run = await stream.result()
    assert (run.steps[0].tool_results[0].outcome, interrupted) == ("completed", [])


async def test_the_errors_of_a_turn_are_all_kept_behind_an_earlier_error(autojump_clock):
    async def fail_when_cancelled(input):
        try:
            await trio.sleep_forever()
        finally:
            raise KeyError

    tools = [define_tool(id="t", execute=fail_when_cancelled)]
    agent, store = create_agent(id="a", tools=tools, tool_concurrency=2), FrailStore()

    def lose_the_store(event):
        if event.type == "tool.started" and event.tool_call_id == "2":
            store.commits_left = 0

    client = ScriptedClient([ToolCall("1", "t"), ToolCall("2", "t")])
    with pytest.raises(StoreError) as caught:
        await agent.run("hi", client=client, store=store, on_event=lose_the_store)
    assert sorted(each.tool_call_id for each in caught.value.others) == ["1", "2"]
    assert all(each.run is caught.value.run for each in caught.value.others)


async def test_a_generator_that_breaks_the_rules_inside_a_nursery_fails_its_call():
    async def twice(input):
        async with trio.open_nursery():
            yield Final(1)
            yield Final(2)

    with pytest.raises(ToolFailedError, match="Final twice"):
        await call_tool(define_tool(id="t", execute=twice))


async def test_an_outage_just_before_an_undo_leaves_that_undo_to_the_continuation(virtual_clock):
    class FailsAtTheUndo(MemoryStore):
        is_back = False

        async def commit(self, commit):
            if not self.is_back and any(b"undo_seat" in entry for entry in commit.entries):
                raise StoreError("down")
            await super().commit(commit)

    trip = Trip(durable(SEAT, SOLD_OUT), store=FailsAtTheUndo())
    error = await failure(trip.start(), StoreError)
    trip.store.is_back = True
    run = await trip.go_on(error.run)
    assert trip.ledger == ["seat", "-seat"]
    assert "Undone: seat" in run.output


async def test_progress_from_before_a_shutdown_outlasts_a_later_pause(virtual_clock):
    async def report(context):
        context.emit_progress("half way")

    trip = Trip(durable(report, SLOW, CHARGE), store=MemoryStore())
    with trio.move_on_after(1):
        await trip.start(on_cancel="suspend")
    await trip.go_on()
    await trip.go_on(reruns=["c1/slow:1"])
    run = await trip.go_on(approvals=["c1/charge:1"])
    assert run.steps[0].tool_results[0].preliminary_results == ["half way"]


async def test_a_message_that_a_sub_agent_never_read_reaches_its_parents_model():
    child = create_agent(id="child", human_review=lambda request: Review("look"))
    parent = create_agent(id="parent", tools=[child.as_tool()])
    client = ScriptedClient(ToolCall("c", "child", {"input": "draft it"}), "a draft", "done")
    run = await parent.run("go", client=client)
    await parent.continue_run(run, client=client, rejections=["c"], human_input="Ask Ada first.")
    assert "Ask Ada first." in client.requests[-1].messages[-1].text


async def test_rerunning_a_durable_call_that_was_not_undone_goes_on_from_its_last_call(
    virtual_clock,
):
    trip = Trip(durable(SEAT, effect("pack", 60, idempotent=True)), store=MemoryStore())
    with trio.move_on_after(1):
        await trip.start(on_cancel="suspend")
    run = await attrs.evolve(trip.agent, tools=[]).continue_run("r", **trip.options)
    assert pending(run) == [("c1", "interrupted")]
    await trip.go_on(reruns=["c1"])
    assert trip.ledger == ["seat", "pack"]


async def test_a_message_for_a_run_that_the_store_has_been_asked_to_cancel_is_kept(virtual_clock):
    trip = Trip(durable(SEAT, CHARGE), store=MemoryStore())
    await trip.start()
    await trip.store.cancel("r")
    run = await trip.go_on(human_input="Try Tuesday.")
    assert (run.status, run.messages[-1].text) == ("cancelled", "Try Tuesday.")


def test_ctrl_c_undoes_nothing_in_a_run_that_is_to_be_suspended():
    @trio.lowlevel.enable_ki_protection  # so that it goes to the main task, as it does when idle
    async def press_ctrl_c(context):
        signal.raise_signal(signal.SIGINT)
        await trio.sleep_forever()

    trip = Trip(durable(SEAT, press_ctrl_c))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            run_seeded(lambda: trip.start(on_cancel="suspend"))
    finally:
        signal.signal(signal.SIGINT, before)
    assert (trip.ledger, trip.events[-1].run.stop_reason) == (["seat"], "shutdown")


async def test_an_undo_that_ctrl_c_cuts_short_is_tried_once_more(virtual_clock):
    async def release(input, result, context):
        context.deps.append("releasing")
        if context.deps.count("releasing") == 1:
            raise KeyboardInterrupt

    trip = Trip(durable(SEAT, attrs.evolve(SEAT, id="room", undo=release), SOLD_OUT))
    await failure(trip.start(), KeyboardInterrupt)
    assert trip.ledger == ["seat", "seat", "releasing", "releasing", "-seat"]
    assert "Undone: seat (seat:1), room (room:1)" in trip.events[-1].run.messages[-1].text
