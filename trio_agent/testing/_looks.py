"""Reports each time that a tool with no await could notice a cancellation."""

import contextlib
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import trio

from .._tools.context import ToolContext
from .._tools.generators import Yields
from .._tools.signal import CancelSignal
from ._patches import patch
from ._places import owner_of

OnLook = Callable[[FrameType, Any], None]
"""Is given the frame that looks, and the signal if there is one, just before the look."""

_DRIVERS = (Yields.drive.__code__, Yields.drive_async.__code__)


def report_looks(stack: contextlib.ExitStack, on_look: OnLook) -> None:
    """Call `on_look` at each look at a signal and each yield of a tool, until `stack` closes."""

    def looking(look: Any) -> Any:
        def reported(*args: Any, **kwargs: Any) -> Any:
            frame = sys._getframe(1)
            while frame.f_code.co_filename == look.__code__.co_filename and frame.f_back:
                frame = frame.f_back  # such as `cancelled`, which reads `reason`
            if frame.f_code not in _DRIVERS and owner_of(frame) != "trio":
                on_look(frame, args[0] if args else None)
            return look(*args, **kwargs)

        return reported

    def yielding(emit_progress: Any) -> Any:
        def reported(context: ToolContext[Any], value: Any) -> None:
            driver = sys._getframe(1).f_back
            if driver is not None and driver.f_code in _DRIVERS:
                generator = driver.f_locals["generator"]
                on_look(getattr(generator, "gi_frame", None) or generator.ag_frame, context.signal)
            emit_progress(context, value)

        return reported

    for name in ("reason", "remaining"):
        patch(stack, CancelSignal, name, lambda original: property(looking(original.fget)))
    patch(stack, CancelSignal, "on_cancel", looking)
    patch(stack, trio.from_thread, "check_cancelled", looking)
    patch(stack, ToolContext, "emit_progress", yielding)
