"""Not a library, but a floor: the least that a turn of this shape can cost on Trio.

It has the nursery, the limiter, the channel and the timeout, and checks and builds arguments with
fastjsonschema and cattrs. It has no journal, events, context, limits or handling of errors.
"""

import functools
import importlib
import inspect
import math
from typing import get_type_hints

import cattrs
import fastjsonschema
import trio
from msgspec import json

from .. import workloads as w
from ..hosting import on_hypercorn
from ..runtimes import Trio
from ..tools import counter, json_schema, weather
from . import BaseAdapter

_GATHER_SECONDS = 0.06  # as in trio-agent's web app


class Adapter(BaseAdapter):
    runtime = Trio
    sleep = trio.sleep

    def define(self):
        self.tools = {fn.__name__: self.compile(fn) for fn in self.functions}

    def compile(self, function):
        validate = fastjsonschema.compile(json_schema(self.workload))
        build = cattrs.Converter().get_structure_hook(get_type_hints(function)["query"])
        if not inspect.iscoroutinefunction(function):
            function = functools.partial(trio.to_thread.run_sync, function)
        return function, validate, build

    async def run(self):
        script, results, last_id = self.script, [], None
        while True:
            if self.workload.latency:
                await trio.sleep(self.workload.latency)
            if not (calls := script.next_calls(last_id)):
                return script.answer(len(results))
            if self.feature == "approval":
                script.notes.append(calls)
            results += await self.turn(calls)
            last_id = calls[-1][0]

    async def turn(self, calls):
        limiter, results = trio.CapacityLimiter(len(calls)), {}
        send, receive = trio.open_memory_channel(math.inf)
        async with trio.open_nursery() as nursery:
            for id, name in calls:
                limiter.acquire_on_behalf_of_nowait(id)
                nursery.start_soon(self.call, id, name, send)
            while len(results) < len(calls):
                try:
                    id, value = receive.receive_nowait()
                except trio.WouldBlock:
                    id, value = await receive.receive()
                if id is None:
                    self.script.notes.append(value)
                else:
                    limiter.release_on_behalf_of(id)
                    results[id] = value
        return [results[id] for id, _ in calls]

    async def call(self, id, name, send):
        function, validate, build = self.tools[name]
        input = validate(json.decode(self.script.arguments))
        arguments = build(input["query"], str), input["limit"]
        with trio.move_on_after(30):
            if self.workload.progress:
                async for value in self.progress():
                    send.send_nowait((None, json.decode(json.encode(value))))
            result = await function(*arguments)
        send.send_nowait((id, json.encode(result).decode()))

    async def progress(self):
        for done in range(self.workload.progress):
            yield {"done": done}


class OverHttp(Adapter):
    """The same turn, with Chat Completions written by hand on httpx2's transport."""

    def define(self):
        super().define()
        self.httpx2 = httpx2 = importlib.import_module("httpx2")  # which `cold` must not pay for
        self.url, self.idle = httpx2.URL(f"{self.base_url}/chat/completions"), []

    async def connect(self):
        self.context = self.httpx2.create_ssl_context()

    async def post(self, messages, on_bytes):
        # A pool gets slower as it grows, so each request in flight has its own.
        if not self.idle:
            self.idle.append(self.httpx2.AsyncHTTPTransport(verify=self.context))
            self.stack.push_async_callback(self.idle[0].aclose)
        pool, body = self.idle.pop(), json.encode({"messages": messages})
        reply = await pool.handle_async_request(self.httpx2.Request("POST", self.url, content=body))
        async for data in reply.stream:
            on_bytes(data)
        await reply.aclose()
        self.idle.append(pool)

    async def run(self):
        messages = [{"role": "user", "content": w.PROMPT}]
        while True:
            await self.post(messages, (body := bytearray()).extend)
            message = json.decode(body)["choices"][0]["message"]
            if not (calls := [(each["id"], "lookup_0") for each in message.get("tool_calls", ())]):
                return message["content"]
            messages.append(message)
            for (id, _), result in zip(calls, await self.turn(calls), strict=True):
                messages.append({"role": "tool", "tool_call_id": id, "content": result})

    async def stream(self, on_delta, messages=()):
        unread = b""

        def on_bytes(data):
            nonlocal unread
            *events, unread = (unread + data).split(b"\n\n")
            for event in events:
                for choice in json.decode(event[6:])["choices"] if event[6:7] == b"{" else ():
                    if text := choice["delta"].get("content"):
                        on_delta(text)

        await self.post(messages, on_bytes)


