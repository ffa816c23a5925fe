"""All three samplers against transformers' processors."""

import math
import random
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
import torch
import transformers as hf

from halimede import LLM, SamplingParams
from halimede.kernels import sampling
from halimede.kernels.cpu.runtime.pool import Pool
from halimede.kernels.cpu.sampler import CpuSampler
from halimede.kernels.eager.sampler import TorchSampler
from halimede.kernels.sampling import NONE_ALLOWED, NOT_FINITE
from halimede.protocol.cache import CacheGroup
from halimede.protocol.step import MASKED, Chunk, SamplingMetadata, StepPlan
from halimede.runner.step.sampling import SamplingSettings
from halimede.runner.step.state import RunnerState
from tests.elsewhere import interpreted

VOCAB, PROMPT = 1003, 12


@dataclass
class SamplingRow:
    params: SamplingParams
    uniform: float = 0.0
    history: tuple = (0,)
    prompt_length: int = 0
    banned: tuple = ()
    mask: bytes | None = None
    forced: int | None = None
    top: int | None = None

    def chunk(self, slot):
        params = self.params.model_copy(update={"logprobs": self.top, "min_tokens": 99})
        return Chunk(slot, self.history, 0, [0], SamplingMetadata(params, 0, self.prompt_length, self.banned))


class Chosen(NamedTuple):
    token: int
    scored: object


def through(sampler, logits, choices):
    """Each choice is a sequence of its own."""
    plan = StepPlan.of([c.chunk(slot) for slot, c in enumerate(choices)])
    state = RunnerState(len(choices), (CacheGroup.full(16, 32),))
    plan.chunks[MASKED] = [c.mask is not None for c in choices]
    settings = SamplingSettings(state, VOCAB)
    state.apply(plan), settings.apply(plan)
    rows = settings.rows(plan)
    rows.add_masks(np.array([list(c.mask) for c in choices if c.mask], np.uint8) if plan.masked else None, VOCAB)
    rows.sampling.table.view(np.float32)[:, sampling.UNIFORM] = [c.uniform for c in choices]
    for slot, c in enumerate(choices):
        if c.forced is not None:
            rows.sampling.table[slot, sampling.FORCED], state.tokens[slot, len(c.history)] = 1, c.forced
    tokens, scored = sampler.sample(logits, rows.sampling).wait()
    return [Chosen(token, scored.get(row)) for row, token in enumerate(tokens.tolist())]


def with_triton(logits, choices):
    from halimede.kernels.gpu.sampler import GpuSampler

    found = through(GpuSampler(), torch.tensor(logits), [SamplingRow(**c) for c in choices])
    return list(map(tuple, found))


def on_the_interpreter(logits, choices):
    return [Chosen(*each) for each in interpreted(with_triton, logits.numpy(), list(map(vars, choices)))]


@pytest.fixture(scope="module", params=["cpu", "torch", "gpu"])
def sample(request):
    pool = Pool(2)
    samplers = {"cpu": partial(through, CpuSampler(pool, 1024)), "torch": partial(through, TorchSampler())}
    yield samplers.get(request.param, on_the_interpreter)
    pool.close()


def random_logits(seed=0, spread=2.0):
    return spread * torch.randn(1, VOCAB, generator=torch.Generator().manual_seed(seed))


def openai_penalties(frequency, presence):
    def apply(ids, scores):
        counts = torch.bincount(ids[0, PROMPT:], minlength=VOCAB)
        return scores - frequency * counts - presence * (counts > 0)

    return apply


CONTROLS = {
    "logit_bias": ({3: 5.0, 7: -100.0}, lambda v: hf.SequenceBiasLogitsProcessor([[[t], b] for t, b in v.items()])),
    "repetition_penalty": (1.7, hf.RepetitionPenaltyLogitsProcessor),
    "frequency_penalty": (0.6, lambda v: openai_penalties(v, 0)),
    "presence_penalty": (-0.9, lambda v: openai_penalties(0, v)),
    "temperature": (0.7, hf.TemperatureLogitsWarper),
    "top_k": (40, hf.TopKLogitsWarper),
    "top_p": (0.8, hf.TopPLogitsWarper),
    "min_p": (0.05, hf.MinPLogitsWarper),
    "typical_p": (0.6, hf.TypicalLogitsWarper),
    "watermark": (True, lambda _: hf.WatermarkLogitsProcessor(VOCAB, "cpu")),
}


