"""A self-test for each kernel and each of its variants."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from halimede.kernels.layers import DeltaShape, GroupNorm, Linear, Rope, StreamGates
from halimede.kernels.moe import Experts
from halimede.kernels.weights.formats import LazyWeight, Origin, stack
from halimede.kernels.weights.lora import Update
from halimede.kernels.weights.samples import FORMS
from halimede.protocol.cache import CacheGroup
from halimede.protocol.params import SamplingParams
from halimede.protocol.step import MASKED, Chunk, SamplingMetadata, StepPlan
from halimede.runner.selftest.harness import Harness, SelfTest
from halimede.runner.selftest.mixers import attention, compressed_attention, delta_rule, sparse_attention
from halimede.runner.step.sampling import SamplingSettings
from halimede.runner.step.state import DeviceState

_CONTROLS: list[dict[str, Any]] = [
    {"temperature": 0, "watermark": True},
    {"temperature": 1.5, "top_k": 20},
    {"top_p": 0.8, "logit_bias": {7: 3}},
    {"min_p": 0.02, "repetition_penalty": 1.5, "frequency_penalty": 0.5, "watermark": True},
    {"typical_p": 0.7},
]


def _norm(harness: Harness, width: int, biased: bool, adding: bool) -> Iterator[Tensor]:
    residual = harness.rows(3, width) if adding else None
    yield from harness.ops().add_norm(harness.rows(3, width) + 0.5, residual, harness.norm(width, biased))


def _linear(harness: Harness, rows: int, outputs: int, inputs: int, **options: Any) -> Iterator[Tensor]:
    yield harness.ops().linear(
        harness.rows(rows, inputs), harness.matrices.load(harness.dense(outputs, inputs, **options))
    )


def _lookups(harness: Harness, forms: Sequence[str] = ()) -> Iterator[Tensor]:
    """A rank's part of the vocabulary, with one id below it and one above."""
    k = harness.kernels
    context = harness.writer.write_chunks([Chunk(0, [3, 12, 49, 50, 10], 7, [0])])
    ops, picked = harness.ops(context), harness.ops(context._replace(picks=3), picked=True)
    harness.writer.pick([4, 0, 2])
    k.batch.rope_positions[1:] = 20
    axes = k.constant(torch.arange(48) % len(k.batch.rope_positions), torch.int32)
    embedded = ops.embed(
        harness.matrices.load(harness.dense(40, 48, forms=forms)), k.batch.token_ids, first=10, scale=7.0
    )
    yield (total := ops.add(embedded, ops.wrap(harness.rows(64, 48))))
    yield picked.add(picked.pick(total), picked.wrap(harness.rows(4, 48)))
    yield ops.rotary(Rope(k.constant(harness.random(32, 48)), axes))


def _experts(
    harness: Harness,
    rows: int,
    count: int,
    top_k: int,
    normalize: bool,
    forms: Sequence[str] = (),
    biased: bool = False,
) -> Iterator[Tensor]:
    """If `biased`, they are gpt-oss's."""
    k = harness.kernels
    gating: dict[str, Any] = {"activation": "swiglu_oai", "gated": True, "limit": 1.5} if biased else _GATED
    up = harness.matrices.load_experts([harness.dense(80, 48, biased, forms, **gating) for _ in range(count)])
    down = harness.matrices.load_experts([harness.dense(48, 40, biased, forms) for _ in range(count)])
    preference = harness.random(rows, count).float() + torch.arange(count)  # uneven, so that some experts get no row
    logits = k.constant(preference.argsort(stable=True).argsort() / 2, k.dtype)  # with no ties
    yield harness.ops().experts(harness.rows(rows, 48), logits, Experts(up, down, top_k, normalize))


def _grouped_experts(harness: Harness, sigmoid: bool) -> Iterator[Tensor]:
    k = harness.kernels
    up, down = (harness.matrices.load_experts([harness.dense(32, 32) for _ in range(12)]) for _ in range(2))
    bias = k.constant(harness.random(12, scale=0.2)) if sigmoid else None
    logits = k.constant(harness.random(5, 12).float().argsort(stable=True) / 4 - 1, k.dtype)  # with no ties
    yield harness.ops().experts(
        harness.rows(5, 32), logits, Experts(up, down, 3, sigmoid, sigmoid, bias, groups=4, top_groups=2)
    )


