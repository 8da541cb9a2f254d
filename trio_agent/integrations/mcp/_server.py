"""Serving tools and agents: the SDK's server, and running it on standard input and output."""

import contextlib
import functools
import importlib.metadata
import os
import sys
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any, cast

import attrs
import trio
from mcp import MCPError, stdio_server, types
from mcp.server import Server

from trio_agent import (
    Agent,
    ModelClient,
    Tool,
)

from ._description import describe
from ._exchange import Exchanges, Request
from ._host import Approver, Host
from ._stdio import read_lines


def create_server(
    tools: Agent[Any] | Iterable[Tool | Agent[Any]],
    *,
    name: str = "trio-agent",
    version: str | None = None,
    instructions: str | None = None,
    client: ModelClient | None = None,
    deps: Any = None,
    approve: Approver | None = None,
    expose_errors: bool = False,
) -> Server[Any]:
    """Make an MCP server that offers tools and agents.

    A call is validated, timed, limited and cleaned up as it is in an agent, also when the client
    cancels it.

    Args:
        tools: What to offer. An agent becomes a tool that takes `input`.
        name: The server's name, which clients may show.
        version: Its version. By default, that of trio-agent.
        instructions: Tells the client's model how to use the tools.
        client: The model client for agents.
        deps: Every tool's `context.deps`.
        approve: Decides each call that needs approval, given its `ToolCall`. It is plain or async,
            and only `True` lets the call run. `ask_caller` asks the MCP client's user.
        expose_errors: Whether the client is told an exception's text, which is logged either way.
            A `ToolError` is always passed on.

    Returns:
        The official SDK's `Server`. Give it to `serve_stdio`, or give its `streamable_http_app()`
        to an ASGI server that runs on Trio.

    Raises:
        TypeError: Something in `tools` is neither a tool nor an agent.
        ValueError: Two tools have one id, a tool has no function, or an agent has no `client`.
    """
    served: dict[str, Tool] = {}
    for entry in [tools] if isinstance(tools, Agent) else tools:
        tool = _servable(entry, client)
        if served.setdefault(tool.id, tool) is not tool:
            raise ValueError(f"two tools have the id {tool.id!r}")
    described = {tool.id: describe(tool) for tool in served.values()}
    host = Host(client, deps, approve, expose_errors)

    async def list_tools(_request: Request, _params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[each.entry for each in described.values()])

    async def call_tool(
        request: Request, params: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        if params.name not in served:
            raise MCPError(types.INVALID_PARAMS, f"there is no tool named {params.name[:200]!r}")
        wrap = described[params.name].wraps_result
        work = functools.partial(host.call, served[params.name], params.arguments or {}, wrap)
        return await request.lifespan_context.serve(request, params, work)

    server = Server(
        name,
        version=version or importlib.metadata.version("trio-agent"),
        instructions=instructions,
        lifespan=_lifespan,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )
    # Not as an argument, which would warn that only the older protocol has this request.
    server.add_request_handler("logging/setLevel", types.SetLevelRequestParams, _set_log_level)
    return server


@contextlib.asynccontextmanager
async def _lifespan(_server: object) -> AsyncIterator[Exchanges]:
    async with trio.open_nursery() as nursery:
        yield Exchanges(nursery)
        nursery.cancel_scope.cancel()


async def _set_log_level(
    request: Request, params: types.SetLevelRequestParams
) -> types.EmptyResult:
    request.lifespan_context.set_log_level(request, params.level)
    return types.EmptyResult()


def _servable(entry: Tool | Agent[Any], client: ModelClient | None) -> Tool:
    if isinstance(entry, Agent):
        if client is None:
            raise ValueError(f"serving the agent {entry.id!r} needs client=")
        return entry.as_tool(description=f"Give a task to the agent {entry.id}.")
    if not isinstance(entry, Tool):
        raise TypeError(f"a server offers tools and agents, not {type(entry).__name__}")
    if entry.execute is False and entry.on_tool_called is None:
        raise ValueError(f"tool {entry.id!r} cannot be served: it has no execute of its own")
    # With "return-to-model", an exception's text would reach the client like a `ToolError`.
    return attrs.evolve(entry, on_error="fail-run", next_turn_params=None)


async def serve_stdio(server: Server[Any]) -> None:
    """Serve one client on this process's standard input and output, until the input ends.

    Meanwhile, what tools and their children print goes to standard error, and they read an empty
    input. When the input ends or this is cancelled, running calls are cancelled and cleaned up.

    Args:
        server: From `create_server`.
    """
    with _private_stdin() as descriptor:
        async with (
            # The SDK's own reader cannot be cancelled, so Ctrl-C would wait for the next line.
            contextlib.aclosing(read_lines(trio.lowlevel.FdStream(descriptor))) as lines,
            stdio_server(stdin=cast(Any, lines)) as (reader, writer),
        ):
            # The SDK redirects the descriptor, but `sys.stdout` could flush after it is restored.
            with contextlib.redirect_stdout(sys.stderr):
                await server.run(reader, writer, server.create_initialization_options())


@contextlib.contextmanager
def _private_stdin() -> Iterator[int]:
    private = os.dup(0)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    try:
        yield os.dup(private)
    finally:
        os.dup2(private, 0)
        os.close(private)
