"""The values that pass between the engine and a store."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from . import journal as j, tree
from .blobs import unpack
from .errors import StoreError
from .jsontext import encode
from .record import Record
from .run import PAUSED, RunStatus, status_of

SHUTDOWN = "shutdown"  # the reason of a cancellation that leaves its run to be continued
SUPERSEDED = "superseded"


@attrs.frozen
class Commit:
    """An atomic append to one run's journal, which must hold exactly `position` entries.

    - At `position` 0 it creates the run. In a conversation, the latest run must be `after`, and
      must not be held.
    - With `claim`, it takes over a run that is not held, or is held by `replaces`. A run of a
      conversation must be that conversation's latest.
    - Otherwise the run must be held by `owner`.

    A run is *held* from a commit whose `status` is `running` until its lease lapses or a commit
    has another status. Every commit renews the lease, even one with no `entries`.
    """

    run_id: str
    """The run to append to."""
    owner: str
    """Identifies the writer."""
    position: int
    """How many entries the journal holds before this commit."""
    entries: Sequence[bytes]
    """The new entries, each a JSON object in UTF-8."""
    status: RunStatus
    """The run's status after them."""
    agent_id: str = ""
    """For a new run, its agent."""
    metadata: Mapping[str, Any] | None = None
    """For a new run, its metadata."""
    conversation: str | None = None
    """For a new run, its conversation."""
    after: tuple[str, int] | None = None
    """The id and journal length of the conversation's latest run, or `None` if it has none."""
    claim: bool = False
    """Whether this commit takes the run over."""
    replaces: str | None = None
    """An owner that has stopped, but could not save that. Its lease does not block the claim."""
    release: bool = False
    """Whether the lease lapses at once, which leaves a `running` run orphaned."""
    wake_at: float | None = None
    """When the run becomes due, in seconds since the epoch by the application's clock."""
    awaits: Sequence[str] = ()
    """The run also becomes due once it has a delivery with one of these names."""
    over: bool = False
    """Whether `post` must refuse the run from now on. This also clears a request to cancel it."""


@attrs.frozen
class Delivery:
    """A value that `store.deliver` has left for a run."""

    name: str
    """The name that `context.wait_for` asks for."""
    value: bytes
    """The value, as JSON in UTF-8."""
    at: float
    """When it was delivered, in seconds since the epoch by the application's clock."""


@attrs.frozen
class CancelRequest:
    """A request that `store.cancel` has left for a run."""

    reason: str | None
    """Becomes the run's `stop_reason`."""


@attrs.frozen
class StoredJournal:
    """What a store holds of one run."""

    run_id: str
    """The run's id."""
    entries: Sequence[bytes]
    """Its entries, each a JSON object in UTF-8. See `whole_entries` for those with large values."""
    held: bool
    """Whether a live owner holds the run."""
    deliveries: Sequence[Delivery] = ()
    """Everything that has been delivered to it."""
    cancel_request: CancelRequest | None = None
    """A request to cancel it that has not been carried out yet."""
    blobs: Mapping[str, bytes] = attrs.field(factory=dict, eq=False, repr=False)
    """The large values that `entries` refer to. Only the built-in stores share values this way."""

    def whole_entries(self) -> list[bytes]:
        """The entries exactly as they were committed, with their large values in place.

        Raises:
            StoreError: One of those values is missing from the store.
        """
        try:
            return [unpack(entry, self.blobs) for entry in self.entries]
        except ValueError as error:
            raise StoreError(f"cannot open run {self.run_id!r}: {error}") from None


@attrs.frozen
class RunSummary:
    """A row of `store.list`."""

    id: str
    """The run's id."""
    agent_id: str
    """The agent that began it."""
    status: RunStatus
    """Where it stands."""
    metadata: dict[str, Any]
    """The metadata that it began with."""
    conversation: str | None
    """Its conversation."""
    created_at: float
    """When it was first committed, in seconds since the epoch by the store's clock."""
    updated_at: float
    """When it was last committed."""
    orphaned: bool
    """Whether it is `running` and its lease has lapsed."""
    number: int
    """Higher for a newer run. The next page starts below it."""
    due_at: float | None = None
    """The earliest of its `wake_at` and the times of the deliveries that it waits for, by the
    application's clock. It is 0 while there is a request to cancel the run."""


def is_due(record: Record, stored: StoredJournal, now: float) -> bool:
    """Whether a deadline, a delivery or a request to cancel calls for continuing the run."""
    if stored.cancel_request is not None:
        return True
    if status_of(record) not in PAUSED:
        return False
    wake_at, names = tree.wake_time(record), tree.awaited_names(record)
    delivered = any(each.name in names for each in stored.deliveries)
    return delivered or (wake_at is not None and wake_at <= now)


def next_commit(record: Record, saved: int, **fields: Any) -> Commit:
    """The commit that saves all of `record` to a store that has its first `saved` entries."""
    began, status = record.began, status_of(record)
    if not saved:
        fields.update(
            agent_id=began.agent_id, metadata=began.metadata, conversation=began.conversation
        )
    if status in PAUSED:
        fields.update(wake_at=tree.wake_time(record), awaits=tree.awaited_names(record))
    return Commit(
        began.run_id,
        record.latest_start.owner,
        saved,
        [encode(entry) for entry in record.journal[saved:]],
        status,
        release=record.released,
        over=record.ended is not None and _is_over(record.ended),
        **fields,
    )


def _is_over(ended: j.Ended) -> bool:
    cancelled = ended.status == "cancelled" and ended.reason != SHUTDOWN
    return cancelled or ended.status == "completed" or ended.reason == SUPERSEDED
