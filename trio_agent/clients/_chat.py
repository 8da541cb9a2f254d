"""OpenAI's Chat Completions, and the many servers that follow it. No I/O."""

import re
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Literal

import attrs
import msgspec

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
    file_name,
    file_text,
    result_text,
    unsendable,
    with_schema,
)
from ._failures import reported
from ._fields import Json, details, label, malformed, parse, string, table, tables
from ._reply import CUT_SHORT, Content, Reply, arguments_text, openai_usage, tool_call
from ._strict import OPENAI, is_strict

_FINISH_REASONS = {
    "model_length": "length",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "repetition": "length",  # vLLM stops a model that loops.
    "sensitive": "content_filter",
}
_FAILED = (
    "error",
    "abort",
    "network_error",
    "insufficient_system_resource",
    "function_call_filter",
)
# OpenAI's reasoning models refuse `max_tokens`, at whatever address they are served.
_REASONERS = re.compile(r"o\d|gpt-[5-9]")
_ECHOED = ("reasoning_content", "reasoning_details", "extra_content")
# Gemini refuses a call without a signature, and takes this for one that it did not make.
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}


# Nearly every event of a stream is a piece of text and nothing else. These types match just those:
# each other field that `ChatReply` looks at must be null or missing.
class _TextDelta(msgspec.Struct, gc=False):
    content: str
    reasoning: None = None
    reasoning_content: None = None
    reasoning_details: tuple[()] | None = None
    refusal: None = None
    extra_content: None = None
    tool_calls: None = None


class _TextChoice(msgspec.Struct, gc=False):
    delta: _TextDelta
    index: Literal[0] = 0
    finish_reason: None = None
    error: None = None


class _TextEvent(msgspec.Struct, gc=False):
    choices: tuple[_TextChoice]
    object: Literal["chat.completion.chunk"] | None = None
    usage: None = None
    x_groq: None = None
    error: None = None


_read_text_event = msgspec.json.Decoder(_TextEvent).decode


@attrs.define
class _Call:
    id: str = ""
    name: str = ""
    arguments: list[str] = attrs.Factory(list)
    extra_content: object = None

    def build(self, number: int) -> ToolCall:
        return tool_call(number, self.id, self.name, "".join(self.arguments))


