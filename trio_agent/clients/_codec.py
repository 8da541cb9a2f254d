"""The base class of the built-in codecs, which all send a JSON object with a list of messages.

Each message and tool is encoded once, on its own, and the history goes last in the body. Encoding
a long conversation again therefore costs little, and each request starts with the same bytes as
the one before it, which is what a provider's prompt cache needs.
"""

import copy
import re
from abc import abstractmethod
from binascii import b2a_base64
from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any, ClassVar, Self

import attrs
import msgspec

from .._core.attachments import File, Image
from .._core.errors import ModelError
from .._core.messages import Message, ToolCall
from .._core.model import ModelRequest, ToolSpec
from ._cache import MessageCache
from ._calls import is_object, short_id
from ._endpoint import Endpoint
from ._facts import Facts, facts_for
from ._fields import Json
from ._overlay import (
    encode as encode,
    json_object,
    overlay,
    without,
)
from ._protocol import Codec

# An encoded message: its role, its JSON values joined by commas, and the JSON values of a user
# message that must wait until after the turn's last tool result. Both can be empty.
Entry = tuple[str, bytes, bytes]

_TOOL_CACHE_SIZE = 2048
_UNENFORCEABLE = ("invalid schema", "schema is too complex", "compiled grammar is too large")


def encode_each(values: Sequence[Any]) -> bytes:
    """Encode `values` as the inside of a JSON array."""
    return encode(values)[1:-1]


def _in_order(entries: list[Entry]) -> list[Entry]:
    """Move each user message that has to wait to the end of its group of tool results."""
    if not any(map(itemgetter(2), entries)):
        return entries
    ordered: list[Entry] = []
    for _, neighbours in groupby(entries, itemgetter(0)):
        ordered += (group := list(neighbours))
        ordered += [("user", later, b"") for _, _, later in group if later]
    return ordered


def _mentions(text: str, field: str) -> bool:
    """Whether `text` names `field`. Google's errors spell camelCase fields in snake_case."""
    snake_case = re.sub(r"(?<=[a-z])[A-Z]", lambda capital: f"_{capital[0].lower()}", field)
    return re.search(rf"\b({re.escape(field)}|{re.escape(snake_case)})\b", text) is not None


