"""The form in which a journal keeps what was sent to the model.

A request is kept as a JSON object, so that each step can store a patch to the one before. Most of
its messages are in the run already, so `messages` is a list of two kinds of item:

    [start, stop, id]   a slice of the conversation. The indexes count from the run's own first
                        message, so deleting old runs of the conversation does not move them. A
                        `stop` of null means "up to the reply". `id` is that of its first message.
    {...}               a message that a hook made or changed
"""

from collections.abc import Sequence
from typing import Any

import msgspec

from . import journal as j
from .copies import copy_json
from .jsontext import encode, loads
from .messages import Message
from .model import ModelRequest, ToolDefinition

_SETTINGS = (
    "model", "instructions", "temperature", "max_output_tokens", "top_p", "tool_choice",
    "reasoning_effort", "output_schema", "parallel_tool_calls", "seed",
)  # fmt: skip
_LOOK_BACK = 64  # how many messages in a row a hook may drop before the rest are stored as copies


def stored_request(
    request: ModelRequest, conversation: Sequence[Message] = (), origin: int = 0
) -> dict[str, Any]:
    """`request` in its stored form. `origin` is the index of the run's own first message."""
    stored = {name: value for name in _SETTINGS if (value := getattr(request, name)) is not None}
    if request.stop:
        stored["stop"] = list(request.stop)
    stored["tools"] = [[tool.id, tool.description, tool.parameters] for tool in request.tools]
    stored["messages"] = _slices(request.messages, conversation, origin)
    return stored


def _slices(sent: Sequence[Message], conversation: Sequence[Message], origin: int) -> list[Any]:
    if sent and list(sent) == conversation:
        return [[-origin, None, conversation[0].id]]
    items: list[Any] = []
    stop = len(conversation)
    for message in reversed(sent):
        nearby = range(stop - 1, max(stop - 1 - _LOOK_BACK, -1), -1)
        index = next((i for i in nearby if conversation[i].id == message.id), None)
        if index is None or conversation[index] != message:
            items.append(loads(encode(message)))
        elif items and type(items[-1]) is list and items[-1][0] == index + 1 - origin:
            items[-1][0], items[-1][2] = index - origin, message.id
        else:
            end = None if index + 1 == len(conversation) else index + 1 - origin
            items.append([index - origin, end, message.id])
        stop = stop if index is None else index
    return items[::-1]


def read_request(
    stored: dict[str, Any], conversation: Sequence[Message] = (), origin: int = 0
) -> ModelRequest | None:
    """The request that `stored_request` was given, or `None` if its messages have been deleted."""
    messages: list[Message] = []
    for item in stored["messages"]:
        if isinstance(item, dict):
            messages.append(j.decode(encode(item), Message))
            continue
        start, stop, first_id = item
        found = conversation[origin + start : None if stop is None else origin + stop]
        if origin + start < 0 or not found or found[0].id != first_id:
            return None
        messages += found
    return ModelRequest(
        messages=tuple(messages),
        tools=tuple(ToolDefinition(*msgspec.to_builtins(tool)) for tool in stored["tools"]),
        stop=tuple(stored.get("stop", ())),
        **{name: copy_json(stored.get(name)) for name in _SETTINGS},
    )
