"""Translates a GGUF header's keys into config.json and the other small files."""

from typing import Any

TOKENIZER = "gguf_tokenizer.json"  # the header's own keys, which processing/gguf_tokenizer.py builds a tokenizer from

_MODEL_TYPES = {
    "llama": "llama",  # which is also Mistral and Mixtral
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "qwen3vl": "qwen3",  # its text model; the encoder is a file apart, which is not read
    "gpt2": "gpt2",
    "chatglm": "glm",
    "glm4": "glm4",
    "minicpm": "minicpm",
}
_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "rope.freq_base": "rope_theta",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "embedding_scale": "scale_emb",
}
_ROPE_KEYS = {
    "type": "rope_type",
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}
_SAMPLING_KEYS = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_SAMPLING_KEYS |= {"penalty_repeat": "repetition_penalty"}
# A header has room for one end token of each kind, so llama.cpp also knows these by their text.
_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<|observation|>")


def small_files(metadata: dict[str, Any], shapes: dict[str, list[int]], rope: dict[str, list[float]]) -> dict[str, Any]:
    """Their JSON, by name. `rope` has the tensors of frequencies. Raises KeyError and ValueError."""
    vocabulary = _under("tokenizer.ggml.", metadata)
    tokens = vocabulary.get("tokens", [])
    ids = {name: vocabulary.get(f"{name}_token_id") for name in ("bos", "eos", "eot", "eom", "unknown", "padding")}
    ends = {end for name in ("eos", "eot", "eom") if (end := ids[name]) is not None}
    ends |= {tokens.index(text) for text in _ENDS if text in tokens}
    sampling = _under("general.sampling.", metadata)
    files = {
        "config.json": _config(metadata, shapes, rope) | {"eos_token_id": sorted(ends)},
        "generation_config.json": _renamed(sampling, _SAMPLING_KEYS),
    }
    if tokens:
        names = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
        settings: dict[str, Any] = {
            name: tokens[ids[key]] for key, name in names.items() if ids[key] in range(len(tokens))
        }
        templates = _under("tokenizer.chat_template.", metadata) | {"default": metadata.get("tokenizer.chat_template")}
        files |= {TOKENIZER: vocabulary, "tokenizer_config.json": settings | {"chat_template": templates}}
    return files


def _config(metadata: dict[str, Any], shapes: dict[str, list[int]], rope: dict[str, list[float]]) -> dict[str, Any]:
    architecture = metadata["general.architecture"]
    if metadata.get("general.type", "model") != "model":
        raise ValueError(f"it is no model, but of the type {metadata['general.type']!r:.80}")
    if architecture not in _MODEL_TYPES:
        raise ValueError(f"its architecture {architecture!r:.80} is none of {', '.join(_MODEL_TYPES)}")
    own = _under(f"{architecture}.", metadata)
    config = _renamed(own, _KEYS)
    hidden, layers = own["embedding_length"], own["block_count"]
    head_dim = config.setdefault("head_dim", hidden // own["attention.head_count"])
    config.setdefault("num_key_value_heads", own["attention.head_count"])
    config |= {
        "model_type": "mixtral" if architecture == "llama" and own.get("expert_count") else _MODEL_TYPES[architecture],
        "vocab_size": shapes["token_embd.weight"][0],
        "tie_word_embeddings": "output.weight" not in shapes,
        "attention_bias": "blk.0.attn_q.bias" in shapes or "blk.0.attn_qkv.bias" in shapes,
        "mlp_bias": "blk.0.ffn_down.bias" in shapes,
        "partial_rotary_factor": own.get("rope.dimension_count", head_dim) / head_dim,
        "norm_topk_prob": True,
    }
    if architecture == "gpt2":
        config["n_inner"] = own["feed_forward_length"]
    if architecture == "minicpm":  # with the defaults of the files that llama.cpp wrote before it had these keys
        config.setdefault("scale_emb", 12.0)
        config["scale_depth"] = own["residual_scale"] * layers**0.5 if "residual_scale" in own else 1.4
        config["dim_model_base"] = hidden / own["logit_scale"] if "logit_scale" in own else 256

    scaling = _renamed(_under("rope.scaling.", own), _ROPE_KEYS)
    if divisors := rope.get("rope_freqs.weight"):  # Llama 3's scaling, worked out
        scaling = {"rope_type": "longrope", "short_factor": divisors, "long_factor": divisors, "attention_factor": 1.0}
    elif "rope_factors_long.weight" in rope:
        scaling |= {f"{name}_factor": rope[f"rope_factors_{name}.weight"] for name in ("long", "short")}
        scaling |= {"rope_type": "longrope", "attention_factor": own.get("rope.scaling.attn_factor", 1.0)}
    return config | ({} if scaling.get("rope_type", "none") == "none" else {"rope_scaling": scaling})


def _under(prefix: str, values: dict[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}


def _renamed(values: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    """A float32 goes back to the short decimal that it was made from."""
    found = {name: values[key] for key, name in names.items() if key in values}
    return {name: float(f"{value:.7g}") if isinstance(value, float) else value for name, value in found.items()}
