"""`open_workspace`: puts the file, search, shell and job tools together, with their approvals."""

import contextlib
import functools
import logging
import os
import shutil
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs
import trio

from trio_agent import (
    CallCallback,
    Message,
    Offer,
    PendingToolCall,
    Tool,
    ToolError,
    Turn,
    tool,
)

from .._folder import Folder, MissingFileError
from .._skills import read_instructions
from .allowances import COMMANDS, FILE_CHANGES, is_allowed
from .files import Files
from .jobs import Jobs
from .sandbox import check_sandbox, sandbox_command
from .shell import Shell, lone_errors

logger = logging.getLogger("trio_agent")


class Workspace:
    """A toolset for one folder. `open_workspace` makes it.

    Give an agent the workspace itself, and choose among its tools with `active_tools`. Iterating
    it, or `workspace["shell"]`, gives single tools for tests. Those cannot see the conversation,
    so they honour no allowance, and know only the files that their own run has read.
    """

    def __init__(
        self,
        files: Files,
        tools: Iterable[Tool],
        require_approval: bool | CallCallback,
        instructions: str,
    ) -> None:
        self.folder: Path = files.folder.root
        """The folder, as an absolute path."""
        self._files = files
        self._tools = {
            each.id: attrs.evolve(each, require_approval=require_approval)
            if each.id in FILE_CHANGES + COMMANDS
            else each
            for each in tools
        }
        self._instructions = instructions

    def __repr__(self) -> str:
        return f"<Workspace {self.folder}>"

    def __iter__(self) -> Iterator[Tool]:
        return iter(self._tools.values())

    def __getitem__(self, id: str) -> Tool:
        return self._tools[id]

    def offer(self, turn: Turn[Any], /) -> Offer:
        """Give an agent the tools and instructions for `turn`. The agent calls this."""
        return Offer([self._bind(each, turn.messages) for each in self], self._instructions)

    async def preview(self, pending: PendingToolCall) -> str | None:
        """Show what a waiting call would do to a file, as the file is now. This changes nothing.

        Args:
            pending: One of `run.pause.pending_tool_calls`.

        Returns:
            A unified diff for `write_file` or `edit_file`. `None` for any other tool, or if the
            call would fail as things stand. The text is the model's, so escape it for display.
        """
        await trio.lowlevel.checkpoint()
        if pending.call.name in FILE_CHANGES:
            with contextlib.suppress(ToolError):
                diff = self._files.diff
                return await trio.to_thread.run_sync(diff, pending.call.name, pending.input)
        return None

    def _bind(self, unbound: Tool, messages: Sequence[Message]) -> Tool:
        """The tool for a turn, which knows what its conversation has read and allowed."""
        changes: dict[str, Any] = {}
        if unbound.id in FILE_CHANGES:
            work = getattr(attrs.evolve(self._files, messages=messages), unbound.id)
            changes["execute"] = lambda input, context: work(**input, context=context)
        if unbound.require_approval is not False:
            changes["require_approval"] = _unless_allowed(unbound, messages)
        return attrs.evolve(unbound, **changes) if changes else unbound


def _unless_allowed(unbound: Tool, messages: Sequence[Message]) -> Callable[..., Any]:
    """The tool's `require_approval`, for the calls that no allowance in `messages` covers."""
    option = unbound.require_approval
    asks: Callable[..., Any] = option if callable(option) else lambda _input: option

    @functools.wraps(asks, updated=())  # so that it gets a context only if `asks` takes one
    def require_approval(input: Any, *context: Any) -> Any:
        return not is_allowed(messages, unbound.id, input) and asks(input, *context)

    return require_approval


