"""What the trace draws, read from the data in its page. `test_trace_browser` looks at the page."""

import json
import re
from html.parser import HTMLParser

import pytest
import trio

from trio_agent import (
    AgentError,
    Image,
    ModelError,
    ModelResponse,
    RetryPolicy,
    Review,
    Run,
    ToolCall,
    ToolContext,
    Usage,
    create_agent,
    define_tool,
    tool,
)
from trio_agent.integrations.trace import render_trace
from trio_agent.testing import ScriptedClient, Streamed, run_seeded

HOSTILE = (
    "</script><!--<script>document.title='ran'</script><img src=x onerror=\"document.title='ran'\">"
    "$data ${style} \u202e\x1b[2J\x00"
)


def slow(id, seconds, result="ok", reports=(), **options):
    async def execute(input, context):
        for report in reports:
            await trio.sleep(seconds / (len(reports) + 1))
            context.emit_progress(report)
        await trio.sleep(seconds / (len(reports) + 1))
        if isinstance(result, Exception):
            raise result
        return result

    return define_tool(id=id, execute=execute, **options)


def reply(seconds, text="", *calls, tokens=(0, 0)):
    async def respond(request):
        await trio.sleep(seconds)
        if isinstance(text, Exception):
            raise text
        usage = Usage(*tokens, cost=tokens[0] * 2e-6 + tokens[1] * 1e-5)
        made = [ToolCall(name, name, input) for name, input in calls]
        return ModelResponse(text, made, usage, "tool_calls" if calls else "stop", model="scripted")

    return respond


async def support_run():
    """A run with some of everything. It is the one in the manual's picture."""
    phases = [{"phase": "scan"}, *({"phase": "embed", "done": n} for n in (62, 124, 186))]
    auditor = create_agent(
        id="auditor",
        tools=[slow("read-ledger", 0.6), slow("check-fraud", 0.9, {"risk": "low"})],
        tool_concurrency=2,
    )
    agent = create_agent(
        id="support-agent",
        tools=[
            slow("fetch-ticket", 0.4, {"subject": "Charged twice", "order": "A-1187"}),
            slow("index-repository", 2, {"indexed": 248}, phases),
            slow("fetch-docs", 0.8),
            slow("fetch-status", 0.5),
            slow("fetch-incidents", 1.1),
            slow("download-logs", 4, None, [{"mb": n} for n in range(4, 36, 4)], timeout=1.5),
            auditor.as_tool(),
            slow("refund", 0.7, {"refunded": 49}, require_approval=True),
        ],
        tool_concurrency=3,
        on_tool_error="return-to-model",
        model_retry=RetryPolicy(jitter=0),
    )
    service, order = {"service": "billing"}, {"order": "A-1187"}
    lookups = ["fetch-docs", "fetch-status", "fetch-incidents", "download-logs"]
    client = ScriptedClient(
        reply(0.6, "", ("fetch-ticket", {"ticketId": "T-42"}), tokens=(812, 31)),
        reply(0.3, ModelError("503: overloaded", status=503, retryable=True)),
        reply(
            0.8,
            "I'll look at the billing service.",
            ("index-repository", {"path": "billing"}),
            *[(name, service) for name in lookups],
            tokens=(1104, 142),
        ),
        reply(0.7, "", ("auditor", {"input": "Was A-1187 paid twice?"}), tokens=(2630, 48)),
        reply(0.5, "", ("read-ledger", order), ("check-fraud", order), tokens=(420, 56)),
        reply(0.5, "Yes: two payments of $49.", tokens=(688, 24)),
        reply(0.6, "", ("refund", order | {"amount": 49}), tokens=(2815, 39)),
        reply(0.9, "The second payment of $49 has been refunded.", tokens=(2902, 61)),
    )
    run = await agent.run("Look into ticket T-42", client=client)
    await trio.sleep(2520)
    return await agent.continue_run(run, client=client, approvals=["refund"], by="manager")


