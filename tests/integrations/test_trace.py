"""What the trace draws, read from the data in its page. `test_trace_browser` looks at the page."""

import json
import re
from html.parser import HTMLParser

import attrs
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
    ToolError,
    Usage,
    clear_tool_results,
    create_agent,
    define_tool,
    summarize_history,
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
        instructions="You work at a support desk. Check the facts before you refund.",
        temperature=0.2,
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


def booking_agent():
    def undo(input, result, context):
        return "released"

    seat, hotel = slow("hold-seat", 1, undo=undo), slow("hold-hotel", 1, undo=undo)
    charge = slow("charge", 1, require_approval=True)

    @tool(durable=True)
    async def book(context: ToolContext):
        await context.call(seat)
        await context.call(hotel)
        await context.call(charge, {"cents": 4900})
        await context.sleep(3600)
        await context.wait_for("ticket", timeout=600)
        await context.call(slow("confirm", 1, ToolError("sold out")))

    return create_agent(id="travel", tools=[book])


async def booking_runs():
    """One run: waiting for an approval, for a timer, for a delivery, and undone."""
    agent, client = booking_agent(), ScriptedClient(ToolCall("1", "book"), "Sorry.", latency=1)
    runs = [await agent.run("Book it", client=client)]
    runs.append(await agent.continue_run(runs[-1], client=client, approvals=["1/charge:1"]))
    await trio.sleep(3600)
    runs.append(await agent.continue_run(runs[-1], client=client))
    [ticket] = runs[-1].pause.pending_tool_calls
    outputs = {ticket.call.id: "T-1"}
    return [*runs, await agent.continue_run(runs[-1], client=client, tool_outputs=outputs)]


async def shaped_run(shape_history, steps=8, size=900):
    def respond(request):
        if not request.tools:
            return "What has been read so far."
        return next(replies, "done")

    replies = (ToolCall(f"c{n}", "read", {"page": n}) for n in range(steps))
    read = slow("read", 1, "x" * size, description="Reads a page. " * 20)
    agent = create_agent(
        id="reader",
        instructions="Read every page. " * 20,
        tools=[read],
        shape_history=shape_history,
        max_steps=steps + 1,
    )
    return await agent.run("Read my secret", client=ScriptedClient(respond, repeat=True, latency=1))


def redact(view):
    """Rewrites the input and every result."""
    return [
        each if each.role == "assistant" else attrs.evolve(each, text=f"[redacted {n}]")
        for n, each in enumerate(view.messages)
    ]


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
    assert step["spans"][0]["note"] == "status 503 · ModelError: 503: overloaded"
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
    assert render_trace(Run.from_json(support.to_json(requests=True))) == render_trace(support)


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
    assert ["Payload", str(2**70)] in lanes["review"]["details"]["texts"]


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


def test_nested_calls_waits_and_undos_are_drawn_under_their_durable_call():
    book = lanes_of(run_seeded(booking_runs)[-1])["book"]
    assert (book["status"], book["tag"]) == ("failed", "durable")
    assert [(lane["name"], lane["status"], lane["tag"]) for lane in flatten(book["children"])] == [
        ("hold-seat", "completed", "undone"),
        ("undo hold-seat", "completed", ""),
        ("hold-hotel", "completed", "undone"),
        ("undo hold-hotel", "completed", ""),
        ("charge", "completed", ""),
        ("sleep", "completed", ""),
        ("wait_for", "completed", "result supplied"),
        ("confirm", "failed", ""),
    ]
    assert spans(book["children"][3])[0] == ("waiting", 4, 3604)


def test_a_durable_run_cut_off_anywhere_gives_each_call_a_status():
    document = json.loads(run_seeded(booking_runs)[-1].to_json(requests=True))
    for length in range(1, len(document["journal"])):
        run = Run.from_json(json.dumps(document | {"journal": document["journal"][:length]}))
        lanes = flatten(data_of(run)["lanes"])
        assert all(lane["status"] for lane in lanes if lane["kind"] in ("call", "wait", "undo"))


def test_a_paused_or_waiting_run_says_what_it_waits_for():
    runs = run_seeded(booking_runs)
    waits = [[tuple(wait.values()) for wait in data_of(run)["waits"]] for run in runs]
    assert waits[0] == [("approval", 'charge {"cents": 4900} (id 1/charge:1)', None)]
    assert waits[1] == [("a timer", "book", runs[1].wake_at)]
    [(what, subject, until)] = waits[2]
    assert (what, "ticket" in subject, until) == ("a delivery", True, runs[2].wake_at)
    assert waits[3] == []


def test_each_failed_attempt_names_its_own_model_status_and_request_id():
    def failure(model, status):
        error = ModelError("no", status=status, request_id=f"req-{model}", retryable=status > 400)
        error.model = model
        return error

    async def scenario():
        client = ScriptedClient(failure("big", 529), failure("small", 400))
        with pytest.raises(AgentError) as raised:
            await create_agent(id="agent").run("go", client=client)
        return raised.value.run

    step = lanes_of(run_seeded(scenario))["step 1"]
    assert [span["note"] for span in step["spans"] if span["kind"] == "failed"] == [
        "big · status 529 · request id req-big · ModelError: no",
        "small · status 400 · request id req-small · ModelError: no",
    ]


def test_a_call_that_ran_once_and_was_settled_by_hand_is_not_two_attempts():
    agent = create_agent(id="agent", tools=[slow("pay", 1, OSError("disk"))])

    async def scenario():
        with pytest.raises(AgentError) as raised:
            await agent.run("go", client=ScriptedClient(ToolCall("1", "pay")))
        options = {"client": ScriptedClient("done"), "tool_outputs": {"1": "paid"}, "by": "Ada"}
        return await agent.continue_run(raised.value.run, **options)

    pay = lanes_of(run_seeded(scenario))["pay"]
    assert (pay["status"], pay["tag"]) == ("completed", "result supplied")
    assert ["Decision", "result supplied by Ada"] in pay["details"]["facts"]
    assert ["Earlier error", "OSError: disk"] in pay["details"]["texts"]


@pytest.mark.parametrize(
    ("costs", "shown"),
    [
        ([0.0268], "$0.0268"),
        ([0.0000012], "$0.0000012"),
        ([0.0], "$0"),
        ([None], "not known"),
        ([None, 0.5], "at least $0.5000"),
    ],
)
async def test_a_tiny_or_partial_cost_is_shown_as_what_it_is(costs, shown):
    replies = [ModelResponse("", [ToolCall("1", "t")], Usage(1, 1, cost=c)) for c in costs[:-1]]
    client = ScriptedClient(*replies, ModelResponse("done", usage=Usage(1, 1, cost=costs[-1])))
    run = await create_agent(id="agent", tools=[slow("t", 0)]).run("go", client=client)
    assert data_of(run)["cost"] == shown


@pytest.mark.parametrize(
    "shape_history", [None, redact, clear_tool_results(1000), summarize_history(2000)]
)
def test_the_page_grows_in_proportion_to_the_steps(shape_history):
    def size(steps):
        return len(json.dumps(data_of(run_seeded(lambda: shaped_run(shape_history, steps, 300)))))

    assert size(120) < 2.2 * size(60)
