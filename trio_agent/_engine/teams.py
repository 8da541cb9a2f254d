"""An agent as a tool: a durable call whose nested calls are chosen by a model.

The sub-agent is an ordinary run whose journal is inside its call's. Pausing, entering again and
undoing are those of any durable call.
"""

from collections.abc import Callable
from typing import Any

import attrs
from msgspec import UNSET

from .._core import journal as j
from .._core.attachments import read_attachment
from .._core.errors import ToolError
from .._core.messages import Message
from .._core.model import ModelClient
from .._core.record import CallRecord
from .._core.run import PAUSED, Run, Snapshot, status_of
from .call import Call
from .conclusion import Suspended
from .loop import ask_again_if_cut_short
from .nested import check_depth
from .options import Options
from .parts import RunParts, Site
from .plan import SubAgentBody
from .publisher import Publisher
from .run import Runner
from .stop import Budget
from .writer import InnerWriter, State

PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The task, with all it needs."}},
    "required": ["input"],
    "additionalProperties": False,
}


class SubAgent(SubAgentBody):
    def __init__(self, agent: Options, client: ModelClient | None, deps: Any) -> None:
        self.agent_id = agent.id
        self._agent = agent
        self._client = client
        self._deps = deps

    async def run(self, call: Call, input: Any) -> Any:
        site, record = call.site, call.record
        check_depth(site.inside(record))
        is_new = record.child is None
        if record.child is None:
            run_id = f"{call.run_id}/{call.idempotency_key.removeprefix(f'{call.run_id}:')}"
            began = j.Began(
                j.FORMAT, run_id, self.agent_id, _owner(site), site.now(), state=call.state
            )
            site.write(j.Nested(record.call.id, began))
        elif record.child.ended is not None and record.child.ended.answered:
            return Run[Any](Snapshot(record.child)).output

        parts = self.parts_of(site, record, call.emit_progress)
        previous_status = None if is_new else status_of(parts.record)
        runner = Runner(parts, previous_status)
        if previous_status is not None:
            parts.writer.write(j.Resumed(_owner(site), site.now()))
            ask_again_if_cut_short(parts, previous_status)
        if not parts.record.has_input:  # it is new, or its input was refused
            attachments = tuple(map(read_attachment, input.get("attachments", ())))
            runner.inbox.submit(Message("user", input["input"], attachments=attachments))

        run = await runner.run()
        if parts.record.ended is not None and parts.record.ended.answered:
            # An output with no JSON form is saved as its text, which `context.run` parses again.
            return run.text if parts.record.ended.output is UNSET else run.output
        if run.status in PAUSED or site.parts.budget.exhausted():
            raise Suspended("nested")
        raise ToolError(f"The agent stopped without an answer: {run.stop_reason}.")

    def parts_of(
        self, site: Site, record: CallRecord, on_progress: Callable[[Any], None] | None = None
    ) -> RunParts:
        outer, child = site.parts, record.child
        assert child is not None
        path = "/".join(filter(None, (outer.publisher.path, site.shown(record.call).id)))
        publisher = Publisher(child, outer.sources, path, on_progress)
        if outer.publisher.feed is not None:
            publisher.add_feed(outer.publisher.feed)
        writer = InnerWriter(site.writer, j.Nested, record.call.id, child)
        return attrs.evolve(
            outer,
            agent=self._agent,
            client=outer.client if self._client is None else self._client,
            deps=outer.deps if self._deps is None else self._deps,
            record=child,
            writer=writer,
            state=State(writer),
            publisher=publisher,
            budget=Budget(self._agent.compiled.stop_when, child, outer.budget.exhausted),
            inherited_hooks=site.role.hooks,
            depth=site.depth + 1,
        )


def _owner(site: Site) -> str:
    return site.writer.root.latest_start.owner
