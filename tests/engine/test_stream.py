import pytest
import trio

from tests.scripts import calls, failure, sleeper, told, types
from trio_agent import (
    ModelError,
    ModelResponse,
    Native,
    RunConflictError,
    ToolFailedError,
    create_agent,
)
from trio_agent.testing import ScriptedClient


class Typist:
    """Streams one letter a second, and then raises `error` if there is one."""

    def __init__(self, text="abc", error=None):
        self.text, self.error, self.requests, self.hung_up = text, error, [], None

    async def generate(self, request, sink):
        self.requests.append(request)
        sink.reasoning("hm")
        try:
            for letter in self.text:
                await trio.sleep(1)
                sink.text(letter)
        finally:
            self.hung_up = trio.current_time()
        if self.error:
            raise self.error
        return ModelResponse(self.text, reasoning="hm")


def make(*tools, **options):
    return create_agent(id="a", tools=tools, **options)


async def read(view):
    return [value async for value in view]


async def test_views_are_live_replay_and_never_wait_for_a_slow_reader(autojump_clock):
    slow = []

    async def read_slowly():
        async for delta in stream.text():
            slow.append(delta)
            await trio.sleep(100)

    async with make().stream("go", client=Typist()) as stream, trio.open_nursery() as nursery:
        nursery.start_soon(read_slowly)
        live = [(trio.current_time(), delta) async for delta in stream.text()]
        assert ((await stream.result()).output, trio.current_time()) == ("abc", 3)
    assert live == [(1, "a"), (2, "b"), (3, "c")]
    assert slow == await read(stream.text()) == ["a", "b", "c"]
    assert await read(stream.reasoning()) == ["hm"]


async def test_a_client_that_does_not_stream_gives_one_delta_and_on_event_sees_the_same():
    class Whole:
        async def generate(self, request, sink):
            return ModelResponse("all at once")

    events = []
    async with make().stream("go", client=Whole(), on_event=events.append) as stream:
        assert await read(stream.text()) == ["all at once"]
        assert await read(stream.events()) == events


async def test_items_are_the_same_from_the_stream_and_the_run_across_a_pause(autojump_clock):
    tools = sleeper("slow", 2), sleeper("gated", require_approval=True), sleeper("fast", 1)
    native = Native("somebody", ({"id": "r"},), {"reasoning": 0})
    first = ModelResponse(
        "hi", calls("slow", "gated", "fast", "nope"), reasoning="r", native=native
    )
    agent, client = make(*tools, tool_concurrency=3), ScriptedClient(first, "done")
    async with agent.stream("go", client=client) as stream:
        run = await stream.result()
    assert await read(stream.items()) == list(run.items)
    assert types(await read(stream.tools())) == ["tool.started"] * 2 + ["tool.completed"] * 2
    async with agent.continue_stream(run, client=client, approvals=["c2"]) as stream:
        items = await read(stream.items())
    assert items == list((await stream.result()).items)
    assert [item.type for item in items] == [
        "reasoning", "message", *["tool_call"] * 4,
        *["tool_result"] * 3, "error", "message", "output",
    ]  # fmt: skip
    assert items[0].raw_provider_item == {"id": "r"}


@pytest.mark.parametrize("how", ["cancel", "leave"])
async def test_cancelling_hangs_up_at_once_and_keeps_the_text_so_far(autojump_clock, how):
    client = Typist()
    async with make().stream("go", client=client) as stream:
        async for delta in stream.text():
            if delta == "b" and how == "leave":
                break
            if delta == "b":
                stream.cancel()
    run = await stream.result()
    assert (run.status, run.text, run.messages[-1].text) == ("cancelled", "ab", "ab")
    assert (client.hung_up, run.output) == (2, None)
    assert (await make().continue_run(run, client=ScriptedClient("abc"))).output == "abc"


async def test_stop_lets_the_step_finish(autojump_clock):
    agent, client = make(sleeper("t", 5)), ScriptedClient(calls("t"), "done")
    async with agent.stream("go", client=client) as stream:
        await trio.sleep(1)
        stream.stop("deploy")
        run = await stream.result()
    assert (run.status, run.stop_reason, told(run)) == ("stopped", "deploy", ["t"])
    assert (await agent.continue_run(run, client=client)).output == "done"


