"""Databases of format 1 migrate when they are opened, whatever else happens meanwhile."""

import importlib
import os
import signal

import pytest
import trio

from trio_agent import RunConflictError
from trio_agent.stores import _tables, open_store

from .processes import all_at_once, child
from .scenes import connect, until
from .test_fixtures import check_and_finish
from .write_fixtures import FOLDER


@pytest.fixture
def old_url(url):
    kind = "sqlite" if url.startswith("sqlite") else "postgres"
    with connect(url) as connection:
        script = (FOLDER / f"{kind}-1.1.sql").read_text("utf-8")
        getattr(connection, "executescript", connection.execute)(script)
    return url


def versions(url):
    with connect(url) as connection:
        return connection.execute("SELECT version FROM trio_agent_format").fetchall()


async def check_migrated(url):
    async with open_store(url) as store:
        assert versions(url) == [(2,)]  # which 0.1 refuses, as newer than its own
        with pytest.raises(RunConflictError, match="completed"):
            await store.deliver("one", "late")
        assert await store.deliver("two", "early")
        await check_and_finish(await store.load("two"), store)


async def open_together(barrier, url):
    barrier.wait()
    async with open_store(url, timeout=60) as store:
        return len(await store.list())


async def test_processes_that_migrate_together_all_succeed(old_url):
    assert await all_at_once(3, open_together, old_url) == [2, 2, 2]
    await check_migrated(old_url)


async def die_while_migrating(url, count, marker):
    """Run the first `count` statements of the migration, in its transaction, and then die."""

    def dying(dialect, version):
        yield from _tables.migration(dialect, version)[:count]
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)

    driver = "sqlite" if url.startswith("sqlite") else "postgres"
    importlib.import_module(f"trio_agent.stores._{driver}").migration = dying
    async with open_store(url, timeout=60):
        pass


async def test_a_migration_that_is_killed_changes_nothing_and_is_done_again(old_url, tmp_path):
    for count in 1, 7, 99:
        with child(die_while_migrating, old_url, count, marker := tmp_path / str(count)):
            await until(trio.Path(marker).exists)
        assert versions(old_url) == [(1,)]
    await check_migrated(old_url)
