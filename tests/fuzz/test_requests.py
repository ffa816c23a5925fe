"""Whatever a request holds, it is answered or refused as the caller's mistake, and the engine serves on."""

import json
import re
import threading
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from halimede.llm.frontend import Frontend
from halimede.processing.replies.parser import Thinking
from halimede.protocol import schema, wire
from halimede.protocol.errors import ErrorKind, RequestError
from halimede.protocol.params import SamplingParams
from halimede.serving.dialects.triton import read_request
from halimede.serving.triton.tensors import SAMPLING_INPUTS, TEXT_SWITCHES, strings
from tests.fuzz.values import damaged, fuzz, mutants, shuffled
from tests.processing.replies.test_parser import VARIANTS, parse, reply

SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "format": "date"}}, "required": ["a"]}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "d", "parameters": SCHEMA, "strict": True}}]
MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "hi"}], "name": "u"},
    {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]},
    {"role": "tool", "tool_call_id": "1", "content": "ok"},
    {"role": "assistant", "content": [{"type": "refusal", "refusal": "no"}]},
]
TEXT = {"type": "text", "text": "hi"}
FUNCTION, INPUT_SCHEMA = {"type": "function", "name": "f", "parameters": SCHEMA}, {"name": "f", "input_schema": SCHEMA}
ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": "hi"}]},
    {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "so"}]},
    {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "1", "output": "ok"},
]
TURNS = [
    {"role": "user", "content": [TEXT, {"type": "document", "source": {"type": "text", "data": "d"}}]},
    {
        "role": "assistant",
        "content": [{"type": "thinking", "thinking": "so"}, {"type": "tool_use", "id": "1", "name": "f", "input": {}}],
    },
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [TEXT], "is_error": True}]},
]
ONE = {"max_tokens": 1}  # the scripted model does not follow a grammar
SAMPLING = {"max_tokens": 4, "stop": ["x"], "stop_token_ids": [5], "logit_bias": {"7": 1}, "seed": 1}
OPTIONS = [*SamplingParams.model_fields, "priority", "timeout", "cache_salt", "stream", "guided_decoding", "best_of"]
TRANSFER = {"do_remote_decode": False, "do_remote_prefill": False, "transfer_id": "t", "remote_port": 1}
CUT = {"truncate_prompt_tokens": 8, "truncation_side": "left", "use_activation": False, "priority": 1}
POOLED = [
    ("embedder", "/v1/embeddings", {"input": ["a", [1, 5, 6, 2]], "dimensions": 8, "encoding_format": "base64", **CUT}),
    ("embedder", "/v1/embeddings", {"messages": MESSAGES[:1], "add_special_tokens": True}),
    ("embedder", "/score", {"text_1": ["a", "b"], "text_2": ["c", "d"]}),
    ("reranker", "/score", {"text_1": "a", "text_2": ["c", "d"], **CUT}),
    ("reranker", "/rerank", {"query": "a", "documents": ["b", {"text": "c"}], "top_n": 1, "return_documents": True}),
    ("reranker", "/classify", {"input": "a", "cache_salt": "s"}),
]
BODIES = {
    "/v1/completions": [
        {"prompt": ["hi", [5, 6]], "n": 2, "echo": True, "logprobs": 1, **SAMPLING},
        {"prompt": "hi", "stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True},
        {"prompt": "hi", "structured_outputs": {"regex": ".*"}, **ONE},
    ],
    "/v1/chat/completions": [
        {"messages": MESSAGES, "echo": True, "logprobs": True, "top_logprobs": 1, "chat_template_kwargs": {"a": 1}},
        {"messages": MESSAGES[:1], "tools": TOOLS, "tool_choice": "auto", "stream": True, **ONE},
    ],
    "/v1/responses": [
        {"input": ITEMS, "instructions": "i", "tools": [FUNCTION], "reasoning": {"effort": "low"}, "stream": True},
        {"input": "hi", "text": {"format": {"type": "text"}}, "include": [], "max_output_tokens": 2, "store": True},
    ],
    "/v1/messages": [
        {"messages": TURNS, "system": [TEXT], "tools": [INPUT_SCHEMA], "stream": True, "max_tokens": 2},
        {
            "messages": TURNS[:1],
            "thinking": {"type": "enabled", "budget_tokens": 9},
            "tool_choice": {"type": "none"},
            **ONE,
        },
    ],
    "/v1/messages/count_tokens": [{"messages": TURNS, "tools": [INPUT_SCHEMA], "output_config": {"effort": "low"}}],
    "/v1/completions/render": [{"prompt": "hi", "kv_transfer_params": TRANSFER}],
    "/v1/chat/completions/render": [{"messages": MESSAGES, "tools": TOOLS, "reasoning_effort": "low"}],
    "/tokenize": [{"prompt": "hi", "return_token_strs": True}, {"messages": MESSAGES, "tools": TOOLS}],
    "/detokenize": [{"tokens": [5, 6], "skip_special_tokens": True}],
}
SHAPED = [  # valid, but the scripted model's first token breaks them
    {"messages": MESSAGES[:1], "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    {"messages": MESSAGES[:1], "tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "f"}}},
    {"messages": MESSAGES[:1], "guided_choice": ["yes", "no"]},
]
CALLS = [
    {"version": 1, "op": "generate", "prompts": ["hi", [5]], "sampling": SAMPLING, "return_prompt": True},
    {"version": 1, "op": "generate", "messages": MESSAGES, "tools": TOOLS, "sampling": ONE, "stream": True},
    {"version": 1, "op": "tokenize", "prompts": ["hi"], "return_pieces": True},
    {"version": 1, "op": "detokenize", "token_ids": [5]},
    {"version": 1, "op": "cancel", "call_id": "c" * 16},
    {"version": 1, "op": "describe", "memory": False},
]
DTYPES = {"BOOL": bool, "FP32": np.float32, "INT32": np.int32, "UINT64": np.uint64}
REFUSALS = {ErrorKind.INVALID: 400, ErrorKind.DEADLINE: 504}  # the second for a tiny timeout
CODES = {*(kind.value for kind in REFUSALS), "context_length_exceeded", "invalid_request_error", "timeout_error"}


