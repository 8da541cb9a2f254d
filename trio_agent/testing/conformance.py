"""The checks that every `Store` must pass."""

import contextlib
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any

import attrs
import trio
import trio.testing

from .._core.commits import Commit, StoredJournal
from .._core.errors import RunConflictError
from .._core.run import RunStatus
from .._core.store import Store

_LONG_LEASE = 600.0
_SHORT_LEASE = 0.4
_AWKWARD_TEXTS = (
    "", "a", "A", "a ", "a\0b", "a\0c", "a\\x00b", "a%", "a_", "'; --", '"\\', "\n", "\x1e",
    "\u00e9", "e\u0301", "\U0001f600", "\ud800", "x" * 10_000 + "1", "x" * 10_000 + "2",
)  # fmt: skip


async def check_store(
    open_store: Callable[[float], Store | AbstractAsyncContextManager[Store]],
) -> None:
    """Check that a store keeps the protocol. It takes a few seconds, on a real clock.

    `open_store(lease)` gives the store, or an `async with` for it, with that lease in seconds.
    The store need not be empty: the checks use random ids, and delete their runs unless they
    are cancelled. Raises one `AssertionError` that names every check that failed.
    """
    failures: list[tuple[str, Exception]] = []
    for lease, checks in _CHECKS.items():
        opened: Any = open_store(lease)
        if not isinstance(opened, AbstractAsyncContextManager):
            opened = contextlib.nullcontext(opened)
        async with opened as store:
            for check in checks:
                probe = _Probe(store)
                try:
                    await check(probe)
                except Exception as error:
                    failures.append((check.__name__.strip("_").replace("_", " "), error))
                for run_id in probe.used:
                    await store.delete(run_id)
    if failures:
        lines = [f"- {name}: {type(error).__name__}: {error}" for name, error in failures]
        raise AssertionError("\n".join(["the store fails these checks:", *lines])) from (
            ExceptionGroup("the failures", [error for _, error in failures])
        )


@attrs.define
class _Probe:
    """A store, with names that no other check uses. Entry `n` is the same in every run."""

    store: Store
    prefix: str = attrs.Factory(lambda: os.urandom(8).hex())
    used: set[str] = attrs.Factory(set)

    def commit(self, run: str, at: int = 0, add: int = 1, **fields: Any) -> Commit:
        self.used.add(self.prefix + run)
        fields = {"owner": "first", "status": "running", "agent_id": self.prefix} | fields
        fields["status"] = RunStatus(fields["status"])
        if "conversation" in fields:
            fields["conversation"] = self.prefix + fields["conversation"]
        if "after" in fields:
            fields["after"] = self.prefix + fields["after"][0], fields["after"][1]
        return Commit(self.prefix + run, position=at, entries=_entries(at, at + add), **fields)

    async def accepts(self, run: str, at: int = 0, add: int = 1, **fields: Any) -> None:
        await self.store.commit(self.commit(run, at, add, **fields))

    async def refuses(self, why: str, run: str, at: int = 0, add: int = 1, **fields: Any) -> None:
        before = await self.entries(run)
        _expect(await self.race(self.commit(run, at, add, **fields)), [False], f"accepting {why}")
        _expect(await self.entries(run), before, f"the journal after {why}")

    async def race(self, *commits: Commit) -> list[bool]:
        accepted = [False] * len(commits)

        async def attempt(index: int) -> None:
            with contextlib.suppress(RunConflictError):
                await self.store.commit(commits[index])
                accepted[index] = True

        async with trio.open_nursery() as nursery:
            for index in range(len(commits)):
                nursery.start_soon(attempt, index)
        return accepted

    async def read(self, run: str, start: int = 0) -> StoredJournal | None:
        return await self.store.read(self.prefix + run, start)

    async def entries(self, run: str, start: int = 0) -> list[bytes] | None:
        stored = await self.read(run, start)
        return None if stored is None else list(stored.entries)

    async def held(self, run: str) -> bool:
        stored = await self.read(run)
        return stored is not None and stored.held

    async def lapse(self, run: str) -> None:
        deadline = time.monotonic() + 20 * _SHORT_LEASE
        while await self.held(run):
            _expect(time.monotonic() < deadline, True, "a lease lapsing")
            await trio.sleep(_SHORT_LEASE / 8)

    async def listed(self, **filters: Any) -> list[str]:
        filters.setdefault("agent_id", self.prefix)
        found = await self.store.list(**filters)
        return [summary.id.removeprefix(self.prefix) for summary in found]

    async def conversation(self, name: str) -> list[tuple[str, int]]:
        found = await self.store.read_conversation(self.prefix + name)
        return [(each.run_id.removeprefix(self.prefix), len(each.entries)) for each in found]


