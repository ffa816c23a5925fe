"""BERT, RoBERTa and MPNet: learned positions, attention in both directions, and a norm after each residual sum."""

import math
from functools import cached_property
from typing import ClassVar, Literal

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from halimede.kernels.layers import BIAS_MARGIN, Attention, Linear, Norm, Rope
from halimede.kernels.linear import Matrix, Rows
from halimede.kernels.ops import Ops
from halimede.kernels.staging import upload
from halimede.models.bidirectional import Bidirectional, EncoderConfig
from halimede.models.config import ModelConfig
from halimede.models.layers import Block, Dense, FeedForward, Mixer, PostNormBlock, ReadDense, SelfAttention
from halimede.protocol.step import COUNT, SLOT, StepPlan, places_within


class BertConfig(EncoderConfig):
    max_position_embeddings: PositiveInt = 512
    hidden_act: str = "gelu"
    layer_norm_eps: PositiveFloat = 1e-12
    type_vocab_size: PositiveInt = 2
    pad_token_id: NonNegativeInt = 1
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False


class Bert(Bidirectional):
    config_class: ClassVar[type[ModelConfig]] = BertConfig
    config: BertConfig
    classifier_names: ClassVar[tuple[str, str]] = ("{}pooler.dense", "classifier")
    attention_names = "self.query", "self.key", "self.value", "output.dense"
    norm_names = "embeddings.LayerNorm", "attention.output.LayerNorm", "output.LayerNorm"
    layers_name = "encoder.layer"
    table_names: tuple[str, ...] = ("token_type", "position")

    def load(self) -> None:
        s, table = self.config, "embeddings.word_embeddings.weight"
        roots = (root for root in ("bert.", "roberta.", "mpnet.", "nomic_bert.") if root + table in self.weights)
        self.root = root = next(roots, "")
        self.embedding_name, self.layer_prefix = root + table, root + self.layers_name
        self.final_norm_name = self._norm_before(s.num_hidden_layers)
        self.input_modules = (root + "embeddings.", self._norm_before(0))
        self._seconds: dict[int, int] = {}  # by slot
        self._ids = {"token_type": self.kernels.integers(), "position": self.kernels.integers()}
        if self.parallel.first:
            sizes = {"position": s.max_position_embeddings, "token_type": s.type_vocab_size}
            self._tables = {name: self._load_table(name, sizes[name]) for name in self.table_names}
        super().load()

    def load_ropes(self) -> list[Rope | None]:
        return [None]

    def load_block(self, prefix: str, index: int) -> Block:
        self.load_norm(self._norm_before(index + 1))  # it belongs to this layer's tensors, and the next block has it
        return PostNormBlock(
            self.load_norm(self._norm_before(index)),
            self.load_mixer(prefix, index),
            self.load_norm(prefix + self.norm_names[1]),
            self.load_mlp(prefix, index),
        )

    def load_mixer(self, block: str, index: int) -> Mixer:
        hidden, own = self.config.hidden_size, self.head_columns(self.heads)
        *inputs, out = (f"{block}attention.{name}" for name in self.attention_names)
        return SelfAttention(
            self.matrices.load(self.read_column_parallel([(name, hidden, own) for name in inputs], True)),
            self.add_attention(self.describe_attention(block, index), block),
            self.load_row_parallel(out, hidden, own, True),
        )

    def load_mlp(self, block: str, index: int) -> FeedForward:
        up, down = block + "intermediate.dense", block + "output.dense"
        return self.load_projections([up], down, self.config.intermediate_size, biased=True, gated=False)

    def load_norm(self, name: str, size: int | None = None) -> Norm:
        ends = (".gamma", ".beta") if name + ".gamma" in self.weights else (".weight", ".bias")
        weight, bias = (
            self.kernels.constant(self.weights.read(name + end, (self.config.hidden_size,))) for end in ends
        )
        return Norm(weight, self.config.layer_norm_eps, bias)

    def load_classifier(self, labels: int, read: ReadDense) -> list[Dense]:
        first, last = (name.format(self.root) for name in self.classifier_names)
        return [read(first, self.config.hidden_size, True, torch.tanh), read(last, labels, True, None)]

    def begin_step(self, plan: StepPlan) -> None:
        super().begin_step(plan)
        batch, counts = self.kernels.batch, plan.chunks[COUNT]
        self._seconds |= {slot: about.second * (self.config.type_vocab_size > 1) for slot, about in plan.new}
        places = places_within(counts)
        seconds = np.repeat([self._seconds[slot] for slot in plan.chunks[SLOT].tolist()], counts)
        types, given = upload([(places >= seconds) & (seconds > 0), places], batch.token_ids.device, np.int32)
        self._ids["token_type"][: len(places)] = types
        self._ids["position"][: len(places)] = self.positions_of(batch.token_ids[: len(places)], given)

    def positions_of(self, tokens: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        return places

    def embed(self, ops: Ops[Rows]) -> Rows:
        x = super().embed(ops)
        for name, table in self._tables.items():
            x = ops.add(x, ops.embed(table, self._ids[name]))
        return x

    def _norm_before(self, layer: int) -> str:
        return f"{self.layer_prefix}.{layer - 1}.{self.norm_names[2]}" if layer else self.root + self.norm_names[0]

    def _load_table(self, name: str, size: int) -> Matrix:
        table = self.weights.matrix(f"{self.root}embeddings.{name}_embeddings.weight", (size, self.config.hidden_size))
        return self.matrices.load(Linear(table))


class Roberta(Bert):
    classifier_names = ("classifier.dense", "classifier.out_proj")

    def positions_of(self, tokens: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        """They start after the padding token's id, and that token is not counted."""
        real = tokens != self.config.pad_token_id
        before = real.cumsum(0) - real.int()
        firsts = torch.arange(len(tokens), device=tokens.device) - places
        return (before - before[firsts] + 1) * real + self.config.pad_token_id


class MPNetConfig(BertConfig):
    pad_token_id: Literal[1] = 1
    relative_attention_num_buckets: Literal[32] = 32


class MPNet(Roberta):
    """Each score has a learned bias by distance, as in T5."""

    config_class = MPNetConfig
    attention_names = "attn.q", "attn.k", "attn.v", "attn.o"
    norm_names = "embeddings.LayerNorm", "attention.LayerNorm", "output.LayerNorm"
    table_names = ("position",)

    def describe_attention(self, prefix: str, index: int) -> Attention:
        core = super().describe_attention(prefix, index)
        core.distance_bias = self._distance_bias
        return core

    @cached_property
    def _distance_bias(self) -> torch.Tensor:
        """Each direction has 16 buckets: one for each distance below 8, and then a logarithmic scale up to 128."""
        name, heads = self.root + "encoder.relative_attention_bias.weight", self.config.num_attention_heads
        reach = self.checkpoint.max_model_len + BIAS_MARGIN
        distances = torch.arange(-reach, reach)
        far = 8 + ((distances.abs().clamp(min=8) / 8).log() / math.log(16) * 8).long().clamp(max=7)
        buckets = torch.where(distances.abs() < 8, distances.abs(), far) + 16 * (distances > 0)
        return self.kernels.constant(self.weights.read(name, (32, heads), range(32), self.heads)[buckets].T)
