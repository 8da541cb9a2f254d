"""The replies of Anthropic's Messages API. No I/O."""

from collections.abc import Callable, Sequence
from itertools import groupby

import attrs

from .._core.jsontext import loads
from .._core.messages import Message, ToolCall
from .._core.model import NO_USAGE, Sink, Usage
from ._failures import reported
from ._fields import Json, count, details, malformed, parse, string, table, tables
from ._reply import PARAGRAPH, Content, Reply, arguments_text, is_object, native, tool_call

_FINISH_REASONS = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "pause_turn": "length",  # Unless it is resumed.
    "refusal": "refusal",
}
# The field of a delta that holds its piece, and the field of the block that the pieces make.
_DELTAS = {
    "text_delta": ("text", "text"),
    "input_json_delta": ("partial_json", "input"),
    "thinking_delta": ("thinking", "thinking"),
    "signature_delta": ("signature", "signature"),
}
THINKING = ("thinking", "redacted_thinking")
_HOSTED = "server_tool_use"
_MAX_PAUSES = 10


@attrs.define
class _Draft:
    """A content block while it streams."""

    block: Json
    pieces: dict[str, list[str]] = attrs.Factory(dict)
    discarded: bool = False

    def arguments(self) -> str:
        return "".join(self.pieces.get("input", ())) or arguments_text(self.block.get("input"))

    def call(self, number: int) -> ToolCall:
        block = self.block
        return tool_call(
            number, string(block.get("id")), string(block.get("name")), self.arguments()
        )

    def build(self) -> Json:
        block = dict(self.block)
        for field, pieces in self.pieces.items():
            if field != "input":
                block[field] = string(block.get(field)) + "".join(pieces)
            elif is_object(arguments := self.arguments()):
                block[field] = loads(arguments)
        return block


def text_of(blocks: Sequence[Json]) -> str:
    passages = (
        "".join(string(block.get("text")) for block in group)
        for is_text, group in groupby(blocks, lambda block: block.get("type") == "text")
        if is_text
    )
    return PARAGRAPH.join(filter(None, passages))


def _usage(counts: Json) -> Usage:
    total = NO_USAGE
    # Advisor and compaction passes are billed too, and appear only in `iterations`.
    passes = counts.get("iterations")
    for each in map(details, passes) if passes and type(passes) is list else [counts]:
        read = count(each.get("cache_read_input_tokens"))
        written = count(each.get("cache_creation_input_tokens"))
        fresh, output = count(each.get("input_tokens")), count(each.get("output_tokens"))
        total += Usage(fresh + read + written, output, read, None, written)
    thinking = count(details(counts.get("output_tokens_details")).get("thinking_tokens"))
    return total + Usage(reasoning_tokens=thinking)


def _billed(counts: Json) -> dict[str, int]:
    cache, hosted = details(counts.get("cache_creation")), details(counts.get("server_tool_use"))
    return {
        "cache_write_1h_tokens": count(cache.get("ephemeral_1h_input_tokens")),
        "web_searches": count(hosted.get("web_search_requests")),
    }


