"""The seven rules and the promises of durable tools, over random lives of an application."""

import logging

import pytest

from .simulation.case import FEATURES, Case

CASES = 700
RARE = {
    "kill after cancel", "outage after interrupt", "lost reply", "release", "store.cancel", "fork",
    "renamed", "new default", "tools removed", "wary validator", "diverged", "expiry", "handoff",
    "flow in flow", "flow in helper", "helper in flow", "ask", "wait answered", "wait timed out",
    "review accepted", "review refused", "interrupted: yes", "conversation is busy", "undo",
}  # fmt: skip


def test_the_rules_hold_wherever_features_meet(caplog):
    caplog.set_level(logging.CRITICAL, "trio_agent")  # formatting tracebacks takes time
    reached = set()
    for seed in range(CASES):
        ledger = Case(seed).play()
        reached |= ledger.reached
        if ledger.complaints:
            story = f"python -m tests.proofs.simulation {seed} 1"
            pytest.fail(f"{ledger.complaints}. To see how that came about: {story}")
    assert {*FEATURES, *RARE} - reached == set()
