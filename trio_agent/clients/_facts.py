"""What is known about providers and models, as data. Each rule names its source.

The codecs test no provider or model names: they ask `facts_for`. To support a new quirk, add a
field to `Facts` and a rule to `RULES`. Rules apply in order, so a later one overrides an earlier
one. Rules about a model come first, and hold behind any gateway. Rules about a provider follow.
"""

import re
from collections.abc import Mapping
from typing import Any, Literal

import attrs

from ._strict import ANTHROPIC_OUTPUT, ANTHROPIC_TOOL, OPENAI, Dialect

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


@attrs.frozen
class Facts:
    """What a request must respect. The defaults describe an unknown model on an unknown server.

    A pattern is a regular expression that must match a whole string.
    """

    # Schemas.
    tool_dialect: Dialect = OPENAI
    output_dialect: Dialect = OPENAI
    strict_tools: bool = True
    # The most tools that a request may have for any of them to be strict.
    max_strict_tools: int | None = None
    strict_output: bool = True
    # Whether there is a field for an output schema at all, beside tools, and in a stream.
    output_schema: bool = True
    output_schema_with_tools: bool = True
    output_schema_in_stream: bool = True
    # Whether that field takes a schema that cannot be enforced.
    loose_output_schema: bool = True
    # Whether the model reads the output schema. Some servers only constrain its sampling.
    sees_output_schema: bool = False
    # A pattern for the names of a tool's parameters.
    parameter_names: str = r"(?s).*"
    max_tool_description: int | None = None
    # Whether a tool can be given to the model at a result in the history.
    deferred_tools: bool = False

    # History.
    # A pattern for call ids.
    call_ids: str = r"(?s).+"
    alternating_roles: bool = True
    user_after_tool_result: bool = True
    # Fields that an assistant message with calls must have, with the value for when it has none.
    fields_beside_calls: Mapping[str, str] = attrs.Factory(dict)
    signed_calls: bool = False
    reasoning_may_end_turn: bool = False
    instructions_as_message: bool = False
    cache_marker: bool = False

    # Reasoning.
    reasons: bool = True
    reasons_by_default: bool = False
    # The values of `EFFORTS` that are accepted. When it is empty, any value is passed on.
    efforts: tuple[str, ...] = ()
    # When to ask for a readable summary of the reasoning.
    summaries: Literal["never", "always", "with_effort"] = "never"
    thinking_budget: bool = False
    thinking_off: str = "disabled"

    # Settings.
    sampling: Literal["always", "without_reasoning", "never"] = "always"
    limit_field: str = "max_tokens"
    default_limit: int = 8192
    # The highest output limit for which a request need not be streamed.
    max_unstreamed_limit: int = 21_333
    seed_field: str | None = "seed"
    stop_field: str | None = "stop"
    # A pattern for the stop sequences that may be sent, and how many may be.
    stop_sequences: str = r"(?s).+"
    max_stop_sequences: int | None = None
    stream_usage_field: bool = True
    storage_fields: bool = True
    # Optional fields that are never left out, even when a refusal mentions them.
    kept_fields: tuple[str, ...] = ()

    # Attachments. The first three are patterns for media types.
    image_types: str = r".*"
    document_types: str = r".*"
    audio_types: str = r"audio/.*"
    document_part: Literal["file", "image_url", "document_url"] = "file"
    audio_part: Literal["data_and_format", "base64", "url"] = "data_and_format"
    file_id_part: Literal["nested", "flat"] = "nested"
    document_urls: bool = True
    file_ids: bool = True
    attachments_in_results: bool = True

    # Only for Gemini and Converse.
    # A pattern for the media types that may go inside a tool's result.
    result_attachment_types: str = r"(?!)"
    # Whether a reply can show its hosted calls, which Gemini needs to combine them with tools.
    hosted_call_parts: bool = False
    result_status: bool = False
    forced_tool_choice: bool = True
    sends_reasoning_back: bool = True
    # Whether `additionalModelRequestFields` takes the fields of Anthropic's own API.
    anthropic_fields: bool = False
    # Otherwise, the JSON that sets an effort there, with %s for the effort.
    effort_fields: str | None = None


