"""Parses the arguments, runs the command, and reports any failure in one line."""

import argparse
import io
import logging
import pkgutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import trio

from trio_agent import AgentError, RunStatus

from .opening import import_agent
from .terminal import INTERRUPTED, CommandError, Terminal, complain


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        complain(f"{message} (see `{self.prog} --help`)")
        raise SystemExit(2)


class _Version(argparse.Action):
    def __call__(self, *_: object, **__: object) -> NoReturn:
        from importlib.metadata import version  # which would slow down every other command

        print("trio-agent", version("trio-agent"))
        raise SystemExit(0)


class _LogHandler(logging.Handler):
    """Replaces logging's default handler, to escape any model text that a record quotes."""

    def emit(self, record: logging.LogRecord) -> None:
        Terminal(sys.stderr).block(self.format(record))


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    logging.lastResort = _LogHandler(logging.WARNING)
    if sys.stdout is None:
        complain("standard output is closed")
        return 1
    sys.stdin = sys.stdin or io.StringIO()  # treat a closed standard input as an empty one
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    args = (parser := _parser()).parse_args(argv)
    if args.command == "chat:chat" and not (args.target or args.workspace or args.mcp):
        parser.error("chat needs MODULE:AGENT, or --workspace FOLDER for a coding agent")
    try:
        # Only this command's module is imported, so that it starts sooner.
        command = pkgutil.resolve_name(f"{__package__}.{args.command}")
        # Before Trio starts, so that the user's module may run a loop of its own.
        if getattr(args, "target", None) is not None:
            args.agent = import_agent(args.target)
        status: int = trio.run(command, args, Terminal(sys.stdout))
    except (Exception, KeyboardInterrupt, BaseExceptionGroup) as error:
        return _report(error)
    return status


def _report(error: BaseException) -> int:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, KeyboardInterrupt):
        return INTERRUPTED
    is_expected = isinstance(error, CommandError | AgentError | ValueError | ImportError | OSError)
    complain(str(error) if is_expected else f"{type(error).__name__}: {error}")
    return 1


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="trio-agent", description="Run LLM agents, and see what they did.")
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    def command(function: str, purpose: str) -> argparse.ArgumentParser:
        name = function.partition(":")[2]
        added = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        added.set_defaults(command=function)
        return added

    it = command("demo.command:demo", "watch an agent work through a ticket; needs no key")
    it.add_argument("prompt", nargs="?", help="what to ask the model that --model names")
    _add_model(it, required=False)
    it.add_argument("--folder", type=Path, help="what to index (default: trio-agent's source)")
    it.add_argument(
        "--output", type=Path, metavar="FILE", help="the trace (default: a new temporary file)"
    )

    it = command("chat:chat", "talk to your agent, or to a coding agent")
    _add_agent(it, nargs="?")
    it.add_argument("--store", metavar="URL", help="keep the runs, as in sqlite:///runs.db")
    it.add_argument(
        "--resume", nargs="?", const="", metavar="NAME", help="a conversation (default: the latest)"
    )
    _add_toolsets(it)

    it = command("runs:runs", "list the runs in a store, newest first")
    _add_store(it)
    it.add_argument("--status", choices=[status.value for status in RunStatus])
    it.add_argument("--agent", metavar="ID", help="only this agent's runs")
    it.add_argument("--limit", type=int, metavar="N", help="only the newest N")
    it.add_argument("--json", action="store_true", help="print a JSON array")

    it = command("runs:show", "print a run's conversation, and what it waits for")
    _add_run(it)
    it.add_argument("--json", action="store_true", help="print what Run.from_json reads")

    it = command("chat:resume", "continue a stored run, with your decisions")
    _add_run(it)
    _add_agent(it)
    _add_decisions(it)

    it = command("runs:deliver", "give a value to a run's context.wait_for")
    _add_run(it)
    it.add_argument("name", metavar="NAME", help="the name that the run waits for")
    it.add_argument("value", metavar="JSON", nargs="?", default="null", help="(default: null)")

    it = command("runs:cancel", "cancel a stored run, wherever it is running")
    _add_run(it)
    it.add_argument("--reason", metavar="TEXT", help="saved as the run's stop_reason")

    it = command("traces:trace", "write a run's timeline as one HTML page")
    _add_run(it)
    it.add_argument("--output", type=Path, metavar="FILE", required=True, help="the page to write")
    return parser


def _add_model(parser: argparse.ArgumentParser, *, required: bool) -> None:
    add = parser.add_argument
    add("--model", metavar="PROVIDER:NAME", required=required, help="such as openai:gpt-5.5")
    add("--base-url", metavar="URL", help="the server, if it is not the provider's own")
    add("--api-key-env", metavar="VARIABLE", help="the environment variable that holds the key")


def _add_agent(parser: argparse.ArgumentParser, **options: Any) -> None:
    add = parser.add_argument
    add("target", metavar="MODULE:AGENT", help="app:agent is `agent` in app.py", **options)
    _add_model(parser, required=True)


def _add_toolsets(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("tools", "For your agent, or the built-in one.").add_argument
    each: dict[str, Any] = {"action": "append", "default": []}
    add("--workspace", type=Path, metavar="FOLDER", help="files and a shell, with your approval")
    add("--sandbox", action="store_true", help="confine commands to the folder, with no network")
    add("--readable", **each, metavar="PATH", help="also let sandboxed commands read this")
    add("--pass-env", **each, metavar="VARIABLE", help="give commands this variable too")
    add("--skills", **each, metavar="FOLDER", help="offer the SKILL.md files under this")
    add("--mcp", type=Path, metavar="FILE", help="the servers of an mcpServers file")
    add("--history-tokens", type=int, metavar="N", help="summarise beyond this (default: 100000)")


def _add_store(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--store", metavar="URL", required=True, help="sqlite:///runs.db or postgresql://..."
    )


def _add_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the run's id")
    _add_store(parser)


def _add_decisions(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("decisions", "On a terminal, the rest are asked.").add_argument
    each: dict[str, Any] = {"action": "append", "default": [], "metavar": "CALL"}
    pair: dict[str, Any] = each | {"nargs": 2, "metavar": ("CALL", "JSON")}
    add("--approve", **each, help="let a call run, or accept a held reply")
    add("--edit", **pair, help="let a call run with another input")
    add("--reject", **each, help="refuse a call or a held reply")
    add("--reason", metavar="TEXT", help="what the model is told about the rejections")
    add("--result", **pair, help="supply the result of a manual or interrupted call")
    add("--rerun", **each, help="run an interrupted call again")
    add("--accept", action="store_true", help="accept the one reply that is held for review")
    add("--message", metavar="TEXT", help="add a user's message")
    add("--by", metavar="NAME", help="record who decided")
