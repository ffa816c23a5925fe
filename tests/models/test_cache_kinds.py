"""Each kind of cache under the real scheduler: prefix hits, preemption, swaps and drafts change no bit."""

import json
import random

import pytest
import torch

from halimede import LLM, SamplingParams
from halimede.config.checkpoint import open_checkpoint
from halimede.config.engine import EngineConfig
from halimede.protocol.cache import blocks_needed
from tests.engine.fakes import Bench, Slotted, request, submit
from tests.engine.test_invariance import Limited
from tests.models.families import NEWER
from tests.models.ranks import open_ranks
from tests.runner.driver import open_runner, random_tokens

CONTROLS = [  # the last two repeat themselves, so that drafts are taken and refused
    {"temperature": 0},
    {"temperature": 0, "logit_bias": {5: 6, 6: 6, 7: 6}},
    {"temperature": 4, "logit_bias": {5: 60, 6: 55}, "frequency_penalty": 0.3},
]
LAYOUTS = [(kind, {}) for kind in [*NEWER, "mistral"]]
IN_CI = "qwen3_5_text", "qwen3_next", "deepseek_v3", "gemma3_text", "gpt_oss"  # between them, every kind of cache
LAYOUTS += [
    pytest.param(kind, {size: 2}, marks=[pytest.mark.long] * (kind not in IN_CI))
    for kind in NEWER
    for size in ("tp", "pp")
]
LAYOUTS += [(kind, {"kernels": "reference"}) for kind in ("qwen3_next", "gemma3_text")]


def workload():
    return [
        request(
            random_tokens(shared) + random_tokens(own, index + 1),
            24,
            priority=-(index == 3),
            seed=index,
            logprobs=2,
            ignore_eos=True,
            **CONTROLS[index % 3],
        )
        for index, (shared, own) in enumerate([(140, 3), (0, 50), (128, 1), (135, 17), (0, 9), (64, 40)])
    ]


@pytest.mark.parametrize(("kind", "layout"), LAYOUTS, ids=str)
def test_any_load_gives_transformers_logprobs_and_the_same_bits(family, kind, layout):
    (path, oracle), requests = family(kind), workload()
    checkpoint = open_checkpoint(EngineConfig(model=str(path)))
    seen = dict.fromkeys(["preemptions", "cached_tokens", "accepted_tokens", "drafted_tokens"], 0)
    with open_ranks(path, swap_space=0.01, speculative_tokens=5, **layout) as ranks:
        solo = [Bench(Limited(ranks), checkpoint, enable_prefix_caching=False).run(one)[0].result for one in requests]
        for seed, spare in enumerate([0, 12] if layout else [0, 4, 12, 30]):
            rng, least = random.Random(seed), blocks_needed(ranks.capabilities.groups, 180)
            limited = Limited(ranks, num_blocks=least + spare, host_blocks=rng.choice([0, 40]))
            bench = Bench(limited, checkpoint, max_num_batched_tokens=(33, 512, 7, 50)[seed], speculative_tokens=5)
            streams = []
            for one in requests:
                streams.append(submit(bench, one))
                bench.step(rng.choice([1, 7]))
            bench.run()
            for stream, (tokens, scores, _) in zip(streams, solo, strict=True):
                assert stream.result[0] == tokens
                if "kernels" in layout:
                    assert [s.logprob for s in stream.result[1]] == pytest.approx([s.logprob for s in scores], abs=1e-3)
                else:
                    assert stream.result[1] == scores
            for name in seen:
                seen[name] += getattr(bench.totals, name)
    assert all(seen.values()) and seen["accepted_tokens"] < seen["drafted_tokens"], seen
    for one, (tokens, scores, _) in zip(requests, solo, strict=True):
        expected = oracle(one.prompt + tokens)[len(one.prompt) - 1 : -1].log_softmax(dim=1)
        assert (expected[range(24), tokens] - torch.tensor([each.logprob for each in scores])).abs().max() < 1e-3


def test_a_hybrid_drafts_with_a_plain_model_and_runs_on_rank_processes(family, tiny_model):
    params, prompts = SamplingParams(temperature=0, max_tokens=40), [{"prompt_token_ids": random_tokens(70)}]
    found = []
    for settings in {}, {"draft_model": str(tiny_model), "pipeline_parallel_size": 2}:
        with LLM(family("qwen3_5_text")[0], max_model_len=256, **settings) as llm:
            found.append(llm.generate(prompts, params)[0].outputs[0].token_ids)
    assert found[0] == found[1]


GEMMA_3_27B = {"num_hidden_layers": 62, "num_attention_heads": 32, "num_key_value_heads": 16, "sliding_window": 1024}
GEMMA_3_1B = {"num_hidden_layers": 26, "num_attention_heads": 4, "num_key_value_heads": 1, "sliding_window": 512}
QWEN_08B = {"num_hidden_layers": 24, "num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}
QWEN_27B = {"num_hidden_layers": 64, "num_attention_heads": 24, "num_key_value_heads": 4, "linear_num_value_heads": 48}
DEEPSEEK = {"num_hidden_layers": 4, "num_attention_heads": 16, "n_routed_experts": 8, "moe_intermediate_size": 32}


def state_bytes(value_heads):
    return 4 * (value_heads * 128 * 128 + 3 * (2 * 16 + value_heads) * 128)


@pytest.mark.parametrize(
    ("kind", "shape", "needed", "most"),
    [
        ("gemma3_text", GEMMA_3_1B, (4 * 8192 + 22 * 512) * 2 * 256 * 2, 1.2),
        ("gemma3_text", GEMMA_3_27B | {"head_dim": 128}, (10 * 8192 + 52 * 1024) * 2 * 16 * 128 * 2, 1.2),
        ("qwen3_5_text", QWEN_08B, 6 * 8192 * 2 * 2 * 256 * 2 + 18 * state_bytes(16), 1.2),
        ("qwen3_5_text", QWEN_27B, 16 * 8192 * 2 * 4 * 256 * 2 + 48 * state_bytes(48), 1.2),
        ("deepseek_v2", DEEPSEEK | {"q_lora_rank": None}, 4 * 8192 * (512 + 64) * 2, 1),
    ],
    ids=["gemma-1b", "gemma-27b", "qwen-0.8b", "qwen-27b", "latent"],
)
def test_at_8192_tokens_the_cache_holds_little_more_than_its_layers_need(tmp_path, kind, shape, needed, most):
    """The real layers are laid out, with a narrow hidden state. A stand-in then runs the steps."""
    small = {"model_type": kind, "vocab_size": 100, "hidden_size": 16, "intermediate_size": 16}
    (tmp_path / "config.json").write_text(json.dumps(small | shape | {"max_position_embeddings": 8300}))
    with open_runner(tmp_path, load_format="dummy", kv_cache_dtype="float16", num_blocks=600) as runner:
        can, block_bytes, checkpoint = (
            runner.capabilities,
            runner.model.kernels.layout.block_bytes,
            runner.model.checkpoint,
        )
    bench = Bench(Idle(can), checkpoint)
    stream = submit(bench, request([0] * 8100, 150, ignore_eos=True))
    while len(stream.tokens) < 92:
        bench.step()
    assert 1 <= bench.pool.used * block_bytes / needed <= most


class Idle(Slotted):
    def __init__(self, capabilities):
        super().__init__()
        self.capabilities = capabilities

    def submit(self, plan, masks):
        self.apply(plan)
        self._results.append(self.result([(0, None)] * len(plan)))

    def collect(self):
        return self._results.popleft()
