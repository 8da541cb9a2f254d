import pytest
import trio

from tests.scripts import calls, failure, outcomes, pending, sleeper, told
from trio_agent import (
    Final,
    GuardrailError,
    ModelError,
    ModelResponse,
    Review,
    Run,
    ToolCall,
    ToolFailedError,
    ToolTimeoutError,
    Usage,
    create_agent,
    define_tool,
    max_tokens_used,
    step_count_is,
)
from trio_agent.stores import MemoryStore
from trio_agent.testing import ScriptedClient


def delegate(*ids, name="child"):
    return [ToolCall(id, name, {"input": "task"}) for id in ids]


def team(*tools, tool_options=None, child_options=None, **options):
    child = create_agent(id="child", tools=tools, **child_options or {})
    return create_agent(id="parent", tools=[child.as_tool(**tool_options or {})], **options)


def spending(tokens, *names):
    return ModelResponse("answer", calls(*names), Usage(tokens))


async def test_a_child_shares_client_and_deps_and_its_progress_and_usage_flow_up():
    async def look(input, context):
        yield "halfway"
        yield Final(context.deps)

    parent = team(define_tool(id="look", execute=look), stop_when=step_count_is(2))
    client = ScriptedClient(delegate("p"), spending(10, "look"), spending(5), "done")
    run = await parent.run("go", client=client, deps="shared")
    assert [m.text for m in client.requests[2].messages] == ["task", "answer", "shared"]
    assert (told(run), run.steps[0].preliminary_results) == (["answer"], {"p": ["halfway"]})
    assert run.usage == Run.from_json(run.to_json()).usage == Usage(15)


async def test_a_child_can_have_its_own_client_deps_and_typed_output():
    own = ScriptedClient(lambda request: f"[{request.instructions}]")
    parent = team(
        tool_options={"client": own, "deps": "7"},
        child_options={"output_schema": list[int], "instructions": lambda turn: turn.deps},
    )
    run = await parent.run("go", client=ScriptedClient(delegate("p"), "done"))
    assert run.steps[0].tool_results[0].result == [7]


async def test_a_deadline_flows_down_and_continuing_resumes_the_child(autojump_clock):
    log = []
    parent = team(sleeper("a", log=log), sleeper("b", 9, log=log), tool_options={"timeout": 2})
    client = ScriptedClient(delegate("p"), calls("a", "b"), "answer", "done")
    error = await failure(parent.run("go", client=client), ToolTimeoutError)
    assert (trio.current_time(), log[-1]) == (2, "b cleaned up")
    run = await parent.continue_run(error.run, client=client)
    assert pending(run) == [("p/c2", "interrupted")]
    run = await parent.continue_run(run, client=client, tool_outputs={"p/c2": "by hand"})
    assert (run.output, log.count("a started"), log.count("b started")) == ("done", 1, 1)


async def test_usage_rolls_up_from_a_child_that_fails():
    client = ScriptedClient(delegate("p"), spending(1500, "t"), ModelError("down"))
    error = await failure(team(sleeper("t")).run("go", client=client), ToolFailedError, "down")
    assert error.run.usage.total_tokens == 1500


async def test_a_budget_covers_the_tree_and_the_stopped_child_can_go_on():
    parent = team(sleeper("t"), stop_when=max_tokens_used(100))
    client = ScriptedClient(delegate("p"), spending(1500, "t"), "answer", "done")
    run = await parent.run("go", client=client)
    assert (run.status, run.stop_reason, len(client.requests)) == ("stopped", "max_tokens:100", 2)
    run = await parent.continue_run(run, client=client, stop_when=())
    assert (told(run), run.output) == (["answer"], "done")


async def test_a_child_that_stops_without_an_answer_says_so_to_the_model():
    parent = team(sleeper("t"), child_options={"stop_when": step_count_is(1)})
    run = await parent.run("go", client=ScriptedClient(delegate("p"), calls("t"), "done"))
    assert told(run) == [
        "The agent stopped without an answer: step_count:1. Ran, and still stands: t ({})."
    ]


@pytest.mark.parametrize("stored", [False, True])
async def test_pauses_deep_in_the_tree_have_unique_ids_and_survive_a_save(stored):
    log, store = [], MemoryStore() if stored else None
    middle = team(sleeper("pay", log=log, require_approval=True))
    top = create_agent(id="top", tools=[middle.as_tool()], tool_concurrency=2)

    def model(request):
        first_calls = {"parent": delegate("x", "y", name="parent"), "child": delegate("m")}
        return "ok" if request.messages[1:] else first_calls.get(request.tools[0].id, calls("pay"))

    client = ScriptedClient(model, repeat=True)
    run = await top.run("go", client=client, store=store)
    assert pending(run) == [("x/m/c1", "approval"), ("y/m/c1", "approval")]

    def saved(run):
        return run.id if stored else Run.from_json(run.to_json())

    run = await top.continue_run(saved(run), client=client, store=store, approvals=["y/m/c1"])
    assert (pending(run), told(run)) == ([("x/m/c1", "approval")], ["ok"])
    run = await top.continue_run(saved(run), client=client, store=store, rejections=["x/m/c1"])
    assert (outcomes(run), log.count("pay started")) == (["completed"] * 2, 1)


