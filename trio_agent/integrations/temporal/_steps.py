"""The activities' work, on Trio: one step of a stored run, safe to attempt any number of times.

Every attempt starts from the store. The engine writes each call ahead and fences an old owner, so
all that is decided here is whether an earlier attempt has done the job already.
"""

import contextlib
import inspect
import json
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import attrs
import msgspec
import trio

from trio_agent import (
    Agent,
    AgentError,
    File,
    Image,
    MaxStepsError,
    ModelClient,
    Progress,
    Run,
    RunConflictError,
    RunStatus,
    Store,
    StoreError,
)
from trio_agent.stores import Commit

from ._journals import Journals, Seen
from ._messages import MAX_DETAIL_BYTES, Decisions, Failure, Order, Report, Start, Status, brief

NEXT_STEP = "temporal:next_step"  # the `stop_reason` of a stored run between two activities
CREATOR = "temporal_run_id"  # the key in a run's metadata


@attrs.frozen
class RunInfo:
    """What a worker's `options` function is told about a run."""

    id: str
    agent_id: str
    metadata: dict[str, Any]


Options = Callable[[RunInfo], Mapping[str, Any] | Awaitable[Mapping[str, Any]]]


@attrs.frozen
class Steps:
    """What these methods raise, Temporal retries. What a retry cannot mend is a `refusal`."""

    agents: Mapping[str, Agent[Any]]
    client: ModelClient
    store: Store
    deps: Any
    options: Options | None
    _journals: Journals = attrs.field(
        init=False, default=attrs.Factory(lambda self: Journals(self.store), takes_self=True)
    )

    async def look(self, order: Order, _attempt: int) -> Report:
        seen = await self._journals.at_rest(order.run_id)
        return _report(seen, self._stranger(order, seen))

    async def step(self, order: Order, attempt: int) -> Report:
        seen = await self._journals.at_rest(order.run_id)
        if refusal := self._stranger(order, seen):
            return _report(None, refusal)
        if seen is not None and seen.position != order.position:
            if order.decisions and not (attempt > 1 and await self._has_applied(order)):
                message = f"run {order.run_id} was continued outside Temporal: see its status"
                return _report(seen, RunConflictError(message))
            if seen.run.status not in ("running", "cancelled"):  # only the report was lost
                return _report(seen)
            order = replace(order, decisions=None)

        run = seen.run if seen else None
        arguments = await self._arguments(order, run)
        arguments |= _one_step(self.agents[order.agent_id], arguments, order, run)
        try:
            await self._work(order, run, arguments)
        except Exception as error:
            if isinstance(error, AgentError) and error.has_run:
                await self._after_failure(order, error)
            elif isinstance(error, StoreError) or await self._has_moved(order.run_id, seen):
                raise
            else:
                return _report(seen, error)
        return await self.look(order, attempt)

    async def halt(self, order: Order, attempt: int) -> Report:
        """Record a cancellation that no step saw, so that nothing takes the run for a live one."""
        seen = await self._journals.at_rest(order.run_id)
        if seen is None or self._stranger(order, seen):
            return Report()
        # Unless this worker's agent cannot continue it, or someone else has just done so.
        with contextlib.suppress(ValueError, RunConflictError):
            if _is_unfinished(seen.run):
                await self._save_as_cancelled(order, seen.run)
            elif seen.run.status == "waiting_for_human":
                await self.store.commit(_end_of_pause(seen, order))
        return await self.look(order, attempt)

    async def _has_moved(self, run_id: str, seen: Seen | None) -> bool:
        stored = await self.store.read(run_id, seen.position if seen else 0)
        return stored is not None and bool(stored.entries)

    async def _has_applied(self, order: Order) -> bool:
        stored = await self.store.read(order.run_id, order.position)
        return stored is not None and _were_made(order.decisions or Decisions(), stored.entries)

    def _stranger(self, order: Order, seen: Seen | None) -> Exception | None:
        """Why this worker must leave the run alone, if it must."""
        if seen is None and order.start is None:
            return ValueError(
                f"this worker's store has no run {order.run_id!r}: do all workers share one store?"
            )
        if seen is not None:
            run = seen.run
            if order.start is not None and run.metadata.get(CREATOR) != order.creator:
                return RunConflictError(f"run {order.run_id!r} exists already")
            if run.agent_id != order.agent_id:
                return ValueError(f"run {run.id} belongs to agent {run.agent_id!r}")
        if order.agent_id in self.agents:
            return None
        missing = ValueError(
            f"this worker has no agent {order.agent_id!r}: it has {[*self.agents]}"
        )
        if seen is not None:  # so another worker has it, or had it before a deploy
            raise missing
        return missing

    async def _arguments(self, order: Order, run: Run[Any] | None) -> dict[str, Any]:
        arguments = {"client": self.client, "deps": self.deps}
        if self.options is not None:
            metadata = run.metadata if run else _metadata(order)
            extra = self.options(RunInfo(order.run_id, order.agent_id, metadata))
            arguments |= await extra if inspect.isawaitable(extra) else extra
        return arguments | {"store": self.store}

    async def _work(self, order: Order, run: Run[Any] | None, arguments: dict[str, Any]) -> None:
        agent, start = self.agents[order.agent_id], order.start
        if run is not None:
            # Given a `Run` and not an id, the claim fails unless the journal is still as we saw it.
            await agent.continue_run(run, **arguments, **vars(order.decisions or Decisions()))
            return
        assert start is not None
        if start.conversation is not None:
            await self._check_free(start.conversation)
        await agent.run(
            _input(start), run_id=order.run_id, state=start.state, metadata=_metadata(order),
            conversation=start.conversation, **arguments,
        )  # fmt: skip

    async def _check_free(self, conversation: str) -> None:
        """Between two steps a run is not held, so the store would let another take its place."""
        earlier = await self.store.read_conversation(conversation)
        if not earlier:
            return
        last = json.loads(earlier[-1].entries[-1])
        if last["type"] != "ended" or last.get("reason") == NEXT_STEP:
            raise RunConflictError(
                f"run {earlier[-1].run_id} is at work in conversation {conversation!r}: wait for "
                "it to end"
            )

    async def _after_failure(self, order: Order, error: AgentError) -> None:
        """Return if the failure is the run's own. One of the store's is raised, to be retried."""
        for each in (error, *error.others):
            if isinstance(each, StoreError):
                await self._rescue(order, error.run)
            if isinstance(each, StoreError | RunConflictError):
                raise each

    async def _rescue(self, order: Order, run: Run[Any]) -> None:
        """Results that the store missed exist in this process alone: stay until it has them."""
        while True:
            try:
                await self._save_as_cancelled(order, run)
            except RunConflictError:  # it has them, or someone else has taken over
                return
            except StoreError:
                await trio.sleep(1)
            else:
                return

    async def _save_as_cancelled(self, order: Order, run: Run[Any]) -> None:
        async def cancel(_turn: object, _call_next: object) -> None:
            scope.cancel()
            await trio.lowlevel.checkpoint()

        arguments = await self._arguments(order, run)
        arguments["run_middleware"] = [cancel]
        with trio.CancelScope() as scope:
            await self.agents[order.agent_id].continue_run(run, **arguments)


