"""Makes any list of messages one that a provider will accept, and estimates its size."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence, Set

import attrs

from .jsontext import encode, loads, valid_json_text, valid_text
from .messages import Message, ToolCall

# What a message and an attachment are taken to cost, in bytes of text.
FRAMING = 16
ATTACHMENT = 6000

REVIEW_ID = "review:"  # the start of a held reply's id, which no call's id may share
NOT_RUN = "This call did not run."
INTERRUPTED = "This call was interrupted and has no result. Its work may or may not have happened."


def with_unique_ids(calls: Sequence[ToolCall], taken: Set[str]) -> list[ToolCall]:
    """`calls`, with a new id for each whose own is empty, repeated or in `taken`.

    An id is also replaced if it could be mistaken for the id of a review, or for that of a call
    inside another call, which looks like `"outer/inner"`.
    """
    unique: dict[str, ToolCall] = {}
    roots: Counter[str] | None = None
    for call in calls:
        call_id, number = valid_text(call.id or ""), len(taken) + len(unique)
        if "/" in call_id:
            roots = roots or Counter((each.id or "").partition("/")[0] for each in calls)
            call_id = "" if roots[call_id.partition("/")[0]] > 1 else call_id
        if call_id.startswith(REVIEW_ID):
            call_id = ""
        while not call_id or call_id in taken or call_id in unique:
            number += 1
            call_id = f"call_{number}"
        name = valid_text(call.name or "") or "unnamed"
        same = call_id == call.id and name == call.name
        unique[call_id] = call if same else ToolCall(call_id, name, call.arguments)
    return list(unique.values())


def sendable(messages: Iterable[Message]) -> list[Message]:
    """Repair `messages`: one result for each call, in call order, unique ids, valid text and JSON.

    A call with no result gets an error result, and a result with no call is dropped. Messages
    that need no repair are returned as they are.
    """
    groups: list[tuple[Message, defaultdict[str | None, deque[Message]]]] = []
    results: defaultdict[str | None, deque[Message]] = defaultdict(deque)
    for message in messages:
        if not isinstance(message, Message):
            hint = "; from_chat_messages converts those" if isinstance(message, dict) else ""
            raise TypeError(f"a history holds Message objects, not {type(message).__name__}{hint}")
        if message.role not in ("user", "assistant", "tool"):
            raise ValueError(f"a message's role is user, assistant or tool, not {message.role!r}")
        if not isinstance(message.text, str) or not isinstance(message.is_error, bool):
            raise TypeError("a message's text must be a string, and its is_error a bool")
        if (text := valid_text(message.text)) != message.text:
            message = attrs.evolve(message, text=text)
        if message.role == "tool":
            results[message.tool_call_id].append(message)
            continue
        if message.tool_calls:
            results = defaultdict(deque)
        groups.append((message, results))

    repaired: list[Message] = []
    taken: set[str] = set()
    for message, results in groups:
        calls = tuple(map(_with_object_arguments, with_unique_ids(message.tool_calls, taken)))
        same = calls == message.tool_calls and not message.unanswered
        repaired.append(message if same else attrs.evolve(message, tool_calls=calls, unanswered=()))
        unanswered = dict(message.unanswered)
        for original, call in zip(message.tool_calls, calls, strict=True):
            taken.add(call.id)
            if not (found := results[original.id]):
                text = unanswered.get(original.id, INTERRUPTED)
                repaired.append(
                    Message(
                        "tool",
                        text,
                        tool_call_id=call.id,
                        is_error=True,
                        id=message.id and f"{message.id}:{call.id}",
                        created_at=message.created_at,
                    )
                )
            elif original.id == call.id:
                repaired.append(found.popleft())
            else:
                repaired.append(attrs.evolve(found.popleft(), tool_call_id=call.id))
    return repaired


def _with_object_arguments(call: ToolCall) -> ToolCall:
    arguments = valid_json_text(call.arguments)
    try:
        if not isinstance(loads(arguments), dict):
            arguments = "{}"
    except ValueError:
        arguments = "{}"
    return call if arguments == call.arguments else ToolCall(call.id, call.name, arguments)


@attrs.frozen
class Span:
    """A slice of a conversation. If there is a `text`, it replaces each result that is larger."""

    start: int
    stop: int
    text: str | None = None


class Sendable(tuple[Message, ...]):
    """Messages that are known to need no repair. A slice or a sum of them is a plain tuple."""

    source: Sequence[Message] = ()
    layout: Sequence[Span | Message] = ()  # the same messages, as parts of `source` and new ones


def can_clear(message: Message, text: str) -> bool:
    """Whether `message` is a result that may be replaced by `text`, and is larger than that."""
    return (
        message.role == "tool"
        and not message.pinned
        and (len(message.text) > len(text) or bool(message.attachments))
    )


def cleared(result: Message, text: str) -> Message:
    return attrs.evolve(result, text=text, attachments=())


def size_of(message: Message) -> int:
    """About how many bytes of a request `message` takes."""
    size = text_size(message.text) + len(message.tool_call_id or "")
    for call in message.tool_calls:
        size += FRAMING + len(call.id) + len(call.name) + text_size(call.arguments)
    if message.native is not None:  # which may repeat the text and the calls
        size = max(size, len(encode(message.native.parts)))
    return FRAMING + size + ATTACHMENT * len(message.attachments)


def text_size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))
