"""`code_mode`, with the real interpreter."""

import ast
import contextlib
import gc
import json
import os
import subprocess
import sys
import weakref
from pathlib import Path
from typing import Any, Literal, NewType

import attrs
import pydantic
import pytest
import trio

from tests.tools.test_process import alive
from trio_agent import Image, Offer, Run, ToolCall, ToolError, create_agent, define_tool, tool
from trio_agent.stores import open_store
from trio_agent.testing import ScriptedClient
from trio_agent.toolsets import code_mode, result_schema


@tool
async def double(n: int) -> int:
    return 2 * n


def writes(code):
    return ScriptedClient(ToolCall("s", "run_code", {"code": code}), "done")


async def result_of(code, tools=(double,), agent=None, **limits):
    """The message in which the model is told how `code` went."""
    client = writes(code)
    await create_agent(id="a", tools=[code_mode(tools, **limits)], **agent or {}).run(
        "go", client=client
    )
    return client.requests[1].messages[-1]


class Bank:
    def __init__(self):
        self.ledger = []

        async def release(input, result, context):
            self.ledger.append(("release", input["n"]))

        @tool(undo=release)
        async def hold(n: float):
            self.ledger.append(("hold", n))
            return n

        @tool(require_approval=True)
        async def pay(n: float):
            self.ledger.append(("pay", n))
            return n

        self.tools = [hold, pay]

    def agent(self, *more, **limits):
        return create_agent(id="a", tools=[code_mode([*self.tools, *more], **limits)])


def interpreters(parent=None):
    """The process ids of the running interpreters that `parent` started."""
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            pid, name, state, ppid = path.read_text().split()[:4]
            if name == "(monty)" and state != "Z" and int(ppid) == (parent or os.getpid()):
                found.append(int(pid))
    return found


async def test_100_dependent_lookups_take_two_requests():
    client = writes("n = 1\nfor _ in range(100):\n    n = await double(n=n) % 1009\nn")
    run = await create_agent(id="a", tools=[code_mode([double])]).run("go", client=client)
    [result] = run.steps[0].tool_results
    assert (result.result, len(result.calls), len(client.requests)) == (2**100 % 1009, 100, 2)
    assert [each.id for each in client.requests[0].tools] == ["run_code"]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("print('hi')\n1", {"printed": "hi\n", "result": 1}),
        ("x = 1", None),
        ("{1: (2, {3}), 'nan': float('nan')}", {"1": [2, [3]], "nan": "nan"}),
        ("import datetime\n[datetime.date(2020, 1, 2)]", ["2020-01-02"]),
        ("f = double\nawait asyncio.gather(f(n=1), f(n=2))", [2, 4]),
        ("async def main():\n    return await double(n=4)\nasyncio.run(main())", 8),
        ("try:\n    await double(n='x')\nexcept ValueError:\n    x = [0]\nx", [0]),
        ("t = asyncio.create_task(double(n=1))\n[await double(n=2), await t]", [4, 2]),
    ],
)
async def test_the_last_expression_is_the_result(code, expected):
    assert json.loads((await result_of(code)).text) == expected


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("x = 1\nx +", ["SyntaxError", "line 2", "No tool was called"]),
        ("await double(n=4)\n\n1 / 0", ["ZeroDivisionError", "line 3", "double(n=4) gave 8"]),
        ("\nawait double(n='x')", ["line 2", "invalid arguments for tool 'double'"]),
        ("await triple(n=1)", ["NameError", "triple"]),
        ("await double(1)", ["only keyword arguments"]),
        ("await double(n=len)", ["must be JSON values"]),
        ("\nawait asyncio.gather(double(n=1), double(n='x'))", ["line 2", "double(n=1) gave 2"]),
        ("open('notes.txt').read()", ["PermissionError"]),
        ("import os\nos.environ", ["not supported"]),
        ("import socket", ["ModuleNotFoundError"]),
        ("'x' * 10**10", ["MemoryError"]),
        ("x = []\nfor _ in range(200):\n    x = [x]\nx", ["nest too deeply"]),
        ("import time\ntime.sleep(11)", ["line 2", "at most 10 seconds"]),
        ("for n in range(9):\n    await double(n=n)", ["at most 5 calls", "double(n=4) gave 8"]),
    ],
)
async def test_a_scripts_error_goes_to_the_model(code, words):
    message = await result_of(code, max_calls=5)
    assert message.is_error
    assert [word for word in words if word not in message.text] == []


