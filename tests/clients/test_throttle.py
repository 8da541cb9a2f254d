"""Limits, cool-downs and deadlines, in virtual time."""

import collections
import json
import math

import attrs
import httpx2
import pytest
import trio

from trio_agent import ModelError, create_agent
from trio_agent.clients import FallbackClient, open_client
from trio_agent.testing import ScriptedClient

from .replies import TEXT, body, chat_delta
from .server import HELLO, Collector, sse

AGENT = create_agent(id="a")
OK = json.dumps(body("chat"))


class Provider:
    """Serves `per_window` requests in each `window` seconds, `at_once` at a time."""

    def __init__(self, per_window=math.inf, window=1, at_once=math.inf, latency=0, hints=True):
        self.limits = per_window, window, at_once, latency, hints
        self.served = collections.Counter()
        self.arrivals = []
        self.busy = self.peak = 0

    async def __call__(self, request):
        per_window, window, at_once, latency, hints = self.limits
        self.arrivals.append(now := trio.current_time())
        if self.served[now // window] >= per_window or self.busy >= at_once:
            await trio.sleep(latency / 10)
            wait = {"retry-after": str(math.ceil(window - now % window))} if hints else {}
            return httpx2.Response(429, headers=wait)
        self.served[now // window] += 1
        self.busy += 1
        self.peak = max(self.peak, self.busy)
        await trio.sleep(latency)
        self.busy -= 1
        return httpx2.Response(200, content=OK)


def client_of(handler, **options):
    transport = httpx2.MockTransport(handler)
    return open_client("chat:m", "http://example.com", transport=transport, **options)


async def batch(client, count):
    outcomes = collections.Counter()

    async def one():
        try:
            outcome = (await AGENT.run("Hi", client=client)).output
        except ModelError as error:
            outcome = error.status
        outcomes[outcome] += 1

    async with trio.open_nursery() as nursery:
        for _ in range(count):
            nursery.start_soon(one)
    return outcomes


@pytest.mark.parametrize(
    ("count", "limits", "best"),
    [
        (2000, {"per_window": 100, "latency": 0.05}, 20),
        (600, {"per_window": 100, "window": 60, "latency": 2}, 300),
        (600, {"per_window": 100, "window": 60, "latency": 2, "hints": False}, 300),
        (600, {"per_window": 20, "hints": False}, 30),
        (600, {"at_once": 20, "latency": 10}, 300),
    ],
)
@pytest.mark.slow
async def test_a_batch_finishes_under_the_default_retry_policy(autojump_clock, count, limits, best):
    provider = Provider(**limits)
    async with client_of(provider) as client:
        assert await batch(client, count) == {TEXT: count}
    assert trio.current_time() < 2 * best
    assert len(provider.arrivals) < 2.5 * count


@pytest.mark.parametrize("hints", [False, True])
async def test_a_batch_fails_in_minutes_if_the_provider_only_refuses(autojump_clock, hints):
    provider = Provider(per_window=0, window=10, hints=hints)
    async with client_of(provider) as client:
        assert await batch(client, 300) == {429: 300}
        assert trio.current_time() < 200
        assert len(provider.arrivals) < 350
        provider.limits = Provider().limits
        assert await batch(client, 10) == {TEXT: 10}


async def test_one_429_holds_back_every_request_for_that_model_alone(autojump_clock):
    arrivals = []

    def handle(request):
        arrivals.append((json.loads(request.content)["model"], trio.current_time()))
        if len(arrivals) == 1:
            return httpx2.Response(429, headers={"retry-after": "7"})
        return httpx2.Response(200, content=OK)

    async with client_of(handle) as client:
        with pytest.raises(ModelError):
            await client.generate(HELLO)
        await AGENT.run("Hi", client=client, model="other")
        await batch(client, 2)
    assert arrivals == [("m", 0), ("other", 0), ("m", 7), ("m", 7)]


async def test_a_fallback_does_not_wait_for_a_client_that_is_cooling_down(autojump_clock):
    provider = Provider(per_window=0, window=60)
    async with client_of(provider) as first:
        client = FallbackClient(first, ScriptedClient("spare", repeat=True))
        assert await batch(client, 1) + await batch(client, 1) == {"spare": 2}
        await trio.sleep(60)
        await batch(client, 1)
    assert provider.arrivals == [0, 60]


async def test_a_wait_of_hours_fails_at_once_and_holds_nothing_back(autojump_clock):
    provider = Provider(per_window=0, window=3600)
    async with client_of(provider) as client:
        assert await batch(client, 1) + await batch(client, 1) == {429: 2}
    assert provider.arrivals == [0, 0]


async def test_max_concurrency_and_requests_per_minute_hold(autojump_clock):
    provider = Provider(latency=5)
    async with client_of(provider, max_concurrency=3, requests_per_minute=60) as client:
        await batch(client, 6)
    assert (provider.arrivals, provider.peak) == ([0, 1, 2, 5, 6, 7], 3)


async def test_requests_cancelled_while_they_wait_give_their_places_back(autojump_clock):
    provider = Provider()
    async with client_of(provider, max_concurrency=2, requests_per_minute=6) as client:
        with trio.move_on_after(1):
            await batch(client, 5)
        await batch(client, 2)
    assert provider.arrivals == [0, 10, 20]


async def test_the_idle_deadline_runs_from_the_last_delta(autojump_clock):
    async def deltas():
        for _ in range(3):
            await trio.sleep(8)
            yield sse(chat_delta(content="a"))
        await trio.sleep_forever()

    async with client_of(
        lambda _: httpx2.Response(200, content=deltas()), idle_timeout=10
    ) as client:
        with pytest.raises(ModelError, match="no progress for 10 s"):
            await client.generate(HELLO, Collector())
    assert trio.current_time() == 34


async def test_a_request_that_went_back_in_line_has_the_id_of_its_answer(autojump_clock):
    statuses, ids = [200, 429, 200], []

    async def handle(request):
        status = statuses.pop(0)
        await trio.sleep(1 if status == 200 else 2)
        return httpx2.Response(status, content=OK, headers={"x-request-id": str(status)})

    async def ask():
        ids.append((await client.generate(HELLO)).request_id)

    async with client_of(handle) as client, trio.open_nursery() as nursery:
        nursery.start_soon(ask)
        nursery.start_soon(ask)
    assert (ids, statuses) == (["200", "200"], [])


async def test_a_model_that_is_cooling_down_leaves_the_slots_to_other_models(autojump_clock):
    replies = [httpx2.Response(429, headers={"retry-after": "30"})]
    replies += [httpx2.Response(200, content=OK) for _ in range(2)]
    async with (
        client_of(lambda request: replies.pop(0), max_concurrency=1) as client,
        trio.open_nursery() as nursery,
    ):
        with pytest.raises(ModelError):
            await client.generate(HELLO)
        nursery.start_soon(client.generate, HELLO)
        await trio.sleep(1)
        await client.generate(attrs.evolve(HELLO, model="other"))
        assert trio.current_time() == 1
    assert trio.current_time() == 30
