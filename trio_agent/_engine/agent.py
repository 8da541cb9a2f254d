"""`Agent`: the public face of the engine."""

import contextlib
import functools
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, TypeVar, Unpack, overload

import attrs
import trio
from msgspec import UNSET
from typing_extensions import TypeForm

from .._core.copies import copy_json
from .._core.errors import ToolError
from .._core.messages import Message
from .._core.model import ModelClient
from .._core.run import Output_co, Run, snapshot_of, with_output
from .._core.sources import current_sources
from .._core.store import Store, check_name, use_store
from .._schema.schema import Invalid
from .._tools.callbacks import show_options
from .._tools.checks import check_options, check_type
from .._tools.context import Deps, Deps_contra
from .._tools.definition import SubAgentOptions, Tool, new_tool, tool_id
from .answer import invalid_answer, parse_output
from .control import OnCancel
from .fork import fork
from .keywords import AgentOptions, CommonOptions
from .listener import OnEvent
from .options import OPTIONS, Options, find_agent
from .overrides import saved_options
from .start import begin, resume
from .stream import Stream, open_stream
from .teams import PARAMETERS, SubAgent

T = TypeVar("T")

_OUTPUT_OPTIONS = ("parse_output", "output_schema", "validate_output")


class _EveryRunOptions(AgentOptions[Deps], total=False):
    deps: Deps
    """Live objects for tools and callbacks. They are never stored."""
    store: Store | None
    """Where the run is saved."""
    on_event: OnEvent | None
    """A plain or async function that gets each event."""
    on_cancel: OnCancel
    """What a cancellation of the code around the run means. The default is `"end"`."""
    stop_between_steps: str | None
    """For a scheduler that runs one step at a time: stop with this reason where the run would ask
    the model again. Steps that correct a mistake stay together. This is not saved."""
    steps_used: int
    """For such a scheduler: the requests that already count towards `max_steps`."""


class RunOptions(_EveryRunOptions[Deps], total=False):
    """The keyword arguments of `run` and `stream`. Any option of `Agent` can be given too."""

    state: Any
    """JSON that tools can read and change. It is saved with the run."""
    history: Iterable[Message]
    """An earlier `run.messages`."""
    run_id: str | None
    """The run's id. By default it is random."""
    metadata: Mapping[str, Any] | None
    """JSON that is saved with the run, and that `store.list` can filter by."""
    conversation: str | None
    """The stored conversation to continue, in place of `history`."""
    keep_state: bool
    """Start from the state that the conversation's last run left, if there is one."""
    keep_agent: bool
    """Start with the agent that the conversation was last handed to."""


class ContinueOptions(_EveryRunOptions[Deps], total=False):
    """The keyword arguments of `continue_run` and `continue_stream`."""

    approvals: Iterable[str] | None
    """The ids of calls to approve, and of held replies to accept."""
    rejections: Mapping[str, str | None] | Iterable[str] | None
    """The ids of calls or held replies to reject, each with a reason for the model if you like."""
    edits: Mapping[str, Any] | None
    """New arguments for calls that wait for approval. An edited call is approved."""
    tool_outputs: Mapping[str, Any] | None
    """The results of calls that the application did itself."""
    reruns: Iterable[str] | None
    """The ids of interrupted calls to run again."""
    human_input: object
    """A user's message. It refuses held replies, and skips calls that are only queued."""
    state: Any
    """JSON that replaces the run's state, such as what a person edited during the pause."""
    by: str | None
    """Who decided."""


