"""One Triton with two models and TensorRT-LLM's thin ones, a gateway in front of it, and a collector of its traces."""

import json
import os
import queue
import re
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import numpy as np
import pytest
import tritonclient.grpc as triton
import yaml
from tritonclient.utils import np_to_triton_dtype

from halimede import LLM, BeamSearchParams, cli
from halimede.cli.serve import _tracing
from halimede.config.engine import EngineConfig
from halimede.processing.tokenizer import load_tokenizer
from halimede.serving.client import AsyncClient, Client
from halimede.serving.launcher.repository import write_repository
from halimede.serving.triton.tensorrt_tensors import INPUTS
from tests.servers import ROOT, fetch, tritonserver, wait_until
from tests.serving.gateway.test_faults import serve
from tests.serving.gateway.test_operations import samples, total

ENSEMBLE = """platform: "ensemble"
max_batch_size: 0
input { name: "question" data_type: TYPE_STRING dims: [1] }
output { name: "answer" data_type: TYPE_STRING dims: [-1] }
ensemble_scheduling { step {
  model_name: "second" model_version: -1
  input_map { key: "text_input" value: "question" }
  output_map { key: "text_output" value: "answer" }
} }"""
PROMPT = "once upon a time"
TYPES = {"INT32": np.int32, "UINT64": np.uint64, "FP32": np.float32, "BOOL": bool, "STRING": object}
KINDS = {name: TYPES[kind] for layout in INPUTS.values() for name, (kind, _) in layout.items()}
KINDS |= {"INPUT_IDS": np.int64, "DO_SAMPLE": bool, "SEED": np.uint64, "TOP_K": np.int32, "TEMPERATURE": np.float32}


@pytest.fixture(scope="module")
def collector():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory, collector):
    folder = tmp_path_factory.mktemp("repository")
    for flags in (["org/first", "--tensorrt-llm", "batched"], ["second", "--max-model-len", "99"]):
        assert cli.main(["repository", str(tiny_model), str(folder), "--served-model-name", *flags]) == 0
    other = write_repository(EngineConfig(model="second"), tmp_path_factory.mktemp("other"), "llmapi")
    (other / "tensorrt_llm").rename(folder / "newer")
    (folder / "chain/1").mkdir(parents=True)
    (folder / "chain/config.pbtxt").write_text(ENSEMBLE)
    tracing = _tracing(f"http://127.0.0.1:{collector.server_port}/v1/traces")
    control = ["--model-control-mode=explicit", "--load-model=*", "--trace-config=opentelemetry,bsp_schedule_delay=100"]
    with tritonserver(folder, *control, *tracing) as running:
        yield running


