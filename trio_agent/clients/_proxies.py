"""Chooses a request's proxy from `HTTP_PROXY`, `HTTPS_PROXY`, `ALL_PROXY` and `NO_PROXY`."""

import importlib.util
import ipaddress
from urllib.request import getproxies

import httpcore2
import httpx2


class Proxies:
    """The environment's proxy settings, as they were when this was created.

    Raises:
        ValueError: A proxy variable is not an address.
        ImportError: One names a SOCKS proxy, and the package for that is missing.
    """

    def __init__(self) -> None:
        settings = getproxies()
        self._exceptions = settings.get("no", "").lower().replace(",", " ").split()
        schemes = () if "*" in self._exceptions else ("http", "https", "all")
        self._by_scheme = {each: _parse(settings[each]) for each in schemes if settings.get(each)}

    def for_url(self, url: httpx2.URL) -> httpcore2.Proxy | None:
        proxy = self._by_scheme.get(url.scheme) or self._by_scheme.get("all")
        return None if proxy is None or any(_covers(x, url) for x in self._exceptions) else proxy


def _parse(address: str) -> httpcore2.Proxy:
    try:
        proxy = httpx2.Proxy(address if "://" in address else f"http://{address}")
    except (ValueError, httpx2.InvalidURL):  # Its message may quote a password.
        raise ValueError("A proxy variable must be an http, https or socks5 address") from None
    if proxy.url.scheme.startswith("socks") and importlib.util.find_spec("socksio") is None:
        raise ImportError("A SOCKS proxy needs another package: pip install 'httpx2[socks]'")
    return httpcore2.Proxy(str(proxy.url), proxy.raw_auth)


def _covers(exception: str, url: httpx2.URL) -> bool:
    """Whether an entry of `NO_PROXY` covers `url`. A name also covers the names under it."""
    place = exception.removeprefix(f"{url.scheme}://").rstrip("/")
    if place.count(":") == 1 or "]" in place:  # A bare IPv6 address has no port.
        place = place.removesuffix(f":{url.port or (443 if url.scheme == 'https' else 80)}")
    try:
        network = ipaddress.ip_network(place.replace("[", "").replace("]", ""), strict=False)
        return ipaddress.ip_address(url.host) in network
    except ValueError:
        return url.host == place or url.host.endswith(f".{place.lstrip('*.')}")
