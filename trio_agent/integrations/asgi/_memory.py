"""The store of an app that was given none."""

import logging

import attrs
import trio

from trio_agent.stores import Commit, MemoryStore

from ._threads import key_of

MAX_BYTES = 64 * 2**20

_LOG = logging.getLogger("trio_agent.asgi")


@attrs.define
class _Footprint:
    run_ids: list[str] = attrs.Factory(list)
    size: int = 0
    status: str = "running"  # of the latest commit


class BoundedStore(MemoryStore):
    """Forgets whole threads, least recently used first. Paused threads are the last to go."""

    def __init__(self, max_threads: int) -> None:
        super().__init__()
        self._max_threads = max_threads
        self._footprints: dict[str, _Footprint] = {}  # by thread, least recently used first
        self._thread_of: dict[str, str] = {}  # by run id
        self._size = 0

    async def commit(self, commit: Commit) -> None:
        await super().commit(commit)
        if commit.position == 0:
            self._thread_of[commit.run_id] = key_of(commit.conversation or commit.run_id)
        if (key := self._thread_of.get(commit.run_id)) is None:
            return
        footprint = self._footprints[key] = self._footprints.pop(key, _Footprint())
        if commit.position == 0:
            footprint.run_ids.append(commit.run_id)
        size = sum(map(len, commit.entries))
        footprint.size, footprint.status = footprint.size + size, commit.status
        self._size += size
        while len(self._footprints) > self._max_threads or self._size > MAX_BYTES:
            if (oldest := self._choose(key)) is None:
                break
            await self._forget(oldest)

    def _choose(self, newest: str) -> str | None:
        paused = None
        for key, footprint in self._footprints.items():
            if footprint.status == "running" or (key == newest and footprint.size <= MAX_BYTES):
                continue
            if not footprint.status.startswith("waiting"):
                return key
            paused = paused or key
        if paused is not None:
            _LOG.warning("forgot a paused thread, to stay within memory: give the app a store")
        return paused

    async def _forget(self, key: str) -> None:
        footprint = self._footprints.pop(key)
        self._size -= footprint.size
        # Shielded, so that no thread is left half deleted. Nothing here waits for I/O.
        with trio.move_on_after(self.timeout, shield=True):
            for run_id in footprint.run_ids:
                del self._thread_of[run_id]
                await self.delete(run_id)
