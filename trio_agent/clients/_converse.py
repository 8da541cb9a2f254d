"""Writes requests for Amazon Bedrock's Converse API. No I/O."""

import itertools
import re
from collections.abc import Iterator, Mapping
from operator import itemgetter
from typing import Any, Self
from urllib.parse import quote

import attrs
import msgspec

from .._core.attachments import File, Image
from .._core.jsontext import dumps, valid_json_text
from .._core.messages import Message, ToolCall
from .._core.model import ModelRequest, Sink, ToolSpec
from ._blocking import import_extra
from ._cache import MessageCache
from ._codec import Entry, base64, call_arguments, call_name, encode, encode_each, result_text
from ._converse_reply import ConverseReply, EventStream, is_call, text_of
from ._dialect import (
    EARLIER_LEFT_OUT,
    LIMIT_WITH_THINKING,
    USUAL_TYPES,
    DialectCodec,
    Kind,
    attached_by,
    audio_format,
    guessed_type,
    has_text,
)
from ._endpoint import Endpoint
from ._fields import Json, details, without_nulls
from ._protocol import Framing, is_stream_of
from ._reply import Reply

# Bedrock's name for each media type, where that is not the subtype. From botocore's enums.
_FORMATS = {
    "application/msword": "doc",
    "application/vnd.ms-excel": "xls",
    "application/vnd.openxmlformats-officedocument.wordprocessingml.document": "docx",
    "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet": "xlsx",
    "video/3gpp": "three_gp",
    "video/quicktime": "mov",
    "video/x-flv": "flv",
    "video/x-matroska": "mkv",
    "video/x-ms-wmv": "wmv",
}
# Documents need names that are unique in a request, but messages are encoded one by one. This
# byte, which valid JSON never contains, marks where `history` puts each document's number.
_NUMBER = b"\0"
_CACHE_POINT = {"type": "default"}


