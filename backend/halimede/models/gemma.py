"""Gemma 3: five layers with a window to each that sees everything, a RoPE for each kind, and norms on all sides."""

from typing import Any, ClassVar

from pydantic import Field, PositiveFloat, PositiveInt

from halimede.config.checkpoint import rope_settings
from halimede.kernels.layers import Attention, Rope
from halimede.models.bidirectional import Bidirectional
from halimede.models.config import ModelConfig, WindowConfig
from halimede.models.layers import Block, SandwichBlock
from halimede.models.llama import Llama


class Gemma3Config(WindowConfig):
    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt = 4
    head_dim: PositiveInt = 256
    max_position_embeddings: PositiveInt = 131072
    hidden_act: str = Field("gelu_pytorch_tanh", validation_alias="hidden_activation")
    query_pre_attn_scalar: PositiveFloat = 256
    sliding_window: int | None = 4096
    sliding_window_pattern: PositiveInt = 6
    final_logit_softcapping: PositiveFloat | None = None
    rope_theta: PositiveFloat = 1e6
    rope_local_base_freq: PositiveFloat = 1e4
    tie_word_embeddings: bool = True

    def slides(self, layer: int) -> bool:
        return super().slides(layer) if self.layer_types else (layer + 1) % self.sliding_window_pattern > 0


class Gemma3(Llama):
    config_class: ClassVar[type[ModelConfig]] = Gemma3Config
    config: Gemma3Config
    norm_offset = 1.0

    @classmethod
    def follows(cls, config: dict[str, Any]) -> bool:
        return not config.get("attn_logit_softcapping") and cls.causal != bool(
            config.get("use_bidirectional_attention")
        )

    def load(self) -> None:
        self.embedding_scale, self.logit_cap = self.config.hidden_size**0.5, self.config.final_logit_softcapping
        super().load()

    def load_block(self, prefix: str, index: int) -> Block:
        return SandwichBlock(
            self.load_norm(prefix + "input_layernorm"),
            self.load_mixer(prefix, index),
            self.load_norm(prefix + "pre_feedforward_layernorm"),
            self.load_mlp(prefix, index),
            after_attention=self.load_norm(prefix + "post_attention_layernorm"),
            after_mlp=self.load_norm(prefix + "post_feedforward_layernorm"),
            rope=int(self.config.slides(index)),
        )

    def describe_attention(self, prefix: str, index: int) -> Attention:
        core = self.with_head_norms(super().describe_attention(prefix, index), prefix)
        core.scale, core.ahead = self.config.query_pre_attn_scalar**-0.5, self.ahead
        return core

    def load_ropes(self) -> list[Rope | None]:
        """Newer files have settings for each kind of layer. In older ones, the scaling is for those with no window."""
        far, near = self.rope_settings, {"rope_theta": self.config.rope_local_base_freq}
        if "full_attention" in far:
            far |= rope_settings({"rope_parameters": far["full_attention"]})
        near |= rope_settings({"rope_parameters": far.get("sliding_attention")})
        return [self.make_rope(far), self.make_rope(near)]


class BidirectionalGemma3Config(Gemma3Config):
    def window(self, layer: int) -> int | None:
        """`sliding_window` spans both directions."""
        whole = super().window(layer)
        return whole and whole // 2 + 1


class BidirectionalGemma3(Bidirectional, Gemma3):
    config_class = BidirectionalGemma3Config
