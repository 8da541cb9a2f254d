"""Decides whether a request came directly from this machine.

An app that has no `identify` hook serves only such requests.
"""

import ipaddress
from urllib.parse import urlsplit

from starlette.requests import Request

# A proxy on this machine connects from loopback too, but it names the real client in a header.
_PROXY_HEADERS = frozenset(
    {"forwarded", "via", "x-real-ip", "x-client-ip", "true-client-ip", "cf-connecting-ip"}
)
_IN_PROCESS_CLIENT = "testclient"  # what Starlette's `TestClient` gives for an address


def is_local(request: Request) -> bool:
    headers, client = request.headers, request.client
    if client is not None and client.host != _IN_PROCESS_CLIENT and not _is_loopback(client.host):
        return False
    if any(name in _PROXY_HEADERS or name.startswith("x-forwarded-") for name in headers):
        return False
    try:
        host = urlsplit(f"//{headers.get('host', '')}").hostname or ""
        origin = urlsplit(headers.get("origin", "")).hostname
    except ValueError:
        return False
    if _is_loopback(host) or host.removesuffix(".").rpartition(".")[2] == "localhost":
        return True
    # Another site can point its own name at 127.0.0.1 ("DNS rebinding"), and its page's requests
    # then carry that name. A bare name such as `app` is a test client's, unless a page is there.
    return "." not in host and ":" not in host and origin != host


def _is_loopback(text: str) -> bool:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return False
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified
