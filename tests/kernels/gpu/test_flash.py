"""The call into the flash-attn package, against a stand-in that does what its documentation says."""

import sys
from dataclasses import replace
from functools import partial
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import torch

from halimede.kernels.backend import Precision
from halimede.runner.selftest.cases import SELF_TESTS
from tests.elsewhere import interpreted


def varlen(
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


def errors():
    from halimede.kernels.gpu.backend import GpuKernels

    make, half = partial(GpuKernels, attn="flash-attn"), Precision(torch.float16, torch.float16)
    trials = [replace(test, block_size=256) for test in SELF_TESTS if test.name.endswith(("window", "long context"))]
    sys.modules["flash_attn"] = SimpleNamespace(__spec__=ModuleSpec("flash_attn", None), flash_attn_varlen_func=varlen)
    try:
        return [test.error(make, torch.device("cpu"), half) for test in trials]
    finally:
        del sys.modules["flash_attn"]


def test_the_package_is_given_the_right_pages_lengths_and_window():
    windowed, long = interpreted(errors)
    assert windowed <= 1 and long <= 1
