import random
import re
import tracemalloc

import pytest
import trio

from tests.toolsets.workspaces import running, until, use
from trio_agent import ToolPreliminaryResultEvent
from trio_agent.testing import call_tool
from trio_agent.toolsets import open_workspace


@pytest.fixture
async def workspace(tmp_path):
    async with open_workspace(tmp_path) as workspace:
        yield workspace


@pytest.fixture
def seconds():
    """A length of sleep by which the test's processes can be found."""
    return f"600.{random.SystemRandom().randrange(10**12)}"


async def start(workspace, command):
    return re.search(r"job_\w+", await use(workspace, "start_job", command=command))[0]


async def test_the_model_gets_both_outputs_and_the_exit_status(workspace, tmp_path):
    said = await use(workspace, "shell", command=r"pwd; cat; printf 'a\377' >&2; exit 3")
    assert said == f"{tmp_path}\na\ufffd\n[Exit status 3]"
    assert "signal 9" in await use(workspace, "shell", command="kill -9 $$")
    assert "could not be started" in await use(workspace, "shell", command="echo \0")
    assert "could not be started" in await use(workspace, "shell", command=": " + "x" * 3_000_000)


async def test_output_is_progress_while_the_command_runs(workspace, tmp_path):
    def on_event(event):
        if isinstance(event, ToolPreliminaryResultEvent):
            (tmp_path / "seen").touch()

    command = r"printf 'a\303'; until [ -e seen ]; do sleep 0.01; done; printf '\251'"
    called = await call_tool(workspace["shell"], {"command": command}, on_event=on_event)
    assert called.preliminary_results == ["a", "é"]


async def test_a_long_output_keeps_its_head_and_tail_in_flat_memory(workspace):
    tracemalloc.start()
    try:
        said = await use(workspace, "shell", command="echo a; head -c 100000000 /dev/zero; echo z")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert said.replace("\0", "") == "a\n\n[99,970,004 characters left out]\nz\n[Exit status 0]"
    assert peak < 20_000_000


async def test_commands_get_only_the_variables_that_are_passed(tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "secret")
    monkeypatch.setenv("WANTED", "yes")
    async with open_workspace(tmp_path, pass_env=["WANTED"]) as workspace:
        said = await use(workspace, "shell", command="echo $SOME_API_KEY$WANTED")
    assert said == "yes\n[Exit status 0]"


async def test_what_a_command_leaves_in_the_background_ends_with_it(workspace, seconds):
    said = await use(workspace, "shell", command=f"sleep {seconds} & echo done")
    assert (said, running(seconds)) == ("done\n[Exit status 0]", [])


async def test_a_timeout_leaves_no_process(tmp_path, seconds):
    async with open_workspace(tmp_path, timeout=0.1) as workspace:
        said = await use(workspace, "shell", command=f"sleep {seconds} | sleep {seconds}")
        assert said.endswith("[The command timed out after 0.1 s, and was stopped]")
        assert running(seconds) == []


async def test_a_cancellation_leaves_no_process(workspace, seconds):
    async with trio.open_nursery() as nursery:
        command = f"sleep {seconds} & sleep {seconds}; :"
        nursery.start_soon(call_tool, workspace["shell"], {"command": command})
        await until(lambda: len(running(seconds)) == 3)
        nursery.cancel_scope.cancel()
    assert running(seconds) == []


async def test_a_job_is_started_read_and_stopped(workspace, tmp_path, seconds):
    job = await start(workspace, f"trap 'echo bye; exit' TERM; sleep {seconds} & echo up; wait")
    with trio.fail_after(60):
        while (said := await use(workspace, "read_job", job=job, wait_seconds=0.02))[0] == "[":
            pass
    assert said == "up\n[Still running]"
    assert await use(workspace, "stop_job", job=job) == "bye\n[Stopped]"
    assert running(seconds) == []
    job = await start(workspace, "echo built; exit 2")
    assert await use(workspace, "read_job", job=job, wait_seconds=60) == "built\n[Exit status 2]"
    assert "There is no job" in await use(workspace, "read_job", job="job_1")
    assert "could not be started" in await use(workspace, "start_job", command="\0")


async def test_jobs_end_with_the_workspace_and_its_error_is_not_wrapped(tmp_path, seconds):
    with pytest.raises(KeyError):  # noqa: PT012
        async with open_workspace(tmp_path) as workspace:
            await start(workspace, f"sleep {seconds}")
            await until(lambda: running(seconds))
            raise KeyError
    assert running(seconds) == []
    assert "has been closed" in await use(workspace, "start_job", command="true")
