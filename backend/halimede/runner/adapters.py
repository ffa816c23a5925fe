"""Fills one rank's LoRA slots, on a thread beside the steps."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import Any

from halimede.kernels.interface import Kernels
from halimede.models.weights.adapter import AdapterWeights, module_of
from halimede.protocol.errors import LoadError


class AdapterLoader:
    def __init__(self, kernels: Kernels, kept: int) -> None:
        self._loras, self._read = kernels.loras, lru_cache(kept)(AdapterWeights.read)
        self._modules = {module_of(part[0].name) for lora in self._loras for part in lora.parts}
        self._thread = ThreadPoolExecutor(1, "halimede-adapters")

    def load(self, order: Any, done: Callable[[str | None, Any], None]) -> None:
        """`order` is the folder, the digest, and a slot or None for a check. It gives the modules that are not here."""

        def work(path: str, digest: bytes, slot: int | None) -> None:
            try:
                adapter = self._read(Path(path), digest)
                for lora in self._loras:
                    pairs = adapter.cut(lora)
                    if slot is None:
                        adapter.check_table(lora)
                    else:  # on a device, the copies queue before any step that will read them
                        lora.store(slot, pairs)
            except Exception as error:
                return done(str(error) if isinstance(error, LoadError) else f"{type(error).__name__}: {error}", [])
            done(None, sorted(adapter.pairs.keys() - self._modules))

        try:
            self._thread.submit(work, *order)
        except RuntimeError:
            done("the engine is shutting down", [])

    def close(self) -> None:
        self._thread.shutdown()
