"""Other processes that run a test's async function. They are forked, so each starts quickly."""

import contextlib
import multiprocessing

import trio

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["pytest", "psycopg_pool", "trio_agent.testing", "trio_agent.stores"]
)


def _main(answer, function, args):
    try:
        answer.send(trio.run(function, *args))
    except Exception as error:
        error.run = None
        answer.send(error)


class Child:
    def __init__(self, process, answer):
        self.pid = process.pid
        self._answer = answer

    async def result(self):
        """What the function returned, or the exception that it raised."""
        with trio.fail_after(120):
            await trio.lowlevel.wait_readable(self._answer)
        return self._answer.recv()


@contextlib.contextmanager
def child(function, *args):
    """Start `function(*args)`. Leaving the block sends SIGKILL."""
    ours, theirs = CONTEXT.Pipe(duplex=False)
    process = CONTEXT.Process(target=_main, args=(theirs, function, args))
    with ours:
        with theirs:
            process.start()
        try:
            yield Child(process, ours)
        finally:
            process.kill()
            process.join()
            process.close()


async def all_at_once(count, function, *args):
    """The results of `function(barrier, *args)` in `count` processes."""
    barrier = CONTEXT.Barrier(count, timeout=60)
    with contextlib.ExitStack() as stack:
        children = [stack.enter_context(child(function, barrier, *args)) for _ in range(count)]
        return [await each.result() for each in children]
