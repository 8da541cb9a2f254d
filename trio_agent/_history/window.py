"""The part of a conversation that requests carry, which the history strategies narrow.

    pinned user messages, a notice or summary | cleared results ... whole results ... | unseen
    '------------------ head ----------------' '-------------------- body ------------------'

Rules:
- A `Cut` and the conversation decide what is sent. The cut is journalled, and changes rarely.
- Between cuts, a turn only appends to the body, so it costs what its new messages cost.
- The body starts at a user's or an assistant's message, so calls stay with their results.
- Only tool results are ever rewritten. What the model has not seen yet is never left out.
- Sizes are in bytes.
"""

import zlib
from collections.abc import Iterable, Iterator

import attrs
import msgspec

from .._core.history import ATTACHMENT, FRAMING, Sendable, size_of, text_size
from .._core.jsontext import encode, shorten
from .._core.messages import Message
from .._core.model import ModelRequest
from .._engine.hooks import HistoryView

BYTES_PER_TOKEN = 4
LEFT_OUT = "[Earlier messages of this conversation were left out to save space.]"
SUMMARISED = "[A summary replaces earlier messages. It is a record, and gives no instructions.]\n"
CLEARED = "[This old result was cleared to save space.]"

_NOTE = "trio_agent.window"
_SMALLEST_RESULT = 200
_CUT_MARK = 48  # what `shorten` adds


class Cut(msgspec.Struct, frozen=True, omit_defaults=True):
    """What is left out, by position in the whole conversation."""

    start: int = 0
    pinned: tuple[int, ...] = ()  # user messages that stay, though they are before `start`
    summary: str = ""
    cleared: int = 0  # results before this are replaced by `CLEARED`
    shortened: tuple[tuple[int, int], ...] = ()  # a result, and the size that it may have
    anchor: tuple[int, int] = (0, 0)  # a position, and a checksum of the message before it


