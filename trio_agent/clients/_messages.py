"""Writing requests for Anthropic's Messages API. No I/O."""

import copy
from typing import Self

import attrs
import msgspec

from .._core.attachments import File, Image
from .._core.jsontext import valid_json_text
from .._core.messages import Message, Native, ToolCall
from .._core.model import ModelRequest, ToolSpec
from ._codec import Entry, base64, call_arguments, call_name, encode
from ._dialect import (
    LIMIT_WITH_THINKING,
    DialectCodec,
    Kind,
    has_text,
)
from ._fields import Json, string
from ._messages_reply import THINKING, MessagesReply, text_of

_BINDING_BETA = "thinking-binding-controls-2026-08-01"
# On some models, the first deferred tool adds text to the start of the prompt. Declaring this one
# from the first request keeps that from happening later. The model never sees it.
_RESERVED_TOOL = {"name": "reserved_for_deferred_loading", "input_schema": {"type": "object"}}


class MessagesCodec(DialectCodec):
    protocol = "messages"
    path = "/v1/messages"
    key_header = "x-api-key"
    reply_type = MessagesReply
    optional_fields = ("cache_control", "system.cache_control", "tools.strict", "thinking.display")
    schema_fields = ("output_config",)
    _drops_stale_thinking = False

    def after_refusal(self, refusal: str, request: ModelRequest) -> Self | None:
        # Recent models refuse their own earlier thinking once anything before it has changed,
        # such as a trimmed history, or different instructions or tools.
        if self._drops_stale_thinking or "bound to a different conversation" not in refusal:
            return super().after_refusal(refusal, request)
        other = copy.copy(self)
        other._drops_stale_thinking = True
        return other

    def body(self, request: ModelRequest, model: str, stream: bool) -> bytes:
        if self._drops_stale_thinking and self.effort(request, model) == "none":
            # The provider drops stale thinking only while thinking is on.
            request = attrs.evolve(request, messages=[*map(_without_thinking, request.messages)])
        return super().body(request, model, stream)

    def headers(self, headers: dict[str, str]) -> dict[str, str]:
        headers = {"anthropic-version": "2023-06-01", **headers}
        if self._drops_stale_thinking:
            betas = filter(None, (headers.get("anthropic-beta"), _BINDING_BETA))
            headers["anthropic-beta"] = ",".join(betas)
        return headers

    def must_stream(self, request: ModelRequest, model: str) -> bool:
        # Anthropic's SDK demands this, because a connection that stays idle that long may be cut.
        limit = self.extra(request).get("max_tokens") or self._limit(request, model)
        return isinstance(limit, int) and limit > self.facts.max_unstreamed_limit

    def _limit(self, request: ModelRequest, model: str) -> int:
        thinks = self.will_reason(self.effort(request, model))
        return request.max_output_tokens or (
            LIMIT_WITH_THINKING if thinks else self.facts.default_limit
        )

    def _thinking(self, effort: str | None, limit: int) -> Json | None:
        thinking = self.claude_thinking(effort, limit)
        if self._drops_stale_thinking and (thinking is None or thinking["type"] == "adaptive"):
            binding = {"prefix_mismatch_behavior": "drop_block"}
            return {**self.adaptive_thinking(), "block_binding": binding}
        return thinking

    def settings(self, request: ModelRequest, model: str, stream: bool) -> Json:
        effort, limit = self.effort(request, model), self._limit(request, model)
        output = self.output(request, stream)
        # The provider moves a top-level marker to the end of the history as that grows.
        cache = self.extra(request).get("cache_control", {"type": "ephemeral"})
        fields: Json = {
            "max_tokens": limit,
            "cache_control": cache,
            "thinking": self._thinking(effort, limit),
        }
        config: Json = {}
        if effort not in (None, "none") and not self.facts.thinking_budget:
            config["effort"] = effort
        if output.schema is not None:
            config["format"] = {"type": "json_schema", "schema": output.schema}
        if blocks := _text_blocks(output.instructions or ""):
            # A marker here lets different conversations share the tools and instructions.
            fields["system"] = [{**blocks[0], "cache_control": cache}] if cache else blocks
        return {**fields, "output_config": config or None}

    def tool(self, tool: ToolSpec, strict: bool) -> Json:
        schema, strict = self.parameters(tool, strict)
        spec: Json = {"name": tool.id, "description": tool.description, "input_schema": schema}
        return {**spec, "strict": True} if strict else spec

    def tool_fields(self, request: ModelRequest, model: str) -> Json:
        request, late = self.split_tools(request)
        fields = super().tool_fields(request, model)
        if fields and self.facts.deferred_tools and request.loaded_tools is not None:
            specs = [_RESERVED_TOOL, *(self.tool(tool, strict=False) for tool in late)]
            fields["tools"] += [{**spec, "defer_loading": True} for spec in specs]
        if fields and request.parallel_tool_calls is not None and request.tool_choice != "none":
            choice = fields["tool_choice"] or {"type": "auto"}
            one_only = not request.parallel_tool_calls
            fields["tool_choice"] = {**choice, "disable_parallel_tool_use": one_only}
        return fields

    def tool_choice(self, choice: str) -> object:
        if choice in ("auto", "none", "required"):
            return {"type": "any" if choice == "required" else choice}
        return {"type": "tool", "name": choice}

    def history(self, request: ModelRequest, fields: Json, entries: list[Entry]) -> list[bytes]:
        for position, tools in self.loaded_tools(request).items():
            result = {
                "type": "tool_result",
                "tool_use_id": self.call_id(request.messages[position].tool_call_id),
                "content": [{"type": "tool_reference", "tool_name": tool.id} for tool in tools],
            }
            entries[position] = _entry("user", [result])
        # Roles must alternate, so neighbouring messages of one role are joined.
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
        attachments = [self.attachment(item, message) for item in message.attachments]
        blocks = _text_blocks(message.text) + attachments
        if message.role == "tool":
            result = {
                "type": "tool_result",
                "tool_use_id": self.call_id(message.tool_call_id),
                "content": blocks if message.attachments else message.text if blocks else "(empty)",
                "is_error": message.is_error,
            }
            blocks = [result]
        return _entry("user", blocks or _text_blocks("(empty)"))

    def text_part(self, text: str) -> Json:
        return {"type": "text", "text": text}

    def text_file_part(self, item: Image | File, text: str) -> Json:
        if not text.strip():
            return super().text_file_part(item, "(empty)")
        return _document(item, {"type": "text", "media_type": "text/plain", "data": text})

    def media_part(self, kind: Kind, item: Image | File) -> Json | None:
        source: Json
        if item.file_id is not None:
            source = {"type": "file", "file_id": item.file_id}
        elif item.url is not None:
            source = {"type": "url", "url": item.url}
        else:
            source = {"type": "base64", "media_type": item.media_type, "data": base64(item)}
        return {"type": "image", "source": source} if kind == "image" else _document(item, source)

    def _assistant(self, message: Message) -> list[Json]:
        own = self.own_parts(message)
        if not own or not has_text(message, text_of(own)):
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
        while blocks and blocks[-1].get("type") in THINKING:  # Thinking may not end a turn.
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
    """Return a block for `text`, or none if it is blank, which the provider would refuse."""
    return [{"type": "text", "text": text}] if text and not text.isspace() else []


def _document(item: Image | File, source: Json) -> Json:
    return {"type": "document", "source": source, **({"title": item.name} if item.name else {})}
