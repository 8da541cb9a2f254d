"""Runs a served call to its end, through any pauses, and says how it went."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any

import attrs
import trio
from mcp import types

from trio_agent import (
    Event,
    ModelClient,
    ModelError,
    ModelRequest,
    ModelResponse,
    Pause,
    Run,
    SchemaValidationError,
    Sink,
    Tool,
    ToolCall,
    ToolPreliminaryResultEvent,
    ToolTimeoutError,
    create_agent,
    current_timestamp,
    run_tool,
    step_count_is,
)

from ._caller import CURRENT_EXCHANGE
from ._content import as_text, write_error, write_result
from ._exchange import Exchange
from ._stdio import logger

Approver = Callable[[ToolCall], bool | Awaitable[bool]]

_AGENT_ID = "mcp"
_UNDO_TIMEOUT = 30


class _NoClient:
    async def generate(self, request: ModelRequest, sink: Sink | None, /) -> ModelResponse:
        raise ModelError("a served agent needs a client: give one to create_server")


@attrs.frozen
class Host:
    """What all of a server's calls share. The fields are arguments of `create_server`."""

    _client: ModelClient | None
    _deps: Any
    _approve: Approver | None
    _expose_errors: bool

    async def call(
        self, tool: Tool, arguments: dict[str, Any], wrap: bool, exchange: Exchange
    ) -> types.CallToolResult:
        """Run one call, in a task of its own. Any failure becomes an error result."""
        CURRENT_EXCHANGE.set(exchange)
        try:
            (result,) = (await self._run(tool, arguments, exchange)).steps[0].tool_results
            if result.outcome == "completed":
                return write_result(result, wrap=wrap)
            return write_error(result.error or result.outcome)
        except Exception as error:
            is_invalid = isinstance(error, SchemaValidationError) and error.target == "tool_input"
            if is_invalid and getattr(error, "tool_name", None) == tool.id:
                return write_error(str(error))
            logger.error("the served tool %r failed", tool.id, exc_info=error)
            told = self._expose_errors or (isinstance(error, ToolTimeoutError) and not error.others)
            return write_error(str(error) if told else f"Tool {tool.id!r} failed.")

    async def _run(self, tool: Tool, arguments: dict[str, Any], exchange: Exchange) -> Run[Any]:
        options: dict[str, Any] = {
            "client": self._client or _NoClient(),
            "deps": self._deps,
            "on_event": _ProgressSender(exchange).on_event,
        }
        hide = not self._expose_errors
        run = await run_tool(tool, arguments, agent_id=_AGENT_ID, hide_tool_errors=hide, **options)
        if run.pause is None:
            return run
        # Only an agent can continue a run. This one stops before it would ask a model.
        agent = create_agent(
            id=_AGENT_ID, tools=[tool], stop_when=step_count_is(1), hide_tool_errors=hide
        )
        whole_call = run.steps[0].tool_calls[0].id
        while run.pause is not None:
            try:
                decisions = await self._decide(run.pause, run.wake_at)
            except BaseException:
                # Nobody will continue this run, so reject the call, which undoes a durable tool's
                # work. Shielded, because the usual cause is that the client has cancelled.
                with trio.CancelScope(shield=True, relative_deadline=_UNDO_TIMEOUT):
                    await agent.continue_run(run, rejections={whole_call: "Given up."}, **options)
                raise
            if decisions is None:
                decisions = {"rejections": {whole_call: _explain(run.pause)}}
            run = await agent.continue_run(run, **options, **decisions)
        return run

    async def _decide(self, pause: Pause, wake_at: float | None) -> dict[str, Any] | None:
        """The arguments that continue the run, or `None` if this server cannot give them."""
        pending = pause.pending_tool_calls
        if not pending and not pause.reviews and wake_at is not None:
            await trio.sleep(max(wake_at - current_timestamp(), 0.01))
            return {}
        if self._approve is None or pause.reviews or any(p.kind != "approval" for p in pending):
            return None
        approvals, rejections = [], {}
        for each in pending:
            # The approval covers the validated input, which has its defaults filled in.
            verdict = self._approve(ToolCall(each.call.id, each.call.name, each.input))
            if (await verdict if inspect.isawaitable(verdict) else verdict) is True:
                approvals.append(each.call.id)
            else:
                rejections[each.call.id] = "It was not approved."
        return {"approvals": approvals, "rejections": rejections}


def _explain(pause: Pause) -> str:
    waiting = ", ".join(f"{each.call.name} ({each.kind})" for each in pause.pending_tool_calls)
    return f"It needs an answer that this server cannot get, for {waiting or 'a review'}."


@attrs.define
class _ProgressSender:
    """Sends a call's preliminary results as MCP progress, whose number must always grow."""

    _exchange: Exchange
    _last: float | None = None

    async def on_event(self, event: Event) -> None:
        if not isinstance(event, ToolPreliminaryResultEvent) or "/" in event.tool_call_id:
            return  # a call inside a durable tool counts to a total of its own
        said, total = event.result, None
        if isinstance(said, dict) and type(said.get("progress")) in (int, float):
            rest = {key: each for key, each in said.items() if each is not None}
            number = rest.pop("progress")
            total = rest.pop("total") if type(rest.get("total")) in (int, float) else None
            said = rest["message"] if rest.keys() == {"message"} else rest or None
        else:
            number = (self._last or 0) + 1
        if self._last is None or number > self._last:
            self._last, message = number, None if said is None else as_text(said)
            await self._exchange.request.session.report_progress(number, total, message)
