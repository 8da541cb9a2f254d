"""What an agent's requests leave out of a conversation, and how that is journalled.

Each agent has its own cut, and another for each handoff that filters what it sees. So one agent's
small budget takes nothing away from another, and a summary never shows what a filter has hidden.

In memory a cut uses positions. Deleting a run moves them, so the journal keeps each position
together with the identity of its message. If that message is gone, the cut falls back to an earlier
one. It may then send or summarise a message twice, but it never skips one.
"""

import itertools
import zlib
from collections.abc import Sequence

import msgspec

from .._core.jsontext import dumps, encode
from .._core.messages import Message
from .._engine.hooks import HistoryView

_NOTE = "trio_agent.window"  # 0.1.0 kept its one cut under this key, which is now a prefix
_ANY_AGENT = ""  # owns the cut that 0.1.0 made
_FALLBACKS = 4  # how many earlier exchanges a boundary remembers
_FALLBACK_REACH = 200  # how many messages back it looks for them


class Summary(msgspec.Struct, frozen=True, omit_defaults=True):
    text: str = ""
    origin: str = ""  # the identity of the first message that it ever covered
    max_tokens: int = 0  # the budget that it was written for
    style: int = 0  # a checksum of the instructions that it was written with


NO_SUMMARY = Summary()


class Cut(msgspec.Struct, frozen=True):
    """What is left out. Each number is a position in the conversation."""

    start: int = 0  # messages before this are left out
    pinned: tuple[int, ...] = ()  # except for these
    summary: Summary = NO_SUMMARY
    summarized: int = 0  # the summary covers the messages before this
    cleared: int = 0  # results before this are replaced by a notice
    shortened: tuple[tuple[int, int], ...] = ()  # a result, and the size that it may have

    def rewound(self) -> "Cut":
        """This cut, with everything put back that the summary does not cover."""
        pinned = tuple(index for index in self.pinned if index < self.summarized)
        return Cut(self.summarized, pinned, self.summary, self.summarized)


_Mark = tuple[int, str]  # a message's position and its identity
_Boundary = tuple[_Mark, ...]  # the message before a position, and then the fallbacks


class _StoredCut(msgspec.Struct, frozen=True, omit_defaults=True):
    strategy: str = ""
    start: _Boundary = ()
    pinned: tuple[_Mark, ...] = ()
    summary: Summary = NO_SUMMARY
    summarized: _Boundary = ()
    cleared: _Boundary = ()
    shortened: tuple[tuple[_Mark, int], ...] = ()


class _Format1Cut(msgspec.Struct, frozen=True):
    start: int = 0
    pinned: tuple[int, ...] = ()
    summary: str = ""
    anchor: tuple[int, int] = (0, 0)  # a position, and a checksum of the message before it


def cut_key(view: HistoryView, agent_id: str | None = None) -> str:
    """The key of the note that holds an agent's cut. By default, that of the view's agent."""
    return _NOTE + dumps([view.agent_id if agent_id is None else agent_id, view.filtered_by])


def save_cut(view: HistoryView, cut: Cut, strategy: str, agent_id: str | None = None) -> None:
    """Journal `cut`. `strategy` describes the settings that made it."""
    messages = view.messages
    stored = _StoredCut(
        strategy,
        _boundary(messages, cut.start),
        tuple(_mark(messages, index) for index in cut.pinned),
        cut.summary,
        _boundary(messages, cut.summarized),
        _boundary(messages, cut.cleared),
        tuple((_mark(messages, index), size) for index, size in cut.shortened),
    )
    view.remember(cut_key(view, agent_id), msgspec.to_builtins(stored))


def load_cut(view: HistoryView, strategy: str, agent_id: str | None = None) -> Cut:
    """An agent's latest cut. If other settings made it, only what it summarised stays out."""
    if view.filtered_by is None and (old := view.recall(_NOTE)):
        save_cut(view, _from_format_1(view.messages, old), "", _ANY_AGENT)
        view.remember(_NOTE, None)
    note = view.recall(cut_key(view, agent_id)) or view.recall(cut_key(view, _ANY_AGENT))
    if not note:
        return Cut()
    stored, messages = msgspec.convert(note, _StoredCut), view.messages
    start, summarized = _locate(messages, stored.start), _locate(messages, stored.summarized)
    pinned = (_find(messages, mark) for mark in stored.pinned)
    shortened = ((_find(messages, mark), size) for mark, size in stored.shortened)
    start = max(start, summarized)
    cut = Cut(
        start,
        tuple(index for index in pinned if index is not None and index < start),
        # A summary outlives the runs that it covers, but not the messages that a filter drops.
        stored.summary if summarized or view.filtered_by is None else NO_SUMMARY,
        summarized,
        _locate(messages, stored.cleared),
        tuple((index, size) for index, size in shortened if index is not None and index >= start),
    )
    return cut if stored.strategy == strategy else cut.rewound()


def share_summary(view: HistoryView) -> None:
    """Tell the other agents of the conversation that this one has the newest summary."""
    if view.filtered_by is None and view.recall(f"{_NOTE}.summarizer") != view.agent_id:
        view.remember(f"{_NOTE}.summarizer", view.agent_id)


def shared_summary(view: HistoryView) -> Cut:
    """The newest summary, if another agent wrote it and this one may see all that it covers."""
    author = view.recall(f"{_NOTE}.summarizer")
    if view.filtered_by is not None or author in (None, view.agent_id):
        return Cut()
    return load_cut(view, "", author)


def identity(message: Message) -> str:
    # The time is part of it because a deleted run's id, and so its messages' ids, can be reused.
    if message.id is None:
        return f"#{_checksum(message)}"
    return f"{message.id}@{float(message.created_at or 0)}"


def _checksum(message: Message) -> int:
    return zlib.crc32(encode((message.role, message.text, message.tool_call_id)))


def _mark(messages: Sequence[Message], index: int) -> _Mark:
    return index, identity(messages[index])


def _boundary(messages: Sequence[Message], position: int) -> _Boundary:
    if not position:
        return ()
    nearby = range(position - 1, max(position - _FALLBACK_REACH, 0), -1)
    earlier = itertools.islice((i for i in nearby if messages[i].role == "user"), _FALLBACKS)
    return tuple(_mark(messages, each - 1) for each in (position, *earlier))


def _find(messages: Sequence[Message], mark: _Mark) -> int | None:
    """Where a message is now. Deleting runs can only have moved it towards the start."""
    position, wanted = mark
    # A message with no id is known only by its text, which another message may repeat.
    lowest = position if wanted.startswith("#") else 0
    for index in range(min(position, len(messages) - 1), lowest - 1, -1):
        if identity(messages[index]) == wanted:
            return index
    return None


def _locate(messages: Sequence[Message], boundary: _Boundary) -> int:
    for mark in boundary:
        index = _find(messages, mark)
        if index is not None and index + 1 < len(messages) and messages[index + 1].role != "tool":
            return index + 1
    return 0


def _from_format_1(messages: Sequence[Message], note: object) -> Cut:
    old = msgspec.convert(note, _Format1Cut)
    position, checksum = old.anchor
    still_fits = (
        old.summary
        and 0 < old.start <= position < len(messages)
        and _checksum(messages[position - 1]) == checksum
        and messages[old.start].role != "tool"
        and all(messages[index].role == "user" for index in old.pinned)
    )
    summary = Summary(old.summary)
    return Cut(old.start, old.pinned, summary, old.start) if still_fits else Cut(summary=summary)