def _one_step(
    agent: Agent[Any], arguments: dict[str, Any], order: Order, run: Run[Any] | None
) -> dict[str, Any]:
    """The options that end a continuation after a step, and keep the limits of the whole."""
    own = arguments.get("stop_when", agent.stop_when)
    most = arguments.get("max_steps", agent.max_steps)

    def hand_back(progress: Progress) -> str | None:
        step = progress.steps[-1]
        if not step.tool_calls or step.finish_reason in ("content_filter", "refusal"):
            return None  # the run ends here, or the model must mend its answer
        if len(progress.steps) - order.first_step >= most:
            raise MaxStepsError(
                f"the run made {most} requests without an answer: raise max_steps, or continue it"
            )
        # The model's mistakes in a row stay in one continuation, where `max_repairs` counts them.
        return None if any(r.outcome == "failed" for r in step.tool_results) else NEXT_STEP

    taken = len(run.steps) - order.first_step if run else 0
    return {
        "stop_when": [*([own] if callable(own) else own or ()), hand_back],
        "max_steps": max(most - taken, 1),
    }


def _is_unfinished(run: Run[Any]) -> bool:
    return run.status == "running" or run.stop_reason == NEXT_STEP


def _end_of_pause(seen: Seen, order: Order) -> Commit:
    """Cancels a paused run. A continuation could not: it would accept a reply under review."""
    ended = json.loads(seen.last_entry) | {"status": "cancelled", "at": time.time()}
    entries = [json.dumps(ended).encode()]
    return Commit(
        order.run_id, order.creator, seen.position, entries, RunStatus.CANCELLED, claim=True
    )


def _metadata(order: Order) -> dict[str, Any]:
    return {**((order.start and order.start.metadata) or {}), CREATOR: order.creator}


def _input(start: Start) -> object:
    if not start.attachments:
        return start.input
    return [*start.input, *map(_attachment, start.attachments)]


def _attachment(stored: dict[str, Any]) -> Image | File:
    if stored["type"] == "image":
        return msgspec.convert(stored, Image)
    return msgspec.convert(stored, File)


def _were_made(given: Decisions, after_pause: Sequence[bytes]) -> bool:
    """Whether the continuation that followed the pause made these decisions, or was another's."""
    kinds = {
        "approval": given.approvals, "rejection": given.rejections, "edit": given.edits,
        "output": given.tool_outputs, "rerun": given.reruns,
    }  # fmt: skip
    resumed, *entries = map(json.loads, after_pause)
    made = []
    for entry in entries:
        if entry["type"] == "resumed":
            break
        prefix = ""
        while entry["type"] == "nested":
            prefix, entry = f"{prefix}{entry['call_id']}/", entry["entry"]
        if entry["type"] == "decided":
            made.append((entry["decision"], prefix + entry["call_id"]))
    try:
        wanted = sorted((kind, call_id) for kind, ids in kinds.items() for call_id in ids or ())
    except TypeError:  # the engine would have refused them
        return False
    return bool(resumed.get("by") == given.by and sorted(made) == wanted)


def _report(seen: Seen | None, refusal: Exception | None = None) -> Report:
    return Report(_status(seen) if seen else None, Failure.of(refusal) if refusal else None)


def _status(seen: Seen) -> Status:
    run = seen.run
    status = Status(run.id, "running", len(run.steps), seen.position, spent=attrs.asdict(run.usage))
    if _is_unfinished(run):
        return status
    details = {"output": run.output, "pause": msgspec.json.decode(msgspec.json.encode(run.pause))}
    return replace(
        status,
        status=run.status.value,
        stop_reason=run.stop_reason and brief(run.stop_reason),
        error=run.error and brief(run.error),
        details=details if len(json.dumps(details)) <= MAX_DETAIL_BYTES else None,
    )
