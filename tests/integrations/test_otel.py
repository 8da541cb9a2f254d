import json
import subprocess
import sys
import threading
from urllib.parse import urlsplit

import attrs
import pytest
import trio
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from opentelemetry.semconv.schemas import Schemas
from opentelemetry.trace import SpanKind, StatusCode

from tests.clients.server import connected, whole
from trio_agent import (
    Final,
    ModelError,
    ModelResponse,
    RetryPolicy,
    ToolCall,
    ToolContext,
    ToolFailedError,
    ToolTimeoutError,
    Usage,
    create_agent,
    define_tool,
    tool,
)
from trio_agent.integrations.otel import instrument
from trio_agent.stores import MemoryStore
from trio_agent.testing import ScriptedClient, seeded_clock

SECRET = "hunter2"
CALL = ToolCall("c1", "t")


class Telemetry(SpanProcessor):
    """The SDK, exporting to memory, and noting the task in which each span opens and closes."""

    def __init__(self):
        self.exporter, self.reader, self.tasks = InMemorySpanExporter(), InMemoryMetricReader(), {}
        self.tracing = TracerProvider(shutdown_on_exit=False)
        self.tracing.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.tracing.add_span_processor(self)
        self.metering = MeterProvider([self.reader], shutdown_on_exit=False)
        self.span = self.tracing.get_tracer("test").start_as_current_span

    def on_start(self, span, parent_context=None):
        self.on_end(span)

    def on_end(self, span):
        in_task = trio.lowlevel.in_trio_task()
        where = trio.lowlevel.current_task() if in_task else threading.current_thread()
        self.tasks.setdefault(span.context.span_id, []).append(where)

    def instrument(self, agent, **options):
        providers = {"tracer_provider": self.tracing, "meter_provider": self.metering}
        return instrument(agent, **providers, **options)

    def agent(self, id="a", **options):
        return self.instrument(create_agent(id=id, **options))

    def named(self, name):
        return [span for span in self.exporter.get_finished_spans() if span.name == name]

    def ending(self, name):
        (span,) = self.named(name)
        how = span.attributes.get("error.type") or span.attributes.get("trio_agent.outcome")
        return span.status.status_code, how

    @property
    def paths(self):
        spans = {span.context.span_id: span for span in self.exporter.get_finished_spans()}

        def path(span):
            return f"{path(spans[span.parent.span_id])} > {span.name}" if span.parent else span.name

        return sorted(map(path, spans.values()))

    @property
    def metrics(self):
        (resource,) = self.reader.get_metrics_data().resource_metrics
        return {
            metric.name: [(dict(p.attributes), p.sum) for p in metric.data.data_points]
            for metric in resource.scope_metrics[0].metrics
        }


@pytest.fixture
def otel(caplog):
    yield (otel := Telemetry())
    assert all(len(where) == 2 and where[0] is where[1] for where in otel.tasks.values())
    assert [r for r in caplog.get_records("call") if r.name.startswith("opentelemetry")] == []


@pytest.fixture
def virtual_time():
    return seeded_clock()


class SlowModel:
    """Takes one second to its first text, and another to its end."""

    async def generate(self, request, sink):
        await trio.sleep(1)
        if sink:
            sink.text("Hi")
        await trio.sleep(1)
        calls = [CALL] if request.tools and len(request.messages) == 1 else []
        return ModelResponse(
            "Hi", calls, Usage(10, 5, 4, 0.25, 2, 3), "tool_calls" if calls else "stop",
            model="grok-1", provider="xAI", native_response_id="r1",
        )  # fmt: skip


def t(execute, **options):
    return [define_tool(id="t", execute=execute, **options)]


async def nap(_input):
    await trio.sleep(3)


