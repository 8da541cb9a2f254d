"""`open_servers`: all the servers of a configuration file, as one toolset."""

import contextlib
import itertools
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, Literal

import trio

from trio_agent import Offer, Tool, Turn

from ._address import Path
from ._catalog import OUTSIDE_AN_ID, short_hash
from ._config import read_config
from ._requests import OnElicit
from ._stdio import logger
from ._toolset import ServerTools, ToolSequence, open_tools

_NAME_LENGTH = 22  # leaves room in a prefix for a hash


class ServerGroup(ToolSequence):
    """Several servers as one toolset, and one sequence of tools. `open_servers` makes it."""

    def __init__(
        self, servers: Mapping[str, ServerTools], failures: Mapping[str, Exception]
    ) -> None:
        self.servers = servers
        """The servers that were opened, by name."""
        self.failures = failures
        """For each server that could not be opened, the reason."""

    def __iter__(self) -> Iterator[Tool]:
        return itertools.chain.from_iterable(self.servers.values())

    async def offer(self, turn: Turn) -> Offer:
        """Give an agent every server's tools and instructions for `turn`. The agent calls this."""
        await trio.lowlevel.checkpoint()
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
    rest are used. However the block ends, cancellation included, all of them are closed.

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
    stacks = {name: contextlib.AsyncExitStack() for name in listed.entries}
    servers: dict[str, ServerTools] = {}
    failures: dict[str, Exception] = {}
    mistakes: list[Exception] = []

    async def open_one(name: str, prefix: str) -> None:
        try:
            from_file = listed.options(name)
        except (OSError, TypeError, ValueError) as error:
            failures[name] = ValueError(f"cannot use the MCP server {name!r}: {error}")
            return
        try:
            arguments = {"name": name, "prefix": prefix, **shared, **from_file}
            opening = open_tools(**{**arguments, **options.get(name, {})})
            servers[name] = await stacks[name].enter_async_context(opening)
        except (ConnectionError, trio.TooSlowError) as error:
            failures[name] = error
        except Exception as error:  # raised below, where it is not wrapped in a group
            error.add_note(f"while opening the MCP server {name!r}")
            mistakes.append(error)
            nursery.cancel_scope.cancel()

    try:
        async with trio.open_nursery() as nursery:
            for name, prefix in _prefixes(listed.entries).items():
                nursery.start_soon(open_one, name, prefix)
        if mistakes:
            raise mistakes[0]
        for error in failures.values():
            logger.warning("%s", error)
        yield ServerGroup({name: servers[name] for name in stacks if name in servers}, failures)
    finally:
        async with trio.open_nursery() as closing:
            for stack in stacks.values():
                closing.start_soon(stack.aclose)


def _prefixes(names: Collection[str]) -> dict[str, str]:
    """A prefix for each server. None starts with another, so two tools never get the same id."""
    plain = {name: OUTSIDE_AN_ID.sub("_", name)[:_NAME_LENGTH] + "_" for name in names}
    prefixes = {}
    for name, prefix in plain.items():
        if any(prefix.startswith(other) for each, other in plain.items() if each != name):
            prefix = f"{prefix.replace('_', '-')}{short_hash(name)}_"
        prefixes[name] = prefix
    return prefixes
