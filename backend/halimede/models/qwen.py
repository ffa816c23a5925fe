"""Qwen2 is Llama with a bias on Q, K and V. Qwen3 normalises each head's Q and K instead; Qwen3-MoE adds experts."""

from typing import ClassVar

from pydantic import PositiveInt

from halimede.kernels.layers import Attention
from halimede.models.config import ModelConfig, WindowConfig
from halimede.models.layers import FeedForward
from halimede.models.llama import Llama
from halimede.models.moe import MoEConfig, load_moe


class QwenConfig(WindowConfig):
    use_sliding_window: bool = False
    sliding_window: int | None = 4096  # checkpoints that use none often hold 0
    max_window_layers: int = 28  # despite the name, the layers before this one have no window

    def slides(self, layer: int) -> bool:
        return self.use_sliding_window and (
            super().slides(layer) if self.layer_types else layer >= self.max_window_layers
        )


class Qwen2(Llama):
    config_class = QwenConfig

    def attention_biases(self, prefix: str) -> tuple[bool, bool]:
        return True, False


class Qwen3Config(QwenConfig):
    head_dim: PositiveInt = 128


class Qwen3(Llama):
    config_class: ClassVar[type[ModelConfig]] = Qwen3Config

    def describe_attention(self, prefix: str, index: int) -> Attention:
        return self.with_head_norms(super().describe_attention(prefix, index), prefix)


class Qwen3MoeConfig(MoEConfig, QwenConfig):
    num_key_value_heads: PositiveInt = 4
    num_experts_per_tok: PositiveInt = 8
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: tuple[int, ...] = ()

    def slides(self, layer: int) -> bool:
        return self.use_sliding_window


class Qwen3Moe(Qwen3):
    config_class = Qwen3MoeConfig
    config: Qwen3MoeConfig

    def load_mlp(self, block: str, index: int) -> FeedForward:
        if index in self.config.mlp_only_layers or (index + 1) % self.config.decoder_sparse_step:
            return super().load_mlp(block, index)
        return load_moe(self, self.config, block + "mlp.")
