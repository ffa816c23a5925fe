"""Records a model's operations as programs of native kernel calls."""

import ctypes
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import cast

import torch
from torch import Tensor

from halimede.kernels.cpu import attention, collective, delta, dense, experts, latent, lora, quantized, rowwise, screen
from halimede.kernels.cpu.compiler import Argument
from halimede.kernels.cpu.matrices import Packed
from halimede.kernels.cpu.pool import Kernel, Pool, Program
from halimede.kernels.cpu.quantized_layout import TILE_ROWS
from halimede.kernels.cpu.sampler import Sampler
from halimede.kernels.cpu.simd import LANES
from halimede.kernels.cpu.tiles import SINGLE_ROWS
from halimede.kernels.cpu.weight_cache import WeightCache
from halimede.kernels.cpu.weights import WeightPacker
from halimede.kernels.interface import (
    Attention,
    Batch,
    DeltaRule,
    Experts,
    Kernels,
    Linear,
    Matrix,
    Norm,
    Precision,
    Rope,
    Runs,
    Summing,
)
from halimede.kernels.lora import Lora
from halimede.kernels.memory import lazy_bytes
from halimede.kernels.sampling import SamplerOutput, SamplingRows

_ROWS = 16  # of a task that treats each row alone
_ALL = 1 << 30  # a block size that makes one task; also the window of a layer that has none
_BLOCK_BYTES = 4 << 20  # of activations that a product keeps in the caches while weights stream by
_QUANTIZED_BLOCK_BYTES = 700 << 10  # the same for tiles that go several times as fast, and need the level 2 cache
_JOB_ROWS = 48  # query rows that share one pass over K and V


class Buffer:
    """Rows of a recording. It is no tensor, so a torch operation in a model fails instead of being left out.

    When the model drops it, later operations may use its memory, which keeps a step's working set in the cache.
    """

    def __init__(self, tensor: Tensor, count: Tensor, free: list[Tensor] | None = None) -> None:
        self.tensor, self.count, self._free = tensor, count, free
        self.width = tensor.shape[1]

    def __del__(self) -> None:
        if self._free is not None:
            self._free.append(self.tensor)


