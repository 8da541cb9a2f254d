import asyncio
import contextlib
import contextvars
import gc
import threading
import weakref

import anyio
import pytest
import trio

from trio_agent import (
    ModelError,
    RunConflictError,
    ToolCall,
    ToolFailedError,
    ToolTimeoutError,
    create_agent,
    tool,
)
from trio_agent.integrations.asyncio import Bridge, BridgeClosedError, call_asyncio
from trio_agent.stores import MemoryStore, open_store
from trio_agent.testing import ScriptedClient

from .asyncio_support import Stuck, Talker, calling, on_asyncio, until


@tool(require_approval=True)
async def pay():
    return "paid"


@tool
async def explode():
    raise KeyError("boom")


agent = create_agent(id="a", tools=[pay, explode])


@on_asyncio
async def test_a_run_pauses_in_a_store_that_the_bridge_owns_and_is_continued(tmp_path):
    async with Bridge() as bridge:
        store = await bridge.enter(open_store(f"sqlite:///{tmp_path}/runs.db"))
        client = calling("pay")
        run = await bridge.run(agent, "hi", client=client, store=store)
        assert (await bridge.call(store.load, run.id)).status == "waiting_for_human"
        run = await bridge.continue_run(agent, run.id, client=client, store=store, approvals=["c1"])
    assert (run.output, run.steps[0].tool_results[0].result) == ("done", "paid")


@on_asyncio
async def test_concurrent_callers_share_one_thread_and_keep_their_own_context():
    who = contextvars.ContextVar("who")

    async def look():
        await trio.sleep(0.01)
        return who.get(), threading.current_thread()

    async def caller(number):
        who.set(number)
        return await bridge.call(look)

    async with Bridge() as bridge:
        numbers, threads = zip(*await asyncio.gather(*map(caller, range(200))), strict=True)
    assert numbers == tuple(range(200))
    [thread] = set(threads)
    assert thread is not threading.current_thread()
    await until(lambda: not thread.is_alive())


@on_asyncio
async def test_an_error_arrives_bare_with_its_run_and_its_cause():
    async with Bridge() as bridge:
        with pytest.raises(ToolFailedError) as caught:
            await bridge.run(agent, "hi", client=calling("explode"))
    assert caught.value.run.status == "failed"
    assert isinstance(caught.value.__cause__, KeyError)


async def read_all(bridge, agent, **options):
    async with bridge.stream(agent, "hi", **options) as stream:
        return [event async for event in stream.events()]


async def only_run(bridge, agent, **options):
    return await bridge.run(agent, "hi", **options)


either_way = pytest.mark.parametrize("use", [only_run, read_all])


@either_way
@on_asyncio
async def test_a_caller_cancelled_again_and_again_still_waits_for_the_cleanup(use):
    stuck, store = Stuck(slow_cleanup=True), MemoryStore()
    async with Bridge() as bridge:
        task = asyncio.create_task(
            use(bridge, stuck.agent, client=stuck.client, store=store, run_id="r")
        )
        await until(stuck.started.is_set)
        for _ in range(3):
            task.cancel()
            await until(stuck.cleaning.is_set)
            await asyncio.sleep(0.01)
        assert not task.done()
        stuck.may_finish.set()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert stuck.cleaned.is_set()
        assert (await bridge.call(store.load, "r")).status == "cancelled"


@either_way
@on_asyncio
async def test_a_cancellation_at_any_moment_leaves_no_task_behind(use):
    async def count():
        return trio.lowlevel.current_statistics().tasks_living

    async with Bridge() as bridge:
        before = await bridge.call(count)
        for passes in range(40):
            stuck = Stuck()
            task = asyncio.create_task(use(bridge, stuck.agent, client=stuck.client))
            for _ in range(passes):
                await asyncio.sleep(0.0001 * (passes % 3))
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert stuck.cleaned.is_set() == stuck.started.is_set()
            assert await bridge.call(count) == before


@either_way
@on_asyncio
async def test_an_error_in_the_cleanup_wins_over_the_cancellation(use):
    stuck = Stuck(cleanup_error=OSError("no rollback"))
    async with Bridge() as bridge:
        task = asyncio.create_task(use(bridge, stuck.agent, client=stuck.client))
        await until(stuck.started.is_set)
        task.cancel()
        with pytest.raises(ToolFailedError, match="no rollback"):
            await task


