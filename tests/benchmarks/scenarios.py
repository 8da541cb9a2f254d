"""How each kind of row is driven. Every round fails unless all of its work was done."""

import time

from .workloads import DELTA, MAX_TURNS


def expect(what, got, wanted):
    if got != wanted:
        raise AssertionError(f"{what}: wanted {wanted!r:.200}, got {got!r:.200}")


class Runs:
    """Whole runs. A round may return a delay, in seconds."""

    most_rounds = None  # in a sample

    def __init__(self, runtime, adapter, script):
        self.runtime, self.adapter, self.script = runtime, adapter, script
        self.workload = script.workload

    async def prepare(self):
        await self.finish(1)

    async def round(self):
        await self.finish(self.workload.runs)

    async def finish(self, count):
        script, workload = self.script, self.workload
        script.tool_log.clear()
        script.notes.clear()
        if count == 1:
            answers = [await self.adapter.run()]
        else:
            answers = await self.runtime.many(self.adapter.run, count, workload.ramp)
        self.check_answers(answers, count)
        expect("calls", len(script.tool_log), workload.calls * count)
        per_call = workload.progress + (workload.feature == "events")
        expect("notes", len(script.notes), (workload.notes + per_call * workload.calls) * count)

    def check_answers(self, answers, count):
        expect("answers", answers, [self.script.answer(self.workload.calls)] * count)


class Trimmed(Runs):
    def check_answers(self, answers, count):
        seen = int(answers[0].split()[1])
        expect("some results, but at most 32 KB of them", 0 < seen <= 32, True)


class Define(Runs):
    """A run follows the definitions, since libraries put off different parts of the work."""

    async def round(self):
        self.adapter.define()
        await self.finish(1)


class Stream(Runs):
    async def finish(self, count):
        seen = [[] for _ in range(self.workload.readers)]
        await self.adapter.stream(*(each.append for each in seen))
        expect("deltas", seen, [[DELTA] * self.workload.deltas] * self.workload.readers)


class ToJson(Runs):
    async def prepare(self):
        self.run = await self.adapter.whole_run()
        self.text = self.adapter.to_json(self.run)
        expect("results", self.adapter.count_results(self.text), self.workload.calls)

    async def round(self):
        expect("length", len(self.adapter.to_json(self.run)), len(self.text))


class FromJson(ToJson):
    async def round(self):
        expect("results", self.adapter.count_results(self.text), self.workload.calls)


class NextRequest(Runs):
    async def round(self):
        results, requests = [], []
        self.script.on_result = lambda: results.append(time.perf_counter())
        self.script.on_request = lambda: requests.append(time.perf_counter())
        await self.finish(1)
        return requests[-1] - results[-1]


class Cancel(Runs):
    async def prepare(self):
        await self.round()

    async def round(self):
        script, cancelled_at = self.script, None
        script.tool_log.clear()
        script.notes.clear()

        async def all_in_flight():
            nonlocal cancelled_at
            while len(script.tool_log) < self.workload.width:
                await self.runtime.sleep(0.001)
            cancelled_at = time.perf_counter()

        await self.runtime.beside(self.adapter.run, all_in_flight)
        while len(script.notes) < self.workload.width:  # a library may return before its tools do
            await self.runtime.sleep(0)
        return time.perf_counter() - cancelled_at


class Resume(Runs):
    most_rounds = 3  # each makes the run a step longer

    async def prepare(self):
        self.steps, self.workload.turns = self.workload.turns, MAX_TURNS
        await self.adapter.save_run(self.steps)
        await self.round()

    async def round(self):
        self.script.tool_log.clear()
        self.steps += 1
        expect("results", await self.adapter.take_a_step(), self.steps)
        expect("calls", len(self.script.tool_log), 1)
