"""Requests modelled on other servers' bug reports, on real weights. Each kind also has a small test of its own."""

import json
from contextlib import contextmanager

import pytest
import tokenizers

from halimede import LLM
from halimede.config.hub import find_tokenizer
from halimede.serving.gateway.local import LocalClient
from tests.checkpoints import edit_json, make_checkpoint
from tests.servers import ROOT, fetch
from tests.serving.gateway.test_faults import serve

SAMPLES = ROOT.parent / "shared/samples/failing-requests.jsonl"
CASES = {case["id"]: case for case in map(json.loads, SAMPLES.read_text().splitlines())} if SAMPLES.exists() else {}

pytestmark = [pytest.mark.long, pytest.mark.skipif(not CASES, reason="the samples are absent")]


@contextmanager
def asking(case, folder, smollm2):
    model = case["model"]
    if "/" not in model:
        model, source = make_checkpoint(folder, vocab_size=49160), find_tokenizer(smollm2)
        (model / "tokenizer_config.json").write_text((source / "tokenizer_config.json").read_text())
        backend = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
        backend.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"] * (case["id"] == "G07"))
        backend.save(str(model / "tokenizer.json"))
        if case["id"] == "G04":
            listed = {"49152": {"content": "<|turn_over|>", "special": True}}
            edit_json(model / "tokenizer_config.json", added_tokens_decoder=listed, eos_token="<|turn_over|>")
    with LLM(model, chat_template=case.get("chat_template")) as llm, serve(LocalClient(llm.engine)) as gateway:

        def ask(**changes):
            status, text = fetch(gateway.url + case["route"], case["body"] | changes)
            assert status == 200, text
            return json.loads(text)

        yield ask


@pytest.mark.parametrize("name", CASES)
def test_a_reported_request_gets_its_expected_result(name, tmp_path, smollm2):
    with asking(CASES[name], tmp_path, smollm2) as ask:
        reply = ask()
        choice = reply.get("choices", [{}])[0]
        if name == "G01":
            assert reply["usage"]["prompt_tokens"] > ask(tools=None)["usage"]["prompt_tokens"] + 50
        elif name == "G02":
            assert (choice["finish_reason"], choice["message"].get("tool_calls")) == ("stop", None)
        elif name == "G04":
            assert reply["tokens"] == [6004, 49152]
        elif name == "G06":
            assert json.loads(choice["message"]["content"]).keys() == {"writer_surname"}
        elif name == "G07":
            assert ask(return_token_ids=True)["choices"][0]["token_ids"] == [49154]
        elif name == "G13":
            assert choice["message"]["content"].startswith('{"v": {')
        elif name == "G17":
            assert json.loads(choice["message"]["content"])["score"] % 5 == 0
        elif name == "G19":
            assert choice["message"] == ask(temperature=0, top_p=1)["choices"][0]["message"]
        else:
            assert reply["usage"]["completion_tokens"] > 0
