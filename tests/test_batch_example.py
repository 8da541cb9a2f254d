"""docs/examples/batch.py, in virtual time, with a real client and a real SQLite store."""

import importlib.util
import json
from collections import Counter
from pathlib import Path

import httpx2
import pytest
import trio

from trio_agent import StoreError
from trio_agent.clients import Price, open_client
from trio_agent.stores import MemoryStore

_spec = importlib.util.spec_from_file_location(
    "batch", Path(__file__).parent.parent / "docs/examples/batch.py"
)
example = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(example)

A_DOLLAR_A_REQUEST = Price(input=1_000_000, output=0)


class World:
    """A provider that takes ten seconds to answer, and a folder for the batch."""

    def __init__(self, folder):
        self.source, self.results = folder / "in.jsonl", folder / "results.jsonl"
        self.asked, self.times, self.statuses = Counter(), [], {}
        self.on_request = lambda: None

    def write(self, texts):
        lines = (json.dumps({"id": text, "text": text}) + "\n" for text in map(str, texts))
        self.source.write_text("".join(lines))

    def read(self):
        lines = [json.loads(line) for line in self.results.read_text().splitlines()]
        assert len(lines) == len({line["id"] for line in lines})
        return {line["id"]: line.get("invoice") or line["error"] for line in lines}

    async def reply(self, request):
        messages = json.loads(request.content)["messages"]
        text = next(message["content"] for message in messages if message["role"] == "user")
        self.asked[text] += 1
        self.times.append(trio.current_time())
        self.on_request()
        if text in self.statuses:
            return httpx2.Response(self.statuses[text], json={"error": {"message": "no"}})
        await trio.sleep(10)
        choice = {
            "message": {"content": "?" if text == "garbled" else json.dumps(invoice(text))},
            "finish_reason": "length" if text == "long" else "stop",
        }
        usage = {"prompt_tokens": 1, "completion_tokens": 1}
        return httpx2.Response(200, json={"choices": [choice], "usage": usage})

    async def process(self, budget=1000, concurrency=5, store=None, **options):
        options.setdefault("prices", A_DOLLAR_A_REQUEST)
        options["transport"] = httpx2.MockTransport(self.reply)
        async with open_client("chat:m", "http://127.0.0.1/v1", **options) as client:
            if store is None:
                limits = {"budget": budget, "concurrency": concurrency}
                return await example.process(client, self.source, self.source.parent, **limits)
            batch = example.Batch(client, store, budget, concurrency)
            await batch.run(self.source, self.results)
            return batch


def invoice(text):
    return {"vendor": text, "total": "12.50", "due": "2030-01-31"}


def invoices(count):
    return {str(number): invoice(str(number)) for number in range(count)}


@pytest.fixture
def world(tmp_path):
    return World(tmp_path)


async def test_requests_keep_to_the_rate_limit(world, virtual_clock):
    world.write(range(100))
    await world.process(store=MemoryStore(), concurrency=20, requests_per_minute=30)
    assert [time - world.times[0] for time in world.times] == pytest.approx(range(0, 200, 2))
    assert world.read() == invoices(100)


async def test_the_input_is_read_no_further_than_the_documents_at_work(
    world, virtual_clock, monkeypatch
):
    def read_documents(path):
        for number, document in enumerate(read(path)):
            taken[number] = world.asked.total()
            yield document

    taken, read = {}, example.read_documents
    monkeypatch.setattr(example, "read_documents", read_documents)
    world.write(range(15))
    await world.process(store=MemoryStore())
    assert len(taken) == 15
    assert all(number - asked <= 5 for number, asked in taken.items())


async def test_one_budget_covers_every_attempt_at_the_batch(world, virtual_clock):
    world.write(range(30))
    first = await world.process(budget=8)
    assert 8 <= first.spent == world.asked.total() < 8 + 5
    assert first.counts == {"done": first.spent, "left": 30 - first.spent}

    world.write(reversed(range(30)))  # what was paid for now comes last
    again = await world.process(budget=8)
    assert (again.spent, again.counts) == (world.asked.total(), first.counts)

    assert (await world.process(budget=100)).spent == 30
    assert (world.read(), world.asked.total()) == (invoices(30), 30)


