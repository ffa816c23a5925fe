"""A multi-token prediction head, as a draft model. From a position's hidden state and the token that follows it, one
more layer predicts the token after that. It shares the model's embedding and output head.
"""

from halimede.kernels.linear import Rows
from halimede.kernels.ops import Ops
from halimede.models.decoder import Decoder, MtpNames
from halimede.models.draft_head import DraftHead
from halimede.models.llama import Llama
from halimede.models.weights.idle import is_derived


def layer_after_the_last(model: Decoder) -> MtpNames | None:
    """DeepSeek's way to store a head."""
    block = f"{model.layer_prefix}.{model.config.num_hidden_layers}."
    names = MtpNames(*(block + name for name in ("", "enorm", "hnorm", "eh_proj", "shared_head.norm")))
    return names if names.projection + ".weight" in model.weights else None


class MtpHead(DraftHead):
    def __init__(self, target: Decoder, loader: Llama) -> None:
        super().__init__(target, loader)
        assert target.mtp_names
        self._names = target.mtp_names
        self.layers = range(self.config.num_hidden_layers, self.config.num_hidden_layers + 1)

    def load(self) -> None:
        names, width = self._names, self.config.hidden_size
        self.embedding, self.head = self.borrow_embedding(), self.target.head
        self._embedding_norm, self._hidden_norm = (
            self.load_norm(names.embedding_norm),
            self.load_norm(names.hidden_norm),
        )
        projection = self.loader.read_column_parallel([(names.projection, width, range(width))], False, 2 * width)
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

    def combine(self, ops: Ops[Rows], taps: list[Rows]) -> Rows:
        return ops.add_norm(taps[0], None, self.target.final_norm)[0]

    def fed_back(self, ops: Ops[Rows], outputs: list[Rows]) -> Rows:
        return ops.add_norm(outputs[0], None, self.final_norm)[0]

    def embed(self, ops: Ops[Rows]) -> Rows:
        token, _ = ops.reduce_add_norm(self.embed_tokens(ops), None, self._embedding_norm)
        hidden, _ = ops.add_norm(ops.wrap(self.target_states), None, self._hidden_norm)
        return ops.linear(ops.concat(token, hidden), self._projection)
