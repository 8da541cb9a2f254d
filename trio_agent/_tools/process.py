"""Running a program so that nothing it starts outlives the block."""

import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any

import trio

from .._core.sources import current_sources

_KILL_PATIENCE = 5.0  # a process that is stuck in the kernel outlasts even SIGKILL
_POLL = 0.005


def holds_key(variable: str) -> bool:
    """Whether an environment variable is named as providers name their keys."""
    return variable.upper().endswith(("_API_KEY", "_AUTH_TOKEN"))


@contextlib.asynccontextmanager
@trio.lowlevel.enable_ki_protection
async def open_process(
    command: Any, grace: float, options: Mapping[str, Any]
) -> AsyncIterator[trio.Process]:
    if os.name != "posix":
        raise NotImplementedError("stopping a process and its children needs a POSIX system")
    if not options.get("start_new_session", True) or options.get("process_group") is not None:
        raise ValueError("open_process chooses the session and process group: leave those out")
    options = {"stdin": subprocess.DEVNULL, **options, "start_new_session": True}
    if options.get("env") is None:
        options["env"] = {name: text for name, text in os.environ.items() if not holds_key(name)}
    with current_sources().real_work():
        process = await trio.lowlevel.open_process(command, **options)
        try:
            yield process
        finally:
            try:
                await _stop(process, signal.SIGTERM, grace)
            finally:
                await _stop(process, signal.SIGKILL, _KILL_PATIENCE)
                for pipe in filter(None, (process.stdin, process.stdout, process.stderr)):
                    await trio.aclose_forcefully(pipe)


async def _stop(process: trio.Process, number: signal.Signals, seconds: float) -> None:
    """Signal all that is left of `process`, and wait up to `seconds` for it to go."""
    if not _send(process, number):
        return
    given_up = threading.Event()

    def wait_for_the_rest() -> None:
        # They are not our children, so there is nothing to wait on. Killing is repeated, in case
        # one of them was starting a new group just then.
        while _send(process, number if number == signal.SIGKILL else 0):
            if given_up.wait(_POLL):
                return

    # Shielded, because a cancelled call is the one that leaves processes running.
    with trio.CancelScope(shield=True, relative_deadline=seconds):
        try:
            await process.wait()
            await trio.to_thread.run_sync(
                wait_for_the_rest, abandon_on_cancel=True, limiter=trio.CapacityLimiter(1)
            )
        finally:
            given_up.set()


def _send(process: trio.Process, number: int) -> bool:
    """Signal each group in the session of `process`, and return whether any was alive."""
    if process.returncode is not None and _session_of(process.pid) is not None:
        return False  # the id has been used again, which it is not while the session has members
    live, sent = _groups_in(process.pid), set()
    for group in live | {process.pid}:  # a scan can miss a process that has only just been forked
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group, number)
            sent.add(group)
    return bool(live & sent) or process.returncode is None


def _groups_in(session: int) -> set[int]:
    """The session's first group or, on Linux, all: `timeout` and job control make their own.

    Zombies are left out, since in a container there may be nobody to reap them.
    """
    if not os.path.exists("/proc/self/stat"):
        return {session}
    groups = set()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        if _session_of(int(pid)) == session:
            with contextlib.suppress(OSError):
                fields = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split()
                state, group, threads = fields[0], int(fields[2]), int(fields[17])
                if state != b"Z" or threads > 1:
                    groups.add(group)
    return groups


def _session_of(pid: int) -> int | None:
    try:
        return os.getsid(pid)
    except OSError:
        return None
