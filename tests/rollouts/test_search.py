"""Beam search, allowed tokens and the modes of logprobs, against transformers."""

import pytest
import torch
import transformers

from halimede import LLM, BeamSearchParams, InvalidRequest, SamplingParams
from tests.checkpoints import load_oracle, make_checkpoint

PROMPT = list(range(3, 40))
EXACT = {"kv_cache_dtype": "float32", "max_model_len": 128}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("exact"))


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model, max_input_len=len(PROMPT), **EXACT) as llm:
        yield llm


@pytest.mark.parametrize("width", [1, 4, 12])
def test_the_beams_are_those_of_transformers(model, llm, width):
    wanted = load_oracle(model).generate(
        torch.tensor([PROMPT]), do_sample=False, num_beams=width, num_return_sequences=width, max_new_tokens=14,
        eos_token_id=1002, suppress_tokens=[1002],
    )  # fmt: skip
    found, other = llm.beam_search([PROMPT, PROMPT[:9]], BeamSearchParams(width, 14, ignore_eos=True))
    assert [beam.tokens for beam in found.sequences] == wanted.tolist()
    assert len({tuple(beam.tokens) for beam in other.sequences}) == width


def test_beams_that_end_compete_by_their_length(llm):
    (free,) = llm.beam_search([PROMPT], BeamSearchParams(3, 10, ignore_eos=True))
    end = free.sequences[0].tokens[len(PROMPT) + 2]

    def search(**settings):
        params = SamplingParams(use_beam_search=True, n=3, max_tokens=10, stop_token_ids=[end], **settings)
        return llm.generate(PROMPT, params)[0].outputs

    short, long = search(length_penalty=0)[0], search(length_penalty=20)[0]
    assert (short.finish_reason, short.token_ids[-1], long.finish_reason) == ("stop", end, "length")
    assert all(len(beam.token_ids) > 5 for beam in search(length_penalty=0, min_tokens=5))


@pytest.mark.parametrize(
    ("settings", "field"),
    [
        ({"use_beam_search": True, "top_p": 0.5}, "top_p"),
        ({"use_beam_search": True, "stop": "a"}, "stop"),
        ({"length_penalty": 2}, "length_penalty"),
        ({"allowed_token_ids": [5, 1003]}, "allowed_token_ids"),
        ({"allowed_token_ids": [5], "structured_outputs": {"regex": "zz"}}, "allowed_token_ids"),
    ],
)
def test_what_cannot_be_done_is_refused(llm, settings, field):
    with pytest.raises(InvalidRequest) as refused:
        llm.generate(PROMPT, SamplingParams(max_tokens=4, **settings))
    assert refused.value.field == field


def test_only_allowed_tokens_are_drawn(llm):
    allowed = llm.tokenize("a") + llm.tokenize("b") + [900]
    drawn = llm.generate(PROMPT, SamplingParams(allowed_token_ids=allowed, max_tokens=60, temperature=9, seed=0))
    assert set(drawn[0].outputs[0].token_ids) == set(allowed)
    both = SamplingParams(allowed_token_ids=allowed, structured_outputs={"regex": "[b-z]{9}"}, max_tokens=3)
    assert llm.tokenize("a")[0] not in llm.generate(PROMPT, both)[0].outputs[0].token_ids


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
@pytest.mark.parametrize("mode", ["raw_logits", "processed_logits", "processed_logprobs"])
def test_the_modes_of_logprobs(model, mode, kernels):
    ids = torch.tensor([PROMPT])
    logits = load_oracle(model)(ids).logits[:, -1].detach()
    penalty, cooler = transformers.RepetitionPenaltyLogitsProcessor(1.5), transformers.TemperatureLogitsWarper(0.7)
    cases = [
        (
            {"temperature": 0.7, "repetition_penalty": 1.5, "top_k": 4},
            [penalty, cooler, transformers.TopKLogitsWarper(4)],
        ),
        ({"temperature": 0.7, "typical_p": 0.5}, [cooler, transformers.TypicalLogitsWarper(0.5)]),
        ({"temperature": 0.7}, [cooler]),
        ({"temperature": 0, "repetition_penalty": 1.5}, [penalty]),
    ]
    with LLM(model, logprobs_mode=mode, kernels=kernels, **EXACT) as llm:
        for settings, steps in cases:
            wanted = logits if mode == "raw_logits" else transformers.LogitsProcessorList(steps)(ids, logits.clone())
            wanted = (wanted.log_softmax(-1) if mode.endswith("logprobs") else wanted)[0]
            (output,) = llm.generate(PROMPT, SamplingParams(max_tokens=1, logprobs=6, seed=0, **settings))
            (found,), top = output.outputs[0].logprobs, wanted.topk(min(6, int(wanted.isfinite().sum()))).indices
            assert found.keys() == {*top.tolist(), *output.outputs[0].token_ids}
            assert [each.logprob for each in found.values()] == pytest.approx(wanted[list(found)].tolist(), abs=2e-4)
