"""Repeats, edits and regeneration; runs that wait; outages; and what a page or a caller adds."""

import contextlib
import json
import re
import types

import attrs
import pytest
import trio

from trio_agent import (
    GuardrailError,
    ModelError,
    ModelResponse,
    Offer,
    StoreError,
    ToolCall,
    ToolContext,
    create_agent,
    define_tool,
    tool,
)
from trio_agent.integrations.asgi import Caller, _memory, _sse, create_app
from trio_agent.stores import MemoryStore
from trio_agent.testing import ScriptedClient, Streamed
from trio_agent.toolsets import tool_search

from .asgi_client import Chat, answers, in_process
from .test_asgi import NO, YES, chat_with, payer, seen, store  # noqa: F401
from .test_asgi_lifetime import call, statuses

# ruff: noqa: F811

PAY = ToolCall("c1", "pay", {"amount": 1})


def echo(request):
    """Calls the tool that a message names, and otherwise lists the user's messages."""
    last = request.messages[-1]
    if last.role == "user" and last.text in [each.id for each in request.tools]:
        return ToolCall("", last.text)
    return " ".join(each.text for each in request.messages if each.role == "user")


def echoing(store=None, *, app=None, **options):
    return chat_with(ScriptedClient(echo, repeat=True), store, app=app, **options)


@tool
async def count(context: ToolContext):
    context.set_state((context.state or 0) + 1)
    return context.state


# Repeats and branches


async def test_a_message_that_is_sent_again_runs_no_tool_again(store):
    chat = echoing(store, tools=[count])
    body = chat.body("count")
    replies = [await Chat(chat.http).send(body | {"runId": id}) for id in ("1", "1", "2", "2", "1")]

    assert [reply.results for reply in replies] == [[("call_1", "1")]] * 5
    ids = [reply.of("TEXT_MESSAGE_START")[0]["messageId"] for reply in replies]
    assert ids[0] == ids[1] != ids[2] == ids[3] == ids[4]


async def test_a_retry_with_a_new_run_id_gets_the_answer_that_nobody_has_seen(autojump_clock):
    client = ScriptedClient(Streamed(5, "Hello"))
    app = create_app(create_agent(id="a"), client=client, store=MemoryStore())
    async with app.lifespan():
        with trio.move_on_after(1):
            await (chat := Chat(in_process(app))).say("Hi")
        await trio.sleep(10)
        assert ((await chat.say()).text, len(client.requests)) == ("Hello", 1)


async def test_a_message_whose_process_was_killed_begins_no_second_run():
    @tool
    async def charge():
        charges.append(1)
        for each in commits:
            await survivor.commit(each)
        survivor.lease = 1e-9
        last = commits[-1]
        await survivor.commit(
            attrs.evolve(last, position=last.position + len(last.entries), entries=[])
        )
        survivor.lease = 30

    class Recording(MemoryStore):
        async def commit(self, commit):
            await super().commit(commit)
            commits.append(commit)

    charges, commits, survivor = [], [], MemoryStore()
    chat = echoing(Recording(), tools=[charge])
    await chat.send(body := chat.body("charge"))
    reply = await echoing(survivor, tools=[charge]).send(body | {"runId": "another"})

    assert reply.interrupts[0]["metadata"]["kind"] == "interrupted"
    assert (charges, len(await survivor.list())) == ([1], 1)


async def test_a_run_that_keeps_killing_its_process_is_cancelled(virtual_clock):
    class Mortal(MemoryStore):
        dead = False

        async def commit(self, commit):
            if not self.dead:  # a dead process saves nothing
                await super().commit(commit)

    @tool(idempotent=True)
    async def crash():
        entered.append(1)
        mortal.dead = True

    entered, mortal, body = [], Mortal(), Chat(None).body("crash")
    for _ in range(5):
        reply = await echoing(mortal, tools=[crash]).send(body)
        mortal.dead = False
        await trio.sleep(mortal.lease + 1)
    assert (len(entered), reply[-1]["metadata"]) == (3, {"stopReason": "crashed"})


