"""Folds what a store has read, a slice at a time so that other tasks can go on."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import attrs
import trio

from . import journal as j
from .commits import StoredJournal
from .errors import StoreError
from .history import sendable
from .jsontext import encode
from .messages import Message
from .record import Record
from .run import Run, stored_run
from .tree import transcript

_SLICE = 500  # entries that are folded between two checkpoints


class ConversationReader(Protocol):
    async def read_conversation(self, conversation: str) -> list[StoredJournal]: ...


@attrs.define
class Conversation:
    """What the runs of a stored conversation pass on to the next."""

    messages: list[Message] = attrs.Factory(list)
    notes: dict[str, Any] = attrs.Factory(dict)  # kept by history hooks
    last: Record | None = None  # the latest run, with its own messages only


async def open_run(store: ConversationReader, stored: StoredJournal) -> Run[Any]:
    """Fold a stored journal, on top of the conversation that came before it."""
    with _opening(stored.run_id):
        conversation = Record.replay(j.decode_entries(stored.entries[:1])).began.conversation
    inherited: list[Message] = []
    if conversation is not None:
        runs = await store.read_conversation(conversation)
        ids = [each.run_id for each in runs]
        end = ids.index(stored.run_id) if stored.run_id in ids else 0
        inherited = (await fold_conversation(runs[:end])).messages
    record = await fold(stored, inherited)
    return stored_run(record, store, len(record.journal))


async def fold_conversation(runs: Sequence[StoredJournal]) -> Conversation:
    conversation, folded = Conversation(), 0
    for stored in runs:
        record = conversation.last = await fold(stored)
        # A run's messages can be sent as they are, unless it was left in the middle of a turn.
        messages = transcript(record)
        conversation.messages += sendable(messages) if record.open_calls() else messages
        conversation.notes |= record.notes
        if (folded := folded + len(stored.entries)) >= _SLICE:
            folded = 0
            await trio.lowlevel.checkpoint()
    return conversation


async def fold(stored: StoredJournal, inherited: Sequence[Message] = ()) -> Record:
    """Raises `StoreError` if the journal is damaged."""
    with _opening(stored.run_id):
        record = Record.replay(j.decode_entries(stored.entries[:_SLICE]), inherited)
    for start in range(_SLICE, len(stored.entries), _SLICE):
        await trio.lowlevel.checkpoint()
        fold_on(record, stored.entries[start : start + _SLICE])
    return record


def fold_on(record: Record, entries: Sequence[bytes]) -> None:
    """Apply the stored entries that follow those in `record`. Raises `StoreError`."""
    with _opening(record.began.run_id):
        for entry in j.decode_part(entries):
            record.apply(entry)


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
    ours = [encode(entry) for entry in entries]
    if ours == list(stored.entries):
        return True
    with _opening(stored.run_id):
        both = (j.decode_part(ours), j.decode_part(stored.entries))
    return list(map(j.without_request, both[0])) == list(map(j.without_request, both[1]))
