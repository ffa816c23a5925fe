"""Whole models on random weights. Each stream is greedy, and times include the prompts."""

import contextlib
import json
import queue
import time
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from halimede.config.engine import EngineConfig
from halimede.engine.engine import Engine
from halimede.kernels.gpu.card import find_card
from halimede.llm.assemble import start_engine
from halimede.measure.gpu_check import shapes
from halimede.measure.gpu_check.limits import Limits, measure_limits
from halimede.measure.gpu_check.stages import Check, Verdict
from halimede.protocol.params import SamplingParams
from halimede.protocol.request import EngineOutput, EngineRequest, Outbox

_LENGTH = 128  # tokens in, and out
_MOST_INVARIANT_COST = 0.05


class Load(NamedTuple):
    streams: int
    target: float = 0  # token/s on an H100
    published: float = 0  # the best of the peers there


class ModelRun(NamedTuple):
    shape: shapes.Shape
    settings: dict[str, Any]
    loads: tuple[Load, ...]
    head: bool = False  # an EAGLE-3 head drafts for it. A bias on one token makes every guess right


_UNJUDGED = Load(1), Load(256)
RUNS = {
    "16 bits": ModelRun(shapes.LLAMA_3_8B, {}, (Load(1, 170, 158), Load(256))),
    "FP8": ModelRun(
        shapes.LLAMA_3_8B,
        {"quantization": "fp8", "kv_cache_dtype": "fp8"},
        (Load(1, 270, 227), Load(1024, 29000, 28035)),
    ),
    "4 bits": ModelRun(shapes.LLAMA_3_8B | shapes.AWQ, {}, (Load(1, 380, 255), Load(32))),
    "batch-invariant": ModelRun(shapes.LLAMA_3_8B, {"batch_invariant": True}, _UNJUDGED),
    "drafts, all right": ModelRun(shapes.LLAMA_3_8B, {"num_draft_tokens": 3}, (Load(1), Load(32)), head=True),
    "MoE, 4 layers": ModelRun(shapes.QWEN3_30B_A3B, {}, _UNJUDGED),
    "hybrid, 4 layers": ModelRun(shapes.QWEN3_5_27B, {}, _UNJUDGED),
    "latent, 4 layers": ModelRun(shapes.DEEPSEEK_V3, {}, _UNJUDGED),
}


