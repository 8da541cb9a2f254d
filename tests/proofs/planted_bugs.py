"""Checks the proofs themselves: each of these bugs, planted in a copy of the source, must fail one.

`python -m tests.proofs.planted_bugs [WORD...]` plants the bugs whose names have one of the words,
or all of them. When the engine changes so that a bug no longer fits, plant it in the new code.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROOFS = [
    "tests/proofs/test_simulation.py",
    "tests/proofs/test_state_machine.py",
    "tests/proofs/test_races.py",
    "tests/proofs/test_sweeps.py",
    "tests/tools/test_process.py",
    "tests/engine/test_waits.py",
]
PATIENCE = 600  # seconds, after which a test that has hung fails

# The name, which begins with a guarantee, a rule or "durable"; the file; right code; wrong code.
BUGS = [
    ("G1 deferred cleanup is not shielded", "_engine/call.py",
     "self.cleanup_timeout, shield=True)", "self.cleanup_timeout)"),
    ("G2 a result that comes after the timeout counts", "_engine/conclusion.py",
     'if seen.cancel_reason == "timeout":',
     'if seen.cancel_reason == "timeout" and not seen.returned:'),
    ("G3 progress is not validated", "_engine/call.py",
     "value = self.tool.compiled.check_progress(value)", "pass"),
    ("G4 calls start last first", "_engine/turn.py",
     "self._admitted.popleft()", "self._admitted.pop()"),
    ("G5 a failure does not stop its siblings", "_engine/turn.py",
     'self._stop("sibling_failed")', "pass"),
    ("G6 a call's start is not saved before it runs", "_engine/call.py",
     "            await site.save()\n", ""),
    ("G6 any call that was cut off runs again", "_engine/plan.py",
     "record.started.repeatable and (tool.idempotent or tool.read_only) and not abandoned", "True"),
    ("G7 a conversation passes on calls with no result", "_core/loading.py",
     "sendable(messages) if record.open_calls() else messages", "messages"),
    ("G8 a call that never began stays started", "_engine/call.py",
     "site.write(j.CallWithdrawn(call_id))", "pass"),
    ("G9 a cancelled step has no last event", "_engine/loop.py",
     "self._parts.publisher.emit(e.StepCancelledEvent, index)", "pass"),
    ("G10 the wall clock leaks into a retry's wait", "_engine/request.py",
     "await trio.sleep(delay)", "await trio.sleep(delay + __import__('time').time() % 1 / 100)"),
    ("R1 today's validators are believed before the journal", "_engine/plan.py",
     "    if record.started and not record.permitted and not _is_repeatable(record, tool):",
     "    if (early := check_call(record.call, tool, site.role.agent.limits)).mistake:\n"
     "        return mistake_entry(early, site.now())\n"
     "    if record.started and not record.permitted and not _is_repeatable(record, tool):"),
    ("R1 a call that never started may have happened", "_core/tree.py",
     "INTERRUPTED if _has_started(call) else NOT_RUN", "INTERRUPTED"),
    ("R1 a failed durable call hides what it did", "_engine/durable.py",
     "entry = tree.with_report(entry, self.record)", "pass"),
    ("R2 any continuation accepts a review", "_engine/decisions.py",
     'if decision is not None and decision.kind == "approval":',
     'if decision is None or decision.kind == "approval":'),
    ("R2 an approval covers a new default", "_engine/plan.py",
     "if same_json(covered, record.approved_input):", "if True:"),
    ("R2 a queued call runs before a person's message", "_engine/decisions.py",
     "skip=message is not None", "skip=False"),
    ("R2 a write overtakes a call that waits", "_engine/call.py",
     "return self.tool.read_only or (", "return True or ("),
    ("R3 a continuation drops the run's options", "_engine/overrides.py",
     "given = saved_options(earlier) | given", "pass"),
    ("R3 a handoff ends the approval rule", "_engine/hooks.py",
     "approvers=self.approvers + own.approvers", "approvers=own.approvers"),
    ("R3 a run inside a tool is free", "_engine/start.py",
     "None if enclosing is None else enclosing.add_usage", "None"),
    ("R4 a copy goes on without its store", "_engine/start.py",
     "if snapshot.stored and snapshot.store is None:", "if False:"),
    ("R4 an outage undoes", "_engine/writer.py",
     "self.error = error\n        self._control.fail(error, undo=False)",
     "self.error = error\n        self._control.fail(error)"),
    ("R5 a child process inherits every password", "_tools/process.py",
     "env = _inherit(_HARMLESS_VARIABLES) if", "env = os.environ if"),
    ("R6 the cleanup's shield has no deadline", "_engine/call.py",
     "trio.move_on_after(self.cleanup_timeout, shield=True)", "trio.CancelScope(shield=True)"),
    ("R7 input is saved as it was before its guardrails", "_engine/inbox.py",
     "return message if text == message.text else attrs.evolve(message, text=text)",
     "return message"),
    ("R7 a cancellation loses a message under check", "_engine/inbox.py",
     "True, trio.CancelScope(shield=True)", "True, trio.CancelScope()"),
    ("durable: undos go first first", "_engine/durable.py",
     "end_order, reverse=True)", "end_order)"),
    ("durable: a shutdown undoes", "_engine/control.py",
     "not (self.shutting_down or self._keeps_effects)", "not self._keeps_effects"),
    ("durable: cancelling a paused run undoes nothing", "_engine/run.py",
     "await self._undo_paused_calls()", "pass"),
    ("durable: a late result is not undone", "_core/tree.py", " or call.ended.late)", ")"),
    ("durable: entering again repeats changes of state", "_engine/durable.py",
     "if not is_replayed or self._state_changes >= self._before.state_changes:", "if True:"),
    ("durable: a delivery loses if the run wakes late", "_engine/nested.py",
     "delivery.at <= until", "now <= until"),
]  # fmt: skip


def first_failure(copy, files=PROOFS):
    """The first of the proofs that fails, and why; or `None`."""
    command = [sys.executable, "-m", "pytest", "-xq", "--tb=line", f"--timeout={PATIENCE}", *files]
    environment = os.environ | {"PYTHONPATH": str(copy), "COLUMNS": "200"}
    environment["TRIO_AGENT_NO_SHRINKING"] = "1"
    done = subprocess.run(command, cwd=copy, env=environment, capture_output=True, text=True)
    if done.returncode not in (0, 1):
        sys.exit(f"the proofs could not be run:\n{done.stdout}{done.stderr}")
    found = re.search(r"^FAILED tests/(.*)", done.stdout, re.MULTILINE)
    return found and found[1]


def main(*words):
    bugs = [bug for bug in BUGS if not words or any(word in bug[0] for word in words)]
    with tempfile.TemporaryDirectory() as folder:
        copy, caught = Path(folder), 0
        for name in ("trio_agent", "tests"):
            shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", copy)
        for name, file, right, _ in bugs:
            if (copy / "trio_agent" / file).read_text().count(right) != 1:
                sys.exit(f"{name!r} no longer fits {file}, which should have {right!r} once")
        if failure := first_failure(copy):
            sys.exit(f"a proof fails with no bug planted: {failure}")
        for name, file, right, wrong in bugs:
            source = (path := copy / "trio_agent" / file).read_text()
            path.write_text(source.replace(right, wrong))
            # To save time, begin with the proof that is likeliest to catch it.
            files = [PROOFS[1], PROOFS[0], *PROOFS[2:]] if name[0] == "G" else PROOFS
            failure = first_failure(copy, files)
            path.write_text(source)
            caught += bool(failure)
            print(f"{name}\n    {failure or 'SURVIVED'}", flush=True)
    print(f"The proofs caught {caught} of {len(bugs)} bugs.")
    return caught < len(bugs)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
