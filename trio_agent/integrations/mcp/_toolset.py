"""`open_tools`, and the toolset that it gives."""

import abc
import contextlib
import functools
import pathlib
from collections.abc import (
    AsyncIterator,
    Callable,
    Collection,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from typing import Any, Literal, overload

import attrs
import httpx2
import trio
from mcp import Client, MCPError, types

from trio_agent import File, Image, Message, Offer, Tool, ToolContext, Turn, define_tool

from ._address import Path, endpoint, program
from ._catalog import ID_LENGTH, OUTSIDE_AN_ID, Catalog, Names
from ._connection import Connection
from ._content import read_prompt, read_resource
from ._requests import OnElicit
from ._session import list_all

_URI = {"type": "object", "properties": {"uri": {"type": "string"}}, "required": ["uri"]}


class ToolSequence(Sequence[Tool]):
    """A toolset's current tools, which can be used like a list."""

    @abc.abstractmethod
    def __iter__(self) -> Iterator[Tool]: ...

    def __len__(self) -> int:
        return sum(1 for _ in self)

    @overload
    def __getitem__(self, index: int) -> Tool: ...
    @overload
    def __getitem__(self, index: slice) -> list[Tool]: ...
    def __getitem__(self, index: int | slice) -> Tool | list[Tool]:
        return list(self)[index]

    def __add__(self, other: Iterable[Tool]) -> list[Tool]:
        return [*self, *other]

    def __radd__(self, other: Iterable[Tool]) -> list[Tool]:
        return [*other, *self]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {[tool.id for tool in self]}>"


class ServerTools(ToolSequence):
    """One server's tools, resources and prompts. `open_tools` makes it.

    Give it to an agent as a toolset, and each turn gets the server's current tools and its
    instructions. It is also a sequence of those tools.

    Its methods restart a server that has died, and can be cancelled. They raise `ToolError` if the
    server refuses a name or an argument, `ConnectionError` if it is down, `trio.TooSlowError` after
    `timeout`, and `RuntimeError` for any other error that it reports.
    """

    def __init__(
        self,
        connection: Connection,
        catalog: Catalog,
        seconds: float | None,
        heading: str | None,
        resource_template: Tool | None,
    ) -> None:
        self._connection = connection
        self._catalog = catalog
        self._seconds = seconds
        self._heading = heading
        self._resource_tools = []
        if resource_template is not None and connection.listing.capabilities.resources:
            self._resource_tools = self._define_resource_tools(resource_template)

    def __iter__(self) -> Iterator[Tool]:
        tools = self._catalog.tools()
        taken = {tool.id for tool in tools} if self._resource_tools else ()
        return iter(tools + [tool for tool in self._resource_tools if tool.id not in taken])

    @property
    def instructions(self) -> str | None:
        """What the server says about how to use it."""
        return self._connection.listing.instructions

    async def offer(self, turn: Turn) -> Offer:
        """Give an agent the tools and instructions for `turn`. The agent calls this."""
        await self._connection.wait_for_listing()
        tools = list(self)
        if tools and self._heading and self.instructions:
            return Offer(tools, f"{self._heading}\n{self.instructions}")
        return Offer(tools)

    async def list_resources(self) -> list[types.Resource]:
        """List the server's resources, from every page. A server may have none."""
        return await self._list("resources", "list_resources", "resources", "uri")

    async def list_resource_templates(self) -> list[types.ResourceTemplate]:
        """List the patterns of more URIs that `read_resource` accepts."""
        return await self._list(
            "resources", "list_resource_templates", "resource_templates", "uri_template"
        )

    async def read_resource(self, uri: str) -> list[str | Image | File]:
        """Read a resource.

        Args:
            uri: From `list_resources`, a template, or a link in a tool's result.

        Returns:
            Its text, images and PDFs, which can be a run's input or a tool's result.
        """
        return await self._read_resource(uri, None)

    async def list_prompts(self) -> list[types.Prompt]:
        """List the server's prompts, with the arguments of each. A server may have none."""
        return await self._list("prompts", "list_prompts", "prompts", "name")

    async def get_prompt(
        self, name: str, arguments: Mapping[str, str] | None = None
    ) -> list[Message]:
        """Fill in one of the server's prompts.

        Args:
            name: From `list_prompts`.
            arguments: A string for each of the prompt's arguments.

        Returns:
            Its messages. Give the last as a run's input, and any others as `history`.
        """
        result = await self._connection.request(
            lambda client, _: client.get_prompt(name, dict(arguments or {})), None, self._seconds
        )
        return read_prompt(result)

    async def _read_resource(
        self, uri: str, context: ToolContext[Any] | None
    ) -> list[str | Image | File]:
        result = await self._connection.request(
            lambda client, _: client.read_resource(uri), context, self._seconds
        )
        return read_resource(result)

    async def _list(self, capability: str, method: str, field: str, key: str) -> list[Any]:
        async def send(client: Client, _request: object) -> list[Any]:
            if getattr(client.server_capabilities, capability) is None:
                return []
            try:
                return [*(await list_all(getattr(client, method), field, key)).values()]
            except MCPError as error:
                if error.code == types.METHOD_NOT_FOUND:  # many have resources but no templates
                    return []
                raise

        await trio.lowlevel.checkpoint()
        return await self._connection.request(send, None, self._seconds)

    def _define_resource_tools(self, template: Tool) -> list[Tool]:
        async def list_resources(_input: object) -> list[dict[str, Any]]:
            fields = {"uri", "uri_template", "name", "description", "mime_type"}
            found = [*await self.list_resources(), *await self.list_resource_templates()]
            return [each.model_dump(include=fields, exclude_none=True) for each in found]

        async def read_resource(input: dict[str, str], context: ToolContext[Any]) -> Any:
            parts = await self._read_resource(input["uri"], context)
            texts = [part for part in parts if isinstance(part, str)]
            return "\n".join(texts) if texts == parts else parts

        prefix = template.id.removesuffix("_")
        define = functools.partial(attrs.evolve, template, read_only=True)
        return [
            define(
                id=f"{prefix}list_resources",
                description="List the URIs and URI templates of the server's resources.",
                execute=list_resources,
            ),
            define(
                id=f"{prefix}read_resource",
                description="Read one of the server's resources, by its URI.",
                parameters=_URI,
                execute=read_resource,
            ),
        ]


@contextlib.asynccontextmanager
async def open_tools(
    server: str | Sequence[Path],
    *,
    name: str | None = None,
    timeout: float | None = 60,  # noqa: ASYNC109
    connect_timeout: float = 60,
    prefix: str = "",
    include: Names | None = None,
    exclude: Names = (),
    require_approval: bool | Collection[str] | Callable[..., Any] = False,
    trust_hints: bool = False,
    on_error: Literal["fail-run", "return-to-model"] | None = None,
    limiter: trio.CapacityLimiter | None = None,
    instructions: bool = True,
    resources: bool = False,
    roots: Iterable[Path] | None = None,
    on_elicit: OnElicit | None = None,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    headers: Mapping[str, str] | None = None,
    auth: httpx2.Auth | None = None,
    transport: Literal["http", "sse"] | None = None,
) -> AsyncIterator[ServerTools]:
    """Connect to an MCP server, and give its tools for the length of an `async with` block.

    A server that dies is restarted by the next call. However the block ends, cancellation
    included, the connection is closed and the server's processes are stopped. An exception from
    the block is not wrapped in a group.

    Args:
        server: A command as a list of words, or a URL.
        name: What to call the server in errors and questions.
        timeout: Seconds for each call, or `None`. Time spent in `on_elicit` does not count.
        connect_timeout: Seconds to connect and list the tools.
        prefix: Goes before each tool's id.
        include: The server's names of the tools to offer, or a function of a name. By default, all.
        exclude: The same, for tools to leave out.
        require_approval: As for any tool, or the server's names of the tools that need it.
        trust_hints: Whether the server may mark a tool as safe to run again.
        on_error: As for any tool.
        limiter: As for any tool.
        instructions: Whether the model gets the server's instructions.
        resources: Whether the model gets tools to list and read the server's resources.
        roots: Folders in which the server is asked to work.
        on_elicit: Answers the server's questions. It takes an `Elicitation`, and is plain or async.
            It returns the form's values, `True` to accept as it is, or `None` to decline.
        env: For a command: variables to set. It inherits only a few harmless ones, such as `PATH`.
        cwd: For a command: its working directory.
        headers: For a URL: headers to send with each request.
        auth: For a URL: an `httpx2.Auth`, such as the SDK's `BrowserAuth` for OAuth.
        transport: For a URL. By default, streamable HTTP is tried and then the older SSE.

    Yields:
        A toolset, which is also a sequence of tools. A tool whose schema cannot be enforced is left
        out, with a logged warning.

    Raises:
        ConnectionError: The server cannot be started, reached or used.
        trio.TooSlowError: `connect_timeout` has passed.
        ValueError: An argument is wrong, such as a name that the server does not have.
        TypeError: An argument has the wrong type.
    """
    if isinstance(server, str):
        if env is not None or cwd is not None:
            raise ValueError("env and cwd are for a command, given as a list of its words")
        address = endpoint(server, headers or {}, auth, transport)
    else:
        if headers is not None or auth is not None or transport is not None:
            raise ValueError("headers, auth and transport are for a URL, not a command")
        address = program(server, env or {}, cwd)
    if not connect_timeout > 0:
        raise ValueError(f"connect_timeout must be more than 0, not {connect_timeout}")
    if OUTSIDE_AN_ID.search(prefix) or len(prefix) > ID_LENGTH // 2:
        raise ValueError(f"prefix is up to 32 letters, digits, _ and -, not {prefix!r}")
    if on_elicit is not None and not callable(on_elicit):
        raise TypeError(f"on_elicit must be a function, not {type(on_elicit).__name__}")
    by_name = not (isinstance(require_approval, bool) or callable(require_approval))
    # Defined before the server starts, so that a wrong option is not taken for the server's fault.
    template = define_tool(
        id=f"{prefix}_",
        execute=False,
        timeout=timeout,
        on_error=on_error,
        limiter=limiter,
        require_approval=False if by_name else require_approval,  # type: ignore[arg-type]
    )
    if on_elicit is not None:  # a tool's own timeout cannot be paused while the user thinks
        template = attrs.evolve(template, timeout=None)
    address = attrs.evolve(address, label=name or address.label)
    async with Connection(address, connect_timeout, _folders(roots), on_elicit) as connection:
        catalog = Catalog(
            connection,
            template,
            seconds=None if on_elicit is None else timeout,
            prefix=prefix,
            include=include,
            exclude=exclude,
            needs_approval=require_approval if by_name else (),  # type: ignore[arg-type]
            trust_hints=trust_hints,
        )
        catalog.check_names()
        whose = f"whose tools start with {prefix}" if prefix else "about its tools"
        heading = f"From an MCP server, {whose}:" if instructions else None
        yield ServerTools(connection, catalog, timeout, heading, template if resources else None)


def _folders(roots: Iterable[Path] | None) -> list[pathlib.Path] | None:
    if isinstance(roots, str | pathlib.PurePath):
        raise TypeError("roots takes a list of folders, not one folder")
    return None if roots is None else [pathlib.Path(root).resolve() for root in roots]
