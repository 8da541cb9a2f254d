"""Writing requests for Chat Completions, which many servers accept. No I/O."""

from operator import itemgetter

from .._core.attachments import File, Image
from .._core.messages import Message
from .._core.model import ModelRequest, ToolSpec
from ._chat_reply import ChatReply, call_part, text_parts
from ._codec import (
    Entry,
    address,
    base64,
    call_arguments,
    call_name,
    encode,
    file_name,
    result_text,
    with_schema,
)
from ._dialect import DialectCodec, Kind, attached_by, audio_format
from ._fields import Json, details
from ._reply import PARAGRAPH
from ._text_filters import without_think_block

# The fields of a reply that go back to the server that wrote them.
_ECHOED = ("reasoning", "reasoning_content", "reasoning_details", "extra_content")
# Gemini refuses a call without a signature, but accepts this one for a call by another model.
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class ChatCodec(DialectCodec):
    protocol = "chat"
    path = "/chat/completions"
    reply_type = ChatReply
    optional_fields = (
        "stream_options",
        "cache_control",
        "tools.function.strict",
        "messages.reasoning",
        "messages.reasoning_content",
        "messages.reasoning_details",
    )
    schema_fields = ("response_format", "json_schema")

    def settings(self, request: ModelRequest, model: str, stream: bool) -> Json:
        fields: Json = {
            self.facts.limit_field: request.max_output_tokens,
            "reasoning_effort": self.effort(request, model),
            "parallel_tool_calls": request.parallel_tool_calls if request.tools else None,
        }
        if stream and self.facts.stream_usage_field:
            fields["stream_options"] = {"include_usage": True}
        if self.facts.cache_marker:
            fields["cache_control"] = {"type": "ephemeral"}
        if (output := self.output(request, stream)).schema is not None:
            schema = {"name": "output", "schema": output.schema, "strict": bool(output.strict)}
            fields["response_format"] = {"type": "json_schema", "json_schema": schema}
        return fields

    def history(self, request: ModelRequest, fields: Json, entries: list[Entry]) -> list[bytes]:
        instructions = self.output(request, fields["stream"]).instructions
        is_in_field = "json_schema" in details(fields.get("response_format"))
        if request.output_schema is not None and not is_in_field:
            instructions = with_schema(request)  # `extra_body` may have replaced the field.
        history = [encode({"role": "system", "content": instructions})] if instructions else []
        return history + list(filter(None, map(itemgetter(1), self.alternating(entries))))

    def tool(self, tool: ToolSpec, strict: bool) -> Json:
        parameters, strict = self.parameters(tool, strict)
        description, limit = tool.description, self.facts.max_tool_description
        if limit is not None and len(description) > limit:
            # The schema's own description has no limit, so it takes the whole text.
            whole = PARAGRAPH.join(filter(None, (description, parameters.get("description"))))
            parameters["description"], description = whole, description[:limit]
        function: Json = {"name": tool.id, "description": description, "parameters": parameters}
        return {
            "type": "function",
            "function": {**function, "strict": True} if strict else function,
        }

    def tool_choice(self, choice: str) -> object:
        if choice in ("auto", "none", "required"):
            return choice
        return {"type": "function", "function": {"name": choice}}

    def message(self, message: Message) -> Entry:
        if message.role == "assistant":
            is_empty = not (message.text or message.tool_calls)
            return "assistant", b"" if is_empty else encode(self._assistant(message)), b""
        if message.role == "user":
            return "user", self._user(message.text, message), b""
        call_id = self.call_id(message.tool_call_id)
        result = {"role": "tool", "tool_call_id": call_id, "content": result_text(message)}
        if not message.attachments:
            return "tool", encode(result), b""
        # A tool message holds only text, so its attachments follow in a user message.
        result["content"] = result["content"] or "The result is attached below."
        return "tool", encode(result), self._user(attached_by(call_id), message)

    def _user(self, text: str, message: Message) -> bytes:
        parts = text_parts(text) + [self.attachment(item, message) for item in message.attachments]
        if any(part["type"] != "text" for part in parts):
            return encode({"role": "user", "content": parts})
        # Servers for models that read only text may accept nothing but a string.
        return encode({"role": "user", "content": PARAGRAPH.join(part["text"] for part in parts)})

    def text_part(self, text: str) -> Json:
        return {"type": "text", "text": text}

    def media_part(self, kind: Kind, item: Image | File) -> Json | None:
        facts = self.facts
        if kind == "audio":
            if item.data is None:
                return None
            audio = {"data": base64(item), "format": audio_format(item)}
            is_bare = facts.audio_part == "base64"
            return {"type": "input_audio", "input_audio": audio["data"] if is_bare else audio}
        if item.file_id is not None:
            if facts.file_id_part == "flat":
                return {"type": "file", "file_id": item.file_id}
            return None if kind == "image" else {"type": "file", "file": {"file_id": item.file_id}}
        if kind == "image" or facts.document_part == "image_url":
            return {"type": "image_url", "image_url": {"url": address(item)}}
        if facts.document_part == "document_url":
            return {"type": "document_url", "document_url": address(item)}
        return {"type": "file", "file": {"filename": file_name(item), "file_data": address(item)}}

    def _assistant(self, message: Message) -> Json:
        own, *own_calls = self.own_parts(message) or [{}]
        turn: Json = {"role": "assistant", "content": message.text or None}
        content = own.get("content")
        if isinstance(content, list):  # Its first part is the reasoning.
            turn["content"] = content[:1] + text_parts(message.text)
        elif content and without_think_block(content) == message.text:
            turn["content"] = content
        turn.update({key: own[key] for key in _ECHOED if key in own})
        if not message.tool_calls:
            return turn
        for field, value in self.facts.fields_beside_calls.items():
            turn.setdefault(field, value)
        extras = {number: call.get("extra_content") for number, call in enumerate(own_calls)}
        if self.facts.signed_calls:
            extras[0] = extras.get(0) or own.get("extra_content") or _UNSIGNED
        turn["tool_calls"] = [
            call_part(self.call_id(call.id), call_name(call), call_arguments(call), extras.get(n))
            for n, call in enumerate(message.tool_calls)
        ]
        return turn
