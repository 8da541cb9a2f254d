"""The official conformance suite, with our client and with our server."""

import functools
import json
import re
import subprocess
import time
from pathlib import Path

import httpx2
import jwt
import pytest
import trio
from mcp.client import oauth

from trio_agent import File, Image, ToolContext, ToolError, ToolFailedError, define_tool, tool
from trio_agent.integrations.mcp import create_server, current_caller, open_tools

from .mcp_programs import call, node, serving

pytestmark = pytest.mark.server


async def run_suite(folder, *arguments):
    """For each scenario, the checks that it did not pass."""
    command = node("conformance", *arguments, "--suite", "all", "--output-dir", folder)
    done = await trio.run_process(
        command, check=False, capture_stdout=True, stderr=subprocess.STDOUT
    )
    problems = {}
    for path in folder.rglob("checks.json"):
        name = re.sub(r"-\d{4}-\d\d-\d\dT.*", "", str(path.parent.relative_to(folder)))
        checks = json.loads(path.read_text())
        problems[name] = [each for each in checks if each["status"] in ("FAILURE", "WARNING")]
        if not any(each["status"] == "SUCCESS" for each in checks):
            problems[name].append({"id": "nothing succeeded", "status": "FAILURE"})
    assert set(re.findall(rb'bound {"address":"(.*?)"', done.stdout)) <= {b"127.0.0.1"}
    assert problems, done.stdout.decode()
    return problems


async def visit(url):
    """Plays the browser. The suite's authorization server redirects at once."""
    async with httpx2.AsyncClient(follow_redirects=True, trust_env=False) as http:
        await http.get(url)


async def find_issuer(url):
    async with httpx2.AsyncClient(trust_env=False) as http:
        where = httpx2.URL(url).copy_with(path="/.well-known/oauth-protected-resource/mcp")
        return (await http.get(where)).json()["authorization_servers"][0]


async def choose_auth(scenario, url, given):
    """What an application would set up for each scenario, given its credentials."""

    async def sign(context):
        claims = {"iss": given["client_id"], "sub": given["client_id"], "aud": issuer}
        claims |= {"exp": int(time.time()) + 600, "jti": "1"}
        return jwt.encode(claims, given["private_key_pem"], given["signing_algorithm"])

    async def exchange(context):
        form = {
            "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
            "requested_token_type": "urn:ietf:params:oauth:token-type:id-jag",
            "subject_token_type": "urn:ietf:params:oauth:token-type:id_token",
            "subject_token": given["idp_id_token"],
            "audience": context.issuer,
            "resource": context.resource,
        }
        async with httpx2.AsyncClient(trust_env=False) as http:
            return (await http.post(given["idp_token_endpoint"], data=form)).json()["access_token"]

    # The SDK takes these two servers for unsafe, unless it is told to trust them.
    settings = {
        "allow_fixed_redirect_uri": scenario == "auth/basic-cimd",
        "skip_issuer_metadata_validation": scenario == "auth/2025-03-26-oauth-metadata-backcompat",
    }
    if given:
        issuer = await find_issuer(url)
        settings["client"] = oauth.RegisteredClient(
            issuer=issuer,
            client_id=given["client_id"],
            client_secret=given.get("client_secret"),
            assertion_provider=sign if "private_key_pem" in given else None,
        )
    if "client-credentials" in scenario:
        settings |= {"grant": oauth.client_credentials, "scopes": []}
    if "cross-app" in scenario:
        settings |= {"grant": oauth.jwt_bearer(exchange), "scopes": []}
    return oauth.BrowserAuth(
        "trio-agent",
        open_url=visit,
        client_metadata_url="https://conformance-test.local/client-metadata.json",  # only an id
        server_settings={url: oauth.ServerSettings(**settings)},
    )


async def play_client(scenario, url, given):
    auth = await choose_auth(scenario, url, given) if scenario.startswith("auth/") else None
    async with open_tools(url, auth=auth, on_elicit=lambda _: True) as tools:
        for each in tools:
            numbers = dict.fromkeys(each.parameters.get("required", ()), 2)
            assert (await call(tools, each.id, **numbers)).outcome == "completed"


