"""Elicitation from both sides: our client and our server, in both eras of the protocol."""

import contextlib
import functools
import json

import pytest
import trio
import trio.testing
from mcp import Client, MCPError, types

from trio_agent import ToolContext, ToolFailedError, tool
from trio_agent.integrations.mcp import ask_caller, create_server, current_caller, open_tools

from .mcp_programs import call, run_call, serving

FORM = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "seats": {"type": "integer", "default": 1}},
    "required": ["name"],
}


@tool
async def book(context: ToolContext, times: int = 1):
    context.deps.append("started")
    context.defer(context.deps.append, "cleaned")
    return [await current_caller().elicit("Who?", FORM) for _ in range(times)]


@tool(require_approval=True)
async def pay(note: str, context: ToolContext):
    context.deps.append("paid")


@tool
async def chatter(context: ToolContext):
    async def talk():
        while True:
            context.emit_progress("working")
            await current_caller().log("working")
            context.deps.append("talked")
            await trio.sleep(0.001)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(talk)
        form = await current_caller().elicit("Who?", FORM)
        nursery.cancel_scope.cancel()
    return form


@tool
async def hang():
    await trio.sleep_forever()


@pytest.fixture(params=["auto", "legacy"])
def connect(request, monkeypatch, ledger):
    client = functools.partial(Client, mode=request.param)
    monkeypatch.setattr("trio_agent.integrations.mcp._session.Client", client)

    @contextlib.asynccontextmanager
    async def connect(**options):
        server = create_server([book, pay, chatter, hang], deps=ledger, approve=ask_caller)
        async with serving(server) as url, open_tools(url, name="desk", **options) as tools:
            yield tools

    return connect


@pytest.fixture
def ledger():
    return []


async def test_a_tool_runs_once_however_often_it_asks(connect, ledger):
    answers = iter([{"name": "Ada"}, None, {"name": "Bo", "seats": 2}])

    def answer(question):
        assert (question.server, question.message, question.schema) == ("desk", "Who?", FORM)
        return next(answers)

    async with connect(on_elicit=answer) as tools:
        result = (await call(tools, "book", times=3)).result
    assert json.loads(result) == [{"name": "Ada", "seats": 1}, None, {"name": "Bo", "seats": 2}]
    assert ledger == ["started", "cleaned"]


async def test_a_tool_can_go_on_talking_while_it_waits_for_a_reply(connect, ledger):
    async def answer(question):
        ledger.clear()
        while len(ledger) < 5:  # noqa: ASYNC110
            await trio.sleep(0.001)
        return {"name": "Ada"}

    async with connect(on_elicit=answer) as tools:
        assert (await call(tools, "chatter")).result == {"name": "Ada", "seats": 1}


async def test_each_question_knows_its_call_when_several_are_open(connect):
    async def answer(question):
        asked.append(question)
        if len(asked) == 2:
            both.set()
        await both.wait()
        return {"name": question.context.deps}

    async def book_as(user):
        run = await run_call(tools, "book", deps=user)
        assert user in run.steps[0].tool_results[0].result

    asked, both = [], trio.Event()
    async with connect(on_elicit=answer) as tools, trio.open_nursery() as nursery:
        nursery.start_soon(book_as, "Ada")
        nursery.start_soon(book_as, "Bo")


async def test_only_the_users_time_is_left_out_of_the_timeout(connect, mock_clock):
    async def think(question):
        mock_clock.jump(200)
        await trio.lowlevel.checkpoint()
        return {"name": "Ada"}

    async def wait_in_vain():
        with pytest.raises(ToolFailedError, match="did not answer within 100 s"):
            await call(tools, "hang")

    mock_clock.rate = 1
    async with connect(on_elicit=think, timeout=100) as tools:
        assert "Ada" in (await call(tools, "book")).result
        async with trio.open_nursery() as nursery:
            nursery.start_soon(wait_in_vain)
            await trio.testing.wait_all_tasks_blocked()
            mock_clock.jump(100)


async def test_cancelling_a_call_cancels_its_question(connect):
    async def never(question):
        scope.cancel()
        try:
            await trio.sleep_forever()
        finally:
            withdrawn.set()

    withdrawn = trio.Event()
    async with connect(on_elicit=never) as tools:
        with trio.CancelScope() as scope:
            await call(tools, "book")
        with trio.fail_after(60):
            await withdrawn.wait()


async def test_an_answer_that_does_not_fit_is_never_sent_or_logged(connect, caplog):
    async with connect(on_elicit=lambda _: {"name": ["private"]}, on_error="return-to-model") as t:
        assert (await call(t, "book")).outcome == "failed"
    assert "does not fit the form: name" in caplog.text
    assert "private" not in caplog.text


async def test_a_call_is_approved_only_by_a_ticked_box(connect, ledger):
    def answer(question):
        shown.append(question.message)
        return reply

    shown = []
    async with connect() as tools:
        assert "not approved" in (await call(tools, "pay", note="")).error
    async with connect(on_elicit=answer) as tools:
        for reply in (None, True, {"approve": False}, {"approve": True}):
            assert ledger == []
            result = await call(tools, "pay", note="a\n\u202e")
            assert (result.outcome == "completed") == (reply == {"approve": True})
    assert ledger == ["paid"]
    assert shown[0] == 'Allow pay to run with these arguments?\n{\n  "note": "a\\n\\u202e"\n}'


async def unused(_context, _params):
    raise AssertionError


async def test_a_reply_counts_once_and_only_for_the_call_that_asked(ledger):
    server = create_server([pay], deps=ledger, approve=ask_caller)
    yes = {"question": types.ElicitResult(action="accept", content={"approve": True})}
    async with Client(server, elicitation_callback=unused) as client:
        send = functools.partial(client.session.call_tool, "pay", allow_input_required=True)
        token = (await send({"note": "a"}, input_responses=yes)).request_state
        for note, state in ("b", token), ("a", "guess"):
            with pytest.raises(MCPError, match="requestState"):
                await send({"note": note}, input_responses=yes, request_state=state)
        assert ledger == []
        await send({"note": "a"}, input_responses=yes, request_state=token)
        with pytest.raises(MCPError, match="requestState"):
            await send({"note": "a"}, input_responses=yes, request_state=token)
    assert ledger == ["paid"]


@pytest.mark.parametrize("patience", [601, 1])
async def test_a_call_whose_client_never_replies_is_cleaned_up(ledger, autojump_clock, patience):
    async with Client(create_server([book], deps=ledger), elicitation_callback=unused) as client:
        await client.session.call_tool("book", allow_input_required=True)
        await trio.sleep(patience)
        assert ("cleaned" in ledger) == (patience > 600)
    assert ledger == ["started", "cleaned"]


def test_there_is_no_caller_outside_a_served_call():
    with pytest.raises(RuntimeError, match="create_server"):
        current_caller()
