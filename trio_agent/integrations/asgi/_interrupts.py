"""A run's pause as AG-UI interrupts, and their answers as decisions. No I/O.

An interrupt's id is a digest of what it asks, so an answer fits no other question.
"""

from collections.abc import Sequence
from typing import Any, cast

from starlette.exceptions import HTTPException

from trio_agent import ContinueOptions, PendingToolCall, Run

from ._caller import Caller
from ._input import Answer
from ._names import digest

_PROMPTS = {
    "approval": "Allow the call to {}?",
    "hitl": "{} needs an answer.",
    "manual": "{} is waiting for its result.",
    "interrupted": "The call to {} was interrupted, and may have happened. Run it again?",
}
_DECLINED = "A person declined that reply."


class Refusal(Exception):
    """A well-formed request that does not fit its thread. Its text is safe to show."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def questions(run: Run[Any]) -> dict[str, PendingToolCall | None]:
    """What the run waits for, by interrupt id. `None` stands for a review."""
    if (pause := run.pause) is None:
        return {}
    pending = pause.pending_tool_calls
    asked: dict[str, PendingToolCall | None] = {
        digest(run.id, each.call.id, each.call.arguments, each.kind): each for each in pending
    }
    if pause.held_reply is not None:
        spent = run.usage.total_tokens  # tells a sub-agent's reviews apart
        asked[digest(run.id, len(run.steps), spent, pause.reason, pause.payload)] = None
    return asked


def interrupts(run: Run[Any], caller: Caller) -> list[dict[str, Any]]:
    return [
        {"id": id, **(_about_call(run, each, caller) if each else _about_review(run, caller))}
        for id, each in questions(run).items()
    ]


def _about_call(run: Run[Any], pending: PendingToolCall, caller: Caller) -> dict[str, Any]:
    call, kind = pending.call, pending.kind
    # The client has not seen a sub-agent's call, only the call that runs that agent.
    shown = next(c.id for c in run.steps[-1].tool_calls if f"{call.id}/".startswith(f"{c.id}/"))
    about = {
        "reason": "tool_call",
        "message": _PROMPTS[kind].format(call.name),
        "toolCallId": shown,
        "metadata": {
            "kind": kind,
            "toolName": call.name,
            "input": call.input,
            "canAnswer": kind in caller.decides,
        },
    }
    if kind in ("approval", "interrupted"):
        editable = kind == "approval" and "edit" in caller.decides
        about["responseSchema"] = _verdict_schema(editable)
    return about


def _about_review(run: Run[Any], caller: Caller) -> dict[str, Any]:
    assert run.pause is not None
    reviewer = "review" in caller.decides
    metadata = {"kind": "review", "canAnswer": reviewer}
    return {
        "reason": "confirmation",
        "message": run.pause.reason if reviewer else "The reply is waiting for a review.",
        "responseSchema": _verdict_schema(editable=False),
        "metadata": metadata | {"payload": run.pause.payload} if reviewer else metadata,
    }


def _verdict_schema(editable: bool) -> dict[str, Any]:
    properties = {"approved": {"type": "boolean"}, "reason": {"type": "string"}}
    if editable:
        properties["editedArgs"] = {"type": "object"}
    return {"type": "object", "properties": properties, "required": ["approved"]}


def decisions(run: Run[Any], answers: Sequence[Answer], caller: Caller) -> ContinueOptions:
    """Raises `Refusal`, or a 403 for an answer that is not the caller's to give."""
    asked = questions(run)
    answers = [each for each in answers if each.interrupt_id in asked]
    if sorted(each.interrupt_id for each in answers) != sorted(asked):
        raise Refusal("interrupt_pending", "resume must answer each open interrupt once.")
    chosen: dict[str, Any] = {
        "approvals": [], "reruns": [], "rejections": {}, "edits": {}, "tool_outputs": {},
    }  # fmt: skip
    for answer in answers:
        pending = asked[answer.interrupt_id]
        kind = pending.kind if pending else "review"
        approved, reason, edit = False, None, None
        if answer.status == "resolved":
            _require(caller, kind)
            if pending and kind in ("hitl", "manual"):
                chosen["tool_outputs"][pending.call.id] = answer.payload
                continue
            approved, reason, edit = _verdict(answer.payload, editable=kind == "approval")
        if pending is None:
            chosen["human_input"] = None if approved else reason or _DECLINED
        elif not approved:
            chosen["rejections"][pending.call.id] = reason
        elif edit is not None:
            _require(caller, "edit")
            chosen["edits"][pending.call.id] = edit
        else:
            chosen["approvals" if kind == "approval" else "reruns"].append(pending.call.id)
    return cast(ContinueOptions, chosen)


def _require(caller: Caller, power: str) -> None:
    if power not in caller.decides:
        raise HTTPException(403, f"You may not decide this ({power}).")


def _verdict(payload: Any, editable: bool) -> tuple[bool, str | None, dict[str, Any] | None]:
    match payload:
        case {"approved": bool(approved)}:
            reason, edit = payload.get("reason"), payload.get("editedArgs")
            if isinstance(reason, str | None) and (
                edit is None or (editable and isinstance(edit, dict))
            ):
                return approved, reason, edit
    raise Refusal("invalid_answer", "A payload does not fit its interrupt's responseSchema.")
