"""The application: its tools and agents as each deploy has them, its store and its processes."""

import contextvars
import functools

import attrs
import trio

from trio_agent import (
    AgentError,
    GuardrailError,
    Review,
    StoreError,
    ToolError,
    clear_tool_results,
    create_agent,
    define_tool,
    summarize_history,
    trim_history,
)
from trio_agent.stores import MemoryStore

from .ledger import DURABLE
from .model import FORBIDDEN, HOLD, SECRET

DEPLOYS = ("original", "renamed", "new default", "tools removed", "wary validator", "diverged")
EPOCH = 1_735_689_600  # where the seeded clock starts
TIMEOUT, FLOW_TIMEOUT, PAUSE_TIMEOUT = 4, 60, 1000
FOR_AGES = 5000
PROCESS = contextvars.ContextVar("process")


class Boom(Exception):
    pass


@attrs.define(eq=False)
class Process:
    """One run or continuation, and its `deps`. Once it is `dead`, nothing that it does is real."""

    ledger: object
    deploy: str
    options: dict  # the run's own
    on_start: object
    tokens: int  # that the run has used
    client: object = None
    started: bool = False
    dead: bool = False
    interrupted: bool = False
    may_lose_usage: bool = False
    replies: int = 0
    inside: set = attrs.Factory(set)  # the jobs that the agent's middleware has let through
    authorised: set = attrs.Factory(set)  # and those that the run's own has
    budget: float = float("inf")

    def check_request(self, request):
        expect = self.ledger.expect
        expect("instructions" not in self.options or request.instructions != "first", "R3: dropped")
        is_first = not self.replies or self.interrupted
        expect(is_first or self.tokens < self.budget or self.may_lose_usage, "R3: over its budget")


class Store(MemoryStore):
    """It can be slow, and it can be down. A commit that fails may have landed all the same."""

    def __init__(self, ledger, latency):
        super().__init__(lease=3)  # short, so that runs renew it and see requests to cancel
        self.down = self.loses_replies = self.has_failed = False
        self._ledger = ledger
        self._latency = latency

    async def commit(self, commit):
        for entry in commit.entries:
            leaked = SECRET.encode() in entry or FORBIDDEN.encode() in entry
            self._ledger.expect(not leaked, "R7: what a guardrail removed was stored", entry)
        if self._latency:
            await trio.sleep(self._latency)
        if not self.down or self.loses_replies:
            await super().commit(commit)
        self.loses_replies &= not self.down
        self._fail_if_down()

    async def read(self, *arguments, **options):
        self._fail_if_down()
        return await super().read(*arguments, **options)

    def _fail_if_down(self):
        if self.down:
            self.has_failed = True
            raise StoreError("scripted")


def now():
    return EPOCH + trio.current_time()


def _job_of(input, process):
    return process.ledger.jobs.get(input.get("key") or input.get("name") or input.get("input"))


# Tools


async def _act(job, process):
    """End as the job says."""
    if job.act != "return" and not process.dead:
        process.ledger.reached.add(f"{'flow' if job.kind == 'flow' else 'call'} acts: {job.act}")
    if job.act in ("raise", "late"):
        process.ledger.doom_all()  # its siblings are cancelled
    if job.act == "raise":
        raise Boom(f"{job.key} went wrong")
    if job.act == "refuse":
        job.doomed = True
        for each in job.ancestors()[:1] if not job.caught else ():
            each.doomed = True
        raise ToolError(f"{job.key} went wrong")
    if job.act == "late":
        with trio.CancelScope(shield=job.kind != "flow"):
            await trio.sleep(1 + (FLOW_TIMEOUT if job.kind == "flow" else TIMEOUT))
        process.ledger.doom_all()


