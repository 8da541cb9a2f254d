"""`open_servers`: all the servers of a configuration file, as one toolset."""

import contextlib
import contextvars
import itertools
import math
from collections.abc import (
    AsyncIterator,
    Callable,
    Collection,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from typing import Any, Literal

import trio

from trio_agent import Offer, Tool, Turn

from ._address import Path
from ._catalog import OUTSIDE_AN_ID, short_hash
from ._config import read_config
from ._requests import OnElicit
from ._session import CLOSE_TIMEOUT
from ._stdio import logger
from ._toolset import ServerTools, ToolSequence, open_tools

_NAME_LENGTH = 22  # leaves room in a prefix for a hash
_FIRST_PAUSE, _LONGEST_PAUSE = 1, 300  # seconds between attempts to open a server that is down
_RETRY_WAIT = 2  # how long the turn that starts an attempt waits for it


class _Server:
    """One entry of the file. It has either `tools` or a `failure`, once it has been tried."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.arguments: dict[str, Any] = {}  # of `open_tools`
        self.tools: ServerTools | None = None
        self.failure: Exception | None = None
        self._stack = contextlib.AsyncExitStack()
        self._context = contextvars.copy_context()
        self._pause, self._retry_at = _FIRST_PAUSE, math.inf
        self._retrying = trio.CancelScope()
        self.settled = trio.Event()  # set while no retry is under way
        self.settled.set()

    async def open(self) -> None:
        """A server that is down gets a `failure`. The application's own mistakes are raised."""
        try:
            self.tools = await self._stack.enter_async_context(open_tools(**self.arguments))
            self.failure = None
        except (ConnectionError, trio.TooSlowError) as error:
            self.failure, self._retry_at = error, trio.current_time() + self._pause
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)

    def retry_if_due(self) -> bool:
        """Start another attempt, in a task that may outlast the turn. Returns whether it did."""
        if trio.current_time() < self._retry_at or self._retrying.cancel_called:
            return False
        self._retry_at, self._retrying, self.settled = math.inf, trio.CancelScope(), trio.Event()
        trio.lowlevel.spawn_system_task(self._retry, context=self._context.copy())
        return True

    async def _retry(self) -> None:
        try:
            with self._retrying:
                await self.open()
        except Exception as error:  # a mistake, such as in `include`, which would only recur
            self.failure = error
            logger.warning("gave up on the MCP server %r: %s", self.name, error)
        finally:
            self.settled.set()

    async def aclose(self) -> None:
        self._retrying.cancel()
        # Shielded, so that a retry's process is gone even if the block was cancelled.
        with trio.move_on_after(2 * CLOSE_TIMEOUT, shield=True):
            await self.settled.wait()
        await self._stack.aclose()


class ServerGroup(ToolSequence):
    """Several servers as one toolset, and one sequence of tools. `open_servers` makes it."""

    def __init__(self, servers: Sequence[_Server]) -> None:
        self._servers = servers

    @property
    def servers(self) -> Mapping[str, ServerTools]:
        """The servers that have been opened, by name."""
        return {each.name: each.tools for each in self._servers if each.tools is not None}

    @property
    def failures(self) -> Mapping[str, Exception]:
        """For each of the other servers, the reason why it has not been opened."""
        return {each.name: each.failure for each in self._servers if each.failure is not None}

    def __iter__(self) -> Iterator[Tool]:
        return itertools.chain.from_iterable(self.servers.values())

    async def offer(self, turn: Turn) -> Offer:
        """Give an agent every server's tools and instructions for `turn`. The agent calls this."""
        await trio.lowlevel.checkpoint()
        if retried := [each for each in self._servers if each.retry_if_due()]:
            with trio.move_on_after(_RETRY_WAIT):
                for each in retried:
                    await each.settled.wait()
        offers = [await server.offer(turn) for server in self.servers.values()]
        instructions = "\n\n".join(offer.instructions for offer in offers if offer.instructions)
        return Offer([tool for offer in offers for tool in offer.tools], instructions or None)


