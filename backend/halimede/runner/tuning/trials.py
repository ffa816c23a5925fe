"""Random inputs for a case, and what the oracle makes of them in float32."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halimede.kernels.backend import Precision
from halimede.kernels.batch import StepContext
from halimede.kernels.eager.attention import TorchAttention
from halimede.kernels.gpu.backend import GpuKernels
from halimede.kernels.gpu.card import CardProperties
from halimede.kernels.gpu.choice import AttentionCase, DeltaCase, KernelCase, KernelChoice, ProductCase, Size
from halimede.kernels.gpu.linear.tiled import ExpertRoutes
from halimede.kernels.gpu.ops import Fp8Copy, GpuOps
from halimede.kernels.layers import BIAS_MARGIN, Attention, DeltaRule, Linear, Norm
from halimede.kernels.reference.backend import activate
from halimede.kernels.reference.delta import delta_rule
from halimede.kernels.weights.formats import LazyWeight, Part, Quantized
from halimede.kernels.weights.samples import random_codes, random_quantized
from halimede.protocol.cache import CacheGroup
from halimede.protocol.step import Chunk
from halimede.runner.selftest.harness import tolerance
from halimede.runner.step.batch import BatchLimits, StagedWriter

_SHARED_TOKENS = 253  # every size runs these, so that their bits can be compared. It fills no tile evenly
_DISTINCT_ROWS = 509  # of weights, which then repeat. It is prime, so a wrong place seldom has the right value
_CONTEXT = 2048
_FP8_SUMS = 2**-6  # Hopper's tensor cores keep only 14 bits of a running sum of FP8 products


class TrialRoom(NamedTuple):
    rows: int = 0  # if there may be more than the case's largest size has
    cache_bytes: int = 256 << 20


class Trial(ABC):
    def __init__(
        self,
        case: KernelCase,
        device: torch.device,
        card: CardProperties,
        room: TrialRoom,
        groups: tuple[CacheGroup, ...],
        cache: str,
    ) -> None:
        self._case, self.device, self.dtype = case, device, getattr(torch, case.dtype)
        self.shared = 37 if card.interpreted else _SHARED_TOKENS
        self.most = max(room.rows, *(size.rows for size in case.sizes))
        self.writer = StagedWriter(BatchLimits(self.most, 256, groups, 1), device)
        self.kernels = GpuKernels(
            self.writer.batch, Precision(self.dtype, getattr(torch, cache), case.invariant), card=card
        )
        self.allowed = 2 * tolerance(
            torch.float16 if self.dtype == torch.float32 and not card.interpreted else self.dtype
        )
        torch.manual_seed(0)

    def use(self, size: Size, name: str) -> None:
        """From now on that candidate runs whatever the rows, and none takes its place."""
        selector = self.kernels.selector
        (candidate,) = (each for each in selector.candidates(self._case, size) if each.name == name)
        self.kernels.selector = selector.choosing(KernelChoice(), only=candidate)

    def check(self, size: Size, rows: int) -> tuple[float, str]:
        """The worst row's error as a share of what is allowed, and a digest of the results that all sizes have."""
        found, wanted = self.results(size, rows)
        error = ((found.float() - wanted).norm(dim=1) / wanted.norm(dim=1).clamp(min=1e-6)).max()
        bits = hashlib.sha256(found[: self.shared].contiguous().view(torch.uint8).cpu().numpy().tobytes())
        return float(error) / self.allowed, bits.hexdigest()[:16]

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device)

    @abstractmethod
    def results(self, size: Size, rows: int) -> tuple[Tensor, Tensor]:
        """The candidate's and the oracle's, with the shared tokens first. It is given at most `rows` at a time."""

    @abstractmethod
    def workload(self, size: Size, rows: int) -> Callable[[], object]:
        """What to time."""


