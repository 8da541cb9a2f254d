"""The official `everything` and `filesystem` servers."""

import base64
import contextlib
import json
import subprocess

import pytest
import trio
import trio.testing

from trio_agent import Image, ToolFailedError, open_process
from trio_agent.integrations.mcp import open_tools

from .mcp_programs import call, node, run_call

pytestmark = pytest.mark.server


@contextlib.asynccontextmanager
async def everything(transport, port=0):
    """The `everything` server's command, or its URL and port."""
    if transport == "stdio":
        yield node("server-everything", "stdio"), None
        return
    command, env = node("server-everything", transport), {"PORT": str(port)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    async with open_process(command, extra_env=env, **pipes) as process:
        output = b""
        while b"}" not in output:
            chunk = await process.stdout.receive_some()
            assert chunk, output
            output += chunk
        bound = json.loads(output.partition(b"bound ")[2].splitlines()[0])
        assert bound["address"] == "127.0.0.1"
        path = "sse" if transport == "sse" else "mcp"
        yield f"http://127.0.0.1:{bound['port']}/{path}", bound["port"]


async def test_a_file_and_an_image_reach_the_model_once(tmp_path):
    (tmp_path / "a.txt").write_text(text := "".join(f'line "{n}"\n' for n in range(5000)))
    (tmp_path / "a.png").write_bytes(png := b"\x89PNG" + bytes(range(256)) * 20)
    async with open_tools(node("server-filesystem", tmp_path)) as tools:
        run = await run_call(tools, "read_text_file", {"path": str(tmp_path / "a.txt")})
        assert run.messages[2].text == text
        run = await run_call(tools, "read_media_file", {"path": str(tmp_path / "a.png")})
    assert run.messages[2].attachments == (Image(png, "image/png"),)
    assert base64.b64encode(png).decode()[:40] not in run.messages[2].text


async def test_the_filesystem_server_works_in_the_roots_that_it_is_given(tmp_path):
    (root := tmp_path / "my files").mkdir()
    async with open_tools(node("server-filesystem"), roots=[root]) as tools:
        with trio.fail_after(60):  # it takes them up in the background
            while str(root) not in (await call(tools, "list_allowed_directories")).result:  # noqa: ASYNC110
                await trio.sleep(0.01)
        assert (
            await call(tools, "write_file", path=str(root / "a"), content="")
        ).outcome == "completed"
        assert (
            await call(tools, "write_file", path=str(tmp_path / "a"), content="")
        ).outcome == "failed"


@pytest.mark.parametrize("transport", ["stdio", "streamableHttp", "sse"])
async def test_the_everything_server_works_on_each_transport(transport, tmp_path):
    def answer(question):
        asked.append(question)
        if question.url:
            return True
        if "interpretation" in (fields := question.schema["properties"]):
            return {"interpretation": fields["interpretation"]["oneOf"][0]["const"]}
        return {"name": "Ada"}

    asked = []
    async with (
        everything(transport) as (server, _),
        open_tools(server, on_elicit=answer, roots=[tmp_path]) as tools,
    ):
        assert "Everything" in tools.instructions
        assert "5" in (await call(tools, "get-sum", a=2, b=3)).result
        weather = await call(tools, "get-structured-content", location="Chicago")
        assert weather.result.keys() == {"temperature", "conditions", "humidity"}
        assert len((await call(tools, "get-tiny-image")).attachments) == 1
        assert tmp_path.as_uri() in (await call(tools, "get-roots-list")).result
        assert "Ada" in (await call(tools, "trigger-elicitation-request")).result

        # Nothing opens these pages. The server first refuses the call until one is accepted.
        page = {"url": "http://127.0.0.1/sign-in", "errorPath": True}
        assert (await call(tools, "trigger-url-elicitation", **page)).outcome == "completed"
        assert [bool(each.url) for each in asked] == [False, True, True]

        first, *_ = await tools.list_resources()
        assert (await tools.read_resource(first.uri))[0].startswith("#")
        (message,) = await tools.get_prompt("args-prompt", {"city": "Oslo"})
        assert "Oslo" in message.text

        report = await call(tools, "simulate-research-query", topic="python", ambiguous=True)
        assert "After receiving clarification" in report.result
        assert asked[-1].context.tool_call.name == "simulate-research-query"


@pytest.mark.parametrize("transport", ["streamableHttp", "sse"])
async def test_a_server_that_comes_back_is_used_again(transport):
    async with contextlib.AsyncExitStack() as stack:
        async with everything(transport) as (url, port):
            tools = await stack.enter_async_context(open_tools(url))
        await trio.testing.wait_all_tasks_blocked(0.05)
        with pytest.raises(ToolFailedError, match="was not sent"):
            await call(tools, "echo", message="hi")
        async with everything(transport, port):
            assert (await call(tools, "echo", message="hi")).result == "Echo: hi"
            await stack.aclose()
