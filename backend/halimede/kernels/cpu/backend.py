"""The CPU back end. A model's code runs once, and each step replays it as native calls without the GIL."""

from collections.abc import Callable

import torch
from torch import Tensor

from halimede.kernels.backend import Forwarded, Kernels, ModelCode, Precision, RunBody
from halimede.kernels.batch import Batch, StepContext
from halimede.kernels.cpu.attention.backends import PagedAttention, PagedLatentAttention, PanelCacheLayout
from halimede.kernels.cpu.linear.bfloat16 import Bfloat16Linear
from halimede.kernels.cpu.linear.dense import FloatLinear
from halimede.kernels.cpu.linear.quantized import QuantizedLinear
from halimede.kernels.cpu.linear.store import CpuMatrixStore
from halimede.kernels.cpu.matrix_unit import rows_for_tiles
from halimede.kernels.cpu.moe import CpuMoe
from halimede.kernels.cpu.ops import CpuOps
from halimede.kernels.cpu.runtime.pool import Pool
from halimede.kernels.cpu.runtime.recording import Activations, Buffer
from halimede.kernels.cpu.sampler import CpuSampler
from halimede.kernels.memory import trim_heap
from halimede.kernels.ops import TensorParallel
from halimede.kernels.weights.lora import AdapterRoom

LINEAR_METHODS = [
    Bfloat16Linear(),
    FloatLinear(),
    QuantizedLinear(rows_for_tiles),
]
ATTENTION_BACKENDS = [
    PagedAttention(),
    PagedLatentAttention(),
]


class CpuKernels(Kernels):
    device = torch.device("cpu")
    dtype = torch.float32
    layout: PanelCacheLayout

    def __init__(
        self, batch: Batch, precision: Precision, adapters: AdapterRoom | None = None, *, threads: int | Pool
    ) -> None:
        super().__init__(batch, precision, ATTENTION_BACKENDS)
        self.pool = threads if isinstance(threads, Pool) else Pool(threads)
        self.layout = PanelCacheLayout(batch.groups, precision.cache, self.device)
        methods = [
            each for each in LINEAR_METHODS if precision.bfloat16_products or not isinstance(each, Bfloat16Linear)
        ]
        self.matrices = CpuMatrixStore(methods, precision.weights, adapters, self.pool.threads)
        self.moe, self.sampler = CpuMoe(), CpuSampler(self.pool, len(batch.logits_indices))
        self.activations, self.zeros = Activations(), self.integers()

    def compile(self, code: ModelCode, cache: Tensor, peers: TensorParallel | None = None) -> RunBody:
        ops = CpuOps(self, cache, peers, picked=False)
        body = code(ops)
        ops.recording.seal()
        head = body.head and _record_head(CpuOps(self, cache, peers, picked=True), body.head)
        outputs = [rows.live() for rows in body.outputs]
        trim_heap()

        def forward(context: StepContext, _: object = body) -> Forwarded:
            """Holding the body keeps later recordings out of its memory."""
            ops.replay(context)
            return Forwarded([output() for output in outputs], head)

        return forward

    def close(self) -> None:
        self.pool.close()


def _record_head(ops: CpuOps, code: Callable[[CpuOps], Buffer]) -> Callable[[StepContext], Tensor]:
    logits = code(ops)
    ops.recording.seal()
    live = logits.live()

    def head(context: StepContext, _: object = logits) -> Tensor:
        ops.replay(context)
        return live()

    return head