class JsonCodec(Codec):
    """Builds a body from a protocol's `settings`, `tool`, `tool_choice` and `message`."""

    history_field: ClassVar[str] = "messages"
    # Dotted paths of the fields that this codec adds without being asked, such as
    # "stream_options" or "messages.reasoning". A path goes through lists. When a server refuses a
    # request and names the last part of a path, the request is sent again without that field.
    optional_fields: ClassVar[tuple[str, ...]] = ()
    # The names of the fields that carry an output schema. When a server refuses one, the schema
    # goes in the instructions.
    schema_fields: ClassVar[tuple[str, ...]] = ()

    def __init__(self, endpoint: Endpoint, extra_body: Mapping[str, Any], strict: bool) -> None:
        super().__init__(endpoint, extra_body, strict)
        self._check(self.extra_body)
        self.provider = endpoint.provider
        self.facts = facts_for(self.provider.name, self.protocol, "")
        self._refused_fields: tuple[str, ...] = ()
        self._schema_in_instructions = False
        self._tools: dict[tuple[int, bool], tuple[ToolSpec, msgspec.Raw]] = {}
        self._messages = MessageCache[Entry]()

    def for_model(self, model: str) -> Self:
        return self.with_facts(facts_for(self.provider.name, self.protocol, model))

    def with_facts(self, facts: Facts) -> Self:
        if facts == self.facts:
            return self
        other = copy.copy(self)
        # The encoding of a tool or a message depends on the facts.
        other.facts, other._tools, other._messages = facts, {}, MessageCache[Entry]()
        return other

    @abstractmethod
    def settings(self, request: ModelRequest, model: str, stream: bool) -> Json:
        """Return the body's fields, other than tools and history. `None` leaves a field out."""

    @abstractmethod
    def tool(self, tool: ToolSpec, strict: bool) -> Json:
        """Describe one tool. The result is cached, so it must not depend on the request."""

    @abstractmethod
    def tool_choice(self, choice: str) -> object:
        """Translate `ModelRequest.tool_choice`."""

    @abstractmethod
    def message(self, message: Message) -> Entry:
        """Encode one message. The result is cached, so it must not depend on the request."""

    def common_fields(self, request: ModelRequest, model: str, stream: bool) -> Json:
        """Return the fields that OpenAI's and Anthropic's protocols spell in the same way."""
        return {
            "model": model,
            "stream": stream,
            "temperature": request.temperature,
            "top_p": request.top_p,
        }

    def tool_fields(self, request: ModelRequest, model: str) -> Json:
        """Return the fields that offer the tools. Tools in `extra_body` are added afterwards."""
        if not request.tools and not self.extra(request).get("tools"):
            return {}
        choice = self.tool_choice(request.tool_choice) if request.tool_choice else None
        return {"tools": self.encoded_tools(request, model), "tool_choice": choice}

    def entries(self, messages: Sequence[Message]) -> list[Entry]:
        """Encode `messages`, or find them in the cache."""
        return self._messages.get_all(messages, self.message)

    def history(self, request: ModelRequest, fields: Json, entries: list[Entry]) -> list[bytes]:
        """Return the pieces of the history, which will be joined by commas."""
        return list(filter(None, map(itemgetter(1), entries)))

    def allows_strict_tools(self, request: ModelRequest, model: str) -> bool:
        limit = self.facts.max_strict_tools or len(request.tools)
        return self.strict and self.facts.strict_tools and len(request.tools) <= limit

    def extra(self, request: ModelRequest) -> Json:
        """Return the top-level fields that the application set in either `extra_body`."""
        return self.extra_body | dict(request.extra_body or {})

    def _check(self, extra_body: Json) -> Json:
        if reserved := extra_body.keys() & {self.history_field, "stream"}:
            raise ValueError(f"extra_body cannot set {min(reserved)!r}, which the client writes")
        if not isinstance(extra_body.get("tools"), list | None):
            raise TypeError("extra_body['tools'] must be a list")
        return extra_body

    def body(self, request: ModelRequest, model: str, stream: bool) -> bytes:
        if self._schema_in_instructions and request.output_schema is not None:
            request = attrs.evolve(request, instructions=with_schema(request), output_schema=None)
        fields = {
            **self.common_fields(request, model, stream),
            **self.settings(request, model, stream),
            **self.tool_fields(request, model),
        }
        if self.extra_body:
            fields = overlay(fields, self.extra_body)
        if request.extra_body:
            fields = overlay(fields, self._check(json_object(request.extra_body)))
        fields = {key: value for key, value in fields.items() if value is not None}
        fields[self.history_field] = []
        entries = _in_order(self.entries(request.messages))
        # Put the other fields on the first piece, so that the history is copied only once.
        parts = self.history(request, fields, entries) or [b""]
        parts[0] = encode(fields)[:-2] + parts[0]
        parts[-1] += b"]}"
        body = b",".join(parts)
        return self._without_refused_fields(body, request) if self._refused_fields else body

    def _without_refused_fields(self, body: bytes, request: ModelRequest) -> bytes:
        fields = msgspec.json.decode(body)
        for path in self._refused_fields:
            if not self._was_asked_for(path, request):
                fields = without(fields, path.split("."))
        return encode(fields)

    def _was_asked_for(self, path: str, request: ModelRequest) -> bool:
        extra = self.extra(request)
        return bool(without(extra, path.split(".")) != extra)

    def after_refusal(self, refusal: str, request: ModelRequest) -> Self | None:
        # Providers do not publish every limit, and a gateway can have limits of its own.
        other = copy.copy(self)
        named = tuple(
            path
            for path in self.optional_fields
            if path not in (*self._refused_fields, *self.facts.kept_fields)
            and _mentions(refusal, path.rpartition(".")[2])
        )
        if self.strict and any(phrase in refusal.lower() for phrase in _UNENFORCEABLE):
            other.strict = False
        elif named and not any(self._was_asked_for(path, request) for path in named):
            other._refused_fields += named
        elif any(_mentions(refusal, field) for field in self.schema_fields):
            other._schema_in_instructions = True
        else:
            return None
        return other

    def encoded_tools(self, request: ModelRequest, model: str) -> list[msgspec.Raw]:
        strict = self.allows_strict_tools(request, model)
        return [self._encoded_tool(tool, strict) for tool in request.tools]

    def _encoded_tool(self, tool: ToolSpec, strict: bool) -> msgspec.Raw:
        known = self._tools.get((id(tool), strict))
        if known is None:
            if len(self._tools) >= _TOOL_CACHE_SIZE:
                self._tools.clear()
            # The cache holds the tool, so that no other object can get the same `id`.
            known = tool, msgspec.Raw(encode(self.tool(tool, strict)))
            self._tools[id(tool), strict] = known
        return known[1]

    def own_parts(self, message: Message) -> Sequence[Json]:
        """Return `message` as this provider wrote it, or nothing if it came from elsewhere."""
        native = message.native
        return native.parts if native and native.origin == self.origin else ()

    def call_id(self, call_id: str | None) -> str:
        """Return an id that the provider accepts. A call and its result get the same one."""
        if call_id and re.fullmatch(self.facts.call_ids, call_id):
            return call_id
        return short_id(call_id or "")


def call_name(call: ToolCall) -> str:
    return re.sub(r"[^a-zA-Z0-9_-]", "_", call.name[:64]) or "unnamed"


def call_arguments(call: ToolCall) -> str:
    return call.arguments if is_object(call.arguments) else "{}"


def result_text(message: Message) -> str:
    """Return a tool's result as text, marked as an error if it is one."""
    if message.is_error and message.text[:5].lower() != "error":
        return f"Error: {message.text}"
    return message.text


def with_schema(request: ModelRequest) -> str:
    """Return the instructions, with a request to answer in the output schema added."""
    schema = encode(request.output_schema).decode()
    ask = f"Give your final answer as JSON alone, valid under this JSON Schema: {schema}"
    return f"{request.instructions}\n\n{ask}" if request.instructions else ask


def base64(attachment: Image | File) -> str:
    return b2a_base64(attachment.data or b"", newline=False).decode()


def address(attachment: Image | File) -> str:
    return attachment.url or f"data:{attachment.media_type};base64,{base64(attachment)}"


def file_name(file: Image | File) -> str:
    return file.name or ("file.pdf" if file.media_type == "application/pdf" else "file")


def unsendable(what: str) -> ModelError:
    return ModelError(f"The request cannot be sent: {what}.")
