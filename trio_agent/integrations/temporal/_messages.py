"""The values that pass through Temporal. They are dataclasses, which its converter supports.

Workflow histories contain them. A field may be added, with a default, but never changed.
"""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any, Self

import msgspec

import trio_agent
from trio_agent import AgentError, Pause, Usage

# Temporal refuses a payload over 2 MB, and a message over 4 MB. A message may hold a request twice.
MAX_REQUEST_BYTES = 2**20
MAX_DETAIL_BYTES = 2**16
MAX_TEXT_CHARS = 2000

# The names of the activities.
STEP, LOOK, HALT = "trio_agent.step", "trio_agent.look", "trio_agent.halt"
WATCH, DELIVER = "trio_agent.watch", "trio_agent.deliver"

PAUSED = ("waiting_for_human", "waiting")
UNFINISHED = ("running", *PAUSED)
NOT_PAUSED = "not paused"  # the detail of the error that refuses a decision for a running run

_ERRORS: dict[str, type[Exception]] = {
    name: kind
    for name, kind in (
        vars(trio_agent) | {"ValueError": ValueError, "TypeError": TypeError}
    ).items()
    if isinstance(kind, type) and issubclass(kind, AgentError | ValueError | TypeError)
}


@dataclass(frozen=True)
class Status:
    """Where a run stands, as of its last step."""

    run_id: str
    """The run's id."""
    status: str = "running"
    """One of the values of `RunStatus`."""
    steps: int = 0
    """How many times the model has replied."""
    position: int = 0
    """How many entries the stored journal has."""
    stop_reason: str | None = None
    """Why the run stopped or was cancelled."""
    error: str | None = None
    """The type and message of the error that the run failed with."""
    spent: dict[str, Any] = field(default_factory=dict)
    """The JSON form of `usage`."""
    details: dict[str, Any] | None = field(default_factory=dict)
    """The JSON forms of `output` and `pause`, or `None` if they were too large to send."""
    wake_at: float | None = None
    """When a paused run is next due, in seconds since the epoch, if it has a deadline."""

    @property
    def usage(self) -> Usage:
        """The total over all steps."""
        return Usage(**self.spent)

    @property
    def output(self) -> Any:
        """The answer's JSON form. Raises `LookupError` if it is over 64 KiB: use the store."""
        return self._detail("output") if self.status in ("completed", "stopped") else None

    @property
    def pause(self) -> Pause | None:
        """What the run waits for. Raises `LookupError` if that is over 64 KiB: use the store."""
        if self.status not in PAUSED:
            return None
        return msgspec.convert(self._detail("pause"), Pause)

    def _detail(self, name: str) -> Any:
        if self.details is None:
            raise LookupError(
                f"the {name} of run {self.run_id!r} is over {MAX_DETAIL_BYTES:,} bytes, so it was "
                "not sent through Temporal: read it with store.load"
            )
        return self.details.get(name)


@dataclass(frozen=True)
class Start:
    """The arguments of `agent.run` for a new run."""

    input: Any
    """Text, or any other JSON value."""
    state: Any = None
    """The run's first state."""
    metadata: dict[str, Any] | None = None
    """JSON that is saved with the run."""
    conversation: str | None = None
    """The stored conversation to continue."""
    attachments: list[Any] = field(default_factory=list)
    """Images and files, in the JSON form that `start_run` gives them."""


@dataclass(frozen=True)
class Decisions:
    """The argument of the `decide` update. `agent.continue_run` checks and applies these."""

    approvals: Any = None
    """The ids of calls to approve, and of held replies to accept."""
    rejections: Any = None
    """The ids of calls or held replies to reject: a list, or a dict that gives reasons."""
    edits: Any = None
    """New arguments, by call id."""
    tool_outputs: Any = None
    """Results, by call id."""
    reruns: Any = None
    """The ids of interrupted calls to run again."""
    human_input: Any = None
    """A user's message."""
    by: Any = None
    """Who decided."""


@dataclass(frozen=True)
class Delivery:
    """The argument of the `deliver` update. `store.deliver` checks and saves it."""

    name: Any
    """The name that `context.wait_for` asks for."""
    value: Any = None
    """Any JSON value."""


@dataclass(frozen=True)
class RunRequest:
    """The argument of `AgentWorkflow`."""

    agent_id: str
    """The id of one of the workers' agents."""
    run_id: str
    """The run's id."""
    start: Start | None = None
    """How to begin the run. Without this, the workflow continues a run that is in the store."""
    heartbeat_timeout: float = 10
    """The seconds for which a worker may be silent before another takes over its step."""
    status: Status | None = None
    """Set by the workflow when it continues as new."""
    first_step: int = 0
    """Set by the workflow when it continues as new."""
    poll_interval: float = 60
    """The most seconds between two checks of the store while the run is paused."""


@dataclass(frozen=True)
class Order:
    """The argument of each activity."""

    agent_id: str
    run_id: str
    # The length of the journal in the workflow's last report. If the journal is longer now, then
    # an earlier attempt, or someone outside Temporal, has continued the run.
    position: int
    first_step: int  # `max_steps` counts from this step
    creator: str  # identifies the workflow in the metadata of a run that it begins
    start: Start | None = None
    decisions: Decisions | None = None
    delivery: Delivery | None = None
    workflow_id: str | None = None  # set only if it differs from `run_id`


@dataclass(frozen=True)
class Failure:
    """An exception's message, and the name of its nearest public class."""

    type: str
    message: str

    @classmethod
    def of(cls, error: Exception) -> Self:
        for kind in type(error).__mro__:
            if kind in _ERRORS.values():
                return cls(kind.__name__, brief(str(error)))
        return cls("AgentError", brief(f"a callback raised {error!r}"))

    def rebuild(self) -> Exception:
        return _ERRORS.get(self.type, AgentError)(self.message)


@dataclass(frozen=True)
class Report:
    """The result of a step. With a `refusal`, the step changed nothing."""

    status: Status | None = None
    refusal: Failure | None = None


@dataclass(frozen=True)
class Receipt:
    """The result of the `deliver` activity."""

    is_first: bool = False  # the run had no delivery of this name
    wakes: bool = False  # the run may be waiting for it
    too_early: bool = False  # the run's first step has not saved it yet, so nothing was delivered
    refusal: Failure | None = None


def brief(text: str) -> str:
    text = text.encode(errors="replace").decode()
    return text if len(text) <= MAX_TEXT_CHARS else text[:MAX_TEXT_CHARS] + "..."


def check_sendable(message: Start | Decisions | Delivery) -> None:
    """Raises `TypeError` or `ValueError` unless `message` is JSON that Temporal will take."""
    size = 0
    for each in dataclasses.fields(message):
        try:
            size += len(json.dumps(getattr(message, each.name), allow_nan=False, sort_keys=True))
        except (TypeError, ValueError) as error:
            raise type(error)(f"{each.name} must be JSON to go through Temporal: {error}") from None
        if size > MAX_REQUEST_BYTES:
            raise ValueError(
                f"{each.name} takes the request over {MAX_REQUEST_BYTES:,} bytes, which is too "
                "much for Temporal: send an id or a URL for a tool to fetch"
            )
