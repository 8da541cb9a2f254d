import os
import socket
import subprocess
import sys
import threading
import time
import types

import pytest
import trio
from trio._core import _run

from trio_agent import (
    Final,
    ModelError,
    ToolCall,
    ToolTimeoutError,
    create_agent,
    define_tool,
    tool,
)
from trio_agent.clients import open_client
from trio_agent.stores import MemoryStore, open_store
from trio_agent.testing import ScriptedClient, _waits, call_tool, real_time, run_seeded


@tool
async def chatter():
    for number in range(3):
        yield number
    yield Final("said")


async def busy_run():
    events = []
    calls = [ToolCall(str(number), "chatter") for number in range(4)]
    client = ScriptedClient(ModelError("busy", retryable=True), calls, "done", latency=3600)
    agent = create_agent(id="a", tools=[chatter], tool_concurrency=4)
    run = await agent.run("hi", client=client, on_event=events.append, store=MemoryStore())
    return events, run.to_json(), trio.current_time()


def test_one_seed_gives_the_same_events_ids_jitter_and_timestamps():
    assert run_seeded(busy_run, seed=5) == run_seeded(busy_run, seed=5)


def test_other_seeds_give_other_ids_jitter_and_orders():
    runs = [run_seeded(busy_run, seed=seed) for seed in range(4)]
    assert len({events[0].run_id for events, _, _ in runs}) == 4
    assert len({ended for _, _, ended in runs}) == 4
    orders = {tuple(getattr(each, "tool_call_id", "") for each in events) for events, _, _ in runs}
    assert len(orders) > 1


def test_timestamps_follow_virtual_time_and_leave_out_a_threads():
    async def main():
        events = []
        agent = create_agent(
            id="a", tools=[define_tool(id="t", execute=lambda _: time.sleep(0.01))]
        )
        client = ScriptedClient(ToolCall("1", "t"), "done", latency=60)
        await agent.run("hi", client=client, on_event=events.append)
        return sorted({event.timestamp - events[0].timestamp for event in events})

    assert run_seeded(main) == [0, 60, 120]


def test_a_failure_names_its_seed_and_the_scheduler_is_put_back():
    before = _run._r, _run._r.getstate(), _run._ALLOW_DETERMINISTIC_SCHEDULING

    async def main():
        raise KeyError

    with pytest.raises(KeyError) as caught:
        run_seeded(main, seed=9)
    assert "seed=9" in caught.value.__notes__[0]
    assert (_run._r, _run._r.getstate(), _run._ALLOW_DETERMINISTIC_SCHEDULING) == before


def test_if_trio_moves_its_private_names_only_seeding_stops(monkeypatch):
    monkeypatch.setitem(sys.modules, "trio._core._run", types.ModuleType("moved"))
    with pytest.warns(RuntimeWarning, match="cannot seed the scheduler of Trio"):
        assert run_seeded(busy_run)[2] > 3 * 3600


def test_a_wait_is_recognized_whatever_its_parameter_is_called(monkeypatch, tmp_path):
    for fn in trio.lowlevel.wait_readable, trio.lowlevel.wait_writable:  # as on Windows
        names = ("sock", *fn.__code__.co_varnames[1:])
        monkeypatch.setattr(fn, "__code__", code := fn.__code__.replace(co_varnames=names))
        monkeypatch.setattr(_waits, "_WAITS_FOR_IO", {*_waits._WAITS_FOR_IO, id(code)})
    run_seeded(on_a_server_in_another_thread, tmp_path)


async def in_a_tool(tmp_path):
    await call_tool(define_tool(id="t", execute=lambda _: time.sleep(0.02), timeout=600))


async def in_trios_thread(tmp_path):
    await trio.to_thread.run_sync(time.sleep, 0.02)


async def on_a_limiter_of_its_own(tmp_path):
    await trio.to_thread.run_sync(time.sleep, 0.02, limiter=trio.CapacityLimiter(1))


async def in_a_generators_process(tmp_path):
    async def execute(input):
        await trio.run_process(["sleep", "0.02"])
        yield Final("slept")

    await call_tool(define_tool(id="t", execute=execute))


async def in_a_store(tmp_path):
    async with open_store(f"sqlite:///{tmp_path}/runs.db") as store:
        await create_agent(id="a").run("hi", client=ScriptedClient("done"), store=store)


async def on_a_pipe(tmp_path):
    command = ["sh", "-c", "sleep 0.02; echo done"]
    process = await trio.lowlevel.open_process(command, stdout=subprocess.PIPE)
    async with process.stdout:
        assert await process.stdout.receive_some() == b"done\n"
    await process.wait()


REPLY = b'{"choices":[{"message":{"content":"Hello"},"finish_reason":"stop"}]}'
RESPONSE = b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(REPLY), REPLY)


