"""The tables and the statements that write them, for every SQL database. No I/O.

A batch of commits goes to the database as one JSON array and one blob, and is applied in one
transaction. The statements decide there which commits to allow, so no lock waits on a round trip,
and mark those with the batch's random `stamp`. That also makes it safe to send a batch a second
time when nobody knows whether the first arrived.
"""

import json
from collections.abc import Sequence
from typing import Any

import attrs

from .._core.commits import Commit
from .._core.errors import StoreError
from .._core.jsontext import dumps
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
    texts: str  # like `elements`, for the JSON text of an array of strings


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


def no_store(database: str) -> StoreError:
    return StoreError(f"there is no trio-agent store in {database}: check the URL")


def key(text: str) -> str:
    """Any text as short ASCII without NUL, which a database can index. A usual id is unchanged."""
    escaped = text.encode("unicode_escape").decode()
    return escaped if len(escaped) <= _LONGEST_KEY else escaped[:_LONGEST_KEY] + digest(escaped)


def held(dialect: Dialect, run: str) -> str:
    return f"({run}.status = 'running' AND {run}.expires_at > {dialect.now})"


COMMIT_FIELDS = {
    "start": "INTEGER", "size": "INTEGER",  # where its entries are, in the batch's blob
    "id": "TEXT", "owner": "TEXT", "status": "TEXT", "position": "BIGINT", "length": "BIGINT",
    "claim": "INTEGER", "replaces": "TEXT",
    "agent": "TEXT", "conversation": "TEXT", "after_id": "TEXT", "after_length": "BIGINT",
    "about": "TEXT", "labels": "TEXT",
}  # fmt: skip


@attrs.frozen
class Row:
    """A commit, ready for a batch."""

    id: str
    creates: bool
    entries: bytes
    fields: tuple[Any, ...]  # `COMMIT_FIELDS` from `id` on; from `agent` on only if it `creates`

    @classmethod
    def of(cls, commit: Commit) -> "Row":
        fields: tuple[Any, ...] = (
            key(commit.run_id), key(commit.owner), commit.status, commit.position,
            commit.position + len(commit.entries), int(commit.claim),
            None if commit.replaces is None else key(commit.replaces),
        )  # fmt: skip
        if commit.position == 0:
            metadata, after = dict(commit.metadata or {}), commit.after
            about = [commit.run_id, commit.agent_id, commit.conversation, metadata]
            fields += (
                key(commit.agent_id),
                None if commit.conversation is None else key(commit.conversation),
                *((None, None) if after is None else (key(after[0]), after[1])),
                json.dumps(about, separators=(",", ":")),
                labels(commit.metadata),
            )
        return cls(fields[0], commit.position == 0, SEPARATOR.join(commit.entries), fields)


def batch_parameters(rows: Sequence[Row], lease: float, stamp: int) -> dict[str, Any]:
    """The parameters of `Statements`, for commits to different runs."""
    commits, start = [], 1
    for row in rows:
        commits.append((start, len(row.entries), *row.fields))
        start += len(row.entries)
    entries = b"".join([row.entries for row in rows])
    return {"commits": dumps(commits), "entries": entries, "lease": float(lease), "stamp": stamp}


def batch_table(dialect: Dialect) -> str:
    """The parameter `commits`, as a table of `COMMIT_FIELDS`."""
    columns = ", ".join(
        f"CAST({dialect.element.format(index)} AS {kind}) AS {name}"
        for index, (name, kind) in enumerate(COMMIT_FIELDS.items())
    )
    return f"(SELECT {columns} FROM {dialect.elements.format(':commits')})"


class Statements:
    """The statements that apply `commits`, a table of `COMMIT_FIELDS`, to be run in this order.

    `append` and `create` change one row for each commit that they allow; of the others, `refused`
    gives those that no earlier attempt applied. Nobody else may write those runs meanwhile, or the
    runs that they come after.
    """

    def __init__(self, dialect: Dialect, commits: str) -> None:
        now = dialect.now
        self.append = f"""
            UPDATE trio_agent_runs AS r
            SET owner = c.owner, status = c.status, length = c.length, stamp = :stamp,
                updated_at = {now}, expires_at = {now} + :lease
            FROM {commits} AS c
            WHERE r.id = c.id AND c.position > 0 AND r.length = c.position AND CASE c.claim
                WHEN 0 THEN {held(dialect, "r")} AND r.owner = c.owner
                ELSE (NOT {held(dialect, "r")} OR r.owner = c.replaces) AND NOT EXISTS (
                    SELECT 1 FROM trio_agent_runs AS later
                    WHERE later.conversation = r.conversation AND later.turn > r.turn)
                END"""
        self.create = f"""
            INSERT INTO trio_agent_runs (id, agent, conversation, turn, status, owner, length,
                stamp, created_at, updated_at, expires_at, about)
            SELECT c.id, c.agent, c.conversation, coalesce(latest.turn, 0) + 1, c.status, c.owner,
                c.length, :stamp, {now}, {now}, {now} + :lease, c.about
            FROM {commits} AS c LEFT JOIN trio_agent_runs AS latest ON latest.number = (
                SELECT number FROM trio_agent_runs WHERE conversation = c.conversation
                ORDER BY turn DESC LIMIT 1)
            WHERE c.position = 0 AND (
                c.conversation IS NULL OR (latest.id IS NULL AND c.after_id IS NULL) OR (
                    latest.id = c.after_id AND latest.length = c.after_length
                    AND NOT {held(dialect, "latest")}))
            ON CONFLICT DO NOTHING"""
        self.label = f"""
            INSERT INTO trio_agent_labels (run, label)
            SELECT r.number, l.value FROM {commits} AS c CROSS JOIN trio_agent_runs AS r
            CROSS JOIN {dialect.texts.format("c.labels")} AS l
            WHERE c.position = 0 AND r.id = c.id AND r.stamp = :stamp
            ON CONFLICT DO NOTHING"""
        self.write = f"""
            INSERT INTO trio_agent_journal (run, length, stamp, entries)
            SELECT r.number, c.length, :stamp, substr(:entries, c.start, c.size)
            FROM {commits} AS c CROSS JOIN trio_agent_runs AS r
            WHERE c.size > 0 AND r.id = c.id AND r.stamp = :stamp
            ON CONFLICT DO NOTHING"""
        self.refused = f"""
            SELECT c.id FROM {commits} AS c WHERE NOT EXISTS (
                SELECT 1 FROM trio_agent_runs AS r WHERE r.id = c.id AND :stamp IN (r.stamp, (
                    SELECT stamp FROM trio_agent_journal
                    WHERE run = r.number AND length = c.length)))"""
