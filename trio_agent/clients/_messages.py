"""Anthropic's Messages API. No I/O."""

import re
from collections.abc import Callable, Sequence
from itertools import groupby
from operator import itemgetter

import attrs
import msgspec

from .._core.attachments import File, Image
from .._core.jsontext import loads, valid_json_text
from .._core.messages import Message, ToolCall
from .._core.model import NO_USAGE, ModelRequest, Sink, ToolSpec, Usage
from ._codec import (
    Codec,
    Entry,
    base64,
    call_arguments,
    call_name,
    encode_each,
    file_text,
    with_schema,
)
from ._failures import reported
from ._fields import Json, count, details, malformed, parse, string, table, tables
from ._reply import PARAGRAPH, Content, Reply, arguments_text, is_object, native, tool_call
from ._strict import ANTHROPIC_OUTPUT, ANTHROPIC_TOOL, closed, is_strict

_FINISH_REASONS = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "pause_turn": "length",  # Unless it is resumed.
    "refusal": "refusal",
}
# The field of a delta that holds its piece, and the field of the block that the pieces make.
_DELTAS = {
    "text_delta": ("text", "text"),
    "input_json_delta": ("partial_json", "input"),
    "thinking_delta": ("thinking", "thinking"),
    "signature_delta": ("signature", "signature"),
    "compaction_delta": ("content", "content"),
}
_THINKING = ("thinking", "redacted_thinking")
_HOSTED = "server_tool_use"
_MAX_PAUSES = 10
_MAX_STRICT_TOOLS = 20
_MAX_TOKENS, _MAX_TOKENS_LONG = 8192, 32_000
_LONG_ANSWERS = r"claude-[a-z]+-[4-9]"
# Models from before structured output, and from before adaptive thinking.
_NO_SCHEMAS = r"claude-(3|(opus|sonnet)-4(-0|-1|[-@]\d{8}|$))"
_NO_EFFORT = _NO_SCHEMAS + r"|claude-\w+-4-5"
_BUDGETS = {"low": 2048, "medium": 8192, "high": 16_384}


@attrs.define
class _Draft:
    """A content block while it streams."""

    block: Json
    pieces: dict[str, list[str]] = attrs.Factory(dict)
    discarded: bool = False

    def arguments(self) -> str:
        return "".join(self.pieces.get("input", ())) or arguments_text(self.block.get("input"))

    def call(self, number: int) -> ToolCall:
        block = self.block
        return tool_call(
            number, string(block.get("id")), string(block.get("name")), self.arguments()
        )

    def build(self) -> Json:
        block = dict(self.block)
        for field, pieces in self.pieces.items():
            if field != "input":
                block[field] = string(block.get(field)) + "".join(pieces)
            elif is_object(arguments := self.arguments()):
                block[field] = loads(arguments)
        return block


def _text(blocks: Sequence[Json]) -> str:
    passages = (
        "".join(string(block.get("text")) for block in group)
        for is_text, group in groupby(blocks, lambda block: block.get("type") == "text")
        if is_text
    )
    return PARAGRAPH.join(filter(None, passages))


def _usage(counts: Json) -> Usage:
    total = NO_USAGE
    # Advisor and compaction passes are billed too, and appear only in `iterations`.
    passes = counts.get("iterations")
    for each in map(details, passes) if passes and type(passes) is list else [counts]:
        read = count(each.get("cache_read_input_tokens"))
        written = count(each.get("cache_creation_input_tokens"))
        fresh, output = count(each.get("input_tokens")), count(each.get("output_tokens"))
        total += Usage(fresh + read + written, output, read, None, written)
    thinking = count(details(counts.get("output_tokens_details")).get("thinking_tokens"))
    return total + Usage(reasoning_tokens=thinking)