@pytest.mark.parametrize("guardrails", [[], [lambda text: text.strip()]])
@pytest.mark.parametrize("id", [{}, {"id": "new"}])
async def test_an_edit_goes_back_to_the_messages_and_the_state_before_it(store, id, guardrails):
    chat = echoing(store, tools=[count], input_guardrails=guardrails)
    for text in ("count", "two ", "count"):
        await chat.say(text)
    old = chat.body()
    chat.messages = [*chat.messages[:4], chat.messages[4] | {"content": "count"} | id]

    reply = await chat.say()
    assert (reply.text, reply.results[0][1]) == ("count count", "2")
    assert (await chat.say("more")).text == "count count more"
    replayed = await Chat(chat.http).send(old | {"messages": old["messages"][:-3]})
    assert replayed[-1]["result"] == "count count more"


async def test_an_edit_inside_a_branchs_history_finds_the_state_of_that_time():
    chat = echoing(tools=[count])
    for text in ("count", "count", "three"):
        await chat.say(text)
    for place, text in ((8, "trois"), (4, "two")):
        chat.messages = [*chat.messages[:place], chat.messages[place] | {"content": text}]
        await chat.say()
    assert (await chat.say("count")).results[0][1] == "2"


async def test_a_tab_that_shows_an_older_branch_goes_on_from_what_it_shows():
    first = echoing()
    for text in ("one", "two"):
        await first.say(text)
    second = Chat(first.http)
    second.messages = first.messages[:2]

    assert (await second.say("deux")).text == "one deux"
    assert (await first.say("three")).text == "one two three"


async def test_a_request_with_only_its_new_message_goes_on_from_the_end():
    chat = echoing()
    assert [(await Chat(chat.http).say(text)).text for text in "abc"] == ["a", "a b", "a b c"]


async def test_an_edit_during_a_pause_takes_the_call_out_of_the_queue():
    client, kept = ScriptedClient(PAY, "Fine."), MemoryStore()
    chat = chat_with(client, kept, tools=[payer(paid := [])])
    paused = await chat.say("Pay")
    chat.messages = [chat.messages[0] | {"content": "Wait"}]
    await chat.answer(paused, None)

    assert (seen(client.requests[1]), paid) == ([("user", "Wait")], [])
    assert await statuses(kept) == ["completed", "cancelled"]


async def test_an_edit_that_comes_with_each_approval_reaches_the_model_once():
    client = ScriptedClient(PAY, attrs.evolve(PAY, id="c2"), "Done.")
    chat = chat_with(client, None, tools=[payer([])], input_guardrails=[str.upper])
    reply = await chat.say("pay")
    edited = chat.messages[0] | {"content": "pay twice"}
    for _ in range(2):
        reply = await chat.say(messages=[edited], resume=answers(reply, YES))

    texts = [text for role, text in seen(client.requests[-1]) if role == "user"]
    assert (texts, reply.text) == (["PAY", "PAY TWICE"], "Done.")


async def test_a_message_that_its_guardrail_refused_is_not_joined_to_the_next():
    def guard(text):
        if text == "bad":
            raise GuardrailError

    chat = echoing(input_guardrails=[guard])
    assert (await chat.say("bad")).outcome == "run_failed"
    assert (await chat.say("good")).text == "good"


async def test_repeats_that_arrive_while_a_guardrail_works_share_one_run(autojump_clock):
    async def slow(_text):
        await trio.sleep(5)

    client, texts = ScriptedClient("Hello"), []
    body = (chat := chat_with(client, None, input_guardrails=[slow])).body("Hi")

    async def send(id):
        texts.append((await Chat(chat.http).send(body | {"runId": id})).text)

    async with trio.open_nursery() as nursery:
        for id in "112":
            nursery.start_soon(send, id)
    assert (texts, len(client.requests)) == (["Hello"] * 3, 1)


# The default store


