"""The support desk, served by a process of its own, in headless Chromium."""

import contextlib
import json
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

MAIN = Path(__file__).parents[2] / "docs/examples/support_desk/main.py"
REFUND = "Order 1042 arrived cracked. Can I have a refund?"

# Runs the desk with a model that fails while the file `outage` is in its folder of data.
LAUNCHER = """
import pathlib, runpy, sys
main, outage = pathlib.Path(sys.argv.pop(1)), pathlib.Path(sys.argv[-1], "outage")
sys.path.insert(0, str(main.parent))
import rules, trio_agent
respond = rules.respond
def unreliable(messages):
    if outage.exists():
        raise trio_agent.ModelError("no model", status=400)
    return respond(messages)
rules.respond = unreliable
runpy.run_path(str(main), run_name="__main__")
"""

pytestmark = pytest.mark.server


class Server:
    def __init__(self, folder):
        self.folder, self.address = folder, "127.0.0.1:0"

    def start(self):
        options = ["--serve", self.address, "--data", self.folder]
        command = [sys.executable, "-c", LAUNCHER, MAIN, *options]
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
        with contextlib.closing(sqlite3.connect(self.folder / "shop.db")) as db:
            return [n for (n,) in db.execute("SELECT number FROM orders WHERE status='refunded'")]


@pytest.fixture
def server(tmp_path):
    server = Server(tmp_path / "data")
    server.start()
    yield server
    server.stop(signal.SIGKILL)


@pytest.fixture
def visit(browser):
    """Opens a URL as a new visitor, or `beside` a page. No page may raise an error."""
    contexts, errors = [], []

    def visit(url, beside=None, **options):
        if beside is None:
            contexts.append(browser.new_context(**options))
        page = (beside.context if beside else contexts[-1]).new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(url)
        page.locator("#send:enabled").wait_for()
        return page

    yield visit
    for context in contexts:
        context.close()
    assert errors == []


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_role("button", name="Send").click()


def ask_for_refund(page, text=REFUND):
    say(page, text)
    page.get_by_role("button", name="Withdraw").wait_for()
    return page


def press(page, name):
    page.get_by_role("button", name=name, disabled=False).first.click()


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

    assert len(seen()) > 1
    assert all(page.inner_text(".assistant").startswith(text) for text in seen())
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
    assert manager.inner_text(".request b") == "Refund $48 for order 1042"
    manager.get_by_role("button", name="Approve").click()
    customer.get_by_text("$48 is on its way back to you.").wait_for()
    manager.get_by_text("Refunded $48.").wait_for()
    press(manager, "Clear done")
    assert manager.locator(".request").count() == 0
    assert server.refunds == ["1042"]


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
    posing = customer.request.post(server.url + "agent/", data=body, headers={"x-customer": "me"})
    assert posing.status == 401
    visit(server.manager_url).get_by_role("button", name="Decline").click()
    customer.get_by_text("I have not refunded anything. A manager declined the refund.").wait_for()
    assert server.refunds == []


def test_a_double_click_sends_one_message_and_approves_one_refund(server, visit):
    first = visit(server.url)
    first.get_by_label("Message").fill(REFUND)
    first.get_by_role("button", name="Send").dblclick(delay=100)
    first.get_by_role("button", name="Withdraw").wait_for()
    assert first.locator(".user").count() == 1
    ask_for_refund(visit(server.url), "Refund 1142")

    manager = visit(server.manager_url)
    second = manager.locator(".request", has_text="1142")
    second.wait_for()
    place, button = second.bounding_box(), manager.locator(".request .primary").first.bounding_box()
    spot = button["x"] + 10, button["y"] + 10
    manager.mouse.dblclick(*spot, delay=100)
    manager.get_by_text("Refunded $48.").wait_for()
    manager.mouse.click(*spot)  # however slow the second click is
    assert (second.bounding_box(), second.locator("output").inner_text()) == (place, "")
    assert server.refunds == ["1042"]


def test_an_order_is_refunded_once_and_only_to_its_customer(server, visit):
    customer, stranger = visit(server.url), visit(server.url)
    say(stranger, REFUND)
    stranger.get_by_text("There is no order 1042 on your account.").wait_for()

    ask_for_refund(customer)
    second_tab = visit(server.url, beside=customer)
    with second_tab.expect_navigation():
        press(second_tab, "New chat")
    ask_for_refund(second_tab)
    manager = visit(server.manager_url)
    press(manager, "Approve")
    customer.get_by_text("$48 is on its way").wait_for()  # New chat has left this tab alone
    press(manager, "Approve")
    manager.get_by_text("Not refunded. Order 1042 has already been refunded.").wait_for()
    second_tab.get_by_text("already been refunded").wait_for()

    customer.reload()
    say(customer, "Refund 1042 again")
    customer.get_by_text("teapot has already been refunded").wait_for()
    assert (customer.locator(".user").count(), server.refunds) == (2, ["1042"])


