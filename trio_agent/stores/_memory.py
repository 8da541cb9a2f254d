"""The store that lives in one process, and the simplest example of the protocol."""

import bisect
import builtins
import itertools
import json
import math
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs
import trio

from .._core.blobs import Packed, pack
from .._core.commits import CancelRequest, Commit, Delivery, RunSummary, StoredJournal
from .._core.run import RunStatus
from .._core.sources import current_sources
from .._core.store import Store
from .._tools.checks import check_count
from ._rules import (
    check_filters,
    check_finite_seconds,
    check_text,
    conflict,
    labels,
    no_such_run,
    run_is_over,
)


@attrs.define(eq=False)
class _StoredRun:
    id: str
    number: int
    agent_id: str
    conversation: str | None
    metadata: str
    labels: set[str]
    created_at: float
    updated_at: float = 0
    expires_at: float = 0
    owner: str = ""
    status: RunStatus = RunStatus.RUNNING
    entries: list[bytes] = attrs.Factory(list)
    blobs: dict[str, bytes] = attrs.Factory(dict)
    wake_at: float | None = None
    awaits: Sequence[str] = ()
    over: bool = False
    deliveries: dict[str, Delivery] = attrs.Factory(dict)
    cancel_request: CancelRequest | None = None

    @property
    def due_at(self) -> float | None:
        if self.wake_at is None and not self.awaits and self.cancel_request is None:
            return None
        times = [self.deliveries[name].at for name in self.awaits if name in self.deliveries]
        times += [] if self.wake_at is None else [self.wake_at]
        return 0 if self.cancel_request is not None else min(times, default=None)

    def held(self, now: float) -> bool:
        return self.status == "running" and self.expires_at > now

    def orphaned(self, now: float) -> bool:
        return self.status == "running" and self.expires_at <= now

    def is_due(self, by: float, now: float) -> bool:
        return self.due_at is not None and self.due_at <= by and not self.held(now)

    def journal(self, start: int = 0) -> StoredJournal:
        held, deliveries = self.held(current_sources().now()), tuple(self.deliveries.values())
        entries = self.entries[start:]
        return StoredJournal(self.id, entries, held, deliveries, self.cancel_request, self.blobs)

    def summary(self, now: float) -> RunSummary:
        return RunSummary(
            self.id, self.agent_id, self.status, json.loads(self.metadata), self.conversation,
            self.created_at, self.updated_at, self.orphaned(now), self.number, self.due_at,
        )  # fmt: skip


@attrs.define
class _Blob:
    data: bytes
    holders: int = 0


