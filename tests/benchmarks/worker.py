"""One adapter on one workload, in a process of its own.

It prints what can be measured only once, then one sample for each line that it reads, as JSON.
Imports are put off, so that the cold rows charge each library for all that it needs.
"""

import gc
import os
import sys
import time

from . import scenarios
from .adapters import find_adapter
from .rows import WORKLOADS
from .workloads import Script

SAMPLE_SECONDS = 0.2  # a sample repeats the workload until this much time has passed


def report(metrics):
    import json

    print(json.dumps(metrics), file=sys.__stdout__, flush=True)


def memory(field):
    with open("/proc/self/status") as status:
        return 1024 * next(int(line.split()[1]) for line in status if line.startswith(field))


def reset_peak_memory():
    with open("/proc/self/clear_refs", "w") as control:
        control.write("5")


def disk(database):
    """The bytes of every table and index, without the write-ahead log."""
    from contextlib import closing

    if database.startswith("sqlite:///"):
        from sqlite3 import connect

        database = database.removeprefix("sqlite:///")
        query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
    else:
        from psycopg import connect

        query = "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables"
    with closing(connect(database)) as connection:
        return int(connection.execute(query).fetchone()[0])


def check_bytecode():
    for module in list(sys.modules.values()):
        cached = getattr(getattr(module, "__spec__", None), "cached", None)
        if cached and not os.path.exists(cached):
            raise AssertionError(f"{cached} was not written, so this row would time the compiler")


async def measure_once(scenario, database):
    workload = scenario.workload
    if "disk" in workload.targets:
        empty = disk(database)
        await scenario.round()
        return {"disk": disk(database) - empty}
    await scenario.prepare()
    if "memory" not in workload.targets:
        return {}
    gc.collect()
    reset_peak_memory()
    before, scenario.runtime.together = memory("VmRSS"), True
    await scenario.round()
    scenario.runtime.together = False
    return {"memory": (memory("VmHWM") - before) / workload.runs}


async def measure_time(scenario):
    gc.collect()
    rounds, wall, cpu = [], time.perf_counter(), time.process_time()
    while time.perf_counter() - wall < SAMPLE_SECONDS and len(rounds) != scenario.most_rounds:
        rounds.append(await scenario.round() or {})
    cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    units = len(rounds) * scenario.workload.units
    own = {metric: scenarios.median([each[metric] for each in rounds]) for metric in rounds[0]}
    return {"cpu": cpu / units, "wall": wall / units, **own}


async def measure_stall(scenario):
    """The longest that a task which wakes every millisecond is kept waiting by this process."""
    runtime, gaps = scenario.runtime, []

    async def tick():
        while True:
            wall, cpu = time.perf_counter(), time.process_time()
            await runtime.sleep(0.001)
            gaps.append(min(time.perf_counter() - wall, time.process_time() - cpu))

    async def work():
        await runtime.sleep(0.002)
        await scenario.round()
        ticks = len(gaps)
        while len(gaps) == ticks:
            await runtime.sleep(0.001)

    gc.collect()
    await runtime.beside(tick, work)
    return {"stall": max(gaps)}


async def sample(scenario):
    metrics, wanted = {}, scenario.workload.targets
    if wanted.keys() - {"stall"}:
        metrics |= await measure_time(scenario)
    if "stall" in wanted and scenario.runtime.beside:
        metrics |= await measure_stall(scenario)
    return metrics


def main(name, workload_name, scale, base_url, database, temporal):
    workload = WORKLOADS[workload_name].scaled(float(scale))
    script, began = Script(workload), time.process_time()
    if (kind := find_adapter(name, workload.feature)) is None:
        return report(None)
    runtime, adapter = kind.runtime(), kind(script, base_url, database, temporal)
    adapter.define()
    scenario = getattr(scenarios, workload.scenario)(runtime, adapter, script)

    async def serve():
        async with adapter:
            report(await measure_once(scenario, database))
            for _ in sys.stdin:
                report(await sample(scenario))

    if not workload.cold:
        return runtime.run(serve)
    if workload.cold == "run":
        runtime.run(scenario.prepare)
    cpu = time.process_time() - began
    check_bytecode()
    return report({"cpu": cpu})


if __name__ == "__main__":
    sys.stdout = sys.stderr  # some libraries log there
    main(*sys.argv[1:])
