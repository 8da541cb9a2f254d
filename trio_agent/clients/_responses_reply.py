"""Reading the replies of OpenAI's Responses API, and of servers that follow it. No I/O."""

import itertools
from collections.abc import Iterator, Sequence

import attrs

from .._core.messages import ToolCall
from .._core.model import CUT_SHORT, Citation, HostedCall
from ._calls import Arguments, arguments_text, identifier, is_new, parsed, tool_call
from ._failures import reported
from ._fields import Json, count, details, label, malformed, objects, parse, string, table, tables
from ._reply import (
    PARAGRAPH,
    Content,
    Reply,
    finish_reason,
    openai_citation,
    openai_usage,
)

# The type of item that each kind of delta belongs to.
_DELTAS = {
    "response.output_text.delta": "message",
    "response.refusal.delta": "message",
    "response.function_call_arguments.delta": "function_call",
    "response.reasoning_summary_text.delta": "reasoning",
    "response.reasoning_text.delta": "reasoning",
    "response.reasoning.delta": "reasoning",
}
_ENDINGS = ("response.completed", "response.incomplete", "response.failed", "response.done")
_KEEP_ALIVES = ("", "ping", "keepalive", "response.in_progress", "response.queued")
# The provider waits for an answer to these, which only a function tool could give.
_UNANSWERABLE = (
    "apply_patch_call",
    "computer_call",
    "custom_tool_call",
    "local_shell_call",
    "mcp_approval_request",
    "shell_call",
)
# The fields in which hosted tools report what they were given, and what they gave.
_HOSTED_INPUTS = ("action", "arguments", "queries", "code", "revised_prompt")
_HOSTED_OUTPUTS = ("output", "outputs", "results", "result", "tools", "error")


@attrs.define(eq=False)
class _Draft:
    """An output item while it streams."""

    item: Json
    pieces: list[str] = attrs.Factory(list)
    done: bool = False
    arguments: Arguments = attrs.Factory(Arguments)
    # For a function call, its place among the function calls.
    number: int = 0

    def build(self) -> Json:
        item, text, kind = self.item, "".join(self.pieces), self.item.get("type")
        if kind == "function_call":
            given, text = item.get("arguments"), self.arguments.text()
            return {**item, "arguments": (given or text) if self.done else (text or given)}
        if kind == "message" and text and not (self.done and item.get("content")):
            part = {"type": "output_text", "text": text, "annotations": []}
            return {**item, "role": "assistant", "content": [part]}
        if kind == "reasoning" and not self.done:
            # Its id and encrypted content are provisional, and must never be sent back.
            return {"type": kind, "summary": [{"type": "summary_text", "text": text}]}
        return item


def text_of(items: Sequence[Json]) -> str:
    texts = (
        "".join(string(part.get("text", part.get("refusal"))) for part in _parts(item, "content"))
        for item in items
        if item.get("type") == "message"
    )
    return PARAGRAPH.join(filter(None, texts))


def _parts(item: Json, field: str) -> list[Json]:
    value = item.get(field)
    return [{"text": value}] if type(value) is str else tables(value)


def _call_id(item: Json) -> str:
    return identifier(item.get("call_id") or item.get("id"))


def has_result(item: Json) -> bool:
    """Whether a function call item carries its own result, because a gateway ran it."""
    return item.get("output") is not None or item.get("error") is not None


def _first(item: Json, fields: Sequence[str]) -> object:
    return next((item[field] for field in fields if item.get(field) is not None), None)


def _hosted_call(item: Json, result: Json) -> HostedCall:
    name = label(item.get("name")) or string(item["type"]).removesuffix("_call")
    given = _first(item, _HOSTED_INPUTS)
    if type(given) is str and "arguments" in item:
        given = parsed(given)
    return HostedCall(_call_id(item), name, given, _first(result, _HOSTED_OUTPUTS))


def _citations(items: Sequence[Json]) -> Iterator[Citation]:
    offset = 0
    for item in items:
        if item.get("type") == "message" and text_of([item]):
            for part in _parts(item, "content"):
                for annotation in objects(part.get("annotations")):
                    if string(annotation.get("type")).endswith("citation"):
                        yield openai_citation(annotation, offset)
                offset += len(string(part.get("text", part.get("refusal"))))
            offset += len(PARAGRAPH)