@either_way
@on_asyncio
async def test_the_wait_for_cleanup_does_not_spin_under_anyio(use):
    stuck = Stuck(slow_cleanup=True)

    async def caller():
        with scope:
            await use(bridge, stuck.agent, client=stuck.client)

    async with Bridge() as bridge:
        scope = anyio.CancelScope()
        task = asyncio.create_task(caller())
        await until(stuck.started.is_set)
        scope.cancel()
        for _ in range(200):
            await asyncio.sleep(0)
        cancellations = task.cancelling()
        stuck.may_finish.set()
        await task
    assert scope.cancelled_caught
    assert cancellations <= 2


@either_way
@on_asyncio
async def test_closing_cancels_runs_and_then_leaves_resources_in_reverse_order(use):
    stuck, log = Stuck(), []

    @contextlib.asynccontextmanager
    async def resource(name):
        async with trio.open_nursery():
            yield name
            await trio.sleep(0.01)  # it is not cancelled
            log.append((name, stuck.cleaned.is_set()))

    async with Bridge() as bridge:
        assert [await bridge.enter(resource(name)) for name in "ab"] == ["a", "b"]
        task = asyncio.create_task(use(bridge, stuck.agent, client=stuck.client))
        await until(stuck.started.is_set)
    assert log == [("b", True), ("a", True)]
    with pytest.raises(BridgeClosedError, match="cancelled this call"):
        await task
    with pytest.raises(BridgeClosedError, match="is closed"):
        await use(bridge, agent, client=stuck.client)
    await bridge.aclose()


@on_asyncio
async def test_a_resource_that_fails_harms_no_other_and_its_error_is_raised(caplog):
    @contextlib.asynccontextmanager
    async def crashing():
        async def crash():
            raise OSError("gone")

        async with trio.open_nursery() as nursery:
            nursery.start_soon(crash)
            yield

    bridge = Bridge()
    with pytest.raises(ValueError, match="URL"):
        await bridge.enter(open_store("nonsense"))
    await bridge.enter(crashing())
    await until(lambda: "a resource of the bridge failed" in caplog.text)
    assert (await bridge.run(agent, "hi", client=ScriptedClient("fine"))).output == "fine"
    with pytest.RaisesGroup(OSError):
        await bridge.aclose()


@on_asyncio
async def test_entering_a_resource_can_be_cancelled():
    entering, log = threading.Event(), []

    @contextlib.asynccontextmanager
    async def slow():
        try:
            entering.set()
            await trio.sleep_forever()
            yield
        finally:
            log.append("left")

    async with Bridge() as bridge:
        task = asyncio.create_task(bridge.enter(slow()))
        await until(entering.is_set)
        task.cancel()
        await asyncio.wait([task])
        assert (task.cancelled(), log) == (True, ["left"])


@on_asyncio
async def test_views_replay_for_any_reader_even_after_the_bridge_has_closed():
    async with Bridge() as bridge:
        client = calling("pay")
        paused = await bridge.run(agent, "hi", client=client)
        with pytest.raises(ValueError, match="nope"):
            async with bridge.continue_stream(agent, paused, client=client, approvals=["nope"]):
                pytest.fail("the block was entered")
        async with bridge.continue_stream(agent, paused, client=client, approvals=["c1"]) as stream:
            live = [event async for event in stream.events()]
    run = await stream.result()
    assert (live[-1].run, stream.run_id) == (run, run.id)
    assert [event async for event in stream.events()] == live
    assert [item async for item in stream.items()] == list(run.items)
    assert [event.type async for event in stream.tools()] == ["tool.started", "tool.completed"]
    assert [delta async for delta in stream.reasoning()] == []


@on_asyncio
async def test_deltas_cross_without_a_hop_each_and_the_run_never_waits_for_its_reader():
    deltas, said = [f"{number} " for number in range(5000)], threading.Event()
    loop, hops = asyncio.get_running_loop(), []
    wake = loop.call_soon_threadsafe
    loop.call_soon_threadsafe = lambda *args: hops.append(wake(*args))

    async def done():
        said.set()

    async with Bridge() as bridge, bridge.stream(agent, "hi", client=Talker(deltas, done)) as s:
        read = []
        async for delta in s.text():
            assert said.wait(60)  # the whole loop is blocked meanwhile
            read.append(delta)
        assert read == deltas
        assert len(hops) < 30


