"""What `--workspace`, `--mcp` and `--skills` add to a chat: tools, an agent and a store."""

import argparse
import contextlib
import inspect
import os
from pathlib import Path
from typing import Any

import attrs

from trio_agent import (
    Agent,
    Tool,
    Toolset,
    Turn,
    clear_tool_results,
    combine_strategies,
    create_agent,
    summarize_history,
)
from trio_agent.toolsets import SandboxError, Workspace, open_workspace, skills

from .terminal import CommandError

_SKILL_FOLDERS = (".agents/skills", ".claude/skills")
_INSTRUCTIONS = """\
You are a careful programmer, working with a person at a terminal.
Read the code before you change it. Make the smallest change that does the job, in the style of the
project, and then run the tests that cover it. Use the file tools, not the shell, to read, search
and edit. Prefer simple commands, since the person may have to approve each one. If a call is
rejected, do not look for another way to do the same thing. End with a short report."""


async def open_toolsets(
    args: argparse.Namespace, stack: contextlib.AsyncExitStack
) -> list[Toolset]:
    """The toolsets that the arguments ask for. A workspace comes first."""
    toolsets: list[Toolset] = []
    folders = list(args.skills)
    if args.workspace is not None:
        opening = open_workspace(
            args.workspace, sandbox=args.sandbox, readable=args.readable, pass_env=args.pass_env
        )
        try:
            workspace: Workspace = await stack.enter_async_context(opening)
        except SandboxError as error:
            raise CommandError(str(error)) from None
        toolsets.append(workspace)
        folders += [path for name in _SKILL_FOLDERS if (path := workspace.folder / name).is_dir()]
    if folders:
        toolsets.append(skills(*folders))
    if args.mcp is not None:
        from trio_agent.integrations.mcp import open_servers

        servers = open_servers(args.mcp, workspace=args.workspace, require_approval=True)
        toolsets.append(await stack.enter_async_context(servers))
    return toolsets


def coding_agent(history_tokens: int) -> Agent[Any]:
    return create_agent(
        id="coder",
        instructions=_INSTRUCTIONS,
        on_tool_error="return-to-model",
        max_steps=200,
        max_repairs=5,
        shape_history=combine_strategies(
            clear_tool_results(max(history_tokens // 2, 1)), summarize_history(history_tokens)
        ),
    )


def with_toolsets(agent: Agent[Any], toolsets: list[Toolset]) -> Agent[Any]:
    async def tools(turn: Turn[Any]) -> list[Tool | Toolset]:
        own: Any = agent.tools(turn) if callable(agent.tools) else agent.tools
        own = await own if inspect.isawaitable(own) else own
        return [*([own] if isinstance(own, Tool | Toolset) else own or ()), *toolsets]

    return attrs.evolve(agent, tools=tools) if toolsets else agent


def default_store() -> str:
    """The URL of the user's own store of chats. It holds their code, so only they can open it."""
    state = Path(os.environ.get("XDG_STATE_HOME", ""))
    folder = (state if state.is_absolute() else Path.home() / ".local/state") / "trio-agent"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return f"sqlite:///{folder / 'chats.db'}"
