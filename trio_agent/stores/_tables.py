"""The tables and the statements that write them, for every SQL database. No I/O.

A batch of commits goes to the database as one JSON array and one byte string, and is applied in one
transaction. The statements themselves decide which commits to allow, so no lock is held during a
round trip. They mark those commits with the batch's random `stamp`, which also makes it safe to
send a batch again when nobody knows whether it arrived.
"""

import json
from collections.abc import Sequence
from typing import Any

import attrs

from .._core.blobs import pack
from .._core.commits import Commit
from .._core.errors import StoreError
from .._core.jsontext import dumps
from ._rules import digest, labels

FORMAT = 2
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
    texts: str  # like `elements`, for an array of strings
    triggers: Sequence[str]  # these run `delivery_wakes_run`, and delete blobs that no run holds


_RUN = "run BIGINT NOT NULL REFERENCES trio_agent_runs ON DELETE CASCADE"


def migration(dialect: Dialect, version: int) -> list[str]:
    """The statements that bring a database of `version`, or 0 if it is empty, to `FORMAT`.

    They must run in one transaction. None of them rewrites a run, so they are quick.
    """
    steps = [_format_1(dialect), _format_2(dialect)][version:]
    return [statement for step in steps for statement in step]


def _format_1(dialect: Dialect) -> list[str]:
    return [
        "CREATE TABLE trio_agent_format (version INTEGER NOT NULL)",
        "INSERT INTO trio_agent_format VALUES (1)",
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
            {_RUN}, length BIGINT NOT NULL, stamp BIGINT NOT NULL, entries {dialect.blob} NOT NULL,
            PRIMARY KEY (run, length))""",
        f"CREATE TABLE trio_agent_labels ({_RUN}, label TEXT NOT NULL, PRIMARY KEY (run, label))",
        "CREATE INDEX trio_agent_by_label ON trio_agent_labels (label, run)",
    ]


def _format_2(dialect: Dialect) -> list[str]:
    return [
        "UPDATE trio_agent_format SET version = 2",
        "ALTER TABLE trio_agent_runs ADD COLUMN due_at DOUBLE PRECISION",
        "ALTER TABLE trio_agent_runs ADD COLUMN awaits TEXT",  # a JSON array of deliveries' keys
        "ALTER TABLE trio_agent_runs ADD COLUMN cancel_request TEXT",  # JSON: [reason, stamp]
        "ALTER TABLE trio_agent_runs ADD COLUMN is_over INTEGER",  # NULL in rows of format 1
        "CREATE INDEX trio_agent_by_due_time ON trio_agent_runs (due_at) WHERE due_at IS NOT NULL",
        # `name` is the key of the name, and `about` is the name itself, as JSON.
        f"""CREATE TABLE trio_agent_deliveries (
            {_RUN}, name TEXT NOT NULL, about TEXT NOT NULL, stamp BIGINT NOT NULL,
            delivered_at DOUBLE PRECISION NOT NULL, data {dialect.blob} NOT NULL,
            PRIMARY KEY (run, name))""",
        f"CREATE TABLE trio_agent_blobs (digest TEXT PRIMARY KEY, data {dialect.blob} NOT NULL)",
        # The blobs that each row of the journal refers to, directly or through other blobs.
        f"""CREATE TABLE trio_agent_blob_uses (
            {_RUN}, length BIGINT NOT NULL, digest TEXT NOT NULL REFERENCES trio_agent_blobs,
            essential INTEGER NOT NULL, PRIMARY KEY (run, length, digest))""",
        "CREATE INDEX trio_agent_by_digest ON trio_agent_blob_uses (digest)",
        *dialect.triggers,
    ]


def delivery_wakes_run(texts: str) -> str:
    """What a trigger does for each `new` delivery. `texts` is the dialect's.

    It writes the run's row even if nothing changes. So a commit that races with the delivery either
    sees the delivery, or has saved its `awaits` before this reads them.
    """
    return f"""
        UPDATE trio_agent_runs SET due_at = CASE
            WHEN new.name IN (SELECT value FROM {texts.format("awaits")})
                AND (due_at IS NULL OR due_at > new.delivered_at) THEN new.delivered_at
            ELSE due_at END
        WHERE number = new.run"""


def check_format(version: int | None, database: str) -> int:
    if version is None or version < 1:
        raise StoreError(f"{database} is damaged: trio_agent_format holds no valid version")
    if version > FORMAT:
        raise StoreError(
            f"{database} has format version {version}, which is newer than this release's "
            f"{FORMAT}: upgrade trio-agent to open it"
        )
    return version


def no_store(database: str) -> StoreError:
    return StoreError(f"there is no trio-agent store in {database}: check the URL")


def key(text: str) -> str:
    """Any text as short ASCII without NUL, which a database can index. A usual id is unchanged."""
    escaped = text.encode("unicode_escape").decode()
    return escaped if len(escaped) <= _LONGEST_KEY else escaped[:_LONGEST_KEY] + digest(escaped)


def held(dialect: Dialect, run: str) -> str:
    return f"({run}.status = 'running' AND {run}.expires_at > {dialect.now})"


HAS_LATER_RUN = """EXISTS (SELECT 1 FROM trio_agent_runs AS later
    WHERE later.conversation = r.conversation AND later.turn > r.turn)"""

COMMIT_FIELDS = {
    "start": "INTEGER", "size": "INTEGER",  # where its entries are in the batch's bytes
    "id": "TEXT", "owner": "TEXT", "status": "TEXT", "position": "BIGINT", "length": "BIGINT",
    "claim": "INTEGER", "replaces": "TEXT", "keeps_lease": "INTEGER", "is_over": "INTEGER",
    "wake_at": "DOUBLE PRECISION", "awaits": "TEXT",
    "blobs": "TEXT",  # for each: its digest, its offset from `start`, its size, and `essential`
    "agent": "TEXT", "conversation": "TEXT", "after_id": "TEXT", "after_length": "BIGINT",
    "about": "TEXT", "labels": "TEXT",
}  # fmt: skip


@attrs.frozen
class Row:
    """A commit, ready for a batch."""

    id: str
    creates: bool
    data: bytes  # its entries, followed by its blobs
    entries_size: int
    fields: tuple[Any, ...]  # `COMMIT_FIELDS` from `id` on; from `agent` on only if it `creates`

    @classmethod
    def of(cls, commit: Commit) -> "Row":
        packed = pack(commit.entries)
        parts, blobs = [SEPARATOR.join(packed.entries)], []
        offset = len(parts[0])
        for name, blob in sorted(packed.blobs.items()):  # in one order, to avoid deadlocks
            blobs.append((name, offset, len(blob), int(name in packed.essential)))
            parts.append(blob)
            offset += len(blob)
        fields: tuple[Any, ...] = (
            key(commit.run_id), key(commit.owner), commit.status, commit.position,
            commit.position + len(commit.entries), int(commit.claim),
            None if commit.replaces is None else key(commit.replaces),
            int(not commit.release), int(commit.over), commit.wake_at,
            [key(name) for name in commit.awaits] or None, blobs or None,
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
        return cls(fields[0], commit.position == 0, b"".join(parts), len(parts[0]), fields)

    @property
    def has_blobs(self) -> bool:
        return len(self.data) > self.entries_size


def batch_parameters(rows: Sequence[Row], lease: float, stamp: int) -> dict[str, Any]:
    """The parameters of `Statements`, for commits to different runs."""
    commits, start = [], 1
    for row in rows:
        commits.append((start, row.entries_size, *row.fields))
        start += len(row.data)
    entries = b"".join([row.data for row in rows])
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

    `append` and `create` change one row for each commit that they allow. `refused` selects the
    other commits, except those that an earlier attempt applied. The caller must lock the runs, and
    the runs that they follow in a conversation.
    """

    def __init__(self, dialect: Dialect, commits: str) -> None:
        now = dialect.now
        expires_at = f"{now} + :lease * c.keeps_lease"
        self.append = f"""
            UPDATE trio_agent_runs AS r
            SET owner = c.owner, status = c.status, length = c.length, stamp = :stamp,
                updated_at = {now}, expires_at = {expires_at}, awaits = c.awaits,
                is_over = c.is_over,
                cancel_request = CASE c.is_over WHEN 0 THEN r.cancel_request END,
                due_at = CASE
                    WHEN c.is_over = 0 AND r.cancel_request IS NOT NULL THEN 0
                    WHEN c.awaits IS NULL THEN c.wake_at
                    ELSE coalesce((
                        SELECT min(d.delivered_at) FROM trio_agent_deliveries AS d
                        WHERE d.run = r.number
                            AND d.name IN (SELECT value FROM {dialect.texts.format("c.awaits")})
                            AND (c.wake_at IS NULL OR d.delivered_at < c.wake_at)), c.wake_at)
                    END
            FROM {commits} AS c
            WHERE r.id = c.id AND c.position > 0 AND r.length = c.position AND CASE c.claim
                WHEN 0 THEN {held(dialect, "r")} AND r.owner = c.owner
                ELSE (NOT {held(dialect, "r")} OR r.owner = c.replaces) AND NOT {HAS_LATER_RUN}
                END"""
        self.create = f"""
            INSERT INTO trio_agent_runs (id, agent, conversation, turn, status, owner, length,
                stamp, created_at, updated_at, expires_at, about, due_at, awaits, is_over)
            SELECT c.id, c.agent, c.conversation, coalesce(latest.turn, 0) + 1, c.status, c.owner,
                c.length, :stamp, {now}, {now}, {expires_at}, c.about, c.wake_at, c.awaits,
                c.is_over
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
        blob_digest, offset, size, essential = (
            f"CAST({dialect.element.format(index)} AS {kind})"
            for index, kind in enumerate(("TEXT", "INTEGER", "INTEGER", "INTEGER"))
        )
        each_blob = f"""{commits} AS c CROSS JOIN trio_agent_runs AS r
            CROSS JOIN {dialect.elements.format("c.blobs")} AS b
            WHERE r.id = c.id AND r.stamp = :stamp"""
        self.write_blobs = f"""
            INSERT INTO trio_agent_blobs (digest, data)
            SELECT {blob_digest}, substr(:entries, c.start + {offset}, {size}) FROM {each_blob}
                AND NOT EXISTS (SELECT 1 FROM trio_agent_blobs WHERE digest = {blob_digest})
            ON CONFLICT DO NOTHING"""
        self.use_blobs = f"""
            INSERT INTO trio_agent_blob_uses (run, length, digest, essential)
            SELECT r.number, c.length, {blob_digest}, {essential} FROM {each_blob}
            ON CONFLICT DO NOTHING"""
        self.refused = f"""
            SELECT c.id FROM {commits} AS c WHERE NOT EXISTS (
                SELECT 1 FROM trio_agent_runs AS r WHERE r.id = c.id AND :stamp IN (r.stamp, (
                    SELECT stamp FROM trio_agent_journal
                    WHERE run = r.number AND length = c.length)))"""
