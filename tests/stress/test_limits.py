import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    "limit",
    [
        "argument_bytes",
        "argument_depth",
        "calls_per_turn",
        "reply_bytes",
        "result_chars",
        "preliminary_results",
    ],
)
@pytest.mark.slow
def test_each_default_limit_holds_under_a_cap_on_memory_and_cpu(limit):
    done = subprocess.run(
        [sys.executable, "-m", "tests.stress.at_the_limits", limit],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
