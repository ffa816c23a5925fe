"""The limits of docs/limits.md: each is reached, and one more is refused by name.

Those on images are tested in tests/processing/images, and the body's and the queue's in tests/serving/gateway.
"""

import json
import os

import pytest
from pydantic import ValidationError

from halimede import LLM, LoadError, LoRARequest
from halimede.config import lora
from halimede.config.engine import MAX_LORA_RANK
from halimede.llm.adapters import MAX_ADAPTERS
from halimede.processing.excerpts import WINDOW
from halimede.processing.input_processor import MAX_PROMPT_CHARACTERS
from halimede.processing.lark import MAX_SCHEMA_CHARACTERS, MAX_SCHEMA_DEPTH, MAX_TOOL_SCHEMA_CHARACTERS
from halimede.processing.pooling import MAX_PAIR_CHARACTERS
from halimede.processing.tokenizer import Tokenizer
from halimede.processing.tools import MAX_TOOLS
from halimede.protocol import params, schema, validation, wire
from halimede.protocol.errors import InvalidRequest
from tests.adapters import make_adapter
from tests.servers import ROOT

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
USER = {"role": "user", "content": ""}


def tools(count, **function):
    return [{"type": "function", "function": {"name": f"f{index}", **function}} for index in range(count)]


def nested(depth):
    value = {}
    for _ in range(depth - 2):
        value = [value]
    return {"examples": value if isinstance(value, list) else [value]}


def padded(length):
    return '{"type":"string","title":"'.ljust(length - 2) + '"}'