class ChatReply(Reply):
    def __init__(
        self,
        sink: Sink | None,
        on_call: Callable[[ToolCall], None] | None,
        on_arguments: Callable[[str, str, str], None] | None = None,
    ) -> None:
        super().__init__(sink, on_call, on_arguments)
        self._answered = False
        self._refused = False
        self._calls: list[_Call] = []
        self._by_index: dict[object, _Call] = {}
        self._reasoning_field: str | None = None
        self._details: list[tuple[Json, list[str]]] = []
        self._extra_content: object = None

    def read_body(self, body: Json) -> None:
        self._read(body, "message")
        self.complete = True

    def read_event(self, name: bytes, data: bytes) -> bool:
        if self.said and not (name or self.complete):  # The first text's event gave the ids.
            try:
                text = _read_text_event(data).choices[0].delta.content
            except (msgspec.DecodeError, UnicodeError, RecursionError):
                pass
            else:
                self.say(text)
                return bool(text)
        if data == b"[DONE]":
            self.complete = True
            return True
        if name == b"ping" or self.complete:
            return False
        chunk = parse(data)
        if name == b"error":
            raise reported(chunk)
        return self._read(chunk, "delta")

    def read_end(self) -> None:
        self.complete |= self.finish_reason is not None  # Some servers never send [DONE].

    def _read(self, body: Json, field: str) -> bool:
        if body.get("error") or body.get("object") == "error":
            raise reported(body)
        if not (self.id and self.model):
            self.identify(body)
        usage = body.get("usage") or ("x_groq" in body and details(body["x_groq"]).get("usage"))
        if usage:
            self.usage = openai_usage(details(usage), "prompt", "completion")
        progress = False
        for choice in tables(body.get("choices")):
            if choice.get("index") and field == "delta":
                continue
            if choice.get("error"):
                raise reported({"error": choice["error"]})
            if (message := choice.get(field)) is not None:
                self._answered = True
                progress = self._read_message(table(message), field == "message")
            if reason := choice.get("finish_reason"):
                self._end(string(reason))
            break
        return progress

    def _end(self, reason: str) -> None:
        kind = reason.partition(":")[0]  # Gemini adds its own word for the cause.
        if kind in _FAILED:
            raise reported({"message": f"the model stopped with finish_reason {reason!r}"})
        if self.finish_reason not in CUT_SHORT:
            self.finish_reason = _FINISH_REASONS.get(kind, kind)
        if self.finish_reason not in CUT_SHORT:
            self.announce(self._unannounced())

    def _read_message(self, message: Json, whole: bool) -> bool:
        content = message.get("content")
        progress = bool(content)
        if len(message) > 1 or content is None:
            progress |= self._read_extras(message, whole)
        if type(content) is not list:
            self.say(string(content))
            return progress
        for part in tables(content):
            if part.get("type") == "thinking":
                self._reasoning_field = "content"
                inner = part.get("thinking")
                for piece in tables(inner) if type(inner) is list else [{"text": inner}]:
                    self.think(string(piece.get("text")))
            elif part.get("type") == "text":
                self.say(string(part.get("text")))
        return progress

    def _read_extras(self, message: Json, whole: bool) -> bool:
        reasoning = message.get("reasoning_content")
        if reasoning is not None:
            self._reasoning_field = "reasoning_content"
        reasoning = label(reasoning) or label(message.get("reasoning")) or ""
        self.think(reasoning)
        reasoning_details = tables(message.get("reasoning_details"))
        for detail in reasoning_details:
            text = self._add_detail(detail, whole)
            if not reasoning:
                self.think(text)
        if refusal := string(message.get("refusal")):
            self._refused = True
            self.say(refusal)
        self._extra_content = message.get("extra_content") or self._extra_content
        calls = tables(message.get("tool_calls"))
        for call in calls:
            self._add_call(call, whole)
        return bool(reasoning or reasoning_details or refusal or calls)

    def _add_detail(self, detail: Json, whole: bool) -> str:
        """Join the fragments of a `reasoning_details` entry: its signature covers all its text."""
        text = string(detail.get(_detail_field(detail)))
        if self._details and not whole and detail.get("type") != "reasoning.encrypted":
            last, pieces = self._details[-1]
            same = all(last.get(key) == detail.get(key) for key in ("type", "index"))
            if same and not (text and last.get("signature")):
                last.update({key: value for key, value in detail.items() if value})
                pieces.append(text)
                return text
        self._details.append((dict(detail), [text]))
        return text

    def _add_call(self, delta: Json, whole: bool) -> None:
        function = table(delta.get("function"))
        call_id, name = string(delta.get("id")), string(function.get("name"))
        index = delta.get("index")
        index = index if type(index) is int else None
        call = None if whole else self._by_index.get(index)
        arguments = arguments_text(function.get("arguments"))
        if call is not None and call.name and (name or not arguments):
            # Some servers give every call the same index, and some of those give no ids.
            opens = arguments.startswith("{") and call.arguments and call.arguments[-1][-1] == "}"
            if (call_id != call.id) if call_id and call.id else opens:
                call = None
        if call is None:
            if not whole:
                self.announce(self._unannounced())
            call = self._by_index[index] = self._by_index[None] = _Call()
            self._calls.append(call)
        call.id = call.id or call_id
        call.name = call.name or name
        call.extra_content = delta.get("extra_content") or call.extra_content
        if arguments:
            call.arguments.append(arguments)

    def _unannounced(self) -> Iterator[ToolCall]:
        for number in range(len(self.announced), len(self._calls)):
            call = self._calls[number]
            if not "".join(call.arguments).strip():  # Calls may interleave: more may be coming.
                return
            yield call.build(number)

    def content(self) -> Content:
        if not self._answered and self.finish_reason not in CUT_SHORT:
            raise malformed("it holds no message")
        if self._refused:
            self.finish_reason = "refusal"
        text, reasoning = "".join(self.said), "".join(self.thought)
        message: Json = {"role": "assistant", "content": text or None}
        if self._reasoning_field == "content":
            thinking = {"type": "thinking", "thinking": [{"type": "text", "text": reasoning}]}
            message["content"] = [thinking, *_text_parts(text)]
        elif self._reasoning_field or reasoning:
            message[self._reasoning_field or "reasoning"] = reasoning
        if self._details:
            message["reasoning_details"] = [
                {**detail, _detail_field(detail): "".join(pieces)} if any(pieces) else detail
                for detail, pieces in self._details
            ]
        if self._extra_content:
            message["extra_content"] = self._extra_content
        positions = {"message": 0, "reasoning": 0} if reasoning or self._details else {"message": 0}
        calls, parts = [], [message]
        for number, draft in enumerate(self._calls):
            calls.append(call := draft.build(number))
            positions[f"call:{number}"] = len(parts)
            parts.append(_call_part(call.id, call.name, call.arguments, draft.extra_content))
        return Content(text, reasoning, calls, parts, positions)


def _detail_field(detail: Json) -> str:
    return "summary" if detail.get("type") == "reasoning.summary" else "text"


def _text_parts(text: str) -> list[Json]:
    return [{"type": "text", "text": text}] if text else []


def _call_part(call_id: str, name: str, arguments: str, extra_content: object) -> Json:
    part = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return {**part, "extra_content": extra_content} if extra_content else part


