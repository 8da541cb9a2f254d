"""No policy is dropped by a continuation, a handoff or a run inside a tool."""

import functools

import attrs
import pytest
import trio

from tests.engine.travel import CHARGE, EMAIL, Trip
from tests.keywords import ENGINE, annotations, wanted
from tests.scripts import calls, failure, pending, sleeper, told
from trio_agent import (
    Limits,
    ModelResponse,
    RetryPolicy,
    Review,
    Run,
    Usage,
    create_agent,
    define_tool,
    max_cost,
    max_duration,
    step_count_is,
    trim_history,
)
from trio_agent.stores import MemoryStore
from trio_agent.testing import ScriptedClient

GATED = sleeper("t", require_approval=True)


async def pause_and_continue(agent, client, first, second=None):
    run = Run.from_json((await agent.run("go", client=client, **first)).to_json())
    return await agent.continue_run(run, client=client, approvals=["c1"], **second or {})


async def test_plain_options_are_saved_and_hold_until_a_continuation_gives_others():
    agent = create_agent(id="a", tools=[GATED], preset="own", instructions="own")
    client = ScriptedClient(calls("t"), calls("t"), calls("t"))
    first = {
        "instructions": "brief",
        "model": "m",
        "stop": ["END"],
        "limits": Limits(max_nesting=2),
        "model_retry": RetryPolicy(max_retries=0),
        "stop_when": [step_count_is(3), max_duration(float("inf"))],
    }
    run = await pause_and_continue(agent, client, first, {"preset": "p"})
    for id in ("call_2", "call_3"):
        run = await agent.continue_run(Run.from_json(run.to_json()), client=client, approvals=[id])
    assert [(r.instructions, r.model, r.stop) for r in client.requests] == [
        ("brief", model, ("END",)) for model in ("m", "@p", "@p")
    ]
    assert run.stop_reason == "step_count:3"


async def test_a_json_schema_for_the_output_is_saved_too():
    agent, client = create_agent(id="a", tools=[GATED]), ScriptedClient(calls("t"), "no", "[1]")
    run = await pause_and_continue(agent, client, {"output_schema": {"type": "array"}})
    assert run.output == (await agent.restore(Run.from_json(run.to_json()))).output == [1]


async def through(input, context, call_next):
    return await call_next(input)


@pytest.mark.parametrize(
    "option",
    [
        {"tool_middleware": [through]},
        {"output_schema": list[int]},
        {"stop_when": [max_cost(9), lambda progress: False]},
        {"instructions": lambda turn: "hi"},
        {"shape_history": trim_history(1000)},
        {"model_retry": RetryPolicy(retry_on=bool)},
        {"extra_body": {"key": "a secret"}},
    ],
    ids=lambda option: next(iter(option)),
)
async def test_any_other_option_must_be_given_again(option):
    agent, usage = create_agent(id="a", tools=[GATED]), Usage(cost=0)
    client = ScriptedClient(ModelResponse("", calls("t"), usage), ModelResponse("[1]", usage=usage))
    run = await agent.run("go", client=client, **option)
    go_on = functools.partial(agent.continue_run, run, client=client, approvals=["c1"])
    await failure(go_on(), ValueError, f"started with {next(iter(option))}=")
    assert (await go_on(**option)).status == "completed"
    assert "a secret" not in run.to_json(requests=True)


async def test_a_runs_middleware_and_guardrails_add_to_the_agents():
    log = []

    def named(name):
        async def middleware(input, context, call_next):
            log.append(name)
            return await call_next(input)

        return middleware

    own = named("own")
    agent = create_agent(
        id="a", tools=[sleeper("t")], tool_middleware=own, input_guardrails=str.strip
    )
    run = await agent.run(
        " go ",
        client=ScriptedClient(calls("t"), "done"),
        tool_middleware=[named("added"), own],
        input_guardrails=str.upper,
    )
    assert (log, run.messages[0].text) == (["own", "added"], "GO")


@pytest.mark.parametrize(
    "rule",
    [
        {"require_approval": lambda call: call.name == "email"},
        {"human_review": lambda review: Review("look") if review.step_index else None},
    ],
)
async def test_the_first_agents_approval_and_review_hold_after_a_handoff(rule):
    trip = Trip(handoffs=[create_agent(id="b", tools=[EMAIL])])
    run = await trip.start(client=ScriptedClient(calls("transfer_to_b"), calls("email")), **rule)
    assert (run.status, trip.ledger) == ("waiting_for_human", [])


@pytest.mark.parametrize("plain", [False, True])
async def test_a_run_inside_a_tool_counts_towards_the_usage_and_the_budget(plain):
    spender = ScriptedClient(ModelResponse("", calls("t"), Usage(10, cost=0.4)), repeat=True)
    inner = create_agent(id="inner", tools=[sleeper("t")], max_steps=100)

    async def research(input):
        return (await inner.run("go", client=spender)).stop_reason

    def research_in_thread(input):
        return trio.from_thread.run(research, input)

    tool = define_tool(id="research", execute=research_in_thread if plain else research)
    agent = create_agent(id="a", tools=[tool], stop_when=max_cost(1))
    first = ModelResponse("", calls("research", "research"), Usage(cost=0))
    run = await agent.run("go", client=ScriptedClient(first), store=MemoryStore())
    assert (told(run), run.stop_reason) == (["max_cost:1"] * 2, "max_cost:1")
    assert (len(spender.requests), Run.from_json(run.to_json()).usage.input_tokens) == (3, 30)


async def test_a_script_inside_a_plain_tool_counts_too():
    def ask(input):
        client = ScriptedClient(ModelResponse("hi", usage=Usage(7)))
        return create_agent(id="inner").run_sync("go", client=client).output

    agent = create_agent(id="a", tools=[define_tool(id="t", execute=ask)])
    run = await agent.run("go", client=ScriptedClient(calls("t"), "done"))
    assert (told(run), run.usage.total_tokens) == (["hi"], 7)


async def test_a_sub_agent_inherits_the_pause_timeout(clock):
    trip = Trip(create_agent(id="child", tools=[CHARGE]).as_tool(), pause_timeout=5)
    delegating = attrs.evolve(trip.calls[0], arguments={"input": "go"})
    run = await trip.start(client=ScriptedClient(delegating, calls("charge")))
    assert (pending(run), run.wake_at) == ([("c1/c1", "approval")], run.started_at + 5)


async def test_a_misspelt_option_suggests_the_right_one():
    with pytest.raises(TypeError, match="did you mean max_steps"):
        create_agent(id="a", max_step=3)
    run = create_agent(id="a").run("go", client=ScriptedClient(), conversaton="c")
    await failure(run, TypeError, "did you mean conversation")


def test_the_generated_keywords_are_up_to_date():
    assert annotations(ENGINE / "keywords.py") == wanted(), "run `python -m tests.keywords`"
