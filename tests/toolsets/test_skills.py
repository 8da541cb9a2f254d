import pytest

from tests.toolsets.workspaces import call, new_process, told
from trio_agent import clear_tool_results, create_agent
from trio_agent.testing import ScriptedClient
from trio_agent.toolsets import skills

SKILL = "---\nname: release\ndescription: Cut a release.\n---\n\n# Steps\n\n---\nTag it.\n"


def write(folder, text=SKILL, name="SKILL.md", encoding="utf-8"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(text.encode(encoding))


async def test_a_skill_is_named_at_first_and_stays_once_it_is_loaded(tmp_path):
    write(tmp_path / "release", SKILL + "Then wait. " * 200)
    write(tmp_path / "release" / "notes", "x" * 3000, "a.txt")
    write(tmp_path, "private", "key.txt")
    client = ScriptedClient(
        call("load_skill", name="release"),
        call("read_skill_file", name="release", path="notes/a.txt"),
        call("read_skill_file", name="release", path="../key.txt"),
        call("load_skill", name="../release"),
        "ok",
    )
    agent = create_agent(id="a", tools=[skills(tmp_path)], shape_history=clear_tool_results(50))
    loaded, read, outside, unknown = told(await agent.run("go", client=client))
    assert client.requests[0].instructions.endswith("\n- release: Cut a release.")
    assert loaded.startswith("# Steps\n\n---\nTag it.")
    assert loaded.endswith("notes/a.txt]")
    assert "is outside" in outside
    assert unknown == "There is no skill '../release'. The skills are: release"
    sent = [message.text for message in client.requests[-1].messages]
    assert (loaded in sent, read.startswith("xxx"), read in sent) == (True, True, False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", " \n"])
def test_a_skill_is_read_however_it_was_saved(tmp_path, encoding, end):
    write(tmp_path, f"\n{SKILL}".replace("\n", end), encoding=encoding)
    [skill] = skills(tmp_path).skills.values()
    assert (skill.name, skill.description) == ("release", "Cut a release.")
    assert skill.instructions.split() == ["#", "Steps", "---", "Tag", "it."]


@pytest.mark.parametrize(
    "written",
    [
        "Use when: bug #3",
        "\xa0|\n\xa0Use when: bug #3",
        '"Use when: bug #3"',
        ">\n  Use when:\n  bug #3",
        "Use when:\n  bug #3",
    ],
)
def test_a_description_is_read_as_people_write_it(tmp_path, written):
    write(tmp_path / "fix", f"---\ndescription: {written}\nmetadata:\n  a: b\n---\nGo.")
    assert skills(tmp_path).skills["fix"].description == "Use when: bug #3"


def test_a_skill_with_a_mistake_is_reported_and_the_rest_are_used(tmp_path, caplog):
    write(tmp_path / "elsewhere")
    (folder := tmp_path / "skills").mkdir()
    (folder / "a").symlink_to(tmp_path / "elsewhere")
    (folder / "loop").symlink_to(folder)
    write(folder / "b" / "again")
    write(folder / "c", "# No front matter")
    write(folder / "d", "---\nname: [\n---\n")
    write(folder / "e", "---\nname: e\n---\n")
    write(folder / "f", SKILL + "é", encoding="cp1252")
    found = skills(folder)
    assert list(found.skills) == ["release"]
    wanted = ["same name", "must start with", "not valid YAML", "needs a name and a", "not UTF-8"]
    for words, reason in zip(wanted, found.failures.values(), strict=True):
        assert words in reason
        assert reason in caplog.text
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        skills(tmp_path / "missing")


async def instructions(folder, **options):
    async with new_process(folder, **options) as agent:
        await agent.run("go", client=(client := ScriptedClient("ok")))
    return client.requests[0].instructions


async def test_agents_md_becomes_instructions_unless_it_links_outside(tmp_path, caplog):
    write(tmp_path, "Use tabs.\r\n", "AGENTS.md", "utf-16")
    assert (await instructions(tmp_path)).endswith("says:\n\nUse tabs.")
    assert "tabs" not in await instructions(tmp_path, agents_md=False)
    (inner := tmp_path / "inner").mkdir()
    (inner / "AGENTS.md").symlink_to(tmp_path / "AGENTS.md")
    assert "tabs" not in await instructions(inner)
    assert "AGENTS.md is outside the folder" in caplog.text
