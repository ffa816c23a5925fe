"""The names of the Prometheus gauges and counters, which are the same from Triton and from the gateway."""

from collections.abc import Iterator

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from halimede.protocol.schema import Description

GAUGES = {
    "ready": ("ready", "1 while a replica serves"),
    "waiting": ("requests_waiting", "Requests in the queue"),
    "running": ("requests_running", "Requests being generated"),
    "blocks_total": ("kv_blocks", "KV cache blocks"),
    "blocks_used": ("kv_blocks_used", "KV blocks held by requests"),
    "blocks_cached": ("kv_blocks_cached", "KV blocks kept only for the prefix cache"),
    "usage": ("kv_cache_usage_ratio", "Share of the KV blocks that requests hold"),
}
COUNTERS = {
    "steps": "Steps of the model",
    "prompt_tokens": "Prompt tokens of admitted requests",
    "cached_tokens": "Prompt tokens served from the prefix cache",
    "generated_tokens": "Tokens generated",
    "preemptions": "Requests that gave up their KV blocks",
    "drafts": "Drafts that were checked, each for one request in one step",
    "drafted_tokens": "Tokens proposed as drafts",
    "accepted_tokens": "Draft tokens that were accepted",
    "restarts": "Replicas restarted",
    "responses": "Responses sent, apart from errors",
}


def from_stats(stats: dict[str, int], ready: bool) -> dict[str, float]:
    """The values, by the keys above, that follow from EngineStats."""
    return {**stats, "ready": int(ready), "usage": stats["blocks_used"] / max(stats["blocks_total"], 1)}


def exposition(described: Description) -> bytes:
    """Prometheus' text, for a gateway with no Triton behind it."""
    values = from_stats(described["stats"], described["ready"])

    class Snapshot:
        def collect(self) -> Iterator[Metric]:
            for key, (name, text) in GAUGES.items():
                yield GaugeMetricFamily(f"halimede_{name}", text, values[key])
            for key in filter(values.__contains__, COUNTERS):
                yield CounterMetricFamily(f"halimede_{key}", COUNTERS[key], values[key])

    return generate_latest(Snapshot())
