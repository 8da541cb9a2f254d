"""Reading the replies of Chat Completions, in the dialects of its many servers. No I/O."""

from collections.abc import Iterator
from typing import Literal

import attrs
import msgspec

from .._core.messages import ToolCall
from .._core.model import CUT_SHORT, HostedCall
from ._calls import (
    Arguments,
    ambiguous,
    arguments_text,
    identifier,
    meaning,
    parsed,
    tool_call,
)
from ._failures import reported
from ._fields import Json, details, label, malformed, objects, parse, string, table, tables
from ._reply import Content, Reply, finish_reason, openai_citation, openai_usage

_FAILED = (
    "error",
    "abort",
    "network_error",
    "insufficient_system_resource",
    "function_call_filter",
)


# Nearly every event of a stream is a piece of text and nothing else. These types match only such
# events: every other field that `ChatReply` reads must be null or missing.
class _TextDelta(msgspec.Struct, gc=False):
    content: str
    reasoning: None = None
    reasoning_content: None = None
    reasoning_details: tuple[()] | None = None
    refusal: None = None
    extra_content: None = None
    tool_calls: None = None
    function_call: None = None
    annotations: tuple[()] | None = None
    executed_tools: None = None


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


@attrs.define(eq=False)
class _Draft:
    """A call while it streams."""

    number: int
    choice: int
    # The call that had this one's index, if no id or name tells the two apart.
    rival: "_Draft | None" = None
    id: str = ""
    name: str = ""
    arguments: Arguments = attrs.Factory(Arguments)
    fragments: int = 0
    # Its arguments are not published until it is known to be a new call.
    may_be_repeat: bool = False
    extra_content: object = None


class _Repeats:
    """Tells a new call from one that the server has only stated again."""

    def __init__(self, streamed: bool) -> None:
        self._streamed = streamed
        self._first: dict[object, _Draft] = {}

    def is_repeat(self, draft: _Draft, call: ToolCall) -> bool:
        """Raises `ModelError` if that cannot be told."""
        key = meaning(call)
        if draft.id and self._first.setdefault((draft.id, key), draft) is not draft:
            return True
        twin, rival = self._first.setdefault(key, draft), draft.rival
        if twin is draft:
            if rival is not None and rival.id:
                raise ambiguous(f"a call of {call.name} came twice, with different arguments")
            return False
        if self._streamed and twin.id and not draft.id:
            return True
        if rival is twin and twin.fragments > 1 and draft.fragments == 1:
            return True
        if rival is not None or twin.choice != draft.choice:
            raise ambiguous(f"a call of {call.name} came twice, and may be one call or two")
        return False


def _index(value: object) -> int | None:
    if type(value) is str and value.isascii() and value.isdigit() and len(value) < 10:
        return int(value)
    return int(value) if type(value) is int or type(value) is float else None