class ProductTrial(Trial):
    def __init__(self, case: ProductCase, device: torch.device, card: CardProperties, room: TrialRoom) -> None:
        super().__init__(case, device, card, room, (CacheGroup.full(16, 16),), case.dtype)
        self.case, count, self._fan = case, max(case.experts, 1), max(case.top_k, 1)
        distinct: Part = (self.random(_DISTINCT_ROWS, case.inputs) / case.inputs**0.5).to(self.dtype)
        if case.format:
            distinct = random_codes(case.format, case.block, _DISTINCT_ROWS, case.inputs, case.depth).map(
                lambda x: x.to(device)
            )
            self.allowed = max(self.allowed, _FP8_SUMS * (case.operation == "fp8" and card.capability >= 89))
        self._weights = distinct.dequantize().float() if isinstance(distinct, Quantized) else distinct.float()
        self._lines = torch.arange(count * case.outputs, device=device).view(count, -1) % _DISTINCT_ROWS
        self._bias = self.random(count, case.outputs).to(self.dtype) * case.biased

        def expert(lines: Tensor, bias: Tensor) -> Linear:
            weight = LazyWeight("", (case.outputs, case.inputs), lambda: [distinct[lines]])
            return Linear(weight, bias if case.biased else None, case.activation, case.gated, limit=1.5)

        self.matrix = self.kernels.matrices.load_experts(list(map(expert, self._lines, self._bias)))
        self._chosen = self.random(self.most, count).topk(self._fan).indices.int()
        self._x_rows = 1 if case.shared_input else self._fan  # for a token
        self._x = torch.empty(0)

    def results(self, size: Size, rows: int) -> tuple[Tensor, Tensor]:
        tokens = max(rows - 3, self.shared)
        self._fill(tokens)
        found = torch.cat([self._product(start, min(start + rows, tokens))() for start in range(0, tokens, rows)])
        places = torch.arange(len(found), device=self.device)
        places = places[(places < self.shared * self._fan) | (places % 13 == 0) | (places >= len(found) - 3)]
        experts = self._chosen.flatten()[places].long()
        sums = self._x[places // (self._fan // self._x_rows)].float() @ self._weights.T
        wanted = activate(sums.gather(1, self._lines[experts]) + self._bias[experts], self.matrix)
        return found[places] + found.sum(dtype=torch.float32).mul(0).to(found.dtype), wanted  # a NaN anywhere counts

    def workload(self, size: Size, rows: int) -> Callable[[], object]:
        self._fill(rows)
        return self._product(0, rows)

    def _fill(self, tokens: int) -> None:
        """With numbers that quantizing to FP8 does not change. Earlier rows stay as they are."""
        if (more := tokens * self._x_rows - len(self._x)) <= 0:
            return
        if not len(self._x):
            torch.manual_seed(1)
            self._x, more = self._exact_rows(self.shared * self._x_rows), more - self.shared * self._x_rows
        self._x = torch.cat([self._x, self._exact_rows(max(more, 0))])

    def _exact_rows(self, count: int) -> Tensor:
        codes = (self.random(count, self.case.inputs) * 128).clamp(-448, 448).to(torch.float8_e4m3fn).float()
        codes[:, ::128] = 448 * codes[:, ::128].sign().add(0.5).sign()
        powers = torch.randint(-8, -6, (count, -(-self.case.inputs // 128)), device=self.device).exp2()
        if self.case.block == self.case.depth:  # the whole row has one scale
            powers = powers[:, :1].expand_as(powers)
        return (codes * powers.repeat_interleave(128, 1)[:, : self.case.inputs]).to(self.dtype)

    def _product(self, start: int, stop: int) -> Callable[[], Tensor]:
        case, routes, x = self.case, None, self._x[start * self._x_rows : stop * self._x_rows].clone()
        if case.experts:
            chosen = self._chosen[start:stop].clone()
            mine = chosen == torch.arange(case.experts, device=self.device)[:, None, None]
            pairs = torch.arange(len(chosen), device=self.device) * case.top_k + mine.int().argmax(dim=2)
            members = pairs.gather(1, (~mine.any(dim=2)).int().argsort(dim=1, stable=True)).int()
            routes = ExpertRoutes(chosen, members, mine.sum(dim=(1, 2)).int())
        ops = self.kernels.ops(StepContext(stop - start, 1), x)
        copy = Fp8Copy(x, ops.as_fp8(x, case.block), True) if case.prequantized and self._reads_fp8() else None

        def run() -> Tensor:
            ops.fp8_copy = copy
            return ops.multiply(x, self.matrix, routes, (stop - start) * self._fan, activates=True)

        return run

    def _reads_fp8(self) -> bool:
        return self.kernels.selector.chosen(self.case, self.case.sizes[0]).name.startswith("fp8")


class AttentionTrial(Trial):
    """All sizes are checked on the last tokens of one sequence."""

    def __init__(self, case: AttentionCase, device: torch.device, card: CardProperties, room: TrialRoom) -> None:
        group = CacheGroup.full(case.block_size, case.longest)
        super().__init__(case, device, card, room, (group,), case.cache)
        layer = Attention(case.heads, case.kv_heads, case.head_dim, case.head_dim**-0.5, case.window or None)
        sinks = self.random(case.heads) + 2 if case.sinks else None
        layer = replace(layer, latent=case.latent, sinks=sinks, chunked=case.chunked)
        layer.ahead = self.kernels.integers() if case.ahead else None
        layer.distance_bias = self.random(case.heads, 2 * case.reach) if case.reach else None
        self._layer = self.kernels.add_attention(layer)
        longest = min(case.longest, case.reach - BIAS_MARGIN) if case.reach else case.longest
        self._end = min(longest, 600 if card.interpreted else self.most + 300)
        self.shared, self._pages = min(7 if card.interpreted else self.shared, self._end), group.covering(self._end)
        blocks = max(self._pages, 0 if card.interpreted else room.cache_bytes // self.kernels.layout.block_bytes)
        self._cache, self._blocks = self.kernels.layout.allocate(blocks), torch.randperm(blocks).tolist()
        values, scales = self.kernels.layout.views(self._cache, self._layer)
        values.copy_(
            self.random(*values.shape) if scales is None else (self.random(*values.shape) * 40).clamp(-127, 127)
        )
        if scales is not None:
            scales.uniform_(1 / 60, 1 / 30)
        self._queries = self.random(self._end, case.heads, case.head_dim).to(self.dtype)

    def results(self, size: Size, rows: int) -> tuple[Tensor, Tensor]:
        first = self._end - min(max(rows - 3, self.shared), self._end)
        starts = range(first, self._end, rows)
        found = torch.cat([self._attend(size, start, min(start + rows, self._end)) for start in starts])
        wanted, early = [], min(first + 29, self._end - self.shared)
        for start, stop in [(self._end - self.shared, self._end), (first, early)]:
            for at in range(start, stop, 64):
                ops, oracle = self._ops([(at, min(at + 64, stop))]), TorchAttention()
                queries = self._queries[at : min(at + 64, stop)].float()
                wanted.append(oracle.run(ops, queries, self._layer, oracle.plan(ops, self._layer)))
        kept = torch.cat([found[-self.shared :], found[: early - first]])
        return kept + found.sum(dtype=torch.float32).mul(0).to(found.dtype), torch.cat(wanted)

    def workload(self, size: Size, rows: int) -> Callable[[], object]:
        """One prompt, or sequences that each have blocks of their own as far as there are any."""
        end = min(max(rows * size.prompt, _CONTEXT), self._end)
        rows = min(rows, end)
        ops = self._ops([(end - rows, end)] if size.prompt else [(end - 1, end)] * rows, apart=True)
        queries = self._queries[:rows]
        return lambda: ops.attend(queries, self._layer)

    def _attend(self, size: Size, start: int, stop: int) -> Tensor:
        cuts = {start, start + 1, (2 * start + stop) // 3, stop} if size.prompt else range(start, stop + 1)
        return self._ops(list(pairwise(sorted(cuts)))).attend(self._queries[start:stop].clone(), self._layer)

    def _ops(self, spans: list[tuple[int, int]], apart: bool = False) -> GpuOps:
        blocks, chunks = self._blocks * 2, []
        for index, (start, stop) in enumerate(spans):
            first = index * apart * self._pages % len(self._blocks)
            chunks.append(Chunk(index, [0] * (stop - start), start, blocks[first : first + self._pages]))
        return self.kernels.ops(self.writer.write_chunks(chunks), self._cache)


class DeltaTrial(Trial):
    def __init__(self, case: DeltaCase, device: torch.device, card: CardProperties, room: TrialRoom) -> None:
        shape, longest = case.shape, max(size.rows for size in case.sizes) + 1
        self._state = CacheGroup(case.span, -(-longest // case.span), reach=1, recurrent=True)
        super().__init__(case, device, card, room, (CacheGroup.full(2 * longest, longest), self._state), case.dtype)
        conv, heads = self.random(shape.key_heads, shape.taps, shape.channels) / 2, shape.value_heads
        norm, places = Norm(1 + self.random(shape.value_dim) / 4, 1e-6), self.kernels.layout.place_state(shape)
        self._layer = DeltaRule(shape, conv, self.random(heads).abs() / 4, self.random(heads), norm, places)
        self._x = self.random(longest, shape.key_heads * shape.channels + heads * (shape.value_dim + 2)).to(self.dtype)
        if case.mamba:
            skips, conv_bias = self.random(heads), self.random(shape.key_heads, shape.channels)
            self._layer = replace(self._layer, norm=None, skips=skips, conv_bias=conv_bias)
            self._x[:, -heads:] = self._x[:, -2 * heads : -heads]
        self.shared = 1  # under `batch_invariant` there is one candidate
        self.allowed *= 2  # chunks multiply in TF32

    def results(self, size: Size, rows: int) -> tuple[Tensor, Tensor]:
        """A second step reads the state that the first one left."""
        sequences, count = (1, max(rows - 3, 1)) if size.prompt else (rows, 1)
        ours, theirs, found, wanted = self._cache(sequences, count + 1), self._cache(sequences, count + 1), [], []
        for start, new in (0, count), (count, 1):
            ops, x = self._ops(ours, sequences, start, new), self._x[start : start + sequences * new].clone()
            found.append(ops.delta_rule(x, self._layer))
            wanted.append(delta_rule(x.float(), self._layer, ops.batch, sequences, theirs.view(torch.float32)))
        return torch.cat(found), torch.cat(wanted)

    def workload(self, size: Size, rows: int) -> Callable[[], object]:
        sequences, count = (1, rows) if size.prompt else (rows, 1)
        ops = self._ops(self._cache(sequences, count), sequences, 0, count)
        return lambda: ops.delta_rule(self._x[:rows], self._layer)

    def _cache(self, sequences: int, length: int) -> Tensor:
        return self.kernels.layout.allocate(sequences * self._state.covering(length))

    def _ops(self, cache: Tensor, sequences: int, start: int, count: int) -> GpuOps:
        own, spare = len(cache) // sequences, [0] * self._state.pages
        tables = [[0, *range(index * own, (index + 1) * own), *spare][: 1 + len(spare)] for index in range(sequences)]
        chunks = [Chunk(index, [0] * count, start, table) for index, table in enumerate(tables)]
        return self.kernels.ops(self.writer.write_chunks(chunks), cache)


def make_trial(case: KernelCase, device: torch.device, card: CardProperties, room: TrialRoom | None = None) -> Trial:
    room = room or TrialRoom()
    if isinstance(case, ProductCase):
        return ProductTrial(case, device, card, room)
    if isinstance(case, AttentionCase):
        return AttentionTrial(case, device, card, room)
    assert isinstance(case, DeltaCase)
    return DeltaTrial(case, device, card, room)


def product_case(
    form: str | None, dtype: str, outputs: int, inputs: int, invariant: bool = False, **options: Any
) -> ProductCase:
    """For one of the sample forms, or for floats."""
    if form is None:
        return ProductCase("unquantized", dtype, invariant, outputs, inputs, **options)
    part, method = random_quantized(form, 1, inputs, torch.Generator()), "fp8" if form == "fp8" else "packed"
    options.setdefault("block", part.block)
    return ProductCase(method, dtype, invariant, outputs, inputs, part.format, part.depth, **options)