async def test_time_and_output_are_limited():
    assert "time limit" in (await result_of("while True:\n    pass", max_seconds=0.05)).text
    repeated = "x = ['y' * 1000]\nfor _ in range(40):\n    x = [x, x]\nx"
    assert "too large" in (await result_of(repeated, max_memory=2**24)).text
    message = await result_of("print('p' * 9999)\n'r' * 9999", max_output_chars=10)
    assert json.loads(message.text) == {
        "printed": "p" * 10 + "\n[9990 more characters were printed]",
        "result": "rrrrr[9989 characters cut]rrrrr",
    }


async def test_the_images_that_calls_give_reach_the_model():
    @tool
    async def look(n: int):
        return ["seen", Image(b"%d" % n, "image/png")]

    message = await result_of("[await look(n=n) for n in range(12)][:1]", [look])
    assert [each.data for each in message.attachments] == [b"%d" % n for n in range(2, 12)]
    assert json.loads(message.text)["result"] == ["seen"]
    assert "first 2 images" in message.text


async def test_a_call_that_is_never_awaited_does_not_run_and_the_model_is_told():
    bank = Bank()
    message = await result_of("later = hold(n=1)\nawait hold(n=2)", bank.tools)
    assert bank.ledger == [("hold", 2)]
    assert "hold() was never awaited" in message.text


async def test_a_scripts_own_error_undoes_nothing():
    bank = Bank()
    run = await bank.agent().run("go", client=writes("await hold(n=1)\nraise ValueError('no')"))
    assert bank.ledger == [("hold", 1)]
    assert run.messages[2].is_error
    assert "still stands: hold" in run.messages[2].text


@pytest.mark.parametrize(
    ("agent", "error", "shown"),
    [
        ({}, ToolError, True),
        ({}, KeyError, False),
        ({"on_tool_error": "return-to-model"}, KeyError, True),
        ({"on_tool_error": "return-to-model", "hide_tool_errors": True}, KeyError, False),
    ],
)
async def test_a_script_reads_an_exception_only_if_the_model_could(agent, error, shown):
    @tool
    async def broken():
        raise error("the password")

    message = await result_of("await broken()", [broken], agent)
    assert (message.is_error, "the password" in message.text) == (True, shown)


async def test_a_script_pauses_for_approval_and_then_repeats_nothing():
    code = """
import datetime, random, time
await hold(n=random.random())
await hold(n=time.time())
await asyncio.sleep(0.001)
await hold(n=datetime.datetime.now().timestamp())
await pay(n=5)
"""
    bank, client = Bank(), writes(code)
    paused = await bank.agent().run("go", client=client)
    assert [each.call.id for each in paused.pause.pending_tool_calls] == ["s/pay:1"]
    run = await bank.agent().continue_run(
        Run.from_json(paused.to_json()), client=client, approvals=["s/pay:1"]
    )
    assert [name for name, _ in bank.ledger] == ["hold", "hold", "hold", "pay"]
    assert run.messages[2].text == "5.0"


async def test_one_pause_lists_every_gathered_call_that_waits():
    bank = Bank()
    agent = bank.agent(max_concurrency=2)
    client = writes("await asyncio.gather(*[pay(n=n) for n in range(5)], hold(n=9))")
    run = await agent.run("go", client=client)
    ids = [each.call.id for each in run.pause.pending_tool_calls]
    assert (ids, bank.ledger) == ([f"s/pay:{n}" for n in range(1, 6)], [("hold", 9)])
    run = await agent.continue_run(run, client=client, approvals=ids[:2])
    assert [each.call.id for each in run.pause.pending_tool_calls] == ids[2:]
    run = await agent.continue_run(run, client=client, approvals=ids[3:], rejections=ids[2:3])
    assert sorted(n for name, n in bank.ledger if name != "hold") == [0, 1, 3, 4]
    assert run.messages[2].is_error


async def test_the_order_in_which_calls_end_cannot_change_what_a_script_does():
    @tool
    async def slow(n: int):
        await trio.sleep((3 - n) / 100)

    code = """
order = []
async def step(n):
    await slow(n=n)
    order.append(n)
    await hold(n=len(order) * 10 + n)
await asyncio.gather(*[step(n) for n in range(3)])
await pay(n=order[0])
"""
    bank, client = Bank(), writes(code)
    run = await bank.agent(slow).run("go", client=client)
    run = await bank.agent(slow).continue_run(run, client=client, approvals=["s/pay:1"])
    assert (run.status, len(bank.ledger)) == ("completed", 4)


@pytest.mark.parametrize(("parallel_safe", "most"), [(True, 3), (False, 1)])
async def test_gathered_calls_run_at_once_under_a_limit(parallel_safe, most):
    running, peaks = set(), []

    @tool(parallel_safe=parallel_safe)
    async def work(n: int):
        running.add(n)
        await trio.testing.wait_all_tasks_blocked()
        peaks.append(len(running))
        running.remove(n)
        return n

    code = "await asyncio.gather(*[work(n=n) for n in range(10)])"
    message = await result_of(code, [work], max_concurrency=3)
    assert (json.loads(message.text), max(peaks)) == (list(range(10)), most)


