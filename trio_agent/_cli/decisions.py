"""Showing what a paused run waits for, and asking a person to decide it."""

import json
from typing import Any, cast

import attrs

from trio_agent import (
    ContinueOptions,
    Message,
    Pause,
    PendingReview,
    PendingToolCall,
    Run,
    ToolCall,
)
from trio_agent.toolsets import Workspace, allow_command, allow_edits, allow_pattern, is_allowed

from .terminal import CommandError, Style, Terminal, as_text, as_time

_YES, _NO = ("y", "yes"), ("n", "no")
_COMMANDS, _FILE_CHANGES = ("shell", "start_job"), ("write_file", "edit_file")
_COMMAND_PROMPT = "Run it? y / n [reason] / a (always) / a PATTERN *: "
_CHANGE_PROMPT = "Apply it? y / n [reason] / a (allow all edits): "
_DIFF_STYLES = {"+": Style.GREEN, "-": Style.RED, "@": Style.CYAN}
_NEEDS = {
    "approval": "needs approval",
    "manual": "needs its result",
    "hitl": "needs an answer",
    "interrupted": "was interrupted, and may have done its work",
    "delivery": "waits for a delivery",
}
_PROMPTS = {
    "approval": "Approve? y / n [reason] / e JSON to edit: ",
    "manual": "Result? JSON / n [reason]: ",
    "hitl": "Answer? JSON / n [reason]: ",
    "interrupted": "Run it again? y / n [reason] / its result as JSON: ",
    "delivery": "Value? JSON / n [reason]: ",
}


@attrs.define
class Decisions:
    """What a person has decided, in the form that `continue_run` takes."""

    approvals: list[str] = attrs.Factory(list)
    rejections: dict[str, str | None] = attrs.Factory(dict)
    edits: dict[str, Any] = attrs.Factory(dict)
    tool_outputs: dict[str, Any] = attrs.Factory(dict)
    reruns: list[str] = attrs.Factory(list)
    human_input: str | None = None
    allowances: list[Message] = attrs.Factory(list)  # sent as messages, once the run is going

    def options(self) -> ContinueOptions:
        options = attrs.asdict(self, recurse=False, filter=attrs.filters.exclude("allowances"))
        return cast(ContinueOptions, options)


