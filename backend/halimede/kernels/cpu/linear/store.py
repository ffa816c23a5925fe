"""The CPU's matrices: they are kept on disk once packed, and a large output head gets a copy with fewer bits."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from halimede.kernels.cpu.linear.lora import PackedLora
from halimede.kernels.cpu.linear.panels import PanelLinear
from halimede.kernels.cpu.linear.shortlist import ESTIMATE_BITS, make_estimate
from halimede.kernels.cpu.linear.weight_cache import WeightCache
from halimede.kernels.layers import Linear
from halimede.kernels.linear import Matrix, PackedWeights
from halimede.kernels.matrices import MatrixStore
from halimede.kernels.memory import WeightArena
from halimede.kernels.weights.formats import LazyWeight, Weight
from halimede.kernels.weights.lora import AdapterRoom, Lora

_ESTIMATE_FROM_BYTES = 4 << 20


class CpuMatrixStore(MatrixStore):
    fuses_gates = True

    def __init__(
        self, methods: Sequence[PanelLinear], dtype: torch.dtype, adapters: AdapterRoom | None, threads: int
    ) -> None:
        super().__init__(methods, WeightArena(), dtype, adapters)
        self._threads = threads
        self._cache: WeightCache | None = None

    def keep_packed(self, source: str, expected_bytes: int) -> None:
        self._cache = WeightCache(f"{source} {list(self._methods)}", self.memory, self._threads, expected_bytes)

    def finish(self, complete: bool) -> None:
        if self._cache and complete:
            self._cache.commit()
        elif self._cache:
            self._cache.close()

    def packed(self, weights: Sequence[Weight], make: Callable[[], list[PackedWeights]]) -> list[PackedWeights]:
        if self._cache is None:
            return make()
        first = weights[0]
        label = f"{first.name} {first.shape}" if isinstance(first, LazyWeight) else "a table"
        return self._cache.get(f"{len(weights)} of {label}", make)

    def load_head(self, layer: Linear) -> Matrix:
        if self.short_lived:
            return self.load(layer)

        def make() -> list[PackedWeights]:
            ((part,),) = self.read([layer.weight], layer)
            before, head = self.memory.bytes, self.pack([part], False)
            size = self.memory.bytes - before
            if size < _ESTIMATE_FROM_BYTES or 8 * size < 1.5 * ESTIMATE_BITS * head.outputs * head.inputs:
                return [head]
            copy, norms = make_estimate(part)
            estimate = self.pack([copy], False)
            return [head, replace(estimate, tensors=estimate.tensors | {"norms": norms})]

        head, *estimate = self.packed([layer.weight], make)
        matrix = self.register(self.assemble([layer], [head]))
        matrix.estimate = self.assemble([layer], estimate) if estimate else None
        return self.with_lora(matrix, [layer.weight])

    def make_lora(self, weights: Sequence[LazyWeight], by_head: bool, room: AdapterRoom) -> Lora:
        return PackedLora(weights, by_head, room, self.memory.device, self.dtype)
