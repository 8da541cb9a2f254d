"""MCP over pipes: a server's process, and the lines that it reads and writes.

The SDK's own transport leaves a server's children running if the server exits by itself, as most
do. If one of them holds the pipe open, a call in progress does not even learn of the exit.
"""

import contextlib
import json
import logging
import os
import subprocess
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from typing import Any

import anyio
import trio
from anyio.abc import ObjectReceiveStream, ObjectSendStream
from mcp import MCPError, types
from mcp.shared.message import SessionMessage

from trio_agent import open_process

logger = logging.getLogger("trio_agent")

MAX_MESSAGE_BYTES = 64 * 2**20
TOO_LONG = f"an MCP message is over {MAX_MESSAGE_BYTES >> 20} MiB"

_GRACE = 2.0  # seconds to exit once the input is closed, and again after SIGTERM
# No server can send this error, because its data is not JSON.
_NOT_WRITTEN = types.ErrorData(code=types.CONNECTION_CLOSED, message="it exited", data=object())


def never_written(error: Exception) -> bool:
    """Whether a request failed because the server had exited before it was sent."""
    return isinstance(error, MCPError) and error.data is _NOT_WRITTEN.data


@contextlib.asynccontextmanager
async def open_program(
    command: Sequence[str],
    env: Mapping[str, str],
    cwd: str | os.PathLike[str] | None,
    on_lost: Callable[[], None],
) -> AsyncIterator[Any]:
    """A transport for the SDK's `Client`. Whatever the server starts ends when the server does."""
    waiting_for_exit, stopped = trio.CancelScope(), trio.Event()

    async def run(task_status: trio.TaskStatus[trio.Process]) -> None:
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": output}
        async with open_process(
            command, extra_env=env, cwd=cwd, cleanup_timeout=_GRACE, **pipes
        ) as process:
            output.close()
            task_status.started(process)
            with waiting_for_exit:
                await process.wait()
        stopped.set()
        reading.relative_deadline = _GRACE  # a daemon that escaped may hold the pipe open

    async def read(pipe: trio.abc.ReceiveStream) -> None:
        with incoming, reading:
            try:
                await _read(pipe, incoming)
            finally:
                on_lost()

    # `open_process` would close a pipe of its own before the server's last answers were read.
    our_end, its_end = os.pipe()
    reading = trio.CancelScope()
    incoming, reader = anyio.create_memory_object_stream[SessionMessage]()
    writer, outgoing = anyio.create_memory_object_stream[SessionMessage]()
    with open(its_end, "wb") as output, incoming, reader, writer, outgoing:  # noqa: ASYNC230
        async with trio.lowlevel.FdStream(our_end) as pipe, trio.open_nursery() as nursery:
            process = await nursery.start(run)
            nursery.start_soon(read, pipe)
            nursery.start_soon(_write, outgoing, process, incoming)
            with reader, writer:
                yield reader, writer
            waiting_for_exit.relative_deadline = _GRACE
            await stopped.wait()
            nursery.cancel_scope.cancel()


async def _read(pipe: trio.abc.ReceiveStream, incoming: ObjectSendStream[SessionMessage]) -> None:
    async with contextlib.aclosing(read_lines(pipe)) as lines:
        async for line in lines:
            try:
                message = types.jsonrpc_message_adapter.validate_python(json.loads(line))
            except (ValueError, RecursionError):
                logger.warning("an MCP server printed a line that is not a message")
                continue
            # Keep reading when nobody listens, or a full pipe could keep the server from exiting.
            await _deliver(message, incoming)


async def _write(
    outgoing: ObjectReceiveStream[SessionMessage],
    process: trio.Process,
    incoming: ObjectSendStream[SessionMessage],
) -> None:
    assert process.stdin is not None
    async with outgoing, process.stdin:
        async for each in outgoing:
            line = each.message.model_dump_json(by_alias=True, exclude_unset=True)
            if process.returncode is None:
                with contextlib.suppress(trio.BrokenResourceError, trio.ClosedResourceError):
                    await process.stdin.send_all(f"{line}\n".encode())
                    continue
            if isinstance(each.message, types.JSONRPCRequest):
                reply = types.JSONRPCError(jsonrpc="2.0", id=each.message.id, error=_NOT_WRITTEN)
                await _deliver(reply, incoming)


async def _deliver(
    message: types.JSONRPCMessage, incoming: ObjectSendStream[SessionMessage]
) -> None:
    with contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
        await incoming.send(SessionMessage(message))


async def read_lines(pipe: trio.abc.ReceiveStream) -> AsyncGenerator[str, None]:
    """Yield the lines of `pipe`, then close it. Raises `ValueError` if a line is too long."""
    line = bytearray()
    async with pipe:
        async for data in pipe:
            *ended, rest = data.split(b"\n")
            for piece in ended:
                yield (line + piece).decode(errors="replace")
                line.clear()
            line += rest
            if len(line) > MAX_MESSAGE_BYTES:
                raise ValueError(TOO_LONG)
