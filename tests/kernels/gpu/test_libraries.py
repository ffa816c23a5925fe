"""The calls into libraries that only a card can run.

Each goes through torch's own checks on fake tensors, and then to a stand-in that does what its documentation says.
"""

import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from halimede.kernels.gpu.card import CardProperties
from halimede.kernels.gpu.choice import Size
from tests.elsewhere import interpreted
from tests.gpu.cases import EXPERTS, GATED, attention, product

HOPPER = CardProperties("NVIDIA H100", 90, 132, 227 << 10, interpreted=True)


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, causal, window_size, block_table
):
    starts, key_starts, longest, longest_keys = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    assert k.shape[1] % 256 == 0 and starts.dtype == key_starts.dtype == block_table.dtype == torch.int32
    assert causal and longest >= starts.diff().max() and longest_keys >= key_starts.diff().max()
    out = []
    for queries, length, table in zip(q.split(starts.diff().tolist()), key_starts.diff(), block_table, strict=True):
        keys, values = (x[table].flatten(0, 1)[:length].repeat_interleave(q.shape[1] // k.shape[2], 1) for x in (k, v))
        back = torch.arange(length - len(queries), length)[:, None] - torch.arange(length)
        hidden = (back < 0) | ((back > window_size[0]) & (window_size[0] >= 0))
        scores = torch.einsum("qhd,khd->hqk", queries.float(), keys.float()) * softmax_scale
        out.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), values.float()))
    return torch.cat(out).to(q.dtype)


def varlen_attn(q, k, v, starts, key_starts, max_q, max_k, causal, scale, window, gqa, used, table, num_splits):
    assert gqa and num_splits == 1 and window[1] == 0 and torch.equal(used, key_starts.diff())
    return flash_attn_varlen_func(q, k, v, starts, key_starts, max_q, max_k, scale, True, window, table), None, None


def scaled_mm(a, b, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None, *, out):
    """The strides are checked only in the CUDA build, by `is_blockwise_1x128_scaling`."""
    assert out.shape == (len(a), b.shape[1]) and out.is_contiguous() and out.dtype == out_dtype and bias is None
    if len(scale_b) > 1:
        assert scale_a.stride() == (1, len(a)) and scale_b.stride() == (b.shape[1], 1) and len(a) % 4 == 0
    block = len(b) // len(scale_b)
    left, right = a.float() * scale_a.repeat_interleave(block, 1), b.float() * scale_b.repeat_interleave(block, 0)
    return out.copy_(left @ right)


def grouped_mm(a, b, ends):
    parts = a.tensor_split(ends[:-1].tolist())
    return torch.cat([rows.float() @ weight.float() for rows, weight in zip(parts, b, strict=True)]).to(a.dtype)


STAND_INS = {"_varlen_attn": varlen_attn, "_scaled_mm": scaled_mm, "_grouped_mm": grouped_mm}


class Libraries(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.called = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name, kwargs = operation.overloadpacket.__name__, kwargs or {}
        if name not in STAND_INS:
            return operation(*args, **kwargs)
        self.called.add(name)
        kind = torch.bfloat16  # which the interpreter cannot multiply, and which `grouped_mm` insists on

        def fake(x):
            dtype = kind if name == "_grouped_mm" and x.is_floating_point() else x.dtype
            return torch.empty_strided(x.shape, x.stride(), dtype=dtype, device="meta")

        operation.overloadpacket.default(*tree_map_only(torch.Tensor, fake, args))
        return STAND_INS[name](*args, **kwargs)


def error_of(case, size, rows, name):
    from halimede.kernels.gpu.linear import floats
    from halimede.runner.tuning.trials import make_trial

    package = SimpleNamespace(__spec__=ModuleSpec("flash_attn", None), flash_attn_varlen_func=flash_attn_varlen_func)
    sys.modules["flash_attn"] = package
    try:
        trial = make_trial(case, torch.device("cpu"), HOPPER)
        if name == "grouped_mm":
            offered = mock.Mock(return_value=[floats.Candidate(name, floats._grouped)])
            trial.kernels.selector.candidates = offered
        trial.use(size, name)
        with Libraries() as libraries:
            return trial.check(size, rows)[0], libraries.called
    finally:
        del sys.modules["flash_attn"]


@pytest.mark.parametrize("size", [Size(4), Size(128, prompt=True)], ids=str)
@pytest.mark.parametrize("window", [0, 70])
@pytest.mark.parametrize("name", ["flash_attn", "varlen_attn"])
def test_attention_is_given_the_right_pages_lengths_and_window(name, window, size):
    case = attention("float16", False, block_size=256, window=window)
    error, called = interpreted(error_of, case, size, min(size.rows, 30), name)
    assert error <= 1 and called == ({"_varlen_attn"} if name == "varlen_attn" else set())


@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize(
    "options", [{"block": 512}, {"block": 512, "biased": True, **GATED}, {}, {"prequantized": True, **GATED}], ids=str
)
def test_scaled_mm_is_given_scales_by_channel_and_by_block(options, rows):
    error, called = interpreted(error_of, product("float16", False, "fp8", **options), Size(16), rows, "fp8 scaled_mm")
    assert error <= 1 and called == {"_scaled_mm"}


@pytest.mark.parametrize("options", [{}, {"shared_input": True, "biased": True, **GATED}], ids=str)
def test_grouped_mm_is_given_each_experts_rows(options):
    case = product("float16", False, inputs=64, **EXPERTS, **options)
    error, called = interpreted(error_of, case, Size(16), 16, "grouped_mm")
    assert error <= 1 and called == {"_grouped_mm"}


def test_the_symmetric_all_reduce_exists_as_it_is_called():
    import torch.distributed._symmetric_memory

    schema = torch.ops.symm_mem.two_shot_all_reduce_.default._schema
    assert [argument.name for argument in schema.arguments] == ["input", "reduce_op", "group_name"]
