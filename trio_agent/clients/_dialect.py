"""Fitting a request to one model on one provider, as far as that is alike in each protocol.

`_facts.py` says what the model and the provider accept. This module decides what to send instead
of what they do not. The codecs then only have to spell the result. No I/O.
"""

import re
from abc import abstractmethod
from collections.abc import Mapping
from itertools import groupby
from operator import itemgetter
from typing import Any, Literal, Self

import attrs

from .._core.attachments import File, Image
from .._core.errors import logger
from .._core.jsontext import loads
from .._core.messages import Message
from .._core.model import ModelRequest, Sink, ToolSpec
from ._codec import Entry, JsonCodec, encode, file_name, unsendable, with_schema
from ._endpoint import Endpoint
from ._facts import EFFORTS, NOTHING
from ._fields import Json
from ._reply import PARAGRAPH, Asked, Reply
from ._schemas import normalized, tool_parameters
from ._strict import Dialect, StrictOutput, is_plain_object, is_strict, strict_output
from ._text_filters import without_think_block

Kind = Literal["image", "audio", "document"]

_OUTPUT_CACHE_SIZE = 256
# Claude's thinking counts towards its output limit.
LIMIT_WITH_THINKING = 32_000
_CLAUDE_BUDGETS = {"low": 2048, "medium": 8192, "high": 16_384}
USUAL_TYPES = {"image": "image/png", "audio": "audio/wav", "document": "application/pdf"}
# Opens a history that starts with the model's turn, for a provider that refuses that.
EARLIER_LEFT_OUT = "(Earlier messages were left out.)"
_TYPE_ALIASES = {
    "image/jpg": "image/jpeg",
    "audio/mp3": "audio/mpeg",
    "audio/vnd.wave": "audio/wav",
    "audio/wave": "audio/wav",
    "audio/x-wav": "audio/wav",
    "audio/x-flac": "audio/flac",
    "audio/x-m4a": "audio/mp4",
}
# How servers refuse every document or every sound. The refusal of one bad file must not match,
# because the client would then stop sending the good ones too.
_REFUSED_PART = re.compile(
    r"part type|unsupported content\[\]\.type|invalid message format|either text or image_url"
    r"|(unknown|unsupported|invalid) (variant|value|type):? [`'\"](file|input_file|input_audio)\b"
    r"|(audio|file) input is not supported|support input audio",
    re.IGNORECASE,
)
_REFUSED_DEFERRAL = re.compile("defer_loading|tool_reference|additional_tools")


@attrs.frozen
class Output:
    """How a request asks for its output schema."""

    # The request's instructions, with the schema added if the model would not see it otherwise.
    instructions: str | None
    # The schema for the protocol's own field, if that is used.
    schema: Json | None = None
    # Present if the provider is to enforce `schema`.
    strict: StrictOutput | None = None


def attached_by(call_id: str) -> str:
    """Return the text that goes before the attachments that a tool's result cannot hold."""
    return f"Attached by tool call {call_id}:"


def has_text(message: Message, written: str) -> bool:
    """Whether `message` still has the text that the provider wrote, which a hook may replace."""
    return message.text == written or message.text == without_think_block(written)


def guessed_type(address: str) -> str | None:
    """Return the media type that a URL or a file's name suggests."""
    import mimetypes

    if re.match(r"https://(www\.)?(youtube\.com|youtu\.be)/", address):
        return "video/mp4"
    return mimetypes.guess_type(address.partition("?")[0])[0]


def audio_format(item: Image | File) -> str:
    subtype = (item.media_type or "").removeprefix("audio/")
    return {"mpeg": "mp3", "mp4": "m4a"}.get(subtype, subtype)


def _kind(item: Image | File, media_type: str) -> Kind:
    if isinstance(item, Image) or media_type.startswith("image/"):
        return "image"
    return "audio" if media_type.startswith("audio/") else "document"


