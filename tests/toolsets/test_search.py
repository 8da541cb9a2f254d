"""`tool_search`: its ranking, its memory, and the providers' deferred loading."""

import ast
import json
import os
from collections import Counter
from pathlib import Path

import anthropic.types
import openai.types.responses
import pydantic
import pytest

from tests.clients.server import connected, whole
from trio_agent import (
    Offer,
    Run,
    ToolCall,
    ToolFailedError,
    create_agent,
    define_tool,
    trim_history,
)
from trio_agent.testing import ScriptedClient
from trio_agent.toolsets import code_mode, tool_search


def named(id, description="", **options):
    async def execute(input):
        return f"{id} ran " + "." * input.get("size", 0)

    return define_tool(id=id, description=description, execute=execute, **options)


TOOLS = [
    named("getWeatherForecast", "Tomorrow's rain and temperature."),
    named("send_invoice", "Bill a customer.", require_approval=True),
    named("delete-branch", "Drop a line of work."),
    named("train", "查询火车余票"),
    named("wikipedia", "An encyclopedia."),
    named("paint", parameters={"type": "object", "properties": {"hue": {"enum": ["magenta"]}}}),
]


def search(query, id="q"):
    return ToolCall(id, "search_tools", {"query": query})


def offered(request):
    return [each.id for each in request.tools]


async def results_of(toolset, *queries):
    client = ScriptedClient([search(query, f"q{n}") for n, query in enumerate(queries)], "done")
    run = await create_agent(id="a", tools=[toolset]).run("go", client=client)
    return [each.result for each in run.steps[0].tool_results]


@pytest.mark.parametrize(
    ("query", "best"),
    [
        ("weather", "getWeatherForecast"),
        ("billing the customers", "send_invoice"),
        ("remove", "delete-branch"),
        ("火车票", "train"),
        ("removing", "delete-branch"),
        ("wiki", "wikipedia"),
        ("magenta", "paint"),
        ("use send_invoice for tomorrow's rain and temperature forecast", "send_invoice"),
        ('"weather" AND (NOT * NEAR: ^', "getWeatherForecast"),
    ],
)
async def test_the_default_ranking_reads_names_descriptions_and_parameters(query, best):
    [names] = await results_of(tool_search(TOOLS), query)
    assert names[0] == best


async def test_a_search_names_five_tools_or_says_that_none_matches():
    tools = tool_search([named(f"tool_{n}") for n in range(9)])
    many, none, empty = await results_of(tools, "tool", "zebra", "")
    assert many == [f"tool_{n}" for n in range(5)]
    assert none == empty == "No tool matches. Try other words."


async def test_a_ranking_of_your_own_gives_tools_or_ids():
    async def backwards(query, tools):
        return [tools[-1], query]

    assert await results_of(tool_search(TOOLS, rank=backwards), "train") == [["paint", "train"]]
    with pytest.raises(ToolFailedError, match="rank gave 'nothing'"):
        await results_of(tool_search(TOOLS, rank=backwards), "nothing")


async def test_what_was_found_survives_a_pause_trimming_and_a_new_run():
    def agent():
        return create_agent(id="a", tools=[tool_search(TOOLS)], shape_history=trim_history(600))

    work = [ToolCall(f"w{n}", "wikipedia", {"size": 800}) for n in range(5)]
    script = [search("wiki"), search("invoice", "r"), *work, ToolCall("i", "send_invoice")]
    client = ScriptedClient(*script, "done", "again")
    paused = await agent().run("go", client=client)
    run = await agent().continue_run(
        Run.from_json(paused.to_json()), client=client, approvals=["i"]
    )
    await agent().run("more", client=client, history=run.messages)
    assert run.messages[-2].text == "send_invoice ran "
    assert offered(client.requests[0]) == ["search_tools"]
    assert offered(client.requests[-1]) == ["search_tools", "wikipedia", "send_invoice"]
    assert "q" not in {each.tool_call_id for each in client.requests[-1].messages}


