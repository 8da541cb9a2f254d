"""The command on a terminal of its own, where Ctrl-C is a keystroke."""

import contextlib
import os
import select
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pyte
import pytest

from .conftest import COMMAND, STALL, STORE, call, done

CTRL_C, CTRL_D = "\x03", "\x04"
_LOGIN = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"


class Screen:
    def __init__(self, descriptor, process):
        self._descriptor, self._process, self._unread = descriptor, process, b""
        self.display = pyte.Screen(100, 200)
        self._emulator = pyte.ByteStream(self.display)

    def answer(self, keys, *, at):
        """Wait until the screen's last line ends with `at`, type `keys`, and return the screen."""
        while not (shown := self._shown()).endswith(at):
            assert select.select([self._descriptor], [], [], 60)[0], shown
            self._emulator.feed(os.read(self._descriptor, 65536))
        os.write(self._descriptor, keys.encode())
        return shown

    def _shown(self):
        return "\n".join(line.rstrip() for line in self.display.display).strip()

    def kill(self):
        self._process.kill()
        self._process.wait()

    def press(self, keys, *, after):
        """Wait for `after` to appear, type `keys`, and return what came before."""
        while after.encode() not in self._unread:
            assert select.select([self._descriptor], [], [], 60)[0], self._unread
            self._unread += os.read(self._descriptor, 65536)
        before, _, self._unread = self._unread.partition(after.encode())
        if keys == CTRL_C:
            # Python's `input` misses a signal that comes between its prompt and its wait.
            self._wait_until_asleep()
        os.write(self._descriptor, keys.encode())
        return before.decode()

    def _wait_until_asleep(self):
        stat = Path(f"/proc/{self._process.pid}/stat")
        time.sleep(0.02)
        while stat.exists() and ") R " in stat.read_text():
            time.sleep(0.02)

    def status(self):
        with contextlib.suppress(OSError):
            while select.select([self._descriptor], [], [], 60)[0]:
                if not os.read(self._descriptor, 65536):
                    break
        return self._process.wait(60)


@pytest.fixture
def start(model, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    with contextlib.ExitStack() as stack:

        def start(*args):
            ours, theirs = os.openpty()
            stack.callback(os.close, ours)
            command = [sys.executable, "-c", _LOGIN, COMMAND, *args, *model.args]
            process = stack.enter_context(subprocess.Popen(command, stdin=theirs))
            stack.callback(process.kill)
            os.close(theirs)
            return Screen(ours, process)

        yield start


def test_ctrl_c_cancels_the_turn_and_keeps_the_conversation(start, model):
    model.replies += [
        ["Half an", STALL],
        [call("hang")],
        [call("refund", "c2", amount=5)],
        ["Yes."],
    ]
    screen = start("chat", "app:agent")
    screen.press("one\n", after="you> ")
    screen.press(CTRL_C, after="Half an")
    assert "Cancelled" in screen.press("two\n", after="you> ")
    screen.press(CTRL_C, after="hanging")
    assert "Cancelled" in screen.press("three\n", after="you> ")
    screen.press(CTRL_C, after="to edit: ")
    assert "Cancelled" in screen.press(CTRL_C, after="you> ")
    screen.press("four\n", after="you> ")
    assert "Yes." in screen.press(CTRL_D, after="you> ")

    assert (screen.status(), done()) == (0, ["cleaned up"])
    messages = model.requests[-1]
    users = [message["content"] for message in messages if message["role"] == "user"]
    assert users == ["one", "two", "three", "four"]
    assert messages[1]["content"] == "Half an"


def test_much_progress_shares_one_line_and_two_ctrl_cs_at_the_prompt_leave(start, model):
    model.replies += [[call("flood")], ["ok"]]
    screen = start("chat", "app:agent")
    screen.press("go\n", after="you> ")
    shown = screen.press(CTRL_C, after="you> ")
    lasting = [line.rpartition("\r")[2] for line in shown.split("\r\n")]
    assert "report 49" in shown
    assert sum("report" in line for line in lasting) == 5
    screen.press(CTRL_C, after="you> ")
    assert screen.status() == 130


def test_resume_asks_on_a_terminal_and_ctrl_d_approves_nothing(start, stored):
    run = stored([call("refund", amount=5)], ["ok"])
    for keys, effects in (CTRL_D, []), ("y\n", ["refund 5"]):
        screen = start("resume", run, "app:agent", *STORE)
        assert '"amount": 5' in screen.press(keys, after="to edit: ")
        assert (screen.status(), done()) == (0, effects)


@pytest.mark.server
def test_a_coding_agent_fixes_a_test_through_an_approval_an_interrupt_and_a_restart(start, model):
    Path("mean.py").write_text("def mean(xs):\n    return sum(xs) / 2\n")
    Path("check.py").write_text("from mean import mean\nassert mean([1, 2, 6]) == 3\n")
    subprocess.run("git init -q && git add .", shell=True, check=True)
    check = shlex.join([sys.executable, "-B", "check.py"])
    report = "It was **wrong** in List<int> \x1b]0;title\x07 &#x202e;.\n\n```\na\n\nb\n```\nDone."
    model.replies += [
        [call("read_file", "c1", path="mean.py"), call("shell", "c2", command=check)],
        [call("shell", "c3", command="echo think''ing; sleep 600")],
        [call("edit_file", "c4", path="mean.py", old="/ 2", new="/ len(xs)")],
        [call("shell", "c5", command=check)],
        [report[index : index + 4] for index in range(0, len(report), 4)],
    ]
    screen = start("chat", "--workspace", ".")
    screen.answer("Fix the test.\ry\r", at="you>")  # a `y` typed ahead must not answer anything
    screen.answer("a\r", at="check.py\nRun it? y / n [reason] / a (always) / a PATTERN *:")
    shown = screen.answer("y\r", at="600\nRun it? y / n [reason] / a (always) / a PATTERN *:")
    assert "│ AssertionError\n  └ Exit status 1" in shown
    screen.answer(CTRL_C, at="│ thinking")
    screen.answer("Look at the divisor.\r", at="again.\n\nyou>")
    screen.answer("", at="(allow all edits):")
    screen.kill()

    screen = start("chat", "--workspace", ".", "--resume")
    shown = screen.answer("y\r", at="(allow all edits):")
    assert "  -    return sum(xs) / 2\n  +    return sum(xs) / len(xs)" in shown
    shown = screen.answer(CTRL_D, at="you>")
    assert "└ Exit status 0\nIt was wrong in List<int> \\u001b]0;title\\u0007 \\u202e." in shown
    assert (screen.status(), screen.display.title) == (0, "")
    changed = subprocess.run(["git", "diff", "--name-only"], capture_output=True, text=True)
    assert changed.stdout == "mean.py\n"
    assert "Look at the divisor." in [message["content"] for message in model.requests[-1]]


@pytest.mark.server
def test_a_command_that_a_kill_cut_short_is_not_run_again_unasked(start, model):
    model.replies += [
        [call("shell", command="echo x >> count; echo st''arted; sleep 600")],
        ["OK."],
    ]
    screen = start("chat", "--workspace", ".")
    screen.answer("go\r", at="you>")
    screen.answer("y\r", at="PATTERN *:")
    screen.answer("", at="│ started")
    screen.kill()

    screen = start("chat", "--workspace", ".", "--resume")
    assert "That turn did not finish" in screen.answer("/continue\r", at="you>")
    assert "may have done its work" in screen.answer("n\r", at="as JSON:")
    screen.answer(CTRL_D, at="OK.\n\n\nyou>")
    assert (screen.status(), Path("count").read_text()) == (0, "x\n")
