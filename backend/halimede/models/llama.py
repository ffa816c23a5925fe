"""Llama, and the loading steps that its relatives share."""

import torch

from halimede.config.checkpoint import rope_settings
from halimede.kernels.interface import Attention, Dense, Matrix, Norm, Rope
from halimede.models.decoder import Decoder
from halimede.models.layers import MLP, Block, SelfAttention
from halimede.models.rope import rope_table
from halimede.models.sharding import column_share


class Llama(Decoder):
    def load_block(self, prefix: str, index: int) -> Block:
        return Block(
            self.load_norm(prefix + "input_layernorm"),
            self.load_attention(prefix + "self_attn.", index),
            self.load_norm(prefix + "post_attention_layernorm"),
            self.load_mlp(prefix + "mlp."),
        )

    def load_attention(self, prefix: str, index: int) -> SelfAttention:
        s, dim = self.shape, self.shape.head_dim
        q, kv = (range(heads.start * dim, heads.stop * dim) for heads in (self.heads, self.kv_heads))
        q_size, kv_size = s.num_attention_heads * dim, s.num_key_value_heads * dim
        parts = [(prefix + "q_proj", q_size, q), (prefix + "k_proj", kv_size, kv), (prefix + "v_proj", kv_size, kv)]
        return SelfAttention(
            self.kernels.prepare(self.read_outputs(parts, s.attention_bias)),
            self.kernels.reserve(Attention(len(self.heads), len(self.kv_heads), dim, dim**-0.5)),
            self.load_inputs(prefix + "o_proj", q_size, q, s.attention_bias),
        )

    def load_mlp(self, prefix: str) -> MLP:
        s, size = self.shape, self.shape.intermediate_size
        part = column_share(self.place, size)
        up = self.read_outputs([(prefix + "gate_proj", size, part), (prefix + "up_proj", size, part)], s.mlp_bias)
        up.activation, up.gated = s.activation, True
        return MLP(self.kernels.prepare(up), self.load_inputs(prefix + "down_proj", size, part, s.mlp_bias))

    def load_norm(self, name: str) -> Norm:
        weight = self.weights.read(name + ".weight", (self.shape.hidden_size,))
        return Norm(self.kernels.constant(weight), self.shape.rms_norm_eps)

    def load_final_norm(self) -> Norm:
        return self.load_norm("model.norm")

    def load_rope(self) -> Rope:
        s = self.shape
        settings = {"rope_theta": s.rope_theta} | rope_settings(self.checkpoint.text_config)
        dims = int(s.head_dim * settings.get("partial_rotary_factor", s.partial_rotary_factor))
        table = rope_table(settings, dims, s.max_position_embeddings, self.checkpoint.max_model_len)
        return Rope(self.kernels.constant(table), self.kernels.constant(torch.zeros(dims), torch.int32))

    def read_outputs(self, parts: list[tuple[str, int, range]], biased: bool) -> Dense:
        """Projections of the hidden state, each a (name, outputs, this rank's outputs), as one matrix."""
        read, hidden = self.weights.read, self.shape.hidden_size
        weight = torch.cat([read(name + ".weight", (size, hidden), part) for name, size, part in parts])
        bias = torch.cat([read(name + ".bias", (size,), part) for name, size, part in parts]) if biased else None
        return Dense(weight, bias)

    def load_inputs(self, name: str, size: int, part: range, biased: bool) -> Matrix:
        """A projection back to the hidden state, from this rank's inputs. One rank adds the bias."""
        read, hidden = self.weights.read, self.shape.hidden_size
        weight = read(name + ".weight", (hidden, size), range(hidden), part)
        bias = read(name + ".bias", (hidden,)) if biased else None
        return self.kernels.prepare(Dense(weight, bias if self.place.tp_rank == 0 else None))
