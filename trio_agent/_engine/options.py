"""An agent's options. Each is declared once, as a field of `Options`.

The declaration gives its type, default, check and documentation, and says whether it can be a
function of the turn. `keywords.py` is generated from these fields, for type checkers.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

import attrs

from .._core.errors import ModelError
from .._core.jsontext import valid_text
from .._schema.compile import compile_output_schema
from .._schema.schema import Schema
from .._tools.callbacks import MaybeAwaitable, check_takes_turn, is_async, with_second
from .._tools.checks import OnError, check_count, check_on_error, check_seconds, check_type
from .._tools.context import Deps, Deps_contra, as_json
from .._tools.definition import Tool
from .handoff import Handoff
from .hooks import (
    Approver,
    Guardrail,
    HistoryHook,
    Hooks,
    ModelMiddleware,
    Observer,
    Reviewer,
    RunMiddleware,
    ToolMiddleware,
    Turn,
)
from .settings import Check, SettingsRecipe
from .stop import StopCondition
from .toolset import Tools, Toolset

T = TypeVar("T")
PerTurn: TypeAlias = T | Callable[[Turn[Deps]], MaybeAwaitable[T]]
"""A value, or a plain or async function that gives one for each turn."""

OutputValidator: TypeAlias = Callable[[Any], Any] | Callable[[Any, Turn[Deps]], Any]
"""The type of `validate_output`."""


@attrs.frozen
class RetryPolicy:
    """How to retry a request that failed for a passing reason."""

    max_retries: int = 2
    """How often to try again, for each model."""
    backoff: float = 0.5
    """The first wait, in seconds. It doubles each time."""
    max_backoff: float = 8
    """The longest wait."""
    jitter: float = 0.25
    """The largest share of a wait that is taken off at random."""
    max_retry_after: float = 120
    """A wait that the provider names replaces ours. If it is longer than this, we give up."""
    retry_on: Callable[[ModelError], bool] | None = None
    """A plain function that says whether to retry an error. By default, `error.retryable`."""

    def __attrs_post_init__(self) -> None:
        check_count("max_retries", self.max_retries, 0)
        for name in ("backoff", "max_backoff", "max_retry_after"):
            check_seconds(name, getattr(self, name), zero=True)
        if not 0 <= self.jitter <= 1:
            raise ValueError(f"jitter must be from 0 to 1, not {self.jitter}")
        check_type("retry_on", self.retry_on, Callable | None, "a function")


@attrs.frozen(kw_only=True)
class Limits:
    """Bounds on what a model or a tool can make a run hold."""

    max_argument_bytes: int = 4 * 2**20
    """The size of one call's arguments."""
    max_argument_depth: int = 100
    """How deeply they may nest."""
    max_calls_per_turn: int = 2000
    """The calls in one reply."""
    max_preliminary_results: int = 1000
    """How many values of one call's progress are kept, on its step and for slow readers."""
    max_progress_bytes: int = 32 * 2**20
    """The size of those values together."""
    max_context_retries: int = 3
    """How many smaller requests are tried once the context window is full."""
    max_nesting: int = 16
    """How deeply durable tools and sub-agents may call one another."""

    def __attrs_post_init__(self) -> None:
        for name, value in attrs.asdict(self).items():
            check_count(name, value, 0 if name == "max_context_retries" else 1)


def _of_type(kind: Any, wanted: str) -> Check:
    def check(name: str, value: Any) -> Any:
        check_type(name, value, kind, wanted)
        return valid_text(value) if isinstance(value, str) else value

    return check


def _list_of(kind: Any, wanted: str) -> Check:
    def check(name: str, values: Any) -> Any:
        values = _frozen(values)
        if isinstance(values, str):
            raise TypeError(f"{name} must be a list, not a string")
        check_type(name, values, tuple | None, "a list")
        each = _of_type(kind, wanted)
        return tuple(each(f"each of {name}", value) for value in values or ())

    return check


