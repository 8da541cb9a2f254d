"""The messages of stored runs, and which of them a browser may see.

A message has the same id when it is streamed as when it is read back from the store.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from trio_agent import Message, Run, Step, ToolResult

HIDDEN = "hidden:"  # the start of the id of a message that is only for the model


@attrs.frozen
class Line:
    """One message of a thread."""

    message: Message
    run: Run[Any] | None = None  # None for a message that a run was given as history
    results: Sequence[ToolResult] = ()  # of the message's calls

    @property
    def id(self) -> str:
        return self.message.id or ""

    @property
    def is_shown(self) -> bool:
        """A tool's message is not, since its result is shown with the call."""
        message = self.message
        hidden = message.from_library or message.role == "tool" or self.id.startswith(HIDDEN)
        return not hidden and bool(message.text or message.tool_calls or message.attachments)

    @property
    def is_users(self) -> bool:
        return self.message.role == "user" and self.is_shown


def reply_id(run_id: str, step_index: int) -> str:
    return f"{run_id}:{step_index}"


def has_answer(run: Run[Any]) -> bool:
    return run.status == "completed" or (bool(run.items) and run.items[-1].type == "output")


def final_results(step: Step, run: Run[Any] | None) -> list[ToolResult]:
    """A call that was cut short may still run again, unless its run is over."""
    over = run is not None and run.status in ("cancelled", "failed") and not was_cut_off(run)
    return [r for r in step.tool_results if over or r.outcome not in ("cancelled", "abandoned")]


def was_cut_off(run: Run[Any]) -> bool:
    """Whether the run needs a process to finish it. Another process may be doing that now."""
    return run.status == "running" or (run.stop_reason == "shutdown" and not has_answer(run))


def read_lines(runs: Sequence[Run[Any]]) -> list[Line]:
    """All the messages of one conversation."""
    if not runs:
        return []
    history = runs[0].messages[: len(runs[0].messages) - len(runs[0].new_messages)]
    if ids := runs[0].metadata.get("message_ids"):  # version 0.1.0 kept them there
        history = tuple(attrs.evolve(m, id=id) for m, id in zip(history, ids, strict=False))
    return [*history_lines(history), *(line for run in runs for line in own_lines(run))]


def history_lines(history: Sequence[Message]) -> Iterator[Line]:
    results = {m.tool_call_id: m for m in history if m.role == "tool"}
    for message in history:
        found = [(call, results[call.id]) for call in message.tool_calls if call.id in results]
        yield Line(message, None, [_as_result(call.id, call.name, m) for call, m in found])


def _as_result(call_id: str, name: str, message: Message) -> ToolResult:
    if message.is_error:
        return ToolResult(call_id, name, "failed", error=message.text)
    return ToolResult(call_id, name, "completed", message.text)


def own_lines(run: Run[Any]) -> Iterator[Line]:
    """The messages that `run` added to its conversation."""
    metadata, steps, previous = run.metadata, iter(run.steps), None
    for message in run.new_messages:
        id, results = message.id, []
        if message.role == "assistant":
            step = next(steps)
            id, results = reply_id(run.id, step.index), final_results(step, run)
            if step.withheld:
                id = HIDDEN + id
        elif "message_ids" in metadata and previous is None:
            id = metadata["message_ids"][-1]
        elif "message_ids" in metadata and previous == "assistant" and message.role == "user":
            id = f"{HIDDEN}{id}"  # version 0.1.0 did not mark its notes, which may quote an error
        yield Line(message if id == message.id else attrs.evolve(message, id=id), run, results)
        previous = message.role
