"""Prometheus metrics on Triton's own port. Each update is a call to the server, so they are passed on once a second."""

from collections import Counter, deque
from dataclasses import asdict
from typing import Any

import triton_python_backend_utils as pb

from halimede.llm.metrics import FINISH_REASONS, HISTOGRAMS, RequestMetrics, bounds_of
from halimede.llm.service import Service
from halimede.protocol.errors import ErrorKind, RequestError
from halimede.serving.metrics import (
    CACHE_CONFIG,
    COUNTERS,
    FINISHED,
    GAUGES,
    VLLM_COUNTERS,
    VLLM_GAUGES,
    cache_labels,
    from_stats,
)

_HISTOGRAMS = {
    "time_to_first_token_seconds": "time_to_first_token_seconds",
    "time_per_output_token_seconds": "request_time_per_output_token_seconds",
}
_VLLM_HISTOGRAMS = (  # each value is a call to the server, so the others are only on the gateway
    *("time_to_first_token_seconds", "e2e_request_latency_seconds", "request_queue_time_seconds"),
    *("request_prompt_tokens", "request_generation_tokens"),
)
_BUCKETS = [0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 180]
_OUTCOMES = ["success", *(kind.value for kind in ErrorKind)]


class TritonMetrics:
    """`failed` may be called on any thread, the rest only on the responder's."""

    def __init__(self, service: Service, labels: dict[str, str], instance: int) -> None:
        self._service, config = service, service.engine.config
        self._families: dict[str, Any] = {}
        self._metrics: dict[str, list[Any]] = {}  # by the key of their value
        theirs = labels | {"model_name": config.served_model_name or config.model, "engine": str(instance)}
        for key, (name, text) in GAUGES.items():
            self._add(key, f"halimede_{name}", text, "GAUGE", labels)
        for name, key in VLLM_GAUGES.items():
            self._add(key, f"vllm:{name}", GAUGES[key][1], "GAUGE", theirs)
        for key, text in COUNTERS.items():
            self._add(key, f"halimede_{key}_total", text, "COUNTER", labels)
        for name, key in VLLM_COUNTERS.items():
            self._add(key, f"vllm:{name}_total", COUNTERS[key], "COUNTER", theirs)
        for outcome in _OUTCOMES:
            text = "Requests that ended, by outcome"
            self._add(outcome, "halimede_requests_total", text, "COUNTER", labels | {"outcome": outcome})
        for reason in FINISH_REASONS:
            self._add(reason, "vllm:request_success_total", FINISHED, "COUNTER", theirs | {"finished_reason": reason})
        cache = cache_labels(config.model_dump(), asdict(service.engine.stats()))
        self._add("one", "vllm:cache_config_info", CACHE_CONFIG, "GAUGE", theirs | cache)
        if hasattr(pb.MetricFamily, "HISTOGRAM"):  # older servers have none
            for name, key in _HISTOGRAMS.items():
                self._add(key, f"halimede_{name}", HISTOGRAMS[key], "HISTOGRAM", labels, buckets=_BUCKETS)
            for key in _VLLM_HISTOGRAMS:
                self._add(key, f"vllm:{key}", HISTOGRAMS[key], "HISTOGRAM", theirs, buckets=list(bounds_of(key)))
        self._published: dict[str, float] = dict.fromkeys(self._metrics, 0)
        self._counts: Counter[str] = Counter(one=1)
        self._failures: deque[str] = deque()
        self._observations: list[tuple[str, float]] = []

    def count(self, key: str, amount: int) -> None:
        self._counts[key] += amount

    def failed(self, error: RequestError) -> None:
        self._failures.append(error.kind.value)

    def finished(self, times: RequestMetrics) -> None:
        if times.first_token_ts:  # else it did not run the model
            self._counts["success"] += 1
            self._observations += times.observations().items()

    def publish(self) -> None:
        while self._failures:
            self._counts[self._failures.popleft()] += 1
        while self._observations:
            key, value = self._observations.pop()
            for metric in self._metrics.get(key, ()):
                metric.observe(value)
        engine = self._service.engine
        values = from_stats(asdict(engine.stats()), engine.ready) | self._counts | self._service.totals.finished
        for key, value in values.items():
            if key in self._metrics and (change := value - self._published[key]):
                self._published[key] = value
                for metric in self._metrics[key]:
                    metric.set(value) if key in (*GAUGES, "one") else metric.increment(max(change, 0))

    def close(self) -> None:
        self._metrics.clear()  # Triton wants the metrics gone before their families
        self._families.clear()

    def _add(self, key: str, name: str, text: str, kind: str, labels: dict[str, str], **options: Any) -> None:
        if name not in self._families:
            self._families[name] = pb.MetricFamily(name, text, getattr(pb.MetricFamily, kind))
        self._metrics.setdefault(key, []).append(self._families[name].Metric(labels, **options))
