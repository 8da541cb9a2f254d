"""Twenty faulty tools, each beside its corrected twin.

A model wrote them before it had read the testing kit or its manual. Each function builds one pair,
with whatever the application would own. `# fault` marks the lines that a report should point to.
"""

# ruff: noqa: ASYNC110, ASYNC230, SIM115

import asyncio
import contextlib
import csv
import datetime
import os
import shutil
import socket
import sqlite3
import subprocess
import tempfile
import threading
import time
import uuid
from collections.abc import Callable

import aiosqlite
import attrs
import trio

from trio_agent import Final, Tool, ToolContext, ToolError, tool
from trio_agent.integrations.asyncio import asyncio_tool


@attrs.frozen
class Pair:
    faulty: Tool
    twin: Tool
    input: dict = attrs.Factory(dict)
    setup: Callable | None = None
    check: Callable | None = None


def open_bank(folder, stack):
    db = sqlite3.connect(folder / "bank.db", check_same_thread=False)
    stack.callback(db.close)
    db.execute("pragma synchronous = off")
    db.execute("create table account (name text primary key, cents integer)")
    db.execute("insert into account values ('ann', 1000), ('bob', 0)")
    db.commit()
    return db


# Tools that run in a Trio task


def transaction_left_open(folder, stack):
    db = open_bank(folder, stack)

    @tool
    async def faulty(cents: int) -> str:
        db.execute("update account set cents = cents - ? where name = 'ann'", [cents])  # fault
        await trio.sleep(0.01)  # asks the fraud service
        db.execute("update account set cents = cents + ? where name = 'bob'", [cents])
        db.commit()
        return "sent"

    @tool
    async def twin(cents: int) -> str:
        with db:
            db.execute("update account set cents = cents - ? where name = 'ann'", [cents])
            await trio.sleep(0.01)
            db.execute("update account set cents = cents + ? where name = 'bob'", [cents])
        return "sent"

    return Pair(faulty, twin, {"cents": 5})


def file_closed_only_on_success(folder, stack):
    async def write_pages(file, pages):
        for page in range(pages):
            await trio.sleep(0.01)  # fetches the page
            csv.writer(file).writerow([page, "row"])

    @tool
    async def faulty(pages: int) -> str:
        file = open(folder / "export.csv", "w", newline="")  # fault
        await write_pages(file, pages)
        file.close()
        return "exported"

    @tool
    async def twin(pages: int) -> str:
        with open(folder / "export.csv", "w", newline="") as file:
            await write_pages(file, pages)
        return "exported"

    return Pair(faulty, twin, {"pages": 2})


def cleanup_not_shielded(folder, stack):
    @tool
    async def faulty(text: str) -> int:
        descriptor, name = tempfile.mkstemp(suffix=".txt")  # fault
        os.close(descriptor)
        try:
            return await trio.Path(name).write_text(text)
        finally:
            await trio.Path(name).unlink()

    @tool
    async def twin(text: str) -> int:
        descriptor, name = tempfile.mkstemp(suffix=".txt")
        os.close(descriptor)
        try:
            return await trio.Path(name).write_text(text)
        finally:
            with trio.move_on_after(30, shield=True):
                await trio.Path(name).unlink()

    return Pair(faulty, twin, {"text": "hello"})


def lock_kept_by_a_cache_miss(folder, stack):
    lock = trio.Lock()

    @tool
    async def faulty(currency: str) -> float:
        await lock.acquire()  # fault
        await trio.sleep(0.01)  # refreshes the rates
        lock.release()
        return 1.1

    @tool
    async def twin(currency: str) -> float:
        async with lock:
            await trio.sleep(0.01)
        return 1.1

    return Pair(faulty, twin, {"currency": "EUR"})


def slot_returned_only_for_exceptions(folder, stack):
    slots = trio.Semaphore(3)

    @tool
    async def faulty(query: str) -> str:
        await slots.acquire()  # fault
        try:
            await trio.sleep(0.01)
        except Exception:
            slots.release()
            raise
        slots.release()
        return "no results"

    @tool
    async def twin(query: str) -> str:
        await slots.acquire()
        try:
            await trio.sleep(0.01)
        finally:
            slots.release()
        return "no results"

    return Pair(faulty, twin, {"query": "trio"})


def preview_server_left_running(folder, stack):
    @tool
    async def faulty() -> str:
        server = await trio.lowlevel.open_process(["sleep", "60"])  # fault
        await trio.sleep(0.01)  # takes a screenshot
        server.terminate()
        await server.wait()
        return "looks fine"

    @tool
    async def twin(context: ToolContext) -> str:
        async with context.open_process(["sleep", "60"]):
            await trio.sleep(0.01)
        return "looks fine"

    return Pair(faulty, twin)


def connection_closed_only_on_success(folder, stack):
    collector = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=128))
    address = collector.getsockname()

    @tool
    async def faulty(metric: str) -> str:
        stream = await trio.open_tcp_stream(*address)  # fault
        await stream.send_all(metric.encode())
        await stream.aclose()
        return "sent"

    @tool
    async def twin(metric: str) -> str:
        async with await trio.open_tcp_stream(*address) as stream:
            await stream.send_all(metric.encode())
        return "sent"

    return Pair(faulty, twin, {"metric": "orders:1"})


