"""Gemma 4: Gemma 3's layers, in which those that see everything have fewer and larger heads, and V is normalised too.

The sparse model runs experts beside each MLP. Those with embeddings for each layer, or shared caches, are not native.
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from pydantic import Field, PositiveFloat, PositiveInt

from halimede.config.checkpoint import rope_settings
from halimede.kernels.layers import Attention, GroupNorm, Norm, Rope
from halimede.kernels.linear import Matrix, Rows
from halimede.kernels.ops import Ops
from halimede.models.config import ModelConfig, WindowConfig
from halimede.models.layers import Block, Hidden, Mixer, MoE, SandwichBlock
from halimede.models.llama import Llama
from halimede.models.moe import MoEConfig, MoENames, load_moe
from halimede.models.rope import reorder_heads
from halimede.models.sharding import head_shares, scaled
from halimede.protocol.errors import LoadError

_ROPES: dict[str, dict[str, Any]] = {
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    "sliding_attention": {"rope_theta": 1e4},
}


class Gemma4Config(WindowConfig):
    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt = 4
    head_dim: PositiveInt = 256
    global_head_dim: PositiveInt = 512
    num_global_key_value_heads: PositiveInt = 0
    per_layer_config: dict[int, dict[str, PositiveInt]] = Field(default_factory=dict)  # newer files, for those two
    attention_k_eq_v: bool = False
    hidden_act: str = Field("gelu_pytorch_tanh", validation_alias="hidden_activation")
    sliding_window: int | None = 512
    final_logit_softcapping: PositiveFloat | None = None
    tie_word_embeddings: bool = True
    enable_moe_block: bool = False

    def slides(self, layer: int) -> bool:
        usually = super().slides(layer) if self.layer_types else (layer + 1) % 6 > 0
        return usually and layer + 1 < self.num_hidden_layers

    def kv_shape(self, layer: int) -> tuple[int, int]:
        if self.per_layer_config or self.slides(layer):
            own = self.per_layer_config.get(layer, {})
            return own.get("num_key_value_heads", self.num_key_value_heads), own.get("head_dim", self.head_dim)
        fewer = self.num_global_key_value_heads if self.attention_k_eq_v else 0
        return fewer or self.num_key_value_heads, self.global_head_dim


@dataclass
class NormedValueAttention:
    qk: Matrix
    v: Matrix
    v_norm: GroupNorm
    core: Attention
    out: Matrix

    def __call__(self, ops: Ops[Rows], x: Rows, angles: Rows | None) -> Rows:
        values = ops.group_norm(ops.linear(x, self.v), self.v_norm)
        return ops.attention(ops.concat(ops.linear(x, self.qk), values), self.core, angles)


@dataclass
class SideExperts:
    """They read the residual itself, and the MLP beside them has a norm after it of its own."""

    after_dense: Norm
    router_norm: Norm
    before: Norm
    moe: MoE
    after: Norm

    def __call__(self, ops: Ops[Rows], dense: Rows, residual: Rows) -> Rows:
        dense, _ = ops.reduce_add_norm(dense, None, self.after_dense)
        logits = ops.linear(ops.add_norm(residual, None, self.router_norm)[0], self.moe.router)
        routed = ops.experts(ops.add_norm(residual, None, self.before)[0], logits, self.moe.experts)
        return ops.add(dense, ops.reduce_add_norm(routed, None, self.after)[0])


@dataclass
class Gemma4Block(SandwichBlock):
    experts: SideExperts | None
    scalar: float  # on the whole output. `after_mlp` has it in its weight

    def finish(self, ops: Ops[Rows], x: Rows, residual: Rows) -> Hidden[Rows]:
        x, _ = ops.reduce_add_norm(ops.linear(x, self.attention.out), None, self.after_attention)
        x, residual = ops.add_norm(x, residual, self.mlp_norm)
        x = self.mlp(ops, x)
        x, _ = ops.add_norm(self.experts(ops, x, residual) if self.experts else ops.all_reduce(x), None, self.after_mlp)
        return Hidden(x, ops.scale(residual, self.scalar))


class Gemma4(Llama):
    config_class: ClassVar[type[ModelConfig]] = Gemma4Config
    config: Gemma4Config

    @classmethod
    def follows(cls, config: dict[str, Any]) -> bool:
        others = config.get("hidden_size_per_layer_input", 256) or config.get("num_kv_shared_layers")
        return not others and config.get("use_bidirectional_attention") != "all"

    def load(self) -> None:
        self.embedding_scale, self.logit_cap = self.config.hidden_size**0.5, self.config.final_logit_softcapping
        super().load()

    def load_block(self, prefix: str, index: int) -> Block:
        scalar = float(self.weights.read(prefix + "layer_scalar", (1,)))
        after_mlp = self.load_norm(prefix + "post_feedforward_layernorm")
        return Gemma4Block(
            self.load_norm(prefix + "input_layernorm"),
            self.load_mixer(prefix, index),
            self.load_norm(prefix + "pre_feedforward_layernorm"),
            self.load_mlp(prefix, index),
            after_attention=self.load_norm(prefix + "post_attention_layernorm"),
            after_mlp=replace(after_mlp, weight=after_mlp.weight * scalar),
            experts=self._load_experts(prefix) if self.config.enable_moe_block else None,
            scalar=scalar,
            rope=int(self.config.slides(index)),
        )

    def load_mixer(self, block: str, index: int) -> Mixer:
        s, prefix, (count, dim) = self.config, block + "self_attn.", self.config.kv_shape(index)
        heads, kv_heads = head_shares(self.parallel, s.num_attention_heads, count)
        q, kv = (s.num_attention_heads * dim, scaled(heads, dim)), (count * dim, scaled(kv_heads, dim))
        qk = self.read_column_parallel([(prefix + "q_proj", *q), (prefix + "k_proj", *kv)], s.attention_bias)
        values = prefix + ("k_proj" if s.attention_k_eq_v and not s.slides(index) else "v_proj")

        # The kernels rotate a head's first dimensions, so the pairs that turn are moved there.
        half, turning = dim // 2, len(self._rope_of(index).axes) // 2
        order = [*range(turning), *range(half, half + turning), *range(turning, half), *range(half + turning, dim)]
        norms = [self.load_norm(prefix + name, dim) for name in ("q_norm", "k_norm")]
        q_norm, k_norm = (replace(norm, weight=norm.weight[order]) for norm in norms)
        core = Attention(len(heads), len(kv_heads), dim, 1.0, s.window(index), q_norm, k_norm)
        core.ahead = self.ahead if s.slides(index) else None
        return NormedValueAttention(
            self.matrices.load(reorder_heads(qk, len(heads) + len(kv_heads), order)),
            self.matrices.load(self.read_column_parallel([(values, *kv)], s.attention_bias)),
            GroupNorm(Norm(self.kernels.constant(torch.ones(len(kv[1]))), s.rms_norm_eps), len(kv_heads), dim),
            self.add_attention(core, prefix),
            self.load_row_parallel(prefix + "o_proj", *q, s.attention_bias),
        )

    def load_ropes(self) -> list[Rope | None]:
        """A proportional RoPE turns only the fastest pairs of a whole head's, which is a smaller base on fewer."""
        s, ropes = self.config, list[Rope | None]()
        if "full_attention" not in self.rope_settings and self.checkpoint.text_config.get("rope_parameters"):
            raise LoadError("config.json: rope_parameters must be given for full_attention and sliding_attention")
        for slides, (kind, usual) in enumerate(_ROPES.items()):
            settings = {"rope_theta": usual["rope_theta"]} | rope_settings(
                {"rope_parameters": self.rope_settings.get(kind, usual)}
            )
            sizes = {s.kv_shape(layer)[1] for layer in range(s.num_hidden_layers) if s.slides(layer) == slides}
            if len(sizes) > 1:
                raise LoadError(f"config.json: the layers of {kind} must have one head_dim")
            dim = dims = max(sizes, default=s.head_dim)
            if settings["rope_type"] == "proportional":
                dims = int(settings.get("partial_rotary_factor", 1) * dim // 2) * 2
                settings = {"factor": 1} | settings | {"rope_type": "linear"}
                settings["rope_theta"] **= dims / dim
            ropes.append(self.make_rope(settings, dims))
        return ropes

    def _rope_of(self, index: int) -> Rope:
        rope = self.ropes[self.config.slides(index)]
        assert rope
        return rope

    def _load_experts(self, prefix: str) -> SideExperts:
        s, given = self.config, self.checkpoint.text_config
        more = {"num_experts_per_tok": given.get("top_k_experts"), "norm_topk_prob": True, "hidden_act": s.hidden_act}
        moe = load_moe(self, MoEConfig.read(given | more), prefix, MoENames("router.proj.weight"))
        gains = self.weights.read(prefix + "router.per_expert_scale", (moe.experts.count,))
        moe.experts.gains = self.kernels.constant(gains)
        scale = self.weights.read(prefix + "router.scale", (s.hidden_size,)).float() * s.hidden_size**-0.5
        return SideExperts(
            self.load_norm(prefix + "post_feedforward_layernorm_1"),
            Norm(self.kernels.constant(scale), s.rms_norm_eps),
            self.load_norm(prefix + "pre_feedforward_layernorm_2"),
            moe,
            self.load_norm(prefix + "post_feedforward_layernorm_2"),
        )
