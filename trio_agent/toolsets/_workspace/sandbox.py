"""The bubblewrap command that confines a shell to one folder.

The sandbox starts with an empty file system, and is given only what is listed here. Showing the
whole of `/` read-only would not do: sockets under `/run` and `/tmp` can be used even so.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import trio

from trio_agent import open_process

_SYSTEM_FOLDERS = (
    "/bin", "/etc", "/lib", "/lib32", "/lib64", "/libx32", "/nix/store", "/opt", "/sbin", "/usr",
)  # fmt: skip
_SCRATCH = Path("/tmp")
_CHECK_TIMEOUT = 30


class SandboxError(RuntimeError):
    """`sandbox=True` was asked for, and commands cannot be confined."""


def sandbox_command(folder: Path, readable: Sequence[Path]) -> list[str]:
    """What to put before a program to run it in the sandbox. Raises `SandboxError`."""
    if (found := shutil.which("bwrap")) is None:
        raise SandboxError(
            "the sandbox needs bubblewrap, which is for Linux, and there is no `bwrap` on PATH: "
            "install it, as with `apt install bubblewrap`"
        )
    if (program := Path(found).resolve()).is_relative_to(folder):
        raise SandboxError(f"bubblewrap is at {program}, where a command could replace it")
    home = Path(os.path.expanduser("~")).resolve()
    if home.is_relative_to(folder):
        raise SandboxError(f"the sandbox must hide the home folder, and {folder} contains that")
    python = {Path(sys.prefix), Path(sys.base_prefix)}
    shown = [*sorted(each for each in python if not home.is_relative_to(each)), *readable]
    # What is inside the folder is there already, and a command could turn it into a link.
    shown = [each for each in shown if not each.is_relative_to(folder)]

    # No --die-with-parent: that follows the thread that started the program, and Trio's threads end
    # when they are idle. No --new-session either: `open_process` has made one with no terminal, and
    # stops the sandbox's first process through it, which ends every process in the sandbox.
    command = [str(program), "--unshare-all", "--cap-drop", "ALL"]
    for name in _SYSTEM_FOLDERS:
        command += ["--ro-bind-try", name, name]
    command += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", str(_SCRATCH)]
    covered = []
    if home.is_dir() and any(home.is_relative_to(name) for name in _SYSTEM_FOLDERS):
        covered.append(home)
    if folder.parent.is_relative_to(_SCRATCH) and folder.parent != _SCRATCH:
        covered.append(Path(*folder.parts[:3]))  # so that a write beside the folder fails
    for path in covered:
        command += ["--tmpfs", str(path)]
    for path in shown:
        command += ["--ro-bind", str(path), str(path)]
    command += ["--bind", str(folder), str(folder), "--chdir", str(folder)]
    for path in (*covered, Path("/")):
        command += ["--remount-ro", str(path)]
    for name in ("HOME", "TMPDIR"):
        command += ["--setenv", name, str(_SCRATCH)]
    return [*command, "--"]


async def check_sandbox(program: Sequence[str]) -> None:
    """Run an empty command with `program`. Raises `SandboxError` if that fails."""
    problem = b""
    with trio.move_on_after(_CHECK_TIMEOUT):
        async with open_process(
            [*program, ":"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        ) as process:
            assert process.stdout is not None
            problem = b"".join([data async for data in process.stdout])
            if await process.wait() == 0:
                return
    said = problem.decode(errors="replace").strip() or "it gave no reason"
    raise SandboxError(f"bubblewrap cannot make a sandbox on this machine: {said}")
