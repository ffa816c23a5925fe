"""A draft that reads its target's hidden states, and borrows what tables it lacks."""

from abc import abstractmethod
from typing import ClassVar

import torch

from halimede.kernels.layers import Linear, Norm, Rope
from halimede.kernels.linear import Matrix, Rows
from halimede.kernels.ops import Ops
from halimede.models.decoder import Decoder
from halimede.models.layers import Block
from halimede.models.llama import Llama
from halimede.protocol.errors import LoadError


class DraftHead(Decoder):
    """`loader` is a model of the family that its layers are of."""

    token_shift: ClassVar[int] = 1  # position p takes the target's state there, and the token that lies so far on
    token_ids: torch.Tensor | None = None  # the target's, for each of its own, if it has fewer

    def __init__(self, target: Decoder, loader: Llama) -> None:
        self.config_class = loader.config_class  # type: ignore[misc]
        kernels, parallel = loader.kernels, loader.parallel
        super().__init__(loader.checkpoint, loader.weights, kernels, parallel)
        self.target, self.loader, self._input_vocabulary = target, loader, parallel.share(target.config.vocab_size)
        self.target_states = kernels.buffer(kernels.batch.max_tokens, self.config.hidden_size)  # filled for each step

    @abstractmethod
    def combine(self, ops: Ops[Rows], taps: list[Rows]) -> Rows:
        """Runs in the target's step. It makes one state of the hidden states that were tapped."""

    def fed_back(self, ops: Ops[Rows], outputs: list[Rows]) -> Rows:
        """Of its last layer's output: what stands for the target's state, at a token that is only a guess."""
        return outputs[0]

    def load_rope(self) -> Rope:
        return self.loader.make_rope(self.loader.rope_settings)

    def load_block(self, prefix: str, index: int) -> Block:
        return self.loader.load_block(prefix, index)

    def load_norm(self, name: str) -> Norm:
        return self.loader.load_norm(name)

    def embed_tokens(self, ops: Ops[Rows]) -> Rows:
        return ops.embed(self.embedding, ops.batch.token_ids, self._input_vocabulary.start)

    def borrow_embedding(self) -> Matrix:
        target = self.target
        if target.parallel.first and self._input_vocabulary == target.vocabulary:
            return target.embedding
        return self.matrices.load(target.table(target.embedding_name, self._input_vocabulary))

    def load_tables(self) -> None:
        """Of a head in a checkpoint of its own. Its output head may have only some of the tokens."""
        target, size, width = self.target, self.target.config.vocab_size, self.config.hidden_size
        reduced, read = self.config.vocab_size != size, self.weights.matrix
        has_embedding, has_head = "embed_tokens.weight" in self.weights, reduced or "lm_head.weight" in self.weights
        if width != target.config.hidden_size and not (has_embedding and has_head):
            raise LoadError("its hidden_size is not the model's, so it needs an embed_tokens and an lm_head of its own")
        if has_embedding:
            self.embedding = self.matrices.load(
                Linear(read("embed_tokens.weight", (size, width), self._input_vocabulary))
            )
        else:
            self.embedding = self.borrow_embedding()
        if has_head:
            self.head = self.matrices.load_head(self.table("lm_head.weight"))
        elif self.vocabulary == target.vocabulary:
            self.head = target.head
        else:
            self.head = self.matrices.load_head(target.table(target.head_name, self.vocabulary))
        if reduced:
            offsets = self.weights.read_integers("d2t", (self.config.vocab_size,))
            ids = offsets + torch.arange(len(offsets))
            if ids.min() < 0 or ids.max() >= size:
                raise LoadError(f"{self.weights.source}: d2t leads outside the vocabulary of {size}")
            self.token_ids = self.kernels.constant(ids, torch.int64)
        self.weights.skip("d2t", "t2d", "verifier_")

    def load_fc(self, inputs: int) -> Matrix:
        """Every rank has all of it."""
        width = self.config.hidden_size
        return self.matrices.load(self.loader.read_column_parallel([("fc", width, range(width))], False, inputs))

    def check_all_read(self) -> None:
        self.refuse_unread("")
