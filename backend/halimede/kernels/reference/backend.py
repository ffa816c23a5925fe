"""The operations in plain torch."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from halimede.kernels.backend import Precision
from halimede.kernels.batch import Batch, StepContext
from halimede.kernels.eager.attention import TorchAttention
from halimede.kernels.eager.backend import EagerKernels, EagerOps
from halimede.kernels.eager.sampler import TorchSampler
from halimede.kernels.layers import Attention, Compressor, DeltaRule, GroupNorm, Norm, Rope, StreamGates
from halimede.kernels.linear import Matrix
from halimede.kernels.moe import Experts, MoeMethod
from halimede.kernels.ops import TensorParallel
from halimede.kernels.reference.delta import delta_rule
from halimede.kernels.reference.linear import Counts, WidenedLinear
from halimede.kernels.reference.sparse import attend_slots, compress, select_slots
from halimede.kernels.weights.lora import AdapterRoom

_ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
}


class ReferenceKernels(EagerKernels):
    def __init__(self, batch: Batch, precision: Precision, adapters: AdapterRoom | None = None) -> None:
        dtype = torch.float32 if batch.token_ids.device.type == "cpu" else precision.weights
        super().__init__(batch, precision, adapters, dtype, [WidenedLinear()], [TorchAttention()])
        self.moe, self.sampler = ReferenceMoe(), TorchSampler()

    def ops(
        self, context: StepContext, cache: Tensor, peers: TensorParallel | None = None, picked: bool = False
    ) -> EagerOps:
        return ReferenceOps(self, context, cache, peers, picked)


class ReferenceOps(EagerOps):
    def embed(self, table: Matrix, ids: Tensor, first: int = 0, scale: float = 1.0) -> Tensor:
        (segment,) = table.segments
        found = segment.method.embed(self, segment.weights, ids, first, scale)
        if lora := self.lora_of(table):
            rows = ids[: self.rows] - first
            inside = rows.clamp(0, table.outputs - 1)
            for slot in lora.used:
                term = lora.b[slot, inside] @ lora.a[slot, 0] * scale
                found = self._added(found, slot, term * (rows == inside)[:, None])
        return found

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return activate(self._adapt(self.multiply(x, matrix), x, matrix), matrix)

    def linear_heads(self, x: Tensor, matrices: Matrix, heads: int) -> Tensor:
        by_head = self.multiply(torch.cat(x.chunk(heads, dim=1)), matrices, [len(x)] * heads)
        return self._adapt(torch.cat(by_head.chunk(heads), dim=1), x, matrices)

    def _adapt(self, y: Tensor, x: Tensor, matrix: Matrix) -> Tensor:
        if (lora := self.lora_of(matrix)) is None:
            return y
        inputs = x.split(lora.shift, dim=1) if lora.shift else [x] * len(lora.parts)
        for slot in lora.used:
            parts = zip(inputs, lora.a[slot], lora.b[slot].tensor_split(lora.bounds[1:-1]), strict=True)
            term = torch.cat([own @ a.T @ b.T for own, a, b in parts], dim=1)
            y = self._added(y, slot, (term + y * (lora.gains[slot] - 1) + lora.offsets[slot]).to(y.dtype))
        return y

    def _added(self, y: Tensor, slot: int, term: Tensor) -> Tensor:
        return torch.where((self.adapters == slot)[:, None], y + term, y)

    def concat(self, x: Tensor, y: Tensor, heads: int = 1) -> Tensor:
        return torch.cat([part for pair in zip(x.chunk(heads, 1), y.chunk(heads, 1), strict=True) for part in pair], 1)

    def gate(self, x: Tensor, logits: Tensor) -> Tensor:
        return x * logits.sigmoid()

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return (cap * torch.tanh(x.float() / cap)).to(x.dtype)

    def largest(self, x: Tensor) -> Tensor:
        return x.max(dim=1, keepdim=True).values

    def mean_squares(self, x: Tensor, layer: GroupNorm) -> Tensor:
        own = x.float().unflatten(1, (layer.groups, -1)).square().sum(dim=2) / layer.size
        return F.pad(own, (layer.first, max(layer.shared - layer.first - layer.groups, 0)))

    def divide_by_roots(self, x: Tensor, squares: Tensor, layer: GroupNorm) -> Tensor:
        roots = (squares[:, layer.first : layer.first + layer.groups, None] + layer.norm.eps).sqrt()
        return ((x.unflatten(1, (layer.groups, -1)) / roots).flatten(1) * layer.norm.weight).to(x.dtype)

    def add_norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        total = x if residual is None else x + residual
        return _normalize(total, norm), total

    def rotary(self, rope: Rope) -> Tensor:
        positions = self.batch.rope_positions[:, : self.rows]
        return rope.table.gather(0, positions[rope.axes].T.long())

    def store_kv(self, qkv: Tensor, layer: Attention, angles: Tensor | None) -> Tensor:
        heads = qkv.unflatten(1, (-1, layer.head_dim))
        q, (k, *v) = heads[:, : layer.heads], heads[:, layer.heads :].split(layer.kv_heads, dim=1)
        q, k = _rotate(_normalize(q, layer.q_norm), angles), _rotate(_normalize(k, layer.k_norm), angles)
        if layer.gains is not None:
            q = (q * layer.gains[self.batch.positions[: len(q)], None, None]).to(q.dtype)
        kv, (values, scales) = torch.stack([k, *v], dim=1), self.cache_of(layer)
        slots = self.batch.slots_of(layer)[: len(kv)]
        if layer.stride > 1:
            ending = (self.batch.positions[: len(kv)] + 1) % layer.stride == 0
            kv, slots = kv[ending], slots[ending] - layer.lane
        block, offset = slots // self.batch.block_size, slots % self.batch.block_size
        if scales is not None:
            scale = (kv.float().abs().amax(dim=-1, keepdim=True) / 127).clamp(min=1e-30)
            scales[block, :, offset], kv = scale, (kv / scale).round()
        elif values.dtype == torch.float8_e4m3fn:
            scaled = [part / scale for part, scale in zip(kv.float().unbind(1), self.cache_scales(layer), strict=False)]
            kv = torch.stack(scaled, dim=1).clamp(-448, 448)
        values[block, :, offset] = kv.to(values.dtype)
        return q

    def select_tokens(self, queries: Tensor, weights: Tensor | None, indexer: Attention) -> None:
        self.selection = select_slots(self, queries, weights, indexer)

    def attend(self, queries: Tensor, layer: Attention) -> Tensor:
        if not layer.listed:
            return super().attend(queries, layer)
        return attend_slots(self, queries, layer, self.selection if layer.top_k or layer.distant else None)

    def compress(self, x: Tensor, layer: Compressor) -> Tensor:
        return compress(self, layer).to(x.dtype)

    def rotate_pairs(self, x: Tensor, angles: Tensor, heads: int, backwards: bool = False) -> Tensor:
        turns, out = torch.complex(*angles[:, None].chunk(2, dim=-1)), x.unflatten(1, (heads, -1)).clone()
        pairs = torch.view_as_complex(out[..., -angles.shape[1] :].float().unflatten(2, (-1, 2)).contiguous())
        out[..., -angles.shape[1] :] = torch.view_as_real(pairs * (turns.conj() if backwards else turns)).flatten(2)
        return out.flatten(1)

    def stream_shares(self, logits: Tensor, layer: StreamGates) -> Tensor:
        count, logits = layer.streams, logits.float() * layer.scales + layer.biases
        reading = logits[:, :count].sigmoid() + layer.eps
        if logits.shape[1] == count:
            return reading
        square = logits[:, 2 * count :].unflatten(1, (count, count)).softmax(dim=2) + layer.eps
        for axis in [1] + [2, 1] * (layer.iterations - 1):
            square = square / (square.sum(dim=axis, keepdim=True) + layer.eps)
        return torch.cat([reading, 2 * logits[:, count : 2 * count].sigmoid(), square.flatten(1)], dim=1)

    def mix_streams(self, x: Tensor, shares: Tensor, first: int, inputs: int, outputs: int) -> Tensor:
        own = shares[:, first : first + inputs * outputs].unflatten(1, (inputs, outputs))
        return (own.mT @ x.float().unflatten(1, (inputs, -1))).flatten(1).to(x.dtype)

    def delta_rule(self, x: Tensor, layer: DeltaRule) -> Tensor:
        return delta_rule(x, layer, self.batch, self.context.sequences, self.cache.view(torch.float32))

    def pick(self, x: Tensor) -> Tensor:
        return x[self.batch.logits_indices[: self.rows]]

    def wrap(self, buffer: Tensor) -> Tensor:
        return buffer[: self.rows]


class ReferenceMoe(MoeMethod[EagerOps, Tensor, tuple[Tensor, Counts]]):
    """Its routes are the pairs in their sorted order, and each expert's number of them."""

    def route(self, ops: EagerOps, logits: Tensor, layer: Experts) -> tuple[Tensor, Tensor]:
        scores = logits.float().sigmoid() if layer.sigmoid else logits.float().softmax(dim=-1)
        if layer.root_softplus:
            scores = F.softplus(logits.float()).sqrt()
        ranks = scores if layer.bias is None else scores + layer.bias
        if layer.groups > 1:
            grouped = ranks.unflatten(1, (layer.groups, -1))
            best = grouped.topk(1 + layer.sigmoid).values.sum(dim=-1).topk(layer.top_groups).indices
            allowed = (best[..., None] == torch.arange(layer.groups, device=logits.device)).any(dim=1)
            ranks = torch.where(allowed[..., None], grouped, -torch.inf).flatten(1)
        chosen = ranks.topk(layer.top_k).indices
        if layer.by_token is not None:
            chosen = layer.by_token[ops.batch.token_ids[: len(logits)]].long()
        shares = scores.gather(1, chosen)
        if layer.normalize:
            shares = shares / (shares.sum(dim=-1, keepdim=True) + 1e-20)
        return chosen, shares if layer.gains is None else shares * layer.gains[chosen]

    def dispatch(
        self, ops: EagerOps, x: Tensor, chosen: Tensor, shares: Tensor, layer: Experts
    ) -> tuple[Tensor, tuple[Tensor, Counts]]:
        own = (chosen.flatten() - layer.first) % layer.count  # other ranks' experts come last
        counts = (own[:, None] == torch.arange(layer.held, device=x.device)).sum(dim=0).tolist()
        order = own.argsort(stable=True)[: sum(counts)]
        return x[order // layer.top_k], (order, counts)

    def compute(self, ops: EagerOps, rows: Tensor, routes: tuple[Tensor, Counts], layer: Experts) -> Tensor:
        _, counts = routes
        inner = activate(ops.multiply(rows, layer.up, counts), layer.up)
        return activate(ops.multiply(inner, layer.down, counts), layer.down)

    def combine(self, ops: EagerOps, results: Tensor, shares: Tensor, routes: tuple[Tensor, Counts]) -> Tensor:
        order, _ = routes
        by_token = results.new_zeros(shares.numel(), results.shape[1]).index_copy_(0, order, results)
        by_token = by_token.unflatten(0, shares.shape)
        return (by_token * shares[..., None]).sum(dim=1).to(results.dtype)


def activate(y: Tensor, matrix: Matrix) -> Tensor:
    if matrix.activation == "swiglu_oai":
        gates, values = y.clamp(max=matrix.limit).chunk(2, dim=1)
        return gates * torch.sigmoid(1.702 * gates) * (values.clamp(min=-matrix.limit) + 1) * matrix.scale
    if matrix.activation == "swiglu_clamped":
        gates, values = y.clamp(max=matrix.limit).chunk(2, dim=1)
        return F.silu(gates) * values.clamp(min=-matrix.limit) * matrix.scale
    function = _ACTIVATIONS[matrix.activation]
    y = function(y[:, : y.shape[1] // 2]) * y[:, y.shape[1] // 2 :] if matrix.gated else function(y)
    return y if matrix.scale == 1 else y * matrix.scale


def _normalize(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    if norm.bias is None:
        return F.rms_norm(x.float(), x.shape[-1:], norm.weight, norm.eps).to(x.dtype)
    return F.layer_norm(x.float(), x.shape[-1:], norm.weight, norm.bias, norm.eps).to(x.dtype)


def _rotate(x: Tensor, angles: Tensor | None) -> Tensor:
    if angles is None:
        return x
    cos, sin = angles[:, None].chunk(2, dim=-1)
    low, high = x[..., : angles.shape[1]].chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, x[..., angles.shape[1] :]], dim=-1).to(x.dtype)
