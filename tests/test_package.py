import inspect
import json
import subprocess
import sys

import pytest

import trio_agent

IMPORT = """
import json, sys, threading
import trio  # which is not ours to answer for
sockets = []
sys.addaudithook(lambda event, _: event.startswith("socket.") and sockets.append(event))
import trio_agent, trio_agent.clients, trio_agent.stores, trio_agent.testing
print(json.dumps([sockets, threading.active_count(), sorted(sys.modules)]))
"""
EXTRAS = {
    "botocore",
    "google.auth",
    "httpx2",
    "jiter",
    "psycopg",
    "temporalio",
    "mcp",
    "starlette",
    "opentelemetry",
    "genai_prices",
    "pydantic",
    "pytest",
}


def python(program):
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)


def test_importing_opens_no_socket_starts_no_thread_and_imports_no_extra():
    sockets, threads, modules = json.loads(python(IMPORT).stdout)
    assert (sockets, threads, EXTRAS.intersection(modules)) == ([], 1, set())


@pytest.mark.parametrize(
    ("extra", "package"),
    [
        ("asgi", "starlette"),
        ("mcp", "mcp"),
        ("mcp", "json5"),
        ("otel", "opentelemetry"),
        ("temporal", "temporalio"),
    ],
)
def test_a_missing_extra_is_named(extra, package):
    done = python(
        f"import sys; sys.modules[{package!r}] = None; import trio_agent.integrations.{extra}"
    )
    assert f"trio-agent[{extra}]" in done.stderr.splitlines()[-1]


def test_every_public_function_and_class_has_a_docstring_of_its_own():
    public = {name: getattr(trio_agent, name) for name in dir(trio_agent) if name[0] != "_"}
    defined = [
        name for name, each in public.items() if inspect.isclass(each) or inspect.isfunction(each)
    ]
    assert len(defined) > 50
    assert [name for name in defined if not public[name].__doc__] == []
