"""What the application's hooks are given, and how one agent's hooks carry over to another."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

import attrs

from .._core.events import Event
from .._core.internal import internal
from .._core.messages import Message, ToolCall
from .._core.model import ModelClient, ModelRequest, ModelResponse, Sink, Usage
from .._tools.callbacks import MaybeAwaitable
from .._tools.context import Deps, Deps_co, ToolContext

T = TypeVar("T")


@attrs.frozen
class Turn(Generic[Deps_co]):
    """What a per-turn option, a toolset, a guardrail or run middleware is given."""

    run_id: str
    """The run's id."""
    agent_id: str
    """The agent that has the conversation."""
    step_index: int
    """The step's place in the run, from 0."""
    messages: tuple[Message, ...]
    """The whole conversation before this turn's reply. No history strategy has shortened it."""
    state: Any
    """A copy of the run's state."""
    deps: Deps_co
    """The live objects that were given to `run`."""
    last_tool_call: ToolCall | None
    """The latest call that the model made before this turn."""
    conversation: str | None = None
    """The stored conversation that the run is part of."""

    @property
    def number_of_turns(self) -> int:
        """This turn's number, from 1."""
        return self.step_index + 1


@attrs.frozen
class Review:
    """Returned by `human_review` to hold a reply for a person."""

    reason: str = attrs.field(validator=attrs.validators.instance_of(str))
    """Why it is held."""
    payload: Any = None
    """Any JSON that the person should see."""


@attrs.frozen
class ReviewRequest(Generic[Deps_co]):
    """What `human_review` is given."""

    run_id: str
    """The run's id."""
    agent_id: str
    """The agent whose reply this is."""
    step_index: int
    """The step's place in the run, from 0."""
    response: ModelResponse
    """The reply."""
    messages: tuple[Message, ...]
    """The conversation, ending with the reply."""
    state: Any
    """A copy of the run's state."""
    deps: Deps_co
    """The live objects that were given to `run`."""
    parsed_output: Any
    """The typed output, if the reply is a valid answer. Otherwise `None`."""


class HistoryHost(Protocol):
    """The engine's side of a `HistoryView`."""

    def recall(self, key: str) -> Any: ...
    def remember(self, key: str, value: Any) -> None: ...
    def announce(self, how: str, count: int) -> None: ...
    async def generate(
        self, request: ModelRequest, client: ModelClient | None
    ) -> ModelResponse: ...


@attrs.frozen
class HistoryView(Generic[Deps_co]):
    """What a `shape_history` hook is given. The hook returns the messages to send."""

    messages: tuple[Message, ...]
    """The whole conversation, or what a handoff's `filter_history` has left of it."""
    request: ModelRequest
    """The request that would carry it."""
    overflows: int
    """How often the provider has found this step's request too long. Return less each time."""
    agent_id: str
    """The agent that has the conversation."""
    deps: Deps_co
    """The live objects that were given to `run`."""
    input_index: int
    """Where this run's input is in `messages`. What comes before it is earlier history."""
    last_usage: Usage | None
    """What the provider counted for the run's latest reply, if there is one."""
    scratch: dict[Any, Any]
    """A place for the hook's caches. It starts empty in each run and each continuation."""
    _host: HistoryHost = attrs.field(repr=False)
    filtered_by: str | None = None
    """The agent whose handoff filtered `messages`, or `None` if they are not filtered."""

    def recall(self, key: str) -> Any:
        """What was last remembered under `key` in this run or its conversation, else `None`."""
        return self._host.recall(key)

    def remember(self, key: str, value: Any) -> None:
        """Journal a value, so that it need not be worked out again after a pause or a crash.

        Args:
            key: What to `recall` it by.
            value: Any JSON value.

        Raises:
            ValueError: It is not JSON.
        """
        self._host.remember(key, value)

    def announce(self, how: str, count: int) -> None:
        """Send a `HistoryShortenedEvent`.

        Args:
            how: What the hook did, such as `"trimmed"`.
            count: How many messages that affected.
        """
        self._host.announce(how, count)

    async def generate(
        self, request: ModelRequest, client: ModelClient | None = None
    ) -> ModelResponse:
        """Make a request of the hook's own. It is retried, counted and cancelled like the run's.

        Args:
            request: What to ask.
            client: Whom to ask. By default, the run's client.

        Raises:
            ModelError: The request failed.
        """
        return await self._host.generate(request, client)


