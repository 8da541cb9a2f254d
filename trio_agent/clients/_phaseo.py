"""The Phaseo Gateway: Responses, with a price on each reply and tools of its own. No I/O."""

import re

import attrs

from ._fields import Json, amount, details, label
from ._responses import ResponsesCodec
from ._responses_reply import ResponsesReply, has_result

# A gateway tool of the type `phaseo:web_search` is called as the function `phaseo_web_search`.
_GATEWAY_TOOL = re.compile(r"(phaseo|gateway)[_:]")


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
        # `id` is the gateway's id for the request. The provider's id has a field of its own.
        self.request_id = label(body.get("request_id") or body.get("id")) or self.request_id
        self.id = label(body.get("nativeResponseId") or body.get("native_response_id")) or native_id
        self.meta = details(body.get("meta")) or self.meta

    def _end(self, response: Json) -> None:
        super()._end(response)
        if (cost := _cost(response)) is not None:
            self.usage = attrs.evolve(self.usage, cost=cost)

    def _may_be_hosted(self, item: Json) -> bool:
        name = label(item.get("name")) or ""
        is_gateway_tool = _GATEWAY_TOOL.match(name) and name not in self.asked.tool_names
        return bool(is_gateway_tool) or has_result(item)

    def _is_deferred(self, item: Json, items: list[Json]) -> bool:
        # The gateway skips its own tools in a turn that also calls one of the application's.
        return self._may_be_hosted(item) and not all(
            self._may_be_hosted(other) for other in items if other.get("type") == "function_call"
        )


class PhaseoCodec(ResponsesCodec):
    reply_type = PhaseoReply
