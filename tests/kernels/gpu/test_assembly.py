"""The PTX that unpacks two weights at a time. The interpreter cannot run it, so a model of its instructions does."""

import pytest
import torch

from halimede.kernels.weights.samples import random_quantized
from tests.elsewhere import compiled

WORD = 0xFFFFFFFF


def halves(word, dtype):
    return torch.stack([word & 0xFFFF, word >> 16], dim=-1).to(torch.int16).view(dtype)


def joined(pairs):
    bits = pairs.view(torch.int16).long() & 0xFFFF
    return bits[..., 0] | bits[..., 1] << 16


def lop3(a, b, c, table):
    terms = [
        (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in range(8) if table >> row & 1
    ]
    return sum(terms) & WORD


def prmt(a, b, choice):
    sources = [word >> 8 * place & 0xFF for word in (a, b) for place in range(4)]
    return sum(sources[choice >> 4 * place & 7] << 8 * place for place in range(4))


def fma(dtype):
    return lambda a, b, c: joined((halves(a, dtype).double() * halves(b, dtype) + halves(c, dtype)).to(dtype))


INSTRUCTIONS = {
    "mov.b32": lambda a: a,
    "shl.b32": lambda a, by: a << by & WORD,
    "shr.u32": lambda a, by: a >> by,
    "lop3.b32": lop3,
    "prmt.b32": prmt,
    "fma.rn.f16x2": fma(torch.float16),
    "fma.rn.bf16x2": fma(torch.bfloat16),
}


def execute(assembly, *inputs):
    registers = {f"${index}": value for index, value in enumerate(inputs, 1)}
    for line in assembly.strip("{}; ").split("; ")[1:]:
        name, target, *sources = line.replace(",", "").split()
        values = [torch.tensor(int(each, 0)) if each[0].isdigit() else registers[each] for each in sources]
        registers[target] = INSTRUCTIONS[name](*values)
    return registers["$0"]


def worst_error(form, dtype):
    """As a share of one rounding of the largest weight in its row."""
    from halimede.kernels.gpu.linear.packed import PackedLinear, _named
    from halimede.kernels.gpu.linear.unpacking import paired_assembly
    from halimede.kernels.memory import WeightMemory

    part = random_quantized(form, 24, 256, torch.Generator().manual_seed(0))
    tensors = PackedLinear().load([part], False, WeightMemory(torch.device("cpu"), dtype))
    kind = _named(type("Weights", (), {"format": part.format, "block": part.block, "tensors": tensors}))["KIND"]
    low, high = (joined(tensors.get(name, tensors["low"])[0].short().view(24, 32, 2)) for name in ("low", "high"))
    scales = joined(tensors["scales"][0])
    scales = scales.repeat_interleave(256 // scales.shape[1], 1).view(24, 4, 32, 2)
    planes = [
        execute(paired_assembly(plane, part.bits, kind, dtype == torch.float16), low, high, *scales[:, plane].unbind(2))
        for plane in range(4)
    ]
    found, wanted = halves(torch.cat(planes, dim=1), dtype).flatten(1).float(), part.dequantize().float()
    return float(((found - wanted).abs().amax(1) / wanted.abs().amax(1)).max()) / (torch.finfo(dtype).eps / 2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("form", ["AWQ", "Q4_0", "Q4_K", "Q5_1", "Q6_K", "MXFP4"])
def test_it_gives_the_checkpoints_weights(form, dtype):
    """A scale, an offset and the result are each rounded once."""
    assert compiled(worst_error, form, dtype) <= 3
