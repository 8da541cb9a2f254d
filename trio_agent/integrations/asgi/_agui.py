"""AG-UI 1.0 (https://docs.ag-ui.com): its `RunAgentInput`, and its events."""

import base64
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import attrs
import msgspec

from trio_agent import File, Image, Run, ToolCall

from ._caller import Caller
from ._encoder import Channel, Result, SubAgent, json_output, unfinished_metadata
from ._questions import Question
from ._request import Answer, ChatRequest, Id, Output, Posted, ThreadId, Upload, Wire, decode
from ._sse import Headers, Json, Outbox
from ._transcript import Line, has_answer


class _Source(Wire, frozen=True):
    type: str
    value: str = ""
    mime_type: str | None = None


class _Part(Wire, frozen=True):
    type: str
    text: str = ""
    source: _Source | None = None

    def upload(self) -> Upload:
        if self.source is None or self.source.type != "data":
            return Upload()
        return Upload(self.source.mime_type, self.source.value)


class _Message(Wire, frozen=True):
    id: str
    role: str  # a role that a later version adds is not an error
    content: str | list[_Part] | dict[str, Any] | None = None
    tool_call_id: str | None = None
    error: str | None = None
    subagent_run_id: str | None = None

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "\n".join(part.text for part in self.content if part.type == "text")
        return self.content if isinstance(self.content, str) else ""

    def posted(self) -> Iterator[Posted]:
        """Messages that speak for the system, the developer or a sub-agent are ignored."""
        if self.subagent_run_id is None and self.role == "assistant":
            yield Posted(self.id, "assistant", self.text)
        elif self.subagent_run_id is None and self.role == "user":
            parts = self.content if isinstance(self.content, list) else ()
            yield Posted(
                self.id, "user", self.text, [p.upload() for p in parts if p.type != "text"]
            )


class _Input(Wire, frozen=True):
    thread_id: ThreadId
    run_id: Id
    messages: list[_Message]
    resume: list[Answer] | None = None
    tools: Any = None
    context: Any = None
    state: Any = None


@attrs.frozen
class AguiInput:
    request: ChatRequest
    _messages: Sequence[_Message]

    @classmethod
    def read(cls, body: bytes) -> "AguiInput":
        input = decode(body, _Input, "AG-UI")
        outputs = {
            each.tool_call_id: Output(each.text, each.error or None)
            for each in input.messages
            if each.role == "tool" and each.tool_call_id is not None
        }
        request = ChatRequest(
            thread_id=input.thread_id,
            request_id=input.run_id,
            messages=[posted for each in input.messages for posted in each.posted()],
            answers=input.resume or (),
            outputs=outputs,
            regenerate="no" if input.resume else "maybe",
            uses_interrupts=True,
            tools=input.tools,
            context=input.context,
            state=input.state,
        )
        return cls(request, input.messages)

    def encoder(self, caller: Caller, reveal: frozenset[str]) -> "AguiEncoder":
        return AguiEncoder(self.request, self._messages, caller, reveal)


