"""The tool by which a model hands its conversation to another agent."""

import re
from typing import TYPE_CHECKING, Any, cast

from .._core import journal as j
from .._core.errors import ToolError
from .._tools.context import ToolContext
from .._tools.definition import Tool

if TYPE_CHECKING:
    from .execution import Execution


def handoff_tool(agent_id: str) -> Tool:
    async def hand_off(_input: Any, context: ToolContext[Any]) -> str:
        execution = cast("Execution", context._host)
        taken_by = execution.record.active_agent_id
        if taken_by not in (execution.agent.id, agent_id):
            raise ToolError(f"The conversation has already been handed to {taken_by}.")
        execution.log.write(j.HandedOff(agent_id))
        return f"{agent_id} has the conversation now."

    return Tool(
        id=re.sub(r"[^a-zA-Z0-9_-]", "_", f"transfer_to_{agent_id}")[:64],
        description=f"Hand the conversation to the agent {agent_id!r}, which answers from then on.",
        execute=hand_off,
        idempotent=True,
    )
