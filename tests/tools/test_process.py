import os
import signal
import subprocess
from pathlib import Path

import pytest
import trio

from trio_agent import ToolTimeoutError, define_tool
from trio_agent._tools.process import open_process
from trio_agent.testing import call_tool, run_seeded

PIPED = {"shell": True, "stdout": subprocess.PIPE}


def alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout
    return state.strip()[:1] not in (b"", b"Z")


@pytest.mark.parametrize("leave", ["normally", "by an error", "cancelled"])
@pytest.mark.parametrize(
    "script",
    [
        "sleep 600 & echo $!; wait",
        "sleep 600 & echo $!",
        "trap '' TERM; sleep 600 & echo $!; wait",
        "trap '' TERM; sleep 600 & echo $!",
    ],
    ids=["waiting", "leader gone", "stubborn", "stubborn, leader gone"],
)
async def test_no_grandchild_is_alive_after_the_block(script, leave):
    with trio.CancelScope() as scope:
        try:
            async with open_process(script, 0.05, PIPED) as process:
                grandchild = int(await process.stdout.receive_some())
                if not script.endswith("wait"):
                    await process.wait()
                assert alive(grandchild)
                if leave == "by an error":
                    raise KeyError
                if leave == "cancelled":
                    scope.cancel()
                    await trio.sleep_forever()
        except KeyError:
            assert leave == "by an error"
    assert scope.cancelled_caught == (leave == "cancelled")
    assert process.returncode is not None
    assert not alive(grandchild)


@pytest.mark.skipif(not Path("/proc/self/stat").exists(), reason="only Linux lists a session")
async def test_a_grandchild_in_a_group_of_its_own_is_stopped_too():
    command = ["bash", "-c", "set -m; sleep 600 & echo $!; wait"]
    async with open_process(command, 60, {"stdout": subprocess.PIPE}) as process:
        grandchild = int(await process.stdout.receive_some())
        assert os.getpgid(grandchild) != process.pid
    assert not alive(grandchild)


async def test_a_grandchild_gets_the_grace_period_though_its_parent_has_gone(tmp_path):
    child = "trap 'sleep 0.1; touch tidied; exit' TERM; echo ready; while :; do sleep 0.01; done"
    async with open_process(f"({child}) &", 60, PIPED | {"cwd": tmp_path}) as process:
        await process.stdout.receive_some()
        await process.wait()
    assert (tmp_path / "tidied").exists()


@pytest.mark.parametrize(
    ("trap", "grace", "by"), [("", 60, signal.SIGTERM), ("trap '' TERM;", 0.05, signal.SIGKILL)]
)
async def test_a_process_is_killed_only_if_terminating_it_fails(trap, grace, by):
    async with open_process(f"{trap} echo; exec sleep 600", grace, PIPED) as process:
        await process.stdout.receive_some()
    assert process.returncode == -by


async def test_the_pipes_are_closed_afterwards():
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    async with open_process(["cat"], 60, pipes) as process:
        pass
    assert [getattr(process, name).fileno() for name in pipes] == [-1, -1, -1]


@pytest.mark.parametrize("options", [{}, {"env": None}])
async def test_keys_are_left_out_of_the_environment(monkeypatch, options):
    for name in ("OPENAI_API_KEY", "ANTHROPIC_AUTH_TOKEN", "KEPT"):
        monkeypatch.setenv(name, "x")
    script = 'echo "$OPENAI_API_KEY,$ANTHROPIC_AUTH_TOKEN,$KEPT"'
    async with open_process(script, 60, PIPED | options) as process:
        assert await process.stdout.receive_some() == b",,x\n"


async def test_an_environment_that_is_given_is_used_as_it_is():
    async with open_process("echo $A_API_KEY", 60, PIPED | {"env": {"A_API_KEY": "x"}}) as process:
        assert await process.stdout.receive_some() == b"x\n"


async def test_a_missing_program_and_a_shared_group_are_refused():
    with pytest.raises(FileNotFoundError):
        await open_process(["/no/such/program"], 1, {}).__aenter__()
    with pytest.raises(ValueError, match="process group"):
        await open_process(["true"], 1, {"start_new_session": False}).__aenter__()


async def test_a_timeout_stops_the_tools_process():
    processes = []

    async def execute(input, context):
        with trio.CancelScope(shield=True) as starting:
            async with context.open_process(["sleep", "600"]) as process:
                processes.append(process)
                starting.shield = False
                await process.wait()

    with pytest.raises(ToolTimeoutError):
        await call_tool(define_tool(id="t", execute=execute, timeout=0.05))
    assert processes[0].returncode == -signal.SIGTERM


def test_a_seeded_clock_waits_for_a_process():
    async def main():
        with trio.fail_after(60):
            async with open_process(["sleep", "0.05"], 1, {}) as process:
                return await process.wait()

    assert run_seeded(main) == 0
