"""int8 weights and activations. Both have a scale for every group of 32 inputs, and a group's sum is an exact integer.

A group of a panel is words of PACK inputs for each of its 16 columns, and then 16 bfloat16 scales. Weights are stored
plus 128, since x86 multiplies unsigned bytes by signed ones. A group of activations is its 32 values, its float32
scale, and the int32 that takes those 128s out of a sum again.
"""

import numpy as np
import torch
from llvmlite import ir

from halimede.kernels.cpu import simd
from halimede.kernels.cpu.compiler import native
from halimede.kernels.cpu.simd import (
    I8,
    I16,
    I32,
    LANES,
    Ptr,
    absolute,
    as_bfloats,
    as_bytes,
    as_floats,
    as_ints,
    largest,
    load_first,
    maximum,
    store,
    total,
)
from halimede.kernels.cpu.target import HOST, QUADS, TARGET
from halimede.kernels.interface import GROUP
from halimede.kernels.quantize import quantize

PACK, ACTIVATION = (4, torch.int8) if QUADS else (2, torch.int16)  # the values are the same in either type
GROUP_BYTES = GROUP * LANES + 2 * LANES  # of a panel
GROUP_SIZE = GROUP + 2 * PACK  # elements of a row of activations
WORDS = ir.VectorType(I32, LANES)
_ROUNDER = 1.5 * 2**23  # a float32 this large has no fraction


def fill(target: torch.Tensor, rows: torch.Tensor) -> None:
    """Quantizes whole panels of outputs into [panels, groups, GROUP_BYTES]."""
    values, scales = quantize(rows)
    panels, groups, _ = target.shape
    word = torch.int32 if QUADS else torch.int16
    words = (values ^ -128).view(word).view(panels, LANES, groups, -1).permute(0, 2, 3, 1)
    target[..., : GROUP * LANES].view(word).unflatten(2, (-1, LANES)).copy_(words)
    target[..., GROUP * LANES :].view(torch.bfloat16).copy_(scales.view(panels, LANES, groups).transpose(1, 2))


@native
def weight(panel: Ptr, row: int, column: int) -> np.float32:
    group, (word, place) = as_bytes(panel) + row // GROUP * GROUP_BYTES, divmod(row % GROUP, PACK)
    return np.float32(group[(word * LANES + column) * PACK + place] - 128) * as_bfloats(group + GROUP * LANES)[column]


def to_groups(start: int, stop: int, _: int, __: Ptr, out: Ptr, stride: int, x: Ptr, width: int) -> None:
    """Quantizes activations. A group with a value that is not finite gets the scale NaN."""
    for row in range(start, stop):
        for index in range(0, width, GROUP):
            source, group = x + (row * width + index), out + (row * stride + index // GROUP * GROUP_SIZE)
            low, high = load_first(source, width - index), load_first(source + LANES, width - index - LANES)
            scale = largest(maximum(maximum(absolute(low), absolute(high)), 1e-30)) / np.float32(127)
            inverse = np.float32(1) / scale
            low, high = low * inverse + _ROUNDER - _ROUNDER, high * inverse + _ROUNDER - _ROUNDER
            store(group, low)
            store(group + LANES, high)
            whole = total(low + high)
            as_floats(group + GROUP)[0] = scale + whole * np.float32(0)
            as_ints(group + GROUP)[1] = -128 * int(whole) if whole == whole else 0


def emit_weights(b: ir.IRBuilder, address: ir.Value) -> ir.Value:
    """A word for each column, in the form that `emit_dot` takes."""
    stored = simd.read(b, address, ir.VectorType(I8, PACK * LANES))
    return stored if QUADS else b.zext(stored, simd.like(stored, I16))


def emit_dot(b: ir.IRBuilder, sums: ir.Value, weights: ir.Value, x: ir.Value) -> ir.Value:
    """Adds each word's products to its sum. LLVM aborts on an instruction that the host lacks, hence the guards."""
    x = b.bitcast(x, weights.type)
    if TARGET.name == HOST == "avx512":
        if QUADS:
            return simd.call(
                b, "llvm.x86.avx512.vpdpbusd.512", WORDS, sums, *(b.bitcast(v, WORDS) for v in (weights, x))
            )
        return b.add(sums, simd.call(b, "llvm.x86.avx512.pmaddw.d.512", WORDS, x, weights))
    if TARGET.name == "avx2" and HOST != "neon":
        halves = [[simd.shuffle(b, v, v, range(start, start + LANES)) for v in (x, weights)] for start in (0, LANES)]
        low, high = (simd.call(b, "llvm.x86.avx2.pmadd.wd", ir.VectorType(I32, 8), *half) for half in halves)
        return b.add(sums, simd.shuffle(b, low, high, range(LANES)))
    products = b.mul(b.sext(x, simd.like(x, I32)), b.zext(weights, simd.like(x, I32)))
    for start in range(PACK):
        sums = b.add(sums, simd.shuffle(b, products, products, range(start, PACK * LANES, PACK)))
    return sums
