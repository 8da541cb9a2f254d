"""`create_server`, as the official SDK's client sees it."""

import dataclasses
import json
import os
import signal
import subprocess

import jsonschema_rs
import pydantic
import pytest
import trio
import trio.testing
from mcp import Client, MCPError, StdioServerParameters

from trio_agent import ToolCall, ToolContext, ToolError, create_agent, define_tool, tool
from trio_agent.integrations.mcp import create_server, current_caller
from trio_agent.testing import ScriptedClient

from .mcp_programs import command, listening


@pytest.fixture(scope="module")
def url():
    with listening("ours") as url:
        yield url


@pytest.mark.parametrize("mode", ["auto", "legacy"])
@pytest.mark.parametrize("transport", ["stdio", "http"])
# The SDK's own HTTP client drops the generators that read an event stream.
@pytest.mark.filterwarnings(r"ignore:Async generator '(httpx2|httpcore2)\.:ResourceWarning")
async def test_another_process_serves_tools_agents_progress_and_cancellation(transport, mode, url):
    python, *args = command("ours")
    server = url if transport == "http" else StdioServerParameters(command=python, args=args)
    progress = []

    async def on_progress(number, _total, message):
        progress.append((number, message))

    async def cancel(*_):
        scope.cancel()

    async with Client(server, mode=mode, read_timeout_seconds=60) as client:
        scan, *_, shout = (await client.list_tools()).tools
        assert (scan.description, scan.annotations.read_only_hint) == ("Scan some pages.", True)
        assert shout.input_schema["required"] == ["input"]

        result = await client.call_tool("scan", {"pages": 2}, progress_callback=on_progress)
        assert result.structured_content == json.loads(result.content[0].text) == {"pages": 2}
        assert (result.content[1].mime_type, result.content[1].data) == ("image/png", "iVBORw==")
        assert progress == [(1, '{"page":0}'), (2, '{"page":1}')]

        long = "é" * 200_000
        assert (await client.call_tool("shout", {"input": long})).content[0].text == long.upper()
        assert (await client.call_tool("pay")).is_error

        with trio.CancelScope() as scope:
            await client.call_tool("hang", {"key": mode}, progress_callback=cancel)
        assert (await client.call_tool("await_cleanup", {"key": mode})).content[0].text == "cleaned"


def test_ctrl_c_stops_a_stdio_server_that_is_waiting_for_input():
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command("ours"), **pipes) as process:
        process.stdin.write(b'{"jsonrpc": "2.0", "id": 1, "method": "ping"}\n')
        process.stdin.flush()
        assert json.loads(process.stdout.readline())["id"] == 1
        process.send_signal(signal.SIGINT)
        assert process.wait(60) != 0
        assert b"KeyboardInterrupt" in process.stderr.read()


def test_what_a_tool_prints_never_reaches_standard_output():
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    hello = {
        "protocolVersion": "2025-06-18",
        "capabilities": {},
        "clientInfo": {"name": "test", "version": "1"},
    }
    requests = {"initialize": hello, "tools/call": {"name": "scan", "arguments": {"pages": 0}}}
    with subprocess.Popen(
        command("ours"), **pipes, text=True, env=os.environ | {"PYTHONUNBUFFERED": ""}
    ) as process:
        for method, params in requests.items():
            request = {"jsonrpc": "2.0", "id": method, "method": method, "params": params}
            print(json.dumps(request), file=process.stdin, flush=True)
            assert "result" in json.loads(process.stdout.readline())
        assert process.communicate(timeout=60) == ("", "this must not reach the client\n")


async def call(server, name, **arguments):
    async with Client(server) as client:
        result = await client.call_tool(name, arguments)
    return result.is_error, result.content[0].text


@tool(require_approval=lambda input: input["amount"] > 10)
async def pay(amount: int, context: ToolContext):
    context.deps.append(amount)
    return "paid"


async def test_invalid_arguments_never_reach_a_served_tool():
    paid = []
    failed, text = await call(create_server([pay], deps=paid), "pay", amount="5")
    assert (failed, paid) == (True, [])
    assert "$.amount" in text


