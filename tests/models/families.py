"""A small random checkpoint of each native family, with settings other than the defaults, and its oracle."""

import functools
import json
import math
import shutil

import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from tests.checkpoints import edit_json, load_oracle, make_checkpoint, oracle_logits
from tests.models.ranks import open_ranks
from tests.runner.driver import all_logits, random_tokens

PROMPTS = [random_tokens(length, seed=length) for length in (150, 67, 1)]  # two are longer than the window
WINDOW = {"sliding_window": 24}
QWEN_WINDOW = {"use_sliding_window": True, **WINDOW}
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 50000.0}}
MIXED = ["sliding_attention", "full_attention", "sliding_attention"]
SCALES = {"scale_emb": 12, "scale_depth": 1.4, "dim_model_base": 16}
LONGROPE = {
    "rope_type": "longrope",
    "original_max_position_embeddings": 64,
    "short_factor": [1.0] * 8,
    "long_factor": [1.0 + index / 2 for index in range(8)],
}
GPT2_SHAPE = {"num_key_value_heads": 4, "n_inner": 136}
DELTA = {
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 20, "linear_value_head_dim": 24},
    **{"layer_types": ["linear_attention", "full_attention", "linear_attention"], "head_dim": 32},
    "rope_parameters": {"rope_type": "default", "rope_theta": 50000.0, "partial_rotary_factor": 0.5},
}
SPARSE = {
    "num_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 40,
    "shared_expert_intermediate_size": 72,
}
YARN = {"rope_type": "yarn", "rope_theta": 50000.0, "factor": 16.0, "original_max_position_embeddings": 64}
GROUPED = {
    **{"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 40, "n_group": 4, "topk_group": 2},
    **{"first_k_dense_replace": 1, "routed_scaling_factor": 1.5, "n_shared_experts": 2},
}
LATENT = {
    **{"kv_lora_rank": 40, "qk_nope_head_dim": 24, "qk_rope_head_dim": 8, "v_head_dim": 20, "num_key_value_heads": 4},
    "rope_parameters": YARN | {"mscale": 0.9, "mscale_all_dim": 0.7},
    **GROUPED,
}
CALMER = {"initializer_range": 0.14}  # or any rounding would change many choices of experts and tokens
INDEXED = LATENT | {"q_lora_rank": 48, "index_n_heads": 20, "index_head_dim": 24, "index_topk": 40} | CALMER
INDEXED["pad_token_id"] = None  # its embedding would be zero, so that all its scores tie, and torch breaks ties anyhow
CSA, HCA = "compressed_sparse_attention", "heavily_compressed_attention"
GEMMA_4 = {
    **{"head_dim": 16, "global_head_dim": 32, "hidden_size_per_layer_input": 0, "final_logit_softcapping": 3.0},
    **{"layer_types": ["sliding_attention", "sliding_attention", "full_attention"], **WINDOW},
    **{"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    **{"enable_moe_block": True, "num_experts": 6, "top_k_experts": 3, "moe_intermediate_size": 40},
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 50000.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
    },
}
CASES = {
    "gemma4_text": GEMMA_4,
    "deepseek_v32": INDEXED,
    "deepseek_v4": {
        **{"num_hidden_layers": 5, "layer_types": ["sliding_attention", CSA, HCA, CSA, HCA], "sliding_window": 32},
        **{"compress_rates": {CSA: 4, HCA: 32}, "head_dim": 32, "num_key_value_heads": 1, "qk_rope_head_dim": 8},
        **{"q_lora_rank": 48, "o_groups": 2, "o_lora_rank": 24, "hc_mult": 3, "hc_sinkhorn_iters": 5},
        **{"index_n_heads": 20, "index_head_dim": 16, "index_topk": 12, "swiglu_limit": 1.5, "num_hash_layers": 2},
        **{"n_routed_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 40, "intermediate_size": 40},
        "rope_parameters": {
            "main": ROPE["rope_parameters"] | {"partial_rotary_factor": 0.25},
            "compress": YARN | {"attention_factor": 1.0, "partial_rotary_factor": 0.25},
        },
    },
    "glm_moe_dsa": INDEXED | {"indexer_types": ["full", "shared", "full"]},
    "glm4_moe_lite": LATENT | CALMER | {"q_lora_rank": 48, "mlp_layer_types": ["sparse", "dense", "sparse"]},
    "minimax_m2": {"head_dim": 24, "num_local_experts": 6, "num_experts_per_tok": 3, "rotary_dim": 12, **ROPE},
    "llama4_text": {
        **{"head_dim": 24, "num_local_experts": 4, "intermediate_size_mlp": 72, "interleave_moe_layer_step": 2},
        **{"no_rope_layers": [1, 0, 1], "attention_chunk_size": 40, "floor_scale": 30, "attn_scale": 0.3, **ROPE},
    },
    "nemotron_h": {
        **{"hybrid_override_pattern": "MEM*-", "head_dim": 24, "mamba_num_heads": 6, "mamba_head_dim": 20},
        **{"n_groups": 2, "ssm_state_size": 12, "moe_latent_size": 32, "moe_shared_expert_intermediate_size": 72},
        **{"n_routed_experts": 6, "moe_intermediate_size": 40, "routed_scaling_factor": 1.5, "chunk_size": 16},
    },
    "granitemoehybrid": {
        **{"layer_types": ["linear_attention", "full_attention", "linear_attention"], "mamba_chunk_size": 16},
        **{"mamba_n_heads": 32, "mamba_d_state": 12, "mamba_proj_bias": True, "shared_intermediate_size": 72},
        **{"embedding_multiplier": 3, "residual_multiplier": 0.5, "attention_multiplier": 0.2, "logits_scaling": 2},
        **{"num_local_experts": 4, "position_embedding_type": "rope", **ROPE},
    },
    "llama": {"attention_bias": True, "mlp_bias": True, **ROPE},
    "mistral": {"head_dim": 24, **WINDOW, **ROPE},
    "ministral": {"head_dim": 16, "layer_types": MIXED, **WINDOW, **ROPE},
    "mixtral": {"num_local_experts": 4, **WINDOW, **ROPE},
    "qwen2": {"max_window_layers": 1, **QWEN_WINDOW, **ROPE},
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True, "layer_types": MIXED, **QWEN_WINDOW, **ROPE},
    "qwen3_moe": {
        **{"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 40, "mlp_only_layers": [1]},
        **QWEN_WINDOW,
        **ROPE,
    },
    "ministral3": {"head_dim": 24, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.5}},
    "qwen3_5_text": {"attention_bias": True, "linear_conv_kernel_dim": 3, "tie_word_embeddings": True, **DELTA},
    "qwen3_5_moe_text": DELTA | SPARSE,
    "qwen3_next": {"mlp_only_layers": [1], "norm_topk_prob": False, **DELTA, **SPARSE},
    "deepseek_v2": {"q_lora_rank": None, "topk_method": "group_limited_greedy", **LATENT},
    "deepseek_v3": {"q_lora_rank": 48, "attention_bias": True, **LATENT},
    "kimi_k2": LATENT
    | {"q_lora_rank": 48, "n_group": 1, "topk_group": 1, "qk_rope_head_dim": 16, "rope_interleave": False},
    "gemma3_text": {
        **{"head_dim": 24, "layer_types": MIXED, "query_pre_attn_scalar": 40, **WINDOW},
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 50000.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
        },
    },
    "gpt_oss": {
        **{"head_dim": 16, "num_local_experts": 6, "num_experts_per_tok": 3, "swiglu_limit": 1.5, **WINDOW},
        "rope_parameters": YARN | {"truncate": False},
    },
    "phi3": {
        **{"original_max_position_embeddings": 64, "hidden_size": 128, "initializer_range": 0.14, **WINDOW},
        "rope_parameters": LONGROPE
        | {"rope_theta": 50000.0, "partial_rotary_factor": 0.5, "short_factor": LONGROPE["long_factor"]},
    },
    "internlm3": {"head_dim": 24, "attention_bias": True, "mlp_bias": True, **ROPE},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True, **GPT2_SHAPE},
    "glm": {"head_dim": 16, **ROPE},
    "glm4": {"head_dim": 24, **ROPE},
    "glm4_moe": {"head_dim": 24, "use_qk_norm": True, "attention_bias": True, **GROUPED, **ROPE},
    "minicpm": {"tie_word_embeddings": True, **SCALES},
    "fm9g": {"rope_scaling": LONGROPE, **SCALES},
    "fm9g7b": {"rope_scaling": LONGROPE, "scale_emb": 12, "dim_model_base": 32},
}
MINICPM = ("minicpm", "fm9g", "fm9g7b")
RENAMED = {  # transformers has these under another name, and other keys
    "kimi_k2": ("deepseek_v3", {}),
    "internlm3": ("llama", {"remove": ["attention_bias", "mlp_bias"], "qkv_bias": True, "bias": True}),
}
NEWER = ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "deepseek_v2", "deepseek_v3", "kimi_k2", "gemma3_text"]
NEWER += ["gpt_oss", "phi3", "glm4_moe", "ministral3", "internlm3"]
NEWER += ["gemma4_text", "deepseek_v32", "glm_moe_dsa", "glm4_moe_lite", "minimax_m2", "llama4_text", "nemotron_h"]
NEWER += ["granitemoehybrid", "deepseek_v4"]


