"""Translates each GGUF architecture's keys into config.json.

A header leaves out whatever llama.cpp's code for the architecture has built in, so that is filled in here.
"""

from dataclasses import dataclass
from typing import Any

from halimede.config.gguf_keys import Keys

POOLING_KEY = "gguf_pooling_type"  # in config.json, under vLLM's names

Config = dict[str, Any]

_KEYS = {
    "context_length": "max_position_embeddings",
    "feed_forward_length": "intermediate_size",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "rope.freq_base": "rope_theta",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "nextn_predict_layers": "num_nextn_predict_layers",
}
_ROPE_KEYS = {
    "rope.scale_linear": "factor",
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_attn_factor": "attention_factor",
}
_POOLING_TYPES = {0: None, 1: "MEAN", 2: "CLS", 3: "LAST"}
_SOFTMAX, _SIGMOID, _ROOT_SOFTPLUS = 1, 2, 4
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {  # of keys that are not applied: those that ask for nothing, or any
    **dict.fromkeys(("vocab_size", "tensor_data_layout", "use_parallel_residual", "rope.scaling.finetuned"), ()),
    **dict.fromkeys(("attention.causal", "expert_weights_norm"), (True,)),
    "expert_gating_func": (_SOFTMAX,),
    "rope.scaling.yarn_ext_factor": (1, -1),
    **dict.fromkeys(("expert_weights_scale", "expert_group_count", "expert_group_used_count"), (0, 1)),
    **dict.fromkeys(("embedding_scale", "residual_scale", "logit_scale"), (0, 1)),
    **dict.fromkeys(("expert_shared_count", "expert_shared_feed_forward_length"), (0,)),
    **dict.fromkeys(("attention.scale", "attention.clamp_kqv", "attention.max_alibi_bias"), (0,)),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "rope.scaling.yarn_log_multiplier"), (0,)),
    **dict.fromkeys(("attention.shared_kv_layers", "embedding_length_per_layer_input"), (0,)),
}


@dataclass
class _Model:
    keys: Keys
    shapes: dict[str, list[int]]
    rope: dict[str, list[float]]  # the tensors of frequencies
    config: Config  # so far

    @property
    def layers(self) -> int:
        return self.config["num_hidden_layers"]

    @property
    def epsilon(self) -> float:
        """Converters differ in the kind of norm that they file it under."""
        return self.config.get("layer_norm_epsilon") or self.config["rms_norm_eps"]

    def has(self, layer: int, tensor: str) -> bool:
        return f"blk.{layer}.{tensor}.weight" in self.shapes

    def scale_rope(self, **settings: Any) -> None:
        self.config.setdefault("rope_scaling", {}).update(settings)


def model_config(metadata: dict[str, Any], shapes: dict[str, list[int]], rope: dict[str, list[float]]) -> Config:
    """Raises KeyError and ValueError."""
    architecture = metadata["general.architecture"]
    if metadata.get("general.type", "model") != "model":
        raise ValueError(f"it is no model, but of the type {metadata['general.type']!r:.80}")
    if architecture not in ARCHITECTURES:
        raise ValueError(f"its architecture {architecture!r:.80} is none of {', '.join(ARCHITECTURES)}")
    keys, (model_type, *steps) = Keys(f"{architecture}.", metadata), ARCHITECTURES[architecture]
    model = _Model(keys, shapes, rope, {"model_type": model_type} | _usual(keys, shapes, rope))
    keys.allow("attention.value_length", model.config["head_dim"])
    for step in steps:
        model.config |= step(model)
    for key, values in _NEUTRAL_VALUES.items():
        keys.allow(key, *values)
    keys.allow("embedding_length_out", 0, model.config["hidden_size"])
    keys.allow("attention.sliding_window", 0, keys.get("context_length"))
    keys.refuse_the_rest()
    return model.config


