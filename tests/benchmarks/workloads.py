"""What a row is made of: what the model says, what the tools do, and what is measured.

This module imports only `os`, so that it adds nothing to the cold rows.
"""

import os

PROMPT = "Look it up."
DELTA = "tok "
INPUT_TOKENS, OUTPUT_TOKENS = 10, 5
MAX_TURNS = 100_000
CHAT_ANSWER = "clear sky"


class Target:
    """It is met when any one of the bounds that it was given holds."""

    def __init__(self, ratio=None, *, limit=None, over_floor=None):
        self.ratio = ratio  # the least that the best peer's cost, divided by ours, may be
        self.limit = limit  # the most that our cost may be
        self.over_floor = over_floor  # the most that our cost, divided by the floor, may be


class Workload:
    """One row's work. Any of these attributes can be given to the constructor."""

    scenario = "Runs"  # the class in scenarios.py that drives and checks it
    feature = None  # what an adapter must list in its FEATURES
    protocol = None  # of the model server; without one, the model is in the process
    tls = False
    store = None
    temporal = False  # whether it needs a Temporal server
    cold = None  # time a new process instead, as far as "define" or "run"
    rivals = ("agno", "phaseo")  # the peers that are fastest at this
    floor = False  # measure a bare Trio loop too
    grows = "turns"  # the size that `--scale` multiplies
    samples = 5

    turns = 1  # that make calls; one more gives the answer
    width = 1  # calls in a turn
    tools = 1
    filters = 0  # objects nested in a call's arguments
    records = 0  # objects in a call's result
    query_bytes = 17
    result_bytes = 32
    progress = 0  # preliminary results of a call
    notes = 0  # what a run's listeners and hooks must see, beyond its calls and progress
    deltas = 0
    delta_gap = 0.0
    readers = 1
    nested = 0  # calls that one call makes
    files = 0  # in the workspace
    messages = 1  # runs that follow one another
    latency = 0.0
    runs = 1  # at once
    ramp = 0.0  # seconds over which they arrive

    def __init__(self, name, about, per, targets, **changes):
        """`targets` maps each metric to its `Target`, or to `None` to only report it."""
        assert all(hasattr(self, key) for key in changes), changes
        self.name, self.about, self.per, self.targets = name, about, per, targets
        self.changes = changes
        vars(self).update(changes)
        self.feature = self.feature or self.protocol

    def scaled(self, factor):
        size = max(1, round(getattr(self, self.grows) * factor))
        changes = self.changes if factor == 1 else self.changes | {self.grows: size}
        return Workload(self.name, self.about, self.per, self.targets, **changes)

    @property
    def calls(self):
        return self.turns * self.width

    @property
    def units(self):
        """What one round's cost is divided by."""
        each = {"run": 1, "call": self.calls, "turn": self.turns + 1, "tool": self.tools}
        each |= {"delta": self.deltas, "value": self.progress, "nested call": self.nested}
        return self.runs * each[self.per]


class Script:
    """The model's part and the tools' in one workload, with a record of what they were asked."""

    def __init__(self, workload):
        self.workload = workload
        self.tool_log = []  # list.append is atomic, so threaded peers count correctly
        self.notes = []
        self.on_request = self.on_result = None
        # Results differ, as real ones do, or a database would compress a history to nothing.
        self._text = os.urandom(workload.result_bytes // 2 + 4096).hex()
        self._records = [{"id": n, "name": f"record {n}", "score": n / 8, "open": True}
                         for n in range(workload.records)]  # fmt: skip
        self.query = "weather in Lisbon".ljust(workload.query_bytes, ".")
        query = f'"{self.query}"'
        if workload.filters:
            filters = ", ".join(
                ['{"field": "city", "values": ["Lisbon", "Porto"]}'] * workload.filters
            )
            query = f'{{"text": {query}, "filters": [{filters}]}}'
        self.arguments = f'{{"query": {query}, "limit": 3}}'

    def next_calls(self, last_call_id):
        """The (id, tool) of each call to make next; empty when it is time to answer.

        `last_call_id` is that of the newest result in the history, or `None`. The model keeps no
        state, and its cost does not depend on the history, so all growth is the library's.
        """
        if self.on_request:
            self.on_request()
        turn = 0 if last_call_id is None else int(last_call_id.split("_")[1]) + 1
        if turn >= self.workload.turns:
            return []
        tools = self.workload.tools
        return [(f"call_{turn}_{n}", f"lookup_{n % tools}") for n in range(self.workload.width)]

    def answer(self, results_in_history):
        """The final text. It names the count, so that a history that was cut fails the check."""
        return f"saw {results_in_history} results"

    def lookup(self, query, limit):
        """Every tool's body."""
        start = len(self.tool_log) * 1031 % 8000
        self.tool_log.append(limit)
        if self.on_result:
            self.on_result()
        return {"data": self._records or self._text[start : start + self.workload.result_bytes]}


def counting_script(calls):
    """The code that a model writes to make `calls` lookups, each of which needs the last."""
    return f"n = 0\nfor _ in range({calls}):\n    n = await count(n=n)\nn"