async def test_an_error_never_cancels_the_body_and_the_block_raises_it(autojump_clock):
    async def use():
        async with make(sleeper("t", 1, OSError())).stream("go", client=ScriptedClient(calls("t"))):
            await trio.sleep(10)

    await failure(use(), ToolFailedError)
    assert trio.current_time() == 10


async def test_an_error_after_a_delta_is_raised_by_the_reader_and_not_retried(autojump_clock):
    client, seen = Typist("ab", ModelError("cut", retryable=True)), []

    async def read_text():
        async for delta in stream.text():
            seen.append(delta)

    async with make(models=["other"]).stream("go", client=client) as stream:
        await failure(read_text(), ModelError)
    assert (seen, len(client.requests)) == (["a", "b"], 1)


@pytest.mark.parametrize("error", [KeyError(), ExceptionGroup("mine", [KeyError()])])
async def test_the_bodys_exception_leaves_the_block_as_it_is(autojump_clock, error):
    log = []

    async def use():
        async with make(sleeper("t", 9, log=log)).stream("go", client=ScriptedClient(calls("t"))):
            await trio.sleep(1)
            raise error

    assert await failure(use(), type(error)) is error
    assert log[-1] == "t cleaned up"


async def test_an_enclosing_cancellation_passes_through_the_block(autojump_clock):
    with trio.move_on_after(1.5) as scope:
        async with make().stream("go", client=Typist()) as stream:
            await read(stream.text())
    assert scope.cancelled_caught
    assert (await stream.result()).text == "a"


async def test_a_reader_checks_for_cancellation_on_each_item_and_yields_every_64(autojump_clock):
    async with make().stream("go", client=Typist("x" * 640)) as stream:
        await stream.result()
    seen = []
    with trio.CancelScope() as scope:
        async for delta in stream.text():
            seen.append(delta)
            scope.cancel()
    assert seen == ["x"]

    turns = []

    async def count_turns():
        while True:
            turns.append(None)
            await trio.lowlevel.checkpoint()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(count_turns)
        await read(stream.text())
        nursery.cancel_scope.cancel()
    assert len(turns) >= 10


async def test_a_message_sent_as_the_answer_arrives_brings_another_turn(autojump_clock):
    client = Typist("a")
    async with make().stream("go", client=client) as stream:
        await trio.sleep(0.5)
        stream.send("also this")
        run = await stream.result()
        with pytest.raises(RunConflictError, match="not sent"):
            stream.send("too late")
    assert [message.text for message in run.messages] == ["go", "a", "also this", "a"]


@pytest.mark.parametrize("ticks", range(25))
async def test_a_message_is_either_answered_or_refused_whenever_it_is_sent(ticks):
    async def on_event(event):
        await trio.lowlevel.checkpoint()

    client = ScriptedClient(calls("t"), "done", repeat=True)
    async with make(sleeper("t")).stream("go", client=client, on_event=on_event) as stream:
        for _ in range(ticks):
            await trio.lowlevel.checkpoint()
        try:
            stream.send("more")
            sent = 1
        except RunConflictError:
            sent = 0
        await stream.result()
    assert [message.text for message in client.requests[-1].messages].count("more") == sent


async def test_leaving_the_block_bounds_a_handler_that_is_stuck_on_the_last_event(autojump_clock):
    async def stuck(event):
        if event.type == "run.completed":
            await trio.sleep_forever()

    agent = create_agent(id="a")
    with trio.fail_after(99):
        async with agent.stream("go", client=ScriptedClient("done"), on_event=stuck) as stream:
            await trio.sleep(1)
    assert (trio.current_time(), (await stream.result()).status) == (6, "completed")


async def test_a_stop_from_an_async_handler_takes_no_further_step(autojump_clock):
    async def stop_after_step(event):
        await trio.sleep(1)
        if event.type == "step.completed":
            stream.stop("deploy")

    agent, client = create_agent(id="a", tools=[sleeper("t")]), ScriptedClient(calls("t"), "done")
    async with agent.stream("go", client=client, on_event=stop_after_step) as stream:
        run = await stream.result()
    assert (run.stop_reason, len(client.requests)) == ("deploy", 1)
