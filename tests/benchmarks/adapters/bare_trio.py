"""Not a library, but a floor: the least that a turn of this shape can cost on Trio.

It has the nursery, the limiter, the channel and the timeout, and checks and builds arguments with
fastjsonschema and cattrs. It has no journal, events, context, limits or handling of errors.
"""

import inspect
import itertools
import math
from typing import get_type_hints

import cattrs
import fastjsonschema
import trio
from msgspec import json

from .. import workloads as w
from ..runtimes import Trio
from ..tools import json_schema
from . import BaseAdapter


class Adapter(BaseAdapter):
    runtime = Trio
    sleep = trio.sleep

    def define(self):
        [self.function] = self.functions
        self.validate = fastjsonschema.compile(json_schema(self.workload))
        self.build = cattrs.Converter().get_structure_hook(get_type_hints(self.function)["query"])
        self.is_async = inspect.iscoroutinefunction(self.function)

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
            for id, _ in calls:
                limiter.acquire_on_behalf_of_nowait(id)
                nursery.start_soon(self.call, id, send)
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

    async def call(self, id, send):
        input = self.validate(json.decode(self.script.arguments))
        arguments = self.build(input["query"], str), input["limit"]
        with trio.move_on_after(30):
            if self.workload.progress:
                async for value in self.progress():
                    send.send_nowait((None, json.decode(json.encode(value))))
            if self.is_async:
                result = await self.function(*arguments)
            else:
                result = await trio.to_thread.run_sync(self.function, *arguments)
        send.send_nowait((id, json.encode(result).decode()))

    async def progress(self):
        for done in range(self.workload.progress):
            yield {"done": done}


class OverHttp(Adapter):
    """The same turn, with Chat Completions written by hand on httpx2."""

    def define(self):
        import httpx2

        super().define()
        # A pool gets slower as it grows, so runs share many small ones.
        context = httpx2.create_ssl_context()
        count = math.ceil(self.workload.runs / 4)
        self.clients = [httpx2.AsyncClient(verify=context, timeout=60) for _ in range(count)]
        self.next_client = itertools.cycle(self.clients).__next__
        self.url = httpx2.URL(f"{self.base_url}/chat/completions")

    async def connect(self):
        for client in self.clients:
            await self.stack.enter_async_context(client)

    async def run(self):
        client, messages = self.next_client(), [{"role": "user", "content": w.PROMPT}]
        while True:
            reply = await client.post(self.url, content=json.encode({"messages": messages}))
            message = json.decode(reply.content)["choices"][0]["message"]
            if not (calls := [(each["id"], None) for each in message.get("tool_calls", ())]):
                return message["content"]
            messages.append(message)
            for (id, _), result in zip(calls, await self.turn(calls), strict=True):
                messages.append({"role": "tool", "tool_call_id": id, "content": result})

    async def stream(self, on_delta):
        async with self.next_client().stream("POST", self.url, content=b"{}") as reply:
            async for line in reply.aiter_lines():
                if line.startswith("data: {"):
                    for choice in json.decode(line[6:])["choices"]:
                        if text := choice["delta"].get("content"):
                            on_delta(text)


FEATURES = dict.fromkeys([None, "approval", "cancel", "plain", "progress"], Adapter)
FEATURES["chat"] = OverHttp
