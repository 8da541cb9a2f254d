"""One session with a server: one process, or one HTTP session, and its list of tools.

A session runs in a task of its own, because the SDK's client holds cancel scopes open while it is
connected. In the caller's task they would force connections to close in the reverse order of
opening, wrap the caller's exceptions in groups, and cancel the caller when a transport fails.
"""

import contextlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

import attrs
import trio
from mcp import Client, types
from mcp.client import NotificationFilter
from mcp.types.methods import validate_server_result
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from ._address import Address, Transport
from ._http import may_need_sse
from ._requests import CURRENT_REQUEST
from ._stdio import logger
from ._tasks import call_as_task, needs_task

CLOSE_TIMEOUT = 7.5  # longer than a process gets to exit and then to obey SIGTERM

_MAX_PAGES = 1000
_LISTING_PAUSE = 0.05  # some servers announce a change whenever they are listed
_LONGEST_LISTEN_PAUSE = 30
_SUBSCRIBE_TIMEOUT = 5


@attrs.frozen(eq=False)
class Listing:
    """What a server offered at one time."""

    tools: Mapping[str, types.Tool] = attrs.Factory(dict)
    instructions: str | None = None
    capabilities: types.ServerCapabilities = attrs.Factory(types.ServerCapabilities)


class Session:
    """Lasts from the start of `run` until it is closed, or has expired and is no longer in use."""

    def __init__(
        self,
        address: Address,
        connect_timeout: float,
        client_options: Mapping[str, Any],
        on_listing: Callable[[Listing], None],
    ) -> None:
        self.expired = False
        """The server has died or forgotten this session, or it never began. Start another."""
        self.closed = trio.Event()
        self.up_to_date = trio.Event()
        """Set once the tools have been listed after the latest change that was announced."""
        self._address = address
        self._connect_timeout = connect_timeout
        self._client_options = client_options
        self._on_listing = on_listing
        self._listing = Listing()
        self._client: Client | None = None
        self._failure: str | None = None
        self._users = 0
        self._scope = trio.CancelScope(deadline=trio.current_time() + connect_timeout)
        self._settled = trio.Event()  # there is a client, or there will be none
        self._released = trio.Event()
        self._tools_changed = trio.Event()
        self.up_to_date.set()

    async def run(self) -> None:
        """Connect, and stay connected. It raises nothing, as a system task must not."""
        try:
            with self._scope:
                try:
                    await self._stay_connected(self._address.transport)
                except Exception as error:
                    fallback = self._address.fallback
                    if fallback and not self._settled.is_set() and may_need_sse(error):
                        # If this fails too, the first error is the likelier explanation.
                        with contextlib.suppress(Exception):
                            return await self._stay_connected(fallback)
                    raise
        except Exception as error:
            if not self._scope.cancel_called:
                self._failure = self._address.describe(error)
        finally:
            self._client, self.expired = None, True
            for event in self._settled, self.up_to_date, self.closed:
                event.set()

    def close(self) -> None:
        """Begin to disconnect. `closed` is set when that is done."""
        if not self._settled.is_set():
            self._scope.cancel()
        self._client, self._failure = None, "it is closed"
        self._released.set()
        self._scope.deadline = min(self._scope.deadline, trio.current_time() + CLOSE_TIMEOUT)

    def expire(self) -> None:
        """Take no more requests, and close after those that are open.

        They are not cut short, because each must learn for itself whether the server ran it.
        """
        self.expired = True
        if self._client is not None and not self._users:
            self.close()

    @contextlib.asynccontextmanager
    async def use(self) -> AsyncIterator[Client]:
        """Wait for the SDK's client. Raises `ConnectionError` or `trio.TooSlowError`."""
        self._users += 1
        try:
            if not self._settled.is_set():
                await self._settled.wait()
            name = f"the MCP server {self._address.label!r}"
            if self._client is not None:
                yield self._client
            elif self._failure is not None:
                raise ConnectionError(f"cannot use {name}: {self._failure}")
            else:
                raise trio.TooSlowError(
                    f"{name} listed no tools within {self._connect_timeout:g} s (connect_timeout)"
                )
        finally:
            self._users -= 1
            if self.expired:
                self.expire()

    async def _stay_connected(self, transport: Transport) -> None:
        async with (
            Client(
                transport.open(self.expire),
                cache=None,
                validate_tool_results=False,
                middleware=[self._intercept, NotificationFilter(self._notice)],
                **self._client_options,
                **transport.client_options,
            ) as client,
            trio.open_nursery() as nursery,
        ):
            tools = client.server_capabilities.tools
            if client.protocol_version in MODERN_PROTOCOL_VERSIONS and tools and tools.list_changed:
                nursery.start_soon(self._subscribe, client, subscribed := trio.Event())
                with trio.move_on_after(_SUBSCRIBE_TIMEOUT):
                    await subscribed.wait()
            await self._list_tools(client)
            nursery.start_soon(self._follow_changes, client)
            self._client, self._scope.deadline = client, math.inf
            self._settled.set()
            if self.expired:
                self.expire()
            await self._released.wait()
            nursery.cancel_scope.cancel()

    async def _list_tools(self, client: Client) -> None:
        offered, tools = client.server_capabilities, {}
        # Some servers have tools without saying so, but one that lists only other things has none.
        if offered.tools or not (offered.resources or offered.prompts):
            tools = await list_all(client.list_tools, "tools", "name")
        self._listing = Listing(tools, client.instructions, offered)
        self._on_listing(self._listing)

    def _notice(self, notification: Any) -> Any:
        """Sees notifications in order, so a change is known before the result that follows it."""
        if notification.method == "notifications/tools/list_changed":
            self._mark_changed()
        return notification

    def _mark_changed(self) -> None:
        if not self._tools_changed.is_set():
            self._tools_changed.set()
            self.up_to_date = trio.Event()

    async def _follow_changes(self, client: Client) -> None:
        while True:
            await self._tools_changed.wait()
            self._tools_changed, listed = trio.Event(), self.up_to_date
            try:
                with trio.fail_after(self._connect_timeout):
                    await self._list_tools(client)
            except Exception as error:
                label, why = self._address.label, self._address.describe(error)
                logger.warning("kept the old tools of the MCP server %r: %r", label, why)
            finally:
                listed.set()
            await trio.sleep(_LISTING_PAUSE)

    async def _subscribe(self, client: Client, subscribed: trio.Event) -> None:
        """Newer servers announce changes only to subscribers. `_notice` is what reads them."""
        pause = 1
        while True:
            with contextlib.suppress(Exception):  # the server may be restarting
                async with client.listen(tools_list_changed=True) as changes:
                    if subscribed.is_set() or self._settled.is_set():
                        self._mark_changed()  # a change may have been missed
                    subscribed.set()
                    async for _ in changes:
                        pause = 1
            subscribed.set()
            await trio.sleep(pause)
            pause = min(2 * pause, _LONGEST_LISTEN_PAUSE)

    async def _intercept(self, message: Any, call_next: Any) -> Any:
        """The SDK's middleware, around each message that is sent."""
        if message.method == "tools/list":
            return _without_malformed_tools(message, await call_next(message))
        if (request := CURRENT_REQUEST.get()) is None or message.is_notification:
            return await call_next(message)

        async def send(message: Any) -> Any:
            result = await call_next(message)
            request.answered = True
            return result

        tool = self._listing.tools.get(message.params.get("name"))
        if message.method == "tools/call" and tool is not None and needs_task(tool):
            return await call_as_task(message, send, request)
        return await send(message)


