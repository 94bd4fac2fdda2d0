"""Counters for Prometheus. They are plain integers, because only the event loop touches them."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from weakref import WeakKeyDictionary

import prometheus_client
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from onnxjit.serve.models.model import ServedModel

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_BOUNDS = [float(f"{digit}e{power}") for power in range(-4, 2) for digit in (1, 2.5, 5)]


@dataclass(slots=True)
class _ModelCounts:
    runs: int = 0
    failures: int = 0
    seconds: float = 0.0
    buckets: list[int] = field(default_factory=lambda: [0] * (len(_BOUNDS) + 1))


class Metrics(Collector):
    def __init__(self, loaded: Callable[[], Sequence[ServedModel]]) -> None:
        # By transport and HTTP status.
        self.replies: defaultdict[tuple[str, int], int] = defaultdict(int)
        self._loaded = loaded
        self._counts: WeakKeyDictionary[ServedModel, _ModelCounts] = WeakKeyDictionary()
        self._gauges: list[tuple[str, str, Callable[[], int]]] = []
        self._registry = prometheus_client.CollectorRegistry()
        self._registry.register(self)
        prometheus_client.ProcessCollector(registry=self._registry)

    def add_gauge(self, name: str, meaning: str, read: Callable[[], int]) -> None:
        self._gauges.append((name, meaning, read))

    def count_run(self, model: ServedModel, durations: Sequence[float]) -> None:
        """Count one run, and the time that each of its requests took."""
        counts = self._counts_of(model)
        counts.runs += 1
        counts.seconds += sum(durations)
        for duration in durations:
            counts.buckets[bisect_left(_BOUNDS, duration)] += 1

    def count_failure(self, model: ServedModel) -> None:
        self._counts_of(model).failures += 1

    def _counts_of(self, model: ServedModel) -> _ModelCounts:
        return self._counts.get(model) or self._counts.setdefault(model, _ModelCounts())

    def render(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        replies = CounterMetricFamily("onnxjit_replies", "Replies.", labels=["transport", "status"])
        for (transport, status), count in sorted(self.replies.items()):
            replies.add_metric([transport, str(status)], count)
        yield replies
        for name, meaning, read in self._gauges:
            yield GaugeMetricFamily(f"onnxjit_{name}", meaning, read())
        yield from self._collect_models()

    def _collect_models(self) -> Iterator[Metric]:
        labels = ["model", "version"]
        runs = CounterMetricFamily(
            "onnxjit_runs", "Runs; one may serve many requests.", labels=labels
        )
        failures = CounterMetricFamily("onnxjit_failed_runs", "Runs that failed.", labels=labels)
        compilations = CounterMetricFamily("onnxjit_compilations", "Compilations.", labels=labels)
        seconds = HistogramMetricFamily(
            "onnxjit_inference_seconds", "A request's time in the queue and the run.", labels=labels
        )
        for model in self._loaded():
            counts, key = self._counts_of(model), [model.name, model.version]
            runs.add_metric(key, counts.runs)
            failures.add_metric(key, counts.failures)
            compilations.add_metric(key, model.session.compilation_count)
            buckets = zip([*map(str, _BOUNDS), "+Inf"], accumulate(counts.buckets), strict=True)
            seconds.add_metric(key, list(buckets), counts.seconds)
        yield from (runs, failures, compilations, seconds)
