"""Modules that stand in for a transformers model's linear layers and experts, and run on our kernels."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from halimede.kernels.backend import Body, Kernels
from halimede.kernels.batch import StepContext
from halimede.kernels.layers import Linear
from halimede.kernels.moe import Experts
from halimede.kernels.ops import Ops
from halimede.kernels.weights.formats import LazyWeight, as_floats


class Calls:
    """Makes operations of one device's kernels callable on tensors."""

    def __init__(self, kernels: Kernels) -> None:
        self.kernels, self._buffers = kernels, dict[tuple[int, int], Tensor]()

    def function(self, operation: Callable[..., Any], *widths: int) -> Callable[..., Tensor]:
        """`operation` takes the `Ops`, and rows of each width."""
        most, results = self.kernels.batch.max_tokens, list[Tensor]()
        for key in enumerate(widths):
            if key not in self._buffers:
                self._buffers[key] = self.kernels.buffer(most, key[1])
        buffers = [self._buffers[key] for key in enumerate(widths)]

        def code(ops: Ops[Any]) -> Body[Any]:
            """The result is copied out at once, so that all the layers can share their memory."""
            ops.call(lambda rows: results.append(rows.clone()), operation(ops, *map(ops.wrap, buffers)))
            return Body()

        run = self.kernels.compile(code, torch.empty(0))

        def call(*inputs: Tensor) -> Tensor:
            results.clear()
            for start in range(0, len(inputs[0]), most):
                count = min(len(inputs[0]) - start, most)
                for buffer, rows in zip(buffers, inputs, strict=True):
                    buffer[:count] = rows[start : start + count]
                run(StepContext(count, 0))
            return results[0] if len(results) == 1 else torch.cat(results)

        return call


class KernelLinear(nn.Module):
    def __init__(self, calls: Calls, layer: Linear) -> None:
        super().__init__()
        assert isinstance(layer.weight, LazyWeight)
        self.out_features, self.in_features = layer.weight.shape
        self._source, self._kernels = layer.weight, calls.kernels
        self.bias = None if layer.bias is None else calls.kernels.constant(layer.bias, calls.kernels.dtype)
        matrix = calls.kernels.matrices.load(layer)
        self._multiply = calls.function(lambda ops, x: ops.linear(x, matrix), self.in_features)

    @cached_property
    def weight(self) -> Tensor:
        """For code that reads it and does not call the layer."""
        parts = [as_floats(part) for part in self._source.load()]
        return torch.cat(parts).to(self._kernels.device, self._kernels.dtype)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.in_features)
        found = self._multiply(rows) if len(rows) else rows.new_empty(0, self.out_features)
        return found.view(*x.shape[:-1], self.out_features).to(x.dtype)


class PackedExperts(nn.Module):
    """The model's router has chosen already. Logits whose softmax gives its shares make ours choose the same."""

    def __init__(self, calls: Calls, ups: Sequence[Linear], downs: Sequence[Linear]) -> None:
        super().__init__()
        self._calls, self.num_experts = calls, len(ups)
        self._matrices = calls.kernels.matrices.load_experts(ups), calls.kernels.matrices.load_experts(downs)
        self._by_top_k: dict[int, Callable[..., Tensor]] = {}

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, shares, top_k = hidden_states, top_k_weights.float(), top_k_index.shape[1]
        if top_k not in self._by_top_k:
            layer = Experts(*self._matrices, top_k, normalize=True)
            self._by_top_k[top_k] = self._calls.function(
                lambda ops, rows, logits: ops.experts(rows, logits, layer), x.shape[1], self.num_experts
            )
        relative = (shares / shares.amax(dim=1, keepdim=True).clamp(min=1e-30)).clamp(min=1e-30)
        logits = shares.new_full((len(x), self.num_experts), -1e4).scatter_(1, top_k_index, relative.log())
        return (self._by_top_k[top_k](x, logits) * shares.sum(dim=1, keepdim=True)).to(x.dtype)


class LoopedExperts(nn.Module):
    """For an activation that our kernels lack. It runs one expert at a time."""

    def __init__(
        self, calls: Calls, ups: Sequence[Linear], downs: Sequence[Linear], activate: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__()
        self.num_experts, self._activate = len(ups), activate
        self._layers = [
            (KernelLinear(calls, up), KernelLinear(calls, down)) for up, down in zip(ups, downs, strict=True)
        ]

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        out = torch.zeros_like(hidden_states)
        for expert in top_k_index.unique().tolist():
            (up, down), (rows, places) = self._layers[expert], torch.where(top_k_index == expert)
            results = down(self._activate(up(hidden_states[rows]))) * top_k_weights[rows, places, None]
            out.index_add_(0, rows, results.to(out.dtype))
        return out