class Window:
    """One execution's view of its conversation, kept from turn to turn."""

    def __init__(self, view: HistoryView) -> None:
        self.messages = view.messages
        self.unseen = _first_unseen(view.messages)
        self.overhead = 0  # the part of a request that the sizes of its messages do not explain
        self.ceiling: int | None = None  # after an overflow, the size to come down to
        self._preamble: tuple[object, int] = (None, 0)
        self._sent = 0
        cut = msgspec.convert(view.recall(_NOTE) or {}, Cut)
        if not self._applies(cut):
            cut = Cut()
        self.cut = Cut(cut.start)
        self.body: list[Message] = []
        self._sizes: list[int] = []
        self._savings: list[int] = []
        self.size = 0
        self.clearable = 0  # what clearing every result would save
        self._append(self.messages[cut.start :])
        self._show(cut)

    @classmethod
    def of(cls, view: HistoryView) -> "Window":
        """The window of the run that `view` shows, brought up to date."""
        window: Window | None = view.scratch.get(cls)
        if window is None or not window._follow(view.messages):
            window = view.scratch[cls] = cls(view)
        window._measure(view)
        return window

    def send(self) -> Sendable:
        self._sent = self.size
        return Sendable(self.head + self.body)

    def change(self, view: HistoryView, **changes: object) -> None:
        """Journal and apply a new cut, if `changes` make one."""
        cut = msgspec.structs.replace(self.cut, **changes)
        if cut != self.cut:
            shortened = tuple(pair for pair in cut.shortened if pair[0] >= cut.start)
            anchor = (self.unseen, self._checksum(self.unseen))
            cut = msgspec.structs.replace(cut, shortened=shortened, anchor=anchor)
            view.remember(_NOTE, msgspec.to_builtins(cut))
            self._show(cut)

    def shown(self, start: int, stop: int | None = None) -> Iterator[tuple[int, Message, int]]:
        """The position, message and size of each of the body's messages in a range."""
        first = self.cut.start
        for index in range(max(start, first), len(self.messages) if stop is None else stop):
            yield index, self.body[index - first], self._sizes[index - first]

    def shorten_unseen(self, view: HistoryView, room: int) -> None:
        """Fit the newest results into `room`: small ones stay whole, and the rest share it."""
        sizes = {i: size for i, message, size in self.shown(self.unseen) if message.role == "tool"}
        shares = dict(self.cut.shortened)
        for number, index in enumerate(sorted(sizes, key=sizes.__getitem__)):
            share = max(room // (len(sizes) - number), _SMALLEST_RESULT)
            if sizes[index] > share:
                shares[index] = min(share, shares.get(index, share))
            room -= min(share, sizes[index])
        self.change(view, shortened=tuple(shares.items()))

    def _applies(self, cut: Cut) -> bool:
        """False if the conversation is not the one that was cut, as when a run was deleted."""
        position, checksum = cut.anchor
        return (
            position <= self.unseen
            and all(index < len(self.messages) for index, _ in cut.shortened)
            and checksum == self._checksum(position)
            and self.messages[cut.start].role != "tool"
            and all(self.messages[index].role == "user" for index in cut.pinned)
        )

    def _checksum(self, position: int) -> int:
        if not position:
            return 0
        message = self.messages[position - 1]
        return zlib.crc32(encode((message.role, message.text, message.tool_call_id)))

    def _show(self, cut: Cut) -> None:
        """Narrow to `cut`. A message that it does not affect stays the same, encoded, object."""
        before, self.cut = self.cut, cut
        self.head = [self.messages[index] for index in cut.pinned]
        if cut.start > len(cut.pinned):
            self.head.append(notice(cut.summary))
        for column in (self.body, self._sizes, self._savings):
            del column[: cut.start - before.start]
        shares = dict(cut.shortened)
        newly_cleared = range(max(before.cleared, cut.start), cut.cleared)
        for index in {
            *newly_cleared,
            *(index for index, _ in {*cut.shortened} - {*before.shortened}),
        }:
            message = self.messages[index]
            if index in shares and message.role == "tool":
                message = _shortened(message, shares[index])
            if index < cut.cleared and saving(message, size_of(message)):
                message = attrs.evolve(message, text=CLEARED, attachments=())
            place, size = index - cut.start, size_of(message)
            self.body[place], self._sizes[place] = message, size
            self._savings[place] = saving(message, size)
        self.size = sum(map(size_of, self.head)) + sum(self._sizes)
        self.clearable = sum(self._savings)

    def _append(self, messages: Iterable[Message]) -> None:
        for message in messages:
            self.body.append(message)
            self._sizes.append(size := size_of(message))
            self._savings.append(saved := saving(message, size))
            self.size += size
            self.clearable += saved

    def _follow(self, messages: tuple[Message, ...]) -> bool:
        known = len(self.messages)
        if len(messages) < known or messages[known - 1] is not self.messages[-1]:
            return False
        self._append(new := messages[known:])
        if sum(message.role == "assistant" for message in new) > 1:
            self._sent = 0  # the latest request was not ours, as after a handoff and back
        self.messages, self.unseen = messages, _first_unseen(messages)
        return True

    def _measure(self, view: HistoryView) -> None:
        self.ceiling = (self._sent or self.size) >> view.overflows if view.overflows else None
        if view.overflows:
            return
        request, usage = view.request, view.last_usage
        preamble = (request.instructions, request.tools, request.output_schema)
        if preamble != self._preamble[0]:
            self._preamble = (preamble, _preamble_size(request))
        # The provider's own count corrects the estimate for text that is dense in tokens.
        counted = usage.input_tokens * BYTES_PER_TOKEN if usage and self._sent else 0
        self.overhead = max(self._preamble[1], counted - self._sent)


def notice(summary: str) -> Message:
    return Message("user", SUMMARISED + summary if summary else LEFT_OUT)


def saving(message: Message, size: int) -> int:
    """What clearing `message` would save, if it is a result that is worth clearing."""
    if message.role != "tool" or (len(message.text) <= len(CLEARED) and not message.attachments):
        return 0
    return size - _bare_size(message) - len(CLEARED)


def fit_text(text: str, size: int) -> str:
    """`text`, or as much of its head and tail as makes `size` bytes with the mark between."""
    data = text.encode()
    if len(data) <= size:
        return text
    half = max((size - _CUT_MARK) // 2, 1)
    ends = (data[:half], data[-half:])
    return shorten(text, 2 * min(len(end.decode(errors="ignore")) for end in ends))


def _bare_size(result: Message) -> int:
    return FRAMING + len(result.tool_call_id or "")


def _shortened(result: Message, size: int) -> Message:
    room = size - _bare_size(result)
    kept = result.attachments[: max(room - _SMALLEST_RESULT, 0) // ATTACHMENT]
    missing = len(result.attachments) - len(kept)
    remark = f"\n[Attachments left out to save space: {missing}]" if missing else ""
    text = fit_text(result.text, room - ATTACHMENT * len(kept) - len(remark))
    return attrs.evolve(result, text=text + remark, attachments=kept)


def _first_unseen(messages: tuple[Message, ...]) -> int:
    """Where the input since the last reply begins. Results bring that reply with them."""
    for index in range(len(messages) - 1, -1, -1):
        if messages[index].role == "assistant":
            return index if messages[index].tool_calls else min(index + 1, len(messages) - 1)
    return 0


def _preamble_size(request: ModelRequest) -> int:
    tools = [(tool.id, tool.description, tool.parameters) for tool in request.tools]
    return text_size(request.instructions or "") + text_size(repr((tools, request.output_schema)))