class Agent(Options[Deps_contra], Generic[Output_co, Deps_contra]):
    """Instructions, tools and limits. Make one with `create_agent`.

    It is frozen, and safe to share between concurrent runs. Its options can be read as
    attributes, and `attrs.evolve` gives a changed copy. An option whose type is `PerTurn` takes
    a value, or a function of the `Turn` that returns one.

    Its type is `Agent[Output, Deps]`. With `Agent[Output]`, `deps` is not checked.
    """

    __slots__ = ()

    @trio.lowlevel.enable_ki_protection
    async def run(
        self,
        input: object = None,
        *,
        client: ModelClient,
        **options: Unpack[RunOptions[Deps_contra]],
    ) -> Run[Output_co]:
        """Run until there is an answer, a pause or a stop.

        If this is cancelled, the tools are cleaned up, the run is saved and its last event is
        sent. Then `trio.Cancelled` goes on.

        Args:
            input: Text, an `Image`, a `File`, a list of those, or any JSON value. Leave it out to
                answer the last message of `history`.
            client: The model.
            **options: See `RunOptions`. An option of the agent that is given here holds for this
                run and its continuations.

        Raises:
            AgentError: The run failed. The error's `run` can be continued.
            RunConflictError: The run's id exists, or its conversation is busy.
        """
        return await (await begin(self, input, {"client": client, **options})).run()

    def run_sync(
        self,
        input: object = None,
        *,
        client: ModelClient | AbstractAsyncContextManager[ModelClient],
        **options: Unpack[RunOptions[Deps_contra]],
    ) -> Run[Output_co]:
        """`run`, for a script that has no event loop. Ctrl-C cancels the run.

        Args:
            input: As for `run`.
            client: A client, or what `open_client(...)` returns, which is opened and closed here.
            **options: As for `run`.

        Raises:
            AgentError: The run failed.
            RuntimeError: This thread is running Trio already.
        """
        if trio.lowlevel.in_trio_run():
            raise RuntimeError("run_sync is for plain code: under Trio, use `await agent.run(...)`")

        async def main() -> Run[Output_co]:
            must_open = hasattr(client, "__aenter__") and not hasattr(client, "generate")
            opening: Any = client if must_open else contextlib.nullcontext(client)
            async with opening as opened:
                return await self.run(input, client=opened, **options)

        return trio.run(main)

    @trio.lowlevel.enable_ki_protection
    async def continue_run(
        self,
        run: Run[Any] | str,
        /,
        *,
        client: ModelClient,
        **options: Unpack[ContinueOptions[Deps_contra]],
    ) -> Run[Output_co]:
        """Continue a run that paused, stopped, failed, was cancelled, or whose process died.

        What you leave undecided stays pending. A `waiting` run that is not due is given back as
        it is. Once it is under way, this behaves as `run` does.

        Args:
            run: The run, or with `store=` its id.
            client: The model.
            **options: See `ContinueOptions`.

        Raises:
            ValueError: A decision is wrong, or an option that the run was started with is
                missing. Nothing has changed.
            GuardrailError: `human_input` was refused. Nothing has changed.
            RunConflictError: The run has completed, or someone else continued it first.
            AgentError: The run failed.
        """
        return await (await resume(self, run, {"client": client, **options})).run()

    def stream(
        self,
        input: object = None,
        *,
        client: ModelClient,
        **options: Unpack[RunOptions[Deps_contra]],
    ) -> AbstractAsyncContextManager[Stream[Output_co]]:
        """Like `run`, for use with `async with`: the run goes on beside the block.

        Leaving the block early cancels the run, and waits for its cleanup. A failure never
        cancels the block. The reader that meets it raises it, or else the block does as it ends.

        Args:
            input: As for `run`.
            client: The model.
            **options: As for `run`.
        """
        return open_stream(functools.partial(begin, self, input, {"client": client, **options}))

    def continue_stream(
        self,
        run: Run[Any] | str,
        /,
        *,
        client: ModelClient,
        **options: Unpack[ContinueOptions[Deps_contra]],
    ) -> AbstractAsyncContextManager[Stream[Output_co]]:
        """`continue_run` as a stream. A wrong decision is raised on entering the block.

        Args:
            run: The run, or with `store=` its id.
            client: The model.
            **options: As for `continue_run`.
        """
        return open_stream(functools.partial(resume, self, run, {"client": client, **options}))

    async def fork(
        self,
        run: Run[Any],
        *,
        step: int | None = None,
        store: Store | None = None,
        run_id: str | None = None,
    ) -> Run[Output_co]:
        """Make a new run from the start of another. `continue_run` takes it on.

        It has the state as it was then. It inherits no approvals, deliveries, undos or
        idempotency keys, and is part of no conversation. If this is cancelled, the fork is saved
        either whole or not at all.

        Args:
            run: The run to copy, which does not change.
            step: How many of its steps to keep. By default, all of them.
            store: Where to save the new run.
            run_id: Its id. By default it is random.

        Raises:
            ValueError: The run is another agent's, or has fewer steps.
            RunConflictError: The store has a run of that id.
        """
        await trio.lowlevel.checkpoint()
        self._check_is_own(run)
        run_id = f"run_{current_sources().new_id()}" if run_id is None else run_id
        return await fork(run, step, check_name("run_id", run_id), store)

    async def load(self, run_id: str, *, store: Store) -> Run[Output_co] | None:
        """Load a stored run, with its output typed again. Cancelling this changes nothing.

        Args:
            run_id: The run's id.
            store: The store that has it.

        Returns:
            The run, or `None` if there is no such run.

        Raises:
            ValueError: The run is another agent's.
            StoreError: The store failed.
        """
        run = await use_store(store, store.load, run_id)
        return None if run is None else await self.restore(run)

    async def restore(self, run: Run[Any]) -> Run[Output_co]:
        """Type a run's output again. Cancelling this changes nothing.

        Args:
            run: From `Run.from_json` or `store.load`.

        Raises:
            ValueError: The run is another agent's.
            SchemaValidationError: Its answer no longer fits the agent's schema.
        """
        await trio.lowlevel.checkpoint()
        self._check_is_own(run)
        snapshot = snapshot_of(run)
        start, ended = snapshot.record.latest_start, snapshot.record.ended
        if ended is None or not ended.answered or set(start.overrides) & set(_OUTPUT_OPTIONS):
            return run  # the last is a run with a type of its own, which this agent cannot know
        saved = {name: v for name, v in saved_options(start).items() if name in _OUTPUT_OPTIONS}
        first = attrs.evolve(self, **saved) if saved else self
        agent = find_agent(first, snapshot.record.steps[-1].agent_id)
        if agent.validate_output is not None and ended.output is not UNSET:
            # It may have changed the value, and cannot be asked again without the run's `deps`.
            output = copy_json(ended.output)
            with contextlib.suppress(Invalid):
                output = agent.compiled.output.validate(output) if agent.compiled.output else output
        elif agent.parse_output is not None or agent.compiled.output is not None:
            try:
                output = await parse_output(agent, run.text)
            except (ValueError, ToolError) as error:
                raise invalid_answer(error) from error
        else:
            return run
        return with_output(run, output)

    @overload
    def as_tool(
        self,
        *,
        id: str | None = None,
        description: str = "",
        client: ModelClient | None = None,
        deps: None = None,
        **options: Unpack[SubAgentOptions],
    ) -> Tool[Deps_contra]: ...
    @overload
    def as_tool(
        self,
        *,
        id: str | None = None,
        description: str = "",
        client: ModelClient | None = None,
        deps: Deps_contra,
        **options: Unpack[SubAgentOptions],
    ) -> Tool: ...
    def as_tool(
        self,
        *,
        id: str | None = None,
        description: str = "",
        client: ModelClient | None = None,
        deps: Any = None,
        **options: Unpack[SubAgentOptions],
    ) -> Tool:
        """A durable tool that runs this agent on `{"input": "..."}`, and gives its output.

        Cancellation, deadlines and budgets flow down to it. Progress, usage and pauses flow up.

        Args:
            id: The tool's id. By default the agent's, with `_` for what a tool's id cannot have.
            description: Tells the model what the agent is for.
            client: The sub-agent's model. By default, its parent's.
            deps: The sub-agent's `deps`. By default, its parent's.
            **options: Other fields of `Tool`, such as `timeout` and `require_approval`.
        """
        return new_tool(
            id=tool_id(self.id) if id is None else id,
            description=description,
            parameters=PARAMETERS,
            execute=SubAgent(self, client, deps),
            durable=True,
            **options,
        )

    def _check_is_own(self, run: Run[Any]) -> None:
        check_type("run", run, Run, "a Run")
        if run.agent_id != self.id:
            raise ValueError(f"run {run.id} belongs to agent {run.agent_id!r}, not {self.id!r}")


