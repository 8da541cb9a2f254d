"""Several processes on one database: started together, racing, frozen and killed."""

import collections
import contextlib
import json
import os
import random
import signal
import zlib

import trio

from trio_agent import RunConflictError, StoreError, define_tool
from trio_agent.stores import Store, follow_run, open_store

from .processes import all_at_once, child
from .scenes import agent_with, append, calling, counted, results, until

KILLS = int(os.environ.get("TRIO_AGENT_KILLS", "30"))
AIMED_KILLS = 3  # besides those, since on a busy machine every random one may miss the calls


def note(path, *words):
    """Leave a trace that outlives the process."""
    with open(path, "ab", buffering=0) as file:
        file.write(json.dumps(words).encode() + b"\n")


def notes(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


async def noted(path, *words):
    async def seen():
        return list(words) in notes(path)

    await until(seen)


async def create_a_run(barrier, url):
    barrier.wait()
    async with open_store(url) as store:
        await store.commit(append(str(os.getpid())))


async def test_processes_that_start_together_create_the_tables_once(url):
    assert await all_at_once(8, create_a_run, url) == [None] * 8
    async with open_store(url) as store:
        assert len(await store.list()) == 8


def payer(trace, **options):
    async def pay(input):
        note(trace, "paid")
        return "receipt"

    return agent_with(define_tool(id="pay", execute=pay, **options))


async def approve(barrier, url, trace):
    async with open_store(url) as store:
        barrier.wait()
        agent = payer(trace, require_approval=True)
        run = await agent.continue_run("r", client=calling("pay"), store=store, approvals=["0.0"])
        return run.output


async def test_of_eight_processes_that_approve_one_pause_one_wins(url, tmp_path):
    trace = tmp_path / "trace"
    async with open_store(url) as store:
        agent = payer(trace, require_approval=True)
        await agent.run("go", client=calling("pay"), store=store, run_id="r")
        outcomes = await all_at_once(8, approve, url, trace)
        assert outcomes.count("done") == 1
        assert sum(isinstance(each, RunConflictError) for each in outcomes) == 7
        assert notes(trace) == [["paid"]]
        assert results(await store.load("r")) == [("completed", "receipt")]


async def contend_for_turns(barrier, url):
    """At each turn, try either to continue the conversation's latest run or to add the next."""
    won = 0
    async with open_store(url) as store:
        for turn in range(60):
            continues = barrier.wait() % 2
            runs = await store.read_conversation("c")
            after = (runs[-1].run_id, len(runs[-1].entries)) if runs else None
            commit = append(f"{os.getpid()}.{turn}", status="failed", conversation="c", after=after)
            if after and continues:
                commit = append(*after, status="failed", claim=True)
            barrier.wait()
            with contextlib.suppress(RunConflictError):
                await store.commit(commit)
                won += 1
    return won


async def test_of_processes_that_contend_for_one_conversation_one_wins_each_turn(url):
    assert sum(await all_at_once(4, contend_for_turns, url)) == 60


async def own_until_fenced(url, trace):
    async def wait(input):
        note(trace, "started")
        try:
            await trio.sleep_forever()
        finally:
            note(trace, "cancelled")

    async with open_store(url, lease=1.5, timeout=100) as store:
        agent = agent_with(define_tool(id="wait", execute=wait))
        await agent.run("go", client=calling("wait"), store=store, run_id="r")


async def freeze_between_transactions(pid, url):
    """A process that is frozen inside a SQLite transaction would keep the whole file locked."""
    while True:
        os.kill(pid, signal.SIGSTOP)
        with contextlib.suppress(StoreError):
            async with open_store(url, timeout=1) as store:
                await trio.sleep(0.05)
                return await store.delete("no such run")
        os.kill(pid, signal.SIGCONT)
        await trio.sleep(0.01)


async def test_an_owner_frozen_past_its_lease_can_write_nothing(url, tmp_path):
    trace, ran = tmp_path / "trace", []
    async with open_store(url) as store:
        with child(own_until_fenced, url, trace) as owner:
            await noted(trace, "started")

            async def frozen_until_orphaned():
                # Each time, since the kernel thaws a process group whose shell has exited.
                await freeze_between_transactions(owner.pid, url)
                return await store.list(orphaned=True)

            await until(frozen_until_orphaned)
            agent = agent_with(counted("wait", ran))
            run = await agent.continue_run("r", client=calling("wait"), store=store)
            os.kill(owner.pid, signal.SIGCONT)
            assert isinstance(await owner.result(), RunConflictError)
        assert await store.load("r") == run
    assert [each.kind for each in run.pause.pending_tool_calls] == ["interrupted"]
    assert (ran, notes(trace)) == ([], [["started"], ["cancelled"]])


async def run_when_watched(url, trace):
    async def watched():
        note(trace, "started")
        await noted(trace, "watching")

    async with open_store(url) as store:
        agent = agent_with(counted("step", [], watched))
        await agent.run("go", client=calling("step", "step"), store=store, run_id="r")


async def test_a_run_is_followed_from_another_process(url, tmp_path):
    trace, updates = tmp_path / "trace", []
    async with open_store(url) as store:
        with child(run_when_watched, url, trace):
            await noted(trace, "started")
            async for update in follow_run(store, "r", interval=0.01):
                updates.append(update)
                note(trace, "watching")
        assert [updates[0].status, updates[-1].status] == ["running", "completed"]
        assert [e for each in updates for e in each.entries] == (await store.read("r")).entries


class Witnessed(Store):
    """Notes each entry whose commit has returned."""

    def __init__(self, store, trace):
        self.store, self.trace = store, trace
        self.lease, self.timeout, self.read = store.lease, store.timeout, store.read

    async def commit(self, commit):
        await self.store.commit(commit)
        for position, entry in enumerate(commit.entries, commit.position):
            call = json.loads(entry)
            told = call["type"] == "call_ended" and call.get("told", True) and call["call_id"]
            note(self.trace, "saved", commit.run_id, position, zlib.crc32(entry), told)


def busy_agent(trace, stalled=None):
    async def work(input, context):
        receipt = os.urandom(4).hex()
        note(trace, context.tool_call.name, context.run_id, context.tool_call.id, receipt)
        if stalled is not None and context.tool_call.name == "unsafe":
            note(stalled, "stalled")
            await trio.sleep_forever()
        await trio.sleep(random.random() / 500)
        return receipt

    unsafe = define_tool(id="unsafe", execute=work)
    return agent_with(unsafe, define_tool(id="safe", execute=work, idempotent=True))


BUSY_TURNS = ("unsafe safe unsafe", "safe", "unsafe unsafe")


async def finish(agent, store, run_id):
    """Continue a run as an operator would, giving up on calls whose outcome is unknown."""
    with contextlib.suppress(RunConflictError):
        run = await store.load(run_id)
        while run.status != "completed":
            pending = run.pause.pending_tool_calls if run.pause else ()
            rejections = {each.call.id: "unknown" for each in pending}
            run = await agent.continue_run(
                run_id, client=calling(*BUSY_TURNS), store=store, rejections=rejections
            )


async def work_until_killed(url, trace, ready, aimed):
    async def start_runs():
        while True:
            with contextlib.suppress(RunConflictError):
                await agent.run("go", client=calling(*BUSY_TURNS), store=store, tool_concurrency=2)

    agent = busy_agent(trace, ready if aimed else None)
    async with open_store(url, lease=0.25) as real, trio.open_nursery() as nursery:
        store = Witnessed(real, trace)
        for summary in await real.list(orphaned=True) + await real.list(status="waiting_for_human"):
            nursery.start_soon(finish, agent, store, summary.id)
        for _ in range(3):
            nursery.start_soon(start_runs)
        note(ready, "ready")


async def test_kill_9_loses_no_committed_result_and_repeats_no_unsafe_call(url, tmp_path):
    trace, ready, moments = tmp_path / "trace", tmp_path / "ready", random.Random(9)
    aims = [True] * AIMED_KILLS + [False] * KILLS
    moments.shuffle(aims)
    for aimed in aims:
        with child(work_until_killed, url, trace, ready, aimed):
            await noted(ready, "stalled" if aimed else "ready")
            await trio.sleep(moments.uniform(0, 0.08))
        ready.unlink()

    async with open_store(url) as store:

        async def all_finished():
            left = await store.list(status="running") + await store.list(status="waiting_for_human")
            for summary in left:
                await finish(busy_agent(trace), store, summary.id)
            return not left

        await until(all_finished)
        runs = {each.id: await store.load(each.id) for each in await store.list()}
        journals = {run_id: (await store.read(run_id)).entries for run_id in runs}

    receipts, settled = collections.defaultdict(list), set()
    for kind, run_id, *rest in notes(trace):
        if kind == "saved":
            position, checksum, told = rest
            assert zlib.crc32(journals[run_id][position]) == checksum
            settled.add((run_id, told))
        else:
            call = run_id, rest[0]
            assert call not in settled, "a call ran after its result was committed"
            assert kind == "safe" or call not in receipts, "an unsafe call ran twice"
            receipts[call].append(rest[1])
    outcomes = collections.Counter()
    for run in runs.values():
        assert (run.output, len(results(run))) == ("done", 6)
        for each in (each for step in run.steps for each in step.tool_results):
            outcomes[each.outcome] += 1
            if each.outcome == "completed":
                assert each.result == receipts[run.id, each.tool_call_id][-1]
            else:
                assert (each.tool_name, each.outcome) == ("unsafe", "rejected")
    assert outcomes["rejected"] >= AIMED_KILLS
    print(f"{len(aims)} kills, {len(runs)} runs, {dict(outcomes)}")
