"""`run_tool`: one call, with no model to ask for it."""

from collections.abc import Mapping
from typing import Any, Unpack

import trio

from .._core import journal as j
from .._core.errors import ModelError
from .._core.messages import ToolCall
from .._core.model import ModelClient, ModelRequest, ModelResponse, Sink
from .._core.record import Record
from .._core.run import Run
from .._core.sources import current_sources
from .._tools.checks import check_options, check_type
from .._tools.context import as_json
from .._tools.definition import Tool
from .arguments import check_call
from .keywords import AgentOptions
from .listener import OnEvent
from .options import OPTIONS, Options
from .plan import mistake_entry
from .run import Runner
from .start import Environment


class _NoClient:
    async def generate(self, request: ModelRequest, sink: Sink | None) -> ModelResponse:
        raise ModelError("this tool runs a sub-agent, which needs a model: pass client=")


@trio.lowlevel.enable_ki_protection
async def run_tool(
    tool: Tool,
    input: Mapping[str, Any] | None = None,
    *,
    deps: Any = None,
    state: Any = None,
    client: ModelClient | None = None,
    on_event: OnEvent | None = None,
    agent_id: str = "tool",
    **options: Unpack[AgentOptions],
) -> Run[Any]:
    """Run one call as a turn would: validated, timed, cleaned up, and with a real context.

    Cancelling this cancels the call, and waits for its cleanup.

    Args:
        tool: The tool.
        input: Its arguments.
        deps: Live objects for the tool.
        state: The JSON state that it starts with.
        client: The model of any sub-agent that it runs.
        on_event: Gets each event.
        agent_id: What the tool sees as `context.agent_id`.
        **options: Agent options that concern calls, such as `tool_middleware` or `on_tool_error`.

    Returns:
        A run of one step. It is `stopped`, with the result in `run.steps[0].tool_results`, unless
        the call has paused it.

    Raises:
        SchemaValidationError: The input is invalid.
        AgentError: The call failed in a way that would fail a run.
    """
    check_type("tool", tool, Tool, "made by @tool or define_tool")
    check_type("input", input, Mapping | None, "a dict of arguments")
    check_options(options, OPTIONS.keys() - {"tools"})
    agent = Options(id=agent_id, **{"tools": [tool], **options})  # type: ignore[arg-type]
    environment = Environment(client=client or _NoClient(), deps=deps, on_event=on_event)
    sources = current_sources()
    owner, now, state = sources.new_id(), sources.now(), as_json(state, "state")
    began = j.Began(j.FORMAT, f"run_{owner}", agent.id, owner, now, state=state, without_input=True)
    parts = environment.parts(agent, Record(began))

    call = ToolCall("call_1", tool.id, as_json(input, "input"))
    checked = check_call(call, tool, agent.limits, repair=agent.repair_arguments)
    parts.writer.write(j.CallRequested(checked.call, now))
    if checked.mistake is not None:
        parts.writer.write(mistake_entry(checked, now))
        parts.control.fail(checked.mistake)
    runner = Runner(parts, on_event=on_event)
    runner.loop.run_only(checked)
    return await runner.run()