async def test_spans_and_metrics_follow_the_conventions(otel, autojump_clock):
    agent = otel.agent(tools=t(nap), model="grok", temperature=0.5, max_output_tokens=9)
    async with agent.stream("Go", client=SlowModel(), run_id="run") as stream:
        assert [delta async for delta in stream.text()] == ["Hi", "Hi"]

    chat = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "x_ai",
        "gen_ai.request.model": "grok",
        "gen_ai.response.model": "grok-1",
    }
    call = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "t",
        "gen_ai.tool.type": "function",
        "gen_ai.agent.name": "a",
    }
    run = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "a"}
    usage = {
        "gen_ai.usage.input_tokens": 10,
        "gen_ai.usage.output_tokens": 5,
        "gen_ai.usage.cache_read.input_tokens": 4,
        "gen_ai.usage.cache_creation.input_tokens": 2,
        "gen_ai.usage.reasoning.output_tokens": 3,
        "trio_agent.usage.cost": 0.25,
    }
    spans = _, tool_span, chat_span, run_span = otel.exporter.get_finished_spans()
    assert [(span.name, span.kind) for span in spans] == [
        ("chat grok", SpanKind.CLIENT), ("execute_tool t", SpanKind.INTERNAL),
        ("chat grok", SpanKind.CLIENT), ("invoke_agent a", SpanKind.INTERNAL),
    ]  # fmt: skip
    assert dict(chat_span.attributes) == chat | usage | {
        "gen_ai.request.temperature": 0.5,
        "gen_ai.request.max_tokens": 9,
        "gen_ai.request.stream": True,
        "gen_ai.response.id": "r1",
        "gen_ai.response.finish_reasons": ("stop",),
        "gen_ai.response.time_to_first_chunk": 1,
    }
    assert dict(tool_span.attributes) == call | {"gen_ai.tool.call.id": "c1"}
    total = {name: 2 * count for name, count in usage.items()}
    assert dict(run_span.attributes) == run | total | {"trio_agent.run.id": "run"}
    assert otel.metrics == {
        "gen_ai.invoke_agent.duration": [(run, 7)],
        "gen_ai.execute_tool.duration": [(call, 3)],
        "gen_ai.client.operation.duration": [(chat, 4)],
        "gen_ai.client.operation.time_to_first_chunk": [(chat, 2)],
        "gen_ai.client.token.usage": [
            (chat | {"gen_ai.token.type": "input"}, 20),
            (chat | {"gen_ai.token.type": "output"}, 10),
        ],
    }
    assert chat_span.instrumentation_scope.schema_url == Schemas.V1_41_0.value
    registry = {value for value in vars(gen_ai_attributes).values() if isinstance(value, str)}
    assert {name for s in spans for name in s.attributes if name.startswith("gen_ai.")} <= registry


async def test_a_tools_own_spans_nest_under_its_call_from_tasks_generators_and_threads(otel):
    async def child():
        with otel.span("in child task"):
            await trio.lowlevel.checkpoint()

    @tool
    async def task():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(child)

    @tool
    async def generator():
        with otel.span("across a yield"):
            yield "progress"
            await trio.lowlevel.checkpoint()
        yield Final(1)

    @tool
    def thread():
        with otel.span("in thread"):
            return 1

    agent = otel.agent(tools=[task, generator, thread], tool_concurrency=3)
    calls = [ToolCall(name, name) for name in ("task", "generator", "thread")]
    with otel.span("request"):
        await agent.run("Go", client=ScriptedClient(calls, "Done"))

    assert [path for path in otel.paths if path.count(">") == 3] == [
        "request > invoke_agent a > execute_tool generator > across a yield",
        "request > invoke_agent a > execute_tool task > in child task",
        "request > invoke_agent a > execute_tool thread > in thread",
    ]


async def test_an_eager_call_is_the_runs_child_and_not_the_requests(otel, autojump_clock):
    async def reply(request):
        request.on_tool_call(CALL)
        await trio.sleep(5)
        return CALL

    agent = otel.agent(tools=t(nap, read_only=True), eager_tools=True)
    await agent.run("Go", client=ScriptedClient(reply, "Done"))

    assert (trio.current_time(), otel.paths[-1]) == (5, "invoke_agent a > execute_tool t")


@pytest.mark.parametrize("child_has_its_own", [None, {}, {"provider": "groq"}])
async def test_a_sub_agent_is_traced_once_under_its_call(otel, child_has_its_own):
    child = create_agent(id="b")
    if child_has_its_own is not None:
        child = otel.instrument(child, **child_has_its_own)
    agent = otel.instrument(otel.agent(tools=[child.as_tool()]))
    await agent.run("Go", client=ScriptedClient(ToolCall("c", "b", {"input": "x"}), "Hi", "Done"))

    assert otel.paths == [
        "invoke_agent a",
        *["invoke_agent a > chat"] * 2,
        "invoke_agent a > execute_tool b",
        "invoke_agent a > execute_tool b > invoke_agent b",
        "invoke_agent a > execute_tool b > invoke_agent b > chat",
    ]


async def test_after_a_handoff_a_call_names_the_agent_that_made_it(otel):
    agent = otel.agent(handoffs=[create_agent(id="b", tools=t(lambda _: 1))])
    await agent.run("Go", client=ScriptedClient(ToolCall("h", "transfer_to_b"), CALL, "Done"))

    assert otel.named("execute_tool t")[0].attributes["gen_ai.agent.name"] == "b"


