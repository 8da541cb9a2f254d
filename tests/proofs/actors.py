"""Tools, a model and a store that do as they are told, and report what really happened to them.

Their reports are the truth that `guarantees.py` holds the engine's account to.
"""

import contextlib
import math
import threading

import attrs
import trio

from trio_agent import (
    Final,
    ModelError,
    StoreError,
    ToolCall,
    ToolError,
    Usage,
    create_agent,
    define_tool,
)
from trio_agent.stores import MemoryStore
from trio_agent.testing import Streamed

TIMEOUT = 10
TOO_LONG = 20
ACTS = ("return", "raise", "refuse", "invalid", "bad progress", "swallow", "shield", "bad cleanup")
PARAMETERS = {
    "type": "object",
    "properties": {
        "key": {"type": "string"},
        "act": {"enum": ACTS},
        "seconds": {"type": "integer"},
    },
    "required": ["key", "act", "seconds"],
}
RESULT = {"type": "object", "properties": {"of": {"type": "string"}}, "required": ["of"]}


@attrs.frozen
class Do:
    """A call for the model to make. `key` is filled in with its place in the script."""

    tool: str
    act: str = "return"
    seconds: int = 1
    child: tuple["Do", ...] = ()  # the calls of a sub-agent


@attrs.define(eq=False)
class Start:
    """One entry into a tool. The moments are counts of `World.tick`."""

    key: str
    tool: str
    act: str
    run_id: str
    step: int
    call_id: str
    began: int
    began_at: float
    early: bool  # its reply had not ended
    ended_at: float | None = None
    how: str | None = None  # "returned", "raised" or "cancelled"
    reason: str | None = None
    failed: int | None = None
    cleaned: int | None = None


class Boom(Exception):
    pass


@contextlib.contextmanager
def entering(input, context):
    world = context.deps
    world.expect(type(input["seconds"]) is int, "3: a tool was given invalid input")
    start = world.enter(input, context)
    context.defer(clean_up, world, start)
    try:
        context.update_state(lambda state: [*state, start.key])
        yield start
        start.how = "returned"
    except Exception:
        start.how = "raised"
        raise
    except BaseException:
        start.how = "cancelled"
        raise
    finally:
        # Not `signal.reason`: to look at that is to have seen the cancellation.
        start.reason, start.ended_at = context.signal.cause, world.clock.current_time()
        if start.how == "raised" and start.act != "refuse":
            start.failed = world.tick()


async def clean_up(world, start):
    await trio.sleep(0.5)
    start.cleaned = world.tick()
    if start.act == "bad cleanup":
        raise Boom(start.key)


def finish(start, context):
    context.emit_progress("not a number" if start.act == "bad progress" else 2)
    if start.act == "raise":
        raise Boom(start.key)
    if start.act == "refuse":
        raise ToolError(start.key)
    return {"of": 5} if start.act == "invalid" else {"of": start.key}


async def wait(start, seconds):
    with trio.CancelScope(shield=start.act == "shield"):
        try:
            if seconds:
                await trio.sleep(seconds)
        except trio.Cancelled:
            if start.act != "swallow":
                raise


async def as_task(input, context):
    with entering(input, context) as start:
        await wait(start, input["seconds"])
        return finish(start, context)


async def as_generator(input, context):
    with entering(input, context) as start:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.sleep_forever)
            yield 1
            nursery.cancel_scope.cancel()
        await wait(start, input["seconds"])
        result = finish(start, context)
        start.how = "returned"
        yield Final(result)


def as_thread(input, context):
    with entering(input, context) as start:
        context.signal.on_cancel((cancelled := threading.Event()).set)
        cancelled.wait(0.001)
        context.signal.raise_if_cancelled()
        return finish(start, context)


def as_thread_generator(input, context):
    with entering(input, context) as start:
        yield 1
        return finish(start, context)


async def as_process(input, context):
    with entering(input, context) as start:
        async with context.open_process(["sleep", "600"]) as process:
            context.deps.processes.append(process)
            await trio.lowlevel.checkpoint()
        return finish(start, context)


def _tool(id, execute=as_task, **options):
    options = {"timeout": TIMEOUT, "output_schema": RESULT} | options
    return define_tool(
        id=id, execute=execute, parameters=PARAMETERS, event_schema={"type": "integer"}, **options
    )


REAL = {"thread": as_thread, "thread_generator": as_thread_generator, "process": as_process}
TOOLS = [
    _tool("task"),
    _tool("generator", as_generator),
    _tool("safe", read_only=True),
    _tool("gated", require_approval=True),
    _tool("limited", limiter=lambda input, context: context.deps.limiter),
    _tool("manual", False),
    _tool("hitl", None, on_tool_called=lambda input: None),
    # These run in real time, on a machine that may be busy.
    *(_tool(id, fn, timeout=600, cleanup_timeout=60) for id, fn in REAL.items()),
]
CHILD = create_agent(id="child", instructions="child", tools=TOOLS, tool_concurrency=2)
AGENT = create_agent(id="parent", tools=[*TOOLS, CHILD.as_tool()])


class Model:
    """Replies by how far the conversation has got, so a request that is made again gets the same.

    `failures` are for the requests in the order they come: `None`, `"early"`, `"late"`, `"fatal"`.
    """

    def __init__(self, turns, failures=(), same_ids=False):
        self._turns = {"": turns}
        self._failures = list(failures)
        self._same_ids = same_ids

    def __call__(self, request):
        owner = request.messages[0].text if request.instructions == "child" else ""
        number = sum(bool(message.tool_calls) for message in request.messages)
        turns, pieces = self._turns[owner], ["so", 0.5, "rted"]
        if number < len(turns):
            calls = [self._call(f"{owner}{number}.{n};", do) for n, do in enumerate(turns[number])]
            pieces = ["hm", calls[0], 0.5, *calls[1:], 0.5]
        failure = self._failures.pop(0) if self._failures else None
        if failure is not None:
            pieces = [*(pieces[:-1] if failure == "late" else ()), 0.5]
            pieces.append(ModelError("scripted", retryable=failure != "fatal", retry_after=1))
        return Streamed(*pieces, usage=Usage(1, 1))

    def _call(self, key, do):
        input = {"key": key, "act": do.act, "seconds": do.seconds}
        if do.tool == "child":
            self._turns[key], input = [do.child] if do.child else [], {"input": key}
        if do.tool == "mistaken":
            return ToolCall(key, "task", input | {"seconds": "1"})
        return ToolCall("same" if self._same_ids else key, do.tool, input)


class FrailStore(MemoryStore):
    """Takes `latency` to commit, and refuses once it has made `commits_left` commits."""

    def __init__(self, latency=0):
        super().__init__()
        self.latency = latency
        self.commits_left = math.inf
        self.refused = False

    async def commit(self, commit):
        if self.latency:
            await trio.sleep(self.latency)
        if self.commits_left <= 0:
            self.refused = True
            raise StoreError("scripted")
        await super().commit(commit)
        self.commits_left -= 1
