"""Schemas as a user meets them: through a tool and an agent."""

from __future__ import annotations

import dataclasses
import math

import pytest

from trio_agent import (
    Run,
    SchemaValidationError,
    ToolCall,
    ToolContext,
    create_agent,
    define_tool,
    tool,
)
from trio_agent._core.jsontext import dumps
from trio_agent.testing import ScriptedClient

from .test_suite import DRAFTS, local_groups


@dataclasses.dataclass
class Node:
    children: list[Node]


async def call(a_tool, arguments):
    """The message that the model gets back."""
    client = ScriptedClient([ToolCall("1", a_tool.id, arguments)], "done")
    await create_agent(id="agent", tools=[a_tool]).run("go", client=client)
    return client.requests[-1].messages[-1]


async def test_postponed_hints_resolve_the_context_is_hidden_and_defaults_apply():
    @tool
    async def count(root: Node, context: ToolContext, extra: int = 10):
        return [root == Node([Node([])]), context.agent_id, extra]

    assert count.parameters["type"] == "object"
    assert list(count.parameters["properties"]) == ["root", "extra"]
    assert list(count.parameters["$defs"]) == ["Node"]
    told = await call(count, '{"root": {"children": [{"children": []}]}}')
    assert told.text == '[true,"agent",10]'


def test_an_unresolvable_hint_is_an_error_at_definition():
    async def fn(thing: Missing): ...  # noqa: F821

    with pytest.raises(TypeError, match=r"parameter 'thing'.*Missing"):
        tool(fn)


async def test_a_list_in_a_string_is_not_coerced_and_the_model_is_told_why():
    @tool
    async def total(items: list[int]):
        pytest.fail("invalid arguments reached the tool")

    told = await call(total, '{"items": "[1,2]"}')
    assert told.is_error
    assert '$.items: expected array, got "[1,2]"' in told.text


async def test_half_a_surrogate_pair_is_replaced_in_both_directions():
    @tool
    async def echo(text: str):
        return [text, "\udc00"]

    assert (await call(echo, r'{"text": "\ud800"}')).text == '["\ufffd","\ufffd"]'


CYCLE = []
CYCLE.append(CYCLE)


@pytest.mark.parametrize("result", [object(), Node, math.nan, CYCLE])
async def test_a_result_that_is_not_json_fails_at_the_boundary_and_names_the_tool(result):
    @tool
    async def odd():
        return result

    with pytest.raises(SchemaValidationError, match="odd") as caught:
        await call(odd, "{}")
    assert Run.from_json(caught.value.run.to_json()).status == "failed"


@pytest.mark.corpus
@pytest.mark.parametrize("draft", DRAFTS)
async def test_the_official_suite_holds_for_the_parameters_of_a_tool(corpus, draft):
    async def execute(input):
        return "ran"

    wrong, count = [], 0
    for group in local_groups(corpus, draft, declared=True):
        schema = group["schema"]
        inner = {"$id": "urn:case:root", **schema} if isinstance(schema, dict) else schema
        around = {"type": "object", "properties": {"value": inner}}
        tries = [(around, {"value": case["data"]}, case) for case in group["tests"]]
        if isinstance(schema, dict) and schema.get("type", "object") == "object":
            objects = [case for case in group["tests"] if isinstance(case["data"], dict)]
            tries += [(schema, case["data"], case) for case in objects]  # arguments are an object
        for parameters, arguments, case in tries:
            count += 1
            checked = define_tool(id="t", parameters=parameters, execute=execute)
            if (await call(checked, dumps(arguments))).is_error == case["valid"]:
                wrong.append((group["description"], case["description"]))
    assert wrong == []
    assert count > 1100