class Served(OverHttp):
    """Relays the provider's text to the browser, with all that has arrived in each write."""

    async def connect(self):
        await super().connect()
        self.address = await self.stack.enter_async_context(on_hypercorn(self.app)) + "/"

    async def app(self, scope, receive, send):
        if scope["type"] == "lifespan":
            await send({"type": "lifespan.startup.complete"})
            await trio.sleep_forever()

        async def write(kind, text):
            body = b"data: %b\n\n" % json.encode({"type": kind, "delta": text})
            more = kind != "RUN_FINISHED"
            await send({"type": "http.response.body", "body": body, "more_body": more})

        messages, unsent = json.decode((await receive())["body"])["messages"], []
        await send({"type": "http.response.start", "status": 200})
        await self.stream(unsent.append, messages)
        messages.append({"role": "tool", "content": await weather("Oslo")})
        await write("TOOL_CALL_RESULT", messages[-1]["content"])
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.stream, unsent.append, messages)
            while nursery.child_tasks or unsent:
                await trio.sleep(_GATHER_SECONDS)
                text, unsent[:] = "".join(unsent), ()
                await write("TEXT_MESSAGE_CONTENT", text)
        await write("RUN_FINISHED", "")


class Stored(Adapter):
    """Commits each turn's calls before they start, and its results after, in a thread."""

    async def connect(self):
        if self.workload.store == "sqlite":
            import sqlite3

            path = self.database.removeprefix("sqlite:///")
            connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
            insert = "INSERT INTO journal VALUES (?)"
        else:
            import psycopg

            connection = psycopg.connect(self.database, autocommit=True)
            insert = "INSERT INTO journal VALUES (%s)"
        self.stack.callback(connection.close)
        connection.execute("CREATE TABLE journal (entry TEXT)")
        self.select = lambda: connection.execute("SELECT entry FROM journal").fetchall()
        self.insert = lambda entry: connection.execute(insert, [json.encode(entry).decode()])

    async def turn(self, calls):
        await trio.to_thread.run_sync(self.insert, calls)
        results = await super().turn(calls)
        await trio.to_thread.run_sync(self.insert, results)
        return results

    async def save_run(self, steps):
        for step in range(steps):
            await self.turn([(f"call_{step}_0", "lookup_0")])

    async def take_a_step(self):
        entries = [json.decode(entry) for (entry,) in await trio.to_thread.run_sync(self.select)]
        steps = len(entries) // 2
        return steps + len(await self.turn([(f"call_{steps}_0", "lookup_0")]))


class Nested(Stored):
    async def run(self):
        count, n = counter(self.script), 0
        for _ in range(self.workload.nested):
            await trio.to_thread.run_sync(self.insert, {"started": n})
            with trio.move_on_after(30):
                n = await count(n)
            await trio.to_thread.run_sync(self.insert, {"ended": n})
        return str(n)


class CodeMode(Adapter):
    """Runs the script in a new Monty interpreter, and each of its calls on Trio."""

    async def run(self):
        from pydantic_monty import Monty

        count = counter(self.script)
        code = w.counting_script(self.workload.nested).replace("await ", "")

        def run_script():
            functions = {"count": lambda n: trio.from_thread.run(count, n)}
            with Monty(min_processes=0) as pool, pool.checkout() as session:
                return session.feed_run(code, external_lookup=functions)

        return str(await trio.to_thread.run_sync(run_script))


FEATURES = dict.fromkeys([None, "approval", "cancel", "plain", "progress", "types"], Adapter)
FEATURES |= {
    "chat": OverHttp,
    "code": CodeMode,
    "nested": Nested,
    "served": Served,
    "store": Stored,
}