async def test_a_stream_left_after_one_event_closes_its_spans_and_leaks_none_to_its_reader(
    otel, autojump_clock
):
    with otel.span("request"):
        async with otel.agent().stream("Go", client=SlowModel()) as stream:
            await anext(stream.text())
            with otel.span("reader"):
                pass

    assert otel.paths == [
        "request", "request > invoke_agent a", "request > invoke_agent a > chat", "request > reader"
    ]  # fmt: skip
    assert otel.ending("chat") == otel.ending("invoke_agent a") == (StatusCode.UNSET, "cancelled")


async def swallows(_input):
    with trio.CancelScope(shield=True):
        await trio.sleep(3)


async def blocks(_input):
    trio.lowlevel.current_clock().jump(3)


async def raises_late(_input):
    await swallows(_input)
    raise OSError


@pytest.mark.parametrize("execute", [nap, swallows, blocks, raises_late])
async def test_a_timeout_is_marked_whatever_the_tool_does_about_it(otel, autojump_clock, execute):
    with pytest.raises(ToolTimeoutError):
        await otel.agent(tools=t(execute, timeout=1)).run("Go", client=ScriptedClient(CALL))

    assert otel.ending("execute_tool t") == (StatusCode.ERROR, "timeout")
    assert otel.ending("invoke_agent a") == (StatusCode.ERROR, "ToolTimeoutError")
    assert otel.metrics["gen_ai.execute_tool.duration"][0][0]["error.type"] == "timeout"


async def test_an_abandoned_thread_is_a_timeout_and_the_run_that_goes_on_is_no_error(otel):
    release = threading.Event()
    tools = t(lambda _: release.wait(), timeout=0.05, cleanup_timeout=0.01)
    agent = otel.agent(tools=tools, on_tool_error="return-to-model")
    await agent.run("Go", client=ScriptedClient(CALL, "Sorry"))
    release.set()

    assert otel.ending("execute_tool t") == (StatusCode.ERROR, "timeout")
    assert otel.ending("invoke_agent a") == (StatusCode.UNSET, None)


async def test_tracing_changes_no_outcome_when_a_sibling_fails(otel, autojump_clock):
    @tool
    async def fails():
        async with trio.open_nursery():
            await trio.sleep(1)
            raise KeyError

    tools = [fails, *t(nap), define_tool(id="finishes", execute=swallows)]
    client = ScriptedClient([ToolCall(each.id, each.id) for each in tools])
    with pytest.raises(ToolFailedError) as failure:
        await otel.agent(tools=tools, tool_concurrency=3).run("Go", client=client)

    results = failure.value.run.steps[0].tool_results
    assert [result.outcome for result in results] == ["failed", "cancelled", "completed"]
    assert [otel.ending(f"execute_tool {each.id}") for each in tools] == [
        (StatusCode.ERROR, "KeyError"), (StatusCode.UNSET, "cancelled"), (StatusCode.UNSET, None),
    ]  # fmt: skip


async def test_a_pause_is_no_error_and_its_continuation_has_the_same_run_id(otel):
    child = create_agent(id="b", tools=t(lambda _: 1, require_approval=True))
    ask = define_tool(id="ask", on_tool_called=lambda *_: None)
    agent = otel.agent(tools=[child.as_tool(), ask])
    calls = [ToolCall("d", "ask"), ToolCall("c", "b", {"input": "x"})]
    run = await agent.run("Go", client=(client := ScriptedClient(calls, CALL, "Hi", "Done")))

    assert otel.ending("execute_tool b") == (StatusCode.UNSET, "paused")
    assert otel.ending("execute_tool ask") == (StatusCode.UNSET, "paused")
    await agent.continue_run(run, client=client, approvals=["c/c1"], tool_outputs={"d": 1})
    assert [s.attributes["trio_agent.run.id"] for s in otel.named("invoke_agent a")] == [run.id] * 2
    assert all(span.status.is_unset for span in otel.exporter.get_finished_spans())


async def test_each_attempt_at_a_request_has_its_own_span(otel, autojump_clock):
    agent = otel.instrument(create_agent(id="a"), provider="openai")
    busy = ModelError("busy", status=429, retryable=True)
    await agent.run("Go", client=ScriptedClient(busy, ModelResponse("Hi", model="m")))

    assert otel.ending("chat") == (StatusCode.ERROR, "429")
    assert otel.named("chat")[0].attributes["gen_ai.provider.name"] == "openai"
    assert otel.ending("chat m") == (StatusCode.UNSET, None)
    assert "gen_ai.client.token.usage" not in otel.metrics


