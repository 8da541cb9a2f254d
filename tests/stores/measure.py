"""Measures what waiting runs cost, for docs/stores.md: `python -m tests.stores.measure`."""

import contextlib
import functools
import tempfile
import time

import attrs
import trio

from trio_agent import ToolContext, tool
from trio_agent.stores import Commit, MemoryStore, open_store, recover_runs

from .postgres import Server
from .scenes import agent_with, calling

SLEEPERS = 100_000


async def sleepers(store):
    @tool(durable=True)
    async def nap(context: ToolContext):
        await context.sleep(context.state)
        woken[context.run_id] = time.time()

    async def copy_sleeper(numbers):
        for n in numbers:
            await store.commit(attrs.evolve(sleeper, run_id=str(n), wake_at=run.wake_at + n))

    agent, woken, given = agent_with(nap), {}, {"client": calling("nap"), "store": store}
    run = await agent.run("go", state=30 * 86400, **given)
    entries = (await store.read(run.id)).whole_entries()
    sleeper, numbers = Commit("", "", 0, entries, run.status, agent.id), iter(range(SLEEPERS))
    async with trio.open_nursery() as nursery:
        for _ in range(500):
            nursery.start_soon(copy_sleeper, numbers)

    async with trio.open_nursery() as nursery:
        await nursery.start(functools.partial(recover_runs, store, agent, client=given["client"]))
        began = time.process_time()
        await trio.sleep(3)
        idle = (time.process_time() - began) / 3
        tasks = trio.lowlevel.current_statistics().tasks_living
        runs = [await agent.run("go", state=0.1 + n / 7, **given) for n in range(20)]
        await trio.sleep(4)
        nursery.cancel_scope.cancel()
    late = max(woken[run.id] - run.wake_at for run in runs)
    print(f"  {SLEEPERS:,} sleepers: {tasks} tasks in the process, {idle:.2%} of a core")
    print(f"  the latest of 20 that were due woke {late * 1e3:.0f} ms after its time")


async def measure(url):
    async with open_store(url) if url else contextlib.nullcontext(MemoryStore()) as store:
        await sleepers(store)


def main():
    with tempfile.TemporaryDirectory() as folder, Server() as server:
        sqlite, postgres = f"sqlite:///{folder}/runs.db", server.new_database()
        for name, url in ("SQLite", sqlite), ("PostgreSQL", postgres), ("MemoryStore", None):
            print(name)
            trio.run(measure, url)


if __name__ == "__main__":
    main()
