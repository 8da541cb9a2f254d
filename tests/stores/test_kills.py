"""A booking whose process is killed at random moments.

Set TRIO_AGENT_KILLS=300 for a long run, and pass `-s` to see the counts.
"""

import os
import random

import trio

from trio_agent.stores import open_store

from . import booking
from .processes import CONTEXT, child

KILLS = int(os.environ.get("TRIO_AGENT_KILLS", "4"))


async def test_a_killed_booking_repeats_no_effect_and_undoes_or_reports_each(url, tmp_path):
    async def finish(run_id):
        run = await booking.carry_on(store, run_id, tmp_path / run_id)
        unknown.append(booking.check(run, tmp_path / run_id))

    ours, theirs = CONTEXT.Pipe(duplex=False)
    chance, unknown, kills, attempts = random.Random(0), [], 0, 0
    with ours, theirs:
        with child(booking.book_in_child, url, "whole", tmp_path / "whole", theirs) as process:
            seconds = await process.result()
        ours.recv()
        async with open_store(url) as store, trio.open_nursery() as nursery:
            await finish("whole")
            undone = [f"undo {name}" for name in reversed(booking.STEPS[:4])]
            assert list(dict.fromkeys((tmp_path / "whole").read_text().splitlines()))[-4:] == undone
            while kills < KILLS:
                run_id = str(attempts := attempts + 1)
                with child(booking.book_in_child, url, run_id, tmp_path / run_id, theirs):
                    await trio.lowlevel.wait_readable(ours)
                    ours.recv()
                    await trio.sleep(delay := chance.uniform(0, seconds))
                run = await store.load(run_id)
                if run is not None and run.status == "completed":
                    seconds = (seconds + delay) / 2  # that kill came too late to count
                elif run is not None:
                    kills += 1
                nursery.start_soon(finish, run_id)
    print(f"{kills} kills in {attempts} bookings; {sum(unknown)} effects were reported as unknown")
