"""What the model was sent, in a form that holds each text once.

Every request repeats the conversation, the instructions and the tools. So those are kept in the
tables of a `Library`, and a request holds indexes into them. `requests.js` puts them together.
"""

from collections.abc import Hashable, Sequence
from typing import Generic, Literal, TypeVar

import attrs

from trio_agent import Message, MessageRange, ModelRequest, RequestOutline, Step, Timeline, ToolSpec

from ._details import describe_message, lay_out

Item = TypeVar("Item", bound=Hashable)

_SETTINGS = (
    "model", "temperature", "max_output_tokens", "top_p", "tool_choice", "reasoning_effort",
    "parallel_tool_calls", "stop", "seed",
)  # fmt: skip


class Table(Generic[Item]):
    """A list that holds each item once."""

    def __init__(self) -> None:
        self._indexes: dict[Item, int] = {}

    def index(self, item: Item) -> int:
        """Where `item` is. It is added if it is new."""
        return self._indexes.setdefault(item, len(self._indexes))

    def as_list(self) -> list[Item]:
        """The items, in the order of their indexes."""
        return list(self._indexes)


@attrs.frozen
class ShownMessage:
    """A message with its heading. Results that are larger than a notice can be cleared to it."""

    title: str
    text: int  # an index into `Library.texts`
    is_error: bool
    clearable_size: int


@attrs.frozen
class Setup:
    """All of a request but its messages. Each number is an index into a table of the `Library`."""

    settings: tuple[tuple[str, str], ...]
    instructions: int | None
    output_schema: int | None
    tools: int


@attrs.frozen
class Range:
    """Messages of the conversation. `cleared_to` is as in `MessageRange`."""

    start: int
    stop: int
    cleared_to: str | None
    cleared_size: int  # JavaScript would count the length of `cleared_to` differently


@attrs.frozen
class Written:
    """A message that is not the conversation's own. `replaces` is the index of its original."""

    message: int
    origin: Literal["rewritten", "added", ""]
    replaces: int | None = None


@attrs.frozen
class Request:
    """A request whose messages are the first `shared` parts of request `after`, then `parts`."""

    setup: int
    conversation: int | None
    available: int
    after: int | None
    shared: int
    parts: list[Range | Written]


class Library:
    """The tables that the lanes of one page refer to."""

    def __init__(self) -> None:
        self.texts: Table[str] = Table()
        self.messages: Table[ShownMessage] = Table()
        self.toolboxes: Table[tuple[tuple[str, int], ...]] = Table()
        self.setups: Table[Setup] = Table()
        self.conversations: list[list[int]] = []
        self.requests: list[Request] = []


class Conversation:
    """Adds one agent's messages and requests to a `Library`."""

    def __init__(self, timeline: Timeline, library: Library) -> None:
        self._library, self._messages = library, timeline.messages
        self._positions = {each.id: n for n, each in enumerate(self._messages) if each.id}
        self._call_names = {
            call.id: call.name for message in self._messages for call in message.tool_calls
        }
        steps = [part for part in timeline.parts if isinstance(part, Step)]
        self._call_steps = {call.id: step.index for step in steps for call in step.tool_calls}
        self._previous: RequestOutline | None = None
        self._previous_index: int | None = None
        self._tools: tuple[Sequence[ToolSpec], int] | None = None
        self.index = len(library.conversations)
        library.conversations.append([self._add_message(each) for each in self._messages])

    def add_step_request(self, outline: RequestOutline) -> int:
        """Add what differs from the step before. Returns the request's index."""
        shared, earlier = 0, self._previous.messages if self._previous else ()
        for old, new in zip(earlier, outline.messages, strict=False):
            if old is not new and old != new:
                break
            shared += 1
        parts = [self._add_part(part) for part in outline.messages[shared:]]
        setup, after = self._add_setup(outline.settings), self._previous_index
        self._previous, self._previous_index = outline, len(self._library.requests)
        request = Request(setup, self.index, outline.available, after, shared, parts)
        self._library.requests.append(request)
        return self._previous_index

    def add_side_request(self, request: ModelRequest) -> int:
        """Add a request that has messages of its own. Returns its index."""
        parts: list[Range | Written] = [Written(self._add_message(m), "") for m in request.messages]
        self._library.requests.append(Request(self._add_setup(request), None, 0, None, 0, parts))
        return len(self._library.requests) - 1

    def _add_part(self, part: MessageRange | Message) -> Range | Written:
        if isinstance(part, MessageRange):
            return Range(part.start, part.stop, part.cleared_to, len(part.cleared_to or ""))
        original = self._positions.get(part.id or "")
        origin: Literal["added", "rewritten", ""] = "added"
        if original is not None:
            origin = "" if self._messages[original] == part else "rewritten"
        return Written(self._add_message(part), origin, original)

    def _add_message(self, message: Message) -> int:
        size = 0
        if message.role == "tool" and not message.pinned:
            size = 2**53 if message.attachments else len(message.text)
        text = self._library.texts.index(describe_message(message))
        shown = ShownMessage(self._title(message), text, message.is_error, size)
        return self._library.messages.index(shown)

    def _title(self, message: Message) -> str:
        if message.role != "tool":
            return "user (written by trio-agent)" if message.from_library else message.role
        call_id = message.tool_call_id or ""
        step = self._call_steps.get(call_id)
        when = "before this run" if step is None else f"step {step + 1}"
        return f"result of {self._call_names.get(call_id, 'a call')} · {when} · id {call_id}"

    def _add_setup(self, request: ModelRequest) -> int:
        texts = self._library.texts
        values = [(name, getattr(request, name)) for name in _SETTINGS]
        settings = tuple(
            (name, value if isinstance(value, str) else repr(value))
            for name, value in values
            if value not in (None, ())
        )
        instructions = texts.index(request.instructions) if request.instructions else None
        schema = texts.index(lay_out(request.output_schema)) if request.output_schema else None
        setup = Setup(settings, instructions, schema, self._add_tools(request.tools))
        return self._library.setups.index(setup)

    def _add_tools(self, tools: Sequence[ToolSpec]) -> int:
        if self._tools is None or self._tools[0] is not tools:  # steps in a row share their tools
            texts = self._library.texts
            toolbox = tuple(
                (tool.id, texts.index(f"{tool.description}\n\n{lay_out(tool.parameters)}".lstrip()))
                for tool in tools
            )
            self._tools = (tools, self._library.toolboxes.index(toolbox))
        return self._tools[1]
