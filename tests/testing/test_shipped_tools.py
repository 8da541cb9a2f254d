"""Sweeps of every example's tools and every shipped tool, which are correct and must pass."""

import contextlib
import datetime
import functools
import importlib.util
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.integrations.mcp_programs import command
from trio_agent import ToolCall, ToolTimeoutError, create_agent
from trio_agent._cli.demo import agent as demo
from trio_agent._cli.demo.desk import open_desk
from trio_agent._cli.demo.index import Index
from trio_agent.integrations.mcp import open_tools
from trio_agent.testing import ScriptedClient, call_tool, sweep_cancellation, sweep_tool
from trio_agent.toolsets import code_mode, open_workspace, skills, tool_search

EXAMPLES = Path(__file__).parents[2] / "docs/examples"
pytestmark = pytest.mark.server  # they start real programs, and are too slow for every test run


@functools.cache
def example(name):
    spec = importlib.util.spec_from_file_location(Path(name).name, EXAMPLES / f"{name}.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "tea").mkdir()
    (tmp_path / "tea/SKILL.md").write_text("---\nname: tea\ndescription: Make tea.\n---\nBoil.\n")
    (tmp_path / "tea/notes.md").write_text("green tea\n")
    return tmp_path


@pytest.mark.parametrize(
    ("name", "tool", "input"),
    [
        ("booking", "book", {"flight": "TP1"}),
        ("customer_service", "change_seat", {"seat": "4A"}),
        ("customer_service", "look_up_policy", {"topic": "bags"}),
        ("deploy", "deploy", {"version": "1", "environment": "production"}),
        ("evals", "count_stock", {"item": "kettle"}),
        ("parallel_research", "search", {"source": "docs"}),
        ("parallel_research", "search", {"source": "incidents"}),
        ("researcher", "search", {"words": "tea"}),
        ("researcher", "read", {"path": "tea/notes.md"}),
        ("shell_tool", "shell", {"command": "echo hello"}),
        ("triage", "fetch_ticket", {"ticket_id": "T-42"}),
    ],
)
def test_the_tools_of_the_examples_leak_nothing(name, tool, input, folder):
    deps = {"triage": {"T-42": "Help"}, "customer_service": SimpleNamespace(seats={"B": "1A"})}
    options = {"deps": deps.get(name, folder), "state": {"booking": "B"}, "seeds": [0]}
    assert sweep_tool(getattr(example(name), tool), input, **options) > 3


@pytest.mark.parametrize("tool", ["look_up_order", "refund"])
def test_the_tools_of_the_support_desk_leak_nothing(tool, folder, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES / "support_desk")
    module = example("support_desk/agent")
    account = module.Account(folder / "shop.db", "customer")
    account.open()
    assert sweep_tool(getattr(module, tool), {"order": "1042"}, deps=account, seeds=[0]) > 3


def test_the_example_tool_that_runs_a_sub_agent_leaks_nothing():
    module = example("flight_search")
    deps = module.Search("no flights", "LIS", "LHR", datetime.date(2027, 5, 4))
    client = ScriptedClient("[]", repeat=True)
    assert sweep_cancellation(lambda: call_tool(module.list_flights, deps=deps, client=client)) > 3


@pytest.mark.parametrize(
    ("tool", "input"),
    [
        (demo.fetch_ticket, {"ticketId": "T-42"}),
        (demo.index_repository, {"path": "."}),
        (demo.search_index, {"word": "tea"}),
        (demo.fetch_docs, {"service": "checkout"}),
        (demo.fetch_status, {"service": "checkout"}),
        (demo.fetch_incidents, {"service": "checkout"}),
        (demo.download_logs, {"service": "checkout"}),
    ],
    ids=lambda value: getattr(value, "id", ""),
)
def test_the_tools_of_the_demo_leak_nothing(tool, input, folder):
    async def scenario():
        async with open_desk() as desk:
            with contextlib.suppress(ToolTimeoutError):  # which is what download-logs shows
                await call_tool(tool, input, deps=demo.Deps(desk, Index(folder), print))

    assert sweep_cancellation(scenario, seeds=[0]) > 3


async def run_calls(toolset, calls):
    def reply(request):
        if (number := len(request.messages) // 2) == len(calls):
            return "done"
        name, input = calls[number]
        if "job" in input:
            input = input | {"job": re.search(r"job_\w+", request.messages[2].text)[0]}
        return ToolCall(str(number), name, input)

    agent = create_agent(id="a", tools=[toolset])
    run = await agent.run("go", client=ScriptedClient(reply, repeat=True))
    results = [result for step in run.steps for result in step.tool_results]
    assert [result.error for result in results] == [None] * len(calls)


@pytest.mark.parametrize(
    "calls",
    [
        [
            ("read_file", {"path": "tea/notes.md"}),
            ("edit_file", {"path": "tea/notes.md", "old": "green", "new": "black"}),
            ("write_file", {"path": "tea/notes.md", "content": "white tea"}),
        ],
        [("list_files", {}), ("search_files", {"pattern": "tea"})],
        [("shell", {"command": "echo hello"})],
        [
            ("start_job", {"command": "sleep 60"}),
            ("read_job", {"job": None, "wait_seconds": 0}),
            ("stop_job", {"job": None}),
        ],
    ],
    ids=lambda calls: calls[0][0],
)
def test_the_tools_of_a_workspace_leak_nothing(calls, folder):
    async def scenario():
        async with open_workspace(folder, require_approval=False) as workspace:
            await run_calls(workspace, calls)

    def reset():
        (folder / "tea/notes.md").write_text("green tea\n")

    assert sweep_cancellation(scenario, reset, seeds=[0]) > 3


def test_skills_search_and_code_mode_leak_nothing(folder):
    stock = [example("parallel_research").search]
    for toolset, *calls in [
        (
            skills(folder),
            ("load_skill", {"name": "tea"}),
            ("read_skill_file", {"name": "tea", "path": "notes.md"}),
        ),
        (tool_search(stock), ("search_tools", {"query": "search"})),
        (code_mode(stock), ("run_code", {"code": "await search(source='docs')"})),
    ]:
        assert sweep_cancellation(functools.partial(run_calls, toolset, calls), seeds=[0]) > 3


@pytest.mark.parametrize(
    ("arguments", "call"), [(["#"], ("a_b", {})), (["#", "tasks"], ("job", {"polls": 1}))]
)
def test_an_mcp_servers_tools_leak_nothing(arguments, call):
    async def scenario():
        async with open_tools(command("awkward", *arguments), include=[call[0]]) as tools:
            await run_calls(tools, [call])

    assert sweep_cancellation(scenario, seeds=[0]) > 3


async def test_the_evals_example_scores_both_prompts(capsys):
    await example("evals").main(None)
    assert capsys.readouterr().out.splitlines()[-3:-1] == [
        "brief: answers 1/3, tool use 0/3, cost $0.0030",
        "careful: answers 3/3, tool use 3/3, cost $0.0060",
    ]
