"""The protocol: chats, tools and interrupts, with and without a store."""

import base64
import subprocess
import sys

import attrs
import pytest
import trio

from trio_agent import (
    Final,
    Image,
    ModelResponse,
    Review,
    ToolCall,
    ToolContext,
    create_agent,
    define_tool,
    step_count_is,
    tool,
)
from trio_agent.integrations.asgi import Caller, create_app
from trio_agent.integrations.asgi._request import LEFT_OUT
from trio_agent.stores import MemoryStore
from trio_agent.testing import ScriptedClient

from .asgi_client import Chat, answers, in_process

YES, NO = {"approved": True}, {"approved": False, "reason": "too much"}


@pytest.fixture(params=["no store", "store"])
def store(request):
    return MemoryStore() if request.param == "store" else None


@tool
async def scan(path: str):
    yield {"done": 1}
    yield "nearly"
    yield Final({"files": 2})


def payer(paid):
    @tool(require_approval=True)
    async def pay(amount: int):
        paid.append(amount)
        return "paid"

    return pay


def chat_with(client, store, *, app=None, **options):
    agent = create_agent(id="a", **options)
    return Chat(in_process(create_app(agent, client=client, store=store, **app or {})))


def seen(request):
    return [(message.role, message.text) for message in request.messages]


async def test_a_run_with_a_tool_is_told_in_ag_ui_events(store):
    calls = ModelResponse("Looking.", [ToolCall("c1", "scan", {"path": "."})])
    reply = await chat_with(ScriptedClient(calls, "Two."), store, tools=[scan]).say("Count")

    text = ["TEXT_MESSAGE_START", "TEXT_MESSAGE_CONTENT", "TEXT_MESSAGE_END"]
    assert [event["type"] for event in reply] == [
        "RUN_STARTED", *text, "TOOL_CALL_START", "TOOL_CALL_ARGS", "TOOL_CALL_END",
        "ACTIVITY_SNAPSHOT", "ACTIVITY_SNAPSHOT", "TOOL_CALL_RESULT", *text, "RUN_FINISHED",
    ]  # fmt: skip
    progress = [event["content"]["value"] for event in reply.of("ACTIVITY_SNAPSHOT")]
    assert progress == [{"done": 1}, "nearly"]
    assert reply.results == [("c1", '{"files":2}')]
    assert (reply.outcome, reply[-1]["result"]) == ("success", "Two.")


async def test_the_model_sees_earlier_turns_once_with_their_tool_results(store):
    client = ScriptedClient(ToolCall("c1", "scan", {"path": "."}), "Two.", "Yes.", "Bye.")
    chat = chat_with(client, store, tools=[scan])
    for text in ("Count", "Sure?", "Thanks"):
        await chat.say(text)

    assert seen(client.requests[-1]) == [
        ("user", "Count"), ("assistant", ""), ("tool", '{"files":2}'), ("assistant", "Two."),
        ("user", "Sure?"), ("assistant", "Yes."), ("user", "Thanks"),
    ]  # fmt: skip


async def test_a_new_thread_may_begin_with_earlier_turns(store):
    chat = chat_with(client := ScriptedClient("Ada.", "Yes."), store)
    chat.messages = [
        {"id": "1", "role": "user", "content": "I am Ada"},
        {"id": "2", "role": "assistant", "content": "Hello"},
    ]
    await chat.say("Who am I?")
    await chat.say("Sure?")

    assert seen(client.requests[1]) == chat.transcript[:-1]
    assert len(chat.transcript) == 6


async def test_a_message_that_got_no_reply_reaches_the_model_once(store):
    chat = chat_with(client := ScriptedClient(RuntimeError(), "Hello"), store)
    assert (await chat.say("one")).outcome == "run_failed"
    await chat.say("two")

    assert "\n\n".join(text for _, text in seen(client.requests[1])) == "one\n\ntwo"


async def test_a_client_that_reuses_its_ids_still_gets_a_run_for_each_message(store):
    chat = chat_with(ScriptedClient(lambda request: request.messages[-1].text, repeat=True), store)
    for text in ("one", "two"):
        messages = [{"id": "m", "role": "user", "content": text}]
        assert (await chat.say(runId="r", messages=messages)).text == text


