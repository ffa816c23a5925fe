"""Llama against transformers."""

import pytest
import torch

from halimede import LLM, SamplingParams
from halimede.config.engine import EngineConfig
from halimede.config.hub import find_model
from tests.checkpoints import edit_json, load_oracle, make_checkpoint, oracle_logits
from tests.runner.driver import all_logits, open_runner, random_tokens

PROMPTS = [random_tokens(count, seed=count) for count in (601, 2, 47)]
ORIGINAL = {"original_max_position_embeddings": 256}
ROPES = {
    "default": {},
    "linear": {"factor": 4.0},
    "dynamic": {"factor": 4.0},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
    "yarn": {"factor": 4.0, **ORIGINAL},
    "longrope": {"short_factor": [1.0] * 8, "long_factor": [1 + i / 2 for i in range(8)], "factor": 4.0, **ORIGINAL},
}
SENTENCES = [
    "The capital of France is",
    "def fibonacci(n):\n",
    "A baker has 24 rolls and sells a third of them before noon. How many are left? Let us work it out.",
    "Dear Sir or Madam, I am writing about the parcel that was to arrive on Tuesday and has not been seen since.",
    "Water boils at a lower temperature on a mountain because",
    "你好，请介绍一下你自己。",
    "1, 1, 2, 3, 5, 8,",
    "Hi",
    "SELECT name FROM customers WHERE",
    "The lighthouse keeper climbed the stairs each evening, trimmed the wick, and wrote the weather in his log. ",
]


def error(model, oracle=None, prompts=PROMPTS, **settings):
    oracle = oracle or load_oracle(model)
    with open_runner(model, **settings) as runner:
        found = all_logits(runner, prompts)
    return max((ours - oracle_logits(oracle, prompt)).abs().max() for ours, prompt in zip(found, prompts, strict=True))


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
@pytest.mark.parametrize(
    "checkpoint",
    [
        {"dtype": "bfloat16", "tie_word_embeddings": True},
        {"dtype": "float16", "shard_size": "100KB"},
        {"dtype": "float32", "attention_bias": True, "mlp_bias": True},
        {"hidden_size": 60, "head_dim": 24, "num_attention_heads": 6, "num_key_value_heads": 1, "intermediate_size": 7},
    ],
    ids=["bf16-tied", "fp16-sharded", "fp32-biases", "odd-sizes"],
)
def test_logits_match(tmp_path, kernels, checkpoint):
    assert error(make_checkpoint(tmp_path, **checkpoint), kernels=kernels) < 1e-3


@pytest.mark.parametrize("kind", ROPES)
def test_rope_scalings_match_in_both_layouts(tmp_path, kind):
    trained = 256 if kind == "dynamic" else 1024
    rope = {"rope_type": kind, "rope_theta": 5000.0, **ROPES[kind]}
    model = make_checkpoint(tmp_path, rope_parameters=rope, max_position_embeddings=trained, num_hidden_layers=2)
    # Scalings that depend on the length are fixed from max_model_len, so the oracle gets a prompt that long.
    settings = {"oracle": load_oracle(model), "prompts": PROMPTS[:1], "max_model_len": 601}
    assert error(model, **settings) < 1e-3
    old = None if kind == "default" else {"type": kind, **ROPES[kind]}
    edit_json(model / "config.json", remove=["rope_parameters"], rope_theta=5000, rope_scaling=old)
    assert error(model, **settings) < 1e-3
    edit_json(model / "config.json", rope_theta=6000)
    assert error(model, **settings) > 0.1


def test_the_real_model_gives_the_logits_and_greedy_tokens_of_transformers(smollm2):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(find_model(EngineConfig(model=smollm2)) / "tokenizer.json"))
    texts = SENTENCES + [" ".join((SENTENCES * 3)[start : 2 * start + 2]) for start in range(9)] + [SENTENCES[-1] * 14]
    prompts = [tokenizer.encode(text).ids for text in texts]
    assert len(prompts) == 20 and min(map(len, prompts)) == 1 and max(map(len, prompts)) > 256

    oracle = load_oracle(smollm2)
    with LLM(smollm2, kv_cache_dtype="float32", num_blocks=256) as llm:
        params = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True)
        outputs = [out.outputs[0].token_ids for out in llm.generate([{"prompt_token_ids": p} for p in prompts], params)]
    with open_runner(smollm2, max_num_batched_tokens=2048) as runner:
        for prompt, output in zip(prompts, outputs, strict=True):
            tokens = prompt + list(output[:-1])
            expected = oracle_logits(oracle, tokens)
            assert (all_logits(runner, [tokens])[0] - expected).abs().max() < 1e-3
            rows = expected[len(prompt) - 1 :]
            assert (rows.amax(dim=1) - rows[torch.arange(16), list(output)]).max() < 1e-3
