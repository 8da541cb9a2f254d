"""The Phaseo Gateway: Responses, with a price on each reply and a closed set of fields. No I/O."""

import attrs

from .._core.model import ModelRequest
from ._fields import Json, amount, details, label
from ._responses import ResponsesCodec, ResponsesReply


def _cost(response: Json) -> float | None:
    meta, usage = details(response.get("meta")), details(response.get("usage"))
    for source, field, per_dollar in (
        (response, "cost", 1),
        (response, "cost_usd", 1),
        (usage, "cost", 1),
        (meta, "cost", 1),
        (meta, "cost_usd", 1),
        (response, "cost_nanos", 1e9),
        (meta, "cost_nanos", 1e9),
        (details(usage.get("pricing_breakdown")), "total_nanos", 1e9),
    ):
        if (value := amount(source.get(field))) is not None:
            return value / per_dollar
    return None


class PhaseoReply(ResponsesReply):
    def identify(self, body: Json) -> None:
        native_id = self.id
        super().identify(body)
        # The gateway's `id` names its own request; the provider's is apart.
        self.request_id = label(body.get("request_id") or body.get("id")) or self.request_id
        self.id = label(body.get("nativeResponseId") or body.get("native_response_id")) or native_id
        self.meta = details(body.get("meta")) or self.meta

    def _end(self, response: Json) -> None:
        super()._end(response)
        if (cost := _cost(response)) is not None:
            self.usage = attrs.evolve(self.usage, cost=cost)


class PhaseoCodec(ResponsesCodec):
    reply_type = PhaseoReply
    attachments_in_results = False
    refuses_reasoning_last = False  # It ends a Claude reply with an item that records the effort.

    def settings(self, request: ModelRequest, model: str, stream: bool) -> Json:
        # The gateway never stores a reply, and decides for itself what reasoning it returns.
        return {**super().settings(request, model, stream), "store": None, "include": None}