async def test_a_toolset_inside_may_change_and_keeps_its_instructions():
    class Changing:
        def offer(self, turn):
            return Offer(TOOLS[4:] if turn.step_index < 2 else TOOLS[:1], "Be careful.")

    client = ScriptedClient(search("wiki"), search("rain", "r"), search("rain", "s"), "done")
    await create_agent(id="a", tools=[tool_search(Changing())]).run("go", client=client)
    assert [offered(each)[1:] for each in client.requests] == [[], ["wikipedia"], [], [TOOLS[0].id]]
    assert client.requests[0].instructions == "Be careful."


@pytest.mark.parametrize(
    "compose",
    [lambda tools: code_mode(tool_search(tools)), lambda tools: tool_search(code_mode(tools))],
    ids=["search inside", "code inside"],
)
async def test_search_and_code_mode_compose_either_way(compose):
    script = ToolCall("s", "run_code", {"code": "await send_invoice()"})
    client = ScriptedClient(search("invoice"), script, "done")
    paused = await create_agent(id="a", tools=[compose(TOOLS)]).run("go", client=client)
    run = await create_agent(id="a", tools=[compose(TOOLS)]).continue_run(
        paused, client=client, approvals=["s/send_invoice:1"]
    )
    assert run.messages[-2].text == "send_invoice ran "
    assert {frozenset(offered(each)) for each in client.requests} == {
        frozenset({"search_tools", "run_code"})
    }
    texts = ["".join(each.description for each in request.tools) for request in client.requests]
    assert ["def send_invoice" in text for text in texts] == [False, True, True]
    assert "wikipedia" not in texts[-1]


# Deferred loading

STEPS = [search("wiki", "q1"), search("wiki rain", "q2"), ToolCall("w", "wikipedia"), None]


def claude_reply(call):
    block = {"type": "text", "text": "done"}
    if call:
        block = {"type": "tool_use", "id": call.id, "name": call.name, "input": call.input}
    return {
        "type": "message",
        "content": [block],
        "stop_reason": "tool_use" if call else "end_turn",
    }


def gpt_reply(call):
    content = [{"type": "output_text", "text": "done"}]
    item = {"type": "message", "role": "assistant", "content": content}
    if call:
        item = {"type": "function_call", "call_id": call.id, "name": call.name}
        item["arguments"] = call.arguments
    return {"id": "r", "object": "response", "status": "completed", "output": [item]}


async def bodies_for(model, refused=None, **options):
    bodies, steps = [], iter(STEPS)

    async def answer(_stream, received):
        if refused and refused.encode() in received.raw:
            return whole({"error": {"message": f"Unknown: {refused}"}}, 400)
        bodies.append(received.json)
        return whole((claude_reply if "claude" in model else gpt_reply)(next(steps)))

    agent = create_agent(id="a", tools=[tool_search(TOOLS)], max_output_tokens=100, **options)
    async with connected(model, answer) as (client, _):
        run = await agent.run("go", client=client)
    assert run.messages[-2].text == "wikipedia ran "
    return bodies


def conforms(shape, value):
    """Whether the SDK's type accepts `value`, and knows each of its keys."""
    return pydantic.TypeAdapter(shape).validate_python(value).keys() == value.keys()


async def test_claude_gets_found_tools_by_reference_so_the_start_of_its_prompt_stays():
    bodies = await bodies_for("anthropic:claude-sonnet-4-5")
    last = bodies[-1]
    for body in bodies:
        assert body["messages"] == last["messages"][: len(body["messages"])]
        assert body["tools"] == last["tools"][: len(body["tools"])]
    assert [each["name"] for each in last["tools"] if not each.get("defer_loading")] == [
        "search_tools"
    ]
    references = last["messages"][4]["content"][0]["content"]
    assert {each["tool_name"] for each in references} == {"wikipedia", "getWeatherForecast"}
    assert {each["name"] for each in last["tools"][2:]} == {"wikipedia", "getWeatherForecast"}
    assert all(conforms(anthropic.types.ToolReferenceBlockParam, each) for each in references)
    assert all(conforms(anthropic.types.ToolParam, each) for each in last["tools"])