@on_asyncio
async def test_leaving_a_stream_early_cancels_it_and_keeps_the_text():
    async with Bridge() as bridge:
        async with bridge.stream(agent, "hi", client=Talker("a", trio.sleep_forever)) as stream:
            assert await anext(stream.text()) == "a"
            with pytest.raises(TimeoutError):  # giving up on the result does not end the run
                await asyncio.wait_for(stream.result(), 0.01)
            await stream.send("and another thing")
        run = await stream.result()
        assert (run.status, run.text) == ("cancelled", "a")
        assert run.messages[-1].text == "and another thing"
        with pytest.raises(RunConflictError):
            await stream.send("too late")


@on_asyncio
async def test_stop_lets_the_step_finish():
    go = asyncio.Event()

    @tool
    async def wait():
        return await call_asyncio(go.wait)

    options = {"client": calling("wait"), "tools": [wait]}
    async with Bridge() as bridge, bridge.stream(agent, "hi", **options) as stream:
        with pytest.raises(TypeError, match="reason"):
            stream.stop(5)
        stream.stop("deploy")
        go.set()
        run = await stream.result()
    assert (run.stop_reason, run.steps[0].tool_results[0].result) == ("deploy", True)


@on_asyncio
async def test_a_failure_is_raised_by_the_reader_that_meets_it_or_else_by_the_block():
    async def fail_unread(then):
        client = ScriptedClient(ModelError("down"))
        async with bridge.stream(agent, "hi", client=client) as stream:
            async for event in stream.events():
                if event.type == "run.failed":
                    break
            then()

    async with Bridge() as bridge:
        async with bridge.stream(agent, "hi", client=calling("explode")) as stream:
            with pytest.raises(ToolFailedError):
                [delta async for delta in stream.text()]
        with pytest.raises(ModelError) as caught:
            await fail_unread(lambda: None)
        assert caught.value.run.status == "failed"
        with pytest.raises(ZeroDivisionError, match=r"failed too.*down"):
            await fail_unread(lambda: 1 / 0)


@on_asyncio
async def test_a_tool_awaits_asyncio_on_its_callers_loop():
    @tool
    async def echo():
        reader, writer = await call_asyncio(asyncio.open_connection, *address)
        line = await call_asyncio(reader.readline)
        writers.append(writer)
        return line.decode()

    def greet(_reader, writer):
        writer.write(b"hello\n")
        writer.close()

    writers = []
    async with Bridge() as bridge, await asyncio.start_server(greet, "127.0.0.1") as server:
        address = server.sockets[0].getsockname()
        run = await bridge.run(agent, "hi", client=calling("echo"), tools=[echo])
        writers[0].close()
        await writers[0].wait_closed()  # which would fail on another loop
    assert run.steps[0].tool_results[0].result == "hello\n"


@on_asyncio
async def test_a_tools_timeout_cancels_its_asyncio_work_and_waits_for_it():
    log = []

    async def query():
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.25)
            log.append("rolled back")

    @tool(timeout=0.5)
    async def slow():
        await call_asyncio(query)

    async with Bridge() as bridge:
        with pytest.raises(ToolTimeoutError):
            await bridge.run(agent, "hi", client=calling("slow"), tools=[slow])
        assert log == ["rolled back"]


@on_asyncio
async def test_asyncio_errors_and_cancellations_reach_the_tool_as_errors():
    async def broken():
        raise KeyError("boom")

    async def cancelled():
        asyncio.current_task().cancel()
        await asyncio.sleep(1)

    async with Bridge() as bridge:
        with pytest.raises(KeyError):
            await bridge.call(call_asyncio, broken)
        with pytest.raises(RuntimeError, match="cancelled from its own side"):
            await bridge.call(call_asyncio, cancelled)
        with contextlib.closing(broken()) as coroutine, pytest.raises(TypeError, match="write"):
            await bridge.call(call_asyncio, coroutine)


async def test_call_asyncio_says_when_there_is_no_bridge():
    with pytest.raises(RuntimeError, match="needs a run that a Bridge"):
        await call_asyncio(asyncio.sleep, 0)


@either_way
@on_asyncio
async def test_the_bridge_keeps_nothing_of_a_finished_run(use):
    async with Bridge() as bridge:
        client = ScriptedClient(ToolCall("c1", "pay"))
        await use(bridge, agent, client=client)
        reference = weakref.ref(client)
        del client
        await bridge.call(trio.sleep, 0)
        gc.collect()
        assert reference() is None
