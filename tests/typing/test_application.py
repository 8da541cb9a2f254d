import json
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent

INCLUDED = json.loads((HERE / "pyrightconfig.json").read_text())["include"]

pytestmark = pytest.mark.typing


@pytest.mark.parametrize(
    "command",
    [
        ["mypy", "--strict", *(HERE / name for name in INCLUDED)],
        ["pyright", "--project", HERE, "--pythonpath", sys.executable],
    ],
    ids=["mypy", "pyright"],
)
def test_an_application_type_checks_with_no_casts(command):
    done = subprocess.run(
        [sys.executable, "-m", *command], cwd=HERE.parent.parent, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
