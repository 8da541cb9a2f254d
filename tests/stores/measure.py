"""Measures the figures in docs/stores.md: `python -m tests.stores.measure`.

The comparison with DBOS needs `--dbos PYTHON`, an interpreter that has the `dbos` package.
"""

import argparse
import contextlib
import functools
import subprocess
import tempfile
import time

import attrs
import trio

from trio_agent import ToolCall, ToolContext, define_tool, tool, trim_history
from trio_agent.stores import Commit, MemoryStore, open_store, recover_runs
from trio_agent.testing import ScriptedClient

from .postgres import Server
from .scenes import agent_with, calling

SLEEPERS = 100_000
CALLS = 500
REPEATS = 5

DBOS_PROGRAM = f"""
import sys, time
from dbos import DBOS

DBOS(config={{"name": "steps", "system_database_url": sys.argv[1], "enable_otlp": False,
              "run_admin_server": False, "log_level": "ERROR"}})

@DBOS.step()
def step(n):
    return n

@DBOS.workflow()
def steps():
    for n in range({CALLS}):
        step(n)

DBOS.launch()
costs = []
for _ in range({REPEATS}):
    began = time.process_time()
    steps()
    costs.append(time.process_time() - began)
DBOS.destroy()
print(min(costs) / {CALLS} * 1e6)
"""


async def nested_call(store):
    @tool
    async def step(n: int):
        return n

    @tool(durable=True)
    async def steps(context: ToolContext):
        for n in range(CALLS):
            await context.call(step, {"n": n})

    costs = []
    for _ in range(REPEATS):
        began = time.process_time()
        await agent_with(steps).run("go", client=calling("steps"), store=store)
        costs.append(time.process_time() - began)
    print(f"  a nested call: {min(costs) / CALLS * 1e6:.0f} µs of CPU")


async def long_conversation(store):
    fetch = define_tool(id="fetch", execute=lambda input: "x" * 500)
    agent, costs = agent_with(fetch, shape_history=trim_history(8000)), []
    for n in range(1000):
        client, began = ScriptedClient(ToolCall(str(n), "fetch"), "ok"), time.process_time()
        await agent.run("hi", client=client, store=store, conversation="c")
        costs.append(time.process_time() - began)
    early, late = (sorted(costs[end - 5 : end])[2] * 1e3 for end in (10, 1000))
    print(f"  runs 10 and 1,000 of a conversation: {early:.2f} and {late:.2f} ms of CPU")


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
        for each in nested_call, long_conversation, sleepers:
            await each(store)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dbos", metavar="PYTHON")
    dbos = parser.parse_args().dbos
    with tempfile.TemporaryDirectory() as folder, Server() as server:
        if dbos:
            command = [dbos, "-c", DBOS_PROGRAM, f"sqlite:///{folder}/dbos.db"]
            cost = float(subprocess.check_output(command, cwd=folder).split()[-1])
            print(f"A DBOS step on SQLite: {cost:.0f} µs of CPU")
        sqlite, postgres = f"sqlite:///{folder}/runs.db", server.new_database()
        for name, url in ("SQLite", sqlite), ("PostgreSQL", postgres), ("MemoryStore", None):
            print(name)
            trio.run(measure, url)


if __name__ == "__main__":
    main()
