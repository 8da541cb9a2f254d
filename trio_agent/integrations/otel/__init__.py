"""Spans and metrics that follow OpenTelemetry's semantic conventions for generative AI."""

try:
    from opentelemetry import trace as _trace  # noqa: F401
except ImportError as error:
    raise ImportError("tracing needs OpenTelemetry: pip install 'trio-agent[otel]'") from error

from ._middleware import instrument as instrument
