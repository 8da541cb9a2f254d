"""The demo's agent and its tools, written as an application would write them."""

import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import trio

from trio_agent import Final, ToolContext, create_agent, define_tool, step_count_is, tool

from .desk import Desk
from .index import MOST_FILES, Index


@attrs.frozen
class Deps:
    desk: Desk
    index: Index
    note: Callable[[str, str], None]  # adds a line to the timeline


async def load_ticket(input: dict[str, str], context: ToolContext[Deps]) -> Any:
    return await context.deps.desk.get("tickets", input["ticketId"])


fetch_ticket = define_tool(
    id="fetch-ticket",
    description="Load one support ticket, such as T-42.",
    parameters={
        "type": "object",
        "properties": {"ticketId": {"type": "string"}},
        "required": ["ticketId"],
        "additionalProperties": False,
    },
    timeout=10,
    execute=load_ticket,
)


@tool(id="index-repository", timeout=60)
def index_repository(path: str, context: ToolContext[Deps]) -> Iterator[object]:
    """Index a folder of the project for search-index. The whole project is '.'."""
    index, indexed = context.deps.index, 0
    files = index.scan(path, context.signal)
    yield {"phase": "scan", "files": len(files)}
    for done, file in enumerate(files, 1):
        context.signal.raise_if_cancelled()
        indexed += index.add(file)
        if done % (len(files) // 4 + 1) == 0:
            yield {"phase": "read", "done": done, "of": len(files)}
    yield Final({"indexed": indexed} | ({"limit": MOST_FILES} if len(files) == MOST_FILES else {}))


@tool(id="search-index")
def search_index(word: str, context: ToolContext[Deps]) -> dict[str, object]:
    """Count the indexed files that have a word, and name the one that has it most."""
    found = context.deps.index.search(word)
    return {"files": len(found), "top": found.most_common(1)[0][0] if found else None}


@tool(id="fetch-docs", timeout=10)
async def fetch_docs(service: str, context: ToolContext[Deps]) -> Any:
    """Look up a service's runbook."""
    return await context.deps.desk.get("docs", service)


@tool(id="fetch-status", timeout=10)
async def fetch_status(service: str, context: ToolContext[Deps]) -> Any:
    """Look up a service's health."""
    return await context.deps.desk.get("status", service)


@tool(id="fetch-incidents", timeout=10)
async def fetch_incidents(service: str, context: ToolContext[Deps]) -> Any:
    """Look up a service's open incident."""
    return await context.deps.desk.get("incidents", service)


@tool(id="download-logs", timeout=0.6)
async def download_logs(service: str, context: ToolContext[Deps]) -> dict[str, int]:
    """Download a service's logs."""
    deps = context.deps
    scratch = tempfile.TemporaryDirectory(prefix="trio-agent-demo-")

    def clean_up() -> None:
        scratch.cleanup()
        if context.signal.cancelled:
            deps.note("", f"signal cancelled, reason {context.signal.reason!r}")
            deps.note("", f"cleanup: scratch file gone, {deps.desk.requests_open} requests open")

    context.defer(clean_up)
    file, log = trio.Path(scratch.name, "log"), bytearray()
    await file.touch()
    async with deps.desk.open("logs", service) as response:
        # The loop awaits nothing else, so a cancellation also closes httpx2's generators.
        async for chunk in response.aiter_bytes():
            log += chunk
            context.emit_progress({"bytes": len(log)})
    await file.write_bytes(log)
    return {"bytes": len(log)}


page_on_call = define_tool(
    id="page-on-call",
    description="Page the engineer who is on call.",
    parameters={
        "type": "object",
        "properties": {"summary": {"type": "string"}},
        "required": ["summary"],
        "additionalProperties": False,
    },
    execute=False,
)

agent = create_agent(
    id="support-agent",
    instructions="You work at a support desk. Use the tools to answer, and be brief.",
    tools=[
        fetch_ticket,
        index_repository,
        search_index,
        fetch_docs,
        fetch_status,
        fetch_incidents,
        download_logs,
        page_on_call,
    ],
    tool_concurrency=3,
    on_tool_error="return-to-model",
    stop_when=step_count_is(12),  # unlike `max_steps`, this counts across pauses
)
