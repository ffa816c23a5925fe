"""The encoder's shape, and how images are prepared for it. Defaults are transformers'."""

from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from halimede.config.vision import Preprocessing, Tower

MOST_TOKENS = 1120  # of an image


class Gemma4Vision(Tower):
    hidden_size: PositiveInt = 768
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: PositiveInt = 16
    num_attention_heads: PositiveInt = 12
    head_dim: PositiveInt = Field(64, multiple_of=4)
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    rms_norm_eps: PositiveFloat = 1e-6
    rope_theta: PositiveFloat = 100.0
    pooling_kernel_size: PositiveInt = 3
    patch_size: PositiveInt = 16
    position_embedding_size: PositiveInt = 10240
    use_clipped_linears: Literal[False] = False
    standardize: bool = False


class Gemma4Preprocessing(Preprocessing):
    do_resize: Literal[True] = True
    do_normalize: bool = False
    max_soft_tokens: Literal[70, 140, 280, 560, 1120] = 280