@attrs.define(eq=False, repr=False)
class ChatReply(Reply):
    _streamed: bool = True
    _answered: bool = False
    _refused: bool = False
    _drafts: list[_Draft] = attrs.Factory(list)
    # By choice and index. The index `None` gives a choice's latest call.
    _by_index: dict[tuple[int, int | None], _Draft] = attrs.Factory(dict)
    _by_id: dict[str, _Draft] = attrs.Factory(dict)
    _checked: int = 0
    _repeats: _Repeats = attrs.Factory(lambda: _Repeats(streamed=True))
    _legacy_call: list[Json] = attrs.Factory(list)
    _other_texts: dict[int, list[str]] = attrs.Factory(dict)
    _reasoning_field: str | None = None
    _details: list[tuple[Json, list[str]]] = attrs.Factory(list)
    _extra_content: object = None
    _annotations: list[Json] = attrs.Factory(list)
    _executed: dict[int, Json] = attrs.Factory(dict)

    def read_body(self, body: Json) -> None:
        self._streamed = False
        self._read(body)
        self.complete = True

    def read_event(self, name: bytes, data: bytes) -> bool:
        # The first event with text takes the slow path, which reads the reply's id and model.
        if self.said and not (name or self.complete):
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
        return self._read(chunk)

    def read_end(self) -> None:
        self.complete |= self.finish_reason is not None  # Some servers never send [DONE].

    def _read(self, body: Json) -> bool:
        if body.get("error") or body.get("object") == "error":
            raise reported(body)
        if not (self.id and self.model):
            self.identify(body)
        usage = body.get("usage") or ("x_groq" in body and details(body["x_groq"]).get("usage"))
        if usage:
            self.usage = openai_usage(details(usage), "prompt", "completion")
        progress = False
        # Unless alternatives were requested, the choices are parts of one reply: some gateways
        # put the text in the first, and each call in another.
        for position, choice in enumerate(tables(body.get("choices"))):
            number = (self._streamed and _index(choice.get("index"))) or position
            if not (number and self.asked.alternatives):
                progress |= self._read_choice(choice, number)
        return progress

    def _read_choice(self, choice: Json, number: int) -> bool:
        if choice.get("error"):
            raise reported({"error": choice["error"]})
        progress = False
        message = choice.get("delta" if self._streamed else "message")
        if self._streamed and not message and (whole := details(choice.get("message"))):
            # A stream may give, or repeat, the whole message in one event.
            repeats = self.said or self.thought
            message = {"tool_calls": whole.get("tool_calls")} if repeats else whole
        if message is not None:
            self._answered = True
            progress = self._read_message(table(message), number)
        if reason := string(choice.get("finish_reason")):
            self._end(reason)
        return progress

    def _end(self, reason: str) -> None:
        word = reason.partition(":")[0]  # Gemini adds its own word for the cause.
        if word.lower() in _FAILED:
            raise reported({"message": f"the model stopped with finish_reason {reason!r}"})
        if self.finish_reason not in CUT_SHORT:
            self.finish_reason = finish_reason(word)
        if self.finish_reason not in CUT_SHORT:
            self.announce(self._unannounced())

    def _read_message(self, message: Json, choice: int) -> bool:
        content = message.get("content")
        progress = bool(content)
        if not message.keys() <= {"role", "content", "tool_calls"}:
            progress |= self._read_extras(message)
        if calls := message.get("tool_calls"):
            progress |= self._read_calls(calls, choice)
        say = self._other_texts.setdefault(choice, []).append if choice else self.say
        if type(content) is not list:
            say(string(content))
            return progress
        for part in tables(content):
            if part.get("type") == "thinking":
                self._reasoning_field = "content"
                inner = part.get("thinking")
                for piece in tables(inner) if type(inner) is list else [{"text": inner}]:
                    self.think(string(piece.get("text")))
            elif part.get("type") == "text":
                say(string(part.get("text")))
        return progress

    def _read_extras(self, message: Json) -> bool:
        if message.get("reasoning_content") is not None:
            self._reasoning_field = "reasoning_content"
        reasoning = label(message.get("reasoning_content")) or ""
        if not reasoning and (reasoning := label(message.get("reasoning")) or ""):
            self._reasoning_field = "reasoning"
        self.think(reasoning)
        reasoning_details = tables(message.get("reasoning_details"))
        for detail in reasoning_details:
            text = self._add_detail(detail, whole=not self._streamed)
            if not reasoning:
                self.think(text)
        if refusal := string(message.get("refusal")):
            self._refused = True
            self.say(refusal)
        self._extra_content = message.get("extra_content") or self._extra_content
        self._annotations += objects(message.get("annotations"))
        for tool in objects(message.get("executed_tools")):  # Groq's hosted tools.
            self._executed.setdefault(_index(tool.get("index")) or 0, {}).update(tool)
        if any((legacy := details(message.get("function_call"))).values()):
            self._legacy_call.append({"function": legacy})
        return bool(reasoning or reasoning_details or refusal or legacy)

    def _read_calls(self, calls: object, choice: int) -> bool:
        calls = parsed(calls) if type(calls) is str else calls
        for fragment in [calls] if type(calls) is dict else tables(calls):
            self._add_fragment(fragment, choice)
        return bool(calls)

    def _add_detail(self, detail: Json, whole: bool) -> str:
        """Join the pieces of a `reasoning_details` entry, whose signature covers all its text."""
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

    def _add_fragment(self, fragment: Json, choice: int) -> None:
        function = fragment.get("function", fragment)
        function = table(parsed(function) if type(function) is str else function)
        call_id, name = identifier(fragment.get("id")), identifier(function.get("name"))
        piece, index = arguments_text(function.get("arguments")), _index(fragment.get("index"))
        previous = self._by_index.get((choice, index)) if self._streamed else None
        draft = self._continued(previous, choice, call_id, name, piece) if self._streamed else None
        if draft is None:
            if self._streamed:
                self.announce(self._unannounced())
            alike = previous and name == previous.name and call_id in ("", previous.id)
            draft = _Draft(len(self._drafts), choice, previous if alike else None)
            has_old_id = call_id in self._by_id if call_id else self._by_id
            draft.may_be_repeat = bool(alike or has_old_id)
            self._drafts.append(draft)
            self._by_index[choice, None] = draft
        self._by_index[choice, index] = draft
        if not draft.id or not (draft.arguments or piece):
            draft.id = _extended(draft.id, call_id)
        draft.name = _extended(draft.name, name)
        draft.extra_content = fragment.get("extra_content") or draft.extra_content
        draft.arguments.add(piece)
        draft.fragments += 1
        if draft.id:
            self._by_id[draft.id] = draft
        if draft.name and not draft.may_be_repeat:
            self._show(draft, final=False)

    def _continued(
        self, previous: _Draft | None, choice: int, call_id: str, name: str, piece: str
    ) -> _Draft | None:
        """Return the call that a fragment belongs to, or `None` if it starts one.

        `previous` is the latest call with the fragment's index. Some servers give every call the
        same index, some give every fragment a new index or a new id, and some give no ids.
        """
        known = self._by_id.get(call_id)
        if known is not None and known is not previous and name in ("", known.name):
            if not name:
                return known
            return None if known.arguments.is_whole() else known
        if previous is None:
            latest = self._by_index.get((choice, None))
            starts = name or call_id or (latest and latest.arguments and piece.startswith("{"))
            return None if starts else latest
        if not (name and previous.name):
            names_another = not piece and previous.arguments and call_id not in ("", previous.id)
            return None if names_another and previous.id else previous
        new_id = bool(call_id and previous.id and call_id != previous.id)
        if name != previous.name:
            return previous if self._is_part_of_name(previous, name, new_id) else None
        if new_id:
            return None
        if previous.arguments.is_followed_by(piece):
            is_placeholder = previous.id and {} in (
                parsed(piece),
                parsed(previous.arguments.text()),
            )
            return previous if is_placeholder else None
        return previous

    def _is_part_of_name(self, draft: _Draft, name: str, new_id: bool) -> bool:
        offered, longer = self.asked.tool_names, _extended(draft.name, name)
        if draft.arguments.is_whole() and (draft.name in offered or not offered):
            return False
        if any(each.startswith(longer) for each in offered):
            return not (new_id and draft.name in offered)
        return not (new_id or draft.name in offered)

    def _call(self, draft: _Draft) -> ToolCall:
        call_id = draft.id or self.invent_id(draft.number)
        return tool_call(call_id, draft.name, draft.arguments.text())

    def _show(self, draft: _Draft, final: bool) -> None:
        if self._streamed and (piece := draft.arguments.unshown(final)):
            self.show_arguments(draft.id or self.invent_id(draft.number), draft.name, piece)

    def _unannounced(self) -> Iterator[ToolCall]:
        while self._checked < len(self._drafts):
            draft = self._drafts[self._checked]
            if not draft.arguments:  # Calls may interleave, so its arguments may still come.
                return
            call = self._call(draft)
            self._checked += 1
            if not self._repeats.is_repeat(draft, call):
                self._show(draft, final=True)
                yield call

    def _text(self) -> str:
        """Return the first choice's text. Another choice's counts only if that one has none."""
        texts = {0: "".join(self.said)} | {n: "".join(t) for n, t in self._other_texts.items()}
        speakers = [number for number, text in sorted(texts.items()) if text]
        if len(set(map(texts.get, speakers))) > 1 and any(d.choice for d in self._drafts):
            raise ambiguous("its choices may be alternatives, or parts of one reply")
        return texts[speakers[0]] if speakers else ""

    def content(self) -> Content:
        if not self._answered and self.finish_reason not in CUT_SHORT:
            raise malformed("it holds no message")
        if not self._drafts:
            for fragment in self._legacy_call:
                self._add_fragment(fragment, 0)
        if self._refused:
            self.finish_reason = "refusal"
        if self.finish_reason == "tool_calls" and not self._drafts:
            raise malformed("its finish_reason announces a tool call, but it holds none")
        text, reasoning = self._text(), "".join(self.thought)
        positions = {"message": 0, "reasoning": 0} if reasoning or self._details else {"message": 0}
        calls: list[ToolCall] = []
        parts = [self._message(text, reasoning)]
        repeats = _Repeats(self._streamed)
        for draft in self._drafts:
            call = self._call(draft)
            if len(self._drafts) == 1 or not repeats.is_repeat(draft, call):
                self._show(draft, final=True)
                positions[f"call:{len(calls)}"] = len(parts)
                calls.append(call)
                parts.append(call_part(call.id, call.name, call.arguments, draft.extra_content))
        hosted = tuple(_hosted_call(*each) for each in self._executed.items())
        citations = tuple(
            openai_citation(details(each.get("url_citation")) or each, 0)
            for each in self._annotations
            if each.get("type") == "url_citation"
        )
        return Content(text, reasoning, calls, parts, positions, hosted, citations)

    def _message(self, text: str, reasoning: str) -> Json:
        message: Json = {"role": "assistant", "content": text or None}
        if self._reasoning_field == "content":
            thinking = {"type": "thinking", "thinking": [{"type": "text", "text": reasoning}]}
            message["content"] = [thinking, *text_parts(text)]
        elif self._reasoning_field:
            message[self._reasoning_field] = reasoning
        if self._details:
            message["reasoning_details"] = [
                {**detail, _detail_field(detail): "".join(pieces)} if any(pieces) else detail
                for detail, pieces in self._details
            ]
        if self._extra_content:
            message["extra_content"] = self._extra_content
        return message


def _extended(so_far: str, piece: str) -> str:
    """Add a piece to an id or a name. A server may also repeat everything so far."""
    if len(so_far) > 1000:  # No real one is so long, and joining more would take quadratic time.
        return so_far
    return piece if piece.startswith(so_far) else so_far + piece


def _hosted_call(index: int, tool: Json) -> HostedCall:
    name = label(tool.get("name")) or label(tool.get("type")) or "tool"
    arguments = parsed(arguments_text(tool.get("arguments")))
    return HostedCall(f"{name}_{index}", name, arguments, tool.get("output"))


def _detail_field(detail: Json) -> str:
    return "summary" if detail.get("type") == "reasoning.summary" else "text"


def text_parts(text: str) -> list[Json]:
    return [{"type": "text", "text": text}] if text else []


def call_part(call_id: str, name: str, arguments: str, extra_content: object) -> Json:
    part = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return {**part, "extra_content": extra_content} if extra_content else part