@pytest.fixture(scope="module")
def gateway(server):
    with (
        serve(AsyncClient(server.grpc), server.metrics) as served,
        httpx.Client(base_url=served.url, trust_env=False, timeout=60) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return load_tokenizer(tiny_model)


def infer(server, model, batched=True, **values):
    """Every response's tensors, as a client of that model gets them. An error is raised as text."""
    tensors, responses, results = [], [], queue.SimpleQueue()
    for name, value in values.items():
        data = np.array(value if isinstance(value, list) else [value], KINDS.get(name, object))
        data = data[None] if batched and name != "sampling_parameters" else data
        tensors.append(triton.InferInput(name, list(data.shape), np_to_triton_dtype(data.dtype)))
        tensors[-1].set_data_from_numpy(data)
    with triton.InferenceServerClient(server.grpc) as client:
        client.start_stream(lambda result, error: results.put(error or result))
        client.async_stream_infer(model, tensors, enable_empty_final_response=True)
        while True:
            if isinstance(result := results.get(timeout=60), Exception):
                raise ValueError(str(result))
            message = result.get_response()
            responses += (
                [{each.name: result.as_numpy(each.name) for each in message.outputs}] if message.outputs else []
            )
            if message.parameters["triton_final_response"].bool_param:
                return responses


def joined(responses, name):
    return [value for response in responses for value in response[name].ravel().tolist()]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("sampled", [False, True])
def test_each_layout_gives_the_tokens_of_mindies(server, tokenizer, stream, sampled):
    ids, options = tokenizer.encode(PROMPT), json.dumps({"max_tokens": 12})
    mindie = {"DO_SAMPLE": True, "SEED": 7, "TOP_K": 20, "TEMPERATURE": 0.7} if sampled else {}
    tokens = joined(infer(server, "first", INPUT_IDS=ids, sampling_parameters=options, **mindie), "OUTPUT_IDS")
    text = ("" if stream else PROMPT) + tokenizer.decode(tokens, skip_special_tokens=True)
    own = {"seed": 7, "top_k": 20, "temperature": 0.7} if sampled else {}

    responses = infer(
        server, "ensemble", text_input=PROMPT, max_tokens=12, stream=stream, bad_words="", beam_width=1, **own
    )
    assert b"".join(joined(responses, "text_output")).decode() == text
    renamed = {{"top_k": "runtime_top_k", "seed": "random_seed"}.get(name, name): value for name, value in own.items()}
    renamed |= {"input_lengths": len(ids), "request_output_len": 12} | ({"streaming": True} if stream else {})
    for model in ["tensorrt_llm"] + ["first"] * (not stream):  # there, `streaming` has the newer layout's shape
        responses = infer(server, model, input_ids=ids, **renamed)
        assert joined(responses, "output_ids") == ([] if stream else ids) + tokens
        assert responses[-1]["output_ids"].shape == (1, 1, responses[-1]["sequence_length"][0, 0])
    newer = {f"sampling_param_{name}": value for name, value in (own | {"max_tokens": 12}).items()}
    for model in ("newer", "second"):
        responses = infer(server, model, False, text_input=PROMPT, streaming=stream, return_finish_reason=True, **newer)
        assert b"".join(joined(responses, "text_output")).decode() == text
        assert joined(responses, "finish_reason")[-1] == b"length"


def test_stop_words_logprobs_and_samples(server):
    asked = {"input_ids": [5, 6], "request_output_len": 8, "exclude_input_in_output": True, "end_id": -1}
    (whole,) = infer(server, "tensorrt_llm", return_log_probs=True, **asked)
    tokens = joined([whole], "output_ids")
    assert whole["output_log_probs"].shape == (1, 1, 8) and whole["cum_log_probs"] == pytest.approx(
        whole["output_log_probs"].sum()
    )
    words = [[tokens[0], 0, *tokens[3:5]], [2, 4, -1, -1]]
    assert joined(infer(server, "tensorrt_llm", stop_words_list=words, **asked), "output_ids") == tokens[:5]
    assert joined(infer(server, "tensorrt_llm", **asked | {"end_id": tokens[2]}), "output_ids") == tokens[:3]
    assert joined(infer(server, "tensorrt_llm", num_return_sequences=2, **asked), "sequence_index") == [0, 1]


def test_beams_come_in_one_response(server, tiny_model):
    with LLM(tiny_model) as llm:
        (wanted,) = llm.beam_search([[5, 6]], BeamSearchParams(3, 6, ignore_eos=True, length_penalty=0))
    asked = {"input_ids": [5, 6], "request_output_len": 6, "end_id": -1, "beam_width": 3, "return_log_probs": True}
    (found,) = infer(server, "tensorrt_llm", **asked)
    assert found["output_ids"].tolist() == [[beam.tokens for beam in wanted.sequences]]
    assert found["cum_log_probs"][0] == pytest.approx([beam.cum_logprob for beam in wanted.sequences])
    (texts,) = infer(server, "ensemble", text_input=PROMPT, max_tokens=4, beam_width=3, num_return_sequences=2)
    assert texts["text_output"].shape == (2,)


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"beam_width": 2, "stop_words": "a"}, "stop_words: cannot be combined with beam search"),
        ({"beam_width": 500}, "beam_width"),
        ({"bad_words": "no"}, "bad_words"),
        ({"top_p": 7}, "top_p"),
        ({"text_input": "?" * 2000}, "text_input: This model's maximum context length"),
    ],
)
def test_what_is_lacking_is_refused_by_name(server, values, words):
    with pytest.raises(ValueError, match=words):
        infer(server, "ensemble", **{"text_input": PROMPT, "max_tokens": 2} | values)


def test_the_tutorials_curl_works_and_so_do_the_text_forms_options(server):
    body = {"text_input": PROMPT, "max_tokens": 3, "bad_words": "", "stop_words": "", "pad_id": 2, "end_id": 2}
    texts = [
        json.loads(fetch(f"{server.http}/v2/models/{name}/generate", body)[1])["text_output"]
        for name in ("ensemble", "first")
    ]
    options = {"text_input": PROMPT, "max_tokens": "3", "parameters": {"temperature": "0", "stop": "never"}}
    assert texts == [json.loads(fetch(f"{server.http}/v2/models/second/generate", options)[1])["text_output"]] * 2


def test_an_ensemble_can_call_the_model(server):
    (answer,) = joined(infer(server, "chain", False, question=PROMPT), "answer")
    assert answer.startswith(PROMPT.encode()) and len(answer) > len(PROMPT)


