"""`trio-agent demo`: starts the demo's server, runs its agent, and answers its pause."""

import argparse
import contextlib
from pathlib import Path
from typing import Any

import trio_agent
from trio_agent import AgentError, ModelClient, Run

from ..opening import client_for
from ..runs import summarise
from ..terminal import INTERRUPTED, CommandError, Style, Terminal
from ..timeline import Timeline
from ..traces import check_destination, save_trace
from .agent import Deps, agent
from .desk import Desk, open_desk
from .index import Index
from .script import PROMPT, Script


async def demo(args: argparse.Namespace, terminal: Terminal) -> int:
    _check_arguments(args)
    index = Index(args.folder or Path(trio_agent.__file__).parent)
    prompt = args.prompt or PROMPT
    opening = client_for(args) if args.model else contextlib.nullcontext(Script())
    async with opening as client, open_desk() as desk:
        _introduce(args.model, desk, index, terminal)
        terminal.line((Style.BOLD, "you    "), prompt)
        try:
            run = await _work(prompt, client, desk, index, Timeline(terminal, "model  "))
        except AgentError as error:
            if error.has_run and error.run.steps:
                save_trace(error.run, args.output, terminal)
            raise
    terminal.line()
    terminal.line((Style.BOLD, "Run:   "), summarise(run))
    save_trace(run, args.output, terminal)
    if not args.model:
        terminal.line(
            (Style.BOLD, "Next:  "),
            'trio-agent demo --model openai:gpt-5.5 "What is wrong with checkout?"',
        )
    return INTERRUPTED if run.status == "cancelled" else 0


def _check_arguments(args: argparse.Namespace) -> None:
    if not args.model and (args.prompt or args.base_url or args.api_key_env):
        raise CommandError("a prompt, --base-url or --api-key-env needs --model provider:name")
    if args.folder and not args.folder.is_dir():
        raise CommandError(f"there is no folder {args.folder}")
    if args.output:
        check_destination(args.output)


def _introduce(model: str | None, desk: Desk, index: Index, terminal: Terminal) -> None:
    part = (
        f"{model} drives the tools." if model else "The model's part is scripted; the rest is real."
    )
    terminal.line((Style.BOLD, "trio-agent demo. "), part)
    terminal.line((Style.DIM, f"Support desk: {desk.url}"))
    terminal.line((Style.DIM, f"Folder:       {index.root}"))
    terminal.line()


async def _work(
    prompt: str, client: ModelClient, desk: Desk, index: Index, timeline: Timeline
) -> Run[Any]:
    deps = Deps(desk, index, timeline.note)
    run = await timeline.follow(agent.stream(prompt, client=client, deps=deps))
    while run.pause is not None:
        saved, outputs = run.to_json(), {}
        timeline.note("run paused", f"saved as {len(saved):,} characters of JSON", Style.YELLOW)
        for pending in run.pause.pending_tool_calls:
            outputs[pending.call.id] = await desk.get("on-call")
        timeline.note("run continued", "from that JSON, with the tool's output", Style.YELLOW)
        run = await timeline.follow(
            agent.continue_stream(
                Run.from_json(saved), client=client, deps=deps, tool_outputs=outputs, by="the demo"
            )
        )
    return run