def _some_experts(harness: Harness) -> Iterator[Tensor]:
    """The middle three of eight, with a squared ReLU. Every row has at least one of them."""
    k = harness.kernels
    up = harness.matrices.load_experts([harness.dense(40, 32, True, activation="relu2") for _ in range(3)])
    down = harness.matrices.load_experts([harness.dense(32, 40, True) for _ in range(3)])
    logits = k.constant(harness.random(20, 8).float().argsort(stable=True) / 4, k.dtype)
    layer = Experts(up, down, 6, True, gains=k.constant(1 + harness.random(8, scale=0.2)), first=2, elsewhere=5)
    yield harness.ops().experts(harness.rows(20, 32), logits, layer)


def _hashed_experts(harness: Harness) -> Iterator[Tensor]:
    k = harness.kernels
    gating: dict[str, Any] = {"activation": "swiglu_clamped", "gated": True, "limit": 1.5}
    up = harness.matrices.load_experts([harness.dense(80, 32, **gating) for _ in range(6)])
    down = harness.matrices.load_experts([harness.dense(32, 40) for _ in range(6)])
    table = k.constant(harness.random(12, 6).float().argsort(stable=True)[:, :2], torch.int32)
    ops = harness.ops(harness.writer.write_chunks([Chunk(0, [3, 11, 0, 3, 7], 0, [0])]))
    logits = k.constant(harness.random(ops.rows, 6).float().argsort(stable=True) / 2 - 1, k.dtype)  # with no ties
    for by_token in (table, None):
        layer = Experts(up, down, 2, True, sigmoid=True, root_softplus=True, by_token=by_token)
        yield ops.experts(harness.rows(ops.rows, 32), logits, layer)


def _streams(harness: Harness) -> Iterator[Tensor]:
    k = harness.kernels
    ops = harness.ops(harness.writer.write_chunks([Chunk(0, [0] * 5, 7, [0])]))
    for width in (4, 24):
        gates = StreamGates(4, k.constant(harness.random(width)), k.constant(harness.random(width)), 20, 1e-6)
        yield (shares := ops.stream_shares(harness.rows(ops.rows, width), gates))
        yield ops.mix_streams(harness.rows(ops.rows, 4 * 40), shares, 0, 4, 1)
    yield ops.mix_streams(harness.rows(ops.rows, 5 * 40), shares, 4, 5, 4)
    angles = ops.rotary(Rope(k.constant(harness.random(32, 16)), k.constant(torch.zeros(16), torch.int32)))
    for backwards in (False, True):
        yield ops.rotate_pairs(harness.rows(ops.rows, 3 * 48), angles, 3, backwards)


def _small_operations(harness: Harness) -> Iterator[Tensor]:
    ops, x = harness.ops(), harness.rows(3, 120)
    yield from (ops.scale(x, 0.3), ops.soft_cap(x, 1.5), ops.largest(x))
    yield ops.group_norm(x, GroupNorm(harness.norm(120), groups=3, size=40))
    yield ops.group_norm(x, GroupNorm(harness.norm(120), groups=1, size=200, shared=3, first=1))


def _by_head(harness: Harness, forms: Sequence[str] = ()) -> Iterator[Tensor]:
    ops = harness.ops()
    matrices = harness.matrices.load_per_head([harness.dense(40, 32, forms=forms) for _ in range(3)])
    yield ops.concat(harness.rows(5, 3 * 8), ops.linear_heads(harness.rows(5, 3 * 32), matrices, 3), 3)
    for gates in (1, 40):
        yield ops.gate(harness.rows(3, 40), harness.rows(3, gates))