def _entries(start: int, stop: int) -> list[bytes]:
    return [f'{{"n":{n},\n"text":"\u00e9\\u0000"}}'.encode() for n in range(start, stop)]


def _expect(found: object, expected: object, what: str) -> None:
    if found != expected:
        raise AssertionError(f"{what}: expected {expected!r:.300}, found {found!r:.300}")


async def _entries_are_read_back_from_any_position(p: _Probe) -> None:
    _expect(await p.read("a"), None, "a missing run")
    _expect(await p.store.load(p.prefix + "a"), None, "loading a missing run")
    for at, add in (0, 3), (3, 1), (4, 0), (4, 2):
        await p.accepts("a", at, add)
    for start in range(8):
        _expect(await p.entries("a", start), _entries(start, 6), f"reading from {start}")


async def _a_large_entry_is_kept_whole(p: _Probe) -> None:
    entries = [b'{"text":"%b"}' % os.urandom(1 << 20).hex().encode(), b"{}"]
    await p.store.commit(attrs.evolve(p.commit("a"), entries=entries))
    _expect(await p.entries("a"), entries, "the entries")


async def _only_the_owner_appends_and_only_at_the_end(p: _Probe) -> None:
    await p.refuses("an append to a missing run", "a", 2)
    await p.accepts("a", 0, 2)
    await p.refuses("a second run with one id", "a", owner="second")
    await p.refuses("another owner's append", "a", 2, owner="second")
    await p.refuses("an append before the end", "a", 1)
    await p.refuses("an append past the end", "a", 3)
    _expect(await p.held("a"), True, "a running run being held")
    await p.accepts("a", 2, status="stopped")
    _expect(await p.held("a"), False, "a stopped run being held")
    await p.refuses("an append after the run's end", "a", 3)


async def _a_claim_compares_the_length_and_respects_the_holder(p: _Probe) -> None:
    await p.refuses("a claim of a missing run", "a", 2, claim=True)
    await p.accepts("a", 0, 2)
    await p.refuses("a claim of a held run", "a", 2, owner="second", claim=True)
    await p.refuses("replacing a stranger", "a", 2, owner="second", claim=True, replaces="other")
    await p.accepts("a", 2, owner="second", claim=True, replaces="first")
    await p.refuses("the replaced owner's append", "a", 3)
    await p.accepts("a", 3, owner="second", status="waiting_for_human")
    await p.refuses("a claim of an older state", "a", 3, owner="third", claim=True)
    await p.accepts("a", 4, owner="third", claim=True)
    await p.accepts("a", 5, owner="third")


async def _of_racing_commits_exactly_one_wins(p: _Probe) -> None:
    await p.accepts("paused", status="waiting_for_human")
    await p.accepts("last", status="failed", conversation="old")
    owners = [str(n) for n in range(8)]
    after = {"conversation": "old", "after": ("last", 1)}
    races = {
        "creations": [p.commit("new", owner=owner) for owner in owners],
        "claims": [p.commit("paused", 1, owner=owner, claim=True) for owner in owners],
        "first runs": [p.commit(f"first{owner}", conversation="new") for owner in owners],
        "next runs": [p.commit("last", 1, claim=True)]
        + [p.commit(f"next{owner}", 0, 1, **after) for owner in owners],
    }
    for what, commits in races.items():
        _expect(sum(await p.race(*commits)), 1, f"winners among {what}")


