"""Each quantized form on the CPU kernels, the head's shortlist, and quantizing at load."""

from unittest.mock import Mock

import pytest
import torch

from halimede.kernels.backend import Body
from halimede.kernels.batch import StepContext
from halimede.kernels.cpu import backend
from halimede.kernels.cpu.linear import shortlist
from halimede.kernels.layers import Linear
from halimede.kernels.weights.formats import LazyWeight
from halimede.kernels.weights.quantize import to_fp8, to_searched
from halimede.kernels.weights.samples import FORMS, random_quantized
from halimede.protocol.cache import CacheGroup
from halimede.protocol.step import Chunk
from halimede.runner.step.batch import BatchLimits, BatchWriter
from tests.kernels.test_cpu import BF16, on_both, randn, rows_of


def sample(form, outputs=45, inputs=512):
    return random_quantized(form, outputs, inputs, torch.Generator().manual_seed(0))


def products(weight, x, rows):
    def build(k):
        matrix = k.matrices.load(Linear(weight))
        return lambda ops, x: ops.linear(x, matrix)

    return on_both(BF16, build, rows_of(rows), x)


def exact_in_8_bits(rows, inputs):
    """Whole numbers, of which any 32 that a form may put together hold a 127."""
    return 127.0 * randn(rows, inputs).sign() * (randn(rows + 1, inputs)[1:] > -1)


@pytest.mark.parametrize("form", FORMS)
def test_products_are_those_of_the_dequantized_matrix_and_the_same_bits_for_any_number_of_rows(form):
    weight, x = sample(form), randn(40, 512)
    results = [products(weight, x, rows)[0] for rows in (40, 13, 5, 1)]
    assert all(torch.equal(result, results[0][: len(result)]) for result in results)
    expected = x @ weight.dequantize().T
    assert (results[0] - expected).norm() < 0.01 * expected.norm()

    x = exact_in_8_bits(3, 512)
    expected = x.double() @ weight.dequantize().double().T
    assert (products(weight, x, 3)[0] - expected).abs().max() < 1e-5 * expected.abs().max()


@pytest.mark.parametrize("form", FORMS)
def test_an_embedding_is_read_from_the_packed_form(form):
    weight = sample(form)

    def build(k):
        table = k.matrices.load(Linear(weight))
        return lambda ops, _: ops.embed(table, ops.batch.token_ids)

    ours, _ = on_both(BF16, build, [[Chunk(0, range(45), 0, range(3))]], randn(45, 1))
    torch.testing.assert_close(ours, weight.dequantize(), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("form", [form for form in FORMS if "act-order" not in form])
@pytest.mark.parametrize(("start", "stop"), [(0, 256), (256, 512), (96, 416), (40, 77), (300, 512)])
def test_a_cut_anywhere_keeps_the_values(form, start, stop):
    weight = sample(form)
    assert torch.equal(weight.columns(start, stop).dequantize(), weight.dequantize()[:, start:stop])


def test_the_parts_of_one_matrix_keep_their_own_formats():
    parts = [sample("Q4_K", 40), randn(7, 512).bfloat16(), sample("Q6_K", 33)]
    x = exact_in_8_bits(2, 512)
    ours, _ = products(LazyWeight("qkv", (80, 512), lambda: parts), x, 2)
    expected = x @ torch.cat([parts[0].dequantize(), parts[1].float(), parts[2].dequantize()]).T
    assert (ours - expected).abs().max() < 1e-5 * expected.abs().max()


def test_a_shortlisted_head_finds_the_very_largest_logit_from_few_strips(monkeypatch):
    monkeypatch.setattr("halimede.kernels.cpu.linear.store._ESTIMATE_FROM_BYTES", 0)
    monkeypatch.setattr(shortlist, "Timer", lambda: Mock(start=lambda rows: True))
    weight = randn(8000, 64).bfloat16()
    weight[4000:] = weight[:4000]  # each output has a rival in another strip, which differs by one rounding or none
    weight[4000::2, 0] *= 1 + 2**-7
    writer = BatchWriter(BatchLimits(4, 4, (CacheGroup.full(16, 64),), 4))
    k, x = backend.CpuKernels(writer.batch, BF16, threads=2), torch.empty(4, 64)
    head = k.matrices.load_head(Linear(weight))
    run = k.compile(lambda ops: Body(head=lambda picked: picked.head(picked.wrap(x), head)), torch.empty(0))
    for seed in range(50):
        x.copy_(torch.randn(4, 64, generator=torch.Generator().manual_seed(seed)) * 10.0 ** (seed % 5 - 2))
        results = []
        for greedy in (False, True):
            context = StepContext(tokens=4, sequences=4, picks=4, greedy=greedy)
            results.append(run(context).head(context).clone())
        assert all(map(torch.equal, results[0].max(dim=1), results[1].max(dim=1)))
        assert (results[0] == results[1]).float().mean() < 0.5
    k.close()


def test_a_head_is_shortlisted_only_while_that_is_faster():
    now = 0
    timer = shortlist.Timer(lambda: now)
    for listed_seconds, low, high in ((0.7, 90, 100), (1.5, 0, 10), (0.7, 90, 100)):
        ways = []
        for _ in range(300):
            ways.append(timer.start(1))
            now += listed_seconds if ways[-1] else 1
            timer.stop()
        assert low < sum(ways[-100:]) < high


def test_searched_scales_beat_rounding_to_the_range():
    weight = randn(64, 512) * randn(64, 1).exp()
    groups = weight.view(64, -1, 32)
    low, high = groups.aminmax(dim=-1, keepdim=True)
    step = (high - low) / 15
    plain = (((groups - low) / step).round() * step + low - groups).norm()
    assert (to_searched(weight, 4, mins=True).dequantize() - weight).norm() < 0.97 * plain


@pytest.mark.parametrize("bits", [4, 5, 6])
@pytest.mark.parametrize("value", [0.0, 0.25, -3.0])
def test_a_constant_matrix_of_any_width_keeps_its_value(bits, value):
    weight = torch.full((3, 70), value)
    for quantized in (to_searched(weight, bits, mins=bits == 4), to_fp8(weight)):
        torch.testing.assert_close(quantized.dequantize(), weight, rtol=0.01, atol=0)
