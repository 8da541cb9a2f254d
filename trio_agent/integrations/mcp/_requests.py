"""The requests that are open on a connection, and the questions that a server asks meanwhile."""

import contextlib
import contextvars
import inspect
import math
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any

import attrs
import jsonschema_rs
import trio
from mcp import types

from trio_agent import ToolContext

from ._stdio import logger


@attrs.frozen(kw_only=True)
class Elicitation:
    """A server's question for the user. Its text is the server's, so show it as untrusted."""

    server: str
    """The `name` given to `open_tools`, or else the server's program or host."""
    message: str
    """What the server wants to know, and why."""
    schema: Mapping[str, Any] | None = None
    """The JSON Schema of a form to fill in: an object with simple fields."""
    url: str | None = None
    """Instead of a form, a page that the user should open."""
    context: ToolContext[Any] | None = None
    """The call that the question is about. It is `None` if there is no call, or if several are
    open and the transport does not say which."""


Answer = Mapping[str, Any] | bool | None
OnElicit = Callable[[Elicitation], Answer | Awaitable[Answer]]


@attrs.define(eq=False)
class OpenRequest:
    """One operation on a server, which can take several messages."""

    context: ToolContext[Any] | None
    scope: trio.CancelScope
    answered: bool = False
    """The server has acted on one of its messages, so it must not start again."""
    _pauses: int = 0
    _seconds_left: float = math.inf

    @contextlib.contextmanager
    def clock_paused(self) -> Iterator[None]:
        if not self._pauses:
            self._seconds_left = self.scope.deadline - trio.current_time()
            self.scope.deadline = math.inf
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
            if not self._pauses:
                self.scope.deadline = trio.current_time() + self._seconds_left

    def report_progress(self, progress: float, total: float | None, message: str | None) -> None:
        if self.context is not None:
            self.context.emit_progress({"progress": progress, "total": total, "message": message})


# Over HTTP, the SDK carries this from a request to the questions that come on its stream.
CURRENT_REQUEST = contextvars.ContextVar[OpenRequest | None]("MCP request", default=None)


class Requests:
    """Tracks one connection's open requests, so that a question can pause their timeouts."""

    def __init__(self, server: str, on_elicit: OnElicit | None) -> None:
        self._server = server
        self._on_elicit = on_elicit
        self._open: set[OpenRequest] = set()
        # For each open question, the requests that it may be about.
        self._questions: dict[trio.CancelScope, set[OpenRequest]] = {}

    @contextlib.contextmanager
    def track(
        self, context: ToolContext[Any] | None, seconds: float | None
    ) -> Iterator[OpenRequest]:
        """Raises `trio.TooSlowError` after `seconds`, not counting waits for the user."""
        deadline = math.inf if seconds is None else trio.current_time() + seconds
        request = OpenRequest(context, trio.CancelScope(deadline=deadline))
        token = CURRENT_REQUEST.set(request)
        self._open.add(request)
        try:
            with request.scope:
                yield request
        finally:
            self._open.remove(request)
            CURRENT_REQUEST.reset(token)
            for question, requests in self._questions.items():
                if request in requests and self._open.isdisjoint(requests):
                    question.cancel()
        if request.scope.cancelled_caught:
            raise trio.TooSlowError(
                f"the MCP server {self._server!r} did not answer within {seconds:g} s (timeout); "
                "the work may have happened"
            )

    async def elicit(
        self, _context: object, params: types.ElicitRequestParams
    ) -> types.ElicitResult | types.ErrorData:
        """Pass a server's question to `on_elicit`. This is the SDK's elicitation callback."""
        if self._on_elicit is None:
            return types.ElicitResult(action="decline")
        current = CURRENT_REQUEST.get()
        requests = {current} if current in self._open and current else set(self._open)
        question = Elicitation(
            server=self._server,
            message=params.message,
            schema=getattr(params, "requested_schema", None),
            url=getattr(params, "url", None),
            context=next(iter(requests)).context if len(requests) == 1 else None,
        )
        with trio.CancelScope() as scope, contextlib.ExitStack() as stack:
            self._questions[scope] = requests
            stack.callback(self._questions.pop, scope)
            for request in requests:
                stack.enter_context(request.clock_paused())
            try:
                answer = self._on_elicit(question)
                return _as_result(question, await answer if inspect.isawaitable(answer) else answer)
            except Exception:  # the SDK would send the exception's text to the server
                logger.exception("on_elicit failed for the MCP server %r", self._server)
                return types.ErrorData(code=types.INTERNAL_ERROR, message="on_elicit failed")
        return types.ElicitResult(action="cancel")


def _as_result(question: Elicitation, answer: Answer) -> types.ElicitResult:
    if answer is None or answer is False:
        return types.ElicitResult(action="decline")
    if answer is not True and not isinstance(answer, Mapping):
        raise TypeError(f"on_elicit returns a dict, a bool or None, not {type(answer).__name__}")
    if question.schema is None:
        return types.ElicitResult(action="accept")
    content = fill_form(question.schema, {} if answer is True else answer)
    return types.ElicitResult(action="accept", content=content)


def fill_form(schema: Mapping[str, Any], answer: Mapping[str, Any]) -> dict[str, Any]:
    """Add a form's defaults to `answer`. Raises `ValueError` if that does not fit the form."""
    fields = schema.get("properties", {})
    content = {name: field["default"] for name, field in fields.items() if "default" in field}
    content |= answer
    # The mask keeps what the user typed out of the error.
    validator = jsonschema_rs.validator_for(dict(schema), retriever=_refuse_url, mask="the value")
    for error in validator.iter_errors(content):
        where = "".join(f"{step}: " for step in error.instance_path)
        raise ValueError(f"the answer does not fit the form: {where}{error.message}")
    return content


def _refuse_url(url: str) -> Any:
    raise ValueError("a form's schema cannot refer to another document")
