"""Translates a GGUF header's keys into config.json and the other small files."""

from typing import Any

TOKENIZER = "gguf_tokenizer.json"  # the header's own keys, which processing/gguf_tokenizer.py builds a tokenizer from
POOLING_KEY = "gguf_pooling_type"  # in config.json, under vLLM's names
UNAPPLIED_KEY = "gguf_unapplied"  # in generation_config.json: the header's sampling settings that Halimede lacks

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
}
_ROPE_KEYS = {
    "type": "rope_type",
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_attn_factor": "attention_factor",
}
_POOLING_TYPES = {0: None, 1: "MEAN", 2: "CLS", 3: "LAST"}
_OWN_KEYS = {  # that only one architecture has
    "minicpm": ("embedding_scale", "residual_scale", "logit_scale"),
    "qwen3vl": ("rope.dimension_sections", "n_deepstack_layers"),  # which matter only for images
}
_IDLE_KEYS = ("vocab_size", "tensor_data_layout", "use_parallel_residual", "rope.scaling.finetuned")
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {  # of keys that are not applied: those that ask for nothing
    "attention.causal": (True,),
    "expert_weights_norm": (True,),
    "expert_gating_func": (1,),  # softmax
    "rope.scaling.yarn_ext_factor": (1, -1),
    **dict.fromkeys(("expert_weights_scale", "expert_group_count", "expert_group_used_count"), (0, 1)),
    **dict.fromkeys(("embedding_scale", "residual_scale", "logit_scale"), (0, 1)),
    **dict.fromkeys(("expert_shared_count", "expert_shared_feed_forward_length", "nextn_predict_layers"), (0,)),
    **dict.fromkeys(("attention.scale", "attention.clamp_kqv", "attention.max_alibi_bias"), (0,)),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "rope.scaling.yarn_log_multiplier"), (0,)),
}
_SAMPLING_KEYS = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_SAMPLING_KEYS |= {"penalty_repeat": "repetition_penalty"}
# A header has room for one end token of each kind, so llama.cpp also knows these by their text.
_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<|observation|>")
_CONTROL_ENDS = (
    "</s>",
    "<eos>",
    "<end_of_turn>",
    "<EOT>",
    "<｜end▁of▁sentence｜>",
)  # other vocabularies have them as text
_END_KINDS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_CONTROL = 3
_SENTENCEPIECE_IDS = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}  # where the header names none


def small_files(metadata: dict[str, Any], shapes: dict[str, list[int]], rope: dict[str, list[float]]) -> dict[str, Any]:
    """Their JSON, by name. `rope` has the tensors of frequencies. Raises KeyError and ValueError."""
    vocabulary = _under("tokenizer.ggml.", metadata)
    if vocabulary.get("model") == "llama":
        vocabulary = _SENTENCEPIECE_IDS | vocabulary
    if vocabulary.get("suppress_tokens"):
        raise ValueError("its header sets tokenizer.ggml.suppress_tokens, which Halimede does not apply")
    vocabulary["model_name"] = metadata.get("general.name", "")
    tokens = vocabulary.get("tokens", [])
    ids = {name: vocabulary.get(f"{name}_token_id") for name in ("bos", "eos", "unknown", "padding")}
    files = {
        "config.json": _config(metadata, shapes, rope) | {"eos_token_id": _end_tokens(vocabulary)},
        "generation_config.json": _sampling_defaults(_under("general.sampling.", metadata)),
    }
    if tokens:
        names = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
        settings: dict[str, Any] = {
            name: tokens[ids[key]] for key, name in names.items() if ids[key] in range(len(tokens))
        }
        templates = _under("tokenizer.chat_template.", metadata) | {"default": metadata.get("tokenizer.chat_template")}
        files |= {TOKENIZER: vocabulary, "tokenizer_config.json": settings | {"chat_template": templates}}
    return files


def _end_tokens(vocabulary: dict[str, Any]) -> list[int]:
    tokens = vocabulary.get("tokens", [])
    ends = {vocabulary[key] for kind in _END_KINDS if (key := f"{kind}_token_id") in vocabulary}
    ends |= {tokens.index(text) for text in _ENDS if text in tokens}
    kinds = zip(tokens, vocabulary.get("token_type", []), strict=False)
    ends |= {token for token, (text, kind) in enumerate(kinds) if kind == _CONTROL and text in _CONTROL_ENDS}
    return sorted(ends)


