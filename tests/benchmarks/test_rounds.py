"""The comparison's bookkeeping, on figures that the tests choose."""

import json
from pathlib import Path

import pytest

from halimede.benchmarks import plan
from halimede.benchmarks.arena import Arena, Setup
from halimede.benchmarks.results import Results
from halimede.benchmarks.rounds import run_rounds, select
from halimede.cli import main
from halimede.measure.processes import Failed
from halimede.protocol.errors import LoadError

MACHINE = {"processor": "some CPU", "cores": 2}


@pytest.fixture(autouse=True)
def idle_machine(monkeypatch):
    monkeypatch.setattr("halimede.benchmarks.rounds.foreign_cpu_seconds", lambda: 0)


class Scripted:
    def __init__(self, figures):
        self.figures, self.order, self.kept = figures, [], []

    def missing(self, contender, workload):
        return None if contender in self.figures else "not installed"

    def measure(self, contender, workload, pair):
        self.order.append(contender)
        if isinstance(self.figures[contender], Exception):
            raise self.figures[contender]
        return self.figures[contender]

    def keep_only(self, sides):
        self.kept.append({contender for contender, _ in sides})


def compare(names, figures, results=None, **limits):
    arena, results = Scripted(figures), results or Results(MACHINE)
    run_rounds(arena, select(names), results, lambda: None, **limits)
    return arena, results, {each.name: results.verdict(each) for each in select(names)}


@pytest.mark.parametrize(
    ("ours", "pairs", "verdict"), [(200, 5, "met"), (170, 10, "met"), (149, 10, "MISSED"), (100, 5, "MISSED")]
)
def test_a_close_result_gets_ten_pairs(ours, pairs, verdict):
    _, results, verdicts = compare(["llama-1"], {plan.OURS: ours, plan.LLAMA_CPP: 100})
    assert (results.pairs, verdicts) == ({"llama-1": [[ours, 100]] * pairs}, {"llama-1": verdict})


def test_each_kind_of_target_points_the_right_way():
    figures = {plan.OURS: 10, plan.LLAMA_CPP: 20, plan.INT8: 10.15, plan.INT8_CACHE: 10.15, plan.OPENVINO: 10.15}
    _, _, verdicts = compare(["llama-prompt", "llama-8", "perplexity", "start-warm", "openvino-1"], figures)
    assert verdicts == {
        "llama-prompt": "met",  # half the seconds
        "llama-8": "MISSED",  # half the tokens a second
        "perplexity-weights": "MISSED",
        "perplexity-cache": "met",
        "start-warm": "met",
        "openvino-1": "MISSED",  # a tie is not ahead
    }


def test_runs_are_shared_and_their_order_alternates():
    figures = {plan.OURS: 1, plan.LLAMA_CPP: 2, plan.INT8: 3, plan.OPENVINO: 4}
    arena, results, _ = compare(["llama-8", "int8-8", "openvino-8"], figures, pairs=2)
    assert arena.order == [*figures, *reversed(figures)]
    assert results.pairs == {"llama-8": [[1, 2]] * 2, "int8-8": [[3, 1]] * 2, "openvino-8": [[3, 4]] * 2}


def test_a_comparison_is_finished_and_its_servers_let_go_before_the_next():
    figures = {plan.OURS: 1, plan.LLAMA_CPP: 2, plan.INT8: 3}
    arena, _, _ = compare(["llama-1", "int8-8"], figures, pairs=2)
    assert arena.order[:4] == [plan.OURS, plan.LLAMA_CPP, plan.LLAMA_CPP, plan.OURS]
    assert arena.order[4:] == [
        plan.INT8,
        plan.OURS,
        plan.OURS,
        plan.INT8,
    ]
    assert arena.kept == [set(figures)] * 2 + [{plan.OURS, plan.INT8}] * 2


