"""Writes requests for Gemini's generateContent API, on Google AI and Vertex AI. No I/O."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from operator import itemgetter
from urllib.parse import quote

import msgspec

from .._core.attachments import File, Image
from .._core.jsontext import encode, loads, valid_json_text
from .._core.messages import Message, ToolCall
from .._core.model import ModelRequest, ToolSpec
from ._codec import Entry, base64, call_arguments, call_name, encode_each, unsendable, with_schema
from ._dialect import (
    EARLIER_LEFT_OUT,
    USUAL_TYPES,
    DialectCodec,
    Kind,
    Output,
    attached_by,
    guessed_type,
    has_text,
)
from ._fields import Json, details, malformed, without_nulls
from ._gemini_reply import NAME_PREFIX, GeminiReply, text_of
from ._gemini_schema import gemini_schema
from ._protocol import Framing
from ._schemas import normalized

# Gemini 3 refuses a call with no signature. Google documents this one for calls from elsewhere:
# it is "skip_thought_signature_validator" in base64.
_FOREIGN_SIGNATURE = "c2tpcF90aG91Z2h0X3NpZ25hdHVyZV92YWxpZGF0b3I="
# For Gemini 2.5, which takes a number of tokens. Every model accepts all of these but zero.
_BUDGETS = {"none": 0, "minimal": 512, "low": 2048, "medium": 8192, "high": 24_576}


def model_path(model: str, default_publisher: str | None) -> str:
    """Return a model's resource path. Only Vertex AI has publishers."""
    if any(step in ("", ".", "..") for step in model.split("/")):
        raise unsendable(f"{model!r} is not a model's name")
    name = quote(model, safe="/@")
    if name.startswith(("publishers/", "endpoints/", "tunedModels/")):
        return f"/{name}"
    publisher, _, name = name.removeprefix("models/").rpartition("/")
    publisher = publisher or default_publisher or ""
    return f"/publishers/{publisher}/models/{name}" if publisher else f"/models/{name}"


def with_access_token(headers: dict[str, str]) -> dict[str, str]:
    """If `api_key` is an OAuth access token and not an API key, send it as a bearer token."""
    if headers.get("x-goog-api-key", "").startswith("ya29."):
        headers = dict(headers)
        headers.setdefault("authorization", f"Bearer {headers.pop('x-goog-api-key')}")
    return headers


