import copy
import re
import shutil
import xml.etree.ElementTree as ElementTree

import pytest

from . import report, scenarios
from .adapters import FLOOR, OURS, find_adapter
from .grid import ROOT, Grid
from .rows import WORKLOADS
from .workloads import Script

# These need no server, and no other Python process.
IN_PROCESS = [
    name
    for name, workload in WORKLOADS.items()
    if not (workload.protocol or workload.latency > 0.1 or workload.store == "postgres")
    and workload.feature not in ("cli", "mcp", "temporal")
]
SIZES = [
    "turns", "width", "tools", "filters", "records", "progress", "deltas", "runs", "nested",
    "files", "messages",
]  # fmt: skip


def run_tiny(name, folder, tamper=lambda adapter: None, library=OURS):
    """Run one round, whose scenario raises unless the work was done."""
    workload = copy.copy(WORKLOADS[name])
    for size in SIZES:
        setattr(workload, size, min(getattr(workload, size), 3))
    script, kind = Script(workload), find_adapter(library, workload.feature)
    adapter = kind(script, database=f"sqlite:///{folder}/runs.db" if workload.store else "")
    adapter.define()
    tamper(adapter)
    scenario = getattr(scenarios, workload.scenario)(kind.runtime(), adapter, script)

    async def one_round():
        async with adapter:
            await scenario.prepare()
            await scenario.round()

    scenario.runtime.run(one_round)


@pytest.mark.parametrize("name", IN_PROCESS)
def test_each_row_does_its_work_at_a_tiny_size(name, tmp_path):
    run_tiny(name, tmp_path)


@pytest.mark.parametrize("name", [name for name in IN_PROCESS if WORKLOADS[name].floor])
def test_the_bare_loop_does_the_same_work(name, tmp_path):
    run_tiny(name, tmp_path, library=FLOOR)


@pytest.mark.parametrize(
    ("name", "answer"), [("short", "saw 1 results"), ("nested", "3"), ("search", "found")]
)
def test_a_row_whose_work_was_skipped_fails(name, answer, tmp_path):
    async def only_answer():
        return answer

    with pytest.raises(AssertionError, match=r"calls: wanted .*, got (0|\[\])"):
        run_tiny(name, tmp_path, lambda adapter: setattr(adapter, "run", only_answer))


@pytest.mark.parametrize(
    ("ours", "theirs", "floor", "missed"), [(4, 4, 1, False), (4, 1, 3.5, False), (4, 3, 3, True)]
)
def test_a_target_is_met_when_any_of_its_bounds_holds(ours, theirs, floor, missed):
    line = report.Line(WORKLOADS["progress"], "cpu", ours, "agno", theirs, floor)
    assert line.missed is missed


def test_a_measured_row_reaches_the_page_with_its_target_and_its_loss(tmp_path):
    with Grid(tmp_path / "bytecode") as grid:
        cells = grid.measure(WORKLOADS["http-long"], [OURS], scale=0.02, most_samples=1)
    cells["agno"] = {"cpu": cells[OURS]["cpu"] / 2}
    cells[FLOOR] = {"cpu": 0.000123}
    shutil.copy(ROOT / "docs/performance.md", tmp_path)

    report.write({"http-long": cells}, tmp_path, version=lambda package: "1")

    page = (tmp_path / "performance.md").read_text()
    assert "agno | 0.50x | 2x, **missed** |" in page
    assert re.search(r"0 of 1 targets are met.*`http-long`.*\| 123 µs \|", page, re.DOTALL)
    assert "0.50x" in ElementTree.parse(tmp_path / "images/performance.svg").getroot().itertext()