@pytest.mark.parametrize("rest", ["while True:\n    pass", "await hang()"])
async def test_a_cancellation_kills_the_script_and_undoes_its_calls(rest):
    @tool
    async def hang():
        await trio.sleep_forever()

    bank, client = Bank(), writes(f"await hold(n=1)\n{rest}")
    async with bank.agent(hang, max_seconds=1000).stream("go", client=client) as stream:
        async for event in stream.events():
            if event.type == "tool.completed" and event.tool_name == "hold":
                await trio.sleep(0.05)
                assert len(interpreters()) == 1
                stream.cancel()
    assert (bank.ledger, interpreters()) == ([("hold", 1), ("release", 1)], [])


APPLICATION = """
import sys, trio
from tests.tools.test_process import alive
from trio_agent import ToolCall, create_agent, tool
from trio_agent.stores import open_store
from trio_agent.testing import ScriptedClient
from trio_agent.toolsets import code_mode

@tool
async def hold(n: float):
    return n

def show(event):
    if event.type == "tool.completed":
        trio.lowlevel.spawn_system_task(announce)

async def announce():
    await trio.sleep(0.2)
    print("held", flush=True)

async def main():
    client = ScriptedClient(ToolCall("s", "run_code", {"code": sys.argv[2]}))
    agent = create_agent(id="a", tools=[code_mode([hold], max_seconds=1000)])
    async with open_store(sys.argv[1], lease=0.5) as store:
        await agent.run("go", client=client, store=store, run_id="r", on_event=show)

trio.run(main)
"""


async def test_after_a_kill_the_interpreter_is_gone_and_no_call_is_repeated(tmp_path):
    url = f"sqlite:///{tmp_path}/runs.db"
    command = [sys.executable, "-c", APPLICATION, url, "await hold(n=1)\nwhile True:\n    pass"]
    process = await trio.lowlevel.open_process(command, stdout=subprocess.PIPE)
    async with process.stdout, open_store(url) as store:
        try:
            assert (await process.stdout.receive_some()).startswith(b"held")
            while b'"call_ended"' not in b"".join((await store.read("r")).entries):  # noqa: ASYNC110
                await trio.sleep(0.02)
            [pid] = interpreters(process.pid)
        finally:
            process.kill()
            await process.wait()
        with trio.fail_after(60):
            while alive(pid):  # noqa: ASYNC110
                await trio.sleep(0.02)
        while (await store.read("r")).held:  # noqa: ASYNC110
            await trio.sleep(0.02)
        bank, client = Bank(), ScriptedClient("done")
        run = await bank.agent(max_seconds=0.2).continue_run("r", client=client, store=store)
    assert bank.ledger == []
    assert "hold(n=1) gave 1" in run.messages[2].text


async def test_names_that_python_does_not_allow_are_adapted():
    async def echo(input):
        return input

    parameters = {"type": "object", "properties": {"from": {}, "page-size": {}}}
    tools = [
        define_tool(id=id, parameters=parameters, execute=echo) for id in ("a-b", "a_b", "sum")
    ]
    message = await result_of("[await a_b_(from_=1), await sum(page_size=2)]", tools)
    assert json.loads(message.text) == [{"from": 1}, {"page-size": 2}]


@attrs.frozen
class Seat:
    row: int
    kind: Literal["aisle", "window"] | None = None


async def test_the_model_sees_typed_stubs():
    @tool
    async def seats(flight: str, limit: int = 3) -> list[Seat]:
        """List free seats.

        Args:
            flight: Such as "BA1".
        """

    client = ScriptedClient("ok")
    await create_agent(id="a", tools=[code_mode([seats])]).run("go", client=client)
    stubs = client.requests[0].tools[0].description.partition("```python\n")[2].removesuffix("```")
    assert "async def seats(*, flight: str, limit: int = 3) -> list[Seat" in stubs
    assert "flight: Such as 'BA1'." in stubs
    assert "kind: NotRequired[Literal['aisle', 'window'" in stubs
    ast.parse(stubs)


async def test_a_stub_shows_a_pydantic_result_as_the_script_gets_it():
    class Fare(pydantic.BaseModel):
        net_cents: int = pydantic.Field(serialization_alias="net")

        @pydantic.computed_field
        def gross(self) -> int:
            return 2 * self.net_cents

    @tool
    async def fare() -> Fare:
        return Fare(net_cents=1)

    assert json.loads((await result_of("await fare()", [fare])).text) == {"net": 1, "gross": 2}
    [run_code] = code_mode([fare]).tools_for([fare])
    assert "(TypedDict):\n    net: int\n    gross: int\n" in run_code.description


