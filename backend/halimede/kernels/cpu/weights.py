"""Makes a model's matrices ready for the CPU kernels: it packs each one, or takes it from the weight cache."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from halimede.kernels.cpu.matrices import Packed
from halimede.kernels.cpu.packing import Panels, WeightMemory, pack
from halimede.kernels.cpu.screen import make_screen
from halimede.kernels.cpu.simd import LANES
from halimede.kernels.cpu.weight_cache import WeightCache
from halimede.kernels.formats import Part, segments
from halimede.kernels.interface import Linear

_SCREEN_BITS, _SCREEN_FROM_BYTES = 6, 4 << 20


class WeightPacker:
    def __init__(self, dtype: torch.dtype, formats: Counter[str]) -> None:
        """`formats` gets the number of weights in each format."""
        self.memory, self._dtype, self._formats = WeightMemory(), dtype, formats
        self.cache: WeightCache | None = None

    def matrices(self, experts: Sequence[Linear]) -> Packed:
        return Packed.of(experts, self._cached(lambda: self._pack(experts, self._segments(experts))))

    def head(self, dense: Linear) -> Packed:
        """With a screen, if the head is large enough for one to pay."""

        def make() -> list[Panels]:
            loaded = self._segments([dense], whole=True)
            (head,) = self._pack([dense], loaded)
            bits = 8 * head.tensors["panels"].nbytes / (head.outputs * head.inputs)
            if bits < 1.5 * _SCREEN_BITS or head.tensors["panels"].nbytes < _SCREEN_FROM_BYTES:
                return [head]
            copy, norms = make_screen(loaded[0][0], _SCREEN_BITS)
            screening = pack([copy], False, self.memory)
            screening.tensors["norms"], screening.name = norms, ""
            return [head, screening]

        head, *screening = self._cached(make)
        return replace(Packed.of([dense], [head]), screen=Packed.of([dense], screening) if screening else None)

    def _segments(self, experts: Sequence[Linear], whole: bool = False) -> list[list[Part]]:
        whole |= experts[0].gated or len(experts) > 1
        return segments([expert.weight for expert in experts], whole, self._dtype)

    def _pack(self, experts: Sequence[Linear], loaded: list[list[Part]]) -> list[Panels]:
        return [pack(parts, experts[0].gated, self.memory) for parts in zip(*loaded, strict=True)]

    def _cached(self, make: Callable[[], list[Panels]]) -> list[Panels]:
        made = self.cache.get(make) if self.cache else make()
        self._formats.update({p.name: len(p.tensors["panels"]) * LANES * p.inputs for p in made if p.name})
        return made