@contextlib.asynccontextmanager
async def open_servers(
    config: Path | Mapping[str, Any],
    *,
    inputs: Mapping[str, str] | None = None,
    workspace: Path | None = None,
    options: Mapping[str, Mapping[str, Any]] | None = None,
    timeout: float | None = 60,  # noqa: ASYNC109
    connect_timeout: float = 60,
    require_approval: bool | Callable[..., Any] = False,
    trust_hints: bool = False,
    on_error: Literal["fail-run", "return-to-model"] | None = None,
    instructions: bool = True,
    resources: bool = False,
    roots: Iterable[Path] | None = None,
    on_elicit: OnElicit | None = None,
) -> AsyncIterator[ServerGroup]:
    """Open all the servers of an `mcpServers` file at once, for an `async with` block.

    A server that is down, or whose entry has a mistake, is logged and put in `failures`, and the
    rest are used. Later turns try again to open one that was down. However the block ends,
    cancellation included, all of them are closed.

    The file names programs to run and variables to send, so use only one that you trust.

    Args:
        config: The file, in the format of Claude Desktop, Claude Code, Cursor or VS Code. Or its
            content, as a dict.
        inputs: The values of VS Code's `${input:id}` variables, by id.
        workspace: The value of `${workspaceFolder}`, and where commands run. By default it is the
            project that the file is in, or else the current directory.
        options: For a server's name, more arguments of `open_tools`, such as `include` or `auth`.
            They take precedence over the file's and over those below.
        timeout: As for `open_tools`.
        connect_timeout: As for `open_tools`.
        require_approval: As for any tool.
        trust_hints: As for `open_tools`.
        on_error: As for any tool.
        instructions: As for `open_tools`.
        resources: As for `open_tools`.
        roots: As for `open_tools`.
        on_elicit: As for `open_tools`.

    Yields:
        One toolset. Each tool's id starts with its server's name and `_`.

    Raises:
        OSError: The file cannot be read.
        ValueError: The file is not a list of servers, or an argument is wrong.
        TypeError: An argument has the wrong type.
    """
    await trio.lowlevel.checkpoint()
    listed, options = read_config(config, workspace, inputs or {}), options or {}
    if unknown := [name for name in options if name not in listed.entries]:
        raise ValueError(f"options names {unknown}, but the servers are {list(listed.entries)}")
    shared = {
        "timeout": timeout,
        "connect_timeout": connect_timeout,
        "require_approval": require_approval,
        "trust_hints": trust_hints,
        "on_error": on_error,
        "instructions": instructions,
        "resources": resources,
        "roots": list(roots) if isinstance(roots, Iterator) else roots,
        "on_elicit": on_elicit,
    }
    servers = [_Server(name) for name in listed.entries]
    prefixes = _prefixes(listed.entries)
    mistakes: list[Exception] = []

    async def open_one(server: _Server) -> None:
        name = server.name
        try:
            from_file = listed.options(name)
        except (OSError, TypeError, ValueError) as error:
            server.failure = ValueError(f"cannot use the MCP server {name!r}: {error}")
            return
        try:
            own = {"name": name, "prefix": prefixes[name]}
            server.arguments = {**own, **shared, **from_file, **options.get(name, {})}
            await server.open()
        except Exception as error:  # raised below, where it is not wrapped in a group
            error.add_note(f"while opening the MCP server {name!r}")
            mistakes.append(error)
            nursery.cancel_scope.cancel()

    try:
        async with trio.open_nursery() as nursery:
            for server in servers:
                nursery.start_soon(open_one, server)
        if mistakes:
            raise mistakes[0]
        group = ServerGroup(servers)
        for error in group.failures.values():
            logger.warning("%s", error)
        yield group
    finally:
        async with trio.open_nursery() as closing:
            for server in servers:
                closing.start_soon(server.aclose)


def _prefixes(names: Collection[str]) -> dict[str, str]:
    """A prefix for each server. None starts with another, so two tools never get the same id."""
    plain = {name: OUTSIDE_AN_ID.sub("_", name)[:_NAME_LENGTH] + "_" for name in names}
    prefixes = {}
    for name, prefix in plain.items():
        if any(prefix.startswith(other) for each, other in plain.items() if each != name):
            prefix = f"{prefix.replace('_', '-')}{short_hash(name)}_"
        prefixes[name] = prefix
    return prefixes
