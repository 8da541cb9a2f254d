"""A served call's traffic with its client, which can last for several requests.

In the older protocol, a server asks the client a question while the request stays open. In the
newer one (2026-07-28), it answers the request with the question and a token, and the client sends
the request again with the reply. A tool must not start twice, so every call runs in a task of the
server's own, where it can wait for the request that brings the reply.
"""

import json
import math
import secrets
import weakref
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, get_args

import attrs
import pydantic
import trio
from mcp import MCPError, types
from mcp.server import ServerRequestContext
from mcp.server.connection import allowed_log_levels
from mcp.server.request_state import authenticated_principal
from mcp.shared.message import ServerMessageMetadata
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from trio_agent import ToolError

Reply = TypeVar("Reply", bound=pydantic.BaseModel)
Request = ServerRequestContext["Exchanges"]

LOG_LEVELS = get_args(types.LoggingLevel)

_REPLY_TIMEOUT = 600
_MAX_WAITING = 1000
_KEY = "question"


@attrs.define
class _Question:
    request: types.ElicitRequest | types.CreateMessageRequest
    reply: Any = None
    replied: trio.Event = attrs.Factory(trio.Event)


class Exchange:
    """One call's link to its client."""

    def __init__(
        self,
        request: Request,
        lowest_log_level: Callable[[], str],
        outbox: trio.MemorySendChannel[_Question | types.CallToolResult],
    ) -> None:
        self.request = request
        """The latest request. What is sent through one that has been answered is dropped."""
        self._lowest_log_level = lowest_log_level
        self._outbox = outbox

    async def ask(
        self, request: types.ElicitRequest | types.CreateMessageRequest, kind: type[Reply]
    ) -> Reply:
        """Send a request to the client. Raises `ToolError` if it gives no proper reply."""
        try:
            if self.request.protocol_version not in MODERN_PROTOCOL_VERSIONS:
                related = ServerMessageMetadata(related_request_id=self.request.request_id)
                return await self.request.session.send_request(
                    request, kind, _REPLY_TIMEOUT, related
                )
            await self._outbox.send(question := _Question(request))
            await question.replied.wait()
            return kind.model_validate(question.reply)
        except (MCPError, pydantic.ValidationError) as error:
            raise ToolError(f"The MCP client gave no usable reply to {request.method}.") from error

    async def log(self, level: types.LoggingLevel, data: Any) -> None:
        request = self.request
        wanted = LOG_LEVELS.index(level) >= LOG_LEVELS.index(self._lowest_log_level())
        if wanted and level in allowed_log_levels(request.protocol_version, request.meta):
            params = types.LoggingMessageNotificationParams(level=level, data=data)
            notification = types.LoggingMessageNotification(params=params)
            await request.session.send_notification(notification, request.request_id)


@attrs.define
class _Call:
    identity: object
    exchange: Exchange
    inbox: trio.MemoryReceiveChannel[_Question | types.CallToolResult]
    scope: trio.CancelScope = attrs.Factory(trio.CancelScope)
    token: str = ""
    question: _Question | None = None


class Exchanges:
    """The calls that one running server has open."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._waiting: dict[str, _Call] = {}  # by token
        self._log_levels: dict[int, str] = {}  # by the id of a session's `client_params`

    def set_log_level(self, request: Request, level: str) -> None:
        # `client_params` is the only public object that lasts as long as the session.
        if (session := request.session.client_params) is not None:
            if id(session) not in self._log_levels:
                weakref.finalize(session, self._log_levels.pop, id(session))
            self._log_levels[id(session)] = level

    async def serve(
        self,
        request: Request,
        params: types.CallToolRequestParams,
        work: Callable[[Exchange], Awaitable[types.CallToolResult]],
    ) -> types.CallToolResult | types.InputRequiredResult:
        """Start `work`, or pass a reply to it, and wait for its result or its next question.

        If this is cancelled, so is `work`, which must raise nothing else.
        """
        arguments = json.dumps(params.arguments or {}, sort_keys=True)
        identity = authenticated_principal(request), params.name, arguments
        if params.request_state is None:
            call = self._start(request, identity, work)
        else:
            call = self._resume(request, identity, params)
        try:
            item = await call.inbox.receive()
            if isinstance(item, types.CallToolResult):
                return item
            if len(self._waiting) >= _MAX_WAITING:
                raise MCPError(types.INTERNAL_ERROR, f"{_MAX_WAITING:,} calls wait for replies")
        except BaseException:
            call.scope.cancel()
            raise
        call.token, call.question = secrets.token_urlsafe(), item
        call.scope.deadline = trio.current_time() + _REPLY_TIMEOUT
        self._waiting[call.token] = call
        return types.InputRequiredResult(
            input_requests={_KEY: item.request}, request_state=call.token
        )

    def _start(
        self,
        request: Request,
        identity: object,
        work: Callable[[Exchange], Awaitable[types.CallToolResult]],
    ) -> _Call:
        def lowest_log_level() -> str:
            return self._log_levels.get(id(request.session.client_params), "debug")

        async def run() -> None:
            try:
                with call.scope, outbox:
                    await outbox.send(await work(call.exchange))
            finally:
                self._waiting.pop(call.token, None)

        outbox, inbox = trio.open_memory_channel[_Question | types.CallToolResult](0)
        call = _Call(identity, Exchange(request, lowest_log_level, outbox), inbox)
        self._nursery.start_soon(run)
        return call

    def _resume(
        self, request: Request, identity: object, params: types.CallToolRequestParams
    ) -> _Call:
        call = self._waiting.get(params.request_state or "")
        if call is None or call.identity != identity or call.scope.cancel_called:
            raise MCPError(types.INVALID_PARAMS, "requestState is unknown, used or expired")
        del self._waiting[call.token]
        call.scope.deadline = math.inf
        call.exchange.request = request
        assert call.question is not None
        call.question.reply = (params.input_responses or {}).get(_KEY)
        call.question.replied.set()
        return call
