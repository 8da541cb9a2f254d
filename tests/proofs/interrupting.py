"""A program that sends itself a real SIGINT at one line after another of a run.

`python -m tests.proofs.interrupting STRIDE SCENARIO...` prints each line at which Ctrl-C went
wrong, and then the number of lines that it tried.
"""

import gc
import signal
import sys
import warnings
from pathlib import Path

import trio

import trio_agent
from trio_agent.testing import seeded_clock

from . import guarantees
from .actors import Do, FrailStore, Model
from .bookings import BOOKINGS, Booking
from .world import World

PACKAGE = Path(trio_agent.__file__).parent
TRACED = tuple(str(PACKAGE / folder) for folder in ("_core", "_schema", "_tools", "_engine"))


async def guard(text):
    await trio.sleep(1)


async def around_tool(input, context, call_next):
    return await call_next(input)


async def around_model(request, sink, call_next):
    return await call_next(request, sink)


TWO = [Do("task"), Do("generator", seconds=2), Do("limited")]
HOOKS = {"tool_middleware": around_tool, "model_middleware": around_model}
WORLDS = {
    "plain": (TWO, "run", "plain", None, {}),
    "stored stream": (TWO, "stream", "slow", FrailStore, {}),
    "failure": ([Do("task", "raise"), Do("task", seconds=2)], "run", "plain", None, {}),
    "continuation": ([Do("gated"), Do("manual")], "run", "plain", FrailStore, {}),
    "sub-agent": ([Do("child", child=(Do("task"),))], "run", "plain", FrailStore, {}),
    "eager": ([Do("safe"), Do("task")], "stream", None, None, {"eager_tools": True}),
    "guardrails": ([Do("task")], "stream", None, None, {"parallel_guardrails": guard}),
    "middleware": ([Do("task"), Do("thread")], "run", "plain", FrailStore, HOOKS),
}
SCENARIOS = [*WORLDS, *BOOKINGS]


def attempt(name, target):
    """Run the scenario, with SIGINT on first reaching `target`. Returns the lines reached."""
    lines, sent = {}, []

    def on_line(frame, event, _):
        place = frame.f_code.co_filename, frame.f_lineno
        if event == "line" and not sent:
            lines[place] = None
            if place == target:
                sent.append(True)
                sys.settrace(None)
                signal.raise_signal(signal.SIGINT)
        return on_line

    def on_call(frame, event, _):
        file = frame.f_code.co_filename
        wanted = file == target[0] if target else file.startswith(TRACED)
        return on_line if wanted else None

    async def traced(fn, *arguments, **options):
        sys.settrace(on_call)
        try:
            await fn(*arguments, **options)
        finally:
            sys.settrace(None)

    play, check = (booking_scenario if name in BOOKINGS else world_scenario)(name)

    async def main():
        await play(traced)
        await trio.lowlevel.checkpoint()

    try:
        trio.run(main, clock=seeded_clock())
    except KeyboardInterrupt:
        check()
    else:
        assert not sent, "the interrupt was swallowed"
    return list(lines)


def booking_scenario(name):
    booking = Booking(name)

    def check():
        booking.check(may_lose_a_result=True)
        trio.run(booking.check_store)

    return lambda traced: traced(booking.go_to_the_end), check


def world_scenario(name):
    calls, how, listener, store, options = WORLDS[name]
    world = World(Model([calls]), store and store(), tool_concurrency=2, **options)

    async def play(traced):
        while not world.run or world.run.status == "waiting_for_human":
            await traced(world.execute, how, listener, **world.decide([0]))

    return play, lambda: check_world(world)


def check_world(world):
    assert not world.violations, world.violations
    x = world.executions[-1]
    if x.events:
        guarantees.check_events(x)
    if world.store is not None:
        assert all(run.status != "running" for run in world.store._runs.values()), "still held"


def main(stride, *names):
    warnings.simplefilter("error")
    # Ctrl-C can come between a call and its await, in any Python code.
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    for name in names:
        attempt(name, None)  # which imports and compiles whatever is loaded on demand
    targets = [(name, line) for name in names for line in attempt(name, None)]
    targets = targets[:: int(stride)]
    for name, (file, line) in targets:
        try:
            attempt(name, (file, line))
        except BaseException as error:
            print(f"{Path(file).relative_to(PACKAGE)}:{line}, in {name}: {error!r}")
    gc.collect()
    print(len(targets))


if __name__ == "__main__":
    main(*sys.argv[1:])
