"""ModernBERT: a norm before each branch, RoPE, a gated MLP, and a window in two layers of three."""

from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from halimede.config.checkpoint import rope_settings
from halimede.kernels.layers import Norm, Rope
from halimede.kernels.linear import Rows
from halimede.kernels.ops import Ops
from halimede.models.bidirectional import Bidirectional, EncoderConfig
from halimede.models.layers import Block, Dense, FeedForward, Hidden, Mixer, ReadDense, SelfAttention
from halimede.models.sharding import scaled


class ModernBertConfig(EncoderConfig):
    max_position_embeddings: PositiveInt = 8192
    hidden_act: str = Field("gelu", validation_alias="hidden_activation")
    norm_eps: PositiveFloat = 1e-5
    norm_bias: bool = False
    local_attention: PositiveInt = 128
    global_attn_every_n_layers: PositiveInt = 3
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] = ()
    global_rope_theta: PositiveFloat = 160000.0
    local_rope_theta: PositiveFloat = 10000.0
    classifier_bias: bool = False
    classifier_activation: Literal["gelu", "silu"] = "gelu"

    @model_validator(mode="after")
    def _check_layers(self) -> "ModernBertConfig":
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have num_hidden_layers entries")
        return self

    def window(self, layer: int) -> int | None:
        periodic = layer % self.global_attn_every_n_layers > 0
        slides = self.layer_types[layer] == "sliding_attention" if self.layer_types else periodic
        return self.local_attention // 2 + 1 if slides else None


class _FirstBlock(Block):
    """It has no norm of its own. The embeddings' takes that place, and its output is the residual too."""

    def attend(self, ops: Ops[Rows], hidden: Hidden[Rows], angles: Rows | None) -> tuple[Rows, Rows]:
        x, _ = hidden.norm(ops, self.attention_norm)
        return self.attention(ops, x, angles), x


class ModernBert(Bidirectional):
    config_class = ModernBertConfig
    config: ModernBertConfig

    def load(self) -> None:
        self.root = root = "model." * ("model.final_norm.weight" in self.weights)
        self.embedding_name, self.layer_prefix = root + "embeddings.tok_embeddings.weight", root + "layers"
        self.final_norm_name, self.input_modules = root + "final_norm", (root + "embeddings.",)
        super().load()

    def load_ropes(self) -> list[Rope | None]:
        s, given = self.config, self.rope_settings
        older = {key: self.checkpoint.text_config.get(key) for key in ("rope_scaling", "rope_parameters")}
        bases = {"full_attention": s.global_rope_theta, "sliding_attention": s.local_rope_theta}
        kinds = {kind: {"rope_parameters": given[kind]} if kind in given else older for kind in bases}
        return [self.make_rope({"rope_theta": base} | rope_settings(kinds[kind])) for kind, base in bases.items()]

    def load_block(self, prefix: str, index: int) -> Block:
        return (Block if index else _FirstBlock)(
            self.load_norm(prefix + "attn_norm" if index else self.root + "embeddings.norm"),
            self.load_mixer(prefix, index),
            self.load_norm(prefix + "mlp_norm"),
            self.load_mlp(prefix, index),
            rope=int(self.config.window(index) is not None),
        )

    def load_mixer(self, block: str, index: int) -> Mixer:
        s, own = self.config, self.head_columns(self.heads)
        parts = [(block + "attn.Wqkv", 3 * s.hidden_size, scaled(own, 1, part * s.hidden_size)) for part in range(3)]
        return SelfAttention(
            self.matrices.load(self.read_column_parallel(parts, s.attention_bias)),
            self.add_attention(self.describe_attention(block, index), block),
            self.load_row_parallel(block + "attn.Wo", s.hidden_size, own, s.attention_bias),
        )

    def load_mlp(self, block: str, index: int) -> FeedForward:
        s = self.config
        return self.load_projections([block + "mlp.Wi"], block + "mlp.Wo", s.intermediate_size, s.mlp_bias)

    def load_norm(self, name: str, size: int | None = None) -> Norm:
        weight, bias = map(self.kernels.constant, self._read_norm(name))
        return Norm(weight, self.config.norm_eps, bias)

    def load_classifier(self, labels: int, read: ReadDense) -> list[Dense]:
        s, (weight, bias) = self.config, self._read_norm("head.norm")
        norm = partial(F.layer_norm, normalized_shape=weight.shape, weight=weight, bias=bias, eps=s.norm_eps)
        activate = F.gelu if s.classifier_activation == "gelu" else F.silu
        first = read("head.dense", s.hidden_size, s.classifier_bias, lambda x: norm(activate(x)))
        return [first, read("classifier", labels, True, None)]

    def _read_norm(self, name: str) -> tuple[torch.Tensor, torch.Tensor]:
        shape = (self.config.hidden_size,)
        bias = self.weights.read(name + ".bias", shape) if self.config.norm_bias else torch.zeros(shape)
        return self.weights.read(name + ".weight", shape).float(), bias.float()