@overload
def create_agent(
    *,
    id: str,
    output_schema: None = None,
    parse_output: None = None,
    deps_type: TypeForm[Deps] = ...,
    **options: Unpack[CommonOptions[Deps]],
) -> Agent[str, Deps]: ...
@overload
def create_agent(
    *,
    id: str,
    output_schema: type[T],
    parse_output: Callable[[str], Any] | None = None,
    deps_type: TypeForm[Deps] = ...,
    **options: Unpack[CommonOptions[Deps]],
) -> Agent[T, Deps]: ...
@overload
def create_agent(
    *,
    id: str,
    parse_output: Callable[[str], Awaitable[T]],
    output_schema: None = None,
    deps_type: TypeForm[Deps] = ...,
    **options: Unpack[CommonOptions[Deps]],
) -> Agent[T, Deps]: ...
@overload
def create_agent(
    *,
    id: str,
    parse_output: Callable[[str], T],
    output_schema: None = None,
    deps_type: TypeForm[Deps] = ...,
    **options: Unpack[CommonOptions[Deps]],
) -> Agent[T, Deps]: ...
@overload
def create_agent(
    *,
    id: str,
    output_schema: TypeForm[T],
    parse_output: Callable[[str], Any] | None = None,
    deps_type: TypeForm[Deps] = ...,
    **options: Unpack[CommonOptions[Deps]],
) -> Agent[T, Deps]: ...
@overload
def create_agent(
    *, id: str, deps_type: TypeForm[Deps] = ..., **options: Unpack[AgentOptions[Deps]]
) -> Agent[Any, Deps]: ...
def create_agent(*, id: str, deps_type: object = None, **options: Any) -> Agent[Any]:
    """Define an agent.

    Args:
        id: Names the agent in its runs, its events and its store.
        deps_type: The type of `deps`, for type checkers. By default they infer it from the tools
            and the annotated callbacks. It has no effect at run time.
        **options: The other fields of `Agent`, which describes each.

    Raises:
        TypeError: An option is unknown or has the wrong type.
        ValueError: An option has a wrong value.
    """
    check_options(options, OPTIONS)
    return Agent(id=id, **options)


show_options(create_agent, OPTIONS.values())
