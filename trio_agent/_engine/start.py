"""From a caller's arguments to a `Runner` that owns its run.

Whatever is raised here is raised before the first event, and leaves everything as it was.
"""

import functools
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, get_args

import attrs
import trio

from .._core import journal as j, tree
from .._core.attachments import File, Image
from .._core.commits import StoredJournal
from .._core.conversations import open_run
from .._core.errors import (
    AgentError,
    LateDecisionError,
    RunConflictError,
    StoreError,
    describe,
    ungroup,
)
from .._core.events import CheckpointSavedEvent
from .._core.history import sendable
from .._core.internal import internal
from .._core.jsontext import encode
from .._core.loading import is_stored_as
from .._core.messages import Message, Native
from .._core.model import ModelClient
from .._core.record import Record
from .._core.run import Run, RunStatus, snapshot_of
from .._core.sources import Sources, current_sources
from .._core.store import Store, check_name, use_store
from .._tools.checks import check_client, check_count, check_options, check_type
from .._tools.context import as_json
from .call import ENCLOSING_CALL
from .control import Control, OnCancel
from .conversation import Predecessors, check_is_new
from .decisions import Decider, Decision, gather
from .failures import prevailing
from .inbox import input_entry, stamped, user_message
from .listener import GRACE, OnEvent
from .loop import ask_again_if_cut_short
from .options import OPTIONS, Options, find_agent
from .overrides import override
from .parts import RunParts
from .publisher import Publisher
from .run import Runner
from .stop import Budget
from .writer import State, StoreWriter, Writer

_EVERY_RUN = (
    "client",
    "deps",
    "store",
    "on_event",
    "on_cancel",
    "stop_between_steps",
    "steps_used",
)
_NEW_RUN = ("state", "history", "run_id", "metadata", "conversation", "keep_state", "keep_agent")
_DECISIONS = ("approvals", "rejections", "edits", "tool_outputs", "reruns", "human_input")


@internal(kw_only=True)
class Environment:
    """The live things that a run works with. None of them is saved."""

    client: ModelClient
    deps: Any = None
    store: Store | None = None
    on_event: OnEvent | None = None
    on_cancel: OnCancel = "end"
    stop_between_steps: str | None = None
    steps_used: int = 0

    def __attrs_post_init__(self) -> None:
        check_client(self.client)
        if self.store is not None and not hasattr(self.store, "commit"):
            raise TypeError(
                f"store must be a Store, not {type(self.store).__name__}; "
                "`async with open_store(url) as store` gives one"
            )
        if self.on_event is not None and not callable(self.on_event):
            raise TypeError(f"on_event must be a function, not {type(self.on_event).__name__}")
        if self.on_cancel != "end" and self.on_cancel not in get_args(OnCancel):
            raise ValueError(
                f"on_cancel must be one of {get_args(OnCancel)}, not {self.on_cancel!r}"
            )
        if self.stop_between_steps is not None:
            check_name("stop_between_steps", self.stop_between_steps)
        if self.steps_used != 0:
            check_count("steps_used", self.steps_used, 0)

    def runner(self, parts: RunParts, previous_status: RunStatus | None) -> Runner:
        runner = Runner(parts, previous_status, self.on_event)
        runner.loop.schedule(self.stop_between_steps, self.steps_used)
        return runner

    def parts(
        self,
        agent: Options,
        record: Record,
        saved: int = 0,
        prepare_claim: Callable[[], Awaitable[dict[str, Any]]] | None = None,
    ) -> RunParts:
        # A run that a tool makes counts towards the usage and the budget of the tool's own run.
        enclosing = ENCLOSING_CALL.get()
        on_usage = None if enclosing is None else enclosing.add_usage
        outer_budget = None if enclosing is None else enclosing.exhausted_budget
        sources, control = current_sources(), Control(self.on_cancel)
        if self.store is None or prepare_claim is None:
            writer = Writer(record, on_usage)
        else:
            writer = StoreWriter(record, on_usage, self.store, saved, control, prepare_claim)
        return RunParts(
            agent=agent,
            client=self.client,
            deps=self.deps,
            sources=sources,
            control=control,
            record=record,
            writer=writer,
            state=State(writer),
            publisher=Publisher(record, sources),
            budget=Budget(agent.compiled.stop_when, record, outer_budget),
            nested_tools={},
        )


