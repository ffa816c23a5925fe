"""What a back end on torch tensors has, whichever its kernels are."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from halimede.kernels.attention import AttentionBackend
from halimede.kernels.backend import Body, Forwarded, Kernels, ModelCode, Precision, RunBody
from halimede.kernels.batch import Batch, StepContext
from halimede.kernels.eager.cache import LayerCache, TokenMajorLayout
from halimede.kernels.layers import Attention
from halimede.kernels.linear import LinearMethod, Matrix, Product
from halimede.kernels.matrices import MatrixStore
from halimede.kernels.memory import WeightMemory
from halimede.kernels.ops import Ops, TensorParallel
from halimede.kernels.weights.lora import AdapterRoom


class EagerKernels(Kernels):
    layout: TokenMajorLayout

    def __init__(
        self,
        batch: Batch,
        precision: Precision,
        adapters: AdapterRoom | None,
        dtype: torch.dtype,
        linear_methods: Sequence[LinearMethod[Any, Tensor, Any]],
        attention_backends: Sequence[AttentionBackend[Any, Tensor, Any]],
    ) -> None:
        super().__init__(batch, precision, attention_backends)
        self.device, self.dtype = batch.token_ids.device, dtype
        self.layout = TokenMajorLayout(batch.groups, precision.cache, self.device)
        self.matrices = MatrixStore(linear_methods, WeightMemory(self.device, dtype), precision.weights, adapters)

    @abstractmethod
    def ops(
        self, context: StepContext, cache: Tensor, peers: TensorParallel | None = None, picked: bool = False
    ) -> "EagerOps": ...

    def compile(self, code: ModelCode, cache: Tensor, peers: TensorParallel | None = None) -> RunBody:
        return lambda context: self.forwarded(code(self.ops(context, cache, peers)), cache, peers)

    def forwarded(self, body: Body[Tensor], cache: Tensor, peers: TensorParallel | None) -> Forwarded:
        if (head := body.head) is None:
            return Forwarded(body.outputs, None)
        return Forwarded(body.outputs, lambda context: head(self.ops(context, cache, peers, picked=True)))


class EagerOps(Ops[Tensor]):
    """It lasts for one step."""

    kernels: EagerKernels

    def __init__(
        self, kernels: EagerKernels, context: StepContext, cache: Tensor, peers: TensorParallel | None, picked: bool
    ) -> None:
        super().__init__(kernels, cache, peers, picked)
        self.context, self.rows = context, context.picks if picked else context.tokens

    @cached_property
    def adapters(self) -> Tensor:
        """Each row's slot."""
        if self.picked:
            return self.batch.adapters.index_select(0, self.batch.logits_indices[: self.rows])
        return self.batch.adapters[: self.rows]

    def cache_of(self, layer: Attention) -> LayerCache:
        return self.kernels.layout.views(self.cache, layer)

    def cache_scales(self, layer: Attention) -> tuple[float, float]:
        """What the cache's keys and values are to be multiplied by. Only FP8 has such fixed scales."""
        if self.kernels.precision.cache != torch.float8_e4m3fn:
            return 1.0, 1.0
        return layer.key_scale, layer.key_scale if layer.latent else layer.value_scale

    def multiply(
        self, x: Tensor, matrix: Matrix, routes: object = None, rows: int | None = None, activates: bool = False
    ) -> Tensor:
        """The product and its bias. `rows` is for routes that read a row of x several times."""
        out = self.product_rows(x, rows or len(x), matrix.outputs >> (activates and matrix.gated))
        product = Product(matrix, x, out, routes, activates=activates)
        for segment in matrix.segments:
            segment.method.apply(self, segment, product)
        return product.out

    def product_rows(self, like: Tensor, count: int, width: int) -> Tensor:
        return like.new_empty(count, width)

    def call(self, function: Callable[..., object], *rows: Tensor) -> None:
        function(*rows)
