"""Many keys on one client, in virtual time."""

import contextvars
import gc
import weakref

import httpx2
import pytest
import trio

from trio_agent import ModelError
from trio_agent.clients import FallbackClient, open_client
from trio_agent.testing import ScriptedClient

from .replies import TEXT, body
from .server import HELLO

KEY = contextvars.ContextVar("key")


class Provider:
    """Refuses the key `free` for a minute at a time, and answers others after `latency`."""

    def __init__(self, latency=0):
        self.latency, self.arrivals = latency, []

    async def __call__(self, request):
        key = request.headers["authorization"].removeprefix("Bearer ")
        self.arrivals.append((key, trio.current_time()))
        if key == "free":
            return httpx2.Response(429, headers={"retry-after": "60"})
        await trio.sleep(self.latency)
        return httpx2.Response(200, json=body("chat"))

    def client(self, api_key=KEY.get, **options):
        transport = httpx2.MockTransport(self)
        return open_client("chat:m", "http://127.0.0.1:1", api_key, transport=transport, **options)


async def ask(client, key):
    KEY.set(key)
    try:
        return (await client.generate(HELLO)).text
    except ModelError as error:
        return error.status


async def test_one_keys_429_holds_back_that_key_and_no_other(autojump_clock):
    provider = Provider()
    async with provider.client() as client:
        assert [await ask(client, key) for key in ("free", "paid", "free")] == [429, TEXT, 429]
    assert provider.arrivals == [("free", 0), ("paid", 0), ("free", 60)]


@pytest.mark.parametrize("limit", [{"requests_per_minute": 6}, {"max_concurrency": 1}])
async def test_each_key_has_the_clients_limits_to_itself(autojump_clock, limit):
    provider = Provider(latency=10)
    async with provider.client(**limit) as client, trio.open_nursery() as nursery:
        for key in "aabb":
            nursery.start_soon(ask, client, key)
    assert sorted(provider.arrivals) == [("a", 0), ("a", 10), ("b", 0), ("b", 10)]


async def test_all_keys_together_have_at_most_512_requests_in_flight(autojump_clock):
    provider = Provider(latency=10)
    async with provider.client() as client, trio.open_nursery() as nursery:
        for number in range(520):
            nursery.start_soon(ask, client, f"key-{number}")
    assert [time for _, time in provider.arrivals] == [0] * 512 + [10] * 8


async def test_only_the_key_that_is_cooling_down_falls_back(autojump_clock):
    async with Provider().client() as client:
        await ask(client, "free")
        either = FallbackClient(client, ScriptedClient("second"))
        assert [await ask(either, key) for key in ("paid", "free")] == [TEXT, "second"]
    assert trio.current_time() == 0


async def test_a_cool_down_outlasts_many_other_keys_which_are_then_forgotten(autojump_clock):
    class Key(str):
        def strip(self):
            return self

    provider, first = Provider(), Key("first")
    async with provider.client() as client:
        await ask(client, first)
        first = weakref.ref(first)
        for key in ("free", *map(str, range(100)), "free"):
            await ask(client, key)
        gc.collect()
        assert (provider.arrivals[-1], first()) == (("free", 60), None)


async def test_a_key_is_asked_for_again_after_a_long_wait_in_the_queue(autojump_clock):
    provider = Provider(latency=100)
    client = provider.client(lambda: f"made-at-{trio.current_time():g}", max_concurrency=1)
    async with client, trio.open_nursery() as nursery:
        for _ in range(2):
            nursery.start_soon(client.generate, HELLO)
    assert provider.arrivals == [("made-at-0", 0), ("made-at-100", 100)]


async def test_a_key_function_that_hangs_meets_the_timeout(autojump_clock):
    async with Provider().client(trio.sleep_forever, timeout=5) as client:
        with pytest.raises(ModelError, match="api_key function failed with TooSlowError"):
            await client.generate(HELLO)
    assert trio.current_time() == 5
