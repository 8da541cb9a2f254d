"""The work of each activity, on Trio. Each is safe to attempt any number of times.

Every attempt starts from the store. The engine saves each call before it runs, and locks out an
old owner. So this module only has to decide whether an earlier attempt has done the job already.

Cancelling a step never undoes anything, since its worker may only be shutting down. When the
workflow itself is cancelled, it follows up with `halt`, which does the undos.
"""

import contextlib
import functools
import inspect
import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Any, NoReturn

import attrs
import msgspec
import trio

from trio_agent import (
    Agent,
    AgentError,
    File,
    Image,
    ModelClient,
    Run,
    RunConflictError,
    Store,
    StoreError,
)
from trio_agent.stores import StoredJournal

from ._journals import Journals, Seen
from ._messages import (
    MAX_DETAIL_BYTES,
    PAUSED,
    Failure,
    Order,
    Receipt,
    Report,
    Start,
    Status,
    brief,
)
from ._retries import arguments_of, were_applied

NEXT_STEP = "temporal:next_step"  # the `stop_reason` of a stored run between two activities
# Marks a run as Temporal's. It is a key in the metadata of a run that a workflow began. Metadata
# cannot be changed, so a run that began elsewhere gets a delivery of this name instead.
MARK = "temporal_run_id"
_MOST_CRASHES = 3  # as for `recover_runs`
_OUTAGE_POLL = 1.0  # seconds between attempts to save results while the store is down


@attrs.frozen
class RunInfo:
    """What a worker's `options` function is told about a run."""

    id: str
    """The run's id."""
    agent_id: str
    """The agent that began it."""
    metadata: dict[str, Any]
    """The metadata that it began with."""


Options = Callable[[RunInfo], Mapping[str, Any] | Awaitable[Mapping[str, Any]]]


class NothingNew(Exception):
    """`watch` raises this so that Temporal tries it again later."""


