"""The real SmolVLM-256M through Triton, by every front end, against transformers' greedy answers."""

import base64
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import transformers

from halimede.serving.client import Client
from tests.pictures import SMOLVLM, conversation, drawing, file_of, load_image_oracle, oracle_inputs
from tests.servers import ROOT, halimede_serve
from tests.serving.triton.streams import Failed, ask

pytestmark = pytest.mark.long

SETTINGS = {"size": {"longest_edge": 512}}  # one tile an image, where the default makes 13 of these
TOKENS = 12
RED, BLUE = drawing("ellipse", "red"), drawing("rectangle", "blue")
QUESTION = "What shape and colour is in this picture? Answer in one sentence."
CHATS = {
    "red": (RED, QUESTION),
    "blue": (BLUE, QUESTION),
    "both": ("First:", RED, "Second:", BLUE, "Describe the two pictures."),
    "text": ("What is the capital of France?",),
}


@pytest.fixture(scope="module")
def server():
    flags = "--mm-processor-kwargs", json.dumps(SETTINGS), "--max-num-batched-tokens", "48"  # which cuts each tile
    with halimede_serve(SMOLVLM, *flags, "--kv-cache-dtype", "float32", "--num-blocks", "16") as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def expected():
    oracle, tokenizer, answers = load_image_oracle(SMOLVLM), transformers.AutoTokenizer.from_pretrained(SMOLVLM), {}
    for name, parts in CHATS.items():
        inputs = oracle_inputs(SMOLVLM, *parts, **SETTINGS)
        output = oracle.generate(**inputs, do_sample=False, max_new_tokens=TOKENS)[0, inputs["input_ids"].shape[1] :]
        answers[name] = tokenizer.decode(output, skip_special_tokens=True)
    return answers


def chat(client, messages, **options):
    return client.chat.completions.create(model=SMOLVLM, messages=messages, temperature=0, max_tokens=TOKENS, **options)


def test_one_image_and_two_beside_text(client, expected):
    names = ["red", "text", "both", "text"]
    with ThreadPoolExecutor(len(names)) as threads:
        answers = list(threads.map(lambda name: chat(client, conversation(*CHATS[name])), names))
    assert [answer.choices[0].message.content for answer in answers] == [expected[name] for name in names]


def test_another_image_does_not_reuse_the_first_ones_kv(client, expected):
    names = ["red", "blue", "red"]
    answers = [chat(client, conversation(*CHATS[name]), extra_body={"cache_salt": "own"}) for name in names]
    assert expected["red"] != expected["blue"]
    assert [answer.choices[0].message.content for answer in answers] == [expected[name] for name in names]
    whole_blocks = (answers[0].usage.prompt_tokens - 1) // 16 * 16
    assert [answer.usage.prompt_tokens_details.cached_tokens for answer in answers] == [0, 0, whole_blocks]


def test_the_triton_image_input(server, expected):
    inputs = {
        "text_input": "<|im_start|>User: First:<image>Second:<image>Describe the two pictures.<end_of_utterance>\n"
        "Assistant:",
        "sampling_parameters": {"temperature": 0, "max_tokens": TOKENS},
        "exclude_input_in_output": True,
    }
    with Client(server.grpc) as client:
        inputs["model"] = client.model
    images = [base64.b64encode(file_of(image)) for image in (RED, BLUE)]
    (response,) = ask(server, image=np.array(images, object), **inputs)
    assert response["text_output"] == [expected["both"].encode()]
    with pytest.raises(Failed, match=r"invalid_argument: image\.1: is corrupt"):
        ask(server, image=np.array([images[0], images[1][:400]], object), **inputs)


def test_client_stream_sends_files(server, expected, tmp_path):
    RED.save(tmp_path / "my photo.png")
    command = [sys.executable, ROOT / "client/client_stream.py", "--url", server.grpc, "--max_output_len", str(TOKENS)]

    def run(*parts):
        flags = [word for part in parts for word in ("--content", part)]
        return subprocess.run([*command, *flags], cwd=tmp_path, capture_output=True, text=True, timeout=300)

    assert run("image_url:my photo.png", f"text:{QUESTION}").stdout == expected["red"] + "\n"
    missing = run("image_url:absent.png")
    assert missing.returncode == 2 and "cannot read the image 'absent.png'" in missing.stderr


def test_by_default_no_url_or_file_is_read(server, client, tmp_path):
    RED.save(tmp_path / "red.png")
    for url, cause in [
        (server.url + "/health", "not in --allowed-media-domains"),
        ((tmp_path / "red.png").as_uri(), "only under --allowed-local-media-path"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            chat(client, [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}])
