"""`open_tools`, against servers in other processes."""

import contextlib
import functools
import gc
import os
import socket
import sys
import traceback

import httpx2
import pytest
import trio
from mcp import Client

from trio_agent import (
    Image,
    Message,
    ToolCall,
    ToolError,
    ToolFailedError,
    ToolTimeoutError,
    create_agent,
)
from trio_agent.integrations.mcp import open_tools
from trio_agent.testing import ScriptedClient

from .mcp_programs import call, command, listening, run_call

KEY = "sk-not-for-anyone-0123"


@pytest.fixture(scope="module")
def url():
    with listening("official") as url:
        yield url


@pytest.fixture(params=["stdio", "http"])
def server(request):
    return command("official") if request.param == "stdio" else request.getfixturevalue("url")


@pytest.fixture
def silent():
    """A loopback socket that accepts nothing, so that we can tell whether anyone came."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        yield listener


def address(listener):
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


@pytest.fixture
def awkward(silent):
    return command("awkward", f"{address(silent)}/schema.json")


def is_gone(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    return False


async def test_a_servers_tools_give_values_images_progress_and_errors(server):
    async with open_tools(server) as tools:
        assert (tools[0].id, tools[0].description) == ("add", "Add two numbers.")
        assert (await call(tools, "add", a=1, b=2)).result == 3
        assert (await call(tools, "points_make", x=1, label=None)).result == {"x": 1, "label": None}
        picture = await call(tools, "picture", size=2_000_000)
        assert picture.result == "a picture"
        assert picture.attachments == (Image(b"\x89" * 2_000_000, "image/png"),)
        assert (await call(tools, "count", to=50)).preliminary_results == [
            {"progress": n, "total": 50, "message": f"at {n}"} for n in range(1, 51)
        ]
        assert "not with None" in (await call(tools, "refuse", how="result")).error
        # The server itself would have made a number of it.
        assert "invalid arguments" in (await call(tools, "add", a="1", b=2)).error


async def test_the_server_is_told_when_a_call_times_out_or_is_cancelled(server, mock_clock):
    mock_clock.rate = 1

    async def hang(key, once_begun):
        def on_event(event):
            if event.type == "tool.preliminary_result":
                once_begun()

        await run_call(tools, "hang", {"key": key}, on_event=on_event)

    async with open_tools(server, timeout=90) as tools:
        with pytest.raises(ToolTimeoutError, match="after 90 s"):
            await hang("timeout", lambda: mock_clock.jump(90))
        with trio.CancelScope() as scope:
            await hang("cancel", scope.cancel)
        for key in ("timeout", "cancel"):
            assert (await call(tools, "await_cancellation", key=key)).result == "cancelled"


async def test_a_call_to_a_dead_http_server_is_said_not_to_have_been_sent():
    with listening("official") as own:
        async with open_tools(own) as tools:
            with pytest.raises(ToolFailedError, match="may have happened"):
                await call(tools, "die")
            # Its sockets close one by one, so the next call may still get a connection.
            with trio.fail_after(60):
                while True:
                    with pytest.raises(ToolFailedError) as caught:
                        await call(tools, "add", a=1, b=2)
                    if "was not sent" in str(caught.value):
                        break
    assert isinstance(caught.value.__cause__, ConnectionError)


async def test_a_server_that_dies_in_a_call_is_restarted_but_the_call_is_not_repeated(
    awkward, tmp_path
):
    script = 'echo started >>"$0"; exec "$@"'
    async with open_tools(["sh", "-c", script, tmp_path / "log", *awkward]) as tools:
        with pytest.raises(ToolFailedError, match="may have happened"):
            await call(tools, "a_b", then="exit")
        assert (tmp_path / "log").read_text().count("started") == 1
        client = ScriptedClient([ToolCall(str(n), "a_b") for n in range(5)], "done")
        run = await create_agent(id="a", tools=tools, tool_concurrency=5).run("go", client=client)
    assert [each.result for each in run.steps[0].tool_results] == ["a_b"] * 5
    assert (tmp_path / "log").read_text().count("started") == 2


async def test_a_server_that_stopped_reading_is_replaced_and_gets_the_call(awkward):
    async with open_tools(awkward) as tools:
        await call(tools, "a_b", then="deafen")
        assert (await call(tools, "a_b")).result == "a_b"


async def test_a_call_that_finds_no_server_to_restart_is_said_not_to_have_been_sent(
    awkward, tmp_path
):
    script = 'test ! -e "$0" && exec "$@"'
    async with open_tools(["sh", "-c", script, broken := tmp_path / "broken", *awkward]) as tools:
        broken.touch()
        with pytest.raises(ToolFailedError, match="may have happened"):
            await call(tools, "a_b", then="exit")
        with pytest.raises(ToolFailedError, match="was not sent"):
            await call(tools, "a_b")
        broken.unlink()
        assert (await call(tools, "a_b")).result == "a_b"


async def test_an_answer_just_before_the_server_exits_is_not_lost(awkward):
    async with open_tools(awkward) as tools:
        assert len((await call(tools, "a_b", then="say much and exit")).result) == 2**20


async def test_the_process_gets_no_keys_and_is_gone_after_a_cancellation(monkeypatch, tmp_path):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("SOME_OTHER_TOKEN", KEY)
    with trio.CancelScope() as scope:
        async with open_tools(command("official"), env={"GIVEN": "yes"}, cwd=tmp_path) as tools:
            seen = (await call(tools, "process")).result
            scope.cancel()
            await trio.sleep_forever()
    assert KEY not in seen["env"].values()
    assert (seen["env"]["GIVEN"], seen["cwd"]) == ("yes", str(tmp_path))
    assert scope.cancelled_caught
    assert is_gone(seen["pid"])


@pytest.mark.parametrize("ending", ["block", "cancelled", "server"])
async def test_a_servers_children_end_with_it(awkward, tmp_path, ending):
    # The child keeps the server's output open, and this pipe too.
    os.mkfifo(held := tmp_path / "held")
    script = 'exec 3>"$0"; sleep 600 & exec "$@"'
    async with trio.lowlevel.FdStream(os.open(held, os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        with trio.CancelScope() as scope:
            async with open_tools(["sh", "-c", script, held, *awkward]) as tools:
                if ending == "cancelled":
                    scope.cancel()
                elif ending == "server":
                    with pytest.raises(ToolFailedError, match="lost the MCP server"):
                        await call(tools, "a_b", then="exit")
        with trio.fail_after(60):
            assert await pipe.receive_some() == b""


async def test_a_server_that_will_not_exit_is_killed(awkward, tmp_path):
    script = 'echo $$ >"$0"; trap "" TERM; "$@"; exec sleep 600'
    async with open_tools(["sh", "-c", script, tmp_path / "pid", *awkward]):
        pass
    assert is_gone(int((tmp_path / "pid").read_text()))


async def test_stray_output_is_skipped_and_an_endless_line_ends_the_session(awkward, caplog):
    async with open_tools(awkward) as tools:
        assert (await call(tools, "a_b", then="chatter")).result == "a_b"
        assert "not a message" in caplog.text
        with pytest.raises(ToolFailedError, match="lost the MCP server"):
            await call(tools, "a_b", then="flood")
        assert (await call(tools, "a_b")).result == "a_b"


async def test_connections_can_be_closed_in_the_order_they_were_opened(url, awkward):
    first, second = contextlib.AsyncExitStack(), contextlib.AsyncExitStack()
    closed = await first.enter_async_context(open_tools(awkward))
    still_open = await second.enter_async_context(open_tools(url))
    await first.aclose()
    assert (await call(still_open, "add", a=1, b=2)).result == 3
    await second.aclose()
    with pytest.raises(ToolFailedError, match="it is closed"):
        await call(closed, "a_b")


async def test_an_exception_leaves_the_block_bare(url, awkward):
    error = KeyError("mine")
    with pytest.raises(KeyError) as caught:
        async with open_tools(url), open_tools(awkward):
            raise error
    assert caught.value is error


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_no_generator_is_left_to_the_garbage_collector(url, mode, monkeypatch, recwarn):
    client = functools.partial(Client, mode=mode)
    monkeypatch.setattr("trio_agent.integrations.mcp._session.Client", client)
    async with open_tools(url) as tools:
        assert (await call(tools, "count", to=3)).result == "counted"
        with trio.CancelScope() as scope:

            def cancel_at_progress(event):
                if event.type == "tool.preliminary_result":
                    scope.cancel()

            await run_call(tools, "hang", {"key": mode}, on_event=cancel_at_progress)
    gc.collect()
    assert [str(each.message) for each in recwarn] == []


@pytest.fixture
def with_sessions(monkeypatch):
    client = functools.partial(Client, mode="legacy")
    monkeypatch.setattr("trio_agent.integrations.mcp._session.Client", client)


class Gateway(httpx2.Auth):
    """Lets a test lose the session, and get in the way of the next."""

    def __init__(self):
        self.session = self.lost = None
        self.troubles = []

    async def async_auth_flow(self, request):
        self.session = request.headers.get("mcp-session-id")
        if self.session is None and self.troubles:
            await self.troubles.pop()(request)
        elif self.session and self.session == self.lost and request.method == "POST":
            request.headers["mcp-session-id"] = "forgotten"
        yield request


@pytest.mark.parametrize("why", ["HTTP 404", "connect_timeout"])
async def test_a_failure_to_begin_another_session_fails_one_call(
    url, with_sessions, mock_clock, why
):
    async def trouble(request):
        request.url = request.url.copy_with(path="/starting")
        if why == "connect_timeout":
            mock_clock.jump(60)
            await trio.sleep(60)

    mock_clock.rate = 1
    async with open_tools(url, auth=(gateway := Gateway()), timeout=None) as tools:
        gateway.lost, gateway.troubles = gateway.session, [trouble]
        with pytest.raises(ToolFailedError, match=why):
            await call(tools, "session")
        assert (await call(tools, "session")).result != gateway.lost


async def test_a_call_on_a_lost_session_holds_up_no_other(url, with_sessions):
    async def on_event(event):
        if event.type == "tool.preliminary_result":
            gateway.lost = gateway.session
            assert (await call(tools, "session")).result != gateway.lost
            scope.cancel()

    async with open_tools(url, auth=(gateway := Gateway()), timeout=None) as tools:
        with trio.fail_after(60), trio.CancelScope() as scope:
            await run_call(tools, "hang", {"key": "lost"}, on_event=on_event)
    assert scope.cancelled_caught


async def test_a_session_that_the_server_has_ended_is_replaced(url, with_sessions):
    async with open_tools(url) as tools, httpx2.AsyncClient(trust_env=False) as http:
        first = (await call(tools, "session")).result
        (await http.delete(url, headers={"mcp-session-id": first})).raise_for_status()
        client = ScriptedClient([ToolCall(str(n), "session") for n in range(10)], "done")
        run = await create_agent(id="a", tools=tools, tool_concurrency=10).run("go", client=client)
    (second,) = {each.result for each in run.steps[0].tool_results}
    assert second != first


@pytest.mark.parametrize(
    ("status", "why"), [(b"401 Unauthorized", "HTTP 401 Unauthorized"), (b"200 OK", "over 64 MiB")]
)
async def test_a_refusal_and_a_body_without_end_are_named(status, why):
    async def answer(stream):
        with contextlib.suppress(trio.BrokenResourceError):
            await stream.receive_some()
            kind = b"application/json" if b"OK" in status else b"text/plain"
            await stream.send_all(b"HTTP/1.1 %b\r\ncontent-type: %b\r\n\r\n" % (status, kind))
            for _ in range(100):
                await stream.send_all(b" " * 2**20)

    async with trio.open_nursery() as nursery:
        (listener,) = await nursery.start(
            functools.partial(trio.serve_tcp, answer, 0, host="127.0.0.1")
        )
        with pytest.raises(ConnectionError, match=why):
            async with open_tools(address(listener.socket)):
                pass
        nursery.cancel_scope.cancel()


async def test_calls_share_a_connection_at_once(url):
    calls = [ToolCall(str(n), "add", {"a": n, "b": n}) for n in range(20)]
    async with open_tools(url) as tools:
        agent = create_agent(id="a", tools=tools, tool_concurrency=20)
        run = await agent.run("go", client=ScriptedClient(calls, "done"))
    assert [each.result for each in run.steps[0].tool_results] == list(range(0, 40, 2))


@pytest.mark.parametrize(("options", "trusted"), [({}, False), ({"trust_hints": True}, True)])
async def test_hints_count_only_when_trusted(url, options, trusted):
    async with open_tools(url, **options) as (add, other, *_):
        assert (add.read_only, add.idempotent) == (trusted, trusted)
        assert (other.read_only, other.idempotent) == (False, False)


@pytest.mark.parametrize(
    ("options", "ids"),
    [
        ({"include": ["points.make", "add"], "prefix": "m_"}, ["m_add", "m_points_make"]),
        (
            {"include": lambda name: name[0] == "p", "exclude": ["process", "picture"]},
            ["points_make"],
        ),
        ({"exclude": lambda name: name != "add"}, ["add"]),
        ({"include": []}, []),
    ],
)
async def test_tools_are_chosen_by_the_servers_names(url, options, ids):
    async with open_tools(url, **options) as tools:
        assert [tool.id for tool in tools] == ids


async def test_a_named_tool_waits_for_approval(url):
    async with open_tools(url, prefix="m_", require_approval=["die"]) as tools:
        assert (await run_call(tools, "m_die")).status == "waiting_for_human"
        assert (await call(tools, "m_add", a=1, b=2)).result == 3


@pytest.mark.parametrize("option", ["include", "exclude", "require_approval"])
async def test_a_name_that_the_server_lacks_is_an_error(awkward, option):
    with pytest.raises(ValueError, match=rf"{option} names \['lair'\].*liar"):
        async with open_tools(awkward, **{option: ["lair"]}):
            pass


@pytest.mark.parametrize("paging", ["plain", "empty cursor", "ends with an empty cursor"])
async def test_every_page_is_listed_and_odd_names_get_distinct_ids(awkward, paging):
    async with open_tools([*awkward, paging], exclude=["liar"]) as tools:
        reached = {(await call(tools, tool.id)).result: tool.id for tool in tools}
    assert list(reached) == ["a.b", "a_b", "a/b", "long" * 30]
    assert reached["a_b"] == "a_b"


async def test_a_tool_that_cannot_be_validated_is_left_out_alone(awkward, silent, caplog):
    async with open_tools(awkward) as tools:
        assert len(tools) == 5
    assert all(name in caplog.text for name in ("remote", "array", "typo", "schemaless"))
    with pytest.raises(BlockingIOError):
        silent.accept()
    with pytest.raises(ValueError, match="cannot include the MCP tool 'remote'"):
        async with open_tools(awkward, include=["remote"]):
            pass


async def test_a_result_that_breaks_its_schema_is_withheld(awkward):
    async with open_tools(awkward, on_error="return-to-model") as tools:
        run = await run_call(tools, "liar")
    assert "does not fit its schema" in run.messages[2].text
    assert "unchecked" not in run.to_json()


async def test_a_header_reaches_the_server_but_no_error(url):
    async with open_tools(url, headers={"Authorization": f"Bearer {KEY}"}) as tools:
        for how in ("result", "structured", "-32602"):
            assert "not with Bearer [redacted]" in (await call(tools, "refuse", how=how)).error
        with pytest.raises(ToolFailedError, match="-32603") as caught:
            await call(tools, "refuse", how="-32603")
    assert KEY not in "".join(traceback.format_exception(caught.value))


async def test_a_server_that_cannot_be_used_gives_one_plain_error(url, awkward, tmp_path):
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        for server, why in [
            ([tmp_path / "missing"], "No such file"),
            ([sys.executable, "-c", "pass"], "closed"),
            ([*awkward, "endless"], "1,000 pages"),
            (f"{address(bound)}/mcp?key={KEY}", "127.0.0.1"),
            (f"{url}/nowhere?key={KEY}", "Not Found"),
        ]:
            with pytest.raises(ConnectionError, match=why) as caught:
                async with open_tools(server):
                    pass
            assert KEY not in "".join(traceback.format_exception(caught.value))


async def test_a_refusal_of_the_older_transport_does_not_quote_the_url(url):
    with pytest.raises(ConnectionError, match=r"HTTP 404 Not Found$"):
        async with open_tools(f"{url}/{KEY}/sse", transport="sse"):
            pass


async def test_a_server_that_never_answers_is_given_up(silent):
    for server in ([sys.executable, "-c", "import sys; sys.stdin.read()"], address(silent)):
        with pytest.raises(trio.TooSlowError, match="connect_timeout"):
            async with open_tools(server, connect_timeout=0.1):
                pass


@pytest.mark.parametrize(
    ("options", "kind", "why"),
    [
        ({"server": "python server.py"}, ValueError, "list of its words"),
        ({"server": []}, TypeError, "list of its words"),
        ({"timeout": -1}, ValueError, "timeout"),
        ({"prefix": "a.b"}, ValueError, "prefix"),
        ({"env": {}}, ValueError, "for a command"),
        ({"headers": {"x-key": f"{KEY}\nx"}}, ValueError, "one line"),
        ({"roots": "/tmp"}, TypeError, "list of folders"),
        ({"transport": "ws"}, ValueError, "transport is"),
        ({"include": "add"}, TypeError, "list of names"),
    ],
)
async def test_a_wrong_argument_is_named(url, options, kind, why):
    with pytest.raises(kind, match=why):
        async with open_tools(**{"server": url, **options}):
            pass


async def test_the_toolset_can_still_be_used_as_a_list(url):
    async with open_tools(url, include=["add", "die"]) as tools:
        add, die = tools
        assert (len(tools), tools[-1], tools[:1]) == (2, die, [add])
        assert [die] + tools == [die, add, die]  # noqa: RUF005
        assert tools + [add] == [add, die, add]  # noqa: RUF005


@pytest.mark.parametrize("wanted", [True, False])
async def test_the_model_gets_the_servers_instructions(url, wanted):
    async with open_tools(url, prefix="m_", instructions=wanted) as tools:
        client = ScriptedClient("ok")
        await create_agent(id="a", instructions="Ours.", tools=[tools]).run("go", client=client)
    theirs = "From an MCP server, whose tools start with m_:\nAdd first."
    assert client.requests[0].instructions == (f"Ours.\n\n{theirs}" if wanted else "Ours.")


@pytest.mark.parametrize("whole", [True, False])
async def test_a_tool_that_a_call_adds_is_offered_on_the_next_turn(awkward, whole):
    client = ScriptedClient(ToolCall("1", "a_b", {"then": "change"}), ToolCall("2", "new"), "done")
    async with open_tools(awkward, exclude=lambda name: name == "hidden") as tools:
        before = {tool.id: tool for tool in tools}
        run = await create_agent(id="a", tools=tools if whole else [tools]).run("go", client=client)
        after = {tool.id: tool for tool in tools}
    assert run.steps[1].tool_results[0].result == "new"
    assert (after.keys() - before.keys(), before.keys() - after.keys()) == ({"new"}, {"liar"})
    assert after["a_b"] is before["a_b"]


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_new_tool_never_takes_the_id_of_another(mode, monkeypatch):
    client = functools.partial(Client, mode=mode)
    monkeypatch.setattr("trio_agent.integrations.mcp._session.Client", client)
    async with open_tools(command("official")) as tools:
        count = len(tools)
        await call(tools, "install", name="points_make")
        with trio.fail_after(60):
            while len(tools) == count:  # noqa: ASYNC110
                await trio.sleep(0.01)
        assert (await call(tools, "points_make", x=1, label="")).result == {"x": 1, "label": ""}
        assert (await call(tools, tools[-1].id)).result == "installed"


async def test_resources_and_prompts_are_there_for_the_application(url, awkward):
    async with open_tools(url) as tools:
        assert [each.uri for each in await tools.list_resources()] == ["notes://index"]
        (template,) = await tools.list_resource_templates()
        assert template.uri_template == "picture://{name}"
        assert await tools.read_resource("notes://index") == ["The index."]
        assert await tools.read_resource("picture://a") == [Image(b"a", "image/png", name="a")]
        with pytest.raises(ToolError, match="notes://lost"):
            await tools.read_resource("notes://lost")
        assert [each.name for each in await tools.list_prompts()] == ["review"]
        assert await tools.get_prompt("review", {"code": "x"}) == [Message("user", "Review:\n\nx")]
        assert "read_resource" not in [tool.id for tool in tools]
    async with open_tools(awkward, resources=True) as tools:
        assert await tools.list_resources() == await tools.list_prompts() == []
        assert len(tools) == 5


async def test_the_model_can_be_given_the_resources(url):
    async with open_tools(url, prefix="m_", resources=True) as tools:
        listed = (await call(tools, "m_list_resources")).result
        assert [each["name"] for each in listed] == ["index", "named_picture"]
        assert (await call(tools, "m_read_resource", uri=listed[0]["uri"])).result == "The index."
        assert (await call(tools, "m_read_resource", uri="picture://a")).attachments[0].data == b"a"


async def test_a_task_reports_its_status_and_is_cancelled_with_its_call(awkward):
    async with open_tools([*awkward, "tasks"]) as tools:
        done = await call(tools, "job", polls=2)
        assert done.result == "cancelled: []"
        assert [each["message"] for each in done.preliminary_results] == ["2 left", "1 left"]

        def cancel_at_progress(event):
            if event.type == "tool.preliminary_result":
                scope.cancel()

        with trio.CancelScope() as scope:
            await run_call(tools, "job", {"polls": 10**6}, on_event=cancel_at_progress)
        assert (await call(tools, "job", polls=0)).result == "cancelled: ['job']"
