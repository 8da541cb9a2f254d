"""Measure trio-agent beside its peers, and print the table. Linux only."""

import argparse
import fnmatch
import json
import os
import sys
import time
from pathlib import Path

from . import report
from .adapters import FLOOR, LIBRARIES, OURS
from .grid import ROOT, Grid
from .rows import WORKLOADS

CACHE = Path(os.environ.get("TRIO_AGENT_CACHE") or Path.home() / ".cache/trio-agent")


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", help="names, or patterns such as 'http-*' (default: every row)")
    add("--peers", nargs="*", choices=[*LIBRARIES.keys() - {OURS}, "all"],
        help="default: the fastest at each row; give none to measure trio-agent alone")  # fmt: skip
    add("--scale", nargs="+", type=float, default=[1], metavar="FACTOR",
        help="multiply each row's size; with several, show how the cost grows")  # fmt: skip
    add("--samples", type=int, default=5, help="at most this many for each figure (default: 5)")
    add("--json", type=Path, help="also write the figures to this file")
    add("--write", action="store_true", help="rewrite docs/performance.md and its chart")
    arguments = parser.parse_args()
    if arguments.write and (arguments.rows or arguments.scale != [1] or arguments.peers == []):
        parser.error("--write needs every row, at its own size, and peers")
    for pattern in arguments.rows:
        if not fnmatch.filter(WORKLOADS, pattern):
            parser.error(f"no row is named {pattern!r}; the rows are {', '.join(WORKLOADS)}")
    return arguments


def main():
    arguments = parse_arguments()
    patterns, began, failed = arguments.rows or ["*"], time.monotonic(), []
    names = [name for name in WORKLOADS if any(fnmatch.fnmatch(name, p) for p in patterns)]
    results = {scale: {} for scale in arguments.scale}
    with Grid(CACHE / "bytecode") as grid:
        for name in names:
            peers = WORKLOADS[name].rivals if arguments.peers is None else arguments.peers
            adapters = list(LIBRARIES) if "all" in peers else [OURS, *peers]
            adapters += [FLOOR] if arguments.peers != [] and WORKLOADS[name].floor else []
            for scale in arguments.scale:
                print(f"{time.monotonic() - began:4.0f} s  {name} x{scale:g}", file=sys.stderr)
                try:
                    results[scale][name] = grid.measure(
                        WORKLOADS[name], adapters, scale, arguments.samples
                    )
                except RuntimeError as error:
                    failed.append(str(error))
                if arguments.json:
                    arguments.json.write_text(json.dumps(results, indent=1) + "\n")

    for scale, rows in results.items():
        print(f"\n## At {scale:g} times the size\n\n{report.table(rows)}\n")
    if 1 in results:
        print(report.tally(results[1]))
    if len(results) > 1:
        print(f"\n## Growth\n\n{report.growth(results)}")
    if arguments.write and not failed:
        report.write(results[1], ROOT / "docs")
    return "\n".join(failed) or None


if __name__ == "__main__":
    sys.exit(main())
