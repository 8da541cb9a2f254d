import os

import pytest


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    """No test sees the machine's keys, addresses or proxies."""
    for name in list(os.environ):
        if name.upper().endswith(("_PROXY", "_API_KEY", "_AUTH_TOKEN", "_BASE_URL", "_ENDPOINT")):
            monkeypatch.delenv(name)