def _split(arguments: Mapping[str, Any], own: tuple[str, ...]) -> tuple[Environment, Any, Any]:
    """A call's environment, its `own` arguments, and the agent options that it overrides."""
    environment: dict[str, Any] = {}
    named: dict[str, Any] = {}
    options: dict[str, Any] = {}
    for name, value in arguments.items():
        (environment if name in _EVERY_RUN else named if name in own else options)[name] = value
    if options:
        check_options(options, [*OPTIONS, *own, *_EVERY_RUN])
    return Environment(**environment), named, options


# A new run


async def begin(agent: Options, input: object, arguments: Mapping[str, Any]) -> Runner:
    environment, named, options = _split(arguments, _NEW_RUN)
    return await _begin(agent, input, environment, options, **named)


async def _begin(
    agent: Options,
    input: object,
    environment: Environment,
    options: Mapping[str, Any],
    *,
    state: Any = None,
    history: Iterable[Message] = (),
    run_id: str | None = None,
    metadata: Mapping[str, Any] | None = None,
    conversation: str | None = None,
    keep_state: bool = False,
    keep_agent: bool = False,
) -> Runner:
    own, sources, store = override(agent, options), current_sources(), environment.store
    history = _checked_history(history, sources) if history else ()
    message = None if input is None and history else user_message(input)
    if message is None and history[-1].role == "assistant":
        raise ValueError("with no input, history must end with a user's message or a tool's result")
    if metadata is not None:
        check_type("metadata", metadata, Mapping, "a dict")
    owner = sources.new_id()
    began = j.Began(
        j.FORMAT,
        f"run_{owner}" if run_id is None else check_name("run_id", run_id),
        agent.id,
        owner,
        sources.now(),
        history,
        None if state is None else as_json(state, "state"),
        as_json(metadata, "metadata") if metadata else None,
        None if conversation is None else check_name("conversation", conversation),
        own.unsaved,
        own.saved,
        without_input=message is None,
    )

    prepare_claim: Callable[[], Awaitable[dict[str, Any]]] = _no_fields
    if conversation is None and (keep_state or keep_agent):
        raise ValueError("keep_state and keep_agent need conversation=")
    if conversation is None:
        record = Record(began)
    elif store is None:
        raise ValueError("a conversation is kept in a store: give store= too")
    else:
        predecessors = await Predecessors.read(store, conversation)
        record = predecessors.start(began, keep_state, keep_agent)
        prepare_claim = functools.partial(predecessors.make_way_for, began.run_id)

    runner = environment.runner(environment.parts(own.agent, record, 0, prepare_claim), None)
    if message is not None:
        runner.inbox.submit(message)
    if store is not None:
        await trio.lowlevel.checkpoint_if_cancelled()
        # A run is first saved together with its input, so guardrails put that off.
        await (check_is_new(store, began.run_id) if runner.inbox.busy else _claim(runner))
    return runner


def _checked_history(messages: Iterable[Message], sources: Sources) -> tuple[Message, ...]:
    check_type("history", messages, Iterable, "a list of messages, such as run.messages")
    history = tuple([stamped(each, sources) for each in sendable(messages)])
    for message in history:
        for attachment in message.attachments:
            check_type("each attachment in history", attachment, Image | File, "an Image or a File")
    try:  # attachments have checked themselves, and may be large
        fields = [(each.native, each.id, each.created_at, each.pinned) for each in history]
        j.decode(encode(fields), list[tuple[Native | None, str, float, bool]])
    except (TypeError, ValueError) as error:
        raise ValueError(f"a message of history cannot be saved: {error}") from None
    return history


async def _no_fields() -> dict[str, Any]:
    return {}


async def _claim(runner: Runner) -> None:
    parts, writer = runner.parts, runner.parts.writer
    assert isinstance(writer, StoreWriter)
    try:
        await writer.claim()
    except StoreError as error:
        # The commit may have landed all the same. This run can be continued either way.
        now, elapsed = parts.sources.now(), parts.budget.elapsed()
        writer.write(j.Ended("failed", now, elapsed, error=describe(error)))
        error.run = writer.as_run(None)
        raise
    runner.opening_events += (functools.partial(parts.publisher.emit, CheckpointSavedEvent),)


# A continuation