def _optional(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


def _json_object(name: str, value: Any) -> Any:
    check_type(name, value, Mapping, "a dict")
    return as_json(value, name)


_TEXT = _of_type(str | None, "a string")
_NAMES = _list_of(str, "a name")
_NUMBER = _of_type(int | float | None, "a number")
_BOOL = _of_type(bool, "a bool")
_FUNCTION = _of_type(Callable | None, "a function")
_FUNCTIONS = _list_of(Callable, "a function")
_TOOLS = _list_of(Tool | Toolset, "made by @tool or define_tool, or a toolset")


def _frozen(value: Any) -> Any:
    """A list as a tuple, which later changes to the caller's list cannot reach."""
    if isinstance(value, Tool) or hasattr(value, "offer"):
        return (value,)
    is_list = isinstance(value, Iterable) and not isinstance(value, str)
    return tuple(value) if is_list and not callable(value) else value


def _functions(value: Any) -> Any:
    return (value,) if callable(value) else tuple(value or ())


def _option(default: Any, check: Check | None = None, converter: Any = None, **kind: bool) -> Any:
    return attrs.field(default=default, converter=converter, metadata={"check": check, **kind})


def _per_turn(default: Any, check: Check, converter: Any = _frozen) -> Any:
    """An option that may be a function of the turn. See `SettingsRecipe` for where it goes."""
    return _option(default, check, converter, per_turn=True)


def _hook_list() -> Any:
    """A list of hooks. Those that are given to one run are added to the agent's."""
    return _option((), _FUNCTIONS, _functions, adds=True)


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Options(Generic[Deps_contra]):
    id: str
    """Names the agent in its runs, its events and its store."""

    tools: PerTurn[Tools[Deps_contra], Deps_contra] = _per_turn((), _TOOLS)
    """The tools and toolsets that the model may use."""
    active_tools: PerTurn[Iterable[str] | None, Deps_contra] = _per_turn(None, _optional(_NAMES))
    """The ids of the tools to offer. By default, all of them."""
    instructions: PerTurn[str | None, Deps_contra] = _per_turn(None, _TEXT)
    """The system prompt."""
    model: PerTurn[str | None, Deps_contra] = _per_turn(None, _TEXT)
    """The model's name. By default, the client's."""
    models: PerTurn[Sequence[str], Deps_contra] = _per_turn((), _NAMES)
    """Models to fall back on, in order."""
    preset: str | None = _option(None, _TEXT)
    """A Phaseo preset, in place of `model`."""
    temperature: PerTurn[float | None, Deps_contra] = _per_turn(None, _NUMBER)
    """The sampling temperature."""
    max_output_tokens: PerTurn[int | None, Deps_contra] = _per_turn(None, _optional(check_count))
    """The most tokens that one reply may have."""
    top_p: PerTurn[float | None, Deps_contra] = _per_turn(None, _NUMBER)
    """The nucleus sampling threshold."""
    tool_choice: PerTurn[str | None, Deps_contra] = _per_turn(None, _TEXT)
    """`"auto"`, `"none"`, `"required"` or a tool's id."""
    reasoning_effort: PerTurn[str | None, Deps_contra] = _per_turn(None, _TEXT)
    """How much the model should reason, such as `"low"` or `"high"`."""
    parallel_tool_calls: PerTurn[bool | None, Deps_contra] = _per_turn(None, _optional(_BOOL))
    """Whether one reply may make several calls."""
    stop: PerTurn[Sequence[str], Deps_contra] = _per_turn((), _list_of(str, "a string"))
    """Texts that end a reply when the model writes one."""
    seed: PerTurn[int | None, Deps_contra] = _per_turn(None, _of_type(int | None, "an integer"))
    """A seed, for providers that can sample repeatably."""
    extra_body: PerTurn[Mapping[str, Any] | None, Deps_contra] = _per_turn(
        None, _optional(_json_object), None
    )
    """JSON that is laid over each request's body, after the client's. It is never stored."""

    tool_concurrency: int = _option(1, check_count)
    """How many calls of one turn run at once."""
    on_tool_error: OnError = _option("fail-run", check_on_error)
    """What becomes of a tool's exception: `"fail-run"` or `"return-to-model"`."""
    hide_tool_errors: bool = _option(False, _BOOL)
    """With `True`, the model is told only the type of a tool's exception. The rest is logged."""
    repair_arguments: bool = _option(False, _BOOL)
    """With `True`, arguments that have only one reading are corrected, such as `"5"` for 5."""
    eager_tools: bool = _option(False, _BOOL)
    """With `True`, a `read_only` call starts while the rest of its reply is still arriving."""

    max_repairs: int = _option(2, functools.partial(check_count, least=0))
    """How many turns in a row the model may spend on correcting its mistakes."""
    max_steps: int = _option(12, check_count)
    """The most requests in one run or continuation."""
    stop_when: StopCondition | Sequence[StopCondition] = _option((), _FUNCTIONS, _functions)
    """Conditions that are checked after each step."""
    model_retry: RetryPolicy = _option(RetryPolicy(), _of_type(RetryPolicy, "a RetryPolicy"))
    """How failed requests are retried."""
    limits: Limits = _option(Limits(), _of_type(Limits, "a Limits"))
    """Bounds on arguments, progress and nesting."""

    parse_output: Callable[[str], Any] | None = _option(None, _FUNCTION)
    """Turns the final text into a value."""
    output_schema: Any = _option(None)
    """A type, a JSON Schema or a validator for the answer."""
    validate_output: OutputValidator[Deps_contra] | None = _option(None, _FUNCTION)
    """`fn(value)` or `fn(value, turn)`, which checks the typed answer and returns the one to use.
    A `ValueError` or a `ToolError` goes to the model, which tries again."""

    require_approval: bool | Approver[Deps_contra] | None = _option(
        False, _of_type(Callable | bool | None, "a bool or a function")
    )
    """Whether a call waits for a person's approval."""
    human_review: Reviewer[Deps_contra] | None = _option(None, _FUNCTION)
    """Looks at each reply, and may hold it for a person."""
    pause_timeout: float | None = _option(None, _optional(check_seconds))
    """Seconds after which whatever still waits for a person is rejected as expired."""

    handoffs: "Handoffs[Deps_contra] | Callable[[], Handoffs[Deps_contra]]" = _option(
        (), converter=_frozen
    )
    """The agents that the model may hand the conversation to. A function can name later ones."""

    input_guardrails: Sequence[Guardrail[Deps_contra]] = _hook_list()
    """Check and rewrite a user's message before it is saved or sent."""
    parallel_guardrails: Sequence[Guardrail[Deps_contra]] = _hook_list()
    """Check a run's input while its first request is already under way."""
    output_guardrails: Sequence[Guardrail[Deps_contra]] = _hook_list()
    """Check and rewrite the text of each reply before it is saved or streamed."""
    run_middleware: Sequence[RunMiddleware[Deps_contra]] = _hook_list()
    """Wraps each run or continuation."""
    model_middleware: Sequence[ModelMiddleware] = _hook_list()
    """Wraps each attempt at a request."""
    tool_middleware: Sequence[ToolMiddleware[Deps_contra]] = _hook_list()
    """Wraps each call."""
    observers: Sequence[Observer] = _hook_list()
    """Plain functions that get each event as it happens, those of sub-agents included. What one
    raises is logged, and does not affect the run."""
    shape_history: HistoryHook[Deps_contra] | None = _option(None, _FUNCTION)
    """Decides which messages each request carries."""
    record_requests: bool = _option(True, _BOOL)
    """With `False`, `step.request` is not kept."""

    compiled: "CompiledAgent" = attrs.field(init=False)
    """For the library's own use."""

    def __attrs_post_init__(self) -> None:
        check_type("an agent's id", self.id, str, "a string")
        if not self.id or not self.id.isprintable():
            raise ValueError(f"an agent's id must be printable text, not {self.id!r}")
        if self.preset is not None and self.model is not None:
            raise ValueError("give model or preset, not both: a preset chooses the model")
        for name, field in OPTIONS.items():
            value, check = getattr(self, name), field.metadata["check"]
            if field.metadata.get("per_turn") and callable(value):
                check_takes_turn(name, value)
            elif check is not None and value is not field.default:
                check(name, value)
        object.__setattr__(self, "compiled", CompiledAgent(self))

    def __repr__(self) -> str:
        return f"<Agent {self.id}>"


Handoffs: TypeAlias = Sequence[Options[Deps] | Handoff[Deps]]

OPTIONS = {field.name: field for field in attrs.fields(Options) if "check" in field.metadata}
_PER_TURN = {name: f.metadata["check"] for name, f in OPTIONS.items() if "per_turn" in f.metadata}


class CompiledAgent:
    """An agent's options in the form that the engine uses."""

    def __init__(self, agent: Options) -> None:
        self.hooks = _compile_hooks(agent)
        self.stop_when: Sequence[StopCondition] = _functions(agent.stop_when)
        self.output: Schema | None = None
        if agent.output_schema is not None:
            self.output = compile_output_schema(agent.output_schema)
        self.validate_output = None
        if agent.validate_output is not None:
            self.validate_output = with_second(agent.validate_output, "validate_output", "turn")
        self._per_turn = {name: getattr(agent, name) for name in _PER_TURN}
        if agent.preset is not None:
            self._per_turn["model"] = "@" + agent.preset.strip().lstrip("@")
        self._handoffs = agent.handoffs
        if not callable(agent.handoffs):  # a function may name agents that do not exist yet
            _ = self.recipe

    @functools.cached_property
    def handoffs(self) -> tuple[Handoff, ...]:
        given = self._handoffs() if callable(self._handoffs) else self._handoffs
        handoffs = tuple(each if isinstance(each, Handoff) else Handoff(each) for each in given)
        for handoff in handoffs:
            check_type("each of handoffs", handoff.agent, Options, "an Agent")
        return handoffs

    @functools.cached_property
    def recipe(self) -> SettingsRecipe:
        wanted = None if self.output is None else self.output.json_schema
        if wanted in ({}, {"type": "string"}):  # any text is that, so there is nothing to ask for
            wanted = None
        return SettingsRecipe(self._per_turn, _PER_TURN, self.handoffs, wanted)


def _compile_hooks(agent: Options) -> Hooks:
    def guardrails(name: str) -> tuple[Callable[[Any, Any], Any], ...]:
        return tuple(with_second(each, name, "turn") for each in getattr(agent, name))

    if any(map(is_async, agent.observers)):
        raise TypeError("observers must be plain functions: pass an async one as on_event=")
    approvers: tuple[Callable[[Any, Any], Any], ...] = ()
    if callable(agent.require_approval):
        approvers = (with_second(agent.require_approval, "require_approval"),)
    elif agent.require_approval:
        approvers = (lambda _call, _context: True,)
    return Hooks(
        input_guardrails=guardrails("input_guardrails"),
        parallel_guardrails=guardrails("parallel_guardrails"),
        output_guardrails=guardrails("output_guardrails"),
        approvers=approvers,
        reviewers=() if agent.human_review is None else (agent.human_review,),
        run_middleware=tuple(agent.run_middleware),
        model_middleware=tuple(agent.model_middleware),
        tool_middleware=tuple(agent.tool_middleware),
        observers=tuple(agent.observers),
        hide_tool_errors=agent.hide_tool_errors,
        record_requests=agent.record_requests,
        pause_timeout=agent.pause_timeout,
    )


def find_agent(first: Options, agent_id: str) -> Options:
    """`first`, or the agent of that id which its handoffs lead to. Raises `ValueError`."""
    reachable = [first]
    for agent in reachable:
        if agent.id == agent_id:
            return agent
        reachable += [each.agent for each in agent.compiled.handoffs if each.agent not in reachable]
    raise ValueError(f"the run was handed to {agent_id!r}, which {first.id!r} no longer reaches")
