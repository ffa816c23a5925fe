"""One rank's part of a decoder-only transformer. A family says how to load its layers; this runs them."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch

from halimede.config.checkpoint import Checkpoint
from halimede.config.progress import Progress
from halimede.kernels.backend import Body, Kernels
from halimede.kernels.layers import Attention, Linear, Norm, Rope
from halimede.kernels.linear import Matrix, Rows
from halimede.kernels.ops import Ops
from halimede.models.config import ModelConfig
from halimede.models.layers import Block, Dense, Hidden, ReadDense
from halimede.models.sharding import head_shares, stage_layers
from halimede.models.vision.features import FeatureCache
from halimede.models.weights.base import Weights
from halimede.models.weights.idle import is_derived, is_idle
from halimede.parallel.state import ParallelState
from halimede.protocol.step import StepPlan

_HEAD_SHARE = 0.75  # of a serving load's tokens need logits; prompt tokens skip the head
_ROOTS = ("model.language_model.", "language_model.model.", "model.", "")  # of the text model, wherever it was saved


class MtpNames(NamedTuple):
    """Where a checkpoint keeps its multi-token prediction head."""

    block: str
    embedding_norm: str
    hidden_norm: str
    projection: str
    final_norm: str


class Decoder(ABC):
    config_class: ClassVar[type[ModelConfig]] = ModelConfig
    embedding_name = "model.embed_tokens.weight"
    head_name = "lm_head.weight"
    table_aliases: ClassVar[dict[str, str]] = {}  # transformers' names for those two, where the files have others
    layer_prefix = "model.layers"
    final_norm_name = "model.norm"
    input_modules: tuple[str, ...] = ()  # the starts of the names that the first stage reads, beside the embedding's
    ships_code: ClassVar[bool] = False  # its checkpoints carry code that does the same, so trusting it changes nothing
    causal: ClassVar[bool] = True  # else a prompt's tokens all see each other, so it runs in one step
    ahead: torch.Tensor | None = None  # for `Attention.ahead`, if an image's tokens see each other
    embedding_scale = 1.0
    logit_scale = 1.0
    logit_cap: float | None = None
    rope_axes: ClassVar[int] = 1
    features: FeatureCache | None = None  # on the stages of an image model that add any
    sees_ahead: ClassVar[bool] = False  # in any step, some tokens see later ones of their chunk
    can_defer = True  # see `forward`
    image_tokens = 0  # of features that there is room for

    def __init__(self, checkpoint: Checkpoint, weights: Weights, kernels: Kernels, parallel: ParallelState) -> None:
        self.checkpoint, self.weights, self.kernels, self.parallel = checkpoint, weights, kernels, parallel
        self.matrices = kernels.matrices
        self.side_caches: dict[
            str, Attention
        ] = {}  # latents beside the layers' own, by a name that any rank would give
        self.config = config = self.config_class.read(checkpoint.text_config)
        self.heads, self.kv_heads = head_shares(parallel, config.num_attention_heads, config.num_key_value_heads)
        self.vocabulary = parallel.share(config.vocab_size)
        head_cost = (
            0 if checkpoint.pooling else _HEAD_SHARE * config.vocab_size * config.hidden_size / config.layer_cost
        )
        self.layers = stage_layers(parallel, config.num_hidden_layers, head_cost, config.stage_starts)
        roots = [root for root in _ROOTS if root + "norm.weight" in weights]
        if roots:
            root = roots[0]
            self.embedding_name, self.layer_prefix = root + "embed_tokens.weight", root + "layers"
            self.final_norm_name = root + "norm"
            self.head_name = "language_model." * root.startswith("language_model.") + self.head_name

    @classmethod
    def follows(cls, config: dict[str, Any]) -> bool:
        """False for a variant of the family that only transformers' code can run."""
        return True

    @classmethod
    def whole_image_tokens(cls, checkpoint: Checkpoint) -> int:
        """The most tokens of an image, if they all see each other. Else 0."""
        return 0

    @property
    def mtp_names(self) -> MtpNames | None:
        """None unless the checkpoint has such a head."""
        return None

    def load(self) -> None:
        """Weights are packed in the order of their use, which is then their order in memory."""
        self.ropes = self.load_ropes()
        work = "Checking the model" if self.weights.hollow else "Preparing the weights"
        progress, self.blocks = Progress(work, len(self.layers), "layers"), []
        for index in self.layers:
            prefixes = self.layer_prefixes(index)
            self.blocks.append(self.load_block(prefixes[0], index))
            self.refuse_unread(*prefixes)
            progress.advance()
        tied = self.config.tie_word_embeddings and not self.checkpoint.pooling
        if self.parallel.last:
            self.final_norm = self.load_final_norm()
            self.head = None if self.checkpoint.pooling else self.matrices.load_head(self.table(self.head_name))
        if self.parallel.first:
            self.embedding = self.load_embedding(self.head if tied and self.parallel.last else None)
        self.weights.release()

    @classmethod
    def variant(cls, text_config: dict[str, Any]) -> "type[Decoder]":
        """The class for this config, where one `model_type` covers several."""
        return cls

    @abstractmethod
    def load_rope(self) -> Rope | None: ...

    @abstractmethod
    def load_block(self, prefix: str, index: int) -> Block: ...

    @abstractmethod
    def load_norm(self, name: str) -> Norm: ...

    def layer_prefixes(self, index: int) -> list[str]:
        """The starts of the names of a layer's tensors."""
        return [f"{self.layer_prefix}.{index}."]

    def load_ropes(self) -> list[Rope | None]:
        return [self.load_rope()]

    def load_embedding(self, head: Matrix | None = None) -> Matrix:
        table = self.table(self.embedding_name)
        return self.matrices.load(table) if head is None else self.matrices.tie(head, table.weight)

    def load_final_norm(self) -> Norm:
        return self.load_norm(self.final_norm_name)

    def begin_step(self, plan: StepPlan) -> None:  # noqa: B027
        """Called before each step, once the batch is written, to fill whatever else the model's code reads."""

    def embed(self, ops: Ops[Rows]) -> Rows:
        return ops.all_reduce(self.embed_tokens(ops))

    def embed_tokens(self, ops: Ops[Rows]) -> Rows:
        """This rank's part of a sum."""
        return ops.embed(self.embedding, ops.batch.token_ids, self.vocabulary.start, self.embedding_scale)

    def forward(self, ops: Ops[Rows], x: Rows, wanted: Collection[int] = (), defer: bool = False) -> Body[Rows]:
        """Runs this stage's layers. The outputs are the hidden states after those that are `wanted`, by their numbers.

        With `defer`, the last layer stops after its attention, and the head does the rest for the rows that it picks.
        """
        angles = [ops.rotary(rope) if rope else None for rope in self.ropes]
        outputs: list[Rows] = []
        hidden = Hidden(x)
        for index, block in zip(self.layers, self.blocks, strict=True):
            x, residual = block.attend(ops, hidden, angles[block.rope])
            if block is self.blocks[-1] and defer and self.can_defer and index not in wanted:
                return Body(outputs, partial(self._finish_picked, x=x, residual=residual))
            hidden = block.finish(ops, x, residual)
            if index in wanted:
                hidden = hidden.reduced(ops)
                outputs.append(hidden.total(ops))
        state = outputs[-1] if self.layers[-1] in wanted else hidden.total(ops)
        return Body(outputs, lambda picked: self.logits(picked, Hidden(picked.pick(state))))

    def _finish_picked(self, ops: Ops[Rows], x: Rows, residual: Rows) -> Rows:
        return self.logits(ops, self.blocks[-1].finish(ops, ops.pick(x), ops.pick(residual)))

    def logits(self, ops: Ops[Rows], hidden: Hidden[Rows]) -> Rows:
        """This rank's columns of them. For a pooling model, all of the last hidden state."""
        x, _ = hidden.norm(ops, self.final_norm)
        if self.head is None:
            return x
        logits = ops.head(x, self.head)
        return ops.soft_cap(logits, self.logit_cap) if self.logit_cap else logits

    def load_classifier(self, labels: int, read: ReadDense) -> list[Dense]:
        """What turns a pooled hidden state into the labels' logits."""
        return [read("score", labels, None, None)]

    def head_rows(self, tokens: list[int]) -> torch.Tensor:
        """Those rows of the output head."""
        name, shape = self._stored_as(self.head_name), (self.config.vocab_size, self.config.hidden_size)
        return torch.cat([self.weights.read(name, shape, range(token, token + 1)) for token in tokens]).float()

    def head_columns(self, heads: range) -> range:
        return range(heads.start * self.config.head_dim, heads.stop * self.config.head_dim)

    def _stored_as(self, name: str) -> str:
        """A tied table may be stored under either name."""
        if not self.config.tie_word_embeddings:
            return name
        return (
            self.head_name
            if self.embedding_name not in self.weights and self.head_name in self.weights
            else self.embedding_name
        )

    def table(self, name: str, rows: range | None = None) -> Linear:
        """The embedding or the output head. Adapters know it by transformers' name for its use."""
        shape = self.config.vocab_size, self.config.hidden_size
        table = self.weights.matrix(self._stored_as(name), shape, self.vocabulary if rows is None else rows)
        origin = table.origins[0]._replace(name=self.table_aliases.get(name, name))
        return Linear(replace(table, origins=(origin,)), scale=self.logit_scale)

    def refuse_unread(self, *prefixes: str) -> None:
        self.weights.refuse_unread(lambda name: name.startswith(prefixes) and not is_derived(name))

    def check_all_read(self) -> None:
        """After loading. Each stage answers for its layers, the first for the inputs, and the last for the rest."""
        tied, embedding = self.config.tie_word_embeddings, _module(self._stored_as(self.embedding_name))
        if self.parallel.first:
            self.refuse_unread(embedding, *self.input_modules)
        elsewhere = [embedding, *self.input_modules]
        elsewhere += [prefix for index in range(self.config.num_hidden_layers) for prefix in self.layer_prefixes(index)]
        elsewhere += [self.mtp_names.block] if self.mtp_names else []

        def matters(name: str) -> bool:
            copy_of_embedding = tied and name.startswith(_module(self.head_name)) and not name.endswith("bias")
            return not (name.startswith(tuple(elsewhere)) or copy_of_embedding or is_idle(name, self.checkpoint))

        if self.parallel.last:
            self.weights.refuse_unread(matters)


def _module(name: str) -> str:
    """The start of the names of a matrix's tensors: its weight, scales and bias."""
    return name.removesuffix("weight")
