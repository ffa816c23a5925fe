"""Integers packed into int32s: AWQ, GPTQ, and compressed-tensors' pack-quantized."""

from collections.abc import Callable

import torch
from torch import Tensor

from halimede.kernels.weights.formats import Quantized, regroup
from halimede.models.weights.base import Reader, around
from halimede.models.weights.files import FLOATS
from halimede.models.weights.layer import StoredLayer, assemble, unpack

Dialect = Callable[[StoredLayer], tuple[Reader, int]]
"""Checks a layer's tensors. Gives their reader, and the number of inputs that share a scale."""

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of each of a word's outputs


def awq(layer: StoredLayer) -> tuple[Reader, int]:
    (outputs, inputs), (weight, zero, scale) = layer.shape[-2:], _names(layer, "qweight", "qzeros", "scales")
    groups = _first(layer, scale)
    layer.expect(scale, (groups, outputs), *FLOATS.values())
    layer.expect(weight, (inputs, -(-outputs // 8)), torch.int32)
    layer.expect(zero, (groups, -(-outputs // 8)), torch.int32)
    span = layer.span(scale, inputs, groups)

    def values(name: str, lines: range, rows: range) -> Tensor:
        words = unpack(layer.read(name, lines, around(rows, 8)), 4).unflatten(1, (-1, 8))
        return _cut(words[..., _AWQ_PLACES].flatten(1), rows, 8).T

    def read(rows: range, columns: range) -> Quantized:
        spans = around(columns, span)
        scales, zeros = layer.read(scale, spans, rows).T, values(zero, spans, rows)
        return assemble(4, values(weight, columns, rows), columns, span, scales, zeros)

    return read, span


def gptq(layer: StoredLayer) -> tuple[Reader, int]:
    outputs, inputs = layer.shape[-2:]
    weight, zero, scale, order = _names(layer, "qweight", "qzeros", "scales", "g_idx")
    bits, groups = 8 if _first(layer, weight) == -(-inputs // 4) else 4, _first(layer, scale)
    pack = 32 // bits
    layer.expect(weight, (-(-inputs // pack), outputs), torch.int32)
    layer.expect(scale, (groups, outputs), *FLOATS.values())
    layer.expect(zero, (groups, -(-outputs // pack)), torch.int32)
    span = layer.span(scale, inputs, groups)
    shuffled = _group_indices(layer, order, span, groups)

    def read(rows: range, columns: range) -> Quantized:
        spans = around(columns, span) if shuffled is None else range(groups)
        codes = _cut(unpack(layer.read(weight, around(columns, pack), rows).T, bits), columns, pack)
        zeros = _cut(unpack(layer.read(zero, spans, around(rows, pack)), bits), rows, pack).T
        zeros = (zeros + layer.quantization.zeros_less_one) & ((1 << bits) - 1)
        scales = layer.read(scale, spans, rows).T
        if shuffled is None:
            return assemble(bits, codes, columns, span, scales, zeros)
        return regroup(bits, codes, scales, zeros, shuffled[columns.start : columns.stop])

    return read, span


def compressed(layer: StoredLayer) -> tuple[Reader, int]:
    outputs, inputs = layer.shape[-2:]
    weight, scale, zero, order, size = (
        f"{layer.name}_{end}" for end in ("packed", "scale", "zero_point", "g_idx", "shape")
    )
    bits = 8 if layer.expect(weight, None)[-1:] == (-(-inputs // 4),) else 4
    pack, groups = 32 // bits, (layer.expect(scale, None) or (1,))[-1]
    layer.expect(weight, (outputs, -(-inputs // pack)), torch.int32)
    layer.expect(scale, (outputs, groups), *FLOATS.values())
    if layer.has(zero):
        layer.expect(zero, (-(-outputs // pack), groups), torch.int32)
    if layer.has(size):
        layer.expect(size, (2,))
    span = layer.span(scale, inputs, groups)
    shuffled = _group_indices(layer, order, span, groups)

    def read(rows: range, columns: range) -> Quantized:
        spans, zeros = around(columns, span) if shuffled is None else range(groups), None
        codes = _cut(unpack(layer.read(weight, rows, around(columns, pack)), bits), columns, pack)
        if layer.has(zero):
            zeros = _cut(unpack(layer.read(zero, around(rows, pack), spans).T, bits), rows, pack).T
        if shuffled is None:
            return assemble(bits, codes, columns, span, layer.read(scale, rows, spans), zeros)
        return regroup(bits, codes, layer.read(scale, rows, spans), zeros, shuffled[columns.start : columns.stop])

    return read, span


def _names(layer: StoredLayer, *ends: str) -> list[str]:
    return [layer.name.removesuffix("weight") + end for end in ends]


def _first(layer: StoredLayer, name: str) -> int:
    return (layer.expect(name, None) or (1,))[0]


def _cut(values: Tensor, wanted: range, pack: int) -> Tensor:
    """The wanted columns, of the whole words that hold them."""
    return values[:, wanted.start % pack : wanted.start % pack + len(wanted)]


def _group_indices(layer: StoredLayer, name: str, span: int, groups: int) -> Tensor | None:
    """Each input's group, if act-order has shuffled them."""
    if not layer.has(name):
        return None
    layer.expect(name, layer.shape[-1:], torch.int32, torch.int64)
    indices = layer.read(name).long()
    if not 0 <= indices.min() <= indices.max() < groups:
        raise layer.fault(name, f"names a group outside 0 to {groups - 1}")
    return None if torch.equal(indices, torch.arange(len(indices)) // span) else indices
