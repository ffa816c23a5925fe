"""Quantizes a float matrix, with no calibration data. The result is the same on every host and back end."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from halimede.kernels import torch_threads
from halimede.kernels.weights.formats import GROUP, Quantized

_BLOCK = 256  # inputs that share a 16-bit scale, under which each GROUP has an 8-bit multiplier
_LANES = 64  # groups that are searched side by side
_SLAB = 1 << 20  # weights that are widened at a time


def to_int8(weight: Tensor) -> Quantized:
    """A bfloat16 scale for each GROUP."""

    def convert(groups: Tensor) -> dict[str, Tensor]:
        # Rounding to bfloat16 loses at most 1/256, so this margin keeps the largest value within 127.
        scales = (groups.abs().amax(dim=-1) * ((1 + 2**-8) / 127)).clamp(min=1e-30).bfloat16()
        return {"codes": ((groups / scales[..., None]).round_() + 128).to(torch.uint8).flatten(1), "scales": scales}

    return _in_slabs(weight, convert, bits=8)


def to_fp8(weight: Tensor) -> Quantized:
    """E4M3, with a scale for each output."""

    def convert(groups: Tensor) -> dict[str, Tensor]:
        scales = (groups.flatten(1).abs().amax(dim=1, keepdim=True) / 448).clamp(min=1e-30)
        return {"codes": (groups.flatten(1) / scales).to(torch.float8_e4m3fn).view(torch.uint8), "scales": scales}

    return _in_slabs(weight, convert, bits=8, floats=True)


def to_zero_points(weight: Tensor) -> Quantized:
    """The form of AWQ and GPTQ, without their calibration: 4 bits, with a scale and a zero for each 128 inputs."""

    def convert(groups: Tensor) -> dict[str, Tensor]:
        rows = groups.flatten(1)
        blocks = rows.unflatten(1, (-1, math.gcd(rows.shape[1], 128)))
        low, high = blocks.amin(dim=-1).clamp(max=0), blocks.amax(dim=-1).clamp(min=0)
        scales = ((high - low) / 15).clamp(min=2**-24).half()
        zeros = (-low / scales).round_().clamp_(0, 15)
        codes = (blocks / scales[..., None]).round_().add_(zeros[..., None]).clamp_(0, 15)
        return {"codes": codes.to(torch.uint8).flatten(1), "scales": scales, "zeros": zeros.to(torch.uint8)}

    return _in_slabs(weight, convert, bits=4)


def to_searched(weight: Tensor, bits: int, mins: bool) -> Quantized:
    """Each GROUP's scale, and its min if it has one, are those of the least squared error among some tries."""
    depth = weight.shape[1] + -weight.shape[1] % GROUP
    per_block = math.gcd(depth, _BLOCK) // GROUP if depth > _BLOCK else depth // GROUP
    weights = (
        F.pad(torch.ones(weight.shape[1]), (0, depth - weight.shape[1])).view(-1, GROUP) + 1e-3
    )  # padding is light
    top, middle = (1 << bits) - 1, 0 if mins else 1 << (bits - 1)

    def two_levels(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        blocks = values.unflatten(1, (-1, per_block))
        outer = (blocks.abs().amax(dim=-1, keepdim=True) / 127).clamp(min=2**-24).half()
        inner = (blocks / outer).round_().clamp_(-127, 127)
        return outer[..., 0], inner.flatten(1).to(torch.int8), (inner * outer).flatten(1)

    def convert(groups: Tensor) -> dict[str, Tensor]:
        found = np.empty((2, *groups.shape[:2]), np.float32)
        _searcher()(groups.numpy().reshape(-1, GROUP), weights.numpy(), top, middle, found.reshape(2, -1))
        tensors: dict[str, Tensor] = {}
        tensors["scales"], tensors["multipliers"], scales = two_levels(torch.from_numpy(found[0]))
        if mins:
            tensors["mins"], tensors["min_multipliers"], offsets = two_levels(torch.from_numpy(found[1]))
            groups = groups + offsets[..., None]
        steps = groups * scales.reciprocal().nan_to_num_(0, 0, 0)[..., None]
        return tensors | {"codes": steps.round_().add_(middle).clamp_(0, top).to(torch.uint8).flatten(1)}

    return _in_slabs(weight, convert, bits=bits)


def _in_slabs(weight: Tensor, convert: Any, **form: Any) -> Quantized:
    def run(rows: Tensor) -> dict[str, Tensor]:
        torch.set_num_threads(1)  # each slab has a thread already
        return convert(F.pad(rows.float(), (0, -rows.shape[1] % GROUP)).unflatten(1, (-1, GROUP)))

    with ThreadPoolExecutor(torch_threads.count()) as pool:
        parts = list(pool.map(run, weight.split(max(_SLAB // weight.shape[1], 1))))
    torch_threads.restore()
    tensors: dict[str, Any] = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    return Quantized(inputs=weight.shape[1], **form, **tensors)


@cache
def _searcher() -> Any:
    import numba

    return numba.njit(nogil=True, error_model="numpy")(_search)


def _search(groups: Any, importance: Any, top: int, middle: int, found: Any) -> None:
    """Tries grids a little wider and narrower than each group's range, and fits a line to the codes that each gives.

    The inner loops run across groups, so they become vector code with no change in the order of any sum.
    """
    one, lanes = np.float32(1), range(_LANES)
    x, w = np.zeros((GROUP, _LANES), np.float32), np.zeros((GROUP, _LANES), np.float32)
    state = np.zeros((11, _LANES), np.float32)
    low, high, sw, sx, sq, sqq, sqx, inverse, best, scale, offset = (
        state[0], state[1], state[2], state[3], state[4], state[5], state[6], state[7], state[8], state[9], state[10]
    )  # fmt: skip
    least, most = np.float32(-middle), np.float32(top - middle)
    for first in range(0, len(groups), _LANES):
        count = min(_LANES, len(groups) - first)
        for lane in range(count):
            for at in range(GROUP):
                x[at, lane], w[at, lane] = groups[first + lane, at], importance[(first + lane) % len(importance), at]
        state[:] = 0
        for at in range(GROUP):
            for lane in lanes:
                low[lane], high[lane] = min(low[lane], x[at, lane]), max(high[lane], x[at, lane])
                sw[lane] += w[at, lane]
                sx[lane] += w[at, lane] * x[at, lane]
        for attempt in range(-4, 5):
            for lane in lanes:
                if middle:  # the largest weight takes the end that has one more code
                    extreme = low[lane] if -low[lane] > high[lane] else high[lane]
                    inverse[lane] = (least - np.float32(attempt * 0.2)) / extreme if extreme else 0
                else:
                    span = high[lane] - low[lane]
                    inverse[lane] = (most + np.float32(attempt * 0.2)) / span if span else 0
                sq[lane] = sqq[lane] = sqx[lane] = 0
            shift = np.float32(middle == 0)
            for at in range(GROUP):
                for lane in lanes:
                    q = min(max(np.rint((x[at, lane] - low[lane] * shift) * inverse[lane]), least), most)
                    weighted = w[at, lane] * q
                    sq[lane] += weighted
                    sqq[lane] += weighted * q
                    sqx[lane] += weighted * x[at, lane]
            for lane in lanes:
                slope, level = sqx[lane] / max(sqq[lane], np.float32(1e-30)), one - one
                if not middle:
                    spread = sw[lane] * sqq[lane] - sq[lane] * sq[lane]
                    if spread > np.float32(1e-4) * sw[lane] * sqq[lane]:
                        slope = (sw[lane] * sqx[lane] - sq[lane] * sx[lane]) / spread
                        level = (sx[lane] - slope * sq[lane]) / sw[lane]
                explained = slope * sqx[lane] + level * sx[lane]  # the more, the less is left as error
                if not middle and sqq[lane] == 0:
                    level, explained = low[lane], one
                if explained > best[lane]:
                    best[lane], scale[lane], offset[lane] = explained, slope, -level
        found[0, first : first + count], found[1, first : first + count] = scale[:count], offset[:count]
