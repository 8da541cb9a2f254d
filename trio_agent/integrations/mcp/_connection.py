"""A connection to a server: it replaces sessions that end, and reports how requests failed."""

import contextvars
import functools
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

import trio
from mcp import Client, MCPError, types
from mcp.client.oauth import OAuthError
from mcp.shared.exceptions import (
    ConnectionClosedError,
    SessionNotFoundError,
    UrlElicitationRequiredError,
)

from trio_agent import ToolContext, ToolError

from ._address import Address
from ._content import read_result
from ._http import never_connected
from ._requests import OnElicit, OpenRequest, Requests
from ._session import CLOSE_TIMEOUT, Listing, Session
from ._stdio import never_written

T = TypeVar("T")

_LISTING_TIMEOUT = 5  # how long a turn waits for a changed list of tools
_MAX_QUESTIONS = 100  # in one request, to a server of the newer protocol
_RESOURCE_NOT_FOUND = -32002


class Connection:
    """Use it with `async with`. `listing` is always the latest that the server gave."""

    def __init__(
        self,
        address: Address,
        connect_timeout: float,
        roots: Sequence[Path] | None,
        on_elicit: OnElicit | None,
    ) -> None:
        self.listing = Listing()
        self._address = address
        self._name = f"the MCP server {address.label!r}"
        self._connect_timeout = connect_timeout
        self._requests = Requests(address.label, on_elicit)
        self._context = contextvars.copy_context()
        self._sessions: list[Session] = []  # the current one is last
        self._closing = False
        # The SDK tells the server that we can do whatever it has a callback for.
        self._client_options: dict[str, Any] = {
            "elicitation_callback": None if on_elicit is None else self._requests.elicit,
            "list_roots_callback": None if roots is None else functools.partial(_list_roots, roots),
            "input_required_max_rounds": _MAX_QUESTIONS,
        }

    async def __aenter__(self) -> Self:
        await trio.lowlevel.checkpoint()
        try:
            async with self._session().use():
                await self.wait_for_listing()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self._closing = True
        for session in self._sessions:
            session.close()
        # Shielded, so that the server's process is gone even if the block was cancelled.
        with trio.CancelScope(shield=True, relative_deadline=2 * CLOSE_TIMEOUT):
            for session in self._sessions:
                await session.closed.wait()

    async def wait_for_listing(self) -> None:
        """If the server has announced a change, give its new list a short time to arrive."""
        with trio.move_on_after(_LISTING_TIMEOUT):
            await self._sessions[-1].up_to_date.wait()

    async def call_tool(
        self,
        name: str,
        arguments: dict[str, Any],
        context: ToolContext[Any],
        seconds: float | None,
    ) -> Any:
        """Call a tool, and return its checked result. It raises as `request` does."""

        async def call(client: Client, request: OpenRequest) -> types.CallToolResult:
            async def on_progress(progress: float, total: float | None, message: Any) -> None:
                request.report_progress(progress, total, message)

            result = await client.call_tool(name, arguments, progress_callback=on_progress)
            try:
                # A tool can remove itself, and the SDK would then list the tools all over again.
                if not result.is_error and name in self.listing.tools:
                    await client.session.validate_tool_result(name, result)
            except RuntimeError as error:  # whose text quotes the result
                raise ValueError("the tool ran, but its result does not fit its schema") from error
            return result

        result = await self.request(call, context, seconds)
        try:
            return read_result(result)
        except ToolError as error:
            raise ToolError(self._address.redact(str(error))) from None

    async def request(
        self,
        send: Callable[[Client, OpenRequest], Awaitable[T]],
        context: ToolContext[Any] | None,
        seconds: float | None,
    ) -> T:
        """Run `send` on a live session. If this is cancelled, the SDK tells the server.

        Raises:
            ToolError: The server refused the arguments, or the user declined to open its page.
            ConnectionError: The server is down. The message says whether the request was sent.
            trio.TooSlowError: There was no answer within `seconds`.
            RuntimeError: The server answered with another error.
        """
        with self._requests.track(context, seconds) as request:
            try:
                try:
                    return await self._send(send, request)
                except MCPError as error:
                    if not await self._prepare_retry(error, request):
                        raise
                return await self._send(send, request)
            except (MCPError, OAuthError) as error:
                # Not chained, because the SDK's exceptions can quote a URL or a header.
                raise self._explain(error, request) from None

    async def _send(
        self, send: Callable[[Client, OpenRequest], Awaitable[T]], request: OpenRequest
    ) -> T:
        session, began = self._session(), False
        try:
            async with session.use() as client:
                began = True
                return await send(client, request)
        except (ConnectionError, trio.TooSlowError) as error:
            if began:
                raise
            raise ConnectionError(f"{error}; the request was not sent") from None
        except MCPError as error:
            if _session_is_gone(error):
                session.expire()
            raise

    async def _prepare_retry(self, error: MCPError, request: OpenRequest) -> bool:
        """Return whether the request may be sent again, which is only if the server ran nothing."""
        if request.answered:
            return False
        if error.code != types.URL_ELICITATION_REQUIRED:
            return _session_is_gone(error)
        for page in UrlElicitationRequiredError.from_error(error.error).elicitations:
            answer = await self._requests.elicit(None, page)
            if not isinstance(answer, types.ElicitResult) or answer.action != "accept":
                return False
        return True

    def _explain(self, error: MCPError | OAuthError, request: OpenRequest) -> Exception:
        why = self._address.describe(error)
        if isinstance(error, OAuthError) or _session_is_gone(error) or never_connected(error):
            if not request.answered:
                return ConnectionError(f"cannot use {self._name}: {why}; the request was not sent")
        elif error.code == types.URL_ELICITATION_REQUIRED:
            return ToolError(f"The server needs the user to visit a web page first: {why}")
        elif error.code in (types.INVALID_PARAMS, _RESOURCE_NOT_FOUND):
            return ToolError(why)
        elif not isinstance(error, ConnectionClosedError):
            return RuntimeError(f"{self._name} answered with error {error.code}: {why}")
        return ConnectionError(f"lost {self._name} ({why}); the work may have happened")

    def _session(self) -> Session:
        if not self._sessions or (self._sessions[-1].expired and not self._closing):
            keep_listing = functools.partial(setattr, self, "listing")
            new = Session(self._address, self._connect_timeout, self._client_options, keep_listing)
            trio.lowlevel.spawn_system_task(new.run, name=self._name, context=self._context.copy())
            self._sessions = [*(each for each in self._sessions if not each.closed.is_set()), new]
        return self._sessions[-1]


def _session_is_gone(error: MCPError) -> bool:
    """Whether the session had ended before the request came, so that it did not run."""
    return isinstance(error, SessionNotFoundError) or never_written(error)


async def _list_roots(roots: Sequence[Path], _context: object) -> types.ListRootsResult:
    listed = [{"uri": root.as_uri(), "name": root.name} for root in roots]
    return types.ListRootsResult.model_validate({"roots": listed})
