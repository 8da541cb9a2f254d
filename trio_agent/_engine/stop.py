"""Stop conditions, and the budget that a run shares with the runs inside it."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import trio

from .._core.errors import AgentError
from .._core.jsontext import valid_text
from .._core.model import Usage
from .._core.record import Record
from .._core.steps import Step, view_steps
from .._tools.callbacks import MaybeAwaitable, invoke
from .._tools.checks import check_count, check_seconds, check_type


@attrs.frozen
class Progress:
    """What a stop condition is given: the whole run so far, earlier continuations included."""

    steps: tuple[Step, ...]
    """Every step."""
    usage: Usage
    """The total, including sub-agents and runs inside tools."""
    elapsed: float
    """The seconds that the run has been at work. Time spent paused does not count."""
    cost_is_known: bool = True
    """False if any request had no price."""


StopCondition = Callable[[Progress], MaybeAwaitable[bool | str | None]]
"""Returns `True`, or the `stop_reason` itself, to stop the run."""


def _cost_reached(progress: Progress, dollars: float) -> bool:
    if not progress.cost_is_known:
        raise AgentError(
            "max_cost needs the cost of every request, and no price is known for this model: "
            "pass prices= to open_client or, for a named provider, install 'trio-agent[prices]'"
        )
    return (progress.usage.cost or 0) >= dollars


_BUDGETS: dict[str, Callable[[Progress, Any], bool]] = {
    "max_tokens": lambda progress, tokens: progress.usage.total_tokens >= tokens,
    "max_duration": lambda progress, seconds: progress.elapsed >= seconds,
    "max_cost": _cost_reached,
}
_TESTS: dict[str, Callable[[Progress, Any], bool]] = _BUDGETS | {
    "step_count": lambda progress, count: len(progress.steps) >= count,
    "tool_call": lambda progress, name: any(c.name == name for c in progress.steps[-1].tool_calls),
    "finish_reason": lambda progress, reason: progress.steps[-1].finish_reason == reason,
}


@attrs.frozen
class BuiltInCondition:
    """A condition that is plain data, so that it can be saved with its run."""

    name: str
    value: float | str

    def __call__(self, progress: Progress) -> bool | str:
        return _TESTS[self.name](progress, self.value) and f"{self.name}:{self.value}"


def step_count_is(count: int) -> StopCondition:
    """Stop once the run has `count` steps."""
    return BuiltInCondition("step_count", check_count("count", count, 0))


def has_tool_call(name: str) -> StopCondition:
    """Stop after a step that called the tool `name`."""
    check_type("name", name, str, "a tool's id")
    return BuiltInCondition("tool_call", name)


def finish_reason_is(reason: str) -> StopCondition:
    """Stop after a step whose reply has the finish reason `reason`."""
    check_type("reason", reason, str, "a string")
    return BuiltInCondition("finish_reason", reason)


def max_tokens_used(tokens: int) -> StopCondition:
    """Stop once the run and the runs inside it have used `tokens`, input and output together."""
    return BuiltInCondition("max_tokens", check_count("tokens", tokens, 0))


def max_duration(seconds: float) -> StopCondition:
    """Stop once the run has been at work for `seconds`. The step in progress is not interrupted."""
    return BuiltInCondition("max_duration", check_seconds("seconds", seconds, zero=True))


def max_cost(dollars: float) -> StopCondition:
    """Stop once the run and the runs inside it have cost `dollars`.

    A request with no known price fails the run, since the limit could then never be trusted.
    """
    check_type("dollars", dollars, int | float, "a number")
    if not dollars >= 0:
        raise ValueError(f"dollars must be 0 or more, not {dollars}")
    return BuiltInCondition("max_cost", dollars)


class Budget:
    """Applies a run's stop conditions. `outer` asks the run that this one is inside, if any."""

    def __init__(
        self,
        conditions: Sequence[StopCondition],
        record: Record,
        outer: Callable[[], str | None] | None,
    ) -> None:
        self._conditions = conditions
        self._record = record
        self._outer = outer
        self._clock = trio.lowlevel.current_clock()  # a run inside may ask from another thread
        self._began = self._clock.current_time()
        self._elapsed_before = record.elapsed

    def elapsed(self) -> float:
        return self._elapsed_before + (self._clock.current_time() - self._began)

    async def stop_reason(self) -> str | None:
        """The reason of the first of this run's own conditions that matches."""
        if self._conditions:
            progress = self._progress(view_steps(self._record))
            for condition in self._conditions:
                if reason := await invoke(condition, progress):
                    return valid_text(reason) if isinstance(reason, str) else "stop_condition"
        return None

    def exhausted(self) -> str | None:
        """The reason of the first budget that is used up, of this run or of one around it."""
        for condition in self._conditions:
            is_budget = isinstance(condition, BuiltInCondition) and condition.name in _BUDGETS
            if is_budget and (reason := condition(self._progress(()))):
                return str(reason)
        return self.exhausted_outside()

    def exhausted_outside(self) -> str | None:
        return None if self._outer is None else self._outer()

    def _progress(self, steps: tuple[Step, ...]) -> Progress:
        return Progress(steps, self._record.usage, self.elapsed(), not self._record.unpriced)
