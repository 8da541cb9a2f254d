"""`requests_per_minute`, on a clock whose timers fire late as real ones do."""

import pytest
import trio.testing

from trio_agent.clients._throttle import Throttle


@pytest.mark.parametrize(("tick", "expected"), [(0.003, 500), (0.25, 5)])
async def test_a_late_timer_is_made_up_for_and_a_long_stall_is_not(mock_clock, tick, expected):
    throttle, sent = Throttle(600, requests_per_minute=30_000), []

    async def send(on_accepted):
        sent.append(trio.current_time())

    async with trio.open_nursery() as nursery:
        for _ in range(600):
            nursery.start_soon(throttle.run, "key", "model", send)
        await trio.testing.wait_all_tasks_blocked()
        for _ in range(int(1 / tick)):
            mock_clock.jump(tick)
            await trio.testing.wait_all_tasks_blocked()
        nursery.cancel_scope.cancel()
    assert len(sent) == expected
    assert all(time >= number * 0.002 - 1e-9 for number, time in enumerate(sent))