class ChatCodec(JsonCodec):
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
        provider = self.provider
        limit_field = "max_completion_tokens" if _REASONERS.match(model) else provider.limit_field
        fields: Json = {
            limit_field: request.max_output_tokens,
            "reasoning_effort": request.reasoning_effort,
        }
        if stream and provider.name != "mistral":  # It always reports usage, and refuses this.
            fields["stream_options"] = {"include_usage": True}
        if provider.name == "openrouter" and model.startswith("anthropic/"):
            fields["cache_control"] = {"type": "ephemeral"}
        if (schema := request.output_schema) is not None and self._takes_schema(
            request, model, stream
        ):
            strict = self.enforces_schemas(model) and is_strict(schema, OPENAI)
            fields["response_format"] = {
                "type": "json_schema",
                "json_schema": {"name": "output", "schema": schema, "strict": strict},
            }
        return fields

    def _takes_schema(self, request: ModelRequest, model: str, stream: bool) -> bool:
        return (
            (request.output_schema or {}).get("type") == "object"
            and (self.provider.schema_with_tools or not request.tools)
            and not (stream and self.provider.name == "groq")
            and re.match(self.provider.schema_models, model) is not None
        )

    def history(self, request: ModelRequest, fields: Json, entries: list[Entry]) -> list[bytes]:
        instructions = request.instructions
        given = "json_schema" in details(fields.get("response_format"))
        if request.output_schema is not None and not given:
            instructions = with_schema(request)
        history = [encode({"role": "system", "content": instructions})] if instructions else []
        if self.provider.name != "mistral":
            return history + super().history(request, fields, entries)
        previous = None
        for role, data, _ in filter(itemgetter(1), entries):
            if (previous, role) == ("tool", "user"):  # Mistral refuses that order.
                history.append(b'{"role":"assistant","content":"OK"}')
            history.append(data)
            previous = role
        return history

    def tool(self, tool: ToolSpec, strict: bool) -> Json:
        function: Json = {
            "name": tool.id,
            "description": tool.description,
            "parameters": tool.parameters,
        }
        if strict and is_strict(tool.parameters, OPENAI):
            function["strict"] = True
        return {"type": "function", "function": function}

    def tool_choice(self, choice: str) -> object:
        if choice in ("auto", "none", "required"):
            return choice
        return {"type": "function", "function": {"name": choice}}

    def message(self, message: Message) -> Entry:
        if message.role == "assistant":
            said = message.text or message.tool_calls
            return "assistant", encode(self._assistant(message)) if said else b"", b""
        if message.role == "user":
            return "user", self._user(message.text, message), b""
        call_id = self.call_id(message.tool_call_id)
        result = {"role": "tool", "tool_call_id": call_id, "content": result_text(message)}
        if not message.attachments:
            return "tool", encode(result), b""
        # A tool message holds only text, so its attachments follow as the user's.
        result["content"] = result["content"] or "The result is attached below."
        return "tool", encode(result), self._user(f"Attached by tool call {call_id}:", message)

    def _user(self, text: str, message: Message) -> bytes:
        parts = [self._attachment(item, message) for item in message.attachments]
        content = _text_parts(text) + parts if parts else text
        return encode({"role": "user", "content": content})

    def _attachment(self, item: Image | File, message: Message) -> Json:
        if isinstance(item, Image):
            return {"type": "image_url", "image_url": {"url": address(item)}}
        if (text := file_text(item)) is not None:
            return {"type": "text", "text": f"{file_name(item)}:\n{text}"}
        if self.provider.name == "mistral":
            return {"type": "document_url", "document_url": address(item)}
        if item.url is None or self.provider.file_urls:
            file = {"filename": file_name(item), "file_data": address(item)}
            return {"type": "file", "file": file}
        if message.role == "tool":  # An error here would leave a run that can never go on.
            return {"type": "text", "text": f"A file that could not be loaded for you: {item.url}"}
        raise unsendable(
            f"{self.provider.name} takes no file by URL on Chat Completions. "
            "Pass the file's bytes, or use protocol='responses'"
        )

    def _assistant(self, message: Message) -> Json:
        own, *own_calls = self.own_parts(message) or [{}]
        turn: Json = {"role": "assistant", "content": message.text or None}
        if isinstance(own.get("content"), list):
            turn["content"] = own["content"][:1] + _text_parts(message.text)
        turn.update({key: own[key] for key in _ECHOED if key in own})
        if not message.tool_calls:
            return turn
        extras = {number: call.get("extra_content") for number, call in enumerate(own_calls)}
        if self.provider.name == "gemini":
            extras[0] = extras.get(0) or own.get("extra_content") or _UNSIGNED
        elif self.provider.name == "deepseek":
            turn.setdefault("reasoning_content", "")
        turn["tool_calls"] = [
            _call_part(self.call_id(call.id), call_name(call), call_arguments(call), extras.get(n))
            for n, call in enumerate(message.tool_calls)
        ]
        return turn