def encoded(document):
    return json.dumps(document).encode()


def texts(documents, more_keys=()):
    whole = mutants(documents, more_keys).map(encoded)
    return st.one_of(whole, whole, whole, damaged(encoded(documents[0])))


def tensor(dtype, elements=None):
    """Triton checks a tensor's type, but lets most shapes through."""
    return arrays(dtype, st.just((1, 1)) | array_shapes(max_dims=2, min_side=0, max_side=3), elements=elements)


def some(choices):
    names = st.lists(st.sampled_from(sorted(choices)), max_size=2)
    return names.flatmap(lambda names: st.fixed_dictionaries({name: choices[name] for name in names}))


@pytest.fixture(scope="module")
def ask(engine):
    """The responses to a Triton request, or None if it is refused."""
    service = Frontend(engine)

    def ask(inputs, parameters=""):
        woken, responses = threading.Semaphore(0), []
        try:
            request = read_request(inputs, parameters, None, engine.config)
            exchange = service.open(request.request, woken.release)
            while True:
                assert woken.acquire(timeout=60)
                if read := exchange.read():
                    responses += request.write(read)
                    if read["final"]:
                        assert responses, "without a response there is no final flag, and the client hangs"
                        return responses
        except RequestError as error:
            assert error.kind in REFUSALS, error
            assert len(str(error).encode()) < 1000
            return None

    yield ask
    service.close()


def test_the_requests_that_are_mutated_are_valid(ask, gateway):
    for call in CALLS:
        assert ask({schema.INPUT_NAME: strings([encoded(call)])}), call
    assert ask({"INPUT_IDS": np.array([[5]]), "sampling_parameters": strings([encoded(SAMPLING)])})
    for path, bodies in BODIES.items():
        for body in bodies:
            assert (response := gateway.post(path, json=body)).status_code == 200, response.text


