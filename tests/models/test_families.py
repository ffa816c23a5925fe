"""Every native family against transformers, and MiniCPM against the plain reference below."""

import functools
import json
import math
import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from halimede import LLM, SamplingParams
from halimede.models.registry import FAMILIES
from halimede.protocol.errors import LoadError
from tests.checkpoints import edit_json, load_oracle, make_checkpoint, oracle_logits
from tests.models.ranks import open_ranks
from tests.runner.driver import all_logits, random_tokens
from tests.servers import ROOT

PROMPTS = [random_tokens(length, seed=length) for length in (150, 67, 1)]  # two are longer than the window
WINDOW = {"sliding_window": 24}
QWEN_WINDOW = {"use_sliding_window": True, **WINDOW}
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 50000.0}}
MIXED = ["sliding_attention", "full_attention", "sliding_attention"]
SCALES = {"scale_emb": 12, "scale_depth": 1.4, "dim_model_base": 16}
LONGROPE = {
    "rope_type": "longrope",
    "original_max_position_embeddings": 64,
    "short_factor": [1.0] * 8,
    "long_factor": [1.0 + index / 2 for index in range(8)],
}
GPT2_SHAPE = {"num_key_value_heads": 4, "n_inner": 136}
DELTA = {
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 20, "linear_value_head_dim": 24},
    **{"layer_types": ["linear_attention", "full_attention", "linear_attention"], "head_dim": 32},
    "rope_parameters": {"rope_type": "default", "rope_theta": 50000.0, "partial_rotary_factor": 0.5},
}
SPARSE = {
    "num_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 40,
    "shared_expert_intermediate_size": 72,
}
YARN = {"rope_type": "yarn", "rope_theta": 50000.0, "factor": 16.0, "original_max_position_embeddings": 64}
GROUPED = {
    **{"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 40, "n_group": 4, "topk_group": 2},
    **{"first_k_dense_replace": 1, "routed_scaling_factor": 1.5, "n_shared_experts": 2},
}
LATENT = {
    **{"kv_lora_rank": 40, "qk_nope_head_dim": 24, "qk_rope_head_dim": 8, "v_head_dim": 20, "num_key_value_heads": 4},
    "rope_parameters": YARN | {"mscale": 0.9, "mscale_all_dim": 0.7},
    **GROUPED,
}
CASES = {
    "llama": {"attention_bias": True, "mlp_bias": True, **ROPE},
    "mistral": {"head_dim": 24, **WINDOW, **ROPE},
    "ministral": {"head_dim": 16, "layer_types": MIXED, **WINDOW, **ROPE},
    "mixtral": {"num_local_experts": 4, **WINDOW, **ROPE},
    "qwen2": {"max_window_layers": 1, **QWEN_WINDOW, **ROPE},
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True, "layer_types": MIXED, **QWEN_WINDOW, **ROPE},
    "qwen3_moe": {
        **{"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 40, "mlp_only_layers": [1]},
        **QWEN_WINDOW,
        **ROPE,
    },
    "ministral3": {"head_dim": 24, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.5}},
    "qwen3_5_text": {"attention_bias": True, "linear_conv_kernel_dim": 3, "tie_word_embeddings": True, **DELTA},
    "qwen3_5_moe_text": DELTA | SPARSE,
    "qwen3_next": {"mlp_only_layers": [1], "norm_topk_prob": False, **DELTA, **SPARSE},
    "deepseek_v2": {"q_lora_rank": None, "topk_method": "group_limited_greedy", **LATENT},
    "deepseek_v3": {"q_lora_rank": 48, "attention_bias": True, **LATENT},
    "kimi_k2": LATENT
    | {"q_lora_rank": 48, "n_group": 1, "topk_group": 1, "qk_rope_head_dim": 16, "rope_interleave": False},
    "gemma3_text": {
        **{"head_dim": 24, "layer_types": MIXED, "query_pre_attn_scalar": 40, **WINDOW},
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 50000.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
        },
    },
    "gpt_oss": {
        **{"head_dim": 16, "num_local_experts": 6, "num_experts_per_tok": 3, "swiglu_limit": 1.5, **WINDOW},
        "rope_parameters": YARN | {"truncate": False},
    },
    "phi3": {
        **{"original_max_position_embeddings": 64, "hidden_size": 128, **WINDOW},
        "rope_parameters": LONGROPE
        | {"rope_theta": 50000.0, "partial_rotary_factor": 0.5, "short_factor": LONGROPE["long_factor"]},
    },
    "internlm3": {"head_dim": 24, "attention_bias": True, "mlp_bias": True, **ROPE},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True, **GPT2_SHAPE},
    "glm": {"head_dim": 16, **ROPE},
    "glm4": {"head_dim": 24, **ROPE},
    "glm4_moe": {"head_dim": 24, "use_qk_norm": True, "attention_bias": True, **GROUPED, **ROPE},
    "minicpm": {"tie_word_embeddings": True, **SCALES},
    "fm9g": {"rope_scaling": LONGROPE, **SCALES},
    "fm9g7b": {"rope_scaling": LONGROPE, "scale_emb": 12, "dim_model_base": 32},
}
MINICPM = ("minicpm", "fm9g", "fm9g7b")
RENAMED = {  # transformers has these under another name, and other keys
    "kimi_k2": ("deepseek_v3", {}),
    "internlm3": ("llama", {"remove": ["attention_bias", "mlp_bias"], "qkv_bias": True, "bias": True}),
}


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """A family's checkpoint, and the logits expected for PROMPTS."""

    @functools.cache
    def build(kind):
        path, config = tmp_path_factory.mktemp(kind), CASES[kind]
        if kind not in MINICPM:
            known, changes = RENAMED.get(kind, (kind, {}))
            oracle = load_oracle(make_checkpoint(path, known, num_hidden_layers=3, **config))
            edit_json(path / "config.json", model_type=kind, **changes)
            return path, [oracle_logits(oracle, prompt) for prompt in PROMPTS]
        # Qwen2's tensors are Llama's with a bias on Q, K and V, which these configs do not mention.
        tied = config.get("tie_word_embeddings", False)
        make_checkpoint(path, "llama" if tied else "qwen2", num_hidden_layers=3, tie_word_embeddings=tied)
        unsaid = ("rope_parameters", "tie_word_embeddings")
        said = {key: value for key, value in config.items() if key not in unsaid}
        edit_json(path / "config.json", remove=unsaid, model_type=kind, rope_theta=50000.0, **said)
        return path, [minicpm_logits(path, prompt) for prompt in PROMPTS]

    return build


