"""A PostgreSQL server on loopback, for the tests to stop, freeze and starve."""

import contextlib
import itertools
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from tests.servers import CACHE

from .scenes import connect

PASSWORD = "s3cret-passw0rd"


class Server:
    def __init__(self):
        self.bin = (CACHE / "postgres/bin").resolve()
        if not (self.bin / "initdb").exists():
            raise RuntimeError("PostgreSQL is not installed: run .ci/install-postgres")
        self.folder = Path(tempfile.mkdtemp(prefix="trio-agent-postgres-"))
        self.user = {}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            nobody = pwd.getpwnam("nobody")
            self.user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.numbers = itertools.count()
        self.process = None

    def __enter__(self):
        (self.folder / "password").write_text(PASSWORD)
        options = "-D data -U tester -A scram-sha-256 --pwfile password -E UTF8 --no-locale -N"
        self.as_its_user(self.bin / "initdb", *options.split())
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def as_its_user(self, *command):
        subprocess.run(command, cwd=self.folder, check=True, stdout=subprocess.DEVNULL, **self.user)

    def url(self, database="postgres"):
        return f"postgresql://tester:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def start(self):
        command = [self.bin / "postgres", "-D", "data", "-h", "127.0.0.1", "-k", ""]
        with open(self.folder / "log", "a") as log:
            self.process = subprocess.Popen(
                [*command, "-p", str(self.port)], cwd=self.folder, stderr=log, **self.user
            )
        self.wait_until_ready()

    def wait_until_ready(self):
        ask = [self.bin / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(self.port)]
        deadline = time.monotonic() + 60
        while subprocess.run(ask).returncode:
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError("PostgreSQL did not start: " + (self.folder / "log").read_text())
            time.sleep(0.05)

    def stop(self):
        """Stop without a checkpoint, so that the next start recovers as from a crash."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait(60)

    def pids(self):
        pid = self.process.pid
        children = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True).stdout
        return [pid, *map(int, children.split())]

    @contextlib.contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        pids = self.pids()
        try:
            signal_each(pids, signal.SIGSTOP)
            yield
        finally:
            signal_each(pids, signal.SIGCONT)

    @contextlib.contextmanager
    def stopped(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    @contextlib.contextmanager
    def out_of_room(self):
        """Make every write to a file fail. The server gives up, and is started again afterwards."""
        for pid in self.pids():
            subprocess.run(["prlimit", "--fsize=0", "--core=0", f"--pid={pid}"], **self.user)
        try:
            yield
        finally:
            self.stop()
            self.start()

    def new_database(self, options=""):
        name = f"test{next(self.numbers)}"
        with connect(self.url()) as connection:
            connection.execute(f"CREATE DATABASE {name} {options}")
        return self.url(name)


def signal_each(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
