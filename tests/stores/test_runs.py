"""Pausing, saving and conversations, in every store."""

import pytest
import trio

from trio_agent import RunConflictError, ToolCall, define_tool
from trio_agent.stores import Commit, MemoryStore, follow_run, open_store
from trio_agent.testing import ScriptedClient

from .scenes import agent_with, calling, counted, results


@pytest.fixture
async def store(opener):
    async with opener() as store:
        yield store


def texts(messages):
    return [message.text for message in messages]


async def test_one_stored_pause_lists_all_three_calls(store):
    ran, client = [], calling("pay pay pay")
    agent = agent_with(counted("pay", ran, require_approval=True))
    await agent.run("go", client=client, store=store, metadata={"team": "a"})
    [summary] = await store.list(status="waiting_for_human", metadata={"team": "a"})
    waiting = [each.call.id for each in (await store.load(summary.id)).pause.pending_tool_calls]
    assert (waiting, ran) == (["0.0", "0.1", "0.2"], [])
    run = await agent.continue_run(summary.id, client=client, store=store, approvals=waiting)
    assert (run.output, ran) == ("done", waiting)


async def test_rejecting_a_gated_call_does_not_run_the_free_one_again(store):
    ran, client = [], calling("gated free")
    agent = agent_with(counted("gated", ran, require_approval=True), counted("free", ran))
    run = await agent.run("go", client=client, store=store)
    run = await agent.continue_run(run.id, client=client, store=store, rejections={"0.0": "no"})
    assert results(run) == [("rejected", None), ("completed", "free ran")]
    assert ran == ["0.1"]


async def test_a_call_is_committed_as_started_before_its_tool_runs(store):
    async def look(input):
        return b"call_started" in (await store.read("r")).entries[-1]

    agent = agent_with(define_tool(id="look", execute=look))
    run = await agent.run("go", client=calling("look"), store=store, run_id="r")
    assert results(run) == [("completed", True)]


async def test_a_nul_is_the_same_after_a_save_and_a_load(store):
    text = "a\0b"
    agent = agent_with(define_tool(id="echo", execute=lambda input: text))
    client = ScriptedClient([ToolCall("c", "echo", "{}")], text)
    names = {"run_id": text, "conversation": text, "metadata": {text: text}, "state": text}
    run = await agent.run(text, client=client, store=store, **names)
    loaded = await store.load(text)
    assert loaded == run
    assert texts(loaded.messages) == [text, "", text, text]


async def test_a_run_id_is_used_once(store):
    first = await agent_with().run("go", client=calling(), store=store, run_id="r")
    with pytest.raises(RunConflictError, match="exists already"):
        await agent_with().run("again", client=ScriptedClient(), store=store, run_id="r")
    assert await store.load("r") == first


async def test_deleting_a_run_stops_its_owner(store):
    ran = []
    agent = agent_with(counted("delete", ran, lambda: store.delete("r")))
    with pytest.raises(RunConflictError):
        await agent.run("go", client=calling("delete", "delete"), store=store, run_id="r")
    assert (ran, await store.load("r")) == (["0.0"], None)


async def test_a_conversation_goes_on_from_its_history_and_stores_it_once(store):
    client, runs = ScriptedClient("A1", "A2", "A3"), []
    for question in "Q1", "Q2", "Q3":
        runs.append(await agent_with().run(question, client=client, store=store, conversation="c"))
    assert texts(client.requests[-1].messages) == ["Q1", "A1", "Q2", "A2", "Q3"]
    assert texts((await store.load(runs[1].id)).messages) == ["Q1", "A1", "Q2", "A2"]
    stored = b"".join(e for run in await store.read_conversation("c") for e in run.entries)
    assert (stored.count(b"Q1"), stored.count(b"A1")) == (1, 1)


async def test_two_runs_cannot_interleave_in_a_conversation(store):
    async def interrupt():
        with pytest.raises(RunConflictError, match="conversation 'c'"):
            await agent.run("me too", client=ScriptedClient(), store=store, conversation="c")

    agent = agent_with(counted("slow", [], interrupt))
    run = await agent.run("go", client=calling("slow"), store=store, conversation="c")
    assert results(run) == [("completed", "slow ran")]
    assert len(await store.list()) == 1