def _usual(keys: Keys, shapes: dict[str, list[int]], rope: dict[str, list[float]]) -> Config:
    hidden, heads = keys["embedding_length"], keys["attention.head_count"]
    head_dim = keys.get("attention.key_length", hidden // heads)
    config = keys.renamed(_KEYS) | {
        "num_hidden_layers": keys["block_count"] - keys.get("nextn_predict_layers", 0),
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": keys.get("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "vocab_size": shapes["token_embd.weight"][0],
        "tie_word_embeddings": "output.weight" not in shapes,
        "attention_bias": any(name.endswith((".attn_q.bias", ".attn_qkv.bias")) for name in shapes),
        "mlp_bias": "blk.0.ffn_down.bias" in shapes,
        "partial_rotary_factor": keys.get("rope.dimension_count", head_dim) / head_dim,
        "norm_topk_prob": True,
    }
    if not 0 < config["num_hidden_layers"] <= len(shapes):
        raise ValueError(f"its header claims {config['num_hidden_layers']} layers, and it has {len(shapes)} tensors")
    if (pooling := keys.get("pooling_type", 0)) not in _POOLING_TYPES and "cls.output.weight" not in shapes:
        raise ValueError(f"its header sets pooling_type to {pooling!r:.80}, and only MEAN, CLS and LAST are read")
    if _POOLING_TYPES.get(pooling):
        config[POOLING_KEY] = _POOLING_TYPES[pooling]
    if scaling := _rope_scaling(keys, rope):
        config["rope_scaling"] = scaling
    return config


def _rope_scaling(keys: Keys, rope: dict[str, list[float]]) -> Config:
    """As in llama.cpp, a factor with no type is linear."""
    scaling, gain = {"rope_type": "linear"} | keys.renamed(_ROPE_KEYS), keys.get("rope.scaling.attn_factor", 1.0)
    stretches = scaling["rope_type"] != "none" and scaling.get("factor") not in (None, 0, 1)
    if divisors := rope.get("rope_freqs.weight"):  # Llama 3's scaling, worked out
        factors = {"short_factor": divisors, "long_factor": divisors}
    elif "rope_factors_long.weight" in rope:
        factors = {f"{name}_factor": rope[f"rope_factors_{name}.weight"] for name in ("long", "short")}
    elif gain != 1:
        raise ValueError("its header sets rope.scaling.attn_factor, which Halimede applies only to LongRoPE")
    else:
        return scaling if stretches else {}
    if stretches and scaling["rope_type"] != "longrope":
        raise ValueError(f"its header scales RoPE twice: by a tensor of factors, and as {scaling['rope_type']!r:.80}")
    original = {key: value for key, value in scaling.items() if key == "original_max_position_embeddings"}
    return {"rope_type": "longrope", "attention_factor": gain} | original | factors


def _llama(m: _Model) -> Config:
    return {"model_type": "mixtral"} if m.config.get("num_experts") else {}


def _gpt2(m: _Model) -> Config:
    return {"n_inner": m.config["intermediate_size"]}


def _minicpm(m: _Model) -> Config:
    """With the defaults of the files that llama.cpp wrote before it had these keys."""
    residual, logit = m.keys.get("residual_scale"), m.keys.get("logit_scale")
    return {
        "scale_emb": m.keys.get("embedding_scale", 12.0),
        "scale_depth": residual * m.layers**0.5 if residual else 1.4,
        "dim_model_base": m.config["hidden_size"] / logit if logit else 256,
    }


def _phi3(m: _Model) -> Config:
    return {"sliding_window": m.keys.get("attention.sliding_window") or None}


def _ministral3(m: _Model) -> Config:
    if not (beta := m.keys.get("attention.temperature_scale")):
        return {"model_type": "mistral", "sliding_window": None}
    m.scale_rope(llama_4_scaling_beta=beta, mscale=1, mscale_all_dim=m.keys.get("rope.scaling.yarn_log_multiplier"))
    m.scale_rope(original_max_position_embeddings=m.keys["rope.scaling.original_context_length"])
    return {}


def _three_axes(m: _Model) -> Config:
    """They matter only for images."""
    m.keys.allow("n_deepstack_layers")
    if sections := m.keys.get("rope.dimension_sections"):
        m.scale_rope(mrope_section=sections[:3])
    return {}


def _delta_net(m: _Model) -> Config:
    k, value_heads = m.keys, m.keys["ssm.time_step_rank"]
    config = k.renamed({"full_attention_interval": "full_attention_interval"}) | {
        "linear_conv_kernel_dim": k["ssm.conv_kernel"],
        "linear_key_head_dim": k["ssm.state_size"],
        "linear_num_key_heads": k["ssm.group_count"],
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": k["ssm.inner_size"] // value_heads,
        "shared_expert_intermediate_size": k.get("expert_shared_feed_forward_length"),
    }
    if recurrent := k.get("attention.recurrent_layers"):
        config["layer_types"] = ["linear_attention" if each else "full_attention" for each in recurrent[: m.layers]]
    return config


def _qwen3_next(m: _Model) -> Config:
    """Only older files keep its projections fused. Newer ones have Qwen3.5's."""
    dense = [layer for layer in range(m.layers) if m.has(layer, "ffn_down")]
    fused = any(m.has(layer, "ssm_in") for layer in range(m.layers))
    return {"mlp_only_layers": dense, "model_type": "qwen3_next" if fused else "qwen3_5_moe_text"}


def _gemma3(m: _Model) -> Config:
    c, window = m.config, m.keys.get("attention.sliding_window")
    is_27b = m.layers == 62
    return {
        "query_pre_attn_scalar": c["hidden_size"] / c["num_attention_heads"] if is_27b else c["head_dim"],
        "sliding_window": window or None,
        "sliding_window_pattern": m.keys.get("attention.sliding_window_pattern", 6) if window else 1,
        "rope_local_base_freq": m.keys.get("rope.freq_base_swa"),
        "final_logit_softcapping": m.keys.get("final_logit_softcapping") or None,
    }


def _gemma_embedding(m: _Model) -> Config:
    for key in ("attention.causal", *(f"dense_{layer}_feat_{side}" for layer in (2, 3) for side in ("in", "out"))):
        m.keys.allow(key)
    return {"use_bidirectional_attention": True, "architectures": ["Gemma3TextModel"]}


def _gemma4(m: _Model) -> Config:
    k, c, near = m.keys, m.config, m.keys["attention.key_length_swa"]
    slides, kv_heads = (k.by_layer(f"attention.{key}", m.layers) for key in ("sliding_window_pattern", "head_count_kv"))
    turning = m.rope["rope_freqs.weight"].count(1) / len(m.rope["rope_freqs.weight"])  # the other pairs stand still
    k.allow("attention.value_length_swa", near)
    k.allow("rope.dimension_count_swa", near)
    return {
        "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
        "per_layer_config": {
            layer: {"num_key_value_heads": kv_heads[layer], "head_dim": near if slides[layer] else c["head_dim"]}
            for layer in range(m.layers)
        },
        "num_key_value_heads": max(kv_heads),
        "attention_k_eq_v": not m.has(m.layers - 1, "attn_v"),
        "sliding_window": k["attention.sliding_window"],
        "final_logit_softcapping": k.get("final_logit_softcapping") or None,
        "hidden_size_per_layer_input": 0,
        "use_bidirectional_attention": "vision",
        "enable_moe_block": bool(c.get("num_experts")),
        "top_k_experts": c.get("num_experts_per_tok"),
        "rope_scaling": {
            "full_attention": {
                "rope_type": "proportional",
                "partial_rotary_factor": turning,
                "rope_theta": c["rope_theta"],
            },
            "sliding_attention": {"rope_theta": k.get("rope.freq_base_swa", 1e4)},
        },
    }


def _gpt_oss(m: _Model) -> Config:
    m.scale_rope(truncate=False)
    return {"sliding_window": m.keys["attention.sliding_window"]}


def _llama4(m: _Model) -> Config:
    config = {
        "intermediate_size_mlp": m.config["intermediate_size"],
        "intermediate_size": m.config["moe_intermediate_size"],
        "interleave_moe_layer_step": m.keys["interleave_moe_layer_step"],
        "use_qk_norm": m.config.get("num_experts") != 128,  # Maverick has none
    }
    if m.keys.values.get("attention.sliding_window") == 0:
        config |= {"attention_chunk_size": None, "no_rope_layers": [1] * m.layers}
    return config


def _minimax(m: _Model) -> Config:
    m.keys.allow("expert_gating_func", _SIGMOID)
    return {"sliding_window": None}


def _grouped_experts(m: _Model) -> Config:
    """The bias on the choice goes with the sigmoid, which older headers do not name."""
    k, sigmoid = m.keys, any(name.endswith("exp_probs_b.bias") for name in m.shapes)
    k.allow("expert_gating_func", _SIGMOID if sigmoid else _SOFTMAX)
    k.allow("leading_dense_block_count")
    return {
        "mlp_layer_types": ["dense" if m.has(layer, "ffn_down") else "sparse" for layer in range(m.layers)],
        "first_k_dense_replace": 0,
        "n_shared_experts": k.get("expert_shared_count", 0),
        "routed_scaling_factor": k.get("expert_weights_scale") or 1,
        "norm_topk_prob": k.get("expert_weights_norm", False),
        "n_group": k.get("expert_group_count") or 1,
        "topk_group": k.get("expert_group_used_count") or 1,
        "scoring_func": "sigmoid" if sigmoid else "softmax",
        "topk_method": "noaux_tc" if sigmoid else "group_limited_greedy",
    }


def _glm4_moe(m: _Model) -> Config:
    return {"use_qk_norm": m.has(0, "attn_q_norm")}


def _latent(m: _Model) -> Config:
    """Older files have the sizes of the expanded heads under the plain keys."""
    k, rotated = m.keys, m.keys["rope.dimension_count"]
    if multiplier := k.get("rope.scaling.yarn_log_multiplier"):
        m.scale_rope(mscale=10 * multiplier, mscale_all_dim=10 * multiplier)
    return {
        "q_lora_rank": k.get("attention.q_lora_rank") or None,
        "kv_lora_rank": k["attention.kv_lora_rank"],
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": k.get("attention.key_length_mla", m.config["head_dim"]) - rotated,
        "v_head_dim": k.get("attention.value_length_mla", k["attention.value_length"]),
        "attention_bias": "blk.0.attn_output.bias" in m.shapes,
        "partial_rotary_factor": 1,
    }


def _indexer(m: _Model) -> Config:
    sizes = {"head_count": "index_n_heads", "key_length": "index_head_dim", "top_k": "index_topk"}
    own = m.keys.get("attention.indexer.types") or [m.has(layer, "indexer.proj") for layer in range(m.layers)]
    config = {name: m.keys[f"attention.indexer.{key}"] for key, name in sizes.items()}
    return config | {"indexer_types": ["full" if each else "shared" for each in own]}


def _deepseek_v4(m: _Model) -> Config:
    k, limit = m.keys, m.keys.by_layer("swiglu_clamp_exp", m.layers)[0]
    names = {"attention.output_group_count": "o_groups", "attention.output_lora_rank": "o_lora_rank"}
    names |= {f"attention.{name}": name for name in ("q_lora_rank", "sliding_window", "compress_ratios")}
    names |= {"attention.compress_rope_freq_base": "compress_rope_theta", "hash_layer_count": "num_hash_layers"}
    names |= {"hyper_connection.count": "hc_mult", "hyper_connection.epsilon": "hc_eps"}
    names |= {"hyper_connection.sinkhorn_iterations": "hc_sinkhorn_iters"}
    names |= {"expert_shared_count": "n_shared_experts", "expert_weights_scale": "routed_scaling_factor"}
    if {*k["swiglu_clamp_exp"], *k.get("swiglu_clamp_shexp", ())} != {limit}:
        raise ValueError("its header sets swiglu_clamp_exp to several values, and Halimede applies only one")
    k.allow("expert_gating_func", _ROOT_SOFTPLUS)
    k.allow("embedding_length_out")
    return k.renamed(names) | {"swiglu_limit": limit}


def _mamba(m: _Model) -> Config:
    k, heads = m.keys, m.keys["ssm.time_step_rank"]
    return {
        "mamba_n_heads": heads,
        "mamba_d_head": k["ssm.inner_size"] // heads,
        "mamba_d_conv": k["ssm.conv_kernel"],
        **dict.fromkeys(("mamba_d_state", "ssm_state_size"), k["ssm.state_size"]),
        **dict.fromkeys(("mamba_n_groups", "n_groups"), k["ssm.group_count"]),
        **dict.fromkeys(("mamba_proj_bias", "use_bias"), any(name.endswith("ssm_in.bias") for name in m.shapes)),
        "mamba_conv_bias": any(name.endswith("ssm_conv1d.bias") for name in m.shapes),
        "num_key_value_heads": max(k.by_layer("attention.head_count_kv", m.layers)),
        "intermediate_size": max(k.by_layer("feed_forward_length", m.layers)),
    }


def _granite(m: _Model) -> Config:
    k, c = m.keys, m.config
    scales = {"embedding_scale": "embedding_multiplier", "residual_scale": "residual_multiplier"}
    return k.renamed(scales | {"logit_scale": "logits_scaling"}) | {
        "attention_multiplier": k.get("attention.scale") or c["head_dim"] ** -0.5,
        "layer_types": ["mamba" if m.has(layer, "ssm_in") else "attention" for layer in range(m.layers)],
        "position_embedding_type": "rope" if k.get("rope.scaling.finetuned", True) else "nope",
        "num_local_experts": c.get("num_experts", 0),
        "shared_intermediate_size": k.get("expert_shared_feed_forward_length") or c["intermediate_size"],
    }


def _nemotron(m: _Model) -> Config:
    letters = {"ssm_in": "M", "attn_output": "*", "ffn_gate_inp": "E"}
    kinds = (next((letters[name] for name in letters if m.has(layer, name)), "-") for layer in range(m.layers))
    sizes = {"expert_shared_feed_forward_length": "moe_shared_expert_intermediate_size"}
    return m.keys.renamed(sizes | {"moe_latent_size": "moe_latent_size"}) | {
        "hybrid_override_pattern": "".join(kinds),
        "n_routed_experts": m.config.get("num_experts"),
        "layer_norm_epsilon": m.epsilon,
    }


def _encoder(m: _Model) -> Config:
    """RoBERTa's files have the positions cut to begin as BERT's do."""
    m.keys.allow("attention.causal", False)
    labels = m.keys.get("classifier.output_labels", [])
    config = {"architectures": ["BertModel"], "layer_norm_eps": m.epsilon}
    if types := m.shapes.get("token_types.weight"):
        config["type_vocab_size"] = (1, *types)[-2]
    if head := m.shapes.get("cls.output.weight"):
        if "cls.weight" not in m.shapes:
            raise ValueError("its classifier lacks the pooler that it was trained on; use the safetensors checkpoint")
        config |= {"architectures": ["BertForSequenceClassification"], "num_labels": (1, *head)[-2]}
        config["id2label"] = dict(enumerate(labels))
    elif "cls.weight" in m.shapes:
        raise ValueError("its classifier lacks the pooler that it was trained on; use the safetensors checkpoint")
    return config


def _modern_bert(m: _Model) -> Config:
    names = {"attention.sliding_window": "local_attention", "hidden_activation": "hidden_activation"}
    names |= {"attention.sliding_window_pattern": "global_attn_every_n_layers"}
    names |= {"rope.freq_base": "global_rope_theta", "rope.freq_base_swa": "local_rope_theta"}
    return m.keys.renamed(names) | {
        "norm_eps": m.epsilon,
        "norm_bias": "output_norm.bias" in m.shapes,
        "classifier_bias": "cls.bias" in m.shapes,
        "classifier_pooling": {1: "mean", 2: "cls"}[m.keys.get("classifier.pooling_type", 1)],
    }


ARCHITECTURES: dict[str, tuple[Any, ...]] = {
    "llama": ("llama", _llama),  # which is also Mistral and Mixtral
    "llama4": ("llama4_text", _llama4),
    "mistral3": ("ministral3", _ministral3),
    "qwen2": ("qwen2",),
    "qwen2vl": ("qwen2", _three_axes),
    "qwen3": ("qwen3",),
    "qwen3moe": ("qwen3_moe",),
    "qwen3vl": ("qwen3", _three_axes),
    "qwen3vlmoe": ("qwen3_moe", _three_axes),
    "qwen35": ("qwen3_5_text", _delta_net, _three_axes),
    "qwen35moe": ("qwen3_5_moe_text", _delta_net, _three_axes),
    "qwen3next": ("qwen3_next", _delta_net, _qwen3_next),
    "gemma3": ("gemma3_text", _gemma3),
    "gemma4": ("gemma4_text", _gemma4),
    "gpt-oss": ("gpt_oss", _gpt_oss),
    "gpt2": ("gpt2", _gpt2),
    "phi3": ("phi3", _phi3),
    "deepseek2": ("deepseek_v3", _grouped_experts, _latent),
    "deepseek32": ("deepseek_v32", _grouped_experts, _latent, _indexer),
    "deepseek4": ("deepseek_v4", _deepseek_v4, _indexer),
    "chatglm": ("glm",),
    "glm4": ("glm4",),
    "glm4moe": ("glm4_moe", _grouped_experts, _glm4_moe),
    "glm-dsa": ("glm_moe_dsa", _grouped_experts, _latent, _indexer),
    "minicpm": ("minicpm", _minicpm),
    "minimax-m2": ("minimax_m2", _minimax),
    "granitehybrid": ("granitemoehybrid", _mamba, _granite),
    "nemotron_h": ("nemotron_h", _mamba, _nemotron),
    "nemotron_h_moe": ("nemotron_h", _mamba, _grouped_experts, _nemotron),
    "bert": ("bert", _encoder),
    "nomic-bert": ("nomic_bert", _encoder),
    "modern-bert": ("modernbert", _encoder, _modern_bert),
    "gemma-embedding": ("gemma3_text", _gemma3, _gemma_embedding),
}
"""Each one's `model_type`, and the functions that add to its config."""
