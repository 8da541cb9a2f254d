import os

import pytest


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    """No test sees the machine's keys, addresses or proxies."""
    for name in list(os.environ):
        if name.upper().endswith(("_PROXY", "_API_KEY", "_AUTH_TOKEN", "_BASE_URL", "_ENDPOINT")):
            monkeypatch.delenv(name)


@pytest.fixture(autouse=True)
def no_cloud_credentials(clean_environment, monkeypatch, tmp_path_factory):
    """No test finds the machine's cloud configuration, or asks a metadata address."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_", "GCLOUD_", "CLOUDSDK_")):
            monkeypatch.delenv(name)
    nowhere = str(tmp_path_factory.getbasetemp() / "nowhere")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, nowhere)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    # google-auth stops at a credentials file that is named and missing, before any other look-up.
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", nowhere)
    monkeypatch.setenv("NO_GCE_CHECK", "true")
