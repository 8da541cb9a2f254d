"""How each kind of row is driven. Every round fails unless all of its work was done."""

import time

from .workloads import DELTA, MAX_TURNS


def expect(what, got, wanted):
    if got != wanted:
        raise AssertionError(f"{what}: wanted {wanted!r:.200}, got {got!r:.200}")


class Runs:
    """Whole runs. A round may return metrics that it measured itself."""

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
        return {"delay": requests[-1] - results[-1]}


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
        return {"delay": time.perf_counter() - cancelled_at}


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


class OneCheckedRun(Runs):
    """A base for scenarios whose round is one run, with checks of their own."""

    async def finish(self, count):
        self.script.tool_log.clear()
        self.script.notes.clear()
        await self.run_and_check()


class Nested(OneCheckedRun):
    async def run_and_check(self):
        expect("answer", await self.adapter.run(), str(self.workload.nested))
        expect("calls", self.script.tool_log, list(range(self.workload.nested)))


class Search(OneCheckedRun):
    """The model notes the names of the tools that each request offers."""

    async def run_and_check(self):
        expect("answer", await self.adapter.run(), "found")
        expect("calls", len(self.script.tool_log), 1)
        offered = ["lookup_0" in names for names in self.script.notes]
        expect("offered only after the search", offered, [False, True, True])
        expect("at most 11 tools offered", max(map(len, self.script.notes)) <= 11, True)


class OtherProcess(OneCheckedRun):
    """The tool runs elsewhere, so the proof that it ran is its result: its query, repeated."""

    async def run_and_check(self):
        wanted = self.script.query * 3
        expect("results", await self.adapter.results(), [wanted] * self.workload.calls)


class Partial(OneCheckedRun):
    async def run_and_check(self):
        count, last = await self.adapter.read_partial_output()
        expect("last value", last, [DELTA] * self.workload.deltas)
        expect("values came before the end", count > 1, True)


class Workspace(OneCheckedRun):
    async def run_and_check(self):
        listed, found, read, _, printed = await self.adapter.results()
        expect("listed", "needle.txt" in listed, True)
        expect("found", "needle.txt" in found and "needle old" in found, True)
        expect("read", "needle old" in read, True)
        expect("edited", printed.startswith("needle new"), True)


class CommandLine(OneCheckedRun):
    async def run_and_check(self):
        answer = self.script.answer(self.workload.calls)
        expect("answer shown", answer in await self.adapter.show_run(), True)


class Conversation(Runs):
    """Compares the CPU of the last runs of a conversation with that of those around its tenth."""

    async def prepare(self):
        await self.converse(20)

    async def round(self):
        costs = await self.converse(self.workload.messages)
        return {"growth": median(costs[-11:]) / median(costs[:15][-11:])}

    async def converse(self, messages):
        self.script.tool_log.clear()
        costs, name = [], str(time.time_ns())
        for number in range(messages):
            began = time.process_time()
            seen = await self.adapter.say(name)
            costs.append(time.process_time() - began)
            expect("earlier runs were sent", int(seen) > 1, number > 0)
        expect("calls", len(self.script.tool_log), messages)
        return costs


class Saved(Runs):
    """Fills a store, so that it can be weighed, and checks that everything can be read back."""

    async def prepare(self):
        pass

    async def round(self):
        expect("items read back", await self.adapter.save_and_count(), self.workload.messages)


class Served(Runs):
    """The model server's process plays the browsers too, and checks what each one is sent."""

    async def prepare(self):
        await self.browse(chats=2, tokens=3)

    async def round(self):
        return await self.browse(self.workload.runs, self.workload.deltas)

    async def browse(self, chats, tokens):
        import json
        from urllib.request import urlopen

        def ask():
            order = {"address": self.adapter.address, "chats": chats, "tokens": tokens}
            with urlopen(f"{self.adapter.base_url}/browse", json.dumps(order).encode()) as reply:
                return json.load(reply)

        report = await self.runtime.in_thread(ask)
        expect("tokens received", report.pop("tokens"), chats * tokens)
        return report


def median(values):
    return sorted(values)[len(values) // 2]
