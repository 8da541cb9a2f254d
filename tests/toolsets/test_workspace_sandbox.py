"""Each thing that the sandbox must stop is first shown to work without it."""

import os
import random
import shlex
import socket
import sys
import tempfile
from pathlib import Path

import pytest
import trio

from tests.toolsets.workspaces import running, until, use
from trio_agent.testing import call_tool
from trio_agent.toolsets import SandboxError, open_workspace

CACHE = Path(os.environ.get("TRIO_AGENT_CACHE") or Path.home() / ".cache" / "trio-agent")
OK = "[Exit status 0]"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name in ("project", "home"):
        (tmp_path / name).mkdir()
    (tmp_path / "home" / "key").write_text("private")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return tmp_path / "project"


@pytest.fixture
def bubblewrap(monkeypatch):
    assert (CACHE / "bubblewrap/bin/bwrap").exists(), "run .ci/install-bubblewrap"
    monkeypatch.setenv("PATH", f"{CACHE}/bubblewrap/bin:{os.environ['PATH']}")


async def shell(folder, command, **options):
    async with open_workspace(folder, **options) as workspace:
        return await use(workspace, "shell", command=command)


async def test_without_a_working_bubblewrap_the_workspace_does_not_open(folder, monkeypatch):
    monkeypatch.setenv("PATH", str(folder.parent))
    with pytest.raises(SandboxError, match="no `bwrap` on PATH"):
        await shell(folder, "true", sandbox=True)
    (broken := folder.parent / "bwrap").write_text("#!/bin/sh\necho no namespaces >&2; exit 1")
    broken.chmod(0o755)
    with pytest.raises(SandboxError, match="on this machine: no namespaces"):
        await shell(folder, "true", sandbox=True)
    with pytest.raises(SandboxError, match="must hide the home folder"):
        await shell(folder.with_name("home"), "true", sandbox=True)


@pytest.mark.server
async def test_only_the_folder_is_writable(folder, bubblewrap):
    (shared := folder.with_name("shared")).mkdir()
    (shared / "notes").write_text("public\n")
    (folder / "link").symlink_to(folder.parent)
    options = {"sandbox": True, "readable": [shared]}
    assert await shell(folder, "cat ../shared/notes > mine; echo > $(mktemp)", **options) == OK
    assert (folder / "mine").read_text() == "public\n"
    for path in ("../beside", "link/beside", "../shared/new"):
        assert "Read-only file system" in await shell(folder, f"echo > {path}", **options)
        assert not (folder / path).exists()
        assert await shell(folder, f"echo > {path} && rm {path}") == OK
    assert "0000000000000000" in await shell(folder, "grep CapEff /proc/self/status", **options)


@pytest.mark.server
async def test_the_home_folder_is_hidden(folder, bubblewrap):
    command = "cat ~/key ../home/key"
    assert await shell(folder, command) == f"privateprivate\n{OK}"
    assert "private" not in await shell(folder, command, sandbox=True)


@pytest.mark.server
@pytest.mark.parametrize("family", [socket.AF_INET, socket.AF_UNIX])
async def test_a_server_outside_cannot_be_reached(folder, bubblewrap, family):
    with socket.socket(family) as server, tempfile.TemporaryDirectory() as short:
        server.bind(("127.0.0.1", 0) if family == socket.AF_INET else f"{short}/socket")
        server.listen()
        code = f"import socket; socket.socket({family.value}).connect({server.getsockname()!r})"
        command = shlex.join([sys.executable, "-c", code])
        assert await shell(folder, command) == OK
        said = await shell(folder, command, sandbox=True)
    assert "ConnectionRefusedError" in said or "FileNotFoundError" in said


@pytest.mark.server
async def test_even_a_daemon_ends_with_its_command(folder, bubblewrap):
    seconds = f"600.{random.SystemRandom().randrange(10**12)}"
    command = f"setsid sh -c 'touch up; sleep {seconds}' & sleep {seconds}"
    async with open_workspace(folder, sandbox=True) as workspace, trio.open_nursery() as nursery:
        nursery.start_soon(call_tool, workspace["shell"], {"command": command})
        await until((folder / "up").exists)
        nursery.cancel_scope.cancel()
    assert running(seconds) == []


@pytest.mark.server
async def test_a_sandboxed_job_outlives_idle_threads_and_dies_with_the_application(
    folder, bubblewrap
):
    seconds = f"600.{random.SystemRandom().randrange(10**12)}"
    program = """
import os, threading, trio
from trio_agent.testing import call_tool
from trio_agent.toolsets import open_workspace
trio._core._thread_cache.IDLE_TIMEOUT = 0.05
async def main():
    async with open_workspace(".", sandbox=True) as workspace:
        await call_tool(workspace["start_job"], {"command": os.environ["JOB"]})
        while threading.active_count() > 2:
            await trio.sleep(0.05)
        await trio.sleep(0.5)
        open("idle", "w").close()
        await trio.sleep_forever()
trio.run(main)
"""
    job = f"setsid sleep {seconds} & until [ -e idle ]; do sleep 0.05; done; touch alive; wait"
    env = os.environ | {"JOB": job}
    process = await trio.lowlevel.open_process([sys.executable, "-c", program], cwd=folder, env=env)
    try:
        await until((folder / "alive").exists)
    finally:
        process.kill()
        await process.wait()
    await until(lambda: not running(seconds))