LIMITS = {  # name: the limit, the field in the refusal, the route, and the fields of a request of a given size
    "n": (params.MAX_CHOICES, "n", COMPLETE, lambda size: {"n": size}),
    "prompts": (schema.MAX_PROMPTS, "prompt", COMPLETE, lambda size: {"prompt": [[5]] * size}),
    "choices": (schema.MAX_PROMPTS, "n", COMPLETE, lambda size: {"prompt": [[5]] * -(-size // 128), "n": 128}),
    "context": (1024, "prompt", COMPLETE, lambda size: {"prompt": [5] * size}),
    "beams": (params.MAX_CHOICES, "n", COMPLETE, lambda size: {"n": size, "use_beam_search": True, "max_tokens": 2}),
    "allowed": (
        params.MAX_ALLOWED_TOKENS,
        "allowed_token_ids",
        COMPLETE,
        lambda size: {"allowed_token_ids": [40] * size},
    ),
    "stops": (params.MAX_STOPS, "stop", COMPLETE, lambda size: {"stop": ["x"] * size}),
    "stop length": (params.MAX_STOP_LENGTH, "stop.0", COMPLETE, lambda size: {"stop": "x" * size}),
    "stop lists": (
        params.MAX_STOPS,
        "stop_token_sequences",
        COMPLETE,
        lambda size: {"stop_token_sequences": [[5] * params.MAX_STOP_LENGTH] * size},
    ),
    "transfer id": (
        256,
        "kv_transfer_params.transfer_id",
        COMPLETE,
        lambda size: {"kv_transfer_params": {"transfer_id": "x" * size}},
    ),
    "stop ids": (params.MAX_LISTED_TOKENS, "stop_token_ids", COMPLETE, lambda size: {"stop_token_ids": [5] * size}),
    "biases": (  # the vocabulary is smaller than the limit, so each key is the same id
        params.MAX_LISTED_TOKENS,
        "logit_bias",
        COMPLETE,
        lambda size: {"logit_bias": {"0" * zeros + "5": 1 for zeros in range(size)}},
    ),
    "logprobs": (20, "logprobs", COMPLETE, lambda size: {"logprobs": size}),
    "schema": (MAX_SCHEMA_CHARACTERS, "guided_json", COMPLETE, lambda size: {"guided_json": padded(size)}),
    "depth": (MAX_SCHEMA_DEPTH, "guided_json", COMPLETE, lambda size: {"guided_json": nested(size)}),
    "guided": (params.MAX_GUIDED_CHOICES, "guided_choice", COMPLETE, lambda size: {"guided_choice": ["a"] * size}),
    "tools": (MAX_TOOLS, "tools", "/tokenize", lambda size: {"messages": [USER], "tools": tools(size)}),
    "messages": (schema.MAX_MESSAGES, "messages", CHAT, lambda size: {"messages": [USER] * size}),
    "parts": (schema.MAX_MESSAGES, "messages", CHAT, lambda size: {"messages": [USER | {"content": [""] * size}]}),
}


def post(gateway, path, fields):
    usual = {COMPLETE: {"prompt": "hi", "max_tokens": 0}, CHAT: {"max_tokens": 0, "truncate_prompt_tokens": 8}}
    return gateway.post(path, json=usual.get(path, {}) | fields)


def refusal(response):
    assert response.status_code == 400, response.text
    return response.json()["error"]["param"], response.json()["error"]["message"]


@pytest.mark.parametrize("name", LIMITS)
def test_a_limit_is_reached_and_not_passed(gateway, name):
    limit, field, path, request = LIMITS[name]
    assert (response := post(gateway, path, request(limit))).status_code == 200, response.text
    named, message = refusal(post(gateway, path, request(limit + 1)))
    assert named == field and str(limit) in message
    assert f"{limit:,}" in (ROOT / "docs/limits.md").read_text()


@pytest.mark.parametrize(("length", "words"), [(MAX_PROMPT_CHARACTERS + 1, "the limit is"), (10**6, "cannot fit")])
def test_of_a_hopeless_text_one_window_at_most_is_tokenized(gateway, monkeypatch, length, words):
    seen, encode = [], Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda self, text, *rest: seen.append(text) or encode(self, text, *rest))
    named, message = refusal(post(gateway, COMPLETE, {"prompt": "x" * length}))
    assert named == "prompt" and words in message and sum(map(len, seen)) <= WINDOW


def test_the_totals_of_a_request(gateway):
    half = [5] * (schema.MAX_TOKEN_IDS // 2)
    assert str(schema.MAX_TOKEN_IDS) in refusal(post(gateway, COMPLETE, {"prompt": [half, half, [5]]}))[1]
    large = tools(6, strict=True, parameters={"type": "object", "description": "x" * 90_000})
    assert str(MAX_TOOL_SCHEMA_CHARACTERS) in refusal(post(gateway, CHAT, {"messages": [USER], "tools": large}))[1]
    with pytest.raises(InvalidRequest, match=str(schema.MAX_JSON_BYTES)):
        wire.decode_request(b" " * (schema.MAX_JSON_BYTES + 1))


MANY = dict.fromkeys(map(str, range(5000)), "bad")


@pytest.mark.parametrize(
    "fields",
    [
        MANY,
        {"prompts": [["bad"] * 5000]},
        {"messages": ["bad"] * 5000},
        {"sampling": MANY},
        {"sampling": {"logit_bias": MANY}},
        {"sampling": {"structured_outputs": MANY}},
    ],
    ids=lambda fields: json.dumps(fields)[:40],
)
def test_a_flood_of_mistakes_is_not_examined_to_its_end(monkeypatch, fields):
    """Describing millions of them would hold the GIL, and so every stream, for many seconds."""
    counts, errors = [], ValidationError.errors
    monkeypatch.setattr(params, "first_problem", lambda error: (counts.append(len(errors(error))), ("field", "bad"))[1])
    monkeypatch.setattr(validation, "first_problem", params.first_problem)
    with pytest.raises(InvalidRequest):
        validation.validate(schema.GenerateRequest, {"prompts": ["hi"]} | fields)
    assert max(counts, default=0) <= 2


def test_the_limits_of_pooling(poolers):
    most = schema.MAX_PROMPTS
    for model, path, field, fields in (
        ("embedder", "/v1/embeddings", "input", {}),
        ("reranker", "/rerank", "documents", {"query": "a"}),
    ):
        assert poolers[model].post(path, json=fields | {field: ["b"] * most}).status_code == 200
        named, message = refusal(poolers[model].post(path, json=fields | {field: ["b"] * (most + 1)}))
        assert named == field and str(most) in message

    def rerank(length):
        body = {"query": "a" * length, "documents": ["b"] * most, "truncate_prompt_tokens": 8}
        return poolers["reranker"].post("/rerank", json=body)

    assert rerank(MAX_PAIR_CHARACTERS // most).status_code == 200
    assert str(MAX_PAIR_CHARACTERS) in refusal(rerank(MAX_PAIR_CHARACTERS // most + 1))[1]


def test_the_limits_of_adapters(tiny_model, tmp_path):
    def use(name):
        return llm.generate("a", params.SamplingParams(max_tokens=1), lora_request=LoRARequest(name, 1, tmp_path))

    make_adapter(tmp_path, tiny_model, r=MAX_LORA_RANK, target_modules=["q_proj"])
    with LLM(tiny_model, enable_lora=True, max_lora_rank=MAX_LORA_RANK, max_loras=256, num_blocks=64) as llm:
        assert use("x" * lora.MAX_ADAPTER_NAME)
        with pytest.raises(InvalidRequest, match=str(lora.MAX_ADAPTER_NAME)):
            use("x" * (lora.MAX_ADAPTER_NAME + 1))
        named = llm.frontend.adapters._named
        named |= dict.fromkeys(map(str, range(MAX_ADAPTERS - 2)), *named.values())
        assert use("the last")
        with pytest.raises(InvalidRequest, match=str(MAX_ADAPTERS)):
            use("one more")
    for setting, limit in (("max_lora_rank", MAX_LORA_RANK), ("max_loras", 256)):
        with pytest.raises(LoadError, match=f"{setting}: .*{limit}"):
            LLM(tiny_model, enable_lora=True, **{setting: limit + 1})


@pytest.mark.parametrize(("size", "cause"), [(lora.MAX_ADAPTER_BYTES + 1, "32 GiB"), (1 << 30, "free memory")])
def test_an_adapter_that_is_too_large_is_not_read(tmp_path, monkeypatch, size, cause):
    monkeypatch.setattr(lora, "available_memory", lambda: 3 << 30)
    (file := tmp_path / "adapter_model.safetensors").touch()
    os.truncate(file, size)
    with pytest.raises(LoadError, match=cause):
        lora.read_weights(tmp_path)
