"""OpenTelemetry traces: one span for each generation, with vLLM's name and attributes.

This module needs the `otel` extra, and is imported only when traces are asked for.
"""

import os

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode, Tracer
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from despina.errors import RequestError
from despina.protocol.events import Delta, Done
from despina_gateway.observability.observer import Arrival

#: Also bounds how long a collector that is down can delay the gateway's exit.
_EXPORT_SECONDS = 3
_TRACED_OPTIONS = {"max_tokens", "n", "temperature", "top_p"}


def open_provider(endpoint: str) -> TracerProvider:
    service = os.environ.get("OTEL_SERVICE_NAME", "despina")
    provider = TracerProvider(resource=Resource.create({"service.name": service}))
    provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
    return provider


def _exporter(endpoint: str) -> SpanExporter:
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL")
    if endpoint.endswith("/v1/traces") or protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter(endpoint, timeout=_EXPORT_SECONDS)
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

    is_plain = not endpoint.startswith("https://")
    return over_grpc.OTLPSpanExporter(endpoint, insecure=is_plain, timeout=_EXPORT_SECONDS)


class Trace:
    """The `Observer` that makes a generation's span, under the caller's `traceparent`."""

    def __init__(self, tracer: Tracer, arrival: Arrival) -> None:
        options = arrival.request.options.model_dump(include=_TRACED_OPTIONS, exclude_unset=True)
        self._finish_reasons: list[str] = []
        self._span = tracer.start_span(
            "llm_request",
            context=TraceContextTextMapPropagator().extract(arrival.headers),
            kind=SpanKind.SERVER,
            attributes={
                "gen_ai.request.id": arrival.request_id,
                "gen_ai.response.model": arrival.model_id,
                **{f"gen_ai.request.{k}": v for k, v in options.items() if v is not None},
            },
        )

    def on_delta(self, delta: Delta) -> None:
        if delta.finish_reason:
            self._finish_reasons.append(delta.finish_reason)

    def on_end(self, outcome: Done | RequestError) -> None:
        if isinstance(outcome, Done):
            statistics = outcome.statistics
            self._span.set_attributes(
                {
                    "gen_ai.response.finish_reasons": self._finish_reasons,
                    "gen_ai.usage.prompt_tokens": statistics.prompt_tokens,
                    "gen_ai.usage.completion_tokens": statistics.output_tokens,
                    "gen_ai.latency.time_in_queue": statistics.wait_ms / 1000,
                    "gen_ai.latency.time_to_first_token": statistics.first_token_ms / 1000,
                    "gen_ai.latency.e2e": statistics.total_ms / 1000,
                }
            )
        else:
            # Not the message, which may quote the request.
            self._span.set_attribute("error.type", outcome.code.value)
            self._span.set_status(StatusCode.ERROR)
        self._span.end()
