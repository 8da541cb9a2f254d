"""The providers: their addresses, keys and protocols. `_facts.py` says what each accepts."""

import re
from collections.abc import Mapping
from typing import Literal

import attrs

ProtocolName = Literal["chat", "responses", "messages", "gemini", "converse"]


@attrs.frozen
class Provider:
    name: str
    base_url: str | None = None
    key_variables: tuple[str, ...] = ()
    url_variable: str | None = None
    header_variables: Mapping[str, str] = attrs.Factory(dict)
    protocol: ProtocolName = "chat"
    default_model: str = ""
    # Its name in genai-prices.
    price_list: str | None = None
    # For each other protocol, a pattern for the models that are reached on it.
    other_protocols: Mapping[ProtocolName, str] = attrs.Factory(dict)
    # Where Chat Completions is under `base_url`, if that is the address of another protocol.
    chat_path: str = ""
    # The cloud whose libraries supply credentials, and fill in the placeholders of `base_url`.
    cloud: Literal["aws", "google"] | None = None
    # A pattern for the provider's other hosts, which may also get the environment's credentials.
    own_hosts: str = r"(?!)"

    def speaking(self, protocol: ProtocolName) -> "Provider":
        """Return this provider, set to use `protocol` for every model."""
        return attrs.evolve(self, protocol=protocol, other_protocols={})

    def protocol_for(self, model: str) -> ProtocolName:
        others = (name for name, models in self.other_protocols.items() if re.match(models, model))
        return next(others, self.protocol)


_OPENAI = Provider(
    "openai",
    "https://api.openai.com/v1",
    ("OPENAI_API_KEY",),
    "OPENAI_BASE_URL",
    {"openai-organization": "OPENAI_ORG_ID", "openai-project": "OPENAI_PROJECT_ID"},
    price_list="openai",
    # From GPT-5.4, Chat Completions refuses tools to a model that reasons. It lacks the others.
    other_protocols={
        "responses": r"gpt-(5\.([4-9]|\d\d)|[6-9]|daybreak|rosalind)|codex|computer-use"
        r"|(gpt-5|o\d).*-(pro|codex|deep-research)"
    },
)
_GEMINI = Provider(
    "gemini",
    "https://generativelanguage.googleapis.com/v1beta",
    ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
    "GOOGLE_GEMINI_BASE_URL",
    protocol="gemini",
    chat_path="/openai",
    price_list="google",
)
PROVIDERS = {
    provider.name: provider
    for provider in (
        Provider("chat"),
        Provider("responses", protocol="responses"),
        Provider("messages", protocol="messages"),
        _OPENAI,
        Provider(
            "anthropic",
            "https://api.anthropic.com",
            ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
            "ANTHROPIC_BASE_URL",
            protocol="messages",
            price_list="anthropic",
        ),
        Provider(
            "phaseo",
            "https://api.phaseo.app/v1",
            ("PHASEO_API_KEY",),
            "PHASEO_BASE_URL",
            protocol="responses",
            default_model="phaseo/free",
        ),
        attrs.evolve(
            _OPENAI,
            name="azure",
            base_url=None,
            key_variables=("AZURE_OPENAI_API_KEY",),
            url_variable="AZURE_OPENAI_ENDPOINT",
            header_variables={},
            price_list="azure",
        ),
        Provider(
            "bedrock",
            "https://bedrock-runtime.{region}.amazonaws.com",
            ("AWS_BEARER_TOKEN_BEDROCK",),
            "AWS_ENDPOINT_URL_BEDROCK_RUNTIME",
            protocol="converse",
            price_list="aws",
            chat_path="/openai/v1",
            cloud="aws",
            own_hosts=r"(vpce-[a-z0-9-]+\.)?bedrock-runtime(-fips)?\.[a-z]{2}(-[a-z]+)+-\d"
            r"\.(vpce\.)?amazonaws\.com",
        ),
        Provider(
            "cerebras",
            "https://api.cerebras.ai/v1",
            ("CEREBRAS_API_KEY",),
            price_list="cerebras",
        ),
        Provider(
            "deepseek",
            "https://api.deepseek.com",
            ("DEEPSEEK_API_KEY",),
            price_list="deepseek",
        ),
        _GEMINI,
        Provider(
            "groq",
            "https://api.groq.com/openai/v1",
            ("GROQ_API_KEY",),
            price_list="groq",
        ),
        Provider(
            "mistral",
            "https://api.mistral.ai/v1",
            ("MISTRAL_API_KEY",),
            price_list="mistral",
        ),
        Provider("ollama", "http://localhost:11434/v1"),
        Provider(
            "openrouter",
            "https://openrouter.ai/api/v1",
            ("OPENROUTER_API_KEY",),
            price_list="openrouter",
        ),
        Provider(
            "vertex",
            "https://{host}.googleapis.com/v1beta1{project}",
            url_variable="GOOGLE_VERTEX_BASE_URL",
            protocol="gemini",
            price_list="google",
            other_protocols={"messages": r"((publishers/)?anthropic/(models/)?)?claude"},
            chat_path="/endpoints/openapi",
            cloud="google",
            own_hosts=r"([a-z0-9-]+-)?aiplatform(\.[a-z]+\.rep)?\.googleapis\.com",
        ),
        Provider("vllm", "http://localhost:8000/v1"),
        Provider("xai", "https://api.x.ai/v1", ("XAI_API_KEY",), price_list="x-ai"),
    )
} | {"google": _GEMINI}