async def test_an_unknown_tool_is_a_protocol_error():
    async with Client(create_server([pay])) as client:
        with pytest.raises(MCPError, match="no tool named 'nope'"):
            await client.call_tool("nope")


async def approve_under_100(call):
    return call.input["amount"] < 100


@pytest.mark.parametrize(
    ("approve", "amount", "runs"),
    [
        (None, 5, True),
        (None, 50, False),
        (approve_under_100, 50, True),
        (approve_under_100, 500, False),
        (lambda call: "no", 50, False),
        (lambda call: 1 / 0, 50, False),
    ],
)
@pytest.mark.parametrize("inside_agent", [False, True])
async def test_a_call_that_needs_approval_never_runs_without_it(
    approve, amount, runs, inside_agent
):
    paid = []
    client = ScriptedClient(ToolCall("1", "pay", {"amount": amount}), "over")
    agent = create_agent(id="clerk", tools=[pay])
    server = create_server([pay, agent], client=client, deps=paid, approve=approve)
    if inside_agent:
        await call(server, "clerk", input="pay it")
        assert client.requests[0].model is None
    else:
        assert (await call(server, "pay", amount=amount))[0] is not runs
    assert paid == ([amount] if runs else [])


@pytest.mark.parametrize("on_error", [None, "return-to-model"])
async def test_an_exceptions_text_stays_on_the_server_unless_exposed(on_error, caplog):
    @tool(on_error=on_error)
    def crash():
        raise OSError("password=hunter2")

    assert await call(create_server([crash]), "crash") == (True, "Tool 'crash' failed.")
    assert "hunter2" in caplog.text
    assert "hunter2" in (await call(create_server([crash], expose_errors=True), "crash"))[1]


@pytest.mark.parametrize("exposed", [False, True])
async def test_a_served_agents_model_cannot_repeat_an_exception_unless_it_is_exposed(exposed):
    @tool(on_error="return-to-model")
    def crash():
        raise OSError("password=hunter2")

    client = ScriptedClient(ToolCall("1", "crash"), lambda request: request.messages[-1].text)
    agent = create_agent(id="clerk", tools=[crash])
    server = create_server(agent, client=client, expose_errors=exposed)
    _, text = await call(server, "clerk", input="go")
    assert ("OSError" in text, "hunter2" in text) == (True, exposed)


async def test_a_tool_error_is_for_the_caller():
    @tool
    async def find():
        raise ToolError("No such ticket.")

    assert await call(create_server([find]), "find") == (True, "No such ticket.")


async def test_an_invalid_result_is_withheld():
    wrong = define_tool(id="wrong", execute=lambda input: "private", output_schema=int)
    assert await call(create_server([wrong]), "wrong") == (True, "Tool 'wrong' failed.")


async def test_a_served_tool_times_out_and_cleans_up(autojump_clock):
    cleaned = []

    @tool(timeout=3)
    async def slow(context: ToolContext):
        context.defer(lambda: cleaned.append(trio.current_time()))
        await trio.sleep_forever()

    failed, text = await call(create_server([slow]), "slow")
    assert (failed, cleaned) == (True, [3])
    assert "timed out after 3 s" in text


async def test_an_agent_as_a_tool_with_no_client_fails(caplog):
    server = create_server([create_agent(id="lost").as_tool()])
    assert await call(server, "lost", input="hi") == (True, "Tool 'lost' failed.")
    assert "needs a client" in caplog.text


@pytest.mark.parametrize(
    ("tools", "kind", "why"),
    [
        (create_agent(id="a"), ValueError, "needs client="),
        ([define_tool(id="manual", execute=False)], ValueError, "cannot be served"),
        ([pay, pay], ValueError, "pay"),
        ([print], TypeError, "tools and agents"),
    ],
)
def test_what_cannot_be_served_is_refused_at_once(tools, kind, why):
    with pytest.raises(kind, match=why):
        create_server(tools)


async def test_a_server_has_a_version():
    async with Client(create_server([pay], version="3.1")) as client:
        assert client.server_info.version == "3.1"
    async with Client(create_server([pay])) as client:
        assert client.server_info.version[0].isdigit()


@dataclasses.dataclass
class Tree:
    children: list["Tree"]
    size: int = dataclasses.field(default=1, init=False)


