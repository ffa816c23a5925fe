"""The back end for accelerators: which methods it has, and what their kernels share."""

import os
from typing import Any

import torch
from torch import Tensor

from halimede.kernels.attention import AttentionBackend
from halimede.kernels.backend import Precision
from halimede.kernels.batch import Batch, StepContext
from halimede.kernels.eager.attention import TorchAttention
from halimede.kernels.eager.backend import EagerKernels
from halimede.kernels.gpu.attention.backends import FlashAttention, TunedAttention
from halimede.kernels.gpu.attention.delta import DeltaScan
from halimede.kernels.gpu.card import CardProperties, find_card
from halimede.kernels.gpu.choice import KernelChoice
from halimede.kernels.gpu.interpreter import mend_interpreter
from halimede.kernels.gpu.linear.floats import UnquantizedLinear
from halimede.kernels.gpu.linear.fp8 import Fp8Linear
from halimede.kernels.gpu.linear.packed import PackedLinear
from halimede.kernels.gpu.moe import GpuMoe
from halimede.kernels.gpu.ops import GpuOps
from halimede.kernels.gpu.sampler import GpuSampler
from halimede.kernels.gpu.selector import Selector
from halimede.kernels.ops import TensorParallel
from halimede.kernels.weights.formats import dtype_name
from halimede.kernels.weights.lora import AdapterRoom

LINEAR_METHODS = [
    UnquantizedLinear(),
    Fp8Linear(),
    PackedLinear(),
]
ATTENTION_BACKENDS: list[AttentionBackend[Any, Tensor, Any]] = [
    TunedAttention(),
]
_COUNTERS = 1 << 16
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # Triton 3.10 stops fusing multiplies and adds unless asked


class GpuKernels(EagerKernels):
    """Unless `attn` is torch, a step takes padding rows, and its launches depend only on its context."""

    sampler: GpuSampler

    def __init__(
        self,
        batch: Batch,
        precision: Precision,
        adapters: AdapterRoom | None = None,
        attn: str = "default",
        portable: bool = False,
        card: CardProperties | None = None,
    ) -> None:
        """With `portable`, each operation starts with the candidate that runs anywhere, not with the likeliest."""
        dtype, backends = precision.weights, ATTENTION_BACKENDS
        self.card = card or find_card(batch.token_ids.device)
        if self.card.interpreted:
            mend_interpreter()
            dtype = torch.float32 if dtype == torch.bfloat16 else dtype  # which it cannot multiply
        if attn == "torch":
            backends = [TorchAttention()]
        elif attn == "flash-attn":
            backends = [FlashAttention(batch.block_size, precision)]
        super().__init__(batch, precision, adapters, dtype, LINEAR_METHODS, backends)
        self.dtype_name, self.matrices.fuses_gates = dtype_name(dtype), True
        self.moe, self.sampler = GpuMoe(self.device), GpuSampler()
        self.arrivals = torch.zeros(_COUNTERS, dtype=torch.int32, device=self.device)  # see `tiled.is_last`
        operations: list[Any] = [*LINEAR_METHODS, *backends, DeltaScan()]
        self.selector = Selector(self.card, operations, KernelChoice(portable=portable))

    def ops(
        self, context: StepContext, cache: Tensor, peers: TensorParallel | None = None, picked: bool = False
    ) -> GpuOps:
        return GpuOps(self, context, cache, peers, picked)
