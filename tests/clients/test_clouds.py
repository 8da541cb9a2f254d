"""Addresses and credentials on Google's and Amazon's clouds. No request leaves the machine."""

import hashlib
import hmac
import json
import sys
import threading
from urllib.parse import quote

import httpx2
import pytest
import trio

from trio_agent import ModelError
from trio_agent.clients import AwsSigner, GoogleSigner, Price, open_client

from .native import converse, gemini
from .replies import body
from .server import HELLO, Collector, serve, whole

SECRET = "wJalr-secret"


async def sent(model, *arguments, sink=None, **options):
    """Return the HTTP request that a client sends to a mock transport."""

    def respond(request):
        requests.append(request)
        path = request.url.path
        if "enerateContent" in path or "converse" in path:
            write = converse if "converse" in path else gemini
            return httpx2.Response(200, json=write({"text": "OK"}))
        return httpx2.Response(200, json=body("chat" if "chat" in path else "messages"))

    requests = []
    options = {"prices": Price(0, 0), "transport": httpx2.MockTransport(respond), **options}
    async with open_client(model, *arguments, **options) as client:
        await client.generate(HELLO, sink)
    return requests[0]


STUDIO = "https://generativelanguage.googleapis.com/v1beta"
EXPRESS = "https://aiplatform.googleapis.com/v1beta1/publishers/google"


@pytest.mark.parametrize(
    ("model", "base_url", "url"),
    [
        ("google:models/m", None, f"{STUDIO}/models/m:generateContent"),
        ("gemini:m?x#", None, f"{STUDIO}/models/m%3Fx%23:generateContent"),
        ("gemini:m", "http://127.0.0.1", "http://127.0.0.1/v1beta/models/m:generateContent"),
        ("gemini:m", f"{STUDIO}/openai/", f"{STUDIO}/openai/chat/completions"),
        ("vertex:m", None, f"{EXPRESS}/models/m:generateContent"),
        ("bedrock:arn:a/b", "http://127.0.0.1", "http://127.0.0.1/model/arn%3Aa%2Fb/converse"),
    ],
)
async def test_a_key_is_sent_in_the_protocols_header_to_the_models_address(model, base_url, url):
    request = await sent(model, base_url, "k")
    assert str(request.url) == url
    header = ("x-goog-api-key", "k") if "Content" in url else ("authorization", "Bearer k")
    assert header in request.headers.items()


async def test_geminis_key_from_the_environment_goes_only_to_google(monkeypatch):
    with pytest.raises(ModelError, match="GEMINI_API_KEY"):
        await sent("gemini:m")
    monkeypatch.setenv("GEMINI_API_KEY", "k")
    requests = [await sent("gemini:m", base_url) for base_url in (None, "https://example.com")]
    assert [request.headers.get("x-goog-api-key") for request in requests] == ["k", None]


async def test_a_stream_has_an_address_of_its_own():
    request = await sent("gemini:m", "http://127.0.0.1/v1?a=b", "k", sink=Collector())
    assert request.url.raw_path == b"/v1/models/m:streamGenerateContent?a=b&alt=sse"
    request = await sent("bedrock:m", "http://127.0.0.1", "k", sink=Collector())
    assert request.url.path == "/model/m/converse-stream"


async def test_a_models_name_cannot_climb_out_of_its_path():
    with pytest.raises(ModelError, match="not a model's name"):
        await sent("vertex:endpoints/../../other", api_key="k")


@pytest.fixture
def aws_keys(monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "AKID")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    monkeypatch.setenv("AWS_SESSION_TOKEN", "session-token")


def signature_v4(received, region):
    """Compute the header from what the server received, as Amazon's documentation describes."""
    names = ["content-type", "host", "x-amz-date", "x-amz-security-token"]
    canonical = [
        *("POST", quote(received.target), ""),
        *(f"{name}:{received.headers[name]}" for name in names),
        *("", ";".join(names), hashlib.sha256(received.raw).hexdigest()),
    ]
    time = received.headers["x-amz-date"]
    scope = f"{time[:8]}/{region}/bedrock/aws4_request"
    digest = hashlib.sha256("\n".join(canonical).encode()).hexdigest()
    key = f"AWS4{SECRET}".encode()
    for text in [*scope.split("/"), f"AWS4-HMAC-SHA256\n{time}\n{scope}\n{digest}"]:
        key = hmac.digest(key, text.encode(), "sha256")
    fields = f"Credential=AKID/{scope}, SignedHeaders={';'.join(names)}, Signature={key.hex()}"
    return f"AWS4-HMAC-SHA256 {fields}"


async def test_a_signature_is_valid_for_the_bytes_that_arrive(aws_keys, monkeypatch):
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    echo = whole({"message": "Bad token session-token"}, 403)
    async with serve(echo) as server, open_client("bedrock:a.b-v1:0", server.url) as client:
        with pytest.raises(ModelError, match=r"Bad token \[redacted\]"):
            await client.generate(HELLO)
    (received,) = server.requests
    assert received.headers["authorization"] == signature_v4(received, "eu-west-1")


