import codecs
import os
import signal
import subprocess
import sys

import pytest
import trio
from hypothesis import given, settings, strategies as st

from tests.toolsets.workspaces import call, new_process, run_in, told, until, use, waiting
from trio_agent import File, Image, Run, ToolError, create_agent
from trio_agent.stores import open_store
from trio_agent.testing import ScriptedClient, call_tool
from trio_agent.toolsets import code_mode, open_workspace
from trio_agent.toolsets._folder import Folder
from trio_agent.toolsets._text import TextFile

CHANGED = "a.txt has changed since it was read. Read it again first. Nothing was written."


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / "a.txt").write_text("one\ntwo\nthree\n")
    (tmp_path / "project-secrets").mkdir()
    (tmp_path / "project-secrets" / "key.txt").write_text("private")
    return folder


@pytest.fixture
async def workspace(folder):
    async with open_workspace(folder) as workspace:
        yield workspace


async def test_a_file_is_read_by_lines(workspace):
    said = await use(workspace, "read_file", path="a.txt", first_line=2, max_lines=1)
    assert said.startswith("two\n[Lines 2-2 of 3; for more, use first_line=3; version ")
    assert (
        await use(workspace, "read_file", path="a.txt", first_line=4) == "a.txt has only 3 lines."
    )


async def test_a_page_and_its_lines_are_bounded(workspace, folder):
    (folder / "long.txt").write_text(("x" * 20_000 + "\n") * 50)
    said = await use(workspace, "read_file", path="long.txt")
    assert "[10,000 more characters on this line]" in said
    assert "[Lines 1-9 of 50; for more, use first_line=10;" in said


async def test_images_and_pdfs_are_attached_by_their_content(workspace, folder):
    (folder / "shot").write_bytes(png := b"\x89PNG\r\n\x1a\n\0")
    (folder / "a.pdf").write_bytes(pdf := b"%PDF-1.7\n\0")
    (folder / "pointer.png").write_text("version https://git-lfs\n")
    read = [await call_tool(workspace["read_file"], {"path": p}) for p in ("shot", "a.pdf")]
    assert [each.attachments for each in read] == [
        (Image(png, "image/png", name="shot"),),
        (File(pdf, "application/pdf", name="a.pdf"),),
    ]
    assert (await use(workspace, "read_file", path="pointer.png")).startswith("version https")


async def test_what_cannot_be_read_gets_a_clear_answer(workspace, folder):
    (folder / "a.bin").write_bytes(b"\0\1\2")
    (folder / "loop").symlink_to("loop")
    os.mkfifo(folder / "pipe")
    with (folder / "huge.log").open("wb") as file:
        file.truncate(2**34)
    for path, answer in {
        "a.bin": "is a binary file of 3 bytes",
        "huge.log": "is too large: it has 17,179,869,184 bytes",
        "pipe": "is not a regular file",
        "loop": "is a link that cannot be followed",
        ".": "is a folder",
        "b.txt": "does not exist",
        "a\0": "is not a valid path",
    }.items():
        assert answer in await use(workspace, "read_file", path=path)
        assert answer in await use(workspace, "edit_file", path=path, old="a", new="b")


async def test_no_path_leaves_the_folder(workspace, folder):
    secrets = folder.with_name("project-secrets")
    (folder / "file").symlink_to(secrets / "key.txt")
    (folder / "dir").symlink_to(secrets)
    (folder / "dangling").symlink_to(secrets / "new.txt")
    paths = ["../project-secrets/key.txt", str(secrets / "key.txt"), "file", "dir/key.txt"]
    for path in [*paths, "dangling", "dir/new/new.txt", "new/../../new.txt"]:
        for name, input in {
            "read_file": {},
            "write_file": {"content": "x"},
            "edit_file": {"old": "private", "new": "x"},
            "list_files": {},
            "search_files": {"pattern": "."},
        }.items():
            assert "is outside the folder" in await use(workspace, name, path=path, **input)
    assert "private" not in await use(workspace, "search_files", pattern="private")
    assert await use(workspace, "list_files") == "a.txt\ndangling\ndir\nfile"
    assert [(p.name, p.read_text()) for p in secrets.iterdir()] == [("key.txt", "private")]


def test_a_link_that_appears_after_the_check_is_not_followed(folder):
    confined = Folder.at(folder)
    place = confined.locate("sub/key.txt")
    (folder / "sub").symlink_to(folder.with_name("project-secrets"))
    with pytest.raises(ToolError, match="Cannot use"):
        confined.read(place)
    with pytest.raises(ToolError, match="Cannot use"):
        confined.write(place, b"x")


