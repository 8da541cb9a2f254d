"""The tools, as the typed functions that each library's decorator is given."""

import math
import sys

from .workloads import CHAT_ANSWER

DESCRIPTION = "Look up a record."
MCP_SERVER = [sys.executable, __file__.replace("tools.py", "mcp_server.py")]


async def weather(city: str) -> str:
    """Look up the weather."""
    return CHAT_ANSWER


def counter(script):
    """A tool whose result is the input of its next call."""

    async def count(n: int) -> int:
        """Give the next number."""
        script.tool_log.append(n)
        return n + 1

    return count


def functions(script, sleep):
    """One function for each of the workload's tools. `sleep` is the event loop's."""
    return [_function(script, sleep, number) for number in range(script.workload.tools)]


def _function(script, sleep, number):
    workload = script.workload
    query_type = _nested_query(number) if workload.filters else str

    if workload.feature == "plain":

        def lookup(query: query_type, limit: int) -> dict:
            return script.lookup(query, limit)

    elif workload.feature == "cancel":

        async def lookup(query: query_type, limit: int) -> dict:
            script.lookup(query, limit)
            try:
                await sleep(math.inf)
            finally:
                script.notes.append("cleaned up")

    else:

        async def lookup(query: query_type, limit: int) -> dict:
            return script.lookup(query, limit)

    lookup.__name__, lookup.__doc__ = f"lookup_{number}", DESCRIPTION
    return lookup


def _nested_query(number):
    """Types that differ from tool to tool, so that no cache of schemas hides the work."""
    from dataclasses import make_dataclass

    own = (f"option_{number}", int, 0)
    one = make_dataclass(f"Filter{number}", [("field", str), ("values", list[str]), own])
    return make_dataclass(f"Query{number}", [("text", str), ("filters", list[one]), own])


def json_schema(workload):
    """The same parameters, for a library that reads no type hints."""

    def record(**properties):
        required = list(properties)
        return {"type": "object", "properties": properties, "required": required}

    query = text = {"type": "string"}
    if workload.filters:
        one = record(field=text, values={"type": "array", "items": text})
        query = record(text=text, filters={"type": "array", "items": one})
    return record(query=query, limit={"type": "integer"})
