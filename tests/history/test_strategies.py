"""The `shape_history` hook and the strategies, with scripted models."""

import gc
import itertools
import sys
import weakref

import attrs
import pytest
import trio
from hypothesis import given, settings, strategies as st

from trio_agent import (
    AgentError,
    ContextWindowError,
    Image,
    Limits,
    Message,
    ModelError,
    ModelResponse,
    Native,
    Run,
    ToolCall,
    Usage,
    clear_tool_results,
    combine_strategies,
    create_agent,
    summarize_history,
    tool,
    trim_history,
)
from trio_agent._core.history import sendable, size_of
from trio_agent._history.window import CLEARED, LEFT_OUT
from trio_agent.stores import MemoryStore
from trio_agent.testing import ScriptedClient

STRATEGIES = {
    "trim": trim_history(4000),
    "clear": clear_tool_results(4000),
    "summarize": summarize_history(4000),
    "combined": combine_strategies(clear_tool_results(2000), summarize_history(4000)),
}
each_strategy = pytest.mark.parametrize("strategy", STRATEGIES.values(), ids=STRATEGIES)
each_dropping = pytest.mark.parametrize(
    "strategy", [STRATEGIES[name] for name in ("trim", "summarize", "combined")]
)


@tool
async def fetch(size: int, fill: str = "x"):
    return "head " + fill * size + " tail"


@tool(require_approval=True)
async def gated():
    return "allowed"


def size(messages):
    return sum(map(size_of, messages))


def thought(number):
    return Native("test", ({"type": "reasoning", "signature": f"sig-{number}"},), {"reasoning": 0})


@attrs.define
class Model:
    """Fetches each turn's sizes and then answers. It refuses a request of over `window` bytes."""

    turns: list
    window: int = 10**9
    bytes_per_token: float | None = None
    accepted: list = attrs.Factory(list)
    refused: list = attrs.Factory(list)
    summaries: list = attrs.Factory(list)

    async def generate(self, request, sink):
        await trio.lowlevel.checkpoint()
        messages = request.messages
        if size(messages) > self.window:
            self.refused.append(messages)
            raise ContextWindowError("too long")
        if not request.tools:
            self.summaries.append(request)
            return ModelResponse(f"summary {len(self.summaries)}", usage=Usage(7, 3))
        number = len(self.accepted)
        self.accepted.append(messages)
        usage = Usage(int(size(messages) / self.bytes_per_token) if self.bytes_per_token else 0)
        if number >= len(self.turns):
            return ModelResponse("done", usage=usage)
        calls = [
            ToolCall(f"c{number}_{n}", *(("gated",) if each is None else ("fetch", {"size": each})))
            for n, each in enumerate(self.turns[number])
        ]
        return ModelResponse(tool_calls=calls, usage=usage, native=thought(number))

    @property
    def prefix_changes(self):
        return prefix_changes(self.accepted)


def prefix_changes(requests):
    return sum(after[: len(before)] != before for before, after in itertools.pairwise(requests))


def agent_with(hook, **options):
    tools = [fetch, gated]
    return create_agent(id="a", tools=tools, shape_history=hook, max_steps=5000, **options)


def chat(exchanges, length=400):
    return [
        Message(role, f"{role} {number} ".ljust(length, "."))
        for number in range(exchanges)
        for role in ("user", "assistant")
    ]


# The hook


async def test_a_hook_shapes_the_request_while_the_run_keeps_everything():
    client = ScriptedClient("ok")
    run = await agent_with(lambda view: view.messages[-1:]).run(
        "hi", client=client, history=chat(3)
    )
    assert client.requests[0].messages == (Message("user", "hi"),)
    assert len(run.messages) == 8


@pytest.mark.parametrize(
    ("count", "roles"),
    [(3, ["assistant", "user"]), (4, ["assistant", "tool", "assistant", "user"])],
)
async def test_a_call_and_its_result_stay_or_go_together_wherever_a_hook_cuts(count, roles):
    earlier = await agent_with(None).run("first", client=Model([[1]]))
    client = ScriptedClient("ok")
    agent = agent_with(lambda view: view.messages[-count:])
    await agent.run("next", client=client, history=earlier.messages)
    assert [message.role for message in client.requests[0].messages] == roles