@attrs.define(eq=False, repr=False)
class ResponsesReply(Reply):
    _output: list[Json] = attrs.Factory(list)
    _drafts: list[_Draft] = attrs.Factory(list)
    _calls: list[_Draft] = attrs.Factory(list)
    _checked: int = 0
    _seen: set[object] = attrs.Factory(set)
    _known: dict[tuple[str, object], _Draft] = attrs.Factory(dict)
    _speaking: _Draft | None = None
    _thinking: object = None

    def read_body(self, body: Json) -> None:
        self._end(body)
        if "output" not in body and "output_items" not in body:
            raise malformed("it holds no output")
        if body.get("status") in ("queued", "in_progress"):
            raise reported({"status_code": 400, "message": "a background reply must be streamed"})

    def read_event(self, name: bytes, data: bytes) -> bool:
        if data == b"[DONE]" or name == b"ping":
            return False
        event = parse(data)
        kind = string(event.get("type")) or name.decode(errors="replace") or self._kind(event)
        if item_type := _DELTAS.get(kind):
            return self._add_delta(item_type, event, kind)
        if kind in ("response.output_item.added", "response.output_item.done"):
            self._add_item(table(event.get("item")), event, kind.endswith("done"))
        elif kind in _ENDINGS:
            response = table(event.get("response", event))
            self._end({"status": kind.removeprefix("response."), **response})
        elif kind in ("error", "response.error") or (not kind and event.get("error")):
            raise reported(event)
        elif kind == "response.function_call_arguments.done":
            draft = self._find("function_call", event.get("item_id"), event)
            draft.item["name"] = draft.item.get("name") or event.get("name")
            draft.arguments.replace(arguments_text(event.get("arguments")))
        elif kind == "response.created":
            self.identify(details(event.get("response")))
        return kind not in _KEEP_ALIVES

    def _kind(self, event: Json) -> str:
        """Tell the type of an event that has neither a type nor a name from its fields."""
        if status := label(details(event.get("response")).get("status")):
            is_open = status in ("queued", "in_progress")
            return "response.created" if is_open else "response.completed"
        if item := details(event.get("item")):
            is_done = item.get("status") in ("completed", "failed", "incomplete")
            return "response.output_item.done" if is_done else "response.output_item.added"
        if "delta" not in event:
            return ""
        item_id = label(event.get("item_id"))
        kinds = (
            kind for kind, item in _DELTAS.items() if item_id and (item, item_id) in self._known
        )
        return next(kinds, "response.output_text.delta")

    def _find(self, kind: str, item_id: object, event: Json, new: bool = False) -> _Draft:
        """Return the draft that an event is about, which has an id, an index, both or neither."""
        item_id = label(item_id)
        draft = self._known.get((kind, item_id)) if item_id and not new else None
        if draft is not None:
            return draft
        index = event.get("output_index")
        index = index if type(index) is int else None
        draft = None if new else self._known.get((kind, index))
        if draft is None or draft.done:
            draft = _Draft({"type": kind})
            self._drafts.append(draft)
            if kind == "function_call":
                draft.number = len(self._calls)
                self._calls.append(draft)
            self._known[kind, index] = self._known[kind, None] = draft
        self._known[kind, item_id] = draft
        return draft

    def _add_delta(self, item_type: str, event: Json, kind: str) -> bool:
        is_call = item_type == "function_call"
        delta = (arguments_text if is_call else string)(event.get("delta"))
        if not delta:
            return False
        draft = self._find(item_type, event.get("item_id"), event)
        if is_call:
            draft.arguments.add(delta)
            self._show(draft, final=False)
            return True
        draft.pieces.append(delta)
        if item_type == "message":
            if draft is not self._speaking and self.said:
                self.say(PARAGRAPH)
            self._speaking = draft
            self.say(delta)
            if kind == "response.refusal.delta":
                self.finish_reason = "refusal"
        elif item_type == "reasoning":
            passage = draft, kind, event.get("summary_index"), event.get("content_index")
            if passage != self._thinking and self.thought:
                self.think(PARAGRAPH)
            self._thinking = passage
            self.think(delta)
        return True

    def _add_item(self, item: Json, event: Json, done: bool) -> None:
        kind = string(item.get("type"))
        draft = self._find(kind, item.get("call_id") or item.get("id"), event, new=not done)
        if item_id := label(item.get("id")):
            self._known[kind, item_id] = draft
        draft.item, draft.done = item, done
        if done and kind == "function_call":
            draft.arguments.replace(arguments_text(item.get("arguments")))
            self.announce(self._unannounced())

    def _may_be_hosted(self, item: Json) -> bool:
        """Whether a function call may be one that the application is not to run."""
        return has_result(item)

    def _call(self, number: int, item: Json) -> ToolCall:
        call_id = _call_id(item) or self.invent_id(number)
        return tool_call(
            call_id, identifier(item.get("name")), arguments_text(item.get("arguments"))
        )

    def _show(self, draft: _Draft, final: bool) -> None:
        name = identifier(draft.item.get("name"))
        if name and not self._may_be_hosted(draft.item):
            call_id = _call_id(draft.item) or self.invent_id(draft.number)
            self.show_arguments(call_id, name, draft.arguments.unshown(final))

    def _unannounced(self) -> Iterator[ToolCall]:
        while self._checked < len(self._calls):
            draft = self._calls[self._checked]
            # A call that was not offered may prove to be the server's own, so it waits for the end.
            offered = self.asked.tool_names
            if not draft.done or draft.item.get("status") == "incomplete":
                return
            if not has_result(draft.item):
                call = self._call(draft.number, draft.build())
                if self._may_be_hosted(draft.item) or (offered and call.name not in offered):
                    return
                if is_new(call, self._seen):
                    self._show(draft, final=True)
                    yield call
            self._checked += 1

    def _end(self, response: Json) -> None:
        status = response.get("status")
        if response.get("error") or status in ("failed", "cancelled"):
            error = response.get("error") or {"message": f"the response's status is {status}"}
            raise reported(
                {"error": error} if "output" in response else {**response, "error": error}
            )
        self.identify(response)
        if usage := details(response.get("usage")):
            self.usage = openai_usage(usage, "input", "output")
        if searches := details(details(response.get("tool_usage")).get("web_search")):
            self.billing.units["web_searches"] = count(searches.get("num_requests"))
        self._output = (
            tables(response.get("output") or response.get("output_items")) or self._output
        )
        if status == "incomplete":
            reason = label(details(response.get("incomplete_details")).get("reason")) or "length"
            known = finish_reason(reason)
            self.finish_reason = known if known in CUT_SHORT else "incomplete"
        elif reason := label(response.get("finish_reason")) or "":
            self.finish_reason = self.finish_reason or finish_reason(reason)
        elif status and status not in ("completed", "done", "requires_action"):
            self.finish_reason = "incomplete"
        self.finish_reason = self.finish_reason or "stop"
        self.complete = True

    def _items(self) -> list[Json]:
        """Return the final event's items, unless it left out something that was streamed."""
        items = self._output
        listed = sum(item.get("type") == "function_call" for item in items)
        if not items or listed < len(self._calls) or (self.said and not text_of(items)):
            return [draft.build() for draft in self._drafts]
        return items

    def _is_deferred(self, item: Json, items: list[Json]) -> bool:
        """Whether a function call is to one of the server's own tools, which it did not run."""
        return False

    def content(self) -> Content:
        items = self._items()
        results = {
            _call_id(item): item for item in items if string(item.get("type")).endswith("_output")
        }
        results.pop("", None)
        calls: list[ToolCall] = []
        hosted: list[HostedCall] = []
        positions: dict[str, int] = {}
        seen: set[object] = set()
        numbers = itertools.count()
        for position, item in enumerate(items):
            kind = string(item.get("type"))
            result = results.get(_call_id(item)) if results else None
            if kind == "function_call":
                call = self._call(next(numbers), item)
                if result or has_result(item) or self._is_deferred(item, items):
                    hosted.append(_hosted_call(item, result or item))
                elif is_new(call, seen):
                    positions[f"call:{len(calls)}"] = position
                    calls.append(call)
            elif kind == "reasoning":
                positions.setdefault(kind, position)
            elif kind == "message":
                positions[kind] = position
            elif kind in _UNANSWERABLE and result is None:
                self.finish_reason = "incomplete"
            elif kind.endswith("_call") or ":" in kind:  # OpenRouter's have types such as "a:b".
                hosted.append(_hosted_call(item, result or item))
        self._note_state(items)
        for draft in self._calls:
            if draft.number >= self._checked and _call_id(draft.item) not in results:
                self._show(draft, final=True)
        return Content(
            text_of(items),
            "".join(self.thought) or _reasoning_of(items),
            calls,
            items,
            positions,
            tuple(hosted),
            tuple(_citations(items)),
        )

    def _note_state(self, items: list[Json]) -> None:
        """Note what the items say about how the reply ended, and about its price."""
        searches = 0
        for item in items:
            kind = item.get("type")
            if kind == "web_search_call":  # Opening a page, or looking in one, is free.
                searches += details(item.get("action")).get("type") == "search"
            is_cut = kind in ("function_call", "message") and item.get("status") == "incomplete"
            if is_cut and self.finish_reason not in CUT_SHORT:
                self.finish_reason = "length"
            if kind == "message" and any(
                p.get("type") == "refusal" for p in _parts(item, "content")
            ):
                self.finish_reason = "refusal"
        self.billing.units.setdefault("web_searches", searches)


def _reasoning_of(items: Sequence[Json]) -> str:
    passages = (
        string(part.get("text"))
        for item in items
        if item.get("type") == "reasoning"
        for part in _parts(item, "content") or _parts(item, "summary")
    )
    return PARAGRAPH.join(filter(None, passages))
