"""The SQLite driver."""

import contextlib
import os
import sqlite3
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .._core.errors import StoreError
from ._sql import Unavailable
from ._tables import (
    FORMAT,
    Dialect,
    Row,
    Statements,
    batch_parameters,
    batch_table,
    check_format,
    delivery_wakes_run,
    migration,
    no_store,
)

# SQLite's own waits for a lock grow longer and longer, which starves the process that came first.
# So it waits only this long, and the store tries again until its timeout.
_BUSY_TIMEOUT = 0.03
_OLDEST = (3, 35)

_TRIGGERS = (
    # SQLite ignores ON DELETE CASCADE unless each connection asks for it, and gives the number of a
    # deleted run to the next. Without this, that run would inherit the rows of one deleted by hand.
    "DROP TRIGGER IF EXISTS trio_agent_cascade",
    """CREATE TRIGGER trio_agent_cascade AFTER DELETE ON trio_agent_runs BEGIN
        DELETE FROM trio_agent_journal WHERE run = old.number;
        DELETE FROM trio_agent_labels WHERE run = old.number;
        DELETE FROM trio_agent_deliveries WHERE run = old.number;
        DELETE FROM trio_agent_blob_uses WHERE run = old.number;
    END""",
    """CREATE TRIGGER trio_agent_drop_blob AFTER DELETE ON trio_agent_blob_uses BEGIN
        DELETE FROM trio_agent_blobs WHERE digest = old.digest
            AND NOT EXISTS (SELECT 1 FROM trio_agent_blob_uses WHERE digest = old.digest);
    END""",
    f"""CREATE TRIGGER trio_agent_wake AFTER INSERT ON trio_agent_deliveries BEGIN
        {delivery_wakes_run("json_each({})")};
    END""",
)

_ADVICE = {
    sqlite3.SQLITE_FULL: "free some disk space, then try again",
    sqlite3.SQLITE_IOERR: "check the disk, and that it has free space, then try again",
    sqlite3.SQLITE_CANTOPEN: "check that its folder exists and that this user may write there",
    sqlite3.SQLITE_READONLY: "let this user write the file and its folder",
    sqlite3.SQLITE_NOTADB: "give the path of a SQLite database, or of a file to create",
    sqlite3.SQLITE_CORRUPT: "restore it from a backup",
}


class Sqlite:
    dialect = Dialect(
        serial="INTEGER PRIMARY KEY",
        blob="BLOB",
        now="((julianday('now') - 2440587.5) * 86400)",
        elements="json_each({})",
        element="json_extract(value, '$[{}]')",
        texts="json_each({})",
        triggers=_TRIGGERS,
    )

    def __init__(self, path: str, create: bool) -> None:
        if sqlite3.sqlite_version_info < _OLDEST:
            raise StoreError(
                f"this Python has SQLite {sqlite3.sqlite_version}: use one with 3.35 or later"
            )
        self._path = os.path.abspath(os.path.expanduser(path))
        self._create = create
        self._name = f"the SQLite database {self._path!r}"
        self._statements = Statements(self.dialect, batch_table(self.dialect))
        self._connections: dict[int, sqlite3.Connection] = {}

    def prepare(self) -> None:
        if not (self._create or os.path.exists(self._path)):
            raise no_store(self._name)
        with self._connection() as connection:
            version = self._version(connection)
            if not (self._create or version):
                raise no_store(self._name)
            connection.execute("PRAGMA journal_mode = WAL").fetchall()
            if version < FORMAT:
                with connection:
                    connection.execute("BEGIN IMMEDIATE")
                    # Another process may have migrated it while this one waited for the lock.
                    for statement in migration(self.dialect, self._version(connection)):
                        connection.execute(statement)

    def _version(self, connection: sqlite3.Connection) -> int:
        if not connection.execute("PRAGMA table_info(trio_agent_format)").fetchall():
            return 0
        [(version,)] = connection.execute("SELECT max(version) FROM trio_agent_format").fetchall()
        return check_format(version, self._name)

    def query(self, statement: str, parameters: Mapping[str, Any]) -> list[Any]:
        with self._connection() as connection:
            return connection.execute(statement, parameters).fetchall()

    def apply(self, rows: Sequence[Row], lease: float, stamp: int) -> list[Any]:
        # Each statement takes the whole batch: every call into SQLite gives up the GIL, and a busy
        # event loop is slow to hand it back.
        sql, values = self._statements, batch_parameters(rows, lease, stamp)
        creations, allowed = sum(row.creates for row in rows), 0
        with self._connection() as connection, connection:
            connection.execute("BEGIN IMMEDIATE")
            if creations < len(rows):
                allowed += connection.execute(sql.append, values).rowcount
            if creations:
                allowed += connection.execute(sql.create, values).rowcount
                connection.execute(sql.label, values)
            connection.execute(sql.write, values)
            if any(row.has_blobs for row in rows):
                connection.execute(sql.write_blobs, values)
                connection.execute(sql.use_blobs, values)
            if allowed == len(rows):
                return []
            return connection.execute(sql.refused, values).fetchall()

    def close(self) -> None:
        for connection in self._connections.values():
            connection.close()

    @contextlib.contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        """This thread's connection."""
        try:
            yield self._connections.get(threading.get_ident()) or self._connect()
        except sqlite3.Error as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL):
                raise Unavailable(
                    f"{self._name} stayed locked: end the transaction that another program has "
                    "open on it, then try again"
                ) from None
            advice = _ADVICE.get(code, "check that nothing else has changed its tables")
            raise StoreError(f"{self._name} failed ({error}): {advice}") from None

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(
            self._path, timeout=_BUSY_TIMEOUT, isolation_level=None, check_same_thread=False
        )
        try:
            # Without `fullfsync`, macOS does not flush the drive's own cache.
            connection.executescript(
                """PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;
                PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON"""
            )
        except sqlite3.Error:
            connection.close()
            raise
        self._connections[threading.get_ident()] = connection
        return connection
