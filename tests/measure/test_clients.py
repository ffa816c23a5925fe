"""The client scripts and `halimede bench` against the real Triton server."""

import json
import re
import runpy
import subprocess
import sys

import numpy as np
import pytest

from halimede.cli import main
from halimede.measure.endpoints import triton
from halimede.measure.endpoints.openai import OpenAIEndpoint
from halimede.measure.load import run_request
from halimede.measure.model_client import InferRequest, ModelClient
from halimede.measure.submit import make_parser, submit
from halimede.measure.sweep import plot_sweep
from halimede.measure.trace import LoadRequest
from halimede.protocol import schema
from halimede.protocol.errors import InvalidRequest, RequestError
from halimede.protocol.params import SamplingParams
from halimede.serving.client import Client
from tests.servers import ROOT, free_ports
from tests.serving.gateway.test_faults import scripted_gateway

SAMPLE = ROOT / "client/sample_questions.jsonl"


@pytest.fixture(scope="module")
def server(tiny_server):
    return tiny_server


@pytest.fixture
def client(server):
    with Client(server.grpc) as client:
        yield client


@pytest.fixture
def load(tmp_path, capsys):
    """Runs submit.py, and gives its exit status, the first cell of each table row, and its trace."""

    def load(*flags):
        status = submit(make_parser().parse_args([*map(str, flags), "--output", str(tmp_path / "trace.json")]))
        lines = [line.split("|") for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
        table = {cells[1].strip(): cells[2].strip() for cells in lines}
        return status, table, json.loads((tmp_path / "trace.json").read_text())

    return load


def script(name, *flags, cwd=None):
    """A client script's output. Python lists what it imports, so this also shows that torch is not among it."""
    command = [sys.executable, "-X", "importtime", ROOT / "client" / name, *map(str, flags)]
    done = subprocess.run(command, capture_output=True, cwd=cwd, timeout=300)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.decode().splitlines()}
    assert done.returncode == 0, done.stderr.decode()[-2000:]
    assert "grpc" in imported
    assert "torch" not in imported
    return done.stdout.decode()


def test_client_stream_prints_the_models_reply(server, client):
    sampling = SamplingParams(temperature=0, max_tokens=24)
    reply = client.ask(schema.GenerateRequest(messages=[{"role": "user", "content": "Hello"}], sampling=sampling))
    printed = script("client_stream.py", "Hello", "--url", server.grpc, "--max_output_len", 24)
    assert printed == reply["choices"][0]["text"] + "\n"
    assert printed.strip()


def test_infer_client_prints_a_record(server, tiny_model):
    record = json.loads(script("infer_client.py", "--url", server.grpc, "--model_path", tiny_model))
    assert record["NotEmpty"]
    assert 1 <= record["GeneratedTokens"] <= 32


def test_submit_makes_random_prompts_and_both_tables(server, tmp_path):
    printed = script("submit.py", "--url", server.grpc, "--req_num", 200, "--max_output_len", 3, cwd=tmp_path)
    assert [line.split("|")[1].strip() for line in printed.splitlines() if line.startswith("|")] == [
        *["METRICS", "FirstTokenTime", "DecodeTime", "MaxDecodeTime", "GenerateTime", "InputCharacters"],
        *["InputTokens", "GeneratedTokens", "GenerateTokenSpeed"],
        *["METRICS", "Current Time", "Data Source", "NonEmpty", "Returned", "Total", "Concurrency", "Time Elapsed"],
        *["Throughput", "JCT", "GenerateSpeed", "GenerateSpeedPerClient", "Failed", "Cached Prompt Tokens"],
    ]
    records = json.loads((tmp_path / "trace.json").read_text())
    assert [record["NotEmpty"] for record in records] == [True] * 200
    assert {record["GeneratedTokens"] for record in records} == {1, 2, 3}
    assert max(record["InputTokens"] for record in records) <= 16