async def test_what_a_hook_makes_of_a_strategys_messages_is_mended():
    async def hook(view):
        return (await STRATEGIES["trim"](view))[:2]

    model = Model([[1]])
    await agent_with(hook).run("go", client=model)
    assert model.accepted[1][2].is_error


@pytest.mark.parametrize(("shaped", "why"), [([], "no message"), (None, "None"), (["x"], "str")])
async def test_a_hook_that_gives_no_messages_fails_the_run_by_name(shaped, why):
    with pytest.raises(AgentError, match=why):
        await agent_with(lambda view: shaped).run("go", client=ScriptedClient("ok"))


@pytest.mark.parametrize("hook", [None, lambda view: view.messages])
async def test_a_request_that_did_not_fit_is_never_sent_again_as_it_was(hook):
    model = Model([], window=1)
    with pytest.raises(ContextWindowError):
        await agent_with(hook).run("go", client=model)
    assert len(model.refused) == 1


@pytest.mark.parametrize("retries", [0, 2, 3])
async def test_smaller_retries_are_bounded(retries):
    agent = agent_with(
        lambda view: view.messages[view.overflows :], limits=Limits(max_context_retries=retries)
    )
    model = Model([], window=1)
    with pytest.raises(ContextWindowError):
        await agent.run("go", client=model, history=chat(5))
    assert [len(messages) for messages in model.refused] == [11, 10, 9, 8][: retries + 1]


async def test_a_hooks_scratch_lasts_for_its_run_and_no_longer():
    seen, kept = [], []

    def hook(view):
        seen.append(view.scratch.setdefault("first", len(view.messages)))
        kept.append(weakref.ref(view.scratch.setdefault("cache", set())))
        return view.messages

    run = await agent_with(hook).run("go", client=Model([[1]]))
    await agent_with(hook).run("go", client=Model([[1]]), history=chat(1))
    gc.collect()
    assert seen == [1, 1, 3, 3]
    assert (run.status, [cache() for cache in kept]) == ("completed", [None] * 4)


# What every strategy keeps


@each_strategy
async def test_a_history_within_its_budget_is_sent_as_it_is(strategy):
    model = Model([[100]] * 5)
    run = await agent_with(strategy).run("go", client=model)
    assert model.accepted[-1] == run.messages[:-1]


@each_strategy
async def test_the_prefix_changes_rarely(strategy):
    model = Model([[400]] * 200)
    await agent_with(strategy).run("go", client=model)
    assert 5 <= model.prefix_changes <= (24 if strategy is STRATEGIES["combined"] else 16)


@each_dropping
async def test_requests_stay_within_the_budget(strategy):
    model = Model([[400]] * 200)
    await agent_with(strategy, instructions="i" * 4000).run("go", client=model)
    assert 9000 < max(map(size, model.accepted)) <= 12_000


@each_strategy
async def test_reasoning_goes_back_verbatim_and_in_place_after_a_save_and_a_load(strategy):
    agent, model = agent_with(strategy), Model([[1000]] * 40 + [[None]])
    paused = await agent.run("go", client=model)
    await agent.continue_run(Run.from_json(paused.to_json()), client=model, approvals=["c40_0"])
    replies = [message for message in model.accepted[-1] if message.role == "assistant"]
    assert len(replies) > 3
    assert [each.native for each in replies] == [thought(n) for n in range(41 - len(replies), 41)]
    assert model.accepted[-1][:-2] == model.accepted[-2]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.sampled_from(list(STRATEGIES.values())),
    st.lists(
        st.lists(st.sampled_from([0, 300, 3000, 30_000]), min_size=1, max_size=4), max_size=20
    ),
    st.integers(0, 30),
    st.sampled_from([6000, 12_000, 10**9]),
)
def test_every_request_is_sendable_and_keeps_the_task(strategy, turns, exchanges, window):
    if strategy is STRATEGIES["clear"]:
        window += 30_000  # it cannot shrink the chat
    model, history = Model(turns, window), chat(exchanges)

    async def main():
        return await agent_with(strategy).run("the task", client=model, history=history)

    run = trio.run(main)
    assert run.output == "done"
    assert [step.request.messages for step in run.steps] == model.accepted
    for messages in model.accepted:
        assert list(messages) == sendable(messages)
        assert messages[0].role == "user"
        assert Message("user", "the task") in messages
        assert all(each in run.messages for each in messages if each.role == "assistant")
    for turn, messages in zip(turns, model.accepted[1:], strict=True):
        newest = messages[-len(turn) :]
        assert all(each.text.startswith("head") and each.text.endswith("tail") for each in newest)


