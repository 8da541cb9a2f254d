"""Reading the replies of Anthropic's Messages API. No I/O."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import attrs

from .._core.jsontext import loads
from .._core.messages import Message, ToolCall
from .._core.model import NO_USAGE, Citation, HostedCall, Usage
from ._calls import Arguments, arguments_text, identifier, is_new, is_object, tool_call
from ._failures import reported
from ._fields import Json, count, details, label, malformed, objects, parse, string, table, tables
from ._reply import PARAGRAPH, Content, Reply, finish_reason, native

# For each type of delta that adds text to a block, the name of the field in both.
_DELTAS = {"text_delta": "text", "thinking_delta": "thinking", "signature_delta": "signature"}
THINKING = ("thinking", "redacted_thinking")
_HOSTED = ("server_tool_use", "mcp_tool_use")
_MAX_PAUSES = 10


@attrs.define
class _Draft:
    """A content block while it streams."""

    block: Json
    pieces: dict[str, list[str]] = attrs.Factory(dict)
    arguments: Arguments = attrs.Factory(Arguments)
    discarded: bool = False

    def call(self) -> ToolCall:
        arguments = self.arguments.text() or arguments_text(self.block.get("input"))
        return tool_call(self.block["id"], identifier(self.block.get("name")), arguments)

    def build(self) -> Json:
        block = dict(self.block)
        for field, pieces in self.pieces.items():
            block[field] = string(block.get(field)) + "".join(pieces)
        if self.arguments and is_object(arguments := self.arguments.text()):
            block["input"] = loads(arguments)
        return block


def text_of(blocks: Sequence[Json]) -> str:
    passages = (
        "".join(string(block.get("text")) for block in group)
        for is_text, group in groupby(blocks, lambda block: block.get("type") == "text")
        if is_text
    )
    return PARAGRAPH.join(filter(None, passages))


def _citations(blocks: Sequence[Json]) -> Iterator[Citation]:
    end, interrupted = 0, False
    for block in blocks:
        if block.get("type") != "text":
            interrupted = True
        elif text := string(block.get("text")):
            start = end + len(PARAGRAPH) if end and interrupted else end
            end, interrupted = start + len(text), False
            for each in objects(block.get("citations")):
                url = label(each.get("url")) or label(each.get("source"))
                title = label(each.get("title")) or label(each.get("document_title"))
                yield Citation(url, title, label(each.get("cited_text")), start, end)


def _hosted_calls(blocks: Sequence[Json]) -> Iterator[HostedCall]:
    results = {label(block.get("tool_use_id")): block.get("content") for block in blocks}
    for block in blocks:
        if block.get("type") in _HOSTED:
            call_id, name = identifier(block.get("id")), identifier(block.get("name"))
            yield HostedCall(call_id, name, block.get("input"), results.get(call_id))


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


@attrs.define(eq=False, repr=False)
class MessagesReply(Reply):
    _drafts: list[_Draft] = attrs.Factory(list)
    _open: dict[int, _Draft] = attrs.Factory(dict)
    _calls: list[_Draft] = attrs.Factory(list)
    _announced_ids: set[str] = attrs.Factory(set)
    _streamed: bool = True
    _stop_reason: str = ""
    _counts: Json = attrs.Factory(dict)
    _earlier: Usage = NO_USAGE
    _pauses: int = 0
    _interrupted: bool = False

    def read_body(self, body: Json) -> None:
        if body.get("error") or body.get("type") == "error":
            raise reported(body)
        if body.get("content") is None:
            raise malformed("it holds no content")
        self._streamed = False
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
            # A pause that comes with calls ends when their results are sent.
            goes_on = reason == "pause_turn" and self._calls
            self.finish_reason = "tool_calls" if goes_on else finish_reason(reason)
        before = _billed(self._counts)
        self._counts |= {key: value for key, value in details(usage).items() if value is not None}
        self.usage = self._earlier + _usage(self._counts)
        self.billing.note_tier(self._counts)
        # A count replaces earlier ones of the same request, but adds to those from before a pause.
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
            block["id"] = identifier(block.get("id")) or self.invent_id(len(self._drafts))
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
        if kind == "input_json_delta":
            piece = arguments_text(delta.get("partial_json"))
            draft.arguments.add(piece)
            self._show(draft, final=False)
            return bool(piece)
        if kind == "citations_delta":
            if type(draft.block.get("citations")) is not list:
                draft.block["citations"] = []
            draft.block["citations"].append(delta.get("citation"))
        elif kind == "compaction_delta":  # It is never split.
            draft.block |= {key: value for key, value in delta.items() if key != "type"}
        if (field := _DELTAS.get(kind)) is None:
            return True
        piece = string(delta.get(field))
        draft.pieces.setdefault(field, []).append(piece)
        if field == "text" and draft.block.get("type") == "text":
            self._speak(piece)
        elif field == "thinking":
            self.think(piece)
        return bool(piece)

    def _show(self, draft: _Draft, final: bool) -> None:
        if self._streamed and draft.block.get("type") == "tool_use":
            if final and not draft.arguments and draft.block.get("input"):
                draft.arguments.replace(arguments_text(draft.block["input"]))
            name = identifier(draft.block.get("name"))
            self.show_arguments(draft.block["id"], name, draft.arguments.unshown(final))

    def _stop_block(self, draft: _Draft, incomplete: bool) -> None:
        is_call = bool(self._calls) and self._calls[-1] is draft
        if incomplete:
            draft.discarded = True
            if is_call:
                self._calls.pop()
        elif is_call:
            self._show(draft, final=True)
            # A call with no input yet may be one that the token limit cut off.
            self.announce(self._unannounced(len(self._calls) - (not draft.arguments)))

    def _unannounced(self, end: int) -> Iterator[ToolCall]:
        for number in range(len(self.announced), end):
            call = self._calls[number].call()
            if call.id in self._announced_ids:  # It may be a repeat, which `content` decides.
                return
            self._announced_ids.add(call.id)
            yield call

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
        seen: set[object] = set()
        for draft in self._drafts:
            if draft.discarded:
                continue
            kind = draft.block.get("type")
            if kind == "tool_use":
                call = draft.call()
                if not is_new(call, seen):
                    continue
                positions[f"call:{len(calls)}"] = len(blocks)
                calls.append(call)
            elif kind == "text":
                positions.setdefault("message", len(blocks))
            elif kind in THINKING:
                positions.setdefault("reasoning", len(blocks))
            blocks.append(draft.build())
        if self.finish_reason == "tool_calls" and not calls:
            self.finish_reason = "incomplete"
        cut_off = self.complete and self.finish_reason in ("length", "incomplete")
        if cut_off and blocks and blocks[-1].get("type") in _HOSTED:
            blocks.pop()  # It will never have a result, and is refused without one.
        text, reasoning = text_of(blocks), "".join(self.thought)
        hosted, citations = tuple(_hosted_calls(blocks)), tuple(_citations(blocks))
        return Content(text, reasoning, calls, blocks, positions, hosted, citations)