async def ask(port):
    async with open_client("chat:model", f"http://127.0.0.1:{port}/v1") as client:
        began = trio.current_time()
        assert (await create_agent(id="a").run("Hi", client=client)).output == "Hello"
        return trio.current_time() - began


async def on_a_server_in_another_thread(tmp_path):
    def serve():
        with listener.accept()[0] as connection:
            time.sleep(0.05)
            connection.sendall(RESPONSE)
            while connection.recv(2**16):
                pass

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        await ask(listener.getsockname()[1])


async def outside(tmp_path):
    done, token = trio.Event(), trio.lowlevel.current_trio_token()
    threading.Timer(0.02, token.run_sync_soon, [done.set]).start()
    with real_time():
        await done.wait()


@pytest.mark.parametrize(
    "work",
    [
        in_a_tool,
        in_trios_thread,
        on_a_limiter_of_its_own,
        in_a_generators_process,
        in_a_store,
        on_a_pipe,
        on_a_server_in_another_thread,
        outside,
    ],
)
def test_the_clock_does_not_jump_during_real_work_and_does_afterwards(work, tmp_path):
    async def main():
        with trio.fail_after(600):
            await work(tmp_path)
        assert trio.current_time() < 600
        await trio.sleep(86_400)

    run_seeded(main)


@pytest.mark.parametrize("seed", range(3))
def test_a_server_inside_the_run_stays_on_virtual_time(seed):
    async def answer(stream):
        await trio.sleep(32)
        await stream.send_all(RESPONSE)
        async for _ in stream:
            pass

    async def main():
        (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.serve_listeners, answer, [listener])
            took = await ask(listener.socket.getsockname()[1])
            nursery.cancel_scope.cancel()
        return took

    assert run_seeded(main, seed=seed) == pytest.approx(32, abs=1e-9)


def test_a_connection_that_is_made_before_its_server_accepts_costs_no_real_time():
    async def serve(listener):
        for _ in range(20):
            await trio.lowlevel.checkpoint()
        async with listener, await listener.accept():
            await trio.sleep(3600)

    async def main():
        sock = socket.create_server(("127.0.0.1", 0))
        listener = trio.SocketListener(trio.socket.from_stdlib_socket(sock))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(serve, listener)
            async with await trio.open_tcp_stream(*sock.getsockname()) as stream:
                await stream.receive_some()
        return trio.current_time()

    assert run_seeded(main) == 3600


def test_a_thread_that_is_really_too_slow_times_out():
    def wait(input, context):
        context.signal.on_cancel((cancelled := threading.Event()).set)
        cancelled.wait()

    with pytest.raises(ToolTimeoutError):
        run_seeded(call_tool, define_tool(id="t", execute=wait, timeout=0.02))


def test_the_clock_does_not_jump_while_a_client_opens():
    async def main():
        with trio.fail_after(3600):
            async with open_client("chat:model", "http://127.0.0.1/v1"):
                return trio.current_time()

    assert run_seeded(main) < 3600


def test_the_package_does_not_import_pytest():
    code = (
        "import sys, trio_agent.testing; assert 'pytest' not in sys.modules; "
        "from trio_agent.testing import check_store"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


TESTS = """
import pytest, trio
from trio._core import _run

SCHEDULER = _run._r

async def test_fails(virtual_clock):
    await trio.sleep(3600)
    assert trio.current_time() == 0

@pytest.mark.parametrize("agent_seed", [1, 2])
async def test_has_seeds_of_its_own(virtual_clock, agent_seed):
    assert agent_seed == 1

@pytest.fixture
def world(virtual_clock):
    return virtual_clock

async def test_gets_the_clock_under_another_name(world):
    await trio.sleep(3600)

@pytest.mark.usefixtures("world")
async def test_would_wait_in_real_time():
    pass

async def test_is_left_alone():
    assert _run._r is SCHEDULER
    assert not hasattr(trio.lowlevel.current_clock(), "jump")
"""


def test_the_plugin_prints_the_seed_of_a_failure_and_leaves_other_tests_alone(tmp_path):
    (tmp_path / "test_it.py").write_text(TESTS)
    plugins = ["-p", "pytest_trio.plugin", "-p", "trio_agent.testing.plugin"]
    output = subprocess.run(
        [sys.executable, "-m", "pytest", *plugins, "-o", "trio_mode=true", "--agent-seed=77"],
        cwd=tmp_path,
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    ).stdout
    assert "2 failed, 3 passed, 1 error" in output
    assert "add virtual_clock to the test's own parameters" in output
    assert "assert 3600.0 == 0" in output
    assert "--agent-seed=77" in output
    assert "--agent-seed=2" in output
