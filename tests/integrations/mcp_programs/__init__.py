"""MCP servers that the tests run in other processes."""

import contextlib
import socket
import subprocess
import sys
from pathlib import Path


def command(name, *arguments):
    return [sys.executable, str(Path(__file__).with_name(f"{name}.py")), *arguments]


@contextlib.contextmanager
def listening(name):
    """The URL of a program that serves HTTP on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        descriptor = listener.fileno()
        process = subprocess.Popen(command(name, str(descriptor)), pass_fds=[descriptor])
    with process:
        try:
            yield url
        finally:
            process.kill()
