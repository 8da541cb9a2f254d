"""How to reach a server, and which parts of its address are secret."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal
from urllib.parse import parse_qsl, urlsplit

import attrs
import httpx2

from ._http import StatusError, open_http, open_sse
from ._stdio import open_program

Path = str | os.PathLike[str]

_SHORTEST_SECRET = 8  # redacting shorter values would garble ordinary words
_WHAT_A_SERVER_IS = "an MCP server is an http(s) URL, or a command as a list of its words"


@attrs.frozen(repr=False)
class Transport:
    """One way to connect to a server."""

    open: Callable[[Callable[[], None]], contextlib.AbstractAsyncContextManager[Any]]
    """Gives a transport for the SDK's `Client`. Its argument is called if the server is lost."""
    client_options: Mapping[str, Any] = attrs.Factory(dict)


@attrs.frozen(repr=False)
class Address:
    """How to reach a server. Only `label` is safe to show."""

    label: str
    transport: Transport
    secrets: tuple[str, ...]
    fallback: Transport | None = None
    """What to try if the server does not speak `transport`."""

    def describe(self, error: BaseException) -> str:
        """The text of `error`, without secrets."""
        if isinstance(error, BaseExceptionGroup):
            return "; ".join(map(self.describe, error.exceptions))
        if isinstance(error, httpx2.HTTPStatusError):  # whose text has the whole URL
            error = StatusError(error.response.status_code)
        return self.redact(str(error) or type(error).__name__)

    def redact(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, "[redacted]")
        return text


def program(command: Sequence[Path], env: Mapping[str, str], cwd: Path | None) -> Address:
    """The address of a server that is started as a child process."""
    if not isinstance(command, list | tuple) or not command:
        raise TypeError(_WHAT_A_SERVER_IS)
    if not all(isinstance(each, str) for pair in env.items() for each in pair):
        raise TypeError("env's names and values must be strings")
    if os.name != "posix":
        raise NotImplementedError("stopping a server and its children needs a POSIX system")
    words = [os.fspath(word) for word in command]
    transport = Transport(functools.partial(open_program, words, dict(env), cwd))
    keys = [value for key, value in env.items() if re.search("(?i)key|token|secret|pass", key)]
    return Address(words[0], transport, _secrets(keys))


def endpoint(
    url: str,
    headers: Mapping[str, str],
    auth: httpx2.Auth | None,
    transport: Literal["http", "sse"] | None,
) -> Address:
    """The address of a server that is reached over HTTP."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError(_WHAT_A_SERVER_IS)
    if transport not in (None, "http", "sse"):
        raise ValueError(f"transport is 'http', 'sse' or None, not {transport!r}")
    for name, value in headers.items():
        if not isinstance(value, str) or not (value.isascii() and value.strip().isprintable()):
            raise ValueError(f"the value of the {name} header must be one line of ASCII text")
    sent = {name: value.strip() for name, value in headers.items()}
    keys = [value.rpartition(" ")[2] for value in sent.values()]
    keys += [parts.password or "", *(value for _, value in parse_qsl(parts.query))]
    http = Transport(lambda _on_lost: open_http(url, sent, auth))
    # Servers of that age do not expect the newer protocol's first request.
    sse = Transport(functools.partial(open_sse, url, sent, auth), {"mode": "legacy"})
    return Address(
        label=f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}",
        transport=sse if transport == "sse" else http,
        secrets=_secrets(keys),
        fallback=sse if transport is None else None,
    )


def _secrets(values: Sequence[str]) -> tuple[str, ...]:
    return tuple(value for value in values if len(value) >= _SHORTEST_SECRET)
