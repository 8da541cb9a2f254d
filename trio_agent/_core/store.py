"""The protocol between the engine and durable storage.

A store keeps each run's journal as opaque entries, and decides who may append to it.
"""

import builtins
import contextlib
import json
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Protocol, TypeVar

import trio

from . import journal as j
from .changes import announce_change
from .commits import CancelRequest, Commit, Delivery, RunSummary, StoredJournal, next_commit
from .conversations import open_run
from .errors import RunConflictError, StoreError, describe
from .jsontext import deeper_than, encode, loads, valid_text
from .loading import fold, fold_each
from .record import Record
from .run import Run, stored_run
from .sources import current_sources
from .tree import descendants, owes_undos

T = TypeVar("T")

_MAX_DEPTH = 200  # the same as for a tool's result, since the value becomes one
_MAX_SLASHES = 20  # in the id of a run whose sub-agents can be found by theirs


class Store(Protocol):
    """Where runs are kept. Subclass this, and write the methods from `commit` to `delete`.

    Every method is a checkpoint, and may raise `StoreError`. A cancelled method returns at once.
    If it was a write, that is applied either whole or not at all.
    """

    lease: float
    """Seconds for which a commit keeps a run held."""

    timeout: float
    """Seconds that a run waits for one operation."""

    async def commit(self, commit: Commit) -> None:
        """Apply `commit` durably, or raise `RunConflictError` and change nothing."""
        ...

    async def read(self, run_id: str, start: int = 0) -> StoredJournal | None:
        """The run's entries from position `start` on, or `None` if there is no such run."""
        ...

    async def read_conversation(self, conversation: str) -> builtins.list[StoredJournal]:
        """The whole journal of each run of a conversation, oldest first."""
        ...

    async def post(self, run_id: str, mail: Delivery | CancelRequest) -> bool:
        """Keep `mail` for a run, whoever holds it. Applications call `deliver` and `cancel`.

        Returns:
            False, with nothing changed, if the run already has a delivery of that name or a
            request to cancel it.

        Raises:
            ValueError: There is no such run.
            RunConflictError: The run's latest commit said that it is `over`, or its conversation
                has a later run.
        """
        raise outdated(self, "has no post method")

    async def list(
        self,
        *,
        status: str | None = None,
        agent_id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        conversation: str | None = None,
        updated_before: float | None = None,
        orphaned: bool | None = None,
        due_by: float | None = None,
        limit: int | None = None,
        after: RunSummary | None = None,
    ) -> builtins.list[RunSummary]:
        """The runs that match every filter, newest first.

        Args:
            status: Runs with this status.
            agent_id: Runs that this agent began.
            metadata: Runs that have each of these keys, with an equal JSON value.
            conversation: The runs of this conversation.
            updated_before: Runs last committed before this time, in seconds since the epoch.
            orphaned: Runs that are, or are not, `running` with a lapsed lease.
            due_by: Runs that nobody holds, and whose `due_at` is no later than this time.
            limit: The most runs to give. By default, all of them.
            after: The last row of the page before.

        Raises:
            ValueError: The status is unknown, or the limit is negative.
        """
        ...

    async def delete(self, run_id: str) -> bool:
        """Remove a run, and return whether there was one. Its owner can write no more."""
        ...

    async def read_history(self, conversation: str, skip: int = 0) -> builtins.list[StoredJournal]:
        """Like `read_conversation`, without the first `skip` runs.

        A new run reads its conversation with this. Override it to avoid reading the skipped runs.
        The built-in stores also leave out the large values that later runs do not need.
        """
        return (await self.read_conversation(conversation))[skip:]

    async def load(self, run_id: str) -> Run[Any] | None:
        """The run as it stands now, or `None` if there is no such run."""
        stored = await self.read(run_id)
        return None if stored is None else await open_run(self, stored)

    async def load_conversation(self, conversation: str) -> builtins.list[Run[Any]]:
        """The runs of a conversation, oldest first. An unknown conversation has none.

        The cost is linear in the size of the conversation, as long as you read each run's
        `new_messages`. Its `messages` include those of all earlier runs.
        """
        records = await fold_each(await self.read_conversation(conversation))
        return [stored_run(record, self, len(record.journal)) for record in records]

    async def deliver(self, run_id: str, name: str, value: Any = None) -> bool:
        """Give `value` to the run's `context.wait_for(name)`, even if it is not waiting yet.

        This needs no agent. `recover_runs` continues the run, or you can do that yourself.

        Args:
            run_id: The run. It can be `context.run_id`, even inside a sub-agent.
            name: The name that its tool waits for.
            value: Any JSON value.

        Returns:
            False if the run already has a delivery of that name. The first one stands.

        Raises:
            ValueError: There is no such run, or the value is not JSON.
            RunConflictError: The run has completed, or was cancelled or superseded.
        """
        check_name("name", name)
        try:
            text = encode(plain := loads(json.dumps(value, allow_nan=False)))
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"the value delivered as {name!r} must be JSON: {error}") from None
        if deeper_than(_MAX_DEPTH, plain, text):
            raise ValueError(f"the value delivered as {name!r} nests over {_MAX_DEPTH} levels")
        delivery = Delivery(name, text, current_sources().now())
        try:
            is_first = await self.post(run_id, delivery)
        except ValueError:
            if (outer_id := await _run_around(self, run_id)) is None:
                raise
            is_first = await self.post(outer_id, delivery)
        announce_change()
        return is_first

    async def cancel(self, run_id: str, reason: str | None = None) -> None:
        """Cancel a run from any process.

        The run's owner sees the request when it next renews its lease. A run that nobody holds is
        cancelled now, unless it has calls to undo: then it becomes due, and whoever continues it
        undoes them and saves it as `cancelled`.

        Args:
            run_id: The run.
            reason: Becomes the run's `stop_reason`.

        Raises:
            ValueError: There is no such run.
            RunConflictError: The run has completed, or was cancelled or superseded.
        """
        await self.post(run_id, CancelRequest(reason and check_name("reason", reason)))
        announce_change()
        stored = await self.read(run_id)
        if stored is None or stored.held or stored.cancel_request is None:
            return
        record = await fold(stored, details=False)
        completed = record.ended is not None and record.ended.status == "completed"
        if not completed and not any(map(owes_undos, record.open_calls())):
            with contextlib.suppress(RunConflictError):  # its new owner will see the request
                await end_run(self, record, "cancelled", reason=stored.cancel_request.reason)