class MessagesReply(Reply):
    def __init__(self, sink: Sink | None, on_call: Callable[[ToolCall], None] | None) -> None:
        super().__init__(sink, on_call)
        self._drafts: list[_Draft] = []
        self._open: dict[int, _Draft] = {}
        self._calls: list[_Draft] = []
        self._stop_reason = ""
        self._counts: Json = {}
        self._earlier = NO_USAGE
        self._pauses = 0
        self._interrupted = False

    def read_body(self, body: Json) -> None:
        if body.get("error") or body.get("type") == "error":
            raise reported(body)
        if body.get("content") is None:
            raise malformed("it holds no content")
        self._begin(body)
        self.complete = True

    def read_event(self, name: bytes, data: bytes) -> bool:
        if name == b"ping" or self.complete or data == b"[DONE]":
            return False
        event = parse(data)
        match string(event.get("type")) or name.decode(errors="replace"):
            case "content_block_delta":
                return self._add_delta(self._draft(event), table(event.get("delta")))
            case "content_block_start":
                draft = self._add_block(table(event.get("content_block")))
                self._open[count(event.get("index"))] = draft
            case "content_block_stop":
                self._stop_block(self._draft(event), bool(event.get("incomplete")))
            case "message_start":
                self._begin(table(event.get("message")))
            case "message_delta":
                self._update(table(event.get("delta")), event.get("usage"))
            case "message_stop":
                self.complete = True
            case kind if kind == "error" or event.get("error"):
                raise reported(event)
            case _:
                return False
        return True

    def _begin(self, message: Json) -> None:
        self.identify(message)
        for block in tables(message.get("content")):
            self._add_block(block)
        self._update(message, message.get("usage"))

    def _update(self, message: Json, usage: object) -> None:
        if reason := string(message.get("stop_reason")):
            self._stop_reason = reason
            self.finish_reason = _FINISH_REASONS.get(reason, "stop")
        self._counts |= {key: value for key, value in details(usage).items() if value is not None}
        self.usage = self._earlier + _usage(self._counts)

    def _draft(self, event: Json) -> _Draft:
        draft = self._open.get(count(event.get("index")))
        if draft is None:
            raise malformed("an event is about a block that never started")
        return draft

    def _add_block(self, block: Json) -> _Draft:
        draft = _Draft(block)
        self._drafts.append(draft)
        kind = block.get("type")
        if kind == "text":
            self._speak(string(block.get("text")))
            return draft
        self._interrupted = True
        if kind == "tool_use":
            self._calls.append(draft)
        elif kind == "thinking":
            self.think(string(block.get("thinking")))
        return draft

    def _speak(self, text: str) -> None:
        if text and self._interrupted:
            self._interrupted = False
            if self.said:
                self.say(PARAGRAPH)
        self.say(text)

    def _add_delta(self, draft: _Draft, delta: Json) -> bool:
        kind = string(delta.get("type"))
        if kind == "citations_delta":
            draft.block["citations"] = [
                *tables(draft.block.get("citations")),
                delta.get("citation"),
            ]
        if kind not in _DELTAS:
            return True
        source, field = _DELTAS[kind]
        piece = string(delta.get(source))
        draft.pieces.setdefault(field, []).append(piece)
        if field == "text" and draft.block.get("type") == "text":
            self._speak(piece)
        elif field == "thinking":
            self.think(piece)
        return bool(piece)

    def _stop_block(self, draft: _Draft, incomplete: bool) -> None:
        is_call = bool(self._calls) and self._calls[-1] is draft
        if incomplete:
            draft.discarded = True
            if is_call:
                self._calls.pop()
        elif is_call:
            # A call with no input yet may be one that the token limit cut off.
            whole = len(self._calls) - (not any(draft.pieces.get("input", ())))
            self.announce(self._calls[n].call(n) for n in range(len(self.announced), whole))

    def resume(self, origin: str) -> Message | None:
        paused = self.complete and self._stop_reason == "pause_turn" and not self._calls
        if not paused or self._pauses == _MAX_PAUSES:
            return None
        self._pauses += 1
        self.complete, self._stop_reason = False, ""
        self._earlier, self._counts, self._open = self.usage, {}, {}
        content = self.content()
        return Message("assistant", content.text, native=native(origin, content))

    def content(self) -> Content:
        blocks: list[Json] = []
        calls: list[ToolCall] = []
        positions: dict[str, int] = {}
        for draft in self._drafts:
            if draft.discarded:
                continue
            kind = draft.block.get("type")
            if kind == "tool_use":
                positions[f"call:{len(calls)}"] = len(blocks)
                calls.append(draft.call(len(calls)))
            elif kind == "text":
                positions.setdefault("message", len(blocks))
            elif kind in _THINKING:
                positions.setdefault("reasoning", len(blocks))
            blocks.append(draft.build())
        if self._stop_reason == "max_tokens" and blocks and blocks[-1].get("type") == _HOSTED:
            blocks.pop()  # It will never have a result, and is refused without one.
        return Content(_text(blocks), "".join(self.thought), calls, blocks, positions)


