"""The PostgreSQL driver: psycopg's blocking API, since its async one needs asyncio."""

import contextlib
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .._core.errors import StoreError
from ._rules import digest
from ._sql import READERS, Unavailable
from ._tables import (
    COMMIT_FIELDS,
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

try:
    import psycopg
    import psycopg_pool
    from psycopg.conninfo import conninfo_to_dict
except ImportError as error:
    raise ImportError(
        "a PostgreSQL store needs psycopg and its pool: pip install 'trio-agent[postgres]'"
    ) from error

_TEXTS = "jsonb_array_elements_text(CAST({} AS jsonb))"
_TRIGGERS = (
    # The lock waits for whoever is adding or dropping another use of the blob. The tables are named
    # with their schema, since a DELETE by hand may come from a session with any search_path.
    """CREATE OR REPLACE FUNCTION trio_agent_drop_blob() RETURNS trigger LANGUAGE plpgsql
    AS $$ BEGIN
        EXECUTE format('SELECT FROM %I.trio_agent_blobs WHERE digest = $1 FOR UPDATE',
            TG_TABLE_SCHEMA) USING old.digest;
        EXECUTE format('DELETE FROM %1$I.trio_agent_blobs WHERE digest = $1
            AND NOT EXISTS (SELECT FROM %1$I.trio_agent_blob_uses WHERE digest = $1)',
            TG_TABLE_SCHEMA) USING old.digest;
        RETURN NULL;
    END $$""",
    """CREATE TRIGGER trio_agent_drop_blob AFTER DELETE ON trio_agent_blob_uses
    FOR EACH ROW EXECUTE FUNCTION trio_agent_drop_blob()""",
    f"""CREATE OR REPLACE FUNCTION trio_agent_wake() RETURNS trigger LANGUAGE plpgsql
    SET enable_seqscan = off SET jit = off
    AS $$ BEGIN {delivery_wakes_run(_TEXTS)}; RETURN NULL; END $$""",
    """CREATE TRIGGER trio_agent_wake AFTER INSERT ON trio_agent_deliveries
    FOR EACH ROW EXECUTE FUNCTION trio_agent_wake()""",
    # Deliveries and requests to cancel must be on disk when they return, as commits are.
    """CREATE OR REPLACE FUNCTION trio_agent_sync() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        IF current_setting('synchronous_commit') = 'off' THEN SET LOCAL synchronous_commit = on;
        END IF;
        RETURN NULL;
    END $$""",
    """CREATE TRIGGER trio_agent_sync AFTER UPDATE OF due_at ON trio_agent_runs
    FOR EACH STATEMENT EXECUTE FUNCTION trio_agent_sync()""",
)
_DIALECT = Dialect(
    serial="BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
    blob="BYTEA",
    now="(SELECT date_part('epoch', clock_timestamp()))",
    elements="jsonb_array_elements(CAST({} AS jsonb))",
    element="value ->> {}",
    texts=_TEXTS,
    triggers=_TRIGGERS,
)
_PARAMETER = re.compile(r":(\w+)")
_SETUP_LOCK = int.from_bytes(b"trioagnt")
_RECONNECT_EVERY = 0.5
_LOCK_TIMEOUT = "lock_timeout = 250"  # ms; then the store tries again, without cancelled commits

# A batch is one call to a function. That takes one round trip, and a client that freezes holds no
# lock. The function locks the runs first, in a fixed order, so they cannot change while it works.
# Its query plans are made once, possibly while the tables are empty. They stay fast as the tables
# grow, because they are forced to use indexes and handle one commit at a time.
#
# It relies on no session setting, since a pooler may share the session with other programs. That
# includes the isolation level. So a new run in a conversation also updates the previous run's row:
# a competing transaction whose snapshot lacks the new run then fails, and is retried.
_ARGUMENTS = {"commits": "jsonb", "entries": "bytea", "lease": "float8", "stamp": "bigint"}
_SQL = Statements(_DIALECT, f"(SELECT {', '.join(f'_one.{name}' for name in COMMIT_FIELDS)})")
_DEFINITION = _PARAMETER.sub(
    r"_\1",
    f"""({", ".join(f":{name} {kind}" for name, kind in _ARGUMENTS.items())})
    RETURNS SETOF text LANGUAGE plpgsql
    SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off
    SET {_LOCK_TIMEOUT}
    AS $$ DECLARE _one record; _allowed boolean; BEGIN
        IF current_setting('synchronous_commit') = 'off' THEN SET LOCAL synchronous_commit = on;
        END IF;
        PERFORM 1 FROM trio_agent_runs WHERE id = ANY (ARRAY(
            SELECT unnest(ARRAY[c.id, c.after_id]) FROM {batch_table(_DIALECT)} AS c
        )) ORDER BY id FOR NO KEY UPDATE;
        FOR _one IN {batch_table(_DIALECT)} LOOP
            IF _one.position > 0 THEN {_SQL.append}; _allowed = FOUND;
            ELSE {_SQL.create}; _allowed = FOUND; {_SQL.label};
                UPDATE trio_agent_runs SET stamp = stamp WHERE id = _one.after_id;
            END IF;
            IF _allowed THEN {_SQL.write};
                IF _one.blobs IS NOT NULL THEN {_SQL.write_blobs}; {_SQL.use_blobs}; END IF;
            ELSE RETURN QUERY {_SQL.refused};
            END IF;
        END LOOP;
    END $$""",
)
# Named after its text, so that two releases can share a database during a deploy.
_FUNCTION = f"trio_agent_commit_{digest(_DEFINITION)[:8]}"
_CALL = f"SELECT {_FUNCTION}({', '.join(f'CAST(:{n} AS {k})' for n, k in _ARGUMENTS.items())})"

# Both are keyed by SQLSTATE, or the start of one. 23503 means that a blob or a run was deleted
# just as a row came to refer to it, which the next attempt will see.
_TRANSIENT = ("08", "23503", "40", "55P03", "57", "25006", "53300")
_ADVICE = {
    "53100": "free some disk space on the server, then try again",
    "42501": "grant this role the trio_agent tables. Only their owner can create or migrate them",
    "3F000": "create a schema on this role's search_path, and let the role create tables in it",
}


class Postgres:
    dialect = _DIALECT

    def __init__(self, url: str, timeout: float, create: bool) -> None:
        self._create = create
        self._timeout_ms = min(math.ceil(timeout * 1000), 2**31 - 1)
        given = _parse(url)
        hosts = given.get("host", "").count(",") + 1  # each may take all of `connect_timeout`
        self._settings: dict[str, Any] = {
            "fallback_application_name": "trio-agent",
            "connect_timeout": math.ceil(self._timeout_ms / 1000 / hosts),
            "tcp_user_timeout": self._timeout_ms,
            "keepalives_idle": 5,
            "keepalives_interval": 1,
            **given,
            "client_encoding": "utf8",
            "autocommit": True,
            "prepare_threshold": None,  # a pooler may send the next statement to another session
        }
        self._pool = psycopg_pool.ConnectionPool(
            kwargs=self._settings,
            configure=self._configure,
            min_size=1,
            max_size=READERS + 1,
            # The pool's own backoff has no limit, so it would reconnect late after a restart.
            reconnect_timeout=0,
            open=False,
        )

    def _configure(self, connection: psycopg.Connection[Any]) -> None:
        # A pooler reports a made-up process id. It shares sessions, so we set nothing in them.
        [(pid,)] = connection.execute("SELECT pg_backend_pid()")
        if pid == connection.info.backend_pid:
            connection.execute(
                f"""SET statement_timeout = {self._timeout_ms}; SET {_LOCK_TIMEOUT};
                SET default_transaction_isolation = 'read committed'"""
            )

    def prepare(self) -> None:
        # Not from the pool, which does not say why it cannot connect.
        try:
            connection = psycopg.connect(**self._settings)
        except psycopg.Error as error:
            raise StoreError(
                f"cannot connect to PostgreSQL ({_reason(error)}): check the URL, and that the "
                "server is up"
            ) from None
        with _translated(), connection, connection.transaction():
            connection.execute(
                f"""SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SET LOCAL {_LOCK_TIMEOUT};
                SET LOCAL statement_timeout = {self._timeout_ms};
                SET LOCAL idle_in_transaction_session_timeout = {self._timeout_ms}"""
            )
            connection.execute("SELECT pg_advisory_xact_lock(%s)", [_SETUP_LOCK])
            _create_what_is_missing(connection, self._create)
        self._pool.open()

    def query(self, statement: str, parameters: Mapping[str, Any]) -> list[Any]:
        statement = _PARAMETER.sub(r"%(\1)s", statement)
        with _translated():
            connection = self._pool.getconn(_RECONNECT_EVERY)
            try:
                return connection.execute(statement, parameters, binary=True).fetchall()
            except psycopg.errors.ReadOnlySqlTransaction:
                connection.close()  # after a failover, only a new one reaches the new primary
                raise
            finally:
                self._pool.putconn(connection)

    def apply(self, rows: Sequence[Row], lease: float, stamp: int) -> list[Any]:
        return self.query(_CALL, batch_parameters(rows, lease, stamp))

    def close(self) -> None:
        self._pool.close(_RECONNECT_EVERY)


def _create_what_is_missing(connection: psycopg.Connection[Any], may_create: bool) -> None:
    tables, function = connection.execute(
        """SELECT
            EXISTS (SELECT FROM pg_class
                WHERE relname = 'trio_agent_format' AND pg_table_is_visible(oid)),
            EXISTS (SELECT FROM pg_proc WHERE proname = %s AND pg_function_is_visible(oid))""",
        [_FUNCTION],
    ).fetchall()[0]
    version = 0
    if tables:
        [(found,)] = connection.execute("SELECT max(version) FROM trio_agent_format")
        version = check_format(found, "this PostgreSQL database")
    elif not may_create:
        raise no_store("this PostgreSQL database")
    for statement in migration(_DIALECT, version):
        connection.execute(statement)
    if not function:
        connection.execute(f"CREATE FUNCTION {_FUNCTION}{_DEFINITION}")


def _parse(url: str) -> dict[str, Any]:
    """The URL's settings. libpq's errors about a bad one quote it, so they are not passed on."""
    settings: dict[str, Any] | None = None
    with contextlib.suppress(psycopg.Error, UnicodeError):
        settings = conninfo_to_dict(url)
    # An unescaped @ or / makes part of a password into the host, the port or the database's name.
    authority, _, path = url.partition("://")[2].partition("/")
    if (
        settings is None
        or "\0" in url
        or authority.count("@") > 1
        or "@" in path.partition("?")[0]
        or not re.fullmatch(r"[\d,]*", settings.get("port", ""))
    ):
        raise ValueError(
            "this is not a valid PostgreSQL URL: write it as "
            "'postgresql://user:password@host:port/database', with any @, / or % in a name or "
            "password percent-encoded"
        )
    return settings


def _reason(error: psycopg.Error) -> str:
    return error.diag.message_primary or " ".join(str(error).split())


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except psycopg.Error as error:
        state = error.sqlstate or ""
        if state.startswith(_TRANSIENT) or (not state and type(error) is psycopg.OperationalError):
            raise Unavailable(
                f"PostgreSQL is not available ({_reason(error)}): check that the server is up, "
                "and that no other transaction locks the trio_agent tables, then try again"
            ) from None
        if isinstance(error, psycopg_pool.PoolTimeout):
            raise Unavailable(
                "cannot connect to PostgreSQL any more: check that the server is up and has "
                "connections to spare, then try again"
            ) from None
        advice = _ADVICE.get(state, "see the server's log")
        raise StoreError(f"PostgreSQL failed ({_reason(error)}): {advice}") from None
