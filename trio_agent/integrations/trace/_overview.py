"""The data of the whole page: the run's own facts, what it waits for, and its lanes."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import attrs

from trio_agent import CallHistory, Run

from ._details import Details, describe_cost
from ._lanes import WAITS, Clock, draw_lanes
from ._requests import Library


@attrs.frozen
class Wait:
    """One thing that a paused run waits for. `until` is in seconds since the epoch."""

    what: str
    subject: str = ""
    until: float | None = None


def page_data(run: Run[Any]) -> dict[str, Any]:
    """Everything that the page shows."""
    timeline, library = run.timeline, Library()
    clock = Clock(timeline.started_at, timeline.updated_at)
    lanes = draw_lanes(timeline, clock, library)

    details = Details()
    details.add_fact("Run id", run.id)
    details.add_fact("Conversation", run.conversation)
    details.add_fact("Forked from", run.forked_from)
    details.add_usage(run.usage, run.cost_is_known)
    details.add_text("Error", run.error)
    details.add_text("Error details", run.error_details or None)
    details.add_text("Stop reason", run.stop_reason)
    details.add_text("Output", timeline.output)
    details.add_text("State", run.state)
    details.add_text("Metadata", run.metadata or None)
    return {
        "id": run.id,
        "agent": run.agent_id,
        "status": run.status,
        "began": timeline.started_at,
        "end": clock.read(None),
        "steps": len(run.steps),
        "tokens": run.usage.total_tokens,
        "cost": describe_cost(run.usage, run.cost_is_known),
        "waits": list(_waits(run)),
        "details": details,
        "lanes": lanes,
        "texts": library.texts.as_list(),
        "messages": library.messages.as_list(),
        "toolboxes": library.toolboxes.as_list(),
        "setups": library.setups.as_list(),
        "conversations": library.conversations,
        "requests": library.requests,
    }


def _waits(run: Run[Any]) -> Iterator[Wait]:
    if run.pause is None:
        return
    for review in run.pause.reviews:
        yield Wait("a review of the reply", review.reason, review.expires_at)
    for pending in run.pause.pending_tool_calls:
        input = json.dumps(pending.input, ensure_ascii=False)
        subject = f"{pending.call.name} {input} (id {pending.call.id})"
        yield Wait(WAITS[pending.kind], subject, pending.expires_at)
    yield from _timers_inside(run.timeline.calls.values())


def _timers_inside(calls: Iterable[CallHistory]) -> Iterator[Wait]:
    for outer in calls:
        for inner in outer.calls:
            for period in inner.periods[-1:]:
                if period.waits_for == "sleep" and period.end is None:
                    yield Wait(WAITS["sleep"], outer.call.name, period.until)
        yield from _timers_inside(outer.calls)
        for sub_agent in outer.sub_agents:
            yield from _timers_inside(sub_agent.calls.values())
