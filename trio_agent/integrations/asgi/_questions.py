"""What a paused run asks of a browser, and the browser's answers as decisions.

A question's id is a digest of what it asks, so an answer fits no other question.
"""

import datetime
from collections.abc import Sequence
from typing import Any

import attrs
from starlette.exceptions import HTTPException

from trio_agent import PendingReview, PendingToolCall, Run

from ._caller import Caller
from ._request import Answer, ChatRequest, Refusal, digest

_PROMPTS = {
    "approval": "Allow the call to {}?",
    "hitl": "{} needs an answer.",
    "manual": "{} is waiting for its result.",
    "interrupted": "The call to {} was interrupted, and may have happened. Run it again?",
}
_DECLINED = "A person declined that reply."


@attrs.frozen
class Question:
    id: str
    about: PendingToolCall | PendingReview
    call_id: str | None  # the model's call that waits, which may contain the call that asks
    is_frontend: bool = False  # the call is to a tool that the browser supplied

    @property
    def kind(self) -> str:
        return self.about.kind if isinstance(self.about, PendingToolCall) else "review"

    @property
    def target(self) -> str:
        """The id that a decision names."""
        return self.about.call.id if isinstance(self.about, PendingToolCall) else self.about.id

    @property
    def wants_output(self) -> bool:
        return self.kind in ("hitl", "manual")

    @property
    def expires_at(self) -> str | None:
        if self.about.expires_at is None:
            return None
        moment = datetime.datetime.fromtimestamp(min(self.about.expires_at, 2**37), datetime.UTC)
        return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")

    def is_for(self, caller: Caller) -> bool:
        return self.is_frontend or self.kind in caller.decides

    def prompt(self, caller: Caller) -> str:
        if isinstance(self.about, PendingToolCall):
            return _PROMPTS[self.kind].format(self.about.call.name)
        return self.about.reason if self.is_for(caller) else "The reply is waiting for a review."

    def details(self, caller: Caller) -> dict[str, Any]:
        about, details = self.about, {"kind": self.kind, "canAnswer": self.is_for(caller)}
        if isinstance(about, PendingToolCall):
            return details | {"toolName": about.call.name, "input": about.input}
        # The held reply itself is not sent: by default its reviewer is the user it is kept from.
        return details | {"payload": about.payload} if self.is_for(caller) else details


def questions(run: Run[Any], frontend_tools: Sequence[str]) -> list[Question]:
    """What the run waits for from people. Deliveries are the application's to give."""
    if (pause := run.pause) is None:
        return []
    calls = {call.id for call in run.steps[-1].tool_calls}

    def outer(id: str) -> str | None:
        return id if id in calls else next((c for c in calls if id.startswith(f"{c}/")), None)

    asked = []
    for each in pause.pending_tool_calls:
        if each.kind != "delivery":
            call = each.call
            id = digest(run.id, call.id, each.kind, each.input, each.since)
            is_frontend = each.kind == "hitl" and call.id in calls and call.name in frontend_tools
            asked.append(Question(id, each, outer(call.id), is_frontend))
    return asked + [Question(digest(run.id, r.id, r.since), r, outer(r.id)) for r in pause.reviews]


@attrs.define
class Decisions:
    """The fields are the arguments of `continue_run`."""

    approvals: list[str] = attrs.Factory(list)
    reruns: list[str] = attrs.Factory(list)
    rejections: dict[str, str | None] = attrs.Factory(dict)
    edits: dict[str, Any] = attrs.Factory(dict)
    tool_outputs: dict[str, Any] = attrs.Factory(dict)

    @property
    def decided(self) -> set[str]:
        return {id for ids in attrs.astuple(self, recurse=False) for id in ids}

    @property
    def allows_something(self) -> bool:
        return len(self.decided) > len(self.rejections)


def decide(asked: Sequence[Question], request: ChatRequest, caller: Caller) -> Decisions:
    """Answers to questions that are not open are ignored.

    Raises:
        Refusal: An answer is missing, repeated or of the wrong shape.
        HTTPException: A 403, for an answer that the caller may not give.
    """
    by_id, decisions = {each.id: each for each in asked}, Decisions()
    answers = [each for each in request.answers if each.interrupt_id in by_id]
    answered = {each.interrupt_id for each in answers}
    outputs = [
        (each, request.outputs[each.target])
        for each in asked
        if each.target in request.outputs
        and each.id not in answered
        and (each.is_frontend or (each.wants_output and not request.uses_interrupts))
    ]
    missing = any(each.id not in answered and not each.is_frontend for each in asked)
    if len(answered) < len(answers) or (answers and missing and request.uses_interrupts):
        raise Refusal("interrupt_pending", "resume must answer each open interrupt once.")
    for answer in answers:
        _apply(answer, by_id[answer.interrupt_id], caller, decisions)
    for question, output in outputs:
        _require(question, caller)
        if output.error is None:
            decisions.tool_outputs[question.target] = output.value
        else:
            decisions.rejections[question.target] = output.error
    return decisions


def _apply(answer: Answer, question: Question, caller: Caller, decisions: Decisions) -> None:
    target, approved, reason, edit = question.target, False, None, None
    if answer.status == "resolved":
        _require(question, caller)
        if question.wants_output:
            decisions.tool_outputs[target] = answer.payload
            return
        approved, reason, edit = _verdict(answer.payload, editable=question.kind == "approval")
    if not approved:
        decisions.rejections[target] = reason or (_DECLINED if question.kind == "review" else None)
    elif edit is not None:
        if "edit" not in caller.decides:
            raise HTTPException(403, "You may not decide this (edit).")
        decisions.edits[target] = edit
    else:
        (decisions.reruns if question.kind == "interrupted" else decisions.approvals).append(target)


def _require(question: Question, caller: Caller) -> None:
    if not question.is_for(caller):
        raise HTTPException(403, f"You may not decide this ({question.kind}).")


def _verdict(payload: Any, editable: bool) -> tuple[bool, str | None, dict[str, Any] | None]:
    match payload:
        case {"approved": bool(approved)}:
            reason, edit = payload.get("reason"), payload.get("editedArgs")
            if isinstance(reason, str | None) and (
                edit is None or (editable and isinstance(edit, dict))
            ):
                return approved, reason, edit
    raise Refusal("invalid_answer", "A payload does not fit its interrupt's responseSchema.")
