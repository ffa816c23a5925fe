"""GGUF's block types as `Quantized`, with their values unchanged. Each function takes bytes [outputs, blocks, size]."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from halimede.kernels.weights.formats import Quantized
from halimede.models.weights.scaled import powers_of_two


def _half(blocks: Tensor, at: int) -> Tensor:
    return blocks[..., at : at + 2].contiguous().view(torch.float16)[..., 0]


def _fields(data: Tensor, run: int, bits: int) -> Tensor:
    """Each run of bytes gives its lowest `bits` first, then the next, and so on."""
    runs = data.unflatten(2, (-1, run))
    return torch.stack([runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], dim=3).flatten(1)


def _legacy(blocks: Tensor, bits: int, has_min: bool) -> Quantized:
    """Q4_0, Q4_1, Q5_0 and Q5_1."""
    codes = _fields(blocks[..., -16:], 16, 4)
    if bits == 5:
        codes |= _fields(blocks[..., -20:-16], 1, 1) << 4
    return Quantized(bits, codes, _half(blocks, 0), codes.shape[1], mins=-_half(blocks, 2) if has_min else None)


def _q8_0(blocks: Tensor) -> Quantized:
    codes = (blocks[..., 2:] ^ 128).flatten(1)
    return Quantized(8, codes, _half(blocks, 0), codes.shape[1])


def _k_with_mins(blocks: Tensor, bits: int) -> Quantized:
    """Q4_K and Q5_K. Twelve bytes hold eight scales and eight mins of six bits."""
    codes = _fields(blocks[..., -128:], 32, 4)
    if bits == 5:
        codes |= _fields(blocks[..., 16:48], 32, 1) << 4
    scales, mins, shared = blocks[..., 4:16].split(4, dim=2)
    multipliers, min_multipliers = (
        torch.cat([own & 63, low | own >> 6 << 4], dim=2).flatten(1).view(torch.int8)
        for own, low in ((scales, shared & 15), (mins, shared >> 4))
    )
    return Quantized(
        bits, codes, _half(blocks, 0), codes.shape[1], None, _half(blocks, 2), multipliers, min_multipliers
    )


def _q6_k(blocks: Tensor) -> Quantized:
    codes = _fields(blocks[..., :128], 64, 4) | _fields(blocks[..., 128:192], 32, 2) << 4
    multipliers = blocks[..., 192:208].flatten(1).view(torch.int8)
    return Quantized(6, codes, _half(blocks, 208), codes.shape[1], multipliers=multipliers)


def _mxfp4(blocks: Tensor) -> Quantized:
    codes = _fields(blocks[..., 1:], 16, 4)
    return Quantized(4, codes, powers_of_two(blocks[..., 0]), codes.shape[1], floats=True)


TYPES: dict[str, Callable[[Tensor], Quantized]] = {
    "Q4_0": partial(_legacy, bits=4, has_min=False),
    "Q4_1": partial(_legacy, bits=4, has_min=True),
    "Q5_0": partial(_legacy, bits=5, has_min=False),
    "Q5_1": partial(_legacy, bits=5, has_min=True),
    "Q8_0": _q8_0,
    "Q4_K": partial(_k_with_mins, bits=4),
    "Q5_K": partial(_k_with_mins, bits=5),
    "Q6_K": _q6_k,
    "MXFP4": _mxfp4,
}
