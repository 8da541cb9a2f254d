"""A strict AG-UI client, and a real server to point it at."""

import contextlib
import functools
import itertools
import json
import math

import httpx2
import hypercorn.trio
import trio
from ag_ui.core import Event, RunAgentInput
from hypercorn.config import Config
from pydantic import BaseModel, TypeAdapter

EVENT = TypeAdapter(Event)
OPENS = {
    "TEXT_MESSAGE": "messageId",
    "REASONING_MESSAGE": "messageId",
    "REASONING": "messageId",
    "TOOL_CALL": "toolCallId",
}
numbers = itertools.count()


def has_no_unknown_fields(value):
    if isinstance(value, BaseModel):
        return not value.model_extra and all(has_no_unknown_fields(v) for _, v in value)
    return all(map(has_no_unknown_fields, value)) if isinstance(value, list) else True


def checked(data):
    assert has_no_unknown_fields(EVENT.validate_json(data, strict=True)), data
    return json.loads(data)


def check_order(events):
    assert events[0]["type"] == "RUN_STARTED"
    assert events[-1]["type"] in ("RUN_FINISHED", "RUN_ERROR")
    open_now = set()
    for event in events[1:-1]:
        family, _, stage = event["type"].rpartition("_")
        assert family != "RUN"
        if family in OPENS and stage != "RESULT":
            key = family, event[OPENS[family]]
            assert (key in open_now) == (stage != "START"), event
            (open_now.remove if stage == "END" else open_now.add)(key)
    assert not open_now


class Reply(list):
    """The events of one response."""

    def of(self, kind):
        return [event for event in self if event["type"] == kind]

    @property
    def text(self):
        return "".join(event["delta"] for event in self.of("TEXT_MESSAGE_CONTENT"))

    @property
    def results(self):
        return [(event["toolCallId"], event["content"]) for event in self.of("TOOL_CALL_RESULT")]

    @property
    def outcome(self):
        return self[-1].get("code") or self[-1]["outcome"]["type"]

    @property
    def interrupts(self):
        return self[-1]["outcome"]["interrupts"]


class Chat:
    """One thread, whose messages are built from events as a browser's are."""

    def __init__(self, http, thread="t", user=None, path="/"):
        self.http, self.thread, self.path = http, thread, path
        self.headers = {"x-user": user} if user else {}
        self.messages = []

    def body(self, text=None, **fields):
        if text is not None:
            self.messages.append({"id": f"u{next(numbers)}", "role": "user", "content": text})
        body = {"threadId": self.thread, "runId": f"r{next(numbers)}", "messages": self.messages}
        RunAgentInput.model_validate(body | fields)
        return json.loads(json.dumps(body | fields))

    async def post(self, body):
        return await self.http.post(self.path, json=body, headers=self.headers)

    async def send(self, body):
        async with self.open(body) as read:
            return await read()

    async def say(self, text=None, **fields):
        return await self.send(self.body(text, **fields))

    async def answer(self, reply, *payloads, text=None):
        return await self.say(text, resume=answers(reply, *payloads))

    async def cancel(self):
        body = {"threadId": self.thread}
        response = await self.http.post(self.path + "cancel", json=body, headers=self.headers)
        return response.json()["cancelled"]

    @contextlib.asynccontextmanager
    async def open(self, body):
        """Gives `read(until)`, which returns all events so far."""
        async with self.http.stream("POST", self.path, json=body, headers=self.headers) as response:
            assert response.status_code == 200, await response.aread()
            assert response.headers["content-type"] == "text/event-stream"
            reply = Reply()

            async def read(until=None):
                async for line in lines:
                    if line.startswith("data: "):
                        reply.append(event := checked(line.removeprefix("data: ")))
                        self.apply(event)
                        if event["type"] == until:
                            return reply
                assert until is None, reply
                check_order(reply)
                assert (reply[0]["threadId"], reply[0]["runId"]) == (self.thread, body["runId"])
                return reply

            # httpx2's nested generators close cleanly only if they end or are cancelled.
            async def pump():
                with sender:
                    async for line in response.aiter_lines():
                        sender.send_nowait(line)

            sender, lines = trio.open_memory_channel(math.inf)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(pump)
                yield read
                nursery.cancel_scope.cancel()

    def apply(self, event):
        match event["type"]:
            case "MESSAGES_SNAPSHOT":
                self.messages = json.loads(json.dumps(event["messages"]))
            case "TEXT_MESSAGE_START":
                assert all(message["id"] != event["messageId"] for message in self.messages)
                self.message(event["messageId"], event["role"])
            case "TEXT_MESSAGE_CONTENT":
                self.message(event["messageId"])["content"] += event["delta"]
            case "TOOL_CALL_START":
                function = {"name": event["toolCallName"], "arguments": ""}
                call = {"id": event["toolCallId"], "type": "function", "function": function}
                if (old := self.call(call["id"])) is not None:
                    old.update(call)
                else:
                    self.message(event["parentMessageId"]).setdefault("toolCalls", []).append(call)
            case "TOOL_CALL_ARGS":
                self.call(event["toolCallId"])["function"]["arguments"] += event["delta"]
            case "TOOL_CALL_RESULT":
                fields = {name: event[name] for name in ("toolCallId", "content")}
                self.message(event["messageId"], "tool").update(fields)
        if "subagentRunId" in event and event["type"].endswith(("_START", "_RESULT")):
            id = event.get("parentMessageId") or event["messageId"]
            self.message(id)["subagentRunId"] = event["subagentRunId"]

    def call(self, id):
        calls = (call for message in self.messages for call in message.get("toolCalls", ()))
        return next((call for call in calls if call["id"] == id), None)

    def message(self, id, role="assistant"):
        if all(message["id"] != id for message in self.messages):
            self.messages.append({"id": id, "role": role, "content": ""})
        return next(message for message in self.messages if message["id"] == id)

    @property
    def transcript(self):
        return [(message["role"], message["content"]) for message in self.messages]


def answers(reply, *payloads):
    """One answer for each interrupt; `None` abandons it."""
    return [
        {"interruptId": interrupt["id"]}
        | (
            {"status": "cancelled"}
            if payload is None
            else {"status": "resolved", "payload": payload}
        )
        for interrupt, payload in zip(reply.interrupts, payloads, strict=True)
    ]


@contextlib.asynccontextmanager
async def serving(app, **settings):
    """Hypercorn on a free port of loopback. Leaving the block shuts it down as a signal would."""
    config = Config.from_mapping(bind=["127.0.0.1:0"], errorlog=None, **settings)
    stop = trio.Event()
    serve = functools.partial(hypercorn.trio.serve, app, config, shutdown_trigger=stop.wait)
    async with trio.open_nursery() as nursery:
        (url,) = await nursery.start(serve)
        async with httpx2.AsyncClient(
            base_url=url, timeout=60, trust_env=False, verify=False
        ) as http:
            yield http
        stop.set()


def in_process(app):
    """A client with no sockets and no lifespan. It gets a response only when that has ended."""
    transport = httpx2.ASGITransport(app, raise_app_exceptions=False)
    return httpx2.AsyncClient(transport=transport, base_url="http://app")


async def until(condition):
    with trio.fail_after(60):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.005)
