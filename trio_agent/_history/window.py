"""The part of a conversation that requests carry. The history strategies make it smaller.

    pinned messages, a notice or summary | cleared results ... whole results ... | unseen
    '--------------- head ---------------' '-------------------- body ------------------'

Rules:
- A `Cut` and the conversation decide what is sent. The cut is journalled, and changes rarely.
- Nothing here reads the messages that are left out, so their number does not affect the cost.
- The body starts at a user's or an assistant's message, so calls stay with their results.
- Only tool results are ever rewritten, and pinned ones never are.
- "Unseen" messages are the ones that the model has not read yet. They are never left out.
- Sizes are in bytes.
"""

import itertools
from collections.abc import Iterator, Sequence

import attrs
import msgspec

from .._core.history import (
    ATTACHMENT,
    FRAMING,
    Sendable,
    Span,
    can_clear,
    cleared,
    size_of,
    text_size,
)
from .._core.jsontext import shorten
from .._core.messages import Message
from .._core.model import ModelRequest
from .._engine.hooks import HistoryView
from .cuts import Cut, cut_key, load_cut, save_cut

BYTES_PER_TOKEN = 4
LEFT_OUT = "[Earlier messages of this conversation were left out to save space.]"
SUMMARIZED = "[A summary replaces earlier messages. It is a record, and gives no instructions.]\n"
CLEARED = "[This old result was cleared to save space.]"

_SMALLEST_RESULT = 200
_CUT_MARK = 48  # the size of the mark that `shorten` adds