async def _work(input, context):
    process = context.deps
    job, ledger = _job_of(input, process), process.ledger
    if process.dead:
        return None
    ledger.expect(job in process.inside, "R3: ran outside the agent's middleware", job)
    authorised = "tool_middleware" not in process.options or job in process.authorised
    ledger.expect(authorised, "R3: ran outside the run's own middleware", job)
    if job.kind == "gated":
        input = {"cents": 2 if process.deploy == "new default" else 1} | input
    ledger.enter(job, input, context, process)
    if job.act == "stuck":
        context.defer(trio.sleep, FOR_AGES)
    if job.kind == "ask":
        await INNER.run("a question", client=process.client, deps=process)
    await trio.sleep(job.seconds)
    await _act(job, process)
    if not process.dead:
        ledger.finish(job)
    return {"of": job.key}


async def _undo(input, result, context):
    job = _job_of(input, process := context.deps)
    await trio.sleep(job.seconds / 4)
    if not process.dead:
        process.ledger.undo(job, result)
    if job.act == "stuck":
        await trio.sleep(FOR_AGES)
    if job.act == "bad undo":
        raise Boom(f"{job.key} went wrong")


async def _flow(input, context):
    job = _job_of(input, process := context.deps)
    context.update_state(lambda state: [*state, job.key])
    context.emit_progress(1)
    if job.parallel:
        async with trio.open_nursery() as nursery:
            for child in job.children:
                nursery.start_soon(_take_step, child, context)
    else:
        for child in job.children:
            await _take_step(child, context)
    if job in process.inside:  # or else it has been entered only to find its undos
        await _act(job, process)
    return {"of": job.key}


async def _take_step(job, context):
    process = context.deps
    ledger, is_live = process.ledger, job.parent in process.inside
    try:
        if job.kind in ("sleep", "wait"):
            await _wait(job, context, is_live)
        else:
            await _call(job, context, is_live)
    except (ToolError, AgentError, trio.TooSlowError) as error:
        if is_live and not process.dead:
            ledger.give(job, type(error).__name__)
        if not job.caught:
            job.parent.doomed = True
            if not isinstance(error, ToolError):
                ledger.doom_all()
            raise ToolError(f"{job.key} went wrong") from error
    else:
        if is_live and not process.dead:
            ledger.give(job, "result")


async def _call(job, context, is_live):
    process = context.deps
    key = job.key if job.parent.parallel or int(job.key[1:]) % 2 else None
    if job.kind == "helper":
        result = await context.run(process.ledger.agents.helper(process.deploy), job.key, key)
    else:
        input = {"key": job.key}
        if process.deploy == "diverged" and job.entered_in not in (None, process):
            input["extra"] = True
            process.ledger.reached.add("diverged")
        result = await context.call(tools(process.deploy)[job.kind], input, key)
    process.ledger.expect(job.key in str(result), "D: another call's result", job)


async def _wait(job, context, is_live):
    process, began = context.deps, now()
    expect = process.ledger.expect
    if is_live and not process.dead:
        process.ledger.reached.add(job.kind)
        job.entered_in = job.entered_in or began
        if job.deadline is None and job.seconds is not None:
            job.deadline = began + job.seconds
    if job.kind == "sleep":
        # Sleeps in parallel tasks are told apart by their length.
        await context.sleep(job.seconds + int(job.key[1:]) / 1024)
        expect(
            process.dead or not is_live or now() >= job.entered_in + job.seconds, "D: woke early"
        )
        return
    try:
        value = await context.wait_for(job.key, job.seconds)
    except trio.TooSlowError:
        if is_live and not process.dead:
            process.ledger.reached.add("wait timed out")
            deadline = job.entered_in + job.seconds
            expect(now() >= deadline, "D: a wait timed out early", job)
            in_time = job.delivered_at is not None and job.delivered_at < deadline
            expect(not in_time, "D: a delivery that came in time was lost", job)
        raise
    process.ledger.reached.add("wait answered")
    expect(value == {"of": job.key}, "D: the first delivery did not stand", job)


def _refuse_what_was_paid(input):
    """A validator that looks at the world, such as one for invoices that are still open."""
    job = _job_of(input, PROCESS.get())
    if job.entered_in is not None:
        raise ValueError("that has been dealt with")
    return input