async def test_a_link_inside_the_folder_stays_a_link(workspace, folder):
    (folder / "link").symlink_to("a.txt")
    await use(workspace, "edit_file", path=str(folder / "link"), old="two", new="2")
    assert (folder / "link").is_symlink()
    assert (folder / "a.txt").read_text() == "one\n2\nthree\n"


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
async def test_a_change_keeps_line_ends_mark_and_mode(workspace, folder, end, encoding):
    def saved(text):
        return ("\ufeff" + text.replace("\n", end)).encode(encoding)

    (file := folder / "a.txt").write_bytes(saved("één\ntwo\nthree"))
    file.chmod(0o751)
    assert (await use(workspace, "read_file", path="a.txt")).startswith("één\ntwo\nthree\n[")
    await use(workspace, "edit_file", path="a.txt", old="één\ntwo", new="1\n2\n2½")
    assert file.read_bytes() == saved("1\n2\n2½\nthree")
    await use(workspace, "write_file", path="a.txt", content="new\n")
    assert (file.read_bytes(), file.stat().st_mode & 0o777) == (saved("new\n"), 0o751)


async def test_an_edit_leaves_other_bytes_as_they_were(workspace, folder):
    (file := folder / "a.txt").write_bytes(b"caf\xe9\r\ntwo\nthree\r\nfour\n")
    assert "not UTF-8" in await use(workspace, "read_file", path="a.txt")
    await use(
        workspace,
        "edit_file",
        path="a.txt",
        old="caf\ufffd\ntwo\nthree",
        new="caf\ufffd\ntwo\n3\n3",
    )
    assert "only ASCII" in await use(workspace, "edit_file", path="a.txt", old="two", new="é")
    assert file.read_bytes() == b"caf\xe9\r\ntwo\n3\r\n3\r\nfour\n"


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(*[st.text("ab\n", max_size=4)] * 5, st.sampled_from(["\n", "\r\n", "\r"]))
def test_an_edit_is_a_replacement_in_the_text_that_was_shown(before, a, b, after, new, end):
    text, old = f"\n{before}{a}#{b}{after}", f"{a}#{b}"
    file = TextFile.decode(codecs.BOM_UTF8 + text.replace("\n", end).encode(), "f")
    wanted = text.replace(old, new).replace("\n", end)
    assert file.edited(old, new, "f").encode() == codecs.BOM_UTF8 + wanted.encode()


@pytest.mark.parametrize(
    ("old", "answer"),
    [("four", "not found"), ("aa", "occurs 2 times"), ("b", "lines 2 and 3"), ("", "is empty")],
)
async def test_missing_or_ambiguous_text_is_refused(workspace, folder, old, answer):
    (folder / "a.txt").write_text("aaa\nb\nb\n")
    assert answer in await use(workspace, "edit_file", path="a.txt", old=old, new="x")
    assert (folder / "a.txt").read_text() == "aaa\nb\nb\n"


