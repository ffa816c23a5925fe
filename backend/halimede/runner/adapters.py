"""Fills one rank's LoRA slots, on a thread beside the steps."""

from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from pathlib import Path

from halimede.kernels.staging import select_device
from halimede.models.weights.adapter import AdapterWeights, module_of
from halimede.protocol.jobs import JobDone, LoadAdapter, answer
from halimede.runner.model import Model


class AdapterLoader:
    def __init__(self, model: Model, kept: int) -> None:
        loras, device = model.kernels.matrices.loras, model.kernels.device
        self._loras, self._read = loras, lru_cache(kept)(AdapterWeights.read)
        self._head, self._heads = model.pooled_layers if model.rank.parallel.last else None, model.adapted_layers
        self._modules = {module_of(part[0].name) for lora in loras for part in lora.parts}
        self._modules |= {layer.name for layer in self._head or ()}
        self._thread = ThreadPoolExecutor(1, "halimede-adapters", select_device, (device,))

    def load(self, job: LoadAdapter, done: JobDone[list[str]]) -> None:
        try:
            self._thread.submit(answer, partial(self._load, job), done)
        except RuntimeError:
            done("the engine is shutting down", [])

    def close(self) -> None:
        self._thread.shutdown()

    def _load(self, job: LoadAdapter) -> list[str]:
        adapter = self._read(Path(job.path), job.digest)
        if self._head is not None:
            head = adapter.head(self._head)
            if job.slot is not None:
                self._heads[job.slot] = head
        for lora in self._loras:
            pairs = adapter.cut(lora)
            if job.slot is None:
                adapter.check_table(lora)
            else:  # on a device, the copies queue before any step that will read them
                lora.store(job.slot, pairs)
        return sorted(adapter.pairs.keys() - self._modules)
