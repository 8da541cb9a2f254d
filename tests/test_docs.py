"""Every Python block of the manual, and every example, runs as a user would run it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if BLOCK.search(page.read_text())
]
EXAMPLES = sorted(ROOT.glob("docs/examples/*.py"))


def run_script(script, folder):
    keyless = {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")}
    done = subprocess.run(
        [sys.executable, "-W", "error::RuntimeWarning", script],
        cwd=folder,
        env=keyless,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_of_each_page_runs(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n\n".join(BLOCK.findall(page.read_text())))
    run_script(script, tmp_path)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
@pytest.mark.slow
def test_each_example_runs(example, tmp_path):
    run_script(example, tmp_path)


def test_each_guarantee_names_tests_that_exist():
    named = re.findall(r"`(test_\w+)`", (ROOT / "docs/guarantees.md").read_text())
    source = "".join(path.read_text() for path in ROOT.glob("tests/**/*.py"))
    assert len(named) >= 10
    assert [name for name in named if f"def {name}(" not in source] == []
