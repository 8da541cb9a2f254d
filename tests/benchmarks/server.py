"""A model server on loopback. Given a path, it uses TLS, and writes its authority's file there.

It prints its address, then serves until its input closes. A request's path names the workload and
its scale: POST /http-long/1/v1/chat/completions.
"""

import asyncio
import functools
import re
import ssl
import sys

from msgspec import json

from . import chats
from .protocols import PROTOCOLS, chunk
from .rows import WORKLOADS
from .workloads import Script

_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: %b\r\n%b\r\n\r\n"


def json_reply(value):
    body = json.encode(value)
    return _HEAD % (b"application/json", b"content-length: %d" % len(body)) + body


def stream_head(protocol):
    return _HEAD % (protocol.stream_type, b"transfer-encoding: chunked")


@functools.cache
def stream_pieces(protocol, deltas):
    head, delta, tail = protocol.events(deltas)
    first, last = b"".join(map(protocol.framed, head)), b"".join(map(protocol.framed, tail))
    return [stream_head(protocol) + first, *[protocol.framed(delta)] * deltas, last + chunk(b"")]


@functools.cache
def script_for(name, scale):
    return Script(WORKLOADS[name].scaled(float(scale)))


async def respond(path, body, writer):
    _, name, scale, *_, endpoint = re.split("[/:]", path.partition("?")[0])
    if endpoint == "browse":
        writer.write(json_reply(await chats.browse(**json.decode(body))))
        return
    if endpoint not in PROTOCOLS:  # phaseo-agent-sdk looks its model up, once
        writer.write(json_reply({"models": []}))
        return
    script, protocol, request = script_for(name, scale), PROTOCOLS[endpoint], json.decode(body)
    workload = script.workload
    if workload.latency:
        await asyncio.sleep(workload.latency)
    if workload.feature == "served":
        writer.write(stream_head(protocol))
        async for events in chats.answer(request, workload.delta_gap):
            writer.write(b"".join(map(protocol.framed, events)))
        writer.write(chunk(b""))
    elif not workload.deltas:
        results = protocol.results(request)
        calls = script.next_calls(results[-1][0] if results else None)
        whole = 0 if calls else sum(len(str(text)) >= workload.result_bytes for _, text in results)
        text = None if calls else script.answer(whole)
        writer.write(json_reply(protocol.reply(calls, script.arguments, text)))
    elif workload.delta_gap:
        for piece in stream_pieces(protocol, workload.deltas):
            await asyncio.sleep(workload.delta_gap)
            writer.write(piece)
    else:
        writer.write(b"".join(stream_pieces(protocol, workload.deltas)))


async def serve_connection(reader, writer):
    try:
        while True:
            request_line, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().split("\r\n")
            headers = dict(line.lower().split(": ", 1) for line in lines if ": " in line)
            body = await reader.readexactly(int(headers.get("content-length", 0)))
            await respond(request_line.split()[1], body, writer)
            await writer.drain()
    except (asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
        pass
    finally:
        writer.close()


def tls_context(authority_file):
    import trustme

    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(authority_file)
    return context


async def main(authority_file=None):
    tls = authority_file and tls_context(authority_file)
    server = await asyncio.start_server(
        serve_connection, "127.0.0.1", 0, backlog=2048, limit=2**20, ssl=tls
    )
    port = server.sockets[0].getsockname()[1]
    print(f"{'https' if tls else 'http'}://127.0.0.1:{port}", flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