@attrs.frozen
class Steps:
    """Temporal retries whatever these methods raise. An error that would only recur is returned."""

    agents: Mapping[str, Agent[Any]]
    client: ModelClient
    store: Store
    deps: Any
    options: Options | None
    is_open: Callable[[str], Awaitable[bool]]  # whether the workflow of that id is still running
    _journals: Journals = attrs.field(
        init=False, default=attrs.Factory(lambda self: Journals(self.store), takes_self=True)
    )

    # The activities

    async def look(self, order: Order, _attempt: int) -> Report:
        """Report where the run stands, once nobody holds it."""
        seen = await self._journals.read(order.run_id)
        if refusal := self._refusal(order, seen):
            return _report(None, refusal)
        await self._mark(order, seen)
        return _report(await self._journals.once_free(seen))

    async def step(self, order: Order, attempt: int) -> Report:
        """Begin or continue the run, for one step."""
        seen = await self._journals.read(order.run_id)
        if refusal := self._refusal(order, seen):
            return _report(None, refusal)
        await self._mark(order, seen)
        seen = await self._journals.once_free(seen)
        if seen is not None and seen.position != order.position:
            if order.decisions and not (attempt > 1 and were_applied(order, seen.run)):
                message = f"run {order.run_id} was continued outside Temporal: see its status"
                return _report(seen, RunConflictError(message))
            if not _was_cut_off(seen.run):  # the work is done, and only its report is missing
                return _report(seen)
            order = replace(order, decisions=None)
        is_paused = seen is not None and seen.run.status in PAUSED
        if seen is not None and is_paused and not order.decisions and not _may_be_due(seen):
            return _report(seen)

        arguments = await self._arguments(order, seen.run if seen else None)
        joins = order.start.conversation if order.start and seen is None else None
        if joins and (refusal := await self._finish_previous_run(joins)):
            return _report(None, refusal)
        try:
            await self._work(order, seen, arguments)
        except Exception as error:
            if _includes(error, StoreError):
                raise
            if not await self._has_grown(order.run_id, seen):
                if is_paused and not order.decisions:
                    raise  # there is no caller to tell, and a worker with the right code may come
                return _report(seen, error)
            if not _is_the_runs_own(error):
                raise
        return await self.look(order, attempt)

    async def halt(self, order: Order, _attempt: int) -> Report:
        """Cancel the run in the store, and undo what it owes."""
        seen = await self._journals.read(order.run_id)
        if seen is None or _mismatch(order, seen.run):
            return Report()
        return _report(await self._cancel(seen, None))

    async def watch(self, order: Order, _attempt: int) -> None:
        """Return if the paused run has changed, or a delivery or a cancel request makes it due."""
        tail = await self.store.read(order.run_id, order.position)
        if tail is None or tail.entries or tail.cancel_request is not None:
            return
        if any(each.name != MARK for each in tail.deliveries):
            seen = await self._journals.read(order.run_id)
            if seen is None or _has_awaited_delivery(seen):
                return
        raise NothingNew

    async def deliver(self, order: Order, attempt: int) -> Receipt:
        """Save the order's delivery, whatever the run is doing."""
        assert order.delivery is not None
        name, value = order.delivery.name, order.delivery.value
        seen = await self._journals.read(order.run_id)
        if seen is None and order.start is not None:
            return Receipt(too_early=True)
        if seen is not None and (refusal := _mismatch(order, seen.run)):
            return Receipt(refusal=Failure.of(refusal))
        # An earlier attempt may have saved it, and the run may even have ended since.
        is_first = attempt > 1 and seen is not None and _delivered(seen.stored, name) == [value]
        try:
            is_first = is_first or await self.store.deliver(order.run_id, name, value)
        except (TypeError, ValueError, RunConflictError) as error:
            return Receipt(refusal=Failure.of(error))
        seen = await self._journals.read(order.run_id)
        return Receipt(
            is_first, seen is None or seen.run.pause is None or _has_awaited_delivery(seen)
        )

    # Checking that the stored run is the one that the order means

    def _refusal(self, order: Order, seen: Seen | None) -> Exception | None:
        """The error for an order that no worker could carry out, or `None`."""
        if seen is None and order.start is None:
            return ValueError(
                f"this worker's store has no run {order.run_id!r}: do all workers share one store?"
            )
        if seen is not None and (refusal := _mismatch(order, seen.run)):
            return refusal
        try:
            self._agent(order.agent_id)
        except ValueError as missing:
            if seen is not None:  # so another worker has the agent, or had it before a deploy
                raise
            return missing
        return None

    def _agent(self, agent_id: str) -> Agent[Any]:
        if agent_id not in self.agents:
            raise ValueError(f"this worker has no agent {agent_id!r}: it has {[*self.agents]}")
        return self.agents[agent_id]

    async def _mark(self, order: Order, seen: Seen | None) -> None:
        """Record which workflow has the run, unless its metadata and its id say so already."""
        if seen is None or _delivered(seen.stored, MARK):
            return
        if order.workflow_id is not None or MARK not in seen.run.metadata:
            # A cancelled run takes no deliveries until it goes on. The next activity marks it.
            with contextlib.suppress(RunConflictError):
                await self.store.deliver(order.run_id, MARK, order.workflow_id or order.run_id)

    async def _has_grown(self, run_id: str, seen: Seen | None) -> bool:
        stored = await self.store.read(run_id, seen.position if seen else 0)
        return stored is not None and bool(stored.entries)

    # Running

    async def _arguments(self, order: Order, run: Run[Any] | None) -> dict[str, Any]:
        metadata = run.metadata if run else _metadata(order)
        arguments = await self._options(RunInfo(order.run_id, order.agent_id, metadata))
        return arguments | {"stop_between_steps": NEXT_STEP}

    async def _options(self, info: RunInfo) -> dict[str, Any]:
        arguments = {"client": self.client, "deps": self.deps}
        if self.options is not None:
            extra = self.options(info)
            arguments |= await extra if inspect.isawaitable(extra) else extra
        return arguments | {"store": self.store, "on_cancel": "suspend"}

    async def _work(self, order: Order, seen: Seen | None, arguments: dict[str, Any]) -> None:
        agent = self._agent(order.agent_id)

        async def go_on(run: Run[Any], **decisions: Any) -> object:
            used = max(len(run.steps) - order.first_step, 0)
            return await agent.continue_run(run, **arguments, **decisions, steps_used=used)

        if seen is not None:
            if seen.run.crashes >= _MOST_CRASHES:
                agent = attrs.evolve(agent, run_middleware=[*agent.run_middleware, _give_up])
            # Given a `Run` and not an id, the claim fails if the journal has changed since.
            await _despite_outages(go_on(seen.run, **arguments_of(order)), go_on)
            return
        if (start := order.start) is None:
            raise ValueError(f"run {order.run_id!r} was deleted from the store")
        beginning = agent.run(
            _input(start), run_id=order.run_id, state=start.state, metadata=_metadata(order),
            conversation=start.conversation, **arguments,
        )  # fmt: skip
        await _despite_outages(beginning, go_on)

    async def _finish_previous_run(self, conversation: str) -> RunConflictError | None:
        """Deal with a conversation's latest run, if that is Temporal's and has not finished.

        Between two steps nobody holds a run, so the store alone would let a new one replace it.
        But if its workflow has closed, nothing will ever finish it, so it is cancelled here.
        """
        latest = await self.store.list(conversation=conversation, limit=1)
        if not latest or latest[0].status == "completed":
            return None
        if (seen := await self._journals.read(latest[0].id)) is None or not _needs_cancel(seen):
            return None
        workflow_ids = [str(each) for each in _delivered(seen.stored, MARK)]
        if not workflow_ids and MARK not in seen.run.metadata:
            return None
        if not any([await self.is_open(each) for each in {seen.run.id, *workflow_ids}]):
            try:
                await self._cancel(seen, "its workflow had closed")
            except ValueError as error:  # this worker's agents cannot continue it
                return RunConflictError(f"run {seen.run.id} has calls to undo first, but {error}")
        elif _is_running(seen.run):
            return RunConflictError(
                f"run {seen.run.id} is still running in conversation {conversation!r}: wait for "
                "it to end"
            )
        return None

    async def _cancel(self, seen: Seen, reason: str | None) -> Seen | None:
        """Cancel a run that has not ended, and undo what it owes. Returns it as it is then."""
        run_id = seen.run.id
        # A conflict means that the run has just ended, or that its conversation has moved on.
        with contextlib.suppress(RunConflictError):
            if _needs_cancel(seen):
                await self.store.cancel(run_id, reason)
        while latest := await self._journals.once_free(await self._journals.read(run_id)):
            run = latest.run
            if latest.stored.cancel_request is None or run.status == "completed":
                break
            agent = self._agent(run.agent_id)
            arguments = await self._options(RunInfo(run_id, run.agent_id, run.metadata))
            go_on = functools.partial(agent.continue_run, **arguments)
            try:
                await _despite_outages(go_on(run), go_on)
            except RunConflictError:
                if not await self._has_grown(run_id, latest):
                    break
            else:
                return await self._journals.read(run_id)
        return latest


