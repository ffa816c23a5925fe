"""SigLIP: a vision transformer for squares of one size, with a learned position for each patch."""

from abc import abstractmethod

from torch import Tensor

from halimede.config.vision import SiglipVision
from halimede.models.vision.encoder import Encoder, EncoderBlock


class Siglip(Encoder):
    def load_tower(self, s: SiglipVision, root: str) -> None:
        width, side = s.hidden_size, s.image_size // s.patch_size
        self._embed = self.linear(root + "embeddings.patch_embedding", shape=(width, 3, s.patch_size, s.patch_size))
        positions = self.read(root + "embeddings.position_embedding.weight", side * side, width)
        self._positions = self.in_token_order(positions.view(side, side, width))
        self._blocks = [self._load_block(s, f"{root}encoder.layers.{index}.") for index in range(s.num_hidden_layers)]
        self._norm = self.norm(root + "post_layernorm", width, s.layer_norm_eps)

    @abstractmethod
    def project(self, x: Tensor) -> Tensor:
        """[tokens, the patches of each, width] to the text model's width."""

    def encode(self, patches: Tensor, rows: int, columns: int) -> list[Tensor]:
        x = self._embed(patches.flatten(1)) + self._positions
        for block in self._blocks:
            x = block(x)
        return [self.project(self._norm(x).unflatten(0, (-1, self.merge**2)))]

    def _load_block(self, s: SiglipVision, prefix: str) -> EncoderBlock:
        width = s.hidden_size
        return EncoderBlock(
            s.num_attention_heads,
            self.operands,
            self.norm(prefix + "layer_norm1", width, s.layer_norm_eps),
            self.linear(*(f"{prefix}self_attn.{part}_proj" for part in "qkv"), shape=(width, width)),
            self.linear(prefix + "self_attn.out_proj", shape=(width, width)),
            self.norm(prefix + "layer_norm2", width, s.layer_norm_eps),
            self.mlp(prefix + "mlp.fc1", prefix + "mlp.fc2", (width, s.intermediate_size, width)),
        )
