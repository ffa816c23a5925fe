"""The CPU's attention backends: the layout of the cache that they read, their plan, and their launches."""

import math
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from halimede.kernels.attention import AttentionBackend
from halimede.kernels.cache import CacheLayout, Runs
from halimede.kernels.cpu.attention import latent, paged
from halimede.kernels.cpu.attention.paged import PAGE, SEGMENT, SPLIT_TOKENS
from halimede.kernels.cpu.runtime.compiler import Argument
from halimede.kernels.cpu.runtime.pool import NO_FLOATS, NO_INTEGERS, Grid
from halimede.kernels.cpu.runtime.recording import Buffer, integers, scratch
from halimede.kernels.cpu.runtime.simd import LANES
from halimede.kernels.layers import Attention
from halimede.protocol.cache import UNLIMITED

if TYPE_CHECKING:
    from halimede.kernels.cpu.ops import CpuOps

_JOB_ROWS = 48  # query rows that share one pass over K and V


class PanelCacheLayout(CacheLayout):
    name = "that of the CPU kernels"

    def layer_bytes(self, layer: Attention) -> int:
        return layer.kv_heads * self.block_size // PAGE * self._page_size(layer) * self.dtype.itemsize

    def head_runs(self, layer: Attention, head: int) -> list[Runs]:
        size = self.layer_bytes(layer) // layer.kv_heads
        return [Runs(layer.place.offset + head * size, size)]

    def arguments(self, cache: Tensor, layer: Attention) -> dict[str, Argument]:
        """How a kernel finds this layer's pages."""
        own, size = cache[:, layer.place.offset :].view(self.dtype), self._page_size(layer)
        return {"cache": own, "block_stride": own.stride(0), "page_size": size, "block_size": self.block_size}

    def _page_size(self, layer: Attention) -> int:
        scales = 8 if self.dtype == torch.int8 else 0
        return PAGE * ((0 if layer.latent else layer.head_dim) + _padded(layer.head_dim) + scales)


def store_kv(ops: "CpuOps", qkv: Buffer, layer: Attention, angles: Buffer | None) -> None:
    """It leaves the queries in `qkv`."""
    common = ops.kernels.layout.arguments(ops.cache, layer)
    common.update(dim=layer.head_dim, slots=ops.batch.slots_of(layer))
    common.update(angles=angles.tensor if angles else NO_FLOATS, rotated=angles.width if angles else 0)
    if layer.latent:
        ops.launch(
            latent.store_latent, Grid(qkv.count, ops.recording.row_block), qk=qkv.tensor, heads=layer.heads,
            positions=ops.batch.positions, stride=layer.stride, lane=layer.lane, **common,
        )  # fmt: skip
        return
    q_norm, k_norm = layer.q_norm, layer.k_norm
    ops.launch(
        paged.store_kv, Grid(qkv.count, ops.recording.row_block, layer.kv_heads), **common, qkv=qkv.tensor,
        group=layer.heads // layer.kv_heads, kv_heads=layer.kv_heads, positions=ops.batch.positions,
        gains=NO_FLOATS if layer.gains is None else layer.gains, gained=layer.gains is not None,
        q_weight=q_norm.weight if q_norm else NO_FLOATS, k_weight=k_norm.weight if k_norm else NO_FLOATS,
        normed=bool(q_norm and k_norm), eps=q_norm.eps if q_norm else 0,
    )  # fmt: skip


class AttentionJobs(NamedTuple):
    number: Tensor
    table: Tensor
    split_rows: Tensor  # the number of rows whose segments are separate jobs
    partials: Tensor  # what those jobs leave


