"""The numbers of config.json that a decoder is built from, checked."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from halimede.kernels.layers import Activation, DeltaShape
from halimede.protocol.validation import validating

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
}

S = TypeVar("S", bound="ModelConfig")


class ModelConfig(BaseModel):
    """Defaults are those of transformers' LlamaConfig. A family with other keys or defaults subclasses this."""

    model_config = ConfigDict(allow_inf_nan=False)
    nullable: ClassVar[tuple[str, ...]] = ("sliding_window",)  # for the others, null stands for the default

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: Annotated[int, Field(gt=0, le=4096)]
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt = 0  # as many as query heads
    head_dim: PositiveInt = 0  # hidden_size / heads
    max_position_embeddings: PositiveInt = 2048
    hidden_act: str = "silu"
    rms_norm_eps: PositiveFloat = 1e-6
    rope_theta: PositiveFloat = 10000.0
    partial_rotary_factor: PositiveFloat = 1.0
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False

    @classmethod
    def read(cls: type[S], config: dict[str, Any]) -> S:
        given = {key: value for key, value in config.items() if value is not None or key in cls.nullable}
        with validating("config.json"):
            return cls.model_validate(given)

    @model_validator(mode="after")
    def _complete(self) -> "ModelConfig":
        self.num_key_value_heads = self.num_key_value_heads or self.num_attention_heads
        self.head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if self.hidden_act not in _ACTIVATIONS:
            known = ", ".join(_ACTIVATIONS)
            raise ValueError(f"hidden_act {self.hidden_act!r} is not one of {known}; try --model-impl transformers")
        return self

    @property
    def activation(self) -> Activation:
        return _ACTIVATIONS[self.hidden_act]

    def window(self, layer: int) -> int | None:
        """How many tokens a layer's attention sees, if not all."""
        return None

    def kv_shape(self, layer: int) -> tuple[int, int]:
        """A layer's KV heads, and their size."""
        return self.num_key_value_heads, self.head_dim

    @property
    def hidden_width(self) -> int:
        """Of what one layer hands to the next."""
        return self.hidden_size

    @property
    def window_blocks(self) -> int:
        """If layers have both a window and keys that they keep: a page of the first, in blocks of the second."""
        return 0

    @property
    def stage_starts(self) -> list[int]:
        """The layers that need nothing from the one before but the hidden state."""
        return list(range(self.num_hidden_layers))

    def recurrent(self, layer: int) -> bool:
        """Whether a layer has a state of `delta_shape` in place of attention."""
        return False

    @property
    def delta_shape(self) -> DeltaShape:
        """Only a family with `recurrent` layers has one."""
        raise NotImplementedError

    @property
    def most_ranks(self) -> int:
        """Of tensor parallelism: each rank needs a head of every layer."""
        return self.num_attention_heads

    @property
    def mlp_width(self) -> int:
        """The MLP columns that one token passes through."""
        return self.intermediate_size

    @property
    def layer_cost(self) -> int:
        """The weights that one token meets in a layer."""
        heads = 2 * (self.num_attention_heads + self.num_key_value_heads)
        return self.hidden_size * (heads * self.head_dim + 3 * self.mlp_width)


class WindowConfig(ModelConfig):
    """For families whose attention may see only the latest tokens: in every layer, or in those of `layer_types`."""

    sliding_window: int | None = None
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] = ()

    @model_validator(mode="after")
    def _check_windows(self) -> "WindowConfig":
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have num_hidden_layers entries")
        if any(size is not None and size < 1 for size in map(self.window, range(self.num_hidden_layers))):
            raise ValueError("sliding_window must be positive or null")
        return self

    def slides(self, layer: int) -> bool:
        return not self.layer_types or self.layer_types[layer] == "sliding_attention"

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.slides(layer) else None
