"""The ways to stop a run from outside its loop, and what each means for its durable calls."""

from typing import Literal

import trio

from .._core.commits import SHUTDOWN
from .failures import prevailing

OnCancel = Literal["end", "suspend", "release"]
"""What it means when the code around a run is cancelled.

- `"end"`: the run is `cancelled`, and its durable calls are undone.
- `"suspend"`: the process is shutting down. Nothing is undone, and the run is `cancelled` with the
  reason `shutdown`, to be continued later.
- `"release"`: likewise, but a stored run is left `running` and orphaned, for `recover_runs`.
"""


class Control:
    """One run's cancel scope, and why it was cancelled. Sub-agents share their parent's."""

    def __init__(self, on_cancel: OnCancel = "end") -> None:
        self.on_cancel = on_cancel
        self.scope = trio.CancelScope()
        self.error: BaseException | None = None
        self.cancel_reason: str | None = None
        self.shutting_down = False
        self._keeps_effects = False

    @property
    def undoes(self) -> bool:
        """False if the run will be taken up again, so that its durable calls must stand."""
        return not (self.shutting_down or self._keeps_effects)

    def cancel(self, reason: str | None = None) -> None:
        """Someone wants the run to end."""
        if not self.scope.cancel_called and not self.shutting_down:
            self.cancel_reason = reason
        self.scope.cancel()

    def note_outer_cancellation(self) -> None:
        """The code around the run has been cancelled, or interrupted by Ctrl-C."""
        if self.on_cancel != "end" and not self.scope.cancel_called:
            self.shutting_down, self.cancel_reason = True, SHUTDOWN

    def fail(self, error: BaseException, *, undo: bool = True) -> None:
        """Cancel whatever the run is doing, and end it with `error`."""
        self.error = prevailing(self.error, error)
        self._keeps_effects |= not undo
        self.scope.cancel()
