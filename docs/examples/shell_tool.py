"""A shell tool that streams its output, and leaves no process behind however its call ends.

This shows how to write such a tool. `trio_agent.toolsets.open_workspace` has a ready-made one.
"""

import codecs
import subprocess
from collections import deque

import trio

from trio_agent import Final, ToolCall, ToolContext, ToolPreliminaryResultEvent, create_agent, tool
from trio_agent.testing import ScriptedClient

KEPT_BYTES = 20_000


# The command is the model's, and runs with this program's rights: a person should see it first.
@tool(timeout=60, cleanup_timeout=2, require_approval=True, on_error="return-to-model")
async def shell(command: str, context: ToolContext):
    """Run a shell command, and give its exit status and the end of its output."""
    tail = deque(maxlen=KEPT_BYTES)
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    async with context.open_process(
        command, shell=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        async for chunk in process.stdout:
            tail.extend(chunk[-KEPT_BYTES:])
            yield decoder.decode(chunk)
        status = await process.wait()
    yield Final({"status": status, "output": bytes(tail).decode(errors="replace")})


async def main():
    agent = create_agent(id="operator", tools=[shell])
    client = ScriptedClient(
        [ToolCall("c1", "shell", {"command": "echo building; sleep 0.1; echo testing"})],
        [ToolCall("c2", "shell", {"command": "sleep 600 & echo serving; wait"})],
    )
    run = await agent.run("Build it, then serve it.", client=client)
    while run.pause:
        [pending] = run.pause.pending_tool_calls
        print("$", pending.call.input["command"])
        async with agent.continue_stream(run, client=client, approvals=[pending.call.id]) as stream:
            async for event in stream.tools():
                if isinstance(event, ToolPreliminaryResultEvent):
                    print(event.result, end="")
                    if "serving" in event.result:
                        stream.cancel()  # which stops the shell, and its `sleep` too
            run = await stream.result()
    print(run.status)


if __name__ == "__main__":
    trio.run(main)
