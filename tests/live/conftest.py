import socket
import subprocess
import time
from pathlib import Path

import httpx2
import pytest

from tests.servers import CACHE


@pytest.fixture(scope="session")
def llama_url(tmp_path_factory):
    """The address of a llama-server on loopback, whose model is called `smol`."""
    folder = CACHE / "llama"
    if not (folder / "model.gguf").exists():
        pytest.fail("run .ci/install-llama first")
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = [
        folder / "env/bin/llama-server",
        *("--model", folder / "model.gguf", "--alias", "smol"),
        *("--host", "127.0.0.1", "--port", str(port), "--offline", "--no-ui"),
        *("--ctx-size", "2048", "--parallel", "1", "--threads", "1", "--temp", "0"),
        *("--cache-ram", "0", "--no-cache-prompt"),
        *("--jinja", "--chat-template-file", Path(__file__).with_name("tools.jinja")),
    ]
    url, log = f"http://127.0.0.1:{port}", tmp_path_factory.mktemp("llama") / "log"
    with (
        log.open("w") as output,
        subprocess.Popen(command, stdout=output, stderr=output) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("no_proxy", "127.0.0.1")
        try:
            deadline = time.monotonic() + 120
            while not is_healthy(url):
                if server.poll() is not None or time.monotonic() > deadline:
                    pytest.fail(f"llama-server did not start:\n{log.read_text()}")
                time.sleep(0.1)
            yield f"{url}/v1"
        finally:
            server.kill()


def is_healthy(url):
    try:
        return httpx2.get(f"{url}/health", trust_env=False).status_code == 200
    except httpx2.TransportError:
        return False
