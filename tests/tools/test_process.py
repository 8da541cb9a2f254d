import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import trio

from trio_agent import ToolTimeoutError, define_tool, open_process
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
            async with open_process(script, cleanup_timeout=0.05, **PIPED) as process:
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
    async with open_process(command, cleanup_timeout=60, stdout=subprocess.PIPE) as process:
        grandchild = int(await process.stdout.receive_some())
        assert os.getpgid(grandchild) != process.pid
    assert not alive(grandchild)


async def test_a_grandchild_gets_the_grace_period_though_its_parent_has_gone(tmp_path):
    child = "trap 'sleep 0.1; touch tidied; exit' TERM; echo ready; while :; do sleep 0.01; done"
    async with open_process(f"({child}) &", cleanup_timeout=60, cwd=tmp_path, **PIPED) as process:
        await process.stdout.receive_some()
        await process.wait()
    assert (tmp_path / "tidied").exists()


@pytest.mark.parametrize(
    ("trap", "grace", "by"), [("", 60, signal.SIGTERM), ("trap '' TERM;", 0.05, signal.SIGKILL)]
)
async def test_a_process_is_killed_only_if_terminating_it_fails(trap, grace, by):
    async with open_process(
        f"{trap} echo; exec sleep 600", cleanup_timeout=grace, **PIPED
    ) as process:
        await process.stdout.receive_some()
    assert process.returncode == -by


async def test_the_pipes_are_closed_afterwards():
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    async with open_process(["cat"], cleanup_timeout=60, **pipes) as process:
        pass
    assert [getattr(process, name).fileno() for name in pipes] == [-1, -1, -1]


async def environment(**options):
    async with open_process(["/usr/bin/env"], stdout=subprocess.PIPE, **options) as process:
        output = b"".join([chunk async for chunk in process.stdout])
    return dict(line.split("=", 1) for line in output.decode().splitlines())


async def test_a_program_inherits_harmless_variables_and_others_only_by_name(monkeypatch):
    monkeypatch.setattr(os, "environ", {"TZ": "UTC", "PGPASSWORD": "a", "GITHUB_TOKEN": "b"})
    assert await environment() == await environment(env=None) == {"TZ": "UTC"}
    assert await environment(pass_env=["GITHUB_TOKEN", "UNSET"], extra_env={"CI": "1"}) == {
        "TZ": "UTC",
        "GITHUB_TOKEN": "b",
        "CI": "1",
    }
    with pytest.raises(TypeError, match="list of names"):
        await environment(pass_env="GITHUB_TOKEN")


async def test_an_environment_that_is_given_is_used_as_it_is():
    assert await environment(env={"A_API_KEY": "x"}) == {"A_API_KEY": "x"}


async def test_a_missing_program_and_a_shared_group_are_refused():
    with pytest.raises(FileNotFoundError):
        await open_process(["/no/such/program"]).__aenter__()
    with pytest.raises(ValueError, match="process group"):
        await open_process(["true"], start_new_session=False).__aenter__()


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
            async with open_process(["sleep", "0.05"]) as process:
                return await process.wait()

    assert run_seeded(main) == 0


LEAVES_NOTHING = """
import os, trio
from trio_agent import open_process

async def main():
    before = os.listdir("/dev/fd")
    async with open_process(["sleep", "600"]):
        pass
    try:
        await open_process(["/no/such/program"]).__aenter__()
    except FileNotFoundError:
        assert os.listdir("/dev/fd") == before

trio.run(main)
os.waitpid(-1, os.WNOHANG)
"""


def test_no_watchdog_or_descriptor_is_left_after_the_block_or_a_failed_start():
    done = subprocess.run([sys.executable, "-c", LEAVES_NOTHING], capture_output=True, text=True)
    assert done.stderr.splitlines()[-1].startswith("ChildProcessError")


# Each process that must die prints its id.
KILLED = """
import os, re, signal, subprocess, sys, time, trio
from trio_agent import open_process, tool
from trio_agent._tools.watchdog import Watchdog
from trio_agent.testing import call_tool

async def shell(script):
    async with open_process(["bash", "-c", script]) as process:
        await process.wait()
        await trio.sleep_forever()

@tool(isolation="process")
def hold_the_gil():
    os.write(1, b"%d %d\\n" % (subprocess.Popen(["sleep", "600"]).pid, os.getpid()))
    re.match(r"(a+)+$", "a" * 60 + "b")

async def main():
    if sys.argv[1] == "early":
        Watchdog.watch = lambda self, pid: None  # as if the application died before this
    async with trio.open_nursery() as nursery:
        nursery.start_soon(shell, "trap '' TERM HUP; set -m; sleep 600 & echo $!; echo $$; wait")
        nursery.start_soon(shell, "sleep 600 & echo $!")
        nursery.start_soon(call_tool, hold_the_gil)
        await trio.to_thread.run_sync(input)
        if not os.fork():  # a copy of the application that lives on, until its input ends
            print("forked", flush=True)
            os.read(0, 1)
            os._exit(0)

trio.run(main)
"""


@pytest.mark.skipif(not Path("/proc/self/stat").exists(), reason="only Linux lists a session")
@pytest.mark.parametrize(("when", "by"), [("late", signal.SIGTERM), ("early", signal.SIGKILL)])
async def test_programs_workers_and_their_children_die_with_the_application(when, by):
    command = [sys.executable, "-W", "ignore", "-c", KILLED, when]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    output = b""
    async with open_process(command, env=os.environ, **pipes) as application:
        while output.count(b"\n") < 4:
            output += await application.stdout.receive_some()
        pids = [int(word) for word in output.split()]
        await application.stdin.send_all(b"\n")
        assert (await application.stdout.receive_some()).startswith(b"forked")
        assert all(map(alive, pids))
        application.send_signal(by)
        with trio.fail_after(60):
            while any(map(alive, pids)):  # noqa: ASYNC110
                await trio.sleep(0.02)
