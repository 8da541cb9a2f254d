"""What runs have in common is stored once, read once, and deleted with the last of them."""

import functools
import json
import os
import random
import tracemalloc

import pytest
import trio
from hypothesis import given, settings, strategies as st

from trio_agent import Image, Run, StoreError, ToolCall, define_tool
from trio_agent._core import blobs, conversations
from trio_agent._core.jsontext import encode
from trio_agent.stores import MemoryStore, follow_run, open_store
from trio_agent.testing import ScriptedClient

from .scenes import agent_with, append, calling, connect

TABLES = "runs", "journal", "labels", "deliveries", "blobs", "blob_uses"


def saying_ok():
    return ScriptedClient("ok", repeat=True)


def row_counts(url):
    with connect(url) as connection:
        count = "SELECT count(*) FROM trio_agent_{}".format
        return {name: connection.execute(count(name)).fetchall()[0][0] for name in TABLES}


def stored_bytes(url):
    """The bytes of all entries and blobs, and 200 for each row that ties the two together."""
    with connect(url) as connection:
        [(size,)] = connection.execute(
            """SELECT (SELECT sum(length(entries)) FROM trio_agent_journal)
                + (SELECT coalesce(sum(length(data)), 0) FROM trio_agent_blobs)
                + (SELECT 200 * count(*) FROM trio_agent_blob_uses)"""
        ).fetchall()
    return size