@internal
class _Located:
    run: Run[Any]
    saved: int = 0  # how many of its entries the store has
    stored: StoredJournal | None = None


async def resume(agent: Options, run: Run[Any] | str, arguments: Mapping[str, Any]) -> Runner:
    environment, named, options = _split(arguments, (*_DECISIONS, "by", "state"))
    check_type("the run to continue", run, Run | str, "a Run, or the id of a stored one")
    human_input, by = named.pop("human_input", None), named.pop("by", None)
    message = None if human_input is None else user_message(human_input)
    by = None if by is None else check_name("by", by)
    state = None if named.get("state") is None else as_json(named["state"], "state")
    decisions = gather(named)
    await trio.lowlevel.checkpoint_if_cancelled()

    environment = attrs.evolve(environment, store=_store_of(run, environment.store))
    found = await _locate(run, environment.store)
    snapshot, previous_status = snapshot_of(found.run), found.run.status
    _check_continuable(agent, found.run, message)
    _check_pause_was_not_cancelled(snapshot.record, decisions)
    own = override(agent, options, snapshot.record.latest_start)
    find_agent(own.agent, snapshot.record.active_agent_id)
    if not decisions and message is None and state is None and _is_not_due(found):
        runner = environment.runner(environment.parts(own.agent, snapshot.record), previous_status)
        runner.unchanged = found.run
        return runner

    record = snapshot.record.copy()
    prepare_claim = await _prepare_claim(found, environment.store)
    parts = environment.parts(own.agent, record, found.saved, prepare_claim)
    runner = environment.runner(parts, previous_status)
    _check_not_continued(found.run)
    snapshot.continued = not snapshot.stored
    try:
        parts.writer.write(
            j.Resumed(parts.sources.new_id(), parts.sources.now(), by, own.unsaved, own.saved)
        )
        if state is not None:
            parts.state.value = state
            parts.state.flush()
        message = message and await _checked(message, runner, found.run)
        if found.stored is not None and found.stored.cancel_request is not None:
            runner.cancel(found.stored.cancel_request.reason)
            if message is not None:  # for whoever takes the conversation up next
                parts.writer.write(input_entry(record, message, parts.sources))
        else:
            decider = Decider(parts, by)
            await decider.apply(decisions, message)
            runner.opening_events += tuple(decider.events)
            _check_old_input_again(runner)
            ask_again_if_cut_short(parts, previous_status)
        if environment.store is not None:
            await _claim(runner)
    except BaseException as error:
        # If the store may have the run now, only `error.run` can go on, and only in that store.
        snapshot.continued &= isinstance(error, StoreError)
        raise
    if environment.store is None:
        runner.on_end = functools.partial(setattr, snapshot, "successor")
    return runner


def _store_of(run: Run[Any] | str, store: Store | None) -> Store | None:
    """A stored run belongs to its store, which is what keeps its calls from running twice."""
    if store is not None:
        return store
    if isinstance(run, str):
        raise ValueError("continuing a run by its id needs store=")
    snapshot = snapshot_of(run)
    if snapshot.stored and snapshot.store is None:
        raise ValueError(
            f"run {run.id} is kept in a store: pass that store as store= to continue it"
        )
    own: Store | None = snapshot.store
    return own


async def _locate(run: Run[Any] | str, store: Store | None) -> _Located:
    if store is None:
        assert isinstance(run, Run)
        return _Located(run)
    snapshot = None if isinstance(run, str) else snapshot_of(run)
    run_id = run if isinstance(run, str) else run.id
    start = 0 if snapshot is None else max(snapshot.saved - 1, 0)
    stored = await use_store(store, store.read, run_id, start)
    if stored is None:
        if isinstance(run, str) or snapshot_of(run).saved:
            raise ValueError(f"this store has no run {run_id!r}")
        return _Located(run)
    if stored.held and (snapshot is None or snapshot.record.ended is None):
        raise RunConflictError(f"run {run_id} is at work elsewhere, and its lease has not lapsed")
    if isinstance(run, str):
        return _Located(
            await use_store(store, open_run, store, stored), len(stored.entries), stored
        )
    saved = start + len(stored.entries)
    if not is_stored_as(snapshot_of(run).record.journal[start:saved], stored):
        raise RunConflictError(f"run {run_id} has been continued since this copy of it was made")
    return _Located(run, saved, stored)


