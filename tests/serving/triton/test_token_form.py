import re

import numpy as np
import pytest

from halimede.protocol import schema
from halimede.protocol.params import SamplingParams
from halimede.serving.client import Client
from tests.checkpoints import load_oracle, oracle_logits
from tests.serving.triton.streams import ENDLESS, Failed, Stream, ask, joined

PROMPT = [5, 300, 41, 777, 12]
FORTY = {"max_tokens": 40, "ignore_eos": True}


def tokens(triton, parameters=FORTY, **inputs):
    return joined(ask(triton, parameters, INPUT_IDS=PROMPT, **inputs))


def test_the_default_is_transformers_greedy(triton, tiny_model):
    output = tokens(triton)
    logits = oracle_logits(load_oracle(tiny_model), PROMPT + output)[len(PROMPT) - 1 : -1]
    assert len(output) == 40
    assert (logits.max(1).values - logits[range(40), output]).max() < 1e-3


def test_the_shape_of_a_stream(triton):
    responses = ask(triton, {"ignore_eos": True}, INPUT_IDS=PROMPT)
    assert len(joined(responses)) == 512 and len(responses[0]["OUTPUT_IDS"]) == 1
    assert [r["IBIS_EOS_ATTR"] for r in responses] == [[6 * r["final"], len(r["OUTPUT_IDS"])] for r in responses]
    assert all(response["OUTPUT_IDS"] for response in responses)
    (only,) = ask(triton, {"max_tokens": 1}, INPUT_IDS=PROMPT)
    assert only["IBIS_EOS_ATTR"] == [6, 1]


def test_the_end_token_is_sent_with_flag_1(triton):
    (only,) = ask(triton, INPUT_IDS=PROMPT, sampling_parameters={"logit_bias": {2: 100}, "max_tokens": 1})
    assert (only["OUTPUT_IDS"], only["IBIS_EOS_ATTR"]) == ([2], [1, 1])


def test_stop_strings_and_grammars(triton):
    with Client(triton.grpc) as client:
        plain = tokens(triton)
        stop = re.search("[a-z]{3}", client.detokenize(plain[5:]))[0]
        stopped = ask(triton, FORTY | {"stop": stop}, INPUT_IDS=PROMPT)
        count = next(count for count in range(40) if stop in client.detokenize(plain[:count]))
        assert joined(stopped) == plain[:count] and stopped[-1]["IBIS_EOS_ATTR"][0] == 1
        chosen = tokens(triton, {"structured_outputs": '{"choice": ["yes", "no"]}'})
        assert client.detokenize(chosen, skip_special_tokens=True) in ("yes", "no")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("TEMPERATURE", 0.5),
        ("TOP_K", 3),
        ("TOP_P", 0.5),
        ("TYPICAL_P", 0.25),
        ("SEED", 2**64 - 1),
        ("REPETITION_PENALTY", 0.25),
        ("FREQUENCY_PENALTY", -2),
        ("PRESENCE_PENALTY", -2),
        ("WATERMARK", True),
    ],
)
def test_each_sampling_tensor_is_applied(triton, name, value):
    base = {"DO_SAMPLE": True, "SEED": 0}
    changed = tokens(triton, **base | {name: value})
    assert changed != tokens(triton, **base)
    values = {"seed": 0, "top_k": 0, "repetition_penalty": 1, **FORTY, name.lower(): value}
    with Client(triton.grpc) as client:
        reply = client.ask(schema.GenerateRequest(prompts=[PROMPT], sampling=SamplingParams(**values)))
    assert changed == reply["choices"][0]["token_ids"]


def test_what_turns_sampling_on(triton):
    greedy, sampled = tokens(triton), tokens(triton, DO_SAMPLE=True, SEED=0)
    assert greedy != sampled != tokens(triton, DO_SAMPLE=True) != tokens(triton, DO_SAMPLE=True)
    assert tokens(triton, TEMPERATURE=1, SEED=0) == tokens(triton, DO_SAMPLE=True, TEMPERATURE=0) == greedy
    assert tokens(triton, sampling_parameters={"temperature": 1}, DO_SAMPLE=False) == greedy
    assert tokens(triton, sampling_parameters={"temperature": 1, "seed": 0}) == sampled
    assert tokens(triton, FORTY | {"do_sample": True, "seed": 0}) == sampled


def test_a_tensor_wins_over_the_json_and_the_json_over_parameters(triton):
    mixed = tokens(
        triton, FORTY | {"seed": 1}, sampling_parameters={"seed": 2, "max_tokens": 9}, DO_SAMPLE=True, SEED=3
    )
    assert mixed == tokens(triton, DO_SAMPLE=True, SEED=3)[:9]


BAD = [
    ({"INPUT_IDS": [5, -1]}, "INPUT_IDS"),
    ({"INPUT_IDS": [1003]}, "INPUT_IDS"),
    ({"INPUT_IDS": []}, "INPUT_IDS"),
    ({"INPUT_IDS": [5] * (1 << 17)}, "INPUT_IDS"),
    ({"INPUT_IDS": np.ones((2, 3), np.int64)}, "INPUT_IDS"),
    ({"TEMPERATURE": float("nan")}, "TEMPERATURE"),
    ({"TEMPERATURE": -1}, "TEMPERATURE"),
    ({"TEMPERATURE": np.ones((1, 2), np.float32)}, "TEMPERATURE"),
    ({"SEED": np.ones((1, 0), np.uint64)}, "SEED"),
    ({"TOP_K": -1}, "TOP_K"),
    ({"TOP_P": 0}, "TOP_P"),
    ({"TYPICAL_P": 1.5}, "TYPICAL_P"),
    ({"REPETITION_PENALTY": 0}, "REPETITION_PENALTY"),
    ({"FREQUENCY_PENALTY": 2.5}, "FREQUENCY_PENALTY"),
    ({"PRESENCE_PENALTY": float("inf")}, "PRESENCE_PENALTY"),
    ({"sampling_parameters": "{"}, "sampling_parameters"),
    ({"sampling_parameters": b"\xff"}, "sampling_parameters"),
    ({"sampling_parameters": {"max_tokens": 0}}, "max_tokens"),
    ({"sampling_parameters": {"n": 2}}, "n"),
    ({"sampling_parameters": {"logprobs": 1}}, "logprobs"),
    ({"sampling_parameters": {"priority": "high"}}, "priority"),
    ({"sampling_parameters": {"do_sample": "maybe"}}, "do_sample"),
    ({"sampling_parameters": {"early_stopping": True}}, "early_stopping"),
    ({"return_logprobs": True}, "return_logprobs"),
    ({"text_input": "both"}, "inputs"),
]


def test_a_bad_request_fails_alone_and_names_its_field(triton):
    solo = tokens(triton)
    with Stream(triton) as neighbour, Stream(triton) as stream:
        neighbour.send(ENDLESS, INPUT_IDS=PROMPT)
        for inputs, field in BAD:
            with pytest.raises(Failed, match=f"^invalid_argument: {field}: "):
                stream.send(**{"INPUT_IDS": PROMPT} | inputs).receive()
        assert joined(stream.send(FORTY, INPUT_IDS=PROMPT).responses()) == solo  # so no error came twice
        output = []
        while len(output) < 40:
            output += neighbour.receive()["OUTPUT_IDS"]
    assert output[:40] == solo
