import functools

import pytest
import trio

from trio_agent import StoreError
from trio_agent.stores import MemoryStore, follow_run

from .scenes import agent_with, append, calling, counted, orphan, until


async def start(nursery, store, *turns, **options):
    """Start run `r`, whose calls take a second each."""
    agent = agent_with(
        counted("slow", [], functools.partial(trio.sleep, 1)),
        counted("gated", [], require_approval=True),
        max_steps=100,
    )
    client = calling(*turns)

    async def run():
        await agent.run("go", client=client, store=store, run_id="r", **options)

    nursery.start_soon(run)
    await until(lambda: store.read("r"))
    return lambda: agent.continue_run("r", client=client, store=store, approvals=["0.0"])


async def test_a_follower_gets_each_entry_and_message_once_and_reads_each_entry_once(
    nursery, autojump_clock
):
    class Counting(MemoryStore):
        entries_read = 0

        async def read(self, run_id, start=0):
            stored = await super().read(run_id, start)
            self.entries_read += len(stored.entries) if stored else 0
            return stored

    store = Counting()
    earlier = await agent_with().run("before", client=calling())
    await start(nursery, store, *["slow"] * 31, history=earlier.messages)
    store.entries_read = 0
    updates = [update async for update in follow_run(store, "r")]
    assert store.entries_read == updates[-1].position
    assert [e for each in updates for e in each.entries] == (await store.read("r")).entries
    assert tuple(m for each in updates for m in each.messages) == updates[-1].run.messages
    assert [len(each.run.steps) for each in updates] == list(range(1, 32))
    assert updates[-1].run == await store.load("r")


async def test_a_follower_can_start_where_another_stopped(nursery, autojump_clock):
    store = MemoryStore()
    await agent_with().run("before", client=calling(), store=store, conversation="c")
    await start(nursery, store, "slow", "slow", conversation="c")
    first = await anext(follow_run(store, "r"))
    await trio.sleep(10)
    [rest] = [update async for update in follow_run(store, "r", start=first.position)]
    assert [m.text for m in first.messages + rest.messages] == ["go", "", "slow ran", "done"]
    assert rest.run.messages[0].text == "before"
    [nothing] = [update async for update in follow_run(store, "r", start=rest.position)]
    assert (nothing.entries, nothing.messages, nothing.status) == ([], (), "completed")


async def test_following_ends_at_a_pause_unless_asked_to_go_past(nursery, autojump_clock):
    store = MemoryStore()
    approve = await start(nursery, store, "gated")
    assert [each.status async for each in follow_run(store, "r")][-1] == "waiting_for_human"
    updates = follow_run(store, "r", past_pauses=True)
    await anext(updates)
    with trio.move_on_after(60) as waiting:
        await anext(updates)
    await approve()
    assert waiting.cancelled_caught
    assert [each.status async for each in updates] == ["completed"]


async def test_a_follower_is_told_once_that_the_run_is_orphaned(autojump_clock):
    store = MemoryStore()
    await orphan(store, "r")
    updates = follow_run(store, "r")
    assert (await anext(updates)).orphaned
    with pytest.raises(trio.TooSlowError), trio.fail_after(60):
        await anext(updates)


async def test_a_missing_deleted_shorter_or_damaged_run_is_an_error(autojump_clock):
    store = MemoryStore()
    with pytest.raises(LookupError, match="no run 'r'"):
        await anext(follow_run(store, "r"))
    await orphan(store, "r")
    with pytest.raises(ValueError, match="start is 99"):
        await anext(follow_run(store, "r", start=99))
    updates = follow_run(store, "r")
    await store.commit(append("r", (await anext(updates)).position, claim=True))
    with pytest.raises(StoreError, match="damaged"):
        await anext(updates)
    await store.delete("r")
    with pytest.raises(LookupError, match="deleted"):
        await anext(updates)
