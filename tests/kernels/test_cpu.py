"""The CPU kernels against the torch reference, and their promise of the same bits under any batching."""

import os
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from functools import partial

import pytest
import torch

from halimede.kernels.backend import Body, Precision
from halimede.kernels.cpu.backend import CpuKernels
from halimede.kernels.cpu.runtime.target import HOST, TARGET, TARGETS
from halimede.kernels.layers import Attention, Linear, Norm, Rope
from halimede.kernels.moe import Experts
from halimede.kernels.reference.backend import ReferenceKernels
from halimede.kernels.weights.quantize import to_int8
from halimede.protocol.cache import CacheGroup
from halimede.protocol.step import Chunk
from halimede.runner.step.batch import BatchLimits, BatchWriter
from tests.runner.driver import all_logits, open_runner, random_tokens

PROMPTS = [random_tokens(count, seed=count) for count in (530, 3, 100)]
BF16 = Precision(torch.bfloat16, torch.float32)
IN_BOTH_FORMATS = pytest.mark.parametrize("stored", [torch.Tensor.bfloat16, to_int8], ids=["bf16", "int8"])


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def on_both(precision, build, chunks, x, block_size=16):
    """The last step's result on each back end. `build(k)` loads, and gives a function of `ops` and of rows of `x`."""
    results = []
    for make in (partial(CpuKernels, threads=2), ReferenceKernels):
        writer = BatchWriter(BatchLimits(len(x), 4, (CacheGroup.full(block_size, 1024),), 1))
        with closing(make(writer.batch, precision)) as k:
            operation, rows = build(k), x.clone()
            cache = torch.full((80, k.layout.block_bytes), 255, dtype=torch.uint8)  # NaN wherever nothing was written
            run = k.compile(lambda ops, operation=operation, rows=rows: Body([operation(ops, ops.wrap(rows))]), cache)
            for step in chunks:
                rows.copy_(x.roll(-step[0].start, 0))
                result = run(writer.write_chunks(step)).outputs[0].clone()
        results.append(result)
    return results


def in_8_bits(x):
    """Rows that int8's activations hold exactly: in each group of 32, whole multiples of its largest / 127."""
    groups = torch.nn.functional.pad(x, (0, -x.shape[1] % 32)).unflatten(1, (-1, 32))
    scales = groups.abs().amax(dim=-1, keepdim=True) / 127
    return ((groups / scales).round() * scales).flatten(1)[:, : x.shape[1]].contiguous()


def rows_of(count):
    return [[Chunk(0, [0] * count, 0, range(64))]]


@IN_BOTH_FORMATS
@pytest.mark.parametrize(("activation", "gated"), [(None, False), ("silu", True), ("gelu_tanh", False), ("relu", True)])
@pytest.mark.parametrize("rows", [1, 7, 130])
def test_dense_layers(stored, activation, gated, rows):
    dense = Linear(stored(randn(2 * 45, 77)), randn(2 * 45), activation, gated, scale=0.3)

    def build(k):
        matrix = k.matrices.load(dense)
        return lambda ops, x: ops.linear(x, matrix)

    x = 5 * randn(130, 77)
    ours, _ = on_both(BF16, build, rows_of(rows), x)
    _, expected = on_both(BF16, build, rows_of(rows), in_8_bits(x) if stored is to_int8 else x)
    assert (ours - expected).abs().max() < 1e-6 * expected.abs().max()


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_int8_activations_pass_on_what_is_not_finite_in_its_row_alone(value):
    x = randn(3, 77)
    x[1, 40], x[2] = value, 0

    def build(k):
        matrix = k.matrices.load(Linear(to_int8(randn(45, 77))))
        return lambda ops, x: ops.linear(x, matrix)

    ours, _ = on_both(BF16, build, rows_of(3), x)
    assert ours[0].isfinite().all() and ours[1].isnan().all() and not ours[2].any()


@IN_BOTH_FORMATS
def test_embedding_reads_the_packed_table_and_gives_zeros_outside_it(stored):
    def build(k):
        table = k.matrices.load(Linear(stored(randn(37, 70))))
        return lambda ops, _: ops.embed(table, ops.batch.token_ids, first=5, scale=3.0)

    ours, expected = on_both(BF16, build, [[Chunk(0, range(50), 0, range(4))]], randn(50, 1))
    assert torch.equal(ours, expected) and ours[5:42].any(dim=1).all() and not ours[42:].any()


