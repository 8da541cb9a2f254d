"""`recover_runs` with runs that wait, hang, crash their process or meet an outage."""

import functools

import attrs
import pytest
import trio

from trio_agent import StoreError, ToolContext, define_tool, tool
from trio_agent._core.sources import current_sources
from trio_agent.stores import Commit, MemoryStore, Store, StoredJournal, follow_run, recover_runs
from trio_agent.testing import run_seeded

from .scenes import agent_with, calling, counted, orphan, results

DAY = 86400


def now():
    return current_sources().now()


def waiting_agent(woken, undone=None):
    async def release(input, result, context):
        undone.append(now())

    @tool(undo=release)
    async def hold():
        return "held"

    @tool(durable=True)
    async def nap(context: ToolContext):
        await context.sleep(30 * DAY)
        woken.append(now())

    @tool(durable=True)
    async def listen(context: ToolContext):
        await context.call(hold, {})
        value = await context.wait_for("ticket")
        woken.append(now())
        return value

    return agent_with(nap, listen)


class Counting:
    """Counts the listings of a store."""

    def __init__(self, store):
        self.store, self.listings = store, 0

    def __getattr__(self, name):
        return getattr(self.store, name)

    async def list(self, **filters):
        self.listings += 1
        return await self.store.list(**filters)


def serve(nursery, store, agent, *turns, **options):
    recover = functools.partial(recover_runs, store, agent, client=calling(*turns), **options)
    nursery.start_soon(recover)


def test_a_wait_of_30_days_ends_on_time_after_a_few_queries(opener):
    async def main():
        agent = waiting_agent(woken := [])
        async with opener() as inner, trio.open_nursery() as nursery:
            serve(nursery, store := Counting(inner), agent, "nap")
            await trio.sleep(100 * DAY)
            run = await agent.run("go", client=calling("nap"), store=store)
            seen = [each.status async for each in follow_run(store, run.id)]
            assert seen == ["waiting"]
            seen = [each.status async for each in follow_run(store, run.id, past_pauses=True)]
            assert (seen[0], seen[-1]) == ("waiting", "completed")
            nursery.cancel_scope.cancel()
        assert 0 <= woken[0] - run.wake_at < 0.1
        assert store.listings < 300

    run_seeded(main)


@pytest.mark.parametrize("delay", [0, 3, 9 * DAY])
def test_a_delivery_and_a_request_to_cancel_wake_a_run_within_a_second(opener, delay):
    async def main():
        agent = waiting_agent(woken := [], undone := [])
        async with opener() as store, trio.open_nursery() as nursery:
            serve(nursery, store, agent, "listen")
            for run_id in "ab":
                await agent.run("go", client=calling("listen"), store=store, run_id=run_id)
            await trio.sleep(delay)
            sent_at = now()
            await store.deliver("a", "ticket", {"seat": 7})
            await store.cancel("b", "changed my mind")
            await trio.sleep(100)
            assert results(await store.load("a")) == [("completed", {"seat": 7})]
            cancelled = await store.load("b")
            assert (cancelled.status, cancelled.stop_reason) == ("cancelled", "changed my mind")
            nursery.cancel_scope.cancel()
        assert [0 <= at - sent_at < 1 for at in woken + undone] == [True, True]

    run_seeded(main)


async def test_a_due_run_that_cannot_progress_is_tried_less_and_less_often(nursery, virtual_clock):
    class AlwaysDue(MemoryStore):
        async def commit(self, commit):
            await super().commit(attrs.evolve(commit, wake_at=1))

    store, tries, agent = AlwaysDue(), [], waiting_agent([])
    await agent.run("go", client=calling("nap"), store=store)
    serve(nursery, store, agent, options=lambda _: tries.append(now()) or {})
    await trio.sleep(1000)
    assert 5 < len(tries) < 15


