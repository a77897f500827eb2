"""What one API process has seen, for Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from tokencx_api.prediction_metrics import PredictionMetrics
from tokencx_core.schemas.answer import ExplainAnswer

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.predictions = PredictionMetrics(registry)
        self.requests = Counter(
            "tokencx_requests", "Requests answered.", ["route", "status"], registry=registry
        )
        self.request_seconds = Histogram(
            "tokencx_request_seconds",
            "From a request's first byte to its answer's last.",
            ["route"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.queue_depth = Gauge(
            "tokencx_queue_depth", "Photos that wait for a worker.", ["lane"], registry=registry
        )
        self.ready_models = Gauge(
            "tokencx_ready_models", "Models that can answer now.", registry=registry
        )
        self.unfinished_jobs = Gauge(
            "tokencx_unfinished_jobs", "Jobs and builds that wait or run.", registry=registry
        )
        self._stage_seconds = Histogram(
            "tokencx_stage_seconds",
            "A photo's time in each stage; compute is that of its whole batch.",
            ["stage"],
            buckets=_SECONDS,
            registry=registry,
        )
        self._batch_size = Histogram(
            "tokencx_batch_size",
            "For each photo, the size of the batch that held it.",
            buckets=[2**power for power in range(10)],
            registry=registry,
        )

    def explained(self, answer: ExplainAnswer, answer_ms: float, batch_size: int) -> None:
        """Count one answered request."""
        for top in answer.predictions[:1]:
            self.predictions.count(answer.model, "request", top.label, top.probability)
        for stage, ms in (*answer.timings_ms, ("answer", answer_ms)):
            self._stage_seconds.labels(stage).observe(ms / 1e3)
        self._batch_size.observe(batch_size)