async def test_our_client_passes_the_client_scenarios(tmp_path):
    async def take_over(stream):
        line = b""
        while not line.endswith(b"\n"):
            line += await stream.receive_some()
        scenario, url, given = line.decode().split(" ", 2)
        async with one_at_a_time:
            try:
                await play_client(scenario, url, json.loads(given))
            except (ConnectionError, ToolFailedError) as error:
                errors[scenario] = str(error)

    errors, one_at_a_time = {}, trio.Lock()
    async with trio.open_nursery() as nursery:
        serve = functools.partial(trio.serve_tcp, take_over, 0, host="127.0.0.1")
        port = (await nursery.start(serve))[0].socket.getsockname()[1]
        command = f"bash {Path(__file__).parent}/mcp_programs/handover.sh {port}"
        problems = await run_suite(tmp_path, "client", "--command", command, "--timeout", "300000")
        nursery.cancel_scope.cancel()
    assert len(problems) == 26
    # A busy machine can make the client reconnect late, but never early.
    problems["sse-retry"] = [
        check
        for check in problems["sse-retry"]
        if check["id"] != "client-sse-retry-timing"
        or check.get("details", {}).get("tooEarly", True)
    ]
    assert {name: checks for name, checks in problems.items() if checks} == {}
    assert errors.keys() == {"auth/resource-mismatch", "auth/scope-retry-limit"}


def giving(id, value):
    return define_tool(id=id, description="Gives a fixed result.", execute=lambda input: value)


def asking(id, **fields):
    async def ask(input):
        form = {"type": "object", "properties": fields}
        return str(await current_caller().elicit(input.get("message", "Fill this in."), form))

    return define_tool(id=id, description="Asks the user.", execute=ask)


def titled(*values):
    return [{"const": value, "title": value.title()} for value in values]


@tool(id="test_error_handling")
async def fail():
    """Fails."""
    raise ToolError("It failed.")


@tool(id="test_tool_with_logging")
async def log():
    """Logs."""
    for step in ("started", "processing", "completed"):
        await current_caller().log(step)


@tool(id="test_tool_with_progress")
async def progress(context: ToolContext):
    """Reports progress."""
    for done in (0, 50, 100):
        context.emit_progress({"progress": done, "total": 100})
        await trio.sleep(0.05)


@tool(id="test_sampling")
async def sample(prompt: str):
    """Asks the client's model."""
    return await current_caller().sample(prompt)


IMAGE, TEXT = Image(b"\x89PNG", "image/png"), File(b"Some text.", "text/plain")
OPTIONS = {"type": "string", "enum": ["option1", "option2", "option3"]}
TOOLS = [
    *(fail, log, progress, sample),
    giving("test_simple_text", "Some text."),
    giving("test_image_content", IMAGE),
    giving("test_audio_content", File(b"RIFF", "audio/wav")),
    giving("test_embedded_resource", TEXT),
    giving("test_multiple_content_types", ["Some text.", IMAGE, TEXT]),
    asking("test_elicitation", username={"type": "string"}, email={"type": "string"}),
    asking(
        "test_elicitation_sep1034_defaults",
        name={"type": "string", "default": "John Doe"},
        age={"type": "integer", "default": 30},
        score={"type": "number", "default": 95.5},
        status={"type": "string", "enum": ["active", "inactive", "pending"], "default": "active"},
        verified={"type": "boolean", "default": True},
    ),
    asking(
        "test_elicitation_sep1330_enums",
        untitledSingle=OPTIONS,
        titledSingle={"type": "string", "oneOf": titled("value1", "value2")},
        legacyEnum={"type": "string", "enum": ["opt1", "opt2"], "enumNames": ["One", "Two"]},
        untitledMulti={"type": "array", "items": OPTIONS},
        titledMulti={"type": "array", "items": {"anyOf": titled("value1", "value2")}},
    ),
    define_tool(
        id="json_schema_2020_12_tool",
        description="Has a schema with definitions.",
        parameters={
            "$schema": "https://json-schema.org/draft/2020-12/schema",
            "type": "object",
            "$defs": {"address": {"type": "object"}},
            "properties": {"address": {"$ref": "#/$defs/address"}},
            "additionalProperties": False,
        },
        execute=lambda input: "ok",
    ),
]


async def test_our_server_passes_all_but_the_scenarios_that_the_manual_lists(tmp_path):
    async with serving(create_server(TOOLS)) as url:
        problems = await run_suite(tmp_path, "server", "--url", url)
    assert len(problems) == 32
    not_served = re.compile("server-(resources|prompts|completion|server-sse-polling)")
    served = {name: checks for name, checks in problems.items() if not not_served.match(name)}
    assert len(served) == 19
    assert {name: checks for name, checks in served.items() if checks} == {}
