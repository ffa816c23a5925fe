"""Adapters that PEFT wrote give PEFT's logprobs, on every kind of matrix, weight format and layout."""

import pytest

from halimede import LLM, LoRARequest, SamplingParams
from tests.adapters import logprob_errors, make_adapter
from tests.checkpoints import load_oracle
from tests.models.ranks import llm_on_threads
from tests.runner.driver import random_tokens

SCORED = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0, prompt_logprobs=0)
TABLES = ["embed_tokens", "lm_head"]
PATTERNS = {"use_rslora": True, "rank_pattern": {"v_proj": 20, r"1\.mlp\.\w+": 2}, "alpha_pattern": {"o_proj": 3}}
DEEPSEEK = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
CASES = [  # the family, its second adapter's settings, and the layout
    ("llama", PATTERNS, {}),
    ("llama", {"target_modules": ["q_proj", "up_proj", *TABLES]}, {"tp": 2, "pp": 2}),
    ("llama", {"target_modules": ["k_proj", "down_proj", *TABLES]}, {"kernels": "reference", "tp": 2}),
    ("qwen3", {"target_modules": TABLES[:1]}, {}),  # tied
    ("qwen3", {"target_modules": TABLES[1:]}, {"pp": 2}),
    ("llama", {"use_dora": True}, {"tp": 2}),
    ("qwen2", {"use_dora": True, "target_modules": ["q_proj", "down_proj", "lm_head"]}, {"kernels": "reference"}),
    ("gemma3_text", {"target_modules": TABLES}, {}),
    ("gpt2", {"target_modules": ["c_attn", "c_fc", "wte"]}, {"tp": 2}),
    ("glm4", {"r": 16}, {"tp": 2}),
    ("phi3", {"r": 1}, {"tp": 2}),
    ("qwen3_5_text", {}, {"tp": 2}),
    ("deepseek_v3", {"target_modules": ["kv_b_proj"]}, {"tp": 2}),
]


def prompts(count):
    return [{"prompt_token_ids": random_tokens(20 + 17 * index, index)} for index in range(count)]


def same(first, second):
    return (first.outputs, first.prompt_logprobs) == (second.outputs, second.prompt_logprobs)


@pytest.mark.parametrize(("kind", "settings", "layout"), CASES, ids=lambda value: str(value)[:30])
def test_a_mixed_batch_has_pefts_logprobs_and_each_requests_own_bits(family, tmp_path, kind, settings, layout):
    base, usual = family(kind)[0], {"target_modules": DEEPSEEK} if kind == "deepseek_v3" else {}
    models = [make_adapter(tmp_path / "1", base, 1, **usual), make_adapter(tmp_path / "2", base, 2, **settings)]
    models.append(load_oracle(base))
    chosen = [LoRARequest(str(number), number, tmp_path / str(number)) for number in (1, 2)] + [None]
    with llm_on_threads(
        base, enable_lora=True, max_loras=2, max_lora_rank=20, max_num_batched_tokens=50, **layout
    ) as llm:
        mixed = llm.generate(prompts(6), SCORED, lora_request=chosen * 2)
        for index, output in enumerate(mixed):
            assert logprob_errors(models[index % 3], output).max() < 1e-3
            assert logprob_errors(models[index % 3 - 1], output).max() > 0.05
            (alone,) = llm.generate(prompts(6)[index], SCORED, lora_request=chosen[index % 3])
            assert same(alone, output) or "kernels" in layout
    if not layout:
        with llm_on_threads(base) as plain:
            assert same(plain.generate(prompts(6)[2], SCORED)[0], mixed[2])


@pytest.mark.parametrize("method", ["int8", "int4"])
def test_over_quantized_weights_an_adapter_moves_the_logprobs_as_pefts_does(tiny_model, tmp_path, method):
    model, base = make_adapter(tmp_path, tiny_model, size=0.3), load_oracle(tiny_model)
    with llm_on_threads(tiny_model, quantization=method, lora_modules={"a": tmp_path}) as llm:
        adapted, plain = (llm.generate(prompts(4)[3], SCORED, **named)[0] for named in ({"lora_name": "a"}, {}))
    rounding = logprob_errors(base, plain).mean()
    assert logprob_errors(model, adapted).mean() < 2 * rounding < logprob_errors(base, adapted).mean()


@pytest.mark.long
def test_drafts_and_rank_processes_change_no_token(tiny_model, tmp_path):
    make_adapter(tmp_path, tiny_model)
    found, params = [], SamplingParams(temperature=0, max_tokens=30, ignore_eos=True)
    for settings in {}, {"self_draft": True, "pipeline_parallel_size": 2}:
        with LLM(tiny_model, num_blocks=64, lora_modules=[f"a={tmp_path}"], **settings) as llm:
            found.append([each.outputs[0].token_ids for each in llm.generate(prompts(3), params, lora_name="a")])
    assert found[0] == found[1]


@pytest.mark.long
def test_real_smollm2_is_within_a_hundredth_of_peft(smollm2, tmp_path):
    """The last adapter is on the head, whose screen must not be used for it."""
    shapes = [{}, {"use_rslora": True, "size": 0.01}, {"target_modules": ["q_proj", "v_proj", *TABLES]}]
    models = [
        make_adapter(tmp_path / str(n), smollm2, n, **{"r": 16, "lora_alpha": 32, "size": 0.02} | shape)
        for n, shape in enumerate(shapes)
    ]
    texts = ["The moons of Neptune are", "def add(a, b):\n", "Once upon a time there was a lighthouse keeper who"]
    params, chosen = (
        SCORED.model_copy(update={"max_tokens": 48}),
        [LoRARequest(str(n), n + 1, tmp_path / str(n)) for n in range(3)],
    )
    with LLM(smollm2, enable_lora=True, max_loras=3, num_blocks=256) as llm:
        mixed = llm.generate(texts, params, lora_request=chosen)
        for text, request, model, output in zip(texts, chosen, models, mixed, strict=True):
            ours, base = logprob_errors(model, output).mean(), logprob_errors(load_oracle(smollm2), output).mean()
            print(f"distance {ours:.4f}; from the base model {base:.3f}")
            assert ours < 0.01 < base / 5
            assert same(llm.generate(text, params, lora_request=request)[0], output)
            greedy = llm.generate(
                text, SamplingParams(temperature=0, max_tokens=48, ignore_eos=True), lora_request=request
            )
            assert greedy[0].outputs[0].token_ids == output.outputs[0].token_ids