class MessagesCodec(Codec):
    protocol = "messages"
    reply_type = MessagesReply
    call_ids = r"[a-zA-Z0-9_-]+"

    def settings(self, request: ModelRequest, model: str, stream: bool) -> Json:
        effort = "low" if request.reasoning_effort == "minimal" else request.reasoning_effort
        thinks = effort and effort != "none"
        # Thinking counts towards the limit, and recent models think without being asked.
        roomy = thinks or re.search(_LONG_ANSWERS, model)
        limit = request.max_output_tokens or (_MAX_TOKENS_LONG if roomy else _MAX_TOKENS)
        # At the top level, the provider moves this marker along as the history grows.
        cache = self.extra.get("cache_control", {"type": "ephemeral"})
        fields: Json = {"max_tokens": limit, "cache_control": cache}
        output: Json = {}
        if effort == "none":
            fields["thinking"] = {"type": "disabled"}
        elif effort and re.search(_NO_EFFORT, model):
            budget = max(1024, min(_BUDGETS.get(effort, 24_576), limit * 4 // 5))
            fields["thinking"] = {"type": "enabled", "budget_tokens": budget}
        elif effort:
            fields["thinking"] = {"type": "adaptive"}
            output["effort"] = effort
        system = request.instructions
        if request.output_schema is not None:
            if self.enforces_schemas(model) and (
                schema := closed(request.output_schema, ANTHROPIC_OUTPUT)
            ):
                output["format"] = {"type": "json_schema", "schema": schema}
            else:
                system = with_schema(request)
        if blocks := _text_blocks(system or ""):
            # A marker here lets different conversations share the tools and instructions.
            fields["system"] = [{**blocks[0], "cache_control": cache}] if cache else blocks
        return {**fields, "output_config": output or None}

    def enforces_schemas(self, model: str) -> bool:
        return self.strict and not re.search(_NO_SCHEMAS, model)

    def allows_strict_tools(self, request: ModelRequest, model: str) -> bool:
        return len(request.tools) <= _MAX_STRICT_TOOLS and self.enforces_schemas(model)

    def tool(self, tool: ToolSpec, strict: bool) -> Json:
        schema = {"type": "object", **tool.parameters}
        spec: Json = {"name": tool.id, "description": tool.description, "input_schema": schema}
        return {**spec, "strict": True} if strict and is_strict(schema, ANTHROPIC_TOOL) else spec

    def tool_choice(self, choice: str) -> object:
        if choice in ("auto", "none", "required"):
            return {"type": "any" if choice == "required" else choice}
        return {"type": "tool", "name": choice}

    def history(self, request: ModelRequest, model: str, entries: list[Entry]) -> list[bytes]:
        # Roles must alternate, so neighbours of one role share a message.
        return [
            b'{"role":"%b","content":[%b]}' % (role.encode(), b",".join(map(itemgetter(1), group)))
            for role, group in groupby(entries, itemgetter(0))
        ]

    def message(self, message: Message) -> tuple[Entry, Entry | None]:
        if message.role == "assistant":
            return ("assistant", encode_each(self._assistant(message))), None
        blocks = [*_text_blocks(message.text), *map(_attachment, message.attachments)]
        if message.role == "tool":
            result = {
                "type": "tool_result",
                "tool_use_id": self.call_id(message.tool_call_id),
                "content": blocks if message.attachments else message.text if blocks else "(empty)",
                "is_error": message.is_error,
            }
            blocks = [result]
        return ("user", encode_each(blocks or _text_blocks("(empty)"))), None

    def _assistant(self, message: Message) -> list[Json]:
        own = self.own_parts(message)
        if not own or _text(own) != message.text:
            own = [block for block in own if block.get("type") in _THINKING]
            own += _text_blocks(message.text)
        calls = iter(message.tool_calls)
        blocks = []
        for block in own:
            if block.get("type") == "tool_use":
                if call := next(calls, None):
                    blocks.append({**block, **self._call(call)})
            elif block.get("type") != "text" or string(block.get("text")).strip():
                blocks.append(block)
        blocks += map(self._call, calls)
        while blocks and blocks[-1].get("type") in _THINKING:  # Refused unless something follows.
            blocks.pop()
        return blocks

    def _call(self, call: ToolCall) -> Json:
        return {
            "type": "tool_use",
            "id": self.call_id(call.id),
            "name": call_name(call),
            "input": msgspec.Raw(valid_json_text(call_arguments(call))),
        }


def _text_blocks(text: str) -> list[Json]:
    """A block for `text`, unless it is blank, which the provider refuses."""
    return [{"type": "text", "text": text}] if text and not text.isspace() else []


def _attachment(item: Image | File) -> Json:
    if item.url is not None:
        source = {"type": "url", "url": item.url}
    elif isinstance(item, File) and (text := file_text(item)) is not None:
        source = {"type": "text", "media_type": "text/plain", "data": text}
    else:
        source = {"type": "base64", "media_type": item.media_type or "", "data": base64(item)}
    if isinstance(item, Image):
        return {"type": "image", "source": source}
    return {"type": "document", "source": source, **({"title": item.name} if item.name else {})}