def minicpm_logits(path, tokens):
    c, w = json.loads((path / "config.json").read_text()), load_file(path / "model.safetensors")
    layers, heads, hidden = c["num_hidden_layers"], c["num_attention_heads"], c["hidden_size"]
    dim = hidden // heads
    frequencies, gain = c["rope_theta"] ** -(torch.arange(0, dim, 2) / dim), 1
    if rope := c.get("rope_scaling"):
        original = rope["original_max_position_embeddings"]
        frequencies = frequencies / torch.tensor(rope["long_factor"])
        gain = math.sqrt(1 + math.log(c["max_position_embeddings"] / original) / math.log(original))
    turn = gain * torch.exp(1j * torch.arange(len(tokens))[:, None] * frequencies)

    def rotate(x):
        turned = torch.complex(*x.chunk(2, dim=-1)) * turn
        return torch.cat([turned.real, turned.imag], dim=-1)

    def norm(x, name):
        return F.rms_norm(x, (hidden,), w[name + ".weight"], c["rms_norm_eps"])

    def linear(x, name):
        return F.linear(x, w[name + ".weight"], w.get(name + ".bias"))

    table = w["model.embed_tokens.weight"]
    x = table[tokens] * (1 if c["model_type"] == "fm9g7b" else c["scale_emb"])
    depth = c["scale_depth"] / math.sqrt(layers) if "scale_depth" in c else 1
    for layer in (f"model.layers.{index}." for index in range(layers)):
        h = norm(x, layer + "input_layernorm")
        q, k, v = (linear(h, f"{layer}self_attn.{n}_proj").unflatten(1, (-1, dim)).transpose(0, 1) for n in "qkv")
        h = F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True, enable_gqa=True)
        x = x + depth * linear(h.transpose(0, 1).flatten(1), layer + "self_attn.o_proj")
        h = norm(x, layer + "post_attention_layernorm")
        h = F.silu(linear(h, layer + "mlp.gate_proj")) * linear(h, layer + "mlp.up_proj")
        x = x + depth * linear(h, layer + "mlp.down_proj")
    return norm(x, "model.norm") @ w.get("lm_head.weight", table).T * c["dim_model_base"] / hidden


def distance(path, expected, **layout):
    """The largest difference of any logit, with the prompts batched and cut into chunks."""
    with open_ranks(path, **layout) as ranks:
        found = all_logits(ranks, PROMPTS, chunk=37)
    return float((torch.cat(found) - torch.cat(expected)).abs().max())


def changed_copy(path, folder, remove=(), **changes):
    copy = shutil.copytree(path, folder / "copy")
    edit_json(copy / "config.json", remove, **changes)
    return copy


def test_every_text_family_has_a_case():
    assert set(CASES) == {kind for kind, family in FAMILIES.items() if ".vision" not in family.__module__}


@pytest.mark.parametrize("layout", [{}, {"tp": 2}, {"pp": 2}, {"kernels": "reference"}], ids=str)
@pytest.mark.parametrize("kind", CASES)
def test_family_matches_its_reference(case, kind, layout):
    assert distance(*case(kind), **layout) < 1e-3


