import subprocess
import sys

import pytest
import trio

from tests.scripts import calls, failure, outcomes, pending, sleeper, told, types
from trio_agent import (
    Review,
    Run,
    RunConflictError,
    SchemaValidationError,
    ToolCall,
    ToolFailedError,
    create_agent,
    define_tool,
    tool,
)
from trio_agent.stores import MemoryStore
from trio_agent.testing import ScriptedClient


@pytest.fixture
def log():
    return []


@pytest.fixture
def agent(log):
    @tool(require_approval=True)
    async def pay(amount: int = 1):
        log.append(amount)
        return "paid"

    async def ask(input, context):
        return input.get("known")

    return create_agent(
        id="a",
        tool_concurrency=2,
        tools=[
            sleeper("free", log=log),
            pay,
            define_tool(id="manual", execute=False, output_schema=int),
            define_tool(id="ask", on_tool_called=ask, on_response_received=lambda v: v.upper()),
        ],
    )


async def start(agent, *names, **options):
    return await agent.run("go", client=ScriptedClient(calls(*names)), **options)


async def go_on(agent, run, **options):
    return await agent.continue_run(run, client=ScriptedClient("done"), **options)


async def test_one_pause_lists_every_kind_after_the_free_calls_have_run(agent, log):
    events = []
    run = await start(agent, "pay", "manual", "ask", "free", "pay", on_event=events.append)
    assert run.status == "waiting_for_human"
    assert pending(run) == [
        ("c1", "approval"),
        ("c2", "manual"),
        ("c3", "hitl"),
        ("c5", "approval"),
    ]
    assert types(events)[-4:] == [
        "tool.started", "tool.completed", "step.completed", "run.waiting_for_human",
    ]  # fmt: skip

    partly = await go_on(agent, run, edits={"c5": {"amount": 7}}, tool_outputs={"c3": "yes"})
    assert pending(partly) == [("c1", "approval"), ("c2", "manual")]
    done = await go_on(agent, partly, rejections=["c1"], tool_outputs={"c2": 5}, by="sam")
    assert told(done) == ["The call was rejected.", "5", "YES", "free", "paid"]
    assert log == ["free started", "free cleaned up", 7]
    assert done.messages[1].tool_calls[4].input == {"amount": 7}
    assert '"by":"sam"' in done.to_json()
    assert (len(pending(run)), run.messages[1].tool_calls[4].input) == (4, {})


async def test_an_interactive_tool_that_has_an_answer_does_not_pause(agent):
    client = ScriptedClient([ToolCall("c", "ask", {"known": False})], "done")
    assert told(await agent.run("go", client=client)) == ["false"]


async def test_a_manual_tool_is_continued_from_json_in_another_process(agent):
    program = """
import sys, trio, trio_agent as ta
from trio_agent.testing import ScriptedClient
async def main():
    agent = ta.create_agent(id="a", tools=[ta.define_tool(id="manual", execute=False)])
    run = ta.Run.from_json(sys.stdin.buffer.read())
    client = ScriptedClient(lambda request: request.messages[-1].text)
    print((await agent.continue_run(run, client=client, tool_outputs={"c1": 42})).output)
trio.run(main)
"""
    saved = (await start(agent, "manual")).to_json().encode()
    done = await trio.run_process(
        [sys.executable, "-c", program], stdin=saved, capture_stdout=True, stderr=subprocess.STDOUT
    )
    assert done.stdout.strip() == b"42"