HistoryHook: TypeAlias = Callable[[HistoryView[Deps]], MaybeAwaitable[Sequence[Message]]]
"""The type of `shape_history`."""

Guardrail: TypeAlias = (
    Callable[[str], MaybeAwaitable[str | None]]
    | Callable[[str, Turn[Deps]], MaybeAwaitable[str | None]]
)
"""Returns `None` to pass a text or other text to rewrite it, or raises `GuardrailError`."""

Approver: TypeAlias = (
    Callable[[ToolCall], MaybeAwaitable[bool]]
    | Callable[[ToolCall, ToolContext[Deps]], MaybeAwaitable[bool]]
)
"""Says whether a call needs a person's approval."""

Reviewer: TypeAlias = Callable[[ReviewRequest[Deps]], MaybeAwaitable[Review | None]]
"""The type of `human_review`."""

Generate = Callable[[ModelRequest, Sink | None], Awaitable[ModelResponse]]
"""The `call_next` of model middleware."""

ModelMiddleware = Callable[[ModelRequest, Sink | None, Generate], Awaitable[ModelResponse]]
"""`fn(request, sink, call_next)`, which wraps each attempt at a request."""

ToolMiddleware: TypeAlias = Callable[
    [Any, ToolContext[Deps], Callable[[Any], Awaitable[Any]]], Awaitable[Any]
]
"""`fn(input, context, call_next)`, which wraps each call."""

RunMiddleware: TypeAlias = Callable[[Turn[Deps], Callable[[], Awaitable[None]]], Awaitable[None]]
"""`fn(turn, call_next)`, which wraps each run or continuation."""

Observer = Callable[[Event], None]
"""A plain function that watches a run's events. It cannot change the run."""

Checks = tuple[Callable[[Any, Any], Any], ...]


@internal
class Hooks:
    """The policies that are in force for one agent: its own, and those that it inherits."""

    input_guardrails: Checks
    parallel_guardrails: Checks
    output_guardrails: Checks
    approvers: Checks
    reviewers: tuple[Reviewer, ...]
    run_middleware: tuple[RunMiddleware, ...]
    model_middleware: tuple[ModelMiddleware, ...]
    tool_middleware: tuple[ToolMiddleware, ...]
    observers: tuple[Observer, ...]
    hide_tool_errors: bool
    record_requests: bool
    pause_timeout: float | None

    def for_sub_agent(self, own: "Hooks") -> "Hooks":
        """A sub-agent talks to no user, so it has only its own guardrails and approvals."""
        timeouts = [each for each in (self.pause_timeout, own.pause_timeout) if each is not None]
        return attrs.evolve(
            own,
            run_middleware=chain(self.run_middleware, own.run_middleware),
            model_middleware=chain(self.model_middleware, own.model_middleware),
            tool_middleware=chain(self.tool_middleware, own.tool_middleware),
            observers=chain(self.observers, own.observers),
            hide_tool_errors=self.hide_tool_errors or own.hide_tool_errors,
            record_requests=self.record_requests and own.record_requests,
            pause_timeout=min(timeouts, default=None),
        )

    def for_handoff(self, own: "Hooks") -> "Hooks":
        """An agent that takes the conversation over is bound by all of these."""
        return attrs.evolve(
            self.for_sub_agent(own),
            input_guardrails=self.input_guardrails + own.input_guardrails,
            parallel_guardrails=self.parallel_guardrails + own.parallel_guardrails,
            output_guardrails=self.output_guardrails + own.output_guardrails,
            approvers=self.approvers + own.approvers,
            reviewers=chain(self.reviewers, own.reviewers),
        )

    def pause_deadline(self, now: float) -> float | None:
        return None if self.pause_timeout is None else now + self.pause_timeout


def chain(outer: Sequence[T], inner: Sequence[T]) -> tuple[T, ...]:
    """`outer` and then `inner`. A function that is in both is used once."""
    return (*outer, *(each for each in inner if each not in outer))
