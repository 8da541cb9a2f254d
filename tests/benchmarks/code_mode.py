"""Times a script of 100 dependent lookups, with a model that answers at once.

    python tests/benchmarks/code_mode.py trio-agent
    python tests/benchmarks/code_mode.py pydantic-ai    # needs pydantic-ai-harness[code-mode]

The interpreter is another process, and its CPU time is included.
"""

import asyncio
import os
import resource
import statistics
import sys
import time

SCRIPT = "n = 0\nfor _ in range(100):\n    n = await lookup(n=n)\nn"
REPEATS = 30


async def lookup(n: int) -> int:
    """Give the next key."""
    return n + 1


def cpu_time():
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


async def measure(run_once):
    elapsed, cpu = [], []
    for _ in range(REPEATS):
        began = time.perf_counter(), cpu_time()
        assert await run_once() == "100"
        elapsed.append((time.perf_counter() - began[0]) * 1000)
        cpu.append((cpu_time() - began[1]) * 1000)
    for name, values in (("elapsed", elapsed), ("CPU", cpu)):
        print(f"{name}: median {statistics.median(values):.1f} ms, best {min(values):.1f} ms")


def ours():
    import trio

    from trio_agent import ToolCall, create_agent, tool
    from trio_agent.testing import ScriptedClient
    from trio_agent.toolsets import code_mode

    agent = create_agent(id="a", tools=[code_mode([tool(lookup)])])

    async def run_once():
        call = ToolCall("c", "run_code", {"code": SCRIPT})
        client = ScriptedClient(call, lambda request: request.messages[-1].text)
        return (await agent.run("go", client=client)).output

    trio.run(measure, run_once)


def theirs():
    os.environ.update(DO_NOT_TRACK="1", OTEL_SDK_DISABLED="true", PYDANTIC_AI_NO_BANNER="1")
    from pydantic_ai import Agent
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel
    from pydantic_ai_harness import CodeMode

    async def model(messages, _info):
        if len(messages) == 1:
            return ModelResponse([ToolCallPart("run_code", {"code": SCRIPT})])
        return ModelResponse([TextPart(str(messages[-1].parts[0].content))])

    agent = Agent(FunctionModel(model), tools=[lookup], capabilities=[CodeMode()])

    async def run_once():
        return (await agent.run("go")).output

    asyncio.run(measure(run_once))


if __name__ == "__main__":
    {"trio-agent": ours, "pydantic-ai": theirs}[sys.argv[1]]()
