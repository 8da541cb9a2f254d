"""`Run`, which is what an application sees of a record, and the error that carries one."""

import enum
import functools
from typing import Any, Generic

import attrs
import msgspec
from msgspec import UNSET
from typing_extensions import TypeVar

from . import journal as j, tree
from .copies import copy_json
from .items import Item, OutputItem, reply_items, result_items
from .jsontext import dumps
from .messages import Message
from .model import Usage
from .pauses import Pause, view_pause
from .record import Record
from .steps import Step, view_steps
from .timeline import Timeline, view_timeline

Output_co = TypeVar("Output_co", covariant=True, default=Any)


class RunStatus(enum.StrEnum):
    """Where a run stands. Each member equals its string."""

    RUNNING = "running"
    """Seen only in a store: the run's owner is at work, or has gone."""
    WAITING_FOR_HUMAN = "waiting_for_human"
    """The run needs a person's decision; see `run.pause`."""
    WAITING = "waiting"
    """The run waits only for time or for deliveries; see `run.wake_at`."""
    COMPLETED = "completed"
    """The run has its answer."""
    STOPPED = "stopped"
    """See `run.stop_reason`."""
    FAILED = "failed"
    """See `run.error`."""
    CANCELLED = "cancelled"
    """The run was cancelled, and its cleanup is done."""


@attrs.define(eq=False)
class Snapshot:
    """What the library knows about a `Run`, beyond what the `Run` shows."""

    record: Record
    stored: bool = False  # the run belongs to a store, even if this copy does not know which
    store: Any = None
    saved: int = 0  # how many of its entries are known to be in `store`
    # A store decides which of two continuations wins. These decide for a run that has no store.
    continued: bool = False
    successor: "Run[Any] | None" = None


class _Document(msgspec.Struct, omit_defaults=True):
    format: int
    journal: list[j.Entry]
    inherited: tuple[Message, ...] = ()
    stored: bool = False
    never_saved: bool = False  # its first commit failed, so its store may not have it


