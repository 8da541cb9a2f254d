"""Reads the files in which Claude Desktop, Claude Code, Cursor and VS Code list MCP servers."""

import json
import os
import re
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import dotenv
import json5

from ._address import endpoint, program

_VARIABLE = re.compile(r"\$\{([^{}]+)\}")
_URL_KEYS = ("url", "serverUrl", "httpUrl")
_JSON_NAMES: dict[type, str] = {str: "a string", list: "an array", dict: "an object"}
_TRANSPORTS = ("stdio", "local", "http", "streamablehttp", "sse")


class _UnsetError(ValueError):
    """The file uses an environment variable that is not set."""


@attrs.frozen(repr=False)
class Config:
    """A file's servers, and the values of its variables."""

    entries: Mapping[str, Any]
    """The servers that are not disabled, by name, as they are written."""
    _workspace: Path
    _inputs: Mapping[str, str]

    def options(self, name: str) -> dict[str, Any]:
        """Return the arguments of `open_tools` for one server.

        Raises `TypeError`, `ValueError` or `OSError` for a mistake in its entry. The message never
        quotes a value, which may be a secret.
        """
        if not isinstance(entry := self.entries[name], Mapping):
            raise TypeError("its entry must be an object")
        kind = entry.get("type", entry.get("transport", "http"))
        if (kind := re.sub("[-_]", "", str(kind).lower())) not in _TRANSPORTS:
            raise ValueError("its type must be stdio, http or sse")
        urls = [key for key in _URL_KEYS if entry.get(key)]
        if entry.get("command"):
            options = self._program_options(entry)
        elif urls:
            url = self._expand(_field(entry, urls[0], str))
            headers = {
                header: self._expand(value)
                for header, value in _field(entry, "headers", dict).items()
            }
            options = {"server": url, "headers": headers}
            options["transport"] = "sse" if kind == "sse" else None
            endpoint(url, headers, None, None)  # only to check them
        else:
            raise ValueError("its entry has neither a command nor a url")
        allowed = _field(entry, "includeTools", list) or _field(entry, "tools", list) or ["*"]
        refused = _field(entry, "disabledTools", list) + _field(entry, "excludeTools", list)
        if entry.get("tools") == [] or entry.get("includeTools") == []:
            allowed = []
        options["include"] = lambda tool: (
            tool not in refused and ("*" in allowed or tool in allowed)
        )
        return options

    def _program_options(self, entry: Mapping[str, Any]) -> dict[str, Any]:
        if entry.get("sandboxEnabled"):
            raise ValueError("it asks for VS Code's sandbox, and would run without one here")
        env = {}
        if env_file := _field(entry, "envFile", str):
            with self._path(env_file).open(encoding="utf-8-sig") as file:
                values = dotenv.dotenv_values(stream=file, interpolate=False)
            env = {name: value for name, value in values.items() if value is not None}
        for name, value in _field(entry, "env", dict).items():
            try:
                if value is not None:
                    env[name] = self._expand(value)
            except _UnsetError:
                if not _VARIABLE.fullmatch(value):  # otherwise it is unset for the server too
                    raise
        cwd = self._path(_field(entry, "cwd", str))
        written = _field(entry, "command", str)
        words = [self._expand(written)]
        # Cursor allows a whole command line here. But a program's path can hold spaces too.
        found = shutil.which(words[0]) or (cwd / os.path.expanduser(words[0])).exists()
        if " " in written and not found:
            words = [self._expand(word) for word in shlex.split(written)]
        words += [self._expand(word, own=env) for word in _field(entry, "args", list)]
        command = [os.path.expanduser(word) for word in words]
        program(command, env, cwd)  # only to check them
        return {"server": command, "env": env, "cwd": cwd}

    def _path(self, text: str) -> Path:
        return self._workspace / os.path.expanduser(self._expand(text))

    def _expand(self, value: Any, own: Mapping[str, str] = {}) -> str:
        """Replace the `${...}` in a value. `own` holds the variables that the server will have."""
        if isinstance(value, bool | int | float):
            return json.dumps(value)
        if not isinstance(value, str):
            raise TypeError("the values of args, env and headers must be strings")
        return _VARIABLE.sub(lambda match: self._look_up(match[1], own), value)

    def _look_up(self, variable: str, own: Mapping[str, str]) -> str:
        built_in = {
            "workspaceFolder": str(self._workspace),
            "workspaceRoot": str(self._workspace),
            "workspaceFolderBasename": self._workspace.name,
            "userHome": os.path.expanduser("~"),
            "cwd": os.getcwd(),
            "pathSeparator": os.sep,
            "/": os.sep,
        }
        if variable in built_in:
            return built_in[variable]
        if variable.startswith("input:"):
            if (name := variable.removeprefix("input:")) not in self._inputs:
                raise ValueError(f"it needs the input {name!r}: pass inputs={{{name!r}: ...}}")
            return self._inputs[name]
        name, has_default, default = variable.removeprefix("env:").partition(":-")
        if has_default:
            return os.environ.get(name) or default
        if name in own and name == variable and own[name] != os.environ.get(name):
            # As in mcp-remote's `--header Authorization:${KEY}`, the server expands it by itself.
            return f"${{{variable}}}"
        if name not in os.environ:
            raise _UnsetError(f"it needs ${{{variable}}}, which is not set")
        return os.environ[name]


def read_config(
    source: str | os.PathLike[str] | Mapping[str, Any],
    workspace: str | os.PathLike[str] | None,
    inputs: Mapping[str, str],
) -> Config:
    """Read a file, or take its parsed content. Raises `OSError` or `ValueError`."""
    content, project = source, Path.cwd()
    if not isinstance(source, Mapping):
        path = Path(source).expanduser().absolute()
        content = _parse(path)
        if path.name == ".mcp.json":
            project = path.parent
        elif path.parent.name in (".vscode", ".cursor") and path.parents[1] != Path.home():
            project = path.parents[1]
    if isinstance(content, Mapping) and isinstance(content.get("mcp"), Mapping):
        content = content["mcp"]  # VS Code's settings.json
    found = content.get("mcpServers", content.get("servers")) if isinstance(content, Mapping) else 0
    if not isinstance(content, Mapping) or not isinstance(found, Mapping):
        raise ValueError('a list of MCP servers needs an object under "mcpServers" or "servers"')
    defaults = {
        each["id"]: str(each["default"])
        for each in content.get("inputs") or ()
        if isinstance(each, Mapping) and "id" in each and "default" in each
    }
    return Config(
        {name: entry for name, entry in found.items() if not _is_disabled(entry)},
        project if workspace is None else Path(workspace).absolute(),
        defaults | dict(inputs),
    )


def _parse(path: Path) -> Any:
    data = path.read_bytes()
    try:
        return json.loads(data)  # far quicker, and it knows byte order marks
    except ValueError:
        try:
            return json5.loads(data.decode("utf-8-sig"))  # editors allow comments and extra commas
        except ValueError as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from None


def _is_disabled(entry: object) -> bool:
    return isinstance(entry, Mapping) and (
        bool(entry.get("disabled")) or entry.get("enabled") is False
    )


def _field(entry: Mapping[str, Any], key: str, kind: type) -> Any:
    """A field of an entry, or an empty value of its kind if it is missing or null."""
    if (value := entry.get(key)) is None:
        return kind()
    if not isinstance(value, kind):
        raise TypeError(f"its {key} must be {_JSON_NAMES[kind]}")
    return value
