"""Each dialect, as its producer writes it, against transformers on the producer's dequantized weights."""

import functools
import json

import pytest
import torch

from tests.checkpoints import edit_json, load_oracle, make_checkpoint, oracle_logits
from tests.models.quantized import producers
from tests.models.quantized.conftest import SHAPE
from tests.models.ranks import open_ranks
from tests.models.test_loading import edit_tensors, refusal
from tests.runner.driver import all_logits, random_tokens

PROMPT = random_tokens(40)
SCHEMES = ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8", "FP8_DYNAMIC", "MXFP4A16", "NVFP4A16"]


def check(model, twin, rounding=1e-4, **settings):
    """The reference kernels use the very weights. The CPU's also round activations to 8 bits."""
    expected = oracle_logits(load_oracle(twin), PROMPT).log_softmax(dim=1)
    for kernels, tp, pp, limit in [("reference", 1, 1, rounding), ("reference", 2, 2, rounding), ("cpu", 2, 1, 0.05)]:
        with open_ranks(model, tp, pp, kernels=kernels, dtype="float32", **settings) as ranks:
            found = all_logits(ranks, [PROMPT], chunk=33)[0].log_softmax(dim=1)
        assert (found - expected).abs().mean() < limit, (kernels, tp)


@pytest.fixture(scope="module")
def rounded(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("auto-round")
    producers.auto_round(source, folder, producers.AUTO_ROUND)
    return folder


@pytest.mark.parametrize(
    ("name", "flag"), [("awq", "awq_marlin"), ("gptq", "gptq"), ("gptq-8", None), ("llm-compressor", None)]
)
def test_auto_rounds_checkpoints(rounded, name, flag):
    check(rounded / name, rounded / f"{name}-twin", rounding=0.01, quantization=flag)  # its scales are float16


def test_a_bias_of_zeros_that_the_model_lacks_is_excused_and_no_other(rounded, tmp_path):
    def with_bias(value):
        bias = {"model.layers.0.mlp.down_proj.bias": torch.full((SHAPE["hidden_size"],), value)}
        return producers.rewritten(model, tmp_path / str(value), lambda tensors: tensors.update(bias))

    model, twin = rounded / "gptq", rounded / "gptq-twin"
    check(with_bias(0.0), twin, rounding=0.01)
    assert "no place for model.layers.0.mlp.down_proj.bias" in refusal(with_bias(0.5))


def test_gptq_with_act_order_in_its_second_format(rounded, tmp_path):
    check(*producers.act_order(rounded / "gptq", rounded / "gptq-twin", tmp_path), rounding=0.01)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_compressed_tensors(source, tmp_path, scheme):
    check(*producers.compressed_tensors(source, tmp_path, scheme))


@pytest.mark.long
@pytest.mark.parametrize("recipe", ["FP8_DEFAULT_CFG", "NVFP4_DEFAULT_CFG"])
def test_modelopts_export(source, tmp_path, recipe):
    pytest.importorskip("modelopt")
    check(*producers.modelopt(source, tmp_path, recipe))


def test_fp8_in_blocks(source, tmp_path):
    check(*producers.block_fp8(source, tmp_path), quantization="fp8")


def test_experts_in_fp8(tmp_path):
    shape = SHAPE | {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 192}
    check(*producers.block_fp8(make_checkpoint(tmp_path / "source", "qwen3_moe", **shape), tmp_path))


EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
LATENT = {"n_routed_experts": 2, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "q_lora_rank": 128}
LATENT |= {
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "head_dim": 64,
    "num_key_value_heads": 4,
}
DELTA = {"num_experts": 2, "shared_expert_intermediate_size": 128, "full_attention_interval": 2, "head_dim": 64}
DELTA |= {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}


@pytest.mark.parametrize(
    ("kind", "shape"), [("deepseek_v3", LATENT), ("qwen3_5_moe_text", DELTA), ("qwen3_next", DELTA)]
)
def test_latent_and_recurrent_layers_in_fp8(tmp_path, kind, shape):
    check(*producers.block_fp8(make_checkpoint(tmp_path / "source", kind, **SHAPE | EXPERTS | shape), tmp_path))


def test_whole_experts_on_each_rank_need_no_cut_through_a_block(tmp_path):
    shape = SHAPE | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    source = make_checkpoint(tmp_path / "source", "qwen3_moe", **shape)
    check(*producers.block_fp8(source, tmp_path), enable_expert_parallel=True)


@pytest.mark.parametrize(
    ("kind", "shape", "write"),
    [
        ("olmo2", {}, functools.partial(producers.compressed_tensors, scheme="W4A16")),
        ("olmo2", {}, functools.partial(producers.compressed_tensors, scheme="NVFP4A16")),
        ("olmoe", {"num_experts": 3, "num_experts_per_tok": 2, "num_key_value_heads": 4}, producers.block_fp8),
        ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 2}, producers.mxfp4_experts),
    ],
    ids=["int4", "nvfp4", "fp8 experts", "mxfp4 experts"],
)
def test_a_quantized_model_on_transformers_code(tmp_path, kind, shape, write):
    model, twin = write(make_checkpoint(tmp_path / "source", kind, **SHAPE | shape), tmp_path)
    expected = oracle_logits(load_oracle(twin), PROMPT).log_softmax(dim=1)
    for kernels, limit in (("reference", 1e-4), ("cpu", 0.05)):
        with open_ranks(model, kernels=kernels, dtype="float32", model_impl="transformers") as ranks:
            assert (all_logits(ranks, [PROMPT])[0].log_softmax(dim=1) - expected).abs().mean() < limit
            assert ranks.capabilities.chunking == (kind != "gpt_oss")  # whose attention has sinks
            assert kernels != "cpu" or ranks.footprint.weight_bytes < 0.7 * (twin / "model.safetensors").stat().st_size