def test_the_same_run_twice_shows_its_cached_share(server, client, load):
    flags = ["--url", server.grpc, "--trace_dataset", SAMPLE, "--max_output_len", 2]
    (status, cold, records), (_, warm, _) = load(*flags), load(*flags)
    questions = [json.loads(line)["question"] for line in SAMPLE.read_text().splitlines()]
    lengths = list(map(len, client.tokenize(questions)))
    assert (status, cold["Returned"], cold["Cached Prompt Tokens"]) == (0, "20", "0.0%")
    assert [record["InputTokens"] for record in records] == lengths
    assert [record["InputCharacters"] for record in records] == list(map(len, questions))
    assert warm["Cached Prompt Tokens"] == f"{sum((n - 1) // 16 * 16 for n in lengths) / sum(lengths):.1%}"


def test_the_gateway_and_both_tokenizers_give_the_same_counts(server, tiny_model, load):
    flags = ["--trace_dataset", SAMPLE, "--req_num", 4, "--max_output_len", 9, "--ignore_eos", "--chat"]
    counts = []
    for where in ([server.grpc], [server.grpc, "--model_path", tiny_model], [server.url]):
        status, _, records = load(*flags, "--url", *where)
        assert status == 0
        counts.append([(record["InputTokens"], record["GeneratedTokens"]) for record in records])
    assert counts[0] == counts[1] == counts[2]
    assert [generated for _, generated in counts[0]] == [9] * 4


def test_a_refused_request_fails_alone_and_sets_the_status(server, load, tmp_path):
    (tmp_path / "q.csv").write_text("question\nshort\n" + "long " * 3000 + "\n")
    flags = ["--url", server.grpc, "--trace_dataset", tmp_path / "q.csv", "--max_output_len", 2]
    status, table, records = load(*flags)
    assert (status, table["Returned"], table["Failed"]) == (1, "1", "1")
    assert records[1]["Error"].startswith("invalid_argument")
    status, _, records = load(*flags, "--max_input_len", 12)
    assert (status, records[1]["InputTokens"]) == (0, 12)


def test_a_request_that_outlasts_its_timeout_fails(server):
    target = triton.TritonEndpoint(server.grpc)
    trace = run_request(target, LoadRequest([5, 6], {"max_tokens": 1000, "ignore_eos": True}), 0, timeout=0.005)
    target.close()
    assert trace.error == "deadline_exceeded: no end after 0.005 s"


def test_the_default_ports_are_tried_in_turn(server, monkeypatch):
    (closed,) = free_ports(1)
    monkeypatch.setattr(triton, "DEFAULT_PORTS", (closed, server.grpc_port))
    assert triton.find_server() == f"localhost:{server.grpc_port}"
    monkeypatch.setattr(triton, "DEFAULT_PORTS", (closed,))
    with pytest.raises(RequestError, match="--url"):
        triton.find_server()


def test_model_client_sends_its_sampling_tensors(server, client):
    offered = runpy.run_path(str(ROOT / "client/infer_client.py"))
    model = offered["ModelClient"](7, server.grpc)
    limits = {"max_tokens": 8, "ignore_eos": True}
    sampled = {"DO_SAMPLE": np.array([[True]]), "SEED": 2**64 - 1, "TEMPERATURE": 2.0, "TOP_K": np.int32(50)}
    for tensors, sampling in (({}, {"temperature": 0}), (sampled, {"temperature": 2, "seed": 2**64 - 1, "top_k": 50})):
        success, metrics = model.infer(offered["InferRequest"]("a", [[5, 6, 7, 0]], 3, "text", tensors | limits))
        reply = client.ask(schema.GenerateRequest(prompts=[[5, 6, 7]], sampling=SamplingParams(**sampling, **limits)))
        assert success
        assert model.output_ids == reply["choices"][0]["token_ids"]
        record = metrics.format()
        assert [record[key] for key in ("ClientID", "InputCharacters", "InputTokens", "GeneratedTokens")] == [
            7,
            4,
            3,
            8,
        ]
    model.close()


@pytest.mark.parametrize(
    ("ids", "length", "sampling", "field"),
    [
        ([[1], [2]], 1, {}, "input_tensor"),
        ([1.5], 1, {}, "input_tensor"),
        ([1], 2, {}, "input_lens"),
        ([1], 1, {"TOPK": 1}, "TOPK"),
        ([1], 1, {"TOP_K": 0.5}, "TOP_K"),
        ([1], 1, {"SEED": -1}, "SEED"),
        ([1], 1, {"TOP_P": 2}, "TOP_P"),
        ([-1], 1, {}, "INPUT_IDS"),
    ],
)
def test_model_client_names_a_bad_field(server, ids, length, sampling, field):
    model = ModelClient(0, server.grpc)
    success, metrics = model.infer(InferRequest(0, ids, length, "", sampling))
    model.close()
    assert not success
    assert metrics.error.startswith(f"invalid_argument: {field}:")


