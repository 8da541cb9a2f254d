"""The requests of Anthropic's Messages API. No I/O."""

import copy
import re
from typing import Self

import attrs
import msgspec

from .._core.attachments import File, Image
from .._core.jsontext import valid_json_text
from .._core.messages import Message, Native, ToolCall
from .._core.model import ModelRequest, ToolSpec
from ._codec import (
    Entry,
    JsonCodec,
    base64,
    call_arguments,
    call_name,
    encode,
    file_text,
    with_schema,
)
from ._fields import Json, string
from ._messages_reply import THINKING, MessagesReply, text_of
from ._strict import ANTHROPIC_OUTPUT, ANTHROPIC_TOOL, closed, is_strict

_BINDING_BETA = "thinking-binding-controls-2026-08-01"
_MAX_STRICT_TOOLS = 20
_MAX_TOKENS, _MAX_TOKENS_LONG = 8192, 32_000
_LONG_ANSWERS = r"claude-[a-z]+-[4-9]"
# Models from before structured output, and from before adaptive thinking.
_NO_SCHEMAS = r"claude-(3|(opus|sonnet)-4(-0|-1|[-@]\d{8}|$))"
_NO_EFFORT = _NO_SCHEMAS + r"|claude-\w+-4-5"
_BUDGETS = {"low": 2048, "medium": 8192, "high": 16_384}


class MessagesCodec(JsonCodec):
    protocol = "messages"
    path = "/v1/messages"
    key_header = "x-api-key"
    reply_type = MessagesReply
    optional_fields = ("cache_control", "system.cache_control", "tools.strict", "thinking.display")
    schema_fields = ("output_config",)
    call_ids = r"[a-zA-Z0-9_-]+"
    _drops_stale_thinking = False

    def giving_way(self, refusal: str, request: ModelRequest) -> Self | None:
        # Recent models refuse their own thinking once anything before it has changed, as it does
        # when a history is trimmed or the instructions or tools vary.
        if self._drops_stale_thinking or "bound to a different conversation" not in refusal:
            return super().giving_way(refusal, request)
        other = copy.copy(self)
        other._drops_stale_thinking = True
        return other

    def body(self, request: ModelRequest, model: str, stream: bool) -> bytes:
        if self._drops_stale_thinking and request.reasoning_effort == "none":
            # The provider drops it for us only while thinking is on.
            request = attrs.evolve(request, messages=[*map(_without_thinking, request.messages)])
        return super().body(request, model, stream)

    def headers(self, headers: dict[str, str]) -> dict[str, str]:
        headers = {"anthropic-version": "2023-06-01", **headers}
        if self._drops_stale_thinking:
            betas = filter(None, (headers.get("anthropic-beta"), _BINDING_BETA))
            headers["anthropic-beta"] = ",".join(betas)
        return headers

    def settings(self, request: ModelRequest, model: str, stream: bool) -> Json:
        effort = "low" if request.reasoning_effort == "minimal" else request.reasoning_effort
        thinks = effort and effort != "none"
        # Thinking counts towards the limit, and recent models think without being asked.
        roomy = thinks or re.search(_LONG_ANSWERS, model)
        limit = request.max_output_tokens or (_MAX_TOKENS_LONG if roomy else _MAX_TOKENS)
        # At the top level, the provider moves this marker along as the history grows.
        cache = self.extra(request).get("cache_control", {"type": "ephemeral"})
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
        if self._drops_stale_thinking and effort != "none":
            binding = {"prefix_mismatch_behavior": "drop_block"}
            fields["thinking"] = {"type": "adaptive", "block_binding": binding}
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

    def history(self, request: ModelRequest, fields: Json, entries: list[Entry]) -> list[bytes]:
        # Roles must alternate, so neighbours of one role share a message.
        parts: list[bytes] = []
        previous = None
        for role, data, _ in entries:
            if data and role == previous:
                parts[-1] = parts[-1].removesuffix(b"]}")
                parts.append(data.partition(b"[")[2])
            elif data:
                parts.append(data)
                previous = role
        return parts

    def message(self, message: Message) -> Entry:
        if message.role == "assistant":
            return _entry("assistant", self._assistant(message))
        blocks = [*_text_blocks(message.text), *map(_attachment, message.attachments)]
        if message.role == "tool":
            result = {
                "type": "tool_result",
                "tool_use_id": self.call_id(message.tool_call_id),
                "content": blocks if message.attachments else message.text if blocks else "(empty)",
                "is_error": message.is_error,
            }
            blocks = [result]
        return _entry("user", blocks or _text_blocks("(empty)"))

    def _assistant(self, message: Message) -> list[Json]:
        own = self.own_parts(message)
        if not own or text_of(own) != message.text:
            own = [block for block in own if block.get("type") in THINKING]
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
        while blocks and blocks[-1].get("type") in THINKING:  # Refused unless something follows.
            blocks.pop()
        return blocks

    def _call(self, call: ToolCall) -> Json:
        return {
            "type": "tool_use",
            "id": self.call_id(call.id),
            "name": call_name(call),
            "input": msgspec.Raw(valid_json_text(call_arguments(call))),
        }


def _without_thinking(message: Message) -> Message:
    if message.native is None or "reasoning" not in message.native.positions:
        return message
    parts = tuple(part for part in message.native.parts if part.get("type") not in THINKING)
    return attrs.evolve(message, native=Native(message.native.origin, parts))


def _entry(role: str, blocks: list[Json]) -> Entry:
    return role, encode({"role": role, "content": blocks}) if blocks else b"", b""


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
