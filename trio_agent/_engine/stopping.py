"""Stop conditions."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import attrs

from .._core.errors import AgentError
from .._core.jsontext import valid_text
from .._core.model import Usage
from .._core.steps import Step, view_steps
from .._tools.callbacks import MaybeAwaitable, invoke
from .._tools.checks import check_count, check_seconds, check_type

if TYPE_CHECKING:
    from .execution import Execution


@attrs.frozen
class Progress:
    """What a stop condition is given: the whole run so far, earlier continuations included.

    `elapsed` is in seconds, and leaves out time spent paused. `cost_is_known` is false if any
    request had no price.
    """

    steps: tuple[Step, ...]
    usage: Usage
    elapsed: float
    cost_is_known: bool = True


StopCondition = Callable[[Progress], MaybeAwaitable[bool | str | None]]


@attrs.frozen
class _Budget:
    """A condition that sub-agents are held to as well."""

    reason: str
    spent: Callable[[Progress], bool]

    def __call__(self, progress: Progress) -> bool | str:
        return self.spent(progress) and self.reason


def step_count_is(count: int) -> StopCondition:
    """Stop once the run has `count` steps."""
    check_count("count", count, 0)
    return lambda progress: len(progress.steps) >= count and f"step_count:{count}"


def has_tool_call(name: str) -> StopCondition:
    """Stop after a step that called the tool `name`."""
    check_type("name", name, str, "a tool's id")
    return lambda progress: (
        any(call.name == name for call in progress.steps[-1].tool_calls) and f"tool_call:{name}"
    )


def finish_reason_is(reason: str) -> StopCondition:
    """Stop after a step whose reply has this finish reason."""
    check_type("reason", reason, str, "a string")
    return lambda progress: progress.steps[-1].finish_reason == reason and f"finish_reason:{reason}"


def max_tokens_used(tokens: int) -> StopCondition:
    """Stop once the run and its sub-agents have used `tokens`, input and output together."""
    check_count("tokens", tokens, 0)
    return _Budget(f"max_tokens:{tokens}", lambda progress: progress.usage.total_tokens >= tokens)


def max_duration(seconds: float) -> StopCondition:
    """Stop once the run has been at work for `seconds`. It interrupts nothing."""
    check_seconds("seconds", seconds, zero=True)
    return _Budget(f"max_duration:{seconds}", lambda progress: progress.elapsed >= seconds)


def max_cost(dollars: float) -> StopCondition:
    """Stop once the run and its sub-agents have cost `dollars`.

    A request with no known price fails the run, since the limit could then never be trusted.
    """
    check_type("dollars", dollars, int | float, "a number")
    if not dollars >= 0:
        raise ValueError(f"dollars must be 0 or more, not {dollars}")

    def spent(progress: Progress) -> bool:
        if not progress.cost_is_known:
            raise AgentError(
                "max_cost needs the cost of every request, and no price is known for this model: "
                "pass prices= to open_client or, for a named provider, install 'trio-agent[prices]'"
            )
        return (progress.usage.cost or 0) >= dollars

    return _Budget(f"max_cost:{dollars}", spent)


async def own_stop_reason(x: "Execution") -> str | None:
    progress = _progress(x, view_steps(x.record))
    for condition in x.root.stop_when:
        if reason := await invoke(condition, progress):
            return valid_text(reason) if isinstance(reason, str) else "stop_condition"
    return None


def spent_budget(x: "Execution | None") -> str | None:
    """The reason of the first budget of `x`, or of the runs above it, that is used up."""
    while x is not None:
        for condition in x.root.stop_when:
            if isinstance(condition, _Budget) and condition.spent(_progress(x, ())):
                return condition.reason
        x = x.parent
    return None


def _progress(x: "Execution", steps: tuple[Step, ...]) -> Progress:
    return Progress(steps, x.record.usage, x.elapsed(), not x.record.unpriced)
