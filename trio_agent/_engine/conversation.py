"""Adds a new run to the end of a stored conversation."""

import contextlib
import functools
from typing import Any

from .._core import journal as j
from .._core.commits import SUPERSEDED
from .._core.conversations import Conversation, read_conversation
from .._core.errors import RunConflictError
from .._core.internal import internal
from .._core.record import Record
from .._core.run import PAUSED, status_of
from .._core.store import Store, end_run, outdated, use_store
from .._core.tree import owes_undos


@internal
class Predecessors:
    """The runs of a conversation, as they were read for a run that is to follow them."""

    store: Store
    conversation: Conversation

    @classmethod
    async def read(cls, store: Store, name: str) -> "Predecessors":
        """Raises `RunConflictError` if the latest run must not be followed yet."""
        if not hasattr(store, "read_history"):
            raise outdated(store, "does not subclass Store")
        # The store's timeout is for each read. Folding a very long conversation may take longer.
        read = functools.partial(use_store, store, store.read_history)
        conversation = await read_conversation(store, name, read)
        if (last := conversation.last) is not None:
            latest = f"run {last.began.run_id} of conversation {name!r}"
            if conversation.held:
                raise RunConflictError(f"{latest} is at work: wait for it to end")
            if status_of(last) == "waiting" or any(map(owes_undos, last.open_calls())):
                raise RunConflictError(
                    f"{latest} is in the middle of a durable call: give it the message with "
                    "continue_run(human_input=...), or end it with store.cancel"
                )
        return cls(store, conversation)

    def start(self, began: j.Began, keep_state: bool, keep_agent: bool) -> Record:
        """The record of the new run, with what it inherits."""
        last, history = self.conversation.last, self.conversation.history
        if last is not None and began.history:
            raise ValueError(
                f"history= cannot be used with conversation {began.conversation!r}, which already "
                "has runs"
            )
        record = Record(began, history.messages, history.call_ids)
        for key, value in history.notes.items():
            record.apply(j.Noted(key, value))
        if last is not None and keep_state:
            record.apply(j.StateSet(last.state))
        if last is not None and keep_agent and last.active_agent_id != began.agent_id:
            record.apply(
                j.HandedOff(last.active_agent_id, last.handoff.by if last.handoff else None)
            )
        return record

    async def make_way_for(self, run_id: str) -> dict[str, Any]:
        """Stop a paused or orphaned latest run, so that no list shows it as still to do.

        Returns the fields that the new run's first commit needs.
        """
        if (last := self.conversation.last) is None:
            return {}
        length = len(last.journal)
        if status_of(last) in (*PAUSED, "running"):
            await check_is_new(self.store, run_id)  # a repeated request must leave the pause alone
            with contextlib.suppress(RunConflictError):  # the new run's own commit is then refused
                await end_run(self.store, last, "stopped", reason=SUPERSEDED)
                length += 1
        return {"after": (last.began.run_id, length)}


async def check_is_new(store: Store, run_id: str) -> None:
    if await use_store(store, store.read, run_id, 2**31) is not None:
        raise RunConflictError(f"run {run_id!r} exists already")
