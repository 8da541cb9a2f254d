"""A thread, as the store has it.

A thread begins as one stored conversation, named by the thread's key. Editing a message or
regenerating an answer makes a *branch*: a new conversation, named `key.1`, `key.2` and so on, whose
first run is given the kept messages as its history. The newest branch is the current one, and
nothing is ever deleted.
"""

from collections.abc import Sequence
from typing import Any

import attrs

from trio_agent import Agent, Run, Store
from trio_agent.stores import RunSummary

from ._request import Posted
from ._transcript import Line, read_lines


def key_of(conversation: str) -> str:
    return conversation.partition(".")[0]


def _number_of(conversation: str | None) -> int:
    return int((conversation or "").partition(".")[2] or 0)


@attrs.frozen
class Branch:
    conversation: str
    runs: Sequence[Run[Any]]
    lines: Sequence[Line]

    @classmethod
    async def read(cls, store: Store, conversation: str) -> "Branch":
        runs = await store.load_conversation(conversation)
        return cls(conversation, runs, read_lines(runs))

    def find(self, message_id: str) -> int | None:
        """The position of one of the user's messages."""
        places = reversed(range(len(self.lines)))
        return next((n for n in places if self.lines[n].id == message_id), None)

    def end_of_turn(self, position: int) -> int:
        """The position of the user's next message after `position`, or else the end."""
        later = range(position + 1, len(self.lines))
        return next((n for n in later if self.lines[n].is_users), len(self.lines))


@attrs.frozen
class Fork:
    """Where a new branch begins: after the first `length` messages of `source`."""

    source: Branch
    length: int

    @property
    def lines(self) -> Sequence[Line]:
        return self.source.lines[: self.length]


@attrs.frozen
class Thread:
    store: Store
    key: str
    current: Branch
    forked: Sequence[RunSummary]  # the runs of every branch but the first, newest first

    @classmethod
    async def read(cls, store: Store, key: str) -> "Thread":
        forked = await store.list(metadata={"branch_of": key})
        number = max((_number_of(each.conversation) for each in forked), default=0)
        current = await Branch.read(store, f"{key}.{number}" if number else key)
        return cls(store, key, current, forked)

    @property
    def last(self) -> Run[Any] | None:
        return self.current.runs[-1] if self.current.runs else None

    def message_ids(self) -> set[str]:
        """The ids of the user's messages, on any branch."""
        left = (id for each in self.forked for id in each.metadata.get("left_behind", ()))
        return {line.id for line in self.current.lines if line.is_users}.union(left)

    def tried_ids(self) -> set[str]:
        """The ids of the messages that began runs, including those that a guardrail refused."""
        return {run.metadata.get("message_id", "") for run in self.current.runs}

    def is_edited(self, posted: Posted, guarded: bool) -> bool:
        """Whether the user has changed a message. Guardrails may have changed the stored one."""
        if (position := self.current.find(posted.id)) is None:
            return False
        line, message = self.current.lines[position], posted.as_message()
        if message == line.message:
            return False
        # The fingerprint is of the run's first message, whose id an edit sent with answers shares.
        is_first = position == 0 or self.current.lines[position - 1].run is not line.run
        metadata = line.run.metadata if line.run and is_first else {}
        if metadata.get("message_id") == posted.id:
            return bool(metadata["fingerprint"] != posted.fingerprint)
        return not guarded and not line.message.text.endswith(f"\n\n{message.text}")

    async def fork_for(self, earlier: Sequence[Posted], new: Posted) -> Fork | None:
        """Where `new` belongs, if that is not the end of the current branch."""
        if (position := self.current.find(new.id)) is not None:
            return Fork(self.current, position)
        known = self.message_ids()
        if (anchor := next((m.id for m in reversed(earlier) if m.id in known), None)) is None:
            return None
        branch = await self._branch_with(anchor)
        if (position := branch.find(anchor)) is None:
            return None
        end = branch.end_of_turn(position)
        return None if branch is self.current and end == len(branch.lines) else Fork(branch, end)

    def fork_to_regenerate(self, message_id: str) -> Fork | None:
        """Drop only the answer. The calls that led to it have happened, so they are kept."""
        if (position := self.current.find(message_id)) is None:
            return None
        end = self.current.end_of_turn(position)
        while end > position + 1:
            last = self.current.lines[end - 1].message
            if not last.from_library and (last.role != "assistant" or last.tool_calls):
                break
            end -= 1
        return Fork(self.current, end)

    def conversation_for(self, fork: Fork | None) -> str:
        if fork is None:
            return self.current.conversation
        return f"{self.key}.{_number_of(self.current.conversation) + 1}"

    def metadata_for(self, fork: Fork | None) -> dict[str, Any]:
        """What a new run must record, for `read` to find its branch."""
        if fork is None:
            return {} if self.current.conversation == self.key else {"branch_of": self.key}
        kept = {line.id for line in fork.lines}
        return {
            "branch_of": self.key,
            "source": fork.source.conversation,
            "previous": self.current.conversation,
            "left_behind": [x.id for x in self.current.lines if x.is_users and x.id not in kept],
        }

    async def state_at(self, fork: Fork | None, agent: Agent[Any]) -> Any:
        """The state as it was at `fork`, or else as the thread's last run left it."""
        branch = self.current if fork is None else fork.source
        if not branch.runs:
            return None
        if fork is None or fork.length == len(branch.lines):
            return branch.runs[-1].state
        dropped = branch.lines[fork.length]
        if dropped.run is None and (source := branch.runs[0].metadata.get("source")):
            older = await Branch.read(self.store, source)
            if (position := older.find(dropped.id)) is not None:
                return await self.state_at(Fork(older, position), agent)
        run = dropped.run or branch.runs[0]
        steps = sum(x.run is run and x.message.role == "assistant" for x in fork.lines)
        return (await agent.fork(run, step=steps)).state

    async def _branch_with(self, message_id: str) -> Branch:
        if self.current.find(message_id) is None:
            for each in self.forked:
                if message_id in each.metadata.get("left_behind", ()):
                    return await Branch.read(self.store, each.metadata["previous"])
        return self.current
