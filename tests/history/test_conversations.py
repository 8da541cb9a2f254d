"""The strategies where they meet handoffs, deleted runs, forks, new budgets and pinned results."""

import json
import re
import sys

import attrs
import pytest

from trio_agent import (
    ContextWindowError,
    Handoff,
    Message,
    ToolCall,
    clear_tool_results,
    combine_strategies,
    create_agent,
    summarize_history,
    tool,
    trim_history,
)
from trio_agent._core.history import sendable, size_of
from trio_agent._history.cuts import _checksum
from trio_agent._history.window import CLEARED
from trio_agent.stores import MemoryStore
from trio_agent.testing import ScriptedClient

from .test_strategies import each_strategy, fetch


def facts_in(*messages):
    return {int(n) for message in messages for n in re.findall(r"F(\d+)", message.text)}


class Chat:
    """A stored conversation with a model that always replies alike, and summarises exactly."""

    def __init__(self):
        self.store, self.client = MemoryStore(), ScriptedClient(self.reply, repeat=True)
        self.said, self.summaries = 0, []

    def reply(self, request):
        first, last = request.messages[0], request.messages[-1]
        if first.text.startswith("Notes so far"):
            self.summaries.append(facts_in(Message("user", first.text.partition("Transcript")[2])))
            return " ".join(f"F{n}" for n in sorted(facts_in(first))) or "nothing"
        if last.text.startswith("transfer_to"):
            return ToolCall(f"h{len(self.client.requests)}", last.text)
        return "Noted."

    async def say(self, agent, text, **options):
        return await agent.run(
            text, client=self.client, store=self.store, conversation="c", **options
        )

    async def tell(self, agent, count, **options):
        for number in range(self.said, self.said + count):
            run = await self.say(agent, f"F{number} " + "x" * 800, run_id=f"r{number}", **options)
        self.said += count
        return run

    @property
    def known(self):
        return facts_in(*self.client.requests[-1].messages)


def agent_with(strategy, id="desk", **options):
    return create_agent(id=id, shape_history=strategy, **options)


@pytest.mark.parametrize("small", [trim_history(1000), summarize_history(1000)])
async def test_one_agents_small_budget_takes_nothing_from_another(small):
    chat, desk = Chat(), agent_with(summarize_history(100_000), handoffs=[agent_with(small, "b")])
    await chat.tell(desk, 30)
    await chat.say(desk, "transfer_to_b")
    assert len(chat.client.requests[-1].messages) < 15
    run = await chat.say(desk, "And now?")
    assert chat.client.requests[-1].messages == run.messages[:-1]


async def test_agents_with_the_same_budget_summarise_each_message_once_between_them():
    strategy, chat = summarize_history(4000), Chat()
    desk = agent_with(strategy, handoffs=[agent_with(strategy, "b")])
    for _ in range(6):
        await chat.tell(desk, 15)
        await chat.say(desk, "transfer_to_b")
        assert chat.known == set(range(chat.said))
    assert sum(map(len, chat.summaries)) == len(set().union(*chat.summaries)) > 60


async def test_a_filtered_agent_neither_sees_hidden_facts_nor_loses_them_for_others():
    def even_only(messages):
        return [each for each in messages if not any(n % 2 for n in facts_in(each))]

    strategy, chat = summarize_history(2000), Chat()
    other = agent_with(strategy, "b")
    desk = agent_with(strategy, handoffs=[Handoff(other, filter_history=even_only)])
    for _ in range(2):
        await chat.tell(desk, 30)
        await chat.say(desk, "transfer_to_b")
        assert chat.known == set(range(0, chat.said, 2))
        for agent in (desk, other):
            await chat.say(agent, "And now?")
            assert chat.known == set(range(chat.said))


async def test_expiring_old_runs_loses_no_fact_and_repeats_no_summary():
    chat, agent = Chat(), agent_with(summarize_history(4000))
    await chat.tell(agent, 40)
    for number in range(40):
        await chat.store.delete(f"r{number}")
        await chat.tell(agent, 1)
        assert chat.known == set(range(chat.said))
    assert sum(map(len, chat.summaries)) == len(set().union(*chat.summaries))


@pytest.mark.parametrize("count", [1, 3, 12])
@pytest.mark.parametrize("first", [0, 12, 16, 17, 18, 19])
async def test_deleting_any_runs_loses_no_fact_of_the_others(first, count):
    chat, agent = Chat(), agent_with(summarize_history(2000))
    await chat.tell(agent, 24)
    deleted, before = set(range(first, min(first + count, 24))), len(chat.summaries)
    for number in deleted:
        await chat.store.delete(f"r{number}")
    await chat.tell(agent, 1)
    assert chat.known >= set(range(25)) - deleted
    assert count > 3 or len(chat.summaries) <= before + 1


@pytest.mark.parametrize(
    "budgets",
    [
        (trim_history(1000), trim_history(100_000)),
        (trim_history(1000), summarize_history(4000)),
        (summarize_history(4000), trim_history(1000), summarize_history(4000)),
        (summarize_history(8000), summarize_history(800), summarize_history(100_000)),
    ],
)
async def test_new_settings_bring_back_whatever_no_summary_covers(budgets):
    chat = Chat()
    for strategy in budgets:
        await chat.tell(agent_with(strategy), 45)
    assert chat.known == set(range(chat.said))
    assert sum(map(len, chat.summaries)) <= len(set().union(*chat.summaries)) + 1


