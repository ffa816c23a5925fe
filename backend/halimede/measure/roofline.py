"""The least arithmetic and memory traffic that a workload needs, and so the least time on a given machine."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

# Scales are left out, so that these stay the least that must be read.
_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "int8": 1, "fp8": 1, "int4": 0.5}


@dataclass(frozen=True)
class ModelCost:
    body: int  # weights in the layers' matrices
    head: int  # weights in the output matrix
    tied: bool
    attention: int  # layers x query heads x head size
    weight_size: float  # bytes
    kv_bytes: int  # of one token
    compact: bool = False  # the CPU kernels hold bfloat16 in 12 bits

    @classmethod
    def of(cls, config: Mapping[str, Any], settings: Mapping[str, Any], on_cpu: bool = False) -> "ModelCost | None":
        """From config.json and the engine's settings. None for a model that is not a dense, gated decoder."""
        keys = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
        if not all(config.get(key) for key in keys) or any("expert" in key and config[key] for key in config):
            return None
        if config.get("kv_lora_rank") or set(config.get("layer_types") or ()) - {"full_attention"}:
            return None
        hidden, inner, layers, heads, vocabulary = (config[key] for key in keys)
        head_size = config.get("head_dim") or hidden // heads
        queries, keys_width = heads * head_size, (config.get("num_key_value_heads") or heads) * head_size
        types = (settings.get("quantization"), settings.get("dtype"), config.get("dtype"), config.get("torch_dtype"))
        stored = next((name for name in types if name in _BYTES), "float16")
        quantized = config.get("quantization_config")
        return cls(
            body=layers * hidden * (2 * queries + 2 * keys_width + 3 * inner),
            head=hidden * vocabulary,
            tied=bool(config.get("tie_word_embeddings")),
            attention=layers * queries,
            weight_size=_bits(quantized) / 8 if quantized else _BYTES[stored],
            kv_bytes=int(2 * layers * keys_width * _BYTES.get(settings.get("kv_cache_dtype", "auto"), 2)),
            compact=on_cpu and stored == "bfloat16" and not quantized,
        )

    @property
    def weight_bytes(self) -> float:
        return (self.body + self.head * (1 if self.tied else 2)) * self.weight_size

    def steps(self, streams: int, input_len: int, output_len: int) -> list[tuple[float, float]]:
        """The (bytes read, FLOPs) of each step, if all streams start together and their prompts take one step."""
        weights = (self.body + self.head) * (1.5 if self.compact else self.weight_size)
        prompt = 2 * (input_len * self.body + self.head) + 2 * self.attention * input_len * (input_len + 1)
        steps: list[tuple[float, float]] = [(weights, streams * prompt)]
        for context in range(input_len + 1, input_len + output_len):
            flops = 2 * (self.body + self.head) + 4 * self.attention * context
            steps.append((weights + streams * context * self.kv_bytes, streams * flops))
        return steps


def _bits(quantization: Mapping[str, Any]) -> float:
    groups = (quantization.get("config_groups") or {}).values()
    named = [quantization.get("bits"), *((group.get("weights") or {}).get("num_bits") for group in groups)]
    return min(filter(None, named), default=8 if quantization.get("quant_method") == "fp8" else 4)


def shares(steps: list[tuple[float, float]], limits: tuple[float, float], seconds: float) -> dict[str, float]:
    """What steps that took `seconds` used of the bandwidth, of the FLOP rate, and of whichever limits each step."""
    bandwidth, flop_rate = limits
    times = [(moved / bandwidth, flops / flop_rate) for moved, flops in steps]
    return {
        "bandwidth_share": sum(reading for reading, _ in times) / seconds,
        "flop_share": sum(computing for _, computing in times) / seconds,
        "limit_share": sum(map(max, times)) / seconds,
    }
