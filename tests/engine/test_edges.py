"""Unusual but legitimate uses, and mistakes that must be named."""

import asyncio
import copy
import pickle

import attrs
import pytest
import trio

from tests.engine.test_teams import delegate
from tests.scripts import calls, failure, outcomes, pending, run_calls, sleeper, told
from trio_agent import (
    AgentError,
    File,
    Image,
    Message,
    ModelError,
    ModelResponse,
    RetryPolicy,
    Review,
    Run,
    SchemaValidationError,
    ToolFailedError,
    Usage,
    create_agent,
    define_tool,
    max_cost,
)
from trio_agent.testing import ScriptedClient


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: RetryPolicy(jitter=2), "jitter"),
        (lambda: max_cost(float("nan")), "dollars"),
        (lambda: create_agent(id="a", max_output_tokens=0), "max_output_tokens"),
        (lambda: Usage() + 1, "unsupported operand"),
        (lambda: Run.from_json({"format": 1}), "takes the text"),
        (lambda: Run.from_json('{"format": 0}'), "no format version 0"),
        (lambda: Image(), "data or"),
        (lambda: File("text"), "bytes"),
    ],
)
def test_a_mistaken_value_is_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


async def test_values_can_be_pickled_and_shown():
    shown = []

    async def look(input, context):
        shown.extend([repr(context), repr(context.signal)])

    t = define_tool(id="t", execute=look)
    run = await run_calls(t)
    assert shown == ["<ToolContext of call c1 to t>", "<CancelSignal reason=None>"]
    assert (repr(t), repr(create_agent(id="a"))) == ("<Tool t>", "<Agent a>")
    assert {run, pickle.loads(pickle.dumps(run))} == {run}
    assert pickle.loads(pickle.dumps(run.messages)) == copy.copy(run.messages)


async def test_input_may_be_a_users_message_but_not_a_list_of_them():
    agent, message = create_agent(id="a"), Message("user", "hi")
    assert (await agent.run(message, client=ScriptedClient("ok"))).messages[0] == message
    await failure(agent.run([message], client=ScriptedClient("ok")), TypeError, "history=")


async def test_an_exception_that_cannot_be_printed_is_reported_by_its_type():
    class MuteError(Exception):
        def __str__(self):
            raise ValueError

    await failure(run_calls(sleeper("t", result=MuteError())), ToolFailedError, "raised MuteError$")


async def test_every_error_of_a_tools_own_nursery_is_reported():
    async def fail(error):
        raise error

    async def fan_out(input):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(fail, KeyError())
            nursery.start_soon(fail, OSError())

    error = await failure(run_calls(define_tool(id="t", execute=fan_out)), ToolFailedError)
    assert "KeyError" in str(error)
    assert "OSError" in str(error)
    assert len(error.__cause__.exceptions) == 2


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda context: context.defer("close"), "defer takes a function"),
        (lambda context: context.signal.on_cancel(trio.sleep_forever), "plain function"),
    ],
)
async def test_a_misuse_of_the_context_fails_the_call_and_says_why(misuse, message):
    t = define_tool(id="t", execute=lambda input, context: misuse(context))
    await failure(run_calls(t), ToolFailedError, message)


async def test_a_callback_before_the_call_has_no_deadline_and_cannot_defer():
    remaining = []

    def ask(input, context):
        remaining.append(context.signal.remaining)
        context.defer(print)

    t = sleeper("t", require_approval=ask, timeout=3)
    await failure(run_calls(t), ToolFailedError, "only while the tool is running")
    assert remaining == [float("inf")]


async def test_an_approval_check_that_raises_never_lets_the_call_run():
    log = []
    t = sleeper("t", log=log, require_approval=lambda input: input["missing"])
    run = await run_calls(t, on_tool_error="return-to-model")
    assert (told(run), log) == (["KeyError: 'missing'"], [])