@each_strategy
async def test_a_window_rebuilt_from_the_journal_is_the_one_that_was_kept_in_memory(strategy):
    async def forgetful(view):
        view.scratch.clear()
        return await strategy(view)

    turns = [[300, 3000], [30_000, 10], [900], [3000] * 3] * 8
    kept, rebuilt = Model(turns), Model(turns)
    await agent_with(strategy).run("go", client=kept)
    await agent_with(forgetful).run("go", client=rebuilt)
    assert kept.prefix_changes > 3
    assert rebuilt.accepted == kept.accepted


@each_strategy
async def test_a_request_is_recorded_exactly_when_a_hook_adds_to_a_strategy(strategy):
    async def hook(view):
        return [*await strategy(view), Message("user", "Be brief.")]

    model = Model([[300, 3000], [30_000, 10], [900]] * 5)
    run = await agent_with(hook).run("go", client=model)
    assert [step.request.messages for step in run.steps] == model.accepted


# Trimming


async def test_trimming_keeps_the_first_message_the_runs_input_and_the_latest_steering():
    model, history = Model([[1000]] * 60), chat(5)
    async with agent_with(trim_history(4000)).stream("task", client=model, history=history) as run:
        async for event in run.tools():
            if event.type == "tool.started" and event.step_index in (3, 5):
                run.send(f"steer {event.step_index}")
    texts = [message.text for message in model.accepted[-1]]
    assert texts[:4] == [history[0].text, "task", "steer 5", LEFT_OUT]


async def test_a_large_first_message_of_an_old_task_is_let_go():
    model, history = Model([]), [Message("user", "x" * 30_000), *chat(2)[1:]]
    await agent_with(trim_history(4000)).run("task", client=model, history=history)
    assert model.accepted[0] == (Message("user", LEFT_OUT), *history[1:], Message("user", "task"))


async def test_the_users_input_is_never_shortened():
    model = Model([[1000]] * 3, window=25_000)
    agent = agent_with(trim_history(4000))
    await agent.run("x" * 20_000, client=model)
    assert {messages[0].text for messages in model.accepted} == {"x" * 20_000}
    with pytest.raises(ContextWindowError):
        await agent.run("x" * 30_000, client=model)
    assert len(model.refused) == 1


async def test_runs_that_pass_history_along_find_the_same_cuts():
    client, history = ScriptedClient("r" * 300, repeat=True), ()
    for number in range(150):
        question = "q" * (50 + number * 37 % 200)
        run = await agent_with(trim_history(4000)).run(question, client=client, history=history)
        history = run.messages
    assert 5 <= prefix_changes([request.messages for request in client.requests]) <= 12


async def test_the_providers_count_corrects_the_estimate_for_dense_text():
    model = Model([[400]] * 100, bytes_per_token=2)
    await agent_with(trim_history(4000)).run("go", client=model)
    assert 3000 < max(map(size, model.accepted)) / 2 <= 4200
    assert model.prefix_changes <= 20


@pytest.mark.parametrize("fill", ["x", "語", "🙂"])
async def test_a_result_over_the_budget_is_shortened_and_small_ones_stay_whole(fill):
    calls = [
        ToolCall("a", "fetch", {"size": 50_000, "fill": fill}),
        ToolCall("b", "fetch", {"size": 9}),
    ]
    client = ScriptedClient(calls, "done")
    run = await agent_with(trim_history(4000)).run("go", client=client)
    *_, large, small = sent = client.requests[1].messages
    assert 6000 < size(sent) <= 16_000
    assert "characters cut" in large.text
    assert small == run.messages[3]
    assert len(run.messages[2].text) == 50_010


# Clearing


async def test_clearing_replaces_only_old_results_that_are_worth_it():
    model = Model([[2, 3000]] * 20)
    run = await agent_with(clear_tool_results(4000)).run("go", client=model)
    sent, whole = model.accepted[-1], run.messages[:-1]
    changed = [(new, old) for new, old in zip(sent, whole, strict=True) if new != old]
    assert 13 <= len(changed) <= 17
    assert [old for _, old in changed] == [m for m in whole if len(m.text) > 3000][: len(changed)]
    assert all(new == attrs.evolve(old, text=CLEARED) for new, old in changed)