def _check_continuable(agent: Options, run: Run[Any], message: Message | None) -> None:
    _check_not_continued(run)
    if run.agent_id != agent.id:
        raise ValueError(f"run {run.id} belongs to agent {run.agent_id!r}, not {agent.id!r}")
    if run.status == "completed":
        raise RunConflictError(f"run {run.id} has completed: start another with its history")
    if message is None and not snapshot_of(run).record.has_input:
        raise ValueError(
            f"the input of run {run.id} did not pass its guardrails: continue it with human_input="
        )


def _check_pause_was_not_cancelled(record: Record, decisions: Mapping[str, Decision]) -> None:
    """An approval that crosses with `store.cancel` must not bring the run back to life."""
    lets_go_on = any(decision.kind != "rejection" for decision in decisions.values())
    match record.journal[-2:]:
        case [j.Ended(), j.Ended(status="cancelled")] if lets_go_on:
            raise LateDecisionError(
                f"run {record.began.run_id} was cancelled before this decision came. To take it "
                "up again, first continue it with no decisions"
            )


def _check_not_continued(run: Run[Any]) -> None:
    if snapshot_of(run).continued:
        error = RunConflictError(
            "this Run has been continued already: go on from what that gave, or from `error.run`"
        )
        error.run = run
        while (successor := snapshot_of(error.run).successor) is not None:
            error.run = successor
        raise error


def _is_not_due(found: _Located) -> bool:
    """Whether the run waits for time or deliveries, and none of them has come."""
    run, stored = found.run, found.stored
    if run.status != "waiting" or (
        run.wake_at is not None and run.wake_at <= current_sources().now()
    ):
        return False
    if stored is None:
        return True
    names = tree.awaited_names(snapshot_of(run).record)
    return stored.cancel_request is None and not any(d.name in names for d in stored.deliveries)


async def _prepare_claim(
    found: _Located, store: Store | None
) -> Callable[[], Awaitable[dict[str, Any]]]:
    run, record = found.run, snapshot_of(found.run).record
    if store is not None and not found.saved and run.conversation is not None:
        predecessors = await Predecessors.read(store, run.conversation)
        if predecessors.conversation.history.messages != tuple(record.inherited):
            raise RunConflictError(
                f"conversation {run.conversation!r} in this store is not as run {run.id} found it: "
                "start another run"
            )
        return functools.partial(predecessors.make_way_for, run.id)

    async def fields() -> dict[str, Any]:
        return {"replaces": _owner_that_ended_unheard(record.journal, found.saved)}

    return fields


def _owner_that_ended_unheard(journal: Sequence[j.Entry], saved: int) -> str | None:
    """The owner that the store knows of, if it has ended without managing to say so."""
    ending = next((each for each in journal[saved:] if isinstance(each, j.Ended | j.Resumed)), None)
    if not isinstance(ending, j.Ended):
        return None
    stored = reversed(journal[:saved])
    return next((each.owner for each in stored if isinstance(each, j.Began | j.Resumed)), None)


async def _checked(message: Message, runner: Runner, run: Run[Any]) -> Message:
    """`message`, once the guardrails have passed it. It is saved together with the decisions."""
    checked: list[Message] = []
    # Shielded, so that a cancellation does not lose the message. That sets the deadline.
    scope = trio.CancelScope(shield=True)

    @trio.lowlevel.enable_ki_protection
    async def check() -> None:
        with scope:
            checked.append(await runner.inbox.check(message))
        nursery.cancel_scope.cancel()

    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(check)
            try:
                await trio.sleep_forever()
            finally:
                scope.relative_deadline = GRACE
    except BaseException as raised:
        if not (checked and isinstance(ungroup(raised), trio.Cancelled)):
            error = prevailing(None, raised)
            if isinstance(error, AgentError):
                error.run = run
            assert error is not None
            raise error from error.__cause__
    if not checked:
        await trio.lowlevel.checkpoint()
    return checked[0]


def _check_old_input_again(runner: Runner) -> None:
    """Format 1 saved input before its guardrails had seen it."""
    queued = runner.parts.record.queued
    unchecked = [given.message for given in queued if given.unchecked]
    for position in reversed(range(len(queued))):
        if queued[position].unchecked:
            runner.parts.writer.write(j.InputRefused(position))
    for message in unchecked:
        runner.inbox.submit(message)
