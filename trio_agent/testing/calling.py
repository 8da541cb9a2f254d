"""One tool, with no agent to write."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs

from .._core.steps import ToolResult
from .._engine.listener import OnEvent
from .._engine.single import run_tool
from .._tools.checks import check_type
from .._tools.definition import Tool
from .sweep import sweep_cancellation


@attrs.frozen
class CalledTool(ToolResult):
    """What `call_tool` gives: a `ToolResult`, and the `state` as the tool left it."""

    state: Any = None


async def call_tool(
    tool: Tool,
    input: Mapping[str, Any] | None = None,
    *,
    deps: Any = None,
    state: Any = None,
    on_event: OnEvent | None = None,
) -> CalledTool:
    """Call `tool` as a run would: validated, timed, cleaned up, and with a real context.

    Approval is taken as given. A `ToolError` is a result whose outcome is `failed`. Raises the
    `AgentError` that would fail the run, and `ValueError` if the tool pauses. Cancelling this
    cancels the call.
    """
    check_type("tool", tool, Tool, "made by @tool or define_tool")
    if tool.require_approval:
        tool = attrs.evolve(tool, require_approval=False)
    run = await run_tool(tool, input, deps=deps, state=state, on_event=on_event, agent_id="test")
    if run.pause is not None:
        raise ValueError(f"tool {tool.id!r} paused ({run.pause.reason}): test that with an agent")
    [result] = run.steps[0].tool_results
    return CalledTool(*attrs.astuple(result, recurse=False), state=run.state)  # type: ignore[misc]


def sweep_tool(
    tool: Tool,
    input: Mapping[str, Any] | None = None,
    *,
    check: Callable[[], object],
    deps: Any = None,
    state: Any = None,
    **options: Any,
) -> int:
    """`sweep_cancellation`, with its `options`, of one `call_tool`."""

    async def scenario() -> None:
        await call_tool(tool, input, deps=deps, state=state)

    return sweep_cancellation(scenario, check=check, **options)
