import threading

import attrs
import pytest
import trio

from tests.engine.test_stream import Typist, read
from tests.scripts import calls, failure, run_calls, sleeper, told
from trio_agent import (
    AgentError,
    GuardrailError,
    ModelError,
    ModelResponse,
    Run,
    RunConflictError,
    SchemaValidationError,
    ToolCall,
    ToolTimeoutError,
    Usage,
    create_agent,
    define_tool,
)
from trio_agent.testing import ScriptedClient


def refuse_secrets(text):
    if "secret" in text:
        raise GuardrailError("no secrets")


def after(seconds, guardrail=lambda text: None):
    async def slow(text, turn):
        await trio.sleep(seconds)
        return guardrail(text)

    return slow


async def test_input_guardrails_rewrite_in_order_before_the_model_sees_anything():
    agent = create_agent(id="a", input_guardrails=[str.strip, lambda text: f"<{text}>"])
    client = ScriptedClient("done")
    run = await agent.run(" go ", client=client)
    assert client.requests[0].messages[0].text == "<go>"
    assert Run.from_json(run.to_json()).messages[0].text == "<go>"


@pytest.mark.parametrize("kind", ["input_guardrails", "parallel_guardrails"])
async def test_refused_input_stays_out_of_the_conversation(autojump_clock, kind):
    log = []
    agent = create_agent(
        id="a", tools=[sleeper("t", log=log)], **{kind: [after(1, refuse_secrets)]}
    )
    run = agent.run("a secret", client=ScriptedClient(ModelResponse("", calls("t"), Usage(3))))
    run = (await failure(run, GuardrailError, "no secrets")).run
    assert (run.messages, log) == ((), [])
    assert run.usage.total_tokens == (3 if kind == "parallel_guardrails" else 0)
    await failure(agent.continue_run(run, client=ScriptedClient()), ValueError, "human_input")
    run = await agent.continue_run(run, client=ScriptedClient("ok"), human_input="fine")
    assert [message.text for message in run.messages] == ["fine", "ok"]


async def test_a_cancellation_waits_for_the_check_of_the_input(autojump_clock):
    agent, events = create_agent(id="a", parallel_guardrails=[after(2, refuse_secrets)]), []
    with trio.move_on_after(1):
        run = agent.run("secret", client=ScriptedClient("leak"), on_event=events.append)
        await failure(run, GuardrailError)
    assert (events[-1].run.messages, trio.current_time()) == ((), 2)
    assert "leak" not in repr(events)


async def test_a_parallel_check_overlaps_the_request_and_holds_its_deltas(autojump_clock):
    agent = create_agent(id="a", parallel_guardrails=[after(2.5)])
    async with agent.stream("go", client=Typist()) as stream:
        live = [(trio.current_time(), delta) async for delta in stream.text()]
    assert live == [(2.5, "a"), (2.5, "b"), (3, "c")]


async def test_a_parallel_refusal_hangs_up_and_publishes_nothing(autojump_clock):
    client = Typist()
    agent = create_agent(id="a", parallel_guardrails=[after(1.5, refuse_secrets)])
    events = []
    async with agent.stream("secret", client=client, on_event=events.append) as stream:
        await failure(stream.result(), GuardrailError)
    assert client.hung_up == 1.5
    assert not any(event.type.startswith("response") for event in events)


async def test_a_message_sent_into_a_stream_is_checked_too(autojump_clock):
    agent = create_agent(id="a", input_guardrails=[str.upper])
    async with agent.stream("go", client=Typist("a")) as stream:
        await trio.sleep(0.5)
        stream.send("more")
        run = await stream.result()
    assert [message.text for message in run.messages] == ["GO", "a", "MORE", "a"]


async def test_nothing_of_an_answer_is_seen_before_its_guardrail_rewrites_it(autojump_clock):
    agent = create_agent(id="a", output_guardrails=[lambda text: text.replace("xyz", "***")])
    async with agent.stream("go", client=Typist("a xyz")) as stream:
        assert await read(stream.text()) == ["a ***"]
    run = await stream.result()
    assert run.output == "a ***"
    assert "xyz" not in run.to_json() + repr(await read(stream.events()))


async def test_a_refused_answer_is_dropped_but_paid_for():
    agent = create_agent(id="a", output_guardrails=[refuse_secrets])
    client = ScriptedClient(ModelResponse("the secret", usage=Usage(7)), "fine")
    run = (await failure(agent.run("go", client=client), GuardrailError)).run
    assert (run.steps, run.usage) == ((), Usage(7))
    assert (await agent.continue_run(run, client=client)).output == "fine"


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"input_guardrails": [lambda text: False]}, "raise GuardrailError"),
        ({"parallel_guardrails": [str.upper]}, "too late to rewrite"),
        ({"run_middleware": [lambda turn, call_next: None]}, "must await call_next"),
    ],
)
async def test_a_misused_hook_fails_the_run_and_says_why(options, said):
    await failure(
        create_agent(id="a", **options).run("go", client=ScriptedClient("x")), AgentError, said
    )


