"""A model that invents calls at random, and shows the ledger everything that it is sent."""

import re

from trio_agent import ModelError, ToolCall, Usage
from trio_agent.testing import ScriptedClient, Streamed

from .ledger import EFFECTS, MAYBE, Job

SECRET, FORBIDDEN, HOLD = "4111-1111", "forbidden", "hold this"
LEAVES = ("pay", "pay", "pay", "gated", "gated", "note", "look")
ACTS = (*["return"] * 12, "raise", "refuse", "late", "bad undo", "stuck")
MESSAGE = re.compile(r"message \d+;")


class Model:
    def __init__(self, random, ledger):
        self.calls_left = random.randint(1, 5)
        self.makes_mistakes = True
        self._random = random
        self._ledger = ledger
        self._retries = []

    def client(self, process):
        return ScriptedClient(lambda request: self._reply(request, process), repeat=True)

    def _reply(self, request, process):
        if process.dead:
            raise ModelError("the process is dead")
        random, ledger, who = self._random, self._ledger, request.instructions
        is_root = who in ("first", "own", "second")
        self._read(request, process, is_root)
        if who.startswith("summarize"):
            return "a summary"
        if self.makes_mistakes and random.random() < 0.05:
            fatal = random.random() < 0.5
            ledger.doom_all()
            ledger.reached.add("model error")
            raise ModelError("scripted", retryable=not fatal, retry_after=1)

        text = f"reply {len(ledger.requests)};"
        parent = ledger.jobs[request.messages[0].text] if who == "helper" else None
        text += f" for {parent.key}" if parent else ""
        jobs = [] if who == "inner" else self._jobs(parent, who)
        if "reviews" in ledger.features and self.makes_mistakes and random.random() < 0.35:
            text += f" {HOLD}" if who != "inner" else ""
        for job in jobs:
            job.reply, job.held = jobs, HOLD in text
        ledger.requests[text.partition(";")[0]] = request
        ledger.story.append(("reply", who, text, repr(jobs)))
        if is_root and "guardrails" in ledger.features:
            text += f" {SECRET}"
        process.replies += 1
        process.tokens += 2
        pause = [0.25] if random.random() < 0.2 else []
        process.may_lose_usage |= bool(pause)
        calls = [_call(job, process.deploy) for job in jobs]
        return Streamed(text, *calls, *pause, usage=Usage(1, 1))

    def _read(self, request, process, is_root):
        ledger = self._ledger
        for message in request.messages:
            ledger.expect(SECRET not in message.text, "R7: the model saw what a guardrail removed")
            ledger.messages_seen.update(MESSAGE.findall(message.text))
            job = ledger.jobs.get(message.tool_call_id)
            if job is not None and job.told is None:
                ledger.tell(job, message)
                # A model that is told that a call did not run will often make it again.
                did_not_run = message.is_error and not MAYBE.search(message.text)
                if did_not_run and is_root and job.kind in EFFECTS and job.act == "return":
                    self._retries += [job] if job.retries is None else []
        if is_root:
            process.check_request(request)

    def _jobs(self, parent, who):
        random, features, jobs = self._random, self._ledger.features, []
        if parent is None and self._retries:
            first = self._retries.pop()
            jobs.append(self._job(first.kind, None))
            jobs[0].retries = first
        if parent is not None and not parent.children and self.makes_mistakes:
            self.calls_left = max(self.calls_left, 1)
        count = min(self.calls_left, random.randint(1, 3))
        self.calls_left -= count
        kinds = [*LEAVES, "manual", "ask"]
        if parent is None or len(parent.ancestors()) < 2:
            kinds += ["flow"] * 9 * ("durable" in features)
        kinds += ["helper"] * 4 * ("sub-agents" in features and parent is None)
        kinds += ["handoff"] * 3 * ("handoffs" in features and who in ("first", "own"))
        return jobs + [self._job(random.choice(kinds), parent) for _ in range(count)]

    def _job(self, kind, parent):
        random, ledger = self._random, self._ledger
        job = Job(f"k{len(ledger.jobs)}", kind, parent, doomed=ledger.is_cancelling)
        ledger.jobs[job.key] = job
        if parent is not None:
            parent.children.append(job)
            job.caught = parent.kind == "flow" and random.random() < 0.25
        if kind in (*EFFECTS, "look"):
            job.act, job.seconds = random.choice(ACTS), random.choice((0, 0, 1))
        elif kind in ("sleep", "wait"):
            job.seconds = random.choice((0.5, 500, 30 * 86400 if kind == "sleep" else None))
        elif kind == "flow":
            job.act = random.choice((*["return"] * 4, "raise", "refuse", "refuse", "late"))
            job.parallel = random.random() < 0.35
            kinds = [*LEAVES, "pay", "sleep", "wait"]
            if len(job.ancestors()) < 2:
                kinds += ["flow", "helper" if "sub-agents" in ledger.features else "manual"]
            for _ in range(random.randint(1, 3)):
                self._job(random.choice(kinds), job)
        return job


def _call(job, deploy):
    if job.kind == "handoff":
        return ToolCall(job.key, "transfer_to_second")
    name = "input" if job.kind == "helper" else "name" if deploy == "renamed" else "key"
    return ToolCall(job.key, job.kind, {name: job.key})
