"""DeepSeek-V4's config.json, as it is published or as transformers saves it."""

from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from halimede.models.moe import MoEConfig

LANES = 16  # the most layers that share a place for their compressed keys: the least tokens in a block
SPARSE, HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"


class DeepseekV4Config(MoEConfig):
    intermediate_size: PositiveInt = 1
    num_key_value_heads: Literal[1] = 1
    head_dim: PositiveInt = 512
    qk_rope_head_dim: PositiveInt = 0
    partial_rotary_factor: PositiveFloat = 1 / 8
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    hidden_act: Literal["silu"] = "silu"
    q_lora_rank: PositiveInt = 1024
    o_groups: PositiveInt = 8
    o_lora_rank: PositiveInt = 1024
    sliding_window: PositiveInt = 128
    layer_types: tuple[Literal["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"], ...]
    compress_rates: dict[str, PositiveInt] = {SPARSE: 4, HEAVY: 128}  # noqa: RUF012 (pydantic copies it)
    compress_rope_theta: PositiveFloat = 160000.0
    index_n_heads: PositiveInt = 64
    index_head_dim: PositiveInt = 128
    index_topk: PositiveInt = 512
    hc_mult: PositiveInt = 4
    hc_sinkhorn_iters: PositiveInt = 20
    hc_eps: PositiveFloat = 1e-6
    num_experts_per_tok: PositiveInt = 6
    n_shared_experts: Literal[1] = 1
    scoring_func: Literal["sqrtsoftplus", "sigmoid"] = "sqrtsoftplus"
    norm_topk_prob: Literal[True] = True
    routed_scaling_factor: PositiveFloat = 1.5
    swiglu_limit: PositiveFloat = 10.0
    num_hash_layers: NonNegativeInt = 3
    mlp_layer_types: tuple[Literal["hash_moe", "moe"], ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _name_layers(cls, given: dict[str, Any]) -> dict[str, Any]:
        if "layer_types" in given or not isinstance(ratios := given.get("compress_ratios"), list):
            return given
        kinds = {"0": "sliding_attention", "4": SPARSE, "128": HEAVY}
        return given | {"layer_types": [kinds.get(str(ratio), ratio) for ratio in ratios]}

    @model_validator(mode="after")
    def _check_compression(self) -> "DeepseekV4Config":
        if self.qk_rope_head_dim:
            self.partial_rotary_factor = self.qk_rope_head_dim / self.head_dim
        if len(self.layer_types) < self.num_hidden_layers or self.compress_rates.keys() != {SPARSE, HEAVY}:
            raise ValueError("layer_types or compress_ratios must cover the layers, and compress_rates both kinds")
        for kind, stride in self.compress_rates.items():
            if (stride % LANES and LANES % stride) or stride * self.series(kind) > self.sliding_window:
                raise ValueError("compress_rates must be powers of two whose runs lie within sliding_window")
        if self.head_dim % 16 or self.index_head_dim % 16 or self.num_attention_heads % self.o_groups:
            raise ValueError("head_dim and index_head_dim must be multiples of 16, and the heads of o_groups")
        return self

    def series(self, kind: str) -> int:
        return 2 if kind == SPARSE else 1

    def lanes(self, kind: str) -> int:
        return min(self.compress_rates[kind], LANES)

    def layers_of(self, kind: str) -> list[int]:
        return [layer for layer in range(self.num_hidden_layers) if self.layer_types[layer] == kind]

    def is_hashed(self, layer: int) -> bool:
        listed = self.mlp_layer_types[layer : layer + 1]
        return listed == ("hash_moe",) if listed else layer < self.num_hash_layers

    def window(self, layer: int) -> int | None:
        return self.sliding_window

    @property
    def window_blocks(self) -> int:
        near, kept = self.num_hidden_layers * self.head_dim, 0
        for kind, dim in ((SPARSE, self.head_dim + self.index_head_dim), (HEAVY, self.head_dim)):
            near += len(self.layers_of(kind)) * 2 * self.series(kind) * dim
            kept += -(-len(self.layers_of(kind)) // self.lanes(kind)) * dim
        return kept and -(-near // max(kept, 4 * self.head_dim))

    @property
    def hidden_width(self) -> int:
        return self.hc_mult * self.hidden_size

    @property
    def most_ranks(self) -> int:
        return self.o_groups
