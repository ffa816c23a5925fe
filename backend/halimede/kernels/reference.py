"""The kernels in plain torch: they run on any device, and they are the oracle for the other back ends."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from halimede.kernels import torch_delta, torch_sampler
from halimede.kernels.formats import Part, Quantized, format_name, segments
from halimede.kernels.interface import Attention, Batch, DeltaRule, Experts, Linear, Matrix, Norm, Precision, Rope
from halimede.kernels.lora import Lora
from halimede.kernels.paged import PagedKernels, TorchAttention
from halimede.kernels.sampling import SamplerOutput, SamplingRows

ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


@dataclass
class TorchMatrix:
    """Quantized parts keep a byte for each code, and are widened at each use."""

    parts: list[Part]
    dense: Linear  # for all but its weight

    def widened(self, dtype: torch.dtype, rows: Tensor | slice = slice(None)) -> Tensor:
        parts = [part[rows].dequantize() if isinstance(part, Quantized) else part[rows] for part in self.parts]
        return parts[0].to(dtype) if len(parts) == 1 else torch.cat([part.to(dtype) for part in parts])


class ReferenceKernels(PagedKernels):
    def __init__(self, batch: Batch, precision: Precision) -> None:
        super().__init__(batch, precision)
        self.device = batch.token_ids.device
        self.dtype = torch.float32 if self.device.type == "cpu" else precision.weights
        self._attend = TorchAttention()

    def prepare(self, dense: Linear) -> Matrix:
        return self._adaptable(self._prepare(dense), [dense.weight])

    def _prepare(self, dense: Linear) -> TorchMatrix:
        parts: list[Part] = []
        for part in segments([dense.weight], False, self.precision.weights)[0]:
            self.formats[format_name(part)] += len(part) * (
                part.inputs if isinstance(part, Quantized) else part.shape[1]
            )
            if isinstance(part, Quantized):
                order = None if part.order is None else part.order.to(self.device)
                parts.append(replace(part.map(lambda values: self.constant(values, values.dtype)), order=order))
                self.weight_bytes += sum(values.nbytes for values in part.tensors.values())
            else:
                parts.append(self.constant(part, self.dtype))
                self.weight_bytes += part.numel() * self.dtype.itemsize
        bias = None if dense.bias is None else self.constant(dense.bias, self.dtype)
        return TorchMatrix(parts, replace(dense, weight=torch.empty(0), bias=bias))

    def prepare_experts(self, experts: Sequence[Linear]) -> Matrix:
        return [self._prepare(expert) for expert in experts]

    def embed(self, table: Matrix, ids: Tensor, first: int = 0, scale: float = 1.0) -> Tensor:
        rows, (table, lora) = ids[: self.batch.num_tokens] - first, self._terms(table)
        inside = rows.clamp(0, len(table.parts[0]) - 1)
        found = table.widened(self.dtype, inside)
        if lora:
            for slot in lora.used:
                found = self._added(found, slot, lora.b[slot, inside] @ lora.a[slot, 0])
        return torch.where((rows == inside)[:, None], found * scale, 0)

    def linear(self, x: Tensor, prepared: Matrix) -> Tensor:
        prepared, lora = self._terms(prepared)
        matrix = prepared.dense
        y = self._adapt(F.linear(x, prepared.widened(self.dtype), matrix.bias), x, lora)
        if matrix.activation == "swiglu_oai":
            gates, values = y.clamp(max=matrix.limit).chunk(2, dim=1)
            return gates * torch.sigmoid(1.702 * gates) * (values.clamp(min=-matrix.limit) + 1) * matrix.scale
        activate = ACTIVATIONS[matrix.activation]
        y = activate(y[:, : y.shape[1] // 2]) * y[:, y.shape[1] // 2 :] if matrix.gated else activate(y)
        return y if matrix.scale == 1 else y * matrix.scale

    def linear_heads(self, x: Tensor, matrices: Matrix, heads: int) -> Tensor:
        matrices, lora = self._terms(matrices)
        return self._adapt(torch.cat(list(map(self.linear, x.chunk(heads, dim=1), matrices)), dim=1), x, lora)

    def _adapt(self, y: Tensor, x: Tensor, lora: Lora | None) -> Tensor:
        if lora is None:
            return y
        inputs = x.split(lora.shift, dim=1) if lora.shift else [x] * len(lora.parts)
        for slot in lora.used:
            parts = zip(inputs, lora.a[slot], lora.b[slot].tensor_split(lora.bounds[1:-1]), strict=True)
            y = self._added(y, slot, torch.cat([own @ a.T @ b.T for own, a, b in parts], dim=1))
        return y

    def _added(self, y: Tensor, slot: int, term: Tensor) -> Tensor:
        return torch.where((self.adapters_of(y) == slot)[:, None], y + term, y)

    def concat(self, x: Tensor, y: Tensor, heads: int = 1) -> Tensor:
        return torch.cat([part for pair in zip(x.chunk(heads, 1), y.chunk(heads, 1), strict=True) for part in pair], 1)

    def gate(self, x: Tensor, logits: Tensor) -> Tensor:
        return x * logits.sigmoid()

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def add_norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        total = x if residual is None else x + residual
        return _normalize(total, norm), total

    def rotary(self, rope: Rope) -> Tensor:
        positions = self.batch.rope_positions[:, : self.batch.num_tokens]
        return rope.table.gather(0, positions[rope.axes].T.long())

    def attention(self, qkv: Tensor, layer: Attention, angles: Tensor | None) -> Tensor:
        heads = qkv.unflatten(1, (-1, layer.head_dim))
        q, (k, *v) = heads[:, : layer.heads], heads[:, layer.heads :].split(layer.kv_heads, dim=1)
        q, k = _rotate(_normalize(q, layer.q_norm), angles), _rotate(_normalize(k, layer.k_norm), angles)
        if layer.gains is not None:
            q = (q * layer.gains[self.batch.positions[: len(q)], None, None]).to(q.dtype)
        self._store(torch.stack([k, *v], dim=1), layer)
        return self._attend(q, layer, self.batch, *self.cache_views(layer)).flatten(1)

    def _store(self, kv: Tensor, layer: Attention) -> None:
        values, scales = self.cache_views(layer)
        slots = self.batch.slots_of(layer)[: len(kv)]
        block, offset = slots // self.batch.block_size, slots % self.batch.block_size
        if scales is not None:
            scale = (kv.float().abs().amax(dim=-1, keepdim=True) / 127).clamp(min=1e-30)
            scales[block, :, offset], kv = scale, (kv / scale).round()
        values[block, :, offset] = kv.to(values.dtype)

    def delta_rule(self, x: Tensor, layer: DeltaRule) -> Tensor:
        return torch_delta.delta_rule(x, layer, self.batch, self.cache.view(torch.float32))

    def experts(self, x: Tensor, router_logits: Tensor, experts: Experts) -> Tensor:
        shares, chosen = _route(router_logits.float(), experts)
        order = chosen.flatten().argsort(stable=True)
        counts = (chosen.view(-1, 1) == torch.arange(len(experts.up), device=x.device)).sum(dim=0).tolist()
        parts = zip(x[order // experts.top_k].split(counts), experts.up, experts.down, strict=True)
        y = x.new_empty(len(order), x.shape[1])
        y[order] = torch.cat([self.linear(self.linear(rows, up), down) for rows, up, down in parts if len(rows)])
        return (y.unflatten(0, shares.shape) * shares[..., None]).sum(dim=1).to(x.dtype)

    def pick(self, x: Tensor) -> Tensor:
        rows = self.batch.logits_indices[: self.batch.num_logits]
        self._picked = self.batch.adapters[rows] if self.loras else None
        return x[rows]

    def wrap(self, buffer: Tensor, picked: bool = False) -> Tensor:
        return buffer[: self.batch.num_logits if picked else self.batch.num_tokens]

    def call(self, function: Callable[..., object], *rows: Tensor) -> None:
        function(*rows)

    def record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        def replay() -> Tensor:
            self._attend.new_step()
            self._picked = None
            return step()

        return replay

    def sample(self, logits: Tensor, rows: SamplingRows) -> SamplerOutput:
        return torch_sampler.sample(logits, rows)


def _route(logits: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
    scores = logits.sigmoid() if experts.sigmoid else logits.softmax(dim=-1)
    ranks = scores if experts.bias is None else scores + experts.bias
    if experts.groups > 1:
        grouped = ranks.unflatten(1, (experts.groups, -1))
        best = grouped.topk(1 + experts.sigmoid).values.sum(dim=-1).topk(experts.top_groups).indices
        allowed = (best[..., None] == torch.arange(experts.groups, device=logits.device)).any(dim=1)
        ranks = torch.where(allowed[..., None], grouped, -torch.inf).flatten(1)
    shares = scores.gather(1, chosen := ranks.topk(experts.top_k).indices)
    return shares / (shares.sum(dim=-1, keepdim=True) + 1e-20) if experts.normalize else shares, chosen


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
