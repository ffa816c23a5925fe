"""The whole engine on the gpu kernels."""

import pytest
import torch

from tests.gpu.toy import CONTROLS, Toy

pytestmark = pytest.mark.gpu
long = pytest.mark.long
LIMITS = {"float32": 2e-3, "float16": 0.05, "int8": 0.15, "fp8": 0.3, "bfloat16": 0.4}  # on a token's log-probability
HALF = {"dtype": "float16"}
CRAMPED = {"swap_space": 0.1, "num_blocks": 2}


@pytest.fixture
def toy(tmp_path, device):
    return Toy(tmp_path, device)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"attn": "torch"},
        *(
            pytest.param(settings, marks=long)
            for settings in (
                HALF,
                {"dtype": "bfloat16"},
                HALF | {"quantization": "int8", "kv_cache_dtype": "int8"},
                HALF | {"quantization": "fp8"},
                HALF | {"quantization": "int4"},
                HALF | {"attn": "flash-attn"},
                {"kernels": "reference"},
                {"tensor_parallel_size": 2},
                {"pipeline_parallel_size": 2},
                {"in_process": False},
                {"tuning_seconds": 20},
                HALF | {"kv_cache_dtype": "fp8"},
            )
        ),
    ],
    ids=str,
)
def test_it_generates_the_references_tokens(device, toy, settings):
    if settings.get("quantization") == "int4":
        pytest.importorskip("numba")
    if settings.get("dtype") == "bfloat16" and not device.bfloat16:
        pytest.skip("needs bfloat16")
    if settings.get("attn") == "flash-attn" and device.type != "cuda":
        pytest.skip("needs CUDA")
    if device.real and device.count < 2 and any("parallel" in name for name in settings):
        pytest.skip("needs two devices")
    error, _ = device.run(toy.error, settings)
    assert error <= LIMITS[settings.get("kv_cache_dtype", settings.get("dtype", "float32"))]


@long
@pytest.mark.parametrize(
    "drafts",
    [
        {"num_draft_tokens": 3},
        {"self_draft": True, "speculative_config": {"quantization": "int8", "prompt_lookup_min": 99}},
    ],
    ids=["n-grams", "a draft model"],
)
def test_drafts_under_preemption(device, tmp_path, drafts):
    error, stats = device.run(Toy(tmp_path, device, crowded=True).error, {"num_draft_tokens": 3} | drafts | CRAMPED)
    assert error <= LIMITS["float32"] and stats.drafted_tokens and stats.preemptions


@long
@pytest.mark.parametrize("other", [{"enforce_eager": True}, {"kernels": "reference"}], ids=str)
def test_graphs_and_the_sampler_change_no_token(device, toy, other):
    ours, theirs = (device.run(toy.scored, settings) for settings in ({}, other))
    assert [one.token for one in ours] == [one.token for one in theirs]
    assert [one.logprob for one in ours] == pytest.approx([one.logprob for one in theirs], abs=1e-3)


@long
def test_only_the_fixed_order_gives_the_same_bits_under_any_load(device, toy):
    dtype, alone = "bfloat16" if device.bfloat16 else "float32", {"max_num_seqs": 1, "max_num_batched_tokens": 13}
    for fixed in (True, False):
        settings = {"dtype": dtype, "batch_invariant": fixed}
        assert (device.run(toy.scored, settings) == device.run(toy.scored, settings | alone)) == fixed


def compiled_while_serving(toy):
    """torch can raise at any wait for a whole stream. The step's own wait is for an event, which it allows."""
    from triton import knobs

    compiled = []
    with toy.engine() as engine, knobs.runtime.scope():
        knobs.runtime.jit_post_compile_hook = lambda **about: compiled.append(about["fn"].name)
        torch.cuda.set_sync_debug_mode("error")
        try:
            toy.run(engine, CONTROLS)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return compiled


def test_serving_compiles_nothing_and_has_no_hidden_wait(device, toy):
    if device.type != "cuda":
        pytest.skip("needs CUDA")
    assert device.run(compiled_while_serving, toy) == []
