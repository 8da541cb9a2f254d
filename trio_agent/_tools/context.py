"""`ToolContext`: what a tool can see of its run, and do to it."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Generic, Protocol

import trio
from typing_extensions import TypeVar, TypeVarTuple, Unpack

from .._core.errors import SchemaValidationError
from .._core.messages import ToolCall
from .._core.sources import Sources
from .._schema.schema import Invalid
from .._schema.values import to_json
from .process import open_process
from .signal import CancelSignal

if TYPE_CHECKING:
    from .definition import Tool

Deps_co = TypeVar("Deps_co", covariant=True, default=Any)
Args = TypeVarTuple("Args")


class Host(Protocol):
    """The run, as its tools see it. `state` is JSON, and is replaced but never mutated."""

    run_id: str
    agent_id: str
    deps: Any
    state: Any
    sources: Sources

    @property
    def max_preliminary_results(self) -> int: ...
    @property
    def hide_tool_errors(self) -> bool: ...


def as_json(value: object, what: str) -> Any:
    """A JSON copy of the application's `value`. Raises `ValueError`."""
    try:
        return to_json(value)
    except Invalid as problem:
        raise ValueError(f"{what} must be JSON: {problem}") from None


class ToolContext(Generic[Deps_co]):
    """One call's view of its run. Annotate it as `ToolContext[MyDeps]` to type `deps`.

    Its plain methods work from the tool's task, its child tasks and its threads. Once the call
    has ended or been abandoned, progress and changes of state are ignored.
    """

    __slots__ = (
        "_closed", "_deferred", "_host", "_progress", "_progress_count", "_publish", "_refusal",
        "_tool", "agent_id", "deps", "run_id", "signal", "step_index", "tool_call",
    )  # fmt: skip

    def __init__(self, host: Host, tool: "Tool", tool_call: ToolCall, step_index: int) -> None:
        self.run_id: str = host.run_id
        self.agent_id: str = host.agent_id
        self.step_index: int = step_index
        self.tool_call: ToolCall = tool_call
        self.deps: Deps_co = host.deps
        self.signal: CancelSignal = CancelSignal()
        self._host = host
        self._tool = tool
        self._closed = False
        self._progress: deque[tuple[float, Any]] | None = None
        self._progress_count = 0
        self._publish: Callable[[Any], None] | None = None
        self._refusal: SchemaValidationError | None = None
        self._deferred: list[tuple[Callable[..., object], tuple[Any, ...]]] | None = None

    def __repr__(self) -> str:
        return f"<ToolContext of call {self.tool_call.id} to {self.tool_call.name}>"

    @property
    def idempotency_key(self) -> str:
        """Unique to this call of this run, and the same if the call is run again."""
        return f"{self.run_id}:{self.tool_call.id}"

    @property
    def state(self) -> Any:
        """A copy of the run's state. Change it with `update_state` or `set_state`."""
        return to_json(self._host.state)

    def set_state(self, value: Any) -> None:
        """Replace the run's state. Raises `ValueError` if `value` is not JSON."""
        state = as_json(value, "state")
        self._atomically(lambda: setattr(self._host, "state", state))

    def update_state(self, fn: Callable[[Any], Any]) -> None:
        """Replace the state with `fn(state)` at once, so that parallel calls lose nothing.

        `fn` is a plain function. It may instead change its argument and return `None`.
        """

        def update() -> None:
            state = self.state
            returned = fn(state)
            self._host.state = as_json(state if returned is None else returned, "state")

        self._atomically(update)

    def emit_progress(self, value: Any) -> None:
        """Publish a preliminary result, without waiting for anyone to read it.

        Raises `SchemaValidationError` if it is not JSON or fails the tool's `event_schema`.
        """
        if self._closed:
            return
        try:
            value = self._tool._check_progress(value)
        except Invalid as problem:
            self._refusal = self._tool._refusal("tool_event", self.tool_call.id, problem)
            raise self._refusal from problem.__cause__
        if self.signal._live:
            self.signal._on_loop(self._keep_progress, value)

    @trio.lowlevel.enable_ki_protection
    def defer(self, fn: Callable[[Unpack[Args]], object], *args: Unpack[Args]) -> None:  # noqa: UP044
        """Call `fn(*args)`, plain or async, when the call ends, however it ends.

        The last one deferred runs first. Each is shielded from cancellation for the tool's
        `cleanup_timeout`. If one raises, the rest still run and the call fails.
        """
        if not callable(fn):
            raise TypeError(f"defer takes a function and its arguments, not {type(fn).__name__}")
        if self._deferred is None:
            raise RuntimeError("defer works only while the tool is running")
        self._deferred.append((fn, args))

    def open_process(
        self, command: str | os.PathLike[str] | Sequence[str | os.PathLike[str]], **options: Any
    ) -> AbstractAsyncContextManager[trio.Process]:
        """Run a program for the length of an `async with` block, like `trio_agent.open_process`.

        However the block ends, cancellation included, the program and all that it started are
        terminated, and killed after the tool's `cleanup_timeout`.

        Args:
            command: The program and its arguments, or one string with `shell=True`.
            **options: As for `trio_agent.open_process`. The program inherits only a few harmless
                environment variables, and those named in `pass_env`.

        Raises:
            OSError: The program cannot be started.
        """
        options.setdefault("cleanup_timeout", self._tool.cleanup_timeout)
        return open_process(command, **options)

    def _keep_progress(self, value: Any) -> None:
        if self._closed:
            return
        if self._progress is None:
            self._progress = deque(maxlen=self._host.max_preliminary_results)
        self._progress.append((self._host.sources.now(), value))
        self._progress_count += 1
        if self._publish is not None:
            self._publish(value)

    def _atomically(self, change: Callable[[], None]) -> None:
        def unless_closed() -> None:
            if not self._closed:
                change()

        if self._closed or not self.signal._live or self.signal._on_trio_thread():
            unless_closed()
        else:
            trio.from_thread.run_sync(unless_closed, trio_token=self.signal._token)