async def _run_around(store: Store, sub_agent_run_id: str) -> str | None:
    """The id of the stored run that has a sub-agent with this id, which is `run_id/call_id`."""
    parts = str(sub_agent_run_id).split("/", _MAX_SLASHES)
    for count in range(1, len(parts)):
        if parts[0] and (stored := await store.read("/".join(parts[:count]))) is not None:
            steps = (await fold(stored, details=False)).steps
            calls = descendants(call for step in steps for call in step.calls.values())
            if any(call.child and call.child.began.run_id == sub_agent_run_id for call in calls):
                return stored.run_id
    return None


def check_name(what: str, value: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a string, not {type(value).__name__}")
    if not value or valid_text(value) != value:
        raise ValueError(f"{what} must be valid text and not empty, not {value!r}")
    return value


async def end_run(
    store: Store,
    record: Record,
    status: j.Ending,
    *,
    reason: str | None = None,
    error: str | None = None,
) -> None:
    """End a stored run that nobody holds, without running anything.

    Raises `RunConflictError` if the run has changed since `record` was read.
    """
    ended = record.copy()
    ended.apply(j.Ended(status, current_sources().now(), record.elapsed, reason, error))
    await use_store(store, store.commit, next_commit(ended, len(record.journal), claim=True))
    announce_change()


async def use_store(store: Store, operation: Callable[..., Awaitable[T]], *args: Any) -> T:
    """Run one operation within the store's time limit. Any failure becomes a `StoreError`."""
    try:
        with trio.move_on_after(store.timeout):
            return await operation(*args)
    except (StoreError, RunConflictError):
        raise
    except Exception as error:
        raise StoreError(f"the store failed: {describe(error)}") from error
    raise too_slow(store)


def outdated(store: Store, lack: str) -> StoreError:
    return StoreError(
        f"{type(store).__name__} {lack}, so it was probably written for trio-agent 0.1: update it "
        "as 'Writing a store' in the manual says, and test it with check_store"
    )


def too_slow(store: Store) -> StoreError:
    return StoreError(f"the store did not answer within its timeout of {store.timeout:g} s")
