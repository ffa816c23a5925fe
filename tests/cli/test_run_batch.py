import json
import os
from contextlib import suppress

import pytest

from halimede import cli
from halimede.llm import assemble
from tests.llm.scripted import scripted_engine, write_folder


def request(name, **changes):
    body = {"model": "any", "messages": [{"role": "user", "content": f"é\u2028{name}"}]}
    return json.dumps(
        {"custom_id": name, "method": "POST", "url": "/v1/chat/completions", "body": body} | changes, ensure_ascii=False
    )


@pytest.fixture
def run(tmp_path, monkeypatch):
    """The exit status, the results, and the number of requests that reached the model."""
    write_folder(tmp_path, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    (tmp_path / "model.safetensors").write_text("the weights")

    def run(lines, *flags, encoding="utf-8", newline="\n"):
        engine, model = scripted_engine(tmp_path)
        model.script = [500]
        monkeypatch.setattr(assemble, "start_engine", lambda _: engine)
        (tmp_path / "in.jsonl").write_text("\n".join(lines), encoding, newline=newline)
        status = cli.main(
            ["run-batch", "-i", str(tmp_path / "in.jsonl"), "-o", str(run.output), "--model", str(tmp_path), *flags]
        )
        engine.close()
        return status, [json.loads(line) for line in run.output.read_text().splitlines()], len(model.draws) // 2

    run.output = tmp_path / "out.jsonl"
    run.output.touch()
    return run


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-16", "\r\n")])
def test_a_bad_line_fails_alone(run, encoding, newline):
    completion = request("c", url="/v1/completions", body={"prompt": "hi"})
    bad = [
        "{oops",
        request("a"),
        request("u", url="/health"),
        request("s", body={"stream": True}),
        request("t", body={"messages": 1}),
    ]
    status, results, _ = run([request("a"), "", *bad, completion], encoding=encoding, newline=newline)
    assert status == 0 and [each["custom_id"] for each in results] == ["a", None, "a", "u", "s", "t", "c"]
    assert [each["response"]["status_code"] for each in results] == [200, 400, 400, 400, 400, 400, 200]
    causes = [
        "line 3: the request: is not valid JSON",
        "line 4: custom_id: is that of line 1",
        "url",
        "stream",
        "messages",
    ]
    assert all(cause in each["error"]["message"] for cause, each in zip(causes, results[1:], strict=False))
    assert results[0]["error"] is None and results[0]["response"]["body"]["usage"]["completion_tokens"] == 2


def test_an_interrupted_run_resumes(run):
    lines = [request(name) for name in "abcd"]
    _, whole, asked = run(lines)
    kept = run.output.read_text().splitlines()
    run.output.write_text(f"{kept[2]}\n{kept[0]}\n{kept[1][:50]}")
    _, results, asked_again = run(lines)
    assert (asked, asked_again) == (4, 2) and [each["custom_id"] for each in results] == list("abcd")
    assert (results[0], results[2]) == (whole[0], whole[2]) and run(lines)[2] == 0


def test_other_results_are_replaced_only_when_asked(run, capsys):
    _, before, _ = run([request("a")])
    assert run([request("a")], "--top-k", "5")[:2] == run([request("b")])[:2] == (1, before)
    assert "--overwrite" in capsys.readouterr().err
    assert [each["custom_id"] for each in run([request("b")], "--overwrite")[1]] == ["b"]


def test_a_file_that_is_no_batch_is_refused_whole(run, capsys):
    assert run(["[", "  1", "]"])[:2] == (1, []) and "in.jsonl: line 1" in capsys.readouterr().err


def test_a_run_goes_on_under_any_setting_that_changes_no_answer(run, tmp_path):
    _, before, _ = run([request("a")], "--top-k", "5")
    (tmp_path / "model.safetensors").write_text("the weights")  # saved again, as it was
    flags = ["--max-num-seqs", "4", "--threads", "1", "--dtype", "auto", "--top-k", "5", "--no-enable-prefix-caching"]
    status, results, asked = run([request("a"), request("b")], *flags)
    assert (status, results[:1], asked) == (0, before, 1)


@pytest.mark.parametrize("file", ["model.safetensors", "tokenizer_config.json", "config.json"])
def test_the_answers_of_a_checkpoint_that_was_replaced_are_not_kept(run, tmp_path, capsys, file):
    _, before, _ = run([request("a")])
    text = (tmp_path / file).read_text()
    (tmp_path / file).write_text(text.replace("weights", "Weights").replace("assistant", "ai").replace("1024", "999"))
    assert run([request("a")])[:2] == (1, before) and "another model" in capsys.readouterr().err


@pytest.mark.parametrize(
    "text",
    ["my only copy", '{"notes": "my only copy"}', '{"id": 1, "error": "of another program"}\n', "\n\nlast"],
)
def test_a_file_that_is_no_result_is_left_alone(run, capsys, text):
    run.output.write_text(text)
    with suppress(ValueError):  # the fixture reads it as results
        run([request("a")])
    assert run.output.read_text() == text and "is no result of run-batch" in capsys.readouterr().err


def test_a_last_answer_without_its_newline_is_kept(run):
    _, before, _ = run([request("a")])
    run.output.write_text(run.output.read_text().rstrip())
    assert run([request("a"), request("b")])[1][:1] == before


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_the_output_keeps_its_link_and_its_mode(run, tmp_path, link):
    run.output.rename(real := tmp_path / "real.jsonl").chmod(0o600)
    link(real, run.output)
    (beside := tmp_path / ".out.jsonl.part").write_text("a user's")
    run([request("b")])
    run([request("a"), request("b")])
    assert run.output.samefile(real) and run.output.is_symlink() == (link is os.symlink) and beside.exists()
    assert real.stat().st_mode & 0o777 == 0o600 and len(real.read_text().splitlines()) == 2
