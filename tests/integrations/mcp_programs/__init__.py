"""MCP servers that the tests run, and a way to call their tools."""

import contextlib
import functools
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import trio

from tests.servers import CACHE
from trio_agent import ToolCall, create_agent
from trio_agent.testing import ScriptedClient


def command(name, *arguments):
    return [sys.executable, str(Path(__file__).with_name(f"{name}.py")), *arguments]


@contextlib.contextmanager
def listening(name):
    """The URL of a program that serves HTTP on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        descriptor = listener.fileno()
        process = subprocess.Popen(command(name, str(descriptor)), pass_fds=[descriptor])
    with process:
        try:
            yield url
        finally:
            process.kill()


def node(package, *arguments):
    """The command for one of the official npm packages, which then listens on loopback only."""
    script = CACHE / f"mcp/node_modules/@modelcontextprotocol/{package}/dist/index.js"
    if not script.exists():
        pytest.fail("run .ci/install-mcp first")
    loopback = Path(__file__).with_name("loopback.cjs")
    return [*map(str, [CACHE / "mcp/node/bin/node", "--require", loopback, script, *arguments])]


@contextlib.asynccontextmanager
async def serving(server):
    """The URL of one of our servers, run in this process."""
    from hypercorn import Config
    from hypercorn.trio import serve

    config = Config.from_mapping(bind=["127.0.0.1:0"], loglevel="critical", graceful_timeout=0)
    stop = trio.Event()
    run = functools.partial(serve, server.streamable_http_app(), config, shutdown_trigger=stop.wait)
    async with trio.open_nursery() as nursery:
        (address,) = await nursery.start(run)
        try:
            yield f"{address}/mcp"
        finally:
            stop.set()


async def run_call(tools, name, arguments=None, **options):
    client = ScriptedClient(ToolCall("1", name, arguments), "done")
    return await create_agent(id="a", tools=tools).run("go", client=client, **options)


async def call(tools, name, /, **arguments):
    return (await run_call(tools, name, arguments)).steps[0].tool_results[0]
