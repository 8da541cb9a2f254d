"""An agent's options as keyword arguments, for type checkers.

Do not edit: `python -m tests.keywords` generates this file from `options.py`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypedDict

from .._tools.checks import OnError
from .._tools.definition import Tool
from .handoff import Handoff
from .hooks import (
    Approver,
    Guardrail,
    HistoryHook,
    ModelMiddleware,
    Observer,
    Reviewer,
    RunMiddleware,
    ToolMiddleware,
)
from .options import Limits, Options, OutputValidator, PerTurn, RetryPolicy
from .stop import StopCondition
from .toolset import Toolset


class CommonOptions(TypedDict, total=False):
    """The options that do not decide the type of the output."""

    tools: PerTurn[Iterable[Tool | Toolset] | Toolset]
    active_tools: PerTurn[Iterable[str] | None]
    instructions: PerTurn[str | None]
    model: PerTurn[str | None]
    models: PerTurn[Sequence[str]]
    preset: str | None
    temperature: PerTurn[float | None]
    max_output_tokens: PerTurn[int | None]
    top_p: PerTurn[float | None]
    tool_choice: PerTurn[str | None]
    reasoning_effort: PerTurn[str | None]
    parallel_tool_calls: PerTurn[bool | None]
    stop: PerTurn[Sequence[str]]
    seed: PerTurn[int | None]
    extra_body: PerTurn[Mapping[str, Any] | None]
    tool_concurrency: int
    on_tool_error: OnError
    hide_tool_errors: bool
    repair_arguments: bool
    eager_tools: bool
    max_repairs: int
    max_steps: int
    stop_when: StopCondition | Sequence[StopCondition]
    model_retry: RetryPolicy
    limits: Limits
    validate_output: OutputValidator | None
    require_approval: bool | Approver | None
    human_review: Reviewer | None
    pause_timeout: float | None
    handoffs: "Sequence[Options | Handoff] | Callable[[], Sequence[Options | Handoff]]"
    input_guardrails: Sequence[Guardrail]
    parallel_guardrails: Sequence[Guardrail]
    output_guardrails: Sequence[Guardrail]
    run_middleware: Sequence[RunMiddleware]
    model_middleware: Sequence[ModelMiddleware]
    tool_middleware: Sequence[ToolMiddleware]
    observers: Sequence[Observer]
    shape_history: HistoryHook | None
    record_requests: bool


class AgentOptions(CommonOptions, total=False):
    """Every option of an `Agent`."""

    parse_output: Callable[[str], Any] | None
    output_schema: Any
