"""Ctrl-C at any moment gives a bare `KeyboardInterrupt`, after cleanup."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import trio

from trio_agent import ToolCall, create_agent, define_tool
from trio_agent.stores import MemoryStore
from trio_agent.testing import ScriptedClient, run_seeded

from ..tools.test_process import alive
from .interrupting import SCENARIOS

ROOT = Path(__file__).parents[2]


def test_a_real_sigint_at_one_line_of_the_engine_after_another():
    stride = os.environ.get("TRIO_AGENT_STRIDE", "83")  # 1 tries every line
    command = [sys.executable, "-m", "tests.proofs.interrupting", stride, *SCENARIOS]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    *problems, tried = done.stdout.splitlines() or [0]
    assert (problems, done.stderr) == ([], "")
    assert int(tried) > 100


PROGRAM = """
import signal, subprocess, sys, threading, trio
from trio_agent import ToolCall, create_agent, define_tool
from trio_agent.testing import ScriptedClient

async def shell(input, context):
    context.defer(print, "cleaned")
    async with context.open_process("sleep 600 & echo $!; wait", shell=True) as process:
        await process.wait()

def thread(input, context):
    context.defer(print, "cleaned")
    context.signal.on_cancel((cancelled := threading.Event()).set)
    print(0, flush=True)
    cancelled.wait()

async def spin(input, context):
    context.defer(print, "cleaned")
    print(0, flush=True)
    while True:
        len("")

def isolated(input):
    import os
    print(os.getpid(), flush=True)
    while True:
        pass

signal.signal(signal.SIGINT, signal.default_int_handler)
name = sys.argv[1]
tool = define_tool(
    id="t", execute=globals()[name], isolation="process" if name == "isolated" else None
)
agent, client = create_agent(id="a", tools=[tool]), ScriptedClient(ToolCall("1", "t"))
try:
    trio.run(lambda: agent.run("hi", client=client))
except KeyboardInterrupt:
    print("interrupted")
"""


@pytest.mark.parametrize("name", ["shell", "thread", "spin", "isolated"])
def test_a_sigint_from_the_terminal_while_a_tool_is_at_work(name):
    with subprocess.Popen(
        [sys.executable, "-c", PROGRAM, name],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        process_group=0,
    ) as program:
        pid = int(program.stdout.readline())
        os.killpg(program.pid, signal.SIGINT)
        output = program.stdout.read()
    assert output == ("interrupted\n" if name == "isolated" else "cleaned\ninterrupted\n")
    assert not (pid and alive(pid))


def interrupt(*_):
    raise KeyboardInterrupt


async def interrupt_later(*_):
    await trio.sleep(1)
    raise KeyboardInterrupt


async def in_a_nursery(input):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(interrupt_later)


async def in_a_generator(input):
    yield "progress"
    raise KeyboardInterrupt


async def in_cleanup(input, context):
    context.defer(interrupt)


async def in_on_cancel(input, context):
    context.signal.on_cancel(interrupt)
    await trio.sleep_forever()


async def in_a_late_on_cancel(input, context):
    await succeed(input, context)
    context.signal.on_cancel(interrupt)
    trio.lowlevel.current_clock().jump(2)


async def succeed(input, context):
    context.deps.append(1)
    context.defer(context.deps.pop)
    return "ok"


def at_event(type, how=interrupt):
    return {"on_event": lambda event: how() if event.type == type else None}


TOOL_OPTIONS = {
    "task": {"execute": interrupt_later},
    "thread": {"execute": interrupt},
    "nursery": {"execute": in_a_nursery},
    "generator": {"execute": in_a_generator},
    "cleanup": {"execute": in_cleanup},
    "on_cancel": {"execute": in_on_cancel, "timeout": 1},
    "late on_cancel": {"execute": in_a_late_on_cancel, "timeout": 1},
    "on_tool_called": {"execute": None, "on_tool_called": interrupt},
    **{name: {name: interrupt_later} for name in ("timeout", "limiter", "require_approval")},
    **{name: {name: lambda value: interrupt()} for name in ("input_schema", "output_schema")},
}
AGENT_OPTIONS = {
    **{
        name: {name: interrupt_later}
        for name in (
            "instructions", "stop_when", "human_review", "parse_output", "shape_history",
            "input_guardrails", "parallel_guardrails", "output_guardrails",
            "run_middleware", "model_middleware", "tool_middleware",
        )
    },
    **{
        f"{how.__name__} at {type}": at_event(type, how)
        for type in ("run.started", "tool.started", "tool.completed", "run.completed")
        for how in (interrupt, interrupt_later)
    },
}  # fmt: skip


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("where", [*TOOL_OPTIONS, *AGENT_OPTIONS, "client", "sub-agent"])
def test_an_interrupt_raised_by_the_applications_own_code(where, streamed):
    held, store = [], MemoryStore()

    async def bystander(input, context):
        await succeed(input, context)
        await trio.sleep(5)

    tool = define_tool(id="t", **({"execute": succeed} | TOOL_OPTIONS.get(where, {})))
    calls = [ToolCall("1", "bystander"), ToolCall("2", "t", {"input": "go"})]
    if where == "sub-agent":
        tool = create_agent(id="t").as_tool(client=ScriptedClient(interrupt_later))
    tools = [define_tool(id="bystander", execute=bystander), tool]
    agent = create_agent(id="a", tools=tools, tool_concurrency=2, on_tool_error="return-to-model")
    client = ScriptedClient(calls, interrupt_later if where == "client" else "done")
    options = {"client": client, "store": store, "run_id": "r", "deps": held}
    options |= AGENT_OPTIONS.get(where, {})

    async def run():
        if not streamed:
            await agent.run("hi", **options)
            return
        async with agent.stream("hi", **options) as stream:
            await stream.result()

    async def main():
        with pytest.raises(KeyboardInterrupt):
            await run()
        assert held == []
        return await store.load("r")

    assert run_seeded(main).status == ("completed" if "run.completed" in where else "cancelled")
