"""Hyper-connections: the shares by which a branch reads and writes the residual streams, and the mixing itself."""

import math

from halimede.kernels.cpu.runtime.compiler import native
from halimede.kernels.cpu.runtime.simd import LANES, Ptr, fma, load_first, splat, store_first


def stream_shares(
    start: int, stop: int, _: int, __: Ptr, out: Ptr, logits: Ptr, width: int, streams: int, scales: Ptr, biases: Ptr,
    iterations: int, eps: float,
) -> None:  # fmt: skip
    for row in range(start, stop):
        own = out + row * width
        for at in range(width):
            own[at] = logits[row * width + at] * scales[at] + biases[at]
            if at < 2 * streams:
                odds = 1 / (1 + math.exp(-own[at]))
                own[at] = odds + eps if at < streams else 2 * odds
        if width > streams:
            _sinkhorn(own + 2 * streams, streams, iterations, eps)


@native
def _sinkhorn(square: Ptr, size: int, iterations: int, eps: float) -> None:
    for first in range(0, size * size, size):
        most, whole = square[first], 0.0
        for at in range(first, first + size):
            most = max(most, square[at])
        for at in range(first, first + size):
            square[at] = math.exp(square[at] - most)
            whole += square[at]
        for at in range(first, first + size):
            square[at] = square[at] / whole + eps
    for turn in range(2 * iterations - 1):  # columns first and last
        along, across = (1, size) if turn % 2 else (size, 1)
        for line in range(size):
            whole = eps
            for index in range(size):
                whole += square[line * across + index * along]
            for index in range(size):
                square[line * across + index * along] /= whole


def mix_streams(
    start: int, stop: int, _: int, __: Ptr, out: Ptr, x: Ptr, dim: int, inputs: int, outputs: int, shares: Ptr,
    stride: int,
) -> None:  # fmt: skip
    for row in range(start, stop):
        for stream in range(outputs):
            for at in range(0, dim, LANES):
                mixed = splat(0)
                for source in range(inputs):
                    values = load_first(x + ((row * inputs + source) * dim + at), dim - at)
                    mixed = fma(values, shares[row * stride + source * outputs + stream], mixed)
                store_first(out + ((row * outputs + stream) * dim + at), dim - at, mixed)
