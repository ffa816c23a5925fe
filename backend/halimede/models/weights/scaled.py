"""Bytes and small floats with a grid of scales: FP8, compressed-tensors' int8, MXFP4 and NVFP4."""

import torch
import torch.nn.functional as F
from torch import Tensor

from halimede.kernels.weights.formats import GROUP, Quantized
from halimede.models.weights.base import Reader, around
from halimede.models.weights.files import FLOATS
from halimede.models.weights.layer import StoredLayer, assemble, unpack

BYTES = (torch.float8_e4m3fn, torch.int8)
_NVFP4_RUN = 16


def bytewise(layer: StoredLayer) -> tuple[Reader, int]:
    """There is a scale for the tensor, for each output, for each group, or for each block of both."""
    (outputs, inputs), name = layer.shape[-2:], layer.name
    scale, zero = _scale_name(layer), f"{name}_zero_point"
    layer.expect(name, (inputs, outputs) if layer.transposed else (outputs, inputs), *BYTES)
    stored, floats = (
        layer.expect(scale, None, *FLOATS.values(), torch.uint8),
        layer.files.stored[name].dtype != torch.int8,
    )
    if len(stored) > 2:
        raise layer.fault(scale, f"has shape {list(stored)}, which is no grid of scales")
    grid = (*stored, 1, 1)[:2]
    lines, groups = grid[::-1] if layer.transposed and len(stored) == 2 else grid
    height, span = layer.span(scale, outputs, lines), layer.span(scale, inputs, groups)
    if layer.has(zero):
        layer.expect(zero, stored or None, *BYTES)

    def values(tensor: str, rows: range, columns: range) -> Tensor:
        spans, whole = around(columns, span), layer.read(tensor).view(grid)
        whole = whole.T if layer.transposed and len(stored) == 2 else whole
        return whole[torch.arange(rows.start, rows.stop) // height, spans.start : spans.stop]

    def read(rows: range, columns: range) -> Quantized:
        codes = layer.read(name, columns, rows).T if layer.transposed else layer.read(name, rows, columns)
        codes, scales = codes.view(torch.uint8), values(scale, rows, columns)
        zeros = values(zero, rows, columns).view(torch.uint8) ^ 128 if layer.has(zero) and not floats else None
        scales = powers_of_two(scales) if scales.dtype == torch.uint8 else scales
        return assemble(8, codes if floats else codes ^ 128, columns, span, scales, zeros, floats)

    return read, span


def nvfp4(layer: StoredLayer) -> tuple[Reader, int]:
    """Each 16 inputs have an E4M3 scale. ModelOpt multiplies it by the tensor's, and compressed-tensors divides."""
    (outputs, inputs), name, divides = layer.shape[-2:], layer.name, layer.has(f"{layer.name}_packed")
    weight, whole = (f"{name}_packed", f"{name}_global_scale") if divides else (name, f"{name}_scale_2")
    if inputs % _NVFP4_RUN:
        raise layer.fault(weight, f"has {inputs} inputs, which NVFP4's groups of {_NVFP4_RUN} do not divide")
    layer.expect(weight, (outputs, inputs // 2), torch.uint8)
    layer.expect(f"{name}_scale", (outputs, inputs // _NVFP4_RUN), torch.float8_e4m3fn)
    if layer.expect(whole, None, *FLOATS.values()) not in ((), (1,)):
        raise layer.fault(whole, "must be a single number")

    def read(rows: range, columns: range) -> Quantized:
        groups = around(columns, GROUP)
        first, stop = groups.start * GROUP, min(groups.stop * GROUP, inputs)
        codes = unpack(layer.read(weight, rows, range(first // 2, stop // 2)), 4)
        factors = layer.read(f"{name}_scale", rows, range(first // _NVFP4_RUN, stop // _NVFP4_RUN)).view(torch.int8)
        scale, spare = layer.read(whole).float().view(1, 1), -stop % GROUP
        found = Quantized(
            4, F.pad(codes, (0, spare)), (1 / scale if divides else scale).repeat(len(rows), 1), stop - first,
            multipliers=F.pad(factors, (0, spare // _NVFP4_RUN)), floats=True,
        )  # fmt: skip
        return found.columns(columns.start - first, columns.stop - first)

    return read, GROUP


def mxfp4(layer: StoredLayer) -> tuple[Reader, int]:
    """As compressed-tensors or DeepSeek stores it, or as transformers does its experts."""
    (outputs, inputs), name, blocked = layer.shape[-2:], layer.name, layer.has(f"{layer.name}_blocks")
    weight = f"{name}_blocks" if blocked else name if layer.has(name) else f"{name}_packed"
    scale, shape = _scale_name(layer), (outputs, inputs // GROUP, GROUP // 2) if blocked else (outputs, inputs // 2)
    layer.expect(weight, shape, torch.uint8, torch.int8)
    layer.expect(scale, (outputs, -(-inputs // GROUP)), torch.uint8)

    def read(rows: range, columns: range) -> Quantized:
        groups = around(columns, GROUP)
        pairs = groups if blocked else range(groups.start * GROUP // 2, groups.stop * GROUP // 2)
        codes, before = unpack(layer.read(weight, rows, pairs).flatten(1), 4), columns.start % GROUP
        scales = powers_of_two(layer.read(scale, rows, groups))
        return assemble(4, codes[:, before : before + len(columns)], columns, GROUP, scales, floats=True)

    return read, GROUP


def _scale_name(layer: StoredLayer) -> str:
    others = f"{layer.name}_scale_inv", f"{layer.name}_scales", layer.name.removesuffix("weight") + "scale"
    return next(filter(layer.has, others), f"{layer.name}_scale")


def powers_of_two(exponents: Tensor) -> Tensor:
    """E8M0 bytes as bfloat16, which has the same exponent. The smallest is one of its subnormals."""
    return (exponents.to(torch.int16) << 7).clamp(min=64).view(torch.bfloat16)
