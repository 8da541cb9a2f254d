"""Turns what a store has read into records, a slice at a time so that other tasks can run."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, overload

import trio

from . import journal as j
from .blobs import decode_whole, decode_without_details, unpack
from .commits import StoredJournal
from .errors import StoreError
from .history import sendable
from .jsontext import encode
from .messages import Message
from .record import Record
from .tree import transcript

_SLICE = 500  # entries that are folded between two checkpoints


async def fold(
    stored: StoredJournal, inherited: Sequence[Message] = (), *, details: bool = True
) -> Record:
    """The record of a whole stored journal. Raises `StoreError` if the journal is damaged.

    With `details=False` the record lacks what later runs do not need; see `blobs.py`.
    """
    return await _fold_rest(Record(beginning_of(stored), inherited), stored, details)


def beginning_of(stored: StoredJournal) -> j.Began:
    """The first entry of a whole stored journal. Raises `StoreError`."""
    with _opening(stored.run_id):
        match j.decode_entries([unpack(entry, stored.blobs) for entry in stored.entries[:1]]):
            case [j.Began() as began]:
                return began
        raise ValueError("this run is damaged: its journal has no beginning")


async def _fold_rest(record: Record, stored: StoredJournal, details: bool) -> Record:
    decode = decode_whole if details else decode_without_details
    for start in range(1, len(stored.entries), _SLICE):
        if start > 1:
            await trio.lowlevel.checkpoint()
        part = stored.entries[start : start + _SLICE]
        with _opening(stored.run_id):
            for entry in decode(part, stored.blobs):
                record.apply(entry)
    return record


def fold_on(record: Record, entries: Sequence[bytes]) -> None:
    """Apply the whole entries that follow those in `record`. Raises `StoreError`."""
    with _opening(record.began.run_id):
        for entry in j.decode_part(entries):
            record.apply(entry)


def passed_on(record: Record) -> list[Message]:
    """The messages that a run adds to its conversation."""
    messages = transcript(record, len(record.inherited))
    # They can be sent as they are, unless the run was left in the middle of a turn.
    return sendable(messages) if record.open_calls() else messages


async def fold_each(runs: Iterable[StoredJournal]) -> list[Record]:
    """The records of a conversation's runs. They share one list of the earlier messages."""
    records: list[Record] = []
    messages: list[Message] = []
    for stored in runs:
        await trio.lowlevel.checkpoint()
        record = await _fold_rest(_SharingRecord(beginning_of(stored), messages), stored, True)
        records.append(record)
        messages += passed_on(record)
    return records


class _SharingRecord(Record):
    """A record to read, which does not copy the messages that it inherits until it is continued."""

    __slots__ = ()

    def __init__(self, began: j.Began, earlier: list[Message]) -> None:
        super().__init__(began)
        messages: Any = _Joined(earlier, self.messages)
        self.inherited, self.messages = _Joined(earlier, []), messages
        self.input_index = len(messages)

    def copy(self, changing_steps: int = 1) -> Record:
        return Record.replay(self.journal, tuple(self.inherited))


class _Joined(Sequence[Message]):
    """The messages that `shared` has now, followed by `own`. Only `own` can be changed."""

    def __init__(self, shared: list[Message], own: list[Message]) -> None:
        self._shared, self._count, self._own = shared, len(shared), own

    def __len__(self) -> int:
        return self._count + len(self._own)

    def __iter__(self) -> Iterator[Message]:
        return itertools.chain(itertools.islice(self._shared, self._count), self._own)

    @overload
    def __getitem__(self, index: int) -> Message: ...
    @overload
    def __getitem__(self, index: slice) -> list[Message]: ...
    def __getitem__(self, index: int | slice) -> Message | list[Message]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        index = range(len(self))[index]
        return self._shared[index] if index < self._count else self._own[index - self._count]

    def __setitem__(self, index: int, message: Message) -> None:
        self._own[index - self._count] = message

    def __iadd__(self, messages: Iterable[Message]) -> "_Joined":
        self._own += messages
        return self


@contextlib.contextmanager
def _opening(run_id: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise StoreError(f"cannot open run {run_id!r}: {error}") from None
    except LookupError:
        raise StoreError(
            f"run {run_id!r} is damaged: an entry does not follow from those before it"
        ) from None


def is_stored_as(entries: Sequence[j.Entry], stored: StoredJournal) -> bool:
    """Whether `stored` holds exactly `entries`. A copy from `to_json` may lack their requests."""
    ours, theirs = [encode(entry) for entry in entries], stored.whole_entries()
    if ours == theirs:
        return True
    with _opening(stored.run_id):
        both = (j.decode_part(ours), j.decode_part(theirs))
    return list(map(j.without_request, both[0])) == list(map(j.without_request, both[1]))
