"""Trio, asyncio and plain threads behind one face, so that each scenario is written once.

Each imports its loop when it is first used, so that a library is charged only for its own.
"""

import time

_ARRIVALS = 300  # groups in which the runs of a ramp arrive


async def _arrive(start, count, ramp, sleep):
    group, began = max(1, count // _ARRIVALS), time.perf_counter()
    for number in range(count):
        if ramp and not number % group:
            await sleep(max(0, began + ramp * number / count - time.perf_counter()))
        start()


class Trio:
    def __init__(self):
        import trio

        self._trio, self.sleep, self.run = trio, trio.sleep, trio.run
        self.in_thread = trio.to_thread.run_sync

    async def many(self, fn, count, ramp=0):
        """The results of `count` calls at once, which begin over `ramp` seconds."""
        results = []

        async def one():
            results.append(await fn())

        async with self._trio.open_nursery() as nursery:
            await _arrive(lambda: nursery.start_soon(one), count, ramp, self.sleep)
        return results

    async def beside(self, background, foreground):
        """Run both. When `foreground` returns, cancel `background` and wait for it."""
        async with self._trio.open_nursery() as nursery:
            nursery.start_soon(background)
            await foreground()
            nursery.cancel_scope.cancel()


class Asyncio:
    def __init__(self):
        import asyncio

        self._asyncio, self.sleep, self.in_thread = asyncio, asyncio.sleep, asyncio.to_thread

    def run(self, fn):
        return self._asyncio.run(fn())

    async def many(self, fn, count, ramp=0):
        tasks = []
        async with self._asyncio.TaskGroup() as group:
            await _arrive(lambda: tasks.append(group.create_task(fn())), count, ramp, self.sleep)
        return [task.result() for task in tasks]

    async def beside(self, background, foreground):
        async with self._asyncio.TaskGroup() as group:
            task = group.create_task(background())
            await foreground()
            task.cancel()


class Uvloop(Asyncio):
    """The faster loop that uvicorn picks when it is installed."""

    def run(self, fn):
        import uvloop

        return uvloop.run(fn())


class Threads:
    """For a synchronous library, whose adapter's coroutines never suspend."""

    sleep = beside = None
    together = False  # otherwise early runs may end before the last threads have started

    def run(self, fn):
        try:
            fn().send(None)
        except StopIteration as stop:
            return stop.value
        raise RuntimeError("a synchronous adapter suspended")

    async def many(self, fn, count, ramp=0):
        from concurrent.futures import ThreadPoolExecutor
        from threading import Barrier

        wait = Barrier(count).wait if self.together else None
        with ThreadPoolExecutor(count, initializer=wait) as pool:
            return list(pool.map(self.run, [fn] * count))