async def test_the_region_comes_from_the_address_or_the_profile(aws_keys, monkeypatch, tmp_path):
    with pytest.raises(ModelError, match="AWS_REGION"):
        await sent("bedrock:m")
    (tmp_path / "config").write_text("[default]\nregion = ap-south-1\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    given = "https://bedrock-runtime.us-west-2.amazonaws.com"
    for base_url, region in ((None, "ap-south-1"), (given, "us-west-2")):
        request = await sent("bedrock:m", base_url)
        assert request.url.host == f"bedrock-runtime.{region}.amazonaws.com"
        assert f"/{region}/bedrock/" in request.headers["authorization"]


async def test_bedrocks_key_from_the_environment_goes_only_to_bedrock(monkeypatch):
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    with pytest.raises(ModelError, match="No AWS credentials"):
        await sent("bedrock:m")
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", "k")
    own, other = "https://bedrock-runtime.us-west-2.amazonaws.com", "https://a.s3.amazonaws.com"
    requests = [await sent("bedrock:m", base_url) for base_url in (None, own, other)]
    assert [r.headers.get("authorization") for r in requests] == ["Bearer k", "Bearer k", None]


async def test_credentials_that_hang_block_neither_the_loop_nor_a_cancellation():
    entered, release = threading.Event(), threading.Event()

    class Slow:
        def get_frozen_credentials(self):
            entered.set()
            release.wait(60)

    try:
        async with trio.open_nursery() as nursery:
            signer = AwsSigner(Slow(), "us-east-1")
            nursery.start_soon(lambda: sent("bedrock:m", "http://127.0.0.1", signer=signer))
            assert await trio.to_thread.run_sync(entered.wait, 60)
            nursery.cancel_scope.cancel()
        assert nursery.cancel_scope.cancelled_caught
    finally:
        release.set()


@pytest.fixture
def service_account(monkeypatch, tmp_path):
    """Return a function that sets up default credentials, whose tokens come from `token_uri`."""
    from cryptography.hazmat.primitives import serialization as formats
    from cryptography.hazmat.primitives.asymmetric import rsa

    def set_up(token_uri):
        key = rsa.generate_private_key(65537, 2048).private_bytes(
            formats.Encoding.PEM, formats.PrivateFormat.PKCS8, formats.NoEncryption()
        )
        account = {"type": "service_account", "project_id": "p-1", "client_email": "a@example.com"}
        account |= {"private_key": key.decode(), "token_uri": token_uri}
        (tmp_path / "account.json").write_text(json.dumps(account))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "account.json"))

    return set_up


TOKEN = whole({"access_token": "token-1", "expires_in": 3600}, headers={"connection": "close"})


async def test_default_credentials_name_the_project_and_give_a_token(service_account, monkeypatch):
    monkeypatch.setenv("GOOGLE_CLOUD_LOCATION", "us-east5")
    # The token server runs on this event loop, so a refresh that blocked the loop would hang.
    async with serve(TOKEN) as tokens:
        service_account(tokens.url)
        to_gemini = await sent("vertex:gemini-3-pro")
        to_claude = await sent("vertex:claude-haiku-4-5@20251001", sink=Collector())
        elsewhere = await sent("vertex:gemini-3-pro", "https://example.com")
    root = (
        "https://us-east5-aiplatform.googleapis.com/{}/projects/p-1/locations/us-east5/publishers"
    )
    assert to_gemini.url == root.format("v1beta1") + "/google/models/gemini-3-pro:generateContent"
    claude = "/anthropic/models/claude-haiku-4-5@20251001:streamRawPredict"
    assert to_claude.url == root.format("v1") + claude
    headers = [each.headers.get("authorization") for each in (to_gemini, to_claude, elsewhere)]
    assert headers == ["Bearer token-1", "Bearer token-1", None]
    fields = json.loads(to_claude.content)
    assert (fields["anthropic_version"], "model" in fields) == ("vertex-2023-10-16", False)


async def test_requests_share_one_refresh_and_a_refused_one_says_why(service_account):
    refusal = whole({"error": "invalid_grant"}, 400, {"connection": "close"})
    signer = GoogleSigner()
    async with serve(refusal, TOKEN) as tokens:
        service_account(tokens.url)
        with pytest.raises(ModelError, match="invalid_grant") as caught:
            await sent("vertex:m", "http://127.0.0.1", signer=signer)
        async with trio.open_nursery() as nursery:
            for _ in range(4):
                nursery.start_soon(lambda: sent("vertex:m", "http://127.0.0.1", signer=signer))
    assert (caught.value.retryable, len(tokens.requests)) == (False, 2)


async def test_missing_google_credentials_are_named():
    with pytest.raises(ModelError, match="No Google credentials"):
        await sent("vertex:m")


@pytest.mark.parametrize(
    ("location", "host"), [("", "aiplatform"), ("eu", "aiplatform.eu.rep"), ("a.b/c", None)]
)
async def test_an_access_token_may_be_given_as_the_key(monkeypatch, location, host):
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "p")
    monkeypatch.setenv("GOOGLE_CLOUD_LOCATION", location)
    if host is None:
        with pytest.raises(ModelError, match="GOOGLE_CLOUD_LOCATION"):
            await sent("vertex:m", api_key="ya29.a")
        return
    request = await sent("vertex:m", api_key="ya29.a")
    assert request.url.host == f"{host}.googleapis.com"
    assert request.headers["authorization"] == "Bearer ya29.a"
    assert "x-goog-api-key" not in request.headers


@pytest.mark.parametrize(
    ("extra", "module"), [("bedrock", "botocore.auth"), ("vertex", "google.auth")]
)
async def test_a_missing_extra_is_named(extra, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"trio-agent\[{extra}\]"):
        await sent(f"{extra}:m")
