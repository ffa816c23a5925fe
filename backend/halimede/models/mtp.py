"""A multi-token prediction head, as a draft model. From a position's hidden state and the token that follows it, one
more layer predicts the token after that. It shares the model's embedding and output head.
"""

from halimede.config.checkpoint import Checkpoint
from halimede.kernels.backend import Kernels
from halimede.kernels.layers import Norm, Rope
from halimede.kernels.linear import Rows
from halimede.kernels.ops import Ops
from halimede.models.decoder import Decoder, MtpNames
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
    def __init__(
        self, target: Llama, checkpoint: Checkpoint, weights: Weights, kernels: Kernels, parallel: ParallelState
    ) -> None:
        self.config_class = target.config_class  # type: ignore[misc]
        super().__init__(checkpoint, weights, kernels, parallel)
        self._target, self._loader = target, type(target)(checkpoint, weights, kernels, parallel)
        assert target.mtp_names
        self._names = target.mtp_names
        self.layers = range(self.config.num_hidden_layers, self.config.num_hidden_layers + 1)
        self.target_states = kernels.buffer(kernels.batch.max_tokens, self.config.hidden_size)  # filled for each step

    def load(self) -> None:
        target, names, width = self._target, self._names, self.config.hidden_size
        self.embedding, self.head = (
            target.embedding if target.parallel.first else self._loader.load_embedding(),
            target.head,
        )
        self._embedding_norm, self._hidden_norm = (
            self.load_norm(names.embedding_norm),
            self.load_norm(names.hidden_norm),
        )
        projection = self._loader.read_column_parallel([(names.projection, width, range(width))], False, 2 * width)
        self._projection, self.ropes = self.matrices.load(projection), self.load_ropes()
        self.blocks = [self.load_block(names.block, self.layers.start)]
        self.final_norm = self.load_norm(names.final_norm)
        self.weights.release()

    def check_all_read(self) -> None:
        block = self._names.block
        copies = block + "embed_tokens.", block + "shared_head.head."  # of the model's own
        self.weights.refuse_unread(
            lambda name: name.startswith(block) and not name.startswith(copies) and not is_derived(name)
        )

    def load_rope(self) -> Rope:
        return self._loader.make_rope(self._loader.rope_settings)

    def load_block(self, prefix: str, index: int) -> Block:
        return self._loader.load_block(prefix, index)

    def load_norm(self, name: str) -> Norm:
        return self._loader.load_norm(name)

    def embed(self, ops: Ops[Rows]) -> Rows:
        token, _ = ops.reduce_add_norm(self.embed_tokens(ops), None, self._embedding_norm)
        hidden, _ = ops.add_norm(ops.wrap(self.target_states), None, self._hidden_norm)
        return ops.linear(ops.concat(token, hidden), self._projection)