async def _a_conflict_fails_its_own_run_alone(p: _Probe) -> None:
    runs = range(30)
    await p.race(*(p.commit(str(n)) for n in runs))
    commits = [p.commit(str(n), 1, n, owner="first" if n % 3 else "other") for n in runs]
    _expect(await p.race(*commits), [n % 3 > 0 for n in runs], "the commits that were accepted")
    for n in runs:
        _expect(await p.entries(str(n)), _entries(0, 1 + n if n % 3 else 1), f"run {n}")


async def _the_runs_of_a_conversation_never_interleave(p: _Probe) -> None:
    _expect(await p.conversation("c"), [], "a new conversation")
    await p.refuses("a run after a missing one", "b", conversation="c", after=("a", 1))
    await p.accepts("a", conversation="c")
    await p.refuses("a run after a held one", "b", conversation="c", after=("a", 1))
    await p.accepts("a", 1, status="waiting_for_human")
    await p.refuses("a second first run", "b", conversation="c")
    await p.refuses("a run after an older state", "b", conversation="c", after=("a", 1))
    await p.accepts("b", status="completed", conversation="c", after=("a", 2))
    await p.refuses("a run after an earlier one", "d", conversation="c", after=("a", 2))
    await p.refuses("a claim of an earlier run", "a", 2, claim=True)
    await p.accepts("other", conversation="other")
    _expect(await p.conversation("c"), [("a", 2), ("b", 1)], "the conversation")
    await p.store.delete(p.prefix + "b")
    await p.accepts("a", 2, claim=True)
    _expect(await p.conversation("c"), [("a", 3)], "the conversation without its last run")


async def _a_deleted_run_is_gone_and_its_id_is_free(p: _Probe) -> None:
    await p.accepts("a", 0, 3, metadata={"k": 1})
    _expect([await p.store.delete(p.prefix + "a") for _ in "12"], [True, False], "deleting twice")
    await p.refuses("an append to a deleted run", "a", 3)
    _expect(await p.listed(), [], "the list")
    await p.accepts("a")
    _expect(await p.entries("a"), _entries(0, 1), "a new run with that id")
    _expect(await p.listed(metadata={"k": 1}), [], "the old run's metadata")


async def _listing_is_filtered_paged_and_newest_first(p: _Probe) -> None:
    for n in range(6):
        await p.accepts(str(n), metadata={"odd": n % 2, "low": n < 3})
    for run in "014":
        await p.accepts(run, 1, status="failed")
    await p.accepts("x", agent_id=p.prefix + "other")
    for filters, runs in (
        ({}, "543210"),
        ({"status": "failed"}, "410"),
        ({"agent_id": p.prefix + "other"}, "x"),
        ({"metadata": {}}, "543210"),
        ({"metadata": {"odd": 0, "low": True}}, "20"),
        ({"metadata": {"odd": 1}, "status": "running", "orphaned": False}, "53"),
        ({"orphaned": True}, ""),
        ({"limit": 0}, ""),
    ):
        _expect(await p.listed(**dict(filters)), list(runs), f"listing {filters}")
    _, row = await p.store.list(agent_id=p.prefix, limit=2)
    found = row.id, row.agent_id, row.status, row.metadata, row.conversation
    _expect(found, (p.prefix + "4", p.prefix, "failed", {"odd": 0, "low": False}, None), "a row")
    _expect(0 < row.created_at <= row.updated_at, True, "a row's times being in order")
    await p.store.delete(row.id)
    _expect(await p.listed(limit=3, after=row), list("321"), "the page after a deleted row")


async def _listing_hides_no_run_by_default(p: _Probe) -> None:
    await p.race(*(p.commit(str(n)) for n in range(130)))
    _expect(len(set(await p.listed())), 130, "the number of runs")


async def _metadata_matches_by_equal_json_values(p: _Probe) -> None:
    values = [1, True, "1", None, 1.5, [1, 2], [2, 1], [1], {"a": 1, "b": 2}, {"a": 1}, 2**70 + 1]
    await p.accepts("none")
    for n, value in enumerate(values):
        await p.accepts(str(n), metadata={"k": value})
    for n, value in [*enumerate(values), (0, 1.0), (8, {"b": 2.0, "a": 1})]:
        _expect(await p.listed(metadata={"k": value}), [str(n)], f"the runs with {value!r}")
    _expect(await p.listed(metadata={"k": 2**70}), [], "the runs with a nearby number")