def _sampling_defaults(sampling: dict[str, Any]) -> dict[str, Any]:
    unapplied = [key for key in ("mirostat", "xtc_probability", "sequence") if sampling.get(key)]
    if sampling.get("penalty_repeat", 1) != 1 and sampling.get("penalty_last_n", -1) != -1:
        unapplied.append("penalty_last_n")
    return _renamed(sampling, _SAMPLING_KEYS) | ({UNAPPLIED_KEY: unapplied} if unapplied else {})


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
        config["scale_emb"] = own.get("embedding_scale", 12.0)
        config["scale_depth"] = own["residual_scale"] * layers**0.5 if "residual_scale" in own else 1.4
        config["dim_model_base"] = hidden / own["logit_scale"] if "logit_scale" in own else 256
    if own.get("pooling_type", 0) not in _POOLING_TYPES:
        problem = "only MEAN, CLS and LAST are read; for a reranker, use its safetensors checkpoint"
        raise ValueError(f"its header sets {architecture}.pooling_type to {own['pooling_type']!r:.80}, and {problem}")
    if pooling := _POOLING_TYPES[own.get("pooling_type", 0)]:
        config[POOLING_KEY] = pooling
    if scaling := _rope_scaling(own, rope):
        config["rope_scaling"] = scaling
    _refuse_unapplied(architecture, own, config)
    return config


def _rope_scaling(own: dict[str, Any], rope: dict[str, list[float]]) -> dict[str, Any]:
    """As in llama.cpp, a factor with no type is linear."""
    scaling = {"rope_type": "linear", "factor": own.get("rope.scale_linear")}
    scaling |= _renamed(_under("rope.scaling.", own), _ROPE_KEYS)
    stretches = scaling["rope_type"] != "none" and scaling["factor"] not in (None, 0, 1)
    if divisors := rope.get("rope_freqs.weight"):  # Llama 3's scaling, worked out
        factors = {"short_factor": divisors, "long_factor": divisors}
    elif "rope_factors_long.weight" in rope:
        factors = {f"{name}_factor": rope[f"rope_factors_{name}.weight"] for name in ("long", "short")}
    elif own.get("rope.scaling.attn_factor", 1) != 1:
        raise ValueError("its header sets rope.scaling.attn_factor, which Halimede applies only to LongRoPE")
    else:
        return scaling if stretches else {}
    if stretches and scaling["rope_type"] != "longrope":
        raise ValueError(f"its header scales RoPE twice: by a tensor of factors, and as {scaling['rope_type']!r:.80}")
    original = {key: value for key, value in scaling.items() if key == "original_max_position_embeddings"}
    return {"rope_type": "longrope", "attention_factor": own.get("rope.scaling.attn_factor", 1.0)} | original | factors


def _refuse_unapplied(architecture: str, own: dict[str, Any], config: dict[str, Any]) -> None:
    """Any key of the architecture may change the results, so each must be applied, or known to ask for nothing."""
    known = {*_KEYS, *_IDLE_KEYS, *_OWN_KEYS.get(architecture, ()), "pooling_type", "rope.dimension_count"}
    known |= {"rope.scale_linear", "rope.scaling.attn_factor", *(f"rope.scaling.{key}" for key in _ROPE_KEYS)}
    neutral = _NEUTRAL_VALUES | {
        "attention.value_length": (config["head_dim"],),
        "embedding_length_out": (0, config["hidden_size"]),
        "attention.sliding_window": (0, own.get("context_length")),
    }
    for key, value in own.items():
        if key not in known and value not in neutral.get(key, ()):
            raise ValueError(
                f"its header sets {architecture}.{key:.80} to {value!r:.80}, which Halimede does not apply"
            )


def _under(prefix: str, values: dict[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}


def _renamed(values: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    """A float32 goes back to the short decimal that it was made from."""
    found = {name: values[key] for key, name in names.items() if key in values}
    return {name: float(f"{value:.7g}") if isinstance(value, float) else value for name, value in found.items()}
