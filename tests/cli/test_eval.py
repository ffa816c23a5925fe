"""The questions here are model-written."""

import csv
import json
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from halimede import cli
from halimede.measure.evaluation.benchmarks import BENCHMARKS
from halimede.measure.evaluation.questions import Source
from halimede.measure.evaluation.run import make_tasks
from tests.checkpoints import edit_json, load_oracle, make_checkpoint, oracle_logits
from tests.servers import halimede_serve, wait_until

WORDS = ["one", "two", "red", "blue", "iron", "salt", "moon", "rain", "fig", "oak"]


@pytest.fixture
def data(tmp_path):
    (tmp_path / "mmlu/test").mkdir(parents=True)
    for subject, words in (("art", WORDS[:6]), ("=law", WORDS[6:])):
        rows = [f"Which is {word}?,{word},x,y,{word * 3},{'AB'[at % 2]}\n" for at, word in enumerate(words)]
        (tmp_path / f"mmlu/test/{subject}_test.csv").write_text("".join(rows))
    return tmp_path


def arguments(data, *flags):
    files = ["--data-dir", data, "--output-jsonl", data / "out.jsonl", "--output-csv", data / "out.csv"]
    return [str(word) for word in ("eval", "--bench", "mmlu", *files, *flags)]


def answers(data):
    records = [json.loads(line) for line in (data / "out.jsonl").read_text().splitlines()[1:]]
    return [each["answer"] for each in sorted(records, key=lambda each: (each["subject"], each["number"]))]


def table(data):
    return list(csv.reader((data / "out.csv").read_text().splitlines()))


def oracle_choices(model, data):
    from tokenizers import Tokenizer

    oracle, tokenizer, bench = (
        load_oracle(model),
        Tokenizer.from_file(str(model / "tokenizer.json")),
        BENCHMARKS["mmlu"],
    )

    def likelihood(text):
        ids = tokenizer.encode(text).ids
        return oracle_logits(oracle, ids).log_softmax(-1)[range(len(ids) - 1), ids[1:]].double().sum()

    tasks = make_tasks(bench, Source(bench, data), None, None, 0)
    return [max("ABCD", key=lambda letter: likelihood(f"{prompt} {letter}")) for _, prompt in tasks]


def test_choices_equal_those_of_transformers_by_every_route(tiny_model, data):
    expected = oracle_choices(tiny_model, data)
    assert len(set(expected)) > 1
    flags = ["--kv-cache-dtype", "float32"]
    assert cli.main(arguments(data, tiny_model, *flags)) == 0
    assert answers(data) == expected
    with halimede_serve(tiny_model, *flags, "--repetition-penalty", "5", "--temperature", "2") as server:
        for url in (server.grpc, server.url):
            assert cli.main(arguments(data, "--url", url)) == 0
            assert answers(data) == expected


def test_letters_of_several_tokens(tmp_path, data):
    """Here " A" is one token and " B" is two, so one pass cannot decide."""
    model = make_checkpoint(tmp_path / "model", num_hidden_layers=1)
    rules = json.loads((model / "tokenizer.json").read_text())["model"]
    edit_json(
        model / "tokenizer.json",
        model=rules | {"vocab": rules["vocab"] | {"ĠA": 1000}, "merges": [*rules["merges"], ["Ġ", "A"]]},
    )
    assert cli.main(arguments(data, model, "--kv-cache-dtype", "float32")) == 0
    assert answers(data) == oracle_choices(model, data)


@pytest.fixture
def plain_server():
    """OpenAI's API and no more. It says A, unless `script` has a word of the prompt: a reply, a status or an Event."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(200, {"data": [{"id": "plain"}]})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            prompt = body.get("prompt") or body["messages"][0]["content"]
            action = next((value for word, value in server.script.items() if f"is {word}?" in prompt), " A")
            if "repetition_penalty" in body:
                return self.answer(400, {"error": {"message": "unknown argument: repetition_penalty"}})
            if body.get("logprobs", 0) > 5:
                return self.answer(400, {"error": {"message": "logprobs must be at most 5"}})
            server.prompts.append(prompt)
            if isinstance(action, threading.Event):
                return action.wait(120)
            if isinstance(action, int):
                return self.answer(action, {"error": {"message": "out of order"}})
            top = {" the": -1.0, " D": -3.0, action: -2.0}
            logprobs = {"tokens": [" the"], "token_logprobs": [-1.0], "top_logprobs": [top]}
            self.answer(200, {"choices": [{"text": action, "message": {"content": action}, "logprobs": logprobs}]})

        def answer(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        server.script, server.prompts, server.url = {}, [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def test_failures_are_reported_and_not_counted(plain_server, data, capsys):
    plain_server.script = {"two": " B", "red": 500, "moon": 200}
    assert cli.main(arguments(data, "--url", plain_server.url)) == 1
    assert table(data) == [
        ["subject", "correct", "total", "accuracy", "stderr"],
        ["'=law", "1", "3", "0.3333", "0.3333"],
        ["art", "3", "5", "0.6000", "0.2449"],
        ["overall", "4", "8", "0.5000", "0.1890"],
    ]
    errors = capsys.readouterr().err
    assert "out of order" in errors and "unexpected form" in errors and "2 of 10 requests failed" in errors


@pytest.mark.parametrize("flags", [["--mode", "generate"], ["--chat"]])
def test_reading_replies(plain_server, data, capsys, flags):
    plain_server.script = {"one": "AB", "two": "The answer is B", "red": " a colour"}
    assert cli.main(arguments(data, "--url", plain_server.url, "--subject", "Art", "--num-samples", 3, *flags)) == 0
    assert answers(data) == [None, "B", None]
    assert table(data)[-1][:3] == ["overall", "1", "3"]
    assert "2 replies of up to 32 tokens name no answer" in capsys.readouterr().out


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_keeps_its_results_and_resumes(plain_server, data, number):
    plain_server.script = {"salt": (release := threading.Event())}
    command = arguments(data, "--url", plain_server.url)
    heed_ctrl_c = "import signal; signal.signal(2, signal.default_int_handler)"  # a background job starts without
    program = f"{heed_ctrl_c}; from halimede import cli; raise SystemExit(cli.main())"
    process = subprocess.Popen([sys.executable, "-c", program, *command], stderr=subprocess.PIPE, text=True)
    try:
        wait_until(lambda: (data / "out.jsonl").exists() and (data / "out.jsonl").read_text().count("\n") == 10)
        process.send_signal(number)
        assert "1 of 10 questions have no result" in process.communicate(timeout=60)[1]
    finally:
        process.kill()
        release.set()
    assert process.returncode == 130 and table(data)[-1][:3] == ["overall", "5", "9"]

    plain_server.script, plain_server.prompts = {}, []
    assert cli.main([*command, "--resume"]) == 0
    assert len(plain_server.prompts) == 1 and table(data)[-1][:3] == ["overall", "5", "10"]
    assert cli.main([*command, "--resume", "--mode", "generate"]) == 1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--url", "127.0.0.1:1", "-tp", "2"], "--tensor-parallel-size: the server at --url has its own"),
        (["model", "--temperature", "1"], "always greedy"),
        (["model", "--chat", "--mode", "likelihood"], "likelihood needs"),
        (["model", "--subject", "art,war"], "has no war"),
    ],
)
def test_bad_flags(data, capsys, flags, cause):
    assert cli.main(arguments(data, *flags)) == 1
    assert cause in capsys.readouterr().err
