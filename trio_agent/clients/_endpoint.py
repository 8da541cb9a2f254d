"""Works out a client's address, key and headers from its arguments and the environment."""

import os
import re
from urllib.parse import SplitResult, urlsplit

import attrs

from .._core.errors import ModelError
from ._providers import Provider


@attrs.frozen
class Endpoint:
    """The server that a client's requests go to."""

    root: SplitResult = attrs.field(repr=False)
    """The client's `base_url`, with no slash at the end of its path."""
    provider: Provider = attrs.field(repr=False)
    """What the library knows about the provider."""

    def url(self, path: str, query: str = "") -> str:
        """Return `base_url` with `path` added to its path, and `query` to its query."""
        query = "&".join(filter(None, (self.root.query, query)))
        return self.root._replace(path=self.root.path + path, query=query).geturl()

    def origin(self, protocol: str) -> str:
        """Return the `Native.origin` for replies that this server sends on `protocol`."""
        # With a bare protocol such as `chat:`, only the whole address tells providers apart.
        named = self.provider.base_url or self.provider.url_variable
        place = self.root.hostname if named else self.root.netloc + self.root.path
        return f"{self.provider.name}/{protocol}@{place}"


@attrs.frozen
class Environment:
    """What environment variables add to the requests for one endpoint."""

    headers: dict[str, str] = attrs.field(factory=dict, repr=False)
    key: str | None = attrs.field(default=None, repr=False)
    # The header for `key`, if it is not the protocol's usual one.
    key_header: str | None = None
    # Added to the message of a 401 or 403, to say where the key came from.
    key_advice: str = ""
    # Whether the address is the provider's own, and so may be sent ambient credentials.
    is_own_address: bool = True


def _split(address: str, source: str) -> SplitResult:
    # These errors do not quote the address, because it may hold a secret.
    try:
        url = urlsplit(address.strip())
        valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        valid = False
    if not valid or not all("!" <= character <= "~" for character in address.strip()):
        raise ValueError(f"{source} must be an ASCII address such as 'https://example.com/v1'")
    if url.username is not None:
        raise ValueError(f"{source} must hold no credentials: use api_key or extra_headers")
    return url


def _server(url: SplitResult) -> tuple[str, str | None, int]:
    return url.scheme, url.hostname, url.port or (443 if url.scheme == "https" else 80)


def _own_addresses(provider: Provider) -> list[SplitResult]:
    """Return the addresses that may receive the environment's key, the preferred one first."""
    addresses = [urlsplit(provider.base_url)] if provider.base_url else []
    if provider.url_variable and (address := os.environ.get(provider.url_variable)):
        addresses.insert(0, _split(address, provider.url_variable))
    return addresses


def locate(provider: Provider, base_url: str | None) -> Endpoint:
    """Choose the address: `base_url`, else the environment's, else the provider's default."""
    if base_url is not None:
        url = _split(base_url, "base_url")
    elif addresses := _own_addresses(provider):
        url = addresses[0]
    else:
        other = f", or set {provider.url_variable}" if provider.url_variable else ""
        raise ValueError(f"{provider.name!r} has no default address: pass base_url{other}")
    path = url.path.rstrip("/")
    if provider.chat_path and not path and (base_url is None or provider.protocol != "chat"):
        path = urlsplit(provider.base_url or "").path
    if base_url is None and provider.protocol == "chat":
        path += provider.chat_path
    if provider.protocol == "messages" and not provider.cloud:
        path = path.removesuffix("/v1")
    elif provider.name == "azure" and path in ("", "/openai"):
        path = "/openai/v1"
    return Endpoint(url._replace(path=path, fragment=""), provider)


def _is_own_address(endpoint: Endpoint) -> bool:
    scheme, host, port = server = _server(endpoint.root)
    if (scheme, port) == ("https", 443) and re.fullmatch(endpoint.provider.own_hosts, host or ""):
        return True
    return server in map(_server, _own_addresses(endpoint.provider))


def read_environment(endpoint: Endpoint, has_key: bool) -> Environment:
    """Read the provider's variables. `has_key` says that the caller passed credentials."""
    provider = endpoint.provider
    variables = " or ".join(provider.key_variables)
    advice = "" if has_key else "No key was sent: pass api_key."
    if not _is_own_address(endpoint):
        if (variables or provider.cloud) and not has_key:
            advice += f" {variables or 'An ambient token'} goes only to the provider's own address."
        return Environment(key_advice=advice, is_own_address=False)
    headers = {
        header: value
        for header, name in provider.header_variables.items()
        if (value := os.environ.get(name))
    }
    if has_key:
        return Environment(headers)
    for name in provider.key_variables:
        if key := os.environ.get(name, "").strip():
            header = "authorization" if name == "ANTHROPIC_AUTH_TOKEN" else None
            return Environment(headers, key, header, f"The key came from {name}.")
    if provider.cloud or not variables:
        return Environment(headers, key_advice=advice)
    raise ModelError(f"No key for {provider.name}: set {variables}, or pass api_key.")
