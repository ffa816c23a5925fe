"""A small random matrix in each quantized form, for the self-tests and the tuner."""

from typing import Any, cast

import torch

from halimede.kernels.weights.formats import TABLES, Format, Quantized, regroup

FORMS: dict[str, tuple[int, int, int, str, torch.dtype]] = {  # bits, block, run, kind, and the scales' type
    "Q4_0": (4, 32, 0, "none", torch.float16),
    "Q5_1": (5, 32, 0, "mins", torch.float16),
    "Q4_K": (4, 256, 32, "mins", torch.float16),
    "Q6_K": (6, 256, 16, "none", torch.float16),
    "Q2_K": (2, 256, 16, "mins", torch.float16),
    "Q3_K": (3, 256, 16, "none", torch.float16),
    "IQ4_XS": (4, 256, 32, "IQ4", torch.float16),
    "IQ2_S": (3, 256, 16, "IQ2", torch.float32),
    "int8": (8, 32, 0, "none", torch.bfloat16),
    "AWQ": (4, 128, 0, "zeros", torch.float16),
    "8-bit act-order": (8, 64, 0, "zeros", torch.float16),
    "fp8": (8, 128, 0, "floats", torch.float32),
    "MXFP4": (4, 32, 0, "floats", torch.bfloat16),
    "NVFP4": (4, 256, 16, "floats", torch.float32),
}


def random_quantized(form: str, outputs: int, inputs: int, generator: torch.Generator) -> Quantized:
    bits, block, run, offset, dtype = FORMS[form]
    own = cast(Any, offset if offset in ("zeros", "mins") else "none")
    kind = Format(bits, offset == "floats", own, run, str(dtype)[6:], offset if offset in TABLES else "")
    found = random_codes(kind, block, outputs, inputs, inputs + -inputs % block, generator)
    if "act-order" not in form:
        return found
    groups = torch.randperm(inputs, generator=torch.Generator().manual_seed(0)) // block
    return regroup(bits, found.codes[:, :inputs], found.scales, found.zeros, groups)


def random_codes(
    form: Format, block: int, outputs: int, inputs: int, depth: int, generator: torch.Generator | None = None
) -> Quantized:
    """It uses every code, and keeps the size of its inputs."""
    bits, run, offset, dtype = form.bits, form.run, form.offset, getattr(torch, form.scale_dtype)

    def whole(low: int, high: int, span: int, kind: torch.dtype) -> torch.Tensor:
        return torch.randint(low, high, (outputs, depth // span), generator=generator).to(kind)

    def scales(size: float) -> torch.Tensor:
        return (whole(64, 128, block, torch.float32) / 96 * size / inputs**0.5 / (64 if run else 1)).to(dtype)

    codes, step = whole(0, 1 << bits, 1, torch.uint8), 3 / (2 * max(TABLES[form.table]) if form.table else 1 << bits)
    if form.floats:
        factors = whole(88, 112, run, torch.int8) if run else None  # from 16 to 120
        codes = codes.masked_fill(codes & 127 == 127, 0)
        return Quantized(bits, codes, scales(step), inputs, multipliers=factors, floats=True)
    zeros = whole(0, 1 << bits, block, torch.uint8) if offset == "zeros" else None
    multipliers, others = (whole(-127, 128, run, torch.int8) if run else None for _ in range(2))
    if offset == "mins":
        return Quantized(bits, codes, scales(step), inputs, None, scales(1.5), multipliers, others)
    return Quantized(bits, codes, scales(step), inputs, zeros, None, multipliers, table=form.table)
