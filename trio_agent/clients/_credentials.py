"""The headers of a request, and the key or signature that authenticates it."""

import inspect
import re
from collections.abc import Awaitable, Callable, Mapping

import trio

from .._core.errors import ModelError
from ._endpoint import Endpoint, Environment
from ._protocol import Codec, HttpRequest, Signer

ApiKey = str | Callable[[], str | Awaitable[str]]
"""A key, or a plain or async function that returns the key for the current request."""

KEY_HEADERS = ("authorization", "x-api-key", "api-key", "x-goog-api-key")
_RESERVED_HEADERS = ("host", "content-length", "transfer-encoding", "upgrade")
_SECRET_NAMES = r"auth|key|token|secret|cookie|password|sig"
_DEFAULT_HEADERS = {
    "content-type": "application/json",
    # Compression makes some servers and proxies hold back a stream's events.
    "accept-encoding": "identity",
    "user-agent": "trio-agent",
}


def _header_value(name: str, value: object) -> str:
    # This error does not quote the value, because it may be a secret.
    if not isinstance(value, str) or not (value.isascii() and value.strip().isprintable()):
        raise ValueError(f"The value for {name} must be one line of ASCII text")
    return value.strip()


def _checked(headers: Mapping[str, str]) -> dict[str, str]:
    for name in map(str.lower, headers):
        if not re.fullmatch(r"[a-z0-9!#$%&'*+.^_`|~-]+", name) or name in _RESERVED_HEADERS:
            raise ValueError(f"{name!r} cannot be set as a header")
    return {name.lower(): _header_value(name, value) for name, value in headers.items()}


def _secrets_in(fields: Mapping[str, str]) -> set[str]:
    """Return the values that look secret, without a prefix such as `Bearer`."""
    return {
        value.split()[-1]
        for name, value in fields.items()
        if value.strip() and re.search(_SECRET_NAMES, name.lower())
    }


class Credentials:
    """Authenticates one client's requests.

    The methods add each secret that they use to the caller's `secrets`, so that the caller can
    remove it from errors.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        environment: Environment,
        key: ApiKey | None,
        signer: Signer | None,
        extra_headers: Mapping[str, str],
    ) -> None:
        self.advice = "" if signer else environment.key_advice
        self._signer = signer
        key = key or environment.key
        self._key = _header_value("api_key", key) if isinstance(key, str) else key
        self._key_header = environment.key_header
        self._headers = _checked({**_DEFAULT_HEADERS, **environment.headers, **extra_headers})
        query = dict(pair.partition("=")[::2] for pair in endpoint.root.query.split("&"))
        self.secrets = frozenset(_secrets_in(extra_headers) | _secrets_in(query))

    async def key(self, secrets: set[str], seconds: float) -> str | None:
        """Return the key for the current request. An `api_key` function has `seconds` to answer."""
        key = await _call(self._key, seconds) if callable(self._key) else self._key
        if key:
            secrets.add(key)
        return key

    async def authenticate(
        self, codec: Codec, url: str, body: bytes, key: str | None, secrets: set[str]
    ) -> HttpRequest:
        """Return the request with all of its headers."""
        headers = dict(self._headers)
        if key:
            name = self._key_header or codec.key_header
            headers.setdefault(name, f"Bearer {key}" if name == "authorization" else key)
        request = HttpRequest(url, codec.headers(headers), body)
        if self._signer is None:
            return request
        try:
            signature = _checked(await self._signer(request))
        except (ModelError, ImportError):
            raise
        except Exception as error:
            raise ModelError(f"The signer failed with {type(error).__name__}.") from error
        secrets |= _secrets_in(signature)
        return HttpRequest(url, {**request.headers, **signature}, body)


async def _call(function: Callable[[], str | Awaitable[str]], seconds: float) -> str:
    try:
        key = function()
        if inspect.isawaitable(key):
            with trio.fail_after(seconds):
                key = await key
        return _header_value("api_key", key)
    except Exception as error:
        raise ModelError(f"The api_key function failed with {type(error).__name__}.") from error
