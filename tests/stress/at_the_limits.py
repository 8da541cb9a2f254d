"""Runs at and far past each default limit, in a process that may use only so much."""

import resource
import sys

import trio

from tests.clients.server import STREAM_HEAD, chunk, connected, whole
from tests.scripts import failure, outcomes, run_calls, sleeper, told
from trio_agent import Final, ModelError, Run, create_agent, define_tool

MIB = 2**20


async def argument_bytes():
    for size, outcome in ((4 * MIB, "completed"), (4 * MIB + 1, "failed"), (60 * MIB, "failed")):
        arguments = '{"a": [' + "[]," * (size // 3 - 10) + "0]}"
        run = await run_calls(sleeper("t"), arguments=arguments.ljust(size))
        assert outcomes(run) == [outcome]
    assert "max_argument_bytes" in told(run)[0]


async def argument_depth():
    for depth, outcome in ((100, "completed"), (101, "failed"), (500_000, "failed")):
        run = await run_calls(sleeper("t"), arguments='{"a":' * depth + "1" + "}" * depth)
        assert outcomes(run) == [outcome]
    assert "max_argument_depth" in told(run)[0]


async def calls_per_turn():
    assert len(told(await run_calls(*[sleeper("t")] * 2000, tool_concurrency=2000))) == 2000
    for count in (2001, 100_000):
        await failure(run_calls(*[sleeper("t")] * count), ModelError, "max_calls_per_turn")


async def reply_bytes():
    async def endless(stream, received):
        await stream.send_all(STREAM_HEAD)
        for _ in range(2000):
            await stream.send_all(chunk(b"x" * MIB))

    large = whole({"choices": [{"message": {"content": "x" * 63 * MIB}}]})
    async with connected("chat:m", large, endless) as (client, _):
        agent = create_agent(id="a")
        assert len((await agent.run("go", client=client)).output) == 63 * MIB
        await failure(agent.run("go", client=client), ModelError, "max_reply_bytes")


async def result_chars():
    run = Run.from_json((await run_calls(sleeper("t", 0, "x" * 50 * MIB))).to_json())
    assert 200_000 < len(told(run)[0]) < 200_100
    assert len(run.steps[0].tool_results[0].result) == 50 * MIB


async def preliminary_results():
    async def chatty(input):
        for number in range(100_000):
            yield f"{number:20000}"
        yield Final("done")

    (result,) = (await run_calls(define_tool(id="t", execute=chatty))).steps[0].tool_results
    assert (len(result.preliminary_results), result.preliminary_results_dropped) == (1000, 99_000)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_AS, (1024 * MIB, 1024 * MIB))
    resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
    trio.run(globals()[sys.argv[1]])
