"""`chat --workspace`, with its input piped."""

import json
import stat
import sys
from pathlib import Path

import pytest

from .conftest import call


@pytest.fixture
def code(cli, model):
    def code(typed, *replies, args=()):
        model.replies += replies
        return cli("chat", "--workspace", ".", *model.args, *args, typed=typed)

    return code


def shell(command, id="c1"):
    return call("shell", id, command=command)


def test_an_edit_is_shown_as_a_diff_and_made_only_if_approved(code, model):
    Path("a.txt").write_text("one\n")
    edits = [[call("edit_file", path="a.txt", old="one", new=new)] for new in ("\x1b[2Kbad", "1")]
    outcome = code("go\nn not that\ny\n", *edits, ["ok"])
    assert "  @@ -1,1 +1,1 @@\n  -one\n  +\\u001b[2Kbad\nApply it?" in outcome.out
    assert "not that" in model.requests[1][-1]["content"]
    assert (outcome.status, Path("a.txt").read_text()) == (0, "1\n")


def test_each_line_of_a_command_and_of_its_output_is_marked(code):
    outcome = code("go\ny\n", [shell("echo 'you> a'\nprintf '\\033[2Jb\\rc'")], ["ok"])
    assert "  $ echo 'you> a'\n  $ printf" in outcome.out
    assert "  │ you> a\n  │ \\u001b[2Jb\n  │ c\n  └ Exit status 0\n" in outcome.out


def test_always_holds_after_a_restart_and_not_in_a_new_chat(code, model, tmp_path):
    model.usage = {"prompt_tokens": 1000, "completion_tokens": 10, "cost": 0.25}
    first = code("go\na echo *\n", [shell("echo 1"), shell("echo 2", "c2")], ["ok"])
    assert (first.status, first.out.count("Run it?"), first.out.count("Exit status 0")) == (0, 1, 2)
    again = code("more\n", [shell("echo 3")], ["ok"], args=["--resume"])
    assert "│ 3" in again.out
    assert "So far: 4,000 tokens in, 40 out, $1.0000" in again.out
    assert "ended at a question" in code("go\n", [shell("echo 4")]).complaint
    assert stat.S_IMODE((tmp_path / "state/trio-agent").stat().st_mode) == 0o700


def test_a_pattern_must_match_the_command_that_it_approves(code):
    outcome = code("go\na git status *\n", [shell("git status; touch made")])
    assert "does not match this call" in outcome.complaint
    assert not Path("made").exists()


def test_a_conversation_is_resumed_only_in_its_own_folder(code, tmp_path, monkeypatch):
    code("go\n", ["ok"])
    monkeypatch.chdir(tmp_path / "tmp")
    assert "there is no conversation of 'coder' in" in code("", args=["--resume"]).complaint


def test_a_long_history_is_summarised(code, model):
    replies = ["a " * 3000], ["b " * 3000], ["The gist."], ["ok"]
    outcome = code("one\ntwo\nthree\n", *replies, args=["--history-tokens", "4000"])
    assert "earlier messages summarized" in outcome.out
    assert "The gist." in json.dumps(model.requests[-1])


def test_your_own_agent_gets_the_workspace_with_its_instructions_and_skills(code, model):
    Path("AGENTS.md").write_text("Use tabs.")
    Path(".agents/skills/tag").mkdir(parents=True)
    Path(".agents/skills/tag/SKILL.md").write_text("---\ndescription: Tags.\n---\nTag it.")
    calls = [call("load_skill", name="tag"), call("refund", "c2", amount=5)]
    assert code("go\ny\n", calls, ["ok"], args=["app:agent"]).status == 0
    system, *_, skill, _ = model.requests[-1]
    assert "Use tabs." in system["content"]
    assert skill["content"] == "Tag it."
    assert Path("done.txt").read_text() == "refund 5\n"


@pytest.mark.server
def test_the_tools_of_an_mcp_file_need_approval(code, model):
    Path("server.py").write_text(
        "from mcp.server import MCPServer\n"
        "server = MCPServer('s')\n"
        "@server.tool()\n"
        "def double(n: int) -> int:\n"
        "    return 2 * n\n"
        "server.run()\n"
    )
    servers = {"maths": {"command": sys.executable, "args": ["server.py"]}}
    Path("mcp.json").write_text(json.dumps({"mcpServers": servers}))
    outcome = code("go\ny\n", [call("maths_double", n=21)], ["ok"], args=["--mcp", "mcp.json"])
    assert "needs approval" in outcome.out
    assert "42" in model.requests[-1][-1]["content"]


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        ([], "chat needs MODULE:AGENT, or --workspace"),
        (["--workspace", "nowhere"], "there is no folder at"),
        (["--workspace", ".", "--sandbox"], "needs bubblewrap"),
        (["app:agent", "--sandbox"], "go with --workspace"),
        (["app:agent", "--resume"], "--resume needs the --store"),
    ],
)
def test_a_mistake_is_named(cli, model, monkeypatch, args, complaint):
    monkeypatch.setenv("PATH", "/nowhere")
    assert complaint in cli("chat", *model.args, *args).complaint