def awkward_weights(kind):
    """Outputs of very different sizes, with weights far below their output's largest."""
    weight = randn(70, 400) * 2.0 ** torch.arange(-35, 35)[:, None]
    weight[::3, 5], weight[4] = 0, 0
    weight[:, 201] *= 2.0 ** -torch.arange(70)
    weight[69, 399] = 1e-20
    if kind == "pruned":
        weight[:, ::2] = 0
    if kind == "nearly denormal":
        weight[9] = 1e-38
    return weight.bfloat16()


@pytest.mark.parametrize(("kind", "bits"), [("ordinary", 12), ("pruned", 16), ("nearly denormal", 16)])
def test_compact_weights_lose_nothing(kind, bits):
    weight = awkward_weights(kind)

    def build(k):
        table = k.matrices.load(Linear(weight))
        assert not isinstance(k, CpuKernels) or k.matrices.memory.bytes == 96 * 400 * bits // 8
        return lambda ops, _: ops.embed(table, ops.batch.token_ids)

    ours, _ = on_both(BF16, build, [[Chunk(0, range(70), 0, range(5))]], randn(70, 1))
    assert torch.equal(ours, weight.float())


def test_compact_products_count_the_smallest_weights_and_are_the_same_bits_for_any_number_of_rows():
    weight, x = awkward_weights("ordinary"), randn(130, 400)
    x[0], x[0, 201], x[1], x[1, 5] = 0, 1, 0, 1

    def build(k):
        matrix = k.matrices.load(Linear(weight))
        return lambda ops, x: ops.linear(x, matrix)

    results = [on_both(BF16, build, rows_of(rows), x)[0] for rows in (130, 33, 7, 1)]
    assert all(torch.equal(result, results[0][: len(result)]) for result in results)
    error = (results[0] - x.double() @ weight.double().T).abs()
    largest = weight.float().abs().amax(dim=1)
    assert (error <= 2e-5 * largest).all() and (error[:2] <= 2**-38 * largest).all()


@pytest.mark.parametrize("centred", [False, True])
def test_norms(centred):
    def build(k):
        norm = Norm(randn(70), 1e-5, randn(1, 70)[0] if centred else None)
        return lambda ops, x: ops.add(*ops.add_norm(x, ops.add(x, x), norm))

    torch.testing.assert_close(*on_both(BF16, build, rows_of(20), randn(20, 70) + 3))


@IN_BOTH_FORMATS
@pytest.mark.parametrize("rows", [1, 300])
def test_experts(stored, rows):
    ups = [Linear(randn(e + 1, 48, 40)[0].bfloat16(), None, "silu", True) for e in range(3)]
    downs = [Linear(randn(e + 1, 40, 24)[0].bfloat16()) for e in range(3)]
    for e, up in enumerate(ups):
        up.weight[e, e] = up.weight[40, 2 * e] = 0  # strays of the compact format
    ups, downs = ([replace(layer, weight=stored(layer.weight)) for layer in layers] for layers in (ups, downs))
    x, logits = randn(300, 40), randn(300, 3)

    def build(k):
        layer = Experts(k.matrices.load_experts(ups), k.matrices.load_experts(downs), 2, normalize=rows == 1)
        return lambda ops, x: ops.experts(x, ops.wrap(logits), layer)

    def build_one(k, e):
        up, down = k.matrices.load(ups[e]), k.matrices.load(downs[e])
        return lambda ops, x: ops.linear(ops.linear(x, up), down)

    ours, expected = on_both(BF16, build, rows_of(rows), x)
    if stored is to_int8:  # the reference does not round activations, so the experts are held to the dense layers
        each = [on_both(BF16, partial(build_one, e=e), rows_of(rows), x)[0] for e in range(3)]
        shares, chosen = logits[:rows].softmax(dim=1).topk(2)
        shares = shares / shares.sum(dim=1, keepdim=True) if rows == 1 else shares
        expected = (torch.stack(each, dim=1)[torch.arange(rows)[:, None], chosen] * shares[..., None]).sum(dim=1)
    assert (ours - expected).abs().max() < 2e-6 * expected.abs().max()


