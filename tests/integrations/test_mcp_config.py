"""`open_servers`, and the files that editors write."""

import json
import socket
import sys
import time

import pytest
import trio

from tests.tools.test_process import alive
from trio_agent import create_agent
from trio_agent.integrations.mcp import open_servers
from trio_agent.integrations.mcp._config import read_config
from trio_agent.testing import ScriptedClient

from .mcp_programs import call, command, run_call

AWKWARD = {"command": sys.executable, "args": command("awkward", "#")[1:]}

VS_CODE = """\ufeff{
  // Comments and trailing commas are allowed.
  "inputs": [{"type": "promptString", "id": "key"}, {"id": "region", "default": "eu"}],
  "servers": {
    "local": {
      "type": "stdio",
      "command": "${userHome}${/}server",
      "args": ["${workspaceFolder}/data", "${workspaceFolderBasename}", 80,],
      "envFile": "${workspaceFolder}/.env",
      "env": {"KEY": "${input:key}", "REGION": "${input:region}", "OPTIONAL": "${env:UNSET}",
              "PORT": 1, "DEBUG": true, "NONE": null},
    },
    /* "old": {"command": "x"}, */
    "remote": {"type": "sse", "url": "http://127.0.0.1:1/a//b", "headers": {"a": "b ${env:KEY}"}},
  },
}"""