class AguiEncoder:
    headers: Headers = ()

    def __init__(
        self,
        request: ChatRequest,
        posted: Sequence[_Message],
        caller: Caller,
        reveal: frozenset[str],
    ) -> None:
        self.outbox = Outbox()
        self._request = request
        self._caller = caller
        self._reveal = reveal
        self._texts: dict[str, Json] = {}  # the event that continues each open message
        self._calls: dict[str, Json] = {}  # and each open call
        self._result_ids = {each.tool_call_id: each.id for each in posted if each.role == "tool"}
        # A snapshot leaves a client's reasoning in place, so what it has must not come again.
        self._to_skip = {each.id: len(each.text) for each in posted if each.role == "reasoning"}

    def _add(self, kind: str, by: SubAgent | None = None, /, **fields: Any) -> None:
        self.outbox.add(_event(kind, by, **fields))

    def open(self) -> None:
        self._add("RUN_STARTED", **self._ids(), protocolVersion="1.0")

    def catch_up(self, lines: Sequence[Line]) -> Sequence[Line]:
        # A snapshot does not reorder what a client has, so the rest comes as ordinary events.
        had = {each.id for each in self._request.messages}
        end = max((n for n, x in enumerate(lines, 1) if x.is_users or x.id in had), default=0)
        messages = [message for line in lines[:end] for message in self._messages(line)]
        self._add("MESSAGES_SNAPSHOT", messages=messages)
        return lines[end:]

    def _messages(self, line: Line) -> Iterator[Json]:
        message = line.message
        shown: Json = {"id": line.id, "role": message.role, "content": message.text}
        if inline := [each for each in message.attachments if each.data is not None]:
            shown["content"] = [{"type": "text", "text": message.text}, *map(_part, inline)]
        if message.tool_calls:
            shown["toolCalls"] = list(map(_call, message.tool_calls))
        yield shown
        for each in line.results:
            result = Result.of(each, line.id, self._reveal)
            fields = {"id": self._result_id(result)} | _result_fields(result)
            yield fields if result.outcome == "completed" else fields | {"error": result.value}

    def start_step(self) -> None:
        pass

    def start_text(self, channel: Channel, id: str, by: SubAgent | None) -> None:
        if channel == "text":
            self._add("TEXT_MESSAGE_START", by, messageId=id, role="assistant")
        else:
            self._add("REASONING_START", by, messageId=id)
            self._add("REASONING_MESSAGE_START", by, messageId=id, role="reasoning")
        self._texts[id] = _event(f"{channel.upper()}_MESSAGE_CONTENT", by, messageId=id)

    def add_text(self, id: str, delta: str) -> None:
        if skip := self._to_skip.get(id):
            delta, self._to_skip[id] = delta[skip:], max(0, skip - len(delta))
        if delta:
            self.outbox.add_text(self._texts[id], "delta", delta)

    def end_text(self, channel: Channel, id: str, by: SubAgent | None) -> None:
        del self._texts[id]
        self._add(f"{channel.upper()}_MESSAGE_END", by, messageId=id)
        if channel == "reasoning":
            self._add("REASONING_END", by, messageId=id)

    def start_call(self, id: str, name: str, reply_id: str, by: SubAgent | None) -> None:
        self._add("TOOL_CALL_START", by, toolCallId=id, toolCallName=name, parentMessageId=reply_id)
        self._calls[id] = _event("TOOL_CALL_ARGS", by, toolCallId=id)

    def add_arguments(self, id: str, delta: str) -> None:
        self.outbox.add_text(self._calls[id], "delta", delta)

    def end_call(self, call: ToolCall, by: SubAgent | None) -> None:
        del self._calls[call.id]
        self._add("TOOL_CALL_END", by, toolCallId=call.id)

    def result(self, result: Result, by: SubAgent | None) -> None:
        id = self._result_id(result)
        self._add("TOOL_CALL_RESULT", by, messageId=id, **_result_fields(result))

    def _result_id(self, result: Result) -> str:
        """A client that ran the tool has a message for its result, which this one replaces."""
        return self._result_ids.get(result.call_id, result.message_id)

    def activity(self, kind: Literal["progress", "step"], id: str, content: Json) -> None:
        self._add("ACTIVITY_SNAPSHOT", messageId=id, activityType=f"tool_{kind}", content=content)

    def start_sub_agent(self, agent: SubAgent) -> None:
        parent = {} if agent.parent is None else {"parentSubagentRunId": agent.parent.id}
        about = {"name": agent.name, "parentToolCallId": agent.call_id}
        self._add("SUBAGENT_STARTED", agent, **about, **parent)

    def end_sub_agent(self, agent: SubAgent, status: str) -> None:
        if status == "completed" or status.startswith("waiting"):
            outcome = "success" if status == "completed" else "suspended"
            self._add("SUBAGENT_FINISHED", agent, outcome={"type": outcome})
        else:
            self._add("SUBAGENT_ERROR", agent, message="The agent gave no answer.", code=status)

    def state(self, value: Any) -> None:
        self._add("STATE_SNAPSHOT", snapshot=value)

    def finish(self, run: Run[Any] | None, asked: Sequence[Question]) -> None:
        fields: Json = {"outcome": {"type": "success"}}
        if interrupts := [self._interrupt(each) for each in asked if not each.is_frontend]:
            fields["outcome"] = {"type": "interrupt", "interrupts": interrupts}
        elif asked:
            fields["outcome"]["pendingToolCallIds"] = [each.target for each in asked]
        elif run is not None and not has_answer(run):
            fields = {"outcome": {"type": "cancelled"}, "metadata": unfinished_metadata(run)}
        elif run is not None and (output := json_output(run)) is not None:
            fields["result"] = output
        self._add("RUN_FINISHED", **self._ids(), **fields)

    def fail(self, code: str, message: str) -> None:
        self._add("RUN_ERROR", message=message, code=code)

    def _ids(self) -> Json:
        return {"threadId": self._request.thread_id, "runId": self._request.request_id}

    def _interrupt(self, question: Question) -> Json:
        is_review = question.kind == "review"
        interrupt = {
            "id": question.id,
            "reason": "confirmation" if is_review else "tool_call",
            "message": question.prompt(self._caller),
            "toolCallId": question.call_id,
            "expiresAt": question.expires_at,
            "metadata": question.details(self._caller),
        }
        if not question.wants_output:
            fields = {"approved": {"type": "boolean"}, "reason": {"type": "string"}}
            if question.kind == "approval" and "edit" in self._caller.decides:
                fields["editedArgs"] = {"type": "object"}
            schema = {"type": "object", "properties": fields, "required": ["approved"]}
            interrupt["responseSchema"] = schema
        return {name: value for name, value in interrupt.items() if value is not None}


def _event(kind: str, by: SubAgent | None, /, **fields: Any) -> Json:
    return {"type": kind, **fields} | ({} if by is None else {"subagentRunId": by.id})


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _result_fields(result: Result) -> Json:
    value = result.value
    return {
        "role": "tool",
        "toolCallId": result.call_id,
        "content": value if isinstance(value, str) else msgspec.json.encode(value).decode(),
        "metadata": {"outcome": result.outcome},
    }


def _part(attachment: Image | File) -> Json:
    value = base64.b64encode(attachment.data or b"").decode()
    return {
        "type": "image" if isinstance(attachment, Image) else "document",
        "source": {"type": "data", "value": value, "mimeType": attachment.media_type},
    }
