import json

import pytest

from trio_agent._cli.terminal import Terminal

from .conftest import STORE, call, done


def said(messages):
    return [message.get("content") for message in messages if message.get("content")]


@pytest.mark.parametrize("args", [(), STORE])
def test_the_conversation_and_its_state_carry_from_turn_to_turn(chat, model, args):
    replies = [call("count")], ["One", "."], [call("count", "c2")], ["Two."]
    result = chat("first\n\nsecond", *replies, args=args)
    assert (result.status, result.err) == (0, "")
    assert said(model.requests[-1]) == ["first", "1", "One.", "second", "2"]
    assert '"counting"' in result.out
    assert "\nOne.\n" in result.out


def test_a_file_from_windows_can_be_piped_in(chat, model):
    chat("\ufeffcafé\r\n/exit\r\nunread\r\n", ["ok"])
    assert [said(request) for request in model.requests] == [["café"]]


@pytest.mark.parametrize(
    ("answers", "effects", "told"),
    [
        ("y", ["refund 5"], "refunded"),
        ("n too much", [], "Error: The call was rejected: too much"),
        ('e {"amount": 2}', ["refund 2"], "refunded"),
        ("\nNo", [], "Error: The call was rejected."),
        ("n\xa0too much", [], "Error: The call was rejected: too much"),
    ],
)
def test_only_a_plain_yes_or_a_valid_edit_approves(chat, model, answers, effects, told):
    result = chat(f"go\n{answers}\n", [call("refund", amount=5)], ["ok"])
    assert (result.status, done(), said(model.requests[-1])) == (0, effects, ["go", told])


@pytest.mark.parametrize("wrong", ["yes but not now", "e {", 'e {"amount": "2"}'])
def test_after_a_wrong_answer_a_scripts_next_line_approves_nothing(chat, wrong):
    result = chat(f"go\n{wrong}\ny\n", [call("refund", amount=5)], ["ok"])
    assert result.complaint.startswith("an answer was wrong, so nothing was decided: ")
    assert done() == []


@pytest.mark.parametrize("typed", ["go\n", "go\n\n", "go\ny\n"])
def test_the_end_of_input_approves_nothing(chat, typed):
    result = chat(typed, [call("refund", amount=5), call("refund", "c2", amount=6)])
    assert result.complaint == "the input ended at a question, so nothing was decided"
    assert done() == []


def test_an_approval_shows_the_whole_input(chat):
    input = {"note": "x" * 100_000 + "\nthe end", "amount": 987}
    out = chat("go\n", [call("refund", **input)]).out
    assert json.loads(out.partition("needs approval\n")[2]) == input


def test_a_person_is_asked_for_a_manual_result_until_it_is_valid(chat, model, monkeypatch):
    monkeypatch.setattr(Terminal, "interactive", True)
    result = chat('go\nheavy\n"heavy"\nNaN\n12\n', [call("weigh")], ["ok"])
    assert result.out.count("Not decided") == 3
    assert said(model.requests[-1]) == ["go", "12"]


def test_a_sub_agents_call_is_approved_like_any_other(chat):
    replies = [call("shop", input="pay")], [call("refund", amount=5)], ["paid"], ["ok"]
    result = chat("go\ny\n", *replies, agent="app:boss")
    assert "refund [c1/c1] needs approval" in result.out
    assert (result.status, done()) == (0, ["refund 5"])


def test_a_sub_agents_calls_are_shown_under_the_call_that_runs_it(chat):
    replies = [call("shop", input="count")], [call("count")], ["inner text"], ["ok"]
    out = chat("go\n", *replies, agent="app:boss").out
    assert "│ ┌   ↳ count" in out
    assert out.count('"counting"') == 1


def test_without_a_store_the_user_supplies_a_delivery(chat, model):
    result = chat('go\n"T-1"\n', [call("book")], ["ok"])
    assert "ticket [c1/ticket] waits for a delivery" in result.out
    assert (result.status, said(model.requests[-1])) == (0, ["go", "T-1"])


def test_a_message_to_a_waiting_run_is_queued_for_that_run(cli, chat):
    result = chat("go\nhurry\n/continue\n", [call("book", nap=3600)], args=STORE)
    assert (result.status, result.out.count("The run wakes at"), done()) == (0, 3, ["held"])
    [run] = json.loads(cli("runs", *STORE, "--json").out)
    assert "  hurry" in cli("show", run["id"], *STORE).out


def test_a_review_shows_the_calls_that_accepting_would_run(chat, model):
    result = chat("go\nnot that\ny\n", [call("count")], ["ok"], agent="app:reviewed")
    assert "count [c1] goes ahead if the reply is accepted" in result.out
    assert said(model.requests[-1]) == [
        "go",
        "Error: Not run: a person replied instead.",
        "not that",
    ]


def test_a_failed_turn_is_one_line_and_the_chat_goes_on(chat, model):
    result = chat("first\nsecond\n", 400, ["ok"])
    assert "400" in result.complaint
    assert "second" in said(model.requests[-1])[-1]
    assert "first" in str(model.requests[-1])


def test_a_call_that_failed_is_asked_about_when_the_turn_is_continued(chat, model):
    failing = call("echo", text="boom", then="raise")
    result = chat('go\n/continue\ny\n/continue\n"by hand"\n', [failing], ["ok"])
    assert result.out.count("was interrupted") == 2
    assert result.err.count("RuntimeError: boom") == 2
    assert said(model.requests[-1]) == ["go", "by hand"]


def test_retries_and_the_models_mistakes_are_shown(chat):
    out = chat("go\n", 503, [call("nope")], ["ok"]).out
    assert "attempt 2, after" in out
    assert "there is no tool named 'nope'" in out


def test_a_key_comes_from_the_variable_that_is_named(chat, model, monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-0123456789")
    chat("go\n", ["ok"], args=("--api-key-env", "MY_KEY"))
    assert model.keys == ["Bearer sk-0123456789"]