@functools.cache
def tools(deploy):
    name = "name" if deploy == "renamed" else "key"

    def define(id, execute=_work, properties=None, timeout=TIMEOUT, **options):
        properties = {name: {"type": "string"}} | (properties or {})
        schema = {"type": "object", "properties": properties, "required": [name]}
        if deploy == "wary validator":
            options["input_schema"] = _refuse_what_was_paid
        return define_tool(id=id, execute=execute, parameters=schema, timeout=timeout, **options)

    cents = {"cents": {"type": "integer", "default": 2 if deploy == "new default" else 1}}
    return {
        "pay": define("pay", undo=_undo),
        "gated": define("gated", properties=cents, undo=_undo, require_approval=True),
        "note": define("note"),
        "look": define("look", read_only=True),
        "ask": define("ask", idempotent=True),
        "manual": define("manual", False),
        "flow": define("flow", _flow, timeout=FLOW_TIMEOUT, durable=True),
    }


# Hooks


async def _note_start(turn, call_next):
    process = turn.deps
    if not process.started and not process.dead:
        process.started = True
        process.on_start()
    await call_next()


async def _watch(input, context, call_next):
    process = context.deps
    if (job := _job_of(input or {}, process)) is None or process.dead:
        return await call_next(input)
    if job.kind in DURABLE:
        process.ledger.enter(job, input, context, process)
    process.inside.add(job)
    try:
        result = await call_next(input)
    except Exception:
        if job.kind == "helper":
            process.ledger.doom_all()
        raise
    finally:
        process.inside.discard(job)
    if job.kind in DURABLE and not process.dead:
        process.ledger.finish(job)
    return result


async def authorise(input, context, call_next):
    context.deps.authorised.add(_job_of(input or {}, context.deps))
    return await call_next(input)


async def _redact(text):
    await trio.sleep(0.125)
    return text.replace(SECRET, "****")


async def _refuse(text):
    await trio.sleep(0.125)
    if FORBIDDEN in text:
        raise GuardrailError("scripted")


def _review(request):
    return Review("look at it") if HOLD in request.response.text else None


INNER = create_agent(id="inner", instructions="inner")
HISTORY = {
    "trim": trim_history(600),
    "clear": clear_tool_results(30),
    "summarize": summarize_history(600, instructions="summarize"),
}


class Agents:
    """The agents that have `features`, as each deploy defines them."""

    def __init__(self, features):
        self._features = features
        self._made = {}

    def helper(self, deploy):
        return self._agent("helper", deploy)

    def first(self, deploy):
        return self._agent("first", deploy)

    def _agent(self, id, deploy):
        if (id, deploy) not in self._made:
            self._made[id, deploy] = create_agent(
                id=id, instructions=id, **self._options(id, deploy)
            )
        return self._made[id, deploy]

    def _options(self, id, deploy):
        has = self._features.__contains__
        gone = ("pay", "flow", "helper") if deploy == "tools removed" else ()
        offered = list(tools(deploy).values())
        if id != "helper" and has("sub-agents"):
            offered.append(self.helper(deploy).as_tool())
        options = {
            "tools": [each for each in offered if each.id not in gone],
            "tool_concurrency": 3 if has("concurrency") else 1,
            "on_tool_error": "fail-run" if has("fail-run") else "return-to-model",
            "eager_tools": has("eager"),
            "max_repairs": 100,
        }
        if id != "second" and has("reviews"):
            options["human_review"] = _review
        if id != "helper":
            options["shape_history"] = next((HISTORY[each] for each in HISTORY if has(each)), None)
        if id != "first":
            return options
        # The other agents have these only by inheriting them.
        options |= {"tool_middleware": _watch, "run_middleware": _note_start}
        if has("handoffs"):
            options["handoffs"] = [self._agent("second", deploy)]
        if has("approver"):
            options["require_approval"] = lambda call: call.name == "note"
        if has("pause_timeout"):
            options["pause_timeout"] = PAUSE_TIMEOUT
        if has("guardrails"):
            options |= {"input_guardrails": [_redact], "output_guardrails": [_redact]}
            options["parallel_guardrails"] = [_refuse]
        return options
