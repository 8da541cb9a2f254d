"""What each provider's errors mean: when to wait, when to give up, and what to tell the user."""

import httpx2
import pytest
import trio

from trio_agent import AgentError, ContextWindowError, ModelError, create_agent
from trio_agent.clients import open_client
from trio_agent.stores import MemoryStore

from .replies import TEXT, body
from .server import HELLO, Collector

AGENT = create_agent(id="a")


class Replies:
    """A mock transport's handler. The last reply repeats."""

    def __init__(self, *replies):
        self.replies, self.times = list(replies), []

    def __call__(self, request):
        self.times.append(trio.current_time())
        status, value, *headers = self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]
        return httpx2.Response(status, json=value, headers=dict(*headers))

    def client(self, model="chat:m"):
        return open_client(model, "http://127.0.0.1:1", "k-1", transport=httpx2.MockTransport(self))


async def error_for(*reply):
    async with Replies(reply).client() as client:
        with pytest.raises(ModelError) as caught:
            await client.generate(HELLO)
    return caught.value


def saying(message, **fields):
    return {"error": {"message": message, **fields}}


def gemini_quota(quota_id):
    details = [
        {
            "@type": "type.googleapis.com/google.rpc.QuotaFailure",
            "violations": [{"quotaId": quota_id}],
        },
        {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "20s"},
    ]
    message = "You exceeded your current quota, please check your plan and billing details."
    return saying(message, code=429, status="RESOURCE_EXHAUSTED", details=details)


@pytest.mark.parametrize("wrap", [lambda error: error, lambda error: [error]])
async def test_a_wait_that_is_only_in_the_body_is_kept_to(autojump_clock, wrap):
    limited = wrap(gemini_quota("GenerateRequestsPerMinutePerProjectPerModel"))
    replies = Replies((429, limited), (200, body("chat")))
    async with replies.client() as client:
        assert (await AGENT.run("Hi", client=client)).output == TEXT
    assert 20 <= replies.times[1] - replies.times[0] < 26


@pytest.mark.parametrize(
    ("status", "value", "cause"),
    [
        (429, gemini_quota("GenerateRequestsPerDayPerProjectPerModel-FreeTier"), "daily quota"),
        (429, saying("Rate limit reached on tokens per day (TPD)"), "daily quota"),
        (429, saying("Rate limit exceeded: free-models-per-day"), "daily quota"),
        (429, {"message": "Too many tokens per day, please wait."}, "daily quota"),
        (429, saying("Your project has exceeded its monthly spending cap."), "billing limit"),
        (429, saying("Your prepayment credits are depleted."), "no credit"),
        (429, saying("", type="usage_limit_reached"), "billing limit"),
        (429, saying("Insufficient balance", code="1113"), "no credit"),
        (400, saying("", code="billing_hard_limit_reached"), "billing limit"),
        (400, saying("Your credit balance is too low to access the API."), "no credit"),
        (400, saying("You have reached your specified API usage limits."), "billing limit"),
        (402, {}, "no credit"),
        (400, saying("Bad", details=[{"reason": "API_KEY_INVALID"}]), "Check the API key"),
        (200, {"error": "Unexpected endpoint or method. Returning 200 anyway"}, "base_url.*/v1"),
    ],
)
async def test_what_waiting_cannot_fix_takes_one_request_and_says_why(status, value, cause):
    replies = Replies((status, value))
    async with replies.client() as client:
        with pytest.raises(ModelError, match=cause) as caught:
            await AGENT.run("Hi", client=client)
        assert not client.is_cooling_down()
    assert (type(caught.value), len(replies.times)) == (ModelError, 1)


@pytest.mark.parametrize("protocol", ["responses", "messages"])
@pytest.mark.parametrize("sink", [None, Collector()])
async def test_a_wrong_path_with_status_200_gives_the_same_advice_everywhere(protocol, sink):
    async with Replies((200, {"error": "Unexpected endpoint"})).client(f"{protocol}:m") as client:
        with pytest.raises(ModelError, match="base_url") as caught:
            await client.generate(HELLO, sink)
    assert not caught.value.retryable