class CpuKernels(Kernels):
    device = torch.device("cpu")
    dtype = torch.float32
    cache_layout = "that of the CPU kernels"
    lora_class = lora.PackedLora

    def __init__(self, batch: Batch, precision: Precision, threads: int | Pool) -> None:
        super().__init__(batch, precision)
        self.pool = threads if isinstance(threads, Pool) else Pool(threads)
        self._packer = WeightPacker(precision.weights, self.formats)
        self._sampler = Sampler(self.pool, len(batch.logits_indices))
        counts = _integers(6)
        self._counts = counts.numpy()
        self._tokens, self._sequences, self._logits_indices, self._screened, self._unscreened, self._listed = (
            counts.split(1)
        )
        self._free: dict[tuple[int, int, torch.dtype], list[Tensor]] = defaultdict(list)
        self._plans: dict[tuple[int, ...], tuple[Tensor, Tensor, Tensor]] = {}
        self._program = Program()
        self._steps: list[Callable[[], object]] = []
        self._timer: screen.Timer | None = None  # if this recording has a screened head
        self._head_lora: Lora | None = None
        self._sorted: dict[bool, tuple[Tensor, ...]] = {}  # this recording's rows by adapter: its tokens, or its picks

    def layer_bytes(self, layer: Attention) -> int:
        pages = layer.kv_heads * self.batch.block_size // attention.PAGE
        return pages * self._page_size(layer) * self.precision.cache.itemsize

    def head_runs(self, layer: Attention, head: int) -> list[Runs]:
        size = self.layer_bytes(layer) // layer.kv_heads
        return [Runs(layer.offset + head * size, size)]

    def _page_size(self, layer: Attention) -> int:
        scales = 8 if self.precision.cache == torch.int8 else 0
        return attention.PAGE * ((0 if layer.latent else layer.head_dim) + _padded(layer.head_dim) + scales)

    def keep_weights(self, source: str) -> None:
        self._packer.cache = WeightCache(source, self._packer.memory, self.pool.threads)

    def loaded(self) -> None:
        if self._packer.cache:
            self._packer.cache.commit()

    def prepare(self, dense: Linear) -> Matrix:
        return self._adaptable(self.prepare_experts([dense]), [dense.weight])

    def prepare_experts(self, experts: Sequence[Linear]) -> Packed:
        return self._counted(self._packer.matrices(experts))

    def prepare_head(self, dense: Linear) -> Matrix:
        return self._adaptable(self._counted(self._packer.head(dense)), [dense.weight])

    def _counted(self, packed: Packed) -> Packed:
        self.weight_bytes = self._packer.memory.bytes
        return packed

    def embed(self, table: Matrix, ids: Tensor, first: int = 0, scale: float = 1.0) -> Buffer:
        table, term = self._terms(table)
        out, (kernel, weights) = self._new(self.wrap(ids[:, None]), table.inputs), table.segments[0].embedding()
        self._each(kernel, out, out.width, ids, first, table.outputs, *weights, float(scale))
        if term:
            both = self.batch.adapters, term.a, term.b, term.b.stride(0), term.ranks, term.rank
            self._each(lora.add_rows, out, out.width, ids, first, table.outputs, *both, float(scale))
        return out

    def linear(self, x: Buffer, matrix: Matrix, jobs: tuple[Tensor, Tensor] | None = None) -> Buffer:
        """`jobs`, for a matrix of experts, is their count and their table."""
        matrix, term = self._terms(matrix)
        out, terms = self._new(x, matrix.outputs), None
        if term and matrix.activation:  # it must come before that
            terms = self._adapt(self._new(x, term.bounds[-1]), x, term, adding=False)
        self._multiply(out, x, matrix, jobs, terms=terms)
        return self._adapt(out, x, term, matrix.scale) if term and not terms else out

    def _adapt(self, y: Buffer, x: Buffer, term: Lora, scale: float = 1.0, adding: bool = True) -> Buffer:
        (count, jobs, order, _), parts = self._by_adapter(x), len(term.parts)
        low, sizes = self._new(x, parts * term.rank), (term.ranks, parts, term.rank)
        inputs = x.tensor, x.width, term.inputs, term.shift
        self._program.add(lora.shrink, count, 1, low.width // LANES, low.tensor, *inputs, term.a, *sizes, jobs, order)
        self._program.add(
            *(lora.expand, count, 1, len(term.tasks), y.tensor, y.width, low.tensor, term.b, term.b.stride(0), *sizes),
            *(term.tasks, cast(lora.PackedLora, term).firsts, jobs, order, adding, scale),
        )
        return y

    def _by_adapter(self, x: Buffer) -> tuple[Tensor, ...]:
        """The count of jobs, the jobs, the rows in their order, and each row's slot. They are found once a step."""
        if (picked := x.count is self._logits_indices) not in self._sorted:
            slots, rows = len(self.loras[0].ranks), len(x.tensor)
            made = self._sorted[picked] = tuple(map(_integers, (1, 3 * (rows // lora.JOB_ROWS + slots), rows, rows)))
            sources = self.batch.adapters, self.batch.logits_indices
            self._program.add(lora.plan, x.count, _ALL, 1, *made, *sources, picked, slots)
        return self._sorted[picked]

    def head(self, x: Buffer, matrix: Matrix) -> Buffer:
        matrix, self._head_lora = self._terms(matrix)
        out = self._screened_head(x, matrix) if matrix.screen else self.linear(x, matrix)
        return self._adapt(out, x, self._head_lora, matrix.scale) if self._head_lora else out

    def _screened_head(self, x: Buffer, matrix: Packed) -> Buffer:
        assert matrix.screen
        out, norms = self._new(x, matrix.outputs), matrix.screen.segments[0].panels.tensors["norms"]
        self._timer = screen.Timer()
        self._multiply(out, Buffer(x.tensor, self._unscreened), matrix)
        x, jobs = Buffer(x.tensor, self._screened), _integers(3 * matrix.segments[0].panels.strips)
        self._multiply(out, x, matrix.screen)
        estimates, bounds = (out.tensor, out.width, x.tensor, x.width), (norms, norms.shape[1], matrix.scale)
        self._program.add(screen.choose_strips, x.count, _ALL, 1, self._listed, jobs, *estimates, *bounds)
        self._multiply(out, x, matrix, (self._listed, jobs), listed=True)
        return out

    def _multiply(
        self,
        out: Buffer,
        x: Buffer,
        matrix: Packed,
        jobs: tuple[Tensor, Tensor] | None = None,
        listed: bool = False,
        terms: Buffer | None = None,
    ) -> None:
        count, table = jobs or (x.count, x.count)
        extra, stride, slots = (terms.tensor, terms.width, self._by_adapter(x)[3]) if terms else (out.tensor, 0, count)
        rounded: dict[tuple[int, ...], Buffer] = {}  # segments share their activations where they can
        for segment in matrix.segments:
            strips, block = segment.panels.strips, _block_rows(x.tensor[0].nbytes, SINGLE_ROWS, _BLOCK_BYTES)
            kernel, inputs = cast(tuple[Kernel, tuple[Argument, ...]], (dense.linear, (x.tensor, x.width)))
            if segment.panels.format:
                groups, record, *rounding = segment.records
                if (key := (*segment.records, id(segment.order[0]))) not in rounded:
                    rows = Buffer(torch.empty(len(x.tensor) + 2 * TILE_ROWS, 0), x.count)
                    rounded[key] = self._new(rows, groups * record, torch.int8)
                    source = x.tensor, x.width, *segment.order
                    self._each(quantized.to_records, rounded[key], groups, record, *source, *rounding)
                kernel, inputs = quantized.linear, (rounded[key].tensor, x.count, record)
                block = _block_rows(groups * record, TILE_ROWS, _QUANTIZED_BLOCK_BYTES)
            arguments: tuple[Argument, ...] = (
                *(*inputs, *segment.weights),
                *(out.tensor[:, segment.first :], out.width, segment.panels.outputs),
                *(segment.bias, dense.ACTIVATIONS[matrix.activation], matrix.gated),
                *(table, dense.LISTED if listed else strips if jobs else 0),
                *(extra[:, segment.first :], stride, slots, matrix.scale, matrix.limit),
            )
            self._program.add(kernel, count, 1 if jobs else block, 1 if listed else strips, *arguments)

    def linear_heads(self, x: Buffer, matrices: Matrix, heads: int) -> Buffer:
        matrices, term = self._terms(matrices)
        sources, slots, jobs = (self._new(x, width, torch.int32) for width in (heads, heads, 3 * heads))
        counts, job_rows = _integers(2), _block_rows(4 * matrices.inputs, SINGLE_ROWS, _BLOCK_BYTES)
        self._program.add(
            experts.by_head, x.count, _ALL, 1, counts, jobs.tensor, sources.tensor, slots.tensor, heads, job_rows
        )
        routed = self._new(Buffer(sources.tensor.view(-1, 1), counts[:1]), matrices.inputs)
        self._each(rowwise.gather, routed, x.tensor, sources.tensor, routed.width)
        results = self.linear(routed, matrices, (counts[1:], jobs.tensor))
        out = self._new(x, heads * results.width)
        self._each(rowwise.gather, Buffer(out.tensor, counts[:1]), results.tensor, slots.tensor, results.width)
        return self._adapt(out, x, term) if term else out

    def concat(self, x: Buffer, y: Buffer, heads: int = 1) -> Buffer:
        out = self._new(x, x.width + y.width)
        self._each(rowwise.concat, out, x.tensor, x.width // heads, y.tensor, y.width // heads, heads)
        return out

    def gate(self, x: Buffer, logits: Buffer) -> Buffer:
        out = self._new(x, x.width)
        self._each(rowwise.gate, out, x.tensor, x.width, logits.tensor, logits.width)
        return out

    def add(self, x: Buffer, y: Buffer) -> Buffer:
        out = self._new(x, x.width)
        self._each(rowwise.add, out, x.tensor, y.tensor, x.width)
        return out

    def add_norm(self, x: Buffer, residual: Buffer | None, norm: Norm) -> tuple[Buffer, Buffer]:
        out, total, centred = self._new(x, x.width), residual or x, norm.bias is not None
        bias = norm.weight if norm.bias is None else norm.bias
        adding = residual is not None
        self._each(rowwise.add_norm, out, x.tensor, total.tensor, adding, x.width, norm.weight, bias, centred, norm.eps)
        return out, total

    def rotary(self, rope: Rope) -> Buffer:
        positions = self.batch.rope_positions
        out = self._new(self.wrap(positions.T), len(rope.axes))
        self._each(rowwise.rotary, out, rope.table, out.width, rope.axes, positions, positions.stride(0))
        return out

    def attention(self, qkv: Buffer, layer: Attention, angles: Buffer | None) -> Buffer:
        batch, add, window = self.batch, self._program.add, min(layer.window or _ALL, _ALL)
        cache, table = self.cache[:, layer.offset :].view(self.precision.cache), batch.table_of(layer)
        pages = (cache, cache.stride(0), self._page_size(layer), batch.block_size)
        storing = (*pages, batch.slots_of(layer), *((angles.tensor, angles.width) if angles else (qkv.tensor, 0)))
        counts, jobs, partials = self._plan(layer, window)
        reading = (*pages, table, table.stride(0), jobs, batch.positions)
        sinks = (qkv.tensor, 0) if layer.sinks is None else (layer.sinks, 1)
        out, split = self._new(qkv, layer.heads * layer.value_dim), (batch.ahead, window, partials, *sinks)
        heads: tuple[Argument, ...] = (qkv.tensor, layer.heads, layer.head_dim)
        if layer.latent:
            add(latent.store_latent, qkv.count, _ROWS, 1, *heads, *storing)
            add(latent.attend, counts[:1], 1, 1, out.tensor, *heads, layer.latent, *reading, partials, layer.scale)
        else:
            heads = (qkv.tensor, layer.heads // layer.kv_heads, layer.kv_heads, layer.head_dim)
            gains = (qkv.tensor if layer.gains is None else layer.gains, batch.positions, layer.gains is not None)
            norms: tuple[Argument, ...] = (qkv.tensor, qkv.tensor, 0, 0.0)
            if layer.q_norm and layer.k_norm:
                norms = (layer.q_norm.weight, layer.k_norm.weight, 1, layer.q_norm.eps)
            add(attention.store_kv, qkv.count, _ROWS, layer.kv_heads, *heads, *storing, *gains, *norms)
            add(attention.attend, counts[:1], 1, layer.kv_heads, out.tensor, *heads, *reading, *split, layer.scale)
        values = layer.value_dim, (layer.head_dim - layer.value_dim) % LANES
        add(attention.finish, counts[1:], 4, 1, out.tensor, layer.heads, *values, batch.positions, *split)
        return out

    def _plan(self, layer: Attention, window: int) -> tuple[Tensor, Tensor, Tensor]:
        """Attention's jobs, worked out once a step for all the layers that are alike."""
        key, batch = (layer.heads, layer.kv_heads, layer.head_dim, window), self.batch
        if key not in self._plans:
            segments = -(-batch.groups[0].pages * batch.block_size // attention.SEGMENT)
            counts, jobs = _integers(2), _integers(4 * max(len(batch.positions), attention.SPLIT_TOKENS * segments))
            partials = _lazy((segments, attention.SPLIT_TOKENS * layer.heads, _padded(layer.head_dim) + LANES))
            job_tokens = max(_JOB_ROWS * layer.kv_heads // layer.heads, 1)
            split_below = -(-4 * self.pool.threads // layer.kv_heads)
            rows, limits = (batch.starts, batch.positions, batch.ahead), (job_tokens, split_below, window)
            self._program.add(attention.plan, self._sequences, _ALL, 1, counts, jobs, *rows, *limits)
            self._plans[key] = counts, jobs, partials
        return self._plans[key]

    def delta_rule(self, x: Buffer, layer: DeltaRule) -> Buffer:
        batch, s, group, cache = self.batch, layer.shape, self.batch.groups[-1], self.cache.view(torch.float32)
        out = self._new(x, s.value_heads * s.value_dim)
        self._program.add(
            *(delta.delta_rule, self._sequences, 1, s.key_heads, out.tensor, x.tensor),
            *(s.key_heads, s.group, s.key_dim, s.value_dim, s.taps, layer.conv, layer.rates, layer.biases),
            *(layer.norm.weight, batch.starts, batch.lengths, batch.drafts, cache, cache.stride(0)),
            *(batch.block_tables[-1], group.width, group.pages, group.span, group.replay, layer.places, layer.norm.eps),
        )
        return out

    def experts(self, x: Buffer, router_logits: Buffer, layer: Experts) -> Buffer:
        top_k, count, add = layer.top_k, router_logits.width, self._program.add
        chosen, slots, sources = (self._new(x, top_k, torch.int32) for _ in range(3))
        shares, jobs, counts = self._new(x, top_k), self._new(x, 3 * top_k, torch.int32), _integers(2)
        rule = layer.normalize, layer.sigmoid, torch.zeros(count) if layer.bias is None else layer.bias
        self._each(
            experts.route,
            chosen,
            shares.tensor,
            router_logits.tensor,
            count,
            top_k,
            *rule,
            layer.groups,
            layer.top_groups,
        )
        job_rows = _block_rows(x.tensor[0].nbytes, SINGLE_ROWS, _BLOCK_BYTES)
        tables = (jobs.tensor, sources.tensor, slots.tensor, chosen.tensor)
        add(experts.arrange, x.count, _ALL, 1, counts, *tables, count, top_k, job_rows)
        routed = self._new(Buffer(sources.tensor.view(-1, 1), counts[:1]), x.width)
        self._each(rowwise.gather, routed, x.tensor, sources.tensor, x.width)
        work = (counts[1:], jobs.tensor)
        results, out = self.linear(self.linear(routed, layer.up, work), layer.down, work), self._new(x, x.width)
        self._each(experts.combine, out, results.tensor, x.width, slots.tensor, shares.tensor, top_k)
        return out

    def pick(self, x: Buffer) -> Buffer:
        out = self._new(self.wrap(self.batch.logits_indices[:, None], picked=True), x.width)
        self._each(rowwise.gather, out, x.tensor, self.batch.logits_indices, x.width)
        return out

    def wrap(self, buffer: Tensor, picked: bool = False) -> Buffer:
        return Buffer(buffer, self._logits_indices if picked else self._tokens)

    def call(self, function: Callable[..., object], *rows: Buffer) -> None:
        views = [_live(each) for each in rows]
        self._cut()
        self._steps.append(lambda: function(*(view() for view in views)))

    def all_reduce(self, rows: Buffer, communicator: Summing) -> None:
        if communicator.summing:
            self._program.add(
                collective.all_reduce, rows.count, _ALL, 1, rows.tensor, rows.width, *communicator.summing
            )
        else:
            super().all_reduce(rows, communicator)

    def record(self, step: Callable[[], Buffer]) -> Callable[[], Tensor]:
        result = step()
        self._cut()
        steps, timer, self._steps, self._timer, self._plans = self._steps, self._timer, [], None, {}
        head, self._head_lora, self._sorted = self._head_lora, None, {}
        batch, counts, live = self.batch, self._counts, _live(result)
        _return_freed_memory()

        def replay(_: Buffer = result) -> Tensor:  # holding the result keeps later recordings out of its memory
            logits = batch.num_logits
            # The screen's bounds know nothing of an adapter on the head.
            choice = timer if batch.greedy and logits <= screen.MOST_ROWS and not (head and head.used) else None
            screened = logits if choice and choice.start(logits) else 0
            counts[:] = batch.num_tokens, batch.num_sequences, logits, screened, logits - screened, 0
            for run in steps:
                run()
            if choice:
                choice.stop()
            return live()

        return replay

    def sample(self, logits: Tensor, rows: SamplingRows) -> SamplerOutput:
        return self._sampler(logits, rows)

    def close(self) -> None:
        self.pool.close()
        if self._packer.cache:
            self._packer.cache.close()

    def _cut(self) -> None:
        program, self._program = self._program.seal(), Program()
        if program.length:
            self._steps.append(partial(self.pool.run, program))

    def _new(self, like: Buffer, width: int, dtype: torch.dtype = torch.float32) -> Buffer:
        free = self._free[len(like.tensor), width, dtype]
        return Buffer(free.pop() if free else _lazy((len(like.tensor), width), dtype), like.count, free)

    def _each(self, kernel: Kernel, out: Buffer, *arguments: Argument) -> None:
        self._program.add(kernel, out.count, _ROWS, 1, out.tensor, *arguments)


def _live(rows: Buffer) -> Callable[[], Tensor]:
    tensor, count = rows.tensor, rows.count.numpy()
    first = lru_cache(16)(lambda live: tensor[:live])  # a step leaves torch's code cold, and a slice then takes 50 µs
    return lambda: first(count.item())


def _block_rows(row_bytes: int, tile_rows: int, cached_bytes: int) -> int:
    """Long rows overflow the cache rather than let the weights be read for too few of them."""
    return min(max(cached_bytes // row_bytes, 64), 264) // tile_rows * tile_rows


def _padded(size: int) -> int:
    return size + -size % LANES


def _integers(count: int) -> Tensor:
    return torch.zeros(count, dtype=torch.int32)


def _lazy(shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
    size = torch.Size(shape).numel() * dtype.itemsize
    return lazy_bytes(size, huge_pages=size >= 1 << 20).view(dtype).view(shape)


def _return_freed_memory() -> None:
    """Loading and compiling leave glibc holding memory that nothing will use again."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
