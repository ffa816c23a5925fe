"""Products on the host's matrix unit. `test_amx.py` runs this file again on the model of AMX."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from halimede.kernels.backend import Precision
from halimede.kernels.cpu import backend, matrix_unit
from halimede.kernels.cpu.linear.quantized import QuantizedLinear
from halimede.kernels.cpu.runtime.target import AMX, MATRIX_UNIT
from halimede.kernels.layers import Attention, Linear
from halimede.kernels.moe import Experts
from halimede.kernels.weights.samples import random_quantized
from halimede.protocol.step import Chunk
from tests.checkpoints import make_checkpoint
from tests.kernels.test_cpu import PROMPTS, awkward_weights, on_both, randn, rows_of
from tests.runner.driver import all_logits, open_runner

pytestmark = pytest.mark.skipif(MATRIX_UNIT == "none", reason="this processor has no matrix unit")
ON_UNIT = Precision(torch.bfloat16, torch.bfloat16, bfloat16_products=True)


def test_it_passes_its_trial():
    assert matrix_unit.matrix_unit_fault() is None


def products(layer, x, counts, precision=ON_UNIT):
    def build(k):
        matrix = k.matrices.load(layer)
        return lambda ops, x: ops.linear(x, matrix)

    return [on_both(precision, build, rows_of(rows), x) for rows in counts]


@pytest.mark.parametrize(
    ("inputs", "pruned", "options"),
    [(77, False, {"activation": "silu", "gated": True}), (2304, False, {}), (77, True, {}), (2304, True, {"scale": 2})],
)
def test_inputs_are_rounded_and_a_row_has_the_same_bits_among_any_others(inputs, pruned, options):
    weight, x = randn(90, inputs).bfloat16(), 5 * randn(300, inputs)
    weight[3, 5] = weight[50, inputs - 1] = 2**-20  # strays
    weight[:, ::2] *= not pruned
    layer = Linear(weight, randn(90), **options)
    results = [ours for ours, _ in products(layer, x, (300, 33, 17, 13, 7, 1))]
    assert all(torch.equal(result, results[0][: len(result)]) for result in results)
    ((_, rounded),), ((_, exact),) = (products(layer, given, [300]) for given in (x.bfloat16().float(), x))
    assert (results[0] - rounded).abs().max() < 2e-6 * rounded.abs().max() < (results[0] - exact).abs().max()


@pytest.mark.parametrize("kind", ["ordinary", "pruned"])
def test_a_tied_table_is_read_back_exactly(kind):
    weight = awkward_weights(kind)

    def build(k):
        table = k.matrices.load(Linear(weight))
        return lambda ops, _: ops.embed(table, ops.batch.token_ids)

    ours, _ = on_both(ON_UNIT, build, [[Chunk(0, range(70), 0, range(5))]], randn(70, 1))
    assert torch.equal(ours, weight.float())


def test_a_row_that_is_not_finite_harms_no_other():
    x = randn(20, 77)
    x[1, 40], x[17] = torch.nan, torch.inf
    ((ours, _),) = products(Linear(randn(45, 77).bfloat16()), x, [20])
    assert (~ours.isfinite().all(dim=1)).nonzero().flatten().tolist() == [1, 17]


def test_experts_equal_their_dense_layers():
    ups = [Linear(randn(e + 1, 48, 40)[0].bfloat16(), None, "silu", True) for e in range(3)]
    downs = [Linear(randn(e + 1, 40, 24)[0].bfloat16()) for e in range(3)]
    x, logits = randn(100, 40), randn(100, 3)

    def build(k):
        layer = Experts(k.matrices.load_experts(ups), k.matrices.load_experts(downs), 1, normalize=True)
        return lambda ops, x: ops.experts(x, ops.wrap(logits), layer)

    each = [products(down, products(up, x, [100])[0][0], [100])[0][0] for up, down in zip(ups, downs, strict=True)]
    assert torch.equal(on_both(ON_UNIT, build, rows_of(100), x)[0], torch.stack(each)[logits.argmax(1), range(100)])


@pytest.mark.parametrize(
    ("layer", "width"),
    [
        (Attention(6, 2, 64, 1 / 8), 640),
        (Attention(6, 2, 40, 1 / 6, window=100), 400),
        (Attention(3, 1, 56, 1 / 7, latent=40), 224),
    ],
    ids=["plain", "window", "latent"],
)
def test_attention_is_near_the_reference_and_the_same_bits_however_it_is_cut(layer, width):
    def build(k):
        own = k.add_attention(layer)
        return lambda ops, qkv: ops.attention(qkv, own, None)

    x, blocks = randn(401, width), torch.randperm(80, generator=torch.Generator().manual_seed(0)).tolist()[:30]
    whole, expected = on_both(ON_UNIT, build, [[Chunk(0, [0] * 401, 0, blocks)]], x)
    assert (whole - expected).abs().max() < 2e-2
    assert not torch.equal(whole, on_both(replace(ON_UNIT, bfloat16_products=False), build, rows_of(401), x)[0])
    for start, count in (400, 1), (380, 1), (363, 5), (135, 140):
        steps = [[Chunk(0, [0] * start, 0, blocks)], [Chunk(0, [0] * count, start, blocks)]]
        assert torch.equal(on_both(ON_UNIT, build, steps, x)[0], whole[start : start + count])


@pytest.mark.parametrize("family", ["llama", pytest.param("mixtral", marks=pytest.mark.long)])
def test_logits_are_the_same_bits_under_any_batch_chunking_and_thread_count(tmp_path, family):
    model, prompts = make_checkpoint(tmp_path, family, "bfloat16"), [PROMPTS[0][:270], *PROMPTS[1:]]
    with open_runner(model, threads=1, cpu_products="bfloat16", kv_cache_dtype="auto") as runner:
        alone = [all_logits(runner, [prompt], chunk=512)[0] for prompt in prompts]
        assert runner.footprint.kernels == MATRIX_UNIT
    for threads, chunk in (2, 1), (16, 7), (2, 150):
        with open_runner(model, threads=threads, cpu_products="auto", kv_cache_dtype="auto") as runner:
            assert all(map(torch.equal, all_logits(runner, prompts, chunk, seed=chunk), alone))


@pytest.mark.skipif(not AMX, reason="only AMX has integer tiles")
@pytest.mark.parametrize(
    "form",
    [
        "Q4_K",
        "Q6_K",
        *(pytest.param(form, marks=pytest.mark.long) for form in ("Q4_0", "Q5_1", "int8", "AWQ", "MXFP4")),
    ],
)
def test_integer_tiles_give_the_vectors_bits(form):
    parts = [random_quantized(form, 70, 512, torch.Generator().manual_seed(seed)) for seed in range(2)]
    square = [random_quantized(form, 512, 70, torch.Generator().manual_seed(seed)) for seed in range(2)]
    x, logits, results = randn(200, 512), randn(200, 2), []

    def build(k):
        layer = Experts(*(k.matrices.load_experts(list(map(Linear, each))) for each in (parts, square)), 1, True)
        return lambda ops, x: ops.experts(x, ops.wrap(logits), layer)

    for fewest in 1, matrix_unit.NEVER:
        with mock.patch.object(backend, "LINEAR_METHODS", [QuantizedLinear(lambda *_, fewest=fewest: fewest)]):
            dense = [ours for ours, _ in products(Linear(parts[0]), x, (200, 25, 1))]
            results.append([*dense, on_both(ON_UNIT, build, rows_of(200), x)[0]])
    assert all(map(torch.equal, *results))
    if MATRIX_UNIT == "amx-model":
        assert matrix_unit.rows_for_tiles(parts[0].format, parts[0].block) == 8