FULL_WINDOWS = """\
This model's maximum context length is 8192 tokens
Requested token count exceeds the model's maximum context length of 9
input length and max_tokens exceed context limit
over the model's maximum context limit
Input tokens exceed the configured limit of 272000 tokens
Input validation error: `inputs` tokens + `max_new_tokens` must be <= 4096
the request exceeds the available context size
The file exceeds the maximum number of tokens allowed
Current length is 9000 while limit is 8192
The maximum input length is 8192 tokens
Input too long: 9 input tokens, limit is 8
Input is too long for requested model.
Too many input tokens. Max input tokens: 8192
Input Tokens Exceeded: Number of input tokens exceeds maximum length
too many tokens: total number of tokens in the prompt cannot exceed 4081
Malformed input request: #/prompt: expected maxLength: 42000, actual: 50000
prompt: length: 1..2048
Prompt has too many tokens
length limit exceeded
Input text length should not exceed 1024
prompt tokens (9) exceed model maximum (8)
Request payload size exceeds the limit
string too long. Expected a string with maximum length 1048576
Please reduce the length of the messages or completion
exceeded max context length by 9 tokens
Your request exceeded model token limit: 8192
This model's maximum prompt length is 131072
""".splitlines()


async def test_every_known_wording_of_a_full_window_is_recognized():
    values = [
        *map(saying, FULL_WINDOWS),
        {"object": "error", "type": "invalid_request_prompt_too_long", "code": "3059"},
        saying("提示词超长", code="1261"),
        saying("Provider returned error", metadata={"raw": '{"message": "prompt is too long"}'}),
    ]
    replies = Replies(*((status, value) for value in values for status in (400, 200)))
    async with replies.client() as client:
        for value in values:
            for _ in range(2):
                with pytest.raises(AgentError) as caught:
                    await client.generate(HELLO)
                assert type(caught.value) is ContextWindowError, value


@pytest.mark.parametrize(
    ("status", "value"),
    [
        (429, {"message": "Too many tokens, please wait before trying again."}),
        (400, saying("Invalid 'user': string too long. Expected a string with maximum length 64")),
        (400, {"message": "#/toolConfig/tools/0/toolSpec/name: expected maxLength: 64"}),
    ],
)
async def test_a_rate_limit_or_another_long_field_is_not_a_full_window(status, value):
    assert type(await error_for(status, value)) is ModelError


@pytest.mark.parametrize("status", [502, 200])
async def test_a_generation_id_and_a_request_id_are_both_kept(status):
    value = {"error": "upstream_error", "generation_id": "G-1"}
    error = await error_for(status, value, {"x-request-id": "R-1"})
    assert (error.request_id, error.diagnostics["generation_id"]) == ("R-1", "G-1")
    error = await error_for(status, value | {"request_id": "B-1"}, {"x-request-id": "R-1"})
    assert (error.request_id, error.diagnostics["x-request-id"]) == ("B-1", "R-1")


async def test_a_validation_error_does_not_repeat_the_request_in_its_message():
    complaint = {"loc": ["body", "seed"], "msg": "Not permitted", "input": "my private text"}
    error = await error_for(422, {"detail": [complaint]})
    assert ("seed" in str(error), "private" in str(error)) == (True, False)


async def test_a_failed_runs_ids_are_in_the_saved_run():
    reply = 400, {"error": "validation_error", "generation_id": "G-1"}, {"x-request-id": "R-1"}
    store = MemoryStore()
    async with Replies(reply).client() as client:
        with pytest.raises(ModelError) as caught:
            await AGENT.run("Hi", client=client, store=store)
    saved = (await store.load(caught.value.run.id)).to_json()
    assert ("G-1" in saved, "R-1" in saved) == (True, True)
