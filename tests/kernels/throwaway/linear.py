"""A whole `LinearMethod` for the CPU: float32 rows as they come, and one dot product at a time."""

import torch

from halimede.kernels.cpu.runtime.simd import Ptr
from halimede.kernels.linear import LinearMethod


def multiply(start: int, stop: int, _: int, __: Ptr, out: Ptr, x: Ptr, weight: Ptr, inputs: int, outputs: int) -> None:
    for row in range(start, stop):
        for output in range(outputs):
            total = 0.0
            for at in range(inputs):
                total += x[row * inputs + at] * weight[output * inputs + at]
            out[row * outputs + output] = total


class RowMajorLinear(LinearMethod):
    """For square matrices. In a Llama those have no bias and no activation, and none is an embedding."""

    name = "row-major"

    def supports(self, part):
        return isinstance(part, torch.Tensor) and part.shape[0] == part.shape[1]

    def load(self, parts, gated, memory):
        return {"rows": memory.copy(parts[0], torch.float32)}

    def apply(self, ops, segment, product):
        weight, x, out = segment.weights.tensors["rows"], product.x, product.out
        ops.each_row(multiply, out, x=x.tensor, weight=weight, inputs=x.width, outputs=out.width)

    def embed(self, ops, weights, ids, first, scale):
        raise NotImplementedError
