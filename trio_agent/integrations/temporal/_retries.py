"""Tells a retried step whether its first attempt applied its decisions.

If the journal has grown, either that attempt or someone outside Temporal continued the run. The
decisions are never applied a second time. The question is only what to tell whoever sent them.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from trio_agent import Message, Run, ToolResult

from ._messages import Decisions, Order


def arguments_of(order: Order) -> dict[str, Any]:
    """The order's decisions, as arguments of `continue_run`."""
    arguments = vars(order.decisions or Decisions()).copy()
    if isinstance(text := arguments["human_input"], str):
        arguments["human_input"] = Message("user", text, id=_message_id(order))
    return arguments


def were_applied(order: Order, run: Run[Any]) -> bool:
    """False if anything in `run` shows that it went on without the order's decisions."""
    given = order.decisions or Decisions()
    kinds = {
        "approval": given.approvals, "rejection": given.rejections, "edit": given.edits,
        "output": given.tool_outputs, "rerun": given.reruns,
    }  # fmt: skip
    try:
        wanted = {id: kind for kind, ids in kinds.items() for id in ids or ()}
    except TypeError:  # the engine would have refused them
        return False
    if not wanted and isinstance(given.human_input, str):
        return any(message.id == _message_id(order) for message in run.messages)

    for id, result in _with_ids(each for step in run.steps for each in step.tool_results):
        if id in wanted and (result.decision, result.decided_by) != (wanted[id], given.by):
            return False
    if run.pause is None:
        return True
    # A call that was decided may be pending again, but only because it was interrupted.
    undecided = [p.call.id for p in run.pause.pending_tool_calls if p.kind != "interrupted"]
    return wanted.keys().isdisjoint([*undecided, *(review.id for review in run.pause.reviews)])


def _message_id(order: Order) -> str:
    return f"{order.creator}:{order.position}"


def _with_ids(results: Iterable[ToolResult], prefix: str = "") -> Iterator[tuple[str, ToolResult]]:
    """Each result at any depth, with the id that a decision names it by."""
    for result in results:
        yield (id := prefix + result.tool_call_id), result
        yield from _with_ids(result.calls, f"{id}/")
