"""A model of Llama-3-8B's shape, on random weights, beside transformers and the device's measured limits."""

import contextlib
import json
import queue
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from halimede.config.engine import EngineConfig
from halimede.engine.engine import Engine
from halimede.llm.assemble import start_engine
from halimede.measure.gpu_check.stages import Check, Verdict
from halimede.measure.roofline import ModelCost, shares
from halimede.protocol.params import SamplingParams
from halimede.protocol.request import EngineOutput, EngineRequest, Outbox

TOY = {
    "model_type": "llama",
    "vocab_size": 500,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 512,
}
LLAMA_3_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
}
_BANDWIDTH_TARGET = 0.7  # with one stream
_SPEED_UP_TARGET = 3  # with the most streams

_Run = Callable[[torch.Tensor, int], int]  # from prompts and a count of tokens for each, the tokens written


class Race:
    """Both sides read the same prompts and write as many tokens, greedily. Times include the prompts."""

    def __init__(self, name: str, device: torch.device, dtype: str, folder: Path) -> None:
        self._name, self._device, self._dtype, self._folder = name, device, dtype, folder
        self._toy = device.type == "cpu"
        self._shape: dict[str, Any] = (TOY if self._toy else LLAMA_3_8B) | {"dtype": dtype}
        self._streams, self._length = ((1, 2, 4), 2) if self._toy else ((1, 32, 256), 128)  # tokens in, and out

    def stages(self) -> dict[str, list[Check]]:
        """They pass their figures on in files, since each is a process."""
        verdicts = [(f"streams = {streams}", partial(self._judge, streams)) for streams in self._streams]
        return {
            "speed, halimede": [("measuring the device", self._measure_limits), ("timing halimede", self._time_ours)],
            "speed, transformers": [("timing transformers", self._time_transformers), *verdicts],
            "speed, --batch-invariant": [("the cost of --batch-invariant", self._time_invariant)],
        }

    def save(self, name: str, figures: object) -> None:
        self._folder.mkdir(exist_ok=True)
        (self._folder / f"{name}.json").write_text(json.dumps(figures))

    def _saved(self, name: str) -> Any:
        path = self._folder / f"{name}.json"
        return json.loads(path.read_text()) if path.exists() else None

    def _measure_limits(self) -> Verdict:
        side = 128 if self._toy else 8192
        memory = torch.ones(2, 4 * side * side, device=self._device)  # 2 GiB: far beyond any cache
        square = torch.randn(side, side, dtype=getattr(torch, self._dtype), device=self._device)
        moving = min(self._best(memory.sum), self._best(lambda: memory[0].copy_(memory[1])))
        limits = memory.nbytes / moving, 2 * side**3 / self._best(lambda: square @ square)
        self.save("limits", limits)
        return True, f"{limits[0] / 1e9:.0f} GB/s, {limits[1] / 1e12:.3g} TFLOP/s in {self._dtype}"

    def _time_ours(self, side: str = "halimede") -> Verdict:
        self.save("config", self._shape)
        config = EngineConfig(
            **{"model": str(self._folder), "load_format": "dummy", "device": self._name, "kernels": "gpu"},
            **{"max_model_len": 2 * self._length, "max_num_seqs": self._streams[-1], "enable_prefix_caching": False},
            batch_invariant=side == "invariant",
        )
        with contextlib.closing(start_engine(config)) as engine:

            def run(prompts: torch.Tensor, count: int) -> int:
                params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
                results = generate(engine, [EngineRequest(prompt, params) for prompt in prompts.tolist()])
                return sum(len(output.tokens) for outputs in results for output in outputs)

            return self._time(side, {"default": run})

    def _time_invariant(self) -> Verdict:
        passed, detail = self._time_ours("invariant")
        if not (passed and (usual := self._saved("halimede"))):
            return False, "the usual kernels were not timed" if passed else detail
        costs = zip(self._streams, self._saved("invariant"), usual, strict=True)
        text = ", ".join(f"{fixed / free:.2f} times the time at {streams}" for streams, fixed, free in costs)
        return None if self._toy else True, f"{text} streams"

    def _time_transformers(self) -> Verdict:
        import transformers
        from torch.nn.attention import SDPBackend, sdpa_kernel

        with self._device:
            config = transformers.AutoConfig.for_model(**self._shape, eos_token_id=None)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, self._dtype)).eval()

        def run(attention: str, backends: list[SDPBackend], prompts: torch.Tensor, count: int) -> int:
            ids = prompts.to(self._device)
            model.set_attn_implementation(attention)
            with sdpa_kernel(backends):
                out = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=count)
            return out.cpu().numel() - prompts.numel()

        # cuDNN's kernel is the fastest on some cards, but plans again for each new length.
        usual = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
        ways: dict[str, _Run] = {name: partial(run, name, usual) for name in ("sdpa", "eager")}
        ways["sdpa with cuDNN"] = partial(run, "sdpa", [SDPBackend.CUDNN_ATTENTION, *usual])
        for version in (2, 3):
            if not self._toy and getattr(transformers.utils, f"is_flash_attn_{version}_available", bool)():
                ways[f"flash_attention_{version}"] = partial(run, f"flash_attention_{version}", usual)
        return self._time("transformers", ways)

    def _time(self, side: str, ways: dict[str, _Run]) -> Verdict:
        """Each way is warmed up and then tried on a few tokens, and the fastest is timed."""
        seconds, chosen = [], []
        for streams in self._streams:
            generator = torch.Generator().manual_seed(streams)
            prompts = torch.randint(self._shape["vocab_size"], (streams, self._length), generator=generator)
            trials = {}
            for name, run in ways.items():
                for count in (2, 8):
                    trials[name] = _timed(run, prompts, min(self._length, count))[0]
            chosen.append(min(trials, key=trials.__getitem__))
            taken, written = _timed(ways[chosen[-1]], prompts, self._length)
            if written != streams * self._length:
                return False, f"{streams} streams wrote {written} tokens, not {streams * self._length}"
            seconds.append(taken)
        self.save(side, seconds)
        times = ", ".join(f"{taken:.2f} s with {name} attention" for taken, name in zip(seconds, chosen, strict=True))
        return True, f"{self._length} tokens in and {self._length} out for each stream: {times}"

    def _judge(self, streams: int) -> Verdict:
        figures = [self._saved(name) for name in ("halimede", "transformers", "limits")]
        cost = ModelCost.of(self._shape, {})
        if not (all(figures) and cost):
            return False, "a side was not timed"
        ours, theirs = (seconds[self._streams.index(streams)] for seconds in figures[:2])
        used = shares(cost.steps(streams, self._length, self._length), figures[2], ours)
        text = (
            f"{streams * self._length / ours:.1f} tokens/s, {theirs / ours:.2f} times transformers; "
            f"{used['bandwidth_share']:.0%} of the bandwidth, {used['flop_share']:.0%} of the FLOPs"
        )
        if self._toy:
            return None, f"{text} (the interpreter's times say nothing of a GPU, and are not judged)"
        if streams == 1:
            return used["bandwidth_share"] >= _BANDWIDTH_TARGET, f"{text} (target: {_BANDWIDTH_TARGET:.0%} bandwidth)"
        if streams == self._streams[-1]:
            return theirs / ours >= _SPEED_UP_TARGET, f"{text} (target: {_SPEED_UP_TARGET} times)"
        return True, text

    def _best(self, work: Callable[[], object]) -> float:
        """Seconds for one call, from the quickest of several runs of ten."""
        module, times = torch.get_device_module(self._device), []
        for _ in range(5):
            module.synchronize()
            began = time.perf_counter()
            for _ in range(10):
                work()
            module.synchronize()
            times.append((time.perf_counter() - began) / 10)
        return min(times)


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


def _timed(run: _Run, prompts: torch.Tensor, count: int) -> tuple[float, int]:
    began = time.perf_counter()
    written = run(prompts, count)
    return time.perf_counter() - began, written