async def test_an_approved_call_is_checked_against_its_tool_as_it_now_is():
    log, client = [], ScriptedClient(calls("t"), "done")
    agent = create_agent(id="a", tools=[sleeper("t", require_approval=True)])
    run = await agent.run("go", client=client)
    stricter = sleeper("t", log=log, parameters={"required": ["reason"]})
    run = await agent.continue_run(run, client=client, approvals=["c1"], tools=[stricter])
    assert (outcomes(run), log) == (["failed"], [])
    assert "reason" in told(run)[0]


async def test_a_paused_child_needs_the_same_agent_behind_its_tool():
    child = create_agent(id="child", tools=[sleeper("t", require_approval=True)])
    agent = create_agent(id="a", tools=[child.as_tool()])
    client = ScriptedClient(delegate("d"), calls("t"), "done")
    run = await agent.run("go", client=client)
    assert pending(run) == [("d/c1", "approval")]

    other = attrs.evolve(agent, tools=[create_agent(id="other").as_tool(id="child")])
    await failure(other.continue_run(run, client=client), ValueError, "now runs 'other'")
    plain = attrs.evolve(agent, tools=[sleeper("child")])
    await failure(plain.continue_run(run, client=client), ValueError, "no longer has")
    assert (await plain.continue_run(run, client=client, rejections=["d"])).output == "done"


async def test_a_child_that_had_answered_is_not_asked_again():
    failures = [KeyError()]

    async def fail_once(input, context, call_next):
        result = await call_next(input)
        if failures:
            raise failures.pop()
        return result

    tools = [create_agent(id="child").as_tool()]
    agent = create_agent(id="a", tools=tools, tool_middleware=[fail_once])
    client = ScriptedClient(delegate("d"), "answer", "done")
    error = await failure(agent.run("go", client=client), ToolFailedError)
    assert told(await agent.continue_run(error.run, client=client)) == ["answer"]
    assert len(client.requests) == 3


async def test_a_review_that_never_finished_is_dropped_with_its_reviewer():
    agent = create_agent(id="a", human_review=lambda review: Review(None))
    error = await failure(agent.run("go", client=ScriptedClient("done")), AgentError, "callback")
    run = await agent.continue_run(error.run, client=ScriptedClient(), human_review=None)
    assert run.output == "done"


async def test_a_validator_functions_own_words_are_the_error_for_plain_text():
    def no(value):
        raise ValueError("too vague")

    agent = create_agent(id="a", output_schema=no, max_repairs=0)
    error = await failure(agent.run("go", client=ScriptedClient("hm")), SchemaValidationError)
    assert "too vague" in str(error)
    assert "JSON" not in str(error)


async def test_a_client_that_returns_something_else_is_named():
    class Careless:
        async def generate(self, request, sink):
            return "hi"

    await failure(create_agent(id="a").run("go", client=Careless()), ModelError, "returned str")


async def test_a_run_of_another_agent_is_not_restored():
    run = await create_agent(id="a").run("go", client=ScriptedClient(ModelResponse("ok")))
    await failure(create_agent(id="b").restore(run), ValueError, "belongs to agent 'a'")


async def test_a_request_and_its_parallel_guardrail_that_both_fail_give_one_error(autojump_clock):
    async def guard(text):
        try:
            await trio.sleep_forever()
        finally:
            raise ModelError("classifier down")

    agent = create_agent(id="a", parallel_guardrails=[guard])
    error = await failure(agent.run("go", client=ScriptedClient(ModelError("down"))), ModelError)
    assert [str(each) for each in (error, *error.others)] == ["down", "classifier down"]


async def test_the_blocks_own_error_mentions_a_failure_that_nobody_read(autojump_clock):
    async def body():
        async with create_agent(id="a").stream(
            "go", client=ScriptedClient(ModelError("down"))
        ) as s:
            await s.text().aclose()
            await trio.sleep(1)
            raise KeyError

    error = await failure(body(), KeyError)
    assert error.__notes__ == ["The run had failed too: ModelError: down"]


def test_running_on_asyncio_says_what_to_use_instead():
    with pytest.raises(RuntimeError, match=r"agents run on Trio.*Bridge"):
        asyncio.run(create_agent(id="a").run("go", client=ScriptedClient("done")))
