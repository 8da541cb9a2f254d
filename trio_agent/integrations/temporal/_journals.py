"""A worker's view of stored runs. It remembers recent ones, so that a step reads only the news."""

from collections.abc import AsyncIterator
from typing import Any

import attrs
import trio

from trio_agent import Run, Store
from trio_agent.stores import RunUpdate, follow_run

_POLL = 0.25  # seconds between looks at a run that someone holds
_AT_ONCE = 1e-9  # a follower is asked only when there is news
_REMEMBERED = 100  # runs; as many as a worker has activities at once, by default


@attrs.frozen
class Seen:
    """A run, and the length of its journal."""

    run: Run[Any]
    position: int
    last_entry: bytes
    follower: AsyncIterator[RunUpdate]


class Journals:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._recent: dict[str, Seen] = {}  # oldest first

    async def at_rest(self, run_id: str) -> Seen | None:
        """The run, once nobody holds it: its owner has ended, or died and its lease has lapsed."""
        seen = self._recent.pop(run_id, None)  # so that two tasks never share a follower
        while seen := seen or await self._first_sight(run_id):
            tail = await self._store.read(run_id, seen.position - 1)
            if tail is None or seen.last_entry not in tail.entries[:1]:
                seen = None  # it was deleted, and perhaps its id was used again
            elif len(tail.entries) > 1:
                seen = await _read_on(seen.follower)
            elif tail.held:
                await trio.sleep(_POLL)
            else:
                self._remember(seen)
                break
        return seen

    async def _first_sight(self, run_id: str) -> Seen | None:
        return await _read_on(follow_run(self._store, run_id, interval=_AT_ONCE, past_pauses=True))

    def _remember(self, seen: Seen) -> None:
        if seen.run.status != "completed":
            self._recent[seen.run.id] = seen
        if len(self._recent) > _REMEMBERED:
            del self._recent[next(iter(self._recent))]


async def _read_on(follower: AsyncIterator[RunUpdate]) -> Seen | None:
    try:
        update = await anext(follower)
    except LookupError:
        return None
    return Seen(update.run, update.position, update.entries[-1], follower)
