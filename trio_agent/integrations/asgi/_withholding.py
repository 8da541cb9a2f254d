"""Keeping the text of a tool's exception from the model, which could repeat it to a browser."""

from collections.abc import Awaitable, Callable
from typing import Any

import attrs

from trio_agent import Agent, SchemaValidationError, ToolContext, ToolError

from ._runs import logger

# The first is written for the model, and the engine withholds what the second is about.
_SAFE = (ToolError, SchemaValidationError)


def withholding_errors(agent: Agent[Any]) -> Agent[Any]:
    """A copy of `agent` whose tools' exceptions are logged, and replaced by their type's name."""
    # What fails the run reaches no model, so its text can stay in the stored run.
    fails_run = {
        (agent.id, tool.id)
        for tool in (() if callable(agent.tools) else agent.tools)
        if (tool.on_error or agent.on_tool_error) == "fail-run"
    }

    async def withhold(
        input: Any, context: ToolContext[Any], call_next: Callable[[Any], Awaitable[Any]]
    ) -> Any:
        name = context.tool_call.name
        try:
            return await call_next(input)
        except Exception as error:
            _, unsafe = ExceptionGroup("", [error]).split(_SAFE)
            if unsafe is None or (context.agent_id, name) in fails_run:
                raise
            logger.exception("tool %r failed in run %s", name, context.run_id)
            raise RuntimeError(f"{type(error).__name__}; its text is in the log") from error

    return attrs.evolve(agent, tool_middleware=(withhold, *agent.tool_middleware))
