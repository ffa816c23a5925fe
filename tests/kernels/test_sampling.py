"""Both samplers against transformers' processors."""

import math
import random

import pytest
import torch
import transformers as hf

from halimede import LLM, SamplingParams
from halimede.kernels import sampling
from halimede.kernels.cpu.pool import Pool
from halimede.kernels.cpu.sampler import Sampler
from halimede.kernels.sampling import NONE_ALLOWED, NOT_FINITE, SamplingRow

VOCAB, PROMPT = 1003, 12


@pytest.fixture(scope="module", params=["cpu", "torch"])
def sample(request):
    pool = Pool(2)
    yield Sampler(pool, 1024) if request.param == "cpu" else sampling.sample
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
    for draws in ([sampling.uniform(i, 7) for i in range(8000)], [sampling.uniform(0, i) for i in range(8000)]):
        assert ((torch.tensor(draws).histc(10, 0, 1) - 800) ** 2 / 800).sum() < 28  # chi-squared at p = 0.001


def test_transformers_detector_finds_the_watermark_and_only_that(smollm2):
    detector = hf.WatermarkDetector(hf.AutoConfig.from_pretrained(smollm2), "cpu", hf.WatermarkingConfig())
    marks = [True, True, False, False]
    params = [SamplingParams(seed=i, watermark=mark, max_tokens=96, ignore_eos=True) for i, mark in enumerate(marks)]
    with LLM(smollm2, num_blocks=64) as llm:
        outputs = llm.generate(["Once upon a time"] * 4, params)
    assert detector(torch.tensor([list(out.outputs[0].token_ids) for out in outputs])).tolist() == marks