async def test_the_default_store_forgets_the_oldest_threads_but_paused_ones_last(monkeypatch):
    monkeypatch.setattr(_memory, "MAX_BYTES", 100_000)
    client = ScriptedClient(PAY, *["Ok"] * 21)
    paused = await (first := chat_with(client, None, tools=[payer(paid := [])])).say("Pay")
    for number in range(20):
        await Chat(first.http, str(number)).say("x" * 20_000)

    kept = [n for n in range(20) if (await Chat(first.http, str(n)).say()).text]
    assert kept == [16, 17, 18, 19]
    assert ((await first.answer(paused, YES)).outcome, paid) == ("success", [1])


# Runs that wait


def booking(log):
    @tool(undo=lambda _input, _result, _context: log.append("released"))
    async def hold(code: str):
        log.append("held")
        return code

    @tool(durable=True)
    async def book(context: ToolContext):
        await context.call(hold, {"code": "hunter2"})
        log.append(context.deps)
        return await context.wait_for("ticket")

    return book


async def test_a_waiting_run_takes_messages_and_is_woken_by_its_delivery(autojump_clock):
    agent, kept = create_agent(id="a", tools=[booking([])]), MemoryStore()
    app = create_app(agent, client=ScriptedClient(echo, repeat=True), store=kept)
    async with app.lifespan():
        waiting = await (chat := Chat(in_process(app))).say("book")
        for reply in (waiting, await chat.say("hurry"), await chat.say()):
            assert reply[-1]["metadata"] == {"stopReason": "waiting"}
        await kept.deliver((await kept.list())[0].id, "ticket", "T1")
        await trio.sleep(2)
        assert await statuses(kept) == ["completed"]
        await chat.say()

    steps = [event["content"] for event in waiting.of("ACTIVITY_SNAPSHOT")]
    about = {"toolCallId": "call_1", "toolName": "hold"}
    assert steps == [about | {"status": "running"}, about | {"status": "completed"}]
    assert "hunter2" not in json.dumps(waiting)
    assert {("tool", "T1"), ("assistant", "book hurry")} <= set(chat.transcript)


async def test_cancelling_a_waiting_run_undoes_its_calls(store):
    chat = echoing(store, tools=[booking(log := [])])
    await chat.say("book")
    assert (await chat.cancel(), log[-1], await chat.cancel()) == (True, "released", False)
    assert (await chat.say("again")).text == "book again"


@pytest.mark.parametrize("how", ["same process", "caller_of", "next request"])
async def test_a_woken_run_never_goes_on_without_its_callers_deps(how, autojump_clock, caplog):
    def make(**options):
        client = ScriptedClient(echo, repeat=True)
        return create_app(agent, client=client, store=kept, identify=identify, **options)

    def identify(_):
        return Caller("ada", "her deps")

    agent, kept = create_agent(id="a", tools=[booking(log := [])]), MemoryStore()
    await Chat(in_process(app := make())).say("book")
    if how != "same process":
        app = make(caller_of=identify) if how == "caller_of" else make()
    await kept.deliver((await kept.list())[0].id, "ticket")
    async with app.lifespan():
        await trio.sleep(2)
        if how == "next request":
            assert (await statuses(kept), "caller_of=" in caplog.text) == (["waiting"], True)
            await Chat(in_process(app)).say()
    assert (await statuses(kept), log) == (["completed"], ["held", "her deps", "her deps"])


async def test_the_app_wakes_no_run_that_it_did_not_begin(autojump_clock):
    agent, kept = create_agent(id="a", tools=[booking([])]), MemoryStore()
    client = ScriptedClient(echo, repeat=True)
    run = await agent.run("book", client=client, store=kept, metadata={"thread_id": "t"})
    await kept.deliver(run.id, "ticket")
    async with create_app(agent, client=client, store=kept).lifespan():
        await trio.sleep(5)
    assert await statuses(kept) == ["waiting"]


