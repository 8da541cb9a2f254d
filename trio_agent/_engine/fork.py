"""Makes a new run from the first steps of another."""

from typing import Any

from msgspec.structs import replace

from .._core import journal as j, tree
from .._core.commits import next_commit
from .._core.record import Record
from .._core.run import Run, Snapshot, snapshot_of, stored_run
from .._core.sources import current_sources
from .._core.store import Store, use_store
from .._tools.checks import check_count


async def fork(run: Run[Any], steps: int | None, run_id: str, store: Store | None) -> Run[Any]:
    old = snapshot_of(run).record
    steps = len(old.steps) if steps is None else check_count("step", steps, least=0)
    if steps > len(old.steps):
        raise ValueError(f"step is {steps}, but run {run.id} has only {len(old.steps)} steps")

    # The fork stands outside any conversation, so what it inherited becomes its own history.
    now, history = current_sources().now(), (*old.inherited, *old.began.history)
    record = Record(replace(old.began, run_id=run_id, at=now, history=history, conversation=None))
    for entry in old.journal[1:]:
        if len(record.steps) == steps and _is_settled(record):
            break
        record.apply(entry)
    for call in record.open_calls():
        if call.started is not None:  # under a new idempotency key it must never run again
            error = f"{tree.what_happened(call)} {tree.report_on(call)}".rstrip()
            record.apply(j.CallEnded(call.call.id, "cancelled", now, error=error))
    record.apply(j.Forked(run.id))
    record.apply(j.Ended("stopped", now, record.elapsed, reason="forked"))

    if store is None:
        return Run(Snapshot(record))
    await use_store(store, store.commit, next_commit(record, 0))
    return stored_run(record, store, len(record.journal))


def _is_settled(record: Record) -> bool:
    return record.has_input and record.phase in ("ask", "answer")