async def test_inline_images_reach_the_model_and_it_is_told_of_what_it_cannot_read(store):
    inline = {"type": "data", "value": base64.b64encode(b"png").decode(), "mimeType": "image/png"}
    parts = [
        {"type": "text", "text": "Look"},
        {"type": "image", "source": inline},
        {"type": "image", "source": {"type": "url", "value": "https://example.invalid/a.png"}},
        {"type": "audio", "source": inline | {"mimeType": "audio/wav"}},
        {"type": "image", "source": inline | {"mimeType": "image/tiff"}},
    ]
    chat = chat_with(client := ScriptedClient("Nice"), store)
    await chat.say(parts)

    (message,) = client.requests[0].messages
    assert message.text.splitlines() == ["Look", LEFT_OUT, LEFT_OUT, LEFT_OUT]
    assert message.attachments == (Image(b"png", "image/png"),)
    await chat.say()
    assert chat.messages[0]["content"] == [{"type": "text", "text": message.text}, parts[1]]


async def test_what_a_later_version_may_add_does_not_fail_the_run(store):
    messages = [
        {"id": "1", "role": "critic", "content": "Hm"},
        {"id": "2", "role": "user", "content": [{"type": "scent", "source": {"type": "jar"}}]},
    ]
    chat = chat_with(client := ScriptedClient("Sorry?"), store)
    reply = await chat.send(chat.body() | {"messages": messages, "mood": "calm"})
    assert (reply.outcome, seen(client.requests[0])) == ("success", [("user", LEFT_OUT)])


async def test_a_typed_output_is_the_result_as_json(store):
    @attrs.frozen
    class Count:
        files: int

    reply = await chat_with(ScriptedClient('{"files": 2}'), store, output_schema=Count).say("Go")
    assert reply[-1]["result"] == {"files": 2}


async def test_a_run_that_a_limit_stops_is_not_a_success(store):
    client = ScriptedClient(ToolCall("c1", "scan", {"path": "."}))
    reply = await chat_with(client, store, tools=[scan], stop_when=step_count_is(1)).say("Go")
    assert (reply.outcome, reply[-1]["metadata"]) == ("cancelled", {"stopReason": "step_count:1"})


async def test_each_call_gets_one_result_whether_approved_rejected_abandoned_or_mistaken(store):
    calls = [ToolCall(f"c{n}", "pay", {"amount": n}) for n in (1, 2, 3)] + [ToolCall("c4", "nope")]
    client = ScriptedClient(calls, "Done.")
    chat = chat_with(client, store, tools=[payer(paid := [])])
    paused = await chat.say("Pay")

    assert paused.results == [("c4", "The call failed.")]
    assert [(each["reason"], each["toolCallId"]) for each in paused.interrupts] == [
        ("tool_call", "c1"), ("tool_call", "c2"), ("tool_call", "c3"),
    ]  # fmt: skip
    assert paid == []

    reply = await chat.answer(paused, YES, NO, None)
    rejected = "The call was rejected."
    assert reply.results == [("c1", "paid"), ("c2", rejected), ("c3", rejected)]
    assert (paid, reply.text, reply.of("TOOL_CALL_START")) == ([1], "Done.", [])
    assert "too much" in client.requests[1].messages[3].text


async def test_an_approval_sent_twice_runs_its_tool_once(store):
    client = ScriptedClient(ToolCall("c1", "pay", {"amount": 1}), "Done.")
    chat = chat_with(client, store, tools=[payer(paid := [])])
    body = chat.body(resume=answers(await chat.say("Pay"), YES))
    async with trio.open_nursery() as nursery:
        for _ in range(5):
            nursery.start_soon(Chat(chat.http).send, body)
    again = await Chat(chat.http).send(body)

    assert paid == [1]
    assert again.outcome == "success"


