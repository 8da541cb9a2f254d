"""`ToolContext`: what a tool can see of its run, and do to it."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, Protocol

import trio
from typing_extensions import TypeVar, TypeVarTuple, Unpack

from .._core.attachments import Attachment
from .._core.messages import ToolCall
from .._core.run import Output_co, Run
from .._core.steps import ToolResult
from .._schema.schema import Invalid
from .._schema.values import to_json
from .process import open_process
from .signal import CancelSignal

Deps_co = TypeVar("Deps_co", covariant=True, default=Any)
# The bound makes pyright treat `deps` as `Any`, and not `object`, where nothing says what it is.
Deps = TypeVar("Deps", bound=Any, default=Any)
Deps_contra = TypeVar("Deps_contra", contravariant=True, default=Any)
Output = TypeVar("Output")
Args = TypeVarTuple("Args")


class AnyTool(Protocol[Deps_contra]):
    """A `Tool`, described here by its shape because a `Tool` refers to `ToolContext`."""

    @property
    def id(self) -> str: ...
    @property
    def durable(self) -> bool: ...
    @property
    def undo(self) -> "Callable[[Any, Any, ToolContext[Deps_contra]], Any] | None": ...


class AnyAgent(Protocol[Output_co, Deps_contra]):
    """An `Agent`, likewise."""

    @property
    def tool_middleware(
        self,
    ) -> "Sequence[Callable[[Any, ToolContext[Deps_contra], Any], Any]]": ...
    async def restore(self, run: Run[Any]) -> Run[Output_co]: ...


class NestedCalls(Protocol):
    """The engine's side of a durable tool's own calls."""

    async def call(self, tool: Any, input: Any, key: str | None) -> Any: ...
    async def run(self, agent: Any, input: object, key: str | None) -> Any: ...
    async def sleep(self, seconds: float) -> None: ...
    def attachments_of(self, key: str) -> tuple[Attachment, ...]: ...
    def calls_made(self) -> tuple[ToolCall, ...]: ...
    async def wait_for(self, name: str, seconds: float | None) -> Any: ...


class Host(Protocol):
    """The engine's side of a context."""

    @property
    def run_id(self) -> str: ...
    @property
    def agent_id(self) -> str: ...
    @property
    def step_index(self) -> int: ...
    @property
    def tool_call(self) -> ToolCall: ...
    @property
    def deps(self) -> Any: ...
    @property
    def signal(self) -> CancelSignal: ...
    @property
    def idempotency_key(self) -> str: ...
    @property
    def state(self) -> Any: ...
    @property
    def cleanup_timeout(self) -> float: ...
    def earlier_results(self) -> Iterator[ToolResult]: ...
    def change_state(self, fn: Callable[[], Any]) -> None: ...
    def emit_progress(self, value: Any) -> None: ...
    def defer(self, fn: Callable[..., object], args: tuple[Any, ...]) -> None: ...
    def nested_calls(self, method: str) -> NestedCalls: ...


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

    __slots__ = ("_host",)

    def __init__(self, host: Host) -> None:
        self._host = host

    def __repr__(self) -> str:
        return f"<ToolContext of call {self.tool_call.id} to {self.tool_call.name}>"

    @property
    def run_id(self) -> str:
        """The run's id."""
        return self._host.run_id

    @property
    def agent_id(self) -> str:
        """The agent whose model made the call."""
        return self._host.agent_id

    @property
    def step_index(self) -> int:
        """The step that the call belongs to, from 0."""
        return self._host.step_index

    @property
    def tool_call(self) -> ToolCall:
        """The call. One that a durable tool made has an id like `outer/key`."""
        return self._host.tool_call

    @property
    def deps(self) -> Deps_co:
        """The live objects that were given to `run`. They are never stored."""
        deps: Deps_co = self._host.deps
        return deps

    @property
    def signal(self) -> CancelSignal:
        """Says whether the call has been cancelled, and why."""
        return self._host.signal

    @property
    def idempotency_key(self) -> str:
        """Unique to this call of this run, and the same if the call is run again."""
        return self._host.idempotency_key

    @property
    def state(self) -> Any:
        """A copy of the run's state. Change it with `update_state` or `set_state`."""
        return to_json(self._host.state)

    def earlier_results(self) -> Iterator[ToolResult]:
        """The results of this run's calls that have completed so far, the latest first.

        Calls of the same reply and calls inside durable tools are included; a sub-agent's are not.
        They come from the journal, so they are the same after a restart.
        """
        return self._host.earlier_results()

    def set_state(self, value: Any) -> None:
        """Replace the run's state.

        Args:
            value: The new state.

        Raises:
            ValueError: It is not JSON.
        """
        state = as_json(value, "state")
        self._host.change_state(lambda: state)

    def update_state(self, fn: Callable[[Any], Any]) -> None:
        """Change the run's state in one step, so that parallel calls lose nothing.

        Args:
            fn: A plain function that is given a copy of the state. It returns the new state, or
                changes its argument and returns `None`.

        Raises:
            ValueError: The new state is not JSON.
        """

        def updated() -> Any:
            state = self.state
            returned = fn(state)
            return as_json(state if returned is None else returned, "state")

        self._host.change_state(updated)

    def emit_progress(self, value: Any) -> None:
        """Publish a preliminary result, without waiting for anyone to read it.

        Args:
            value: The progress.

        Raises:
            SchemaValidationError: It is not JSON, or fails the tool's `event_schema`.
        """
        self._host.emit_progress(value)

    @trio.lowlevel.enable_ki_protection
    def defer(self, fn: Callable[[Unpack[Args]], object], *args: Unpack[Args]) -> None:  # noqa: UP044
        """Call `fn(*args)` when the call ends, however it ends.

        The last function deferred runs first. Each is shielded from cancellation for the tool's
        `cleanup_timeout`. If one raises, the rest still run and the call fails.

        Args:
            fn: A plain or async function.
            *args: Its arguments.

        Raises:
            RuntimeError: The tool is not running.
        """
        if not callable(fn):
            raise TypeError(f"defer takes a function and its arguments, not {type(fn).__name__}")
        self._host.defer(fn, args)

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
        options.setdefault("cleanup_timeout", self._host.cleanup_timeout)
        return open_process(command, **options)

    async def call(
        self, tool: AnyTool[Deps_co], input: Mapping[str, Any] | None = None, key: str | None = None
    ) -> Any:
        """In a `durable=True` tool, call another tool as the model would.

        The call is validated, timed, approved, wrapped in middleware and journalled. If it has
        to wait for a person, the run pauses. When the durable tool is entered again, a call that
        has ended gives the same result or error without running. Cancelling this cancels the call.

        Args:
            tool: The tool. The agent need not have it.
            input: Its arguments.
            key: Tells this call from the tool's others. By default it is the tool's id and a
                count, so calls of one tool from parallel tasks need keys of their own.

        Returns:
            The result, as JSON values.

        Raises:
            ToolError: The tool raised one, or a person rejected the call.
            ToolFailedError: The tool raised anything else.
            ToolTimeoutError: It ran past its timeout.
            SchemaValidationError: The input or the result is invalid.
            RuntimeError: This tool is not durable, or the calls nest too deeply.
        """
        return await self._host.nested_calls("call").call(tool, input, key)

    async def run(
        self, agent: AnyAgent[Output, Deps_co], input: object, key: str | None = None
    ) -> Output:
        """In a `durable=True` tool, run a sub-agent as one call. In other ways it is like `call`.

        Args:
            agent: The agent. It uses this run's client and `deps`.
            input: Anything that `agent.run` takes.
            key: As for `call`.

        Returns:
            The agent's typed output.

        Raises:
            ToolError: The agent stopped without an answer.
            ToolFailedError: Its run failed.
        """
        output: Output = await self._host.nested_calls("run").run(agent, input, key)
        return output

    def attachments_of(self, key: str) -> tuple[Attachment, ...]:
        """In a `durable=True` tool, the images and files in the result of one of its calls.

        Args:
            key: The call's key. A call that has no result has no attachments.

        Raises:
            RuntimeError: This tool is not durable.
        """
        return self._host.nested_calls("attachments_of").attachments_of(key)

    def calls_made(self) -> tuple[ToolCall, ...]:
        """In a `durable=True` tool, the calls that it has asked for, also before a pause or crash.

        Each one's `id` is its key. If a person edited a call, it has the edited arguments.

        Raises:
            RuntimeError: This tool is not durable.
        """
        return self._host.nested_calls("calls_made").calls_made()

    async def sleep(self, seconds: float) -> None:
        """In a `durable=True` tool, pause the run for a while. A paused run holds no task.

        Args:
            seconds: How long. The deadline stands as it was first saved.

        Raises:
            RuntimeError: This tool is not durable.
        """
        await self._host.nested_calls("sleep").sleep(seconds)

    async def wait_for(self, name: str, timeout: float | None = None) -> Any:  # noqa: ASYNC109
        """In a `durable=True` tool, pause the run until `store.deliver(run_id, name, value)`.

        A continuation's `tool_outputs` can give the value too, under `name` or the pending id.

        Args:
            name: Names the delivery. Each name serves one wait of a run.
            timeout: The most seconds to wait. The deadline stands as it was first saved.

        Returns:
            The value, as JSON values.

        Raises:
            trio.TooSlowError: Nothing was delivered before the deadline.
            ToolError: A person rejected the wait.
            ValueError: The run has waited for this name before.
            RuntimeError: This tool is not durable.
        """
        return await self._host.nested_calls("wait_for").wait_for(name, timeout)
