"""Gives each operation the candidate that was chosen for it."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from loguru import logger

from halimede.kernels.gpu.card import CardProperties
from halimede.kernels.gpu.choice import Candidate, KernelCase, KernelChoice, Operation, Size

if TYPE_CHECKING:
    from halimede.kernels.gpu.ops import GpuOps

_OF_THE_DEVICE = re.compile(
    r"(?i:out of memory)|CUDA error: (an illegal|misaligned|unspecified|device-side)|illegal memory"
)


class Selector:
    def __init__(
        self, card: CardProperties, operations: Iterable[Operation], choice: KernelChoice, only: Candidate | None = None
    ) -> None:
        """`only` is for trying that candidate."""
        self.card, self.operations, self._choice, self._only = card, list(operations), choice, only
        self._ranked: dict[tuple[KernelCase, Size], list[Candidate]] = {}

    def choosing(self, choice: KernelChoice, only: Candidate | None = None) -> "Selector":
        return Selector(self.card, self.operations, choice, only)

    def candidates(self, case: KernelCase, size: Size) -> list[Candidate]:
        operation = next(each for each in self.operations if each.name == case.operation)
        offered = operation.candidates(case, self.card, size)
        last = offered[-1]
        return [*{each.name: each for each in offered if each.name != last.name}.values(), last]

    def chosen(self, case: KernelCase, size: Size) -> Candidate:
        return self._rank(case, size)[0]

    def run(self, ops: "GpuOps", case: KernelCase, size: Size, *arguments: object) -> Any:
        """One that was never tried may not compile here. The next then takes its place."""
        ranked = self._rank(case, size)
        while True:
            try:
                return ranked[0].run(ops, *arguments)
            except Exception as error:  # whatever a compiler or a library raises
                if len(ranked) == 1 or _OF_THE_DEVICE.search(str(error)):
                    raise
                logger.warning(
                    "Dropped the kernel {} for {} at {} rows: {!r:.300}", ranked.pop(0).name, case, size, error
                )

    def _rank(self, case: KernelCase, size: Size) -> list[Candidate]:
        if self._only:
            return [self._only]
        if (case, size) not in self._ranked:
            offered, name = self.candidates(case, size), self._choice.names.get(str(case), {}).get(str(size))
            names = [each.name for each in offered]
            first = names.index(name) if name in names else -1 if self._choice.portable or case.invariant else 0
            ranked = [offered[first]] if case.invariant else offered[first:]
            if name in names:  # the tuner may have found those between wrong
                del ranked[1:-1]
            self._ranked[case, size] = ranked
        return self._ranked[case, size]
