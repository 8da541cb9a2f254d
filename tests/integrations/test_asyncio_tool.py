"""`@asyncio_tool`, and the parts of a stream that the bridges pass on."""

import asyncio
import contextlib
import gc

import pytest
import trio
import trio.lowlevel

from trio_agent import (
    Final,
    Limits,
    ToolCall,
    ToolContext,
    ToolError,
    ToolTimeoutError,
    create_agent,
    tool,
)
from trio_agent.integrations.asyncio import BlockingBridge, Bridge, asyncio_tool
from trio_agent.stores import MemoryStore
from trio_agent.testing import ScriptedClient, Streamed

from .asyncio_support import Stuck, Talker, calling, on_asyncio, until


@on_asyncio
async def test_an_asyncio_tool_runs_on_the_callers_loop_with_a_working_context():
    loops = []

    async def note_loop():
        loops.append(asyncio.get_running_loop())

    @asyncio_tool
    async def work(number: int, context: ToolContext):
        """Work."""
        await note_loop()
        context.defer(note_loop)
        context.emit_progress("half")
        context.update_state(lambda state: state + context.deps)
        return [number, context.state, context.signal.cancelled]

    agent = create_agent(id="a", tools=[work])
    async with Bridge() as bridge:
        run = await bridge.run(agent, "hi", client=calling("work", number=7), state=1, deps=2)

    (result,) = run.steps[0].tool_results
    assert (result.result, result.preliminary_results, run.state) == ([7, 3, False], ["half"], 3)
    assert (loops, work.description) == ([asyncio.get_running_loop()] * 2, "Work.")


async def test_an_asyncio_generator_works_under_plain_trio():
    @asyncio_tool
    async def work():
        async with asyncio.timeout(60):
            yield "half"
            await asyncio.sleep(0)
            yield Final("all")

    run = await create_agent(id="a", tools=[work]).run("hi", client=calling("work"))
    (result,) = run.steps[0].tool_results
    assert (result.preliminary_results, result.result) == (["half"], "all")


async def test_a_timeout_cancels_the_task_and_waits_for_its_cleanup(mock_clock):
    log, token = [], trio.lowlevel.current_trio_token()

    @asyncio_tool(timeout=1000)
    async def work():
        token.run_sync_soon(mock_clock.jump, 1000)
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.01)
            log.append("cleaned")

    with pytest.raises(ToolTimeoutError):
        await create_agent(id="a", tools=[work]).run("hi", client=calling("work"))
    assert log == ["cleaned"]


async def test_a_durable_asyncio_tool_pauses_goes_on_and_is_undone():
    log = []

    async def release(input, _result, context):
        await asyncio.sleep(0)
        log.append(f"released {input['seat']} for {context.deps}")

    @asyncio_tool(undo=release)
    async def hold(seat: int):
        log.append(f"held {seat}")

    @tool(require_approval=True)
    async def charge():
        raise ToolError("declined")

    @asyncio_tool(durable=True)
    async def book(context: ToolContext):
        await context.call(hold, {"seat": 1})
        await context.wait_for("go")
        await context.call(charge)

    agent = create_agent(id="a", tools=[book])
    given = {"client": calling("book"), "store": MemoryStore(), "deps": "Ada"}
    run = await agent.run("hi", **given)
    assert run.status == "waiting"
    await given["store"].deliver(run.id, "go")
    run = await agent.continue_run(run.id, **given)
    run = await agent.continue_run(
        run, approvals=[run.pause.pending_tool_calls[0].call.id], **given
    )

    assert (log, run.output) == (["held 1", "released 1 for Ada"], "done")
    assert "declined" in run.steps[0].tool_results[0].error


@on_asyncio
async def test_an_asyncio_tools_function_can_still_be_called_and_must_be_async():
    @asyncio_tool(id="twice")
    async def double(number: int):
        return 2 * number

    assert (double.id, await double(2)) == ("twice", 4)
    with pytest.raises(TypeError, match="use @tool"):
        asyncio_tool(lambda: 1, id="plain")


@on_asyncio
async def test_a_bridged_stream_can_be_interrupted_cancelled_with_a_reason_and_forked():
    stuck = Stuck()
    client = ScriptedClient(ToolCall("c1", "wait"), Streamed("Sure", 3600))
    async with Bridge() as bridge:
        async with bridge.stream(stuck.agent, "hi", client=client) as stream:
            await until(stuck.started.is_set)
            await stream.send("Stop that", interrupt=True)
            await anext(stream.text())
            stream.cancel("enough")
            run = await stream.result()
        fork = await bridge.fork(stuck.agent, run, step=1)
    assert (run.stop_reason, stuck.cleaned.is_set()) == ("enough", True)
    assert (fork.forked_from, len(fork.steps)) == (run.id, 1)


@on_asyncio
async def test_both_bridges_give_partial_output_and_nested_events():
    agent = create_agent(id="a", tools=[create_agent(id="b").as_tool()], output_schema=list[str])
    script = ToolCall("c1", "b", {"input": "go"}), "inner", Streamed('["a"', ',"b"]')

    async with (
        Bridge() as bridge,
        bridge.stream(agent, "hi", client=ScriptedClient(*script)) as stream,
    ):
        assert [value async for value in stream.partial_output()][-1] == ["a", "b"]
        assert {event.path async for event in stream.events(nested=True)} == {"", "c1"}
        assert "".join([text async for text in stream.text()]) == '["a","b"]'
    with (
        BlockingBridge() as bridge,
        bridge.stream(agent, "hi", client=ScriptedClient(*script)) as s,
    ):
        assert [*s.partial_output()][-1] == ["a", "b"]
        assert [{e.path for e in s.events(nested=n)} for n in (False, True)] == [{""}, {"", "c1"}]


def test_a_bridged_stream_keeps_only_recent_progress():
    @tool
    async def chatty(context: ToolContext):
        for number in range(200):
            context.emit_progress(number)
            await trio.lowlevel.checkpoint()

    agent = create_agent(id="a", tools=[chatty], limits=Limits(max_preliminary_results=3))
    with BlockingBridge() as bridge, bridge.stream(agent, "hi", client=calling("chatty")) as stream:
        stream.result()
        gc.collect()
        progress = [e.result for e in stream.tools() if e.type == "tool.preliminary_result"]
    assert progress == [197, 198, 199]


@pytest.mark.parametrize("ending", ["cancelled", "fails", "returns", "fetches one value"])
@on_asyncio
async def test_a_stream_left_open_in_a_generator_is_cancelled_when_its_task_gives_up(ending):
    async def body():
        async with bridge.stream(agent, "hi", client=Talker("ab", trio.sleep_forever)) as stream:
            streams.append(stream)
            async for delta in stream.text():
                yield delta

    async def respond():
        first = await anext(generator)
        if ending == "cancelled":
            raise asyncio.CancelledError
        if ending == "fails":
            raise OSError
        return None if ending == "returns" else first

    agent, streams = create_agent(id="a"), []
    async with Bridge() as bridge, contextlib.aclosing(body()) as generator:
        await asyncio.gather(asyncio.create_task(respond()), return_exceptions=True)
        streams[0].cancel("still going")
        reason = (await streams[0].result()).stop_reason
    assert reason == ("still going" if ending == "fetches one value" else None)
