"""A model of Llama-3-8B's shape, on random weights, beside transformers and the device's measured limits."""

import contextlib
import gc
import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from halimede.config.engine import EngineConfig
from halimede.llm.assemble import start_engine
from halimede.measure.gpu_check.engines import TOY, Verdict, generate
from halimede.measure.roofline import ModelCost, shares
from halimede.protocol.params import SamplingParams
from halimede.protocol.request import EngineRequest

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


class Race:
    """Both sides read the same prompts and write as many tokens, greedily. Times include the prompts."""

    def __init__(self, name: str, device: torch.device, dtype: str, folder: Path) -> None:
        self._name, self._device, self._dtype, self._folder = name, device, dtype, folder
        self._toy = device.type == "cpu"
        self._shape: dict[str, Any] = (TOY if self._toy else LLAMA_3_8B) | {"dtype": dtype}
        self._streams, self._length = ((1, 2, 4), 2) if self._toy else ((1, 32, 256), 128)  # tokens in, and out
        self._seconds: dict[tuple[str, int], float] = {}

    def checks(self) -> Iterator[tuple[str, Callable[[], Verdict]]]:
        yield "measuring the device", self._measure_limits
        yield "timing halimede", self._time_ours
        yield "timing transformers", self._time_transformers
        for streams in self._streams:
            yield f"streams = {streams}", partial(self._judge, streams)

    def _measure_limits(self) -> Verdict:
        side = 128 if self._toy else 8192
        memory = torch.ones(2, 4 * side * side, device=self._device)  # 2 GiB: far beyond any cache
        square = torch.randn(side, side, dtype=getattr(torch, self._dtype), device=self._device)
        moving = min(self._best(memory.sum), self._best(lambda: memory[0].copy_(memory[1])))
        self._limits = memory.nbytes / moving, 2 * side**3 / self._best(lambda: square @ square)
        return True, f"{self._limits[0] / 1e9:.0f} GB/s, {self._limits[1] / 1e12:.3g} TFLOP/s in {self._dtype}"

    def _time_ours(self) -> Verdict:
        self._folder.mkdir()
        (self._folder / "config.json").write_text(json.dumps(self._shape))
        config = EngineConfig(
            **{"model": str(self._folder), "load_format": "dummy", "device": self._name, "kernels": "gpu"},
            **{"max_model_len": 2 * self._length, "max_num_seqs": self._streams[-1], "max_num_batched_tokens": 4096},
            enable_prefix_caching=False,
        )
        with contextlib.closing(start_engine(config)) as engine:

            def run(prompts: torch.Tensor, count: int) -> int:
                params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
                results = generate(engine, [EngineRequest(prompt, params) for prompt in prompts.tolist()])
                return sum(len(output.tokens) for outputs in results for output in outputs)

            return self._time("halimede", run)

    def _time_transformers(self) -> Verdict:
        import transformers

        gc.collect()
        with self._device:
            config = transformers.AutoConfig.for_model(**self._shape, eos_token_id=None)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, self._dtype)).eval()

        def run(prompts: torch.Tensor, count: int) -> int:
            ids = prompts.to(self._device)
            out = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=count)
            return out.cpu().numel() - prompts.numel()

        return self._time("transformers", run)

    def _time(self, side: str, run: Callable[[torch.Tensor, int], int]) -> Verdict:
        for streams in self._streams:
            generator = torch.Generator().manual_seed(streams)
            prompts = torch.randint(self._shape["vocab_size"], (streams, self._length), generator=generator)
            run(prompts, min(self._length, 4))  # warming up
            began = time.perf_counter()
            if (written := run(prompts, self._length)) != streams * self._length:
                return False, f"{streams} streams wrote {written} tokens, not {streams * self._length}"
            self._seconds[side, streams] = time.perf_counter() - began
        return True, f"{self._length} tokens in and {self._length} out for each stream"

    def _judge(self, streams: int) -> Verdict:
        ours, theirs = (self._seconds.get((side, streams)) for side in ("halimede", "transformers"))
        cost = ModelCost.of(self._shape, {})
        if not (ours and theirs and cost):
            return False, "a side was not timed"
        used = shares(cost.steps(streams, self._length, self._length), self._limits, ours)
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
