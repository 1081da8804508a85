"""OpenTelemetry traces: one span for each request, with vLLM's name and attributes.

The `otel` extra is imported only when traces are asked for.
"""

import os
import time
from typing import TYPE_CHECKING, Any

from despina.errors import SetupError
from despina.telemetry.record import Record

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.export import SpanExporter

#: Also bounds how long a collector that is down can delay an exit.
_EXPORT_SECONDS = 3
_TRACED_OPTIONS = {"max_tokens", "n", "temperature", "top_p"}


class Spans:
    def __init__(self, endpoint: str) -> None:
        try:
            from opentelemetry.sdk.resources import Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor

            processor = BatchSpanProcessor(_exporter(endpoint))
        except ImportError as error:
            raise SetupError(
                "--otlp-traces-endpoint needs OpenTelemetry. Install Despina with the otel extra."
            ) from error
        service = os.environ.get("OTEL_SERVICE_NAME", "despina")
        self._provider = TracerProvider(resource=Resource.create({"service.name": service}))
        self._provider.add_span_processor(processor)
        self._tracer = self._provider.get_tracer("despina")

    def add(self, record: Record, model_id: str) -> None:
        """For a request that has just ended. The span goes under its caller's `traceparent`."""
        from opentelemetry.trace import SpanKind, StatusCode
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        span = self._tracer.start_span(
            "llm_request",
            context=TraceContextTextMapPropagator().extract(record.origin.trace_headers),
            kind=SpanKind.SERVER,
            attributes={"gen_ai.response.model": model_id, **_attributes(record)},
            start_time=time.time_ns() - round((time.monotonic() - record.arrived_at) * 1e9),
        )
        if record.error:
            # Not the message, which may quote the request.
            span.set_attribute("error.type", record.error.value)
            span.set_status(StatusCode.ERROR)
        span.end()

    def close(self) -> None:
        """Sends the last spans."""
        self._provider.shutdown()


def _exporter(endpoint: str) -> "SpanExporter":
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL")
    if endpoint.endswith("/v1/traces") or protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter(endpoint, timeout=_EXPORT_SECONDS)
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

    is_plain = not endpoint.startswith("https://")
    return over_grpc.OTLPSpanExporter(endpoint, insecure=is_plain, timeout=_EXPORT_SECONDS)


def _attributes(record: Record) -> dict[str, Any]:
    attributes: dict[str, Any] = {
        "gen_ai.request.id": record.request_id,
        "despina.latency.time_loading": record.origin.loading_ms / 1000,
    }
    if record.options:
        given = record.options.model_dump(
            include=_TRACED_OPTIONS, exclude_unset=True, exclude_none=True
        )
        attributes |= {f"gen_ai.request.{name}": value for name, value in given.items()}
    if statistics := record.statistics:
        attributes |= {
            "gen_ai.response.finish_reasons": record.finish_reasons,
            "gen_ai.usage.prompt_tokens": statistics.prompt_tokens,
            "gen_ai.usage.completion_tokens": statistics.output_tokens,
            "gen_ai.latency.time_in_queue": statistics.wait_ms / 1000,
            "gen_ai.latency.time_to_first_token": statistics.first_token_ms / 1000,
            "gen_ai.latency.e2e": statistics.total_ms / 1000,
        }
    return attributes
