"""Certificates and proxies, on real sockets."""

import ssl
import sys

import httpx2
import pytest
import trio
import trustme

from trio_agent import ModelError
from trio_agent.clients import open_client
from trio_agent.clients._proxies import Proxies

from .replies import TEXT, answer
from .server import HELLO, Collector, serve

KEY = "sk-test-0123456789"


def certified(host):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(host).configure_cert(context)
    return authority, context


def trust(authority, monkeypatch, folder):
    authority.cert_pem.write_to_path(folder / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(folder / "ca.pem"))


@pytest.mark.parametrize(("host", "trusted"), [("127.0.0.1", False), ("example.com", True)])
async def test_a_bad_certificate_is_refused_for_good(host, trusted, monkeypatch, tmp_path):
    authority, context = certified(host)
    if trusted:
        trust(authority, monkeypatch, tmp_path)
    async with serve(answer("chat"), tls=context) as server, open_client("chat:m", server.url) as c:
        with pytest.raises(ModelError, match="TLS certificate") as caught:
            await c.generate(HELLO)
    assert (caught.value.retryable, server.requests) == (False, [])


async def test_a_trusted_certificate_is_accepted_and_its_connection_reused():
    authority, context = certified("127.0.0.1")
    ours = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(ours)
    async with (
        serve(answer("chat"), tls=context) as server,
        open_client("chat:m", server.url, ssl_context=ours) as client,
    ):
        for sink in (None, Collector(), None):
            assert (await client.generate(HELLO, sink)).text == TEXT
    assert server.connections == 1


async def test_the_environments_proxy_is_used_unless_no_proxy_says_not(monkeypatch):
    async with serve(answer("chat", "proxied")) as proxy, serve(answer("chat", "direct")) as server:
        monkeypatch.setenv("HTTP_PROXY", proxy.url.replace("//", "//me:p%40ss@"))
        cases = {"": "proxied", "example.com,127.0.0.1": "direct", "127.0.0.0/8": "direct"}
        for no_proxy, text in cases.items():
            monkeypatch.setenv("NO_PROXY", no_proxy)
            async with open_client("chat:m", server.url) as client:
                assert (await client.generate(HELLO, Collector())).text == text
    (request,) = proxy.requests
    assert request.target == f"{server.url}/chat/completions"
    assert request.headers["proxy-authorization"] == "Basic bWU6cEBzcw=="


@pytest.mark.parametrize(
    ("no_proxy", "url", "is_direct"),
    [
        ("example.com", "https://example.com", True),
        ("a.org, Example.com", "https://api.example.com", True),
        ("example.com", "https://notexample.com", False),
        ("*.example.com", "https://api.example.com", True),
        (".example.com", "https://example.com", False),
        ("example.com:443", "https://example.com", True),
        ("example.com:8080", "https://example.com", False),
        ("https://example.com", "https://example.com", True),
        ("http://example.com", "https://example.com", False),
        ("127.0.0.1:80", "http://127.0.0.1", True),
        ("127.0.0.0/31", "http://127.0.0.2", False),
        ("127.0.0.0/8", "http://localhost", False),
        ("::1", "http://[::1]:1", True),
        ("[::1]:8080", "http://[::1]:8080", True),
        ("::/64", "http://[::1]", True),
        ("a.org,*", "https://example.com", True),
    ],
)
def test_no_proxy_takes_names_ports_addresses_and_ranges(no_proxy, url, is_direct, monkeypatch):
    monkeypatch.setenv("all_proxy", "127.0.0.1:1")
    monkeypatch.setenv("no_proxy", no_proxy)
    assert (Proxies().for_url(httpx2.URL(url)) is None) == is_direct


async def test_a_socks_proxy_without_its_package_is_refused_on_entering(monkeypatch):
    monkeypatch.setenv("all_proxy", "socks5://127.0.0.1:1")
    monkeypatch.setitem(sys.modules, "socksio", None)
    with pytest.raises(ImportError, match=r"httpx2\[socks\]"):
        async with open_client("chat:m", "http://127.0.0.1:1"):
            pass


async def test_https_goes_through_a_proxys_tunnel_which_never_sees_the_key(monkeypatch, tmp_path):
    authority, context = certified("127.0.0.1")
    trust(authority, monkeypatch, tmp_path)

    async def tunnel(stream, received):
        await stream.send_all(b"HTTP/1.1 200 OK\r\n\r\n")
        await server.handle(
            trio.SSLStream(stream, context, server_side=True, https_compatible=True)
        )

    async with serve(tunnel) as proxy, serve(answer("chat"), tls=context) as server:
        monkeypatch.setenv("HTTPS_PROXY", proxy.url)
        async with open_client("chat:m", server.url, KEY) as client:
            assert (await client.generate(HELLO)).text == TEXT
    assert KEY not in repr(proxy.requests)
    assert [request.target for request in proxy.requests] == [server.url.removeprefix("https://")]
