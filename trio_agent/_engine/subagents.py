"""An agent as a tool. The child is an ordinary execution whose journal is inside its parent's."""

from typing import Any, cast

import attrs

from .._core import journal as j
from .._core.errors import ToolError
from .._core.events import Event, ToolPreliminaryResultEvent
from .._core.model import ModelClient
from .._core.run import Run
from .._tools.call import Suspended
from .._tools.context import ToolContext
from .config import AgentConfig
from .execution import Execution
from .inputs import user_message
from .lifecycle import execute
from .listener import Listener
from .log import NestedLog
from .resuming import mark_resumed, prompt_again
from .stopping import spent_budget

PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The task, with all it needs."}},
    "required": ["input"],
    "additionalProperties": False,
}


@attrs.frozen(eq=False)
class SubAgent:
    agent: AgentConfig
    client: ModelClient | None
    deps: Any

    def execution(
        self, parent: Execution, call_id: str, listener: Listener | None = None
    ) -> Execution:
        record = parent.record.steps[-1].calls[call_id].child
        assert record is not None
        if record.began.agent_id != self.agent.id:
            raise ValueError(
                f"call {call_id!r} belongs to agent {record.began.agent_id!r}, "
                f"but its tool now runs {self.agent.id!r}"
            )
        client = parent.client if self.client is None else self.client
        deps = parent.deps if self.deps is None else self.deps
        log = NestedLog(record, parent.log, call_id)
        return Execution(self.agent, log, client, deps, parent.sources, listener, parent)

    async def __call__(self, input: dict[str, str], context: ToolContext[Any]) -> Any:
        parent, call_id = cast(Execution, context._host), context.tool_call.id

        def forward_progress(event: Event) -> None:
            if isinstance(event, ToolPreliminaryResultEvent):
                context.emit_progress(event.result)

        record = parent.record.steps[-1].calls[call_id].child
        if record is not None and record.ended is not None and record.ended.answered:
            return Run[Any](record).output
        if record is None:
            began = j.Began(
                j.FORMAT, f"{parent.run_id}/{call_id}", self.agent.id, parent.record.owner,
                parent.sources.now(), state=parent.state,
            )  # fmt: skip
            parent.log.write(j.Nested(call_id, began))
        x = self.execution(parent, call_id, Listener(forward_progress))
        if not x.record.messages and not x.record.inbox:  # it is new, or its input was refused
            x.write_input(user_message(input["input"]))
        if spent_budget(parent):
            raise Suspended("sub_agent")
        if record is not None:
            mark_resumed(x, parent.record.owner)
            prompt_again(x)

        run = await execute(x)
        assert x.record.ended is not None
        if x.record.ended.answered:
            return run.output
        if run.status == "waiting_for_human" or spent_budget(parent):
            raise Suspended("sub_agent")
        raise ToolError(f"The agent stopped without an answer: {run.stop_reason}.")
