"""Running a row: a process for each adapter, sampled in turn so that all meet the same load."""

import contextlib
import functools
import itertools
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROCESS_SECONDS = 600

_QUIET = {
    "AGNO_TELEMETRY": "false", "LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1", "PHASEO_DEVTOOLS": "false", "PYDANTIC_AI_NO_BANNER": "1",
    "AWS_EC2_METADATA_DISABLED": "true", "NO_PROXY": "*", "no_proxy": "*",
    "DO_NOT_TRACK": "1", "FASTMCP_CHECK_FOR_UPDATES": "off",
}  # fmt: skip


class Grid(contextlib.ExitStack):
    """Owns the servers and the files that rows need. `bytecode` is a folder to keep that in."""

    def __init__(self, bytecode):
        super().__init__()
        # Every library gets a writable cache, however it was installed.
        self._environment = os.environ | _QUIET | {"PYTHONPYCACHEPREFIX": str(bytecode)}
        self._environment.pop("PYTHONDONTWRITEBYTECODE", None)
        self._numbers = itertools.count()
        # Not the system's temporary folder, which may be in memory.
        Path(bytecode).mkdir(parents=True, exist_ok=True)
        folder = tempfile.TemporaryDirectory(prefix="benchmark-", dir=Path(bytecode).parent)
        self._folder = self.enter_context(folder)

    def measure(self, workload, adapters, scale=1, most_samples=math.inf):
        """{adapter: {metric: median}}, for the adapters that have the row's feature.

        Raises `RuntimeError` if one of them fails, or did not do the work.
        """
        samples = {}
        with contextlib.ExitStack() as stack:
            # They start together, since what they report first is not a time.
            started = [
                stack.enter_context(self._worker(name, workload, scale)) for name in adapters
            ]
            workers = {}
            for name, worker in zip(adapters, started, strict=True):
                if (first := _read(worker)) is not None:
                    # A cold row's first process is there to fill the bytecode cache.
                    workers[name], samples[name] = worker, [] if workload.cold else [first]
            for _, name in itertools.product(range(min(workload.samples, most_samples)), workers):
                if workload.cold:
                    with self._worker(name, workload, scale) as worker:
                        samples[name].append(_read(worker))
                else:
                    print(file=workers[name].stdin, flush=True)
                    samples[name].append(_read(workers[name]))
        return {name: _medians(each, workload.targets) for name, each in samples.items()}

    @contextlib.contextmanager
    def _worker(self, name, workload, scale):
        url, environment = "", {}
        if workload.tls:
            url, environment = self._tls_server, {"SSL_CERT_FILE": f"{self._folder}/authority.pem"}
        elif workload.protocol:
            url = self._server
        services = [
            url and f"{url}/{workload.name}/{scale}/v1",
            self._database(workload.store) if workload.store else "",
            self._temporal if workload.temporal else "",
        ]
        arguments = name, workload.name, str(scale), *services
        with self._start("worker", *arguments, **environment) as worker:
            watchdog = threading.Timer(PROCESS_SECONDS, worker.kill)
            watchdog.start()
            try:
                yield worker
                worker.communicate()
            finally:
                watchdog.cancel()
                worker.kill()

    def _start(self, module, *arguments, **environment):
        return subprocess.Popen(
            [sys.executable, "-m", f"tests.benchmarks.{module}", *arguments],
            cwd=ROOT, env=self._environment | environment, text=True,
            stdin=subprocess.PIPE, stdout=subprocess.PIPE,
        )  # fmt: skip

    @functools.cached_property
    def _server(self):
        return self.enter_context(self._start("server")).stdout.readline().strip()

    @functools.cached_property
    def _tls_server(self):
        server = self.enter_context(self._start("server", f"{self._folder}/authority.pem"))
        return server.stdout.readline().strip()

    @functools.cached_property
    def _postgres(self):
        from ..stores.postgres import Server

        return self.enter_context(Server())

    @functools.cached_property
    def _temporal(self):
        from ..integrations.temporal_support import dev_server

        return self.enter_context(dev_server(history_events=4096))  # Temporal's default

    def _database(self, kind):
        if kind == "sqlite":
            return f"sqlite:///{self._folder}/{next(self._numbers)}.db"
        return self._postgres.new_database()


def _read(worker):
    line = worker.stdout.readline()
    if not line:
        raise RuntimeError(f"{worker.args[3]} failed on {worker.args[4]}")
    return json.loads(line)


def _medians(samples, metrics):
    values = {metric: [each[metric] for each in samples if metric in each] for metric in metrics}
    return {metric: statistics.median(each) for metric, each in values.items() if each}