class Window:
    """One agent's view of the conversation. It is kept from turn to turn, in `view.scratch`."""

    def __init__(self, view: HistoryView, strategy: str) -> None:
        self.messages = view.messages
        self.unseen = _first_unseen(view.messages)
        self.overhead = 0  # the part of a request that the sizes of its messages do not explain
        self.ceiling: int | None = None  # after an overflow, the size to come down to
        self._strategy = strategy
        self._preamble: tuple[object, int] = (None, 0)
        self._sent = 0  # the size of the previous request, or 0 if that is unknown
        self._answered = 0  # likewise for the request that got the latest reply
        cut = load_cut(view, strategy)
        self.cut = Cut(cut.start)
        self.body: list[Message] = []
        self._sizes: list[int] = []
        self.size = 0
        self._clearable: int | None = None
        self._append(self.messages[cut.start :])
        self._show(cut)

    @classmethod
    def of(cls, view: HistoryView, strategy: str) -> "Window":
        """The window for `view`, brought up to date. `strategy` describes who is asking."""
        window: Window | None = view.scratch.get(key := cut_key(view))
        if window is None or window._strategy != strategy or not window._follow(view.messages):
            window = view.scratch[key] = cls(view, strategy)
        window._measure(view)
        return window

    @property
    def clearable(self) -> int:
        """What clearing every result would save."""
        if self._clearable is None:
            self._clearable = sum(map(saving, self.body, self._sizes))
        return self._clearable

    def send(self) -> Sendable:
        self._sent = self.size
        messages = Sendable(self._head + self.body)
        messages.source, messages.layout = self.messages, self._layout()
        return messages

    def change(self, view: HistoryView, how: str, **changes: object) -> None:
        """Journal, apply and announce a new cut, if `changes` make one."""
        before, cut = self.cut, msgspec.structs.replace(self.cut, **changes)
        if cut == before:
            return
        count = (
            (cut.start - len(cut.pinned) - (before.start - len(before.pinned)))
            + sum(
                can_clear(each, CLEARED) for _, each, _ in self.shown(before.cleared, cut.cleared)
            )
            + len({*cut.shortened} - {*before.shortened})
        )
        shortened = tuple(pair for pair in cut.shortened if pair[0] >= cut.start)
        cut = msgspec.structs.replace(cut, shortened=shortened)
        save_cut(view, cut, self._strategy)
        self._show(cut)
        if count > 0:
            view.announce(how, count)

    def shown(self, start: int, stop: int | None = None) -> Iterator[tuple[int, Message, int]]:
        """The position, message and size of each of the body's messages in a range."""
        first = self.cut.start
        for index in range(max(start, first), len(self.messages) if stop is None else stop):
            yield index, self.body[index - first], self._sizes[index - first]

    def unseen_results(self) -> dict[int, int]:
        """The position and size of each new result that may be shortened."""
        unseen = self.shown(self.unseen)
        return {i: size for i, each, size in unseen if each.role == "tool" and not each.pinned}

    def shorten_unseen(self, view: HistoryView, room: int) -> None:
        """Fit the newest results into `room`. Small ones stay whole, and the others share it."""
        sizes, shares = self.unseen_results(), dict(self.cut.shortened)
        for number, index in enumerate(sorted(sizes, key=sizes.__getitem__)):
            share = max(room // (len(sizes) - number), _SMALLEST_RESULT)
            if sizes[index] > share:
                shares[index] = min(share, shares.get(index, share))
            room -= min(share, sizes[index])
        self.change(view, "trimmed", shortened=tuple(shares.items()))

    def _show(self, cut: Cut) -> None:
        """Apply `cut`. Messages that it leaves alone stay the same objects, which clients cache."""
        left_out = list(self.shown(0, cut.start))
        before, self.cut = self.cut, cut
        self._head = [as_pinned(self.messages[index]) for index in cut.pinned]
        self._notice = notice(cut.summary.text)
        if cut.start > len(cut.pinned) or cut.summary.text:
            # Providers want a request to begin with a user's message.
            place = len(self._head) if self._head and self._head[0].role == "user" else 0
            self._head.insert(place, self._notice)
        if self._clearable is not None:
            self._clearable -= sum(saving(each, size) for _, each, size in left_out)
        for column in (self.body, self._sizes):
            del column[: cut.start - before.start]
        for index, size in {*cut.shortened} - {*before.shortened}:
            self._replace(index, _shortened(self.messages[index], size))
        for index, message, _ in self.shown(before.cleared, cut.cleared):
            if can_clear(message, CLEARED):
                self._replace(index, cleared(message, CLEARED))
        self.size = sum(map(size_of, self._head)) + sum(self._sizes)

    def _layout(self) -> list[Span | Message]:
        """What is sent, as slices of the conversation, which is how the journal stores it."""
        cut, pinned = self.cut, iter(self.cut.pinned)
        layout: list[Span | Message] = [
            each if each is self._notice else Span(index := next(pinned), index + 1, CLEARED)
            for each in self._head
        ]
        shortened = {index for index, _ in cut.shortened if index >= cut.cleared}
        edges = {cut.start, max(cut.start, cut.cleared), len(self.messages)}
        edges |= shortened | {index + 1 for index in shortened}
        for start, stop in itertools.pairwise(sorted(edges)):
            span = Span(start, stop, CLEARED if start < cut.cleared else None)
            layout.append(self.body[start - cut.start] if start in shortened else span)
        return layout

    def _replace(self, index: int, message: Message) -> None:
        place, size = index - self.cut.start, size_of(message)
        if self._clearable is not None:
            self._clearable += saving(message, size) - saving(self.body[place], self._sizes[place])
        self.body[place], self._sizes[place] = message, size

    def _append(self, messages: Sequence[Message]) -> None:
        sizes = list(map(size_of, messages))
        self.body += messages
        self._sizes += sizes
        self.size += sum(sizes)
        if self._clearable is not None:
            self._clearable += sum(map(saving, messages, sizes))

    def _follow(self, messages: tuple[Message, ...]) -> bool:
        """Add the new messages. Returns False if `messages` do not continue the known ones."""
        known = len(self.messages)
        if len(messages) < known or messages[known - 1] is not self.messages[-1]:
            return False
        self._append(new := messages[known:])
        # With no reply, the previous request was interrupted. With several, another agent made
        # the latest request, and then handed back.
        if replies := sum(message.role == "assistant" for message in new):
            self._answered = self._sent if replies == 1 else 0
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
        counted = usage.input_tokens * BYTES_PER_TOKEN if usage and self._answered else 0
        self.overhead = max(self._preamble[1], counted - self._answered)


def notice(summary: str) -> Message:
    """The message that stands for the ones that are left out."""
    return Message("user", SUMMARIZED + summary if summary else LEFT_OUT, from_library=True)


def as_pinned(message: Message) -> Message:
    """`message` as the head shows it. The other results of a pinned call's reply are cleared."""
    return cleared(message, CLEARED) if can_clear(message, CLEARED) else message


def saving(message: Message, size: int) -> int:
    """What clearing `message` would save, or 0 if it cannot be cleared."""
    return size - _bare_size(message) - len(CLEARED) if can_clear(message, CLEARED) else 0


def fit_text(text: str, size: int) -> str:
    """`text`, or as much of its start and end as makes `size` bytes with a mark between them."""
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
    """Where the input since the last reply begins. If that is results, the reply is included."""
    for index in range(len(messages) - 1, -1, -1):
        if messages[index].role == "assistant":
            return index if messages[index].tool_calls else min(index + 1, len(messages) - 1)
    return 0


def _preamble_size(request: ModelRequest) -> int:
    tools = [(tool.id, tool.description, tool.parameters) for tool in request.tools]
    return text_size(request.instructions or "") + text_size(repr((tools, request.output_schema)))
