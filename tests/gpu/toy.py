"""A small random Llama through the whole engine."""

import contextlib
import json
import random
from unittest import mock

import numpy as np
import torch
from safetensors.torch import save_file

from halimede.config.engine import EngineConfig
from halimede.llm.assemble import start_engine
from halimede.measure.gpu_check.shapes import LLAMA_3_8B, toy
from halimede.measure.gpu_check.speed import generate
from halimede.protocol.params import SamplingParams
from halimede.protocol.request import EngineRequest

CONTROLS = [
    {"temperature": 0},
    {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "min_p": 0.01, "logit_bias": {7: 2}},
    {"typical_p": 0.8, "repetition_penalty": 1.2, "frequency_penalty": 0.5, "watermark": True},
]


class Toy:
    def __init__(self, folder, device, crowded=False):
        write_toy_model(folder)
        self.settings = {
            "model": str(folder),
            "dtype": "float32",
            "num_blocks": 128,
            "max_num_seqs": 8,
            **device.settings,
        }
        self.settings["max_num_batched_tokens"] = 96 if device.real else 24
        lengths, self.new = ((14, 3, 300, 64, 1, 33, 17), 40) if device.real else ((14, 3, 30), 4)
        self.bias = None
        if crowded:  # both start in one block each, and outgrow it. The output repeats, so there is something to draft
            lengths, self.new, self.bias = (14, 13), 18 if device.real else 8, {5: 100}
        generator = random.Random(0)
        self.prompts = [[generator.randrange(12) for _ in range(length)] for length in lengths]  # n-grams repeat

    def error(self, settings):
        """How far a logprob is from the torch kernels' on the CPU, and the engine's counts.

        The reference scores the engine's own tokens, so a near tie that falls the other way spoils nothing.
        """
        with self.engine(**settings) as engine:
            runs, stats = self.run(engine, [{"temperature": 0, "logit_bias": self.bias}]), engine.stats()
        scoring = SamplingParams(max_tokens=0, prompt_logprobs=1)
        texts = [prompt + [one.token for one in run] for prompt, run in zip(self.prompts, runs, strict=True)]
        with self.engine(device="cpu", kernels="reference", quantization=settings.get("quantization")) as reference:
            outputs = generate(reference, [EngineRequest(text, scoring) for text in texts])
        wanted = [one for output in outputs for one in output[0].prompt_logprobs[-self.new :]]
        pairs = list(zip((one for run in runs for one in run), wanted, strict=True))
        errors = [abs(own.logprob - its.logprob) for own, its in pairs]
        errors += [] if self.bias else [(its.top[0][1] - its.logprob) / 2 for _, its in pairs]
        return max(errors), stats

    def scored(self, settings):
        """Greedy and sampled tokens, with their logprobs."""
        with rows_alike(), self.engine(**settings) as engine:
            return [one for run in self.run(engine, CONTROLS) for one in run]

    def engine(self, in_process=True, **settings):
        values = self.settings | settings
        return contextlib.closing(
            start_engine(EngineConfig(**{"kv_cache_dtype": values["dtype"]} | values), in_process)
        )

    def run(self, engine, controls):
        requests = [
            EngineRequest(
                prompt, SamplingParams(max_tokens=self.new, logprobs=0, seed=i, **controls[i % len(controls)])
            )
            for i, prompt in enumerate(self.prompts)
        ]
        return [[one for output in outputs for one in output.logprobs or ()] for outputs in generate(engine, requests)]


def rows_alike():
    """For the interpreter's `tl.dot`. A card sums every row of a tile in one order, and numpy's BLAS does not."""
    return mock.patch.object(np, "matmul", lambda a, b, dtype: np.einsum("ij,jk", a, b, dtype=dtype))


def write_toy_model(folder):
    """Weights that keep the scale of their inputs, so that attention is far from flat and a mistake shows."""
    vocabulary, hidden, inner = 500, 128, 192
    block = {"q": (hidden, hidden), "k": (64, hidden), "v": (64, hidden), "o": (hidden, hidden)}
    parts = {f"self_attn.{name}_proj": shape for name, shape in block.items()}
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
    (folder / "config.json").write_text(json.dumps(toy(LLAMA_3_8B)))