class MemoryStore(Store):
    """A `Store` that keeps runs until they are deleted or the process ends.

    It has the same claims and leases as a database. A cancelled operation changes nothing.

    Args:
        lease: Seconds after its last commit at which a run counts as orphaned.
        timeout: Seconds that a run waits for one operation.

    Raises:
        ValueError: One of those is not a positive, finite number.
    """

    def __init__(self, lease: float = 30, timeout: float = 10) -> None:
        self.lease = check_finite_seconds("lease", lease)
        self.timeout = check_finite_seconds("timeout", timeout)
        self._runs: dict[str, _StoredRun] = {}
        self._conversations: dict[str, list[_StoredRun]] = {}
        self._blobs: dict[str, _Blob] = {}
        # Two indexes, so that looking for work does not visit the runs that sleep.
        self._running: set[_StoredRun] = set()
        self._by_due_time: list[tuple[float, int, _StoredRun]] = []
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()  # event loops in several threads may share a store

    async def commit(self, commit: Commit) -> None:
        await trio.lowlevel.checkpoint()
        packed = pack(commit.entries)
        with self._lock:
            now = current_sources().now()
            if not self._allows(commit, now):
                raise conflict(commit)
            run = self._runs[commit.run_id] if commit.position else self._create(commit, now)
            self._remove_from_indexes(run)
            self._append(run, packed)
            run.owner, run.status = commit.owner, RunStatus(commit.status)
            run.updated_at, run.expires_at = now, now + (0 if commit.release else self.lease)
            run.wake_at, run.awaits, run.over = commit.wake_at, commit.awaits, commit.over
            if commit.over:
                run.cancel_request = None
            self._add_to_indexes(run)

    async def post(self, run_id: str, mail: Delivery | CancelRequest) -> bool:
        await trio.lowlevel.checkpoint()
        with self._lock:
            if (run := self._runs.get(check_text("run_id", run_id))) is None:
                raise no_such_run(run_id)
            if run.over or self._has_later_run(run):
                raise run_is_over(run_id, run.status)
            self._remove_from_indexes(run)
            if isinstance(mail, Delivery):
                is_first = mail.name not in run.deliveries
                run.deliveries.setdefault(mail.name, mail)
            else:
                is_first = run.cancel_request is None
                run.cancel_request = run.cancel_request or mail
            self._add_to_indexes(run)
            return is_first

    def _append(self, run: _StoredRun, packed: Packed) -> None:
        for digest in [each for each in packed.blobs if each not in run.blobs]:
            blob = self._blobs.setdefault(digest, _Blob(packed.blobs[digest]))
            blob.holders += 1
            run.blobs[digest] = blob.data
        run.entries += packed.entries

    def _add_to_indexes(self, run: _StoredRun) -> None:
        if run.status == "running":
            self._running.add(run)
        if (due_at := run.due_at) is not None:
            bisect.insort(self._by_due_time, (due_at, run.number, run))

    def _remove_from_indexes(self, run: _StoredRun) -> None:
        self._running.discard(run)
        if (due_at := run.due_at) is not None:
            del self._by_due_time[bisect.bisect_left(self._by_due_time, (due_at, run.number))]

    def _has_later_run(self, run: _StoredRun) -> bool:
        return run.conversation is not None and self._latest(run.conversation) is not run

    def _allows(self, commit: Commit, now: float) -> bool:
        run = self._runs.get(commit.run_id)
        if commit.position == 0:
            if run is not None or commit.conversation is None:
                return run is None
            if (latest := self._latest(commit.conversation)) is None:
                return commit.after is None
            return commit.after == (latest.id, len(latest.entries)) and not latest.held(now)
        if run is None or len(run.entries) != commit.position:
            return False
        if not commit.claim:
            return run.held(now) and run.owner == commit.owner
        if self._has_later_run(run):
            return False
        return not run.held(now) or run.owner == commit.replaces

    def _latest(self, conversation: str) -> _StoredRun | None:
        runs = self._conversations.get(conversation)
        return runs[-1] if runs else None

    def _create(self, commit: Commit, now: float) -> _StoredRun:
        run = self._runs[commit.run_id] = _StoredRun(
            commit.run_id, next(self._numbers), commit.agent_id, commit.conversation,
            json.dumps(dict(commit.metadata or {})), labels(commit.metadata), now,
        )  # fmt: skip
        if run.conversation is not None:
            self._conversations.setdefault(run.conversation, []).append(run)
        return run

    async def read(self, run_id: str, start: int = 0) -> StoredJournal | None:
        await trio.lowlevel.checkpoint()
        check_count("start", start, least=0)
        with self._lock:
            run = self._runs.get(check_text("run_id", run_id))
            return None if run is None else run.journal(start)

    async def read_conversation(self, conversation: str) -> builtins.list[StoredJournal]:
        return await self.read_history(conversation)

    async def read_history(self, conversation: str, skip: int = 0) -> builtins.list[StoredJournal]:
        await trio.lowlevel.checkpoint()
        check_text("conversation", conversation)
        check_count("skip", skip, least=0)
        with self._lock:
            return [run.journal() for run in self._conversations.get(conversation, [])[skip:]]

    async def list(
        self,
        *,
        status: str | None = None,
        agent_id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        conversation: str | None = None,
        updated_before: float | None = None,
        orphaned: bool | None = None,
        due_by: float | None = None,
        limit: int | None = None,
        after: RunSummary | None = None,
    ) -> builtins.list[RunSummary]:
        await trio.lowlevel.checkpoint()
        check_filters(status, agent_id, conversation, updated_before, due_by, limit)
        wanted, now = labels(metadata), current_sources().now()
        with self._lock:
            only_running = bool(orphaned) or status == "running"
            matches = (
                run.summary(now)
                for run in self._candidates(conversation, due_by, only_running)
                if (after is None or run.number < after.number)
                and status in (None, run.status)
                and agent_id in (None, run.agent_id)
                and orphaned in (None, run.orphaned(now))
                and conversation in (None, run.conversation)
                and (updated_before is None or run.updated_at < updated_before)
                and (due_by is None or run.is_due(due_by, now))
                and wanted <= run.labels
            )
            return [*itertools.islice(matches, limit)]

    def _candidates(
        self, conversation: str | None, due_by: float | None, only_running: bool
    ) -> Iterable[_StoredRun]:
        """The runs that could match, newest first."""
        if conversation is not None:
            return reversed(self._conversations.get(conversation, []))
        if due_by is not None:
            count = bisect.bisect_left(self._by_due_time, (due_by, math.inf))
            runs = {run for _, _, run in self._by_due_time[:count]}
        elif only_running:
            runs = self._running
        else:
            return reversed(self._runs.values())
        return sorted(runs, key=lambda run: -run.number)

    async def delete(self, run_id: str) -> bool:
        await trio.lowlevel.checkpoint()
        with self._lock:
            if (run := self._runs.pop(check_text("run_id", run_id), None)) is None:
                return False
            self._remove_from_indexes(run)
            for digest in run.blobs:
                self._blobs[digest].holders -= 1
                if not self._blobs[digest].holders:
                    del self._blobs[digest]
            if run.conversation is not None:
                self._conversations[run.conversation].remove(run)
                if not self._conversations[run.conversation]:
                    del self._conversations[run.conversation]
            return True
