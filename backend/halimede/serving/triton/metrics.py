"""Prometheus metrics on Triton's own port. Each update is a call to the server, so they are passed on once a second."""

from collections import Counter, deque
from dataclasses import asdict
from typing import Any

import triton_python_backend_utils as pb

from halimede.engine.engine import Engine
from halimede.llm.stream import RequestStream
from halimede.protocol import schema
from halimede.protocol.errors import ErrorKind, RequestError
from halimede.serving.metrics import COUNTERS, GAUGES, from_stats

_HISTOGRAMS = {
    "time_to_first_token_seconds": "From a request's arrival to its first token",
    "time_per_output_token_seconds": "A request's mean time between tokens",
}
_BUCKETS = [0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 180]
_OUTCOMES = ["success", *(kind.value for kind in ErrorKind)]


class TritonMetrics:
    """`failed` may be called on any thread, the rest only on the responder's."""

    def __init__(self, engine: Engine, labels: dict[str, str]) -> None:
        self._engine = engine
        self._families: list[Any] = []
        self._metrics: dict[str, Any] = {}
        for key, (name, text) in GAUGES.items():
            self._metrics[key] = self._family(name, text, "GAUGE").Metric(labels)
        for key, text in COUNTERS.items():
            self._metrics[key] = self._family(f"{key}_total", text, "COUNTER").Metric(labels)
        if hasattr(pb.MetricFamily, "HISTOGRAM"):  # older servers have none
            for key, text in _HISTOGRAMS.items():
                self._metrics[key] = self._family(key, text, "HISTOGRAM").Metric(labels, buckets=_BUCKETS)
        requests = self._family("requests_total", "Requests that ended, by outcome", "COUNTER")
        self._metrics |= {outcome: requests.Metric(labels | {"outcome": outcome}) for outcome in _OUTCOMES}
        self._published: dict[str, float] = dict.fromkeys(self._metrics, 0)
        self._counts: Counter[str] = Counter()
        self._failures: deque[str] = deque()
        self._observations: list[tuple[str, float]] = []

    def count(self, key: str, amount: int) -> None:
        self._counts[key] += amount

    def failed(self, error: RequestError) -> None:
        self._failures.append(error.kind.value)

    def finished(
        self, request: schema.AnyRequest, stream: RequestStream, response: schema.Response, opened_at: float
    ) -> None:
        first, last = stream.first_output_at, stream.last_output_at
        if isinstance(request, schema.GenerateRequest) and first is not None and last is not None:
            self._counts["success"] += 1
            self._observations.append(("time_to_first_token_seconds", first - opened_at))
            length = response["usage"]["completion_tokens"] / (request.sampling.n * len(request.prompts or [0]))
            if length > 1:
                self._observations.append(("time_per_output_token_seconds", (last - first) / (length - 1)))

    def publish(self) -> None:
        while self._failures:
            self._counts[self._failures.popleft()] += 1
        while self._observations:
            key, seconds = self._observations.pop()
            if key in self._metrics:
                self._metrics[key].observe(seconds)
        for key, value in (from_stats(asdict(self._engine.stats()), self._engine.ready) | self._counts).items():
            if key in self._metrics and (change := value - self._published[key]):
                self._published[key] = value
                if key in GAUGES:
                    self._metrics[key].set(value)
                else:
                    self._metrics[key].increment(max(change, 0))

    def close(self) -> None:
        self._metrics.clear()  # Triton wants the metrics gone before their families
        self._families.clear()

    def _family(self, name: str, text: str, kind: str) -> Any:
        self._families.append(pb.MetricFamily(f"halimede_{name}", text, getattr(pb.MetricFamily, kind)))
        return self._families[-1]
