"""The Vercel AI SDK's UI message stream (https://ai-sdk.dev), which `useChat` speaks.

There, all that follows a user's message is one assistant message made of parts. A response that
continues such a message must add only the parts that the client lacks, and may name only the
calls that the message has.
"""

import secrets
from collections.abc import Sequence
from typing import Any, Literal

import attrs

from trio_agent import PendingToolCall, Run, ToolCall

from ._caller import Caller
from ._encoder import Channel, Result, SubAgent, json_output, unfinished_metadata
from ._questions import Question
from ._request import Answer, ChatRequest, Output, Posted, ThreadId, Upload, Wire, decode
from ._sse import Headers, Json, Outbox
from ._transcript import Line, has_answer

_PROVIDER = "trioAgent"  # our key in a part's `providerMetadata`, which clients post back
_STAND_IN = "question:"  # the start of the id of a tool part that exists only to ask something
_ENDED = ("output-available", "output-error", "output-denied")


class _Approval(Wire, frozen=True):
    id: str
    approved: bool | None = None
    reason: str | None = None

    def answer(self) -> Answer:
        if not self.approved and not self.reason:
            return Answer(self.id, "cancelled")  # which anyone may do
        return Answer(self.id, "resolved", {"approved": self.approved, "reason": self.reason})


class _Part(Wire, frozen=True):
    type: str
    id: str | None = None
    data: Any = None
    text: str = ""
    url: str = ""
    media_type: str | None = None
    provider_metadata: dict[str, dict[str, Any]] | None = None
    tool_call_id: str | None = None
    provider_executed: bool | None = None
    state: str | None = None
    output: Any = None
    error_text: str | None = None
    approval: _Approval | None = None

    @property
    def only_approves(self) -> bool:
        return self.approval is not None and (self.tool_call_id or "").startswith(_STAND_IN)

    def upload(self) -> Upload:
        head, _, data = self.url.partition(",")
        inline = head.startswith("data:") and head.endswith(";base64")
        return Upload(self.media_type, data) if inline else Upload()


class _Message(Wire, frozen=True):
    id: str
    role: str
    parts: list[_Part]

    def posted(self) -> Posted:
        text = "\n".join(part.text for part in self.parts if part.type == "text")
        if self.role == "assistant":
            return Posted(self.id, "assistant", text)
        return Posted(self.id, "user", text, [p.upload() for p in self.parts if p.type == "file"])


class _Input(Wire, frozen=True):
    id: ThreadId
    messages: list[_Message]
    trigger: str = "submit-message"
    message_id: str | None = None
    tools: Any = None
    context: Any = None
    state: Any = None


@attrs.frozen
class AiSdkInput:
    request: ChatRequest
    _continued: _Message | None = None  # the assistant message that the response will add to

    @classmethod
    def read(cls, body: bytes) -> "AiSdkInput":
        input = decode(body, _Input, "AI SDK")
        messages = [each for each in input.messages if each.role in ("user", "assistant")]
        reply = next((each for each in reversed(messages) if each.role == "assistant"), None)
        calls = [part for part in reply.parts if part.tool_call_id] if reply else []
        regenerate = input.trigger == "regenerate-message"
        request = ChatRequest(
            thread_id=input.id,
            # Requests have no ids, but an edit or a regeneration is always meant as a new one.
            request_id=secrets.token_hex() if regenerate or input.message_id else "",
            messages=[each.posted() for each in messages],
            answers=[
                part.approval.answer()
                for part in calls
                if part.approval and part.state == "approval-responded"
            ],
            outputs={
                _target_of(part.tool_call_id or ""): _output(part)
                for part in calls
                if part.state in ("output-available", "output-error") and not part.only_approves
            },
            regenerate="yes" if regenerate else "no",
            tools=input.tools,
            context=input.context,
            state=input.state,
        )
        return cls(request, reply if reply and reply is messages[-1] else None)

    def encoder(self, caller: Caller, reveal: frozenset[str]) -> "AiSdkEncoder":
        return AiSdkEncoder(self.request, self._continued, caller)


def _stand_in_for(question: Question) -> str:
    return f"{_STAND_IN}{question.id}:{question.target}"


def _target_of(part_id: str) -> str:
    return part_id.split(":", 2)[-1] if part_id.startswith(_STAND_IN) else part_id


def _output(part: _Part) -> Output:
    if part.state == "output-error":
        return Output(error=part.error_text or "The tool failed.")
    return Output(part.output)


@attrs.define
class _Text:
    """A text or reasoning part that is being written."""

    event: Json  # the one that continues it
    opening: Json | None  # sent with the first piece that the client lacks
    skip: int = 0
    pieces: list[str] | None = None  # kept for a sub-agent, whose text is one data part


