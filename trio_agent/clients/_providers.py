"""The providers: their addresses, keys and protocols. `_facts.py` says what each accepts."""

import re
from collections.abc import Mapping
from typing import Literal

import attrs

ProtocolName = Literal["chat", "responses", "messages"]

_NO_MODEL = r"(?!)"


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
    # A pattern for the models that are reached on Responses, in place of `protocol`.
    responses_models: str = _NO_MODEL

    def speaking(self, protocol: ProtocolName) -> "Provider":
        """This provider, on `protocol` for every model."""
        return attrs.evolve(self, protocol=protocol, responses_models=_NO_MODEL)

    def protocol_for(self, model: str) -> ProtocolName:
        return "responses" if re.match(self.responses_models, model) else self.protocol


_OPENAI = Provider(
    "openai",
    "https://api.openai.com/v1",
    ("OPENAI_API_KEY",),
    "OPENAI_BASE_URL",
    {"openai-organization": "OPENAI_ORG_ID", "openai-project": "OPENAI_PROJECT_ID"},
    price_list="openai",
    # From GPT-5.4, Chat Completions refuses tools to a model that reasons. It lacks the others.
    responses_models=r"gpt-(5\.([4-9]|\d\d)|[6-9]|daybreak|rosalind)|codex|computer-use"
    r"|(gpt-5|o\d).*-(pro|codex|deep-research)",
)
_GEMINI = Provider(
    "gemini",
    "https://generativelanguage.googleapis.com/v1beta/openai",
    ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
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
        Provider("vllm", "http://localhost:8000/v1"),
        Provider("xai", "https://api.x.ai/v1", ("XAI_API_KEY",), price_list="x-ai"),
    )
} | {"google": _GEMINI}
