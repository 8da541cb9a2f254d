"""Costs as stores grow, counted in bytes, transactions and the database's own work."""

import sqlite3

import pytest
import trio

from trio_agent import ToolCall, define_tool
from trio_agent.stores import MemoryStore, open_store
from trio_agent.testing import ScriptedClient

from .scenes import agent_with, append, connect, counted, until


def bytes_written(url):
    """All that has gone to the write-ahead log, which for SQLite a reader must keep from reuse."""
    with connect(url) as connection:
        if url.startswith("sqlite"):
            return connection.execute("PRAGMA wal_checkpoint").fetchall()[0][1] * 4096
        [(position,)] = connection.execute("SELECT pg_current_wal_insert_lsn() - '0/0'")
        return int(position)


@pytest.mark.slow
async def test_2000_turns_write_linear_bytes(url):
    marks = []

    async def work(input, context):
        if context.step_index in (0, 200, 1799, 1999):
            marks.append(bytes_written(url))
        return "x" * 1000

    client = ScriptedClient(*([ToolCall(str(n), "work", "{}")] for n in range(2000)), "done")
    agent = agent_with(define_tool(id="work", execute=work), max_steps=2001)
    async with open_store(url) as store:
        with connect(url) as reader:
            reader.execute("BEGIN")
            reader.execute("SELECT * FROM trio_agent_format").fetchall()
            run = await agent.run("go", client=client, store=store)
        assert b"".join((await store.read(run.id)).entries).count(b"x" * 1000) == 2000
    first_200, last_200 = marks[1] - marks[0], marks[3] - marks[2]
    assert 200 * 1000 < last_200 < 1.5 * first_200


async def test_concurrent_commits_share_transactions(url):
    async with open_store(url) as store, trio.open_nursery() as nursery:
        for number in range(500):
            nursery.start_soon(store.commit, append(str(number)))
    with connect(url) as connection:
        counts = "SELECT count(*), count(DISTINCT stamp) FROM trio_agent_journal"
        [(commits, transactions)] = connection.execute(counts).fetchall()
    assert commits == 500
    assert transactions < 250


async def test_a_list_of_several_internal_pages_has_each_run_once(url):
    async with open_store(url) as store:
        add_runs(url, 2500)
        assert [each.number for each in await store.list()] == list(range(2500, 0, -1))
        assert len(await store.list(limit=2000)) == 2000


def add_runs(url, count):
    """Runs of the agent `old`, each with a label and a due time, written directly to be quick."""
    with connect(url) as connection:
        connection.execute(f"""
            WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {count})
            INSERT INTO trio_agent_runs (id, agent, turn, status, owner, length, stamp, created_at,
                updated_at, expires_at, due_at, about)
            SELECT 'old' || i, 'old', 1, 'completed', '', 0, 0, 0, 0, 0, 1000 + i,
                '["old' || i || '","old",null,{{}}]' FROM n""")
        connection.execute(
            "INSERT INTO trio_agent_labels SELECT number, id FROM trio_agent_runs WHERE length = 0"
        )


async def use_among_many(store, url):
    """Commit, list and read a few runs, with statements first used before 100,000 more came."""
    for position in range(8):
        await store.commit(append("early", position, agent_id="rare", metadata={"k": 1}))
    await store.commit(append("early", 8, status="waiting_for_human"))
    add_runs(url, 100_000)
    yield
    await store.commit(append("late", conversation="c"))
    await store.commit(append("late", 1, status="failed"))
    for filters in {"status": "waiting_for_human"}, {"agent_id": "rare"}, {"metadata": {"k": 1}}:
        assert [each.id for each in await store.list(**filters)] == ["early"]
    assert await store.list(orphaned=True) == []
    assert await store.deliver("early", "name")
    assert [each.id for each in await store.list(due_by=1002)] == ["old2", "old1"]
    assert [each.id for each in await store.list(conversation="c")] == ["late"]
    assert len(await store.read_history("c")) == 1
    page = await store.list(status="completed", limit=10)
    assert len(await store.list(status="completed", limit=10, after=page[-1])) == 10
    assert len(await store.read_conversation("c")) == 1
    assert len((await store.read("early")).entries) == 9


async def test_sqlite_does_little_work_among_100000_runs(tmp_path, monkeypatch):
    instructions, connect_plainly = [], sqlite3.connect

    def connect_counting(*args, **options):
        connection = connect_plainly(*args, **options)
        connection.set_progress_handler(lambda: instructions.append(100), 100)
        return connection

    monkeypatch.setattr(sqlite3, "connect", connect_counting)
    url = f"sqlite:///{tmp_path}/runs.db"
    async with open_store(url) as store:
        async for _ in use_among_many(store, url):
            instructions.clear()
    assert 0 < sum(instructions) < 10_000


@pytest.mark.server
async def test_postgres_reads_few_rows_among_100000_runs(postgres):
    async def rows_read():
        async def others_have_reported():
            others = "pid <> pg_backend_pid() AND datname = current_database()"
            ask = f"SELECT 1 FROM pg_stat_activity WHERE {others}"
            return not connection.execute(ask).fetchall()

        with connect(url) as connection:
            await until(others_have_reported)
            return connection.execute(
                "SELECT sum(seq_tup_read + coalesce(idx_tup_fetch, 0)) FROM pg_stat_user_tables"
            ).fetchall()[0][0]

    url = postgres.new_database()
    async with open_store(url) as store:
        async for _ in use_among_many(store, url):
            pass
    # Adding the runs reads each twice: for its label, and for that label's foreign key.
    assert 200_000 < await rows_read() < 205_000


async def test_loading_a_long_run_lets_other_tasks_in():
    async def count():
        while True:
            turns.append(await trio.lowlevel.checkpoint())

    client = ScriptedClient(*([ToolCall(str(n), "work", "{}")] for n in range(1000)), "done")
    agent, store, turns = agent_with(counted("work", []), max_steps=1001), MemoryStore(), []
    run = await agent.run("go", client=client, store=store)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(count)
        assert await store.load(run.id) == run
        nursery.cancel_scope.cancel()
    assert len(turns) >= 5
