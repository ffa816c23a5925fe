"""A new kernel is one file and one line of registration. Matrices are known by name, and can be read again."""

from contextlib import closing
from functools import partial
from unittest import mock

import pytest
import torch

from halimede.kernels.backend import Body
from halimede.kernels.batch import StepContext
from halimede.kernels.cpu import backend as cpu
from halimede.kernels.layers import Linear
from halimede.kernels.reference.backend import ReferenceKernels
from halimede.kernels.weights.formats import LazyWeight
from halimede.kernels.weights.quantize import to_int8
from halimede.protocol.cache import CacheGroup
from halimede.runner.step.batch import BatchLimits, BatchWriter
from tests.checkpoints import make_checkpoint
from tests.elsewhere import interpreted
from tests.kernels.test_cpu import BF16, randn
from tests.kernels.throwaway.attention import LoopAttention
from tests.kernels.throwaway.linear import RowMajorLinear
from tests.runner.driver import all_logits, open_runner, random_tokens

PROMPTS = [random_tokens(20), random_tokens(3)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("one"), num_hidden_layers=1)


def logits(model, **settings):
    with open_runner(model, **settings) as runner:
        return torch.cat(all_logits(runner, PROMPTS, chunk=16)), runner.model.decoder.blocks[0].attention


def test_a_linear_method(model, monkeypatch):
    expected, _ = logits(model)
    monkeypatch.setattr(cpu, "LINEAR_METHODS", [RowMajorLinear(), *cpu.LINEAR_METHODS])
    found, attention = logits(model)
    assert attention.out.segments[0].weights.method == "row-major"
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def with_loop_attention(model):
    from halimede.kernels.gpu import backend as gpu

    with mock.patch.object(gpu, "ATTENTION_BACKENDS", [LoopAttention(), *gpu.ATTENTION_BACKENDS]):
        found, attention = logits(model, kernels="gpu", enforce_eager=True)
    return found.numpy(), attention.core.backend


def test_an_attention_backend(model):
    found, name = interpreted(with_loop_attention, model)
    assert name == "loop"
    torch.testing.assert_close(torch.from_numpy(found), logits(model)[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("make", [partial(cpu.CpuKernels, threads=1), ReferenceKernels], ids=["cpu", "reference"])
@pytest.mark.parametrize("stored", [torch.Tensor.half, to_int8], ids=["float16", "int8"])
def test_a_second_load_packs_a_matrix_where_the_first_lies(make, stored):
    values, x = randn(40, 64), randn(2, 64)
    writer, precision = BatchWriter(BatchLimits(2, 2, (CacheGroup.full(16, 16),), 1)), type(BF16)(*[torch.float16] * 2)
    layer = Linear(LazyWeight("proj.weight", (40, 64), lambda: [stored(values)]))
    with closing(make(writer.batch, precision)) as kernels, closing(make(writer.batch, precision)) as second:
        matrix = kernels.matrices.load(layer)
        step = kernels.compile(lambda ops: Body([ops.linear(ops.wrap(x), matrix)]), torch.empty(0))
        values.neg_()
        second.matrices.memory.reuse(kernels.matrices.memory)
        second.matrices.load(layer)
        (found,) = step(StepContext(2, 2)).outputs
    assert (found - x @ values.T).norm() < 0.02 * found.norm()
