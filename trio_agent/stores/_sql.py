"""The store on any SQL database: one thread commits in groups, and a few more read."""

import builtins
import itertools
import json
import operator
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import trio

from .._core.commits import Commit, RunSummary, StoredJournal
from .._core.errors import StoreError
from .._core.run import RunStatus
from .._core.sources import current_sources
from .._core.store import Store
from .._tools.checks import check_count
from ._rules import check_status, check_text, conflict, labels
from ._tables import SEPARATOR, Dialect, Row, held, key
from ._threads import Job, Workers, finish

READERS = 3
_BATCH_COMMITS = 1000
_BATCH_BYTES = 8 << 20
_PAGE = 1000  # rows that one query of `list` fetches, so that none takes long
_RETRY_PAUSE = 0.005
_CLOSE_PATIENCE = 2.0


class Unavailable(Exception):
    """The database is locked or out of reach, which may pass. The message is for the user."""


class Database(Protocol):
    """A driver. Its methods block, in any thread, and raise `Unavailable` or `StoreError`."""

    dialect: Dialect

    def prepare(self) -> None:
        """Connect, and create the tables or check their format."""

    def query(self, statement: str, parameters: Mapping[str, Any]) -> list[Any]:
        """Run one statement, with `:name` parameters, as a transaction."""

    def apply(self, rows: Sequence[Row], lease: float, stamp: int) -> list[Any]:
        """Run the `Statements` as one durable transaction, and give the rows of `refused`."""

    def close(self) -> None: ...


class SqlStore(Store):
    """What `open_store` gives."""

    def __init__(self, database: Database, lease: float, timeout: float) -> None:
        self.lease = lease
        self.timeout = timeout
        self._database = database
        self._writing: Sequence[Job] = ()
        self._writer = Workers("trio-agent store writer", 1, self._write, _count_batch)
        self._readers = Workers("trio-agent store reader", READERS, _call)

    async def prepare(self) -> None:
        await self._readers.run(self._database.prepare, self.timeout)

    async def aclose(self) -> None:
        def close() -> None:
            self._writer.join()
            self._readers.join()
            self._database.close()

        self._writer.close()
        self._readers.close()
        # Shielded so that a cancelled program still lets go of its files and connections. If the
        # database hangs, the thread is left to do that later.
        with current_sources().real_work(), trio.move_on_after(_CLOSE_PATIENCE, shield=True):
            await trio.to_thread.run_sync(
                close, abandon_on_cancel=True, limiter=trio.CapacityLimiter(1)
            )

    async def commit(self, commit: Commit) -> None:
        if not await self._writer.run(Row.of(commit), self.timeout):
            raise conflict(commit)

    def _write(self, jobs: builtins.list[Job]) -> None:
        stamp = int.from_bytes(os.urandom(8), signed=True)  # the same for every attempt

        def attempt(jobs: list[Job]) -> None:
            rows, self._writing = [job.request for job in jobs], jobs
            try:
                refused = {run_id for (run_id,) in self._database.apply(rows, self.lease, stamp)}
            finally:
                self._writing = ()
            for job in jobs:
                job.result = job.request.id not in refused

        _persist(attempt, jobs)

    async def _query(self, statement: str, **parameters: Any) -> builtins.list[Any]:
        def query() -> list[Any]:
            # A cancelled commit may yet be applied. Whoever asks about its run must learn which.
            if any(
                job.abandoned and job.request.id == parameters.get("id") for job in self._writing
            ):
                raise Unavailable(
                    "the database did not answer an earlier commit to this run: check that it is "
                    "up and not overloaded, then try again"
                )
            return self._database.query(statement, parameters)

        rows: list[Any] = await self._readers.run(query, self.timeout)
        return rows

    async def read(self, run_id: str, start: int = 0) -> StoredJournal | None:
        check_count("start", start, least=0)
        found = await self._journals("id", check_text("run_id", run_id), start)
        return found[0] if found else None

    async def read_conversation(self, conversation: str) -> builtins.list[StoredJournal]:
        return await self._journals("conversation", check_text("conversation", conversation), 0)

    async def _journals(self, column: str, value: str, start: int) -> builtins.list[StoredJournal]:
        # A row for each commit, and one for the run, whose negated length puts it first. They are
        # sorted here: a database sends nothing until it has sorted all, on disk if that is large.
        rows = await self._query(
            f"""SELECT r.turn, j.length, j.entries, NULL, NULL
            FROM trio_agent_runs AS r JOIN trio_agent_journal AS j ON j.run = r.number
            WHERE r.{column} = :{column} AND j.length > :start
            UNION ALL SELECT turn, -length, NULL, {held(self._database.dialect, "r")}, about
            FROM trio_agent_runs AS r WHERE {column} = :{column}""",
            **{column: key(value)},
            start=start,
        )
        runs = itertools.groupby(sorted(rows), operator.itemgetter(0))
        return [_journal(run, start) for _, run in runs]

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
        orphan = f"(r.status = 'running' AND r.expires_at <= {self._database.dialect.now})"
        tables, order, tests, values = "trio_agent_runs AS r", "r.number", [], {}
        if status is not None:
            tests.append("r.status = :status")
            values["status"] = check_status(status).value
        if agent_id is not None:
            tests.append("r.agent = :agent")
            values["agent"] = key(check_text("agent_id", agent_id))
        if orphaned is not None:
            tests.append(orphan if orphaned else f"NOT {orphan}")
        for index, label in enumerate(labels(metadata)):
            values[f"label{index}"] = label
            if index == 0:
                tables += " JOIN trio_agent_labels AS l ON l.run = r.number AND l.label = :label0"
                order = "l.run"
            else:
                tests.append(
                    "EXISTS (SELECT 1 FROM trio_agent_labels "
                    f"WHERE run = {order} AND label = :label{index})"
                )
        statement = f"""
            SELECT r.about, r.status, r.created_at, r.updated_at, {orphan}, r.number FROM {tables}
            WHERE {" AND ".join([*tests, f"{order} < :before"])}
            ORDER BY {order} DESC LIMIT :page"""
        limit = None if limit is None else check_count("limit", limit, least=0)
        before = 2**63 - 1 if after is None else after.number
        found: list[RunSummary] = []
        while True:
            page = _PAGE if limit is None else min(_PAGE, limit - len(found))
            rows = await self._query(statement, before=before, page=page, **values)
            found += itertools.starmap(_summary, rows)
            if len(rows) < page or len(found) == limit:
                return found
            before = found[-1].number

    async def post(self, run_id: str, mail: Any) -> bool:
        raise NotImplementedError

    async def delete(self, run_id: str) -> bool:
        statement = "DELETE FROM trio_agent_runs WHERE id = :id RETURNING number"
        return bool(await self._query(statement, id=key(check_text("run_id", run_id))))


