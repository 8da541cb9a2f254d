"""One case: the people who decide and write, the accidents, and the checks between them."""

import contextlib
import functools
import math
import random

import attrs
import trio

from trio_agent import (
    AgentError,
    GuardrailError,
    LateDecisionError,
    ModelError,
    Run,
    RunConflictError,
    StoreError,
    ToolFailedError,
    ToolTimeoutError,
    max_tokens_used,
)
from trio_agent.testing import run_seeded

from ..guarantees import check_event_structure
from .application import DEPLOYS, FOR_AGES, PROCESS, Agents, Boom, Process, Store, authorise, now
from .ledger import DURABLE, EFFECTS, Ledger
from .model import FORBIDDEN, HOLD, MESSAGE, SECRET, Model

# How often a case has each feature.
FEATURES = {
    "store": 0.8, "slow store": 0.2, "conversation": 0.35, "durable": 0.6, "sub-agents": 0.35,
    "handoffs": 0.25, "reviews": 0.25, "guardrails": 0.25, "approver": 0.25, "deploys": 0.4,
    "pause_timeout": 0.25, "own options": 0.3, "concurrency": 0.4, "fail-run": 0.5, "eager": 0.15,
    "trim": 0.1, "clear": 0.05, "summarize": 0.1,
}  # fmt: skip
ACCIDENTS = (None, "cancel", "stream.cancel", "suspend", "send", "interrupt", "stop", "listener")
STORE_ACCIDENTS = ("kill", "kill", "kill", "outage", "lost reply", "release", "store.cancel")
IN_A_STREAM = ("stream.cancel", "send", "interrupt", "stop")
UNDOING = ("cancel", "stream.cancel", "interrupt")
PAUSED = ("waiting", "waiting_for_human")


@attrs.define(eq=False)
class Attempt:
    """What is given to one run or continuation, and what comes of it."""

    before: object
    accident: str | None
    arguments: dict = attrs.Factory(dict)
    may_be_refused: bool = False
    bars: dict = attrs.Factory(dict)  # the jobs that must never start once this has, and why
    messages: list = attrs.Factory(list)
    asides: list = attrs.Factory(list)  # messages that answer a sub-agent's review
    events: list = attrs.Factory(list)
    was_cancelled: bool = False  # the store had a request for that before it began
    struck: bool = False
    run: object = None
    error: BaseException | None = None


class Countdown(trio.abc.Instrument):
    """Calls `fn` after a number of task steps, so that an accident can strike at any moment."""

    def __init__(self, steps, fn):
        self.steps, self._fn = steps, fn

    def after_task_step(self, task):
        self.steps -= 1
        if self.steps == 0:
            self._fn()


