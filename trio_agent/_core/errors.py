"""The error tree.

AgentError                  a run failed; a plain one wraps an error in a callback
    ToolTimeoutError        also a trio.TooSlowError
    ToolFailedError
    SchemaValidationError   also a ValueError
    ModelError
        ContextWindowError
    GuardrailError
    MaxStepsError
    RunConflictError
        LateDecisionError   also a ValueError
    StoreError
ToolError                   raised by a tool, for the model to read
ToolCancelled               a BaseException, raised by signal.raise_if_cancelled()
"""

import logging
from collections.abc import Mapping
from typing import Any, Literal, NoReturn

import trio

from .jsontext import valid_text
from .run import AgentError as AgentError

Target = Literal["tool_input", "tool_output", "tool_event", "agent_output"]

logger = logging.getLogger("trio_agent")  # for errors that have no caller to be raised to


class ToolTimeoutError(AgentError, trio.TooSlowError):
    """A call ran past its tool's `timeout`."""

    tool_name: str
    """The tool's id."""
    tool_call_id: str
    """The call's id."""
    timeout: float
    """The timeout, in seconds."""

    def __init__(
        self, message: str, *, tool_name: str = "", tool_call_id: str = "", timeout: float = 0
    ) -> None:
        super().__init__(message)
        self.tool_name = tool_name
        self.tool_call_id = tool_call_id
        self.timeout = timeout


class ToolFailedError(AgentError):
    """A tool raised an exception, which is this one's `__cause__`."""

    tool_name: str
    """The tool's id."""
    tool_call_id: str
    """The call's id."""
    for_model: str = "The tool failed."
    """What a durable tool may pass on to the model. It quotes the exception only if the model would
    have been shown that, had it made the call itself."""

    def __init__(self, message: str, *, tool_name: str = "", tool_call_id: str = "") -> None:
        super().__init__(message)
        self.tool_name = tool_name
        self.tool_call_id = tool_call_id


class SchemaValidationError(AgentError, ValueError):
    """A value failed its validation."""

    target: Target
    """What it was: `tool_input`, `tool_output`, `tool_event` or `agent_output`."""
    tool_name: str | None
    """The tool's id, unless the value was the agent's output."""
    tool_call_id: str | None
    """The call's id, likewise."""

    def __init__(
        self,
        message: str,
        *,
        target: Target = "tool_input",
        tool_name: str | None = None,
        tool_call_id: str | None = None,
    ) -> None:
        super().__init__(message)
        self.target = target
        self.tool_name = tool_name
        self.tool_call_id = tool_call_id


class ModelError(AgentError):
    """A request to the model failed."""

    status: int | None
    """The HTTP status, if there was one."""
    request_id: str | None
    """The id to quote to the provider's support."""
    retryable: bool
    """Whether another attempt may succeed. The engine retries such an error."""
    retry_after: float | None
    """The seconds that the provider asked us to wait."""
    diagnostics: dict[str, Any]
    """Whatever else the provider said."""
    provider: str | None = None
    """The provider that was asked. Clients from `open_client` set it."""
    model: str | None = None
    """The model that was asked, likewise."""

    def __init__(
        self,
        message: str,
        *,
        status: int | None = None,
        request_id: str | None = None,
        retryable: bool = False,
        diagnostics: Mapping[str, Any] | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.request_id = request_id
        self.retryable = retryable
        self.diagnostics = dict(diagnostics or {})
        self.retry_after = retry_after


class ContextWindowError(ModelError):
    """The request does not fit the model's context window."""


class GuardrailError(AgentError):
    """Raised by a guardrail to refuse an input or an answer."""


class MaxStepsError(AgentError):
    """The run needed more than `max_steps` requests."""


class RunConflictError(AgentError):
    """The run exists already, has completed, or is being continued by someone else."""


class LateDecisionError(RunConflictError, ValueError):
    """A decision names a call that has been decided already, or whose wait has expired."""


class StoreError(AgentError):
    """The store failed or was too slow. In a run, `run` holds whatever was not saved."""


class ToolError(Exception):
    """Raise this in a tool to give the model an error result, whatever `on_error` says.

    Args:
        *args: The message, as for any exception.
        undo: With `False`, a durable tool that raises this leaves its calls standing.
    """

    undo: bool = True
    """Whether the calls of a durable tool that raises this are undone."""

    def __init__(self, *args: object, undo: bool = True) -> None:
        super().__init__(*args)
        self.undo = undo


class ToolCancelled(BaseException):
    """The call was cancelled. Like `trio.Cancelled`, let it propagate."""


def describe(error: BaseException) -> str:
    """An exception's type and message, as valid text."""
    if isinstance(error, BaseExceptionGroup):
        return "; ".join(map(describe, error.exceptions))
    try:
        message = str(error)
    except Exception:
        message = ""
    return valid_text(f"{type(error).__name__}: {message}" if message else type(error).__name__)


def ungroup(error: BaseException) -> BaseException:
    """The one exception that best describes a group, if there is one.

    An exit or interrupt outranks an error, and an error outranks a cancellation. Several errors
    stay a group.
    """
    if not isinstance(error, BaseExceptionGroup):
        return error
    leaves = [ungroup(inner) for inner in error.exceptions]
    real = [leaf for leaf in leaves if not isinstance(leaf, trio.Cancelled | ToolCancelled)]
    for leaf in real:
        if not isinstance(leaf, Exception):
            return leaf
    return error.derive(real) if len(real) > 1 else (real or leaves)[0]


class Ungrouped:
    """Put this around a nursery, to apply `ungroup` to whatever it raises."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, BaseExceptionGroup):
            raise_as_it_was(ungroup(error))


def raise_as_it_was(error: BaseException) -> NoReturn:
    """Raise `error` again, without making what is being handled now its `__context__`."""
    context = error.__context__
    try:
        raise error
    finally:
        error.__context__ = context
        del error, context  # the traceback refers to this frame, which would make a cycle
