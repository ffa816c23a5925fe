"""MiniCPM and FM9G are Llama with up to three scales: on the embeddings, on each branch, and on the logits."""

import math

from pydantic import PositiveFloat

from halimede.models.config import ModelConfig
from halimede.models.llama import Llama


class MiniCpmConfig(ModelConfig):
    scale_emb: PositiveFloat = 1.0
    scale_depth: PositiveFloat | None = None
    dim_model_base: PositiveFloat | None = None


class MiniCpm(Llama):
    config_class = MiniCpmConfig
    config: MiniCpmConfig
    ships_code = True
    scales_embeddings = True

    def load(self) -> None:
        s = self.config
        self.embedding_scale = s.scale_emb if self.scales_embeddings else 1.0
        self.branch_scale = s.scale_depth / math.sqrt(s.num_hidden_layers) if s.scale_depth else 1.0
        self.logit_scale = s.dim_model_base / s.hidden_size if s.dim_model_base else 1.0
        if "tie_word_embeddings" not in s.model_fields_set:
            s.tie_word_embeddings = self.head_name not in self.weights or self.embedding_name not in self.weights
        super().load()

    def attention_biases(self, prefix: str) -> tuple[bool, bool]:
        """Some of these models have biases that their config does not mention."""
        qkv = self.config.attention_bias or prefix + "q_proj.bias" in self.weights
        return qkv, prefix + "o_proj.bias" in self.weights


class Fm9g7b(MiniCpm):
    scales_embeddings = False  # as in InfiniLM, even if the config holds scale_emb
