"""Calls into the cloud vendors' libraries, which are optional and which block."""

import importlib
from collections.abc import Callable
from typing import Any, TypeVar

import trio

from .._core.sources import current_sources

T = TypeVar("T")


def import_extra(module: str, extra: str) -> Any:
    """Import `module`. If it is missing, the `ImportError` names the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"This provider needs: pip install 'trio-agent[{extra}]'") from error


class Workers:
    """A few threads with their own limiter, so that a full default pool cannot stall a client."""

    def __init__(self) -> None:
        self._limiter = trio.CapacityLimiter(4)

    async def run(self, function: Callable[..., T], *args: object) -> T:
        """Call `function` in a thread. On cancellation, leave the thread to finish by itself."""
        with current_sources().real_work():
            return await trio.to_thread.run_sync(
                function, *args, abandon_on_cancel=True, limiter=self._limiter
            )
