"""Drives a Runner with hand-made plans, to see its logits."""

import contextlib
import random

import torch

from halimede.config.checkpoint import open_checkpoint
from halimede.config.engine import EngineConfig
from halimede.protocol.params import SamplingParams
from halimede.protocol.step import Chunk, SamplingMetadata, StepPlan
from halimede.runner.runner import ModelRunner

_SCORED = SamplingMetadata(SamplingParams(temperature=0, logprobs=0), 0, 0)  # so that no logit is only estimated


@contextlib.contextmanager
def open_runner(model, **settings):
    config = EngineConfig(model=str(model), **{"kv_cache_dtype": "float32", "num_blocks": 256} | settings)
    with contextlib.closing(ModelRunner(config, open_checkpoint(config))) as runner:
        yield runner


def random_tokens(count, seed=0, vocab=1003):
    generator = random.Random(seed)
    return [generator.randrange(vocab) for _ in range(count)]


def block_tables(runner, lengths, seed=0):
    """Shuffled blocks for sequences of these lengths, in every cache group."""
    can = runner.capabilities
    free = random.Random(seed).sample(range(can.num_blocks), can.num_blocks)
    groups = runner.model.kernels.batch.groups
    starts = [page * group.span for group in groups for page in [*range(group.pages)] * group.width]
    return [[free.pop() if start < length else 0 for start in starts] for length in lengths]


def all_logits(runner, prompts, chunk=100, seed=0):
    """Every position's logits for each prompt. They run together, in chunks, on shuffled blocks."""
    tables = block_tables(runner, map(len, prompts), seed)
    seen, found = [], [[] for _ in prompts]
    sample = runner.model.kernels.sampler.sample

    def spy(logits, rows):
        seen.extend(logits.clone())
        return sample(logits, rows)

    runner.model.kernels.sampler.sample = spy
    for start in range(0, max(map(len, prompts)), chunk):
        parts = [(index, prompt[start : start + chunk]) for index, prompt in enumerate(prompts) if start < len(prompt)]
        runner.submit(
            StepPlan.of([Chunk(i, part, start, tables[i], _SCORED, scored=len(part) - 1) for i, part in parts])
        )
        runner.collect()
        for index, part in parts:
            found[index] += seen[: len(part)]
            del seen[: len(part)]
    runner.model.kernels.sampler.sample = sample
    return [torch.stack(rows) for rows in found]
