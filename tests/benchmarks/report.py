"""Figures into Markdown tables, and into the manual's page."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from .adapters import FLOOR, LIBRARIES, OURS
from .chart import draw
from .rows import ALONE, COMPARED, OTHERS, WORKLOADS
from .workloads import Target, Workload

_LABELS = {
    "cpu": "CPU per {}", "wall": "time per {}", "memory": "memory per run",
    "stall": "longest stall", "delay": "delay", "disk": "bytes on disk",
    "p99": "a delta's delay, 99th percentile", "first": "the first delta's delay",
    "growth": "CPU of the last run over the tenth",
}  # fmt: skip
_COLUMNS = "row", "measure", "trio-agent", "best peer", "ratio", "target", "floor"
_MARKED = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- end of results -->)", re.DOTALL)


class Line(NamedTuple):
    """One metric of one row."""

    workload: Workload
    metric: str
    ours: float
    peer: str | None  # the best
    theirs: float | None
    floor: float | None  # a bare Trio loop's

    @property
    def ratio(self):
        return self.theirs / self.ours if self.peer and self.ours else None

    @property
    def target(self):
        return self.workload.targets[self.metric] or Target()

    @property
    def needed(self):
        """The most that would meet the target, or `None` if there is nothing to meet."""
        target = self.target
        bounds = [
            target.limit,
            target.ratio and self.theirs and self.theirs / target.ratio,
            target.over_floor and self.floor and self.floor * target.over_floor,
        ]
        return max(filter(None, bounds), default=None)

    @property
    def missed(self):
        return self.needed is not None and self.ours > self.needed

    @property
    def lost(self):
        return self.ratio is not None and self.ratio < 1

    @property
    def label(self):
        return _LABELS[self.metric].format(self.workload.per)

    def amount(self, value):
        if value is None:
            return "-"
        if self.metric == "growth":
            return f"{value:.2f}x"
        value, sizes = float(f"{value:.3g}"), self.metric in ("memory", "disk")
        units = {"MB": 1e6, "KB": 1e3} if sizes else {"s": 1, "ms": 1e-3, "µs": 1e-6}
        unit = next((unit for unit in units if value >= units[unit]), list(units)[-1])
        return f"{value / units[unit]:g} {unit}"

    def cells(self):
        """Every column that a table can have."""
        target = self.target
        bounds = [
            target.ratio and f"{target.ratio:g}x",
            target.limit and f"under {self.amount(target.limit)}",
            target.over_floor and f"{target.over_floor:g}x the floor",
        ]
        wanted = " or ".join(filter(None, bounds)) or "-"
        return {
            "row": f"`{self.workload.name}`: {self.workload.about}",
            "measure": self.label,
            "trio-agent": self.amount(self.ours),
            "best peer": f"{self.amount(self.theirs)}, {LIBRARIES[self.peer]}"
            if self.peer
            else "-",
            "ratio": f"{self.ratio:.2f}x" if self.ratio else "-",
            "target": f"{wanted}, **missed**" if self.missed else wanted,
            "floor": self.amount(self.floor),
        }


def lines(results, workloads):
    for workload in workloads:
        for metric in workload.targets if workload.name in results else ():
            cells = results[workload.name]
            values = {name: cell[metric] for name, cell in cells.items() if metric in cell}
            ours, floor = values.pop(OURS), values.pop(FLOOR, None)
            peer = min(values, key=values.get, default=None)
            yield Line(workload, metric, ours, peer, values.get(peer), floor)


def _markdown(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _table(lines, columns=_COLUMNS):
    rows, named = [], None
    for line in lines:
        cells = line.cells() | ({"row": ""} if line.workload is named else {})
        rows.append([cells[column] for column in columns])
        named = line.workload
    return _markdown(columns, rows)


def table(results):
    return _table(lines(results, WORKLOADS.values()))


def growth(results):
    """Our cost for each unit of a row's size, at each scale, against that at the first."""
    rows = []
    for name, workload in WORKLOADS.items():
        metric = next(iter(workload.targets))
        if metric in ("cpu", "wall", "disk", "delay") and all(name in r for r in results.values()):
            sized = {scale: workload.scaled(scale) for scale in results}
            costs = [
                results[scale][name][OURS][metric] * each.units / getattr(each, each.grows)
                for scale, each in sized.items()
            ]
            rows.append([name, workload.grows, *(f"{cost / costs[0]:.2f}" for cost in costs)])
    return _markdown(["row", "size", *(f"cost per unit at {scale:g}x" for scale in results)], rows)


def tally(results):
    met = [
        not line.missed for line in lines(results, WORKLOADS.values()) if line.needed is not None
    ]
    return f"{sum(met)} of {len(met)} targets are met."


def _setting(results, version):
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    measured = {name for cells in results.values() for name in cells} - {OURS, FLOOR}
    packages = ["trio", *sorted({LIBRARIES[name].split()[0] for name in measured})]
    return (
        f"Measured on {os.cpu_count()} cores of {processor[1] if processor else platform.machine()}"
        f", on Linux and Python {platform.python_version()}, with "
        f"{', '.join(f'{name} {version(name)}' for name in packages)}. "
        f"The load average, the benchmark's own included, was {os.getloadavg()[2]:.1f}."
    )


def write(results, docs, version=version):
    """Replace what is between the page's markers, and its chart."""
    compared = list(lines(results, COMPARED))
    parts = [
        f"{_setting(results, version)} {tally(results)}",
        "### Beside other libraries",
        _table(compared),
        "### What each feature costs",
        _table(lines(results, ALONE), ("row", "measure", "trio-agent", "target")),
        "### Other rows that miss a target, or where a peer is better",
        _table(line for line in lines(results, OTHERS) if line.missed or line.lost),
    ]
    page, text = docs / "performance.md", "\n\n".join(parts)
    rewritten, count = _MARKED.subn(lambda _: f"\n{text}\n\n", page.read_text())
    if count != 1:
        raise ValueError(f"{page} has lost its markers")
    page.write_text(rewritten)
    bars = [
        (line.workload.name, line.ratio, line.target.ratio)
        for line in compared
        if line.metric == "cpu" and line.ratio
    ]
    (docs / "images").mkdir(exist_ok=True)
    (docs / "images/performance.svg").write_text(draw(bars))
