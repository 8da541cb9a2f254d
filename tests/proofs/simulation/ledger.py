"""What really happened to each call, and the rules that this must keep.

Each complaint begins with the number of a guarantee (G) or a rule (R), or with D for a promise
about durable tools.
"""

import itertools
import re

import attrs

DURABLE = ("flow", "helper")
EFFECTS = ("pay", "gated", "note")
UNDOABLE = ("pay", "gated")
MAYBE = re.compile("may or may not have happened|may have happened")
FATES = re.compile(
    "(Undone|Ran, and its undo failed|Ran, and still stands|Failed|May have happened)"
)


@attrs.define(eq=False, repr=False)
class Job:
    """One call, sleep or wait. Its `key` is unique, and is in its input."""

    key: str
    kind: str
    parent: "Job | None"
    act: str = "return"
    seconds: float = 0
    children: list = attrs.Factory(list)  # a flow's steps, or the calls that a helper has made
    parallel: bool = False  # a flow makes its calls at once
    caught: bool = False  # its flow goes on if it fails
    reply: list = attrs.Factory(list)  # the calls of the model's reply that it is one of
    retries: "Job | None" = None

    held: bool = False  # its reply waits for a review
    may_start: bool = True
    may_restart: bool = False
    approved: dict | None = None  # the input that a person was shown
    supplied: bool = False  # a person gave its result
    barred: str | None = None  # why it must never start
    doomed: bool = False  # there is a reason to undo what it did
    left: bool = False  # its run was forked or followed by another, so nobody will undo it

    entered_in: object = None  # the process that entered it last
    call_id: str | None = None
    idempotency_key: str | None = None
    restarts: int = 0
    returned: int | None = None  # the moment that it did
    undone: bool = False
    in_doubt: bool = False  # a kill or an outage may have lost the latest news of it
    outcome: object = None  # what its flow was given
    deadline: float | None = None
    delivered_at: float | None = None
    told: str | None = None

    def __repr__(self):
        inside = f" {'at once ' * self.parallel}{self.children}" if self.children else ""
        return f"{self.key}:{self.kind}:{self.act}:{self.seconds}{':caught' * self.caught}{inside}"

    def ancestors(self):
        return [] if self.parent is None else [self.parent, *self.parent.ancestors()]

    def descendants(self):
        return [each for child in self.children for each in (child, *child.descendants())]

    def owes_undo(self):
        return self.kind in UNDOABLE and self.returned is not None and not self.undone

    def start_afresh(self):
        """Its flow has been started again from nothing."""
        self.may_start, self.supplied, self.undone, self.restarts = True, False, False, 0
        self.approved = self.barred = self.entered_in = self.returned = None
        self.idempotency_key = self.outcome = self.deadline = None
        self.forget_inside()

    def forget_inside(self):
        if self.kind == "helper":
            self.children = []
        for child in self.children:
            child.start_afresh()


