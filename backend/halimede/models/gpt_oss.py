"""gpt-oss: every other layer has a window, each softmax has a sink, and experts have biases and a clamped SwiGLU."""

from typing import Any

import torch
from pydantic import Field, PositiveFloat, PositiveInt

from halimede.kernels.layers import Attention, Linear
from halimede.kernels.moe import Experts
from halimede.kernels.weights.formats import LazyWeight
from halimede.models.config import WindowConfig
from halimede.models.layers import MoE
from halimede.models.llama import Llama
from halimede.models.moe import MoEConfig
from halimede.models.sharding import expert_shares


class GptOssConfig(MoEConfig, WindowConfig):
    num_key_value_heads: PositiveInt = 8
    head_dim: PositiveInt = 64
    rms_norm_eps: PositiveFloat = 1e-5
    rope_theta: PositiveFloat = 150000.0
    attention_bias: bool = True
    sliding_window: int | None = 128
    moe_intermediate_size: PositiveInt = Field(validation_alias="intermediate_size")
    num_experts_per_tok: PositiveInt = 4
    swiglu_limit: PositiveFloat = 7.0

    def slides(self, layer: int) -> bool:
        return super().slides(layer) if self.layer_types else layer % 2 == 0


class GptOss(Llama):
    config_class = GptOssConfig
    config: GptOssConfig

    @classmethod
    def follows(cls, config: dict[str, Any]) -> bool:
        return config.get("swiglu_alpha") in (None, 1.702)

    def describe_attention(self, prefix: str, index: int) -> Attention:
        core, heads = super().describe_attention(prefix, index), self.config.num_attention_heads
        core.sinks = self.kernels.constant(self.weights.read(prefix + "sinks", (heads,), self.heads))
        return core

    def load_mlp(self, block: str, index: int) -> MoE:
        """Experts are stacked, and as floats they are [inputs, outputs]. Gates and values alternate."""
        s, weights, prefix = self.config, self.weights, block + "mlp.experts."
        count, size, hidden = s.num_experts, s.moe_intermediate_size, s.hidden_size
        down = prefix + "down_proj", (count, hidden, size)
        own, part = expert_shares(self.parallel, count, size, weights.cut_unit(*down, 0, transposed=True))
        up_biases = weights.read(prefix + "gate_up_proj_bias", (count, 2 * size), range(count), _doubled(part))
        adds_bias = self.parallel.whole_experts or self.parallel.tp_rank == 0
        down_biases = weights.read(prefix + "down_proj_bias", (count, hidden)) * adds_bias
        ups = [
            Linear(self._read_up(prefix, part, e), up_biases[e, _unzipped(part)], "swiglu_oai", True, 1, s.swiglu_limit)
            for e in own
        ]
        downs = [Linear(weights.matrix(*down, None, part, e, transposed=True), down_biases[e]) for e in own]
        router = self.matrices.load(self.read_column_parallel([(block + "mlp.router", count, range(count))], True))
        up, down_matrix = self.matrices.load_experts(ups), self.matrices.load_experts(downs)
        others = count - len(own)
        return MoE(router, Experts(up, down_matrix, s.num_experts_per_tok, True, first=own.start, elsewhere=others))

    def _read_up(self, prefix: str, part: range, expert: int) -> LazyWeight:
        s, size = self.config, self.config.moe_intermediate_size
        up = prefix + "gate_up_proj", (s.num_experts, 2 * size, s.hidden_size)
        return self.weights.matrix(*up, _doubled(part), None, expert, transposed=True).reordered(_unzipped(part))


def _doubled(part: range) -> range:
    return range(2 * part.start, 2 * part.stop)


def _unzipped(part: range) -> torch.Tensor:
    return torch.arange(2 * len(part)).view(-1, 2).T.flatten()