async def _despite_outages(
    work: Awaitable[object], go_on: Callable[[Run[Any]], Awaitable[object]]
) -> None:
    """Await `work`. If the store fails, keep the results that it missed, and go on from those."""
    unsaved: Run[Any] | None = None
    while True:
        try:
            await work
        except AgentError as error:
            unsaved = error.run if error.has_run else unsaved
            if unsaved is None or not _includes(error, StoreError):
                raise
        else:
            return
        await trio.sleep(_OUTAGE_POLL)
        work = go_on(unsaved)


def _includes(error: Exception, kind: type[Exception]) -> bool:
    others = error.others if isinstance(error, AgentError) else ()
    return any(isinstance(each, kind) for each in (error, *others))


def _is_the_runs_own(error: Exception) -> bool:
    """Whether the run was saved as failed with `error`, and did not lose its lease."""
    has_run = isinstance(error, AgentError) and error.has_run
    return has_run and not _includes(error, RunConflictError)


def _give_up(_turn: object, _call_next: object) -> NoReturn:
    raise AgentError(f"the run's worker died {_MOST_CRASHES} times, and the run made no progress")


def _mismatch(order: Order, run: Run[Any]) -> Exception | None:
    """The error to give if the stored run of the order's id is not the one that it means."""
    if order.start is not None and run.metadata.get(MARK) != order.creator:
        return RunConflictError(f"run {order.run_id!r} exists already")
    if run.agent_id != order.agent_id:
        return ValueError(f"run {run.id} belongs to agent {run.agent_id!r}")
    return None


def _was_cut_off(run: Run[Any]) -> bool:
    """Whether the run's worker died, or shut down, in the middle of a step."""
    return run.status == "running" or (run.status, run.stop_reason) == ("cancelled", "shutdown")


def _is_running(run: Run[Any]) -> bool:
    """Whether the run is in a step or between two, as far as its workflow is concerned."""
    return _was_cut_off(run) or (run.status, run.stop_reason) == ("stopped", NEXT_STEP)


def _needs_cancel(seen: Seen) -> bool:
    has_request = seen.stored.cancel_request is not None
    return _is_running(seen.run) or seen.run.status in PAUSED or has_request


def _may_be_due(seen: Seen) -> bool:
    """Whether to continue a paused run that has no decision. The engine checks the deadline."""
    has_request = seen.stored.cancel_request is not None
    return seen.run.wake_at is not None or has_request or _has_awaited_delivery(seen)


def _has_awaited_delivery(seen: Seen) -> bool:
    pending = seen.run.pause.pending_tool_calls if seen.run.pause else ()
    awaited = {each.input["name"] for each in pending if each.kind == "delivery"}
    return any(each.name in awaited for each in seen.stored.deliveries)


def _delivered(stored: StoredJournal, name: object) -> list[Any]:
    """The value that was delivered as `name`, in a list that is empty if there is none."""
    return [json.loads(each.value) for each in stored.deliveries if each.name == name]


def _metadata(order: Order) -> dict[str, Any]:
    return {**((order.start and order.start.metadata) or {}), MARK: order.creator}


def _input(start: Start) -> object:
    if not start.attachments:
        return start.input
    return [*start.input, *map(_attachment, start.attachments)]


def _attachment(sent: dict[str, Any]) -> Image | File:
    fields = {name: value for name, value in sent.items() if name != "type"}
    if sent["type"] == "image":
        return msgspec.convert(fields, Image)
    return msgspec.convert(fields, File)


def _report(seen: Seen | None, refusal: Exception | None = None) -> Report:
    return Report(_status(seen) if seen else None, Failure.of(refusal) if refusal else None)


def _status(seen: Seen) -> Status:
    run = seen.run
    status = Status(run.id, "running", len(run.steps), seen.position, spent=attrs.asdict(run.usage))
    if _is_running(run):
        return status
    details = {"output": run.output, "pause": msgspec.json.decode(msgspec.json.encode(run.pause))}
    return replace(
        status,
        status=run.status.value,
        stop_reason=run.stop_reason and brief(run.stop_reason),
        error=run.error and brief(run.error),
        details=details if len(json.dumps(details)) <= MAX_DETAIL_BYTES else None,
        wake_at=run.wake_at,
    )
