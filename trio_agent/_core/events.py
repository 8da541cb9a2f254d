"""Events: frozen values that say what a run is doing, as it happens.

Kinds that carry the same fields share a base class, which can be matched on too.
"""

from typing import Any, ClassVar, Literal

import attrs

from .items import Item
from .journal import Outcome
from .messages import ToolCall
from .model import ModelResponse
from .run import Run, RunStatus
from .steps import Step


@attrs.frozen
class Event:
    """`seq` counts from 0 in each run or continuation. `timestamp` is seconds since the epoch."""

    type: ClassVar[str]
    seq: int
    run_id: str
    agent_id: str
    timestamp: float


class RunStartedEvent(Event):
    """The first event of a run."""

    __slots__ = ()
    type = "run.started"


@attrs.frozen
class RunResumedEvent(Event):
    """The first event of a continuation."""

    type = "run.resumed"
    previous_status: RunStatus


@attrs.frozen
class RunEndedEvent(Event):
    """The base of the five kinds of last event."""

    run: Run[Any]


class RunWaitingForHumanEvent(RunEndedEvent):
    """The run paused; see `run.pause`."""

    __slots__ = ()
    type = "run.waiting_for_human"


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


class StepStartedEvent(StepEvent):
    """A step began, or a continuation took up an unfinished one."""

    __slots__ = ()
    type = "step.started"


@attrs.frozen
class StepCompletedEvent(StepEvent):
    """The step has done all that it can without a person."""

    type = "step.completed"
    step: Step


@attrs.frozen
class StepFailedEvent(StepEvent):
    """The step failed, and the run with it."""

    type = "step.failed"
    error: str


class StepCancelledEvent(StepEvent):
    """The run was cancelled during this step."""

    __slots__ = ()
    type = "step.cancelled"


@attrs.frozen
class ModelRequestedEvent(StepEvent):
    """An attempt at a request began. `attempt` counts from 1, across fallback models."""

    type = "model.requested"
    attempt: int
    model: str | None


@attrs.frozen
class ModelCompletedEvent(StepEvent):
    """The model replied."""

    type = "model.completed"
    attempt: int
    response: ModelResponse


@attrs.frozen
class ModelFailedEvent(StepEvent):
    """The attempt failed or was cancelled. Another may follow."""

    type = "model.failed"
    attempt: int
    error: str


@attrs.frozen
class ToolEvent(StepEvent):
    """The base of the events of one call."""

    tool_call_id: str
    tool_name: str


@attrs.frozen
class ToolStartedEvent(ToolEvent):
    """The call has its slot, and its clock is running."""

    type = "tool.started"
    call: ToolCall


@attrs.frozen
class ToolPreliminaryResultEvent(ToolEvent):
    """The call published progress."""

    type = "tool.preliminary_result"
    result: Any


@attrs.frozen
class ToolCompletedEvent(ToolEvent):
    """The call has a valid result."""

    type = "tool.completed"
    result: Any


@attrs.frozen
class ToolFailedEvent(ToolEvent):
    """The call raised, timed out, or gave an invalid result."""

    type = "tool.failed"
    outcome: Outcome
    error: str


@attrs.frozen
class ToolCancelledEvent(ToolEvent):
    """The call was cut short, or is `paused` with its run."""

    type = "tool.cancelled"
    outcome: Outcome | Literal["paused"]


@attrs.frozen
class DeltaEvent(StepEvent):
    """The base of the two kinds of streamed text."""

    delta: str


class TextDeltaEvent(DeltaEvent):
    """A piece of the model's text. Only streams have these."""

    __slots__ = ()
    type = "response.output_text.delta"


class ReasoningDeltaEvent(DeltaEvent):
    """A piece of the model's reasoning. Only streams have these."""

    __slots__ = ()
    type = "response.reasoning.delta"


@attrs.frozen
class ItemEvent(StepEvent):
    """An item is complete. Only streams have these."""

    type = "response.item"
    item: Item
