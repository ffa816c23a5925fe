"""The tuner, with real worker processes on the interpreter."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from loguru import logger

from halimede.kernels.gpu.card import INTERPRETER
from halimede.kernels.gpu.choice import Candidate, KernelChoice, Size
from halimede.kernels.gpu.selector import Selector
from halimede.protocol.errors import LoadError
from halimede.runner.tuning.needs import Need
from halimede.runner.tuning.record import record_path
from halimede.runner.tuning.tune import choose_kernels
from tests.gpu.cases import product
from tests.gpu.toy import write_toy_model

WORKER = ["env", "TRITON_INTERPRET=1", sys.executable, str(Path(__file__).with_name("misfits.py")), "cpu", "0"]
NO_WORKER = ["false"]


@pytest.fixture(autouse=True)
def log(tmp_path, monkeypatch):
    monkeypatch.setenv("HALIMEDE_CACHE", str(tmp_path / "cache"))
    lines = []
    sink = logger.add(lambda message: lines.append(message.record["message"]), level="WARNING")
    yield lines
    logger.remove(sink)


def selector_of(*candidates):
    return Selector(
        INTERPRETER, [SimpleNamespace(name="unquantized", candidates=lambda *_: candidates)], KernelChoice()
    )


def chosen(*names, invariant=False, seconds=200, further=True, worker=WORKER, patience=60, rows=32):
    """For up to 16 rows, and for more."""
    need = Need(product("float16", invariant, outputs=16, inputs=64), rows, rows)
    selector, deadline = selector_of(*(Candidate(name, None) for name in names)), time.monotonic() + seconds
    choice = choose_kernels(selector, [need], [*worker, *names], deadline, further, patience=patience)
    return list(choice.names[str(need.case)].values())


def test_each_range_of_rows_gets_its_fastest_and_keeps_it(tmp_path, monkeypatch, log):
    names = "slow", "slow_for_few", "slow_for_many"
    assert chosen(*names) == ["slow_for_many", "slow_for_few"]
    shutil.copytree(tmp_path / "cache", tmp_path / "another machine")
    monkeypatch.setenv("HALIMEDE_CACHE", str(tmp_path / "another machine"))
    assert chosen(*names, further=False, worker=NO_WORKER) == ["slow_for_many", "slow_for_few"] and log == []


def test_candidates_that_misbehave_are_dropped_for_good(log):
    names = "wrong", "lazy", "raising", "crashing", "hanging", "slow"
    assert chosen(*names, patience=6, rows=16) == ["slow"]
    causes = "it is wrong", "by nan times", "RuntimeError: no such instruction", "status -6", "hung for 6 s"
    for name, cause in zip(names, causes, strict=False):
        assert sum(line.startswith(f"Dropped the kernel {name} ") and cause in line for line in log) == 1, name
    assert chosen(*names, seconds=0, worker=NO_WORKER, rows=16) == ["slow"]


def test_batch_invariant_admits_only_bits_that_agree_at_every_size():
    assert chosen("unsteady", "slow", invariant=True)[1] == "slow"
    assert chosen("unsteady", "slow") == ["unsteady", "unsteady"]


def test_out_of_time_the_likeliest_is_used_and_the_start_is_not_held_up(log):
    assert chosen("good", "slow", seconds=0) == ["good", "good"]
    assert chosen("good", "slow", seconds=0, invariant=True) == ["slow", "slow"]  # the one that every size has
    chosen("hanging", "good", seconds=6, patience=600)
    assert any("unchecked; run `halimede tune`" in line for line in log)


def test_a_worker_that_cannot_start_does_not_stop_the_engine(log):
    assert chosen("good", "slow", worker=NO_WORKER) == ["good", "good"]
    assert "Could not try the kernels" in log[0]


def test_with_no_right_candidate_the_start_is_refused():
    with pytest.raises(LoadError, match="no gpu kernel is right for unquantized"):
        chosen("wrong")


@pytest.mark.parametrize("damage", [b"", b'{"about": "', b"[]", b"\xff\xfe{\x00", b'{"about": "x", "outcomes": 3}'])
def test_a_damaged_cache_is_named_and_made_again(log, damage):
    path = record_path(INTERPRETER)
    path.parent.mkdir(parents=True)
    path.write_bytes(damage)
    assert chosen("good", "slow", worker=NO_WORKER) == ["good", "good"]
    assert log[0].startswith(f"{path} is unreadable") and json.loads(path.read_text())["chosen"]


def test_a_cache_that_cannot_be_written_costs_only_the_keeping(tmp_path, log):
    (tmp_path / "cache").write_text("a file")
    assert chosen("slow", "good") == ["good", "good"] and "cannot be kept" in log[0]


def test_an_untried_candidate_that_fails_in_a_step_gives_way(log):
    case = product("float16", False)
    selector = selector_of(Candidate("raising", lambda ops: 1 / 0), Candidate("good", lambda ops: "done"))
    assert [selector.run(None, case, Size(16)) for _ in range(2)] == ["done", "done"]
    assert len(log) == 1 and "ZeroDivisionError" in log[0]


@pytest.mark.parametrize("flags", [[], pytest.param(["-tp", "2"], marks=pytest.mark.long)], ids=str)
def test_the_command_tunes_a_toy_and_doctor_shows_it(tmp_path, flags):
    def halimede(*words):
        environment = os.environ | {"TRITON_INTERPRET": "1"}
        return subprocess.run(
            [sys.executable, "-m", "halimede.cli", *words], env=environment, capture_output=True, text=True
        )

    write_toy_model(tmp_path / "toy")
    sizes = ["--max-model-len", "32", "--max-num-seqs", "2", "--max-num-batched-tokens", "8", "--dtype", "float16"]
    ended = halimede("tune", str(tmp_path / "toy"), "--kernels", "gpu", *sizes, *flags)
    assert ended.returncode == 0, ended.stderr
    choices = [line for line in ended.stdout.splitlines() if line.startswith("  up to")]
    assert len(choices) >= 6 and all("µs" in line and " 0 dropped" in line for line in choices)
    assert choices[0].strip() in halimede("doctor").stdout
    assert "only the gpu kernels have candidates" in halimede("tune", str(tmp_path / "toy")).stderr
