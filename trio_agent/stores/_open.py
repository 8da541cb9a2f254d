"""Opens the store that a URL names."""

import contextlib
from collections.abc import AsyncIterator

from .._core.store import Store
from ._rules import check_finite_seconds, check_text
from ._sql import Database, SqlStore


@contextlib.asynccontextmanager
async def open_store(
    url: str,
    lease: float = 30,
    timeout: float = 10,  # noqa: ASYNC109
    *,
    create: bool = True,
) -> AsyncIterator[Store]:
    """Open a SQLite or PostgreSQL store for an `async with` block.

    This creates the store's tables, or migrates those of an older release. Leaving the block closes
    the store, even under cancellation, and waits at most two seconds for a database that hangs.

    Args:
        url: `sqlite:///relative.db`, `sqlite:////absolute.db`, or a `postgresql://` URL as libpq
            reads it.
        lease: Seconds after its last commit at which a run counts as orphaned.
        timeout: Seconds that one operation may take before it raises `StoreError`.
        create: With `False`, a database that holds no store is refused and left untouched.

    Raises:
        ValueError: An argument is not valid.
        ImportError: The URL is PostgreSQL's, and the `postgres` extra is not installed.
        StoreError: The database cannot be opened, or has a newer format.
    """
    check_finite_seconds("lease", lease)
    check_finite_seconds("timeout", timeout)
    store = SqlStore(_database(check_text("url", url), timeout, create), lease, timeout)
    try:
        await store.prepare()
        yield store
    finally:
        await store.aclose()


def _database(url: str, timeout: float, create: bool) -> Database:
    # No error here quotes the URL, which may hold a password.
    if url.startswith(("postgresql://", "postgres://")):
        from ._postgres import Postgres

        return Postgres(url, timeout, create)
    if not url.startswith("sqlite:///") or "\0" in url:
        raise ValueError(
            "a store's URL must look like 'sqlite:///runs.db', 'sqlite:////absolute/runs.db' or "
            "'postgresql://user:password@host/database'"
        )
    path = url.removeprefix("sqlite:///")
    if path in ("", ":memory:"):
        raise ValueError("a SQLite store needs a file; for runs in memory, use MemoryStore()")
    if "=" in path.partition("?")[2]:
        raise ValueError("a SQLite store's URL takes no parameters: remove them, from the ? on")
    from ._sqlite import Sqlite

    return Sqlite(path, create)