def noise(size):
    return os.urandom(size // 2).hex()


async def test_images_that_are_passed_on_as_history_are_stored_once(url):
    agent, client, history = agent_with(), saying_ok(), ()
    async with open_store(url) as store:
        for _ in range(30):
            image = Image(os.urandom(200_000), "image/png")
            run = await agent.run(["see", image], client=client, store=store, history=history)
            history = run.messages
        assert stored_bytes(url) < 8_500_000  # they take 8 MB as base64
        for summary in (await store.list())[1:]:
            await store.delete(summary.id)
        assert (await store.load(run.id)).messages == history


async def test_a_long_history_of_short_messages_is_mostly_shared(url):
    agent, client, history = agent_with(), saying_ok(), ()
    async with open_store(url) as store:
        for _ in range(100):
            run = await agent.run(noise(1000), client=client, store=store, history=history)
            history = run.messages
    assert stored_bytes(url) < 1_500_000  # separate copies would take 7 MB


async def test_tools_and_instructions_are_stored_once_for_all_runs(url):
    tools = [define_tool(id=f"t{n}", description=noise(5000), execute=print) for n in range(100)]
    agent, client = agent_with(*tools, instructions=noise(50_000)), saying_ok()
    async with open_store(url) as store:
        for n in range(20):
            run = await agent.run(str(n), client=client, store=store)
        request = (await store.load(run.id)).steps[0].request
    assert [each.description for each in request.tools] == [each.description for each in tools]
    assert request.instructions == agent.instructions
    assert stored_bytes(url) < 620_000


async def test_state_that_a_conversation_keeps_is_mostly_shared(url):
    async def add(input, context):
        context.update_state(lambda state: {"notes": [*state["notes"], noise(500)]})

    agent = agent_with(define_tool(id="add", execute=add))
    first = {"state": {"notes": [noise(500) for _ in range(1000)]}}
    async with open_store(url) as store:
        for n in range(20):
            client = ScriptedClient(ToolCall(str(n), "add"), "ok")
            options = {"keep_state": True} if n else first
            run = await agent.run("go", client=client, store=store, conversation="c", **options)
    assert len(run.state["notes"]) == 1020
    assert stored_bytes(url) < 2_000_000  # separate copies would take 10 MB


@pytest.mark.parametrize("by_hand", [False, True])
async def test_deleting_a_run_removes_all_that_only_it_held(url, by_hand):
    async def delete(run_id):
        if not by_hand:
            await store.delete(run_id)
            return
        with connect(url) as connection:
            connection.execute(f"DELETE FROM trio_agent_runs WHERE id = '{run_id}'")

    agent = agent_with(define_tool(id="sign", execute=False), instructions=noise(9000))
    async with open_store(url) as store:
        start = functools.partial(agent.run, client=calling("sign"), store=store, metadata={"k": 1})
        kept = await start(noise(9000), run_id="kept")
        before = row_counts(url)
        await start(noise(9000), run_id="gone")
        await store.deliver("gone", "name", noise(9000))
        await delete("gone")
        assert row_counts(url) == before
        assert (await store.load("kept")).to_json(requests=True) == kept.to_json(requests=True)
        await delete("kept")
        assert set(row_counts(url).values()) == {0}


async def test_a_memory_store_frees_what_only_a_deleted_run_held():
    store = MemoryStore()
    tracemalloc.start()
    try:
        for _ in range(10):
            await store.commit(append("r", 0, encode({"type": "state", "state": noise(1 << 20)})))
            await store.delete("r")
        assert tracemalloc.get_traced_memory()[0] < 1 << 20
    finally:
        tracemalloc.stop()


async def test_a_shared_value_survives_deletions_that_race_with_new_uses(url):
    entry = encode({"type": "state", "state": noise(9000)})

    async def churn(run_id):
        async with open_store(url) as store:
            for _ in range(25):
                await store.commit(append(run_id, 0, entry))
                assert (await store.read(run_id)).whole_entries() == [entry]
                await store.delete(run_id)

    async with trio.open_nursery() as nursery:
        for run_id in "abc":
            nursery.start_soon(churn, run_id)
    assert set(row_counts(url).values()) == {0}


async def test_a_missing_shared_value_is_reported_as_damage(tmp_path):
    async with open_store(url := f"sqlite:///{tmp_path}/runs.db") as store:
        await agent_with().run(noise(9000), client=saying_ok(), store=store, run_id="r")
        with connect(url) as connection:
            connection.execute("DELETE FROM trio_agent_blobs")
        with pytest.raises(StoreError, match=r"'r'.*damaged.*missing"):
            await store.load("r")


async def test_a_follower_gets_whole_entries_and_a_copy_can_be_continued(opener):
    agent, text = agent_with(define_tool(id="sign", execute=False)), noise(9000)
    async with opener() as store:
        run = await agent.run(text, client=calling("sign"), store=store)
        [update] = [each async for each in follow_run(store, run.id)]
        journal = json.loads(run.to_json(requests=True))["journal"]
        assert [json.loads(entry) for entry in update.entries] == journal
        assert all(json.loads(entry)["type"] for entry in (await store.read(run.id)).entries)
        run = await agent.continue_run(
            Run.from_json(run.to_json()), client=calling("sign"), store=store, rejections=["0.0"]
        )
    assert run.output == "done"


LOOKALIKE = '\t{"blob":"' + "0" * 64 + '"}\t'
TEXTS = st.sampled_from(["", "%b é\0", LOOKALIKE, "x" * 700, '"\\%' * 3000, "é" * 3000])
VALUES = st.recursive(
    st.none() | st.integers(0, 9) | TEXTS | st.just({"blob": "0" * 64}),
    lambda inner: st.lists(inner) | st.dictionaries(TEXTS | st.just("tools"), inner),
    max_leaves=30,
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(VALUES, st.sampled_from(["state", "result", "request", "progress"]))
def test_packing_an_entry_gives_json_that_unpacks_to_the_same_bytes(value, name):
    entry = {"type": "any", name: value, "max_chars": 10}
    entries = [encode(entry), encode({"type": "within", "entry": entry})]
    packed = blobs.pack(entries)
    assert [json.loads(each)["type"] for each in packed.entries] == ["any", "within"]
    assert [blobs.unpack(each, packed.blobs) for each in packed.entries] == entries


# Conversations


class Metered:
    """Counts the bytes of history that are read. Each one has a cache of its own."""

    def __init__(self, store):
        self.store, self.bytes_read = store, 0

    def __getattr__(self, name):
        return getattr(self.store, name)

    async def read_history(self, conversation, skip=0):
        runs = await self.store.read_history(conversation, skip)
        shared = {name: blob for run in runs for name, blob in run.blobs.items()}
        self.bytes_read += sum(len(each) for run in runs for each in run.entries)
        self.bytes_read += sum(map(len, shared.values()))
        return runs


async def test_a_run_reads_only_what_its_conversation_has_added(opener):
    agent, client, costs = agent_with(), saying_ok(), []
    async with opener() as inner:
        store = Metered(inner)
        for _ in range(40):
            store.bytes_read = 0
            run = await agent.run("hi", client=client, store=store, conversation="c")
            costs.append(store.bytes_read)
    assert len(run.messages) == 80
    assert 0 < costs[-1] < 1.2 * costs[3]


@pytest.mark.parametrize("result", ["é%\t" * 100_000, {"rows": list(range(50_000))}], ids=type)
async def test_a_fresh_process_reads_no_old_requests_progress_or_unshown_results(url, result):
    async def fetch(input, context):
        context.emit_progress(noise(50_000))
        return result

    fetcher = define_tool(id="fetch", execute=fetch, max_result_chars=500)
    agent = agent_with(fetcher, instructions=noise(50_000))
    async with open_store(url) as inner:
        first = await agent.run("go", client=calling("fetch"), store=inner, conversation="c")
        store = Metered(inner)
        second = await agent.run("again", client=saying_ok(), store=store, conversation="c")
        assert await inner.load(first.id) == first
    assert second.messages[:4] == first.messages
    assert [each.id for each in second.messages[:4]] == [each.id for each in first.messages]
    assert 0 < store.bytes_read < 5000


async def test_a_cached_conversation_sees_what_other_processes_add_change_and_delete(opener):
    agent, chance, expected = agent_with(), random.Random(0), []
    async with opener() as inner:
        stores = [Metered(inner), Metered(inner)]
        for step in range(80):
            if expected and chance.random() < 0.35:
                await inner.delete(expected.pop(chance.randrange(len(expected)))[0])
                continue
            run_id = min({f"r{n}" for n in range(80)} - {each for each, _ in expected})
            expected.append((run_id, str(step)))
            options = {"store": chance.choice(stores), "conversation": "c", "run_id": run_id}
            run = await agent.run(str(step), client=saying_ok(), **options)
            assert [each.text for each in run.messages[::2]] == [text for _, text in expected]


async def test_a_loaded_conversation_has_whole_runs_that_can_be_continued(opener):
    agent = agent_with(define_tool(id="sign", execute=False))
    async with opener() as store:
        assert await store.load_conversation("c") == []
        runs = []
        for reply in "one", ToolCall("a", "sign"), "three", ToolCall("b", "sign"):
            client = ScriptedClient(reply)
            run = await agent.run("hi", client=client, store=store, conversation="c")
            runs.append(run.id)
        loaded = await store.load_conversation("c")
        assert [each.id for each in loaded] == runs
        for each in loaded:
            alone = await store.load(each.id)
            assert each.to_json(requests=True) == alone.to_json(requests=True)
            assert (each.messages, each.new_messages) == (alone.messages, alone.messages[-2:])
            assert each.steps[0].request == alone.steps[0].request
        assert loaded[-1].steps[0].request.messages == client.requests[0].messages
        client = ScriptedClient("done")
        run = await agent.continue_run(loaded[-1], client=client, tool_outputs={"b": "signed"})
        assert (run.output, len(run.messages), len(run.new_messages)) == ("done", 11, 4)


async def test_loading_a_conversation_takes_linear_memory():
    async def bytes_per_run(count):
        store = MemoryStore()
        for _ in range(count):
            await agent_with().run("hi", client=saying_ok(), store=store, conversation="c")
        tracemalloc.start()
        try:
            runs = await store.load_conversation("c")
            assert sum(len(run.new_messages) + len(run.steps) for run in runs) == 3 * count
            return tracemalloc.get_traced_memory()[1] / count
        finally:
            tracemalloc.stop()

    assert await bytes_per_run(300) < 1.2 * await bytes_per_run(30)


async def test_a_full_cache_drops_the_conversation_that_was_read_longest_ago(monkeypatch):
    async def bytes_read_to_add_to(name):
        store.bytes_read = 0
        await agent_with().run("x" * 1000, client=saying_ok(), store=store, conversation=name)
        return store.bytes_read

    monkeypatch.setattr(conversations, "_CACHE_BYTES", 30_000)
    store = Metered(MemoryStore())
    for name in "a" * 10 + "b" * 10:
        await bytes_read_to_add_to(name)
    assert 4 * await bytes_read_to_add_to("b") < await bytes_read_to_add_to("a")


async def test_a_store_that_cannot_be_hashed_has_conversations_too():
    class Unhashable(MemoryStore):
        __hash__ = None

    store = Unhashable()
    for _ in range(3):
        run = await agent_with().run("hi", client=saying_ok(), store=store, conversation="c")
    assert len(run.messages) == 6