async def test_middleware_nests_in_order_and_reaches_sub_agents():
    log = []

    def around(name):
        async def middleware(*arguments):
            *passed, call_next = arguments
            log.append(f"{name}(")
            result = await call_next(*{"r": (), "m": passed, "t": passed[:1]}[name[0]])
            log.append(")")
            return result

        return middleware

    child = create_agent(id="child", model_middleware=[around("m2")])
    agent = create_agent(
        id="a",
        tools=[child.as_tool()],
        run_middleware=[around("r")],
        model_middleware=[around("m1")],
        tool_middleware=[around("t1"), around("t2")],
    )
    client = ScriptedClient([ToolCall("c", "child", {"input": "x"})], "inner", "done")
    await agent.run("go", client=client)
    assert "".join(log) == "r(m1()t1(t2(r(m1(m2()))))m1())"


async def test_model_middleware_can_change_the_request_or_answer_by_itself():
    async def cache(request, sink, call_next):
        if request.messages[0].text == "known":
            return ModelResponse("cached")
        return await call_next(attrs.evolve(request, model="other"), sink)

    agent, client = (
        create_agent(id="a", model_middleware=[cache]),
        ScriptedClient(lambda r: r.model),
    )
    assert (await agent.run("known", client=client)).output == "cached"
    assert (await agent.run("new", client=client)).output == "other"


async def test_tool_middleware_is_inside_the_timeout_and_the_validation(autojump_clock):
    async def replace(input, context, call_next):
        await trio.sleep(2)
        return "replaced"

    assert told(await run_calls(sleeper("t"), tool_middleware=[replace])) == ["replaced"]
    await failure(run_calls(sleeper("t", timeout=1), tool_middleware=[replace]), ToolTimeoutError)
    typed = sleeper("t", output_schema=int)
    await failure(run_calls(typed, tool_middleware=[replace]), SchemaValidationError)


async def test_middleware_that_reads_the_signal_does_not_undo_finished_work(autojump_clock):
    async def pay(input):
        with trio.CancelScope(shield=True):
            await trio.sleep(2)
        return "paid"

    async def trace(input, context, call_next):
        try:
            return await call_next(input)
        finally:
            reasons.append(context.signal.reason)

    reasons, tools = [], [define_tool(id="pay", execute=pay), sleeper("bad", 1, OSError())]
    error = await failure(run_calls(*tools, tool_concurrency=2, tool_middleware=[trace]))
    assert (told(error.run), reasons) == (["paid"], [None, "sibling_failed"])


@pytest.mark.parametrize("own_timeout", [None, 600])
async def test_middleware_that_cancels_a_thread_times_its_call_out(own_timeout):
    scope, reasons = trio.CancelScope(), []

    def wait_for_signal(input, context):
        fired = threading.Event()
        context.signal.on_cancel(fired.set)
        trio.from_thread.run_sync(scope.cancel)
        fired.wait(60)
        reasons.append(context.signal.reason)

    async def deadline(input, context, call_next):
        with scope:
            return await call_next(input)

    t = define_tool(id="t", execute=wait_for_signal, timeout=own_timeout)
    await failure(run_calls(t, tool_middleware=[deadline]), ToolTimeoutError, "in its middleware")
    assert reasons == ["timeout"]


async def test_a_message_is_refused_once_only_run_middleware_is_left(autojump_clock):
    async def linger(turn, call_next):
        await call_next()
        await trio.sleep(2)

    agent = create_agent(id="a", run_middleware=[linger])
    async with agent.stream("go", client=ScriptedClient("done")) as stream:
        await trio.sleep(1)
        with pytest.raises(RunConflictError, match="not sent"):
            stream.send("more")
        assert len((await stream.result()).messages) == 2


async def test_a_message_that_awaits_its_check_does_not_hide_the_reply_before_it(autojump_clock):
    agent = create_agent(id="a", input_guardrails=[refuse_secrets])
    async with agent.stream("go", client=Typist()) as stream:
        await trio.sleep(1.5)
        stream.send("more")
        events = [event async for event in stream.events()]
    assert [e.response.text for e in events if e.type == "model.completed"] == ["abc", "abc"]


async def test_a_refusal_and_a_failed_request_at_one_moment_are_one_error_with_both(autojump_clock):
    async def refuse(text):
        try:
            await trio.sleep_forever()
        finally:
            raise GuardrailError("no")

    agent = create_agent(id="a", parallel_guardrails=[refuse])
    error = await failure(agent.run("go", client=ScriptedClient(ModelError("down"))))
    assert {type(each) for each in (error, *error.others)} == {GuardrailError, ModelError}


async def test_an_answer_is_rewritten_outside_a_stream_too():
    agent = create_agent(id="a", output_guardrails=lambda text: "clean")
    run = await agent.run("go", client=ScriptedClient("secret"))
    assert (run.output, "secret" in run.to_json()) == ("clean", False)


async def test_deltas_wait_for_both_a_parallel_and_an_output_guardrail(autojump_clock):
    checks = {"parallel_guardrails": lambda text: None, "output_guardrails": lambda text: "clean"}
    async with create_agent(id="a", **checks).stream("go", client=Typist()) as stream:
        assert [delta async for delta in stream.text()] == ["clean"]


async def test_a_plain_tool_whose_middleware_has_given_up_gets_no_thread():
    async def give_up(input, context, call_next):
        with trio.move_on_after(0):
            return await call_next(input)
        return "skipped"

    ran = []
    run = await run_calls(define_tool(id="t", execute=ran.append), tool_middleware=give_up)
    assert (told(run), ran) == (["skipped"], [])