def _adapters(harness: Harness) -> Iterator[Tensor]:
    """Two adapters and none, on a table, on a gated matrix of two names, and on a matrix for each head."""
    k = harness.kernels

    def named(name: str, outputs: int, inputs: int) -> LazyWeight:
        weight, origin = harness.random(outputs, inputs, scale=0.1), Origin(name, (0, 0), range(outputs), range(inputs))
        return LazyWeight(name, (outputs, inputs), lambda: [weight], (origin,))

    table = harness.matrices.load(Linear(named("table", 40, 136)))
    gated = harness.matrices.load(Linear(stack([named("gate", 300, 136), named("up", 300, 136)]), **_GATED))
    heads = harness.matrices.load_per_head([Linear(named("head", 24, 100)) for _ in range(3)])
    for lora in harness.matrices.loras:
        for slot, rank in enumerate((20, 3)):
            sizes = [((rank, lora.inputs), (end - start, rank)) for start, end in pairwise(lora.bounds)]
            gains = [1 + harness.random(b[0], scale=0.2) if slot and lora is not table.lora else None for _, b in sizes]
            pairs = [
                Update(harness.random(*a, scale=0.1), harness.random(*b, scale=0.2), own)
                for (a, b), own in zip(sizes, gains, strict=True)
            ]
            lora.store(slot, [None if slot and index else pair for index, pair in enumerate(pairs)])
    context = harness.writer.write_chunks([Chunk(0, list(range(19)), 0, [0, 1])])
    ops, picked = harness.ops(context), harness.ops(context._replace(picks=3), picked=True)
    k.batch.adapters[:19] = k.constant(torch.arange(19) % 3 - 1, torch.int32)
    harness.writer.pick([5, 0, 1])
    yield (x := ops.embed(table, k.batch.token_ids))
    yield (x := ops.linear(x, gated))
    yield picked.linear_heads(picked.pick(x), heads, 3)


def _sampling(harness: Harness) -> Iterator[Tensor]:
    """Each control, then all together, under a mask. The tokens come as one-hot rows, so that no wrong one is near."""
    k, vocab, history = harness.kernels, 300, [5, 9, 5, 200]
    together = {name: value for control in _CONTROLS[1:] for name, value in control.items()}
    params = [SamplingParams(logprobs=2, **control) for control in (*_CONTROLS, together)]
    plan = StepPlan.of([Chunk(i, history, 0, [0], SamplingMetadata(p, i, 2)) for i, p in enumerate(params)])
    plan.chunks[MASKED, -1] = 1
    settings = SamplingSettings(state := DeviceState(len(params), (CacheGroup.full(16, 16),), k.device), vocab)
    state.apply(plan)
    settings.apply(plan)
    rows = settings.rows(plan)
    rows.add_masks(np.full((1, 30), 0b1101_1011, np.uint8), vocab)
    tokens, scored = k.sampler.sample(2 * harness.rows(len(params), vocab), rows.sampling).wait()
    yield torch.eye(vocab)[tokens]
    yield torch.tensor([[each.logprob, each.top[1][1]] for each in scored.values()])


