"""OpenAI's Responses API, used statelessly: every request carries the whole history. No I/O."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

import attrs

from .._core.attachments import File, Image
from .._core.messages import Message, ToolCall
from .._core.model import ModelRequest, Sink, ToolSpec
from ._codec import (
    Entry,
    JsonCodec,
    address,
    call_arguments,
    call_name,
    encode,
    encode_each,
    file_name,
    file_text,
    result_text,
    with_schema,
)
from ._failures import reported
from ._fields import Json, count, details, label, malformed, parse, string, table, tables
from ._reply import CUT_SHORT, PARAGRAPH, Content, Reply, arguments_text, openai_usage, tool_call
from ._strict import OPENAI, is_strict

# The type of item that each kind of delta belongs to.
_DELTAS = {
    "response.output_text.delta": "message",
    "response.refusal.delta": "message",
    "response.function_call_arguments.delta": "function_call",
    "response.reasoning_summary_text.delta": "reasoning",
    "response.reasoning_text.delta": "reasoning",
    "response.reasoning.delta": "reasoning",
}
_ENDINGS = ("response.completed", "response.incomplete", "response.failed", "response.done")
_KEEP_ALIVES = ("", "ping", "keepalive", "response.in_progress", "response.queued")
# These refuse a request for encrypted reasoning, having none.
_NO_REASONING = r"(ft:)?(gpt-[34]|chatgpt|gpt-5-chat)"


@attrs.define(eq=False)
class _Draft:
    """An output item while it streams."""

    item: Json
    pieces: list[str] = attrs.Factory(list)
    done: bool = False

    def build(self) -> Json:
        item, text, kind = self.item, "".join(self.pieces), self.item.get("type")
        if kind == "function_call":
            given = item.get("arguments")
            return {**item, "arguments": (given or text) if self.done else (text or given)}
        if kind == "message" and text and not (self.done and item.get("content")):
            part = {"type": "output_text", "text": text, "annotations": []}
            return {**item, "role": "assistant", "content": [part]}
        if kind == "reasoning" and not self.done:
            # Its id and encrypted content are provisional, and must never be sent back.
            return {"type": kind, "summary": [{"type": "summary_text", "text": text}]}
        return item


def _text(items: Sequence[Json]) -> str:
    texts = (
        "".join(string(part.get("text", part.get("refusal"))) for part in _parts(item, "content"))
        for item in items
        if item.get("type") == "message"
    )
    return PARAGRAPH.join(filter(None, texts))


def _parts(item: Json, field: str) -> list[Json]:
    value = item.get(field)
    return [{"text": value}] if type(value) is str else tables(value)


def _call(number: int, item: Json) -> ToolCall:
    call_id = string(item.get("call_id") or item.get("id"))
    arguments = arguments_text(item.get("arguments"))
    return tool_call(number, call_id, string(item.get("name")), arguments)


class ResponsesReply(Reply):
    def __init__(
        self,
        sink: Sink | None,
        on_call: Callable[[ToolCall], None] | None,
        on_arguments: Callable[[str, str, str], None] | None = None,
    ) -> None:
        super().__init__(sink, on_call, on_arguments)
        self._output: list[Json] = []
        self._drafts: list[_Draft] = []
        self._calls: list[_Draft] = []
        self._known: dict[tuple[str, object], _Draft] = {}
        self._speaking: _Draft | None = None
        self._thinking: object = None

    def read_body(self, body: Json) -> None:
        self._end(body)
        if "output" not in body and "output_items" not in body:
            raise malformed("it holds no output")
        if body.get("status") in ("queued", "in_progress"):
            raise reported({"status_code": 400, "message": "a background reply must be streamed"})

    def read_event(self, name: bytes, data: bytes) -> bool:
        if data == b"[DONE]" or name == b"ping":
            return False
        event = parse(data)
        kind = string(event.get("type")) or name.decode(errors="replace")
        if item_type := _DELTAS.get(kind):
            return self._add_delta(item_type, event, kind)
        if kind in ("response.output_item.added", "response.output_item.done"):
            self._add_item(table(event.get("item")), event, kind.endswith("done"))
        elif kind in _ENDINGS:
            response = table(event.get("response", event))
            self._end({"status": kind.removeprefix("response."), **response})
        elif kind in ("error", "response.error") or (not kind and event.get("error")):
            raise reported(event)
        elif kind == "response.function_call_arguments.done":
            draft = self._find("function_call", event.get("item_id"), event)
            if arguments := arguments_text(event.get("arguments")):
                draft.pieces = [arguments]
            draft.item["name"] = draft.item.get("name") or event.get("name")
        elif kind == "response.created":
            self.identify(details(event.get("response")))
        return kind not in _KEEP_ALIVES

    def _find(self, kind: str, item_id: object, event: Json, new: bool = False) -> _Draft:
        """The draft that an event is about. Servers give an id, an index, both or neither."""
        item_id = label(item_id)
        draft = self._known.get((kind, item_id)) if item_id and not new else None
        if draft is not None:
            return draft
        index = event.get("output_index")
        index = index if type(index) is int else None
        draft = None if new else self._known.get((kind, index))
        if draft is None or draft.done:
            draft = _Draft({"type": kind})
            self._drafts.append(draft)
            if kind == "function_call":
                self._calls.append(draft)
            self._known[kind, index] = self._known[kind, None] = draft
        self._known[kind, item_id] = draft
        return draft

    def _add_delta(self, item_type: str, event: Json, kind: str) -> bool:
        delta = string(event.get("delta"))
        if not delta:
            return False
        draft = self._find(item_type, event.get("item_id"), event)
        draft.pieces.append(delta)
        if item_type == "message":
            if draft is not self._speaking and self.said:
                self.say(PARAGRAPH)
            self._speaking = draft
            self.say(delta)
            if kind == "response.refusal.delta":
                self.finish_reason = "refusal"
        elif item_type == "reasoning":
            passage = draft, kind, event.get("summary_index"), event.get("content_index")
            if passage != self._thinking and self.thought:
                self.think(PARAGRAPH)
            self._thinking = passage
            self.think(delta)
        return True

    def _add_item(self, item: Json, event: Json, done: bool) -> None:
        kind = string(item.get("type"))
        draft = self._find(kind, item.get("call_id") or item.get("id"), event, new=not done)
        if item_id := label(item.get("id")):
            self._known[kind, item_id] = draft
        draft.item, draft.done = item, done
        if done and kind == "function_call":
            self.announce(self._unannounced())

    def _unannounced(self) -> Iterator[ToolCall]:
        for number in range(len(self.announced), len(self._calls)):
            draft = self._calls[number]
            if not draft.done or draft.item.get("status") == "incomplete":
                return
            yield _call(number, draft.build())

    def _end(self, response: Json) -> None:
        status = response.get("status")
        if response.get("error") or status in ("failed", "cancelled"):
            error = response.get("error") or {"message": f"the response's status is {status}"}
            raise reported(
                {"error": error} if "output" in response else {**response, "error": error}
            )
        self.identify(response)
        if usage := details(response.get("usage")):
            self.usage = openai_usage(usage, "input", "output")
        if searches := details(details(response.get("tool_usage")).get("web_search")):
            self.billing.units["web_searches"] = count(searches.get("num_requests"))
        self._output = (
            tables(response.get("output") or response.get("output_items")) or self._output
        )
        if status == "incomplete":
            reason = details(response.get("incomplete_details")).get("reason")
            self.finish_reason = "content_filter" if reason == "content_filter" else "length"
        elif response.get("finish_reason") in CUT_SHORT:
            self.finish_reason = response["finish_reason"]
        self.finish_reason = self.finish_reason or "stop"
        self.complete = True

    def content(self) -> Content:
        items = self._output
        listed = sum(item.get("type") == "function_call" for item in items)
        if not items or listed < len(self._calls) or (self.said and not _text(items)):
            items = [draft.build() for draft in self._drafts]
        calls: list[ToolCall] = []
        thoughts: list[str] = []
        positions: dict[str, int] = {}
        searches = 0
        for position, item in enumerate(items):
            kind = string(item.get("type"))
            if kind == "function_call":
                positions[f"call:{len(calls)}"] = position
                calls.append(_call(len(calls), item))
                if item.get("status") == "incomplete" and self.finish_reason == "stop":
                    self.finish_reason = "length"
            elif kind == "reasoning":
                positions.setdefault(kind, position)
                parts = _parts(item, "content") or _parts(item, "summary")
                thoughts += [string(part.get("text")) for part in parts]
            elif kind == "message":
                positions[kind] = position
                if any(part.get("type") == "refusal" for part in _parts(item, "content")):
                    self.finish_reason = "refusal"
            elif kind == "web_search_call":  # Opening a page, or looking in one, is free.
                searches += details(item.get("action")).get("type") == "search"
        self.billing.units.setdefault("web_searches", searches)
        reasoning = "".join(self.thought) or PARAGRAPH.join(filter(None, thoughts))
        return Content(_text(items), reasoning, calls, items, positions)


class ResponsesCodec(JsonCodec):
    protocol = "responses"
    path = "/responses"
    reply_type = ResponsesReply
    optional_fields = ("include", "store", "reasoning.summary", "tools.strict")
    schema_fields = ("text.format", "json_schema")
    history_field = "input"
    attachments_in_results: ClassVar[bool] = True
    refuses_reasoning_last: ClassVar[bool] = True

    def settings(self, request: ModelRequest, model: str, stream: bool) -> Json:
        fields: Json = {
            "instructions": request.instructions or None,
            "max_output_tokens": request.max_output_tokens,
            "store": False,
            "include": None if re.match(_NO_REASONING, model) else ["reasoning.encrypted_content"],
        }
        if request.reasoning_effort:
            fields["reasoning"] = {"effort": request.reasoning_effort}
        schema = request.output_schema
        if schema is not None and schema.get("type") == "object":
            strict = self.enforces_schemas(model) and is_strict(schema, OPENAI)
            output = {"type": "json_schema", "name": "output", "schema": schema, "strict": strict}
            fields["text"] = {"format": output}
        elif schema is not None:
            fields["instructions"] = with_schema(request)
        return fields

    def tool(self, tool: ToolSpec, strict: bool) -> Json:
        return {
            "type": "function",
            "name": tool.id,
            "description": tool.description,
            "parameters": tool.parameters,
            "strict": strict and is_strict(tool.parameters, OPENAI),
        }

    def tool_choice(self, choice: str) -> object:
        if choice in ("auto", "none", "required"):
            return choice
        return {"type": "function", "name": choice}

    def message(self, message: Message) -> Entry:
        if message.role == "assistant":
            return "assistant", encode_each(self._assistant(message)), b""
        if message.role == "user":
            return "user", _user(message.text, message), b""
        call_id, text = self.call_id(message.tool_call_id), result_text(message)
        result: Json = {"type": "function_call_output", "call_id": call_id, "output": text}
        later = b""
        if self.attachments_in_results:
            result["output"] = _content(text, message)
        elif message.attachments:
            later = _user(f"Attached by tool call {call_id}:", message)
        return "tool", encode(result), later

    def _assistant(self, message: Message) -> list[Json]:
        own = self.own_parts(message)
        if not own or _text(own) != message.text:
            text = {"type": "message", "role": "assistant", "content": message.text}
            own = [text] if message.text else []
        calls = iter(message.tool_calls)
        items = []
        for item in own:
            if item.get("type") == "function_call":
                if call := next(calls, None):
                    items.append({**item, **self._call(call)})
            elif item.keys() != {"type", "summary"}:  # Reasoning that only deltas told us of.
                items.append(item)
        items += map(self._call, calls)
        while self.refuses_reasoning_last and items and items[-1].get("type") == "reasoning":
            items.pop()
        return items

    def _call(self, call: ToolCall) -> Json:
        return {
            "type": "function_call",
            "call_id": self.call_id(call.id),
            "name": call_name(call),
            "arguments": call_arguments(call),
        }


def _user(text: str, message: Message) -> bytes:
    return encode({"type": "message", "role": "user", "content": _content(text, message)})


def _content(text: str, message: Message) -> str | list[Json]:
    if not message.attachments:
        return text
    parts = [{"type": "input_text", "text": text}] if text else []
    return [*parts, *map(_attachment, message.attachments)]


def _attachment(item: Image | File) -> Json:
    if isinstance(item, Image):
        return {"type": "input_image", "image_url": address(item), "detail": "auto"}
    if item.url is not None:
        return {"type": "input_file", "file_url": item.url}
    if (text := file_text(item)) is not None:
        return {"type": "input_text", "text": f"{file_name(item)}:\n{text}"}
    return {"type": "input_file", "filename": file_name(item), "file_data": address(item)}
