import io
import json
import logging
import sys
import unicodedata

from hypothesis import given, settings, strategies as st

from trio_agent._cli.terminal import Terminal, clip, visible

from .conftest import STORE, call

HOSTILE = "a\x1b]0;title\x07\x1b[2J\x9b31m\x08\x7f\r\u202e\u2066\u200f\U000e0041z"
_DIRECTIONS = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}


def controls(text):
    return {
        character
        for character in set(text) - {"\n", "\t"}
        if unicodedata.category(character) in ("Cc", "Cs", "Zl", "Zp")
        or unicodedata.bidirectional(character) in _DIRECTIONS
        or character in "\u200e\u200f\u061c\U000e0041"
    }


def test_no_character_of_unicode_comes_out_as_a_control():
    everything = "".join(map(chr, range(sys.maxunicode + 1)))
    assert len(controls(HOSTILE)) == 10
    assert controls(visible(everything)) == set()


def test_ordinary_text_is_untouched():
    text = "café\t日本語 👩\u200d💻 می\u200cخواهم\n"  # noqa: RUF001
    assert visible(text) == text


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text(HOSTILE + "\n", max_size=4)))
def test_a_stream_looks_the_same_wherever_it_is_cut(pieces):
    cut, whole = io.StringIO(), io.StringIO()
    terminal = Terminal(cut)
    for piece in pieces:
        terminal.flow(piece)
    Terminal(whole).flow("".join(pieces))
    assert cut.getvalue() == whole.getvalue()
    assert not controls(cut.getvalue())


def test_clipping_counts_columns():
    clipped = [clip(text, 5) for text in ("abcde", "abcdef", "日本語", "a\nb")]
    assert clipped == ["abcde", "abcd…", "日本…", r"a\nb"]


def test_no_command_lets_a_control_character_through(cli, chat, model):
    calls = [
        call("echo", "1", text=HOSTILE),
        call("echo", "2", text=HOSTILE, then="refuse"),
        call(HOSTILE, "3"),
        call("refund", HOSTILE, amount=1, note=HOSTILE),
    ]
    failing = call("echo", "5", text=HOSTILE, then="raise")
    results = [chat("go\n", [*HOSTILE, *calls], args=STORE)]
    run = json.loads(cli("runs", *STORE, "--json").out)[0]["id"]
    model.replies.append([failing])
    results += [
        cli("show", run, *STORE),
        cli("resume", run, "app:agent", *STORE, *model.args, "--approve", HOSTILE),
        cli("show", run, *STORE),
        cli("show", HOSTILE, *STORE),
        cli("show", run, *STORE, "--json"),
    ]
    for result in results:
        assert "]0;title" in result.out + result.err
        assert not controls(result.out + result.err)
    assert json.loads(results[-1].out)["journal"][2]["response"]["text"] == HOSTILE


def test_what_is_logged_is_made_visible_too(cli, capsys):
    cli("--help")
    logging.Logger("alone").error(HOSTILE)
    assert capsys.readouterr().err == visible(HOSTILE) + "\n"