class DialectCodec(JsonCodec):
    """The base class of the built-in codecs."""

    def __init__(self, endpoint: Endpoint, extra_body: Mapping[str, Any], strict: bool) -> None:
        super().__init__(endpoint, extra_body, strict)
        self._warned: set[tuple[str, str]] = set()
        self._outputs: dict[tuple[int, Dialect], tuple[object, StrictOutput | None]] = {}

    @abstractmethod
    def text_part(self, text: str) -> Json:
        """Return a part of a user's message that holds `text`."""

    @abstractmethod
    def media_part(self, kind: Kind, item: Image | File) -> Json | None:
        """Return the part for an attachment, or `None` if the protocol has no form for it."""

    def reply(self, request: ModelRequest, model: str, sink: Sink | None) -> Reply:
        reply = super().reply(request, model, sink)
        last_calls = next((m.tool_calls for m in reversed(request.messages) if m.tool_calls), ())
        reply.asked = Asked(
            tool_names=frozenset([tool.id for tool in request.tools]),
            output=self.output(request, stream=sink is not None).strict,
            stop=request.stop,
            alternatives=self.extra(request).get("n") not in (None, 1),
            id_seed=f"{len(request.messages)}/{last_calls[-1].id if last_calls else ''}",
        )
        return reply

    def after_refusal(self, refusal: str, request: ModelRequest) -> Self | None:
        # An unknown server shows only by refusing a document or a sound that it takes none.
        if _REFUSED_PART.search(refusal):
            items = [item for message in request.messages for item in message.attachments]
            kinds = {_kind(item, item.media_type or "") for item in items} - {"image"}
            if len(kinds) > 1 and re.search(r"(?i)\b(input_)?file\b", refusal):
                kinds = {"document"}
            elif len(kinds) > 1 and "audio" in refusal.lower():
                kinds = {"audio"}
            changes: Json = {f"{kind}_types": NOTHING for kind in kinds}
            if (facts := attrs.evolve(self.facts, **changes)) != self.facts:
                return self.with_facts(facts)
        if self.facts.deferred_tools and _REFUSED_DEFERRAL.search(refusal):
            return self.with_facts(attrs.evolve(self.facts, deferred_tools=False))
        return super().after_refusal(refusal, request)

    # Deferred loading. Tools come first in a prompt, so adding one there would empty the cache.

    def loaded_tools(self, request: ModelRequest) -> dict[int, list[ToolSpec]]:
        """Return the tools to give to the model at each result, by its position in the history.

        A tool whose result is no longer in the history is not among them. It is sent as usual.
        """
        if not self.facts.deferred_tools or not request.loaded_tools:
            return {}
        tools = {tool.id: tool for tool in request.tools if tool.id != request.tool_choice}
        loaded = {
            position: [tools[name] for name in names if name in tools]
            for position, message in enumerate(request.messages)
            if (names := request.loaded_tools.get(message.tool_call_id or ""))
        }
        return {position: found for position, found in loaded.items() if found}

    def split_tools(self, request: ModelRequest) -> tuple[ModelRequest, list[ToolSpec]]:
        """Return `request` without the tools that are loaded at a result, and those tools."""
        late = {tool.id: tool for tools in self.loaded_tools(request).values() for tool in tools}
        if late:
            request = attrs.evolve(request, tools=[t for t in request.tools if t.id not in late])
        return request, list(late.values())

    # Settings.

    def left_out(self, setting: str, model: str) -> None:
        """Log, once, that a setting was not sent because the request would have been refused."""
        if (setting, model) not in self._warned:
            self._warned.add((setting, model))
            logger.warning("%s was not sent, because %s does not accept it here", setting, model)

    def effort(self, request: ModelRequest, model: str) -> str | None:
        """Return the reasoning effort that the model accepts and is nearest to the request's."""
        wanted, accepted = request.reasoning_effort or None, self.facts.efforts
        if wanted and not self.facts.reasons:
            if wanted != "none":
                self.left_out("reasoning_effort", model)
            return None
        if wanted is None or wanted in accepted or not accepted or wanted not in EFFORTS:
            return wanted
        rank = EFFORTS.index(wanted)
        # A request for a little reasoning must not turn reasoning off.
        options = [effort for effort in accepted if effort != "none"]
        return min(options, key=lambda effort: abs(EFFORTS.index(effort) - rank))

    def will_reason(self, effort: str | None) -> bool:
        return self.facts.reasons and (
            effort != "none" if effort else self.facts.reasons_by_default
        )

    def claude_thinking(self, effort: str | None, limit: int) -> Json | None:
        """Return Anthropic's `thinking` field. Bedrock takes it for Claude too."""
        if effort == "none":
            return {"type": self.facts.thinking_off}
        if effort and self.facts.thinking_budget:
            budget = max(1024, min(_CLAUDE_BUDGETS.get(effort, 24_576), limit * 4 // 5))
            return {"type": "enabled", "budget_tokens": budget}
        return self.adaptive_thinking() if self.will_reason(effort) else None

    def adaptive_thinking(self) -> Json:
        display = {} if self.facts.summaries == "never" else {"display": "summarized"}
        return {"type": "adaptive", **display}

    def common_fields(self, request: ModelRequest, model: str, stream: bool) -> Json:
        fields, facts = super().common_fields(request, model, stream), self.facts
        if facts.sampling != "always" and (
            facts.sampling == "never" or self.will_reason(self.effort(request, model))
        ):
            for setting in ("temperature", "top_p"):
                if fields.pop(setting) is not None:
                    self.left_out(setting, model)
        if facts.seed_field:
            fields[facts.seed_field] = request.seed
        elif request.seed is not None:
            self.left_out("seed", model)
        # The reply's reader applies every stop sequence too, including those that are not sent.
        if facts.stop_field and request.stop:
            stops = [stop for stop in request.stop if re.fullmatch(facts.stop_sequences, stop)]
            fields[facts.stop_field] = stops[: facts.max_stop_sequences] or None
        return fields

    # Schemas.

    def parameters(self, tool: ToolSpec, strict: bool) -> tuple[Json, bool]:
        """Return the schema to send for `tool`, and whether the provider is to enforce it."""
        schema = tool_parameters(tool.parameters, self.facts.parameter_names)
        return schema, strict and is_strict(schema, self.facts.tool_dialect)

    def output(self, request: ModelRequest, stream: bool) -> Output:
        """Choose between the provider's structured output, the instructions, or both."""
        original, facts = request.output_schema, self.facts
        if original is None:
            return Output(request.instructions)
        schema = strict = None
        if (
            facts.output_schema
            and (facts.output_schema_with_tools or not request.tools)
            and (facts.output_schema_in_stream or not stream)
        ):
            if self.strict and facts.strict_output and (strict := self._strict_output(original)):
                schema = strict.schema
            elif facts.loose_output_schema and is_plain_object(original):
                schema = normalized(original)
        if schema is not None and facts.sees_output_schema:
            return Output(request.instructions, schema, strict)
        shown = attrs.evolve(request, output_schema=schema or original)
        return Output(with_schema(shown), schema, strict)

    def _strict_output(self, schema: Mapping[str, Any]) -> StrictOutput | None:
        key = id(schema), self.facts.output_dialect
        if key not in self._outputs:
            if len(self._outputs) >= _OUTPUT_CACHE_SIZE:
                self._outputs.clear()
            # The cache holds the schema, so that no other object can get the same `id`.
            self._outputs[key] = schema, strict_output(schema, self.facts.output_dialect)
        return self._outputs[key][1]

    # Messages.

    def text_file_part(self, item: Image | File, text: str) -> Json:
        return self.text_part(f"{file_name(item)}:\n{text}")

    def attachment(self, item: Image | File, message: Message) -> Json:
        """Return the part for an attachment, or a note to the model if it cannot be sent.

        An error in place of the note would recur in every later request of the conversation.
        """
        try:
            text = item.as_text()
        except ValueError as error:
            if message.role == "user":
                raise unsendable(str(error).removesuffix(".")) from None
            return self._note(item, "its text is in an unknown encoding")
        if text is not None:
            return self.text_file_part(item, text)
        media_type = (item.media_type or "").partition(";")[0].strip().lower()
        media_type = _TYPE_ALIASES.get(media_type, media_type)
        kind, facts = _kind(item, media_type), self.facts
        accepted = getattr(facts, f"{kind}_types")
        # A file that was uploaded has a type that its provider accepts.
        checked = USUAL_TYPES[kind] if item.file_id or not media_type else media_type
        if not re.fullmatch(accepted, checked):
            return self._note(item, f"this API does not accept {checked}")
        part = None
        if (facts.file_ids or not item.file_id) and (
            facts.document_urls or kind != "document" or not item.url
        ):
            part = self.media_part(kind, attrs.evolve(item, media_type=media_type or None))
        return part or self._note(item, f"this API takes the {kind} only as bytes")

    def _note(self, item: Image | File, reason: str) -> Json:
        # The log leaves out the URL, which may hold a secret.
        logger.warning("an attachment was not sent to %s: %s", self.provider.name, reason)
        name = item.name or item.url or item.file_id or file_name(item)
        return self.text_part(f"[The attachment {name} could not be loaded for you: {reason}.]")

    def alternating(self, entries: list[Entry]) -> list[Entry]:
        """Arrange a history for the chat templates that demand alternating roles.

        Those templates want the user to speak first, and never twice in a row.
        """
        if not self.facts.alternating_roles:
            return entries
        entries = list(filter(itemgetter(1), entries))
        roles = "".join(map(itemgetter(0), entries))
        if roles.startswith("assistant"):
            entries.insert(0, self.message(Message("user", EARLIER_LEFT_OUT)))
        needs_reply = not self.facts.user_after_tool_result and "tooluser" in roles
        if not (needs_reply or "useruser" in roles):
            return entries
        arranged: list[Entry] = []
        for role, neighbours in groupby(entries, itemgetter(0)):
            group = list(neighbours)
            if role == "user" and needs_reply and arranged and arranged[-1][0] == "tool":
                arranged.append(self.message(Message("assistant", "OK")))
            arranged += [self._joined(group)] if role == "user" and len(group) > 1 else group
        return arranged

    def _joined(self, group: list[Entry]) -> Entry:
        messages = [loads(data) for _, data, _ in group]
        contents = [message["content"] for message in messages]
        content: str | list[Json]
        if all(type(each) is str for each in contents):
            content = PARAGRAPH.join(contents)
        else:
            parts = ([self.text_part(each)] if type(each) is str else each for each in contents)
            content = [part for each in parts for part in each]
        return "user", encode({**messages[0], "content": content}), b""
