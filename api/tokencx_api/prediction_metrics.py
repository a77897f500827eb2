"""Counts what the models predict, so that an alert can notice drift."""

import threading
from collections import OrderedDict, defaultdict
from itertools import islice

import orjson
from prometheus_client import CollectorRegistry, Counter, Histogram

from tokencx_core.errors import TokencxError
from tokencx_core.jobs.store import Job

OTHER = "(other)"
_MAX_MODELS, _MAX_CLASSES = 16, 100  # with series of their own; the classes are for each model
_MAX_JOBS = 1000  # that are followed at once
_RESULTS_A_SCRAPE = 2000
_PROBABILITIES = (0.2, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


class PredictionMetrics:
    """The first models and classes that are seen get their own series, and the rest share one."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._predictions = Counter(
            "tokencx_predictions",
            "Photos by their likeliest class. The source is a request or a job.",
            ["model", "source", "class"],
            registry=registry,
        )
        self._confidence = Histogram(
            "tokencx_confidence",
            "The probability of each photo's likeliest class.",
            ["model", "source"],
            buckets=_PROBABILITIES,
            registry=registry,
        )
        self._classes: dict[str, set[str]] = defaultdict(set)  # by model
        self._jobs: OrderedDict[Job, int] = OrderedDict()  # how many results each has had counted
        self._naming, self._reading = threading.Lock(), threading.Lock()

    def count(self, model: str, source: str, label: str, probability: float) -> None:
        """Count one photo's likeliest class."""
        with self._naming:
            if model not in self._classes and len(self._classes) >= _MAX_MODELS:
                model = OTHER
            if len(known := self._classes[model]) < _MAX_CLASSES:
                known.add(label)
        self._predictions.labels(model, source, label if label in known else OTHER).inc()
        self._confidence.labels(model, source).observe(probability)

    def follow(self, job: Job) -> None:
        """Count a job's results from now on. Only the process that accepted it does, so that the
        sum over all processes counts each photo once."""
        self._jobs[job] = 0
        if len(self._jobs) > _MAX_JOBS:
            self._jobs.popitem(last=False)

    def read_jobs(self) -> None:
        """Count the results that were stored since the last call, up to a limit. This blocks."""
        left = _RESULTS_A_SCRAPE
        with self._reading:
            for job, counted in self._jobs.copy().items():
                try:
                    record = job.read()
                    for line in (
                        () if record.is_task else islice(job.results(record, counted), left)
                    ):
                        counted, left = counted + 1, left - 1
                        for top in orjson.loads(line).get("predictions", ())[:1]:
                            self.count(record.model, "job", top["label"], top["probability"])
                    is_over = record.is_task or (record.ended_at and counted >= record.done)
                except (TokencxError, OSError):  # it was purged
                    is_over = True
                if is_over:
                    self._jobs.pop(job, None)
                else:
                    self._jobs[job] = counted
