"""A decoder into whose hidden state an encoder's features are added."""

import re
from abc import abstractmethod
from dataclasses import dataclass

import torch

from halimede.config.checkpoint import Checkpoint
from halimede.kernels.backend import Kernels
from halimede.kernels.linear import Rows
from halimede.kernels.ops import Ops
from halimede.models.decoder import Decoder
from halimede.models.layers import FeedForward
from halimede.models.vision.encoder import Encoder
from halimede.models.vision.features import FeatureCache
from halimede.models.weights.base import Weights
from halimede.models.weights.idle import TOWER, is_derived
from halimede.parallel.state import ParallelState
from halimede.protocol.step import StepPlan

_SPARE_BYTES = 128 << 20  # of features, kept for later prompts with the same image


class VisionDecoder(Decoder):
    """Each level of features has a fixed buffer, which is zero except in an image's rows. So every step runs the same
    recording, with one addition a level. It comes before a sum over ranks, so only one rank need hold an image.

    Level 0 takes the place of the embeddings, and level n is added to the output of layer n - 1.
    """

    levels = 1

    def __init__(self, checkpoint: Checkpoint, weights: Weights, kernels: Kernels, parallel: ParallelState) -> None:
        super().__init__(checkpoint, weights, kernels, parallel)
        if (tied := checkpoint.config.get("tie_word_embeddings")) is not None:  # files may say either in either place
            self.config.tie_word_embeddings = tied or (
                self.config.tie_word_embeddings and self.head_name not in weights
            )
        self._text_only = checkpoint.text_only
        self._written = self._marked = 0  # the buffers, and `ahead`, are zero from this row on

    @abstractmethod
    def load_encoder(self) -> Encoder: ...

    def load(self) -> None:
        self._buffers = self.kernels.buffer(self.levels, self.kernels.batch.max_tokens, self.config.hidden_size)
        self.ahead = self.kernels.integers() if self.whole_image_tokens(self.checkpoint) else None
        super().load()
        for level, block in enumerate(self.blocks, self.layers.start + 1):
            if level < self.levels:
                block.mlp = _WithFeatures(block.mlp, self._buffers[level])
                self.can_defer = block is not self.blocks[-1]  # its buffer has a row for every token
        if not self._text_only and (self.parallel.first or self.layers.start + 1 < self.levels):
            encoder = self.load_encoder()
            self.weights.refuse_unread(_shapes_features)
            self.features = FeatureCache(encoder, self.kernels.device)
            self.image_tokens = max(_SPARE_BYTES // self._buffers[:, 0].nbytes, 1)
            self.weights.release()

    def embed_tokens(self, ops: Ops[Rows]) -> Rows:
        return ops.add(super().embed_tokens(ops), ops.wrap(self._buffers[0]))

    def begin_step(self, plan: StepPlan) -> None:
        batch, media = self.kernels.batch, plan.media
        if self.rope_axes > 1:
            given = torch.from_numpy(media["positions"]) if media else batch.positions[None]
            batch.rope_positions[:, : given.shape[1]].copy_(given, non_blocking=True)
        if self.ahead is not None:
            self._mark_images(plan, self.ahead)
        if self.features is None:
            return
        if self._written:
            self._buffers[:, : self._written], self._written = 0, 0
        for image in media["images"] if media else ():
            features = self.features.get(image["digest"])
            for _, row, first, count in image["places"]:
                self.blank(batch.token_ids[row : row + count])
                if features is not None:
                    self._buffers[:, row : row + count] = features[:, first : first + count]
                    self._written = max(self._written, row + count)

    def _mark_images(self, plan: StepPlan, ahead: torch.Tensor) -> None:
        if self._marked:
            ahead[: self._marked], self._marked = 0, 0
        for image in plan.media["images"] if plan.media else ():
            for _, row, _, count in image["places"]:
                ahead[row : row + count] = torch.arange(count - 1, -1, -1, device=ahead.device)
                self._marked = max(self._marked, row + count)

    def blank(self, token_ids: torch.Tensor) -> None:
        """Gives an image's tokens an id that is embedded as zeros."""
        token_ids.fill_(self.config.vocab_size)


@dataclass
class _WithFeatures:
    mlp: FeedForward
    features: torch.Tensor

    def __call__(self, ops: Ops[Rows], x: Rows) -> Rows:
        return ops.add(self.mlp(ops, x), ops.wrap(self.features))


def _shapes_features(name: str) -> bool:
    """SigLIP's head pools a whole image, which no language model asks for. An encoder of sound is not loaded."""
    unused = re.search(r"vision_(model|tower)\.head\.|audio", name)
    return bool(TOWER.match(name)) and not is_derived(name) and not unused
