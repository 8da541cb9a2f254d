"""Every use of Trio's private names. If a release of Trio moves one, only seeding stops working."""

import random
import sys
import warnings
from collections.abc import Callable
from typing import Any

import trio


def seed_scheduler(seed: int) -> Callable[[], None]:
    """Make the order of runnable tasks depend only on `seed`. Returns a function to undo that."""
    scheduler: Any = sys.modules.get("trio._core._run")
    try:
        before = scheduler._r, scheduler._ALLOW_DETERMINISTIC_SCHEDULING
    except AttributeError:
        warnings.warn(
            f"trio-agent cannot seed the scheduler of Trio {trio.__version__}, so the order of "
            "tasks will differ between runs. Virtual time still works. To get seeding back, "
            "upgrade trio-agent or install an earlier Trio.",
            RuntimeWarning,
            stacklevel=1,
        )
        return lambda: None
    scheduler._r, scheduler._ALLOW_DETERMINISTIC_SCHEDULING = random.Random(seed), True

    def restore() -> None:
        scheduler._r, scheduler._ALLOW_DETERMINISTIC_SCHEDULING = before

    return restore


def wakes_cancelled(task: trio.lowlevel.Task) -> bool:
    """Whether the task's next step begins by raising `Cancelled`.

    This only makes a failure message more exact, so it is false if Trio has moved the name.
    """
    return isinstance(getattr(getattr(task, "_next_send", None), "error", None), trio.Cancelled)