async def test_a_write_that_fails_leaves_the_old_file_and_no_draft(workspace, folder, monkeypatch):
    def full_disk(_descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    assert "No space left" in await use(workspace, "write_file", path="a.txt", content="new")
    assert [(p.name, p.read_text()) for p in folder.iterdir()] == [("a.txt", "one\ntwo\nthree\n")]


KILLED_WRITE = """
import os, pathlib, sys
from trio_agent.toolsets._folder import Folder
setattr(os, sys.argv[2], lambda *_, **__: os.kill(os.getpid(), 9))
Folder.at(sys.argv[1]).write(pathlib.Path("a.txt"), b"new")
"""


async def test_a_killed_write_leaves_no_draft_or_one_that_its_rerun_removes(workspace, folder):
    async def files_after_a_kill_in(function):
        command = [sys.executable, "-c", KILLED_WRITE, folder, function]
        assert (await trio.run_process(command, check=False)).returncode == -signal.SIGKILL
        return len(os.listdir(folder))

    assert [await files_after_a_kill_in(each) for each in ("fsync", "replace")] == [1, 2]
    await use(workspace, "write_file", path="a.txt", content="new")
    assert [(p.name, p.read_text()) for p in folder.iterdir()] == [("a.txt", "new")]


async def test_a_system_with_no_unnamed_files_can_still_write(workspace, folder, monkeypatch):
    monkeypatch.delattr(os, "O_TMPFILE")
    await use(workspace, "write_file", path="a.txt", content="new")
    assert [(p.name, p.read_text()) for p in folder.iterdir()] == [("a.txt", "new")]


async def test_a_file_is_whole_while_it_is_written_and_after_sigkill(folder):
    program = """
import itertools, pathlib, sys
from trio_agent.toolsets._folder import Folder
for letter in itertools.cycle([b"a", b"b"]):
    Folder.at(sys.argv[1]).write(pathlib.Path("big"), letter * 2**20)
"""
    file, seen = folder / "big", set()
    process = await trio.lowlevel.open_process([sys.executable, "-c", program, folder])
    try:
        await until(file.exists)
        await until(lambda: seen.update(file.read_bytes() for _ in range(20)) or len(seen) > 1)
    finally:
        process.kill()
    assert await process.wait() == -signal.SIGKILL
    assert seen | {file.read_bytes()} == {b"a" * 2**20, b"b" * 2**20}


@pytest.mark.parametrize(
    "change",
    [
        call("edit_file", path="./a.txt", old="one", new="1"),
        call("write_file", path="a.txt", content="1"),
    ],
)
async def test_a_change_during_a_pause_is_noticed_after_a_restart(folder, change):
    run = await run_in(folder, call("read_file", path="a.txt"), change, require_approval=True)
    times = (file := folder / "a.txt").stat()
    file.write_text("one\nTWO\nthree\n")
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    async with new_process(folder) as agent:
        run = await agent.continue_run(
            Run.from_json(run.to_json()), client=ScriptedClient("ok"), approvals=waiting(run)
        )
    assert (told(run)[-1], file.read_text(), run.state) == (CHANGED, "one\nTWO\nthree\n", None)


@pytest.mark.parametrize("changed", [False, True])
async def test_what_one_reply_has_read_and_edited_is_known_after_a_restart(folder, changed):
    edits = [call("edit_file", path="a.txt", old=each, new=each.upper()) for each in ("one", "two")]
    run = await run_in(folder, [call("read_file", path="a.txt"), *edits], require_approval=True)
    for id in waiting(run):
        async with new_process(folder) as agent:
            run = Run.from_json(run.to_json())
            run = await agent.continue_run(run, client=ScriptedClient("ok"), approvals=[id])
        if changed and run.pause:
            (folder / "a.txt").write_text("two of theirs")
    assert (folder / "a.txt").read_text() == ("two of theirs" if changed else "ONE\nTWO\nthree\n")


async def test_what_was_read_belongs_to_its_conversation(folder, tmp_path):
    async with (
        open_store(f"sqlite:///{tmp_path}/runs.db") as store,
        new_process(folder, require_approval=False) as agent,
    ):

        async def last_result(conversation, *calls):
            client = ScriptedClient(*calls, "ok")
            return told(
                await agent.run("go", client=client, store=store, conversation=conversation)
            )[-1]

        edit = call("edit_file", path="a.txt", old="one", new="1")
        await last_result("ann", call("read_file", path="a.txt"))
        assert "Edited" in await last_result(
            "bob", call("edit_file", path="a.txt", old="two", new="2")
        )
        assert await last_result("ann", edit) == CHANGED
        assert "Edited" in await last_result("ann", call("read_file", path="a.txt"), edit)


@pytest.mark.parametrize("shown", ["print(text)", "{'a': text}"])
async def test_what_a_script_has_shown_of_a_file_is_known_in_the_next_run(folder, shown):
    read = call("run_code", code=f"text = await read_file(path='a.txt')\n{shown}")
    write = call("run_code", code="await write_file(path='a.txt', content='mine')")
    client = ScriptedClient(read, "ok", write, "ok")
    async with open_workspace(folder, require_approval=False) as workspace:
        agent = create_agent(id="coder", tools=[code_mode(workspace)])
        run = await agent.run("Read it", client=client)
        (folder / "a.txt").write_text("theirs")
        run = await agent.run("Rewrite it", client=client, history=run.messages)
    assert CHANGED in told(run)[-1]
    assert (folder / "a.txt").read_text() == "theirs"


async def test_the_edits_of_one_reply_follow_one_another(folder):
    edits = [call("edit_file", path="a.txt", old=each, new=each.upper()) for each in ("one", "two")]
    await run_in(folder, call("read_file", path="a.txt"), edits, "ok", tool_concurrency=4)
    assert (folder / "a.txt").read_text() == "ONE\nTWO\nthree\n"


async def test_parallel_runs_lose_no_edit(workspace, folder):
    (folder / "a.txt").write_text("".join(f"<{n}>" for n in range(10)))
    async with trio.open_nursery() as nursery:
        for n in range(10):
            input = {"path": "a.txt", "old": f"<{n}>", "new": str(n)}
            nursery.start_soon(call_tool, workspace["edit_file"], input)
    assert (folder / "a.txt").read_text() == "0123456789"


async def test_a_preview_is_a_diff_that_git_applies(workspace, folder):
    (folder / "a.txt").write_text("".join(f"{n}\n" for n in range(30)) + "end")
    changes = [
        call("edit_file", path="a.txt", old="29\nend", new="end\n"),
        call("write_file", path="b.txt", content="new\n"),
        call("edit_file", path="a.txt", old="missing", new=""),
        call("shell", command="true"),
    ]
    run = await create_agent(id="a", tools=[workspace]).run("go", client=ScriptedClient(changes))
    edit, new, *rest = [await workspace.preview(each) for each in run.pause.pending_tool_calls]
    assert (new, rest) == ("--- /dev/null\n+++ b.txt\n@@ -0,0 +1,1 @@\n+new\n", [None, None])
    await trio.run_process(
        ["git", "apply", "-p0"], stdin=edit.encode(), cwd=folder, stderr=subprocess.DEVNULL
    )
    assert (folder / "a.txt").read_text().endswith("27\n28\nend\n")


async def test_listing_and_searching_leave_out_what_git_ignores(workspace, folder):
    for path, text in {
        ".gitignore": "*.log\nbuild/\n!\n",
        ".git/config": "two",
        "build/out.py": "two",
        "src/.gitignore": "!keep.log\n",
        "src/keep.log": "TWO",
        "src/other.log": "two",
        "src/deep/b.py": "one\r\ntwo\r\n",
        "src/c.bin": "two\0",
    }.items():
        await use(workspace, "write_file", path=path, content=text)
    assert await use(workspace, "list_files", glob="src/**/*.log") == "src/keep.log"
    assert await use(workspace, "list_files", glob="*.py") == "src/deep/b.py"
    assert await use(workspace, "list_files", path="build") == "build/out.py"
    found = await use(workspace, "search_files", pattern="(?i)^two$")
    assert found.startswith(
        "a.txt:2: two\nsrc/keep.log:1: TWO\nsrc/deep/b.py:2: two\n[Files not searched: 1."
    )


@pytest.mark.parametrize(
    ("glob", "found"),
    [
        ("*.{ts,tsx}", ["src/a.ts", "src/ui/lib/b.tsx"]),
        ("{src,docs}/**/*.{md,ts}", ["docs/c.md", "src/a.ts"]),
        ("src/*", ["src/a.ts"]),
        ("./src/**", ["src/a.ts", "src/ui/lib/b.tsx"]),
        ("src/**/lib/**/*.tsx", ["src/ui/lib/b.tsx"]),
    ],
)
async def test_a_glob_means_what_it_does_in_a_shell(workspace, glob, found):
    for path in ("src/a.ts", "src/ui/lib/b.tsx", "docs/c.md"):
        await use(workspace, "write_file", path=path, content="")
    assert (await use(workspace, "list_files", glob=glob)).splitlines() == found


async def test_a_glob_with_too_many_choices_is_refused(workspace):
    assert "over 100 choices" in await use(workspace, "list_files", glob="{a,b}" * 50)


async def test_a_search_is_bounded_whatever_the_pattern(workspace, folder):
    (folder / "a.txt").write_text(("a" * 500 + "!\n") * 300)
    assert await use(workspace, "search_files", pattern="^(a+)+$") == "No lines match."
    assert "not a regular expression" in await use(workspace, "search_files", pattern="f(")
    *lines, note = (await use(workspace, "search_files", pattern=r"\ba")).splitlines()
    assert (len(lines), lines[0]) == (200, "a.txt:1: " + "a" * 300 + "…")
    assert note.startswith("[These are the first 200 matches.")


async def test_a_change_during_a_scripts_approval_is_noticed(workspace, folder):
    code = "await read_file(path='a.txt')\nawait write_file(path='a.txt', content='mine')"
    agent = create_agent(id="a", tools=[code_mode([workspace])])
    client = ScriptedClient(call("run_code", code=code), "ok")
    run = await agent.run("go", client=client)
    (folder / "a.txt").write_text("theirs")
    run = await agent.continue_run(run, client=client, approvals=waiting(run))
    assert (CHANGED in told(run)[0], (folder / "a.txt").read_text()) == (True, "theirs")


async def test_what_a_sub_agent_changes_must_be_read_again(folder):
    async with new_process(folder, require_approval=False) as inner:
        outer = create_agent(id="outer", tools=[*inner.tools, inner.as_tool(description="Codes.")])
        client = ScriptedClient(
            call("read_file", path="a.txt"),
            call("coder", input="go"),
            call("edit_file", path="a.txt", old="one", new="1"),
            "done",
            call("edit_file", path="a.txt", old="two", new="2"),
            "ok",
        )
        assert told(await outer.run("go", client=client))[-1] == CHANGED


async def test_a_file_name_that_is_not_text_fails_no_listing(workspace, folder):
    (folder / os.fsdecode(b"caf\xe9.txt")).write_text("two")
    assert await use(workspace, "list_files") == "a.txt\ncaf\ufffd.txt"
