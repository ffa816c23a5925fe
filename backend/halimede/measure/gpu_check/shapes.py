"""The models that are timed, on random weights. Three are cut to four layers, so that they load quickly."""

from typing import Any

Shape = dict[str, Any]

LLAMA_3_8B: Shape = dict(
    model_type="llama", vocab_size=128256, hidden_size=4096, intermediate_size=14336, num_hidden_layers=32,
    num_attention_heads=32, num_key_value_heads=8, max_position_embeddings=8192, rope_theta=500000.0,
)  # fmt: skip
QWEN3_30B_A3B: Shape = dict(
    model_type="qwen3_moe", vocab_size=151936, hidden_size=2048, intermediate_size=6144, num_hidden_layers=4,
    num_attention_heads=32, num_key_value_heads=4, head_dim=128, max_position_embeddings=8192, num_experts=128,
    num_experts_per_tok=8, moe_intermediate_size=768, norm_topk_prob=True,
)  # fmt: skip
QWEN3_5_27B: Shape = dict(
    model_type="qwen3_5_text", vocab_size=248320, hidden_size=5120, intermediate_size=17408, num_hidden_layers=4,
    num_attention_heads=24, num_key_value_heads=4, head_dim=256, max_position_embeddings=8192,
    full_attention_interval=4, linear_conv_kernel_dim=4, linear_key_head_dim=128, linear_value_head_dim=128,
    linear_num_key_heads=16, linear_num_value_heads=48,
)  # fmt: skip
DEEPSEEK_V3: Shape = dict(  # its first layers, which have no experts
    model_type="deepseek_v3", vocab_size=129280, hidden_size=7168, intermediate_size=18432, num_hidden_layers=4,
    num_attention_heads=128, num_key_value_heads=128, max_position_embeddings=8192, first_k_dense_replace=4,
    q_lora_rank=1536, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128,
    n_routed_experts=256, num_experts_per_tok=8, moe_intermediate_size=2048,
)  # fmt: skip
AWQ: Shape = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"}}

_TOY_SIZES = dict(
    vocab_size=500, hidden_size=128, intermediate_size=192, num_hidden_layers=2, num_attention_heads=2,
    num_key_value_heads=1, max_position_embeddings=512, head_dim=64, num_experts=4, num_experts_per_tok=2,
    moe_intermediate_size=32, full_attention_interval=2, linear_key_head_dim=16, linear_value_head_dim=16,
    linear_num_key_heads=1, linear_num_value_heads=2, q_lora_rank=32, kv_lora_rank=32, qk_nope_head_dim=16,
    qk_rope_head_dim=16, v_head_dim=16, rope_theta=10000.0,
)  # fmt: skip


def toy(shape: Shape) -> Shape:
    """Small enough for the interpreter."""
    return {name: _TOY_SIZES.get(name, value) for name, value in shape.items()}