# Generators


def scratch_folder_removed_after_the_loop(folder, stack):
    @tool
    async def faulty(frames: int):
        scratch = tempfile.mkdtemp()  # fault
        for frame in range(frames):
            await trio.Path(scratch, f"{frame}.png").write_bytes(b"png")
            yield {"rendered": frame}
        shutil.rmtree(scratch)
        yield Final("done")

    @tool
    async def twin(frames: int):
        with tempfile.TemporaryDirectory() as scratch:
            for frame in range(frames):
                await trio.Path(scratch, f"{frame}.png").write_bytes(b"png")
                yield {"rendered": frame}
        yield Final("done")

    return Pair(faulty, twin, {"frames": 2})


def lock_held_across_yields(folder, stack):
    index_lock = threading.RLock()

    @tool
    def faulty(documents: list[str]):
        index_lock.acquire()  # fault
        for document in documents:
            yield {"indexed": document}
        index_lock.release()
        return "done"

    @tool
    def twin(documents: list[str]):
        with index_lock:
            for document in documents:
                yield {"indexed": document}
        return "done"

    return Pair(faulty, twin, {"documents": ["a", "b"]})


# Plain tools, which run in a thread


def converter_not_killed(folder, stack):
    @tool
    def faulty(context: ToolContext) -> str:
        converter = subprocess.Popen(  # fault
            ["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        for chunk in (b"one", b"two"):
            context.signal.raise_if_cancelled()
            converter.stdin.write(chunk)
        return converter.communicate()[0].decode()

    @tool
    def twin(context: ToolContext) -> str:
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as converter:
            for chunk in (b"one", b"two"):
                context.signal.raise_if_cancelled()
                converter.stdin.write(chunk)
            return converter.communicate()[0].decode()

    return Pair(faulty, twin)


def heartbeat_not_stopped_by_an_early_return(folder, stack):
    def beat(stop):
        while not stop.wait(0.05):
            pass  # renews a lease

    def stop_all():
        for stop in stops:
            stop.set()

    stops = []
    stack.callback(stop_all)

    @tool
    def faulty(batches: int, context: ToolContext) -> str:
        stops.append(stop := threading.Event())
        heartbeat = threading.Thread(target=beat, args=[stop], daemon=True)
        heartbeat.start()  # fault
        for _ in range(batches):
            if context.signal.cancelled:
                return "stopped early"
            time.sleep(0.001)
        stop.set()
        heartbeat.join()
        return "migrated"

    @tool
    def twin(batches: int, context: ToolContext) -> str:
        stop = threading.Event()
        threading.Thread(target=beat, args=[stop], daemon=True).start()
        try:
            for _ in range(batches):
                if context.signal.cancelled:
                    return "stopped early"
                time.sleep(0.001)
            return "migrated"
        finally:
            stop.set()

    return Pair(faulty, twin, {"batches": 2})


def lock_file_left_in_the_project(folder, stack):
    lock_file = folder / "deploy.lock"

    @tool
    def faulty(hosts: list[str], context: ToolContext) -> str:
        try:
            lock_file.touch(exist_ok=False)  # fault
        except FileExistsError:
            raise ToolError("Another deployment is under way.") from None
        for _ in hosts:
            context.signal.raise_if_cancelled()
        lock_file.unlink()
        return "deployed"

    @tool
    def twin(hosts: list[str], context: ToolContext) -> str:
        try:
            lock_file.touch(exist_ok=False)
        except FileExistsError:
            raise ToolError("Another deployment is under way.") from None
        context.defer(lock_file.unlink)
        for _ in hosts:
            context.signal.raise_if_cancelled()
        return "deployed"

    return Pair(faulty, twin, {"hosts": ["a", "b"]})


# asyncio tools


def asyncio_connection_not_closed(folder, stack):
    open_bank(folder, stack)

    @asyncio_tool
    async def faulty(name: str) -> int:
        db = await aiosqlite.connect(folder / "bank.db")  # fault
        # For after the test. If it were collected instead, it would make a loop and leave it open.
        stack.callback(lambda: asyncio.run(db.close()))
        cursor = await db.execute("select cents from account where name = ?", [name])
        (cents,) = await cursor.fetchone()
        await db.close()
        return cents

    @asyncio_tool
    async def twin(name: str) -> int:
        async with aiosqlite.connect(folder / "bank.db") as db:
            cursor = await db.execute("select cents from account where name = ?", [name])
            (cents,) = await cursor.fetchone()
        return cents

    return Pair(faulty, twin, {"name": "ann"})


def asyncio_slot_not_returned(folder, stack):
    slots = asyncio.Semaphore(10)

    @asyncio_tool
    async def faulty(address: str) -> str:
        await slots.acquire()  # fault
        await asyncio.sleep(0.001)  # asks the geocoder
        slots.release()
        return "52.5, 13.4"

    @asyncio_tool
    async def twin(address: str) -> str:
        async with slots:
            await asyncio.sleep(0.001)
        return "52.5, 13.4"

    return Pair(faulty, twin, {"address": "Berlin"})


def asyncio_task_left_running(folder, stack):
    async def keep_alive():
        while True:
            await asyncio.sleep(30)

    @asyncio_tool
    async def faulty() -> str:
        pinger = asyncio.create_task(keep_alive())  # fault
        await asyncio.sleep(0.001)  # uploads
        pinger.cancel()
        return "uploaded"

    @asyncio_tool
    async def twin() -> str:
        pinger = asyncio.create_task(keep_alive())
        try:
            await asyncio.sleep(0.001)
        finally:
            pinger.cancel()
        return "uploaded"

    return Pair(faulty, twin)


# Tools that go wrong when their process is killed


def charge_with_a_fresh_key_each_time(folder, stack):
    charges = {}

    async def gateway(key, cents):
        await trio.sleep(0.01)
        charges.setdefault(key, cents)
        await trio.sleep(0.01)

    @tool(idempotent=True)
    async def faulty(cents: int) -> str:
        await gateway(str(uuid.uuid4()), cents)  # fault
        return "charged"

    @tool(idempotent=True)
    async def twin(cents: int, context: ToolContext) -> str:
        await gateway(context.idempotency_key, cents)
        return "charged"

    def check():
        assert list(charges.values()) == [500]

    return Pair(faulty, twin, {"cents": 500}, charges.clear, check)


def email_sent_outside_a_call(folder, stack):
    outbox = []

    @tool(idempotent=True)
    async def reserve(room: str) -> str:
        await trio.sleep(0.01)
        return room

    @tool
    def send_email(text: str) -> None:
        outbox.append(text)

    @tool(durable=True)
    async def faulty(room: str, context: ToolContext) -> str:
        outbox.append("We have your request.")  # fault
        return await context.call(reserve, {"room": room})  # fault

    @tool(durable=True)
    async def twin(room: str, context: ToolContext) -> str:
        with contextlib.suppress(ToolError):
            await context.call(send_email, {"text": "We have your request."})
        return await context.call(reserve, {"room": room})

    def check():
        assert len(outbox) <= 1

    return Pair(faulty, twin, {"room": "12"}, outbox.clear, check)


def undo_that_restocks_twice(folder, stack):
    stock, holds = {}, set()

    def setup():
        stock["lamp"] = 5
        holds.clear()

    async def add_one(input, result, context):
        stock["lamp"] += 1
        await trio.sleep(0.01)  # fault

    async def drop_hold(input, result, context):
        if result in holds:
            holds.remove(result)
            stock["lamp"] += 1
        await trio.sleep(0.01)

    def order(id, undo):
        @tool(idempotent=True, undo=undo)
        async def hold(context: ToolContext) -> str:
            if context.idempotency_key not in holds:
                holds.add(context.idempotency_key)
                stock["lamp"] -= 1
            return context.idempotency_key

        @tool(id=id, durable=True)
        async def place(context: ToolContext) -> str:
            await context.call(hold)
            raise ToolError("The card was declined.")

        return place

    def check():
        assert stock == {"lamp": 5}

    return Pair(order("faulty", add_one), order("twin", drop_hold), {}, setup, check)


# Tools whose schemas allow more than their bodies do


def date_that_may_not_exist(folder, stack):
    @tool
    def faulty(year: int, month: int = 1, day: int = 1) -> str:
        if not (1 <= year <= 9999 and 1 <= month <= 12 and 1 <= day <= 31):
            raise ToolError("There is no such date.")
        return datetime.date(year, month, day).strftime("%A")  # fault

    @tool
    def twin(year: int, month: int = 1, day: int = 1) -> str:
        try:
            return datetime.date(year, month, day).strftime("%A")
        except (ValueError, OverflowError):
            raise ToolError("There is no such date.") from None

    return Pair(faulty, twin)


def name_pasted_into_sql(folder, stack):
    db = open_bank(folder, stack)

    @tool
    def faulty(name: str) -> list:
        return db.execute(f"select cents from account where name = '{name}'").fetchall()  # fault

    @tool
    def twin(name: str) -> list:
        return db.execute("select cents from account where name = ?", [name]).fetchall()

    return Pair(faulty, twin)


CANCELLED = [
    transaction_left_open,
    file_closed_only_on_success,
    cleanup_not_shielded,
    lock_kept_by_a_cache_miss,
    slot_returned_only_for_exceptions,
    preview_server_left_running,
    connection_closed_only_on_success,
    scratch_folder_removed_after_the_loop,
    lock_held_across_yields,
    converter_not_killed,
    heartbeat_not_stopped_by_an_early_return,
    lock_file_left_in_the_project,
    asyncio_connection_not_closed,
    asyncio_slot_not_returned,
    asyncio_task_left_running,
]
KILLED = [charge_with_a_fresh_key_each_time, email_sent_outside_a_call, undo_that_restocks_twice]
FUZZED = [date_that_may_not_exist, name_pasted_into_sql]