def test_a_vs_code_file_is_read_with_its_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.setenv("KEY", "${input:key}")
    (tmp_path / ".vscode").mkdir()
    (tmp_path / ".vscode/mcp.json").write_text(VS_CODE)
    (tmp_path / ".env").write_text('export A="b c" # note\nKEY=overridden\n')
    config = read_config(tmp_path / ".vscode/mcp.json", None, {"key": "k"})
    local, remote = map(config.options, config.entries)
    assert local["server"] == ["/home/ada/server", f"{tmp_path}/data", tmp_path.name, "80"]
    assert local["env"] == {"A": "b c", "KEY": "k", "REGION": "eu", "PORT": "1", "DEBUG": "true"}
    assert local["cwd"] == tmp_path
    assert (remote["server"], remote["transport"]) == ("http://127.0.0.1:1/a//b", "sse")
    assert remote["headers"] == {"a": "b ${input:key}"}


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ({"command": "npx -y 'a b'"}, ["npx", "-y", "a b"]),
        ({"command": "my tools/run", "args": None}, ["my tools/run"]),
        ({"command": "a", "args": ["~/b", "${SET}", "${UNSET:-c}"]}, ["a", "/home/b", "set", "c"]),
        ({"command": "a", "args": ["X:${OWN}"], "env": {"OWN": "key"}}, ["a", "X:${OWN}"]),
        ({"command": "a", "args": ["${SET}"], "env": {"SET": "${SET}"}}, ["a", "set"]),
    ],
)
@pytest.mark.parametrize("nest", [lambda s: {"mcpServers": s}, lambda s: {"mcp": {"servers": s}}])
def test_commands_are_read_as_people_write_them(entry, words, nest, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home")
    monkeypatch.setenv("SET", "set")
    (tmp_path / "my tools/run").mkdir(parents=True)
    assert read_config(nest({"s": entry}), tmp_path, {}).options("s")["server"] == words


async def test_servers_that_are_down_or_miswritten_do_not_stop_the_rest(tmp_path, caplog):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        broken = {
            "No such file": {"command": str(tmp_path / "missing")},
            "ConnectError": {"url": f"http://127.0.0.1:{refusing.getsockname()[1]}"},
            "connect_timeout": {"command": "sleep", "args": ["600"]},
            "${UNSET}, which is not set": {"command": "a", "args": ["${UNSET}"]},
            "needs the input 'key'": {"command": "a", "env": {"K": "${input:key}"}},
            "args must be an array": {"command": "a", "args": "b"},
            "neither a command nor a url": {},
            "sandbox": {**AWKWARD, "sandboxEnabled": True},
            "an http(s) URL": {"url": "ws://127.0.0.1"},
        }
        entries = {f"s{n}": entry for n, entry in enumerate(broken.values())}
        entries |= {"my files": AWKWARD, "off": {**AWKWARD, "disabled": True}}
        (tmp_path / "config.json").write_text(json.dumps({"mcpServers": entries}))
        options = {"s2": {"connect_timeout": 0.01}}
        async with open_servers(tmp_path / "config.json", options=options) as tools:
            assert list(tools.servers) == ["my files"]
            assert (await call(tools, "my_files_a_b")).result == "a_b"
    assert len(tools.failures) == len(broken)
    for n, why in enumerate(broken):
        assert why in str(tools.failures[f"s{n}"])
        assert f"'s{n}'" in caplog.text


def once_installed(then='exec "$@"'):
    """A server that fails until its folder has a file named `installed`."""
    script = f"echo $$ >>pids; test -e installed && {then}"
    entry = {"command": "sh", "args": ["-c", script, "sh", *command("awkward", "#")]}
    return {"servers": {"s": entry}}


async def take_turn(tools):
    client = ScriptedClient("done")
    await create_agent(id="a", tools=tools).run("go", client=client)
    return [each.id for each in client.requests[0].tools]


async def test_a_server_that_was_down_at_the_start_joins_a_later_turn(tmp_path, mock_clock):
    async with open_servers(once_installed(), workspace=tmp_path) as tools:
        for seconds in (0, 1, 1, 1, 3):  # it is tried again after one second, and after two more
            mock_clock.jump(seconds)
            assert (await take_turn(tools), list(tools.failures)) == ([], ["s"])
        assert len((tmp_path / "pids").read_text().split()) == 3
        (tmp_path / "installed").touch()
        mock_clock.jump(1)
        assert "s_a_b" in await take_turn(tools)
        assert (list(tools.servers), tools.failures) == (["s"], {})
        assert (await call(tools, "s_a_b")).result == "a_b"
    assert not any(map(alive, (tmp_path / "pids").read_text().split()))


async def test_a_retry_that_hangs_holds_up_one_turn_briefly_and_ends_with_the_block(
    tmp_path, mock_clock
):
    async with open_servers(once_installed("exec sleep 600"), workspace=tmp_path) as tools:
        (tmp_path / "installed").touch()
        mock_clock.jump(1)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(take_turn, tools)
            while len(pids := (tmp_path / "pids").read_text().split()) < 2:
                await trio.to_thread.run_sync(time.sleep, 0.01)
            mock_clock.jump(2)
        assert await take_turn(tools) == []
    assert not alive(pids[1])


async def test_a_mistake_that_a_retry_finds_is_kept_and_fails_no_run(tmp_path, mock_clock, caplog):
    options = {"s": {"exclude": ["lair"]}}
    async with open_servers(once_installed(), workspace=tmp_path, options=options) as tools:
        (tmp_path / "installed").touch()
        mock_clock.jump(1)
        assert await take_turn(tools) == []
    assert "exclude names" in str(tools.failures["s"])
    assert "gave up on the MCP server 's'" in caplog.text


async def test_servers_start_at_once_and_keep_their_own_ids_and_options(tmp_path):
    def once_both_started(mine, other):
        script = f'touch {mine}; until test -e {other}; do sleep 0.01; done; exec "$@"'
        return {"command": "sh", "args": ["-c", script, "sh", *command("awkward", "#")]}

    entries = {"x": once_both_started(1, 2), "x_a": once_both_started(2, 1)}
    entries["x"]["disabledTools"] = ["liar", "not listed"]
    options = {"x": {"require_approval": ["a_b"]}, "x_a": {"include": ["a_b"]}}
    async with open_servers({"servers": entries}, workspace=tmp_path, options=options) as tools:
        assert tools.failures == {}
        assert "x_liar" not in [tool.id for tool in tools]
        assert (await run_call(tools, "x_a_b")).status == "waiting_for_human"
        (other,) = tools.servers["x_a"]
        assert other.id.startswith("x-a-")
        assert (await call(tools, other.id)).result == "a_b"


@pytest.mark.parametrize("ending", ["error", "cancellation"])
async def test_every_server_is_gone_however_the_block_ends(ending, tmp_path):
    arguments = ["-c", 'echo $$ >>pids; exec "$@"', "sh", *command("awkward", "#")]
    config = {"mcpServers": dict.fromkeys("ab", {"command": "sh", "args": arguments})}  # noqa: RUF024
    with pytest.raises(KeyError if ending == "error" else trio.TooSlowError):  # noqa: PT012
        with trio.fail_after(600) as scope:
            async with open_servers(config, workspace=tmp_path):
                if ending == "error":
                    raise KeyError
                scope.deadline = 0
                await trio.sleep_forever()
    assert [alive(pid) for pid in (tmp_path / "pids").read_text().split()] == [False, False]


@pytest.mark.parametrize(
    ("config", "options", "why"),
    [
        ({"other": {}}, {}, "mcpServers"),
        ({"servers": {"a": AWKWARD}}, {"b": {}}, r"options names \['b'\]"),
        ({"servers": {"a": AWKWARD}}, {"a": {"exclude": ["lair"]}}, "exclude names"),
    ],
)
async def test_the_applications_own_mistakes_are_raised(config, options, why):
    with pytest.raises(ValueError, match=why):
        async with open_servers(config, options=options):
            pass