@pytest.mark.parametrize("kind", [kind for kind in CASES if kind != "gpt2"])
def test_a_wrong_rope_base_is_noticed(case, kind, tmp_path):
    path, expected = case(kind)
    assert distance(changed_copy(path, tmp_path, ["rope_parameters"], rope_theta=40000.0), expected) > 1e-2


@pytest.mark.parametrize("kind", [kind for kind, config in CASES.items() if "sliding_window" in config])
def test_a_window_that_is_one_too_wide_is_noticed(case, kind, tmp_path):
    path, expected = case(kind)
    assert distance(changed_copy(path, tmp_path, sliding_window=25), expected) > 1e-2


@pytest.mark.parametrize("kind", ["qwen3_moe", "glm4", "gpt2"])
def test_uneven_shares(case, kind):
    assert distance(*case(kind), tp=3, pp=2) < 1e-3


def test_older_qwen_config_gives_its_windows_by_max_window_layers(case, tmp_path):
    path, expected = case("qwen2")
    assert distance(changed_copy(path, tmp_path, ["layer_types"]), expected) < 1e-3


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
def test_stacked_experts(case, kind, tmp_path):
    path, expected = case(kind)
    copy, stacked = changed_copy(path, tmp_path), load_oracle(path).state_dict()
    assert stacked.keys() != load_file(path / "model.safetensors").keys()
    save_file(stacked, copy / "model.safetensors")
    assert distance(copy, expected, tp=2) < 1e-3


@pytest.mark.parametrize("kind", ["mixtral", "gpt2", "glm4"])
def test_logits_do_not_depend_on_the_batch(case, kind):
    with open_ranks(case(kind)[0]) as ranks:
        assert torch.equal(all_logits(ranks, PROMPTS, chunk=37)[0], all_logits(ranks, PROMPTS[:1], chunk=7)[0])


@pytest.mark.parametrize("kind", CASES)
def test_dummy_int8_weights_load(case, kind):
    with open_ranks(case(kind)[0], load_format="dummy", quantization="int8") as ranks:
        assert all_logits(ranks, PROMPTS[1:])[0].isfinite().all()


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("mistral", {"sliding_window": 0}, "sliding_window must be positive"),
        ("qwen3", {"layer_types": ["linear_attention"] * 3}, "layer_types"),
        ("qwen3", {"layer_types": ["full_attention"]}, "layer_types must have"),
        ("mixtral", {"num_experts_per_tok": 5}, "num_experts_per_tok"),
        ("mixtral", {"num_local_experts": 3}, r"gate.weight has shape"),
        ("glm", {"rope_parameters": {"partial_rotary_factor": 0.2}}, "partial_rotary_factor"),
        ("glm4", {"model_type": "glm"}, "no place for .*post_mlp_layernorm"),
        ("minicpm", {"scale_depth": "deep"}, "scale_depth"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(case, tmp_path, kind, changes, message):
    with pytest.raises(LoadError, match=message):
        open_ranks(changed_copy(case(kind)[0], tmp_path, **changes))


def test_gpt2_cannot_pass_its_learned_positions(case):
    with pytest.raises(LoadError, match="1024 positions"):
        open_ranks(case("gpt2")[0], max_model_len=1025, allow_long_max_model_len=True)


def test_real_gpt2_gives_transformers_greedy_tokens():
    name, prompts = "openai-community/gpt2", ["The moons of Neptune", "def add(a, b):", "In 1905, a clerk in Bern"]
    with LLM(name, kv_cache_dtype="float32", max_num_batched_tokens=8) as llm:
        outputs = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=32, ignore_eos=True))
    oracle = load_oracle(name)
    for output in outputs:
        prompt, tokens = list(output.prompt_token_ids), list(output.outputs[0].token_ids)
        assert len(tokens) == 32
        assert oracle_logits(oracle, prompt + tokens)[len(prompt) - 1 : -1].argmax(dim=-1).tolist() == tokens


def test_the_example_in_the_docs_is_a_working_family(tmp_path, monkeypatch):
    page, example = (ROOT / "docs/models.md").read_text(), {"__name__": "granite"}
    exec(page.partition("## Adding a family")[2].split("```")[1].removeprefix("python"), example)
    assert all(f"`{kind}`" in page for kind in FAMILIES)
    monkeypatch.setitem(FAMILIES, "granite", example["Granite"])
    scales = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.1}
    oracle = load_oracle(make_checkpoint(tmp_path, "granite", num_hidden_layers=2, logits_scaling=2.0, **scales))
    assert distance(tmp_path, [oracle_logits(oracle, prompt) for prompt in PROMPTS], tp=2) < 1e-3
