"""The kit finds each faulty tool, names the line at fault, and accuses no corrected twin."""

import contextlib
import functools
import inspect

import pytest

from trio_agent import ToolCall, create_agent
from trio_agent.testing import ScriptedClient, fuzz_tool, sweep_crashes, sweep_tool

from .tools import CANCELLED, FUZZED, KILLED

pytestmark = pytest.mark.server  # for its cost, and for `sleep` and `cat`


async def application(tool, input, store):
    def model(request):
        return "Done." if request.messages[-1].role == "tool" else ToolCall("c1", tool.id, input)

    agent, client = create_agent(id="clerk", tools=[tool]), ScriptedClient(model, repeat=True)
    run = await store.load("job")
    if run is None:
        await agent.run("Go", client=client, store=store, run_id="job")
    elif run.status == "running":
        await agent.continue_run(run, client=client, store=store)


def examine(build, pair, tool):
    if build in CANCELLED:
        sweep_tool(tool, pair.input)
    elif build in KILLED:
        scenario = functools.partial(application, tool, pair.input)
        sweep_crashes(scenario, check=pair.check, setup=pair.setup)
    else:
        fuzz_tool(tool)


@pytest.fixture(params=CANCELLED + KILLED + FUZZED, ids=lambda build: build.__name__)
def build(request):
    return request.param


@pytest.fixture
def pair(build, tmp_path):
    with contextlib.ExitStack() as stack:
        yield build(tmp_path, stack)


def test_a_faulty_tool_is_caught_and_its_line_is_named(build, pair):
    with pytest.raises(AssertionError) as caught:
        examine(build, pair, pair.faulty)
    lines, first = inspect.getsourcelines(build)
    marked = [number for number, line in enumerate(lines, first) if "# fault" in line]
    report = str(caught.value)
    assert any(f"tools.py:{number}," in report for number in marked), report


def test_a_corrected_twin_is_not_accused(build, pair):
    examine(build, pair, pair.twin)