async def hostile_run():
    @tool
    async def echo(text: str, context: ToolContext):
        context.emit_progress(text)
        raise ValueError(text)

    agent = create_agent(id="<b>agent</b>", tools=[echo], on_tool_error="return-to-model")
    calls = [ToolCall(HOSTILE, "echo", {"text": HOSTILE}), ToolCall("2", HOSTILE)]
    client = ScriptedClient(
        ModelError(HOSTILE, retryable=True),
        ModelResponse(HOSTILE, calls, reasoning=HOSTILE, model=HOSTILE, finish_reason=HOSTILE),
        HOSTILE,
    )
    input = [HOSTILE, Image(url="http://127.0.0.1:9/picture.png")]
    labels = {HOSTILE: HOSTILE}
    return await agent.run(input, client=client, run_id=HOSTILE, metadata=labels, state=labels)


async def long_run(steps=1000):
    agent = create_agent(
        id="long", tools=[slow("work", 1, reports=[1, 2, 3])], max_steps=steps, tool_concurrency=2
    )
    turns = [[ToolCall(f"{n}-{k}", "work", {"n": n}) for k in range(3)] for n in range(steps - 1)]
    return await agent.run("go", client=ScriptedClient(*turns, "the end", latency=0.5))


def data_of(run):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', render_trace(run))[1])


def flatten(lanes):
    return [each for lane in lanes for each in (lane, *flatten(lane["children"]))]


def lanes_of(run):
    """Each name's first lane."""
    return {lane["name"]: lane for lane in reversed(flatten(data_of(run)["lanes"]))}


def spans(lane):
    return [(s["kind"], round(s["start"], 3), round(s["end"], 3)) for s in lane["spans"]]


@pytest.fixture(scope="module")
def support():
    return run_seeded(support_run)


def test_calls_overlap_and_one_without_a_slot_is_queued(support):
    lanes = lanes_of(support)
    assert spans(lanes["fetch-docs"]) == [("completed", 2.6, 3.4)]
    assert spans(lanes["fetch-status"]) == [("completed", 2.6, 3.1)]
    assert spans(lanes["fetch-incidents"]) == [("queued", 2.6, 3.1), ("completed", 3.1, 4.2)]
    assert spans(lanes["download-logs"]) == [("queued", 2.6, 3.4), ("timed_out", 3.4, 4.9)]


def test_progress_has_its_times(support):
    progress = lanes_of(support)["index-repository"]["progress"]
    assert [round(at, 3) for at, _ in progress] == [3, 3.4, 3.8, 4.2]
    assert progress[0][1] == '{"phase": "scan"}'


def test_a_retry_shares_the_lane_of_its_step(support):
    step = lanes_of(support)["step 2"]
    assert spans(step) == [("failed", 1, 1.3), ("backoff", 1.3, 1.8), ("replied", 1.8, 2.6)]
    assert step["spans"][0]["note"] == "ModelError: 503: overloaded"
    assert ["Input tokens", "1,104"] in step["details"]["facts"]
    assert ["Cost", "$0.003628"] in step["details"]["facts"]


def test_a_sub_agent_is_drawn_under_its_call(support):
    auditor = lanes_of(support)["auditor"]
    assert spans(auditor) == [("completed", 5.6, 7.5)]
    names = [lane["name"] for lane in flatten(auditor["children"])]
    assert names == ["input", "step 1", "read-ledger", "check-fraud", "step 2"]


def test_a_pause_shows_its_length_and_who_decided(support):
    lanes = lanes_of(support)
    assert spans(lanes["paused"]) == [("pause", 8.1, 2528.1)]
    assert spans(lanes["refund"]) == [("waiting", 8.1, 2528.1), ("completed", 2528.1, 2528.8)]
    assert ["Decision", "approved by manager"] in lanes["refund"]["details"]["facts"]


def test_a_run_from_json_has_the_same_trace(support):
    assert render_trace(Run.from_json(support.to_json())) == render_trace(support)


def test_a_run_cut_off_anywhere_is_drawn_with_a_lane_for_each_call(support):
    journal = json.loads(support.to_json())["journal"]
    for length in range(1, len(journal)):
        text = json.dumps({"format": 1, "journal": journal[:length]})
        data = data_of(Run.from_json(text))
        calls = [lane for lane in flatten(data["lanes"]) if lane["kind"] == "call"]
        assert len(calls) == text.count('"arguments"')
        assert all(call["status"] for call in calls)
        for lane in flatten(data["lanes"]):
            times = [time for span in lane["spans"] for time in (span["start"], span["end"])]
            assert [0, *times, data["end"]] == sorted([0, *times, data["end"]])