@pytest.mark.parametrize("way", ["in process", "grpc", "http"])
def test_bench_sweeps_cold_prompts(server, tiny_model, tmp_path, capsys, monkeypatch, way):
    monkeypatch.setattr("halimede.measure.cpu_limits.measure_limits", lambda threads: (3e10, 2e11))
    subject = {"in process": [str(tiny_model)], "grpc": ["--url", server.grpc], "http": ["--url", server.url]}[way]
    grid = ["--batch-size", "1,3", "--input-len", "40", "--output-len", "4,6", "--warmup"]
    assert main(["bench", *subject, *grid, "--output", str(tmp_path / "b.json")]) == 0
    result = json.loads((tmp_path / "b.json").read_text())
    rows = result["rows"]
    assert way == "http" or result["settings"]["kv_cache_dtype"] == "auto"
    assert [(row["concurrency"], row["output_len"]) for row in rows] == [(1, 4), (3, 4), (1, 6), (3, 6)]
    for row in rows:
        assert row["tokens_per_second"] * row["seconds"] == pytest.approx(row["concurrency"] * row["output_len"])
        assert 0 < row["first_token_ms"] < 1000 * row["seconds"]
        assert row["cached_share"] == 0
        assert row["peak_memory_mb"] > 100
        assert ("limit_share" in row) == (way != "http")
    assert "first token ms" in capsys.readouterr().out
    assert (tmp_path / "b.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("streams", [[1], [2], [1, 8]])
@pytest.mark.parametrize("absent", [None, 0.0])
def test_a_sweep_is_plotted_when_a_measure_has_no_value(tmp_path, streams, absent):
    """A remote server's memory is unknown, and tokens that come in one event have no time between them."""
    known = {"input_len": 4, "output_len": 2, "tokens_per_second": 100.0, "first_token_ms": 20.0}
    rows = [known | {"concurrency": each, "per_token_ms": absent, "peak_memory_mb": absent} for each in streams]
    plot_sweep(rows, tmp_path / "b.png")
    assert (tmp_path / "b.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("way", ["grpc", "url"])
def test_bench_takes_its_prompts_from_a_trace(server, tmp_path, monkeypatch, way):
    monkeypatch.setattr("halimede.measure.cpu_limits.measure_limits", lambda threads: (3e10, 2e11))
    (tmp_path / "t.jsonl").write_text('{"prompt": "???"}\n{"conversations": [{"from": "human", "value": "?????"}]}')
    flags = ["--dataset", str(tmp_path / "t.jsonl"), "--concurrency", "2", "--output-len", "2"]
    assert main(["bench", "--url", getattr(server, way), *flags, "--output", str(tmp_path / "b.json")]) == 0
    assert [row["input_len"] for row in json.loads((tmp_path / "b.json").read_text())["rows"]] == [4]


@pytest.mark.parametrize(("script", "noted"), [([], True), ([500] * 5, False)])
def test_a_run_of_replies_that_end_at_once_says_so(tmp_path, capsys, script, noted):
    (tmp_path / "questions.jsonl").write_text('{"question": "Why?"}\n' * 4)
    with scripted_gateway(tmp_path) as gateway:
        gateway.model.script = script
        flags = ["--url", gateway.url, "--trace_dataset", tmp_path / "questions.jsonl", "--output", tmp_path / "trace"]
        assert submit(make_parser().parse_args(list(map(str, flags)))) == 0
    assert (
        bool(re.search("4 of 4 replies ended at their first token.*--chat.*--ignore_eos", capsys.readouterr().out))
        == noted
    )


@pytest.mark.parametrize("url", ["http://me:secret@127.0.0.1:1", "http://127.0.0.1:1/v1?key=secret"])
def test_a_url_with_credentials_is_refused_and_not_repeated(url):
    with pytest.raises(InvalidRequest, match="takes no user, password or query") as caught:
        OpenAIEndpoint(url)
    assert "secret" not in str(caught.value)