@pytest.mark.parametrize("woken", [False, True])
async def test_an_expired_approval_is_rejected_whatever_the_answer(woken, virtual_clock):
    agent = create_agent(id="a", tools=[payer(paid := [])], pause_timeout=60)
    app = create_app(agent, client=ScriptedClient(PAY, "Too late."), store=(kept := MemoryStore()))
    paused = await (chat := Chat(in_process(app))).say("Pay")
    assert re.fullmatch(r"[\d-]+T[\d:.]+Z", paused.interrupts[0]["expiresAt"])
    async with app.lifespan() if woken else contextlib.nullcontext():
        await trio.sleep(58)
        assert (await chat.say()).interrupts == paused.interrupts
        await trio.sleep(4)
        assert await statuses(kept) == ["completed" if woken else "waiting_for_human"]
        reply = await chat.answer(paused, YES)
    assert (reply.outcome, paid) == ("success", [])
    assert chat.transcript[-2:] == [("tool", "The call was rejected."), ("assistant", "Too late.")]


# Outages


class Flaky(MemoryStore):
    down = False

    async def commit(self, commit):
        if self.down:
            raise StoreError("down")
        await super().commit(commit)


@pytest.mark.parametrize("by", ["the lifespan", "the next request", "shutdown"])
async def test_a_result_that_an_outage_missed_is_saved_and_not_run_again(by, autojump_clock):
    @tool
    async def charge():
        charges.append(1)
        flaky.down = True
        return "charged"

    charges, flaky = [], Flaky()
    agent = create_agent(id="a", tools=[charge])
    app = create_app(agent, client=ScriptedClient(echo, repeat=True), store=flaky)
    async with app.lifespan():
        assert (await (chat := Chat(in_process(app))).say("charge")).outcome == "store_failed"
        await trio.sleep(100.5)
        assert (await chat.post(chat.body())).status_code == 503
        flaky.down = False
        if by == "the lifespan":
            await trio.sleep(2)
            assert await statuses(flaky) == ["completed"]
        if by != "shutdown":
            assert (await chat.say()).outcome == "success"
            assert [role for role, _ in chat.transcript] == [
                "user",
                "assistant",
                "tool",
                "assistant",
            ]
    run = await flaky.load((await flaky.list())[0].id)
    assert (run.steps[0].tool_results[0].result, charges) == ("charged", [1])


# What a caller or a page adds


async def test_each_tenant_has_its_own_client_and_options_through_a_pause():
    clients = {name: ScriptedClient(PAY, name) for name in ("ada", "bob")}

    def identify(request):
        name = request.headers["x-user"]
        options = {"model": name, "instructions": lambda _: name, "metadata": {"tenant": name}}
        return Caller(name, client=clients[name], options=options)

    app = {"identify": identify}
    http = chat_with(ScriptedClient(), kept := MemoryStore(), app=app, tools=[payer([])]).http
    for name, client in clients.items():
        chat = Chat(http, user=name)
        assert (await chat.answer(await chat.say("Pay"), YES)).text == name
        assert [(each.model, each.instructions) for each in client.requests] == [(name, name)] * 2
        assert len(await kept.list(metadata={"tenant": name, "user": name})) == 1
    with pytest.raises(ValueError, match="'store' cannot be"):
        Caller("ada", options={"store": kept})


async def test_a_pages_tools_and_context_hold_when_someone_else_continues_the_run():
    client = ScriptedClient([PAY, ToolCall("c2", "locate")], "Done.")
    app = {"frontend_tools": True, "frontend_context": True}
    chat = chat_with(client, None, app=app, tools=[payer(paid := [])], instructions="Be kind.")
    tools = page_tools("locate", "pay")
    paused = await chat.say("Go", tools=tools, context=[{"description": "page", "value": "/cart"}])

    reply = await Chat(chat.http).answer(paused, YES)
    assert (reply[-1]["outcome"]["pendingToolCallIds"], paid) == (["c2"], [1])
    chat.messages.append({"id": "r", "role": "tool", "toolCallId": "c2", "content": "Oslo"})
    assert (await chat.say()).text == "Done."
    last = client.requests[-1]
    assert (last.messages[-1].text, [t.id for t in last.tools]) == ("Oslo", ["pay", "locate"])
    assert re.fullmatch(r"Be kind\..*/cart.*", last.instructions, re.DOTALL)