async def test_temporals_runs_are_left_alone(nursery, virtual_clock):
    store, agent, marked = MemoryStore(), waiting_agent(woken := []), {"temporal_run_id": "t"}
    await agent.run("go", client=calling("nap"), store=store, metadata=marked)
    await orphan(store, "orphan", metadata=marked)
    serve(nursery, store, agent, "nap")
    await trio.sleep(40 * DAY)
    assert ([each.status for each in await store.list()], woken) == (["running", "waiting"], [])


async def test_a_run_that_lacks_an_unsaved_option_is_logged_once_and_left(
    nursery, virtual_clock, caplog
):
    store, agent = MemoryStore(), waiting_agent([])
    guarded = {"input_guardrails": [lambda text: None]}
    await agent.run("go", client=calling("nap"), store=store, run_id="r", **guarded)
    serve(nursery, store, agent, "nap")
    await trio.sleep(90 * DAY)
    [record] = caplog.records
    assert "input_guardrails=" in record.getMessage()
    assert (await store.load("r")).status == "waiting"
    serve(nursery, store, agent, "nap", options=lambda _: guarded)
    await trio.sleep(1)
    assert (await store.load("r")).status == "completed"


class Unreliable(MemoryStore):
    """Fails while it is `down`, and so saves nothing of a process that is being killed."""

    down = False

    async def commit(self, commit):
        if self.down:
            raise StoreError("down")
        await super().commit(commit)


@pytest.mark.parametrize("outage", [1, 60])
async def test_a_result_that_an_outage_missed_is_saved_even_with_a_rival(
    nursery, virtual_clock, outage
):
    async def go_down():
        store.down = True

    store, ran = Unreliable(), []
    agent = agent_with(counted("work", [], idempotent=True), counted("pay", ran, go_down))
    await orphan(store, "r")
    serve(nursery, store, agent, "work", "pay")
    await trio.sleep(0.1)
    serve(nursery, store, agent, "work", "pay")
    await trio.sleep(outage)
    store.down = False
    await trio.sleep(1)
    run = await store.load("r")
    assert (run.status, ran, results(run)[1]) == ("completed", ["1.0"], ("completed", "pay ran"))


async def test_a_result_is_saved_after_the_lease_lapsed_if_nobody_took_the_run(
    nursery, virtual_clock
):
    class Slow(MemoryStore):
        async def commit(self, commit):
            if ran and not stalls:
                stalls.append(await trio.sleep(5))
            await super().commit(commit)

    store, ran, stalls = Slow(lease=2), [], []
    await orphan(store, "r")
    agent = agent_with(counted("work", [], idempotent=True), counted("pay", ran))
    serve(nursery, store, agent, "work", "pay")
    await trio.sleep(100)
    assert ((await store.load("r")).status, ran) == ("completed", ["1.0"])


@pytest.mark.parametrize("order", ["pab", "abp"])
async def test_a_run_that_crashes_its_process_is_isolated_and_then_failed(virtual_clock, order):
    async def work(input, context):
        at_work.add(context.run_id)
        try:
            await trio.sleep(1 if context.run_id == "p" else 5)
            if context.run_id == "p":
                killed.append(sorted(at_work))
                store.down = True
                process.cancel()
                await trio.sleep_forever()
        finally:
            at_work.remove(context.run_id)

    store, at_work, killed = Unreliable(), set(), []
    agent = agent_with(define_tool(id="work", execute=work, idempotent=True))
    for run_id in order:
        await orphan(store, run_id)
    for _ in range(5):
        with trio.move_on_after(1000) as process:
            await recover_runs(store, agent, client=calling("work"))
        store.down = False
        await trio.sleep(60)
    assert killed == [["a", "b", "p"], ["p"]]
    runs = [await store.load(run_id) for run_id in "abp"]
    assert [run.status for run in runs] == ["completed", "completed", "failed"]
    assert "orphaned 3 times with no progress" in runs[2].error


