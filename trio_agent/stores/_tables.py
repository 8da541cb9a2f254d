"""The tables and the statements that write them, for every SQL database. No I/O.

A batch of commits, whatever its size, is applied by the same few statements in one transaction.
They decide in the database which commits to allow, so no lock waits on a round trip, and they mark
those with the batch's random `stamp`. That also makes it safe to send a batch a second time when
nobody knows whether the first arrived.
"""

import json
from collections.abc import Sequence
from typing import Any

import attrs

from .._core.errors import StoreError
from .._core.jsontext import dumps
from .._core.store import Commit
from ._rules import digest, labels

FORMAT = 1
SEPARATOR = b"\x1e"  # between the entries of one commit; JSON text cannot hold it
_LONGEST_KEY = 200


@attrs.frozen
class Dialect:
    """The few things that databases spell differently."""

    serial: str  # the type of a primary key that counts up
    blob: str
    now: str  # seconds since the epoch
    elements: str  # a table with a `value` for each element of the JSON array `{}`
    element: str  # element `{}` of the array `value`


def schema(dialect: Dialect) -> list[str]:
    """The statements that create the tables."""
    run = "run BIGINT NOT NULL REFERENCES trio_agent_runs ON DELETE CASCADE"
    return [
        "CREATE TABLE trio_agent_format (version INTEGER NOT NULL)",
        f"INSERT INTO trio_agent_format VALUES ({FORMAT})",
        f"""CREATE TABLE trio_agent_runs (
            number {dialect.serial}, id TEXT NOT NULL UNIQUE, agent TEXT NOT NULL,
            conversation TEXT, turn BIGINT NOT NULL, status TEXT NOT NULL, owner TEXT NOT NULL,
            length BIGINT NOT NULL, stamp BIGINT NOT NULL, created_at DOUBLE PRECISION NOT NULL,
            updated_at DOUBLE PRECISION NOT NULL, expires_at DOUBLE PRECISION NOT NULL,
            about TEXT NOT NULL)""",
        "CREATE INDEX trio_agent_by_status ON trio_agent_runs (status, number)",
        "CREATE INDEX trio_agent_by_agent ON trio_agent_runs (agent, number)",
        """CREATE UNIQUE INDEX trio_agent_by_conversation ON trio_agent_runs (conversation, turn)
            WHERE conversation IS NOT NULL""",
        # A row for each commit; `length` is the journal's, with these entries.
        f"""CREATE TABLE trio_agent_journal (
            {run}, length BIGINT NOT NULL, stamp BIGINT NOT NULL, entries {dialect.blob} NOT NULL,
            PRIMARY KEY (run, length))""",
        f"CREATE TABLE trio_agent_labels ({run}, label TEXT NOT NULL, PRIMARY KEY (run, label))",
        "CREATE INDEX trio_agent_by_label ON trio_agent_labels (label, run)",
    ]


def check_format(version: int, database: str) -> None:
    if version > FORMAT:
        raise StoreError(
            f"{database} has format version {version}, which is newer than this release's "
            f"{FORMAT}: upgrade trio-agent to open it"
        )


def key(text: str) -> str:
    """Any text as short ASCII without NUL, which a database can index. A usual id is unchanged."""
    escaped = text.encode("unicode_escape").decode()
    return escaped if len(escaped) <= _LONGEST_KEY else escaped[:_LONGEST_KEY] + digest(escaped)


def held(dialect: Dialect, run: str) -> str:
    return f"({run}.status = 'running' AND {run}.expires_at > {dialect.now})"


_COMMIT_FIELDS = (
    "start BIGINT, size INTEGER, id TEXT, owner TEXT, status TEXT, position BIGINT, length BIGINT, "
    "claim INTEGER, replaces TEXT, agent TEXT, conversation TEXT, after_id TEXT, "
    "after_length BIGINT, about TEXT"
)


@attrs.frozen
class Row:
    """A commit, ready for a batch."""

    id: str
    fields: tuple[Any, ...]  # `_COMMIT_FIELDS`, from `id` on
    entries: bytes
    labels: set[str]

    @classmethod
    def of(cls, commit: Commit) -> "Row":
        run_id = key(commit.run_id)
        fields: tuple[Any, ...] = (
            run_id, key(commit.owner), commit.status, commit.position,
            commit.position + len(commit.entries), int(commit.claim),
            None if commit.replaces is None else key(commit.replaces),
        )  # fmt: skip
        if commit.position:
            return cls(run_id, fields, SEPARATOR.join(commit.entries), set())
        about = [commit.run_id, commit.agent_id, commit.conversation, dict(commit.metadata or {})]
        fields += (
            key(commit.agent_id),
            None if commit.conversation is None else key(commit.conversation),
            *((None, None) if commit.after is None else (key(commit.after[0]), commit.after[1])),
            json.dumps(about, separators=(",", ":")),
        )
        return cls(run_id, fields, SEPARATOR.join(commit.entries), labels(commit.metadata))


