"""Events: frozen values that say what a run is doing, as it happens.

Kinds that carry the same fields share a base class, which can be matched on too.
"""

from typing import Any, ClassVar, Literal

import attrs

from .copies import copied_on_read
from .items import Item
from .journal import Outcome
from .messages import ToolCall
from .model import ModelResponse
from .run import Run, RunStatus
from .steps import Step


@attrs.frozen
class Event:
    """The base of every event."""

    type: ClassVar[str]
    """The kind's name, such as `run.started`."""
    seq: int
    """Counts from 0 in each run or continuation. A gap means that progress was dropped unread."""
    run_id: str
    """The run's id. A sub-agent's run has an id of its own."""
    agent_id: str
    """The agent that has the conversation."""
    timestamp: float
    """When it happened, in seconds since the epoch."""
    path: str = attrs.field(default="", kw_only=True)
    """For an event of a sub-agent, the id of the call that runs it, such as `outer/inner`."""


class RunStartedEvent(Event):
    """The first event of a run."""

    __slots__ = ()
    type = "run.started"


@attrs.frozen
class RunResumedEvent(Event):
    """The first event of a continuation."""

    type = "run.resumed"
    previous_status: RunStatus
    """The status of the run that is continued."""


@attrs.frozen
class RunEndedEvent(Event):
    """The base of the kinds of last event."""

    run: Run[Any]
    """The run as it ended."""


class RunWaitingForHumanEvent(RunEndedEvent):
    """The run paused for a person; see `run.pause`."""

    __slots__ = ()
    type = "run.waiting_for_human"


class RunWaitingEvent(RunEndedEvent):
    """The run paused for time or for a delivery; see `run.wake_at`."""

    __slots__ = ()
    type = "run.waiting"


class RunStoppedEvent(RunEndedEvent):
    """The run stopped; see `run.stop_reason`."""

    __slots__ = ()
    type = "run.stopped"


class RunCancelledEvent(RunEndedEvent):
    """The run was cancelled, and its cleanup is done."""

    __slots__ = ()
    type = "run.cancelled"


class RunCompletedEvent(RunEndedEvent):
    """The run has its answer."""

    __slots__ = ()
    type = "run.completed"


class RunFailedEvent(RunEndedEvent):
    """The run failed; see `run.error`."""

    __slots__ = ()
    type = "run.failed"


class CheckpointSavedEvent(Event):
    """The store committed new entries."""

    __slots__ = ()
    type = "checkpoint.saved"


@attrs.frozen
class StepEvent(Event):
    """The base of every event that belongs to a step."""

    step_index: int
    """The step's place in the run, from 0."""


class StepStartedEvent(StepEvent):
    """A step began, or a continuation took up an unfinished one."""

    __slots__ = ()
    type = "step.started"


@attrs.frozen
class StepCompletedEvent(StepEvent):
    """The step has done all that it can without waiting."""

    type = "step.completed"
    step: Step
    """The step as it stands."""


@attrs.frozen
class StepFailedEvent(StepEvent):
    """The step failed, and the run with it."""

    type = "step.failed"
    error: str
    """The type and message of the error."""


class StepCancelledEvent(StepEvent):
    """The run was cancelled or interrupted during this step."""

    __slots__ = ()
    type = "step.cancelled"


@attrs.frozen
class ModelRequestedEvent(StepEvent):
    """An attempt at a request began."""

    type = "model.requested"
    attempt: int
    """Counts from 1, across fallback models."""
    model: str | None
    """The model that is asked, or `None` for the client's own."""


@attrs.frozen
class ModelCompletedEvent(StepEvent):
    """The model replied."""

    type = "model.completed"
    attempt: int
    """The attempt that got the reply."""
    response: ModelResponse
    """The reply. Its text is left out if a guardrail or a review has yet to pass it."""


