import functools

import pytest
import trio

from trio_agent import StoreError, define_tool
from trio_agent.stores import MemoryStore, recover_runs

from .scenes import agent_with, calling, counted, orphan, results, until


def recovery(store, execute, **options):
    agent = agent_with(define_tool(id="work", execute=execute, idempotent=True))
    return functools.partial(recover_runs, store, agent, client=calling("work"), **options)


async def statuses(store):
    return {each.id: each.status for each in await store.list()}


async def test_racing_recoveries_continue_each_orphan_once(opener, caplog):
    ran = []

    async def work(input, context):
        ran.append((context.run_id, context.deps))

    async def all_completed():
        return set((await statuses(store)).values()) == {"completed"}

    async with opener() as store, trio.open_nursery() as nursery:
        for run_id in "abcde":
            await orphan(store, run_id)
        for _ in range(3):
            await nursery.start(recovery(store, work, deps="pool", interval=0.01))
        await until(all_completed)
        nursery.cancel_scope.cancel()
    assert sorted(ran) == [(run_id, "pool") for run_id in "abcde"]
    assert caplog.records == []


async def test_recovery_is_bounded_and_takes_the_oldest_first(nursery, autojump_clock):
    store, started = MemoryStore(), {}

    async def work(input, context):
        started[context.run_id] = trio.current_time()
        await trio.sleep(100)

    for run_id in "abcde":
        await orphan(store, run_id)
    await nursery.start(recovery(store, work, concurrency=2))
    await trio.sleep(1000)
    assert started == {"a": 0, "b": 0, "c": 100, "d": 100, "e": 200}


async def test_recovery_outlives_a_failing_run_and_leaves_other_agents_runs(
    nursery, autojump_clock, caplog
):
    async def work(input, context):
        return 1 / context.deps

    async def options(summary):
        return {"deps": summary.metadata["divisor"]}

    store = MemoryStore()
    await orphan(store, "bad", metadata={"divisor": 0})
    await orphan(store, "theirs", agent_id="other")
    await nursery.start(recovery(store, work, options=options))
    await trio.sleep(5)
    await orphan(store, "good", metadata={"divisor": 4})
    await trio.sleep(1000)
    assert await statuses(store) == {"bad": "failed", "theirs": "running", "good": "completed"}
    assert results(await store.load("good")) == [("completed", 0.25)]
    assert [record.getMessage() for record in caplog.records] == ["could not recover run 'bad'"]


async def test_a_run_that_cannot_be_continued_is_tried_less_and_less_often(nursery, autojump_clock):
    store, tries = MemoryStore(), []

    def options(summary):
        tries.append(trio.current_time())
        raise KeyError("tenant")

    await orphan(store, "r")
    await nursery.start(recovery(store, print, options=options, interval=1))
    await trio.sleep(200)
    assert tries == [0, 2, 6, 14, 30, 62, 126, 190]


async def test_recovery_outlives_a_failing_store(nursery, autojump_clock):
    class Flaky(MemoryStore):
        async def list(self, **filters):
            if trio.current_time() < 25:
                raise StoreError("down")
            return await super().list(**filters)

    store = Flaky()
    await orphan(store, "r")
    await nursery.start(recovery(store, lambda input: "ok"))
    await trio.sleep(35)
    assert await statuses(store) == {"r": "completed"}


async def test_recovery_does_not_revive_a_run_that_was_cancelled_since_it_was_listed(
    nursery, autojump_clock
):
    async def cancel_elsewhere(summary):
        agent = agent_with(counted("work", [], trio.sleep_forever, idempotent=True))
        with trio.move_on_after(1):
            await agent.continue_run(summary.id, client=calling("work"), store=store)
        return {}

    store = MemoryStore()
    await orphan(store, "r")
    await nursery.start(recovery(store, lambda input: "ok", options=cancel_elsewhere))
    await trio.sleep(100)
    assert await statuses(store) == {"r": "cancelled"}


async def test_runs_in_hand_when_recovery_is_cancelled_are_recovered_again(nursery, virtual_clock):
    store, ran = MemoryStore(), []
    agent = agent_with(
        counted("work", ran, idempotent=True),
        counted("slow", ran, functools.partial(trio.sleep, 5), idempotent=True),
        counted("pay", ran, functools.partial(trio.sleep, 5)),
    )

    def options(summary):
        return {"client": calling("work", summary.id)}

    recover = functools.partial(recover_runs, store, agent, client=calling(), options=options)
    await orphan(store, "slow")
    await orphan(store, "pay")
    with trio.move_on_after(1):
        await recover()
    assert await statuses(store) == {"slow": "running", "pay": "running"}
    await nursery.start(recover)
    await trio.sleep(100)
    assert await statuses(store) == {"slow": "completed", "pay": "waiting_for_human"}
    assert sorted(ran) == ["0.0", "0.0", "1.0", "1.0", "1.0"]  # only `slow` ran twice


async def test_a_recovered_run_that_its_next_owner_cancels_stays_cancelled(nursery, autojump_clock):
    store, events = MemoryStore(), []
    agent = agent_with(
        counted("work", [], idempotent=True),
        counted("pay", [], trio.sleep_forever, require_approval=True),
    )
    client = calling("work", "pay")
    await orphan(store, "r")
    with trio.move_on_after(1):
        await recover_runs(
            store, agent, client=client, options=lambda _: {"on_event": events.append}
        )
    with trio.move_on_after(1):
        await agent.continue_run(events[-1].run, client=client, approvals=["1.0"])
    assert await statuses(store) == {"r": "cancelled"}


@pytest.mark.parametrize(
    ("agents", "options", "named"),
    [
        ([], {}, "empty"),
        (["agent"], {}, "create_agent"),
        ([agent_with(), agent_with()], {}, "two of the agents"),
        (agent_with(), {"concurrency": 0}, "concurrency"),
        (agent_with(), {"interval": 0}, "interval"),
    ],
)
async def test_a_bad_argument_is_refused_at_once(agents, options, named):
    with pytest.raises((TypeError, ValueError), match=named):
        await recover_runs(MemoryStore(), agents, client=calling(), **options)
