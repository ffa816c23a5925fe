"""Weights that are never read, for checking a model from config.json or a GGUF header alone."""

import torch

from halimede.config.checkpoint import Checkpoint
from halimede.config.quantization import Quantization, stored_quantization
from halimede.models.weights.base import Weights
from halimede.models.weights.dummy import RandomWeights, named_dtype
from halimede.models.weights.files import slices
from halimede.models.weights.gguf import GgufWeights


class _FromConfig(RandomWeights):
    hollow = True

    def read(self, name: str, shape: tuple[int, ...], *parts: range) -> torch.Tensor:
        return torch.ones(()).expand(shape)[slices(parts)]


class _FromHeader(GgufWeights):
    hollow = True

    def read(self, name: str, shape: tuple[int, ...], *parts: range) -> torch.Tensor:
        self.expect(name, shape)
        return torch.ones(()).expand(shape)[slices(parts)]

    def read_integers(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        self.expect(name, shape)
        return Weights.read_integers(self, name, shape)


def hollow_weights(checkpoint: Checkpoint) -> Weights:
    if stored_quantization(checkpoint) == Quantization("gguf"):
        return _FromHeader(checkpoint)
    return _FromConfig(checkpoint.path, named_dtype(checkpoint))
