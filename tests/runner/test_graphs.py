"""Replays on CPU tensors that behave as CUDA graphs do: every argument and address stays as it was at capture."""

import contextlib
import tempfile
from collections import deque
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from halimede.config.checkpoint import open_checkpoint
from halimede.config.engine import EngineConfig
from halimede.parallel.state import ParallelState
from halimede.protocol.params import SamplingParams
from halimede.protocol.step import Chunk, SamplingMetadata, StepPlan
from halimede.runner.runner import ModelRunner
from tests.checkpoints import make_checkpoint
from tests.elsewhere import interpreted
from tests.gpu.toy import write_toy_model


class Graph(TorchDispatchMode):
    capturing, replays = None, 0

    def capture_begin(self, pool, capture_error_mode):
        Graph.capturing, self.work = self.__enter__(), []

    def capture_end(self):
        Graph.capturing = self.__exit__(None, None, None)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})

        def again():
            for old, new in zip(tree_leaves(result), tree_leaves(operation(*args, **kwargs or {})), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        self.work.append(again)
        return result

    def replay(self):
        Graph.replays += 1
        for again in self.work:
            again()


def launcher(kernel, grid):
    def launch(*arguments, **options):
        def run():
            with _disable_current_modes():
                kernel.run(*arguments, grid=grid, warmup=False, **options)

        Graph.capturing.work.append(run) if Graph.capturing else run()

    return launch


def two_stages(kernels, model=None):
    """What a pipeline of two stages draws over steps of several shapes, and the number of graphs replayed."""
    from triton.runtime import KernelInterface

    draw, pipe = SamplingMetadata(SamplingParams(temperature=0, logprobs=0), 0, 0), deque()
    steps = [
        [Chunk(0, list(range(15)), 0, [3, 0], draw), Chunk(1, [9, 8], 0, [2], draw)],  # in pieces, padded to 32
        [Chunk(0, [4], 15, [3, 0], draw), Chunk(1, [5], 2, [2], draw), Chunk(2, [6], 0, [1], draw)],  # 3, padded to 4
        [Chunk(0, [7], 16, [3, 0], draw)],  # into block 0, where an idle row's slot would be if it had one
        [Chunk(1, [1, 2], 3, [2], draw, scored=1), Chunk(2, [3], 1, [1], draw)],
        [Chunk(0, [8], 17, [3, 0], draw), Chunk(1, [3], 5, [2], draw)],
        [Chunk(3, list(range(33)), 0, [4, 5, 6], draw), Chunk(1, [7], 6, [2], draw)],  # in pieces, padded to 40
    ]
    peers = SimpleNamespace(
        minimum=int, send=lambda rows: pipe.append(rows.clone()), receive=lambda rows: rows.copy_(pipe.popleft())
    )
    extras = {"CUDAGraph": Graph, "graph_pool_handle": object, "empty_cache": object, "stream": contextlib.nullcontext}
    Graph.replays, scored = 0, []
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.multiple(torch.cpu, create=True, **extras),
        mock.patch.object(KernelInterface, "__getitem__", launcher),
    ):
        write_toy_model(Path(folder))
        config = EngineConfig(
            model=model or folder,
            max_model_len=64,
            device="cpu",
            kernels=kernels,
            kv_cache_dtype="float32",
            num_blocks=32,
            max_num_seqs=4,
            max_num_batched_tokens=40,
        )
        runners = [
            ModelRunner(config, open_checkpoint(config), ParallelState(0, 1, stage, 2), peers) for stage in range(2)
        ]
        for chunks in steps:
            for chunk in chunks:  # each sequence has pages of its own in any other group
                others = sum(group.width * group.pages for group in runners[0].capabilities.groups[1:])
                first = 8 + chunk.request_id * others
                chunk.blocks = [*chunk.blocks, 0, 0, 0][:4] + list(range(first, first + others))
            for runner in runners:
                runner.submit(StepPlan.of(chunks))
            scored += runners[1].collect().logprobs.values()
    return [one.token for one in scored], [one.logprob for one in scored], Graph.replays


def test_replays_follow_the_batch_and_are_cut_at_calls():
    tokens, logprobs, replays = interpreted(two_stages, "gpu")
    wanted_tokens, wanted_logprobs, _ = interpreted(two_stages, "reference")
    assert tokens == wanted_tokens and logprobs == pytest.approx(wanted_logprobs, abs=1e-4)
    assert replays == 2 * (4 * 2 + 2 * 3)  # in each stage, a send or receive cuts every step, and attention two


@pytest.mark.long
def test_recurrent_layers_run_between_the_pieces_unless_all_chunks_are_single_tokens(tmp_path):
    shape = {
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 1,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    }
    make_checkpoint(tmp_path, "qwen3_5_text", num_hidden_layers=2, full_attention_interval=2, head_dim=16, **shape)
    tokens, logprobs, replays = interpreted(two_stages, "gpu", str(tmp_path))
    wanted_tokens, wanted_logprobs, _ = interpreted(two_stages, "reference", str(tmp_path))
    assert tokens == wanted_tokens and logprobs == pytest.approx(wanted_logprobs, abs=1e-4)
    assert replays == 2 * (3 * 2 + 3 * 3)