async def test_a_childs_review_pauses_the_parent_and_gets_the_persons_input():
    parent = team(child_options={"human_review": lambda r: None if r.step_index else Review("why")})
    client = ScriptedClient(delegate("p"), "draft", lambda r: r.messages[-1].text, "done")
    run = await parent.run("go", client=client)
    assert (run.pause.reason, run.pause.held_reply.text) == ("why", "draft")
    assert told(await parent.continue_run(run, client=client, human_input="better")) == ["better"]


async def test_a_handoff_survives_a_pause_on_either_side_and_can_come_back():
    billing = create_agent(
        id="billing",
        instructions="bill",
        tools=[sleeper("refund", require_approval=True)],
        handoffs=lambda: [triage],
    )
    triage = create_agent(
        id="triage",
        instructions="sort",
        tools=[sleeper("note", require_approval=True)],
        handoffs=[billing],
    )
    client = ScriptedClient(
        calls("transfer_to_billing", "note"),
        [ToolCall("r", "refund")],
        calls("transfer_to_triage"),
        "done",
    )
    run = await triage.run("go", client=client)
    for approval in ("c2", "r"):
        assert (run.agent_id, run.active_agent_id) == ("triage", "billing")
        run = Run.from_json(run.to_json())
        await failure(create_agent(id="triage").continue_run(run, client=client), ValueError)
        run = await triage.continue_run(run, client=client, approvals=[approval])
    assert [r.instructions for r in client.requests] == ["sort", "bill", "bill", "sort"]
    assert [step.agent_id for step in run.steps] == ["triage", "billing", "billing", "triage"]


async def test_of_two_handoffs_in_a_turn_the_first_stands():
    agent = create_agent(id="a", handoffs=[create_agent(id="b"), create_agent(id="c")])
    client = ScriptedClient(calls("transfer_to_b", "transfer_to_c"), "done")
    run = await agent.run("go", client=client)
    assert (run.active_agent_id, outcomes(run)) == ("b", ["completed", "failed"])


async def test_a_review_that_nobody_was_shown_is_not_accepted_by_continuing(autojump_clock):
    log, events = [], []
    child = create_agent(
        id="child", tools=[sleeper("wire", log=log)], human_review=lambda review: Review("check")
    )
    tools = [child.as_tool(), sleeper("slow", 9, read_only=True)]
    parent = create_agent(id="parent", tools=tools, tool_concurrency=2)
    client = ScriptedClient([*delegate("p"), ToolCall("s", "slow")], calls("wire"))
    with trio.move_on_after(1):
        await parent.run("go", client=client, on_event=events.append)
    run = await parent.continue_run(events[-1].run, client=client)
    assert (run.pause.reason, log) == ("check", [])


async def test_no_child_starts_once_its_siblings_have_spent_the_budget():
    parent = team(stop_when=max_tokens_used(100))
    client = ScriptedClient(delegate("p", "q"), spending(1500), "second", "done")
    run = await parent.run("go", client=client)
    run = await parent.continue_run(run, client=client)
    assert (run.stop_reason, told(run), len(client.requests)) == ("max_tokens:100", ["answer"], 2)
    run = await parent.continue_run(run, client=client, stop_when=())
    assert told(run) == ["answer", "second"]


async def test_a_child_whose_input_was_refused_checks_it_again_on_continuing():
    verdicts = ["no", "no"]

    def guard(text):
        if verdicts:
            raise GuardrailError(verdicts.pop())

    child = create_agent(id="child", input_guardrails=[guard])
    agent = create_agent(id="a", tools=[child.as_tool()])
    client = ScriptedClient(delegate("c1"), "answer", "done")
    error = await failure(agent.run("go", client=client), ToolFailedError)
    error = await failure(agent.continue_run(error.run, client=client), ToolFailedError)
    assert told(await agent.continue_run(error.run, client=client)) == ["answer"]
    assert [message.text for message in client.requests[1].messages] == ["task"]


async def test_a_model_cannot_give_a_call_the_id_of_a_sub_agents_call():
    gated = sleeper("t", require_approval=True)
    agent = create_agent(id="a", tools=[create_agent(id="child", tools=[gated]).as_tool(), gated])
    turn = [*delegate("a"), ToolCall("a/c1", "t"), ToolCall("b/c1", "t")]
    run = await agent.run("go", client=ScriptedClient(turn, calls("t")))
    assert [id for id, _ in pending(run)] == ["a/c1", "call_2", "b/c1"]


async def test_input_that_follows_a_handoff_meets_the_guardrails_of_the_agent_that_took_over():
    taker = create_agent(id="taker", input_guardrails=lambda text: text.upper())
    agent = create_agent(id="a", tools=[sleeper("t", require_approval=True)], handoffs=[taker])
    client = ScriptedClient(calls("transfer_to_taker", "t"), "done")
    run = await agent.run("go", client=client)
    await agent.continue_run(run, client=client, approvals=["c2"], human_input="quietly")
    assert client.requests[-1].messages[-1].text == "QUIETLY"