async def test_a_fork_keeps_the_summary_of_its_conversation():
    chat, agent = Chat(), agent_with(summarize_history(2000))
    run = await chat.tell(agent, 31)
    sent, summaries = chat.client.requests[-1].messages, len(chat.summaries)
    await agent.continue_run(await agent.fork(run, step=0), client=chat.client)
    assert (chat.client.requests[-1].messages, len(chat.summaries)) == (sent, summaries)


@pytest.mark.parametrize("expired", [False, True])
async def test_a_cut_that_the_first_release_stored_keeps_its_summary(expired):
    def old_hook(view):
        anchor = [8, _checksum(view.messages[7])]
        cut = {"start": 6, "pinned": [0], "summary": "F99", "anchor": anchor}
        view.remember("trio_agent.window", cut)
        return view.messages

    chat = Chat()
    await chat.tell(agent_with(None), 4)
    await chat.tell(agent_with(old_hook), 1)
    for number in range(2 * expired):
        await chat.store.delete(f"r{number}")
    for _ in range(2):
        await chat.tell(agent_with(summarize_history(4000)), 1)
    assert chat.known == {2 if expired else 0, 3, 4, 5, 6, 99}
    assert not chat.summaries


@tool(pinned=True)
async def rules():
    return "rule " * 600


@each_strategy
@pytest.mark.parametrize("first", ["go", "long " * 2000], ids=["short", "long"])
async def test_a_pinned_result_stays_whole_with_its_call(strategy, first):
    calls = [ToolCall("big", "fetch", {"size": 40_000}), ToolCall("pin", "rules")]
    later = [ToolCall(f"c{n}", "fetch", {"size": 1500}) for n in range(30)]
    script = iter([calls, ContextWindowError("too long"), "read", *later, "done"])

    def reply(request):
        if isinstance(step := next(script) if request.tools else "notes", Exception):
            raise step
        return step

    client, store = ScriptedClient(reply, repeat=True), MemoryStore()
    agent = agent_with(strategy, tools=[fetch, rules], max_steps=50)
    for text in (first, "more"):
        await agent.run(text, client=client, store=store, conversation="c")
    sent = [request.messages for request in client.requests if request.tools][1:]
    for messages in sent:
        assert list(messages) == sendable(messages)
        assert messages[0].role == "user"
        assert [each.text for each in messages if each.tool_call_id == "pin"] == ["rule " * 600]
    assert [each.text for each in sent[-1] if each.tool_call_id == "big"] == [CLEARED]
    assert strategy == clear_tool_results(4000) or sum(map(size_of, sent[-1])) <= 16_000


def fetcher(request):
    if not request.tools:
        return "notes"
    last = request.messages[-1]
    return "ok" if last.role == "tool" else ToolCall(f"c{last.text}", "fetch", {"size": 1000})


@pytest.mark.parametrize(
    ("how", "make"),
    [("trimmed", trim_history), ("summarized", summarize_history), ("cleared", clear_tool_results)],
)
async def test_each_cut_is_announced_once_with_the_number_of_its_messages(how, make):
    events, store, client = [], MemoryStore(), ScriptedClient(fetcher, repeat=True)
    agent = agent_with(make(2000), tools=[fetch])
    for number in range(30):
        run = await agent.run(
            str(number), client=client, store=store, conversation="c", on_event=events.append
        )
    cuts = [event for event in events if event.type == "history.shortened"]
    whole = {each.id for each in client.requests[-1].messages if each.text != CLEARED}
    assert {cut.how for cut in cuts} == {how}
    assert sum(cut.count for cut in cuts) == sum(m.id not in whole for m in run.messages[:-1]) > 15


@each_strategy
async def test_a_stored_request_is_exact_and_does_not_grow_with_the_conversation(strategy):
    store, client = MemoryStore(), ScriptedClient(fetcher, repeat=True)
    agent = agent_with(strategy, tools=[fetch, rules])
    first = ScriptedClient(ToolCall("pin", "rules"), "ok")
    await agent.run("first " * 500, client=first, store=store, conversation="c")
    for number in range(60):
        run = await agent.run(str(number), client=client, store=store, conversation="c")
    run = await store.load(run.id)
    assert run.steps[-1].request.messages == client.requests[-1].messages
    entries = [json.loads(entry) for entry in (await store.read(run.id)).entries]
    assert sum(len(json.dumps(e["request"])) for e in entries if e["type"] == "replied") < 1500


async def test_the_work_of_a_run_does_not_depend_on_how_much_is_left_out():
    strategy = combine_strategies(clear_tool_results(500), summarize_history(1000))
    work = []

    def count(*_):
        work[-1] += 1

    async def hook(view):
        work.append(0)
        sys.setprofile(count)
        try:
            return await strategy(view)
        finally:
            sys.setprofile(None)

    agent, costs = agent_with(strategy), []
    for length in (100, 5000):
        chat, history = Chat(), [Message("user", "q" * 50), Message("assistant", "a")] * length
        await chat.say(agent, "hello", history=history)
        work.clear()
        await chat.tell(attrs.evolve(agent, shape_history=hook), 12)
        costs.append(sum(work))
    assert 0 < costs[1] < 1.3 * costs[0]
