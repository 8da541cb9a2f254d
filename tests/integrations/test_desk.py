"""The support desk, served by a process of its own, in headless Chromium."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

MAIN = Path(__file__).parents[2] / "docs/examples/support_desk/main.py"
REFUND = "Order 1042 arrived cracked. Can I have a refund?"

pytestmark = pytest.mark.server


class Server:
    def __init__(self, folder):
        self.folder, self.address = folder, "127.0.0.1:0"

    def start(self):
        command = [sys.executable, MAIN, "--serve", self.address, "--data", self.folder]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        self.manager_url = self.process.stdout.readline().split()[1]
        self.url = self.manager_url.partition("#")[0]
        self.address = self.url.removeprefix("http://").rstrip("/")

    def stop(self, how):
        with self.process:
            self.process.send_signal(how)
        return self.process.returncode

    @property
    def refunds(self):
        return [file.name for file in self.folder.glob("refund-*")]


@pytest.fixture
def server(tmp_path):
    server = Server(tmp_path / "data")
    server.start()
    yield server
    server.stop(signal.SIGKILL)


@pytest.fixture
def visit(browser):
    """Opens a URL as a new visitor. No page may have raised an error by the end."""
    pages, errors = [], []

    def visit(url):
        pages.append(page := browser.new_page())
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(url)
        return page

    yield visit
    for page in pages:
        page.context.close()
    assert errors == []


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_role("button", name="Send").click()


def record(page, selector):
    """Note each text that a match of `selector` in the log has, however briefly."""
    page.evaluate(
        """(selector) => {
            window.seen = new Set();
            new MutationObserver((changes) => {
                for (const node of changes.flatMap((change) => [...change.addedNodes])) {
                    const match = node.matches(selector) ? node : node.querySelector(selector);
                    seen.add(match?.textContent);
                }
            }).observe(document.getElementById("log"), { childList: true });
        }""",
        selector,
    )
    return lambda: [text for text in page.evaluate("[...seen]") if text]


def test_text_streams_in_word_by_word_and_markup_stays_text(server, visit):
    page = visit(server.url)
    seen = record(page, ".assistant")
    say(page, markup := "<img src=x onerror=alert(1)> hello")
    page.get_by_text("What is its number?").wait_for()

    assert seen()[:3] == ["I ", "I can ", "I can track "]
    assert (page.inner_text(".user"), page.locator("img").count()) == (markup, 0)


def test_progress_is_shown_and_a_reload_in_mid_run_catches_up(server, visit):
    page = visit(server.url)
    seen = record(page, ".dim")
    say(page, "Where is order 1077?")
    page.get_by_text("out for delivery").wait_for()
    assert seen() == ["Working", "Finding the order", "Asking the carrier", "Reading scans", "Done"]

    say(page, "And 1042?")
    page.get_by_text("Let me look at order 1042.").wait_for()
    page.reload()
    page.get_by_text("delivered on Monday.").wait_for()
    assert (page.locator(".user").count(), page.locator(".assistant").count()) == (2, 4)


def test_stop_cancels_the_call_and_the_chat_goes_on(server, visit):
    page = visit(server.url)
    page.evaluate(
        """() => new MutationObserver((_, observer) => {
            const stop = document.getElementById("stop");
            if (!document.querySelector("progress") || stop.hidden) return;
            observer.disconnect();
            stop.click();
        }).observe(document.body, { childList: true, subtree: true }) && null"""
    )
    say(page, "Where is order 1077?")
    page.locator(".call.cancelled").wait_for()
    say(page, "Hello")
    page.get_by_text("What is its number?").wait_for()

    assert page.get_by_text("out for delivery").count() == 0


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_manager_approves_a_refund_after_the_server_has_restarted(server, visit, how):
    customer = visit(server.url)
    say(customer, REFUND)
    customer.get_by_text("Waiting for a manager").wait_for()

    assert server.stop(how) == (0 if how == signal.SIGTERM else -signal.SIGKILL)
    customer.get_by_text("Reconnecting").wait_for()
    server.start()
    assert server.refunds == []

    manager = visit(server.manager_url)
    assert REFUND in manager.inner_text(".request")
    manager.get_by_role("button", name="Approve").click()
    customer.get_by_text("$48 is on its way back to you.").wait_for()
    manager.locator(".request").wait_for(state="detached")
    assert server.refunds == ["refund-1042.json"]


def test_a_customer_cannot_approve_and_a_manager_can_decline(server, visit):
    customer = visit(server.url)
    say(customer, REFUND)
    customer.get_by_text("Waiting for a manager").wait_for()
    body = {"threadId": customer.evaluate("localStorage.thread"), "runId": "r", "messages": []}
    yes = {"status": "resolved", "payload": {"approved": True}}
    last = customer.request.post(server.url + "agent/", data=body).text().split("data: ")[-1]
    resume = [yes | {"interruptId": json.loads(last)["outcome"]["interrupts"][0]["id"]}]

    assert (
        customer.request.post(server.url + "agent/", data=body | {"resume": resume}).status == 403
    )
    assert customer.request.get(server.url + "queue").status == 401
    visit(server.manager_url).get_by_role("button", name="Decline").click()
    customer.get_by_text("that refund was not approved").wait_for()
    assert server.refunds == []
