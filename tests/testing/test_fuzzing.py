import dataclasses
import datetime
import uuid

import pytest
import trio

from trio_agent import ToolContext, ToolError, ToolFailedError, define_tool, tool
from trio_agent.testing import fuzz_tool


@dataclasses.dataclass
class Node:
    size: int
    children: "list[Node]"


def test_the_smallest_failing_input_is_reported():
    @tool
    async def share(people: list[str], cents: int, context: ToolContext):
        await trio.sleep(3600)
        return context.deps // (cents < 100)

    with pytest.raises(AssertionError, match="ZeroDivisionError") as caught:
        fuzz_tool(share, deps=1)
    assert "'cents': 100" in str(caught.value)
    assert "'people': []" in str(caught.value)
    assert isinstance(caught.value.__cause__, ToolFailedError)


def test_a_tool_error_is_no_failure_and_a_seed_fixes_the_inputs():
    def inputs(seed):
        seen = []

        @tool
        async def refuse(number: int):
            seen.append(number)
            raise ToolError("no")

        assert fuzz_tool(refuse, seed=seed, max_examples=10) == len(seen)
        return seen

    assert inputs(1) == inputs(1) != inputs(2)


def test_tuples_formats_and_recursive_types_are_generated():
    @tool
    def plant(tree: Node, at: tuple[int, bool], id: uuid.UUID, day: datetime.date):
        assert not tree.children

    with pytest.raises(AssertionError, match=r"'children': \[\{"):
        fuzz_tool(plant)


def test_a_tool_that_no_input_reaches_does_not_pass():
    def refuse(input):
        raise ValueError("never")

    with pytest.raises(ValueError, match="nothing was tested"):
        fuzz_tool(define_tool(id="t", execute=str, input_schema=refuse), max_examples=3)