def test_a_client_that_leaves_a_thin_model_stops_the_engines_work(server):
    def aborted():
        with Client(server.grpc, "first") as client:
            return client.describe()["finished"]["abort"]

    before, body = (
        aborted(),
        {"text_input": PROMPT, "max_tokens": 1000, "end_id": -1, "stream": True, "num_return_sequences": 128},
    )
    with httpx.stream(
        "POST", f"{server.http}/v2/models/ensemble/generate_stream", json=body, trust_env=False
    ) as response:
        assert next(response.iter_bytes())
    wait_until(lambda: aborted() > before)


def test_an_id_and_a_trace_reach_triton(server, gateway, collector):
    trace = "0af7651916cd43dd8448eb211c80319c"
    headers = {"X-Request-Id": 'mine "1"', "traceparent": f"00-{trace}-b7ad6b7169203331-01"}
    assert gateway.post(
        "/v1/completions", json={"model": "second", "prompt": "hi", "max_tokens": 2}, headers=headers
    ).is_success
    wait_until(
        lambda: (
            r'Request "mine \"1\"" ended with success: prompt_tokens=1 cached_tokens=0 output_tokens=2' in server.log()
        )
    )
    wait_until(lambda: any(trace.encode() in body or bytes.fromhex(trace) in body for body in collector.bodies))


def test_the_dashboard_and_the_autoscaler_ask_for_metrics_that_exist(server, gateway):
    gateway.post("/v1/completions", json={"model": "org/first", "prompt": "hi", "max_tokens": 2})
    text = gateway.get("/metrics").text
    dashboard = json.loads((ROOT / "docker/grafana.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    scaler = yaml.safe_load((ROOT / "docker/kubernetes/autoscaler.yaml").read_text())
    queries += [metric["pods"]["metric"]["name"] for metric in scaler["spec"]["metrics"]]
    for query in queries:
        names = set(re.findall(r"(?:vllm:|halimede_|http_)\w+", query))
        labels = set(re.findall(r"by \((\w+)\)", query) + re.findall(r"(\w+)=~", query))
        assert names and all(
            any(each.name == name and labels <= each.labels.keys() for each in samples(text)) for name in names
        ), query
    assert {each.labels["model_name"] for each in samples(text) if each.name == "vllm:num_requests_running"} == {
        "org/first",
        "second",
    }
    wait_until(
        lambda: total(fetch(server.metrics)[1], "vllm:e2e_request_latency_seconds_count", model_name="org/first")
    )


@pytest.mark.long
@pytest.mark.skipif("HALIMEDE_GENAI_PERF" not in os.environ, reason="HALIMEDE_GENAI_PERF names no genai-perf")
@pytest.mark.parametrize("model", ["ensemble", "first"])
def test_genai_perf_finishes(server, tiny_model, tmp_path, model):
    flags = f"-m {model} --backend tensorrtllm --streaming -u {server.grpc} --tokenizer {tiny_model} --request-count 20"
    flags += " --synthetic-input-tokens-mean 50 --output-tokens-mean 16 --output-tokens-mean-deterministic"
    subprocess.run(
        [os.environ["HALIMEDE_GENAI_PERF"], "profile", *flags.split()], cwd=tmp_path, check=True, timeout=300
    )
    (file,) = tmp_path.glob("artifacts/*/profile_export_genai_perf.json")
    assert json.loads(file.read_text())["request_count"]["avg"] == 20


def test_the_gateway_follows_loads_and_unloads(server, gateway):
    def listed():
        return {card["id"]: card["max_model_len"] for card in gateway.get("/v1/models").json()["data"]}

    def ask(name):
        response = gateway.post("/v1/completions", json={"model": name, "prompt": "hi", "max_tokens": 2})
        return response.json().get("model", response.status_code)

    both = {"org/first": 1024, "second": 99}
    assert listed() == both
    assert [ask(name) for name in ("org/first", "first", "second", "third", None)] == [
        "org/first",
        "org/first",
        "second",
        404,
        400,
    ]
    assert fetch(f"{server.http}/v2/repository/models/second/unload", {})[0] == 200
    wait_until(lambda: listed().keys() == {"org/first"})
    assert (ask("second"), ask("org/first"), gateway.get("/health").status_code) == (404, "org/first", 200)
    assert fetch(f"{server.http}/v2/repository/models/second/load", {}, timeout=300)[0] == 200
    assert (ask("second"), listed()) == ("second", both)