def test_a_failure_shows_the_sibling_it_cancelled_and_the_call_that_never_started():
    tools = [slow("a", 1, OSError("disk")), slow("b", 5), slow("c", 1)]
    agent = create_agent(id="agent", tools=tools, tool_concurrency=2)

    async def scenario():
        with pytest.raises(AgentError) as raised:
            await agent.run("go", client=ScriptedClient([ToolCall(n, n) for n in "abc"]))
        return raised.value.run

    lanes = lanes_of(run_seeded(scenario))
    assert [(lanes[n]["status"], spans(lanes[n])) for n in "abc"] == [
        ("failed", [("failed", 0, 1)]),
        ("cancelled", [("cancelled", 0, 1)]),
        ("not_started", [("queued", 0, 1)]),
    ]
    assert lanes["agent"]["status"] == "failed"


def test_a_cancelled_request_is_one_span_with_its_text_so_far():
    async def scenario():
        client = ScriptedClient(Streamed("half", 10, "the rest"))
        async with create_agent(id="agent").stream("go", client=client) as stream:
            await trio.sleep(2)
            stream.cancel()
            return await stream.result()

    step = lanes_of(run_seeded(scenario))["step 1"]
    assert spans(step) == [("cancelled", 0, 2)]
    assert ["Reply", "half"] in step["details"]["texts"]


def test_a_call_whose_process_died_is_interrupted_and_its_rerun_is_on_the_same_lane():
    agent = create_agent(id="agent", tools=[slow("pay", 1)])

    async def scenario():
        run = await agent.run("go", client=ScriptedClient(ToolCall("1", "pay"), "done"))
        journal = json.loads(run.to_json())["journal"]
        assert journal[3]["type"] == "call_started"
        killed = Run.from_json(json.dumps({"format": 1, "journal": journal[:4]}))
        return await agent.continue_run(killed, client=ScriptedClient("done"), reruns=["1"])

    lanes = lanes_of(run_seeded(scenario))
    assert spans(lanes["pay"]) == [("interrupted", 0, 0), ("completed", 1, 2)]
    assert spans(lanes["process lost"]) == [("pause", 0, 1)]


def test_a_sub_agent_pauses_with_its_parent_and_a_rejection_is_shown():
    child = create_agent(id="child", tools=[slow("pay", 1, require_approval=True)])
    agent = create_agent(id="agent", tools=[child.as_tool()])
    client = ScriptedClient(
        ToolCall("1", "child", {"input": "go"}), ToolCall("2", "pay"), "no", "done", latency=1
    )

    async def scenario():
        run = await agent.run("go", client=client)
        await trio.sleep(10)
        return await agent.continue_run(run, client=client, rejections=["1/2"])

    lanes = lanes_of(run_seeded(scenario))
    assert spans(lanes["child"]) == [("paused", 1, 2), ("waiting", 2, 12), ("completed", 12, 13)]
    assert spans(lanes["pay"]) == [("waiting", 2, 12), ("rejected", 12, 12)]


async def test_a_handoff_and_a_review_have_lanes():
    other = create_agent(id="other", human_review=lambda review: Review("check it", 2**70))
    agent = create_agent(id="agent", handoffs=[other])
    run = await agent.run("go", client=ScriptedClient(ToolCall("1", "transfer_to_other"), "hi"))
    lanes = lanes_of(run)
    assert lanes["handoff"]["hint"] == "to other"
    assert ["Agent", "other"] in lanes["step 2"]["details"]["facts"]
    assert lanes["review"]["details"]["texts"] == [["Payload", str(2**70)]]


def test_run_content_adds_no_element_to_the_page(support):
    def elements(run):
        found, parser = [], HTMLParser()
        parser.handle_starttag = lambda tag, attributes: found.append((tag, attributes))
        parser.feed(render_trace(run))
        return found

    hostile = run_seeded(hostile_run)
    assert elements(hostile) == elements(support)
    assert data_of(hostile)["id"] == HOSTILE


def test_anything_but_a_run_is_refused(support):
    with pytest.raises(TypeError, match="takes a Run, not str"):
        render_trace(support.to_json())