async def _names_and_metadata_hold_any_text(p: _Probe) -> None:
    for text in _AWKWARD_TEXTS:
        await p.accepts(text, agent_id=p.prefix + text, conversation=text, metadata={text: text})
    for text in _AWKWARD_TEXTS:
        name = p.prefix + text
        rows = await p.store.list(agent_id=name, metadata={text: text})
        found = [(row.id, row.agent_id, row.conversation, row.metadata) for row in rows]
        _expect(found, [(name, name, name, {text: text})], "the rows")
        _expect(await p.conversation(text), [(text, 1)], "the conversation")
        _expect(await p.entries(text), _entries(0, 1), "the entries")


async def _every_method_is_a_checkpoint(p: _Probe) -> None:
    store, name = p.store, p.prefix + "a"
    calls: list[Callable[[], Awaitable[object]]] = [
        lambda: p.accepts("a"),
        lambda: store.read(name),
        lambda: store.read_conversation(name),
        lambda: store.list(limit=0),
        lambda: store.delete(name),
        lambda: store.load(name),
    ]
    for call in calls:
        before = await p.entries("a")
        with trio.CancelScope() as scope:
            scope.cancel()
            await call()
        _expect(scope.cancelled_caught, True, "a cancelled call raising Cancelled")
        _expect(await p.entries("a"), before, "the run after a call that was cancelled beforehand")
        with trio.testing.assert_checkpoints():
            await call()


async def _a_lapsed_lease_fences_its_owner_and_frees_the_run(p: _Probe) -> None:
    await p.accepts("ended", status="failed")
    await p.accepts("a")
    await p.accepts("b", conversation="c")
    await p.lapse("b")
    _expect(await p.listed(orphaned=True), ["b", "a"], "the orphans")
    _expect(await p.listed(orphaned=False), ["ended"], "the rest")
    rows = await p.store.list(agent_id=p.prefix)
    _expect([row.orphaned for row in rows], [True, True, False], "`orphaned`")
    await p.refuses("a late append", "a", 1)
    await p.refuses("a late renewal", "a", 1, 0)
    await p.accepts("a", 1, owner="second", claim=True)
    await p.refuses("the old owner's append", "a", 2)
    await p.accepts("next", conversation="c", after=("b", 1))


async def _an_empty_commit_renews_the_lease(p: _Probe) -> None:
    for run in map(str, range(20)):  # an attempt in which this process stalled proves nothing
        began = time.monotonic()
        await p.accepts(run)
        await trio.sleep(0.55 * _SHORT_LEASE)
        renewed_at = time.monotonic()
        if await p.race(p.commit(run, 1, 0)) == [False]:
            _expect(time.monotonic() - began > 0.95 * _SHORT_LEASE, True, "a refusal being late")
            continue
        await trio.sleep(0.55 * _SHORT_LEASE)
        if await p.held(run):
            return
        _expect(time.monotonic() - renewed_at > 0.95 * _SHORT_LEASE, True, "a lapse being due")
    raise AssertionError(f"the store is too slow to renew a lease of {_SHORT_LEASE} s")


_CHECKS = {
    _LONG_LEASE: (
        _entries_are_read_back_from_any_position,
        _a_large_entry_is_kept_whole,
        _only_the_owner_appends_and_only_at_the_end,
        _a_claim_compares_the_length_and_respects_the_holder,
        _of_racing_commits_exactly_one_wins,
        _a_conflict_fails_its_own_run_alone,
        _the_runs_of_a_conversation_never_interleave,
        _a_deleted_run_is_gone_and_its_id_is_free,
        _listing_is_filtered_paged_and_newest_first,
        _listing_hides_no_run_by_default,
        _metadata_matches_by_equal_json_values,
        _names_and_metadata_hold_any_text,
        _every_method_is_a_checkpoint,
    ),
    _SHORT_LEASE: (
        _a_lapsed_lease_fences_its_owner_and_frees_the_run,
        _an_empty_commit_renews_the_lease,
    ),
}