class PagedAttention(AttentionBackend["CpuOps", Buffer, AttentionJobs]):
    name = "paged"

    def supports(self, layer: Attention) -> bool:
        return not layer.latent

    def plan(self, ops: "CpuOps", layer: Attention) -> AttentionJobs:
        batch = ops.batch
        segments = -(-max(batch.groups[0].pages * batch.block_size, layer.top_k) // SEGMENT)
        counts, jobs = integers(2), integers(4 * max(batch.max_tokens, SPLIT_TOKENS * segments))
        ops.launch(
            paged.plan, Grid(ops.sequences), counts=counts, jobs=jobs, starts=batch.starts,
            ahead=_ahead(ops, layer), positions=_positions(ops, layer),
            job_tokens=1 if layer.top_k else max(_JOB_ROWS * layer.kv_heads // layer.heads, 1),
            split_below=-(-4 * ops.kernels.pool.threads // layer.kv_heads), window=_window(layer),
        )  # fmt: skip
        partials = scratch(segments, SPLIT_TOKENS * layer.heads, _padded(layer.head_dim) + LANES)
        return AttentionJobs(counts[:1], jobs, counts[1:], partials)

    def run(self, ops: "CpuOps", queries: Buffer, layer: Attention, plan: AttentionJobs) -> Buffer:
        out, table = ops.new(queries, layer.heads * layer.value_dim), ops.batch.table_of(layer)
        common: dict[str, Argument] = {
            "out": out.tensor,
            "positions": _positions(ops, layer),
            "partials": plan.partials,
        }
        reading = ops.kernels.layout.arguments(ops.cache, layer) | common
        reading |= {"tables": table, "table_stride": table.stride(0), "jobs": plan.table, "rounded": _operands(ops)}
        self.attend(ops, queries, layer, plan, reading)
        parts = math.gcd(layer.heads, 16) if ops.kernels.pool.many else 1
        ops.launch(
            paged.finish, Grid(plan.split_rows, 4, parts), **common, **_visible(ops, layer), heads=layer.heads,
            parts=parts, dim=layer.value_dim, skipped=(layer.head_dim - layer.value_dim) % LANES,
        )  # fmt: skip
        return out

    def attend(
        self, ops: "CpuOps", queries: Buffer, layer: Attention, plan: AttentionJobs, reading: dict[str, Argument]
    ) -> None:
        bias = torch.empty(1, 0) if layer.distance_bias is None else layer.distance_bias
        ops.launch(
            paged.attend, Grid(plan.number, 1, layer.kv_heads), **reading, **_visible(ops, layer), qkv=queries.tensor,
            group=layer.heads // layer.kv_heads, kv_heads=layer.kv_heads, dim=layer.head_dim, scale=layer.scale,
            chunked=layer.chunked, biases=bias, reach=bias.shape[1] // 2,
        )  # fmt: skip


class PagedLatentAttention(PagedAttention):
    name = "latent"

    def supports(self, layer: Attention) -> bool:
        return bool(layer.latent)

    def attend(
        self, ops: "CpuOps", queries: Buffer, layer: Attention, plan: AttentionJobs, reading: dict[str, Argument]
    ) -> None:
        heads = math.gcd(layer.heads, LANES) if ops.kernels.pool.many else layer.heads  # of a task
        ops.launch(
            latent.attend, Grid(plan.number, 1, layer.heads // heads), **reading, qk=queries.tensor, heads=heads,
            all_heads=layer.heads, dim=layer.head_dim, latent=layer.latent, scale=layer.scale, top_k=layer.top_k,
            selected=ops.selection.slots.tensor if layer.top_k else NO_INTEGERS, **_sinks(layer),
            distant=ops.kernels.layout.arguments(ops.cache, layer.distant or layer)["cache"],
        )  # fmt: skip


def _positions(ops: "CpuOps", layer: Attention) -> Tensor:
    """Of each token, in the context that it sees."""
    return ops.selection.last.tensor if layer.top_k else ops.batch.positions


def _operands(ops: "CpuOps") -> Tensor:
    """Only its type counts. A cache that is more exact than bfloat16, or has scales, keeps float32 products."""
    precision = ops.kernels.precision
    rounded = precision.bfloat16_products and precision.cache == torch.bfloat16
    return torch.empty(1, dtype=torch.bfloat16 if rounded else torch.float32)


def _visible(ops: "CpuOps", layer: Attention) -> dict[str, Argument]:
    return {"ahead": _ahead(ops, layer), "window": _window(layer), **_sinks(layer)}


def _sinks(layer: Attention) -> dict[str, Argument]:
    return {"sinks": NO_FLOATS if layer.sinks is None else layer.sinks, "sunk": layer.sinks is not None}


def _ahead(ops: "CpuOps", layer: Attention) -> Tensor:
    return ops.kernels.zeros if layer.ahead is None else layer.ahead


def _window(layer: Attention) -> int:
    return min(layer.window or UNLIMITED, UNLIMITED)


def _padded(size: int) -> int:
    return size + -size % LANES
