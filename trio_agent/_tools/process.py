"""Running a program so that nothing it starts outlives the block, or the application."""

import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import trio

from .._core.sources import current_sources
from .watchdog import KILL_TIMEOUT, open_watchdog

_POLL_INTERVAL = 0.005
_HARMLESS_VARIABLES = (
    "HOME", "LANG", "LANGUAGE", "LC_ALL", "LC_CTYPE", "LOGNAME", "PATH", "SHELL", "SSL_CERT_DIR",
    "SSL_CERT_FILE", "TERM", "TMPDIR", "TZ", "USER",
)  # fmt: skip


@contextlib.asynccontextmanager
@trio.lowlevel.enable_ki_protection
async def open_process(
    command: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    pass_env: Collection[str] = (),
    extra_env: Mapping[str, str] | None = None,
    env: Mapping[str, str] | None = None,
    cleanup_timeout: float = 5,
    **options: Any,
) -> AsyncIterator[trio.Process]:
    """Run a program for the length of an `async with` block, in a session of its own.

    However the block ends, cancellation included, the program and all that it started get
    `SIGTERM`, and then `SIGKILL`. If the application dies first, even by `SIGKILL`, they are killed
    at once. Only a process that calls `setsid` escapes or, outside Linux, one that changes its
    process group. To let the program finish, `await process.wait()` inside the block.

    Args:
        command: The program and its arguments, or one string with `shell=True`.
        pass_env: The names of more variables to inherit, if they are set. By default the program
            inherits only `PATH`, `HOME`, the locale and a few others that hold no secrets.
        extra_env: Variables to set, on top of all the others.
        env: Variables to use instead of the default ones. `os.environ` passes on everything.
        cleanup_timeout: Seconds between `SIGTERM` and `SIGKILL`.
        **options: As for `trio.lowlevel.open_process`, except that `stdin` is empty by default.

    Yields:
        The running process. Its pipes are closed after the block.

    Raises:
        OSError: The program cannot be started.
        TypeError: `pass_env` is one string, or `command` does not suit `shell`.
        ValueError: An option chooses a session or group, or `cleanup_timeout` is negative.
        NotImplementedError: This is not a POSIX system.
    """
    if os.name != "posix":
        raise NotImplementedError("stopping a process and its children needs a POSIX system")
    if not options.get("start_new_session", True) or options.get("process_group") is not None:
        raise ValueError("open_process chooses the session and process group: leave those out")
    if not cleanup_timeout >= 0:
        raise ValueError(f"cleanup_timeout must be 0 or more, not {cleanup_timeout}")
    if isinstance(pass_env, str):
        raise TypeError(f"pass_env takes a list of names, such as [{pass_env!r}]")
    env = _inherit(_HARMLESS_VARIABLES) if env is None else env
    options = {"stdin": subprocess.DEVNULL, **options, "start_new_session": True}
    options["env"] = {**env, **_inherit(pass_env), **(extra_env or {})}
    with current_sources().real_work():
        async with open_watchdog() as watchdog:
            if options.get("close_fds", True):  # otherwise `subprocess` allows no `pass_fds`
                options["pass_fds"] = (*options.get("pass_fds", ()), watchdog.tag.fileno())
            process = await trio.lowlevel.open_process(command, **options)
            try:
                watchdog.watch(process.pid)
                yield process
            finally:
                try:
                    await _stop(process, signal.SIGTERM, cleanup_timeout)
                finally:
                    await _stop(process, signal.SIGKILL, KILL_TIMEOUT)
                    for pipe in filter(None, (process.stdin, process.stdout, process.stderr)):
                        await trio.aclose_forcefully(pipe)


def _inherit(names: Collection[str]) -> dict[str, str]:
    return {name: os.environ[name] for name in names if name in os.environ}


async def _stop(process: trio.Process, number: signal.Signals, seconds: float) -> None:
    """Signal every process in the session of `process`, and wait up to `seconds` for them."""
    if not _send(process, number):
        return
    given_up = threading.Event()

    def wait_for_the_rest() -> None:
        # Only a parent can wait for a process, so poll. SIGKILL is sent each time, in case one of
        # them has started a new group since the last scan.
        while _send(process, number if number == signal.SIGKILL else 0):
            if given_up.wait(_POLL_INTERVAL):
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
        return False  # the id was reused, which happens only once the session is empty
    live, sent = _groups_in(process.pid), set()
    for group in live | {process.pid}:  # a scan can miss a process that has only just been forked
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group, number)
            sent.add(group)
    return bool(live & sent) or process.returncode is None


def _groups_in(session: int) -> set[int]:
    """The process groups of a session. Outside Linux, only the first one can be found.

    There can be several, because `timeout` and a shell's job control start their own. Zombies are
    left out, since a container may have no process that reaps them.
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
