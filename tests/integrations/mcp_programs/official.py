"""A server made with the official SDK alone, on asyncio. With a socket's descriptor, it is HTTP."""

import os
import socket
import sys

import anyio
from mcp import MCPError, types
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import BaseModel

server = MCPServer("official", instructions="Add first.", log_level="CRITICAL")
cancelled = {}


class Point(BaseModel):
    x: int
    label: str | None


@server.tool(annotations=types.ToolAnnotations(read_only_hint=True, idempotent_hint=True))
async def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool(name="points.make")
async def make_point(x: int, label: str | None) -> Point:
    return Point(x=x, label=label)


@server.tool()
async def picture(size: int):
    return ["a picture", Image(data=b"\x89" * size, format="png")]


@server.tool()
async def count(to: int, ctx: Context) -> str:
    for number in range(1, to + 1):
        await ctx.report_progress(number, to, f"at {number}")
    return "counted"


@server.tool()
async def refuse(how: str, ctx: Context) -> str:
    key = (ctx.headers or {}).get("authorization")
    if how == "result":
        raise ToolError(f"not with {key}")
    if how == "structured":
        return types.CallToolResult(
            content=[], structured_content={"why": f"not with {key}"}, is_error=True
        )
    raise MCPError(int(how), f"not with {key}")


@server.tool()
async def hang(key: str, ctx: Context) -> str:
    try:
        await ctx.report_progress(0)
        await anyio.sleep_forever()
    finally:
        cancelled.setdefault(key, anyio.Event()).set()


@server.tool()
async def await_cancellation(key: str) -> str:
    await cancelled.setdefault(key, anyio.Event()).wait()
    return "cancelled"


@server.tool()
async def process() -> dict[str, object]:
    return {"pid": os.getpid(), "cwd": os.getcwd(), "env": dict(os.environ)}


@server.tool()
async def session(ctx: Context) -> str:
    return ctx.headers["mcp-session-id"]


@server.tool()
async def die() -> str:
    os._exit(1)


@server.tool()
async def install(name: str, ctx: Context) -> str:
    server.add_tool(lambda: "installed", name=name)
    await ctx.notify_tools_changed()
    await ctx.session.send_tool_list_changed()  # for clients of the older protocol
    return "ok"


@server.resource("notes://index")
def index() -> str:
    return "The index."


@server.resource("picture://{name}", mime_type="image/png")
def named_picture(name: str) -> bytes:
    return name.encode()


@server.prompt()
def review(code: str) -> list[str]:
    return ["Review:", code]


if len(sys.argv) > 1:
    import uvicorn

    config = uvicorn.Config(server.streamable_http_app(), log_level="critical")
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
else:
    server.run()
