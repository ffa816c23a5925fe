"""Phi-3 and Phi-4 are Llama with Q, K and V in one matrix, and the MLP's gate and values in another."""

from typing import Any

from pydantic import PositiveFloat, PositiveInt

from halimede.kernels.layers import Linear
from halimede.models.config import WindowConfig
from halimede.models.llama import Llama


class Phi3Config(WindowConfig):
    max_position_embeddings: PositiveInt = 4096
    rms_norm_eps: PositiveFloat = 1e-5


class Phi3(Llama):
    up_names = ("gate_up_proj",)
    config_class = Phi3Config
    ships_code = True

    def read_qkv(self, prefix: str, biased: bool) -> Linear:
        s = self.config
        q, kv = s.num_attention_heads * s.head_dim, s.num_key_value_heads * s.head_dim
        own = (0, self.head_columns(self.heads)), *((at, self.head_columns(self.kv_heads)) for at in (q, q + kv))
        parts = [(prefix + "qkv_proj", q + 2 * kv, range(at + part.start, at + part.stop)) for at, part in own]
        return self.read_column_parallel(parts, biased)

    @property
    def rope_settings(self) -> dict[str, Any]:
        settings = {"original_max_position_embeddings": 4096} | super().rope_settings
        return (
            settings | {"rope_type": "longrope"} if settings["rope_type"] in ("su", "yarn") else settings
        )  # old names
