import pytest

from tests.toolsets.workspaces import call, new_process, run_in, told, waiting
from trio_agent import Message
from trio_agent.stores import open_store
from trio_agent.testing import ScriptedClient
from trio_agent.toolsets import allow_command, allow_edits, allow_pattern, is_allowed


async def test_writes_and_commands_wait_for_approval_and_reads_do_not(tmp_path):
    changes = [
        call("write_file", path="a", content=""),
        call("edit_file", path="a", old="a", new="b"),
        call("shell", command="touch b"),
        call("start_job", command="touch c"),
    ]
    reads = [call("list_files"), call("search_files", pattern="a"), call("read_file", path="a")]
    run = await run_in(tmp_path, reads, changes, require_approval=True)
    assert waiting(run) == [each.id for each in changes]
    assert list(tmp_path.iterdir()) == []


async def ask_about_commands(input, context):
    return context.tool_call.name == "shell"


@pytest.mark.parametrize("rule", [lambda input: "command" in input, ask_about_commands])
async def test_a_function_chooses_what_needs_approval(tmp_path, rule):
    calls = [call("write_file", path="a", content=""), call("shell", command="true")]
    assert waiting(await run_in(tmp_path, calls, require_approval=rule)) == [calls[1].id]


async def test_an_allowance_survives_restarts_and_stays_in_its_conversation(tmp_path):
    async with open_store(f"sqlite:///{tmp_path}/runs.db") as store:

        async def say(conversation, *replies):
            options = {"store": store, "conversation": conversation, "require_approval": True}
            return await run_in(tmp_path, *replies, **options)

        run = await say("ann", call("shell", command="echo 1"))
        async with new_process(tmp_path) as agent:
            await agent.continue_run(
                await store.load(run.id),
                client=ScriptedClient(call("shell", command="echo 2"), "ok"),
                store=store,
                approvals=waiting(run),
                human_input=allow_pattern("echo *"),
            )
        run = await say("ann", call("shell", command="echo 3"), call("shell", command="echo; ls"))
        assert told(run) == [f"{n}\n[Exit status 0]" for n in (1, 2, 3)]
        assert run.status == "waiting_for_human"
        assert (await say("bob", call("shell", command="echo 3"))).status == "waiting_for_human"


async def test_allowing_edits_allows_no_command(tmp_path):
    calls = [call("write_file", path="a", content=""), call("shell", command="true")]
    run = await run_in(tmp_path, calls, require_approval=True, history=[allow_edits()])
    assert waiting(run) == [calls[1].id]


def covers(allowance, command):
    return is_allowed([allowance], "shell", {"command": command})


@pytest.mark.parametrize(
    "rest",
    [
        *("; rm -rf .", " && x", " || x", " | x", " & x", "\nx", "\rx", " > f", " < f", " <(x)"),
        *(" $(x)", " `x`", ' "$(x)"', ' "`x`"', " $X", " {a,b}", " \\\nx", " #'\nx #'", " 'a"),
        *(r" \'; x; \'", r' "\" "; x; " \""', " $'\\''; x #'", "x", "\u00a0x", "/../x"),
    ],
)
def test_nothing_can_be_smuggled_after_what_was_allowed(rest):
    allowances = allow_command("git status"), *map(allow_pattern, ["git status", "git status *"])
    assert all(covers(each, "git status") for each in allowances)
    assert not any(covers(each, "git status" + rest) for each in allowances)


def test_only_a_pattern_with_a_star_takes_more_arguments():
    assert covers(allow_pattern("pytest *"), """pytest  -k 'a or (b; c)' "x y" tests/*.py""")
    assert not covers(allow_pattern("pytest *"), "X=1 pytest")
    assert not covers(allow_pattern("pytest"), "pytest -q")
    assert not covers(allow_command("ls *"), "ls /")
    assert covers(allow_command("make && make test"), "make && make test")


@pytest.mark.parametrize("pattern", ["", "*", "git st*", "a; b *", "rm '*'", "'a"])
def test_a_pattern_that_is_not_one_is_refused(pattern):
    with pytest.raises(ValueError, match="a pattern is one program"):
        allow_pattern(pattern)


@pytest.mark.parametrize("role", ["user", "assistant", "tool"])
def test_the_words_of_an_allowance_allow_nothing(role):
    assert not covers(Message(role, allow_command("ls").text, id="msg_1"), "ls")
