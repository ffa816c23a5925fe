"""BERT and RoBERTa: learned positions, attention in both directions, and a norm after each residual sum."""

from typing import ClassVar, Literal

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from halimede.kernels.layers import Attention, Linear, Norm
from halimede.kernels.linear import Matrix, Rows
from halimede.kernels.ops import Ops
from halimede.kernels.staging import upload
from halimede.models.config import ModelConfig
from halimede.models.layers import MLP, Block, Dense, PostNormBlock, SelfAttention
from halimede.models.llama import Llama
from halimede.models.sharding import column_share
from halimede.protocol.step import COUNT, SLOT, StepPlan, places_within


class BertConfig(ModelConfig):
    max_position_embeddings: PositiveInt = 512
    hidden_act: str = "gelu"
    layer_norm_eps: PositiveFloat = 1e-12
    type_vocab_size: PositiveInt = 2
    pad_token_id: NonNegativeInt = 1
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False


class Bert(Llama):
    config_class = BertConfig
    config: BertConfig
    causal = False
    classifier_names: ClassVar[tuple[str, str]] = ("{}pooler.dense", "classifier")

    def load(self) -> None:
        s, k = self.config, self.kernels
        roots = (root for root in ("bert.", "roberta.") if root + "embeddings.word_embeddings.weight" in self.weights)
        self.root = root = next(roots, "")
        self.embedding_name, self.layer_prefix = root + "embeddings.word_embeddings.weight", root + "encoder.layer"
        self.final_norm_name = self._norm_before(s.num_hidden_layers)
        self.input_modules = (root + "embeddings.",)
        self._seconds: dict[int, int] = {}  # by slot
        self._positions, self._types = k.constant(torch.zeros(2, k.batch.max_tokens), torch.int32)
        self._shared: Attention | None = None
        if self.parallel.first:
            sizes = {"position": s.max_position_embeddings, "token_type": s.type_vocab_size}
            self._tables = [
                self._load_table(f"{root}embeddings.{name}_embeddings.weight", size) for name, size in sizes.items()
            ]
        super().load()

    def load_rope(self) -> None:  # type: ignore[override]
        return None

    def load_block(self, prefix: str, index: int) -> Block:
        s, k, own = self.config, self.kernels, self.head_columns(self.heads)
        # No key outlives its layer, so all the layers take turns in one place of the cache.
        core = self._shared or k.add_attention(
            Attention(len(self.heads), len(self.heads), s.head_dim, s.head_dim**-0.5, ahead=True)
        )
        self._shared, size = core, s.intermediate_size
        qkv = [(f"{prefix}attention.self.{name}", s.hidden_size, own) for name in ("query", "key", "value")]
        attention = SelfAttention(
            self.matrices.load(self.read_column_parallel(qkv, True)),
            core,
            self.load_row_parallel(prefix + "attention.output.dense", s.hidden_size, own, True),
        )
        part = column_share(
            self.parallel, size, self.weights.cut_unit(prefix + "output.dense.weight", (s.hidden_size, size))
        )
        up = self.read_column_parallel([(prefix + "intermediate.dense", size, part)], True)
        up.activation = s.activation
        mlp = MLP(self.matrices.load(up), self.load_row_parallel(prefix + "output.dense", size, part, True))
        self.load_norm(self._norm_before(index + 1))  # it belongs to this layer's tensors, and the next block has it
        return PostNormBlock(
            self.load_norm(self._norm_before(index)),
            attention,
            self.load_norm(prefix + "attention.output.LayerNorm"),
            mlp,
        )

    def load_norm(self, name: str, size: int | None = None) -> Norm:
        ends = (".gamma", ".beta") if name + ".gamma" in self.weights else (".weight", ".bias")
        weight, bias = (
            self.kernels.constant(self.weights.read(name + end, (self.config.hidden_size,))) for end in ends
        )
        return Norm(weight, self.config.layer_norm_eps, bias)

    def load_classifier(self, labels: int) -> list[Dense]:
        hidden, (first, last) = self.config.hidden_size, (name.format(self.root) for name in self.classifier_names)
        return [
            Dense(
                self.weights.read(name + ".weight", (size, hidden)),
                self.weights.read(name + ".bias", (size,)),
                activation,
            )
            for name, size, activation in ((first, hidden, torch.tanh), (last, labels, None))
        ]

    def begin_step(self, plan: StepPlan) -> None:
        batch, counts = self.kernels.batch, plan.chunks[COUNT]
        self._seconds |= {slot: about.second * (self.config.type_vocab_size > 1) for slot, about in plan.new}
        places = places_within(counts)
        seconds = np.repeat([self._seconds[slot] for slot in plan.chunks[SLOT].tolist()], counts)
        ahead, types = counts.repeat(counts) - 1 - places, (places >= seconds) & (seconds > 0)
        given = upload([ahead, types, places], batch.ahead.device, np.int32)
        batch.ahead[: len(places)], self._types[: len(places)] = given[:2]
        self._positions[: len(places)] = self.positions_of(batch.token_ids[: len(places)], given[2])

    def positions_of(self, tokens: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        return places

    def embed(self, ops: Ops[Rows]) -> Rows:
        positions, types = self._tables
        typed = ops.add(super().embed(ops), ops.embed(types, self._types))
        return ops.add(typed, ops.embed(positions, self._positions))

    def _norm_before(self, layer: int) -> str:
        return f"{self.layer_prefix}.{layer - 1}.output.LayerNorm" if layer else self.root + "embeddings.LayerNorm"

    def _load_table(self, name: str, size: int) -> Matrix:
        return self.matrices.load(Linear(self.weights.matrix(name, (size, self.config.hidden_size))))


class Roberta(Bert):
    classifier_names = ("classifier.dense", "classifier.out_proj")

    def positions_of(self, tokens: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        """They start after the padding token's id, and that token is not counted."""
        real = tokens != self.config.pad_token_id
        before = real.cumsum(0) - real.int()
        firsts = torch.arange(len(tokens), device=tokens.device) - places
        return (before - before[firsts] + 1) * real + self.config.pad_token_id