class Order(pydantic.BaseModel):
    order_id: int = pydantic.Field(serialization_alias="orderId")


LINKED = {"type": "array", "items": {"$ref": "#/$defs/n"}, "$defs": {"n": {"type": "integer"}}}


@pytest.mark.parametrize(
    ("schema", "value", "structured", "misfit"),
    [
        ({"type": "object", "required": ["a"]}, {"a": 1}, {"a": 1}, {}),
        (int, 1, {"result": 1}, {"result": "1"}),
        (LINKED, [1], {"result": [1]}, {"result": ["1"]}),
        (Tree, Tree([]), {"children": [], "size": 1}, {"children": [1]}),
        (list[Tree], [Tree([])], {"result": [{"children": [], "size": 1}]}, {"result": [{}]}),
        (Order, Order(order_id=1), {"orderId": 1}, {"order_id": 1}),
    ],
)
@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_an_output_schema_is_listed_and_fits_the_result(
    schema, value, structured, misfit, mode
):
    served = define_tool(id="t", execute=lambda input: value, output_schema=schema)
    async with Client(create_server([served]), mode=mode) as client:
        (listed,) = (await client.list_tools()).tools
        assert (await client.call_tool("t")).structured_content == structured
    assert not jsonschema_rs.is_valid(listed.output_schema, misfit)


async def test_progress_keeps_its_total_and_never_goes_back():
    @tool
    async def copy(context: ToolContext):
        context.emit_progress({"progress": 0, "total": 10})
        context.emit_progress({"progress": 5, "total": 10, "message": "half"})
        context.emit_progress({"progress": 4})
        context.emit_progress("checking")

    async def on_progress(*report):
        reports.append(report)

    reports = []
    async with Client(create_server([copy])) as client:
        await client.call_tool("copy", progress_callback=on_progress)
    assert reports == [(0, 10, None), (5, 10, "half"), (6, None, "checking")]


@pytest.mark.filterwarnings("ignore::mcp.shared.exceptions.MCPDeprecationWarning")
@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_client_gets_only_the_log_levels_that_it_asked_for(mode):
    @tool
    async def work():
        await current_caller().log("detail", "debug")
        await current_caller().log({"disk": "full"}, "error")

    async def on_log(params):
        logged.append(params.data)

    logged = []
    server = create_server([work])
    async with Client(server, mode=mode, logging_callback=on_log, log_level="warning") as client:
        if mode == "legacy":
            await client.set_logging_level("warning")
        await client.call_tool("work")
        await trio.testing.wait_all_tasks_blocked()
    assert logged == [{"disk": "full"}]


@pytest.fixture
def booking():
    @tool(undo=lambda input, result, context: context.deps.append("released"))
    async def hold(context: ToolContext):
        context.deps.append("held")

    @tool(durable=True)
    async def book(context: ToolContext):
        await context.call(hold, {})
        await context.sleep(0.02)
        return await context.call(pay, {"amount": 50})

    return book


@pytest.mark.parametrize(
    ("approve", "last"),
    [
        (lambda call: True, 50),
        (lambda call: False, "released"),
        (lambda call: 1 / 0, "released"),
        (None, "released"),
    ],
)
async def test_a_served_durable_tool_is_either_finished_or_undone(booking, approve, last):
    done = []
    failed, _ = await call(create_server([booking], deps=done, approve=approve), "book")
    assert (failed, done) == (last != 50, ["held", last])


async def test_a_durable_tool_is_undone_if_the_client_cancels_during_an_approval(booking):
    async def approve(call):
        scope.cancel()
        await trio.sleep_forever()

    done = []
    async with Client(create_server([booking], deps=done, approve=approve)) as client:
        with trio.CancelScope() as scope:
            await client.call_tool("book")
    assert done == ["held", "released"]


async def test_an_approver_sees_the_defaults_that_the_call_will_get():
    @tool(require_approval=True)
    async def delete(path: str, recursive: bool = True): ...

    seen = []
    await call(create_server([delete], approve=lambda c: seen.append(c.input)), "delete", path="a")
    assert seen == [{"path": "a", "recursive": True}]