async def test_images_are_cleared_and_shed_like_text():
    @tool
    async def look():
        return [Image(b"png", "image/png")] * 3

    script = [ToolCall(str(n), "look") for n in range(3)]
    client = ScriptedClient(*script, ContextWindowError("too long"), "done")
    await agent_with(clear_tool_results(100)).run("go", client=client, tools=[look])
    counts = [[len(m.attachments) for m in r.messages if m.role == "tool"] for r in client.requests]
    assert counts[-2:] == [[0, 0, 3], [0, 0, 1]]
    assert client.requests[-1].messages[-1].text.endswith("left out to save space: 2]")


# Overflows


@pytest.mark.parametrize("make", [trim_history, clear_tool_results, summarize_history])
async def test_results_that_each_fit_the_window_but_not_together_are_shortened(make):
    model = Model([[8000] * 8, [10]], window=10_000)
    run = await agent_with(make(10**6)).run("go", client=model)
    sizes = [size(messages) for messages in (*model.refused, model.accepted[1])]
    assert run.output == "done"
    assert len(sizes) == 3
    assert sizes[0] > sizes[1] > sizes[2]
    assert [each.tool_call_id for each in model.accepted[1][2:]] == [f"c0_{n}" for n in range(8)]
    assert model.accepted[2][:-2] == model.accepted[1]


@pytest.mark.parametrize("make", [trim_history, summarize_history])
async def test_a_budget_over_the_real_window_costs_one_refusal_for_each_cut(make):
    model = Model([[400]] * 200, window=16_000)
    await agent_with(make(10**6)).run("go", client=model)
    assert len(model.refused) == model.prefix_changes <= 16


async def test_a_hook_may_turn_to_a_strategy_only_after_an_overflow():
    async def hook(view):
        return await trim_history(10**6)(view) if view.overflows else view.messages

    model = Model([], window=16_000)
    await agent_with(hook).run("go", client=model, history=chat(20))
    assert 4000 < size(model.accepted[0]) <= size(model.refused[0]) / 2


# Summaries


async def test_a_summary_covers_each_message_once_and_builds_on_the_last():
    model = Model([[1000]] * 60)
    run = await agent_with(summarize_history(4000), model="big").run("go", client=model)
    prompts = [request.messages[0].text for request in model.summaries]
    kept = {message.tool_call_id for message in model.accepted[-1]}
    for call_id in (f"c{n}_0" for n in range(60)):
        assert "".join(prompts).count(f"result {call_id}:") == (call_id not in kept)
    assert all(f"summary {n}\n" in prompt for n, prompt in enumerate(prompts[1:], 1))
    assert model.accepted[-1][1].text.endswith(f"summary {len(prompts)}")
    assert {request.model for request in model.summaries} == {"big"}
    assert run.usage.total_tokens == 10 * len(prompts)


async def test_a_summary_is_not_made_again_when_its_run_is_continued():
    store, agent = MemoryStore(), agent_with(summarize_history(4000))
    failing = ScriptedClient("the gist", ModelError("down"))
    with pytest.raises(ModelError, match="down"):
        await agent.run("go", client=failing, history=chat(20), store=store, run_id="r")
    client = ScriptedClient("done")
    await agent.continue_run("r", client=client, store=store)
    assert client.requests[0].messages == failing.requests[1].messages
    assert client.requests[0].messages[1].text.endswith("the gist")


async def test_a_summary_carries_over_to_the_next_run_of_a_stored_conversation():
    store, agent, model = MemoryStore(), agent_with(summarize_history(4000)), Model([[1000]] * 16)
    await agent.run("first", client=model, store=store, conversation="c")
    assert len(model.summaries) == 1
    await agent.run("second", client=model, store=store, conversation="c")
    assert len(model.summaries) == 1
    assert model.accepted[-1][:-2] == model.accepted[-2]


async def test_a_backlog_is_summarised_in_pieces_that_fit_the_summariser():
    small, history = Model([], window=3000), chat(40)
    strategy = summarize_history(4000, client=small)
    model = Model([])
    await agent_with(strategy, model="big").run("go", client=model, history=history)
    read = "".join(each.messages[0].text.partition("Transcript:\n")[2] for each in small.summaries)
    assert all(each.text in read or each in model.accepted[0] for each in history)
    assert len(small.refused) == 3
    assert {request.model for request in small.summaries} == {None}


