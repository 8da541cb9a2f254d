"""Certificates and proxies, on real sockets."""

import ssl

import pytest
import trio
import trustme

from trio_agent import ModelError
from trio_agent.clients import open_client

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