@attrs.frozen(eq=False, repr=False, slots=False)
class Run(Generic[Output_co]):
    """A run as it stood when it was returned or loaded. It never changes.

    Continuing a run gives a new `Run` with the same `id`. Runs come from an `Agent`, a store or
    `from_json`: do not construct one yourself.
    """

    _snapshot: Snapshot
    _output: Any = UNSET  # the typed output, which the journal has only as JSON

    def __repr__(self) -> str:
        return f"<Run {self.id} of {self.agent_id}: {self.status}, {len(self._record.steps)} steps>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Run) and self._facts() == other._facts()

    def __hash__(self) -> int:
        return hash(self.id)

    def __reduce__(self) -> tuple[Any, ...]:
        return Run.from_json, (self.to_json(requests=True),)

    @property
    def _record(self) -> Record:
        return self._snapshot.record

    def _facts(self) -> list[j.Entry]:
        return list(map(j.without_request, self._record.journal))

    @property
    def id(self) -> str:
        """The `run_id` that was given, or a random one."""
        return self._record.began.run_id

    @property
    def agent_id(self) -> str:
        """The agent that began the run, which is the one to continue it with."""
        return self._record.began.agent_id

    @property
    def active_agent_id(self) -> str:
        """The agent that has the conversation. A handoff changes it."""
        return self._record.active_agent_id

    @property
    def conversation(self) -> str | None:
        """The stored conversation that the run is part of."""
        return self._record.began.conversation

    @property
    def forked_from(self) -> str | None:
        """The id of the run that `agent.fork` made this one from."""
        return self._record.forked_from

    @property
    def status(self) -> RunStatus:
        """Where the run stands."""
        return status_of(self._record)

    @property
    def output(self) -> Output_co | None:
        """The final answer, if there is one.

        After `from_json` or `store.load` it is the answer's JSON form; `agent.load` types it.
        """
        ended, output = self._record.ended, self._output
        if ended is None or not ended.answered:
            return None
        if output is UNSET:
            output = self.text if ended.output is UNSET else copy_json(ended.output)
        return output  # type: ignore[no-any-return]

    @property
    def text(self) -> str:
        """The model's latest text, even if it was cut off or cancelled part-way."""
        return self._record.steps[-1].reply.response.text if self._record.steps else ""

    @functools.cached_property
    def messages(self) -> tuple[Message, ...]:
        """The conversation, history included. Pass it as the next run's `history`."""
        return tuple(tree.transcript(self._record))

    @functools.cached_property
    def new_messages(self) -> tuple[Message, ...]:
        """The end of `messages` that this run added: its input, replies and results."""
        return tuple(tree.transcript(self._record, self._record.input_index))

    @functools.cached_property
    def steps(self) -> tuple[Step, ...]:
        """One step for each reply of the model."""
        return view_steps(self._record)

    @functools.cached_property
    def timeline(self) -> Timeline:
        """Each wait, attempt, decision and pause with its times, at any depth."""
        return view_timeline(self._record)

    @functools.cached_property
    def items(self) -> tuple[Item, ...]:
        """Each step's reply and results, in order, and then the output."""
        items: list[Item] = []
        for step in self._record.steps:
            items += reply_items(step)
            for call in step.calls.values():
                items += result_items(call)
        if self._record.ended and self._record.ended.answered:
            items.append(OutputItem(self.output))
        return tuple(items)

    @property
    def usage(self) -> Usage:
        """The total over all steps and continuations, including sub-agents and runs in tools."""
        return self._record.usage

    @property
    def cost_is_known(self) -> bool:
        """False if any request had no price, so that `usage.cost` is less than the true cost."""
        return not self._record.unpriced

    @property
    def state(self) -> Any:
        """A copy of the application's JSON state, as the tools left it."""
        return copy_json(self._record.state)

    @property
    def metadata(self) -> dict[str, Any]:
        """A copy of the `metadata` that the run began with."""
        return dict(copy_json(self._record.began.metadata or {}))

    @functools.cached_property
    def pause(self) -> Pause | None:
        """What the run waits for, if it is `waiting_for_human` or `waiting`."""
        return view_pause(self._record) if self.status in PAUSED else None

    @property
    def wake_at(self) -> float | None:
        """When a paused run is next due, in seconds since the epoch, if it has a deadline."""
        return tree.wake_time(self._record) if self.status in PAUSED else None

    @property
    def started_at(self) -> float:
        """When the run began, in seconds since the epoch."""
        return self._record.began.at

    @property
    def ended_at(self) -> float | None:
        """When the run or its latest continuation ended. `None` while it is `running`."""
        return self._record.ended.at if self._record.ended else None

    @property
    def crashes(self) -> int:
        """How many owners have died since the run last made progress, if it is orphaned now."""
        record = self._record
        return record.orphanings + (record.ended is None and not record.released)

    @property
    def stop_reason(self) -> str | None:
        """Why the run is `stopped`, or the reason that was given for cancelling it."""
        return self._record.ended.reason if self._record.ended else None

    @property
    def error(self) -> str | None:
        """The type and message of the error that the run `failed` with."""
        return self._record.ended.error if self._record.ended else None

    @property
    def error_details(self) -> dict[str, Any]:
        """If a request failed the run: its `status`, `request_id`, `provider`, `model` and
        `diagnostics`. Otherwise it is empty."""
        return dict(copy_json((self._record.ended and self._record.ended.details) or {}))

    def require_output(self) -> Output_co:
        """Return `output`.

        Raises:
            AgentError: The run has not completed.
        """
        if self.status != "completed":
            why = self.error or self.stop_reason or (self.pause and self.pause.reason)
            error = AgentError(
                f"run {self.id} has no output: it is {self.status}" + (f" ({why})" if why else "")
            )
            error.run = self
            raise error
        return self.output  # type: ignore[return-value]

    def to_json(self, *, requests: bool = False) -> str:
        """The whole run as versioned JSON, for `from_json` in any process or later release.

        Args:
            requests: Whether to include each `step.request`, with its instructions and tools.
        """
        journal = self._record.journal if requests else self._facts()
        inherited = tuple(self._record.inherited)
        stored, saved = self._snapshot.stored, self._snapshot.saved
        return dumps(_Document(j.FORMAT, journal, inherited, stored, stored and not saved))

    @staticmethod
    def from_json(text: str | bytes) -> "Run[Any]":
        """Read a run back.

        Args:
            text: What `to_json` gave.

        Raises:
            ValueError: The text is damaged, or was written by a newer release.
        """
        if not isinstance(text, str | bytes):
            raise TypeError(f"from_json takes the text from to_json, not {type(text).__name__}")
        if isinstance(text, str):
            text = text.encode(errors="surrogatepass")
        text = text.removeprefix(b"\xef\xbb\xbf")  # the byte order mark that some editors add
        j.check_format(text)
        document: _Document = j.decode(text, _Document)
        record = Record.replay(document.journal, document.inherited)
        saved = 1 if document.stored and not document.never_saved else 0  # at least its beginning
        return Run(Snapshot(record, stored=document.stored, saved=saved))


PAUSED = (RunStatus.WAITING_FOR_HUMAN, RunStatus.WAITING)


def status_of(record: Record) -> RunStatus:
    return RunStatus(record.ended.status) if record.ended else RunStatus.RUNNING


def snapshot_of(run: Run[Any]) -> Snapshot:
    """The one way for the rest of the library to see inside a `Run`."""
    return run._snapshot


def stored_run(record: Record, store: Any, saved: int, output: Any = UNSET) -> Run[Any]:
    """A `Run` whose first `saved` entries are in `store`."""
    return Run(Snapshot(record, stored=True, store=store, saved=saved), output)


def with_output(run: Run[Any], output: Any) -> Run[Any]:
    return Run(snapshot_of(run), output)


class AgentError(Exception):
    """A run failed, or could not begin."""

    run: Run[Any] = None  # type: ignore[assignment]  # so that handlers need not check for None
    """The run as it ended, which can be continued. `None` if the error came before the run."""
    others: tuple["AgentError", ...] = ()
    """The further failures of the same turn, in call order."""

    @property
    def has_run(self) -> bool:
        """Whether `run` is set."""
        return self.run is not None