_GATED: dict[str, Any] = {"activation": "silu", "gated": True}
_STATE = CacheGroup(span=16, pages=2, width=3, reach=1, recurrent=True, replay=4)
_MIX = ["Q4_K", "Q6_K", "fp8"]
SELF_TESTS = [
    SelfTest("residual with RMSNorm", partial(_norm, width=576, biased=False, adding=True), basic=True),
    SelfTest("LayerNorm", partial(_norm, width=4100, biased=True, adding=False)),
    SelfTest("embedding, sums and gathers", _lookups, basic=True),
    SelfTest("positions with three axes", _lookups, axes=3),
    SelfTest("sampling", _sampling, basic=True),
    SelfTest("gated SiLU", partial(_linear, rows=3, outputs=2200, inputs=72, **_GATED), basic=True),
    SelfTest("GELU", partial(_linear, rows=2, outputs=50, inputs=64, biased=True, activation="gelu_tanh", scale=0.5)),
    SelfTest("exact GELU", partial(_linear, rows=2, outputs=50, inputs=64, biased=True, activation="gelu")),
    SelfTest("ReLU", partial(_linear, rows=2, outputs=50, inputs=64, activation="relu")),
    SelfTest("experts, few rows", partial(_experts, rows=3, count=6, top_k=2, normalize=True), basic=True),
    SelfTest("experts, many rows", partial(_experts, rows=70, count=3, top_k=2, normalize=False)),
    SelfTest(
        "three formats in one matrix",
        partial(_linear, rows=2, outputs=60, inputs=256, biased=True, forms=_MIX),
        basic=True,
    ),
    *(SelfTest(f"{form}, one row", partial(_linear, rows=1, outputs=70, inputs=296, forms=[form])) for form in FORMS),
    *(
        SelfTest(f"{form}, many rows", partial(_linear, rows=70, outputs=140, inputs=136, forms=[form], **_GATED))
        for form in FORMS
    ),
    *(SelfTest(f"{form}, embedding", partial(_lookups, forms=[form])) for form in FORMS),
    *(
        SelfTest(f"{form}, experts", partial(_experts, rows=20, count=5, top_k=1, normalize=False, forms=[form]))
        for form in FORMS
    ),
    SelfTest("attention, heads of 128", partial(attention, heads=(8, 2, 128)), basic=True),
    SelfTest("attention, heads of 64, window", partial(attention, heads=(3, 1, 64), window=24), block_size=48),
    SelfTest(
        "attention, heads of 80, QK norm, partial RoPE", partial(attention, heads=(1, 1, 80), rotated=0.4, normed=True)
    ),
    SelfTest("attention, heads of 256, no RoPE", partial(attention, heads=(2, 1, 256), rotated=0)),
    SelfTest("attention, int8 cache", partial(attention, heads=(4, 2, 64)), cache=torch.int8),
    SelfTest("attention, fp8 cache", partial(attention, heads=(4, 2, 64)), cache=torch.float8_e4m3fn),
    SelfTest(
        "latent attention, fp8 cache",
        partial(attention, heads=(3, 1, 48), shapes=((0, 7), (90, 2)), rotated=1 / 6, latent=40),
        cache=torch.float8_e4m3fn,
    ),
    SelfTest("attention, unsplit", partial(attention, heads=(80, 80, 16), shapes=((40, 3), (5, 1), (0, 2), (17, 1)))),
    SelfTest("attention, fixed order", partial(attention, heads=(4, 2, 64), window=70), invariant=True),
    SelfTest("matmul, fixed order", partial(_linear, rows=35, outputs=140, inputs=136, **_GATED), invariant=True),
    SelfTest("attention, sinks, gains and an image", partial(attention, heads=(4, 2, 64), window=24, extras=True)),
    SelfTest(
        "latent attention", partial(attention, heads=(32, 1, 576), shapes=((0, 3), (70, 1)), rotated=1 / 9, latent=512)
    ),
    SelfTest(
        "latent attention, int8 cache",
        partial(attention, heads=(3, 1, 48), shapes=((0, 7), (300, 2)), rotated=1 / 6, latent=40),
        cache=torch.int8,
    ),
    SelfTest("experts with biases", partial(_experts, rows=3, count=4, top_k=2, normalize=True, biased=True)),
    SelfTest("experts in groups, by softmax", partial(_grouped_experts, sigmoid=False)),
    SelfTest("experts in groups, by sigmoid", partial(_grouped_experts, sigmoid=True)),
    SelfTest("a matrix for each head, and gates", _by_head),
    SelfTest("int8, a matrix for each head", partial(_by_head, forms=["int8"])),
    SelfTest("some ranks' experts", _some_experts),
    SelfTest("scales, caps and norms by group", _small_operations),
    SelfTest("attention in chunks", partial(attention, heads=(4, 2, 64), window=24, chunked=True)),
    SelfTest("attention, a bias by distance", partial(attention, heads=(4, 2, 64), biased=True)),
    SelfTest("sparse attention", sparse_attention),
    SelfTest("compressed attention", compressed_attention),
    SelfTest("compressed attention, int8 cache", compressed_attention, cache=torch.int8),
    SelfTest("hyper-connections, and RoPE on adjacent pairs", _streams),
    SelfTest("experts by token id", _hashed_experts),
    SelfTest("Mamba-2", partial(delta_rule, shape=DeltaShape(2, 4, 20, 12, 4), mamba=True), more=(_STATE,)),
    SelfTest("LoRA adapters", _adapters),
    SelfTest("gated delta rule", partial(delta_rule, shape=DeltaShape(2, 4, 20, 12, 4)), more=(_STATE,)),
    SelfTest("attention, split long context", partial(attention, heads=(4, 1, 128), shapes=((2100, 3), (5, 1)))),
]
