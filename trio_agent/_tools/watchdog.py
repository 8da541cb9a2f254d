"""A small process that kills a program's session if the application dies.

The application holds the only writing end of a pipe, and the watchdog reads the other end. The
kernel closes the pipe however the application ends, so nothing has to run in the application or in
the program. `PR_SET_PDEATHSIG` would not do: it reaches only the program itself, and it fires when
the spawning thread ends, as Trio's threads do when they are idle.

The watchdog starts first, and is then told the program's id. In case the application dies just
before it can tell, the program inherits an empty pipe, the tag, by which the watchdog can find it.

It is a shell script because a shell starts in a millisecond, with a tenth of Python's memory.
"""

import contextlib
import io
import os
import subprocess
from collections.abc import AsyncIterator

import attrs
import trio

KILL_TIMEOUT = 5.0
"""Seconds to wait after SIGKILL, which does not end a process that is stuck in the kernel."""

# Arguments: the tag's descriptor in the program, and the application's session.
# Standard input is the pipe from the application, and standard output is the tag.
_SCRIPT = r"""
trap '' HUP INT TERM

inspect() {  # A process's name can hold anything, so count the fields after its last bracket.
    last=
    while read -r line; do last=$line; done < "$1/stat"
    set -- ${last##*)}
    state=$1 group=$3 session=$4 started=${20}
}

kill_session() {
    kill -s KILL -- "-$1"
    for attempt in 1 2 3 4 5 6 7 8 9 10; do  # Again, since a process may start a group meanwhile.
        found=
        for process in /proc/[0-9]*; do
            inspect "$process"
            [ "$session" = "$1" ] && kill -s KILL -- "-$group" && [ "$state" != Z ] && found=yes
        done
        [ "$found" ] || return
    done
}

if read -r program; then
    inspect "/proc/$program"
    program_started=$started
    read -r nothing
    inspect "/proc/$program"  # If the program ended long ago, its id may now be a stranger's.
    [ "${started:-$program_started}" = "$program_started" ] && kill_session "$program"
else
    for tagged in /proc/[0-9]*; do
        [ "$tagged/fd/$1" -ef "/proc/$$/fd/1" ] || continue
        inspect "$tagged"
        case $session in "" | "$$" | "$2") ;; *) kill_session "$session" ;; esac
    done
fi
"""

_open_pipes: set[io.FileIO] = set()


def _close_pipes() -> None:
    """A forked copy of the application must not keep the watchdogs waiting for it too."""
    while _open_pipes:
        _open_pipes.pop().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_pipes)


@attrs.frozen
class Watchdog:
    """A running watchdog, for one program."""

    tag: io.FileIO
    """The program must inherit this descriptor."""
    _pipe: io.FileIO

    def watch(self, pid: int) -> None:
        """Name the program, which must be the leader of a new session."""
        self._pipe.write(b"%d\n" % pid)
        self.tag.close()


@contextlib.asynccontextmanager
@trio.lowlevel.enable_ki_protection
async def open_watchdog() -> AsyncIterator[Watchdog]:
    """Run a watchdog until the block ends. Stop its program before then."""
    with contextlib.ExitStack() as stack:
        reading, writing = _open_pipe(stack)
        tag, unused = _open_pipe(stack)
        unused.close()
        process = await trio.lowlevel.open_process(
            ["/bin/sh", "-c", _SCRIPT, "trio-agent-watchdog", str(tag.fileno()), str(os.getsid(0))],
            stdin=reading,
            stdout=tag,
            stderr=subprocess.DEVNULL,
            env={},
            cwd="/",
            start_new_session=True,  # so that a signal to the application's group spares it
        )
        try:
            reading.close()
            yield Watchdog(tag, writing)
        finally:
            process.kill()
            # Shielded, so that a cancelled block leaves no zombie.
            with trio.CancelScope(shield=True, relative_deadline=KILL_TIMEOUT):
                await process.wait()


def _open_pipe(stack: contextlib.ExitStack) -> tuple[io.FileIO, io.FileIO]:
    reading, writing = os.pipe()
    ends = stack.enter_context(io.FileIO(reading)), stack.enter_context(io.FileIO(writing, "w"))
    _open_pipes.update(ends)
    stack.callback(_open_pipes.difference_update, ends)
    return ends