class SpeedTable:
    """Stages pass their figures on in files, since each is a process."""

    def __init__(self, name: str, device: torch.device, dtype: str, folder: Path, tuning_seconds: float = 0) -> None:
        self._name, self._device, self._dtype, self._folder = name, device, dtype, folder
        self._toy = device.type == "cpu"
        self._tuning_seconds = 0 if self._toy else tuning_seconds

    def checks(self, stage: str) -> list[Check]:
        if stage == "layers":
            return self._layer_checks()
        checks: list[Check] = [(f"{stage}, start", partial(self._time, stage))]
        for load in RUNS[stage].loads:
            judge = self._judge_cost if RUNS[stage].settings.get("batch_invariant") else self._judge
            checks.append((f"{stage}, {load.streams:,} at a time", partial(judge, stage, load)))
        return checks

    def save(self, name: str, figures: object) -> None:
        (self._folder / f"{name}.json").write_text(json.dumps(figures))

    def _saved(self, name: str) -> Any:
        path = self._folder / f"{name}.json"
        return json.loads(path.read_text()) if path.exists() else None

    @cached_property
    def _limits(self) -> Limits:
        if not self._saved("limits"):
            self.save("limits", measure_limits(find_card(self._device).name, self._device, self._dtype))
        return Limits(*self._saved("limits"))

    def _layer_checks(self) -> list[Check]:
        from halimede.measure.gpu_check.layers import LayerTimer, layers  # it imports Triton

        card, limits = find_card(self._device), self._limits
        timer, wanted = LayerTimer(self._device, card), list(layers(self._dtype, card))
        about = f"{limits.bandwidth / 1e9:.0f} GB/s, {limits.flops / 1e12:.3g} TFLOP/s in {self._dtype}"
        return [
            ("the device", lambda: (True, about)),
            ("choosing kernels", partial(timer.tune, self._name, wanted, self._tuning_seconds)),
            *((layer.title, partial(timer.judge, layer, limits)) for layer in wanted),
        ]

    def _time(self, stage: str) -> Verdict:
        run, began, rates = RUNS[stage], time.monotonic(), {}
        length, most = (2, 2) if self._toy else (_LENGTH, run.loads[-1].streams)
        shape = shapes.toy(run.shape) if self._toy else run.shape
        self.save("config", shape | {"dtype": self._dtype})
        draft = {"draft_model": self._write_head(shape)} if run.head else {}
        config = EngineConfig(
            model=str(self._folder), load_format="dummy", device=self._name, kernels="gpu", max_model_len=2 * length,
            max_num_seqs=most, enable_prefix_caching=False, tuning_seconds=self._tuning_seconds, **run.settings,
            **draft,
        )  # fmt: skip
        with contextlib.closing(start_engine(config)) as engine:
            started = time.monotonic() - began
            for load in run.loads:
                prompts = torch.randint(shape["vocab_size"], (min(load.streams, most), length)).tolist()
                _rate(engine, prompts, 2, run.head)
                rates[str(load.streams)] = _rate(engine, prompts, length, run.head)
            stats = engine.stats()
        self.save(stage, rates)
        if run.head and not self._toy:
            return (
                0 < stats.accepted_tokens == stats.drafted_tokens,
                f"{started:.0f} s; {stats.accepted_tokens:,} drafts stood",
            )
        return True, f"{started:.0f} s"

    def _write_head(self, shape: shapes.Shape) -> str:
        own = {"num_hidden_layers": 1, "draft_vocab_size": shape["vocab_size"] // 4, "dtype": self._dtype}
        own["eagle_aux_hidden_state_layer_ids"] = [shape["num_hidden_layers"] * part // 4 for part in (1, 2, 3)]
        (folder := self._folder / "head").mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(shape | own))
        return str(folder)

    def _judge(self, stage: str, load: Load) -> Verdict:
        if not (rates := self._saved(stage)):
            return False, "it was not timed"
        rate = rates[str(load.streams)]
        if not load.target:
            return None if self._toy else True, f"{rate:,.1f} token/s"
        target = load.target * self._limits.speed(computing=load.streams > 1)
        text = f"{rate:,.1f} token/s (target {target:,.0f}; best published on an H100 {load.published:,})"
        return None if self._toy else rate >= target, text

    def _judge_cost(self, stage: str, load: Load) -> Verdict:
        fixed, free = self._saved(stage), self._saved("16 bits")
        if not (fixed and free):
            return False, "it was not timed, or the stage of 16 bits was not"
        cost = free[str(load.streams)] / fixed[str(load.streams)] - 1
        text = f"{cost:.1%} more time (target {_MOST_INVARIANT_COST:.0%}; best published 34%)"
        return None if self._toy else cost <= _MOST_INVARIANT_COST, text


def generate(engine: Engine, requests: Sequence[EngineRequest]) -> list[list[EngineOutput]]:
    """Submit all at once, and give each one's outputs."""
    finals: queue.SimpleQueue[EngineOutput] = queue.SimpleQueue()

    def notify(output: EngineOutput | None) -> None:
        if output and output.final:
            finals.put(output)

    outboxes = [Outbox(notify, listening=False) for _ in requests]
    for request, outbox in zip(requests, outboxes, strict=True):
        engine.submit(request, outbox)
    for _ in requests:
        if error := finals.get().error:
            raise error
    return [outbox.take() for outbox in outboxes]


def _rate(engine: Engine, prompts: list[list[int]], count: int, biased: bool) -> float:
    params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, logit_bias={0: 100} if biased else None)
    began = time.perf_counter()
    results = generate(engine, [EngineRequest(prompt, params) for prompt in prompts])
    return sum(len(output.tokens) for outputs in results for output in outputs) / (time.perf_counter() - began)
