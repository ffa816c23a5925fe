"""Times the steps of a model so small that they show the work of the scheduler and the runner."""

import json
import random
import tempfile
import time
from pathlib import Path

from halimede.benchmarks.plan import Workload
from halimede.llm.llm import LLM
from halimede.protocol.params import SamplingParams

_SHAPE = dict(
    model_type="llama", vocab_size=256, max_position_embeddings=256, num_hidden_layers=1, hidden_size=32,
    intermediate_size=32, num_attention_heads=2, num_key_value_heads=2,
)  # fmt: skip


class TinyModel:
    def __init__(self, streams: int, ranks: int) -> None:
        self._folder, self._streams, self._ranks = tempfile.TemporaryDirectory(), streams, ranks
        Path(self._folder.name, "config.json").write_text(json.dumps(_SHAPE))

    def connect(self) -> None:
        self._llm = LLM(
            self._folder.name, load_format="dummy", max_num_seqs=self._streams, tensor_parallel_size=self._ranks
        )

    def step_seconds(self, workload: Workload) -> float:
        """The mean, with each request's own costs spread over the steps."""
        count, penalty = workload.requests or workload.streams, 1.1 if workload.penalised else 1
        prompts = [{"prompt_token_ids": random.choices(range(256), k=workload.input_len)} for _ in range(count)]
        params = SamplingParams(
            max_tokens=workload.output_len, temperature=0, repetition_penalty=penalty, ignore_eos=True
        )
        steps, began = self._llm.engine.stats().steps, time.perf_counter()
        self._llm.generate(prompts, params)
        return (time.perf_counter() - began) / (self._llm.engine.stats().steps - steps)

    def close(self) -> None:
        if hasattr(self, "_llm"):
            self._llm.close()
        self._folder.cleanup()
