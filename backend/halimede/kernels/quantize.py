"""The int8 weight format, the same on every back end."""

import torch
import torch.nn.functional as F

from halimede.kernels.interface import GROUP


def quantize(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """int8 values [outputs, groups, GROUP], padded with zeros, and their bfloat16 scales [outputs, groups]."""
    groups = F.pad(weight.float(), (0, -weight.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
    # Rounding to bfloat16 loses at most 1/256, so this margin keeps the largest value within 127.
    scales = (groups.abs().amax(dim=-1) * ((1 + 2**-8) / 127)).clamp(min=1e-30).bfloat16()
    return (groups / scales[..., None]).round_().to(torch.int8), scales


def dequantize(values: torch.Tensor, scales: torch.Tensor, inputs: int, dtype: torch.dtype) -> torch.Tensor:
    return (values * scales[..., None].float()).flatten(-2)[..., :inputs].to(dtype)