@attrs.frozen
class Rule:
    """Facts that hold where all three patterns match. An empty pattern matches everything."""

    source: str
    facts: Mapping[str, Any]
    # Matched against the whole name.
    provider: str
    protocol: str
    # Matched against the start of what `family_name` returns.
    model: str

    def applies(self, provider: str, protocol: str, model: str) -> bool:
        return bool(
            re.fullmatch(self.provider or ".*", provider)
            and re.fullmatch(self.protocol or ".*", protocol)
            and re.match(self.model, model)
        )


def _rule(
    source: str, provider: str = "", protocol: str = "", model: str = "", **facts: Any
) -> Rule:
    return Rule(source, facts, provider, protocol, model)


NOTHING = r"(?!)"
_PDF = "application/pdf"
_WEB_IMAGES = r"image/(png|jpeg|gif|webp)"
_OPENAI = "openai|azure"
_GPT = r"(ft:)?(gpt-(?!oss)|chatgpt|o\d)"
_GPT_REASONERS = r"o\d|gpt-[5-9]"
_MISTRAL = r".*(mistral|mixtral|codestral|devstral|magistral|ministral|pixtral|voxtral)"
_OPEN_WEIGHTS = _MISTRAL + r"|.*(llama|qwen|gemma|deepseek|gpt-oss|phi-?\d|glm|kimi|granite)"
_CLAUDE_4_0 = r"claude-(4-|(opus|sonnet)-4(-0|[-@]\d{8}|$))"
_CLAUDE_5_ON = r"claude-[a-z]+-([5-9]|latest|preview)"
_CLAUDE_4_7_ON = _CLAUDE_5_ON + r"|claude-[a-z]+-4-[7-9](?!\d)"
_NO_MINIMAL = ("none", "low", "medium", "high", "xhigh", "max")

# The versions that were read: pydantic-ai 2.85, litellm 1.115, openai 3.77, anthropic 2.25,
# mistralai 3.14, groq 1.7 and phaseo 3.0.
# "Gateway source" is apps/api in github.com/phaseoteam/Phaseo.
_PROFILES = "pydantic-ai, profiles/"
_PROVIDERS = "pydantic-ai, providers/"

