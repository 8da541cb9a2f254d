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

from .._core.commits import CancelRequest, Commit, Delivery, StoredJournal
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
    """Check that a store follows the protocol. It takes a few seconds, on a real clock.

    The store need not be empty: the checks use random ids, and delete their runs unless they are
    cancelled.

    Args:
        open_store: Given a lease in seconds, returns the store or an `async with` that opens it.

    Raises:
        AssertionError: Names every check that failed.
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
        return None if stored is None else stored.whole_entries()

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

    async def deliver(self, run: str, name: str, at: float = 5, value: bytes = b"1") -> bool:
        return await self.store.post(self.prefix + run, Delivery(name, value, at))

    async def request_cancel(self, run: str, reason: str | None = None) -> bool:
        return await self.store.post(self.prefix + run, CancelRequest(reason))

    async def due(self, by: float = 1e12) -> dict[str, float | None]:
        found = await self.store.list(agent_id=self.prefix, due_by=by)
        return {summary.id.removeprefix(self.prefix): summary.due_at for summary in found}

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


async def _large_values_outlive_the_other_runs_that_had_them(p: _Probe) -> None:
    entries = [b'{"type":"state","state":"%b"}' % os.urandom(5000).hex().encode()]
    for run in "ab":
        await p.store.commit(attrs.evolve(p.commit(run), entries=entries))
    await p.store.commit(attrs.evolve(p.commit("b", 1), entries=entries))
    await p.store.delete(p.prefix + "a")
    _expect(await p.entries("b"), entries * 2, "the entries")
    _expect(await p.entries("b", 1), entries, "the entries from position 1")


async def _a_conversation_is_listed_and_read_from_any_run(p: _Probe) -> None:
    await p.accepts("other", conversation="other")
    await p.accepts("0", status="completed", conversation="c")
    for n in range(1, 4):
        await p.accepts(str(n), status="completed", conversation="c", after=(str(n - 1), 1))
    await p.store.delete(p.prefix + "1")
    _expect(await p.listed(conversation=p.prefix + "c"), list("320"), "the list")
    for skip in range(5):
        found = [each.run_id[-1] for each in await p.store.read_history(p.prefix + "c", skip)]
        _expect(found, list("023")[skip:], f"the history without {skip} runs")


async def _runs_are_listed_by_their_last_commit(p: _Probe) -> None:
    await p.accepts("a")
    await p.accepts("b")
    await trio.sleep(0.02)
    await p.accepts("a", 1)
    _, row = await p.store.list(agent_id=p.prefix)
    _expect(await p.listed(updated_before=row.updated_at), ["b"], "the older runs")


async def _a_released_run_is_orphaned_at_once(p: _Probe) -> None:
    await p.accepts("a")
    await p.accepts("a", 1, release=True)
    _expect(await p.listed(orphaned=True), ["a"], "the orphans")
    await p.accepts("a", 2, owner="second", claim=True)


async def _the_first_delivery_of_a_name_stands(p: _Probe) -> None:
    await p.accepts("a")
    for name in _AWKWARD_TEXTS:
        posted = [await p.deliver("a", name, 1.5, value) for value in (b'"\xc3\xa9"', b"2")]
        _expect(posted, [True, False], "delivering twice")
    await p.accepts("a", 1)
    stored = await p.read("a", 2)
    expected = {Delivery(name, b'"\xc3\xa9"', 1.5) for name in _AWKWARD_TEXTS}
    _expect(stored and set(stored.deliveries), expected, "the deliveries")
    await p.store.delete(p.prefix + "a")
    await p.accepts("a")
    stored = await p.read("a")
    _expect(stored and list(stored.deliveries), [], "the deliveries of a new run with that id")


async def _a_run_that_is_missing_or_over_takes_no_mail(p: _Probe) -> None:
    await p.accepts("over", status="completed", over=True)
    await p.accepts("followed", status="failed", conversation="c")
    await p.accepts("next", conversation="c", after=("followed", 1))
    cases = {"none": ValueError, "over": RunConflictError, "followed": RunConflictError}
    for run, error in cases.items():
        for mail in Delivery("x", b"1", 1), CancelRequest(None):
            with contextlib.suppress(error):
                await p.store.post(p.prefix + run, mail)
                raise AssertionError(f"run {run!r} took {mail} without a {error.__name__}")
    _expect(await p.due(), {}, "the due runs")


async def _a_run_is_due_at_its_deadline_or_with_a_delivery_that_it_awaits(p: _Probe) -> None:
    await p.accepts("timer", status="waiting", wake_at=1_800_000_000.25)
    await p.accepts("late", status="waiting", wake_at=100, awaits=["x", "y"])
    await p.accepts("early")
    await p.deliver("early", "x", 7)
    await p.deliver("late", "unawaited", 1)
    _expect(await p.due(99), {}, "the runs that are due too soon")
    _expect(await p.due(100), {"late": 100}, "the runs that are due at a deadline")
    await p.accepts("early", 1, status="waiting", awaits=["x"])
    await p.deliver("late", "y", 50)
    await p.deliver("late", "x", 60)
    _expect(await p.due(), {"early": 7, "late": 50, "timer": 1_800_000_000.25}, "the due runs")
    await p.accepts("late", 1, claim=True)
    await p.accepts("late", 2, status="waiting", awaits=["z"])
    await p.store.delete(p.prefix + "timer")
    _expect(await p.due(), {"early": 7}, "the runs that are still due")


async def _a_request_to_cancel_stands_until_the_run_is_over(p: _Probe) -> None:
    await p.accepts("a")
    posted = [await p.request_cancel("a", reason) for reason in ("\u00e9\0", "second")]
    _expect(posted, [True, False], "asking twice")
    _expect(await p.due(), {}, "the due runs, while the run is held")
    await p.accepts("a", 1, status="failed")
    stored = await p.read("a")
    _expect(stored and stored.cancel_request, CancelRequest("\u00e9\0"), "the request")
    _expect(await p.due(0), {"a": 0}, "the due runs")
    await p.accepts("a", 2, status="cancelled", claim=True, over=True)
    stored = await p.read("a")
    _expect(stored and stored.cancel_request, None, "the request, once the run is over")
    _expect(await p.due(), {}, "the due runs, once the run is over")


async def _mail_that_races_with_a_pause_makes_the_run_due(p: _Probe) -> None:
    runs = [str(n) for n in range(20)]
    await p.race(*map(p.commit, runs))
    for n, run in enumerate(runs):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(p.store.commit, p.commit(run, 1, status="waiting", awaits=["x"]))
            nursery.start_soon(p.deliver if n % 4 else p.request_cancel, run, "x")
    _expect(set(await p.due()), set(runs), "the due runs")


async def _every_method_is_a_checkpoint(p: _Probe) -> None:
    store, name = p.store, p.prefix + "a"
    calls: list[Callable[[], Awaitable[object]]] = [
        lambda: p.accepts("a"),
        lambda: store.read(name),
        lambda: p.deliver("a", "x"),
        lambda: store.read_history(name),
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
        _large_values_outlive_the_other_runs_that_had_them,
        _a_conversation_is_listed_and_read_from_any_run,
        _runs_are_listed_by_their_last_commit,
        _a_released_run_is_orphaned_at_once,
        _the_first_delivery_of_a_name_stands,
        _a_run_that_is_missing_or_over_takes_no_mail,
        _a_run_is_due_at_its_deadline_or_with_a_delivery_that_it_awaits,
        _a_request_to_cancel_stands_until_the_run_is_over,
        _mail_that_races_with_a_pause_makes_the_run_due,
        _every_method_is_a_checkpoint,
    ),
    _SHORT_LEASE: (
        _a_lapsed_lease_fences_its_owner_and_frees_the_run,
        _an_empty_commit_renews_the_lease,
    ),
}
