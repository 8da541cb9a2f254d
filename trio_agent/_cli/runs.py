"""`runs`, `show`, `deliver` and `cancel`: the commands that need a store and no agent."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

import attrs

from trio_agent import Message, Run, RunSummary, ToolResult, Usage
from trio_agent.stores import open_store

from .decisions import parse_json, show_pause
from .opening import stored_run
from .terminal import CommandError, Style, Terminal, as_time, one_line


async def runs(args: argparse.Namespace, terminal: Terminal) -> int:
    async with open_store(args.store, create=False) as store:
        found = await store.list(status=args.status, agent_id=args.agent, limit=args.limit)
    if args.json:
        terminal.block(json.dumps([attrs.asdict(summary) for summary in found], indent=2))
    elif not found:
        terminal.line("No runs.")
    else:
        rows = [("RUN", "AGENT", "STATUS", "UPDATED", "DUE"), *map(_row, found)]
        if not any(row[-1] for row in rows[1:]):
            rows = [row[:-1] for row in rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        terminal.block("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))
    return 0


def _row(summary: RunSummary) -> tuple[str, ...]:
    status = "running (orphaned)" if summary.orphaned else summary.status
    due = "" if summary.due_at is None else as_time(summary.due_at) if summary.due_at else "now"
    names = one_line(summary.id), one_line(summary.agent_id)
    return *names, status, as_time(summary.updated_at), due


async def show(args: argparse.Namespace, terminal: Terminal) -> int:
    async with open_store(args.store, create=False) as store:
        run = await stored_run(store, args.run)
    if args.json:
        terminal.block(json.dumps(json.loads(run.to_json())))
        return 0
    terminal.line((Style.BOLD, run.id), f" of {run.agent_id}: ", summarise(run))
    names = {call.id: call.name for message in run.messages for call in message.tool_calls}
    results = {each.tool_call_id: each for step in run.steps for each in step.tool_results}
    for message in run.messages:
        _show_message(message, names, terminal)
        if result := results.pop(message.tool_call_id or "", None):
            _show_calls_inside(result, "  ", terminal)
    for result in results.values():  # these failed or were cancelled, so the model was not told
        terminal.line()
        _show_outcome(result, "", terminal)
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


def _show_calls_inside(result: ToolResult, indent: str, terminal: Terminal) -> None:
    for each in result.calls:
        _show_outcome(each, indent + "↳ ", terminal)


def _show_outcome(result: ToolResult, indent: str, terminal: Terminal) -> None:
    outcome: str = result.outcome
    if result.undo is not None:
        undone = result.undo.outcome == "completed"
        outcome += ", then undone" if undone else f", and its undo failed: {result.undo.error}"
    name, id = (Style.CYAN, result.tool_name), (Style.DIM, f" [{result.tool_call_id}] ")
    terminal.line(indent, name, id, outcome)
    _show_calls_inside(result, " " * max(len(indent), 2), terminal)


async def deliver(args: argparse.Namespace, terminal: Terminal) -> int:
    try:
        value = parse_json(args.value)
    except ValueError as error:
        raise CommandError(f"the value for {args.name!r}: {error}") from None
    async with open_store(args.store, create=False) as store:
        if not await store.deliver(args.run, args.name, value):
            raise CommandError(
                f"run {args.run} already has a delivery named {args.name!r}, and the first stands"
            )
    terminal.line("Delivered ", (Style.BOLD, args.name), " to ", args.run, ".")
    return 0


async def cancel(args: argparse.Namespace, terminal: Terminal) -> int:
    async with open_store(args.store, create=False) as store:
        await store.cancel(args.run, args.reason)
        run = await stored_run(store, args.run)
    terminal.line((Style.BOLD, run.id), ": ", summarise(run))
    if run.status not in ("cancelled", "completed"):
        terminal.line(
            "The request is saved. The process that has the run, or the next to continue it (such "
            "as `trio-agent resume`), undoes its calls and cancels it."
        )
    return 0


def summarise(run: Run[Any]) -> str:
    """A run's status and what it used, in a few words."""
    status = f"{run.status} ({run.stop_reason})" if run.stop_reason else run.status
    steps = f"{len(run.steps):,} step{'' if len(run.steps) == 1 else 's'}"
    return ", ".join([status, steps, *describe_usage(run.usage)])


def describe_usage(usage: Usage) -> Iterator[str]:
    """The tokens and the cost, each if it is known."""
    if usage.total_tokens:
        yield f"{usage.input_tokens:,} tokens in, {usage.output_tokens:,} out"
    if usage.cost is not None:
        yield f"${usage.cost:.4f}"
