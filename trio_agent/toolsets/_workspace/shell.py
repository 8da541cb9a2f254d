"""Running a command, and the `shell` tool."""

import codecs
import contextlib
import io
import math
import os
import signal
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Sequence
from pathlib import Path

import attrs
import trio

from trio_agent import ToolContext, ToolError, open_process

from .output import Output

MAX_OUTPUT_CHARS = 30_000
_MAX_PROGRESS_CHARS = 8000
_PROGRESS_INTERVAL = 0.1
_STOP_TIMEOUT = 2  # seconds between SIGTERM and SIGKILL
_DRAIN_TIMEOUT = 2
# There is no terminal, and nobody to answer a question.
_PLAIN_OUTPUT = {
    "TERM": "dumb",
    "NO_COLOR": "1",
    "PAGER": "cat",
    "GIT_EDITOR": "true",
    "GIT_TERMINAL_PROMPT": "0",
    "PYTHONUNBUFFERED": "1",
}


@attrs.frozen
class Shell:
    """Runs commands in a folder. `program` is what goes before a command's text."""

    folder: Path
    program: Sequence[str]
    pass_env: Collection[str]
    timeout: float | None

    async def shell(self, command: str, context: ToolContext) -> str:
        """Run a shell command, and get its output and its exit status.

        Each command starts afresh in the workspace, with no input and no terminal. Whatever it
        starts is stopped when it ends, so use start_job for a server or a long task.

        Args:
            command: The command line.
        """
        output, unreported = Output(MAX_OUTPUT_CHARS), Output(_MAX_PROGRESS_CHARS)
        arrived = trio.Event()

        def collect(text: str) -> None:
            output.add(text)
            unreported.add(text)
            arrived.set()

        def report() -> None:
            if text := unreported.take():
                context.emit_progress(text)

        async def keep_reporting() -> None:
            nonlocal arrived
            while True:  # in batches, since a run keeps its calls' progress
                await arrived.wait()
                arrived = trio.Event()
                report()
                await trio.sleep(_PROGRESS_INTERVAL)

        status = None
        async with trio.open_nursery() as nursery:
            nursery.start_soon(keep_reporting)
            try:
                async with self.open_command(command, collect) as process:
                    with trio.move_on_after(self.timeout or math.inf):
                        status = await process.wait()
            finally:
                report()
            nursery.cancel_scope.cancel()
        if status is None:
            ending = f"The command timed out after {self.timeout:g} s, and was stopped"
            raise ToolError(with_note(output.take(), ending))
        return with_note(output.take(), describe_exit(status))

    @contextlib.asynccontextmanager
    async def open_command(
        self, command: str, on_output: Callable[[str], None]
    ) -> AsyncIterator[trio.Process]:
        """Run `command` for the length of a block. Raises `ToolError` if it cannot start."""
        # The pipe is ours so that it outlasts the process, and what is left in it can be read.
        reading, writing = os.pipe()
        with (
            contextlib.closing(trio.lowlevel.FdStream(reading)) as pipe,
            io.FileIO(writing, "w") as writer,
            lone_errors(),
        ):
            async with trio.open_nursery() as nursery, contextlib.AsyncExitStack() as stack:
                nursery.start_soon(_read_text, pipe, on_output)
                opening = open_process(
                    [*self.program, command],
                    cwd=self.folder,
                    stdout=writer,
                    stderr=writer,
                    pass_env=self.pass_env,
                    extra_env=_PLAIN_OUTPUT,
                    cleanup_timeout=_STOP_TIMEOUT,
                )
                try:
                    process = await stack.enter_async_context(opening)
                except (OSError, ValueError) as error:
                    raise ToolError(f"The command could not be started: {error}") from None
                writer.close()
                yield process
                await stack.aclose()
                # A daemon that has left the session may keep the pipe open for ever.
                nursery.cancel_scope.relative_deadline = _DRAIN_TIMEOUT


async def _read_text(pipe: trio.abc.ReceiveStream, on_output: Callable[[str], None]) -> None:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    async for data in pipe:
        on_output(decoder.decode(data))
    on_output(decoder.decode(b"", final=True))


@contextlib.contextmanager
def lone_errors() -> Iterator[None]:
    """Raise a nursery's only error as it is, so that callers need no `except*`."""
    try:
        yield
    except BaseExceptionGroup as group:
        if len(group.exceptions) > 1:
            raise
        error = group.exceptions[0]
    else:
        return
    context = error.__context__
    try:
        raise error
    finally:
        error.__context__ = context
        del error


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"Exit status {status}"
    return f"Exit status {128 - status}: ended by signal {-status} ({signal.strsignal(-status)})"


def with_note(output: str, note: str) -> str:
    return output.removesuffix("\n") + f"\n[{note}]" if output else f"[{note}]"
