"""A connection to an MCP server, kept in a task of its own.

The SDK's client holds cancel scopes open for as long as it is connected. In the caller's task
they would force connections to close in the reverse order of opening, wrap the caller's
exceptions in groups, and cancel the caller when a transport fails.
"""

import contextlib
import contextvars
import functools
import os
import re
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import attrs
import httpx2
import trio
from mcp import Client, MCPError, types
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.dispatcher import ProgressFnT
from mcp.shared.exceptions import ConnectionClosedError
from mcp.types.methods import validate_server_result

from trio_agent import ToolError

from ._generators import close_generators_with
from ._stdio import MAX_MESSAGE_BYTES, logger, open_program

Path = str | os.PathLike[str]

_MAX_PAGES = 1000
_CLOSE_TIMEOUT = 15  # the bounded waits for a process add up to under half of this


@attrs.frozen(repr=False)
class Address:
    """How to reach a server. Only `label` is fit to be shown."""

    label: str
    open_transport: Callable[[], contextlib.AbstractAsyncContextManager[Any]]
    secrets: tuple[str, ...]

    def describe(self, error: BaseException) -> str:
        if isinstance(error, BaseExceptionGroup):
            return "; ".join(map(self.describe, error.exceptions))
        return self.redact(str(error) or type(error).__name__)

    def redact(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, "[redacted]")
        return text


def program(command: Sequence[Path], env: Mapping[str, str], cwd: Path | None) -> Address:
    if not isinstance(command, list | tuple) or not command:
        raise TypeError("an MCP server is an http(s) URL, or a command as a list of its words")
    if not all(isinstance(each, str) for pair in env.items() for each in pair):
        raise TypeError("env's names and values must be strings")
    if os.name != "posix":
        raise NotImplementedError("stopping a server and its children needs a POSIX system")
    words = [os.fspath(word) for word in command]
    folder = None if cwd is None else os.fspath(cwd)
    keys = [value for key, value in env.items() if re.search("(?i)key|token|secret|pass", key)]
    return Address(words[0], functools.partial(open_program, words, env, folder), _secrets(keys))


def endpoint(url: str, headers: Mapping[str, str], auth: httpx2.Auth | None) -> Address:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("an MCP server is an http(s) URL, or a command as a list of its words")
    for name, value in headers.items():
        if not isinstance(value, str) or not (value.isascii() and value.strip().isprintable()):
            raise ValueError(f"the value of the {name} header must be one line of ASCII text")
    sent = {name: value.strip() for name, value in headers.items()}

    @contextlib.asynccontextmanager
    async def open_transport() -> AsyncIterator[Any]:
        hooks = {"response": [close_generators_with]}
        async with (
            # The callers' deadlines are the only ones.
            httpx2.AsyncClient(headers=sent, auth=auth, timeout=None, event_hooks=hooks) as http,
            streamable_http_client(
                url,
                http_client=http,
                max_sse_event_size=MAX_MESSAGE_BYTES,
                keep_open_on_network_error=True,
            ) as streams,
        ):
            yield streams

    keys = [value.rpartition(" ")[2] for value in sent.values()]
    keys += [parts.password or "", *(value for _, value in parse_qsl(parts.query))]
    label = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
    return Address(label, open_transport, _secrets(keys))


def _secrets(values: Sequence[str]) -> tuple[str, ...]:
    return tuple(value for value in values if len(value) >= 8)


class Connection:
    """Use it with `async with`. `listing` then holds the server's tools."""

    def __init__(self, address: Address, connect_timeout: float) -> None:
        self.listing: list[types.Tool] = []
        self._address = address
        self._name = f"the MCP server {address.label!r}"
        self._connect_timeout = connect_timeout
        self._client: Client | None = None
        self._failure = "it is closed"
        self._scope = trio.CancelScope()
        self._settled = trio.Event()
        self._closing = trio.Event()
        self._closed = trio.Event()

    async def __aenter__(self) -> "Connection":
        await trio.lowlevel.checkpoint()
        context = contextvars.copy_context()
        trio.lowlevel.spawn_system_task(self._keep, name=self._name, context=context)
        try:
            with trio.move_on_after(self._connect_timeout):
                await self._settled.wait()
            if not self._settled.is_set():
                raise trio.TooSlowError(
                    f"{self._name} listed no tools within {self._connect_timeout:g} s "
                    "(connect_timeout)"
                )
            if self._client is None:
                raise ConnectionError(f"cannot use {self._name}: {self._failure}")
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._client is None:
            self._scope.cancel()
        self._client = None
        self._closing.set()
        self._scope.relative_deadline = _CLOSE_TIMEOUT / 2
        # Shielded, so that the server's process is gone even if the block was cancelled.
        with trio.CancelScope(shield=True, relative_deadline=_CLOSE_TIMEOUT):
            await self._closed.wait()

    async def _keep(self) -> None:
        try:
            with self._scope:
                async with Client(
                    self._address.open_transport(),
                    cache=None,
                    validate_tool_results=False,
                    middleware=[_without_malformed_tools],
                ) as client:
                    self.listing = await _list_tools(client)
                    self._client = client
                    self._settled.set()
                    await self._closing.wait()
        except Exception as error:  # one that left a system task would end the whole program
            self._failure = self._address.describe(error)
        finally:
            self._client = None
            self._settled.set()
            self._closed.set()

    async def call(
        self, name: str, arguments: dict[str, Any], on_progress: ProgressFnT
    ) -> types.CallToolResult:
        """Call a tool. If this is cancelled, the SDK tells the server.

        The SDK's exceptions are not chained, since they can quote a URL or a header.
        """
        if (client := self._client) is None:
            raise ConnectionError(f"cannot use {self._name}: {self._failure}")
        try:
            result = await client.call_tool(name, arguments, progress_callback=on_progress)
        except ConnectionClosedError as error:
            why = self._address.describe(error)
            raise ConnectionError(
                f"lost {self._name} ({why}); the work may have happened"
            ) from None
        except MCPError as error:
            if error.code == types.INVALID_PARAMS:
                raise ToolError(self._address.describe(error)) from None
            why = self._address.describe(error)
            raise RuntimeError(f"{self._name} answered with error {error.code}: {why}") from None
        if result.is_error:
            for block in result.content:
                if isinstance(block, types.TextContent):
                    block.text = self._address.redact(block.text)
            return result
        try:
            await client.session.validate_tool_result(name, result)
        except RuntimeError as error:  # its text quotes the result, which the model must not see
            raise ValueError("the tool ran, but its result does not fit its schema") from error
        return result


async def _list_tools(client: Client) -> list[types.Tool]:
    tools: list[types.Tool] = []
    cursor = None
    for _ in range(_MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        if not (cursor := page.next_cursor):
            return tools
    raise ValueError(f"its list of tools has over {_MAX_PAGES:,} pages")


async def _without_malformed_tools(message: Any, call_next: Any) -> Any:
    """The SDK would refuse a whole page of tools for one that breaks the protocol."""
    result = await call_next(message)
    if message.method != "tools/list" or not isinstance(result.get("tools"), list):
        return result
    version, kept = message.context.protocol_version, []
    for tool in result["tools"]:
        try:
            validate_server_result("tools/list", version, {**result, "tools": [tool]})
        except ValueError as error:
            logger.warning("left out a malformed MCP tool: %r", str(error))
        else:
            kept.append(tool)
    return {**result, "tools": kept}
