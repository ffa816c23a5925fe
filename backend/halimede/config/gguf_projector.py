"""Joins the header of an `mmproj` file, which holds an image encoder, to its text model's config.json.

Such a file has few of the settings for preparing images. The rest are those that each family is published with.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from halimede.config.gguf_architectures import Config
from halimede.config.gguf_header import Header
from halimede.config.gguf_keys import Keys

_IDLE_KEYS = ("projector_type", "feed_forward_length", "attention.layer_norm_epsilon", "image_size")


class _Family(NamedTuple):
    config: Config  # beside the text model's and the encoder's
    vision: Config
    preprocessing: Config
    text_types: tuple[str, ...]  # of the models that it goes with


def with_projector(text: Config, header: Header, tokens: list[str]) -> tuple[Config, Config]:
    """config.json and preprocessor_config.json. Raises KeyError and ValueError."""
    keys, shapes = Keys("clip.vision.", header.metadata), header.shapes
    kind = header.metadata.get("clip.vision.projector_type") or header.metadata.get("clip.projector_type")
    if kind not in PROJECTORS:
        raise ValueError(f"its projector {kind!r:.80} is none of {', '.join(PROJECTORS)}")
    width, heads, layers = keys["embedding_length"], keys["attention.head_count"], keys["block_count"]
    vision = {"hidden_size": width, "patch_size": keys["patch_size"]}
    vision |= {"num_hidden_layers": layers, "depth": layers, "num_attention_heads": heads, "num_heads": heads}
    vision["intermediate_size"] = (
        sum(shapes["v.blk.0.ffn_up.weight"]) - width
    )  # older files have it the other way round
    family = PROJECTORS[kind](keys, header, text, tokens)
    if keys["projection_dim"] != text["hidden_size"] or text["model_type"] not in family.text_types:
        raise ValueError(f"its projector, {kind} to a width of {keys['projection_dim']}, is for another text model")
    colours = {"image_mean": keys["image_mean"], "image_std": keys["image_std"]}
    for key in _IDLE_KEYS:
        keys.allow(key)
    keys.refuse_the_rest()
    shared = {key: text[key] for key in ("tie_word_embeddings", "eos_token_id")}
    config = shared | {"text_config": text, "vision_config": vision | family.vision} | family.config
    return config, colours | family.preprocessing


def _gemma3(keys: Keys, header: Header, text: Config, tokens: list[str]) -> _Family:
    side = keys["image_size"]
    count = (side // keys["patch_size"] // keys.get("projector.scale_factor", 4)) ** 2
    config = {"model_type": "gemma3", "mm_tokens_per_image": count}
    return _Family(config, _siglip(keys), {"size": {"height": side, "width": side}}, ("gemma3_text",))


def _gemma4(keys: Keys, header: Header, text: Config, tokens: list[str]) -> _Family:
    vision = {
        "head_dim": header.shapes["v.blk.0.attn_q_norm.weight"][0],
        "position_embedding_size": header.shapes["v.position_embd.weight"][1],
        "pooling_kernel_size": keys.get("projector.scale_factor", 3),
        "rms_norm_eps": keys["attention.layer_norm_epsilon"],
        "standardize": "v.std_bias" in header.shapes,
    }
    return _Family({"model_type": "gemma4"}, vision, {}, ("gemma4_text",))


def _idefics3(keys: Keys, header: Header, text: Config, tokens: list[str]) -> _Family:
    tile = keys["image_size"]
    sizes = {"size": {"longest_edge": keys.get("preproc_image_size", tile)}, "max_image_size": {"longest_edge": tile}}
    config = {"model_type": "idefics3", "scale_factor": keys["projector.scale_factor"]}
    return _Family(config, _siglip(keys), sizes, ("llama",))


def _siglip(keys: Keys) -> Config:
    return {"image_size": keys["image_size"], "layer_norm_eps": keys["attention.layer_norm_epsilon"]}


def _pixtral(keys: Keys, header: Header, text: Config, tokens: list[str]) -> _Family:
    config = {
        "model_type": "mistral3",
        "spatial_merge_size": keys["spatial_merge_size"],
        "multimodal_projector_bias": "mm.1.bias" in header.shapes,
        "image_token_index": tokens.index("[IMG]"),
    }
    if text["model_type"] == "llama":
        config["text_config"] = text | {"model_type": "mistral", "sliding_window": None}
    vision = {"hidden_act": "silu" if header.metadata.get("clip.use_silu") else "gelu"}
    return _Family(config, vision, {"size": {"longest_edge": keys["image_size"]}}, ("llama", "mistral", "ministral3"))


def _qwen2(keys: Keys, header: Header, text: Config, tokens: list[str]) -> _Family:
    width = keys["embedding_length"]
    vision = {"embed_dim": width, "mlp_ratio": sum(header.shapes["v.blk.0.ffn_up.weight"]) // width - 1}
    return _Family({"model_type": "qwen2_vl"}, vision, {"max_pixels": 16384 * 28 * 28}, ("qwen2",))


def _qwen2_5(keys: Keys, header: Header, text: Config, tokens: list[str]) -> _Family:
    period = keys["n_wa_pattern"]
    vision = {"fullatt_block_indexes": list(range(period - 1, keys["block_count"], period)), "tokens_per_second": 2}
    vision["window_size"] = keys.get("window_size", 112)
    return _Family({"model_type": "qwen2_5_vl"}, vision, {"max_pixels": 16384 * 28 * 28}, ("qwen2",))


def _qwen3(keys: Keys, header: Header, text: Config, tokens: list[str]) -> _Family:
    types = {
        "qwen3": "qwen3_vl",
        "qwen3_moe": "qwen3_vl_moe",
        "qwen3_5_text": "qwen3_5",
        "qwen3_5_moe_text": "qwen3_5_moe",
    }
    vision = {
        "num_position_embeddings": header.shapes["v.position_embd.weight"][0],
        "spatial_merge_size": keys.get("spatial_merge_size", 2),
        "deepstack_visual_indexes": [layer for layer, taps in enumerate(keys.get("is_deepstack_layers", [])) if taps],
    }
    size = {"size": {"shortest_edge": 1 << 16, "longest_edge": 1 << 24}}
    return _Family({"model_type": types.get(text["model_type"])}, vision, size, tuple(types))


PROJECTORS: dict[Any, Callable[[Keys, Header, Config, list[str]], _Family]] = {
    "gemma3": _gemma3,
    "gemma4v": _gemma4,
    "idefics3": _idefics3,
    "pixtral": _pixtral,
    "qwen2vl_merger": _qwen2,
    "qwen2.5vl_merger": _qwen2_5,
    "qwen3vl_merger": _qwen3,
}
