"""Llama, and the loading steps that its relatives share."""

from typing import Any

import torch

from halimede.config.checkpoint import rope_settings
from halimede.kernels.layers import Attention, Linear, Norm, Rope
from halimede.kernels.linear import Matrix
from halimede.kernels.weights.formats import stack
from halimede.models.decoder import Decoder
from halimede.models.layers import MLP, Block, FeedForward, Mixer, SelfAttention
from halimede.models.rope import rope_table
from halimede.models.sharding import column_share, scaled
from halimede.protocol.errors import LoadError


class Llama(Decoder):
    branch_scale = 1.0  # on what attention and the MLP add to the hidden state
    norm_offset = 0.0  # added to the norms' weights, which some families store around zero
    up_names: tuple[str, ...] = ("gate_proj", "up_proj")
    spare_positions = 0  # that RoPE must know beyond max_model_len

    def load_block(self, prefix: str, index: int) -> Block:
        return Block(
            self.load_norm(prefix + "input_layernorm"),
            self.load_mixer(prefix, index),
            self.load_norm(prefix + "post_attention_layernorm"),
            self.load_mlp(prefix, index),
        )

    def load_mixer(self, block: str, index: int) -> Mixer:
        return self.load_attention(block + "self_attn.", index)

    def load_attention(self, prefix: str, index: int) -> SelfAttention:
        s, (qkv_bias, out_bias) = self.config, self.attention_biases(prefix)
        return SelfAttention(
            self.matrices.load(self.read_qkv(prefix, qkv_bias)),
            self.add_attention(self.describe_attention(prefix, index), prefix),
            self.load_row_parallel(
                prefix + "o_proj", s.num_attention_heads * s.head_dim, self.head_columns(self.heads), out_bias
            ),
        )

    def add_attention(self, layer: Attention, prefix: str) -> Attention:
        if self.kernels.precision.cache == torch.float8_e4m3fn:
            layer.key_scale, layer.value_scale = self.weights.cache_scales(prefix)
        return self.kernels.add_attention(layer)

    def attention_biases(self, prefix: str) -> tuple[bool, bool]:
        """Whether Q, K and V have a bias, and whether the output has."""
        return self.config.attention_bias, self.config.attention_bias

    def describe_attention(self, prefix: str, index: int) -> Attention:
        dim = self.config.head_dim
        return Attention(len(self.heads), len(self.kv_heads), dim, dim**-0.5, self.config.window(index))

    def with_head_norms(self, core: Attention, prefix: str) -> Attention:
        core.q_norm, core.k_norm = (self.load_norm(prefix + name, core.head_dim) for name in ("q_norm", "k_norm"))
        return core

    def read_qkv(self, prefix: str, biased: bool) -> Linear:
        return self.read_column_parallel(self.qkv_parts(prefix), biased)

    def qkv_parts(self, prefix: str) -> list[tuple[str, int, range]]:
        s = self.config
        q = s.num_attention_heads * s.head_dim, self.head_columns(self.heads)
        kv = s.num_key_value_heads * s.head_dim, self.head_columns(self.kv_heads)
        return [(prefix + "q_proj", *q), (prefix + "k_proj", *kv), (prefix + "v_proj", *kv)]

    def load_mlp(self, block: str, index: int) -> FeedForward:
        return self.load_dense(block + "mlp.", self.config.intermediate_size)

    def load_dense(self, prefix: str, size: int) -> MLP:
        ups = [prefix + name for name in self.up_names]
        return self.load_projections(ups, prefix + "down_proj", size, self.config.mlp_bias)

    def load_projections(self, ups: list[str], down: str, size: int, biased: bool, gated: bool = True) -> MLP:
        """A gated MLP's `ups` are its gate and its values, or one matrix that holds both."""
        unit = self.weights.cut_unit(down + ".weight", (self.config.hidden_size, size))
        part = column_share(self.parallel, size, unit)
        if gated and len(ups) == 1:
            parts = [(ups[0], 2 * size, scaled(part, 1, first)) for first in (0, size)]
        else:
            parts = [(name, size, part) for name in ups]
        up = self.read_column_parallel(parts, biased)
        up.activation, up.gated = self.config.activation, gated
        return MLP(self.matrices.load(up), self.load_row_parallel(down, size, part, biased))

    def load_norm(self, name: str, size: int | None = None) -> Norm:
        weight = self.weights.read(name + ".weight", (size or self.config.hidden_size,))
        return Norm(self.kernels.constant(weight.float() + self.norm_offset), self.config.rms_norm_eps)

    def load_rope(self) -> Rope:
        return self.make_rope(self.rope_settings)

    def make_rope(self, settings: dict[str, Any], dims: int = 0) -> Rope:
        dims, trained = dims or self.rotated_dims, self.config.max_position_embeddings
        length = self.checkpoint.max_model_len + self.spare_positions
        table = rope_table(settings, dims, trained, length, 1 if self.weights.hollow else None)
        return Rope(self.kernels.constant(table), self.kernels.constant(torch.zeros(dims), torch.int32))

    @property
    def rope_settings(self) -> dict[str, Any]:
        defaults = {"rope_theta": self.config.rope_theta, "partial_rotary_factor": self.config.partial_rotary_factor}
        return defaults | rope_settings(self.checkpoint.text_config)

    @property
    def rotated_dims(self) -> int:
        share, dim = self.rope_settings["partial_rotary_factor"], self.config.head_dim
        if not isinstance(share, int | float) or not 0 < share <= 1 or int(dim * share) not in range(2, dim + 1, 2):
            raise LoadError(f"config.json: partial_rotary_factor {share!r} must leave an even part of head_dim {dim}")
        return int(dim * share)

    def read_column_parallel(self, parts: list[tuple[str, int, range]], biased: bool, inputs: int = 0) -> Linear:
        """Projections, each a (name, outputs, this rank's outputs), as one matrix. `inputs` is the hidden size if 0."""
        read, hidden = self.weights.read, inputs or self.config.hidden_size
        weights = [self.weights.matrix(name + ".weight", (size, hidden), part) for name, size, part in parts]
        bias = torch.cat([read(name + ".bias", (size,), part) for name, size, part in parts]) if biased else None
        return Linear(stack(weights), bias)

    def load_row_parallel(self, name: str, size: int, part: range, biased: bool) -> Matrix:
        """A projection back to the hidden state, from this rank's inputs. One rank adds the bias."""
        read, hidden = self.weights.read, self.config.hidden_size
        weight = self.weights.matrix(name + ".weight", (hidden, size), inputs=part)
        bias = read(name + ".bias", (hidden,)) if biased else None
        return self.matrices.load(Linear(weight, bias if self.parallel.tp_rank == 0 else None, scale=self.branch_scale))
