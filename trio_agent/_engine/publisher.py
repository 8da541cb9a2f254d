"""Makes a run's events, and hands them to its observers, its `on_event` handler and its stream."""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from .._core import events as e
from .._core.errors import logger
from .._core.items import Item, OutputItem, reply_items, result_items
from .._core.messages import ToolCall
from .._core.record import Record
from .._core.run import Run
from .._core.sources import Sources
from .feed import Feed
from .hooks import Observer
from .listener import Listener
from .options import Limits
from .progress import Recent


class Publisher:
    """Events are made only if someone will see them, which `active` says.

    A sub-agent's publisher has a `path`, shares its parent's feed, and gives its tools' progress
    to `on_progress`.
    """

    def __init__(
        self,
        record: Record,
        sources: Sources,
        path: str = "",
        on_progress: Callable[[Any], None] | None = None,
    ) -> None:
        self.agent_id = record.steps[-1].agent_id if record.steps else record.active_agent_id
        self.path = path
        self.active = False
        self.feed: Feed | None = None
        self.listener: Listener | None = None
        self._record = record
        self._run_id = record.began.run_id
        self._sources = sources
        self._on_progress = on_progress
        self._observers: Sequence[Observer] = ()
        self._seq = 0
        self._items: _NewItems | None = None
        self._progress: dict[str, Recent[tuple[int, int]]] = {}  # by call id

    @property
    def wants_progress(self) -> bool:
        return self.active or self._on_progress is not None

    def add_feed(self, feed: Feed) -> list[Item]:
        """Publish to `feed` from now on. Returns the items that the run has already."""
        self.feed, self.active, self._items = feed, True, _NewItems(self._record)
        return [item for _, item in self._items.take(at_end=False)]

    def set_observers(self, observers: Sequence[Observer]) -> None:
        self._observers = observers
        self.active |= bool(observers)

    def add_listener(self, listener: Listener) -> None:
        self.listener, self.active = listener, True

    def remove_listener(self) -> None:
        """Drop all references to the listener when the run ends, as they would make a cycle."""
        self.listener = None
        self._progress.clear()

    async def catch_up(self) -> None:
        """Wait until `on_event` has dealt with every event so far."""
        if self.listener is not None:
            await self.listener.catch_up()

    def emit(self, kind: Callable[..., e.Event], *fields: Any) -> None:
        if not self.active:
            return
        if self.path:
            kind = functools.partial(kind, path=self.path)
        event = kind(self._seq, self._run_id, self.agent_id, self._sources.now(), *fields)
        self._seq += 1
        for observer in self._observers:
            try:
                observer(event)
            except Exception:
                logger.exception("an observer of run %s raised", self._run_id)
        if self.feed is not None:
            self.feed.add(event)
        if self.listener is not None:
            self.listener.deliver(event)

    def emit_progress(
        self,
        index: int,
        call: ToolCall,
        values: Iterable[tuple[tuple[float, Any], int]],
        limits: Limits,
    ) -> None:
        """Publish `values`, each with its time and size. Old ones are dropped, even if unread."""
        if (held := self._progress.get(call.id)) is None:
            drop = functools.partial(_drop, self.feed, self.listener)
            held = Recent(limits.max_preliminary_results, limits.max_progress_bytes, drop)
            self._progress[call.id] = held
        feed, listener = self.feed, self.listener
        for (_at, value), size in values:
            if self._on_progress is not None:
                self._on_progress(value)
            if feed is not None or (listener is not None and listener.busy):
                held.add((self._seq, feed.end if feed else 0), size)
            self.emit(e.ToolPreliminaryResultEvent, index, call.id, call.name, value)

    def emit_items(self, ended: Run[Any] | None = None) -> None:
        """Publish to a stream the items that are new, in the order of `run.items`."""
        if self._items is None:
            return
        for index, item in self._items.take(at_end=ended is not None):
            self.emit(e.ItemEvent, index, item)
        if ended is not None and self._record.ended is not None and self._record.ended.answered:
            self.emit(e.ItemEvent, len(self._record.steps) - 1, OutputItem(ended.output))


def _drop(feed: Feed | None, listener: Listener | None, place: tuple[int, int]) -> None:
    seq, position = place
    if feed is not None:
        del feed.events[position]
    if listener is not None:
        listener.drop(seq)


class _NewItems:
    """Follows a record, and gives each item once it and those before it are complete."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._steps_seen = 0
        self._calls_left: deque[str] = deque()  # of the last step seen

    def take(self, at_end: bool) -> Iterator[tuple[int, Item]]:
        steps = self._record.steps
        while True:
            index = self._steps_seen - 1
            if self._calls_left:
                call = steps[index].calls[self._calls_left[0]]
                if not call.closed and not at_end:
                    return
                self._calls_left.popleft()
                items = result_items(call)
            elif (index := index + 1) < len(steps) and not steps[index].needs_review:
                self._steps_seen += 1
                self._calls_left += steps[index].calls
                items = reply_items(steps[index])
            else:
                return
            yield from ((index, item) for item in items)
