"""Cuts a published config down to a few megabytes, and keeps its keys, its layout and its heads' sizes."""

LAYERS, VOCABULARY = 8, 1024
_AT_MOST = {
    **{"vocab_size": VOCABULARY, "vocab_size_per_layer_input": VOCABULARY, "num_hidden_layers": LAYERS},
    **dict.fromkeys(("intermediate_size", "intermediate_size_mlp", "dense_intermediate_size"), 256),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"), 128),
    **dict.fromkeys(("moe_shared_expert_intermediate_size", "moe_latent_size", "o_lora_rank"), 128),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("num_experts_per_tok", "experts_per_token", "top_k_experts", "n_group", "n_groups"), 2),
    **dict.fromkeys(("sliding_window", "attention_chunk_size", "index_topk", "chunk_size"), 32),
    **{"topk_group": 1, "q_lora_rank": 128, "kv_lora_rank": 128, "index_n_heads": 16, "o_groups": 2},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "mamba_num_heads": 8, "max_window_layers": LAYERS},
    **dict.fromkeys(("num_key_value_heads", "num_global_key_value_heads"), 2),
}
_TOWER = {
    **dict.fromkeys(("depth", "num_hidden_layers", "vt_num_hidden_layers"), 1),
    **dict.fromkeys(("hidden_size", "vt_hidden_size", "mm_hidden_size"), 64),
    **dict.fromkeys(("intermediate_size", "vt_intermediate_size", "position_embedding_size"), 64),
    **dict.fromkeys(("projector_input_dim", "projector_output_dim", "vision_output_dim"), 64),
    **dict.fromkeys(("num_heads", "num_attention_heads", "num_key_value_heads", "vt_num_attention_heads"), 2),
}


def shrink(config):
    text = _shrink_text(config.get("text_config", config))
    if "text_config" not in config:
        small = text
    else:
        small = _with_small_ids(config) | {"text_config": text}
        small |= {key: 64 for key in ("projector_hidden_size", "out_hidden_size") if key in small}
    if tower := small.get("vision_config"):
        widths = {key: text["hidden_size"] for key in ("out_hidden_size", "text_hidden_size") if key in tower}
        lists = {key: tower[key][:1] for key in ("layer_types",) if key in tower}
        lists |= {key: [0] for key in ("deepstack_visual_indexes", "fullatt_block_indexes") if tower.get(key)}
        if "vt_hidden_size" in tower:  # Kimi's, whose keys transformers does not read
            small["projection_hidden_size"] = 64
            tower = tower | dict.fromkeys(
                ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
            )
        small["vision_config"] = tower | {key: _TOWER[key] for key in _TOWER.keys() & tower.keys()} | widths | lists
    return small


def _shrink_text(config):
    small = _with_small_ids(_first_layers(config, config["num_hidden_layers"]))
    small |= {key: min(config[key], _AT_MOST[key]) for key in _AT_MOST if config.get(key)}
    small["vocab_size"] = VOCABULARY
    if "compress_ratios" in config:  # the window must hold a whole run
        small |= {"sliding_window": config["sliding_window"], "index_topk": 8}
    if "sparse_attention_config" in config:  # it has a head for each KV head
        small["sparse_attention_config"]["sparse_num_index_heads"] = 2
    heads, unshared = config["num_attention_heads"], config.get("num_key_value_heads") == config["num_attention_heads"]
    sized = config.get("head_dim") or config.get("kv_lora_rank")
    small |= {"num_attention_heads": 4, "hidden_size": 256 if sized else 4 * config["hidden_size"] // heads}
    return small | ({"num_key_value_heads": 4} if unshared else {})


def _first_layers(value, count):
    """Whatever has an entry for each layer is cut."""
    if isinstance(value, dict):
        return {
            key: each if "rope_" in key[:5] or "quantization" in key else _first_layers(each, count)
            for key, each in value.items()
        }
    listed = isinstance(value, list) or (isinstance(value, str) and set(value) <= set("ME*-"))
    return value[:LAYERS] if listed and len(value) >= count else value


def _with_small_ids(config):
    """The tokenizer's ids are below 1,000. Those of images and the like come after them."""
    marks = sorted(key for key, value in config.items() if "_token_i" in key and isinstance(value, int))
    usual = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    moved = {key: 1000 + index for index, key in enumerate(marks)}
    return config | moved | {key: value for key, value in usual.items() if config.get(key) is not None}
