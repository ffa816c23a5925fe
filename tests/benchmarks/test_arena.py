"""Real contenders, on a tiny model."""

import math
from contextlib import closing
from dataclasses import replace

import psutil
import pytest
import torch
from tokenizers import Tokenizer

from halimede.benchmarks import plan
from halimede.benchmarks.arena import Arena, Setup
from halimede.benchmarks.plan import Workload
from halimede.measure.datasets import SAMPLE, read_records
from halimede.measure.processes import Failed
from tests.checkpoints import load_oracle
from tests.servers import ROOT, alive, wait_until


@pytest.fixture(scope="module")
def arena(tiny_model):
    before = set(psutil.Process().children(recursive=True))
    with closing(Arena(Setup(str(tiny_model), "", ROOT / SAMPLE))) as arena:
        yield arena
        started = set(psutil.Process().children(recursive=True)) - before
    wait_until(lambda: not any(map(alive, started)), what="the contenders to end")


def test_perplexity_is_that_of_transformers(arena, tiny_model):
    tokenizer, oracle = Tokenizer.from_file(str(tiny_model / "tokenizer.json")), load_oracle(tiny_model)
    loss, count = 0, 0
    for record in read_records(ROOT / SAMPLE, ["question", "answer"])[:3]:
        ids = torch.tensor([tokenizer.encode(f"{record['question']}\n{record['answer']}").ids])
        with torch.no_grad():
            loss += oracle(ids, labels=ids).loss.item() * (ids.numel() - 1)
        count += ids.numel() - 1
    measured = arena.measure(replace(plan.OURS, products="float32"), Workload("perplexity", requests=3), 0)
    assert measured == pytest.approx(math.exp(loss / count), rel=2e-3)  # the server's cache is float16


@pytest.mark.parametrize(
    ("contender", "workload"),
    [
        (plan.OURS, Workload("rate", 2, 20, 5, requests=3, sampled=True)),
        (plan.OURS, Workload("decode", 1, 100, 5)),
        (plan.OURS, Workload("quote", output_len=5)),
        (plan.GATEWAY, Workload("rate", 2, 20, 5)),
        (plan.IN_PROCESS, Workload("first_token", 1, 100, 1)),
        (plan.IN_PROCESS, Workload("step", 2, 8, 3, requests=5)),
        (plan.TRANSFORMERS, Workload("rate", 2, 20, 5)),
    ],
)
def test_each_contender_does_all_of_its_work(arena, contender, workload):
    assert arena.missing(contender, workload) is None
    assert 0 < arena.measure(contender, workload, 0) < math.inf


def test_a_server_that_no_run_needs_is_stopped(arena):
    load = Workload("rate", 1, 20, 5)
    for contender in (plan.OURS, plan.TRANSFORMERS):
        arena.measure(contender, load, 0)
    server, peer = arena._halimede(plan.OURS).process.pid, arena._library(plan.TRANSFORMERS).process.pid
    arena.keep_only([(plan.OURS, plan.HALF)])
    assert psutil.pid_exists(server) and not psutil.pid_exists(peer)


def test_a_run_that_falls_short_gives_no_figure(arena):
    with pytest.raises(Failed, match="it made 4 tokens, not 10"):
        arena.measure(plan.OURS, Workload("rate", 1, 1020, 10), 0)  # the context ends at 1,024
    with pytest.raises(Failed, match="1 of 1 requests failed: invalid_argument"):
        arena.measure(plan.OURS, Workload("rate", 1, 2000, 10), 0)
