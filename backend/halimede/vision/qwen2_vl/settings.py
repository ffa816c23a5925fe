"""The encoder's shape. Defaults are transformers'."""

from typing import Literal

from pydantic import Field, PositiveInt, model_validator

from halimede.vision.qwen.settings import QwenVision


class Qwen2Vision(QwenVision):
    hidden_size: PositiveInt = Field(1280, validation_alias="embed_dim")
    mlp_ratio: PositiveInt = 4
    depth: PositiveInt = 32
    patch_size: PositiveInt = 14
    hidden_act: Literal["quick_gelu"] = "quick_gelu"

    @model_validator(mode="after")
    def _middle(self) -> "Qwen2Vision":
        self.intermediate_size = self.mlp_ratio * self.hidden_size
        return self