class Ledger:
    def __init__(self, features, agents):
        self.features = features
        self.agents = agents
        self.jobs = {}
        self.is_cancelling = False  # the store has a request for that
        self.complaints = []
        self.story = []
        self.reached = set()
        self.messages_seen = set()  # by the model
        self.requests = {}  # by the text of their replies
        self._idempotency_keys = set()
        self._tick = itertools.count().__next__

    def expect(self, truth, complaint, about=None):
        if not truth:
            self.complaints.append(complaint)
            self.story.append(("WRONG", complaint, about))

    def doom_all(self):
        """Something has happened that may rightly undo any call."""
        for job in self.jobs.values():
            job.doomed = True

    def doubt_all(self):
        for job in self.jobs.values():
            # A sub-agent's call can be undone after its model was told of it.
            job.in_doubt, job.outcome = job.in_doubt or job.told is None or job.undone, None

    def needs_approval(self, job):
        in_helper = any(each.kind == "helper" for each in job.ancestors())
        by_agent = "approver" in self.features and job.kind == "note" and not in_helper
        return job.kind == "gated" or by_agent

    # What tools do

    def enter(self, job, input, context, process):
        self.story.append(("enter", job.key, context.tool_call.id, context.idempotency_key))
        self.reached.add(f"{job.kind} in {job.parent.kind}" if job.parent else job.kind)
        expect, line = self.expect, [job, *job.ancestors()]
        for each in line:
            expect(not each.held, "R2: ran while its reply waited for a review", job)
            expect(each.barred is None, f"R2: ran after {each.barred}", job)
            expect(each.told is None, "G6: ran after the model was told how it ended", job)
        if self.needs_approval(job):
            expect(job.approved is not None, "R2: ran without an approval", job)
            expect(job.approved in (None, input), "R2: ran with an input that nobody saw", job)
        if job.kind in EFFECTS:
            expect(job.may_start, "G6: ran again", job)
            first = job.retries
            expect(first is None or first.entered_in is None, "R1: was paid again", job)
            job.may_start = False
        self._check_idempotency_key(job, context.idempotency_key)
        job.entered_in, job.call_id, job.returned = process, context.tool_call.id, None

    def _check_idempotency_key(self, job, key):
        if key == job.idempotency_key:
            return
        self.expect(key not in self._idempotency_keys, "D: an idempotency key was used twice", job)
        if job.idempotency_key is not None:
            self.expect(job.may_restart, "D: its idempotency key changed without a rerun", job)
            self.reached.add("restart")
            self._check_undone(job, "D: started again, and forgot what it had to undo")
            job.restarts += 1
            job.forget_inside()
        job.idempotency_key, job.may_restart = key, False
        self._idempotency_keys.add(key)

    def finish(self, job):
        self.story.append(("return", job.key))
        job.returned, job.in_doubt = self._tick(), job.in_doubt and job.kind in DURABLE

    def undo(self, job, result):
        self.story.append(("undo", job.key))
        self.reached.add("undo")
        expect, above = self.expect, job.ancestors()
        expect(job.returned is not None or job.supplied, "D: undid what had not returned", job)
        expect(result == {"of": job.key}, "D: an undo was given the wrong result", job)
        expect(not job.undone or job.in_doubt, "D: undid twice, with no crash", job)
        expect(any(each.doomed for each in above), "D: undid for no reason", job)
        expect(not job.left, "D: a fork inherited an undo", job)
        if job.returned is not None and above and not above[0].parallel:
            later = [e for e in above[0].children if e.owes_undo() and e.returned > job.returned]
            if above[0].kind == "flow" and "deploy" not in self.reached:
                expect(all(each.in_doubt for each in later), "D: undid out of order", job)
        job.undone = True

    def give(self, job, outcome):
        """A durable tool has been given the result or the error of one of its calls."""
        self.story.append(("give", job.key, outcome))
        self.expect(job.outcome in (None, outcome), "D: entering again gave another result", job)
        job.outcome = outcome
        if outcome == "result" and job.kind in EFFECTS:
            self.expect(job.returned is not None or job.supplied, "D: a result from nowhere", job)
            self.expect(not job.undone, "D: went on with a result that had been undone", job)

    def check_cancelled(self, open_jobs):
        for job in open_jobs:
            self._check_undone(job, "D: a cancellation did not undo")

    def _check_undone(self, job, complaint):
        if "tools removed" not in self.reached and "diverged" not in self.reached:
            owed = [each for each in job.descendants() if each.owes_undo() and not each.in_doubt]
            self.expect(not owed, complaint, owed)

    # What the model is told

    def tell(self, job, message):
        if job.told is not None:
            return
        text = job.told = message.text
        self.story.append(("told", job.key, text))
        expect, entered = self.expect, job.entered_in is not None
        if not message.is_error:
            self.reached.add(job.kind)
            done = job.returned is not None or job.supplied or job.kind == "handoff"
            expect(done, "R1: was told of a result that never was", job)
            expect(job.key in text or job.kind == "handoff", "G4: another call's result", job)
        elif "characters cut" in text:
            expect("trim" in self.features or "summarize" in self.features, "R7: a result was cut")
        elif job.kind in DURABLE:
            self._check_report(job, text)
        elif job.kind in EFFECTS and entered:
            its_own = job.act in ("raise", "refuse") and f"{job.key} went wrong" in text
            expect(its_own or MAYBE.search(text), "R1: was not told that it may have happened", job)
            kept = job.returned is None or job.in_doubt or job.act == "late"
            expect(kept, "G5: finished work was lost", job)
        elif not entered and not job.in_doubt and job.kind != "handoff":
            expect(not MAYBE.search(text), "R1: was told that it may have happened", job)

    def _check_report(self, job, text):
        """The model must hear what was undone, what stands, and what may have happened."""
        _, *parts = FATES.split(text)
        report = {}
        for fate, names in zip(parts[::2], parts[1::2], strict=True):
            report[fate] = report.get(fate, "") + names
        if not job.left and not job.may_restart:
            self._check_undone(job, "D: a call that failed was not undone")
        for each in job.descendants():
            restarted = any(above.may_restart for above in each.ancestors())
            if each.kind not in EFFECTS or each.entered_in is None or restarted:
                continue
            names = (f"({each.call_id.rpartition('/')[2]})", f'"{each.key}"')
            said = {fate for fate, listed in report.items() if any(n in listed for n in names)}
            self.reached.update(f"report: {fate}" for fate in said)
            if each.undone:
                true = {"Undone", "Ran, and its undo failed"}
                true |= {"Ran, and still stands"} if each.in_doubt else set()
            elif each.returned is not None or each.supplied:
                true = {"Ran, and still stands", "Ran, and its undo failed"}
                true |= {"May have happened"} if each.in_doubt or each.supplied else set()
            else:
                true = {"May have happened", "Failed" if each.act == "refuse" else ""}
            self.expect(said & true, "R1: the report of a durable call is not true", (each, text))
