"""With 64 threads, one row gives every heavy kernel enough tasks. The shapes are one layer of large models.

A product with few outputs, such as a router's, has one task for each 32 of them.
"""

import json
from unittest import mock

import pytest
import torch

from halimede.kernels.cpu.runtime.pool import Program
from halimede.measure.gpu_check import shapes
from halimede.protocol.params import SamplingParams
from halimede.protocol.step import Chunk, SamplingMetadata, StepPlan
from tests.runner.driver import all_logits, open_runner, random_tokens

CONTEXT = 4096
SMALL = {"vocab_size": 4096, "num_hidden_layers": 1, "intermediate_size": 2048, "dtype": "bfloat16"}
MODELS = {
    "dense": shapes.LLAMA_3_8B | SMALL,
    "experts": shapes.QWEN3_30B_A3B | SMALL | {"num_experts": 8},
    "latent": shapes.DEEPSEEK_V3 | SMALL | {"hidden_size": 2048, "q_lora_rank": 2048},
}


@pytest.mark.parametrize("name", ["dense", *(pytest.param(name, marks=pytest.mark.long) for name in list(MODELS)[1:])])
def test_products_and_attention_have_a_task_for_each_thread(tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(MODELS[name]))
    launches, add = [], Program.add

    def noting(program, kernel, grid, /, **arguments):
        launches.append((kernel.__name__, grid, arguments))
        add(program, kernel, grid, **arguments)

    settings = {"load_format": "dummy", "threads": 64, "max_model_len": CONTEXT, "kv_cache_dtype": "auto"}
    with mock.patch.object(Program, "add", noting), open_runner(tmp_path, **settings) as runner:
        draw = SamplingMetadata(SamplingParams(temperature=0, logprobs=0), 0, 0)
        runner.submit(StepPlan.of([Chunk(0, [5], CONTEXT - 2, range(CONTEXT // 16), draw)]))
        runner.collect()
    heavy = [
        (kernel, -(-int(grid.rows) // grid.block) * grid.parts)
        for kernel, grid, arguments in launches
        if int(grid.rows) and (kernel == "attend" or (kernel == "linear" and arguments["outputs"] > 512))
    ]
    assert len(heavy) >= 6 and [each for each in heavy if each[1] < 64] == []


@pytest.mark.parametrize("kind", ["llama", "deepseek_v3"])
def test_the_finer_tasks_change_no_bit(family, kind):
    prompts, results = [random_tokens(300, vocab=100)], []
    for threads in 1, 16:
        with open_runner(family(kind)[0], threads=threads) as runner:
            results.append(all_logits(runner, prompts, chunk=29)[0])
    assert torch.equal(*results)