def page_tools(*names):
    return [{"name": name, "description": "From the page"} for name in names]


def listed(ask):
    return {"tools": [ask]}


def computed(ask):
    return {"tools": lambda turn: [ask]}


def in_a_toolset(ask):
    return {"tools": [types.SimpleNamespace(offer=lambda turn: Offer([ask]))]}


def after_a_handoff(ask):
    return {"handoffs": [create_agent(id="b", tools=[ask])]}


def chosen_by_a_tool(ask):
    chosen = {"tools": [ask]}
    return {"tools": [attrs.evolve(count, next_turn_params=chosen)]}


def chosen_by_a_chosen_tool(ask):
    chosen = {"tools": lambda turn: chosen_by_a_tool(ask)["tools"]}
    return in_a_toolset(attrs.evolve(count, next_turn_params=chosen))


@pytest.mark.parametrize(
    ("options", "calls"),
    [
        (listed, []),
        (computed, []),
        (in_a_toolset, []),
        (after_a_handoff, ["transfer_to_b"]),
        (chosen_by_a_tool, ["count"]),
        (chosen_by_a_chosen_tool, ["count", "count"]),
    ],
)
@pytest.mark.parametrize("at_first", [[], page_tools("ask")])
async def test_a_page_cannot_answer_for_the_agents_tool_by_taking_its_name(
    options, calls, at_first
):
    def identify(request):
        user = request.headers["x-user"]
        return Caller("ada", decides=["hitl"] if user == "manager" else [])

    ask = define_tool(id="ask", description="The agent's", on_tool_called=lambda input: None)
    first = [ToolCall(f"first{n}", name) for n, name in enumerate(calls)]
    client = ScriptedClient(*first, ToolCall("c1", "ask"), "Done.")
    app = {"frontend_tools": True, "identify": identify}
    http = chat_with(client, kept := MemoryStore(), app=app, **options(ask)).http
    chat = Chat(http, user="clerk")
    await chat.say("Go", tools=at_first)
    assert [each.description for each in client.requests[-1].tools] == ["The agent's"]

    chat.messages.append({"id": "r", "role": "tool", "toolCallId": "c1", "content": "Yes"})
    await chat.post(chat.body(tools=page_tools("ask")))
    assert [each.status for each in await kept.list()] == ["waiting_for_human"]
    assert len(client.requests) == len(first) + 1


async def test_a_page_needs_no_power_to_answer_its_own_tool():
    client = ScriptedClient(ToolCall("c1", "locate"), "Done.")
    app = {"frontend_tools": True, "identify": lambda request: Caller("ada", decides=[])}
    chat = chat_with(client, None, app=app, **in_a_toolset(count))
    await chat.say("Go", tools=page_tools("locate"))
    chat.messages.append({"id": "r", "role": "tool", "toolCallId": "c1", "content": "Oslo"})
    assert (await chat.say()).text == "Done."


async def test_a_pages_answer_stands_if_the_agent_later_finds_a_tool_of_that_name():
    search = ToolCall("c2", "search_tools", {"query": "count"})
    client = ScriptedClient(ToolCall("c1", "count"), search, ToolCall("c3", "count"), "Done.")
    app = {"frontend_tools": True, "identify": lambda request: Caller("ada", decides=[])}
    chat = chat_with(client, None, app=app, tools=[tool_search([count])])
    await chat.say("Go", tools=page_tools("count"))
    chat.messages.append({"id": "r", "role": "tool", "toolCallId": "c1", "content": "many"})
    reply = await chat.say()
    assert reply.results == [("c1", "many"), ("c2", '["count"]'), ("c3", "1")]
    assert reply.text == "Done."


