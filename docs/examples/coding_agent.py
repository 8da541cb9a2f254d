"""A coding agent that reads and edits the files of one folder, and runs commands there.

    python coding_agent.py --model anthropic:claude-sonnet-5-5 --folder myproject "Fix the tests"

It asks before each change and each command. A command can do all that your account can, unless you
pass `sandbox=True`. `trio-agent chat --workspace .` is the same agent, with a fuller interface.
"""

import argparse

import trio

from trio_agent import create_agent, summarize_history
from trio_agent.clients import open_client
from trio_agent.toolsets import open_workspace


async def main(task: str, model: str, base_url: str | None, folder: str) -> None:
    async with open_client(model, base_url) as client, open_workspace(folder) as workspace:
        agent = create_agent(
            id="coder", tools=[workspace], max_steps=100, shape_history=summarize_history(100_000)
        )
        run = await agent.run(task, client=client)
        while run.pause:
            pending = run.pause.pending_tool_calls[0]
            # `repr` spells out control characters, so that a model cannot redraw the terminal.
            question = f"{pending.call.name} {pending.input!r}\nAllow it? [y/n] "
            answer = await trio.to_thread.run_sync(input, question, abandon_on_cancel=True)
            decision = {"approvals" if answer == "y" else "rejections": [pending.call.id]}
            run = await agent.continue_run(run, client=client, **decision)
    print("".join(each for each in run.text if each.isprintable() or each == "\n"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task", nargs="?")
    parser.add_argument("--model", default="anthropic:claude-sonnet-5-5", help="provider:name")
    parser.add_argument("--base-url", help="the server, if it is not the provider's own")
    parser.add_argument("--folder", default=".")
    args = parser.parse_args()
    if args.task:
        trio.run(main, args.task, args.model, args.base_url, args.folder)
    else:
        parser.print_help()