def batch_parameters(rows: Sequence[Row], lease: float, stamp: int) -> dict[str, Any]:
    """The parameters of `batch_statements`, for commits to different runs."""
    commits, start = [], 1
    for row in rows:
        commits.append((start, len(row.entries), *row.fields))
        start += len(row.entries)
    return {
        "commits": dumps(commits),
        "labels": dumps([(row.id, label) for row in rows for label in row.labels]),
        "entries": b"".join([row.entries for row in rows]),
        "lease": float(lease),
        "stamp": stamp,
    }


def _table(dialect: Dialect, parameter: str, fields: str) -> str:
    columns = ", ".join(
        f"CAST({dialect.element.format(index)} AS {kind}) AS {name}"
        for index, (name, kind) in enumerate(map(str.split, fields.split(",")))
    )
    return f"(SELECT {columns} FROM {dialect.elements.format(parameter)})"


def batch_table(dialect: Dialect) -> str:
    return _table(dialect, ":commits", _COMMIT_FIELDS)


def batch_statements(dialect: Dialect) -> list[str]:
    """Apply a batch. The last statement gives the ids of the commits that were refused.

    Nobody else may write the batch's runs, or those that they come after, meanwhile.
    """
    batch, now = batch_table(dialect), dialect.now
    return [
        f"""UPDATE trio_agent_runs AS r
        SET owner = c.owner, status = c.status, length = c.length, stamp = :stamp,
            updated_at = {now}, expires_at = {now} + :lease
        FROM {batch} AS c
        WHERE r.id = c.id AND c.position > 0 AND r.length = c.position AND CASE c.claim
            WHEN 0 THEN {held(dialect, "r")} AND r.owner = c.owner
            ELSE (NOT {held(dialect, "r")} OR r.owner = c.replaces) AND NOT EXISTS (
                SELECT 1 FROM trio_agent_runs AS later
                WHERE later.conversation = r.conversation AND later.turn > r.turn)
            END""",
        f"""INSERT INTO trio_agent_runs (id, agent, conversation, turn, status, owner, length,
            stamp, created_at, updated_at, expires_at, about)
        SELECT c.id, c.agent, c.conversation, coalesce(latest.turn, 0) + 1, c.status, c.owner,
            c.length, :stamp, {now}, {now}, {now} + :lease, c.about
        FROM {batch} AS c LEFT JOIN trio_agent_runs AS latest ON latest.number = (
            SELECT number FROM trio_agent_runs WHERE conversation = c.conversation
            ORDER BY turn DESC LIMIT 1)
        WHERE c.position = 0 AND (
            c.conversation IS NULL OR (latest.id IS NULL AND c.after_id IS NULL) OR (
                latest.id = c.after_id AND latest.length = c.after_length
                AND NOT {held(dialect, "latest")}))
        ON CONFLICT DO NOTHING""",
        f"""INSERT INTO trio_agent_labels (run, label)
        SELECT r.number, c.label
        FROM {_table(dialect, ":labels", "id TEXT, label TEXT")} AS c
        CROSS JOIN trio_agent_runs AS r WHERE r.id = c.id AND r.stamp = :stamp
        ON CONFLICT DO NOTHING""",
        f"""INSERT INTO trio_agent_journal (run, length, stamp, entries)
        SELECT r.number, c.length, :stamp, substr(:entries, CAST(c.start AS INTEGER), c.size)
        FROM {batch} AS c CROSS JOIN trio_agent_runs AS r
        WHERE c.size > 0 AND r.id = c.id AND r.stamp = :stamp
        ON CONFLICT DO NOTHING""",
        f"""SELECT c.id FROM {batch} AS c WHERE NOT EXISTS (
            SELECT 1 FROM trio_agent_runs AS r WHERE r.id = c.id AND (r.stamp = :stamp OR :stamp = (
                SELECT stamp FROM trio_agent_journal WHERE run = r.number AND length = c.length)))
        """,
    ]
