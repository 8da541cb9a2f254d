"""`trio-agent runs` and `trio-agent show`: reading a store."""

import argparse
import datetime
import json
from typing import Any

import attrs

from trio_agent import Message, Run, RunSummary
from trio_agent.stores import open_store

from .decisions import show_pause
from .opening import stored_run
from .terminal import Style, Terminal, one_line


async def runs(args: argparse.Namespace, terminal: Terminal) -> int:
    async with open_store(args.store, create=False) as store:
        found = await store.list(status=args.status, agent_id=args.agent, limit=args.limit)
    if args.json:
        terminal.block(json.dumps([attrs.asdict(summary) for summary in found], indent=2))
    elif not found:
        terminal.line("No runs.")
    else:
        rows = [("RUN", "AGENT", "STATUS", "UPDATED"), *map(_row, found)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        terminal.block("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))
    return 0


def _row(summary: RunSummary) -> tuple[str, str, str, str]:
    status = "running (orphaned)" if summary.orphaned else summary.status
    updated = datetime.datetime.fromtimestamp(summary.updated_at)
    return one_line(summary.id), one_line(summary.agent_id), status, f"{updated:%Y-%m-%d %H:%M:%S}"


async def show(args: argparse.Namespace, terminal: Terminal) -> int:
    async with open_store(args.store, create=False) as store:
        run = await stored_run(store, args.run)
    if args.json:
        terminal.block(json.dumps(json.loads(run.to_json())))
        return 0
    terminal.line((Style.BOLD, run.id), f" of {run.agent_id}: ", summarise(run))
    names = {call.id: call.name for message in run.messages for call in message.tool_calls}
    for message in run.messages:
        _show_message(message, names, terminal)
    if run.error:
        terminal.line()
        terminal.line((Style.RED, "error"))
        terminal.block(run.error, "  ")
    show_pause(run, terminal)
    return 0


def _show_message(message: Message, names: dict[str, str], terminal: Terminal) -> None:
    terminal.line()
    if message.tool_call_id is None:
        terminal.line((Style.BOLD, message.role))
    else:
        terminal.line(
            (Style.BOLD, names.get(message.tool_call_id, "tool")),
            (Style.DIM, f" [{message.tool_call_id}]"),
            (Style.RED, " error" if message.is_error else ""),
        )
    if message.text:
        terminal.block(message.text, "  ")
    for attachment in message.attachments:
        terminal.line((Style.DIM, f"  {attachment!r}"))
    for call in message.tool_calls:
        terminal.line(
            "  → ", (Style.CYAN, call.name), (Style.DIM, f" [{call.id}] "), call.arguments
        )


def summarise(run: Run[Any]) -> str:
    """A run's status and what it used, in a few words."""
    usage, steps = run.usage, len(run.steps)
    words = [
        f"{run.status} ({run.stop_reason})" if run.stop_reason else run.status,
        f"{steps:,} step{'' if steps == 1 else 's'}",
    ]
    if usage.total_tokens:
        words.append(f"{usage.input_tokens:,} tokens in, {usage.output_tokens:,} out")
    if usage.cost is not None:
        words.append(f"${usage.cost:.4f}")
    return ", ".join(words)