class Case:
    def __init__(self, seed):
        self.seed, self.random = seed, random.Random(seed)
        features = {name for name, share in FEATURES.items() if self.random.random() < share}
        if "store" not in features:
            features -= {"slow store", "conversation"}
        self.ledger = Ledger(features, Agents(features))
        self.ledger.reached |= features
        self.ledger.story.append(("features", sorted(features)))
        self.model = Model(self.random, self.ledger)
        self.store = Store(self.ledger, 0.0625 * ("slow store" in features))
        self.store = self.store if "store" in features else None
        self.deploy = "original"
        self.run = None
        self.options, self.budget = {}, math.inf  # the run's own
        self.unsaved = False  # the store lacks the end of `run`
        self.committed = set()  # messages
        self.asides = set()
        self.accepted = set()  # replies that were held
        self.count = 0

    def play(self):
        """Returns the ledger, which has the complaints."""
        try:
            run_seeded(self._play, seed=self.seed)
        except Exception as error:
            self.ledger.expect(False, f"the case raised {error!r}"[:90], error)
        return self.ledger

    async def _play(self):
        for _ in range(self.random.randint(1, 4)):
            await self._meddle()
            accidents = ACCIDENTS + (STORE_ACCIDENTS if self.store else ())
            await self._go_on(self.random.choice(accidents), wild=True)
            if self.ledger.complaints or (self._is_done() and self._chance(0.7)):
                break
        self.deploy, self.model.makes_mistakes = "original", False
        self.model.calls_left = min(self.model.calls_left, 1)
        for _ in range(40):
            if self.ledger.complaints or self._is_done():
                return
            await self._end_waits()
            await self._go_on(None, wild=False)
        self.ledger.expect(False, "G8: the run cannot be finished", self.run)

    def _chance(self, share):
        return self.random.random() < share

    def _has(self, feature):
        return feature in self.ledger.features

    def _note(self, what, *details):
        self.ledger.reached.add(what)
        self.ledger.story.append((what, *details))

    def _is_done(self):
        return self.run is not None and self.run.status == "completed" and not self.unsaved

    def _open_jobs(self):
        """The jobs of the run's last step that have no result."""
        if self.run is None or not self.run.steps:
            return []
        closed = {message.tool_call_id for message in self.run.messages}
        calls = self.run.steps[-1].tool_calls
        return [self.ledger.jobs[call.id] for call in calls if call.id not in closed]

    def _open_waits(self):
        jobs = [each for job in self._open_jobs() for each in job.descendants()]
        return [job for job in jobs if job.kind == "wait"]

    # What happens between two continuations

    async def _meddle(self):
        run = self.run
        if run is None or self._is_done():
            return
        if self._has("deploys") and self._chance(0.7):
            self.deploy = self.random.choice(DEPLOYS)
            self._note("deploy", self.deploy)
            self._note(self.deploy)
            self.ledger.doom_all()
        if self.unsaved:
            return
        for job in self._open_waits() if self.store else ():
            if self._chance(0.4):
                await self._deliver(job)
        if run.wake_at is not None and self._chance(0.6):
            await trio.sleep(max(run.wake_at - now(), 0) + self.random.choice((0.001, 2000)))
        if self.store is not None and self._chance(0.12):
            await self._request_cancellation(run.id)
            self.run = await self.store.load(run.id)
        elif self._chance(0.08):
            await self._fork()
        elif self._chance(0.25):
            self.run = Run.from_json(run.to_json(requests=self._chance(0.5)))
            self._note("JSON")
            for name in ("status", "messages", "steps", "pause", "usage", "state", "wake_at"):
                self.ledger.expect(getattr(self.run, name) == getattr(run, name), "R7: JSON", name)
            if self.store is not None:
                await self._expect_refusal("R4: went on without its store", self.options, None)
        if "tool_middleware" in self.options and self._chance(0.3):
            await self._expect_refusal("R3: went on without its middleware", {}, self.store)

    async def _deliver(self, job):
        with contextlib.suppress(RunConflictError):  # the run was cancelled
            if await self.store.deliver(self.run.id, job.key, {"of": job.key}):
                job.delivered_at = now()
                self._note("deliver", job.key)
            again = await self.store.deliver(self.run.id, job.key, "a second delivery")
            self.ledger.expect(not again, "D: a second delivery was taken")
            if any(each.call.id.endswith(f"/{job.key}") for each in self._pending()):
                soon = now() + 0.001  # the library's times are rounded
                due = [row.id for row in await self.store.list(due_by=soon)]
                self.ledger.expect(self.run.id in due, "D: a delivery did not make its run due")

    async def _request_cancellation(self, run_id):
        with contextlib.suppress(RunConflictError, ValueError):  # it is over, or not saved yet
            self.ledger.doom_all()
            self.ledger.is_cancelling = True
            await self.store.cancel(run_id, "asked to")
            self._note("store.cancel")

    async def _fork(self):
        run, step = self.run, self.random.randint(0, len(self.run.steps))
        self.count += 1
        self._note("fork", step)
        agent = self.ledger.agents.first(self.deploy)
        self.run = await agent.fork(run, step=step, store=self.store, run_id=f"r{self.count}")
        self.committed, self.asides = set(), set()
        self.accepted |= {each.text for each in self.run.steps if not each.tool_calls}
        for job in self.ledger.jobs.values():
            job.approved = job.delivered_at = None
            job.left |= job.entered_in is not None or job.supplied
        if self.run.conversation is None:
            self.ledger.features.discard("conversation")

    async def _expect_refusal(self, complaint, options, store):
        process = self._process(lambda: self.ledger.expect(False, complaint))
        options = {name: options[name] for name in options if name == "tool_middleware"}
        try:
            await self.ledger.agents.first(self.deploy).continue_run(
                self.run, client=process.client, deps=process, store=store, **options
            )
        except (ValueError, RunConflictError):
            self._note("refusal", complaint)
        else:
            self.ledger.expect(False, complaint)

    async def _end_waits(self):
        run = self.run
        if run is not None and run.status == "waiting" and run.wake_at and not self._pending():
            await trio.sleep(max(run.wake_at - now(), 0) + 0.001)

    # Decisions

    def _pending(self):
        return self.run.pause.pending_tool_calls if self.run and self.run.pause else ()

    def _message(self, attempt, wild=True):
        self.count += 1
        text = f"message {self.count}; " + "and so on " * 40
        if self._has("guardrails"):
            text += FORBIDDEN if wild and self._chance(0.1) else SECRET
        if FORBIDDEN not in text:
            attempt.messages.append(f"message {self.count};")
        return text

    def _decide(self, attempt, wild):
        given = {"approvals": [], "reruns": [], "rejections": [], "tool_outputs": {}, "edits": {}}
        pause, late = self.run.pause, self.run.wake_at is not None and self.run.wake_at <= now()
        if late:
            self.ledger.doom_all()
            self.ledger.reached.add("expiry" if pause.needs_person else "due")
        for pending in self._pending():
            if self._may_decide(attempt, pending, wild):
                self._decide_call(attempt, given, pending, wild)
        for review in pause.reviews if pause else ():
            if not self._may_decide(attempt, review, wild):
                continue
            accept = self._chance(0.7)
            given["approvals" if accept else "rejections"].append(review.id)
            self._note("review accepted" if accept else "review refused")
            self.accepted |= {review.reply.text} if accept else set()
            for call in review.reply.tool_calls if accept else ():
                self.ledger.jobs[call.id].held = False
        if wild and self._chance(0.1) and (jobs := self._open_jobs()):
            job = self.random.choice(jobs)
            if not any(job.key in each for each in given.values()):
                self._reject(attempt, given, job.key, job)
                attempt.may_be_refused = True  # it may be in the middle of its undos
        if not wild and (self.run.error or "").startswith("Tool"):
            for job in self._open_jobs():
                if any(each.act != "return" for each in (job, *job.descendants())):
                    self._reject(attempt, given, job.key, job)  # or it might fail for ever
        attempt.arguments |= {name: value for name, value in given.items() if value}

        if self._lacks_input() or (wild and self._chance(0.2)):
            attempt.arguments["human_input"] = self._message(attempt, wild)
            self._note("human_input")
            refused = {each.id for each in pause.reviews} - {*given["approvals"]} if pause else ()
            unknown = pause is None and {"reviews", "sub-agents"} <= self.ledger.features
            if unknown or any("/" in id for id in refused):
                attempt.messages, attempt.asides = [], attempt.messages
                self._note("human_input for a sub-agent")
            # The calls of a reply that is accepted in the same breath have been agreed to.
            for job in () if pause and pause.reviews else self._open_jobs():
                plain = job.kind in EFFECTS and not self.ledger.needs_approval(job)
                if plain and job.entered_in is None and not job.in_doubt:
                    attempt.bars[job] = "a person's message had overtaken it"

    def _lacks_input(self):
        """Messages are numbered, and the run's metadata has the number that it began at."""
        texts = [each.text for each in self.run.messages if MESSAGE.match(each.text)]
        return all(int(text.split()[1][:-1]) <= self.run.metadata["began at"] for text in texts)

    def _may_decide(self, attempt, pending, wild):
        if pending.expires_at is not None and pending.expires_at <= now():
            if wild and self._chance(0.2):
                attempt.bars[None] = "late"
                return True
            return False
        return not wild or self._chance(0.8)

    def _decide_call(self, attempt, given, pending, wild):
        id, input = pending.call.id, pending.call.input
        job = self.ledger.jobs[input.get("key") or input.get("name") or input["input"]]
        if wild and job.parent is not None and self._chance(0.15):
            levels = self.random.randint(1, len(job.ancestors()))
            outer_id = id.rsplit("/", levels)[0]
            self._note("an outer call is rejected", outer_id)
            self._reject(attempt, given, outer_id, job.ancestors()[levels - 1])
        choice = self.random.choice(("yes", "yes", "yes", "no", "other"))
        if pending.kind == "interrupted" and not wild and job.act != "return":
            choice = "no"  # it would only fail again
        if pending.kind == "interrupted" and job.kind in DURABLE and choice == "yes":
            waits = any(each.kind == "wait" for each in job.descendants())
            choice = "no" if not wild or waits else choice
        self._note(f"{pending.kind}: {choice}", id)
        if choice == "no":
            self._reject(attempt, given, id, job)
        elif pending.kind == "approval" and choice == "other" and self.deploy == "original":
            job.approved = given["edits"][id] = {"key": job.key, "cents": 5}
        elif pending.kind == "approval":
            job.approved = pending.input
            given["approvals"].append(id)
        elif pending.kind == "interrupted" and choice == "yes":
            job.may_start, job.may_restart = True, job.kind in DURABLE
            given["reruns"].append(id)
        else:
            job.supplied, given["tool_outputs"][id] = True, {"of": job.key}

    def _reject(self, attempt, given, id, job):
        if id not in given["rejections"]:
            given["rejections"].append(id)
        attempt.bars[job], job.doomed = "it was rejected", True

    # One run or continuation

    def _process(self, on_start):
        process = Process(self.ledger, self.deploy, self.options, on_start, 0, budget=self.budget)
        process.client = self.model.client(process)
        PROCESS.set(process)
        return process

    async def _go_on(self, accident, wild):
        before, earlier = self.run, (self.options, self.budget)
        may_follow = self._has("conversation") or self.store is None
        is_new = before is None or self._is_done()
        is_new |= wild and may_follow and not self.unsaved and self._chance(0.15)
        attempt = Attempt(None if is_new else before, accident)
        if is_new:
            subject = self._begin(attempt, wild)
        else:
            by_id = self.store is not None and not self.unsaved and self._chance(0.3)
            subject = before.id if by_id else before
            if not self.unsaved:
                self._decide(attempt, wild)
            elif self._lacks_input():
                attempt.arguments["human_input"] = self._message(attempt, wild=False)
            if "tool_middleware" in self.options:
                attempt.arguments["tool_middleware"] = authorise
            if not wild and self.budget < math.inf:
                attempt.arguments["stop_when"], self.budget = (), math.inf
            if self.store is not None and (stored := await self.store.read(before.id)):
                attempt.was_cancelled = stored.cancel_request is not None
        self.ledger.is_cancelling = attempt.was_cancelled
        left = self._open_jobs() if is_new else []
        run_id = attempt.arguments["run_id"] if is_new else before.id

        def on_start():
            if attempt.was_cancelled:
                return
            late = attempt.bars.pop(None, None)
            self.ledger.expect(late is None, "D: a decision was taken after its deadline")
            for job, why in attempt.bars.items():
                job.barred = why
            for job in left:
                job.left = self.store is None
            if is_new and self._has("conversation") and before is not None:
                self.ledger.expect(before.status != "waiting", "D: overtook a waiting run")

        process = self._process(on_start)
        process.tokens = 0 if is_new else before.usage.total_tokens
        shown = {name: v for name, v in attempt.arguments.items() if name != "history"}
        self._note("begin" if is_new else "continue", accident, now(), str(shown)[:300])
        await self._execute(attempt, process, subject, run_id)
        self._note("ended", attempt.run, repr(attempt.error))

        if is_new and attempt.run is None and not process.started:
            self.options, self.budget = earlier
        await self._take_stock(attempt, process, run_id, earlier)

    def _begin(self, attempt, wild):
        self.count += 1
        self.options, self.budget = {}, math.inf
        if self._has("own options"):
            self.options = {"instructions": "own"}
            if self._chance(0.5):
                self.options["tool_middleware"] = authorise
            if self._chance(0.5):
                self.budget = self.random.choice((2, 4, 6))
                self.options["stop_when"] = max_tokens_used(self.budget)
        attempt.arguments = {"run_id": f"r{self.count}", "state": [], **self.options}
        attempt.arguments["metadata"] = {"began at": self.count}
        if self._has("conversation"):
            attempt.arguments |= {"conversation": "c", "keep_agent": self._chance(0.5)}
        elif self.run is not None:
            attempt.arguments["history"] = self.run.messages
        if self.run is not None:
            self.model.calls_left += wild
            self._note(f"follows a run that is {self.run.status}")
        return self._message(attempt, wild)

    async def _execute(self, attempt, process, subject, run_id):
        agent, accident = self.ledger.agents.first(self.deploy), attempt.accident
        arguments = {"client": process.client, "deps": process, "store": self.store}
        arguments |= attempt.arguments
        if accident in ("suspend", "release"):
            arguments["on_cancel"] = accident
        streamed = accident in IN_A_STREAM or self._chance(0.15)
        if not streamed and (self.store is None or self._chance(0.4)):
            arguments["on_event"] = attempt.events.append  # the last has a cancelled run
        if accident == "listener":
            streamed, arguments["on_event"] = False, functools.partial(self._listen, attempt)
        is_new, stream, wanted = attempt.before is None, None, trio.Event()

        accidents = [accident]
        if accident in UNDOING and self.store is not None and self._chance(0.4):
            accidents.append(self.random.choice(("kill", "outage")))  # perhaps during the undos

        def strike():
            if accident in IN_A_STREAM and stream is None:
                return
            now_striking = accidents.pop(0)
            self._note(f"{now_striking} after {accident}" if attempt.struck else accident, now())
            attempt.struck = True
            self._strike(now_striking, attempt, process, stream, scope, wanted)
            countdown.steps = self.random.randint(1, 30) if accidents else 0

        async def cancel_through_store():
            await wanted.wait()
            await self._request_cancellation(run_id)

        steps = 1 + int(self.random.expovariate(1 / self.random.choice((10, 25, 60))))
        countdown = Countdown(steps if accident else 0, strike)
        tasks = trio.lowlevel.current_statistics().tasks_living
        async with trio.open_nursery() as nursery:
            if accident == "store.cancel":
                nursery.start_soon(cancel_through_store)
            trio.lowlevel.add_instrument(countdown)
            try:
                with trio.move_on_after(FOR_AGES / 2) as patience, trio.CancelScope() as scope:
                    if streamed:
                        open_stream = agent.stream if is_new else agent.continue_stream
                        async with open_stream(subject, **arguments) as stream:
                            attempt.run = await stream.result()
                    else:
                        run = agent.run if is_new else agent.continue_run
                        attempt.run = await run(subject, **arguments)
            except (AgentError, ValueError) as error:
                attempt.error, attempt.run = error, getattr(error, "run", None)
            trio.lowlevel.remove_instrument(countdown)
            if not wanted.is_set():
                nursery.cancel_scope.cancel()
        self.ledger.expect(not patience.cancel_called, "R6: the run hung")
        living = trio.lowlevel.current_statistics().tasks_living
        self.ledger.expect(living == tasks, "G1: a task outlived its run")
        if stream is not None:
            with contextlib.suppress(AgentError):
                async for event in stream.events():
                    attempt.events.append(event)
        if attempt.events:
            attempt.run = attempt.events[-1].run

    def _listen(self, attempt, event):
        """A listener that breaks when the accident has struck."""
        if attempt.struck:
            self.ledger.doom_all()
            raise Boom("the listener went wrong")

    def _strike(self, accident, attempt, process, stream, scope, wanted):
        if accident in UNDOING:
            self.ledger.doom_all()
        if accident in ("kill", "outage", "lost reply"):
            self.store.down, self.store.loses_replies = True, accident == "lost reply"
        if accident == "kill":
            process.dead = True
        if accident in ("kill", "cancel", "suspend", "release"):
            scope.cancel()
        elif accident == "stream.cancel":
            stream.cancel("asked to")
        elif accident == "stop":
            stream.stop()
        elif accident == "store.cancel":
            wanted.set()
        elif accident in ("send", "interrupt"):
            sent = Attempt(None, None)
            with contextlib.suppress(RunConflictError):
                process.interrupted = accident == "interrupt"
                stream.send(self._message(sent), interrupt=process.interrupted)
                attempt.messages += sent.messages

    # Checks

    async def _take_stock(self, attempt, process, run_id, earlier):
        ledger, store, is_new = self.ledger, self.store, attempt.before is None
        failed = store is not None and store.has_failed
        if store is not None:
            store.down = store.loses_replies = store.has_failed = False
        for job in ledger.jobs.values() if attempt.struck or attempt.error else ():
            job.deadline = job.deadline and math.inf  # it may not have been journalled
        if not process.dead:
            self._check_error(attempt, process, failed)
            if attempt.events:
                check_event_structure(attempt.events, is_new, attempt.run)
                self._check_streamed_text(attempt)
        overtaken = self.unsaved and isinstance(attempt.error, RunConflictError)  # by store.cancel
        if process.dead or overtaken or (failed and self._chance(0.3)):  # only the store remembers
            ledger.doubt_all()
            await trio.sleep(store.lease)
            run, self.unsaved = await store.load(run_id), False
            if run is None and not process.started and is_new and self.run is not None:
                run, (self.options, self.budget) = await store.load(self.run.id), earlier
            elif run is None:
                self._lose_the_run()
            self.run = run
            self._check_messages([])
            return
        if attempt.run is None and store is not None and (process.started or is_new):
            attempt.run = await store.load(run_id)
        if attempt.run is None or attempt.run is attempt.before:
            if self.run is not None and store is not None and not self.unsaved:
                self.run = await store.load(self.run.id)  # it may have been superseded
            return
        self.unsaved = failed
        if store is not None and not failed:
            stored = await store.load(run_id)
            if attempt.accident != "store.cancel":
                ledger.expect(stored == attempt.run, "R4: the store is behind", stored)
            attempt.run = attempt.run if stored == attempt.run else stored
        was_cancelled = attempt.was_cancelled
        self.run = attempt.run
        if process.started and not failed:
            self.asides.update(attempt.asides)
        self._check_messages(attempt.messages if process.started else [])
        self._check_run(attempt, process, was_cancelled)

    def _lose_the_run(self):
        """A new run was never saved. If it had no conversation, its history is lost with it."""
        if not self._has("conversation"):
            self.committed, self.asides = set(), set()

    def _check_error(self, attempt, process, store_failed):
        error, expect = attempt.error, self.ledger.expect
        if error is None:
            return
        if isinstance(error, ValueError) and not process.started:
            late = None in attempt.bars or attempt.may_be_refused
            # A deadline may pass while a slow store is being read.
            late |= any(
                repr(each.call.id) in str(error) and (each.expires_at or math.inf) <= now()
                for each in self._pending()
            )
            expected = late if isinstance(error, LateDecisionError) else self.deploy != "original"
            expect(expected, "G8: a right continuation was refused", error)
            return
        for each in (error, *getattr(error, "others", ())):
            while isinstance(each, ToolFailedError) and isinstance(each.__cause__, AgentError):
                each = each.__cause__
            if isinstance(each, ModelError | GuardrailError):
                expected = str(each) == "scripted"
            elif isinstance(each, StoreError):
                expected = store_failed
            elif isinstance(each, RunConflictError):
                expected = attempt.before is None and "durable call" in str(each)
                expected |= attempt.accident == "store.cancel"
                self.ledger.reached.add("conversation is busy")
            else:
                expected = isinstance(each, ToolTimeoutError) or "went wrong" in str(each)
                expected |= self.deploy == "diverged" and "reused the key" in str(each)
            expect(expected, f"G5: an error from nowhere: {type(each).__name__}", each)

    def _check_streamed_text(self, attempt):
        for event in attempt.events:
            if hasattr(event, "delta"):
                self.ledger.expect(SECRET not in event.delta, "R7: unguarded text was streamed")
                passed = HOLD not in event.delta or event.delta in self.accepted
                self.ledger.expect(passed, "R2: text was streamed before its review")

    def _check_messages(self, given):
        if self.run is None:
            return
        expect = self.ledger.expect
        texts = [each.text for each in self.run.messages if each.role == "user"]
        found = [match[0] for match in map(MESSAGE.match, texts) if match]
        expect(len(found) == len(set(found)), "R7: a message was repeated", found)
        expect(self.committed.union(given) <= set(found), "R7: a message was lost", found)
        if not self.unsaved:
            self.committed.update(found)
        if self.run.status == "completed":
            unseen = self.asides.union(found) - self.ledger.messages_seen
            expect(not unseen, "R7: a message never reached the model", unseen)

    def _check_run(self, attempt, process, was_cancelled):
        run, ledger, expect = self.run, self.ledger, self.ledger.expect
        ledger.reached.add(f"status: {run.status}")
        entered = [job for job in ledger.jobs.values() if job.entered_in is process]
        if was_cancelled and not attempt.struck:
            expect(run.status == "cancelled" or attempt.error, "D: store.cancel was ignored")
            expect(not entered, "D: a call started in a run that was cancelled", entered)
        if run.status == "cancelled" and run.stop_reason != "shutdown":
            ledger.check_cancelled(self._open_jobs())
        if not process.may_lose_usage and not attempt.struck and attempt.error is None:
            expect(run.usage.total_tokens == process.tokens, "R3: usage was not counted")
        if run.status in PAUSED:
            self._check_pause(entered)
        for key in set(run.state):
            job = ledger.jobs[key]
            most = 1 + sum(each.restarts for each in (job, *job.ancestors()))
            most = most if "restart" not in ledger.reached else math.inf
            expect(run.state.count(key) <= most, "D: a change of state was repeated", job)
        if run.status == "completed":
            expect(HOLD not in run.text or run.text in self.accepted, "R2: nobody reviewed it")
            expect(SECRET not in run.to_json(requests=True), "R7: the JSON has a secret")
            self._check_steps()

    def _check_pause(self, entered):
        jobs = self.ledger.jobs
        for pending in self._pending():
            job = jobs.get(pending.call.id)
            if job is None or pending.kind not in ("approval", "interrupted"):
                continue
            if pending.kind == "interrupted":
                lost = job.kind in EFFECTS and job.returned is not None and job.act != "late"
                self.ledger.expect(not lost or job.in_doubt, "R4: a result was thrown away", job)
            if not self._has("concurrency"):
                later = job.reply[job.reply.index(job) + 1 :]
                overtook = [each for each in later if each.kind in EFFECTS and each in entered]
                self.ledger.expect(not overtook, "R2: overtook a call that waits", overtook)
        if self.run.status == "waiting" and self.run.wake_at is not None:
            waits = [each for job in self._open_jobs() for each in job.descendants()]
            waits = [e for e in waits if e.kind in ("sleep", "wait") and e.entered_in and e.seconds]
            if all(each.deadline not in (None, math.inf) for each in waits):
                stands = any(abs(each.deadline - self.run.wake_at) < 0.2 for each in waits)
                self.ledger.expect(stands, "D: a deadline moved", waits)

    def _check_steps(self):
        for step in self.run.steps:
            sent, kept = self.ledger.requests.get(step.text.partition(";")[0]), step.request
            if kept is not None:
                same = tuple(kept.messages) == tuple(sent.messages) and [
                    e.id for e in kept.tools
                ] == [e.id for e in sent.tools]
                self.ledger.expect(same, "R7: step.request is not what was sent", step.index)
            for result in step.tool_results:
                job = self.ledger.jobs[result.tool_call_id]
                if job.kind == "flow" and result.outcome == "completed" and not job.supplied:
                    self.ledger.expect(job.key in self.run.state, "G5: state was lost", job)
                    once = result.preliminary_results == [1]
                    self.ledger.expect(once or job.in_doubt, "D: progress was repeated", result)