async def test_an_old_approval_does_not_answer_the_next_question(store):
    calls = [ToolCall("c", "pay", {"amount": amount}) for amount in (1, 1000)]
    chat = chat_with(ScriptedClient(*calls), store, tools=[payer(paid := [])])
    first = await chat.say("Pay")
    second = await chat.answer(first, YES)

    assert (await chat.answer(first, YES)).interrupts == second.interrupts
    assert paid == [1]


@pytest.mark.parametrize("payload", [True, "yes", {"approved": "yes"}, {"approved": 1}, {}])
async def test_only_a_true_approved_approves(store, payload):
    client = ScriptedClient(ToolCall("c1", "pay", {"amount": 1}), "Done.")
    chat = chat_with(client, store, tools=[payer(paid := [])])
    paused = await chat.say("Pay")

    assert ((await chat.answer(paused, payload)).outcome, paid) == ("invalid_answer", [])
    assert ((await chat.answer(paused, YES)).outcome, paid) == ("success", [1])


async def test_open_interrupts_must_all_be_answered_before_the_thread_goes_on(store):
    client = ScriptedClient([ToolCall(f"c{n}", "pay", {"amount": n}) for n in (1, 2)], "Fine.")
    chat = chat_with(client, store, tools=[payer(paid := [])])
    paused = await chat.say("Pay")

    assert (await chat.say(resume=answers(paused, YES, YES)[:1])).outcome == "interrupt_pending"
    assert (await chat.say("Never mind")).outcome == "interrupt_pending"
    assert (await chat.answer(paused, None, None)).text == "Fine."
    assert (paid, seen(client.requests[1])[-1]) == ([], ("user", "Never mind"))
    ids = {message["id"] for message in chat.messages}
    await chat.say()
    assert chat.transcript[-2:] == [("user", "Never mind"), ("assistant", "Fine.")]
    assert {message["id"] for message in chat.messages} == ids


async def test_a_message_is_not_lost_beside_an_answer_that_someone_else_has_given(store):
    client = ScriptedClient(ToolCall("c1", "pay", {"amount": 1}), "Done.", "It is paid.")
    chat = chat_with(client, store, tools=[payer(paid := [])])
    paused = await chat.say("Pay")
    await Chat(chat.http).answer(paused, YES)

    assert (await chat.answer(paused, YES, text="Any news?")).text == "It is paid."
    assert (paid, seen(client.requests[2])[-1]) == ([1], ("user", "Any news?"))


async def test_answers_with_a_message_can_be_sent_again_to_catch_up():
    client = ScriptedClient(ToolCall("c1", "pay", {"amount": 1}), "Fine.")
    chat = chat_with(client, MemoryStore(), tools=[payer([])])
    paused = await chat.say("Pay")
    body = chat.body("Never mind", resume=answers(paused, None))
    replies = [await Chat(chat.http).send(body) for _ in range(2)]

    assert ([reply[-1]["result"] for reply in replies], len(client.requests)) == (["Fine."] * 2, 2)


@pytest.mark.parametrize("guardrails", [[], [str.upper]])
@pytest.mark.parametrize("since", [[], ["And now?"]])
async def test_a_message_that_came_with_answers_begins_no_run_if_it_comes_again(guardrails, since):
    client = ScriptedClient(ToolCall("c1", "pay", {"amount": 1}), "Fine.", repeat=True)
    chat = chat_with(client, MemoryStore(), tools=[payer([])], input_guardrails=guardrails)
    paused = await chat.say("Pay")
    await chat.send(body := chat.body("Never mind", resume=answers(paused, None)))
    for text in since:
        await chat.say(text)

    assert (await Chat(chat.http).send(body))[-1]["result"] == "Fine."
    assert len(client.requests) == 2 + len(since)


async def test_a_message_beside_old_answers_is_refused_and_not_dropped_while_a_run_works():
    async def reply(_request):
        replies.append(await chat.answer(paused, YES, text="Any news?"))
        return "Done."

    replies, client = [], ScriptedClient(ToolCall("c1", "pay", {"amount": 1}), reply)
    chat = chat_with(client, MemoryStore(), tools=[payer([])])
    paused = await chat.say("Pay")
    with trio.fail_after(20):
        await Chat(chat.http).answer(paused, YES)
    assert [each.outcome for each in replies] == ["thread_busy"]