class MessagesReply(Reply):
    def __init__(
        self,
        sink: Sink | None,
        on_call: Callable[[ToolCall], None] | None,
        on_arguments: Callable[[str, str, str], None] | None = None,
    ) -> None:
        super().__init__(sink, on_call, on_arguments)
        self._drafts: list[_Draft] = []
        self._open: dict[int, _Draft] = {}
        self._calls: list[_Draft] = []
        self._stop_reason = ""
        self._counts: Json = {}
        self._earlier = NO_USAGE
        self._pauses = 0
        self._interrupted = False

    def read_body(self, body: Json) -> None:
        if body.get("error") or body.get("type") == "error":
            raise reported(body)
        if body.get("content") is None:
            raise malformed("it holds no content")
        self._begin(body)
        self.complete = True

    def read_event(self, name: bytes, data: bytes) -> bool:
        if name == b"ping" or self.complete or data == b"[DONE]":
            return False
        event = parse(data)
        match string(event.get("type")) or name.decode(errors="replace"):
            case "content_block_delta":
                return self._add_delta(self._draft(event), table(event.get("delta")))
            case "content_block_start":
                draft = self._add_block(table(event.get("content_block")))
                self._open[count(event.get("index"))] = draft
            case "content_block_stop":
                self._stop_block(self._draft(event), bool(event.get("incomplete")))
            case "message_start":
                self._begin(table(event.get("message")))
            case "message_delta":
                self._update(table(event.get("delta")), event.get("usage"))
            case "message_stop":
                self.complete = True
            case kind if kind == "error" or event.get("error"):
                raise reported(event)
            case _:
                return False
        return True

    def _begin(self, message: Json) -> None:
        self.identify(message)
        for block in tables(message.get("content")):
            self._add_block(block)
        self._update(message, message.get("usage"))

    def _update(self, message: Json, usage: object) -> None:
        if reason := string(message.get("stop_reason")):
            if reason == "schema_enforcement_failed":  # Its text and calls must be discarded.
                raise reported({"message": f"the model stopped with stop_reason {reason!r}"})
            self._stop_reason = reason
            self.finish_reason = _FINISH_REASONS.get(reason, "stop")
        before = _billed(self._counts)
        self._counts |= {key: value for key, value in details(usage).items() if value is not None}
        self.usage = self._earlier + _usage(self._counts)
        self.billing.note_tier(self._counts)
        # A count replaces the last one of the same request, and adds to those before a pause.
        for unit, number in _billed(self._counts).items():
            self.billing.units[unit] = self.billing.units.get(unit, 0) + number - before[unit]

    def _draft(self, event: Json) -> _Draft:
        draft = self._open.get(count(event.get("index")))
        if draft is None:
            raise malformed("an event is about a block that never started")
        return draft

    def _add_block(self, block: Json) -> _Draft:
        draft = _Draft(block)
        self._drafts.append(draft)
        kind = block.get("type")
        if kind == "text":
            self._speak(string(block.get("text")))
            return draft
        self._interrupted = True
        if kind == "tool_use":
            self._calls.append(draft)
        elif kind == "thinking":
            self.think(string(block.get("thinking")))
        return draft

    def _speak(self, text: str) -> None:
        if text and self._interrupted:
            self._interrupted = False
            if self.said:
                self.say(PARAGRAPH)
        self.say(text)

    def _add_delta(self, draft: _Draft, delta: Json) -> bool:
        kind = string(delta.get("type"))
        if kind == "citations_delta":
            draft.block["citations"] = [
                *tables(draft.block.get("citations")),
                delta.get("citation"),
            ]
        elif kind == "compaction_delta":  # It comes whole.
            draft.block |= {key: value for key, value in delta.items() if key != "type"}
        if kind not in _DELTAS:
            return True
        source, field = _DELTAS[kind]
        piece = string(delta.get(source))
        draft.pieces.setdefault(field, []).append(piece)
        if field == "text" and draft.block.get("type") == "text":
            self._speak(piece)
        elif field == "thinking":
            self.think(piece)
        return bool(piece)

    def _stop_block(self, draft: _Draft, incomplete: bool) -> None:
        is_call = bool(self._calls) and self._calls[-1] is draft
        if incomplete:
            draft.discarded = True
            if is_call:
                self._calls.pop()
        elif is_call:
            # A call with no input yet may be one that the token limit cut off.
            whole = len(self._calls) - (not any(draft.pieces.get("input", ())))
            self.announce(self._calls[n].call(n) for n in range(len(self.announced), whole))

    def resume(self, origin: str) -> Message | None:
        paused = self.complete and self._stop_reason == "pause_turn" and not self._calls
        if not paused or self._pauses == _MAX_PAUSES:
            return None
        self._pauses += 1
        self.complete, self._stop_reason = False, ""
        self._earlier, self._counts, self._open = self.usage, {}, {}
        content = self.content()
        return Message("assistant", content.text, native=native(origin, content))

    def content(self) -> Content:
        blocks: list[Json] = []
        calls: list[ToolCall] = []
        positions: dict[str, int] = {}
        for draft in self._drafts:
            if draft.discarded:
                continue
            kind = draft.block.get("type")
            if kind == "tool_use":
                positions[f"call:{len(calls)}"] = len(blocks)
                calls.append(draft.call(len(calls)))
            elif kind == "text":
                positions.setdefault("message", len(blocks))
            elif kind in THINKING:
                positions.setdefault("reasoning", len(blocks))
            blocks.append(draft.build())
        if self._stop_reason == "max_tokens" and blocks and blocks[-1].get("type") == _HOSTED:
            blocks.pop()  # It will never have a result, and is refused without one.
        return Content(text_of(blocks), "".join(self.thought), calls, blocks, positions)
