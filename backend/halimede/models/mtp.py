"""A multi-token prediction head, as a draft model. From a position's hidden state and the token that follows it, one
more layer predicts the token after that. It shares the model's embedding and output head.
"""

import copy

import torch

from halimede.config.checkpoint import Checkpoint
from halimede.kernels.interface import Kernels, Norm, Rope, Rows
from halimede.models.decoder import Decoder, MtpNames, Reduce
from halimede.models.layers import Block
from halimede.models.llama import Llama
from halimede.models.weights.base import Weights
from halimede.models.weights.idle import is_derived
from halimede.parallel.state import ParallelState


def layer_after_the_last(model: Decoder) -> MtpNames | None:
    """DeepSeek's way to store a head."""
    block = f"{model.layer_prefix}.{model.config.num_hidden_layers}."
    names = MtpNames(*(block + name for name in ("", "enorm", "hnorm", "eh_proj", "shared_head.norm")))
    return names if names.projection + ".weight" in model.weights else None


class MtpHead(Decoder):
    can_defer = False  # its hidden state feeds its next guess

    def __init__(
        self, target: Llama, checkpoint: Checkpoint, weights: Weights, kernels: Kernels, parallel: ParallelState
    ) -> None:
        self.config_class = target.config_class  # type: ignore[misc]
        super().__init__(checkpoint, weights, kernels, parallel)
        self._family = copy.copy(target)  # the same ways to load, onto this model's kernels
        self._family.weights, self._family.kernels = weights, kernels

    def load(self) -> None:
        k, target, names, width = self.kernels, self._family, self._family.mtp_names, self.config.hidden_size
        assert names
        self.hidden = torch.zeros(len(k.batch.token_ids), width, dtype=k.dtype, device=k.device)  # filled for each step
        self.embedding, self.head = target.embedding if target.parallel.first else target.load_embedding(), target.head
        self._norms = self.load_norm(names.embedding_norm), self.load_norm(names.hidden_norm)
        projection = target.read_column_parallel([(names.projection, width, range(width))], False, 2 * width)
        self._projection, self.ropes = k.prepare(projection), self.load_ropes()
        self.blocks = [self.load_block(names.block, self.config.num_hidden_layers)]
        self.final_norm = self.load_norm(names.final_norm)
        self.weights.release()

    def check_all_read(self) -> None:
        assert self._family.mtp_names
        block = self._family.mtp_names.block
        copies = block + "embed_tokens.", block + "shared_head.head."  # of the model's own
        self.weights.refuse_unread(
            lambda name: name.startswith(block) and not name.startswith(copies) and not is_derived(name)
        )

    def load_rope(self) -> Rope:
        return self._family.make_rope(self._family.rope_settings)

    def load_block(self, prefix: str, index: int) -> Block:
        return self._family.load_block(prefix, index)

    def load_norm(self, name: str) -> Norm:
        return self._family.load_norm(name)

    def embed(self, reduce: Reduce) -> Rows:
        k, inputs = self.kernels, (super().embed(reduce), self.kernels.wrap(self.hidden))
        token, hidden = (k.add_norm(x, None, norm)[0] for x, norm in zip(inputs, self._norms, strict=True))
        return k.linear(k.concat(token, hidden), self._projection)
