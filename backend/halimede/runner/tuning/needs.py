"""Finds the operations and shapes that a model has, by running a step in which no candidate does anything."""

from typing import Any

from msgspec import Struct
from torch import Tensor

from halimede.kernels.gpu.backend import GpuKernels
from halimede.kernels.gpu.choice import AnyCase, AttentionCase, Candidate, KernelCase, KernelChoice, ProductCase, Size
from halimede.kernels.gpu.ops import GpuOps
from halimede.kernels.gpu.selector import Selector
from halimede.runner.memory.rehearsal import rehearse
from halimede.runner.model import Model, short_of_memory


class Need(Struct, frozen=True):
    case: AnyCase
    rows: int  # the most that a step gives it
    sequences: int

    @property
    def sizes(self) -> dict[Size, int]:
        """Those that a step can reach, each with the rows to try it at."""
        found = {}
        for size in self.case.sizes:
            most = self.rows if size.prompt or isinstance(self.case, ProductCase) else self.sequences
            if size.rows <= self.case.size_of(most, size.prompt).rows:
                found[size] = min(size.rows, most)
        return found


class _Listing(Selector):
    def __init__(self, real: Selector) -> None:
        super().__init__(real.card, real.operations, KernelChoice())
        self.rows: dict[Any, int] = {}

    def run(self, ops: GpuOps, case: KernelCase, size: Size, *arguments: Any) -> Tensor | None:
        most = len(ops.batch.logits_indices) if ops.picked else ops.batch.max_tokens
        self.rows[case] = max(self.rows.get(case, 0), most)
        if isinstance(case, AttentionCase):
            queries, layer = arguments
            return queries.new_zeros(len(queries), layer.heads * layer.value_dim)
        return None

    def chosen(self, case: KernelCase, size: Size) -> Candidate:
        return self.candidates(case, size)[-1]


def find_needs(model: Model, kernels: GpuKernels) -> list[Need]:
    """Every rank of the model must call it."""
    real = kernels.selector
    kernels.selector = listing = _Listing(real)
    try:
        with short_of_memory("the largest step", "lower max_num_batched_tokens, max_num_seqs or max_model_len"):
            rehearse(model, briefly=True)
    finally:
        kernels.selector = real
    return [Need(case, rows, len(kernels.batch.lengths)) for case, rows in listing.rows.items()]
