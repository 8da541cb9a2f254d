import asyncio
import gc
import itertools
import signal
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

from trio_agent import RunConflictError, ToolCall, ToolFailedError, create_agent, tool
from trio_agent.integrations.asyncio import BlockingBridge, call_asyncio
from trio_agent.stores import open_store
from trio_agent.testing import ScriptedClient

from .asyncio_support import Stuck, Talker, calling, on_asyncio


@tool(require_approval=True)
async def nap():
    return await call_asyncio(asyncio.sleep, 0.01, "rested")


@tool
def explode():
    raise KeyError("boom")


agent = create_agent(id="a", tools=[nap, explode])


@on_asyncio
async def test_it_works_while_a_loop_is_running(tmp_path):
    with BlockingBridge() as bridge:
        store = bridge.enter(open_store(f"sqlite:///{tmp_path}/runs.db"))
        client = calling("nap")
        run = bridge.run(agent, "hi", client=client, store=store)
        run = bridge.continue_run(agent, run, client=client, store=store, approvals=["c1"])
        assert bridge.call(store.load, run.id) == run
    assert run.steps[0].tool_results[0].result == "rested"
    assert "trio-agent asyncio" not in [thread.name for thread in threading.enumerate()]


def test_threads_stream_at_once():
    def read(number):
        with bridge.stream(agent, "hi", client=Talker([str(number)] * 100)) as stream:
            return "".join(stream.text()), stream.result().output

    with BlockingBridge() as bridge, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(read, range(32))) == [(str(n) * 100,) * 2 for n in range(32)]


def test_a_continued_stream_has_every_view():
    with BlockingBridge() as bridge:
        client = calling("nap")
        paused = bridge.run(agent, "hi", client=client)
        with bridge.continue_stream(agent, paused, client=client, approvals=["c1"]) as stream:
            assert list(stream.items()) == list(stream.result().items)
        assert [event.type for event in stream.tools()] == ["tool.started", "tool.completed"]
        assert list(stream.events())[-1].type == "run.completed"
        assert list(stream.reasoning()) == []
        with pytest.raises(RunConflictError):
            stream.send("too late")


def test_leaving_a_stream_waits_for_the_cleanup_and_raises_its_error():
    stuck = Stuck(cleanup_error=OSError("no rollback"))
    with (
        BlockingBridge() as bridge,
        pytest.raises(ToolFailedError, match="no rollback"),
        bridge.stream(stuck.agent, "hi", client=stuck.client),
    ):
        assert stuck.started.wait(60)


def test_an_error_arrives_bare_with_its_run():
    with BlockingBridge() as bridge, pytest.raises(ToolFailedError) as caught:
        bridge.run(agent, "hi", client=calling("explode"))
    assert caught.value.run.status == "failed"


def test_using_the_bridge_from_its_own_thread_is_an_error_and_not_a_deadlock():
    async def reenter(fn, *args):
        fn(*args)

    with BlockingBridge() as bridge:
        for misuse in ([bridge.call, trio.sleep, 0], [bridge.close]):
            with pytest.raises(RuntimeError, match="own Trio thread"):
                bridge.call(reenter, *misuse)


PRELUDE = """
import asyncio, os, signal, sys, threading, trio
from trio_agent import ToolCall, create_agent, tool
from trio_agent.integrations.asyncio import *
from trio_agent.integrations.asyncio import _thread
from trio_agent.stores import open_store
from trio_agent.testing import ScriptedClient

signal.signal(signal.SIGINT, signal.default_int_handler)
started, CLEANUP = threading.Event(), 0.1

@tool
async def wait():
    print("started", flush=True)
    started.set()
    try:
        await trio.sleep_forever()
    finally:
        print("cleaning", flush=True)
        with trio.CancelScope(shield=True):
            await trio.sleep(CLEANUP)
        print("cleaned", flush=True)

agent = create_agent(id="a", tools=[wait])
client = ScriptedClient(ToolCall("c1", "wait"), "again")
"""


