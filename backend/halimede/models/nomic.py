"""nomic-bert: BERT with RoPE in place of learned positions, a gated MLP, and no biases."""

from typing import Any

from pydantic import AliasChoices, Field, PositiveFloat, PositiveInt

from halimede.kernels.layers import Rope
from halimede.models.bert import Bert, BertConfig
from halimede.models.layers import FeedForward, Mixer, SelfAttention
from halimede.models.sharding import scaled

_VARIANTS = (
    *("moe_every_n_layers", "prenorm", "causal", "use_rms_norm", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"),
    *("rotary_scaling_factor", "rotary_emb_interleaved", "rotary_emb_scale_base", "parallel_block"),
)


class NomicBertConfig(BertConfig):
    """Its own code has GPT-2's names for the keys."""

    hidden_size: PositiveInt = Field(768, validation_alias=AliasChoices("hidden_size", "n_embd"))
    intermediate_size: PositiveInt = Field(3072, validation_alias=AliasChoices("intermediate_size", "n_inner"))
    num_hidden_layers: int = Field(12, gt=0, le=4096, validation_alias=AliasChoices("num_hidden_layers", "n_layer"))
    num_attention_heads: PositiveInt = Field(12, validation_alias=AliasChoices("num_attention_heads", "n_head"))
    layer_norm_eps: PositiveFloat = Field(1e-12, validation_alias=AliasChoices("layer_norm_eps", "layer_norm_epsilon"))
    rope_theta: PositiveFloat = Field(1000.0, validation_alias=AliasChoices("rope_theta", "rotary_emb_base"))
    max_position_embeddings: PositiveInt = 2048
    hidden_act: str = "silu"


class NomicBert(Bert):
    config_class = NomicBertConfig
    ships_code = True
    norm_names = "emb_ln", "norm1", "norm2"
    layers_name = "encoder.layers"
    table_names = ("token_type",)

    @classmethod
    def follows(cls, config: dict[str, Any]) -> bool:
        usual = config.get("activation_function", "swiglu") == "swiglu" and config.get("rotary_emb_fraction", 1) == 1
        return usual and not any(map(config.get, _VARIANTS))

    def load_ropes(self) -> list[Rope | None]:
        return [self.load_rope()]

    def load_mixer(self, block: str, index: int) -> Mixer:
        width, own = self.config.num_attention_heads * self.config.head_dim, self.head_columns(self.heads)
        parts = [(block + "attn.Wqkv", 3 * width, scaled(own, 1, part * width)) for part in range(3)]
        return SelfAttention(
            self.matrices.load(self.read_column_parallel(parts, False)),
            self.add_attention(self.describe_attention(block, index), block),
            self.load_row_parallel(block + "attn.out_proj", width, own, False),
        )

    def load_mlp(self, block: str, index: int) -> FeedForward:
        ups = [block + "mlp.fc12", block + "mlp.fc11"]
        return self.load_projections(ups, block + "mlp.fc2", self.config.intermediate_size, biased=False)
