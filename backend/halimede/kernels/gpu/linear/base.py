"""What the linear methods of a device share: a product's case, and the tiles that are worth trying for it."""

from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from halimede.kernels.gpu.card import CardProperties
from halimede.kernels.gpu.choice import Candidate, ProductCase, Size
from halimede.kernels.gpu.linear.tiled import ExpertRoutes, Tile
from halimede.kernels.linear import LinearMethod, PackedWeights, Product, Segment

if TYPE_CHECKING:
    from halimede.kernels.gpu.ops import GpuOps

DeviceProduct = Product[Tensor, ExpertRoutes]

# By the most rows that an expert has: rows, columns, bytes of each row's depth, warps and stages.
_TILES = {
    16: [(16, 64, 512, 4, 4), (16, 32, 512, 4, 5), (16, 128, 256, 4, 4)],
    32: [(32, 64, 512, 4, 4), (32, 128, 256, 4, 4), (32, 32, 512, 4, 4)],
    64: [(64, 64, 256, 4, 4), (64, 128, 256, 4, 3), (64, 128, 128, 4, 5)],
    256: [(128, 128, 128, 8, 4), (128, 64, 256, 4, 3), (64, 128, 128, 4, 4)],
    1 << 30: [(256, 128, 128, 8, 3), (128, 128, 128, 8, 4), (128, 256, 128, 8, 3), (128, 128, 128, 4, 3)],
}
_MOST_PARTS = 8


class DeviceLinear(LinearMethod["GpuOps", Tensor, ExpertRoutes]):
    """A candidate is called like `apply`."""

    takes_fp8 = False  # some of its candidates do

    @abstractmethod
    def candidates(self, case: ProductCase, card: CardProperties, size: Size) -> list[Candidate]: ...

    @abstractmethod
    def rows_of(self, weights: PackedWeights, rows: Tensor, dtype: torch.dtype) -> Tensor:
        """These outputs' weights, as floats, in the order in which they are stored."""

    def input_group(self, case: ProductCase, candidate: Candidate) -> int | None:
        """If the candidate reads FP8: the inputs that share a scale."""
        return None

    def case(self, ops: "GpuOps", segment: Segment, product: DeviceProduct) -> ProductCase:
        weights, matrix, routes, copy = segment.weights, product.matrix, product.routes, ops.fp8_copy
        return ProductCase(
            self.name, ops.kernels.dtype_name, ops.kernels.precision.batch_invariant, weights.outputs, weights.inputs,
            weights.format, weights.depth, weights.block, biased=segment.bias is not None,
            activation=matrix.activation if product.activates else None, gated=product.activates and matrix.gated,
            experts=weights.count if routes else 0, top_k=routes.chosen.shape[1] if routes else 0,
            shared_input=len(product.x) < len(product.out),
            prequantized=bool(self.takes_fp8 and copy and copy.source is product.x and copy.from_norm),
        )  # fmt: skip

    def apply(self, ops: "GpuOps", segment: Segment, product: DeviceProduct) -> None:
        case, tokens = self.case(ops, segment, product), len(product.routes.chosen if product.routes else product.x)
        ops.run(case, case.size_of(tokens), segment, product)

    def embed(self, ops: "GpuOps", weights: PackedWeights, ids: Tensor, first: int, scale: float) -> Tensor:
        rows = ids[: ops.rows] - first
        held = (rows >= 0) & (rows < weights.outputs)
        found = self.rows_of(weights, rows * held, ops.kernels.dtype)
        if (order := weights.tensors.get("order")) is not None:  # the last column takes the idle codes
            placed = found.new_zeros(len(found), weights.inputs + 1)
            placed[:, order] = found[:, : len(order)]
            found = placed
        return found[:, : weights.inputs].contiguous().mul_(scale).masked_fill_(~held[:, None], 0)


def ordered_inputs(segment: Segment, x: Tensor) -> Tensor:
    """The input that each code meets."""
    order = segment.weights.tensors.get("order")
    return x if order is None else F.pad(x, (0, 1))[:, order]


def rows_each(case: ProductCase, size: Size) -> int:
    """That an expert has. Some have twice their share."""
    return min(size.rows, 2 * size.rows * case.top_k // case.experts) if case.experts else size.rows


def tiles(
    case: ProductCase, card: CardProperties, size: Size, itemsize: int, depth: int = 0, weight_bits: int = 0
) -> list[Tile]:
    """`itemsize` is of the inputs. A method may fix a step's `depth`, and keep narrower weights in shared memory."""
    rows, found = rows_each(case, size), []
    for m, n, row_bytes, warps, stages in next(shapes for most, shapes in _TILES.items() if rows <= most):
        k = depth or row_bytes // itemsize
        stage_bytes = k * (m * itemsize + n * (weight_bits or 8 * itemsize) // 8)
        tile = Tile(m, n, k, warps, min(stages, card.shared_bytes * 7 // 8 // stage_bytes))
        two_sums = case.operation == "fp8" and case.block < case.depth  # a block's, and the whole
        if tile.stages >= 2 and m * n <= (2048 if two_sums else 4096) * warps:
            found += _with_parts(tile, case, card, size)
    return found


def portable_tile(itemsize: int, depth: int = 0) -> Tile:
    return Tile(32, 64, depth or 128 // itemsize, 4, 2)


def _with_parts(tile: Tile, case: ProductCase, card: CardProperties, size: Size) -> list[Tile]:
    """The likelier first. The parts follow from the matrix alone, so all sizes can have one order of sums."""
    steps, parts = triton.cdiv(case.depth or case.inputs, tile.k), 1
    while (
        parts < _MOST_PARTS
        and case.outputs * parts < 128 * card.processors
        and steps % (2 * parts) == 0 < steps // 4 // parts
    ):
        parts *= 2
    if parts == 1 or case.experts:
        return [tile]
    programs = triton.cdiv(size.rows, tile.m) * triton.cdiv(case.outputs, tile.n)
    if programs < card.processors and size.rows < case.sizes[-1].rows:
        return [tile._replace(parts=parts, split=True), tile]
    folds = case.invariant and tile.m * tile.n <= 2048 * tile.warps  # it needs registers for two sums
    return [tile, tile._replace(parts=parts)] if folds else [tile]


def through_library(
    ops: "GpuOps", segment: Segment, product: DeviceProduct, multiply: Callable[[Tensor], object]
) -> None:
    """`multiply` writes the product and its bias into the tensor that it is given."""
    out, matrix = product.columns(segment), product.matrix
    if product.activates and matrix.transforms:
        whole = ops.product_rows(out, len(out), segment.weights.outputs)
        multiply(whole)
        ops.activate(whole, matrix, out)
    else:
        multiply(out)


def dense_product(ops: "GpuOps", segment: Segment, product: DeviceProduct, x: Tensor, weight: Tensor) -> None:
    """With cuBLAS, or the vendor's like."""
    if segment.bias is None:
        through_library(ops, segment, product, lambda out: torch.mm(x, weight.T, out=out))
    else:
        bias = segment.bias[0]
        through_library(ops, segment, product, lambda out: torch.addmm(bias, x, weight.T, out=out))
