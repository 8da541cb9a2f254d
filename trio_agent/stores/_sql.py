"""The store on any SQL database: one thread commits in groups, and a few more read."""

import builtins
import collections
import itertools
import json
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import trio

from .._core.commits import CancelRequest, Commit, Delivery, RunSummary, StoredJournal
from .._core.errors import StoreError
from .._core.run import RunStatus
from .._core.sources import current_sources
from .._core.store import Store
from .._tools.checks import check_count
from ._rules import check_filters, check_text, conflict, labels, no_such_run, run_is_over
from ._tables import HAS_LATER_RUN, SEPARATOR, Dialect, Row, held, key
from ._threads import Job, Workers, finish

T = TypeVar("T")

READERS = 3
_BATCH_COMMITS = 1000
_BATCH_BYTES = 8 << 20
_PAGE = 1000  # rows that one query of `list` fetches, so that none takes long
_RETRY_PAUSE = 0.005
_CLOSE_TIMEOUT = 2.0

_IS_OVER = f"""(coalesce(r.is_over = 1, r.status IN ('completed', 'cancelled'))
    OR {HAS_LATER_RUN})"""
_DELIVER = f"""
    INSERT INTO trio_agent_deliveries (run, name, about, stamp, delivered_at, data)
    SELECT r.number, :name, :about, :stamp, :at, :data FROM trio_agent_runs AS r
    WHERE r.id = :id AND NOT {_IS_OVER} ON CONFLICT DO NOTHING RETURNING 1"""
_DELIVERY_IS_OURS = """(SELECT stamp = :stamp FROM trio_agent_deliveries
    WHERE run = r.number AND name = :name)"""
_REQUEST_CANCEL = f"""
    UPDATE trio_agent_runs AS r SET cancel_request = :request, due_at = 0
    WHERE r.id = :id AND r.cancel_request IS NULL AND NOT {_IS_OVER} RETURNING 1"""
_REQUEST_IS_OURS = "r.cancel_request = :request"


class Unavailable(Exception):
    """The database is locked or unreachable, so a retry may work. The message is for the user."""


