"""The benchmarks that stand apart from `make bench` run to their end. Whether a target is met is not tested."""

import json

import pytest
from safetensors.torch import load_file

from halimede.benchmarks.sharding import slice_bytes
from halimede.config.checkpoint import open_checkpoint
from halimede.config.engine import EngineConfig
from halimede.parallel.state import ParallelState
from tests.benchmarks.scripts import run_benchmark


@pytest.mark.parametrize(("tp", "pp"), [(1, 1), (2, 1), (1, 2)])
def test_the_ranks_slices_add_up_to_the_checkpoints_matrices(tiny_model, tp, pp):
    checkpoint = open_checkpoint(EngineConfig(model=str(tiny_model)))
    tensors = load_file(tiny_model / "model.safetensors")
    weights = sum(each.numel() for each in tensors.values() if each.dim() == 2)
    slices = [slice_bytes(checkpoint, ParallelState(rank % tp, tp, rank // tp, pp)) for rank in range(tp * pp)]
    assert "lm_head.weight" in tensors and sum(slices) == weights * 12 // 8


@pytest.mark.long
def test_sharding(tiny_model):
    rows = run_benchmark("sharding", tiny_model, verdicts=2)
    assert rows == ["layout", "TP=2", "TP=2", "PP=2", "PP=2", "layout, one thread a rank", "one rank", "TP=2", "PP=2"]


@pytest.mark.long
def test_lora(tiny_model):
    rows = run_benchmark("lora", tiny_model, verdicts=3)
    assert rows[1:] == [f"{name}, {streams} streams" for streams in (32, 1) for name in ("adapters", "enabled")]


@pytest.mark.long
def test_embedding(tmp_path):
    pytest.importorskip("sentence_transformers")
    dataset = tmp_path / "questions.jsonl"
    dataset.write_text("".join(json.dumps({"question": f"What is {n} times 7?"}) + "\n" for n in range(40)))
    assert run_benchmark("embedding", "--dataset", dataset, verdicts=1) == ["ours", "float32"]