RULES = (
    # Protocols.
    _rule(
        "openai SDK, ChatCompletionToolMessageParam and CompletionCreateParams",
        protocol="chat",
        max_stop_sequences=4,
        attachments_in_results=False,
    ),
    _rule(
        "vLLM and llama.cpp enforce the schema on every reply, so that no tool is ever called",
        protocol="chat",
        output_schema_with_tools=False,
    ),
    _rule(
        "openai SDK, ResponseCreateParams and ResponseInputAudioURLParam",
        protocol="responses",
        seed_field=None,
        stop_field=None,
        audio_part="url",
    ),
    _rule(
        "anthropic SDK, MessageCreateParams and its block types",
        protocol="messages",
        seed_field=None,
        stop_field="stop_sequences",
        stop_sequences=r"(?s)\s*\S.*",
        call_ids=r"[a-zA-Z0-9_-]+",
        efforts=_NO_MINIMAL,
        audio_types=NOTHING,
        document_types=_PDF,
        image_types=_WEB_IMAGES,
    ),
    # Claude, on any protocol, and anything else on Anthropic's protocol.
    *(
        _rule(
            "anthropic SDK, transform_schema; the API's 400, 'Property keys should match pattern'",
            protocol=protocol,
            model=model,
            tool_dialect=ANTHROPIC_TOOL,
            output_dialect=ANTHROPIC_OUTPUT,
            max_strict_tools=20,
            loose_output_schema=False,
            parameter_names=r"[a-zA-Z0-9_.-]{1,64}",
        )
        for protocol, model in (("messages", ""), ("", "claude"))
    ),
    _rule(
        _PROFILES + "anthropic.py",
        model="claude",
        efforts=_NO_MINIMAL,
        sampling="without_reasoning",
        sees_output_schema=True,
        output_schema_with_tools=True,
        image_types=_WEB_IMAGES,
        document_types=_PDF,
        audio_types=NOTHING,
    ),
    _rule(
        _PROFILES + "anthropic.py, max_output_tokens; thinking counts towards the limit",
        model=r"claude-[a-z]+-([4-9]|latest|preview)",
        default_limit=32_000,
    ),
    _rule(
        _PROFILES + "anthropic.py, supports_json_schema_output",
        model=_CLAUDE_4_0 + "|claude-3|claude-opus-4-1",
        output_schema=False,
        strict_tools=False,
        thinking_budget=True,
    ),
    _rule(
        "anthropic SDK, MODEL_NONSTREAMING_TOKENS",
        model=r"claude-(4-opus|opus-4(-[01]|[-@]\d{8}|$))",
        max_unstreamed_limit=8192,
    ),
    _rule(
        _PROFILES + "anthropic.py, supports_adaptive",
        model=r"claude-[a-z]+-4-5",
        thinking_budget=True,
    ),
    _rule(
        _PROFILES + "anthropic.py, supports_xhigh_effort",
        model=r"claude-[a-z]+-4-6",
        efforts=("none", "low", "medium", "high", "max"),
    ),
    _rule(
        _PROFILES + "anthropic.py, disallows_sampling_settings",
        model=_CLAUDE_4_7_ON,
        sampling="never",
    ),
    _rule(
        "anthropic SDK, ThinkingConfigAdaptiveParam.display",
        protocol="messages",
        model=_CLAUDE_4_7_ON,
        summaries="always",
    ),
    _rule(
        _PROFILES + "anthropic.py, thinking_enabled_by_default and thinking_always_enabled",
        model=_CLAUDE_5_ON,
        reasons_by_default=True,
        efforts=_NO_MINIMAL[1:],
    ),
    _rule(
        _PROFILES + "anthropic.py: the models from Claude 5 on that can turn thinking off",
        model=r"claude-((opus|sonnet)-5(-0|[-@]\d{8}|-v\d|:|$)|haiku-5-5)",
        efforts=_NO_MINIMAL,
    ),
    _rule(
        _PROFILES + "anthropic.py, disables_thinking_with_between_tools",
        protocol="messages",
        model="claude-sonnet-5-5",
        efforts=_NO_MINIMAL,
        thinking_off="between_tools",
    ),
    # OpenAI's models.
    _rule(
        _PROVIDERS + "openai.py; recorded requests with an output schema and no instructions",
        model=_GPT,
        sees_output_schema=True,
        alternating_roles=False,
        image_types=_WEB_IMAGES,
    ),
    _rule(
        _PROFILES + "openai.py, openai_model_profile",
        model=r"gpt-3|gpt-4(-|$)|gpt-4o-2024-05",
        output_schema=False,
    ),
    _rule(
        "OpenAI's guide to structured outputs, on the keywords that fine-tuned models lack",
        model="ft:",
        strict_tools=False,
        strict_output=False,
    ),
    _rule(
        _PROFILES + "openai.py, _REASONING_SUPPORT_BY_PREFIX and SAMPLING_PARAMS",
        model=_GPT_REASONERS,
        reasons_by_default=True,
        sampling="without_reasoning",
        summaries="always",
    ),
    *(
        _rule(_PROFILES + "openai.py, _REASONING_SUPPORT_BY_PREFIX", model=model, **facts)
        for model, facts in (
            (r"o\d", {"efforts": ("low", "medium", "high")}),
            (r"gpt-5(-|$)", {"efforts": ("minimal", "low", "medium", "high")}),
            (r"gpt-5\.\d|gpt-6(\.1-terra|-sol|-luna)", {"efforts": _NO_MINIMAL}),
            (r"gpt-5\.[1-5](?!\d)", {"efforts": _NO_MINIMAL[:-1]}),
            (r"gpt-5\.[1-4](?!\d|-pro|-chat)", {"reasons_by_default": False}),
            (r"gpt-5(\.1)?-codex", {"efforts": _NO_MINIMAL[1:4], "reasons_by_default": True}),
            (r"gpt-6(-astra|\.1-sol|\.[2-9])", {"efforts": _NO_MINIMAL[1:]}),
            (r"gpt-5\.[2-5]-pro", {"efforts": ("medium", "high", "xhigh")}),
            (r"gpt-5-pro", {"efforts": ("high",)}),
            (r"gpt-5\.\d-chat", {"efforts": ("medium",)}),
            (
                r"(ft:)?(gpt-[34]|chatgpt|gpt-5-chat)",
                {"reasons": False, "sampling": "always", "summaries": "never"},
            ),
            ("gpt-oss", {"efforts": ("low", "medium", "high")}),
        )
    ),
    _rule(
        "openai SDK, CompletionCreateParams: not all of these take max_tokens or stop",
        protocol="chat",
        model=_GPT_REASONERS,
        limit_field="max_completion_tokens",
        stop_field=None,
    ),
    _rule(
        _PROFILES + "openai.py, _INSTRUCTIONS_AFTER_INPUT_MODEL_PREFIXES",
        model=r"gpt-6\.[2-9]",
        instructions_as_message=True,
    ),
    # Other models.
    _rule(
        _PROFILES + "mistral.py; the chat templates of Mistral and Gemma",
        model=_MISTRAL + "|.*gemma",
        user_after_tool_result=False,
    ),
    _rule(
        _PROFILES + "mistral.py, tool_call_id_length", model=_MISTRAL, call_ids=r"[a-zA-Z0-9]{9}"
    ),
    _rule(
        _PROVIDERS + "openrouter.py, _MANDATORY_REASONING_MODEL_PREFIXES",
        model=r"gemini-(3\.[5-9]|[4-9])",
        efforts=EFFORTS[1:5],
    ),
    _rule(
        "Anthropic's table of OpenAI compatibility: response_format is ignored",
        provider="chat|anthropic",
        protocol="chat",
        model="claude",
        sees_output_schema=False,
    ),
    # Providers.
    _rule(
        "openai SDK, CompletionCreateParams; OpenAI's guide to file inputs",
        provider=_OPENAI,
        protocol="chat",
        limit_field="max_completion_tokens",
        output_schema_with_tools=True,
        call_ids=r".{1,40}",
        document_types=_PDF,
        document_urls=False,
        audio_types=r"audio/(wav|mpeg)",
    ),
    _rule(
        "OpenAI's 400 for a call_id that is too long or has other characters",
        provider=_OPENAI,
        protocol="responses",
        call_ids=r"[a-zA-Z0-9_-]{1,64}",
    ),
    _rule(
        _PROVIDERS + "azure.py; Azure's 400, 'function.description: string too long'",
        provider="azure",
        protocol="chat",
        document_types=NOTHING,
        max_tool_description=1024,
    ),
    _rule(
        "pydantic-ai, native_output_requires_schema_in_instructions: these do not set it",
        provider="azure|cerebras|gemini|groq|mistral|openrouter|phaseo|vertex|xai",
        sees_output_schema=True,
    ),
    _rule(
        _PROVIDERS + "vllm.py: such a model is often served by vLLM, even behind a gateway",
        provider="chat|responses|messages|openai|openrouter|phaseo",
        model=_OPEN_WEIGHTS,
        sees_output_schema=False,
    ),
    _rule(
        _PROVIDERS + "vllm.py: with a base_url, such a model is on vLLM, Ollama or llama.cpp",
        provider="chat|responses|openai",
        model=_OPEN_WEIGHTS,
        output_schema_with_tools=False,
        document_types=NOTHING,
    ),
    _rule(
        _PROVIDERS + "vllm.py and ollama.py",
        provider="vllm|ollama",
        sees_output_schema=False,
        output_schema_with_tools=False,
        document_types=NOTHING,
        file_ids=False,
    ),
    _rule(
        _PROVIDERS + "ollama.py",
        provider="ollama",
        strict_tools=False,
        limit_field="max_tokens",
    ),
    _rule(
        "groq and cerebras-cloud-sdk, their request types",
        provider="groq|cerebras",
        strict_tools=False,
        limit_field="max_completion_tokens",
        document_types=NOTHING,
        audio_types=NOTHING,
        file_ids=False,
    ),
    _rule(
        "litellm, llms/groq/chat/transformation.py; " + _PROVIDERS + "groq.py",
        provider="groq",
        output_schema=False,
        output_schema_in_stream=False,
        image_types=_WEB_IMAGES,
    ),
    _rule(_PROFILES + "groq.py", provider="groq", model=r"gpt-oss|qwen3\.8-", output_schema=True),
    _rule(
        _PROVIDERS + "deepseek.py",
        provider="deepseek",
        protocol="chat",
        strict_tools=False,
        output_schema=False,
        fields_beside_calls={"reasoning_content": ""},
        document_types=NOTHING,
        audio_types=NOTHING,
        file_ids=False,
    ),
    _rule(
        "Gemini's 400s, 'Invalid content part type: file' and 'missing a thought_signature'",
        provider="gemini|vertex",
        protocol="chat",
        strict_tools=False,
        signed_calls=True,
        document_part="image_url",
        document_urls=False,
        file_ids=False,
    ),
    _rule(
        "mistralai SDK, ChatCompletionRequest and its chunk types; " + _PROFILES + "mistral.py",
        provider="mistral",
        call_ids=r"[a-zA-Z0-9]{9}",
        user_after_tool_result=False,
        stream_usage_field=False,
        seed_field="random_seed",
        document_part="document_url",
        audio_part="base64",
        file_id_part="flat",
    ),
    _rule(
        _PROVIDERS + "openrouter.py",
        provider="openrouter",
        protocol="chat",
        model="claude",
        cache_marker=True,
    ),
    _rule(
        _PROVIDERS + "openrouter.py: it takes only max_tokens",
        provider="openrouter",
        limit_field="max_tokens",
    ),
    _rule(
        "phaseo SDK, ResponsesRequest; gateway source, protocols/openai-responses/decode.ts",
        provider="phaseo",
        protocol="responses",
        attachments_in_results=False,
        audio_part="data_and_format",
        # It never stores a reply, and chooses for itself what reasoning it returns.
        storage_fields=False,
        # It ends a Claude reply with a reasoning item that records the effort.
        reasoning_may_end_turn=True,
    ),
    _rule(
        "gateway source, decode.ts: a reasoning object with no effort means 'medium'",
        provider="phaseo",
        model=_GPT_REASONERS,
        summaries="with_effort",
    ),
    _rule(
        "pydantic-ai, models/anthropic: _FILE_AND_CONTAINER_IDS_UNSUPPORTED_CLIENTS",
        provider="vertex",
        protocol="messages",
        file_ids=False,
    ),
    _rule(
        "openai SDK, ResponseCreateParams: without store=false, OpenAI keeps the conversation",
        provider=_OPENAI,
        kept_fields=("store",),
    ),
    _rule(
        "anthropic SDK, ToolParam.defer_loading; " + _PROFILES + "anthropic.py, tool search",
        provider="anthropic",
        protocol="messages",
        model=r"claude-[a-z]+-(4-[5-9](?!\d)|[5-9])",
        deferred_tools=True,
    ),
    _rule(
        "openai SDK, AdditionalTools; " + _PROVIDERS + "openai.py, tool_addition_mode",
        provider="openai",
        protocol="responses",
        model=_GPT,
        deferred_tools=True,
    ),
    # Gemini's own protocol.
    _rule(
        "google-genai 3.12, GenerationConfig and ThinkingLevel; " + _PROFILES + "google.py",
        protocol="gemini",
        stop_field="stopSequences",
        max_stop_sequences=5,
        reasons_by_default=True,
        efforts=("minimal", "low", "medium", "high"),
        signed_calls=True,
        image_types=r"image/(png|jpeg|gif|webp|heic|heif)",
        document_types=_PDF + "|video/.*",
        result_attachment_types=_PDF + r"|image/(png|jpeg|webp)",
    ),
    _rule(
        _PROFILES + "google.py, google_supports_server_side_tool_invocations",
        provider="gemini",
        protocol="gemini",
        model=r"(?!gemini-[12]\.|gemma)",
        hosted_call_parts=True,
    ),
    *(
        _rule(_PROFILES + "google.py, google_model_profile", "", "gemini", model, **facts)
        for model, facts in (
            (
                r"gemini-[12]\.|gemma",
                {
                    "output_schema_with_tools": False,
                    "signed_calls": False,
                    "result_attachment_types": NOTHING,
                },
            ),
            (r"gemini-2\.5", {"thinking_budget": True, "efforts": EFFORTS[:5]}),
            (r"gemini-2\.5-pro", {"efforts": EFFORTS[1:5]}),
            (r"gemini-(1|2\.0)|gemma-[1-3]|gemini-2\.5-flash-image", {"reasons": False}),
            (r"gemini-.*flash-(lite|image)|gemma", {"reasons_by_default": False}),
            (r"gemini-(3\.1-pro|3\.[7-9]|[4-9])", {"efforts": ("low", "medium", "high")}),
            (r"gemini-4-(hydrogen|neon)", {"efforts": ("low", "medium", "high", "xhigh")}),
            (r"gemini-3-pro", {"efforts": ("low", "high")}),
            (r"gemma-4|gemini-3\.1-flash(-lite)?-image", {"efforts": ("minimal", "high")}),
            (r"gemma-[1-3]", {"instructions_as_message": True, "output_schema": False}),
        )
    ),
    # Bedrock's Converse.
    _rule(
        "botocore 1.45, the bedrock-runtime service model",
        protocol="converse",
        call_ids=r"[a-zA-Z0-9_-]{1,64}",
        seed_field=None,
        stop_field="stopSequences",
        image_types=_WEB_IMAGES,
        document_types=r"application/(pdf|msword|vnd\.ms-excel|vnd\.openxml.*\.(document|sheet))"
        r"|video/(mp4|mpeg|webm|3gpp|quicktime|x-flv|x-matroska|x-ms-wmv)",
        # Bedrock compiles every model's schemas under Anthropic's limits.
        tool_dialect=ANTHROPIC_TOOL,
        output_dialect=ANTHROPIC_OUTPUT,
        loose_output_schema=False,
    ),
    *(
        _rule(_PROVIDERS + "bedrock.py, the model profiles", "", "converse", model, **facts)
        for model, facts in (
            (
                "(?!claude)",
                {
                    "strict_tools": False,
                    "output_schema": False,
                    "output_schema_with_tools": False,
                    "user_after_tool_result": False,
                    "audio_types": r"audio/(mpeg|opus|wav|aac|flac|mp4|ogg|webm)",
                },
            ),
            (
                "claude",
                {
                    "anthropic_fields": True,
                    "result_status": True,
                    "stop_sequences": r"(?s).*\S.*",
                    "document_types": r"application/(pdf|msword|vnd\.ms-excel)"
                    r"|application/vnd\.openxml.*\.(document|sheet)",
                    "result_attachment_types": r"(image|application)/.*",
                },
            ),
            (r"claude-(3-7|3-5-haiku|[a-z]+-[4-9])", {"cache_marker": True}),
            (_CLAUDE_4_7_ON, {"summaries": "always"}),
            ("claude-(v2|instant|fable)", {"output_schema": False, "strict_tools": False}),
            (
                r".*\bnova-",
                {
                    "result_status": True,
                    "cache_marker": True,
                    "user_after_tool_result": True,
                    "sends_reasoning_back": False,
                    "result_attachment_types": r"image/.*",
                },
            ),
            (
                r".*\bnova-2",
                {
                    "efforts": ("low", "medium", "high"),
                    "effort_fields": '{"reasoningConfig":'
                    '{"type":"enabled","maxReasoningEffort":%s}}',
                },
            ),
            (
                _OPEN_WEIGHTS + "|.*(palmyra|minimax|nemotron|cohere|jamba|titan)",
                {"forced_tool_choice": False, "sends_reasoning_back": False},
            ),
            (".*(glm|kimi)", {"forced_tool_choice": True}),
            (
                r".*(qwen3|gemma-3-(12|27)b|glm|kimi|minimax-m2|nemotron-nano)"
                r"|magistral|ministral-3|mistral-large-3|voxtral",
                {"output_schema": True},
            ),
            # The reply's reader applies the stop sequences for the models that refuse them.
            (r"(?!claude|llama|.*\bnova-)", {"stop_field": None}),
            (r"gpt-oss|.*glm-5\.3", {"effort_fields": '{"reasoning_effort":%s}'}),
            (
                r".*(glm-(4|5$)|deepseek\.v3)",
                {"efforts": ("none", "high"), "effort_fields": '{"reasoning_effort":%s}'},
            ),
            (
                r".*qwen3(?!-coder)",
                {"efforts": ("none", "low", "high"), "effort_fields": '{"reasoning_config":%s}'},
            ),
            (
                r"gpt-[5-9]|.*grok",
                {"sampling": "never", "effort_fields": '{"reasoning":{"effort":%s}}'},
            ),
        )
    ),
)


def family_name(model: str) -> str:
    """Return the model's own name, without what a gateway adds to it."""
    name = model.lower().rpartition("/")[2]
    name = re.sub(r"^([a-z-]+\.)?(anthropic|openai|mistral|meta)\.", "", name)
    return name.replace(".", "-") if name.startswith("claude") else name


def facts_for(provider: str, protocol: str, model: str) -> Facts:
    """Return what is known about `model` when it is reached through `provider` on `protocol`."""
    name = family_name(model)
    known: dict[str, Any] = {}
    for rule in RULES:
        if rule.applies(provider, protocol, name):
            known |= rule.facts
    return Facts(**known)