@pytest.mark.parametrize(
    ("cache", "tolerance"), [(torch.float32, 2e-5), (torch.float16, 1e-3), (torch.bfloat16, 1e-2), (torch.int8, 1e-2)]
)
@pytest.mark.parametrize(
    ("dim", "window", "block_size", "last"), [(64, None, 16, 1), (40, 100, 48, 5), (80, 300, 16, 60)]
)
def test_attention(cache, tolerance, dim, window, block_size, last):
    def build(k):
        norms = (Norm(randn(dim), 1e-6), Norm(randn(1, dim)[0], 1e-6)) if window else (None, None)
        layer = k.add_attention(Attention(6, 2, dim, dim**-0.5, window, *norms))
        angles = randn(1024, 12)
        rope = Rope(torch.cat([angles.cos(), angles.sin()], dim=1), torch.zeros(24, dtype=torch.int32))
        return lambda ops, qkv: ops.attention(qkv, layer, ops.rotary(rope))

    blocks = torch.randperm(80, generator=torch.Generator().manual_seed(0)).tolist()
    long, short = blocks[: 640 // block_size], blocks[-1:]
    first = [Chunk(0, [0] * 510, 0, long)]
    second = [Chunk(0, [0] * last, 510, long), Chunk(1, [0] * 3, 0, short)]
    ours, expected = on_both(Precision(torch.bfloat16, cache), build, [first, second], randn(510, 10 * dim), block_size)
    assert (ours - expected).abs().max() < tolerance


def test_a_torch_operation_cannot_slip_into_a_recording():
    with pytest.raises(TypeError):
        on_both(BF16, lambda k: lambda ops, x: torch.relu(x), rows_of(1), randn(1, 4))


FORMATS = [{"kv_cache_dtype": "float16"}, {"kv_cache_dtype": "int8", "quantization": "int8"}]
FORMATS = [formats | {"cpu_products": "float32"} for formats in [*FORMATS, {"quantization": "int4"}]]


@pytest.mark.parametrize("formats", FORMATS, ids=["16-bit", "int8", "int4"])
def test_logits_are_the_same_bits_under_any_batch_chunking_block_size_and_thread_count(tiny_model, formats):
    with open_runner(tiny_model, threads=1, max_num_batched_tokens=1024, **formats) as runner:
        alone = [all_logits(runner, [prompt], chunk=1024)[0] for prompt in PROMPTS]
    for threads, chunk, block_size in [(2, 1, 16), (3, 7, 32), (2, 150, 128)]:
        with open_runner(tiny_model, threads=threads, block_size=block_size, **formats) as runner:
            assert all(map(torch.equal, all_logits(runner, PROMPTS, chunk, seed=chunk), alone))


def logits_in_each_format(model):
    results = []
    for formats in FORMATS:
        with open_runner(model, **formats) as runner:
            results += all_logits(runner, [PROMPTS[0][:300]], chunk=37) + all_logits(runner, [PROMPTS[2]], chunk=2)
    return results


@pytest.mark.parametrize(
    "target",
    [
        pytest.param(name, marks=[pytest.mark.long] * (name != "avx2"))  # other hosts' tiles are slow to compile
        for name in TARGETS
        if name != TARGET.name and (name != "avx2" or HOST != "neon")
    ],
)
def test_another_hosts_tiles_give_the_same_bits(tiny_model, tmp_path, target):
    code = (
        "import sys, torch; from tests.kernels.test_cpu import TARGET, logits_in_each_format as run;"
        "torch.save((TARGET.name, run(sys.argv[1])), sys.argv[2])"
    )
    environment = os.environ | {"HALIMEDE_CPU_TARGET": target}
    subprocess.run([sys.executable, "-c", code, tiny_model, tmp_path / "out"], env=environment, check=True)
    name, theirs = torch.load(tmp_path / "out")
    assert name == target and all(map(torch.equal, theirs, logits_in_each_format(tiny_model)))