class _JsonArray:
    """Reads a JSON reply to a request for a stream. Without `alt=sse`, Gemini sends an array."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []

    def feed(self, chunk: bytes) -> tuple[()]:
        self._chunks.append(chunk)
        return ()

    def close(self) -> list[tuple[bytes, bytes]]:
        try:
            value = loads(b"".join(self._chunks))
        except ValueError:
            raise malformed("it is not JSON") from None
        return [(b"", encode(each)) for each in (value if isinstance(value, list) else [value])]


class GeminiCodec(DialectCodec):
    protocol = "gemini"
    key_header = "x-goog-api-key"
    reply_type = GeminiReply
    history_field = "contents"
    optional_fields = (
        "generationConfig.thinkingConfig.includeThoughts",
        "toolConfig.includeServerSideToolInvocations",
        "contents.parts.functionCall.id",
        "contents.parts.functionResponse.id",
    )
    schema_fields = ("responseJsonSchema", "response mime type", "JSON mode", "too many states")

    def url(self, model: str, stream: bool) -> str:
        path = model_path(model, "google" if self.provider.cloud else None)
        if stream:
            return self.endpoint.url(f"{path}:streamGenerateContent", "alt=sse")
        return self.endpoint.url(f"{path}:generateContent")

    def headers(self, headers: dict[str, str]) -> dict[str, str]:
        return with_access_token(headers)

    def framing(self, content_type: str, stream: bool) -> Framing | None:
        return super().framing(content_type, stream) or (_JsonArray() if stream else None)

    # Settings.

    def common_fields(self, request: ModelRequest, model: str, stream: bool) -> Json:
        return {}

    def settings(self, request: ModelRequest, model: str, stream: bool) -> Json:
        config = super().common_fields(request, model, stream)
        output = self.output(request, stream)
        config |= {
            "model": None,
            "stream": None,
            "topP": config.pop("top_p", None),
            "maxOutputTokens": request.max_output_tokens,
            "thinkingConfig": self._thinking(self.effort(request, model)) or None,
        }
        if output.schema is not None:
            config |= {"responseMimeType": "application/json", "responseJsonSchema": output.schema}
        fields: Json = {"generationConfig": without_nulls(config) or None}
        if output.instructions:
            fields["systemInstruction"] = {"parts": [{"text": output.instructions}]}
        for part in self.own_parts(request.messages[-1]) if request.messages else ():
            if "continuationToken" in part:  # See `GeminiReply.resume`.
                fields |= part
        return fields

    def _thinking(self, effort: str | None) -> Json:
        thinking: Json = {"includeThoughts": True} if self.will_reason(effort) else {}
        if effort and self.facts.thinking_budget:
            thinking["thinkingBudget"] = _BUDGETS.get(effort, _BUDGETS["high"])
        elif effort:
            thinking["thinkingLevel"] = effort.upper()
        return thinking

    def output(self, request: ModelRequest, stream: bool) -> Output:
        if request.output_schema is None:
            return Output(request.instructions)
        has_tools = request.tools or self.extra(request).get("tools")
        # Gemini refuses JSON output together with a forced call.
        can_combine = self.facts.output_schema_with_tools and not _forces_a_call(request)
        if self.strict and self.facts.output_schema and (can_combine or not has_tools):
            return Output(request.instructions, gemini_schema(normalized(request.output_schema)))
        return Output(with_schema(request))

    # Tools.

    def tool(self, tool: ToolSpec, strict: bool) -> Json:
        return {
            "name": _tool_name(tool.id),
            "description": tool.description,
            "parametersJsonSchema": gemini_schema(self.parameters(tool, strict=False)[0]),
        }

    def tool_choice(self, choice: str) -> object:
        if choice in ("auto", "none", "required"):
            return {"mode": "ANY" if choice == "required" else choice.upper()}
        return {"mode": "ANY", "allowedFunctionNames": [_tool_name(choice)]}

    def tool_fields(self, request: ModelRequest, model: str) -> Json:
        if not request.tools:
            return {}
        if request.parallel_tool_calls is False:
            self.left_out("parallel_tool_calls", model)
        config: Json = {}
        if request.tool_choice:
            config["functionCallingConfig"] = self.tool_choice(request.tool_choice)
        if self.facts.hosted_call_parts and self.extra(request).get("tools"):
            config["includeServerSideToolInvocations"] = True
        declarations = self.encoded_tools(request, model)
        return {"tools": [{"functionDeclarations": declarations}], "toolConfig": config or None}

    # History.

    def entries(self, messages: Sequence[Message]) -> list[Entry]:
        # A result must repeat its tool's name, which only the call has.
        return self._messages.get_all(messages, partial(self._entry, _ToolNames(messages)))

    def message(self, message: Message) -> Entry:
        if message.role == "assistant":
            return "model", encode_each(self._model_parts(message)), b""
        parts = [{"text": message.text}] if message.text else []
        parts += [self.attachment(item, message) for item in message.attachments]
        return "user", encode_each(parts or [{"text": "(empty)"}]), b""

    def _entry(self, names: "_ToolNames", message: Message) -> Entry:
        if message.role != "tool":
            return self.message(message)
        result: Json = {
            "id": self.call_id(message.tool_call_id),
            "name": names.of(message.tool_call_id),
            # Always text: Gemini reads a "$ref" key in an object as a reference to a part.
            "response": {"error" if message.is_error else "output": message.text},
        }
        later: list[Json] = []
        for part in (self.attachment(item, message) for item in message.attachments):
            media_type = part.get("inlineData", {}).get("mimeType", "")
            fits = media_type and re.fullmatch(self.facts.result_attachment_types, media_type)
            (result.setdefault("parts", []) if fits else later).append(part)
        if later:
            later.insert(0, {"text": attached_by(result["id"])})
        return "tool", encode_each([{"functionResponse": result}]), encode_each(later)

    def history(self, request: ModelRequest, fields: Json, entries: list[Entry]) -> list[bytes]:
        entries = list(filter(itemgetter(1), entries))
        if self.facts.instructions_as_message and "systemInstruction" in fields:
            entries.insert(0, ("user", encode_each(fields.pop("systemInstruction")["parts"]), b""))
        if entries and entries[0][0] == "model":  # A call must follow a turn of the user's.
            entries.insert(0, self.message(Message("user", EARLIER_LEFT_OUT)))
        # All of a turn's results go in one content, which must hold nothing else.
        return [
            b'{"role":"%b","parts":[%b]}'
            % (b"model" if role == "model" else b"user", b",".join(map(itemgetter(1), group)))
            for role, group in groupby(entries, itemgetter(0))
        ]

    def text_part(self, text: str) -> Json:
        return {"text": text}

    def media_part(self, kind: Kind, item: Image | File) -> Json | None:
        if item.data is not None:
            return {"inlineData": {"mimeType": item.media_type, "data": base64(item)}}
        uri = item.url or item.file_id or ""
        if item.file_id and "://" not in uri:
            files = "https://generativelanguage.googleapis.com/v1beta/files/"
            uri = files + uri.removeprefix("files/")
        media_type = item.media_type or guessed_type(item.name or uri)
        if media_type is None and self.provider.cloud:  # Only Vertex AI demands one.
            media_type = USUAL_TYPES[kind]
        return {"fileData": {"fileUri": uri, **({"mimeType": media_type} if media_type else {})}}

    def _model_parts(self, message: Message) -> list[Json]:
        own = [part for part in self.own_parts(message) if "continuationToken" not in part]
        if not own or not has_text(message, text_of(own)):
            # The text was rewritten, or came from elsewhere. Signed calls stay as they are.
            signed_calls = [part for part in own if "functionCall" in part]
            own = [{"text": message.text}, *signed_calls] if message.text else signed_calls
        calls = iter(message.tool_calls)
        parts = []
        for part in own:
            if "functionCall" not in part:
                parts.append(part)
            elif call := next(calls, None):
                parts.append({**part, **self._call(call)})
        parts += map(self._call, calls)
        first = next((part for part in parts if "functionCall" in part), None)
        if first is not None and "thoughtSignature" not in first:
            fallback = _FOREIGN_SIGNATURE if self.facts.signed_calls else None
            if signature := self._signature_from_chat(message) or fallback:
                first["thoughtSignature"] = signature
        return parts

    def _call(self, call: ToolCall) -> Json:
        arguments = msgspec.Raw(valid_json_text(call_arguments(call)))
        name = _tool_name(call_name(call))
        return {"functionCall": {"id": self.call_id(call.id), "name": name, "args": arguments}}

    def _signature_from_chat(self, message: Message) -> object:
        """Return the signature of a turn that this same server wrote on Chat Completions."""
        if message.native is None or message.native.origin != self.endpoint.origin("chat"):
            return None
        extras = (details(part.get("extra_content")) for part in message.native.parts)
        signatures = (details(extra.get("google")).get("thought_signature") for extra in extras)
        return next(filter(None, signatures), None)


class _ToolNames:
    """Finds the tool behind a call id. It reads the history from the end, as far as it must."""

    def __init__(self, messages: Sequence[Message]) -> None:
        self._unread: Iterator[Message] = reversed(messages)
        self._names: dict[str | None, str] = {}

    def of(self, call_id: str | None) -> str:
        while call_id not in self._names and (message := next(self._unread, None)):
            self._names |= {call.id: _tool_name(call_name(call)) for call in message.tool_calls}
        return self._names.get(call_id, "unnamed")


def _forces_a_call(request: ModelRequest) -> bool:
    return request.tool_choice not in (None, "auto", "none")


def _tool_name(name: str) -> str:
    return name if name[:1].isalpha() or name[:1] == "_" else NAME_PREFIX + name