class Database(Protocol):
    """A driver. Its methods block, in any thread, and raise `Unavailable` or `StoreError`."""

    dialect: Dialect

    def prepare(self) -> None:
        """Connect, and create or migrate the tables."""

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
        # Shielded so that a cancelled program still closes its files and connections. If the
        # database hangs, the thread is left to do that later.
        with current_sources().real_work(), trio.move_on_after(_CLOSE_TIMEOUT, shield=True):
            await trio.to_thread.run_sync(
                close, abandon_on_cancel=True, limiter=trio.CapacityLimiter(1)
            )

    async def commit(self, commit: Commit) -> None:
        if not await self._writer.run(Row.of(commit), self.timeout):
            raise conflict(commit)

    def _write(self, jobs: builtins.list[Job]) -> None:
        stamp = _new_stamp()  # the same for every attempt

        def attempt(jobs: list[Job]) -> None:
            rows, self._writing = [job.request for job in jobs], jobs
            try:
                refused = {run_id for (run_id,) in self._database.apply(rows, self.lease, stamp)}
            finally:
                self._writing = ()
            for job in jobs:
                job.result = job.request.id not in refused

        _retry(attempt, jobs)

    async def _query(self, statement: str, **parameters: Any) -> builtins.list[Any]:
        return await self._in_reader(lambda: self._fetch(statement, parameters))

    async def _in_reader(self, work: Callable[[], builtins.list[T]]) -> builtins.list[T]:
        found: list[T] = await self._readers.run(work, self.timeout)
        return found

    def _fetch(self, statement: str, parameters: Mapping[str, Any]) -> builtins.list[Any]:
        # A cancelled commit may still be applied, so a query about its run waits for it.
        if any(job.abandoned and job.request.id == parameters.get("id") for job in self._writing):
            raise Unavailable(
                "the database did not answer an earlier commit to this run: check that it is "
                "up and not overloaded, then try again"
            )
        return self._database.query(statement, parameters)

    async def read(self, run_id: str, start: int = 0) -> StoredJournal | None:
        check_count("start", start, least=0)
        found = await self._journals("r.id = :id", start, id=key(check_text("run_id", run_id)))
        return found[0] if found else None

    async def read_conversation(self, conversation: str) -> builtins.list[StoredJournal]:
        name = key(check_text("conversation", conversation))
        return await self._journals("r.conversation = :name", name=name)

    async def read_history(self, conversation: str, skip: int = 0) -> builtins.list[StoredJournal]:
        runs = """r.conversation = :name AND r.turn >= (SELECT turn FROM trio_agent_runs
            WHERE conversation = :name ORDER BY turn LIMIT 1 OFFSET :skip)"""
        name = key(check_text("conversation", conversation))
        check_count("skip", skip, least=0)
        return await self._journals(runs, details=False, name=name, skip=skip)

    async def _journals(
        self, runs: str, start: int = 0, details: bool = True, **parameters: Any
    ) -> builtins.list[StoredJournal]:
        """The journals of the runs `r` that meet the condition `runs`, in the order of turns."""
        # One statement, so that all of it sees the same moment. The rows are sorted here, because a
        # database sends nothing until it has sorted them all, on disk if they are large.
        statement = f"""
            WITH r AS MATERIALIZED (
                SELECT number, turn, length, about, cancel_request,
                    CASE WHEN {held(self._database.dialect, "r")} THEN 1 ELSE 0 END AS held
                FROM trio_agent_runs AS r WHERE {runs})
            SELECT 'delivery', r.turn, d.delivered_at, d.about, d.data, '', 0
                FROM r CROSS JOIN trio_agent_deliveries AS d WHERE d.run = r.number
            UNION ALL SELECT 'run', turn, length, about, NULL, cancel_request, held FROM r
            UNION ALL SELECT 'commit', r.turn, j.length, NULL, j.entries, NULL, NULL
                FROM r CROSS JOIN trio_agent_journal AS j
                WHERE j.run = r.number AND j.length > :start
            UNION ALL SELECT 'blob', 0, 0, digest, data, NULL, NULL FROM trio_agent_blobs
                WHERE digest IN (
                    SELECT u.digest FROM r CROSS JOIN trio_agent_blob_uses AS u
                    WHERE u.run = r.number AND u.length > :start AND u.essential >= :essential)"""
        parameters |= {"start": start, "essential": int(not details)}
        # The rows are put together in the thread too, since a conversation may have very many.
        return await self._in_reader(
            lambda: _journals_from(self._fetch(statement, parameters), start)
        )

    async def post(self, run_id: str, mail: Delivery | CancelRequest) -> bool:
        values: dict[str, Any] = {"id": key(check_text("run_id", run_id)), "stamp": _new_stamp()}
        if isinstance(mail, Delivery):
            statement, is_ours = _DELIVER, _DELIVERY_IS_OURS
            values |= {"name": key(mail.name), "about": json.dumps(mail.name)}
            values |= {"at": float(mail.at), "data": mail.value}
        else:
            statement, is_ours = _REQUEST_CANCEL, _REQUEST_IS_OURS
            values["request"] = json.dumps([mail.reason, values["stamp"]])
        why_not = f"SELECT status, {_IS_OVER}, {is_ours} FROM trio_agent_runs AS r WHERE id = :id"
        # This repeats only if the run changes between the two statements.
        while not await self._query(statement, **values):
            if not (rows := await self._query(why_not, **values)):
                raise no_such_run(run_id)
            [(status, is_over, ours)] = rows
            if ours:  # an earlier attempt was applied, and its answer was lost
                break
            if is_over:
                raise run_is_over(run_id, status)
            if ours is not None:
                return False
        return True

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
        check_filters(status, agent_id, conversation, updated_before, due_by, limit)
        orphan = f"(r.status = 'running' AND r.expires_at <= {self._database.dialect.now})"
        tables, order, tests = "trio_agent_runs AS r", "r.number", []
        values: dict[str, Any] = {}
        if status is not None:
            tests.append("r.status = :status")
            values["status"] = RunStatus(status).value
        if agent_id is not None:
            tests.append("r.agent = :agent")
            values["agent"] = key(agent_id)
        if orphaned is not None:
            tests.append(orphan if orphaned else f"NOT {orphan}")
        if conversation is not None:
            tests.append("r.conversation = :conversation")
            values["conversation"] = key(conversation)
        if updated_before is not None:
            tests.append("r.updated_at < :updated_before")
            values["updated_before"] = float(updated_before)
        if due_by is not None:
            # The lower bound makes a planner that has no statistics expect few rows.
            tests.append("r.due_at BETWEEN -1e308 AND :due_by")
            tests.append(f"NOT {held(self._database.dialect, 'r')}")
            values["due_by"] = float(due_by)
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
        if due_by is not None or conversation is not None:
            order += " + 0"  # so that the filter's own index is used, and not that of the order
        statement = f"""
            SELECT r.about, r.status, r.created_at, r.updated_at, {orphan}, r.number, r.due_at
            FROM {tables} WHERE {" AND ".join([*tests, f"{order} < :before"])}
            ORDER BY {order} DESC LIMIT :page"""
        before = 2**63 - 1 if after is None else after.number
        found: list[RunSummary] = []
        while True:
            page = _PAGE if limit is None else min(_PAGE, limit - len(found))
            rows = await self._query(statement, before=before, page=page, **values)
            found += itertools.starmap(_summary, rows)
            if len(rows) < page or len(found) == limit:
                return found
            before = found[-1].number

    async def delete(self, run_id: str) -> bool:
        statement = "DELETE FROM trio_agent_runs WHERE id = :id RETURNING number"
        return bool(await self._query(statement, id=key(check_text("run_id", run_id))))


