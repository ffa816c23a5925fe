"""The load generator against a scripted OpenAI server, which can misbehave as no real one does on request."""

import json
import signal
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from halimede.measure import report
from halimede.measure.endpoints.openai import OpenAIEndpoint
from halimede.measure.load import Run, run_load, run_request
from halimede.measure.prompts import stream_text
from halimede.measure.submit import make_parser, submit
from halimede.measure.trace import LoadRequest, Trace
from halimede.protocol.errors import RequestError


class Scripted(BaseHTTPRequestHandler):
    """Sends an empty chunk and then three of four tokens, unless the prompt asks for a fault."""

    def do_GET(self):
        self.answer(200, {"data": [{"id": "scripted"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.path, self.headers["Authorization"], body))
        prompt = body.get("prompt") or body["messages"][0]["content"]
        running = "continuous_usage_stats" in body["stream_options"]
        if running and prompt == "strict":
            return self.answer(400, {"error": {"message": "Unknown parameter: stream_options.continuous_usage_stats"}})
        if prompt == "refuse":
            return self.answer(429, {"error": {"message": "queue \x1b[2J full"}})
        self.send_response(200)
        self.end_headers()
        with suppress(OSError):
            self.stream(prompt, "chat" in self.path, running and prompt == "running")

    def stream(self, prompt, chat, running):
        total = 0
        for count in (0, 1, 7, 4) if running else (0, 4, 4, 4):
            total += count
            text = "ab " * count
            choice = {"delta": {"role": "assistant", "content": text}} if chat else {"text": text}
            usage = {"prompt_tokens": 10, "completion_tokens": total, "prompt_tokens_details": {"cached_tokens": 4}}
            self.event({"choices": [choice], "usage": usage if running else None})
        while prompt == "endless" and not self.server.closing.wait(0.02):
            self.event({"choices": [{"text": "more"}]})
        if prompt == "error":
            self.event({"error": {"message": "the engine died"}})
        elif prompt != "drop":
            self.event({"choices": [], "usage": usage})
            self.wfile.write(b"data: [DONE]\n\n")

    def event(self, value):
        self.wfile.write(f": ping\r\n\r\ndata: {json.dumps(value)}\r\n\r\n".encode())

    def answer(self, status, value):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.seen, server.closing, server.url = [], threading.Event(), f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


def test_first_token_time_waits_for_a_token_and_gaps_are_per_token():
    trace = Trace(3, 40, 9, sent=100, times=[100.5, 102, 104, 110], counts=[0, 4, 4, 4])
    assert trace.format() == {
        "FirstTokenTime": 2,
        "DecodeTime": 8 / 11,
        "MaxDecodeTime": 6 / 4,
        "GenerateTime": 10,
        "InputCharacters": 40,
        "InputTokens": 9,
        "GeneratedTokens": 12,
        "GenerateTokenSpeed": 1.2,
        "NotEmpty": True,
        "CostTimestampList": [100, 100.5, 102, 104, 110],
        "ClientID": 3,
        "Error": None,
    }


def test_failures_stay_out_of_latencies_and_throughput():
    traces = [
        Trace(sent=0, times=[1, 2], counts=[1, 1]),
        Trace(sent=0, times=[4], counts=[1]),
        Trace(sent=0, times=[9, 10], counts=[50, 50], error="broke"),
    ]
    run = Run(traces, total=3, concurrency=2, started=0, elapsed=10, cached_share=None)
    requests = {row[0]: row[1:] for row in report.request_table(run).rows}
    assert requests["FirstTokenTime"] == ["2500.00 ms", "3250.00 ms", "3970.00 ms", "4000.00 ms", 2]
    assert requests["DecodeTime"] == ["1000.00 ms"] * 4 + [1]  # a single token has no gap
    summary = dict(report.summary_table(run, "x").rows)
    assert [summary[name] for name in ("NonEmpty", "Returned", "Total", "Failed")] == [2, 2, 3, 1]
    assert (summary["Throughput"], summary["JCT"]) == ("0.200 req/s", "3.000 s")
    assert (summary["GenerateSpeed"], summary["GenerateSpeedPerClient"]) == ("0.30 token/s", "0.15 token/s")


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize(
    ("prompt", "counts"), [("plain", [0, 4, 4, 4]), ("strict", [0, 4, 4, 4]), ("running", [0, 1, 7, 4])]
)
def test_tokens_are_counted_from_usage_and_not_from_chunks(server, prompt, counts, chat):
    trace = run_request(OpenAIEndpoint(server.url, chat=chat), LoadRequest(prompt, {}), 0, timeout=60)
    assert (trace.error, trace.counts, trace.prompt_tokens, trace.cached_tokens) == (None, counts, 10, 4)
    assert trace.metrics()["FirstTokenTime"] == trace.times[1] - trace.sent


@pytest.mark.parametrize(
    ("given", "route"),
    [
        ("/", "/v1/completions"),
        ("/api/v1/", "/api/v1/completions"),
        ("/v1/completions", "/v1/completions"),
        ("/v1/chat/completions", "/v1/chat/completions"),
    ],
)
def test_a_url_may_be_the_root_the_base_or_a_route(server, given, route):
    run_request(OpenAIEndpoint(server.url + given, api_key="k"), LoadRequest("plain", {}), 0, timeout=60)
    path, authorization, body = server.seen[0]
    assert (path, authorization, body["model"]) == (route, "Bearer k", "scripted")


def test_a_tenth_fail_and_one_never_ends(server, tmp_path, capsys):
    questions = ["plain"] * 26 + ["refuse", "error", "drop", "endless"]
    (tmp_path / "q.json").write_text(json.dumps([{"question": question} for question in questions]))
    files = ["--trace_dataset", tmp_path / "q.json", "--output", tmp_path / "t.json", "--plot", tmp_path / "p.png"]
    flags = ["--url", server.url, "--concurrency", "3", "--timeout", "5", "--dataset_language", "en"]
    assert submit(make_parser().parse_args([*flags, *map(str, files)])) == 1

    records = json.loads((tmp_path / "t.json").read_text())
    assert [record["NotEmpty"] for record in records] == [True] * 26 + [False] * 4
    assert {record["ClientID"] for record in records} <= {0, 1, 2}
    printed = capsys.readouterr()
    rows = {cells[1].strip(): cells[2:] for line in printed.out.splitlines() if (cells := line.split("|"))[1:]}
    assert [cell.strip() for cell in rows["GeneratedTokens"][:5]] == ["12.00"] * 4 + ["26"]
    assert [rows[name][0].strip() for name in ("Returned", "Failed", "Cached Prompt Tokens")] == ["26", "4", "40.0%"]
    assert rows["Data Source"][0].strip().endswith("q.json (en)")
    for cause in ("HTTP 429: queue \\x1b[2J full", "the engine died", "closed before its end", "no end after 5 s"):
        assert cause in printed.err
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


def test_random_prompts_are_new_unless_seeded(server, tmp_path):
    def sent(*flags):
        server.seen.clear()
        fixed = ["--url", server.url, "--req_num=40", "--concurrency=1", "--warmup=0", f"--output={tmp_path / 't'}"]
        assert submit(make_parser().parse_args([*fixed, "--max_input_len=3", "--max_output_len=2", *flags])) == 0
        return [(body["prompt"], body["max_tokens"]) for _, _, body in server.seen]

    seeded = sent("--prompt_seed=1")
    assert seeded == sent("--prompt_seed=1")
    assert {(len(prompt.split()), limit) for prompt, limit in seeded} == {(a, b) for a in (1, 2, 3) for b in (1, 2)}
    assert sent() != sent()


@pytest.mark.parametrize(
    "flag", ["--concurrency=0", "--request_rate=nan", "--timeout=-1", "--req_num=1.5", "--output=/no/such/folder/t"]
)
def test_a_bad_flag_is_named(flag, capsys):
    with pytest.raises(SystemExit):
        make_parser().parse_args([flag])
    assert f"argument {flag.partition('=')[0]}:" in capsys.readouterr().err


def test_bad_sampling_is_refused_before_anything_is_sent(server, tmp_path):
    with pytest.raises(RequestError, match="top_p"):
        submit(make_parser().parse_args(["--url", server.url, "--top_p=2", f"--output={tmp_path / 't'}"]))
    assert not server.seen


class Calling:
    """A target that calls a function with each request."""

    def __init__(self, function):
        self.function = function

    def send(self, request, trace, timeout):
        self.function(request)
        trace.add(1)

    def counters(self):
        return None


def test_as_many_requests_are_open_as_there_are_clients():
    together = threading.Barrier(5, timeout=60)
    run = run_load(Calling(lambda _: together.wait()), [LoadRequest([1], {})] * 20, 5)
    assert len(run.returned) == 20
    assert {trace.client_id for trace in run.traces} == set(range(5))


def test_no_request_goes_before_its_poisson_arrival(monkeypatch):
    monkeypatch.setattr("random.expovariate", lambda rate: 1 / rate)
    run = run_load(Calling(lambda _: None), [LoadRequest([1], {})] * 10, 10, rate=50)
    assert np.all([trace.sent - run.started for trace in run.traces] >= np.arange(10) / 50 - 1e-4)


def test_an_interrupted_run_keeps_what_had_ended():
    release = threading.Event()

    def interrupt_at_third(request):
        if request.prompt == [2]:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            release.wait(60)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background request starts with it ignored
    run = run_load(Calling(interrupt_at_third), [LoadRequest([token], {}) for token in range(5)], 1)
    signal.signal(signal.SIGINT, previous)
    release.set()
    assert len(run.returned) == 2
    assert report.problems(run) == ["interrupted: 3 of 5 requests did not end"]


def test_streamed_text_keeps_spaces_and_whole_characters():
    class Bytes:  # like SentencePiece, it drops a leading space
        def detokenize(self, ids, skip_special_tokens):
            return bytes(ids).decode(errors="replace").removeprefix(" ")

    text = "a 海王星 has 🌙 moons"
    for size in (1, 2, 5):
        data = text.encode()
        pieces = list(stream_text([data[at : at + size] for at in range(0, len(data), size)], Bytes()))
        assert "".join(pieces) == text
        assert len(pieces) > 2