async def test_shutdowns_do_not_count_as_crashes(virtual_clock):
    store, ran = MemoryStore(), []
    agent = agent_with(counted("work", ran, functools.partial(trio.sleep, 5), idempotent=True))
    await orphan(store, "r")
    for seconds in [1] * 6 + [10]:
        with trio.move_on_after(seconds):
            await recover_runs(store, agent, client=calling("work"))
    assert ((await store.load("r")).status, len(ran)) == ("completed", 7)


async def test_hung_runs_give_up_their_slots_and_busy_runs_keep_theirs(nursery, virtual_clock):
    async def work(input, context):
        started.setdefault(context.run_id, trio.current_time())
        await trio.sleep(50 if context.run_id == "busy" else 10 * DAY)

    store, started = MemoryStore(), {}
    for run_id in "hung", "busy", "last":
        await orphan(store, run_id)
    agent = agent_with(define_tool(id="work", execute=work, idempotent=True))
    serve(nursery, store, agent, *["work"] * 10, concurrency=1)
    await trio.sleep(700)
    assert started == {"hung": 0, "busy": 120, "last": 620}


async def test_a_memory_store_does_not_visit_sleepers_to_find_work():
    class Watched(float):
        """A time that counts how often it is compared."""

        def __lt__(self, other):
            visits.append(self)
            return float(self) < other

        def __le__(self, other):
            visits.append(self)
            return float(self) <= other

    store, visits = MemoryStore(), []
    for n in range(2000):
        await store.commit(Commit(str(n), "o", 0, [b"{}"], "waiting", wake_at=Watched(n)))
    visits.clear()
    assert [each.id for each in await store.list(due_by=1.5)] == ["1", "0"]
    assert 0 < len(visits) < 30


async def test_a_store_written_for_0_1_keeps_its_runs_and_says_what_it_lacks():
    class Old(Store):
        lease, timeout = 30, 10

        def __init__(self):
            self.journals = {}

        async def commit(self, commit):
            self.journals.setdefault(commit.run_id, []).extend(commit.entries)

        async def read(self, run_id, start=0):
            return StoredJournal(run_id, self.journals[run_id][start:], False)

        async def list(self, *, status=None, orphaned=None):
            return []

    store, agent = Old(), waiting_agent([])
    run = await agent.run("x" * 50_000, client=calling("listen"), store=store)
    assert await store.load(run.id) == run
    with pytest.raises(StoreError, match=r"Old has no post method.*0\.1"):
        await store.deliver(run.id, "ticket")
    with pytest.raises(StoreError, match=r"Old cannot list runs with due_by=.*0\.1"):
        await recover_runs(store, agent, client=calling())


async def test_a_run_whose_undo_crashes_its_process_is_not_due_for_ever(virtual_clock):
    async def crash(input, result, context):
        crashes.append(now())
        store.down = True
        process.cancel()

    @tool(durable=True)
    async def listen(context: ToolContext):
        await context.call(hold, {})
        await context.wait_for("ticket")

    store, crashes, agent = Unreliable(), [], agent_with(listen)
    hold = define_tool(id="hold", execute=lambda input: "held", undo=crash)
    await agent.run("go", client=calling("listen"), store=store, run_id="r")
    await store.cancel("r", "changed my mind")
    for _ in range(6):
        with trio.move_on_after(1000) as process:
            await recover_runs(store, agent, client=calling())
        store.down = False
        await trio.sleep(60)
    run = await store.load("r")
    assert (run.status, run.stop_reason, len(crashes)) == ("cancelled", "changed my mind", 3)
    assert "orphaned 3 times" in run.error


async def test_an_approval_that_nobody_gives_expires_on_time(nursery, virtual_clock):
    store, ran = MemoryStore(), []
    agent = agent_with(counted("pay", ran, require_approval=True), pause_timeout=DAY)
    paused = await agent.run("go", client=calling("pay"), store=store)
    serve(nursery, store, agent, "pay")
    await trio.sleep(2 * DAY)
    run = await store.load(paused.id)
    assert (run.status, ran, results(run)[0][0]) == ("completed", [], "rejected")
    assert 0 <= run.ended_at - paused.wake_at < 1