def _new_stamp() -> int:
    return int.from_bytes(os.urandom(8), signed=True)


def _count_batch(waiting: Sequence[Job]) -> int:
    """How many commits go in the next batch. It has a size limit, and one commit for each run."""
    runs: set[str] = set()
    size = 0
    for job in itertools.islice(waiting, _BATCH_COMMITS):
        size += len(job.request.data)
        if runs and (job.request.id in runs or size > _BATCH_BYTES):
            break
        runs.add(job.request.id)
    return len(runs)


def _call(jobs: list[Job]) -> None:
    def attempt(jobs: list[Job]) -> None:
        jobs[0].result = jobs[0].request()

    _retry(attempt, jobs)


def _retry(attempt: Callable[[list[Job]], None], jobs: list[Job]) -> None:
    """Retry while the database is unavailable, for the jobs that a task still waits for."""
    while jobs := [job for job in jobs if not job.abandoned and job.error is None]:
        try:
            attempt(jobs)
            return
        except (Unavailable, StoreError) as error:
            is_permanent, now = isinstance(error, StoreError), time.monotonic()
            for job in jobs:
                job.last_failure = str(error)
                if is_permanent or job.give_up_at <= now:
                    job.error = StoreError(job.last_failure)
            finish([job for job in jobs if job.error])
            time.sleep(_RETRY_PAUSE)


def _journals_from(rows: list[Any], start: int) -> list[StoredJournal]:
    groups: dict[tuple[str, int], list[Any]] = collections.defaultdict(list)
    for row in rows:
        groups[row[0], row[1]].append(row[2:])
    blobs = {digest: data for _, digest, data, _, _ in groups["blob", 0]}
    journals = []
    for turn in sorted(turn for kind, turn in groups if kind == "run"):
        [(length, about, _, request, is_held)] = groups["run", turn]
        run_id = json.loads(about)[0]
        entries = _entries_from(run_id, sorted(groups["commit", turn]), start, int(length))
        deliveries = [
            Delivery(json.loads(name), data, at)
            for at, name, data, _, _ in sorted(groups["delivery", turn])
        ]
        cancel = None if request is None else CancelRequest(json.loads(request)[0])
        journals.append(
            StoredJournal(run_id, entries, bool(is_held), tuple(deliveries), cancel, blobs)
        )
    return journals


def _entries_from(run_id: str, commits: list[Any], start: int, length: int) -> list[bytes]:
    entries = [entry for row in commits for entry in row[2].split(SEPARATOR)]
    wanted = max(length - start, 0)
    if len(entries) < wanted or (commits and commits[-1][0] != length):
        raise StoreError(
            f"run {run_id!r} is damaged: its rows in trio_agent_journal do not add up. "
            "Restore them from a backup, or delete the run"
        )
    return entries[len(entries) - wanted :]


def _summary(
    about: str,
    status: str,
    created_at: float,
    updated_at: float,
    orphaned: int,
    number: int,
    due_at: float | None,
) -> RunSummary:
    run_id, agent_id, conversation, metadata = json.loads(about)
    return RunSummary(
        run_id, agent_id, RunStatus(status), metadata, conversation,
        created_at, updated_at, bool(orphaned), number, due_at,
    )  # fmt: skip
