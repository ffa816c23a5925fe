"""The names of the Prometheus metrics, ours and vLLM's, which are the same from Triton and from the gateway."""

import math
import re
import time
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.utils import floatToGoString

from halimede.llm.metrics import HISTOGRAMS
from halimede.protocol.histogram import Counts
from halimede.protocol.schema import Description

GAUGES = {
    "ready": ("ready", "1 while a replica serves"),
    "waiting": ("requests_waiting", "Requests in the queue"),
    "running": ("requests_running", "Requests being generated"),
    "blocks_total": ("kv_blocks", "KV cache blocks"),
    "blocks_used": ("kv_blocks_used", "KV blocks held by requests"),
    "blocks_cached": ("kv_blocks_cached", "KV blocks kept only for the prefix cache"),
    "usage": ("kv_cache_usage_ratio", "Share of the KV blocks that requests hold"),
    "kv_leases": ("kv_leases", "Prompts whose KV blocks are held for a decoder"),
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
    "kv_transfers": "Prompts whose KV blocks were received from a prefiller",
    "kv_transfer_bytes": "Bytes of those blocks",
    "kv_transfer_seconds": "Time from making room for those blocks to having them",
    "kv_transfer_failures": "Prompts whose KV blocks could not be received",
    "kv_leases_expired": "Prompts whose KV blocks no decoder collected in time",
    "stored_pages": "Pages of the KV cache that were written to a cache tier",
    "fetched_pages": "Pages that were read back from one",
    "lost_pages": "Pages that a tier listed and could not give",
    "responses": "Responses sent, apart from errors",
}
VLLM_GAUGES = {  # after `vllm:`, with the key of ours that it repeats
    "num_requests_waiting": "waiting",
    "num_requests_running": "running",
    "kv_cache_usage_perc": "usage",
    "gpu_cache_usage_perc": "usage",  # its older name
}
VLLM_COUNTERS = {
    "prompt_tokens": "prompt_tokens",
    "generation_tokens": "generated_tokens",
    "num_preemptions": "preemptions",
    "prefix_cache_queries": "prompt_tokens",
    "prefix_cache_hits": "cached_tokens",
    "spec_decode_num_drafts": "drafts",
    "spec_decode_num_draft_tokens": "drafted_tokens",
    "spec_decode_num_accepted_tokens": "accepted_tokens",
}
FINISHED, CACHE_CONFIG = "Outputs that ended, by reason", "The KV cache's settings"

_VLLM_LINE = re.compile(rb"(?m)^(# (HELP|TYPE) )?vllm:.*\n")  # Triton's port has only some of these


def from_stats(stats: dict[str, float], ready: bool) -> dict[str, float]:
    """The values, by the keys above, that follow from EngineStats."""
    return {**stats, "ready": int(ready), "usage": stats["blocks_used"] / max(stats["blocks_total"], 1)}


def exposition(models: Sequence[tuple[str, list[Description]]], relayed: bytes) -> bytes:
    """Prometheus' text for each model's instances. `relayed` is Triton's, which has Halimede's own names already."""
    families: dict[str, Metric] = {}

    def family(name: str, text: str, kind: str) -> Metric:
        return families.setdefault(name, Metric(name, text, kind))

    def add(name: str, text: str, kind: str, labels: dict[str, str], value: float) -> None:
        family(name, text, kind).add_sample(name + "_total" * (kind == "counter"), labels, value)

    for model, instances in models:
        for described in instances:
            values = from_stats(described["stats"], described["ready"])
            labels = {"model_name": model, "engine": str(described["instance"][0])}
            own = labels if len(models) > 1 or len(instances) > 1 else {}
            for key in () if relayed else filter(values.__contains__, GAUGES):
                add(f"halimede_{GAUGES[key][0]}", GAUGES[key][1], "gauge", own, values[key])
            for key in () if relayed else filter(values.__contains__, COUNTERS):
                add(f"halimede_{key}", COUNTERS[key], "counter", own, values[key])
            for name, key in VLLM_GAUGES.items():
                add(f"vllm:{name}", GAUGES[key][1], "gauge", labels, values[key])
            for name, key in VLLM_COUNTERS.items():
                add(f"vllm:{name}", COUNTERS[key], "counter", labels, values[key])
            for reason, count in described["finished"].items():
                add("vllm:request_success", FINISHED, "counter", labels | {"finished_reason": reason}, count)
            cache = cache_labels(described["settings"], described["stats"])
            add("vllm:cache_config_info", CACHE_CONFIG, "gauge", labels | cache, 1)
            if use := described.get("adapters"):
                names = {
                    "running_lora_adapters": ",".join(use["running"]),
                    "waiting_lora_adapters": ",".join(use["waiting"]),
                }
                about = labels | {"max_lora": str(use["slots"])} | names
                add(
                    "vllm:lora_requests_info",
                    "The adapters of open requests; its value is the time",
                    "gauge",
                    about,
                    time.time(),
                )
            for name, counts in described["histograms"].items():
                text = HISTOGRAMS.get(name, "The time between two outputs of a request")
                _add_histogram(family(f"vllm:{name}", text, "histogram"), labels, counts)

    class Snapshot:
        def collect(self) -> Iterable[Metric]:
            return families.values()

    return _VLLM_LINE.sub(b"", relayed) + generate_latest(Snapshot())


def cache_labels(settings: dict[str, Any], stats: dict[str, int]) -> dict[str, str]:
    own = {"block_size": settings["block_size"], "enable_prefix_caching": settings["enable_prefix_caching"]}
    return {name: str(value) for name, value in (own | {"num_gpu_blocks": stats["blocks_total"]}).items()}


def _add_histogram(family: Metric, labels: dict[str, str], counts: Counts) -> None:
    for bound, count in zip([*counts["bounds"], math.inf], accumulate(counts["counts"]), strict=True):
        family.add_sample(f"{family.name}_bucket", labels | {"le": floatToGoString(bound)}, count)
    family.add_sample(f"{family.name}_count", labels, sum(counts["counts"]))
    family.add_sample(f"{family.name}_sum", labels, counts["sum"])
