"""Claude on Vertex AI: Anthropic's Messages API, with the model in the address. No I/O."""

from .._core.model import ModelRequest
from ._fields import Json
from ._gemini import model_path
from ._messages import MessagesCodec


class VertexClaudeCodec(MessagesCodec):
    # Vertex AI takes only an access token for Claude, and no API key.
    key_header = "authorization"

    def url(self, model: str, stream: bool) -> str:
        method = "streamRawPredict" if stream else "rawPredict"
        url = self.endpoint.url(f"{model_path(model, 'anthropic')}:{method}")
        # Google's SDK uses v1beta1, and Anthropic's uses v1.
        return url.replace("/v1beta1{project}", "/v1{project}")

    def headers(self, headers: dict[str, str]) -> dict[str, str]:
        with_defaults = super().headers(headers)
        del with_defaults["anthropic-version"]  # The version goes in the body.
        return with_defaults

    def common_fields(self, request: ModelRequest, model: str, stream: bool) -> Json:
        fields = super().common_fields(request, model, stream)
        return {**fields, "model": None, "anthropic_version": "vertex-2023-10-16"}
