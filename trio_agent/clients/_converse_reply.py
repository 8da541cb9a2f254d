"""Reads the replies of Amazon Bedrock's Converse API. No I/O."""

import base64
import struct
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import attrs

from .._core.jsontext import encode, loads
from .._core.messages import ToolCall
from .._core.model import Citation, HostedCall, Usage
from ._blocking import import_extra
from ._calls import arguments_text, is_object, tool_call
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
from ._reply import PARAGRAPH, Content, Reply, finish_reason

# A model that stopped for one of these reasons may do better next time.
_FAILURES = ("malformed_model_output", "malformed_tool_use")


class EventStream:
    """Splits Amazon's binary event stream with botocore, which verifies each checksum."""

    def __init__(self) -> None:
        self._library = import_extra("botocore.eventstream", "bedrock")
        self._buffer = self._library.EventStreamBuffer()

    def feed(self, chunk: bytes) -> Iterator[tuple[bytes, bytes]]:
        self._buffer.add_data(chunk)
        while message := self._next_message():
            headers = message.headers
            if headers.get(":message-type", "event") == "event":
                yield str(headers.get(":event-type")).encode(), message.payload
            elif name := headers.get(":exception-type"):
                yield str(name).encode(), message.payload
            else:
                error = {
                    "code": headers.get(":error-code"),
                    "message": headers.get(":error-message"),
                }
                yield b"error", encode(error)

    def _next_message(self) -> Any:
        try:
            return next(self._buffer, None)
        except (self._library.ParserError, LookupError, ValueError, struct.error) as error:
            raise malformed(f"its event stream is damaged ({type(error).__name__})") from None

    def close(self) -> tuple[()]:
        return ()


def is_call(block: Json) -> bool:
    """Whether `block` is a call for the application, and not one that Bedrock ran."""
    return "toolUse" in block and table(block["toolUse"]).get("type") != "server_tool_use"


def _block_text(block: Json) -> str:
    cited = tables(table(block.get("citationsContent")).get("content"))
    return "".join(string(each.get("text")) for each in (block, *cited))


def _passages(blocks: Sequence[Json]) -> Iterator[tuple[str, Json]]:
    """Yield each block that has text, with the separator that goes before it."""
    first = True
    for _, group in groupby(blocks, lambda block: "text" in block or "citationsContent" in block):
        for number, block in enumerate(filter(_block_text, group)):
            yield ("" if first or number else PARAGRAPH), block
            first = False


def text_of(blocks: Sequence[Json]) -> str:
    return "".join(separator + _block_text(block) for separator, block in _passages(blocks))


@attrs.define
class _Draft:
    """A content block while it streams. `kind` is the name of its one field."""

    kind: str
    start: Json = attrs.Factory(dict)
    pieces: list[str] = attrs.Factory(list)
    signature: list[str] = attrs.Factory(list)
    redacted: list[bytes] = attrs.Factory(list)
    # The citations of a text, or the content of a tool result.
    items: list[Json] = attrs.Factory(list)

    def build(self) -> Json:
        text = "".join(self.pieces)
        if self.kind == "text" and self.items:
            return {"citationsContent": {"content": [{"text": text}], "citations": self.items}}
        if self.kind == "text":
            return {"text": text}
        if self.kind == "toolUse":
            return {"toolUse": {**self.start, "input": loads(text) if is_object(text) else {}}}
        if self.kind == "toolResult":
            return {"toolResult": {**self.start, "content": self.items}}
        if self.redacted:
            data = base64.b64encode(b"".join(self.redacted)).decode()
            return {"reasoningContent": {"redactedContent": data}}
        signature = {"signature": "".join(self.signature)} if any(self.signature) else {}
        return {"reasoningContent": {"reasoningText": {"text": text, **signature}}}


