"""Making any list of messages one that a provider will accept."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence, Set

import attrs

from .jsontext import loads, valid_json_text, valid_text
from .messages import Message, ToolCall

INTERRUPTED = "This call was interrupted and has no result. Its work may or may not have happened."


def with_unique_ids(calls: Sequence[ToolCall], taken: Set[str]) -> list[ToolCall]:
    """`calls`, with a new id for each whose own is empty, repeated or in `taken`.

    So too for an id that could be read as that of a sub-agent's call, `"another call/..."`.
    """
    unique: dict[str, ToolCall] = {}
    roots: Counter[str] | None = None
    for call in calls:
        call_id, number = valid_text(call.id or ""), len(taken) + len(unique)
        if "/" in call_id:
            roots = roots or Counter((each.id or "").partition("/")[0] for each in calls)
            call_id = "" if roots[call_id.partition("/")[0]] > 1 else call_id
        while not call_id or call_id in taken or call_id in unique:
            number += 1
            call_id = f"call_{number}"
        name = valid_text(call.name or "") or "unnamed"
        same = call_id == call.id and name == call.name
        unique[call_id] = call if same else ToolCall(call_id, name, call.arguments)
    return list(unique.values())


def sendable(messages: Iterable[Message]) -> list[Message]:
    """Mend `messages`: one result for each call, in call order, unique ids, valid text and JSON.

    A call with no result gets an error result, and a result with no call is dropped. Messages
    that need no mending are returned as they are.
    """
    groups: list[tuple[Message, defaultdict[str | None, deque[Message]]]] = []
    results: defaultdict[str | None, deque[Message]] = defaultdict(deque)
    for message in messages:
        if not isinstance(message, Message):
            raise TypeError(f"a history holds Message objects, not {type(message).__name__}")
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

    mended: list[Message] = []
    taken: set[str] = set()
    for message, results in groups:
        calls = tuple(map(_with_object_arguments, with_unique_ids(message.tool_calls, taken)))
        same = calls == message.tool_calls
        mended.append(message if same else attrs.evolve(message, tool_calls=calls))
        for original, call in zip(message.tool_calls, calls, strict=True):
            taken.add(call.id)
            if not (found := results[original.id]):
                mended.append(Message("tool", INTERRUPTED, (), call.id, is_error=True))
            elif original.id == call.id:
                mended.append(found.popleft())
            else:
                mended.append(attrs.evolve(found.popleft(), tool_call_id=call.id))
    return mended


def _with_object_arguments(call: ToolCall) -> ToolCall:
    arguments = valid_json_text(call.arguments)
    try:
        if not isinstance(loads(arguments), dict):
            arguments = "{}"
    except ValueError:
        arguments = "{}"
    return call if arguments == call.arguments else ToolCall(call.id, call.name, arguments)
