"""InternLM3 is Llama with other names for its biases."""

from pydantic import Field

from halimede.models.config import ModelConfig
from halimede.models.llama import Llama


class InternLm3Config(ModelConfig):
    qkv_bias: bool = False
    mlp_bias: bool = Field(False, validation_alias="bias")  # and on attention's output


class InternLm3(Llama):
    config_class = InternLm3Config
    config: InternLm3Config
    ships_code = True

    def attention_biases(self, prefix: str) -> tuple[bool, bool]:
        return self.config.qkv_bias, self.config.mlp_bias
