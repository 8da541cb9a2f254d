"""The entries that begin a continuation, of a run or of a sub-agent."""

from .._core import journal as j
from .._core.run import RunStatus
from .execution import CUT_SHORT, Execution


def mark_resumed(
    x: Execution, owner: str, by: str | None = None, overrides: tuple[str, ...] = ()
) -> None:
    ended = x.record.ended
    x.previous_status = RunStatus(ended.status) if ended else RunStatus.RUNNING
    x.log.write(j.Resumed(owner, x.sources.now(), by, overrides))


def prompt_again(x: Execution) -> None:
    """Give a reply that was cut short something to follow it, since providers require that."""
    record = x.record
    if record.phase == "answer" and x.previous_status != "waiting_for_human":
        reason = record.steps[-1].reply.response.finish_reason
        if reason in CUT_SHORT:
            x.tell_model(f"Your last answer was cut short ({reason}). Give all of it again.")