def parse_json(text: str) -> Any:
    """Raises `ValueError`, with a message for the person who typed `text`."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f'that is not JSON ({error}); text goes in "double quotes"') from None


def show_pause(run: Run[Any], terminal: Terminal) -> None:
    """Print everything that the run waits for, if it is paused."""
    if run.pause is None:
        return
    for review in run.pause.reviews:
        _show_review(review, terminal)
    for pending in run.pause.pending_tool_calls:
        _show_pending(pending, terminal)
    if run.wake_at is not None:
        terminal.line()
        terminal.line((Style.YELLOW, "The run wakes at "), as_time(run.wake_at))


def _show_pending(pending: PendingToolCall, terminal: Terminal) -> None:
    why = _NEEDS[pending.kind] + _deadline(pending.expires_at)
    if pending.kind == "delivery":
        _show_heading(pending.input["name"], pending.call.id, why, terminal)
    else:
        _show_call(pending.call, pending.input, why, terminal)


def _show_call(call: ToolCall, input: Any, why: str, terminal: Terminal) -> None:
    _show_heading(call.name, call.id, why, terminal)
    terminal.block(as_text(input, indent=2), "  ")  # in full, since a decision covers all of it


def _show_heading(name: str, id: str, why: str, terminal: Terminal) -> None:
    terminal.line()
    terminal.line((Style.BOLD, name), (Style.DIM, f" [{id}] "), (Style.YELLOW, why))


def _show_review(review: PendingReview, terminal: Terminal) -> None:
    why = f"needs a review{_deadline(review.expires_at)}: {review.reason}"
    _show_heading("The reply", review.id, why, terminal)
    if review.payload is not None:
        terminal.block(as_text(review.payload, indent=2), "  ")
    if review.reply.text:
        terminal.block(review.reply.text, "  ")
    for call in review.reply.tool_calls:
        _show_call(call, call.input, "goes ahead if the reply is accepted", terminal)


def _deadline(expires_at: float | None) -> str:
    return "" if expires_at is None else f" (until {as_time(expires_at)})"


async def ask_decisions(
    pause: Pause, terminal: Terminal, *, deliveries: bool, workspace: Workspace | None = None
) -> Decisions:
    """Ask about each review and pending call, and about `deliveries` too if that is true.

    Raises `EOFError` or `KeyboardInterrupt` if the person leaves before the last answer.
    """
    decisions = Decisions()
    for review in pause.reviews:
        terminal.discard_typeahead()
        _show_review(review, terminal)
        answer = await _ask("Accept? y / n [reason] / a message for the model: ", terminal)
        word, rest = _split(answer)
        if answer.lower() in _YES:
            decisions.approvals.append(review.id)
        elif word in _NO:
            decisions.rejections[review.id] = rest or None
        elif len(pause.reviews) > 1:  # a message would go to every refused reply, not just this one
            decisions.rejections[review.id] = answer
        else:
            decisions.human_input = answer
    for pending in pause.pending_tool_calls:
        terminal.discard_typeahead()
        is_change = pending.kind == "approval" and pending.call.name in _COMMANDS + _FILE_CHANGES
        if workspace is not None and is_change:
            await _ask_about_change(pending, workspace, decisions, terminal)
        elif deliveries or pending.kind != "delivery":
            _show_pending(pending, terminal)
            prompt = _PROMPTS[pending.kind]
            while problem := _take(await _ask(prompt, terminal), pending, decisions):
                refuse_answer(problem, terminal)
    return decisions


async def _ask_about_change(
    pending: PendingToolCall, workspace: Workspace, decisions: Decisions, terminal: Terminal
) -> None:
    """Ask about a workspace's command or edit, unless an answer just now has allowed it."""
    if is_allowed(decisions.allowances, pending.call.name, pending.input):
        decisions.approvals.append(pending.call.id)
        return
    terminal.line()
    why = _NEEDS["approval"] + _deadline(pending.expires_at)
    terminal.line((Style.BOLD, pending.call.name), " ", (Style.YELLOW, why))
    if is_command := pending.call.name in _COMMANDS:
        terminal.block(pending.input["command"], "  $ ", Style.BOLD)
    elif diff := await workspace.preview(pending):
        for line in diff.removesuffix("\n").split("\n"):
            terminal.block(line, "  ", _DIFF_STYLES.get(line[0], Style.PLAIN))
    else:
        terminal.line((Style.DIM, "  This fails unless an earlier call changes the file first."))
        terminal.block(as_text(pending.input, indent=2), "  ")
    while True:
        answer = await _ask(_COMMAND_PROMPT if is_command else _CHANGE_PROMPT, terminal)
        word, pattern = _split(answer)
        if word in ("a", "always"):
            problem = _allow(pending, pattern, decisions)
        else:
            problem = _take(answer, pending, decisions)
        if problem is None:
            return
        refuse_answer(problem, terminal)


def _allow(pending: PendingToolCall, pattern: str, decisions: Decisions) -> str | None:
    """Approve a call and those like it, or return what is wrong with `pattern`."""
    try:
        if pattern:
            allowance = allow_pattern(pattern)
        elif pending.call.name in _COMMANDS:
            allowance = allow_command(pending.input["command"])
        else:
            allowance = allow_edits()
    except ValueError as error:
        return str(error)
    if not is_allowed([allowance], pending.call.name, pending.input):
        return f"the pattern {pattern!r} does not match this call"
    decisions.allowances.append(allowance)
    decisions.approvals.append(pending.call.id)
    return None


def refuse_answer(problem: str, terminal: Terminal) -> None:
    """Let a person try again, but stop a script: its next line answers another question."""
    if not terminal.interactive:
        raise CommandError(f"an answer was wrong, so nothing was decided: {problem}")
    terminal.line((Style.RED, f"Not decided: {problem}"))


async def _ask(prompt: str, terminal: Terminal) -> str:
    while not (answer := (await terminal.ask(prompt)).strip()):
        pass
    return answer


def _split(answer: str) -> tuple[str, str]:
    """An answer's first word, in lower case, and the rest of it."""
    word = answer.split()[0]
    return word.lower().rstrip(","), answer.removeprefix(word).strip()


def _take(answer: str, pending: PendingToolCall, decisions: Decisions) -> str | None:
    """Add the decision that `answer` stands for, or return what is wrong with it."""
    call_id, (word, rest) = pending.call.id, _split(answer)
    try:
        if word in _NO:
            decisions.rejections[call_id] = rest or None
        elif answer.lower() in _YES and pending.kind == "approval":
            decisions.approvals.append(call_id)
        elif answer.lower() in _YES and pending.kind == "interrupted":
            decisions.reruns.append(call_id)
        elif pending.kind != "approval":
            decisions.tool_outputs[call_id] = parse_json(answer)
        elif word in ("e", "edit"):
            decisions.edits[call_id] = parse_json(rest)
        else:
            return "answer y or n"
    except ValueError as error:
        return str(error)
    return None
