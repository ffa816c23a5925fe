"""GGUF's block types as `Quantized`, with their values unchanged. Each function takes bytes [outputs, blocks, size]."""

from collections.abc import Callable
from functools import partial

import gguf
import torch
from torch import Tensor

from halimede.kernels.weights.formats import TABLES, Quantized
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


def _q2_k(blocks: Tensor) -> Quantized:
    codes, both = _fields(blocks[..., 16:80], 32, 2), blocks[..., :16].flatten(1)
    multipliers, min_multipliers = (values.view(torch.int8) for values in (both & 15, both >> 4))
    return Quantized(2, codes, _half(blocks, 80), codes.shape[1], None, _half(blocks, 82), multipliers, min_multipliers)


def _q3_k(blocks: Tensor) -> Quantized:
    codes = _fields(blocks[..., 32:96], 32, 2) | _fields(blocks[..., :32], 32, 1) << 2
    multipliers = _fields(blocks[..., 96:104], 8, 4) | _fields(blocks[..., 104:108], 4, 2) << 4
    return Quantized(3, codes, _half(blocks, 108), codes.shape[1], multipliers=multipliers.view(torch.int8) - 32)


def _iq4_nl(blocks: Tensor) -> Quantized:
    codes = _fields(blocks[..., 2:], 16, 4)
    return Quantized(4, codes, _half(blocks, 0), codes.shape[1], table="IQ4")


def _iq4_xs(blocks: Tensor) -> Quantized:
    codes = _fields(blocks[..., 8:], 16, 4)
    multipliers = (_fields(blocks[..., 4:8], 1, 4) | _fields(blocks[..., 2:4], 1, 2) << 4).view(torch.int8) - 32
    return Quantized(4, codes, _half(blocks, 0), codes.shape[1], multipliers=multipliers, table="IQ4")


def _values(blocks: Tensor, kind: str, scale_at: int) -> Tensor:
    """As the library decodes them, under a scale of 1."""
    unit = blocks.clone()
    unit[..., scale_at], unit[..., scale_at + 1] = 0, 0x3C
    return torch.from_numpy(gguf.quants.dequantize(unit.flatten(1).numpy(), gguf.GGMLQuantizationType[kind]))


def _ternary(blocks: Tensor, kind: str) -> Quantized:
    at = blocks.shape[2] - 2
    codes = (_values(blocks, kind, at) + 1).to(torch.uint8)
    return Quantized(2, codes, _half(blocks, at), codes.shape[1], torch.ones(blocks.shape[:2], dtype=torch.uint8))


def _from_grid(values: Tensor, scales: Tensor, steps: Tensor, table: str, unit: float) -> Quantized:
    """For the types that take several weights at once from a grid. Each weight gets a code of its own.

    A run's `values` are entries of the table, times `unit`, times twice its step plus one.
    """
    multipliers, entries = 2 * steps.flatten(1).to(torch.int8) + 1, torch.tensor(TABLES[table]).float()
    whole = (values.unflatten(1, (multipliers.shape[1], -1)) / (multipliers[..., None] * unit)).flatten(1)
    codes, bits = torch.searchsorted(entries, whole.round()).to(torch.uint8), len(entries).bit_length() - 1
    return Quantized(bits, codes, scales.float() * unit, codes.shape[1], multipliers=multipliers, table=table)


def _grid(blocks: Tensor, kind: str, table: str, unit: float, steps: Callable[[Tensor], Tensor]) -> Quantized:
    return _from_grid(_values(blocks, kind, 0), _half(blocks, 0), steps(blocks), table, unit)


def _iq1_m(blocks: Tensor) -> Quantized:
    """Each of its last four words has four steps of three bits, and a quarter of the scale."""
    words, unit = blocks[..., 48:].contiguous().view(torch.int16).int(), blocks.clone()
    scales = ((words >> 12 & 15) << torch.arange(0, 16, 4)).sum(dim=2).to(torch.int16).view(torch.float16)
    unit[..., 49::2] = unit[..., 49::2] & 15 | torch.tensor([0, 0, 0xC0, 0x30], dtype=torch.uint8)
    values = torch.from_numpy(gguf.quants.dequantize(unit.flatten(1).numpy(), gguf.GGMLQuantizationType.IQ1_M))
    return _from_grid(values, scales, words[..., None] >> torch.arange(0, 12, 3) & 7, "IQ1", 1 / 8)


def _nvfp4(blocks: Tensor) -> Quantized:
    """Its scales have no sign, and the code that E4M3 has for NaN stands for 0."""
    codes, factors = _fields(blocks[..., 4:], 8, 4), blocks[..., :4].flatten(1)
    multipliers = (factors.masked_fill(factors == 127, 0) & 127).view(torch.int8)
    return Quantized(4, codes, torch.ones(len(codes), 1), codes.shape[1], multipliers=multipliers, floats=True)


TYPES: dict[str, Callable[[Tensor], Quantized]] = {
    "Q4_0": partial(_legacy, bits=4, has_min=False),
    "Q4_1": partial(_legacy, bits=4, has_min=True),
    "Q5_0": partial(_legacy, bits=5, has_min=False),
    "Q5_1": partial(_legacy, bits=5, has_min=True),
    "Q8_0": _q8_0,
    "Q4_K": partial(_k_with_mins, bits=4),
    "Q5_K": partial(_k_with_mins, bits=5),
    "Q6_K": _q6_k,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "MXFP4": _mxfp4,
    "NVFP4": _nvfp4,
    "TQ1_0": partial(_ternary, kind="TQ1_0"),
    "TQ2_0": partial(_ternary, kind="TQ2_0"),
    "IQ4_NL": _iq4_nl,
    "IQ4_XS": _iq4_xs,
    "IQ3_S": partial(_grid, kind="IQ3_S", table="IQ3_S", unit=1, steps=lambda b: _fields(b[..., 106:], 1, 4)),
    "IQ3_XXS": partial(_grid, kind="IQ3_XXS", table="IQ3_XXS", unit=1 / 4, steps=lambda b: b[..., 69::4] >> 4),
    "IQ2_S": partial(_grid, kind="IQ2_S", table="IQ2", unit=1 / 8, steps=lambda b: _fields(b[..., 74:], 1, 4)),
    "IQ2_XS": partial(_grid, kind="IQ2_XS", table="IQ2", unit=1 / 8, steps=lambda b: _fields(b[..., 66:], 1, 4)),
    "IQ2_XXS": partial(_grid, kind="IQ2_XXS", table="IQ2", unit=1 / 8, steps=lambda b: b[..., 9::8] >> 4),
    "IQ1_S": partial(_grid, kind="IQ1_S", table="IQ1", unit=1 / 8, steps=lambda b: b[..., 35::2] >> 4 & 7),
    "IQ1_M": _iq1_m,
}
