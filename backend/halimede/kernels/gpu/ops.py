"""Triton's kernels wherever torch would take several passes or read something back from the device, and else torch's.

It shares no operation with the reference kernels, which are its oracle.
"""

from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from halimede.kernels.eager.backend import EagerOps
from halimede.kernels.gpu import lora, rowwise, streams
from halimede.kernels.gpu.attention import compress, delta, sparse, store
from halimede.kernels.gpu.choice import KernelCase, Size
from halimede.kernels.gpu.linear.base import DeviceLinear, DeviceProduct
from halimede.kernels.gpu.linear.tiled import ExpertRoutes
from halimede.kernels.gpu.rowwise import Fp8Rows
from halimede.kernels.layers import Attention, Compressor, DeltaRule, GroupNorm, Norm, Rope, StreamGates
from halimede.kernels.linear import Matrix, Product

if TYPE_CHECKING:
    from halimede.kernels.gpu.backend import GpuKernels


class Fp8Copy(NamedTuple):
    source: Tensor
    rows: Fp8Rows | None  # None if they could have been had, but the product that reads them has no use for them
    from_norm: bool = False


class GpuOps(EagerOps):
    kernels: "GpuKernels"
    fp8_copy: Fp8Copy | None = None  # the latest
    selection: sparse.SelectedSlots  # the latest
    _next_matrix: Matrix | None = None

    def run(self, case: KernelCase, size: Size, *arguments: object) -> Any:
        return self.kernels.selector.run(self, case, size, *arguments)

    def embed(self, table: Matrix, ids: Tensor, first: int = 0, scale: float = 1.0) -> Tensor:
        (segment,) = table.segments
        found = segment.method.embed(self, segment.weights, ids, first, scale)
        term = self.lora_of(table)
        return lora.add_rows(found, ids[: self.rows] - first, term, self.adapters, scale) if term else found

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        if (term := self.lora_of(matrix)) is None:
            return self.multiply(x, matrix, activates=True)
        y = lora.add_term(self.multiply(x, matrix), x, term, self.adapters)
        if not matrix.transforms:
            return y
        self.activate(y, matrix, out := y.new_empty(len(y), y.shape[1] >> matrix.gated))
        return out

    def product_rows(self, like: Tensor, count: int, width: int) -> Tensor:
        """With room after them for the rows that `Fp8Rows` adds."""
        return like.new_empty(count + -count % 4, width).narrow(0, 0, count)

    def mlp(self, x: Tensor, up: Matrix, down: Matrix) -> Tensor:
        self._next_matrix = down if len(up.segments) == 1 else None
        inner = self.linear(x, up)
        self._next_matrix = None
        return self.linear(inner, down)

    def activate(self, y: Tensor, matrix: Matrix, out: Tensor) -> None:
        """After a product that did not do so itself."""
        fp8 = self._fp8_rows(out, self._next_matrix, from_norm=False)
        rowwise.activate(y, matrix, out, fp8)

    def add_norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        out = torch.empty_like(x)
        return out, rowwise.add_norm(out, x, residual, norm, self._fp8_rows(out, norm.feeds, from_norm=True))

    def as_fp8(self, x: Tensor, group: int) -> Fp8Rows:
        """With a scale for each `group` inputs."""
        held = self.fp8_copy if self.fp8_copy and self.fp8_copy.source is x else Fp8Copy(x, None)
        if held.rows is not None and len(held.rows.scales) * group == x.shape[1]:
            return held.rows
        rows = Fp8Rows.empty(len(x), x.shape[1], group, x.device)
        rowwise.activate(x, None, None, rows)
        self.fp8_copy = held._replace(rows=rows)
        return rows

    def _fp8_rows(self, x: Tensor, reader: Matrix | None, from_norm: bool) -> Fp8Rows | None:
        """Room for the kernel that writes x to quantize it too, if the candidate that will read it wants that."""
        if reader is None or not isinstance(method := reader.segments[0].method, DeviceLinear) or not method.takes_fp8:
            return None
        self.fp8_copy = Fp8Copy(x, None, from_norm)
        product: DeviceProduct = Product(reader, x, x, activates=self.lora_of(reader) is None)
        case = method.case(self, reader.segments[0], product)
        if group := method.input_group(case, self.kernels.selector.chosen(case, case.size_of(len(x)))):
            self.fp8_copy = Fp8Copy(x, Fp8Rows.empty(len(x), x.shape[1], group, x.device), from_norm)
        return self.fp8_copy.rows

    def linear_heads(self, x: Tensor, matrices: Matrix, heads: int) -> Tensor:
        """Each head of a row goes to the expert of its own number."""
        key = "heads", len(x), heads
        if key not in self._plans:
            pairs = torch.arange(len(x) * heads, dtype=torch.int32, device=x.device).view(-1, heads)
            self._plans[key] = ExpertRoutes(pairs % heads, pairs.T.contiguous(), pairs.new_full((heads,), len(x)))
        y = self.multiply(x.view(len(x) * heads, -1), matrices, self._plans[key]).view(len(x), -1)
        term = self.lora_of(matrices)
        return lora.add_term(y, x, term, self.adapters) if term else y

    def concat(self, x: Tensor, y: Tensor, heads: int = 1) -> Tensor:
        return torch.cat([x.unflatten(1, (heads, -1)), y.unflatten(1, (heads, -1))], dim=2).flatten(1)

    def gate(self, x: Tensor, logits: Tensor) -> Tensor:
        return rowwise.gate(x, logits)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.add(x, y)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return torch.mul(x, factor)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return x.to(torch.float32, copy=True).div_(cap).tanh_().mul_(cap).to(x.dtype)

    def largest(self, x: Tensor) -> Tensor:
        return x.amax(dim=1, keepdim=True)

    def mean_squares(self, x: Tensor, layer: GroupNorm) -> Tensor:
        return rowwise.mean_squares(x, layer)

    def divide_by_roots(self, x: Tensor, squares: Tensor, layer: GroupNorm) -> Tensor:
        return rowwise.divide_by_roots(x, squares, layer)

    def rotary(self, rope: Rope) -> Tensor:
        positions = self.batch.rope_positions[:, : self.rows]
        if len(positions) == 1:
            return rope.table.index_select(0, positions[0])
        return torch.take_along_dim(rope.table, positions.T.index_select(1, rope.axes).long(), dim=0)

    @cached_property
    def key_starts(self) -> Tensor:
        """[sequences + 1]: the running sum of their lengths."""
        return F.pad(self.batch.lengths[: self.context.sequences].cumsum(0, dtype=torch.int32), (1, 0))

    def store_kv(self, qkv: Tensor, layer: Attention, angles: Tensor | None) -> Tensor:
        queries = self.mixer_rows("input", len(qkv), layer.heads, layer.head_dim)
        run = store.store_latent if layer.latent else store.store_kv
        run(queries, qkv, layer, None if angles is None else angles.contiguous(), self)
        return queries

    def select_tokens(self, queries: Tensor, weights: Tensor | None, indexer: Attention) -> None:
        self.selection = sparse.select(self, queries, weights, indexer)

    def attend(self, queries: Tensor, layer: Attention) -> Tensor:
        return sparse.attend(self, queries, layer) if layer.listed else super().attend(queries, layer)

    def compress(self, x: Tensor, layer: Compressor) -> Tensor:
        return compress.compress(self, x, layer)

    def rotate_pairs(self, x: Tensor, angles: Tensor, heads: int, backwards: bool = False) -> Tensor:
        return rowwise.rotate_pairs(x, angles.contiguous(), heads, backwards)

    def stream_shares(self, logits: Tensor, layer: StreamGates) -> Tensor:
        return streams.stream_shares(logits, layer)

    def mix_streams(self, x: Tensor, shares: Tensor, first: int, inputs: int, outputs: int) -> Tensor:
        return streams.mix_streams(x, shares, first, inputs, outputs)

    def delta_rule(self, x: Tensor, layer: DeltaRule) -> Tensor:
        return delta.delta_rule(self, x, layer)

    def mixer_rows(self, use: str, count: int, *shape: int) -> Tensor:
        """For the input or the output of an operation in which tokens meet."""
        return torch.empty(count, *shape, dtype=self.kernels.dtype, device=self.kernels.device)

    def pick(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.batch.logits_indices[: self.rows])

    def wrap(self, buffer: Tensor) -> Tensor:
        return buffer.narrow(0, 0, min(self.rows, len(buffer)))

    def all_reduce(self, rows: Tensor) -> Tensor:
        if self.peers:
            self.peers.all_reduce(rows)  # not through `call`: a graph holds NCCL's kernels like any others
        return rows