@pytest.mark.parametrize("reply", [" ", ModelResponse("half a", finish_reason="length")])
async def test_nothing_is_left_out_for_a_summary_that_failed(reply):
    agent = agent_with(summarize_history(4000))
    with pytest.raises(ModelError, match="no whole summary") as caught:
        await agent.run("go", client=ScriptedClient(reply), history=chat(20))
    model = Model([])
    await agent.continue_run(caught.value.run, client=model)
    assert "assistant 0" in model.summaries[0].messages[0].text


async def test_a_wordy_summary_cannot_break_the_budget():
    model, wordy = Model([[1000]] * 50), ScriptedClient("w" * 50_000, repeat=True)
    await agent_with(summarize_history(4000, client=wordy)).run("go", client=model)
    assert max(map(size, model.accepted)) <= 16_000
    assert 3 <= len(wordy.requests) <= 8


async def test_a_summary_is_not_streamed_to_the_reader():
    agent, client = agent_with(summarize_history(4000)), ScriptedClient("the gist", "answer")
    async with agent.stream("go", client=client, history=chat(20)) as stream:
        assert [delta async for delta in stream.text()] == ["answer"]


# Cost and mistakes


@pytest.mark.parametrize("name", ["clear", "combined"])
@pytest.mark.slow
async def test_turn_2000_makes_no_more_calls_than_turn_100(name):
    work, turn = [0] * 2002, 0

    def count(*_):
        work[turn] += 1

    async def hook(view):
        sys.setprofile(count if turn < 200 or turn >= 1900 else None)
        try:
            return await STRATEGIES[name](view)
        finally:
            sys.setprofile(None)

    def reply(request):
        nonlocal turn
        turn += bool(request.tools)
        more = request.tools and turn <= 2000
        return ToolCall(f"c{turn:04}", "fetch", {"size": 1000}) if more else "done"

    await agent_with(hook).run("go", client=ScriptedClient(reply, repeat=True))
    assert 0 < sum(work[1900:2000]) < 1.3 * sum(work[100:200])


@pytest.mark.parametrize(
    ("mistake", "kind", "why"),
    [
        (lambda: trim_history(0), ValueError, "max_tokens"),
        (lambda: trim_history("9"), TypeError, "max_tokens"),
        (lambda: clear_tool_results(9, keep=1), ValueError, "keep"),
        (lambda: summarize_history(9, client="openai"), TypeError, "generate"),
        (combine_strategies, TypeError, "at least one"),
        (lambda: combine_strategies(lambda view: ()), TypeError, "each strategy"),
    ],
)
def test_a_wrong_argument_fails_at_once_by_name(mistake, kind, why):
    with pytest.raises(kind, match=why):
        mistake()


async def test_an_overflow_after_a_delta_is_not_retried():
    class Overflows:
        async def generate(self, request, sink):
            sink.text("begun")
            raise ContextWindowError("too long")

    agent = agent_with(lambda view: view.messages[view.overflows :])
    async with agent.stream("go", client=Overflows(), history=chat(3)) as stream:
        with pytest.raises(ContextWindowError):
            await stream.result()
    deltas = stream.text()
    assert await anext(deltas) == "begun"
    with pytest.raises(ContextWindowError):
        await anext(deltas)


async def test_a_summariser_that_takes_no_piece_at_all_fails_the_run():
    writer = Model([], window=1)
    agent = agent_with(summarize_history(1000, client=writer))
    with pytest.raises(ContextWindowError):
        await agent.run("go", client=Model([]), history=chat(20))
    sizes = list(map(size, writer.refused))
    assert sizes == sorted(set(sizes), reverse=True)
    assert 1000 < sizes[-1] < 1100


async def test_a_summariser_is_told_of_attachments_by_name():
    shown = Message("user", "look", attachments=(Image(b"png", "image/png", name="chart.png"),))
    model = Model([])
    await agent_with(summarize_history(1000)).run("go", client=model, history=[shown, *chat(20)])
    assert "attached: chart.png" in model.summaries[0].messages[0].text
