"""Fills one rank's LoRA slots, on a thread beside the steps."""

from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path

import torch

from halimede.kernels.staging import select_device
from halimede.kernels.weights.lora import Lora
from halimede.models.weights.adapter import AdapterWeights, module_of
from halimede.protocol.errors import LoadError
from halimede.protocol.jobs import JobDone, LoadAdapter


class AdapterLoader:
    def __init__(self, loras: list[Lora], kept: int, device: torch.device) -> None:
        self._loras, self._read = loras, lru_cache(kept)(AdapterWeights.read)
        self._modules = {module_of(part[0].name) for lora in loras for part in lora.parts}
        self._thread = ThreadPoolExecutor(1, "halimede-adapters", select_device, (device,))

    def load(self, job: LoadAdapter, done: JobDone[list[str]]) -> None:
        try:
            self._thread.submit(self._load, job, done)
        except RuntimeError:
            done("the engine is shutting down", [])

    def close(self) -> None:
        self._thread.shutdown()

    def _load(self, job: LoadAdapter, done: JobDone[list[str]]) -> None:
        try:
            adapter = self._read(Path(job.path), job.digest)
            for lora in self._loras:
                pairs = adapter.cut(lora)
                if job.slot is None:
                    adapter.check_table(lora)
                else:  # on a device, the copies queue before any step that will read them
                    lora.store(job.slot, pairs)
        except Exception as error:
            done(str(error) if isinstance(error, LoadError) else f"{type(error).__name__}: {error}", [])
        else:
            done(None, [sorted(adapter.pairs.keys() - self._modules)])