@contextlib.asynccontextmanager
async def open_workspace(
    folder: str | os.PathLike[str],
    *,
    require_approval: bool | CallCallback = True,
    sandbox: bool = False,
    readable: Iterable[str | os.PathLike[str]] = (),
    timeout: float | None = 600,  # noqa: ASYNC109
    pass_env: Collection[str] = (),
    agents_md: bool = True,
) -> AsyncIterator[Workspace]:
    """Give a model a shell and the files of one folder, for an `async with` block.

    However the block ends, cancellation included, its background jobs are stopped. This needs the
    `workspace` extra.

    Args:
        folder: The folder. The file tools reach nothing outside it, and commands start in it.
        require_approval: Whether `write_file`, `edit_file`, `shell` and `start_job` wait for a
            person, unless an allowance covers the call. As for any tool, it can be `fn(input)` or
            `fn(input, context)`.
        sandbox: With `True`, commands run under bubblewrap: they can write only in the folder, and
            have no home folder and no network. Otherwise they can do all that your account can.
        readable: More paths that sandboxed commands may read, such as a compiler's folder.
        timeout: Seconds after which a `shell` command is stopped. Jobs have no timeout.
        pass_env: The names of environment variables for commands, beyond `open_process`'s few.
        agents_md: Whether the folder's `AGENTS.md`, if it has one, is read now as instructions.

    Yields:
        The toolset.

    Raises:
        OSError: The folder does not exist.
        SandboxError: The sandbox was asked for, and cannot be had.
        TypeError: An argument has the wrong type.
        ValueError: `timeout` is not above zero, or `readable` is given without `sandbox`.
    """
    from .search import Search  # it needs the extra, and the rest of the package does not

    if isinstance(pass_env, str) or isinstance(readable, str | os.PathLike):
        raise TypeError("pass_env and readable each take a list")
    if timeout is not None and not timeout > 0:
        raise ValueError(f"timeout must be above 0, or None, not {timeout}")
    root = await trio.to_thread.run_sync(Folder.at, folder)
    program = await trio.to_thread.run_sync(_shell_program, root.root, sandbox, list(readable))
    if sandbox:
        await check_sandbox(program)
    instructions = await trio.to_thread.run_sync(_instructions, root, sandbox, agents_md)
    files, search = Files(root), Search(root)
    shell = Shell(root.root, program, tuple(pass_env), timeout)
    one_change = trio.CapacityLimiter(1)  # so that parallel runs cannot lose an edit
    with lone_errors():
        async with trio.open_nursery() as nursery:
            jobs = Jobs(shell, nursery)
            tools = [
                tool(files.read_file, read_only=True),
                tool(files.write_file, idempotent=True, parallel_safe=False, limiter=one_change),
                tool(files.edit_file, parallel_safe=False, limiter=one_change),
                tool(search.list_files, read_only=True),
                tool(search.search_files, read_only=True),
                tool(shell.shell, parallel_safe=False),
                tool(jobs.start_job, parallel_safe=False),
                tool(jobs.read_job, idempotent=True),
                tool(jobs.stop_job, idempotent=True, parallel_safe=False),
            ]
            yield Workspace(files, tools, require_approval, instructions)
            nursery.cancel_scope.cancel()


def _shell_program(folder: Path, sandbox: bool, readable: list[Any]) -> list[str]:
    if not sandbox:
        if readable:
            raise ValueError(
                "readable= is for sandbox=True: without it, commands can read anything"
            )
        return [shutil.which("bash") or "/bin/sh", "-c", "--"]
    paths = [Path(os.path.abspath(os.path.expanduser(each))) for each in readable]
    shell = shutil.which("bash", path="/usr/bin:/bin") or "/bin/sh"
    return [*sandbox_command(folder, paths), shell, "-c", "--"]


def _instructions(folder: Folder, sandbox: bool, agents_md: bool) -> str:
    text = f"Your workspace is the folder {folder.root}. Paths are relative to it."
    if sandbox:
        text += " Commands have no network, and only what they write in that folder is kept."
    try:
        if agents_md and (rules := read_instructions(folder, "AGENTS.md").strip()):
            text += f"\n\nThe workspace's AGENTS.md says:\n\n{rules}"
    except MissingFileError:
        pass
    except ToolError as error:
        logger.warning("left out the instructions of %s: %s", folder.root, error)
    return text