@attrs.frozen
class ModelFailedEvent(StepEvent):
    """The attempt failed or was cancelled."""

    type = "model.failed"
    attempt: int
    """The attempt that failed."""
    error: str
    """The type and message of the error, or `cancelled`."""


@attrs.frozen
class RetryScheduledEvent(StepEvent):
    """A failed request will be tried again."""

    type = "retry.scheduled"
    attempt: int
    """The number of the coming attempt."""
    delay: float
    """The seconds until it begins."""
    model: str | None
    """The model that it will ask, which may be a fallback."""


@attrs.frozen
class HistoryShortenedEvent(StepEvent):
    """A history strategy changed what requests leave out."""

    type = "history.shortened"
    how: str
    """`trimmed`, `summarized` or `cleared`, or the word that your own hook gave."""
    count: int
    """How many messages that affected."""


@attrs.frozen
class ToolEvent(StepEvent):
    """The base of the events of one call."""

    tool_call_id: str
    """The call's id. One inside a durable tool looks like `outer/key`."""
    tool_name: str
    """The tool's id. An undo is named like `undo_hold_seat`."""


@attrs.frozen
class ToolStartedEvent(ToolEvent):
    """The call has its slot, and its clock is running."""

    type = "tool.started"
    call: ToolCall
    """The call."""


@copied_on_read("result")
@attrs.frozen
class ToolPreliminaryResultEvent(ToolEvent):
    """The call published progress."""

    type = "tool.preliminary_result"
    result: Any
    """The progress, as JSON values."""


@copied_on_read("result")
@attrs.frozen
class ToolCompletedEvent(ToolEvent):
    """The call has a valid result."""

    type = "tool.completed"
    result: Any
    """The result, as JSON values."""


@attrs.frozen
class ToolFailedEvent(ToolEvent):
    """The call raised, timed out, or gave an invalid result."""

    type = "tool.failed"
    outcome: Outcome
    """`failed`, `timed_out` or `abandoned`."""
    error: str
    """What went wrong."""


@attrs.frozen
class ToolCancelledEvent(ToolEvent):
    """The call was cut short, or has paused with its run."""

    type = "tool.cancelled"
    outcome: Outcome | Literal["paused"]
    """`cancelled`, `abandoned` or `paused`."""


@attrs.frozen
class WaitEvent(StepEvent):
    """The base of the events of `context.sleep` and `context.wait_for`."""

    wait_id: str
    """Looks like `outer/key`."""
    name: str | None
    """The name of the delivery, or `None` for a sleep."""


@attrs.frozen
class WaitBeganEvent(WaitEvent):
    """A durable tool began to wait. The wait may end in a later continuation."""

    type = "wait.began"
    until: float | None
    """The deadline, in seconds since the epoch."""


@attrs.frozen
class WaitEndedEvent(WaitEvent):
    """The sleep is over, or the delivery has come or has timed out."""

    type = "wait.ended"
    outcome: Outcome
    """`completed` or `timed_out`."""


@attrs.frozen
class DeltaEvent(StepEvent):
    """The base of the two kinds of streamed text."""

    delta: str
    """The next piece of the text."""


class TextDeltaEvent(DeltaEvent):
    """A piece of the model's text. Only streams have these."""

    __slots__ = ()
    type = "response.output_text.delta"


class ReasoningDeltaEvent(DeltaEvent):
    """A piece of the model's reasoning. Only streams have these."""

    __slots__ = ()
    type = "response.reasoning.delta"


@attrs.frozen
class ToolArgumentsDeltaEvent(StepEvent):
    """A piece of a call's arguments, which have not been validated. Only streams have these."""

    type = "response.tool_arguments.delta"
    tool_call_id: str
    """The id that the model gave. The call gets another if this is empty or already in use."""
    tool_name: str
    """The tool that the model named."""
    delta: str
    """The next piece of the JSON text."""


@attrs.frozen
class ItemEvent(StepEvent):
    """An item is complete. Only streams have these."""

    type = "response.item"
    item: Item
    """The item."""