@pytest.mark.parametrize(
    ("decisions", "kind", "said"),
    [
        ({"rejections": {"c9": "no"}}, ValueError, "'c9' is not waiting"),
        ({"rejections": {"c4": "no"}}, ValueError, "'c4' is not waiting"),
        ({"edits": {"c2": {}}}, ValueError, "pending as 'manual'"),
        ({"reruns": ["c2"]}, ValueError, "pending as 'manual'"),
        ({"rejections": {"c1": "no"}}, ValueError, "two decisions"),
        ({"tool_outputs": {"c2": "5"}}, SchemaValidationError, "integer"),
        ({"tool_outputs": {"c3": 5}}, SchemaValidationError, "upper"),
        ({"edits": {"c5": {"amount": "9"}}}, SchemaValidationError, "amount"),
        ({"edits": {"c5": [9]}}, SchemaValidationError, "object"),
        ({"reruns": "c2"}, TypeError, "list of call ids"),
        ({"tool_outputs": ["c2"]}, TypeError, "dict"),
        ({"tools": []}, ValueError, "no longer has"),
        ({"approval": ["c1"]}, TypeError, "unexpected option: approval"),
    ],
)
async def test_a_wrong_decision_is_named_and_changes_nothing(agent, log, decisions, kind, said):
    run = await start(agent, "pay", "manual", "ask", "free", "pay")
    before, events = run.to_json(), []
    await failure(
        go_on(agent, run, approvals=["c1"], on_event=events.append, **decisions), kind, said
    )
    assert (run.to_json(), events, log[2:]) == (before, [], [])
    await go_on(agent, run, approvals=["c1"])
    assert log[2:] == [1]


async def test_a_call_to_a_tool_that_is_gone_can_still_be_rejected(agent):
    run = await go_on(create_agent(id="a"), await start(agent, "pay"), rejections=["c1"])
    assert run.status == "completed"


async def test_a_run_is_continued_by_its_own_agent_and_not_once_completed(agent):
    run = await start(agent, "pay")
    await failure(go_on(create_agent(id="b"), run), ValueError, "belongs to agent 'a'")
    await failure(go_on(agent, run.id), ValueError, "needs store=")
    done = await go_on(agent, run, approvals=["c1"])
    await failure(go_on(agent, done), RunConflictError, "has completed")


async def test_of_two_continuations_one_wins_and_the_tool_runs_once(agent, log):
    run, results = await start(agent, "pay"), []

    async def approve():
        try:
            results.append((await go_on(agent, run, approvals=["c1"])).status)
        except RunConflictError:
            results.append("conflict")

    async with trio.open_nursery() as nursery:
        nursery.start_soon(approve)
        nursery.start_soon(approve)
    assert (sorted(results), log) == (["completed", "conflict"], [1])


async def test_a_cancelled_continuation_can_be_found_from_the_run_it_continued(autojump_clock):
    agent = create_agent(id="a", tools=[sleeper("t", 9, require_approval=True)])
    run = await start(agent, "t")
    with trio.move_on_after(1):
        await go_on(agent, run, approvals=["c1"])
    latest = (await failure(go_on(agent, run), RunConflictError)).run
    assert (await go_on(agent, latest, reruns=["c1"])).status == "completed"


async def test_either_the_tool_or_the_agent_can_ask_for_approval():
    async def by_agent(call, context):
        return call.id == "c2"

    def by_tool(input, context):
        return context.tool_call.id == "c1"

    tools = [sleeper("t", require_approval=by_tool, read_only=True)]
    run = await start(create_agent(id="a", tools=tools, require_approval=by_agent), "t", "t", "t")
    assert (pending(run), told(run)) == ([("c1", "approval"), ("c2", "approval")], ["t"])


async def test_a_broken_approval_check_never_lets_the_call_through(log):
    agent = create_agent(id="a", tools=[sleeper("t", log=log, require_approval=lambda i: i["x"])])
    error = await failure(start(agent, "t"), ToolFailedError, "KeyError")
    await failure(go_on(agent, error.run), ToolFailedError)
    assert log == []


async def test_approval_comes_before_a_manual_tool():
    agent = create_agent(id="a", tools=[define_tool(id="t", execute=False, require_approval=True)])
    run = await start(agent, "t")
    await failure(go_on(agent, run, tool_outputs={"c1": 1}), ValueError, "approval")
    assert pending(await go_on(agent, run, approvals=["c1"])) == [("c1", "manual")]


async def test_an_approval_permits_one_start():
    flaky = sleeper("t", 0, OSError(), require_approval=True, idempotent=True)
    agent = create_agent(id="a", tools=[flaky])
    error = await failure(go_on(agent, await start(agent, "t"), approvals=["c1"]))
    assert pending(await go_on(agent, error.run)) == [("c1", "approval")]


