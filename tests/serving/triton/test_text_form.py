import json
import subprocess

import pytest

from halimede.serving.client import Client
from halimede.serving.triton import programs
from tests.servers import fetch
from tests.serving.triton.streams import Failed, ask, joined

PROMPT = "naïve 你好"
GREEDY = {"temperature": "0", "max_tokens": "30", "repetition_penalty": "1", "ignore_eos": "true"}  # as genai-perf does
EXTRAS = ("finish_reason", "cumulative_logprob", "logprobs", "num_input_tokens", "num_output_tokens")
ALL = {f"return_{name}": True for name in EXTRAS}


@pytest.fixture(scope="module")
def expected(triton):
    """The prompt's ids, and the ids and text that the token form continues it with."""
    with Client(triton.grpc) as client:
        (ids,) = client.tokenize([PROMPT])
        output = joined(ask(triton, {"max_tokens": 30, "ignore_eos": True}, INPUT_IDS=ids))
        return ids, output, client.detokenize(output, skip_special_tokens=True)


def generated_tokens(triton):
    with Client(triton.grpc) as client:
        return client.describe()["stats"]["generated_tokens"]


def test_without_stream_one_response_starts_with_the_prompt(triton, expected):
    (only,) = ask(triton, text_input=PROMPT, sampling_parameters=GREEDY)
    assert only == {"text_output": [(PROMPT + expected[2]).encode()], "id": "", "final": True}
    (only,) = ask(triton, GREEDY, text_input=PROMPT, exclude_input_in_output=True)
    assert only["text_output"] == [expected[2].encode()]


def test_a_stream_carries_deltas(triton, expected):
    ids, output, text = expected
    responses = ask(triton, text_input=PROMPT, stream=True, sampling_parameters=GREEDY | {"logprobs": 2}, **ALL)
    assert b"".join(r["text_output"][0] for r in responses).decode() == text
    assert [r["finish_reason"] for r in responses] == [[b"None"]] * (len(responses) - 1) + [[b"length"]]
    assert all(r["num_input_tokens"] == [len(ids)] for r in responses)
    assert sum(r["num_output_tokens"][0] for r in responses) == 30
    positions = [position for r in responses for position in json.loads(r["logprobs"][0])]
    assert [int(next(iter(position))) for position in positions] == output
    assert all([entry["rank"] for entry in position.values()] == [1, 2] for position in positions)
    chosen = [position[str(token)] for position, token in zip(positions, output, strict=True)]
    assert set(chosen[0]) == {"logprob", "rank", "decoded_token"}
    assert responses[-1]["cumulative_logprob"] == pytest.approx([sum(entry["logprob"] for entry in chosen)], rel=1e-5)


def test_several_samples_streamed_or_not(triton):
    sampling = {"n": 3, "seed": 4, "max_tokens": 25, "stop": "a"}
    (whole,) = ask(triton, text_input=PROMPT, exclude_input_in_output=True, sampling_parameters=sampling, **ALL)
    parts = ask(triton, text_input=PROMPT, stream=True, sampling_parameters=sampling, **ALL)
    assert [b"".join(r["text_output"][i] for r in parts) for i in range(3)] == whole["text_output"]
    assert [sum(r["num_output_tokens"][i] for r in parts) for i in range(3)] == whole["num_output_tokens"]
    assert parts[-1]["finish_reason"] == whole["finish_reason"]
    assert len(set(whole["text_output"])) > 1 and b"a" not in b"".join(whole["text_output"])


def test_structured_output(triton):
    schema = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}
    sampling = {"guided_decoding": json.dumps({"json": schema}), "max_tokens": 200, "seed": 0}
    (only,) = ask(triton, text_input="x", exclude_input_in_output=True, sampling_parameters=sampling)
    assert json.loads(only["text_output"][0]) in ({"a": 1}, {"a": 2})


def test_over_http(triton, expected):
    url, numbers = f"{triton.http}/v2/models/tiny/generate", {**GREEDY, "temperature": 0.0, "priority": 1}
    status, body = fetch(url, {"text_input": PROMPT, "parameters": {"stream": False, **numbers}})
    assert (status, json.loads(body)["text_output"]) == (200, PROMPT + expected[2])
    _, body = fetch(f"{url}_stream", {"text_input": PROMPT, "stream": True, **numbers})
    events = [json.loads(line.removeprefix("data: ")) for line in body.split("\n") if line]
    assert "".join(event["text_output"] for event in events) == expected[2]
    status, body = fetch(url, {"max_tokens": 1})
    assert status == 400 and "INPUT_IDS, input_ids, text_input" in body


@pytest.mark.parametrize(
    ("inputs", "field"),
    [
        ({"text_input": ""}, "text_input"),
        ({"text_input": b"\xff"}, "text_input"),
        ({"text_input": "x" * 5_000_000}, "text_input"),
        ({"image": "aGk="}, "image"),
        ({"stream": True, "exclude_input_in_output": False}, "exclude_input_in_output"),
        ({"sampling_parameters": "[]"}, "sampling_parameters"),
        ({"sampling_parameters": {"top_p": "2"}}, "top_p"),
        ({"sampling_parameters": {"lora_name": "a"}}, "lora_name"),
        ({"sampling_parameters": {"prompt_logprobs": 1}}, "prompt_logprobs"),
        ({"TEMPERATURE": 1}, "TEMPERATURE"),
    ],
)
def test_a_bad_request_names_its_field(triton, inputs, field):
    with pytest.raises(Failed, match=f"^invalid_argument: {field}: "):
        ask(triton, **{"text_input": "hi"} | inputs)


@pytest.mark.skipif(not programs.find("perf_analyzer"), reason="there is no perf_analyzer for this machine")
@pytest.mark.parametrize(
    "request_",
    [{"text_input": ["hi"], "stream": [True]}, {"INPUT_IDS": {"content": [5, 6], "shape": [1, 2]}}],
    ids=["text", "tokens"],
)
def test_perf_analyzer(triton, tmp_path, request_):
    before = generated_tokens(triton)
    data = tmp_path / "input.json"
    data.write_text(json.dumps({"data": [request_ | {"sampling_parameters": ['{"max_tokens": 4, "min_tokens": 4}']}]}))
    command = [programs.find("perf_analyzer"), "-m", "tiny", "-u", triton.grpc, "-i", "grpc", "--async", "--streaming"]
    done = subprocess.run([*command, "--input-data", data, "--request-count", "10"], capture_output=True, timeout=120)
    assert done.returncode == 0 and b"Request count: 10" in done.stdout, done
    assert generated_tokens(triton) - before >= 40
