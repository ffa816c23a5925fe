"""The names of the Prometheus gauges and counters, which are the same from Triton and from the gateway."""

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
    "drafted_tokens": "Tokens guessed by speculation",
    "accepted_tokens": "Guessed tokens that were right",
    "restarts": "Replicas restarted",
    "responses": "Responses sent, apart from errors",
}


def from_stats(stats: dict[str, int], ready: bool) -> dict[str, float]:
    """The values, by the keys above, that follow from EngineStats."""
    return {**stats, "ready": int(ready), "usage": stats["blocks_used"] / max(stats["blocks_total"], 1)}
