"""A pass through a model's code, as programs of native calls with any calls to Python between them."""

from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache, partial

import torch
from torch import Tensor

from halimede.kernels.cpu.runtime.compiler import Argument
from halimede.kernels.cpu.runtime.pool import Grid, Kernel, Pool, Program
from halimede.kernels.memory import lazy_tensor


class Buffer:
    """Rows of a recording. It is no tensor, so a torch operation in a model fails instead of being left out.

    When the model drops it, later operations may use its memory, which keeps a step's working set in the cache.
    """

    def __init__(self, tensor: Tensor, count: Tensor, free: list[Tensor] | None = None) -> None:
        self.tensor, self.count, self._free = tensor, count, free
        self.capacity, self.width = tensor.shape

    def __del__(self) -> None:
        if self._free is not None:
            self._free.append(self.tensor)

    def live(self) -> Callable[[], Tensor]:
        """A step leaves torch's code cold, and a slice then takes 50 µs, so slices are kept."""
        tensor, count = self.tensor, self.count.numpy()
        first = lru_cache(16)(lambda rows: tensor[:rows])
        return lambda: first(count.item())


class Activations:
    """The buffers that a model's recordings share."""

    def __init__(self) -> None:
        self._free: dict[tuple[int, int, torch.dtype], list[Tensor]] = defaultdict(list)

    def new(self, count: Tensor, capacity: int, width: int, dtype: torch.dtype = torch.float32) -> Buffer:
        free = self._free[capacity, width, dtype]
        return Buffer(free.pop() if free else scratch(capacity, width, dtype=dtype), count, free)


class CallRecording:
    def __init__(self, pool: Pool) -> None:
        self._pool, self._program = pool, Program()
        self.row_block = 4 if pool.many else 16  # in a task that treats each row alone
        self._parts: list[Callable[[], object]] = []

    def launch(self, kernel: Kernel, grid: Grid, /, **arguments: Argument) -> None:
        self._program.add(kernel, grid, **arguments)

    def each_row(self, kernel: Kernel, out: Buffer, /, **arguments: Argument) -> Buffer:
        self._program.add(kernel, Grid(out.count, self.row_block), out=out.tensor, **arguments)
        return out

    def call(self, function: Callable[[], object]) -> None:
        self.seal()
        self._parts.append(function)

    def seal(self) -> None:
        program, self._program = self._program.seal(), Program()
        if program.length:
            self._parts.append(partial(self._pool.run, program))

    def replay(self) -> None:
        for part in self._parts:
            part()


def integers(count: int) -> Tensor:
    return torch.zeros(count, dtype=torch.int32)


def scratch(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return lazy_tensor(shape, dtype, huge_pages=torch.Size(shape).numel() * dtype.itemsize >= 1 << 20)
