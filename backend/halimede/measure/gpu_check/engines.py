"""The whole engine on a small random model, against the torch kernels in float32 on the CPU."""

import contextlib
import importlib.util
import json
import queue
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from safetensors.torch import save_file

from halimede.config.engine import EngineConfig
from halimede.engine.engine import Engine
from halimede.kernels.interface import Precision
from halimede.llm.assemble import start_engine
from halimede.protocol.errors import LoadError
from halimede.protocol.params import SamplingParams
from halimede.protocol.request import EngineOutput, EngineRequest, Outbox, PositionLogprobs

Verdict = tuple[bool | None, str]  # None: it does not apply on this machine
Check = tuple[str, Callable[[], Verdict]]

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
_LIMITS = {"float32": 2e-3, "float16": 0.05, "int8": 0.15, "bfloat16": 0.4}  # on a token's log-probability
_CONTROLS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "min_p": 0.01, "logit_bias": {7: 2}},
    {"typical_p": 0.8, "repetition_penalty": 1.2, "frequency_penalty": 0.5, "watermark": True},
]


def checks(name: str, device: torch.device, count: int, halves: list[str], folder: Path) -> Iterator[Check]:
    toy = Toy(folder, name, small=device.type == "cpu")
    cases: dict[str, dict[str, Any]] = {dtype: {"dtype": dtype} for dtype in ["float32", *halves]}
    cases["int8 weights and cache"] = {"dtype": "float16", "quantization": "int8", "kv_cache_dtype": "int8"}
    cases["fp8 weights"] = {"dtype": "float16", "quantization": "fp8"}
    cases["--attn torch"] = {"attn": "torch"}
    cases["torch kernels"] = {"kernels": "reference"}
    for label, settings in cases.items():
        yield f"engine, {label}", partial(toy.against_reference, **settings)
    yield "engine, int4 weights", partial(_int4, toy)
    yield "engine, speculation, swapping", Toy(folder, name, small=device.type == "cpu", crowded=True).crowded
    yield "engine, a draft model", Toy(folder, name, small=device.type == "cpu", crowded=True).drafted
    yield "engine, --attn flash-attn", partial(_flash, toy, device)
    for label, setting in (("-tp 2", "tensor_parallel_size"), ("-pp 2", "pipeline_parallel_size")):
        able = count > 1 or device.type == "cpu"
        check = partial(toy.against_reference, **{setting: 2})
        yield f"engine, {label}", check if able else lambda: (None, "needs two devices")
    yield "engine, in a process of its own", partial(toy.against_reference, in_process=False)
    yield "graphs against eager", partial(toy.same_tokens, enforce_eager=True)
    yield "sampling against torch's", partial(toy.same_tokens, kernels="reference")
    yield "the same bits under any load", partial(toy.same_bits, halves[-1])
    yield "no compiling while serving", toy.never_compiles if device.type != "cpu" else lambda: (None, "needs a device")
    yield "no hidden wait in a step", toy.never_waits if device.type == "cuda" else lambda: (None, "needs CUDA")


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