def test_a_message_that_is_refused_is_given_back_and_never_sent_later(server, visit):
    page = visit(server.url)
    busy = {"type": "RUN_ERROR", "code": "thread_busy", "message": "Busy."}
    page.route(
        "**/agent/", lambda route: route.fulfill(body=f"data: {json.dumps(busy)}\n\n"), times=1
    )
    say(page, "Refund 1042")
    page.get_by_text("Your message was not sent. This chat is busy in another tab.").wait_for()
    assert (page.input_value("#text"), page.locator(".user").count()) == ("Refund 1042", 0)

    other_tab = visit(server.url, beside=page)
    say(page, "Where is 1077?")
    other_tab.get_by_text("out for delivery").wait_for()
    assert other_tab.locator(".user").all_inner_texts() == ["Where is 1077?"]


def test_a_chat_outlives_the_browser_and_a_bare_number_answers_the_question(server, visit):
    page = visit(server.url)
    say(page, "I want a refund")
    page.get_by_text("What is its number?").wait_for()
    saved = page.context.storage_state()
    saved["cookies"] = [each for each in saved["cookies"] if each["expires"] > 0]

    page = ask_for_refund(visit(server.url, storage_state=saved), "1042")
    assert page.locator(".user").all_inner_texts() == ["I want a refund", "1042"]


def test_a_waiting_customer_can_write_and_the_refund_keeps_its_place(server, visit):
    customer, manager = ask_for_refund(visit(server.url)), visit(server.manager_url)
    manager.locator(".request").wait_for()
    say(customer, "The lid is missing too")
    manager.locator(".request", has_text="The lid is missing too").wait_for()
    assert manager.locator(".request").count() == 1
    press(manager, "Approve")
    customer.get_by_text("on its way back to you. Thank you for your message.").wait_for()
    assert customer.locator(".user").all_inner_texts() == [REFUND, "The lid is missing too"]


def test_a_customer_can_withdraw_and_a_decision_that_comes_too_late_says_so(server, visit):
    customer = ask_for_refund(visit(server.url))
    watching, behind = visit(server.manager_url), visit(server.manager_url)
    for manager in (watching, behind):
        manager.locator(".request").wait_for()
    behind.route("**/queue", lambda route: route.abort())
    with behind.expect_event("requestfailed"):
        pass
    press(customer, "Withdraw")
    customer.get_by_text("I have not refunded anything. The request was withdrawn.").wait_for()
    watching.get_by_text("Decided elsewhere. Not refunded.").wait_for()
    press(behind, "Approve")
    behind.get_by_text("Too late: this was already decided. Not refunded.").wait_for()
    assert server.refunds == []


def test_a_decision_that_fails_says_so_and_a_failure_after_it_leaves_the_chat_open(server, visit):
    customer, manager = ask_for_refund(visit(server.url)), visit(server.manager_url)
    manager.locator(".request").wait_for()
    manager.route("**/agent/", lambda route: route.abort(), times=1)
    press(manager, "Approve")
    manager.get_by_text("Your decision may not have been saved.").wait_for()

    # First the payment fails, and then the model that should say so.
    shop, outage = server.folder / "shop.db", server.folder / "outage"
    orders = shop.read_bytes()
    shop.write_text("not a database")
    outage.touch()
    press(manager, "Approve")
    manager.get_by_text("The refund did not finish.").wait_for()
    customer.get_by_text("The assistant failed.").wait_for()
    shop.write_bytes(orders)
    outage.unlink()

    ask_for_refund(customer, "Please refund 1042")
    press(manager, "Approve")
    customer.get_by_text("$48 is on its way").wait_for()


def test_a_long_link_pushes_nothing_out_of_sight_on_a_phone_or_a_desktop(server, visit):
    page = ask_for_refund(visit(server.manager_url), f"Refund 1042 https://shop.test/{'x' * 900}")
    page.locator(".request").wait_for()
    for width in (1280, 390):
        page.set_viewport_size({"width": width, "height": 800})
        decline, aside = (
            page.get_by_text("Decline").bounding_box(),
            page.locator("aside").bounding_box(),
        )
        assert decline["x"] + decline["width"] < aside["x"] + aside["width"] <= width
        assert decline["y"] + decline["height"] < aside["y"] + 300
        assert page.evaluate("document.documentElement.scrollWidth") == width


def test_with_no_arguments_a_refund_is_played_through_a_restart():
    done = subprocess.run([sys.executable, MAIN], capture_output=True, text=True, check=True)
    assert "Approved. $48 is on its way back to you." in done.stdout
