"""Turns a server's listing into ordinary tools, and again whenever the listing changes."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any

import attrs
from mcp import types

from trio_agent import Tool, ToolContext

from ._connection import Connection
from ._session import Listing
from ._stdio import logger

OUTSIDE_AN_ID = re.compile(r"[^a-zA-Z0-9_-]")
ID_LENGTH = 64

Names = Collection[str] | Callable[[str], bool]


@attrs.define
class Catalog:
    """The tools that were chosen from one connection."""

    _connection: Connection
    _template: Tool
    """Has the options that all the tools share."""
    _seconds: float | None
    """Each call's timeout, if the connection enforces it instead of the template."""
    _prefix: str
    _include: Names | None
    _exclude: Names
    _needs_approval: Collection[str]
    _trust_hints: bool
    _ids: dict[str, str] = attrs.field(factory=dict, init=False)
    _listing: Listing = attrs.field(factory=Listing, init=False)
    _defined: dict[str, Tool | str] = attrs.field(factory=dict, init=False)
    """By the server's name: a tool, or the reason why there can be none."""

    def check_names(self) -> None:
        """Raise if an option names a tool that is missing, so that a typo cannot expose one."""
        listed = self._connection.listing.tools
        options = {"include": self._include, "exclude": self._exclude}
        for option, names in (options | {"require_approval": self._needs_approval}).items():
            if names is None or callable(names):
                continue
            if isinstance(names, str) or not isinstance(names, Collection):
                raise TypeError(f"{option} takes a list of names, not {names!r}")
            if unknown := [name for name in names if name not in listed]:
                raise ValueError(
                    f"{option} names {unknown}, but the server's tools are {[*listed]}"
                )
        self.tools()
        if isinstance(self._include, Collection):
            for name in self._include:
                if isinstance(reason := self._defined.get(name), str):
                    raise ValueError(f"cannot include the MCP tool {name!r}: {reason}")

    def tools(self) -> list[Tool]:
        """The tools as of the latest listing. One that has not changed stays the same object."""
        if (listing := self._connection.listing) is not self._listing:
            self._assign_ids(listing.tools)
            before = self._listing.tools
            self._defined = {
                name: self._defined[name]
                if name in self._defined and before[name] == entry
                else self._define(entry)
                for name, entry in listing.tools.items()
                if (self._include is None or _matches(self._include, name))
                and not _matches(self._exclude, name)
            }
            self._listing = listing
        return [tool for tool in self._defined.values() if isinstance(tool, Tool)]

    def _assign_ids(self, listed: Mapping[str, types.Tool]) -> None:
        """Give each new name an id, whatever their order. A name that is a valid id keeps it.

        An id is never reused, or a call that waits for approval could reach another tool.
        """
        plain = {
            name: self._prefix + OUTSIDE_AN_ID.sub("_", name)
            for name in listed
            if name not in self._ids
        }
        uses, taken = Counter(plain.values()), set(self._ids.values())
        for name, tool_id in plain.items():
            clashes = tool_id in taken or (uses[tool_id] > 1 and tool_id != self._prefix + name)
            if clashes or not 0 < len(tool_id) <= ID_LENGTH:
                tool_id = f"{tool_id[: ID_LENGTH - 9]}_{short_hash(name)}"
            self._ids[name] = tool_id

    def _define(self, entry: types.Tool) -> Tool | str:
        async def execute(input: dict[str, Any], context: ToolContext[Any]) -> Any:
            return await self._connection.call_tool(entry.name, input, context, self._seconds)

        hints = entry.annotations if self._trust_hints else None
        try:
            return attrs.evolve(
                self._template,
                id=self._ids[entry.name],
                description=entry.description or entry.title or "",
                parameters=entry.input_schema,
                execute=execute,
                require_approval=(
                    entry.name in self._needs_approval or self._template.require_approval
                ),
                read_only=bool(hints and hints.read_only_hint),
                idempotent=bool(hints and hints.idempotent_hint),
            )
        except (TypeError, ValueError, RecursionError) as error:
            logger.warning("left out the MCP tool %r: %r", entry.name, str(error))
            return str(error)


def short_hash(name: str) -> str:
    return hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]


def _matches(names: Names, name: str) -> bool:
    return names(name) if callable(names) else name in names
