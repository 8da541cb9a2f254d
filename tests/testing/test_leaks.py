"""Sweeps with no `check`. Each tool here has a fault that `careful=True` puts right."""

import asyncio
import concurrent.futures
import contextlib
import inspect
import logging
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
from types import SimpleNamespace

import aiosqlite
import pytest
import trio

from trio_agent import Final, ToolContext, tool
from trio_agent.integrations.asyncio import asyncio_tool, call_asyncio
from trio_agent.testing import SweepWarning, sweep_cancellation, sweep_tool


@pytest.fixture
def world(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with contextlib.ExitStack() as stack:
        database = stack.enter_context(
            contextlib.closing(sqlite3.connect(tmp_path / "db", check_same_thread=False))
        )
        database.execute("pragma synchronous = off")
        database.execute("create table t (x)")
        yield SimpleNamespace(folder=tmp_path, database=database, later=stack.callback)


@contextlib.contextmanager
def then(release, careful):
    """Call `release` after the block: always if `careful`, or else only if it ends normally."""
    try:
        yield
    except BaseException:
        if careful:
            release()
        raise
    release()


async def a_file(careful: bool, context: ToolContext):
    file = open(context.deps.folder / "db", "rb")  # acquired  # noqa: ASYNC230, SIM115
    with then(file.close, careful):
        await trio.sleep(1)  # cancelled


async def a_trio_file(careful: bool, context: ToolContext):
    file = await trio.open_file(context.deps.folder / "db", "rb")  # acquired
    with then(file.wrapped.close, careful):
        await trio.sleep(1)  # cancelled


async def a_pipe(careful: bool, context: ToolContext):
    ends = os.pipe()  # acquired
    with then(lambda: [*map(os.close, ends)], careful):
        await trio.sleep(1)  # cancelled


async def a_socket(careful: bool, context: ToolContext):
    listener = socket.create_server(("127.0.0.1", 0))  # acquired
    with then(listener.close, careful):
        await trio.sleep(1)  # cancelled


async def a_temporary_directory(careful: bool, context: ToolContext):
    folder = tempfile.TemporaryDirectory()  # acquired
    with then(folder.cleanup, careful):
        await trio.sleep(1)  # cancelled


async def a_lock_file(careful: bool, context: ToolContext):
    (path := context.deps.folder / "job.lock").touch()  # acquired
    with then(path.unlink, careful):
        await trio.sleep(1)  # cancelled


async def a_thread(careful: bool, context: ToolContext):
    context.deps.later((stop := threading.Event()).set)
    threading.Thread(target=stop.wait).start()  # acquired
    with then(stop.set, careful):
        await trio.sleep(1)  # cancelled


async def a_process(careful: bool, context: ToolContext):
    child = subprocess.Popen(["sleep", "60"])  # acquired  # noqa: ASYNC220
    context.deps.later(lambda: (child.kill(), child.wait()))
    with then(child.kill, careful):
        await trio.sleep(1)  # cancelled


async def a_trio_lock(careful: bool, context: ToolContext):
    await (lock := trio.Lock()).acquire()  # acquired
    with then(lock.release, careful):
        await trio.sleep(1)  # cancelled


async def a_limiter(careful: bool, context: ToolContext):
    await (limiter := trio.CapacityLimiter(3)).acquire()  # acquired
    with then(limiter.release, careful):
        yield "progress"
        await trio.sleep(1)  # cancelled
    yield Final(None)


async def a_trio_semaphore(careful: bool, context: ToolContext):
    await (semaphore := trio.Semaphore(3)).acquire()  # acquired
    with then(semaphore.release, careful):
        await trio.sleep(1)  # cancelled


async def a_transaction(careful: bool, context: ToolContext):
    context.deps.database.cursor().execute("insert into t values (1)")  # acquired
    with then(context.deps.database.rollback, careful):
        await trio.sleep(1)  # cancelled


def a_threading_lock(careful: bool, context: ToolContext):
    context.signal.raise_if_cancelled()
    (lock := threading.Lock()).acquire()  # acquired
    with then(lock.release, careful):
        context.signal.raise_if_cancelled()  # cancelled


def a_threading_semaphore(careful: bool, context: ToolContext):
    for number in range(5):
        (semaphore := threading.BoundedSemaphore(2)).acquire()  # acquired
        with then(semaphore.release, careful or number != 3):
            if context.signal.cancelled:  # cancelled
                context.signal.raise_if_cancelled()


def a_plain_generators_lock(careful: bool, context: ToolContext):
    yield from range(3)
    (lock := threading.RLock()).acquire()  # acquired
    with then(lock.release, careful):
        yield "progress"
    yield Final(None)


async def an_asyncio_lock(careful: bool, context: ToolContext):
    async def work():
        await asyncio.sleep(0)
        await (lock := asyncio.Lock()).acquire()  # acquired
        with then(lock.release, careful):
            await asyncio.sleep(0)  # cancelled

    await call_asyncio(work)


async def an_asyncio_task(careful: bool, context: ToolContext):
    async def work():
        heartbeat = asyncio.create_task(asyncio.Event().wait())  # acquired
        with then(heartbeat.cancel, careful):
            await asyncio.sleep(0)  # cancelled

    await call_asyncio(work)


async def cleanup(careful: bool, context: ToolContext):
    async def give_back():
        await trio.sleep(1)  # acquired
        context.deps.given_back = True

    try:
        await trio.sleep(1)  # cancelled
    finally:
        with trio.CancelScope(shield=careful):
            await give_back()


FAULTS = {
    a_file: "open descriptor",
    a_trio_file: "open descriptor",
    a_pipe: r"descriptor \(a pipe",
    a_socket: r"descriptor \(a socket",
    a_temporary_directory: "temporary directory",
    a_lock_file: "temporary file .*job.lock",
    a_thread: "running thread",
    a_process: "child process .*sleep",
    a_trio_lock: "held trio.Lock",
    a_limiter: "held trio.CapacityLimiter",
    a_trio_semaphore: "held trio.Semaphore",
    a_transaction: "open SQLite transaction",
    a_threading_lock: "held threading.Lock",
    a_threading_semaphore: "held threading.BoundedSemaphore",
    a_plain_generators_lock: "held threading.RLock",
    an_asyncio_lock: "held asyncio.Lock",
    an_asyncio_task: "asyncio task",
    cleanup: "without a shield",
}


def marked(fn, comment):
    lines, first = inspect.getsourcelines(fn)
    return [f"{__file__}:{first + at}," for at, line in enumerate(lines) if f"# {comment}" in line]


@pytest.mark.parametrize("fn", FAULTS, ids=lambda fn: fn.__name__)
def test_a_leak_is_named_with_both_places_and_its_cure_passes(fn, world):
    sweep_tool(tool(fn), {"careful": True}, deps=world, seeds=[0])
    with pytest.raises(AssertionError, match=FAULTS[fn]) as caught:
        sweep_tool(tool(fn), {"careful": False}, deps=world, seeds=[0])
    cancellation, _, leak = str(caught.value).partition("the run left")
    assert all(place in cancellation for place in marked(fn, "cancelled"))
    assert marked(fn, "acquired")[0] in leak


@pytest.mark.server
def test_a_transaction_of_an_asyncio_driver_is_found(world):
    async def insert():
        async with aiosqlite.connect(world.folder / "db") as database:
            await database.execute("insert into t values (1)")

    async def insert_with_a_kept_connection():
        if not kept:
            kept.append(await aiosqlite.connect(world.folder / "db"))
            world.later(lambda: asyncio.run(kept[0].close()))
        await kept[0].execute("insert into t values (1)")
        await kept[0].rollback()

    kept = []
    sweep_cancellation(lambda: call_asyncio(insert), seeds=[0])
    with pytest.raises(AssertionError, match=r"(?s)after a cancellation.*open SQLite transaction"):
        sweep_cancellation(lambda: call_asyncio(insert_with_a_kept_connection), seeds=[0])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists the children of children")
def test_the_child_of_a_killed_shell_is_found(world):
    async def scenario():
        command = ["sh", "-c", "sleep 60 > /dev/null & echo $!; wait"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as shell:  # noqa: ASYNC220
            world.later(os.kill, int(shell.stdout.readline()), signal.SIGKILL)
            shell.kill()

    with pytest.raises(AssertionError, match=r"not cancelled\n.*child process \d+ \('sleep 60'"):
        sweep_cancellation(scenario)


def test_a_tool_that_is_declared_as_asyncio_code_is_swept():
    @asyncio_tool
    async def work():
        await (lock := asyncio.Lock()).acquire()
        await asyncio.sleep(0)
        lock.release()

    with pytest.raises(AssertionError, match=r"(?s)asyncio.sleep\(0\).*held asyncio.Lock"):
        sweep_tool(work)


def test_what_is_opened_once_and_kept_is_not_a_leak(world):
    handler = logging.FileHandler(world.folder / "log", delay=True)
    world.later(handler.close)
    world.later((pool := concurrent.futures.ThreadPoolExecutor(1)).shutdown)

    @tool
    async def report():
        await trio.sleep(1)
        handler.emit(logging.makeLogRecord({}))
        pool.submit(int).result()
        (world.folder / f"report {os.urandom(4).hex()}").write_text("its product")
        with sqlite3.connect(world.folder / "db") as database:
            database.execute("select 1")
        await trio.sleep(1)

    assert sweep_tool(report, seeds=[0]) > 3


def test_a_semaphore_that_is_a_signal_or_a_supply_of_tickets_is_not_a_leak():
    async def scenario():
        ready, tickets = trio.Semaphore(0), trio.Semaphore(5)
        ready.release()
        await tickets.acquire()
        await ready.acquire()

    assert sweep_cancellation(scenario) > 3


def test_a_server_that_the_test_started_is_left_alone():
    def serve():
        while (connection := listener.accept()[0]).recv(1):
            kept.append(connection)
            connection.send(b"x")
        connection.close()

    async def scenario():
        with socket.create_connection(listener.getsockname()) as connection:
            connection.send(b"x")
            connection.recv(1)
            await trio.sleep(1)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        kept, server = [], threading.Thread(target=serve)
        server.start()
        try:
            assert sweep_cancellation(scenario, seeds=[0]) == len(kept)
        finally:
            socket.create_connection(listener.getsockname()).close()
            server.join()
            for connection in kept:
                connection.close()


def test_closing_a_trio_resource_needs_no_shield():
    async def scenario():
        send, _ = trio.open_memory_channel(0)
        try:
            await trio.sleep(1)
        finally:
            await send.aclose()

    assert sweep_cancellation(scenario) > 3


def test_a_kind_of_leak_can_be_ignored(world):
    @tool
    async def export():
        return tempfile.mkdtemp()

    with pytest.raises(AssertionError, match="not cancelled\nthe run left the temporary directory"):
        sweep_tool(export)
    assert sweep_tool(export, ignore=["file"], seeds=[0]) > 1
    with pytest.raises(ValueError, match="ignore takes"):
        sweep_tool(export, ignore=["files"])


def test_a_sweep_says_which_looks_it_left_out():
    @tool
    def count(context: ToolContext):
        for _ in range(500):
            context.signal.raise_if_cancelled()

    with pytest.warns(SweepWarning, match=r"(?s)of 500 visits.*raise_if_cancelled"):
        sweep_tool(count, seeds=[0])


def test_a_sweep_says_which_point_it_could_not_come_back_to():
    calls = []

    @tool
    def only_once(context: ToolContext):
        calls.append(1)
        return len(calls) == 1 and context.signal.cancelled

    with pytest.warns(SweepWarning, match="did not come to this point again"):
        sweep_tool(only_once, seeds=[0])


def test_a_loop_with_no_await_is_cancelled_at_each_look():
    stopped_at = set()

    @tool
    async def crunch(context: ToolContext):
        stopped_at.add(next((n for n in range(4) if context.signal.cancelled), None))

    sweep_tool(crunch, seeds=[0])
    assert stopped_at == {0, 1, 2, 3, None}


def test_a_sweep_leaves_no_hook_behind():
    def hooks():
        return (
            sys.getprofile(), threading.getprofile(), trio.to_thread.run_sync, dict(os.environ),
            dict(vars(trio.Lock)), threading.Thread.start, subprocess.Popen.__init__,
        )  # fmt: skip

    before = hooks()
    with pytest.raises(AssertionError):
        sweep_tool(tool(a_trio_lock), {"careful": False})
    assert hooks() == before


def test_an_await_that_did_not_have_to_wait_is_cancelled_too():
    lock = threading.Lock()

    @tool
    async def publish():
        await trio.sleep(1)
        send, _receive = trio.open_memory_channel(1)
        lock.acquire()
        await send.send("news")
        lock.release()

    with pytest.raises(AssertionError, match=r"send\(.*\nthe run left a held threading.Lock"):
        sweep_tool(publish, {})
