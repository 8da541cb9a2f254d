"""A booking that is killed for real by `python -m tests.testing.crash_scenario`."""

import contextlib
import itertools
import json
import os
import signal
import sqlite3
import sys
from pathlib import Path

import trio

from trio_agent import ToolCall, ToolContext, create_agent, tool
from trio_agent.stores import open_store
from trio_agent.testing import ScriptedClient


def application(effect, pause):
    """`effect(name)` changes the world, and `await pause()` is each await of a tool."""

    @tool(idempotent=True)
    async def charge(context: ToolContext):
        context.defer(effect, "deferred")
        try:
            await pause()
            effect("charge")
            await pause()
        finally:
            effect("finally")

    @tool(durable=True)
    async def book(context: ToolContext):
        effect("outside")
        await context.call(charge)

    return scenario_of(book)


def scenario_of(*tools, calls=None, **options):
    agent = create_agent(id="a", tools=tools, **options)
    calls = calls or [ToolCall("1", tools[0].id)]

    async def scenario(store):
        client = ScriptedClient(lambda r: "done" if len(r.messages) > 1 else calls, repeat=True)
        if (run := await store.load("run")) is None:
            run = await agent.run("go", client=client, store=store, run_id="run")
        while run.status not in ("completed", "waiting_for_human"):
            if run.wake_at:
                await trio.sleep(3600)
            run = await agent.continue_run(run, client=client, store=store)

    return scenario


def live(folder, point):
    """One life in a process of its own, which gets `SIGKILL` at the point of that number."""

    def pass_point():
        if next(points) == point:
            os.kill(os.getpid(), signal.SIGKILL)

    def effect(name):
        with (folder / "effects").open("a") as file:
            file.write(f"{name}\n")

    async def pause():
        pass_point()
        await trio.lowlevel.checkpoint()

    async def main():
        async def commit(commit):
            pass_point()
            await real_commit(commit)
            pass_point()

        async with open_store(f"sqlite:///{folder}/runs.db") as store:
            real_commit, store.commit = store.commit, commit
            await application(effect, pause)(store)

    points = itertools.count()
    if (pid := os.fork()) == 0:
        trio.run(main)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def real_outcomes(root):
    for point in itertools.count():
        (folder := root / str(point)).mkdir()
        if (code := live(folder, point)) == 0:
            return
        assert code == -signal.SIGKILL
        with contextlib.closing(sqlite3.connect(folder / "runs.db")) as database, database:
            database.execute("update trio_agent_runs set expires_at = 0")  # the lease lapses
        assert live(folder, None) == 0
        yield (folder / "effects").read_text().split()


if __name__ == "__main__":
    print(json.dumps(list(real_outcomes(Path(sys.argv[1])))))
