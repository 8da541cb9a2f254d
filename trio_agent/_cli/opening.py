"""Turns a command's arguments into an agent, a client or a stored run."""

import argparse
import importlib
import os
import pkgutil
import sys
import traceback
from contextlib import AbstractAsyncContextManager
from typing import Any

from trio_agent import Agent, ModelClient, Run, Store

from .terminal import CommandError


def import_agent(target: str) -> Agent[Any]:
    """The agent that `module:name` names, looking in the current folder first."""
    module_name, _, name = target.partition(":")
    names = [*module_name.split("."), name]
    if module_name.endswith(".py") or not all(part and "/" not in part for part in names):
        raise CommandError(f"name the agent as module:variable, such as app:agent, not {target!r}")
    sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if f"{module_name}.".startswith(f"{missing}."):
            raise CommandError(f"there is no module {missing!r} here or installed") from None
        raise CommandError(
            f"importing {module_name!r} raised {type(error).__name__}: {error}{_place(error)}"
        ) from None
    try:
        agent = pkgutil.resolve_name(target)
    except (AttributeError, ValueError):
        agents = [key for key, value in vars(module).items() if isinstance(value, Agent)]
        raise CommandError(
            f"module {module_name!r} has no {name!r}; its agents are: {', '.join(agents) or 'none'}"
        ) from None
    if not isinstance(agent, Agent):
        raise CommandError(f"{target} is a {type(agent).__name__}, not an agent from create_agent")
    return agent


def _place(error: BaseException) -> str:
    """The innermost line of the user's own code that `error` passed through."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if frame.name == "<module>":
            return f" ({os.path.basename(frame.filename)}, line {frame.lineno})"
    return ""


def client_for(args: argparse.Namespace) -> AbstractAsyncContextManager[ModelClient]:
    from trio_agent.clients import open_client  # which would slow down the commands with no model

    key = None
    if args.api_key_env and not (key := os.environ.get(args.api_key_env)):
        # The name stays out of the message, in case the key itself was given in its place.
        raise CommandError("the environment variable that --api-key-env names is not set")
    return open_client(args.model, args.base_url, key)


async def stored_run(store: Store, run_id: str) -> Run[Any]:
    run = await store.load(run_id)
    if run is None:
        raise CommandError(f"this store has no run {run_id!r}: `trio-agent runs` lists them")
    return run