class AiSdkEncoder:
    headers: Headers = ((b"x-vercel-ai-ui-message-stream", b"v1"),)

    def __init__(self, request: ChatRequest, continued: _Message | None, caller: Caller) -> None:
        self.outbox = Outbox()
        self._caller = caller
        self._continued = continued
        self._user_id = request.messages[-1].id if request.messages else None
        self._started = self._step_is_due = self._in_step = False
        self._texts: dict[str, _Text] = {}
        self._drafts: dict[str, Json] = {}  # the event that continues each open call
        self._sub_agent_calls: dict[str, Json] = {}
        # What the client's message has, by id: the length of each text and the state of each call.
        self._lengths: dict[str, int] = {}
        self._states: dict[str, str | None] = {}
        self._last_step: set[str] = set()
        self._handed_over: set[str] = set()  # calls that the client may be running now
        for part in continued.parts if continued else ():
            if part.type == "step-start":
                self._last_step = set()
            elif part.tool_call_id:
                self._states[part.tool_call_id] = part.state
                self._last_step.add(part.tool_call_id)
                if part.provider_executed is False:
                    self._handed_over.add(part.tool_call_id)
            elif part.type == "data-sub-agent-call" and part.id and isinstance(part.data, dict):
                self._sub_agent_calls[part.id] = part.data
            elif id := (part.provider_metadata or {}).get(_PROVIDER, {}).get("id"):
                self._lengths[str(id)] = self._lengths.get(str(id), 0) + len(part.text)

    def _add(self, kind: str, /, **fields: Any) -> None:
        if not self._started:
            self._started = True
            id = self._continued.id if self._continued else f"{self._user_id}:reply"
            named = self._continued or self._user_id is not None
            self.outbox.add({"type": "start", "messageId": id} if named else {"type": "start"})
        self.outbox.add({"type": kind, **fields})

    def _add_part(self, kind: str, /, **fields: Any) -> None:
        if self._step_is_due:
            self._end_step()
            self._add("start-step")
            self._step_is_due, self._in_step, self._last_step = False, True, set()
        self._add(kind, **fields)

    def _end_step(self) -> None:
        if self._in_step:
            self._add("finish-step")
            self._in_step = False

    def open(self) -> None:
        pass  # the first event names the message, which `catch_up` may have to find first

    def catch_up(self, lines: Sequence[Line]) -> Sequence[Line]:
        """A response is one message, so it can bring only one turn up to date."""
        turns = [n for n, line in enumerate(lines) if line.is_users]
        if not turns:
            return lines
        self._user_id = lines[turns[-1]].id
        return lines[turns[-1] + 1 :]

    def start_step(self) -> None:
        self._step_is_due = True

    def start_text(self, channel: Channel, id: str, by: SubAgent | None) -> None:
        if by is not None:
            event = {"type": "data-sub-agent-delta", "id": id, "transient": True}
            self._texts[id] = _Text(event, None, pieces=[])
            self._add("data-sub-agent-text", id=id, data=_about(by) | {channel: ""})
            return
        opening = {"id": id, "providerMetadata": {_PROVIDER: {"id": id}}}
        event = {"type": f"{channel}-delta", "id": id}
        self._texts[id] = _Text(event, opening, self._lengths.get(id, 0))

    def add_text(self, id: str, delta: str) -> None:
        text = self._texts[id]
        if text.pieces is not None:
            text.pieces.append(delta)
            self.outbox.add_text(text.event, "data", delta)
            return
        if text.skip:
            delta, text.skip = delta[text.skip :], max(0, text.skip - len(delta))
        if delta:
            if text.opening is not None:
                self._add_part(text.event["type"].replace("delta", "start"), **text.opening)
                text.opening = None
            self.outbox.add_text(text.event, "delta", delta)

    def end_text(self, channel: Channel, id: str, by: SubAgent | None) -> None:
        text = self._texts.pop(id)
        if by is not None:
            data = _about(by) | {channel: "".join(text.pieces or ())}
            self._add("data-sub-agent-text", id=id, data=data)
        elif text.opening is None:
            self._add(f"{channel}-end", id=id)

    def start_call(self, id: str, name: str, reply_id: str, by: SubAgent | None) -> None:
        if by is None and (self._states.get(id, "input-streaming") == "input-streaming"):
            if id in self._states:
                self._step_is_due = False  # the client has this step, and part of the call
            self._add_call("tool-input-start", id, name, providerExecuted=True)
            self._drafts[id] = {"type": "tool-input-delta", "toolCallId": id}

    def add_arguments(self, id: str, delta: str) -> None:
        if id in self._drafts:
            self.outbox.add_text(self._drafts[id], "inputTextDelta", delta)

    def end_call(self, call: ToolCall, by: SubAgent | None) -> None:
        if by is not None:
            data = _about(by) | {"toolName": call.name, "input": _input_of(call)}
            self._sub_agent_calls[call.id] = data
            self._add("data-sub-agent-call", id=call.id, data=data)
        elif self._drafts.pop(call.id, None) is not None:
            # `providerExecuted` keeps the client from trying to run the tool itself.
            fields = {"input": _input_of(call), "providerExecuted": True}
            self._add_call("tool-input-available", call.id, call.name, **fields)

    def _add_call(self, kind: str, id: str, name: str, /, **fields: Any) -> None:
        self._add_part(kind, toolCallId=id, toolName=name, **fields)
        self._states[id] = "input-streaming"  # until it ends, so that it can be sent again
        self._last_step.add(id)

    def result(self, result: Result, by: SubAgent | None) -> None:
        id = result.call_id
        if by is not None:
            data = self._sub_agent_calls.pop(id, None) or _about(by)
            data = data | {"outcome": result.outcome, "output": result.value}
            self._add("data-sub-agent-call", id=id, data=data)
        elif id in self._states and self._states[id] not in _ENDED:
            if result.outcome == "completed":
                self._add("tool-output-available", toolCallId=id, output=result.value)
            elif result.outcome == "rejected" and self._states[id] == "approval-responded":
                self._add("tool-output-denied", toolCallId=id)
            else:
                self._add("tool-output-error", toolCallId=id, errorText=result.value)
            self._states[id] = "output-available"

    def activity(self, kind: Literal["progress", "step"], id: str, content: Json) -> None:
        self._add(f"data-tool-{kind}", id=id, data=content)

    def start_sub_agent(self, agent: SubAgent) -> None:
        self.end_sub_agent(agent, "running")

    def end_sub_agent(self, agent: SubAgent, status: str) -> None:
        self._add("data-sub-agent", id=agent.id, data=_about(agent) | {"status": status})

    def state(self, value: Any) -> None:
        self._add("data-state", data=value, transient=True)

    def finish(self, run: Run[Any] | None, asked: Sequence[Question]) -> None:
        self._settle_stand_ins(asked)
        fields: Json = {"finishReason": "stop"}
        if asked:
            self._ask(asked)
            fields["finishReason"] = "tool-calls"
        elif run is not None and not has_answer(run):
            fields = {"finishReason": "other", "messageMetadata": unfinished_metadata(run)}
        elif run is not None and not isinstance(output := json_output(run), str):
            fields["messageMetadata"] = {"output": output}
        if self._last_step and not any(each.is_for(self._caller) for each in asked):
            # A client posts again by itself whenever its last step has only answered calls.
            self.start_step()
            self._add_part("finish-step")
            self._in_step = False
        self._end_step()
        self._add("finish", **fields)
        self.outbox.add(b"data: [DONE]\n\n")

    def fail(self, code: str, message: str) -> None:
        self.outbox.add({"type": "error", "errorText": message})
        self.outbox.add(b"data: [DONE]\n\n")

    def _settle_stand_ins(self, asked: Sequence[Question]) -> None:
        still_open = {each.id for each in asked}
        for part in self._continued.parts if self._continued else ():
            id, approval = part.tool_call_id or "", part.approval
            if not part.only_approves or approval is None or approval.id in still_open:
                continue
            if part.state == "approval-responded" and approval.approved:
                self._add("tool-output-available", toolCallId=id, output=None)
            elif part.state not in _ENDED:
                self._add("tool-output-denied", toolCallId=id)

    def _ask(self, asked: Sequence[Question]) -> None:
        """A client posts its answers once every call of its last step has a result or an answer.

        So if that step has other open calls, or lacks those that ask, as it does for a review or
        a nested call, the questions get parts of their own in a new step.
        """
        open_calls = {id for id in self._last_step if self._states[id] not in _ENDED}
        targets = {each.target for each in asked}
        if open_calls not in (targets, set(map(_stand_in_for, asked))):
            self.start_step()
        for question in asked:
            id = question.target if open_calls == targets else _stand_in_for(question)
            about, caller = question.about, self._caller
            details = question.details(caller) | {"message": question.prompt(caller)}
            name, input = "review", details
            if isinstance(about, PendingToolCall):
                name, input = about.call.name, about.input
            in_browser = question.wants_output and question.is_for(caller)
            fields = {"input": input, "providerExecuted": not in_browser}
            if id not in self._handed_over:
                self._add_call("tool-input-available", id, name, **fields)
            if not question.wants_output:
                approval = {"approvalId": question.id, "approvalDescriptor": details}
                self._add("tool-approval-request", toolCallId=id, **approval)


def _about(agent: SubAgent) -> Json:
    return {"agent": agent.name, "toolCallId": agent.call_id}


def _input_of(call: ToolCall) -> Any:
    try:
        return call.input
    except ValueError:  # the reply was cut off
        return {}