@pytest.mark.parametrize("source", ["run", "store.load", "agent.load", "follow_run"])
async def test_a_stored_run_goes_on_in_its_store_without_being_told_to(store, source):
    ran, client = [], calling("pay")
    agent = agent_with(counted("pay", ran, require_approval=True))
    run = await agent.run("go", client=client, store=store)
    copies = {
        "run": run,
        "store.load": await store.load(run.id),
        "agent.load": await agent.load(run.id, store=store),
        "follow_run": (await anext(follow_run(store, run.id))).run,
    }
    await agent.continue_run(copies[source], client=client, approvals=["0.0"])
    assert await store.list(status="waiting_for_human") == []
    for copy in run.id, *copies.values():
        with pytest.raises(RunConflictError):
            await agent.continue_run(copy, client=client, store=store, approvals=["0.0"])
    assert ran == ["0.0"]


async def test_a_url_or_an_unopened_store_is_refused_by_name():
    for wrong in "sqlite:///runs.db", open_store("sqlite:///runs.db"):
        with pytest.raises(TypeError, match="async with open_store"):
            await agent_with().run("go", client=ScriptedClient(), store=wrong)
        with pytest.raises(TypeError, match="async with open_store"):
            await agent_with().continue_run("r", client=ScriptedClient(), store=wrong)


async def test_a_paused_run_that_a_new_message_follows_no_longer_waits(store):
    ran = []
    agent = agent_with(counted("pay", ran, require_approval=True))
    await agent.run("go", client=calling("pay"), store=store, conversation="c", run_id="r")
    await agent.run("never mind", client=ScriptedClient("ok"), store=store, conversation="c")
    assert [summary.status for summary in await store.list()] == ["completed", "stopped"]
    earlier = await store.load("r")
    assert (earlier.stop_reason, earlier.pause) == ("superseded", None)
    with pytest.raises(RunConflictError, match="conversation"):
        await agent.continue_run("r", client=ScriptedClient(), store=store, approvals=["0.0"])
    assert ran == []


async def test_an_orphan_that_a_new_message_follows_is_no_longer_one():
    source, store, agent = MemoryStore(), MemoryStore(lease=1e-9), agent_with()
    await agent.run("go", client=ScriptedClient("A"), store=source, conversation="c", run_id="r")
    began = (await source.read("r")).entries[:2]
    await store.commit(Commit("r", "killed", 0, began, "running", agent.id, conversation="c"))
    store.lease = 30
    assert [summary.id for summary in await store.list(orphaned=True)] == ["r"]
    await agent.run("again", client=ScriptedClient("ok"), store=store, conversation="c")
    assert [summary.status for summary in await store.list()] == ["completed", "stopped"]


async def test_a_message_given_to_a_paused_run_waits_for_the_decision(store):
    ran, client = [], ScriptedClient([ToolCall("c", "pay")], "ok")
    agent = agent_with(counted("pay", ran, require_approval=True))
    run = await agent.run("go", client=client, store=store, conversation="c")
    run = await agent.continue_run(run, client=client, store=store, human_input="any news?")
    assert (run.status, len(client.requests)) == ("waiting_for_human", 1)
    await agent.continue_run(run.id, client=client, store=store, approvals=["c"])
    assert texts(client.requests[-1].messages)[-2:] == ["pay ran", "any news?"]


async def test_a_new_message_closes_a_cancelled_call_and_retires_its_run(store):
    async def cancel():
        scope.cancel()
        await trio.sleep_forever()

    agent, client = agent_with(counted("slow", [], cancel)), ScriptedClient("ok")
    with trio.CancelScope() as scope:
        await agent.run("go", client=calling("slow"), store=store, conversation="c", run_id="r")
    await agent.run("never mind", client=client, store=store, conversation="c")
    _, _, result, question = client.requests[0].messages
    assert (result.tool_call_id, result.is_error, question.text) == ("0.0", True, "never mind")
    assert "interrupted" in result.text.lower()
    with pytest.raises(RunConflictError, match="conversation"):
        await agent.continue_run("r", client=client, store=store, reruns=["0.0"])