async def test_a_model_with_no_price_halts_the_batch(world, virtual_clock):
    world.write(range(30))
    batch = await world.process(prices=None, concurrency=1)
    assert (batch.counts, "--price" in batch.halted) == ({"done": 1, "left": 29}, True)


async def test_bad_documents_are_reported_and_only_unpaid_ones_are_tried_again(
    world, virtual_clock
):
    world.write(["refused", "garbled", "long", "outage", "good"])
    world.statuses = {"refused": 400, "outage": 500}
    batch = await world.process(concurrency=1)
    found = world.read()
    assert (batch.counts, batch.spent) == ({"failed": 4, "done": 1}, 5)
    assert "HTTP 400" in found["refused"]
    assert "HTTP 500" in found["outage"]
    assert "not valid JSON" in found["garbled"]
    assert found["long"] == "length"

    del world.statuses["outage"]
    world.asked.clear()
    await world.process()
    assert world.asked == {"refused": 1, "outage": 1}
    assert world.read() == found | {"outage": invoice("outage")}


async def test_a_bad_key_halts_the_batch_and_costs_it_no_document(world, virtual_clock):
    world.write(range(30))
    world.statuses = dict.fromkeys(invoices(30), 401)
    assert "API key" in (await world.process()).halted
    assert world.asked.total() <= 5
    world.statuses = {}
    await world.process()
    assert world.read() == invoices(30)


async def test_a_cancelled_batch_repeats_only_what_was_in_flight(world, virtual_clock):
    world.write(range(20))
    store = MemoryStore()
    with trio.CancelScope() as scope:
        world.on_request = lambda: world.asked.total() == 15 and scope.cancel()
        await world.process(store=store)
    assert world.read() == invoices(10)
    await world.process(store=store)
    assert world.read() == invoices(20)
    assert {text for text in world.asked if world.asked[text] > 1} == set(map(str, range(10, 15)))


async def test_a_killed_batch_is_resumed_once_its_leases_lapse(world, virtual_clock):
    class Dying(MemoryStore):
        async def commit(self, commit):
            if world.asked.total() == 15 and not revived:
                raise StoreError("killed")  # nothing more is written, not even a run's end
            await super().commit(commit)

    world.write(range(20))
    store, revived = Dying(lease=30), False
    with pytest.raises(ExceptionGroup):
        await world.process(store=store)
    assert len(await store.list(status="running", orphaned=False)) == 5
    revived = True
    await world.process(store=store)
    assert (world.read(), world.asked.total()) == (invoices(20), 25)
    assert world.times[-1] >= world.times[14] + 30


async def test_two_lines_with_one_text_are_paid_for_once(world, virtual_clock):
    world.source.write_text('{"id": 1, "text": "same"}\n{"id": 2, "text": "same"}\n')
    assert (await world.process()).spent == 1
    assert world.read() == {1: invoice("same"), 2: invoice("same")}


async def test_an_empty_input_is_refused_and_leaves_the_results(world, virtual_clock):
    world.write(range(2))
    await world.process()
    world.write([])
    with pytest.raises(ValueError, match="at least one document"):
        await world.process()
    assert world.read() == invoices(2)


@pytest.mark.parametrize("line", [b"{", b'{"id": 2}', b'{"id": 2, "text": "caf\xe9"}'])
async def test_a_bad_line_is_named_before_anything_is_spent(world, virtual_clock, line):
    world.source.write_bytes(b'\xef\xbb\xbf{"id": 1, "text": "a"}\r\n\r\n' + line)
    with pytest.raises(ValueError, match=r"in\.jsonl:3 "):
        await world.process()
    assert not world.asked
