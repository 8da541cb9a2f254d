"""An agent's options as keyword arguments, for type checkers.

Do not edit: `python -m tests.keywords` generates this file from `options.py`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, TypedDict

from .._tools.checks import OnError
from .._tools.context import Deps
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
from .options import Handoffs, Limits, OutputValidator, PerTurn, RetryPolicy
from .stop import StopCondition
from .toolset import Tools


class CommonOptions(TypedDict, Generic[Deps], total=False):
    """The options that do not decide the type of the output."""

    tools: PerTurn[Tools[Deps], Deps]
    active_tools: PerTurn[Iterable[str] | None, Deps]
    instructions: PerTurn[str | None, Deps]
    model: PerTurn[str | None, Deps]
    models: PerTurn[Sequence[str], Deps]
    preset: str | None
    temperature: PerTurn[float | None, Deps]
    max_output_tokens: PerTurn[int | None, Deps]
    top_p: PerTurn[float | None, Deps]
    tool_choice: PerTurn[str | None, Deps]
    reasoning_effort: PerTurn[str | None, Deps]
    parallel_tool_calls: PerTurn[bool | None, Deps]
    stop: PerTurn[Sequence[str], Deps]
    seed: PerTurn[int | None, Deps]
    extra_body: PerTurn[Mapping[str, Any] | None, Deps]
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
    validate_output: OutputValidator[Deps] | None
    require_approval: bool | Approver[Deps] | None
    human_review: Reviewer[Deps] | None
    pause_timeout: float | None
    handoffs: "Handoffs[Deps] | Callable[[], Handoffs[Deps]]"
    input_guardrails: Sequence[Guardrail[Deps]]
    parallel_guardrails: Sequence[Guardrail[Deps]]
    output_guardrails: Sequence[Guardrail[Deps]]
    run_middleware: Sequence[RunMiddleware[Deps]]
    model_middleware: Sequence[ModelMiddleware]
    tool_middleware: Sequence[ToolMiddleware[Deps]]
    observers: Sequence[Observer]
    shape_history: HistoryHook[Deps] | None
    record_requests: bool


class AgentOptions(CommonOptions[Deps], total=False):
    """Every option of an `Agent`. Each is described under the field of its name there."""

    parse_output: Callable[[str], Any] | None
    output_schema: Any