class Toy:
    def __init__(self, folder: Path, device: str, small: bool, crowded: bool = False) -> None:
        write_toy_model(folder)
        self._settings: dict[str, Any] = {"model": str(folder), "device": device, "kernels": "gpu", "dtype": "float32"}
        self._settings |= {"num_blocks": 128, "max_num_seqs": 8, "max_num_batched_tokens": 24 if small else 96}
        lengths: tuple[int, ...]
        lengths, self._new = ((14, 3, 30), 4) if small else ((14, 3, 300, 64, 1, 33, 17), 40)
        self._bias: dict[int, float] | None = None
        if crowded:  # both start in one block each, and outgrow it. The output repeats, so there is something to draft
            lengths, self._new, self._bias = (14, 13), 8 if small else 18, {5: 100}
        generator = random.Random(0)
        self._prompts = [[generator.randrange(12) for _ in range(length)] for length in lengths]  # n-grams repeat

    def against_reference(self, **settings: Any) -> Verdict:
        """The reference scores the engine's own tokens, so a near tie that falls the other way spoils nothing."""
        with self._engine(**settings) as engine:
            runs = self._run(engine, [{"temperature": 0, "logit_bias": self._bias}])
            config = engine.config
            stats = engine.stats()
        scoring = SamplingParams(max_tokens=0, prompt_logprobs=1)
        texts = [prompt + [one.token for one in run] for prompt, run in zip(self._prompts, runs, strict=True)]
        with self._engine(device="cpu", kernels="reference", quantization=config.quantization) as reference:
            outputs = generate(reference, [EngineRequest(text, scoring) for text in texts])
        wanted = [one for output in outputs for one in (output[0].prompt_logprobs or [])[-self._new :]]
        pairs = list(zip((one for run in runs for one in run), wanted, strict=True))
        error = max(
            max(abs(own.logprob - its.logprob), (its.top[0][1] - its.logprob) / 2 * (not self._bias))
            for own, its in pairs
        )
        best = f"{sum(its.rank == 1 for _, its in pairs)} of {len(pairs)} tokens are the reference's"
        if config.swap_space:
            best += f", with {stats.drafted_tokens} drafts and {stats.preemptions} preemptions"
        limit = max(_LIMITS[config.dtype], _LIMITS[config.kv_cache_dtype])
        tried = not config.swap_space or min(stats.drafted_tokens, stats.preemptions) > 0
        return tried and error <= limit, f"{best}; off by {error:.1e}"

    def crowded(self) -> Verdict:
        """It fails unless drafts were checked and a request was preempted."""
        return self.against_reference(speculative_tokens=3, swap_space=0.1, num_blocks=2)

    def drafted(self) -> Verdict:
        """The same with a draft model. It looks for n-grams that are too long to match."""
        drafts = {"quantization": "int8", "prompt_lookup_min": 99, "num_speculative_tokens": 3}
        return self.against_reference(self_draft=True, speculative_config=drafts, swap_space=0.1, num_blocks=2)

    def same_tokens(self, **other: Any) -> Verdict:
        runs = []
        for settings in ({}, other):
            with self._engine(**settings) as engine:
                runs.append([one for run in self._run(engine, _CONTROLS) for one in run])
        same = sum(a.token == b.token and abs(a.logprob - b.logprob) <= 1e-3 for a, b in zip(*runs, strict=True))
        return same == len(runs[0]), f"{same} of {len(runs[0])} greedy and sampled tokens agree"

    def same_bits(self, dtype: str, batch_invariant: bool = True) -> Verdict:
        """All requests at once, against each alone and in other chunks."""
        runs = []
        alone: dict[str, Any] = {"max_num_seqs": 1, "max_num_batched_tokens": 13}
        for limits in (dict[str, Any](), alone):
            with (
                mock.patch.object(np, "matmul", _rows_alike),
                self._engine(dtype=dtype, batch_invariant=batch_invariant, **limits) as engine,
            ):
                runs.append([one for run in self._run(engine, _CONTROLS) for one in run])
        same = sum(a == b for a, b in zip(*runs, strict=True))
        return same == len(runs[0]), f"{same} of {len(runs[0])} tokens have the same logprob, bit for bit"

    def never_compiles(self) -> Verdict:
        from triton import knobs

        compiled: list[str] = []
        with self._engine() as engine, knobs.runtime.scope():
            knobs.runtime.jit_post_compile_hook = lambda **about: compiled.append(about["fn"].name)
            self._run(engine, _CONTROLS)
        return not compiled, f"after Ready it compiled {', '.join(compiled) or 'nothing'}"

    def never_waits(self) -> Verdict:
        """torch can raise at any wait for a whole stream. The step's own wait is for an event, which it allows."""
        with self._engine() as engine:
            torch.cuda.set_sync_debug_mode("error")
            try:
                self._run(engine, _CONTROLS)
            finally:
                torch.cuda.set_sync_debug_mode("default")
            return True, f"none in {engine.stats().steps} steps"

    def _engine(self, in_process: bool = True, **settings: Any) -> contextlib.closing[Engine]:
        values = self._settings | settings
        return contextlib.closing(
            start_engine(EngineConfig(**{"kv_cache_dtype": values["dtype"]} | values), in_process)
        )

    def _run(self, engine: Engine, controls: list[dict[str, Any]]) -> list[list[PositionLogprobs]]:
        requests = [
            EngineRequest(
                prompt, SamplingParams(max_tokens=self._new, logprobs=0, seed=i, **controls[i % len(controls)])
            )
            for i, prompt in enumerate(self._prompts)
        ]
        return [[one for output in outputs for one in output.logprobs or ()] for outputs in generate(engine, requests)]


def _rows_alike(a: np.ndarray, b: np.ndarray, dtype: Any) -> np.ndarray:
    """For the interpreter's `tl.dot`. A card sums every row of a tile in one order, and numpy's BLAS does not."""
    return np.einsum("ij,jk", a, b, dtype=dtype)


def _int4(toy: Toy) -> Verdict:
    if not importlib.util.find_spec("numba"):
        return None, "quantizing at load needs numba; the 4-bit kernels are checked without it"
    return toy.against_reference(dtype="float16", quantization="int4")


def _flash(toy: Toy, device: torch.device) -> Verdict:
    from halimede.kernels.gpu.flash import BLOCK_SIZE, FlashAttention

    if device.type != "cuda":
        return None, "needs CUDA"
    try:
        FlashAttention(BLOCK_SIZE, Precision(torch.float16, torch.float16))
    except LoadError as absent:
        return None, str(absent)
    return toy.against_reference(attn="flash-attn", dtype="float16")


def write_toy_model(folder: Path) -> None:
    """Weights that keep the scale of their inputs, so that attention is far from flat and a mistake shows."""
    vocabulary, hidden, inner = 500, 128, 192
    block = {"q": (hidden, hidden), "k": (64, hidden), "v": (64, hidden), "o": (hidden, hidden)}
    parts: dict[str, tuple[int, ...]] = {f"self_attn.{name}_proj": shape for name, shape in block.items()}
    parts |= {"mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden), "mlp.down_proj": (hidden, inner)}
    parts |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    shapes = {f"model.layers.{layer}.{name}": shape for layer in range(2) for name, shape in parts.items()}
    shapes |= {"model.embed_tokens": (vocabulary, hidden), "lm_head": (vocabulary, hidden), "model.norm": (hidden,)}
    generator = torch.Generator().manual_seed(0)
    weights = {
        f"{name}.weight": (torch.randn(shape, generator=generator) / shape[-1] ** 0.5 + 1.3 * (len(shape) == 1))
        for name, shape in shapes.items()
    }
    folder.mkdir(exist_ok=True)
    save_file({name: weight.bfloat16() for name, weight in weights.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(TOY))
