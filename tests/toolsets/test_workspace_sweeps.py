"""Each tool is cancelled, and killed, at every point. The shell is never fuzzed."""

import os
import re

import pytest
import trio

from tests.toolsets.workspaces import running
from trio_agent import ToolCall, create_agent
from trio_agent.testing import (
    ScriptedClient,
    call_tool,
    fuzz_tool,
    sweep_cancellation,
    sweep_crashes,
    sweep_tool,
)
from trio_agent.toolsets import open_workspace, skills

OLD, NEW = "one\n", "one more\n"
SERVER = f"sleep 600.{os.getpid()}"
INPUTS = {
    "read_file": {"path": "a.txt"},
    "write_file": {"path": "a.txt", "content": NEW},
    "edit_file": {"path": "a.txt", "old": "one", "new": "one more"},
    "list_files": {},
    "search_files": {"pattern": "one"},
    "shell": {"command": f"{SERVER} & echo 'one more' > b.txt; mv b.txt a.txt; echo done"},
}
# The slower sweeps, and the fuzzing, are marked to keep them out of the default suite.
NAMES = [pytest.param(n, marks=[pytest.mark.server] if n == "shell" else []) for n in INPUTS]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/a.txt").write_text(OLD)
    return tmp_path / "project"


def tool_of(folder, name):
    async def opened():
        async with open_workspace(folder) as workspace:
            return workspace[name]

    return trio.run(opened)


@pytest.mark.parametrize("name", NAMES)
def test_a_cancelled_call_leaves_a_whole_file_and_nothing_else(folder, name):
    def check():
        assert (folder / "a.txt").read_text() in (OLD, NEW)
        assert list(folder.glob(".*")) == running(SERVER) == []
        (folder / "a.txt").write_text(OLD)

    assert sweep_tool(tool_of(folder, name), INPUTS[name], check=check, seeds=[0]) > 1


@pytest.mark.server
def test_jobs_that_are_cancelled_at_any_point_leave_no_process(folder):
    async def scenario():
        async with open_workspace(folder) as workspace:
            started = await call_tool(workspace["start_job"], {"command": SERVER})
            job = {"job": re.search(r"job_\w+", started.result)[0]}
            await call_tool(workspace["read_job"], job | {"wait_seconds": 0})
            await call_tool(workspace["stop_job"], job)

    assert sweep_cancellation(scenario, lambda: running(SERVER) == [], seeds=[0]) > 1


def one_by_one(calls):
    def reply(request):
        results = [message.text for message in request.messages if message.role == "tool"]
        if len(results) == len(calls):
            return "done"
        name, input = calls[len(results)]
        if "job" in input:
            input = input | {"job": re.search(r"job_\w+", results[0])[0]}
        return ToolCall(f"c{len(results)}", name, input)

    return reply


def application(folder, calls, ended):
    """Makes `calls` one by one. After a crash it goes on, and reruns whatever was interrupted."""

    async def scenario(store):
        async with open_workspace(folder, require_approval=False) as workspace:
            agent = create_agent(id="coder", tools=[workspace])
            options = {"client": ScriptedClient(one_by_one(calls), repeat=True), "store": store}
            if (run := await store.load("run")) is None:
                run = await agent.run("go", run_id="run", **options)
            elif run.status != "completed":
                run = await agent.continue_run(run, **options)
            if run.pause is not None:
                reruns = [each.call.id for each in run.pause.pending_tool_calls]
                run = await agent.continue_run(run, reruns=reruns, **options)
            ended.append(run.status)

    return scenario


@pytest.mark.server
@pytest.mark.parametrize("name", INPUTS)
def test_after_a_crash_a_change_is_made_exactly_once(folder, name):
    ended, changes = [], name in ("write_file", "edit_file", "shell")

    def check():
        assert (ended.pop(), (folder / "a.txt").read_text()) == (
            "completed",
            NEW if changes else OLD,
        )

    # No background process here: a simulated crash also kills the watchdog that would stop it.
    input = {"command": "echo 'one more' > a.txt"} if name == "shell" else INPUTS[name]
    calls = [("read_file", INPUTS["read_file"])] * changes + [(name, input)]
    scenario = application(folder, calls, ended)
    assert sweep_crashes(scenario, check, lambda: (folder / "a.txt").write_text(OLD)) > 2


@pytest.mark.server
def test_a_run_with_jobs_finishes_after_a_crash(folder):
    ended = []
    calls = [
        ("start_job", {"command": "echo up"}),
        ("read_job", {"job": None, "wait_seconds": 0}),
        ("stop_job", {"job": None}),
    ]
    assert sweep_crashes(application(folder, calls, ended), lambda: ended.pop() == "completed") > 2


@pytest.mark.server
@pytest.mark.parametrize("name", [name for name in INPUTS if name != "shell"])
def test_no_input_makes_a_file_tool_fail_the_run_or_write_outside(folder, name):
    assert fuzz_tool(tool_of(folder, name), max_examples=40) > 0
    assert list(folder.parent.iterdir()) == [folder]


@pytest.mark.server
def test_the_tools_of_skills_pass_the_sweep_and_the_fuzzer(folder):
    (folder / "SKILL.md").write_text("---\ndescription: A skill.\n---\nGo.")
    load, read = skills(folder)
    assert sweep_tool(load, {"name": "project"}, seeds=[0]) > 1
    assert sweep_tool(read, {"name": "project", "path": "a.txt"}, seeds=[0]) > 1
    assert all(fuzz_tool(each, max_examples=10) for each in (load, read))


@pytest.mark.server
def test_a_run_with_skills_gets_the_same_results_after_a_crash(folder):
    (folder / "SKILL.md").write_text("---\ndescription: A skill.\n---\nGo.")
    results = []
    calls = [
        ("load_skill", {"name": "project"}),
        ("read_skill_file", {"name": "project", "path": "a.txt"}),
    ]

    async def scenario(store):
        agent = create_agent(id="a", tools=[skills(folder)])
        options = {"client": ScriptedClient(one_by_one(calls), repeat=True), "store": store}
        if (run := await store.load("run")) is None:
            run = await agent.run("go", run_id="run", **options)
        elif run.status != "completed":
            run = await agent.continue_run(run, **options)
        results.append([(m.text[:3], m.pinned) for m in run.messages if m.role == "tool"])

    assert sweep_crashes(scenario, lambda: results.pop() == [("Go.", True), ("one", False)]) > 4