async def test_openai_gets_each_found_tool_once_after_the_search_that_found_it():
    bodies = await bodies_for("openai:gpt-5.4")
    last = bodies[-1]["input"]
    for body in bodies:
        assert body["input"] == last[: len(body["input"])]
        assert [each["name"] for each in body["tools"]] == ["search_tools"]
    added = {n: each for n, each in enumerate(last) if each["type"] == "additional_tools"}
    assert {n: [tool["name"] for tool in each["tools"]] for n, each in added.items()} == {
        3: ["wikipedia"],
        6: ["getWeatherForecast"],
    }
    assert conforms(openai.types.responses.response_input_param.AdditionalTools, added[3])
    assert conforms(openai.types.responses.FunctionToolParam, added[3]["tools"][0])


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("anthropic:claude-opus-4-1", {}),
        ("responses:some-model", {}),
        ("anthropic:claude-sonnet-4-5", {"refused": "defer_loading"}),
        ("openai:gpt-5.4", {"refused": "additional_tools"}),
        ("anthropic:claude-sonnet-4-5", {"shape_history": lambda view: view.messages[:1]}),
        ("openai:gpt-5.4", {"shape_history": lambda view: view.messages[:1]}),
    ],
)
async def test_where_deferring_cannot_work_found_tools_are_sent_as_usual(model, options):
    *_, last = await bodies_for(model, **options)
    usual = [each["name"] for each in last["tools"] if not each.get("defer_loading")]
    assert usual == ["search_tools", "wikipedia", "getWeatherForecast"]


# Real tools


@pytest.fixture(scope="module")
def corpus():
    """Each tool with its own name, and the tasks. A name that repeats gets a number."""
    folder, counts, tools = Path(os.environ["TRIO_AGENT_CORPUS"], "real-tools"), Counter(), {}
    for each in json.loads((folder / "tools.json").read_text()):
        counts[name := each["name"]] += 1
        id = name if counts[name] == 1 else f"{name}_{counts[name]}"
        tools[named(id, each["description"] or "", parameters=each["inputSchema"])] = name
    return tools, json.loads((folder / "tasks.json").read_text())


def size_of_tools(request):
    return len(json.dumps([[each.id, each.description, each.parameters] for each in request.tools]))


@pytest.mark.corpus
async def test_the_search_finds_the_tools_that_real_tasks_need(corpus):
    tools, tasks = corpus
    toolset, names = tool_search(tools), {tool.id: name for tool, name in tools.items()}
    found = needed = 0
    for task in tasks:
        results = await results_of(toolset, *task["steps"])
        found += len({names.get(id) for ids in results for id in ids} & set(task["tools"]))
        needed += len(set(task["tools"]))
    print(f"found {found} of {needed}")
    assert found / needed >= 0.62


@pytest.mark.corpus
async def test_a_request_is_20_times_smaller_even_after_three_searches(corpus):
    client = ScriptedClient(
        "done", [search(query, query) for query in ("files", "news", "issues")], "done"
    )
    for tools in (list(corpus[0]), tool_search(corpus[0])):
        await create_agent(id="a", tools=tools).run("go", client=client)
    everything, first, later = map(size_of_tools, client.requests)
    print(f"bytes of tools: {everything}, {first}, {later}")
    assert everything > 20 * later > 20 * first


@pytest.mark.corpus
async def test_every_real_tool_has_a_stub_that_is_valid_python(corpus):
    client = ScriptedClient("done")
    await create_agent(id="a", tools=[code_mode(corpus[0])]).run("go", client=client)
    stubs = client.requests[0].tools[0].description.partition("```python\n")[2].removesuffix("```")
    assert sum(isinstance(each, ast.AsyncFunctionDef) for each in ast.parse(stubs).body) == 643