@pytest.fixture
def script(tmp_path):
    processes = []

    def start(body):
        command = [sys.executable, "-W", "error", "-c", PRELUDE + textwrap.dedent(body)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        processes.append(subprocess.Popen(command, cwd=tmp_path, text=True, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()


def rest(process):
    process.wait(60)
    return process.stdout.read().splitlines()


@pytest.mark.parametrize(
    "use",
    [
        "bridge.run(agent, 'hi', client=client)",
        "with bridge.stream(agent, 'hi', client=client) as stream: list(stream.text())",
    ],
)
def test_ctrl_c_cancels_the_run_waits_for_it_and_leaves_the_bridge_usable(script, use):
    process = script(f"""
        with BlockingBridge() as bridge:
            try:
                {use}
            except KeyboardInterrupt:
                print("interrupted")
            print(bridge.run(agent, "hi", client=client).output)
    """)
    assert process.stdout.readline() == "started\n"
    process.send_signal(signal.SIGINT)
    assert rest(process) == ["cleaning", "cleaned", "interrupted", "again"]


def test_ctrl_c_at_any_point_of_opening_a_stream_waits_for_the_cleanup(request):
    # Python swallows an interrupt that is raised in a finalizer or in the collector's callbacks.
    gc.disable()
    request.addfinalizer(gc.enable)

    @tool
    async def wait():
        running.append(True)
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(0.01)
            running.pop()

    def interrupt(frame, event, _argument):
        """Python runs a signal's handler as a function begins, and after a system call."""
        begins = event == "call" and "trio_agent" in frame.f_back.f_globals["__name__"]
        has_woken_trio = event == "return" and frame.f_code.co_name == "run_sync_soon"
        if (begins or has_woken_trio) and next(points) == chosen:
            time.sleep(0.01)  # which lets the run get as far as it can
            raise KeyboardInterrupt

    running, agent = [], create_agent(id="a", tools=[wait])
    with BlockingBridge() as bridge:
        bridge.call(trio.sleep, 0)
        for chosen in itertools.count():
            points = itertools.count()
            block = bridge.stream(agent, "hi", client=ScriptedClient(ToolCall("c1", "wait")))
            try:
                sys.setprofile(interrupt)
                with block:
                    sys.setprofile(None)
                break
            except KeyboardInterrupt:
                assert not running, chosen
    assert chosen > 5


def test_a_second_ctrl_c_stops_waiting_for_a_cleanup_that_never_ends(script):
    process = script("""
        CLEANUP, _thread.EXIT_GRACE = 1000, 0.1
        try:
            BlockingBridge().run(agent, "hi", client=client)
        except KeyboardInterrupt:
            print("interrupted", flush=True)
    """)
    for line in ("started\n", "cleaning\n"):
        assert process.stdout.readline() == line
        process.send_signal(signal.SIGINT)
    assert rest(process) == ["interrupted", "exiting with a bridge still cleaning up after 0.1 s"]
    assert process.returncode == 0


def test_a_bridge_left_open_cancels_and_saves_its_runs_as_the_interpreter_exits(script, tmp_path):
    process = script("""
        bridge = BlockingBridge()
        store = bridge.enter(open_store("sqlite:///runs.db"))
        bridge.call(call_asyncio, asyncio.sleep, 0)
        block = bridge.stream(agent, "hi", client=client, store=store, run_id="r")
        block.__enter__()
        started.wait()
    """)
    lines = rest(process)
    assert (lines[:3], process.returncode) == (["started", "cleaning", "cleaned"], 0)
    # Early releases of 3.12 refuse the thread that closes the store, after the run is saved.
    refusal = "RuntimeError: can't create new thread at interpreter shutdown"
    assert lines[3:] == [] or (sys.version_info[:2] == (3, 12) and lines[-1] == refusal)
    with BlockingBridge() as bridge:
        store = bridge.enter(open_store(f"sqlite:///{tmp_path}/runs.db"))
        assert bridge.call(store.load, "r").status == "cancelled"


def test_a_loop_that_stops_under_a_tool_does_not_hang_the_exit(script):
    process = script("""
        async def stop_the_loop():
            asyncio.get_running_loop().stop()
            await asyncio.sleep(1000)

        _thread.EXIT_GRACE = 1000
        loop = asyncio.new_event_loop()
        task = loop.create_task(Bridge().call(call_asyncio, stop_the_loop))
        loop.run_forever()
    """)
    assert process.wait(60) == 0


def test_a_bridge_works_after_a_fork_unless_it_was_used_before(script):
    process = script("""
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # for forking beside a thread
        used, unused = BlockingBridge(), BlockingBridge()
        used.call(trio.sleep, 0)
        if os.fork() == 0:
            print(unused.run(agent, "hi", client=ScriptedClient("fine")).output)
            try:
                used.call(trio.sleep, 0)
            except BridgeClosedError as error:
                print(error)
            sys.exit()
        os.wait()
    """)
    assert rest(process) == ["fine", "a bridge does not survive a fork: make one in the child"]
