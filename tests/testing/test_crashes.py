import asyncio
import contextlib
import fcntl
import gc
import json
import os
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
import trio

from trio_agent import ToolCall, ToolContext, tool
from trio_agent.integrations.asyncio import call_asyncio
from trio_agent.testing import sweep_crashes
from trio_agent.testing._leaks import wait_until

from .crash_scenario import application, scenario_of


def charging(charges, kind, keyed):
    def charge(context: ToolContext):
        if not (keyed and context.idempotency_key in charges):
            charges.append(context.idempotency_key)

    async def in_a_task(context: ToolContext):
        charge(context)
        await trio.sleep(1)

    async def in_asyncio(context: ToolContext):
        async def work():
            charge(context)
            await asyncio.sleep(0)

        await call_asyncio(work)

    return tool(idempotent=True)({"thread": charge, "task": in_a_task, "asyncio": in_asyncio}[kind])


@pytest.mark.parametrize(
    ("kind", "point"),
    [
        ("task", r"at an await of a tool\n.*in in_a_task\n +await trio.sleep"),
        ("thread", r"at an await of a tool|before the commit of call ended \(1\)"),
        ("asyncio", r"at an await of"),
    ],
)
def test_a_tool_that_is_wrongly_marked_idempotent_is_found(kind, point):
    charges = []
    options = {"check": lambda: len(charges) == 1, "setup": charges.clear}
    assert sweep_crashes(scenario_of(charging(charges, kind, keyed=True)), **options) > 6
    with pytest.raises(AssertionError, match=rf"after a crash at point \d+, ({point})"):
        sweep_crashes(scenario_of(charging(charges, kind, keyed=False)), **options)


def test_an_effect_outside_a_call_is_found_and_always_at_the_same_point():
    effects, messages = [], set()
    scenario = application(effects.append, trio.lowlevel.checkpoint)
    for _ in range(2):
        with pytest.raises(AssertionError, match="in book") as caught:
            sweep_crashes(scenario, lambda: effects.count("outside") == 1, effects.clear)
        messages.add(str(caught.value))
    assert len(messages) == 1


@pytest.mark.server
def test_the_outcomes_are_those_of_real_kills(tmp_path):
    command = [sys.executable, "-m", "tests.testing.crash_scenario", tmp_path]
    real = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    effects, simulated = [], set()
    scenario = application(effects.append, trio.lowlevel.checkpoint)
    sweep_crashes(scenario, lambda: simulated.add(tuple(effects)), effects.clear)
    assert simulated == set(map(tuple, real))
    assert ("outside", "charge", "outside", "charge", "finally", "deferred") in simulated

    effects.clear()
    gc.collect()
    assert effects == []  # nor does a dead run clean up later


def test_a_killed_run_undoes_nothing_and_its_sleep_goes_on():
    effects = []

    @tool(idempotent=True, undo=lambda input, result, context: effects.append("undo"))
    async def hold():
        effects.append("hold")

    @tool(durable=True)
    async def book(context: ToolContext):
        await context.call(hold)
        await context.sleep(60)
        effects.append("woke")

    sweep_crashes(scenario_of(book), lambda: set(effects) == {"hold", "woke"}, effects.clear)


def test_locks_and_transactions_die_with_their_run(tmp_path):
    lock, limiter = trio.Lock(), trio.CapacityLimiter(1)

    @tool(idempotent=True, limiter=limiter)
    async def save(context: ToolContext):
        async with lock:
            database.execute("insert into t values (random())")
            await trio.sleep(1)
            assert database.execute("select count(*) from t").fetchone() == (1,)
            database.rollback()

    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        database.execute("create table t (x)")
        calls = [ToolCall("1", "save"), ToolCall("2", "save")]
        scenario = scenario_of(save, calls=calls, tool_concurrency=2)
        assert sweep_crashes(scenario, lambda: not lock.locked()) > 10


def test_programs_and_file_locks_die_with_their_run(tmp_path):
    pids = []

    @tool(idempotent=True)
    async def work(context: ToolContext):
        with (tmp_path / "lock").open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            async with context.open_process(["sleep", "60"]) as program:
                pids.append(program.pid)
                await trio.lowlevel.checkpoint()

    def check():
        for pid in pids:
            with pytest.raises(ProcessLookupError):
                os.kill(pid, 0)

    assert sweep_crashes(scenario_of(work), check, pids.clear) > 10


@pytest.mark.server
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("own_session", [True, False])
def test_the_children_of_a_child_that_has_ended_die_with_their_run(tmp_path, own_session):
    pids = tmp_path / "pids"
    script = f"sleep 60 & echo $! >> {pids}"

    @tool
    async def work(context: ToolContext):
        if own_session:
            async with context.open_process(script, shell=True) as shell:
                await shell.wait()
                await trio.lowlevel.checkpoint()
        else:
            subprocess.run(script, shell=True, check=True)  # noqa: ASYNC221
            await trio.lowlevel.checkpoint()
            os.kill(int(pids.read_text()), signal.SIGKILL)

    def is_running(pid):
        try:
            return Path("/proc", pid, "stat").read_text().rpartition(")")[2].split()[0] not in "ZX"
        except OSError:
            return False

    def check():
        wait_until(lambda: not any(map(is_running, pids.read_text().split())), 20)
        assert not any(map(is_running, pids.read_text().split()))

    assert sweep_crashes(scenario_of(work), check, lambda: pids.write_text("")) > 5


def test_an_application_that_cannot_go_on_after_a_crash_is_reported():
    @tool
    async def work():
        pass

    async def only_begins(store):
        assert await store.load("run") is None
        await scenario_of(work)(store)

    with pytest.raises(AssertionError, match=r"after the commit of began.*\nthe scenario raised"):
        sweep_crashes(only_begins, lambda: True)


def test_an_application_that_hangs_after_a_crash_is_reported():
    async def waits(store):
        if await store.load("run") is not None:
            await trio.sleep_forever()
        await scenario_of(tool(lambda: None, id="t"))(store)

    with pytest.raises(AssertionError, match=r"the scenario hung\n.*in waits"):
        sweep_crashes(waits, lambda: True, patience=0.01)


def test_a_scenario_that_never_uses_its_store_is_refused():
    with pytest.raises(ValueError, match="pass store="):
        sweep_crashes(lambda store: store.list(), lambda: True)
