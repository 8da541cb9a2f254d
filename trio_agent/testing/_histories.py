"""Validates a history as providers do, independently of the code that builds histories."""

from collections.abc import Sequence

from .._core.errors import ModelError
from .._core.jsontext import loads, valid_json_text, valid_text
from .._core.messages import Message


class HistoryChecker:
    """Checks only the messages that are new, so each turn of a long run costs the same."""

    def __init__(self) -> None:
        # Histories that passed and their call ids, by the identity of their last message.
        self._passed: dict[int, tuple[Sequence[Message], set[str]]] = {}

    def check(self, messages: Sequence[Message]) -> None:
        """Raise `ModelError` if a provider would refuse `messages`."""
        messages = tuple(messages)
        start, ids = self._known_part(messages)
        unanswered: dict[str | None, None] = {}
        for position in range(start, len(messages)):
            if problem := _problem(messages[position], ids, unanswered):
                raise _refusal(f"message {position} {problem}")
        if unanswered:
            raise _refusal(f"it ends with no result for the calls {list(unanswered)}")
        if messages:
            self._passed[id(messages[-1])] = messages, ids

    def _known_part(self, messages: Sequence[Message]) -> tuple[int, set[str]]:
        for message in reversed(messages):
            if known := self._passed.pop(id(message), None):
                earlier, ids = known
                if messages[: len(earlier)] == earlier:
                    return len(earlier), ids
        return 0, set()


def _problem(message: Message, ids: set[str], unanswered: dict[str | None, None]) -> str | None:
    if valid_text(message.text) != message.text:
        return "holds half a surrogate pair"
    if message.role == "tool":
        if message.tool_call_id not in unanswered:
            return f"is a result for {message.tool_call_id!r}, and no such call is waiting for one"
        del unanswered[message.tool_call_id]
    elif unanswered:
        return f"comes before the results of the calls {list(unanswered)}"
    elif message.role not in ("user", "assistant"):
        return f"has the role {message.role!r}"
    for call in message.tool_calls:
        if not call.id or call.id in ids:
            return f"has a call whose id, {call.id!r}, is empty or not unique"
        if not _is_object(call.arguments):
            return f"has a call, {call.id!r}, whose arguments are not a valid JSON object"
        ids.add(call.id)
        unanswered[call.id] = None
    return None


def _is_object(text: str) -> bool:
    try:
        return valid_json_text(text) == text and type(loads(text)) is dict
    except ValueError:
        return False


def _refusal(why: str) -> ModelError:
    return ModelError(f"a provider would refuse this history: {why}", status=400)
