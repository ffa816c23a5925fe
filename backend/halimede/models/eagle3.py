"""EAGLE-3 (Li et al., 2025): a layer that guesses from three of the target's hidden states and the next token."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import reduce

from halimede.config.heads import KEY, HeadSettings
from halimede.kernels.backend import Body
from halimede.kernels.layers import Norm
from halimede.kernels.linear import Rows
from halimede.kernels.ops import Ops
from halimede.models.decoder import Decoder
from halimede.models.draft_head import DraftHead
from halimede.models.layers import Block, Hidden, SelfAttention
from halimede.models.llama import Llama


@dataclass
class _FirstBlock(Block):
    """Its attention reads the embedding beside the state, and the residual is the state alone."""

    state_norm: Norm
    norm_before_residual: bool

    def __post_init__(self) -> None:
        """No norm feeds a matrix alone."""

    def attend(self, ops: Ops[Rows], hidden: Hidden[Rows], angles: Rows | None) -> tuple[Rows, Rows]:
        assert hidden.residual is not None
        token, _ = ops.add_norm(hidden.branch, None, self.attention_norm)
        state, _ = ops.add_norm(hidden.residual, None, self.state_norm)
        x = self.attention(ops, ops.concat(token, state), angles)
        return x, state if self.norm_before_residual else ops.scale(hidden.residual, 1)  # a copy, to be overwritten


class Eagle3(DraftHead):
    def __init__(self, target: Decoder, loader: Llama) -> None:
        super().__init__(target, loader)
        self.settings = HeadSettings(**self.checkpoint.config[KEY])

    def load(self) -> None:
        s, load_norm = self.settings, self.loader.load_norm
        inputs = len(s.taps) * s.target_hidden_size
        self._input_norm = load_norm("input_norm", inputs) if s.norm_before_fc else None
        self._tap_norms = [load_norm(f"fc_norm.{tap}", s.target_hidden_size) for tap in range(len(s.taps) * s.fc_norm)]
        self._fc, self.ropes = self.load_fc(inputs), self.load_ropes()
        self.blocks = [self._load_first_block(), *(self.load_block(f"layers.{n}.", n) for n in self.layers[1:])]
        self.final_norm = load_norm("norm")
        self.load_tables()
        self.weights.release()

    def combine(self, ops: Ops[Rows], taps: list[Rows]) -> Rows:
        if self._tap_norms:
            taps = [ops.add_norm(tap, None, norm)[0] for tap, norm in zip(taps, self._tap_norms, strict=True)]
        joined = reduce(ops.concat, taps)
        return ops.linear(ops.add_norm(joined, None, self._input_norm)[0] if self._input_norm else joined, self._fc)

    def fed_back(self, ops: Ops[Rows], outputs: list[Rows]) -> Rows:
        return ops.add_norm(outputs[0], None, self.final_norm)[0] if self.settings.norm_output else outputs[0]

    def forward(self, ops: Ops[Rows], x: Rows, wanted: Collection[int] = (), defer: bool = False) -> Body[Rows]:
        hidden, angles = Hidden(x, ops.wrap(self.target_states)), ops.rotary(self.ropes[0]) if self.ropes[0] else None
        for block in self.blocks:
            hidden = block.finish(ops, *block.attend(ops, hidden, angles))
        state = hidden.total(ops)
        return Body([state] if wanted else [], lambda picked: self.logits(picked, Hidden(picked.pick(state))))

    def _load_first_block(self) -> Block:
        prefix, loader = "midlayer." if "midlayer.hidden_norm.weight" in self.weights else "layers.0.", self.loader
        s, own = self.config, prefix + "self_attn."
        attention = SelfAttention(
            self.matrices.load(loader.read_column_parallel(loader.qkv_parts(own), s.attention_bias, 2 * s.hidden_size)),
            loader.add_attention(loader.describe_attention(own, 0), own),
            loader.load_row_parallel(
                own + "o_proj", s.num_attention_heads * s.head_dim, self.head_columns(self.heads), s.attention_bias
            ),
        )
        return _FirstBlock(
            self.load_norm(prefix + "input_layernorm"),
            attention,
            self.load_norm(prefix + "post_attention_layernorm"),
            loader.load_mlp(prefix, 0),
            self.load_norm(prefix + "hidden_norm"),
            self.settings.norm_before_residual,
        )