async def test_a_caller_who_may_edit_replaces_the_input_with_a_valid_one(store):
    client = ScriptedClient(ToolCall("c1", "pay", {"amount": 9}), "Done.")
    app = {"identify": lambda _: Caller("ada", decides=["approval", "edit"])}
    chat = chat_with(client, store, app=app, tools=[payer(paid := [])])
    paused = await chat.say("Pay")

    assert "editedArgs" in paused.interrupts[0]["responseSchema"]["properties"]
    invalid = await chat.answer(paused, YES | {"editedArgs": {"amount": "5"}})
    await chat.answer(paused, YES | {"editedArgs": {"amount": 5}})
    assert (invalid.outcome, paid) == ("invalid_answer", [5])


async def test_an_interactive_tool_takes_the_payload_as_its_result(store):
    ask = define_tool(id="ask", on_tool_called=lambda _input, _context: None)
    chat = chat_with(ScriptedClient(ToolCall("c1", "ask"), "Blue it is."), store, tools=[ask])
    paused = await chat.say("Paint")

    assert paused.results == []
    assert (await chat.answer(paused, {"colour": "blue"})).results == [("c1", '{"colour":"blue"}')]


async def test_a_review_is_accepted_or_sent_back(store):
    client = ScriptedClient("Draft", "Better")
    chat = chat_with(client, store, human_review=lambda _: Review("Check it", {"n": 1}))
    first = await chat.say("Write")
    second = await chat.answer(first, {"approved": False, "reason": "Shorter"})

    assert first.interrupts[0]["message"] == "Check it"
    assert seen(client.requests[1])[-1] == ("user", "Shorter")
    assert (await chat.answer(first, YES)).outcome == "interrupt"
    assert (await chat.answer(second, YES))[-1]["result"] == "Better"


async def test_a_sub_agents_approval_is_bound_to_the_call_that_the_client_saw(store):
    child = create_agent(id="child", tools=[payer(paid := [])])
    client = ScriptedClient(
        ToolCall("c1", "child", {"input": "pay"}), ToolCall("k", "pay", {"amount": 3}), "ok", "Done"
    )
    chat = chat_with(client, store, tools=[child.as_tool()])
    paused = await chat.say("Pay")

    (interrupt,) = paused.interrupts
    assert (interrupt["toolCallId"], interrupt["metadata"]["input"]) == ("c1", {"amount": 3})
    reply = await chat.answer(paused, YES)
    assert (reply.results, paid) == ([("c1/k", "paid"), ("c1", "ok")], [3])


async def test_a_stored_thread_carries_its_state_and_each_request_brings_its_deps():
    @tool
    async def count(context: ToolContext):
        context.set_state(context.state + 1 if context.state else 1)
        return f"{context.state} {context.deps}"

    requests = iter("ab")
    app = {"identify": lambda _: Caller("ada", next(requests))}
    client = ScriptedClient(*[ToolCall("c", "count"), "ok"] * 2)
    chat = chat_with(client, MemoryStore(), app=app, tools=[count])

    assert [(await chat.say("Go")).results[0][1] for _ in range(2)] == ["1 a", "2 b"]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"client": object()}, "generate method"),
        ({"store": "sqlite:///runs.db"}, "must be a Store"),
        ({"identify": "ada"}, "must be a function"),
        ({"reveal": ["secrets"]}, "not 'secrets'"),
        ({"reveal": "state"}, "not a string"),
        ({"max_body_bytes": 0}, "max_body_bytes"),
    ],
)
def test_a_bad_argument_is_named(options, error):
    with pytest.raises((TypeError, ValueError), match=error):
        create_app(create_agent(id="a"), **{"client": ScriptedClient()} | options)


def test_a_missing_extra_is_named():
    code = "import sys; sys.modules['starlette'] = None; import trio_agent.integrations.asgi"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install 'trio-agent[asgi]'" in result.stderr