@attrs.define(eq=False, repr=False)
class ConverseReply(Reply):
    _blocks: list[Json] = attrs.Factory(list)
    _drafts: list[_Draft] = attrs.Factory(list)
    _open: dict[tuple[int, str], _Draft] = attrs.Factory(dict)
    _calls: list[_Draft] = attrs.Factory(list)
    _counted: bool = False
    _interrupted: bool = False

    def read_body(self, body: Json) -> None:
        if body.get("error"):
            raise reported(body)
        if "output" not in body and "stopReason" not in body:
            raise malformed("it holds no output")
        message = table(table(body.get("output")).get("message"))
        self._blocks = [*map(without_nulls, tables(message.get("content")))]
        self._read_metadata(body)
        self._stop(body)
        self.complete = True

    def read_event(self, name: bytes, data: bytes) -> bool:
        kind, event = name.decode(errors="replace"), parse(data)
        index = count(event.get("contentBlockIndex"))
        match kind:
            case "contentBlockDelta":
                return self._add_delta(index, without_nulls(table(event.get("delta"))))
            case "contentBlockStart":
                start = without_nulls(table(event.get("start")))
                for field in start.keys() & {"toolUse", "toolResult"}:
                    self._start(index, field, table(start[field]))
            case "contentBlockStop":
                self._stop_block(index)
            case "messageStop":
                self._stop(event)
            case "metadata":
                self._read_metadata(event)
            case _ if kind == "error" or kind.endswith("Exception") or event.get("error"):
                raise reported({"type": kind, **event})
            case _:
                return kind == "messageStart"
        self.complete = self._counted and self.finish_reason is not None
        return True

    def read_end(self) -> None:
        self.complete = self.finish_reason is not None

    def _stop(self, fields: Json) -> None:
        reason = string(fields.get("stopReason")) or "end_turn"
        if reason in _FAILURES:
            raise reported({"message": f"the model stopped with stopReason {reason!r}"})
        self.finish_reason = finish_reason(reason)
        self._keep(fields, "additionalModelResponseFields")

    def _read_metadata(self, fields: Json) -> None:
        counts = details(fields.get("usage"))
        read = count(counts.get("cacheReadInputTokens"))
        written = count(counts.get("cacheWriteInputTokens"))
        fresh, output = count(counts.get("inputTokens")), count(counts.get("outputTokens"))
        self.usage = Usage(fresh + read + written, output, read, cache_write_tokens=written)
        self._counted = True
        self.billing.note_tier({"service_tier": details(fields.get("serviceTier")).get("type")})
        for each in objects(counts.get("cacheDetails")):
            if each.get("ttl") == "1h":
                self.billing.units["cache_write_1h_tokens"] = count(each.get("inputTokens"))
        router = details(details(fields.get("trace")).get("promptRouter"))
        self.model = label(router.get("invokedModelId"))
        self._keep(fields, "trace")

    def _keep(self, fields: Json, key: str) -> None:
        if fields.get(key):
            self.meta = {**(self.meta or {}), key: fields[key]}

    def _start(self, index: int, kind: str, start: Json) -> _Draft:
        self._open[index, kind] = draft = _Draft(kind, start)
        self._drafts.append(draft)
        self._interrupted |= kind != "text"
        if is_call({kind: start}):
            self._calls.append(draft)
        return draft

    def _draft(self, index: int, kind: str) -> _Draft:
        if draft := self._open.get((index, kind)):
            return draft
        if kind in ("toolUse", "toolResult"):
            raise malformed("an event is about a block that never started")
        return self._start(index, kind, {})  # Text and reasoning have no start event.

    def _add_delta(self, index: int, delta: Json) -> bool:
        if text := string(delta.get("text")):
            self._draft(index, "text").pieces.append(text)
            if self._interrupted and self.said:
                self.say(PARAGRAPH)
            self._interrupted = False
            self.say(text)
        elif "toolUse" in delta:
            self._add_arguments(self._draft(index, "toolUse"), table(delta["toolUse"]))
        elif reasoning := table(delta.get("reasoningContent")):
            self._add_reasoning(self._draft(index, "reasoningContent"), reasoning)
        elif "citation" in delta:
            self._draft(index, "text").items.append(table(delta["citation"]))
        elif "toolResult" in delta:
            self._draft(index, "toolResult").items += tables(delta["toolResult"])
        else:
            return False
        return True

    def _add_arguments(self, draft: _Draft, delta: Json) -> None:
        draft.pieces.append(piece := arguments_text(delta.get("input")))
        if is_call({"toolUse": draft.start}):
            call = self._call(len(self._calls) - 1, draft.start, "")
            self.show_arguments(call.id, call.name, piece)

    def _add_reasoning(self, draft: _Draft, delta: Json) -> None:
        draft.pieces.append(text := string(delta.get("text")))
        draft.signature.append(string(delta.get("signature")))
        self.think(text)
        if redacted := string(delta.get("redactedContent")):
            try:
                draft.redacted.append(base64.b64decode(redacted))
            except ValueError:
                raise malformed("its redacted reasoning is not base64") from None

    def _call(self, number: int, use: Json, arguments: str) -> ToolCall:
        call_id = string(use.get("toolUseId")) or self.invent_id(number)
        return tool_call(call_id, string(use.get("name")), arguments)

    def _stop_block(self, index: int) -> None:
        draft, number = self._open.get((index, "toolUse")), len(self.announced)
        is_next = number < len(self._calls) and self._calls[number] is draft
        # A call with no input may be one that the token limit cut off, so it waits for the end.
        if draft is not None and is_next and any(draft.pieces):
            self.announce([self._call(number, draft.start, "".join(draft.pieces))])

    def content(self) -> Content:
        blocks = self._blocks or [draft.build() for draft in self._drafts]
        calls: list[ToolCall] = []
        thoughts: list[str] = []
        positions: dict[str, int] = {}
        for position, block in enumerate(blocks):
            if is_call(block):
                number, use = len(calls), block["toolUse"]
                streamed = "".join(self._calls[number].pieces) if self._calls else ""
                positions[f"call:{number}"] = position
                calls.append(
                    self._call(number, table(use), streamed or arguments_text(use.get("input")))
                )
            elif "reasoningContent" in block:
                positions.setdefault("reasoning", position)
                reasoning = table(table(block["reasoningContent"]).get("reasoningText"))
                thoughts.append(string(reasoning.get("text")))
            elif _block_text(block):
                positions.setdefault("message", position)
        hosted, citations = tuple(_hosted_calls(blocks)), tuple(_citations(blocks))
        return Content(
            text_of(blocks), "".join(thoughts), calls, blocks, positions, hosted, citations
        )


def _hosted_calls(blocks: list[Json]) -> Iterator[HostedCall]:
    results = [table(block.get("toolResult")) for block in blocks]
    outputs = {label(result.get("toolUseId")): result.get("content") for result in results}
    for block in blocks:
        if "toolUse" in block and not is_call(block):
            use = block["toolUse"]
            call_id = string(use.get("toolUseId"))
            yield HostedCall(
                call_id, string(use.get("name")), use.get("input"), outputs.get(call_id)
            )


def _citations(blocks: list[Json]) -> Iterator[Citation]:
    end = 0
    for separator, block in _passages(blocks):
        start = end + len(separator)
        end = start + len(_block_text(block))
        for each in tables(table(block.get("citationsContent")).get("citations")):
            url = details(details(each.get("location")).get("web")).get("url") or each.get("source")
            quote = "".join(string(part.get("text")) for part in tables(each.get("sourceContent")))
            yield Citation(label(url), label(each.get("title")), quote or None, start, end)