async def list_all(
    list_page: Callable[..., Awaitable[Any]], field: str, key: str
) -> dict[str, Any]:
    """Collect `field` from every page of one of the SDK's `list_*` methods, by `key`."""
    items: dict[str, Any] = {}
    cursor, followed = None, set[str]()
    for _ in range(_MAX_PAGES):
        page, known = await list_page(cursor=cursor), len(items)
        items |= {getattr(item, key): item for item in getattr(page, field)}
        # An empty cursor is a valid one. But some servers mean "the end" by it, and start again.
        if (cursor := page.next_cursor) is None or (cursor in followed and len(items) == known):
            return items
        followed.add(cursor)
    raise ValueError(f"its list of {field} has over {_MAX_PAGES:,} pages")


def _without_malformed_tools(message: Any, page: dict[str, Any]) -> dict[str, Any]:
    """The SDK would refuse a whole page of tools if one of them broke the protocol."""
    if not isinstance(page.get("tools"), list):
        return page
    version, kept = message.context.protocol_version, []
    for tool in page["tools"]:
        try:
            validate_server_result("tools/list", version, {**page, "tools": [tool]})
        except ValueError as error:
            logger.warning("left out a malformed MCP tool: %r", str(error))
        else:
            kept.append(tool)
    return {**page, "tools": kept}
