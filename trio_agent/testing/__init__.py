"""Tools for testing agents and tools."""

from typing import TYPE_CHECKING

from ._leaks import LeakKind as LeakKind
from .calling import CalledTool as CalledTool, call_tool as call_tool, sweep_tool as sweep_tool
from .clock import real_time as real_time, run_seeded as run_seeded, seeded_clock as seeded_clock
from .crashes import sweep_crashes as sweep_crashes
from .fuzzing import fuzz_tool as fuzz_tool
from .recording import RecordingClient as RecordingClient, ReplayClient as ReplayClient
from .replays import replay as replay
from .scripted import Reasoning as Reasoning, ScriptedClient as ScriptedClient, Streamed as Streamed
from .sweep import SweepWarning as SweepWarning, sweep_cancellation as sweep_cancellation

if TYPE_CHECKING:
    from .conformance import check_store as check_store
else:

    def __getattr__(name: str) -> object:
        # On demand, because it needs `trio.testing`, which imports pytest.
        if name != "check_store":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .conformance import check_store

        return check_store
