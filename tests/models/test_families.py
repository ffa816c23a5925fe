"""Every native family against transformers, and MiniCPM against a plain reference."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from halimede import LLM, SamplingParams
from halimede.config.checkpoint import open_checkpoint
from halimede.config.engine import EngineConfig
from halimede.models.registry import FAMILIES, is_native
from halimede.protocol.errors import LoadError
from tests.checkpoints import load_oracle, make_checkpoint, oracle_logits
from tests.models.families import CASES, NEWER, PROMPTS, changed_copy, distance
from tests.models.ranks import open_ranks
from tests.runner.driver import all_logits
from tests.servers import ROOT


def test_every_text_family_has_a_case():
    assert set(CASES) == FAMILIES.keys()


@pytest.mark.parametrize("layout", [{}, {"tp": 2}, {"pp": 2}, {"kernels": "reference"}], ids=str)
@pytest.mark.parametrize("kind", CASES)
def test_family_matches_its_reference(case, kind, layout):
    config = EngineConfig(model=str(case(kind)[0]))
    assert is_native(config, open_checkpoint(config))
    assert distance(*case(kind), **layout) < 1e-3


@pytest.mark.parametrize("kind", [kind for kind in CASES if kind not in ("gpt2", "nemotron_h")])
def test_a_wrong_rope_base_is_noticed(case, kind, tmp_path):
    path, expected = case(kind)
    rope = CASES[kind].get("rope_parameters", {})
    wrong = {"rope_theta": 40000.0}
    rope = rope | ({key: rope[key] | wrong for key in rope.keys() & {"full_attention", "compress"}} or wrong)
    assert distance(changed_copy(path, tmp_path, rope_parameters=rope, **wrong), expected) > 1e-2


@pytest.mark.parametrize("kind", [kind for kind, config in CASES.items() if "sliding_window" in config])
def test_a_window_that_is_one_too_wide_is_noticed(case, kind, tmp_path):
    path, expected = case(kind)
    assert distance(changed_copy(path, tmp_path, sliding_window=CASES[kind]["sliding_window"] + 1), expected) > 1e-2


@pytest.mark.parametrize(
    "kind",
    [
        "qwen3_moe",
        "glm4",
        "gpt2",
        "qwen3_5_text",
        "qwen3_next",
        "deepseek_v3",
        "gpt_oss",
        "minimax_m2",
        "nemotron_h",
        "granitemoehybrid",
        "gemma4_text",
    ],
)
def test_uneven_shares(case, kind):
    assert distance(*case(kind), tp=3, pp=2) < 1e-3


@pytest.mark.parametrize("kind", ["mixtral", "deepseek_v3", "gpt_oss", "llama4_text", "nemotron_h", "gemma4_text"])
def test_expert_parallelism_gives_each_rank_whole_experts(case, kind):
    assert distance(*case(kind), tp=3, enable_expert_parallel=True) < 1e-3


def test_expert_parallelism_needs_an_expert_for_each_rank(tmp_path):
    with pytest.raises(LoadError, match="3 ranks are too many for 2 experts"):
        open_ranks(make_checkpoint(tmp_path, "mixtral", num_local_experts=2), tp=3, enable_expert_parallel=True)


def test_older_qwen_config_gives_its_windows_by_max_window_layers(case, tmp_path):
    path, expected = case("qwen2")
    assert distance(changed_copy(path, tmp_path, ["layer_types"]), expected) < 1e-3


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "qwen3_5_moe_text"])
def test_stacked_experts(case, kind, tmp_path):
    path, expected = case(kind)
    copy, stacked = changed_copy(path, tmp_path), load_oracle(path).state_dict()
    assert stacked.keys() != load_file(path / "model.safetensors").keys()
    save_file(stacked, copy / "model.safetensors")
    assert distance(copy, expected, tp=2) < 1e-3


def test_stacked_experts_the_other_way_round(case, tmp_path):
    path, expected = case("qwen3_moe")
    copy, stacked = changed_copy(path, tmp_path), load_oracle(path).state_dict()
    save_file(
        {name: w.mT.contiguous() if w.dim() == 3 else w for name, w in stacked.items()}, copy / "model.safetensors"
    )
    assert distance(copy, expected, tp=2) < 1e-3


@pytest.mark.parametrize(("method", "limit"), [("int8", 0.1), ("int4", 0.6)])
@pytest.mark.parametrize("kind", NEWER)
def test_quantizing_at_load_stays_near(case, kind, method, limit):
    """Unrelated logits would be off by 1.1 times their spread. Such small models take rounding badly."""
    path, (_, expected, _) = case(kind)
    with open_ranks(path, quantization=method) as ranks:
        assert 0 < (all_logits(ranks, PROMPTS[1:2])[0] - expected).abs().mean() < limit * expected.std()


GEMMA_AS_PUBLISHED = {"rope_theta": 50000.0, "rope_local_base_freq": 300.0, "sliding_window_pattern": 2}
GEMMA_AS_PUBLISHED["rope_scaling"] = {"rope_type": "linear", "factor": 2.0}
DEEPSEEK_AS_PUBLISHED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1, "ep_size": 1}
DEEPSEEK_AS_PUBLISHED["auto_map"] = {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}


@pytest.mark.parametrize(
    ("kind", "unsaid", "said"),
    [
        ("gemma3_text", ["layer_types", "tie_word_embeddings"], GEMMA_AS_PUBLISHED),
        ("qwen3_next", ["layer_types"], {"full_attention_interval": 2, "partial_rotary_factor": 0.5}),
        ("deepseek_v3", ["head_dim", "qk_head_dim", "rope_interleave"], DEEPSEEK_AS_PUBLISHED),
        ("gpt_oss", [], {"experts_per_token": 3, "initial_context_length": 64}),
        ("phi3", [], {"partial_rotary_factor": 0.5, "auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3"}}),
        ("minicpm", ["model_type"], {"architectures": ["MiniCPMForCausalLM"]}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_config_as_published(case, tmp_path, kind, unsaid, said):
    """With RoPE in its older layout, and with code of its own that we are trusted to run and need not."""
    path, expected = case(kind)
    rope = dict(CASES[kind].get("rope_parameters", {"rope_type": "default"}))
    if (old := rope.pop("rope_type", "default").replace("longrope", "su")) != "default":
        said = said | {"rope_scaling": {key: rope[key] for key in rope.keys() - {"rope_theta"}} | {"type": old}}
    copy = changed_copy(path, tmp_path, ["rope_parameters", *unsaid], **{"rope_theta": 50000.0} | said)
    assert distance(copy, expected, trust_remote_code=True) < 1e-3


def test_a_variant_that_only_transformers_follows_runs_there(case, tmp_path):
    copy = changed_copy(case("gemma3_text")[0], tmp_path, attn_logit_softcapping=2.0, final_logit_softcapping=2.0)
    oracle = load_oracle(copy)
    assert distance(copy, [oracle_logits(oracle, prompt) for prompt in PROMPTS]) < 1e-3


@pytest.mark.parametrize("kind", ["mixtral", "gpt2", "glm4", *NEWER])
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
        ("qwen3_5_text", {"linear_num_value_heads": 3}, "multiple of linear_num_key_heads"),
        ("deepseek_v3", {"n_group": 5}, "n_group must cut"),
        ("deepseek_v3", {"topk_method": "greedy"}, "go only with each other"),
        ("ministral3", {"rope_parameters": {}}, "llama_4_scaling_beta"),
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


@pytest.mark.long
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
    monkeypatch.setitem(FAMILIES, "granite", example["Granite"])
    scales = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.1}
    oracle = load_oracle(make_checkpoint(tmp_path, "granite", num_hidden_layers=2, logits_scaling=2.0, **scales))
    assert distance(tmp_path, [oracle_logits(oracle, prompt) for prompt in PROMPTS], tp=2) < 1e-3