def test_a_missing_or_failing_peer_gets_no_figure_and_harms_no_other():
    figures = {plan.OURS: 1, plan.INT8: 3, plan.LLAMA_CPP: Failed("out of | memory")}
    arena, results, verdicts = compare(["llama-8", "int8-8", "openvino-8"], figures)
    assert list(results.pairs) == ["int8-8"]
    assert arena.order.count(plan.LLAMA_CPP) == 1
    assert verdicts["openvino-8"] == "skipped: not installed"
    assert "| failed: llama.cpp F16: out of \\| memory |" in results.markdown(select(["llama-8"]))


def test_a_run_resumes_from_its_file(tmp_path):
    path, chosen = tmp_path / "results.json", select(["llama-1"])
    _, results, verdicts = compare(["llama-1"], {plan.OURS: 300, plan.LLAMA_CPP: 100}, pairs=3)
    assert verdicts == {"llama-1": "met so far, of 5 pairs"}
    results.save(path, chosen)

    arena, results, _ = compare(["llama-1"], {plan.OURS: 200, plan.LLAMA_CPP: 100}, Results.load(path, MACHINE))
    assert arena.order == [plan.LLAMA_CPP, plan.OURS, plan.OURS, plan.LLAMA_CPP]
    cells = "Halimede: 300 (200 to 300) token/s | llama.cpp F16: 100 (100 to 100) token/s | 3.00 (2.00 to 3.00) | 5 |"
    assert results.markdown(chosen).endswith(f"{cells} >= 1.5 | met |")
    with pytest.raises(LoadError, match="measured with cores 2, not 4"):
        Results.load(path, MACHINE | {"cores": 4})


def test_pairs_on_a_busy_machine_are_marked(monkeypatch):
    clock = iter([0, 0, 0, 1000] + [1000] * 16)
    monkeypatch.setattr("halimede.benchmarks.rounds.foreign_cpu_seconds", lambda: next(clock))
    verdicts = compare(["llama-1"], {plan.OURS: 9, plan.LLAMA_CPP: 1})[2]
    assert verdicts == {"llama-1": "met; the machine was busy in 1"}


def test_no_runs_start_after_the_time_limit():
    assert compare(["llama-1"], {plan.OURS: 1, plan.LLAMA_CPP: 1}, seconds=0)[2] == {"llama-1": "not run"}


def test_a_missing_peer_file_is_named(tiny_model, tmp_path):
    arena = Arena(Setup(str(tiny_model), "", Path(), llama_server=Path(__file__), gguf_dir=tmp_path))
    assert arena.missing(plan.LLAMA_CPP, plan.HALF) == f"--gguf-dir: no file {tmp_path / tiny_model.name}-f16.gguf"
    assert arena.missing(plan.OPENVINO, plan.HALF) == "needs --openvino-python"


def test_the_command_skips_absent_peers_and_keeps_an_earlier_file(tiny_model, tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("HALIMEDE_LLAMA_SERVER", raising=False)
    (tmp_path / "r.json").write_text("earlier")
    assert main(["bench", str(tiny_model), "--output", str(tmp_path / "r.json"), "--compare", "llama"]) == 0
    assert capsys.readouterr().out.count("skipped: needs --llama-server") == 4
    assert json.loads((tmp_path / "r.json").read_text())["pairs"] == {}
    assert (tmp_path / "r.previous.json").read_text() == "earlier"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--compare", "lama"], "lama is not one of q4_0-1"),
        (["--compare", "--quantization", "int8"], "--quantization: the comparison's settings are fixed"),
        (["some/model", "--resume"], "--resume: needs --compare"),
        (["--url", "localhost:1", "--dtype", "float32"], "--dtype: the server at --url has its own"),
        ([], "model: give a checkpoint"),
    ],
)
def test_flags_that_would_have_no_effect_are_refused(flags, cause, capsys):
    assert main(["bench", *flags]) == 1
    assert cause in capsys.readouterr().err