def build_case(path, kind):
    """Writes a family's checkpoint. Gives a function from tokens to the logits expected."""
    config = CASES[kind]
    if kind not in MINICPM:
        known, changes = RENAMED.get(kind, (kind, {}))
        oracle = load_oracle(make_checkpoint(path, known, **{"num_hidden_layers": 3} | config))
        edit_json(path / "config.json", model_type=kind, **changes)
        return functools.partial(oracle_logits, oracle)
    # Qwen2's tensors are Llama's with a bias on Q, K and V, which these configs do not mention.
    tied = config.get("tie_word_embeddings", False)
    make_checkpoint(path, "llama" if tied else "qwen2", num_hidden_layers=3, tie_word_embeddings=tied)
    unsaid = ("rope_parameters", "tie_word_embeddings")
    said = {key: value for key, value in config.items() if key not in unsaid}
    edit_json(path / "config.json", remove=unsaid, model_type=kind, rope_theta=50000.0, **said)
    return functools.partial(minicpm_logits, path)


def minicpm_logits(path, tokens):
    c, w = json.loads((path / "config.json").read_text()), load_file(path / "model.safetensors")
    layers, heads, hidden = c["num_hidden_layers"], c["num_attention_heads"], c["hidden_size"]
    dim = hidden // heads
    frequencies, gain = c["rope_theta"] ** -(torch.arange(0, dim, 2) / dim), 1
    if rope := c.get("rope_scaling"):
        original = rope["original_max_position_embeddings"]
        frequencies = frequencies / torch.tensor(rope["long_factor"])
        gain = math.sqrt(1 + math.log(c["max_position_embeddings"] / original) / math.log(original))
    turn = gain * torch.exp(1j * torch.arange(len(tokens))[:, None] * frequencies)

    def rotate(x):
        turned = torch.complex(*x.chunk(2, dim=-1)) * turn
        return torch.cat([turned.real, turned.imag], dim=-1)

    def norm(x, name):
        return F.rms_norm(x, (hidden,), w[name + ".weight"], c["rms_norm_eps"])

    def linear(x, name):
        return F.linear(x, w[name + ".weight"], w.get(name + ".bias"))

    table = w["model.embed_tokens.weight"]
    x = table[tokens] * (1 if c["model_type"] == "fm9g7b" else c["scale_emb"])
    depth = c["scale_depth"] / math.sqrt(layers) if "scale_depth" in c else 1
    for layer in (f"model.layers.{index}." for index in range(layers)):
        h = norm(x, layer + "input_layernorm")
        q, k, v = (linear(h, f"{layer}self_attn.{n}_proj").unflatten(1, (-1, dim)).transpose(0, 1) for n in "qkv")
        h = F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True, enable_gqa=True)
        x = x + depth * linear(h.transpose(0, 1).flatten(1), layer + "self_attn.o_proj")
        h = norm(x, layer + "post_attention_layernorm")
        h = F.silu(linear(h, layer + "mlp.gate_proj")) * linear(h, layer + "mlp.up_proj")
        x = x + depth * linear(h, layer + "mlp.down_proj")
    return norm(x, "model.norm") @ w.get("lm_head.weight", table).T * c["dim_model_base"] / hidden


def distance(path, expected, tokens=None, **layout):
    """The largest difference of any logit, with the prompts batched and cut into chunks."""
    with open_ranks(path, **layout) as ranks:
        found = all_logits(ranks, [prompt[:tokens] for prompt in PROMPTS], chunk=37)
    return float((torch.cat(found).cpu() - torch.cat([each[:tokens] for each in expected])).abs().max())


def changed_copy(path, folder, remove=(), **changes):
    copy = shutil.copytree(path, folder / "copy")
    edit_json(copy / "config.json", remove, **changes)
    return copy
