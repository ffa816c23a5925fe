"""The name that each of a GGUF file's tensors has in its family's checkpoints.

A key is a tensor's name within its layer, with or without `.weight` and `.bias`. A value that starts with a slash lies
outside the layers.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from halimede.models.weights import gguf_views as undo
from halimede.models.weights.gguf_views import Config, View, Views

_MLP = ("gate", "up", "down")


def _experts(block: str, shared: str = "shared_experts") -> dict[str, str]:
    return {
        "ffn_gate_inp": f"{block}gate",
        "exp_probs_b.bias": f"{block}gate.e_score_correction_bias",
        **{f"ffn_{part}_exps.weight": f"{block}experts.{part}_proj" for part in (*_MLP, "gate_up")},
        **{f"ffn_{part}_exps.bias": f"{block}experts.{part}_proj_bias" for part in _MLP},
        **{f"ffn_{part}_shexp": f"{block}{shared}.{part}_proj" for part in _MLP},
    }


def _recurrent(block: str) -> dict[str, str]:
    names = {"ssm_a": "A_log", "ssm_d": "D", "ssm_dt.bias": "dt_bias", "ssm_conv1d": "conv1d", "ssm_norm": "norm"}
    return {name: block + own for name, own in (names | {"ssm_in": "in_proj", "ssm_out": "out_proj"}).items()}


def _attention(block: str, out: str = "o_proj") -> dict[str, str]:
    names = {f"attn_{part}": f"{block}{part}_proj" for part in "qkv"}
    names |= {f"attn_{part}_norm": f"{block}{part}_norm" for part in "qk"}
    return names | {"attn_qkv": block + "{qkv}_proj", "attn_output": block + out, "attn_out": block + out}


_LLAMA = {
    **{"token_embd": "/model.embed_tokens", "output_norm": "/model.norm", "output": "/lm_head"},
    **{"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"},
    "post_attention_norm": "post_attention_layernorm",
    **_attention("self_attn."),
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in _MLP},
    **_experts("mlp."),
    **{f"nextn.{name}": name for name in ("eh_proj", "enorm", "hnorm", "embed_tokens")},
    **{f"nextn.shared_head_{name}": f"shared_head.{name}" for name in ("head", "norm")},
}
_GPT2 = {
    **{"token_embd": "/wte", "position_embd": "/wpe", "output_norm": "/ln_f", "output": "/lm_head"},
    **{"attn_norm": "ln_1", "attn_qkv": "attn.c_attn", "attn_output": "attn.c_proj"},
    **{"ffn_norm": "ln_2", "ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj"},
}
_GLM = _LLAMA | {"ffn_up": "mlp.gate_up_proj", "post_ffw_norm": "post_mlp_layernorm"}
_GLM["post_attention_norm"] = "post_self_attn_layernorm"
_GEMMA = _LLAMA | {
    **{"ffn_norm": "pre_feedforward_layernorm", "pre_ffw_norm_2": "pre_feedforward_layernorm_2"},
    **{f"post_ffw_norm{number}": f"post_feedforward_layernorm{number}" for number in ("", "_1", "_2")},
    **_experts(""),
    **{"ffn_gate_inp": "router.proj", "ffn_gate_inp.scale": "router.scale"},
    **{"ffn_down_exps.scale": "router.per_expert_scale", "layer_output_scale.weight": "layer_scalar"},
}
_QWEN3_5 = _LLAMA | {
    **_recurrent("linear_attn."),
    **{"attn_qkv": "linear_attn.in_proj_qkv", "attn_gate": "linear_attn.in_proj_z", "ssm_ba": "linear_attn.in_proj_ba"},
    **{"ssm_beta": "linear_attn.in_proj_b", "ssm_alpha": "linear_attn.in_proj_a", "ssm_in": "linear_attn.in_proj_qkvz"},
    **_experts("mlp.", "shared_expert"),
    **{
        "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
        "nextn.eh_proj": "/mtp.fc",
        "nextn.shared_head_norm": "/mtp.norm",
    },
    **{"nextn.enorm": "/mtp.pre_fc_norm_embedding", "nextn.hnorm": "/mtp.pre_fc_norm_hidden"},
}
_DEEPSEEK = _LLAMA | {
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q_a", "q_b", "kv_b", "k_b", "v_b")},
    **{f"attn_{part}_norm": f"self_attn.{part}_layernorm" for part in ("q_a", "kv_a")},
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    **{"indexer.k_norm": "self_attn.indexer.k_norm", "indexer.proj": "self_attn.indexer.weights_proj"},
    **{"indexer.attn_k": "self_attn.indexer.wk", "indexer.attn_q_b": "self_attn.indexer.wq_b"},
}
_COMPRESSOR = {"kv": "wkv", "gate": "wgate", "norm": "norm", "ape.weight": "ape"}
_CONNECTION = ("fn", "base", "scale")
_DEEPSEEK_V4 = {
    **{"token_embd": "/embed", "output_norm": "/norm", "output": "/head", "attn_sinks.weight": "attn.attn_sink"},
    **{f"output_hc_{part}.weight": f"/hc_head_{part}" for part in _CONNECTION},
    **{f"hc_{branch}_{part}.weight": f"hc_{branch}_{part}" for branch in ("attn", "ffn") for part in _CONNECTION},
    **{"attn_q_a": "attn.wq_a", "attn_q_b": "attn.wq_b", "attn_q_a_norm": "attn.q_norm", "attn_kv": "attn.wkv"},
    **{"attn_kv_a_norm": "attn.kv_norm", "attn_output_a": "attn.wo_a", "attn_output_b": "attn.wo_b"},
    **{f"attn_compressor_{part}": f"attn.compressor.{name}" for part, name in _COMPRESSOR.items()},
    **{f"indexer_compressor_{part}": f"attn.indexer.compressor.{name}" for part, name in _COMPRESSOR.items()},
    **{"indexer.attn_q_b": "attn.indexer.wq_b", "indexer.proj": "attn.indexer.weights_proj"},
    **_experts("ffn."),
    **{f"ffn_{part}_shexp": f"ffn.shared_experts.w{number}" for part, number in zip(_MLP, "132", strict=True)},
    **{"exp_probs_b.bias": "ffn.gate.bias", "ffn_gate_tid2eid.weight": "ffn.gate.tid2eid"},
}
_LLAMA4 = _LLAMA | _experts("feed_forward.", "shared_expert") | {"ffn_gate_inp": "feed_forward.router"}
_LLAMA4 |= {f"ffn_{part}": f"feed_forward.{part}_proj" for part in _MLP}
_GRANITE = _LLAMA | _recurrent("mamba.") | _experts("block_sparse_moe.") | {"ffn_gate_inp": "block_sparse_moe.router"}
_GRANITE |= {f"ffn_{part}{kind}": f"shared_mlp.{part}_proj" for part in ("gate", "up") for kind in ("", "_shexp")}
_GRANITE |= dict.fromkeys(("ffn_down", "ffn_down_shexp"), "shared_mlp.output_linear")
_NEMOTRON = {
    **{"token_embd": "/backbone.embeddings", "output_norm": "/backbone.norm_f", "output": "/lm_head"},
    **_recurrent("mixer."),
    **_attention("mixer."),
    **_experts("mixer."),
    **{"attn_norm": "norm", "ffn_up": "mixer.up_proj", "ffn_down": "mixer.down_proj"},
    **{"ffn_latent_down": "mixer.fc1_latent_proj", "ffn_latent_up": "mixer.fc2_latent_proj"},
}
_BERT = {
    **{"token_embd": "/embeddings.word_embeddings", "token_types": "/embeddings.token_type_embeddings"},
    **{"position_embd": "/embeddings.position_embeddings", "token_embd_norm": "/embeddings.LayerNorm"},
    **{f"attn_{name[0]}": f"attention.self.{name}" for name in ("query", "key", "value")},
    **{"attn_qkv": "attention.self.{qkv}", "attn_output": "attention.output.dense"},
    **{"attn_output_norm": "attention.output.LayerNorm", "layer_output_norm": "output.LayerNorm"},
    **{"ffn_up": "intermediate.dense", "ffn_down": "output.dense", "cls": "/pooler.dense", "cls.output": "/classifier"},
}
_NOMIC = _BERT | {
    **{"token_embd_norm": "/emb_ln", "attn_qkv": "attn.Wqkv", "attn_output": "attn.out_proj"},
    **{"attn_output_norm": "norm1", "layer_output_norm": "norm2"},
    **{"ffn_up": "mlp.fc11", "ffn_gate": "mlp.fc12", "ffn_down": "mlp.fc2"},
}
_MODERN_BERT = {
    **{"token_embd": "/embeddings.tok_embeddings", "token_embd_norm": "/embeddings.norm", "output_norm": "/final_norm"},
    **{"attn_qkv": "attn.Wqkv", "attn_output": "attn.Wo", "ffn_norm": "mlp_norm", "ffn_up": "mlp.Wi"},
    **{"ffn_down": "mlp.Wo", "cls": "/head.dense", "cls.norm": "/head.norm", "cls.output": "/classifier"},
}


class _Layout(NamedTuple):
    names: dict[str, str]
    changes: tuple[Callable[[Views, Config], None], ...] = ()
    layers: str = "model.layers"
    mtp_layers: str = ""  # if its prediction head is not kept as a further layer


_DELTA_NET = undo.centre_norms, undo.recurrent_layers
_LAYOUTS = {
    **dict.fromkeys(("llama", "mistral3", "minicpm"), _Layout(_LLAMA, (undo.unpair,))),
    "llama4": _Layout(_LLAMA4),
    "gpt2": _Layout(_GPT2, layers="h"),
    **dict.fromkeys(("glm4", "chatglm"), _Layout(_GLM)),
    "phi3": _Layout(_LLAMA | {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}),
    **dict.fromkeys(("gemma3", "gemma-embedding"), _Layout(_GEMMA, (undo.centre_norms,))),
    "gemma4": _Layout(_GEMMA),
    "gpt-oss": _Layout(_LLAMA | {"ffn_gate_inp": "mlp.router", "attn_sinks.weight": "self_attn.sinks"}),
    **dict.fromkeys(
        ("qwen35", "qwen35moe"), _Layout(_QWEN3_5, (*_DELTA_NET, undo.regroup_values), mtp_layers="mtp.layers")
    ),
    "qwen3next": _Layout(_QWEN3_5, (*_DELTA_NET, undo.split_gates), mtp_layers="mtp.layers"),
    **dict.fromkeys(("deepseek2", "deepseek32", "glm-dsa"), _Layout(_DEEPSEEK, (undo.join_expansions,))),
    "deepseek4": _Layout(_DEEPSEEK_V4, layers="layers"),
    "minimax-m2": _Layout(_LLAMA | {"exp_probs_b.bias": "mlp.e_score_correction_bias"}),
    "granitehybrid": _Layout(_GRANITE, (undo.unpair, undo.recurrent_layers, undo.fuse_shared_mlp)),
    **dict.fromkeys(
        ("nemotron_h", "nemotron_h_moe"),
        _Layout(_NEMOTRON, (undo.unpair, undo.recurrent_layers), "backbone.layers", "mtp.layers"),
    ),
    "bert": _Layout(_BERT, layers="encoder.layer"),
    "nomic-bert": _Layout(_NOMIC, layers="encoder.layers"),
    "modern-bert": _Layout(_MODERN_BERT, layers="layers"),
}


def _siglip(root: str, projector: dict[str, str]) -> _Layout:
    names = _attention("self_attn.", "out_proj") | {"ln1": "layer_norm1", "ln2": "layer_norm2"}
    names |= {"ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2", "v.post_ln": f"/{root}.post_layernorm"}
    names |= {f"v.{name}_embd": f"/{root}.embeddings.{name}_embedding" for name in ("patch", "position")}
    return _Layout(names | projector, layers=f"{root}.encoder.layers")


def _qwen_encoder(mlp: tuple[str, ...], merger: tuple[str, ...]) -> _Layout:
    names = {"ln1": "norm1", "ln2": "norm2", "attn_out": "attn.proj", "ffn_gate": "mlp.gate_proj"}
    names |= {f"attn_{part}": f"attn.{part}" for part in ("q", "k", "v", "qkv")}
    names |= {"ffn_up": f"mlp.{mlp[0]}", "ffn_down": f"mlp.{mlp[1]}", "v.position_embd": "/visual.pos_embed"}
    names |= {"v.patch_embd": "/visual.patch_embed.proj", "v.patch_embd.weight.1": "/visual.patch_embed.proj.weight.1"}
    names |= {name: f"/visual.merger.{own}" for name, own in zip(("v.post_ln", "mm.0", "mm.2"), merger, strict=True)}
    return _Layout(names, layers="visual.blocks")


_PIXTRAL = _attention("attention.") | {
    **{f"ffn_{part}": f"feed_forward.{part}_proj" for part in _MLP},
    **{"ln1": "attention_norm", "ln2": "ffn_norm", "v.patch_embd": "/vision_tower.patch_conv"},
    **{"v.pre_ln": "/vision_tower.ln_pre", "mm.input_norm": "/multi_modal_projector.norm"},
    **{f"mm.{number}": f"/multi_modal_projector.linear_{number}" for number in (1, 2)},
    "mm.patch_merger": "/multi_modal_projector.patch_merger.merging_layer",
}
_GEMMA3_PROJECTOR = {
    "mm.input_projection.weight": "/multi_modal_projector.mm_input_projection_weight",
    "mm.soft_emb_norm": "/multi_modal_projector.mm_soft_emb_norm",
}
_GEMMA4_TOWER = {
    **{name: own + ".linear" * own.endswith("_proj") for name, own in _attention("self_attn.").items()},
    **{f"ffn_{part}": f"mlp.{part}_proj.linear" for part in _MLP},
    **{"ln1": "input_layernorm", "attn_post_norm": "post_attention_layernorm"},
    **{"ln2": "pre_feedforward_layernorm", "ffn_post_norm": "post_feedforward_layernorm"},
    **{f"v.std_{part}": f"/model.vision_tower.std_{part}" for part in ("bias", "scale")},
    "v.patch_embd": "/model.vision_tower.patch_embedder.input_proj",
    "v.position_embd.weight": "/model.vision_tower.patch_embedder.position_embedding_table",
    "mm.input_projection": "/model.embed_vision.embedding_projection",
}
_QWEN3_ENCODER = _qwen_encoder(("linear_fc1", "linear_fc2"), ("norm", "linear_fc1", "linear_fc2"))
_ENCODERS = {
    "gemma3": _siglip("vision_tower", _GEMMA3_PROJECTOR),
    "gemma4": _Layout(_GEMMA4_TOWER, layers="model.vision_tower.encoder.layers"),
    "idefics3": _siglip("model.vision_model", {"mm.model.fc": "/model.connector.modality_projection.proj"}),
    "mistral3": _Layout(_PIXTRAL, (undo.unpair,), "vision_tower.transformer.layers"),
    "qwen2_vl": _qwen_encoder(("fc1", "fc2"), ("ln_q", "mlp.0", "mlp.2")),
    "qwen2_5_vl": _qwen_encoder(("up_proj", "down_proj"), ("ln_q", "mlp.0", "mlp.2")),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _QWEN3_ENCODER),
}
_COPIES = ("v.token_embd.img_break",)  # of a row of the embeddings


def model_views(architecture: str, shapes: dict[str, tuple[int, ...]], config: Config) -> Views:
    text, layout = config.get("text_config", config), _LAYOUTS.get(architecture, _Layout(_LLAMA))
    seeing = {name: shape for name, shape in shapes.items() if name.startswith(("v.", "mm.")) and name not in _COPIES}
    own = {name: shape for name, shape in shapes.items() if name not in seeing and name not in _COPIES}
    views = _views(layout, own, text, (undo.split_qkv, undo.stack_experts))
    if "vision_config" in config:
        vision, encoder = config["vision_config"], _ENCODERS[config["model_type"]]
        taps = {
            f"v.deepstack.{layer}.{part}": f"/visual.deepstack_merger_list.{index}.{name}"
            for index, layer in enumerate(vision.get("deepstack_visual_indexes", ()))
            for part, name in (("norm", "norm"), ("fc1", "linear_fc1"), ("fc2", "linear_fc2"))
        }
        views |= _views(encoder._replace(names=encoder.names | taps), seeing, vision, (undo.image_encoder,))
    return views


def _views(
    layout: _Layout,
    shapes: dict[str, tuple[int, ...]],
    config: Config,
    first: tuple[Callable[[Views, Config], None], ...],
) -> Views:
    views = Views()
    for stored, shape in shapes.items():
        if (name := _renamed(stored, layout, config["num_hidden_layers"])) in views:
            raise ValueError(f"{stored} and {views[name].sources[0]} are both {name}")
        views[name] = View((stored,), shape)
    for change in (*first, *layout.changes):
        change(views, config)
    return views


def _renamed(stored: str, layout: _Layout, layers: int) -> str:
    """One that has no name here keeps its own, so that the load is refused for it."""
    found = re.fullmatch(r"(?:(?:v\.)?blk\.(\d{1,9})\.)?((.*?)(\.weight|\.bias|))", stored, re.DOTALL)
    assert found
    layer, whole, part, kind = found.groups()
    name = layout.names.get(whole) or layout.names.get(part, part) + kind
    if name.startswith("/") or layer is None:
        return name.removeprefix("/")
    if layout.mtp_layers and int(layer) >= layers:
        return f"{layout.mtp_layers}.{int(layer) - layers}.{name}"
    return f"{layout.layers}.{layer}.{name}"