class ConverseCodec(DialectCodec):
    protocol = "converse"
    reply_type = ConverseReply
    optional_fields = (
        "toolConfig.tools.toolSpec.strict",
        "messages.content.toolResult.status",
        "additionalModelRequestFields.thinking.display",
    )
    schema_fields = ("outputConfig", "textFormat", "output_config.format")

    def __init__(self, endpoint: Endpoint, extra_body: Mapping[str, Any], strict: bool) -> None:
        super().__init__(endpoint, extra_body, strict)
        self._as_text = MessageCache[Message]()

    def url(self, model: str, stream: bool) -> str:
        if stream:
            import_extra("botocore.eventstream", "bedrock")  # Fail before the reply is paid for.
        action = "converse-stream" if stream else "converse"
        return self.endpoint.url(f"/model/{quote(model, safe='')}/{action}")

    def framing(self, content_type: str, stream: bool) -> Framing | None:
        return EventStream() if is_stream_of("amazon.eventstream", content_type, stream) else None

    def after_refusal(self, refusal: str, request: ModelRequest) -> Self | None:
        if self.facts.cache_marker and re.search(r"cache_?(point|control)", refusal, re.IGNORECASE):
            return self.with_facts(attrs.evolve(self.facts, cache_marker=False))
        if self.facts.sends_reasoning_back and re.search(r"`(redacted_)?thinking` block", refusal):
            # Claude refuses its earlier thinking once anything before it has changed.
            return self.with_facts(attrs.evolve(self.facts, sends_reasoning_back=False))
        return super().after_refusal(refusal, request)

    def body(self, request: ModelRequest, model: str, stream: bool) -> bytes:
        request = self._fitted(request)
        if not request.tools and "toolConfig" not in self.extra(request):
            # Converse refuses calls and results in a request that offers no tools.
            request = attrs.evolve(request, messages=[*map(self._without_calls, request.messages)])
        return super().body(request, model, stream)

    def reply(self, request: ModelRequest, model: str, sink: Sink | None) -> Reply:
        return super().reply(self._fitted(request), model, sink)

    def _without_calls(self, message: Message) -> Message:
        if message.tool_calls or message.role == "tool":
            return self._as_text.get_all((message,), _call_or_result_as_text)[0]
        return message

    def _fitted(self, request: ModelRequest) -> ModelRequest:
        """Express the request's `tool_choice` with what this model supports."""
        choice = request.tool_choice
        if choice == "none" and not self.facts.anthropic_fields:
            request = attrs.evolve(request, tools=(), tool_choice=None)
        elif choice not in (None, "auto", "none") and not self.facts.forced_tool_choice:
            tools = [tool for tool in request.tools if choice in ("required", tool.id)]
            ask = "\n\n".join(filter(None, (request.instructions, "Reply with a call to a tool.")))
            request = attrs.evolve(request, tools=tools, tool_choice=None, instructions=ask)
        return request

    # Settings.

    def common_fields(self, request: ModelRequest, model: str, stream: bool) -> Json:
        return {}

    def settings(self, request: ModelRequest, model: str, stream: bool) -> Json:
        effort, output = self.effort(request, model), self.output(request, stream)
        limit = request.max_output_tokens
        if self.facts.anthropic_fields and limit is None:
            limit = LIMIT_WITH_THINKING if self.will_reason(effort) else None
        config = super().common_fields(request, model, stream)
        config |= {"model": None, "stream": None, "topP": config.pop("top_p", None)}
        if effort and not (self.facts.anthropic_fields or self.facts.effort_fields):
            self.left_out("reasoning_effort", model)
        fields: Json = {
            "inferenceConfig": without_nulls(config | {"maxTokens": limit}) or None,
            "additionalModelRequestFields": self._model_fields(request, effort, limit) or None,
        }
        if output.instructions and output.instructions.strip():
            fields["system"] = [{"text": output.instructions}, *self._cache_point(request)]
        if output.schema is not None:
            structure = {"jsonSchema": {"name": "output", "schema": dumps(output.schema)}}
            fields["outputConfig"] = {"textFormat": {"type": "json_schema", "structure": structure}}
        return fields

    def _model_fields(self, request: ModelRequest, effort: str | None, limit: int | None) -> Json:
        """Return the settings that Converse has no field for, in the model's own spelling."""
        if self.facts.anthropic_fields:
            takes_effort = effort not in (None, "none") and not self.facts.thinking_budget
            return without_nulls(
                {
                    "thinking": self.claude_thinking(effort, limit or LIMIT_WITH_THINKING),
                    "output_config": {"effort": effort} if takes_effort else None,
                    "tool_choice": self._claudes_tool_choice(request),
                }
            )
        if effort is None or self.facts.effort_fields is None:
            return {}
        if effort == "none" and "none" not in self.facts.efforts:
            return {}
        fields: Json = msgspec.json.decode(self.facts.effort_fields % dumps(effort))
        return fields

    def _cache_point(self, request: ModelRequest) -> list[Json]:
        default = _CACHE_POINT if self.facts.cache_marker else None
        point = self.extra(request).get("cachePoint", default)
        return [{"cachePoint": point}] if point else []

    # Tools.

    def tool(self, tool: ToolSpec, strict: bool) -> Json:
        schema, strict = self.parameters(tool, strict)
        spec: Json = {"name": tool.id, "inputSchema": {"json": schema}}
        if tool.description.strip():
            spec["description"] = tool.description
        return {"toolSpec": {**spec, "strict": True} if strict else spec}

    def tool_choice(self, choice: str) -> object:
        if choice in ("auto", "required"):
            return {"any" if choice == "required" else "auto": {}}
        return {"tool": {"name": choice}}

    def _claudes_tool_choice(self, request: ModelRequest) -> Json | None:
        """Return Anthropic's own `tool_choice`, for what Converse's `toolChoice` cannot say."""
        choice = request.tool_choice or "auto"
        if not request.tools or not self.facts.anthropic_fields:
            return None
        if choice == "none":
            return {"type": "none"}
        if request.parallel_tool_calls is not False:
            return None
        kind = {"auto": "auto", "required": "any"}.get(choice)
        fields = {"type": kind} if kind else {"type": "tool", "name": choice}
        return {**fields, "disable_parallel_tool_use": True}

    def tool_fields(self, request: ModelRequest, model: str) -> Json:
        if not request.tools:
            return {}
        if request.parallel_tool_calls is False and not self.facts.anthropic_fields:
            self.left_out("parallel_tool_calls", model)
        config: Json = {"tools": self.encoded_tools(request, model)}
        if request.tool_choice and not self._claudes_tool_choice(request):
            config["toolChoice"] = self.tool_choice(request.tool_choice)
        return {"toolConfig": config}

    # History.

    def history(self, request: ModelRequest, fields: Json, entries: list[Entry]) -> list[bytes]:
        fields.pop("cachePoint", None)  # It is our own option, and no field of Converse's.
        turns = self._alternating_turns(list(filter(itemgetter(1), entries)))
        # Claude refuses a cache point straight after a document.
        if turns and _NUMBER not in turns[-1][1][-1] and (point := self._cache_point(request)):
            turns[-1][1].append(encode_each(point))
        numbers = itertools.count(1)
        return [
            _numbered(b'{"role":"%b","content":[%b]}' % (role, b",".join(blocks)), numbers)
            for role, blocks in turns
        ]

    def _alternating_turns(self, entries: list[Entry]) -> list[tuple[bytes, list[bytes]]]:
        """Join neighbouring messages of one side. The user must speak first."""
        turns: list[tuple[bytes, list[bytes]]] = []
        has_results = False
        for role, data, _ in entries:
            side = b"assistant" if role == "assistant" else b"user"
            if side == b"assistant" and not turns:
                turns.append((b"user", [encode({"text": EARLIER_LEFT_OUT})]))
            # No model takes a document beside a tool's result, and some take nothing there.
            fits = self.facts.user_after_tool_result and _NUMBER not in data
            if role == "user" and has_results and not fits:
                turns.append((b"assistant", [encode({"text": "OK"})]))
            if not turns or turns[-1][0] != side:
                turns.append((side, []))
                has_results = False
            turns[-1][1].append(data)
            has_results |= role == "tool"
        return turns

    def message(self, message: Message) -> Entry:
        if message.role == "assistant":
            return "assistant", encode_each(self._assistant(message)), b""
        if message.role == "tool":
            return self._result(message)
        attachments = [self.attachment(item, message) for item in message.attachments]
        # A document must have a text beside it.
        filler = "See the attachment." if attachments else "(empty)"
        text = message.text if message.text.strip() else filler
        return "user", encode_each([{"text": text}, *attachments]), b""

    def _result(self, message: Message) -> Entry:
        call_id = self.call_id(message.tool_call_id)
        text = message.text if self.facts.result_status else result_text(message)
        filler = "The result is attached." if message.attachments else "(empty)"
        content: list[Json] = [{"text": text if text.strip() else filler}]
        later: list[Json] = []
        for item in message.attachments:
            block = self.attachment(item, message)
            fits = re.fullmatch(self.facts.result_attachment_types, item.media_type or "")
            (content if "text" in block or fits else later).append(block)
        result: Json = {"toolUseId": call_id, "content": content}
        if self.facts.result_status:
            result["status"] = "error" if message.is_error else "success"
        if later:
            later.insert(0, {"text": attached_by(call_id)})
        return "tool", encode({"toolResult": result}), encode_each(later)

    def text_part(self, text: str) -> Json:
        return {"text": text}

    def media_part(self, kind: Kind, item: Image | File) -> Json | None:
        address = item.url or item.file_id or ""
        source: Json
        if item.data:
            source = {"bytes": base64(item)}
        elif address.startswith("s3://"):
            source = {"s3Location": {"uri": address}}
        else:
            return None
        media_type = item.media_type or guessed_type(address) or USUAL_TYPES[kind]
        block = {"format": _FORMATS.get(media_type, media_type.partition("/")[2]), "source": source}
        if kind == "audio":
            block["format"] = audio_format(attrs.evolve(item, media_type=media_type))
        if kind != "document" or media_type.startswith("video/"):
            return {"video" if kind == "document" else kind: block}
        # A name may hold only letters, digits, hyphens, brackets and single spaces.
        words = re.findall(r"[A-Za-z0-9()\[\]-]+", item.name or "")
        name = " ".join(words)[:150].strip() or "Document"
        return {"document": {**block, "name": msgspec.Raw(b'"%b (%b)"' % (name.encode(), _NUMBER))}}

    def _assistant(self, message: Message) -> list[Json]:
        own = self.own_parts(message)
        if not own or not has_text(message, text_of(own)):
            own = [*(block for block in own if "reasoningContent" in block), {"text": message.text}]
        calls = iter(message.tool_calls)
        blocks = []
        for block in own:
            if is_call(block):
                blocks += [self._call(call) for call in itertools.islice(calls, 1)]
            elif "reasoningContent" in block:
                blocks += [block] if self.facts.sends_reasoning_back and _is_signed(block) else []
            elif (text := text_of([block])).strip():
                # Hosted calls are left out, since Converse would demand their tools' definitions.
                blocks.append({"text": text})
        blocks += map(self._call, calls)
        while blocks and "reasoningContent" in blocks[-1]:  # Reasoning may not end a turn.
            blocks.pop()
        return blocks

    def _call(self, call: ToolCall) -> Json:
        arguments = msgspec.Raw(valid_json_text(call_arguments(call)))
        use = {"toolUseId": self.call_id(call.id), "name": call_name(call), "input": arguments}
        return {"toolUse": use}


def _call_or_result_as_text(message: Message) -> Message:
    if message.role == "tool":
        text = f"[Result of tool call {message.tool_call_id}]\n{result_text(message)}"
        return Message("user", text, attachments=message.attachments)
    calls = (f"[Tool call {call.id}: {call.name}({call.arguments})]" for call in message.tool_calls)
    return Message("assistant", "\n".join(filter(None, (message.text, *calls))))


def _is_signed(block: Json) -> bool:
    reasoning = details(block["reasoningContent"])
    return "redactedContent" in reasoning or "signature" in details(reasoning.get("reasoningText"))


def _numbered(turn: bytes, numbers: Iterator[int]) -> bytes:
    if _NUMBER not in turn:
        return turn
    *pieces, last = turn.split(_NUMBER)
    return b"".join([*(b"%b%d" % (piece, next(numbers)) for piece in pieces), last])
