"""Small cases that between them reach every kind of candidate."""

from halimede.kernels.gpu.choice import AttentionCase, DeltaCase
from halimede.kernels.layers import DeltaShape


def product(dtype, invariant, form=None, outputs=80, inputs=512, **options):
    from halimede.runner.tuning.trials import product_case

    return product_case(form, dtype, outputs, inputs, invariant, **options)


def attention(dtype, invariant, heads=(4, 2, 64), cache=None, block_size=16, **options):
    return AttentionCase("attention", dtype, invariant, *heads, cache or dtype, block_size, 1024, **options)


def make_case(name, dtype, invariant=False):
    make, options = CASES[name]
    return make(dtype, invariant, **options)


GATED = {"activation": "silu", "gated": True}
EXPERTS = {"experts": 3, "top_k": 2}
CASES = {
    "floats": (product, {"inputs": 2048, "outputs": 40, "biased": True}),
    "floats, gated and ragged": (product, {"inputs": 200, "outputs": 140, "biased": True, **GATED}),
    "floats, experts": (product, {"inputs": 64, "shared_input": True, "biased": True, **EXPERTS, **GATED}),
    "fp8 by block": (product, {"form": "fp8", "inputs": 256, "prequantized": True, **GATED}),
    "fp8 by channel": (product, {"form": "fp8", "block": 512, "biased": True}),
    "fp8, experts": (product, {"form": "fp8", "inputs": 256, **EXPERTS}),
    "AWQ": (product, {"form": "AWQ", "inputs": 2048, "outputs": 32}),
    "Q4_K": (product, {"form": "Q4_K", "inputs": 256, **GATED}),
    "Q5_1": (product, {"form": "Q5_1", "inputs": 296}),
    "Q6_K": (product, {"form": "Q6_K", "inputs": 256}),
    "int8": (product, {"form": "int8", "inputs": 256}),
    "MXFP4, experts": (product, {"form": "MXFP4", "inputs": 96, "outputs": 48, **EXPERTS}),
    "attention": (attention, {"heads": (4, 1, 64)}),
    "attention, window and sinks": (attention, {"heads": (3, 1, 64), "window": 150, "sinks": True}),
    "attention, fp8 cache": (attention, {"heads": (2, 1, 32), "cache": "float8_e4m3fn", "window": 70}),
    "latent attention": (attention, {"heads": (4, 1, 80), "latent": 64}),
    "delta rule": (lambda dtype, invariant: DeltaCase("delta", dtype, invariant, DeltaShape(1, 2, 20, 40, 4), 48), {}),
}
