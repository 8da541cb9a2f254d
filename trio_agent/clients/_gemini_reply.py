"""Reads the replies of Gemini's generateContent API. No I/O.

Each event of a stream has the same shape as a whole reply, and adds parts to it.
"""

from collections.abc import Iterator, Sequence

import attrs

from .._core.jsontext import dumps
from .._core.messages import Message, Native, ToolCall
from .._core.model import NO_USAGE, Citation, HostedCall, Usage
from ._calls import arguments_text, tool_call
from ._failures import reported
from ._fields import (
    Json,
    count,
    details,
    label,
    malformed,
    objects,
    parse,
    string,
    table,
    tables,
    without_nulls,
)
from ._reply import Content, Reply

# From google-genai's FinishReason. Any other reason may mean half an answer.
_FINISH_REASONS = {
    "STOP": "stop",
    "MAX_TOKENS": "length",
    "CONTINUATION": "length",  # Unless it is resumed.
} | dict.fromkeys(
    (
        *("SAFETY", "RECITATION", "LANGUAGE", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII"),
        *("IMAGE_SAFETY", "IMAGE_PROHIBITED_CONTENT", "IMAGE_RECITATION", "MODEL_ARMOR"),
        *("ESCALATION", "PUP_LIMITED_DISABLED"),
    ),
    "content_filter",
)
# These become errors with the given status. A model that wrote a bad call may do better next time.
_FAILURES = {
    "MALFORMED_FUNCTION_CALL": 500,
    "MALFORMED_RESPONSE": 500,
    "UNEXPECTED_TOOL_CALL": 500,
    "MISSING_THOUGHT_SIGNATURE": 400,
}
_MAX_CONTINUATIONS = 10
# Gemini refuses a tool name that starts with a digit or a hyphen. No tool's id contains a dot.
NAME_PREFIX = "_."


def text_of(parts: Sequence[Json]) -> str:
    return "".join(string(part.get("text")) for part in parts if not part.get("thought"))


def _usage(counts: Json) -> Usage:
    thoughts = count(counts.get("thoughtsTokenCount"))
    return Usage(
        count(counts.get("promptTokenCount")) + count(counts.get("toolUsePromptTokenCount")),
        count(counts.get("candidatesTokenCount")) + thoughts,
        cached_tokens=count(counts.get("cachedContentTokenCount")),
        reasoning_tokens=thoughts,
    )


def _is_unsigned_text(part: Json) -> bool:
    return "text" in part and part.keys() <= {"text", "thought"}


@attrs.define
class _Draft:
    """A part, with the pieces of text that have been joined to it."""

    part: Json
    pieces: list[str]

    def build(self) -> Json:
        return {**self.part, "text": "".join(self.pieces)} if "text" in self.part else self.part


@attrs.define(eq=False, repr=False)
class GeminiReply(Reply):
    _drafts: list[_Draft] = attrs.Factory(list)
    _calls: list[ToolCall] = attrs.Factory(list)
    _grounding: Json = attrs.Factory(dict)
    _fetched_urls: object = None
    _recitations: list[Json] = attrs.Factory(list)
    _continuation: str | None = None
    _continuations: int = 0
    _earlier_usage: Usage = NO_USAGE

    def read_body(self, body: Json) -> None:
        self._read(body)
        if not self.complete and not self._drafts:
            raise malformed("it holds no candidate")
        self.complete = True

    def read_event(self, name: bytes, data: bytes) -> bool:
        return name != b"ping" and data != b"[DONE]" and self._read(parse(data))

    def _read(self, body: Json) -> bool:
        if body.get("error"):
            raise reported(body)
        self.id = label(body.get("responseId")) or self.id
        self.model = label(body.get("modelVersion")) or self.model
        counts = details(body.get("usageMetadata"))
        if (usage := _usage(counts)).total_tokens:  # Vertex AI's early events have no counts.
            self.usage = self._earlier_usage + usage
            self.billing.note_tier({"service_tier": counts.get("serviceTier")})
        feedback = details(body.get("promptFeedback"))
        if feedback.get("blockReason"):
            self.meta = {"promptFeedback": feedback}
            self.finish_reason, self.complete = "content_filter", True
        candidates = [each for each in tables(body.get("candidates")) if not each.get("index")]
        return bool(candidates) and self._read_candidate(candidates[0])

    def _read_candidate(self, candidate: Json) -> bool:
        # Read the reason first, so that no call is announced from a reply that has failed.
        if reason := string(candidate.get("finishReason")).removeprefix(
            "FINISH_REASON_UNSPECIFIED"
        ):
            self._end(reason, candidate)
        parts = [
            part
            for part in map(without_nulls, tables(table(candidate.get("content")).get("parts")))
            if part and not (_is_unsigned_text(part) and not part["text"])
        ]
        for part in parts:
            self._add_part(part)
        self._grounding |= details(candidate.get("groundingMetadata"))
        urls = details(candidate.get("urlContextMetadata")).get("urlMetadata")
        self._fetched_urls = urls or self._fetched_urls
        sources = details(candidate.get("citationMetadata"))
        self._recitations += tables(sources.get("citationSources") or sources.get("citations"))
        return bool(parts or reason)

    def _end(self, reason: str, candidate: Json) -> None:
        fields = ("finishReason", "finishMessage", "safetyRatings")
        explanation = {key: candidate[key] for key in fields if key in candidate}
        if status := _FAILURES.get(reason):
            message = f"the model stopped with finishReason {reason!r}"
            raise reported({"message": message, "status_code": status, **explanation})
        self.finish_reason, self.complete = _FINISH_REASONS.get(reason, "incomplete"), True
        self._continuation = label(candidate.get("continuationToken"))
        if self.finish_reason not in ("stop", "length"):
            self.meta = explanation

    def _add_part(self, part: Json) -> None:
        text = string(part.get("text"))
        (self.think if part.get("thought") else self.say)(text)
        last = self._drafts[-1] if self._drafts else None
        # A signature belongs to the exact part that it came in, so that part is never joined.
        if (
            last is not None
            and _is_unsigned_text(part)
            and _is_unsigned_text(last.part)
            and bool(part.get("thought")) == bool(last.part.get("thought"))
        ):
            last.pieces.append(text)
        else:
            self._drafts.append(_Draft(part, [text]))
        if "functionCall" in part:
            self._add_call(table(part["functionCall"]))

    def _add_call(self, function: Json) -> None:
        if function.get("willContinue") or function.get("partialArgs"):
            raise reported({"status_code": 400, "message": "streamFunctionCallArguments is on"})
        name = string(function.get("name")).removeprefix(NAME_PREFIX)
        arguments = arguments_text(function.get("args"))
        call_id = string(function.get("id")) or self.invent_id(len(self._calls))
        call = tool_call(call_id, name, arguments)
        self._calls.append(call)
        self.show_arguments(call.id, call.name, call.arguments)
        if self.finish_reason in (None, "stop"):
            self.announce([call])

    def resume(self, origin: str) -> Message | None:
        token, self._continuation = self._continuation, None
        if token is None or self._continuations == _MAX_CONTINUATIONS:
            return None
        self._continuations += 1
        self.finish_reason, self.complete, self._earlier_usage = None, False, self.usage
        return Message("assistant", native=Native(origin, ({"continuationToken": token},)))

    def content(self) -> Content:
        parts = [draft.build() for draft in self._drafts]
        positions: dict[str, int] = {}
        calls = 0
        for position, part in enumerate(parts):
            if "functionCall" in part:
                positions[f"call:{calls}"] = position
                calls += 1
            elif part.get("text"):
                positions.setdefault("reasoning" if part.get("thought") else "message", position)
        text, searches = text_of(parts), self._grounding.get("webSearchQueries")
        hosted = _hosted_calls(parts)
        names = {call.name for call in hosted}
        if isinstance(searches, list) and searches:
            # Gemini 3 bills each query. Earlier models bill the request.
            per_request = (self.model or "").startswith(("gemini-1", "gemini-2"))
            self.billing.units["web_searches"] = 1 if per_request else len({*map(dumps, searches)})
            if "google_search_web" not in names:
                sources = self._grounding.get("groundingChunks")
                hosted.append(HostedCall("search", "google_search", {"queries": searches}, sources))
        if self._fetched_urls and "url_context" not in names:
            hosted.append(HostedCall("urls", "url_context", None, self._fetched_urls))
        citations = (*_grounded(self._grounding, text), *map(_recited, self._recitations))
        reasoning = "".join(self.thought)
        return Content(text, reasoning, self._calls, parts, positions, tuple(hosted), citations)


def _hosted_calls(parts: list[Json]) -> list[HostedCall]:
    calls: list[HostedCall] = []
    latest: dict[str | None, int] = {}
    for part in parts:
        if call := details(part.get("executableCode") or part.get("toolCall")):
            call_id = label(call.get("id"))
            latest[call_id] = latest[None] = len(calls)
            name = (label(call.get("toolType")) or "code_execution").lower()
            given = call.get("args") if "toolCall" in part else _without_id(call)
            calls.append(HostedCall(call_id or f"hosted_{len(calls)}", name, given))
        elif result := details(part.get("codeExecutionResult") or part.get("toolResponse")):
            output = result.get("response") if "toolResponse" in part else _without_id(result)
            if (number := latest.get(label(result.get("id")))) is not None:
                calls[number] = attrs.evolve(calls[number], output=output)
    return calls


def _without_id(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if key != "id"}


def _grounded(grounding: Json, text: str) -> Iterator[Citation]:
    """Yield a citation for each passage and source, and then the sources that no passage uses."""
    sources = [
        Citation(label(each.get("uri")), label(each.get("title")), label(each.get("text")))
        for chunk in objects(grounding.get("groundingChunks"))
        for each in [details(next(iter(chunk.values()), None))]
    ]
    unused, encoded = dict(enumerate(sources)), text.encode()
    for support in objects(grounding.get("groundingSupports")):
        start, end = _span(details(support.get("segment")), text, encoded)
        numbers = support.get("groundingChunkIndices")
        for number in map(count, numbers if isinstance(numbers, list) else ()):
            if number < len(sources):
                unused.pop(number, None)
                yield attrs.evolve(sources[number], start=start, end=end)
    yield from unused.values()


def _span(segment: Json, text: str, encoded: bytes) -> tuple[int | None, int | None]:
    """Convert a segment's offsets from bytes to characters."""
    start, end = (
        len(encoded[: count(segment.get(key))].decode(errors="ignore"))
        for key in ("startIndex", "endIndex")
    )
    passage = label(segment.get("text"))
    if passage is None or text[start:end] == passage:
        return start, end
    start = text.find(passage)  # The offsets were within a later part.
    return (None, None) if start < 0 else (start, start + len(passage))


def _recited(source: Json) -> Citation:
    return Citation(label(source.get("uri")), label(source.get("title")))