@pytest.mark.parametrize(
    ("hint", "options", "expected"),
    [
        (NewType("Id", int), {}, {"type": "integer"}),
        (int, {"output_schema": str}, {"type": "string"}),
        (int, {"output_schema": {"const": 1}}, {"const": 1}),
        (int, {"output_schema": lambda value: value}, None),
        (Any, {}, None),
        (trio.Path, {}, None),
    ],
)
def test_a_results_schema_comes_from_output_schema_or_else_the_hint(hint, options, expected):
    async def work() -> hint: ...

    assert result_schema(tool(work, **options)) == expected


async def test_a_toolset_inside_may_change_and_keeps_its_instructions():
    class Growing:
        def offer(self, turn):
            return Offer([double] if turn.step_index else [], "Be careful.")

    rules = attrs.evolve(double, id="rules", pinned=True)
    calls = [ToolCall(id, "run_code", {"code": "await double(n=1)"}) for id in "ab"]
    client = ScriptedClient(*calls, "done")
    run = await create_agent(id="a", tools=code_mode([Growing(), rules])).run("go", client=client)
    assert [step.tool_results[0].result for step in run.steps[:2]] == [None, 2]
    assert client.requests[0].instructions == "Be careful."
    assert [each.id for each in client.requests[0].tools] == ["run_code", "rules"]


@pytest.mark.parametrize(
    ("mistake", "kind", "why"),
    [
        (lambda: code_mode([len]), TypeError, "@tool"),
        (lambda: code_mode([double, double]), ValueError, "two tools"),
        (lambda: code_mode([], max_seconds=0), ValueError, "max_seconds"),
        (lambda: code_mode([], max_calls="9"), TypeError, "max_calls"),
    ],
)
def test_a_wrong_argument_fails_at_once_by_name(mistake, kind, why):
    with pytest.raises(kind, match=why):
        mistake()


@pytest.mark.parametrize("ending", ["", "1 / 0"])
async def test_the_model_is_told_that_a_person_edited_a_call(ending):
    bank, client = Bank(), writes(f"await hold(n=1.0)\nawait pay(n=900)\n{ending}")
    run = await bank.agent().run("go", client=client)
    run = await bank.agent().continue_run(run, client=client, edits={"s/pay:1": {"n": 100}})
    assert bank.ledger == [("hold", 1), ("pay", 100)]
    [result] = run.steps[0].tool_results
    text = result.error or result.result["printed"]
    assert '[A person changed the arguments of pay(n=900) to {"n":100}]\n' in text
    assert (text.count("A person"), "\n." in text) == (1, False)


async def pause_and_take_away_a_tool(bank, code):
    """As when an MCP server is down in the process that continues the run."""

    async def send(input):
        bank.ledger.append(("send", input["from"]))
        return "sent"

    parameters = {"type": "object", "properties": {"from": {"type": "string"}}}
    gone = define_tool(id="send-mail", parameters=parameters, execute=send)
    return await bank.agent(gone).run("go", client=writes(code))


async def test_a_script_goes_on_as_before_if_a_tool_that_it_used_has_gone():
    code = """
results = [await send_mail(from_="Ada"), await pay(n=2)]
try:
    await send_mail(from_="Bob")
except ValueError as error:
    results.append(str(error))
results
"""
    run = await pause_and_take_away_a_tool(bank := Bank(), code)
    run = await bank.agent().continue_run(run, client=ScriptedClient("ok"), approvals=["s/pay:1"])
    assert bank.ledger == [("send", "Ada"), ("pay", 2)]
    sent, paid, refused = run.steps[0].tool_results[0].result
    assert (sent, paid) == ("sent", 2)
    assert "no longer offered, so this call did not run" in refused


async def test_a_scripts_calls_are_undone_even_if_another_tool_that_it_used_has_gone():
    code = 'await send_mail(from_="Ada")\nawait hold(n=1)\nawait pay(n=2)'
    run = await pause_and_take_away_a_tool(bank := Bank(), code)
    await bank.agent().continue_run(run, client=ScriptedClient("ok"), rejections=["s"])
    assert bank.ledger == [("send", "Ada"), ("hold", 1), ("release", 1)]


@pytest.mark.parametrize("ending", ["", "1 / 0", "await pay(n=1)"], ids=["ends", "fails", "pauses"])
async def test_nothing_of_a_script_stays_in_memory(ending):
    bank = Bank()
    await bank.agent().run("go", client=writes(f"await hold(n=1)\n{ending}"))
    held = weakref.ref(bank)
    del bank
    with trio.fail_after(10):  # a thread may still be letting go of its last job
        while held() is not None:
            gc.collect()
            await trio.sleep(0.05)