@fuzz(200)
@given(
    tensor(np.int64, st.integers(3, 50) | st.sampled_from([-1, 1003, 2**63 - 1])),
    some({name: tensor(DTYPES[kind]) for name, kind in SAMPLING_INPUTS.items()}),
    st.just(b"") | texts([SAMPLING], [*OPTIONS, *SAMPLING_INPUTS, "do_sample"]),
)
def test_token_form(ask, ids, tensors, options):
    if responses := ask({"INPUT_IDS": ids, "sampling_parameters": strings([options]), **tensors}):
        flags = [int(response["IBIS_EOS_ATTR"][0]) for response in responses]
        assert not any(flags[:-1]) and flags[-1] in (1, 5, 6)


@fuzz(200)
@given(
    st.just(b"hi") | st.binary(max_size=5),
    some({"image": st.just(strings([b"\xff"])), **{name: tensor(bool) for name in TEXT_SWITCHES}}),
    texts([SAMPLING], [*OPTIONS, *TEXT_SWITCHES]),
    st.just("") | mutants([{}], OPTIONS).map(json.dumps),
)
def test_text_form(ask, prompt, tensors, options, parameters):
    ask({"text_input": strings([prompt]), "sampling_parameters": strings([options]), **tensors}, parameters)


@fuzz(250)
@given(texts(CALLS, schema.GenerateRequest.model_fields))
def test_own_form(ask, data):
    for response in ask({schema.INPUT_NAME: strings([data])}) or ():
        assert "final" in wire.decode_response(response[schema.OUTPUT_NAME].item())


_KEYS = [*OPTIONS, "model", "max_completion_tokens", "response_format", "guided_json", "continue_final_message"]


@pytest.mark.parametrize("path", BODIES)
@fuzz(150)
@given(data=st.data())
def test_gateway(gateway, path, data):
    bodies = BODIES[path] + SHAPED * ("chat" in path)
    body = data.draw(texts(bodies) | texts(bodies, _KEYS))
    response = gateway.post(path, content=body)
    assert response.status_code in (200, *REFUSALS.values()), response.text
    events = response.text.removesuffix("data: [DONE]\n\n").split("\n\n")
    for event in filter(None, events):
        answer = json.loads(re.sub("^(event: .*\n)?data: ", "", event), parse_constant=pytest.fail)
        if isinstance(answer, dict) and answer.get("error"):
            assert answer["error"].get("code", answer["error"]["type"]) in CODES, answer


@pytest.mark.parametrize(("model", "path", "body"), POOLED, ids=range(len(POOLED)))
def test_pooling_routes(poolers, model, path, body):
    assert (response := poolers[model].post(path, json=body)).status_code == 200, response.text

    @fuzz(80)
    @given(texts([body], schema.PoolRequest.model_fields))
    def check(data):
        response = poolers[model].post(path, content=data)
        assert response.status_code in (200, *REFUSALS.values()), response.text
        json.loads(response.text, parse_constant=pytest.fail)

    check()


@pytest.mark.parametrize("path", ["/v1/load_lora_adapter", "/v1/unload_lora_adapter"])
@fuzz(80)
@given(data=texts([{"lora_name": "a", "lora_path": "/no/such/folder", "load_inplace": True}], ["lora_int_id", "op"]))
def test_adapter_routes(poolers, path, data):
    with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        response = poolers["embedder"].post(path, content=data)
    assert response.status_code in (400, 404), response.text


@fuzz(300)
@given(
    st.sampled_from(VARIANTS).flatmap(lambda variant: st.tuples(st.just(variant[0]), shuffled(reply(*variant)[0]))),
    st.sampled_from(Thinking),
    st.booleans(),
)
def test_what_a_model_writes_is_parsed_the_same_however_it_is_cut(output, thinking, cut_off):
    family, pieces = output
    whole = parse(family, ["".join(pieces)], cut_off, thinking)
    assert parse(family, pieces, cut_off, thinking) == whole
    for _, arguments in whole["calls"] if whole["complete"] == len(whole["calls"]) else ():
        assert isinstance(json.loads(arguments, parse_constant=pytest.fail), dict)