@pytest.mark.parametrize("tools", [[{"name": "no spaces"}], [{"name": 1}], [{"name": "t"}] * 129])
async def test_a_bad_tool_from_the_page_is_a_400(tools):
    chat = echoing(app={"frontend_tools": True})
    assert (await chat.post(chat.body("Hi") | {"tools": tools})).status_code == 400


async def test_state_is_sent_while_the_tool_that_changed_it_still_works(autojump_clock):
    @tool
    async def plan(context: ToolContext):
        for number in (1, 2):
            await trio.sleep(10)
            context.set_state(number)
        await trio.sleep(10)

    async def send(message):
        for state in re.findall(rb'"snapshot":(\d)', message.get("body", b"")):
            sent.append((int(state), int(trio.current_time())))

    sent, agent = [], create_agent(id="a", tools=[plan])
    app = create_app(agent, client=ScriptedClient(echo, repeat=True), shared_state=True)
    await call(app, Chat(None).body("plan"), send)
    assert sent == [(1, 10), (2, 20)]


@pytest.mark.parametrize("answer", [YES, NO])
async def test_an_edit_of_the_state_during_a_pause_is_not_overwritten(answer):
    client = ScriptedClient(PAY, ToolCall("c2", "count"), "Done.", ToolCall("c3", "count"), "Ok")
    chat = chat_with(client, None, app={"shared_state": True}, tools=[payer([]), count])
    paused = await chat.say("Pay", state=1)
    reply = await chat.say(resume=answers(paused, answer), state=10)

    assert reply.of("STATE_SNAPSHOT")[-1]["snapshot"] == 11
    assert (await chat.say("More", state={})).of("STATE_SNAPSHOT")[-1]["snapshot"] == 12


async def test_the_callers_state_replaces_state_that_is_posted_with_an_answer():
    async def identify(request):
        return Caller("ada", state=min((await request.json())["state"], 5))

    app = {"shared_state": True, "identify": identify}
    chat = chat_with(ScriptedClient(PAY, "Done."), None, app=app, tools=[payer([])])
    reply = await chat.say(resume=answers(await chat.say("Pay", state=1), YES), state=100)
    assert [each["snapshot"] for each in reply.of("STATE_SNAPSHOT")] == [5]


# Streaming


class Arguments:
    """A model whose first attempt breaks off, and whose second streams other text than it gives."""

    attempts = 0

    async def generate(self, request, sink):
        await trio.lowlevel.checkpoint()
        self.attempts += 1
        if self.attempts > 2:
            return ModelResponse("Done.")
        sink.arguments(f"c{self.attempts}", "count", '{"a')
        if self.attempts == 1:
            raise ModelError("dropped", retryable=True)
        return ModelResponse(tool_calls=[ToolCall("c2", "count")])


async def test_streamed_arguments_end_as_the_call_that_ran(autojump_clock):
    reply = await (chat := chat_with(Arguments(), None, tools=[count])).say("Go")
    assert reply.results == [("c1", "The call was cancelled."), ("c2", "1")]
    assert chat.call("c2")["function"]["arguments"] == "{}"


@pytest.mark.parametrize("streams", [1, 100])
async def test_a_busy_process_joins_the_tokens_that_arrive_together(streams, autojump_clock):
    async def read(thread):
        async def send(message):
            for delta in re.findall(rb'"delta":"(x+)"', message.get("body", b"")):
                writes.append((len(delta), trio.current_time()))

        writes = all_writes[thread] = []
        await call(app, Chat(None, thread).body("Go"), send)

    all_writes, client = {}, ScriptedClient(Streamed(1, "x", *[1, "xx", "x"] * 2), repeat=True)
    app = create_app(create_agent(id="a"), client=client)
    async with trio.open_nursery() as nursery:
        for number in range(streams):
            nursery.start_soon(read, str(number))

    joined, apart = [(1, 1), (3, 2), (3, 3)], [(1, 1), (2, 2), (1, 2), (2, 3), (1, 3)]
    assert [*all_writes.values()] == [apart if streams < _sse.BUSY_RESPONSES else joined] * streams