def _count_batch(waiting: Sequence[Job]) -> int:
    """How many commits go in the next batch, which is bounded and has each run once."""
    runs: set[str] = set()
    size = 0
    for job in itertools.islice(waiting, _BATCH_COMMITS):
        size += len(job.request.entries)
        if runs and (job.request.id in runs or size > _BATCH_BYTES):
            break
        runs.add(job.request.id)
    return len(runs)


def _call(jobs: list[Job]) -> None:
    def attempt(jobs: list[Job]) -> None:
        jobs[0].result = jobs[0].request()

    _persist(attempt, jobs)


def _persist(attempt: Callable[[list[Job]], None], jobs: list[Job]) -> None:
    """Try while the database is unavailable, for those jobs that someone still waits for."""
    while jobs := [job for job in jobs if not job.abandoned and job.error is None]:
        try:
            attempt(jobs)
            return
        except (Unavailable, StoreError) as error:
            lasting, now = isinstance(error, StoreError), time.monotonic()
            for job in jobs:
                job.setback = str(error)
                if lasting or job.give_up_at <= now:
                    job.error = StoreError(job.setback)
            finish([job for job in jobs if job.error])
            time.sleep(_RETRY_PAUSE)


def _journal(rows: Iterable[Any], start: int) -> StoredJournal:
    (_, negated, _, is_held, about), *commits = rows
    run_id, length = json.loads(about)[0], -negated
    entries = [entry for row in commits for entry in row[2].split(SEPARATOR)]
    wanted = max(length - start, 0)
    if len(entries) < wanted or (commits and commits[-1][1] != length):
        raise StoreError(
            f"run {run_id!r} is damaged: its rows in trio_agent_journal do not add up. "
            "Restore them from a backup, or delete the run"
        )
    return StoredJournal(run_id, entries[len(entries) - wanted :], bool(is_held))


def _summary(
    about: str, status: str, created_at: float, updated_at: float, orphaned: int, number: int
) -> RunSummary:
    run_id, agent_id, conversation, metadata = json.loads(about)
    return RunSummary(
        run_id, agent_id, RunStatus(status), metadata, conversation,
        created_at, updated_at, bool(orphaned), number,
    )  # fmt: skip
