import dataclasses
import os
import signal
import subprocess
import sys
import threading
import traceback

import pytest
import trio

from trio_agent import ToolContext, ToolError, ToolFailedError, ToolTimeoutError, define_tool, tool
from trio_agent.testing import call_tool

from .test_process import alive

LOCK = threading.Lock()


@tool(isolation="process")
def square(number: int):
    print("this must not disturb the answer")
    return {"square": number * number, "pid": os.getpid()}


@tool(isolation="process")
def locked():
    with LOCK:
        return os.getpid()


def isolated(fn, **options):
    return define_tool(id="isolated", execute=fn, isolation="process", **options)


async def written(path):
    while not path.exists() or not path.read_text().endswith("\n"):  # noqa: ASYNC110
        await trio.sleep(0.01)
    return [int(word) for word in path.read_text().split()]


async def test_a_decorated_function_runs_in_a_process_that_is_gone_afterwards():
    result = (await call_tool(square, {"number": 7})).result
    assert result["square"] == 49
    assert result["pid"] != os.getpid()
    assert not alive(result["pid"])


async def test_a_decorated_function_may_use_a_global_that_cannot_be_pickled():
    assert (await call_tool(locked)).result != os.getpid()


async def test_a_closure_gives_back_an_instance_of_the_very_same_class():
    @dataclasses.dataclass
    class Point:
        x: int

    offset, init, seen = 10, Point.__init__, []
    shift = isolated(
        lambda input: Point(input["x"] + offset),
        output_schema=lambda point: seen.append(type(point)) or point,
    )
    assert (await call_tool(shift, {"x": 1})).result == {"x": 11}
    assert seen == [Point]
    assert Point.__init__ is init


async def test_input_and_results_larger_than_a_pipe_get_through():
    result = await call_tool(isolated(lambda input: input["text"] * 2), {"text": "x" * 2**20})
    assert result.result == "x" * 2**21


async def test_cancellation_kills_an_endless_loop_and_what_it_started(tmp_path):
    def spin(input):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        child = subprocess.Popen(["sleep", "600"])
        (tmp_path / "pids").write_text(f"{os.getpid()} {child.pid}\n")
        while True:
            pass

    async with trio.open_nursery() as nursery:
        nursery.start_soon(call_tool, isolated(spin, cleanup_timeout=600))
        pids = await written(tmp_path / "pids")
        nursery.cancel_scope.cancel()
    assert [alive(pid) for pid in pids] == [False, False]


async def test_an_endless_loop_times_out():
    def spin(input):
        while True:
            pass

    with pytest.raises(ToolTimeoutError) as caught:
        await call_tool(isolated(spin, timeout=0.2))
    assert caught.value.run.steps[0].tool_results[0].outcome == "timed_out"


async def test_an_exception_comes_back_with_its_type_cause_and_traceback():
    class PickyError(Exception):
        def __init__(self, code, *, detail):
            super().__init__(f"{code}: {detail}")
            self.code = code

    def fail(input):
        raise PickyError(7, detail="no") from KeyError("why")

    with pytest.raises(ToolFailedError, match="PickyError: 7: no") as caught:
        await call_tool(isolated(fail))
    error = caught.value.__cause__
    assert (type(error), error.code, type(error.__cause__)) == (PickyError, 7, KeyError)
    assert traceback.extract_tb(error.__traceback__)[-1].name == "fail"


async def test_a_tool_error_goes_to_the_model():
    def refuse(input):
        raise ToolError("try a smaller number")

    result = await call_tool(isolated(refuse))
    assert (result.outcome, result.error) == ("failed", "try a smaller number")


async def test_a_tool_error_goes_to_the_model_though_its_cause_cannot_cross():
    def refuse(input):
        try:
            raise OSError(threading.Lock())
        except OSError as error:
            raise ToolError("try again later") from error

    result = await call_tool(isolated(refuse))
    assert (result.outcome, result.error) == ("failed", "try again later")


def _raise(error):
    raise error


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda input: os._exit(3), "exited with status 3"),
        (lambda input: sys.exit(0), "exited with status 0"),
        (lambda input: os.kill(os.getpid(), signal.SIGKILL), "killed by signal 9"),
        (lambda input: threading.Lock(), "cannot pickle '_thread.lock'"),
        (lambda input: _raise(KeyError(threading.Lock())), "KeyError: <unlocked"),
        (lambda input: LOCK.locked(), "must pickle the function.*_thread.lock"),
    ],
)
async def test_a_crash_or_a_value_that_cannot_cross_is_named(fn, message):
    with pytest.raises(ToolFailedError, match=message):
        await call_tool(isolated(fn))


def test_a_context_parameter_is_refused_at_definition():
    def typed(context: ToolContext): ...

    with pytest.raises(TypeError, match="context cannot cross"):
        tool(typed, isolation="process")
    with pytest.raises(TypeError, match="context cannot cross"):
        isolated(lambda input, context: None)


SCRIPT = """
import os, trio
from trio_agent import tool
from trio_agent.testing import call_tool

def helper():
    return 42

@tool(isolation="process")
def work():
    return helper()

print("started")
print(trio.run(call_tool, work).result)
try:
    os.waitpid(-1, os.WNOHANG)
except ChildProcessError:
    print("no children")
"""


def test_a_script_needs_no_main_guard_and_is_left_with_no_children(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True)
    assert (done.stdout, done.stderr) == (b"started\n42\nno children\n", b"")
