"""Narrow races that the sweeps and the state machine have found."""

import threading
import weakref

import pytest
import trio

from trio_agent import Final, StoreError, ToolCall, ToolFailedError, create_agent, define_tool
from trio_agent.testing import ScriptedClient, call_tool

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
