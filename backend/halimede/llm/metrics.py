"""The times and lengths of requests, under vLLM's names."""

import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise

from halimede.protocol.histogram import SECONDS, TOKENS, Counts, Histogram
from halimede.protocol.schema import Phases

HISTOGRAMS = {
    "time_to_first_token_seconds": "From a request's arrival to its first token",
    "request_time_per_output_token_seconds": "A request's mean time between tokens",
    "e2e_request_latency_seconds": "From a request's arrival to its last token",
    "request_queue_time_seconds": "Time in the queue, before a request's first step",
    "request_prefill_time_seconds": "From a request's first step to its first token",
    "request_decode_time_seconds": "From a request's first token to its last",
    "request_prompt_tokens": "Tokens in a request's prompts",
    "request_generation_tokens": "Tokens in a request's outputs",
}
FINISH_REASONS = ("stop", "length", "abort", "error")


@dataclass(slots=True)
class RequestMetrics:
    """As vLLM's `RequestOutput.metrics`. Each `_ts` is of time.monotonic(), and 0 until it has happened."""

    arrival_time: float = field(default_factory=time.time)
    arrival_ts: float = field(default_factory=time.monotonic)
    queued_ts: float = 0.0
    scheduled_ts: float = 0.0
    first_token_ts: float = 0.0
    last_token_ts: float = 0.0
    num_prompt_tokens: int = 0
    num_generation_tokens: int = 0
    num_choices: int = 1
    num_cached_tokens: int = 0
    num_preemptions: int = 0

    @property
    def first_token_latency(self) -> float:
        return self.first_token_ts and self.first_token_ts - self.arrival_ts

    def progress(self, now: float) -> Phases:
        """A phase that has begun and not ended lasts until `now`."""
        marks = [each or now for each in (self.arrival_ts, self.queued_ts, self.scheduled_ts, self.first_token_ts)]
        prepare, queue, prompt, decode = (round(max(end - start, 0), 6) for start, end in pairwise([*marks, now]))
        return Phases(prepare=prepare, queue=queue, prompt=prompt, decode=decode, preemptions=self.num_preemptions)

    def observations(self) -> dict[str, float]:
        """Of a request that has ended, by the names in HISTOGRAMS."""
        decoding, length = self.last_token_ts - self.first_token_ts, self.num_generation_tokens / self.num_choices
        values = {
            "time_to_first_token_seconds": self.first_token_latency,
            "e2e_request_latency_seconds": self.last_token_ts - self.arrival_ts,
            "request_queue_time_seconds": self.scheduled_ts - self.queued_ts,
            "request_prefill_time_seconds": self.first_token_ts - self.scheduled_ts,
            "request_decode_time_seconds": decoding,
            "request_prompt_tokens": self.num_prompt_tokens,
            "request_generation_tokens": self.num_generation_tokens,
        }
        return values | ({"request_time_per_output_token_seconds": decoding / (length - 1)} if length > 1 else {})


def bounds_of(name: str) -> tuple[float, ...]:
    return TOKENS if name.endswith("_tokens") else SECONDS


class Totals:
    """Of all the requests that have ended. Thread-safe."""

    def __init__(self) -> None:
        self.finished = Counter(dict.fromkeys(FINISH_REASONS, 0))  # choices, by their reason
        self._histograms = {name: Histogram(bounds_of(name)) for name in HISTOGRAMS}
        self._lock = threading.Lock()

    def add(self, reasons: list[str], metrics: RequestMetrics | None) -> None:
        with self._lock:
            self.finished.update(reasons)
            for name, value in metrics.observations().items() if metrics else ():
                self._histograms[name].add(value)

    def histograms(self) -> dict[str, Counts]:
        with self._lock:
            return {name: histogram.counts() for name, histogram in self._histograms.items()}
