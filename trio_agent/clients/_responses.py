"""Writing requests for OpenAI's Responses API. Each one carries the whole history. No I/O."""

from .._core.attachments import File, Image
from .._core.messages import Message, ToolCall
from .._core.model import ModelRequest, ToolSpec
from ._codec import (
    Entry,
    address,
    base64,
    call_arguments,
    call_name,
    encode,
    encode_each,
    file_name,
    result_text,
)
from ._dialect import DialectCodec, Kind, attached_by, audio_format, has_text
from ._fields import Json
from ._responses_reply import ResponsesReply, text_of


class ResponsesCodec(DialectCodec):
    protocol = "responses"
    path = "/responses"
    reply_type = ResponsesReply
    optional_fields = ("include", "store", "reasoning.summary", "tools.strict")
    schema_fields = ("text.format", "json_schema")
    history_field = "input"

    def settings(self, request: ModelRequest, model: str, stream: bool) -> Json:
        facts, output = self.facts, self.output(request, stream)
        fields: Json = {
            "instructions": None if facts.instructions_as_message else output.instructions or None,
            "max_output_tokens": request.max_output_tokens,
            "parallel_tool_calls": request.parallel_tool_calls,
        }
        if facts.storage_fields:
            fields["store"] = False
            fields["include"] = ["reasoning.encrypted_content"] if facts.reasons else None
        effort = self.effort(request, model)
        reasoning = {"effort": effort} if effort else {}
        wants_summary = facts.summaries == "always" or (effort and facts.summaries == "with_effort")
        if wants_summary and effort != "none":
            reasoning["summary"] = "auto"
        fields["reasoning"] = reasoning or None
        if output.schema is not None:
            schema = {"name": "output", "schema": output.schema, "strict": bool(output.strict)}
            fields["text"] = {"format": {"type": "json_schema", **schema}}
        return fields

    def history(self, request: ModelRequest, fields: Json, entries: list[Entry]) -> list[bytes]:
        self._add_loaded_tools(request, entries)
        history = super().history(request, fields, self.alternating(entries))
        if self.facts.instructions_as_message and (
            instructions := self.output(request, fields["stream"]).instructions
        ):
            history.insert(
                0, encode({"type": "message", "role": "system", "content": instructions})
            )
        return history

    def _add_loaded_tools(self, request: ModelRequest, entries: list[Entry]) -> None:
        """Declare each such tool once, after the results of the turn that first found it."""
        declared: set[str] = set()
        strict = self.strict and self.facts.strict_tools
        for position, tools in self.loaded_tools(request).items():
            specs = [self.tool(tool, strict) for tool in tools if tool.id not in declared]
            declared.update(tool.id for tool in tools)
            while position + 1 < len(entries) and entries[position + 1][0] == "tool":
                position += 1
            if specs:
                item = encode({"type": "additional_tools", "role": "developer", "tools": specs})
                role, data, later = entries[position]
                entries[position] = role, b"%b,%b" % (data, item), later

    def tool_fields(self, request: ModelRequest, model: str) -> Json:
        return super().tool_fields(self.split_tools(request)[0], model)

    def tool(self, tool: ToolSpec, strict: bool) -> Json:
        parameters, strict = self.parameters(tool, strict)
        return {
            "type": "function",
            "name": tool.id,
            "description": tool.description,
            "parameters": parameters,
            "strict": strict,
        }

    def tool_choice(self, choice: str) -> object:
        if choice in ("auto", "none", "required"):
            return choice
        return {"type": "function", "name": choice}

    def message(self, message: Message) -> Entry:
        if message.role == "assistant":
            return "assistant", encode_each(self._assistant(message)), b""
        if message.role == "user":
            return "user", self._user(message.text, message), b""
        call_id, text = self.call_id(message.tool_call_id), result_text(message)
        result: Json = {"type": "function_call_output", "call_id": call_id, "output": text}
        later = b""
        if self.facts.attachments_in_results:
            result["output"] = self._content(text, message)
        elif message.attachments:
            later = self._user(attached_by(call_id), message)
        return "tool", encode(result), later

    def _user(self, text: str, message: Message) -> bytes:
        return encode({"type": "message", "role": "user", "content": self._content(text, message)})

    def _content(self, text: str, message: Message) -> str | list[Json]:
        if not message.attachments:
            return text
        parts = [self.attachment(item, message) for item in message.attachments]
        return [self.text_part(text), *parts] if text else parts

    def text_part(self, text: str) -> Json:
        return {"type": "input_text", "text": text}

    def media_part(self, kind: Kind, item: Image | File) -> Json | None:
        if kind == "image":
            source = {"file_id": item.file_id} if item.file_id else {"image_url": address(item)}
            return {"type": "input_image", **source, "detail": "auto"}
        if kind == "audio":
            return self._audio(item)
        if item.data is not None:
            return {"type": "input_file", "filename": file_name(item), "file_data": address(item)}
        source = {"file_id": item.file_id} if item.file_id else {"file_url": address(item)}
        return {"type": "input_file", **source}

    def _audio(self, item: Image | File) -> Json | None:
        if self.facts.audio_part == "url" and item.url is None:  # Only a data URL is accepted.
            source = {"file_id": item.file_id} if item.file_id else {"audio_url": address(item)}
            return {"type": "input_audio", **source}
        audio = {"data": base64(item), "format": audio_format(item)}
        return None if item.data is None else {"type": "input_audio", "input_audio": audio}

    def _assistant(self, message: Message) -> list[Json]:
        own = self.own_parts(message)
        if not own or not has_text(message, text_of(own)):
            plain = {"type": "message", "role": "assistant", "content": message.text}
            own = [plain] if message.text else []
            places = set()
        else:
            positions = message.native.positions if message.native else {}
            places = {place for key, place in positions.items() if key.startswith("call:")}
        calls = iter(message.tool_calls)
        items = []
        for place, item in enumerate(own):
            kind = item.get("type")
            if kind == "function_call":
                # Any other is a call that a gateway ran or skipped, which has no result here.
                if place in places and (call := next(calls, None)):
                    items.append({**item, **self._call(call)})
            # Reasoning with only a summary was built from deltas, and the provider never sent it.
            elif kind != "function_call_output" and item.keys() != {"type", "summary"}:
                items.append(item)
        items += map(self._call, calls)
        while (
            not self.facts.reasoning_may_end_turn and items and items[-1].get("type") == "reasoning"
        ):
            items.pop()
        return items

    def _call(self, call: ToolCall) -> Json:
        return {
            "type": "function_call",
            "call_id": self.call_id(call.id),
            "name": call_name(call),
            "arguments": call_arguments(call),
        }
