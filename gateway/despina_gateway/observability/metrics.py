"""What only a gateway can count. The models count their own requests, in `despina.telemetry`."""

import os
from itertools import chain

from prometheus_client import CollectorRegistry, Counter
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.metrics import disable_created_metrics
from prometheus_client.multiprocess import MultiProcessCollector

from despina.errors import ErrorCode
from despina.telemetry.metrics import FAILED, FINISHED, metrics_of, render
from despina_gateway.registry import Reading
from despina_gateway.settings import METRICS_DIR_VARIABLE


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = CollectorRegistry()
        self._finished = self._counter(*FINISHED, "model_name", "finished_reason")
        self._failed = self._counter(*FAILED, "model_name", "code")
        self.failovers = self._counter(
            "despina:failovers", "Generations moved from a lost decoder.", "model_name"
        )
        self.http_requests = self._counter(
            "http_requests", "HTTP requests answered.", "method", "handler", "status"
        )

    def count_failure(self, model_id: str, code: ErrorCode) -> None:
        if code is ErrorCode.CANCELLED:
            self._finished.labels(model_id, "abort").inc()
        else:
            self._failed.labels(model_id, code.value).inc()

    def render(self, reading: Reading) -> bytes:
        healthy = GaugeMetricFamily(
            "despina:healthy", "1 when /health is 200.", int(not reading.problem)
        )
        of_models = (
            metrics_of(each.model_id, f"{replica}/{each.engine}".removeprefix("/"), each.status)
            for replica, reports in reading.reports.items()
            for each in reports
        )
        own = self._registry
        if METRICS_DIR_VARIABLE in os.environ:
            MultiProcessCollector(own := CollectorRegistry())  # type: ignore[no-untyped-call]
        return render(chain([healthy], *of_models, own.collect()))

    def _counter(self, name: str, help: str, *labels: str) -> Counter:
        return Counter(name, help, labels, registry=self._registry)