async def test_a_failed_request_names_the_clients_provider_and_model(otel, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    agent = otel.instrument(create_agent(id="a"))
    async with connected("xai:grok", whole({}, status=404)) as (client, _):
        with pytest.raises(ModelError):
            await agent.run("go", client=client, store=MemoryStore(), conversation="c")
    attributes = otel.named("chat grok")[0].attributes
    assert attributes["gen_ai.provider.name"] == "x_ai"
    assert (attributes["gen_ai.request.model"], attributes["error.type"]) == ("grok", "404")
    assert otel.named("invoke_agent a")[0].attributes["gen_ai.conversation.id"] == "c"


async def test_spans_name_the_provider_model_and_server_and_a_bad_reply_is_not_error_200(
    otel, monkeypatch
):
    monkeypatch.setenv("no_proxy", "*")
    agent = otel.agent(model_retry=RetryPolicy(max_retries=0))
    async with connected("xai:grok", whole({"error": {"message": "no"}})) as (client, _):
        with pytest.raises(ModelError) as failure:
            await agent.run("go", client=client)

    assert failure.value.status == 200
    assert otel.ending("chat grok") == (StatusCode.ERROR, "ModelError")
    assert otel.ending("invoke_agent a") == (StatusCode.ERROR, "ModelError")
    destination = {
        "gen_ai.provider.name": "x_ai",
        "gen_ai.request.model": "grok",
        "server.address": "127.0.0.1",
        "server.port": urlsplit(client.base_url).port,
    }
    for span in otel.exporter.get_finished_spans():
        assert destination.items() <= span.attributes.items()
    assert destination.items() <= otel.metrics["gen_ai.client.operation.duration"][0][0].items()


async def release(_input, _result, _context):
    await trio.sleep(2)


@tool(undo=release)
async def hold():
    return "seat"


@tool(durable=True)
async def book(context: ToolContext):
    await context.call(hold, {})
    await context.sleep(0)
    return await context.wait_for("ticket", timeout=60)


async def test_a_durable_tool_shows_its_calls_and_waits_and_its_pause_is_no_error(otel):
    agent, client = otel.agent(tools=[book]), ScriptedClient(ToolCall("c", "book"), "Done")
    run = await agent.run("Go", client=client)

    assert [path.removeprefix("invoke_agent a > ") for path in otel.paths[2:]] == [
        "execute_tool book",
        "execute_tool book > execute_tool hold",
        "execute_tool book > sleep",
        "execute_tool book > wait_for",
    ]
    assert otel.ending("sleep") == (StatusCode.UNSET, None)
    assert otel.ending("wait_for") == (StatusCode.UNSET, "paused")
    assert otel.ending("execute_tool book") == (StatusCode.UNSET, "paused")
    assert otel.named("wait_for")[0].attributes["trio_agent.wait.until"] == run.wake_at
    assert all(span.status.is_unset for span in otel.exporter.get_finished_spans())


@pytest.mark.parametrize("ending", ["timeout", "cancel"])
@pytest.mark.parametrize("in_sub_agent", [False, True])
async def test_an_undo_is_a_span_of_its_run(otel, virtual_time, ending, in_sub_agent):
    tools, replies, store = [book], [ToolCall("c", "book")], MemoryStore()
    if in_sub_agent:
        tools = [create_agent(id="b", tools=tools, on_tool_error="return-to-model").as_tool()]
        replies.insert(0, ToolCall("s", "b", {"input": "x"}))
    agent = otel.agent(tools=tools, on_tool_error="return-to-model")
    client = ScriptedClient(*replies, "Sorry", "Sorry")
    run = await agent.run("Go", client=client, store=store)
    otel.exporter.clear()
    if ending == "timeout":
        await trio.sleep(61)
    else:
        await store.cancel(run.id)
    await agent.continue_run(run.id, client=client, store=store)

    [path] = [path for path in otel.paths if path.endswith("undo_hold")]
    own_run = "b" if in_sub_agent and ending == "timeout" else "a"  # `cancel` enters no sub-agent
    assert path.endswith(f"invoke_agent {own_run} > execute_tool undo_hold")
    assert otel.ending("execute_tool undo_hold") == (StatusCode.UNSET, None)
    assert otel.named("execute_tool undo_hold")[0].attributes["trio_agent.undoes"] == "c/hold:1"
    seconds = {a["gen_ai.tool.name"]: s for a, s in otel.metrics["gen_ai.execute_tool.duration"]}
    assert seconds["undo_hold"] == 2
    if ending == "timeout":
        assert otel.ending("wait_for") == (StatusCode.ERROR, "timeout")


async def test_an_undo_that_fails_is_an_error(otel):
    stuck = define_tool(id="stuck", execute=lambda _: 1, undo=lambda *_: 1 / 0)

    @tool(durable=True)
    async def fails(context: ToolContext):
        await context.call(stuck, {})
        raise KeyError

    with pytest.raises(ToolFailedError):
        await otel.agent(tools=[fails]).run("Go", client=ScriptedClient(ToolCall("c", "fails")))
    assert otel.ending("execute_tool undo_stuck") == (StatusCode.ERROR, "_OTHER")


async def secretive_run(otel, **options):
    @attrs.frozen
    class Found:
        word: str

    @tool
    async def echo(word: str, context: ToolContext):
        context.emit_progress(word)
        yield Final(Found(word))

    def fail(_input):
        raise OSError(SECRET)

    agent = create_agent(id="a", instructions=SECRET, tools=[echo, *t(fail)])
    call = ToolCall("e", "echo", {"word": SECRET})
    client = ScriptedClient(ModelResponse(SECRET, [call], reasoning=SECRET), CALL)
    with pytest.raises(ToolFailedError):
        await otel.instrument(agent, **options).run(SECRET, client=client)


async def test_by_default_no_content_is_recorded_even_in_an_error(otel):
    await secretive_run(otel)

    spans = [span.to_json() for span in otel.exporter.get_finished_spans()]
    assert (len(spans), SECRET in str(spans) + str(otel.metrics)) == (5, False)


async def test_on_request_content_is_recorded_in_the_conventions_shapes(otel):
    await secretive_run(otel, capture_content=True)

    first, second = (span.attributes for span in otel.named("chat"))
    text, word = {"type": "text", "content": SECRET}, {"word": SECRET}
    call = {"type": "tool_call", "id": "e", "name": "echo", "arguments": word}
    result = {"type": "tool_call_response", "id": "e", "response": '{"word":"hunter2"}'}
    parts = [{"type": "reasoning", "content": SECRET}, text, call]
    assert json.loads(first["gen_ai.system_instructions"]) == [text]
    assert [each["name"] for each in json.loads(first["gen_ai.tool.definitions"])] == ["echo", "t"]
    assert json.loads(first["gen_ai.output.messages"]) == [
        {"role": "assistant", "parts": parts, "finish_reason": "tool_call"}
    ]
    assert json.loads(second["gen_ai.input.messages"]) == [
        {"role": "user", "parts": [text]},
        {"role": "assistant", "parts": [text, call]},
        {"role": "tool", "parts": [result]},
    ]
    echo = otel.named("execute_tool echo")[0].attributes
    assert json.loads(echo["gen_ai.tool.call.arguments"]) == word
    assert json.loads(echo["gen_ai.tool.call.result"]) == word
    assert otel.named("execute_tool t")[0].events[0].attributes["exception.message"] == SECRET


async def test_capturing_content_that_is_not_valid_changes_nothing(otel):
    cycle = []
    cycle.append(cycle)
    plain = create_agent(id="a", tools=t(lambda _: cycle), on_tool_error="return-to-model")
    calls = [CALL, ToolCall("c2", "t", '{"a": "\ud800')]
    runs = [
        await agent.run("Go", client=ScriptedClient(ModelResponse("\ud800", calls), "Done"))
        for agent in (plain, otel.instrument(plain, capture_content=True))
    ]

    assert runs[0].messages == runs[1].messages
    assert otel.named("chat")[0].attributes["gen_ai.output.messages"].isascii()


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_it_works_without_the_sdk():
    code = """
import sys; sys.modules["opentelemetry.sdk"] = sys.modules["opentelemetry.semconv"] = None
import trio, trio_agent, trio_agent.testing, trio_agent.integrations.otel as otel
agent = otel.instrument(trio_agent.create_agent(id="a"))
print(trio.run(lambda: agent.run("Go", client=trio_agent.testing.ScriptedClient("Hi"))).output)
"""
    assert run_python(code).stdout == "Hi\n"


def test_a_missing_extra_is_named():
    code = "import sys; sys.modules['opentelemetry'] = None; import trio_agent.integrations.otel"
    assert "pip install 'trio-agent[otel]'" in run_python(code).stderr