def test_gpt_oss_experts_in_mxfp4(tmp_path):
    shape = SHAPE | {"num_local_experts": 2, "num_experts_per_tok": 2, "sliding_window": 24}
    check(*producers.mxfp4_experts(make_checkpoint(tmp_path / "source", "gpt_oss", **shape), tmp_path))


@pytest.mark.parametrize(("method", "limit"), [("int4", 0.4), ("fp8", 0.15)])
def test_quantizing_at_load_stays_near_the_model_and_shrinks_it(source, method, limit):
    found, sizes = [], []
    for settings in ({"dtype": "float16"}, {"quantization": method}, {"quantization": method, "tp": 2}):
        with open_ranks(source, **settings) as ranks:
            found.append(all_logits(ranks, [PROMPT])[0].log_softmax(dim=1))
            sizes.append(ranks.footprint.weight_bytes)
    assert all(0 < (each - found[0]).abs().mean() < limit for each in found[1:])
    assert sizes[1] < sizes[0] * {"int4": 0.36, "fp8": 0.55}[method]


LAYER = "model.layers.1.mlp.down_proj"


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda t: t.pop(f"{LAYER}.scales"), f"no tensor {LAYER}.scales"),
        (lambda t: t.update({f"{LAYER}.qweight": t[f"{LAYER}.qweight"][1:]}), f"{LAYER}.qweight has shape"),
        (lambda t: t.update({f"{LAYER}.qzeros": t[f"{LAYER}.qzeros"].float()}), f"{LAYER}.qzeros is torch.float32"),
        (lambda t: t[f"{LAYER}.scales"][0].fill_(torch.nan), f"{LAYER}.weight has a scale or a weight that is not"),
        (lambda t: t[f"{LAYER}.g_idx"].fill_(6), f"{LAYER}.g_idx names a group outside 0 to 5"),
    ],
)
def test_an_inconsistent_tensor_is_named(rounded, tmp_path, change, named):
    model = producers.rewritten(rounded / "gptq", tmp_path / "model", lambda _: None)
    edit_tensors(model, change)
    assert named in (message := refusal(model)) and str(model) in message


@pytest.mark.parametrize(
    ("settings", "flag", "named"),
    [
        ({"quant_method": "bitsandbytes"}, None, "the method bitsandbytes is not read"),
        ({"bits": 3}, None, "bits 3 is not read"),
        ({"checkpoint_format": "marlin"}, None, "checkpoint_format 'marlin' is not read"),
        ({}, "awq", "awq contradicts"),
        ({}, "int4", "int4 contradicts"),
    ],
)
def test_an_unknown_or_contradicted_method_is_named(rounded, tmp_path, settings, flag, named):
    model = producers.rewritten(rounded / "gptq", tmp_path / "model", lambda _: None)
    stored = json.loads((model / "config.json").read_text())["quantization_config"]
    edit_json(model / "config.json", quantization_config=stored | settings)
    assert named in refusal(model, quantization=flag)


def test_naming_a_dialect_for_a_plain_checkpoint_is_refused(source):
    assert "is not quantized" in refusal(source, quantization="awq")
