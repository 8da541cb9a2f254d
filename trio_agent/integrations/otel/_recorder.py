"""The tracer and the histograms that an instrumented agent reports to."""

import contextlib
from collections.abc import Iterator
from typing import Any

import attrs
import trio
from opentelemetry import metrics, trace

from . import _attributes as attributes
from ._attributes import SCHEMA_URL, Attributes, known

_SECONDS = [0.01 * 2**power for power in range(14)]
_RUN_SECONDS = [0.1 * 2**power for power in range(16)]
_TOKENS = [4**power for power in range(14)]


@attrs.define(unsafe_hash=True)
class Recorder:
    """Two recorders are equal if they report to the same providers."""

    tracer_provider: trace.TracerProvider | None
    meter_provider: metrics.MeterProvider | None
    capture_content: bool = attrs.field(eq=False)
    provider: str | None = attrs.field(eq=False)

    tracer: trace.Tracer = attrs.field(init=False, eq=False)
    durations: dict[str, metrics.Histogram] = attrs.field(init=False, eq=False)
    first_chunk: metrics.Histogram = attrs.field(init=False, eq=False)
    tokens: metrics.Histogram = attrs.field(init=False, eq=False)

    def __attrs_post_init__(self) -> None:
        self.tracer = trace.get_tracer("trio_agent", None, self.tracer_provider, SCHEMA_URL)
        meter = metrics.get_meter("trio_agent", "", self.meter_provider, SCHEMA_URL)

        def histogram(name: str, unit: str, bounds: Any) -> metrics.Histogram:
            return meter.create_histogram(name, unit, explicit_bucket_boundaries_advisory=bounds)

        self.durations = {
            "invoke_agent": histogram("gen_ai.invoke_agent.duration", "s", _RUN_SECONDS),
            "chat": histogram("gen_ai.client.operation.duration", "s", _SECONDS),
            "execute_tool": histogram("gen_ai.execute_tool.duration", "s", _SECONDS),
        }
        self.first_chunk = histogram("gen_ai.client.operation.time_to_first_chunk", "s", _SECONDS)
        self.tokens = histogram("gen_ai.client.token.usage", "{token}", _TOKENS)

    def provider_name(self, reported: str | None) -> str | None:
        return self.provider or attributes.provider_name(reported)

    def shows_content(self, span: trace.Span) -> bool:
        return self.capture_content and span.is_recording()

    @contextlib.contextmanager
    def operation(
        self, kind: str, subject: str | None, labels: Attributes, details: Attributes
    ) -> Iterator[trace.Span]:
        """Make a span current for the block, and record its duration as a metric.

        `labels` go on both, and the block may add to them. `details` go only on the span.
        """
        labels["gen_ai.operation.name"] = kind
        began = trio.current_time()
        with self.tracer.start_as_current_span(
            f"{kind} {subject}" if subject else kind,
            kind=trace.SpanKind.CLIENT if kind == "chat" else trace.SpanKind.INTERNAL,
            attributes=known(labels | details),
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                yield span
            except BaseException as error:
                if "error.type" not in labels:
                    labels |= attributes.of_ending(error)
                if isinstance(error, Exception) and self.shows_content(span):
                    span.record_exception(error)
                raise
            finally:
                if "error.type" in labels:
                    span.set_status(trace.StatusCode.ERROR)
                span.set_attributes(labels := known(labels))
                self.durations[kind].record(trio.current_time() - began, labels)
