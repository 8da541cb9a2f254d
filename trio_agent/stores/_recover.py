"""Continuing the runs whose process died."""

import inspect
import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any

import trio

from .._core.commits import RunSummary
from .._core.conversations import open_run
from .._core.errors import RunConflictError, StoreError
from .._core.model import ModelClient
from .._core.store import Store
from .._engine.agent import Agent
from .._tools.checks import check_count
from ._rules import check_finite_seconds

_LOG = logging.getLogger("trio_agent.stores")
_LONGEST_BACKOFF = 64  # intervals

_Options = Mapping[str, Any]


async def recover_runs(
    store: Store,
    agents: Agent[Any] | Iterable[Agent[Any]],
    *,
    client: ModelClient,
    deps: Any = None,
    options: Callable[[RunSummary], _Options | Awaitable[_Options]] | None = None,
    concurrency: int = 10,
    interval: float | None = None,
    task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Continue the orphaned runs of `agents`, oldest first, until cancelled.

    It looks every `interval` seconds (a third of the lease by default), and continues at most
    `concurrency` runs at once. Any number of processes may do so: each run goes to one of them.
    `options(summary)`, plain or async, gives further arguments for that run's `continue_run`,
    such as its own `deps`, `client` or `on_event`.

    A failure of a run or of the store is logged to `trio_agent.stores`, and not raised. A run that
    could not be continued at all is tried again, at longer and longer intervals. Cancelling this
    cancels the work in hand, and leaves those runs `running`, to be recovered again when their
    leases lapse. Raises `ValueError` or `TypeError` for a bad argument.
    """
    by_id = _by_id([agents] if isinstance(agents, Agent) else agents)
    slots = trio.Semaphore(check_count("concurrency", concurrency, least=1))
    pause = store.lease / 3 if interval is None else check_finite_seconds("interval", interval)
    busy: set[str] = set()
    setbacks: dict[str, tuple[int, float]] = {}  # intervals waited last, and when that wait ends

    async def recover(summary: RunSummary) -> None:
        try:
            arguments = {"client": client, "deps": deps}
            if options is not None:
                extra = options(summary)
                arguments |= await extra if inspect.isawaitable(extra) else extra
            await _continue_if_orphaned(store, by_id[summary.agent_id], summary.id, arguments)
        except Exception as error:
            level = logging.DEBUG if isinstance(error, RunConflictError) else logging.ERROR
            _LOG.log(level, "could not recover run %r", summary.id, exc_info=True)
            wait = min(2 * setbacks.get(summary.id, (1, 0))[0], _LONGEST_BACKOFF)
            setbacks[summary.id] = wait, trio.current_time() + wait * pause
        finally:
            busy.remove(summary.id)
            slots.release()

    async with trio.open_nursery() as nursery:
        task_status.started()
        while True:
            try:
                orphans = await store.list(orphaned=True)
            except StoreError:
                _LOG.exception("could not look for orphaned runs")
            else:
                for run_id in setbacks.keys() - {orphan.id for orphan in orphans}:
                    del setbacks[run_id]
                for orphan in reversed(orphans):
                    due = orphan.id not in setbacks or setbacks[orphan.id][1] <= trio.current_time()
                    if due and orphan.agent_id in by_id and orphan.id not in busy:
                        await slots.acquire()
                        busy.add(orphan.id)
                        nursery.start_soon(recover, orphan)
            await trio.sleep(pause)


def _by_id(agents: Iterable[Agent[Any]]) -> dict[str, Agent[Any]]:
    found: dict[str, Agent[Any]] = {}
    for agent in agents:
        if not isinstance(agent, Agent):
            raise TypeError(f"agents must come from create_agent, not be {type(agent).__name__}")
        if found.setdefault(agent.id, agent) is not agent:
            raise ValueError(f"two of the agents have the id {agent.id!r}")
    if not found:
        raise ValueError("agents is empty: give the agents whose runs are to be recovered")
    return found


async def _continue_if_orphaned(
    store: Store, agent: Agent[Any], run_id: str, arguments: dict[str, Any]
) -> None:
    # Since it was listed, someone else may have continued the run and cancelled it, which must
    # stand. Given a `Run` and not an id, the claim fails unless the journal is still as read here.
    stored = await store.read(run_id)
    if stored is not None and not stored.held:
        run = await open_run(store, stored)
        if run.status == "running":
            await agent.continue_run(run, store=store, on_cancel="release", **arguments)