@pytest.mark.parametrize(
    ("was", "now", "reruns"), [(True, True, True), (True, False, False), (False, True, False)]
)
@pytest.mark.parametrize("hint", ["idempotent", "read_only"])
async def test_a_started_call_runs_again_only_if_it_was_and_is_safe(hint, was, now, reruns):
    before = create_agent(id="a", tools=[sleeper("t", 0, OSError(), **{hint: was})])
    after = create_agent(id="a", tools=[sleeper("t", **{hint: now})])
    run = await go_on(after, (await failure(start(before, "t"))).run)
    assert run.status == ("completed" if reruns else "waiting_for_human")
    if not reruns:
        assert outcomes(await go_on(after, run, reruns=["c1"])) == ["completed"]


@pytest.mark.parametrize("option", ["tools", "require_approval", "human_review"])
async def test_a_check_given_for_one_call_must_be_given_again(agent, option):
    value = {
        "tools": agent.tools,
        "require_approval": lambda call: True,
        "human_review": lambda r: None,
    }[option]
    run = Run.from_json((await start(agent, "pay", **{option: value})).to_json())
    await failure(go_on(agent, run, approvals=["c1"]), ValueError, option)
    assert (await go_on(agent, run, approvals=["c1"], **{option: value})).output == "done"


def hold_first(review):
    if review.step_index == 0:
        return Review("check", {"output": review.parsed_output, "said": review.response.text})
    return None


async def test_approving_a_review_by_its_id_accepts_the_reply():
    agent = create_agent(id="a", human_review=hold_first, parse_output=int)
    run = await agent.run("go", client=ScriptedClient("5"))
    assert (run.pause.reason, run.pause.payload) == ("check", {"output": 5, "said": "5"})
    assert run.output is None
    approvals, saved = [run.pause.reviews[0].id], Run.from_json(run.to_json())
    run = await agent.continue_run(saved, client=ScriptedClient(), approvals=approvals)
    assert run.require_output() == 5


@pytest.mark.parametrize("human_input", [None, "do not"])
async def test_a_review_comes_before_the_tools_and_input_replaces_them(log, human_input):
    agent = create_agent(id="a", tools=[sleeper("t", log=log)], human_review=hold_first)
    run = await start(agent, "t")
    assert log == []
    approvals = [] if human_input else [run.pause.reviews[0].id]
    run = await go_on(agent, run, human_input=human_input, approvals=approvals)
    assert outcomes(run) == ["rejected" if human_input else "completed"]
    assert run.messages[-2].text == (human_input or "t")


async def test_input_given_with_calls_pending_follows_their_results(agent):
    run = await go_on(agent, await start(agent, "pay"), human_input="and hurry")
    run = await go_on(agent, run, approvals=["c1"])
    assert [m.text for m in run.messages[2:]] == ["paid", "and hurry", "done"]


async def test_the_run_on_a_conflict_is_not_a_second_chance_to_continue():
    log, store = [], MemoryStore()
    agent = create_agent(id="a", tools=[sleeper("t", log=log, require_approval=True)])
    client = ScriptedClient([ToolCall("1", "t")], [ToolCall("2", "t")], "done")
    first = await agent.run("go", client=client)
    second = await agent.continue_run(first, client=client, approvals=["1"])
    alias = (await failure(agent.continue_run(first, client=client), RunConflictError)).run
    assert alias == second
    last = await agent.continue_run(alias, client=client, approvals=["2"])
    for stale, where in [(second, None), (alias, None), (first, None), (second, store)]:
        again = agent.continue_run(stale, client=client, approvals=["2"], store=where)
        assert (await failure(again, RunConflictError)).run == last
    assert log.count("t started") == 2


@pytest.mark.parametrize("owner", ["tool", "agent"])
async def test_a_callback_that_is_an_empty_container_is_still_called(owner):
    class Recorder(list):
        def __call__(self, value):
            self.append(value)
            return True

    policy, events = {"require_approval": Recorder()}, Recorder()
    t = sleeper("t", **(policy if owner == "tool" else {}))
    agent = create_agent(id="a", tools=[t], **(policy if owner == "agent" else {}))
    run = await agent.run("go", client=ScriptedClient(calls("t")), on_event=events)
    assert pending(run) == [("c1", "approval")]
    assert events[-1].type == "run.waiting_for_human"
