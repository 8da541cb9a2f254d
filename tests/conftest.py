import os
import signal
from pathlib import Path

import pytest

from tests.servers import CACHE

# A shell's background job starts with Ctrl-C ignored, and so would each program that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def corpus():
    """The folder of outside test data. Tests that use it are marked `corpus`."""
    folder = os.environ.get("TRIO_AGENT_CORPUS")
    if not folder or not Path(folder).is_dir():
        pytest.fail("set TRIO_AGENT_CORPUS to the folder that holds wire/ and json-schema-suite/")
    return Path(folder)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (chromium := CACHE / "chromium/bin/chromium").exists():
        pytest.fail("run .ci/install-chromium first")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)
