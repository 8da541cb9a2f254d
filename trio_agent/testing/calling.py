"""Tests one tool, with no agent to write."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import attrs
import trio

from .._core.errors import AgentError
from .._core.model import ModelClient
from .._core.run import Run
from .._core.sources import current_sources
from .._core.steps import ToolResult
from .._engine.agent import Agent
from .._engine.listener import OnEvent
from .._engine.single import run_tool
from .._tools.checks import check_type
from .._tools.definition import Tool
from ._leaks import LeakKind
from .scripted import ScriptedClient
from .sweep import sweep_cancellation

_AGENT_ID = "test"
_UNDO_SECONDS = 600  # for all the undos of a call. Each also has its tool's `cleanup_timeout`.


class ToolPausedError(ValueError):
    """The tool waits for something that only an application can supply."""


@attrs.frozen
class CalledTool(ToolResult):
    """What `call_tool` returns: a `ToolResult` with the run's state."""

    state: Any = None
    """The state as the tool left it."""


async def call_tool(
    tool: Tool,
    input: Mapping[str, Any] | None = None,
    *,
    deps: Any = None,
    state: Any = None,
    on_event: OnEvent | None = None,
    deliveries: Mapping[str, Any] | None = None,
    client: ModelClient | None = None,
) -> CalledTool:
    """Call `tool` as a run would: validated, timed, cleaned up, and with a real context.

    Every approval is given, including those of a durable tool's own calls. Its sleeps and timeouts
    are waited for, which takes no time on a `seeded_clock`. Cancelling this cancels the call, and
    waits for its cleanup and its undos.

    Args:
        tool: The tool.
        input: Its arguments.
        deps: Live objects for the tool.
        state: The JSON state that it starts with.
        on_event: Gets each event.
        deliveries: The value for each name that a durable tool passes to `context.wait_for`.
        client: The model of any sub-agent that the tool runs.

    Returns:
        The result. If the tool raised `ToolError`, its outcome is `failed`.

    Raises:
        AgentError: The call failed in a way that would fail a run.
        ValueError: The tool waits for something other than an approval, a time or `deliveries`.
    """
    check_type("tool", tool, Tool, "made by @tool or define_tool")
    check_type("deliveries", deliveries, Mapping | None, "a dict")
    if tool.require_approval:
        tool = attrs.evolve(tool, require_approval=False)
    live: dict[str, Any] = {"deps": deps, "on_event": on_event}
    run = await run_tool(tool, input, state=state, client=client, agent_id=_AGENT_ID, **live)
    if run.pause is not None:
        live["client"] = client or ScriptedClient()
        run = await _continue_to_the_end(tool, run, deliveries or {}, live)
    [result] = run.steps[0].tool_results
    return CalledTool(*attrs.astuple(result, recurse=False), state=run.state)  # type: ignore[misc]


async def _continue_to_the_end(
    tool: Tool, run: Run[Any], deliveries: Mapping[str, Any], live: dict[str, Any]
) -> Run[Any]:
    agent: Agent[Any] = Agent(id=_AGENT_ID, tools=[tool], stop_when=lambda _progress: "called")
    try:
        while (pause := run.pause) is not None:
            pending = pause.pending_tool_calls
            approvals = [each.call.id for each in pending if each.kind == "approval"]
            approvals += [review.id for review in pause.reviews]
            outputs = {
                each.call.id: deliveries[each.input["name"]]
                for each in pending
                if each.kind == "delivery" and each.input["name"] in deliveries
            }
            if not approvals and not outputs:
                await _sleep_until_due(tool, run)
            run = await agent.continue_run(run, approvals=approvals, tool_outputs=outputs, **live)
    except trio.Cancelled:
        # Shielded, because a call that is cancelled while it is paused has to be undone too. If a
        # continuation was under way, that has done it, and this one is refused.
        with trio.move_on_after(_UNDO_SECONDS, shield=True), contextlib.suppress(AgentError):
            await agent.continue_run(run, rejections=[run.steps[0].tool_calls[0].id], **live)
        raise
    return run


async def _sleep_until_due(tool: Tool, run: Run[Any]) -> None:
    assert run.pause is not None
    if run.wake_at is None:
        advice = "pass deliveries=" if run.pause.reason == "delivery" else "test that with an agent"
        raise ToolPausedError(f"tool {tool.id!r} paused ({run.pause.reason}): {advice}")
    now = current_sources().now
    await trio.sleep(max(run.wake_at - now(), 0))
    if run.wake_at - now() > 1:
        raise ValueError(
            f"tool {tool.id!r} sleeps, and this mock clock does not move wall time: "
            "use run_seeded or the virtual_clock fixture"
        )


def sweep_tool(
    tool: Tool,
    input: Mapping[str, Any] | None = None,
    *,
    check: Callable[[], object] | None = None,
    deps: Any = None,
    state: Any = None,
    deliveries: Mapping[str, Any] | None = None,
    seeds: Iterable[int] = range(3),
    max_checkpoints: int = 2000,
    patience: float = 1,
    ignore: Collection[LeakKind] = (),
) -> int:
    """Cancel one `call_tool` at every point, with `sweep_cancellation`.

    Args:
        tool: The tool.
        input: Its arguments.
        check: As for `sweep_cancellation`.
        deps: Live objects for the tool. All the runs share them.
        state: The JSON state that each run starts with.
        deliveries: As for `call_tool`.
        seeds: As for `sweep_cancellation`.
        max_checkpoints: As for `sweep_cancellation`.
        patience: As for `sweep_cancellation`.
        ignore: As for `sweep_cancellation`.

    Returns:
        The number of runs.

    Raises:
        AssertionError: A run left something behind, `check` failed, or a cancelled call raised or
            hung.
        AgentError: The call fails without being cancelled.
    """
    __tracebackhide__ = True

    async def scenario() -> None:
        await call_tool(tool, input, deps=deps, state=state, deliveries=deliveries)

    return sweep_cancellation(
        scenario,
        check,
        seeds=seeds,
        max_checkpoints=max_checkpoints,
        patience=patience,
        ignore=ignore,
    )
