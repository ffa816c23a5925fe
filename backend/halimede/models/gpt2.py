"""GPT-2: learned positions, LayerNorm, an ungated MLP, and matrices that are stored transposed."""

from typing import Literal

import torch
from pydantic import AliasChoices, Field, PositiveFloat, PositiveInt, model_validator

from halimede.kernels.layers import Attention, Linear, Norm
from halimede.kernels.linear import Matrix, Rows
from halimede.kernels.ops import Ops
from halimede.kernels.weights.formats import stack
from halimede.models.config import ModelConfig
from halimede.models.decoder import Decoder
from halimede.models.layers import MLP, Block, SelfAttention
from halimede.models.sharding import column_share
from halimede.protocol.errors import LoadError


class Gpt2Config(ModelConfig):
    hidden_size: PositiveInt = Field(validation_alias=AliasChoices("n_embd", "hidden_size"))
    num_hidden_layers: PositiveInt = Field(validation_alias=AliasChoices("n_layer", "num_hidden_layers"))
    num_attention_heads: PositiveInt = Field(validation_alias=AliasChoices("n_head", "num_attention_heads"))
    max_position_embeddings: PositiveInt = Field(
        1024, validation_alias=AliasChoices("n_positions", "max_position_embeddings")
    )
    intermediate_size: PositiveInt = Field(0, validation_alias="n_inner")  # 4 * hidden_size
    hidden_act: str = Field("gelu_new", validation_alias="activation_function")
    layer_norm_epsilon: PositiveFloat = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    add_cross_attention: Literal[False] = False
    tie_word_embeddings: bool = True

    @model_validator(mode="after")
    def _complete_gpt2(self) -> "Gpt2Config":
        self.num_key_value_heads = self.num_attention_heads
        self.intermediate_size = self.intermediate_size or 4 * self.hidden_size
        return self


class Gpt2(Decoder):
    config_class = Gpt2Config
    config: Gpt2Config

    def load(self) -> None:
        s, root = self.config, "" if "wpe.weight" in self.weights else "transformer."
        if self.checkpoint.max_model_len > s.max_position_embeddings:
            raise LoadError(f"max_model_len: this GPT-2 has embeddings for {s.max_position_embeddings} positions only")
        self.embedding_name, self.layer_prefix, self.final_norm_name = root + "wte.weight", root + "h", root + "ln_f"
        self.input_modules = (root + "wpe.",)
        if self.parallel.first:
            table = self.weights.matrix(root + "wpe.weight", (s.max_position_embeddings, s.hidden_size))
            self.positions = self.matrices.load(Linear(table))
        super().load()

    def embed(self, ops: Ops[Rows]) -> Rows:
        return ops.add(super().embed(ops), ops.embed(self.positions, ops.batch.positions))

    def load_rope(self) -> None:
        return None

    def load_block(self, prefix: str, index: int) -> Block:
        s, k = self.config, self.kernels
        hidden, size = s.hidden_size, s.intermediate_size
        unit = self.weights.cut_unit(prefix + "mlp.c_proj.weight", (hidden, size), transposed=True)
        own, part = self.head_columns(self.heads), column_share(self.parallel, size, unit)
        thirds = [range(at + own.start, at + own.stop) for at in (0, hidden, 2 * hidden)]
        scale = s.head_dim**-0.5 if s.scale_attn_weights else 1.0
        scale /= index + 1 if s.scale_attn_by_inverse_layer_idx else 1
        attention = SelfAttention(
            self.matrices.load(self._read_column_parallel(prefix + "attn.c_attn", 3 * hidden, thirds)),
            k.add_attention(Attention(len(self.heads), len(self.heads), s.head_dim, scale)),
            self._load_row_parallel(prefix + "attn.c_proj", hidden, own),
        )
        up = self._read_column_parallel(prefix + "mlp.c_fc", size, [part])
        up.activation = s.activation
        mlp = MLP(self.matrices.load(up), self._load_row_parallel(prefix + "mlp.c_proj", size, part))
        return Block(self.load_norm(prefix + "ln_1"), attention, self.load_norm(prefix + "ln_2"), mlp)

    def load_norm(self, name: str) -> Norm:
        weight, bias = (self.weights.read(name + end, (self.config.hidden_size,)) for end in (".weight", ".bias"))
        return Norm(self.kernels.constant(weight), self.config.layer_norm_epsilon, self.kernels.constant(bias))

    def _read_column_parallel(self, name: str, size: int, parts: list[range]) -> Linear:
        read, hidden = self.weights.read, self.config.hidden_size
        weight = stack([self.weights.matrix(name + ".weight", (size, hidden), part, transposed=True) for part in parts])
        return Linear(weight, torch.cat([read(name + ".bias", (size,), part) for part in parts]))

    def _load_row_parallel(self, name: str, size: int, part: range) -> Matrix:
        read, hidden = self.weights.read, self.config.hidden_size
        weight = self.weights.matrix(name + ".weight", (hidden, size), inputs=part, transposed=True)
        bias = read(name + ".bias", (hidden,))
        return self.matrices.load(Linear(weight, bias if self.parallel.tp_rank == 0 else None))