@pytest.mark.parametrize("names", [[name] for name in CONTROLS] + [list(CONTROLS)], ids=[*CONTROLS, "all"])
def test_each_control_gives_the_distribution_of_transformers(sample, names):
    params = SamplingParams(**{name: CONTROLS[name][0] for name in names})
    processors = [CONTROLS[name][1](CONTROLS[name][0]) for name in names]
    for seed in range(3):
        logits = scores = random_logits(seed)
        history = random.Random(seed).choices([*logits[0].topk(12).indices.tolist(), 5, 6], k=30)
        for processor in processors:
            scores = processor(torch.tensor([history]), scores)
        # The middle of each token's stretch of the cumulative distribution must give that token.
        probabilities = scores[0].double().softmax(dim=0)
        tokens = torch.where(probabilities > 1e-4)[0]
        if sample is on_the_interpreter:  # it is slow, and a wrong cut moves every point
            tokens = tokens[:: len(tokens) // 5 + 1]
        points = (probabilities.cumsum(dim=0) - probabilities / 2)[tokens].tolist()
        choices = [SamplingRow(params, point, history, PROMPT) for point in [*points, 0.0, 1 - 2**-53]]
        *chosen, first, last = (one.token for one in sample(logits.repeat(len(choices), 1), choices))
        assert chosen == tokens.tolist()
        assert probabilities[first] > 0 and probabilities[last] > 0


def test_greedy_takes_penalties_and_the_watermark_but_no_cut(sample):
    params = SamplingParams(temperature=0, repetition_penalty=1.5, watermark=True, top_k=1, typical_p=0.1)
    processors = hf.LogitsProcessorList([hf.RepetitionPenaltyLogitsProcessor(1.5), CONTROLS["watermark"][1](True)])
    logits = torch.cat([random_logits(seed) for seed in range(20)])
    history = logits.topk(3).indices
    chosen = sample(logits.clone(), [SamplingRow(params, 0.5, row, 2) for row in history.tolist()])
    assert [one.token for one in chosen] == processors(history, logits).argmax(dim=1).tolist()


@pytest.mark.parametrize("temperature", [0, 1])
def test_banned_and_masked_tokens_are_never_chosen(sample, temperature):
    params, mask = SamplingParams(temperature=temperature), (1 << 9 | 1 << 1002).to_bytes(126, "little")
    choices = [SamplingRow(params, 0.3, banned=banned, mask=mask) for banned in ([9], [1002], [9, 1002])]
    assert [one.token for one in sample(random_logits().repeat(3, 1), choices)] == [1002, 9, NONE_ALLOWED]


def test_logprobs_are_the_models_own(sample):
    logits = random_logits() - 30
    expected = logits[0].log_softmax(dim=0)
    params = SamplingParams(temperature=0.5, logit_bias={11: 100})
    drawn, forced = sample(
        logits.repeat(2, 1), [SamplingRow(params, 0.5, top=20), SamplingRow(params, forced=1002, top=0)]
    )
    for one, token in ((drawn, 11), (forced, 1002)):
        assert one.scored[:3] == (
            token,
            pytest.approx(float(expected[token]), abs=1e-5),
            (expected >= expected[token]).sum(),
        )
    assert [token for token, _ in drawn.scored.top] == expected.topk(20).indices.tolist()
    assert [value for _, value in drawn.scored.top] == pytest.approx(expected.topk(20).values.tolist(), abs=1e-5)
    assert forced.scored.top == []


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_row_that_is_not_finite_fails_alone(sample, bad):
    logits = random_logits().repeat(2, 1)
    logits[0, 1001] = bad
    choices = [SamplingRow(SamplingParams(top_p=0.5), 0.5, top=2), SamplingRow(SamplingParams(temperature=0))]
    assert [one.token for one in sample(logits.clone(), choices)] == [NOT_FINITE, logits[1].argmax()]


@pytest.mark.parametrize(
    "values", [{"temperature": 1e-45}, {"top_p": 1e-300}, {"min_p": 1}, {"top_k": 1}, {"repetition_penalty": 1e-300}]
)
def test_extreme_values_leave_the_best_token(sample, values):
    logits = random_logits()
    best = int(logits.argmax())
    choices = [SamplingRow(SamplingParams(**values), point, [best]) for point in (0.0, 0.5, 0.999)]
    assert [one.token for one in sample(logits.repeat(3, 1), choices)] == [best] * 3


def test_equal_logits_and_huge_values_still_spread(sample):
    params = SamplingParams(temperature=1e300, top_k=2**70, top_p=0.5, typical_p=0.5)
    choices = [SamplingRow(params, (token + 0.5) / VOCAB) for token in (0, 500, 1002)]
    assert [one.token for one in sample(torch.zeros(3, VOCAB), choices)] == [0, 500, 1002]


def test_random_numbers_are_uniform_over_seeds_and_over_positions():
    many, one = np.arange(8000, dtype=np.uint64), np.zeros(1, np.uint64)
    for draws in (sampling.uniform(sampling.mix(many), one + 7), sampling.uniform(sampling.mix(one), many)):
        assert ((torch.tensor(draws).histc(10, 0, 1) - 800) ** 2 / 800).sum() < 28  # chi-squared at p = 0.001


def test_random_numbers_are_those_of_the_first_release():
    seeds, positions = np.array([0, 7, 2**64 - 1], np.uint64), np.array([1, 4096, 3], np.int32)
    assert sampling.uniform(sampling.mix(seeds), positions).tolist() == [
        0.7012121095215252,
        0.6646503259013194,
        0.9269618291063265,
    ]


@pytest.mark.long
def test_transformers_detector_finds_the_watermark_and_only_that(smollm2):
    detector = hf.WatermarkDetector(hf.AutoConfig.from_pretrained(smollm2), "cpu", hf.WatermarkingConfig())
    marks = [True, True, False, False]
    params = [SamplingParams(seed=i, watermark=mark, max_tokens=96, ignore_eos=True) for i, mark in enumerate(marks)]
    with LLM(smollm2, num_blocks=64) as llm:
        outputs = llm.generate(["Once upon a time"] * 4, params)
    assert detector(torch.tensor([list(out.outputs[0].token_ids) for out in outputs])).tolist() == marks
