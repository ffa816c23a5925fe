"""The runner's accelerator path, on a stand-in card."""

import itertools
import random
from unittest import mock

import numpy as np
import pytest
import torch
from loguru import logger

from halimede.config.checkpoint import open_checkpoint
from halimede.config.engine import EngineConfig
from halimede.config.layout import plan_layout
from halimede.kernels import sampling
from halimede.kernels.eager import sampler as torch_sampler
from halimede.kernels.gpu import sampler as gpu_sampler
from halimede.kernels.gpu.backend import GpuOps
from halimede.kernels.matrices import MatrixStore
from halimede.kernels.reference.backend import ReferenceKernels
from halimede.protocol.cache import CacheGroup
from halimede.protocol.errors import LoadError
from halimede.protocol.params import SamplingParams
from halimede.protocol.step import COLUMNS, MASKED, Chunk, SamplingMetadata, StepPlan, table
from halimede.runner.loading import defaults
from halimede.runner.memory import plan as memory_plan
from halimede.runner.step import graphs
from halimede.runner.step.sampling import SamplingSettings
from halimede.runner.step.state import DeviceState, RunnerState
from tests.checkpoints import make_checkpoint
from tests.heads import write_head
from tests.runner.card import GIB, Card, HostUse, NoHost, plugged_in
from tests.runner.driver import open_runner

SMALL = {"max_num_seqs": 2, "max_num_batched_tokens": 32, "kv_cache_dtype": "auto"}
LAYER = ["_add_norm", "_store_kv", "_attend", "_add_norm", "_activate"]
HEAD = ["_add_norm", "_summarize", "_tally", "_shortlist", "_draw"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("card"), dtype="bfloat16", num_hidden_layers=1)


def test_the_graphed_region_never_touches_the_host(model):
    with plugged_in(Card()) as card, open_runner(model, **SMALL) as runner:
        before, after, two, one = card.graphs
        assert [graph.launches for graph in card.graphs] == [LAYER[:2], LAYER[3:], LAYER + HEAD, LAYER + HEAD]
        assert runner.model.kernels.precision.cache == torch.bfloat16
        assert (runner.capabilities.depth, runner.capabilities.pending_tokens) == (2, True)
        for chunks in ([[5]], [[5], [6]], [[5, 6]], [[5], [5, 6, 7]]):
            runner.submit(StepPlan.of([Chunk(i, tokens, 0, [i]) for i, tokens in enumerate(chunks)]))
        assert card.replayed == [one, two, two, before, after]


@pytest.mark.parametrize("settings", [{}, {"enforce_eager": True}, {"batch_invariant": True}], ids=str)
def test_no_kernel_is_compiled_once_it_serves(tmp_path, settings):
    model, rng = make_checkpoint(tmp_path, "mixtral", "bfloat16", num_hidden_layers=1), random.Random(0)
    settings |= {"max_num_seqs": 300, "max_num_batched_tokens": 1100, "quantization": "int8", "num_blocks": 300}
    with (
        mock.patch.multiple(graphs, _SIZES=(1, 24), _PIECEWISE_SIZES=(96,)),
        plugged_in(Card()) as card,
        open_runner(model, **settings) as runner,
    ):
        ready = set(card.variants)
        for decodes, prompt in itertools.product([0, 1, 3, 20, 70, 299], [0, 2, 19, 70, 200]):
            draw = SamplingMetadata(SamplingParams(temperature=rng.choice([0, 1]), top_p=rng.choice([0.5, 1])), 0, 0)
            counts = filter(None, [1] * decodes + [prompt])
            runner.submit(
                StepPlan.of([Chunk(i, [5] * count, rng.randrange(9), [i], draw) for i, count in enumerate(counts)])
            )
        assert card.variants == ready and {"_attend", "_matmul", "_draw"} < {name for name, *_ in ready}


@pytest.mark.parametrize(
    ("gib", "settings", "tokens", "sequences"),
    [
        (24, {}, 2048, 256),
        (80, {}, 8192, 1024),
        (80, {"max_model_len": 1 << 20, "allow_long_max_model_len": True}, 8192, 256),
        (80, {"max_num_batched_tokens": 512}, 512, 1024),
        (80, {"nnodes": 2, "tensor_parallel_size": 2}, 2048, 256),
    ],
)
def test_defaults_follow_the_device(model, gib, settings, tokens, sequences):
    config = EngineConfig(model=str(model), **settings)
    given = config, open_checkpoint(config), plan_layout(config)
    assert defaults.with_device_defaults(*given) is config
    with plugged_in(Card(gib * GIB)), mock.patch.object(defaults, "find_devices", lambda _: ("meta", 1)):
        found = defaults.with_device_defaults(*given)
    assert (found.max_num_batched_tokens, found.max_num_seqs) == (tokens, sequences)


@pytest.mark.parametrize(
    ("family", "settings", "kernel"),
    [
        ("mixtral", {"quantization": "int8", "kv_cache_dtype": "int8"}, "_route"),
        ("qwen3", {"attn": "flash-attn"}, "_store_kv"),  # through torch's own varlen_attn
    ],
)
def test_nor_does_it_for_other_kernels(tmp_path, family, settings, kernel):
    model = make_checkpoint(tmp_path, family, "bfloat16", num_hidden_layers=1)
    with plugged_in(Card()) as card, open_runner(model, **SMALL | settings):
        assert kernel in card.graphs[-1].launches
        assert ("_attend" in card.graphs[-1].launches) == ("attn" not in settings)


@pytest.mark.parametrize(
    "planted",
    [lambda x: x.cpu(), lambda x: x[0, 0].item(), lambda x: x[torch.tensor([0])], lambda x: x[x > 0]],
    ids=["cpu", "item", "host index", "mask"],
)
def test_a_planted_use_of_the_host_is_found(model, planted):
    def add(self, x, y):
        if card.capturing:
            planted(x)
        return x + y

    with (
        plugged_in(Card()) as card,
        mock.patch.object(GpuOps, "add", add),
        pytest.raises(HostUse),
        open_runner(model, **SMALL),
    ):
        pass


def test_sampling_reads_nothing_back_before_its_results():
    params = SamplingParams(
        **{"top_k": 5, "top_p": 0.9, "min_p": 0.1, "typical_p": 0.9, "logit_bias": {3: 1}, "watermark": True},
        **{"repetition_penalty": 1.2, "presence_penalty": 1, "min_tokens": 9, "logprobs": 2},
    )
    chunks = [Chunk(0, [1, 2, 3], 0, [0], SamplingMetadata(params, 0, 1, [2]), scored=1), Chunk(1, [4], 0, [1])]
    (plan := StepPlan.of(chunks)).chunks[MASKED, 0] = 1
    settings = SamplingSettings(state := RunnerState(2, groups := (CacheGroup.full(16, 16),)), 100)
    state.apply(plan), settings.apply(plan)
    (rows := settings.rows(plan)).add_masks(np.full((1, 13), 255, np.uint8), 100)
    rows.sampling.state = DeviceState(2, groups, torch.device("meta")).sampling

    def upload(values, device, dtype="int64"):
        host = np.array(values, dtype)
        return torch.empty(host.shape, dtype=getattr(torch, host.dtype.name), device=device)

    with (
        plugged_in(Card()),
        mock.patch.object(torch_sampler, "upload", upload),
        mock.patch.object(sampling, "upload", upload),
        NoHost(),
    ):
        for sampler in (torch_sampler.TorchSampler(), gpu_sampler.GpuSampler()):
            assert sampler.sample(torch.empty(3, 100, device="meta"), rows.sampling).tokens.shape == (3,)


@pytest.mark.parametrize(
    ("card", "settings", "gib"),
    [
        ({}, {"gpu_memory_utilization": 0.5}, 40 - 16 - 2 - 0.5),
        ({}, {"gpu_memory_utilization": 0.5, "enforce_eager": True}, 40 - 16 - 2),
        ({"others": 30 * GIB}, {"gpu_memory_utilization": 0.5}, 40 - 16 - 2 - 0.5),
        ({"others": 60 * GIB}, {}, 20 - 16 - 2 - 0.5),
    ],
)
def test_the_cache_takes_what_the_largest_step_leaves(model, card, settings, gib):
    settings = SMALL | {"num_blocks": None, "max_num_seqs": 1 << 20, "max_num_batched_tokens": 2} | settings
    with plugged_in(Card(**card)) as card, open_runner(model, **settings) as runner:
        logits = 0 if "enforce_eager" in settings else 16384  # two rows of 1,003 in a graph, in whole blocks
        assert runner.step.compiled.caches[0].nbytes == gib * GIB - logits
        assert bool(card.graphs) != ("enforce_eager" in settings)


@pytest.mark.parametrize(
    ("owner", "failing", "named"),
    [
        (MatrixStore, "load", "the weights: raise tensor_parallel_size, or set quantization"),
        (GpuOps, "linear", "the largest step: lower max_num_batched_tokens, max_num_seqs"),
        (Card, "CUDAGraph", "the graphs: lower gpu_memory_utilization .* enforce_eager"),
    ],
)
def test_running_out_of_memory_names_the_settings(model, owner, failing, named):
    with (
        plugged_in(Card()),
        mock.patch.object(owner, failing, side_effect=torch.OutOfMemoryError("CUDA out of memory.")),
        pytest.raises(LoadError, match=named),
        open_runner(model, **SMALL),
    ):
        pass


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"num_blocks": None, "gpu_memory_utilization": 0.2}, "gpu_memory_utilization: leaves no room.*raise it"),
        ({"num_blocks": 1 << 26}, "num_blocks: needs"),
        ({"attn": "flash-attn", "block_size": 16}, "attn: flash-attn needs block_size 256"),
        ({"attn": "flash-attn", "kv_cache_dtype": "int8"}, "attn: flash-attn needs dtype"),
        ({"kernels": "cpu"}, "kernels: cpu cannot run on meta"),
        ({"batch_invariant": True, "attn": "torch"}, "batch_invariant: .* attn torch"),
        ({"batch_invariant": True, "kernels": "reference"}, "batch_invariant: .* the torch kernels"),
    ],
)
def test_settings_that_cannot_work_are_refused(model, settings, named):
    with plugged_in(Card()), pytest.raises(LoadError, match=named), open_runner(model, **SMALL | settings):
        pass


def test_kernels_that_fail_their_trial_give_way_to_torch(model):
    warnings = []
    sink = logger.add(warnings.append, level="WARNING")
    # The torch kernels read the batch's shape back, which the meta device cannot give.
    with plugged_in(Card(), "they are wrong") as card, mock.patch.object(memory_plan, "rehearse"):
        with open_runner(model, **SMALL) as runner:
            assert type(runner.model.kernels) is ReferenceKernels and not card.graphs
        with pytest.raises(LoadError, match="kernels: they are wrong"), open_runner(model, kernels="gpu", **SMALL):
            pass
    logger.remove(sink)
    assert len(warnings) == 1 and "Using the torch kernels" in warnings[0] and "they are wrong" in warnings[0]


def test_the_gpu_kernels_need_a_device_or_the_interpreter(model, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(LoadError, match="TRITON_INTERPRET=1"), open_runner(model, device="cpu", kernels="gpu"):
        pass


@pytest.mark.parametrize("method", ["eagle3", "dflash"])
def test_a_step_with_drafts_reads_nothing_back(tmp_path, method):
    """The device's tensors have no values, so any read would raise. The second step rests on the first's outcome."""
    model = make_checkpoint(tmp_path / "model", dtype="bfloat16", num_hidden_layers=2)
    settings = SMALL | {"max_num_seqs": 8, "draft_model": str(write_head(tmp_path / "head", model, method))}
    sampled = SamplingMetadata(SamplingParams(temperature=0.8, repetition_penalty=1.1), 0, 9)
    with plugged_in(Card()) as card, open_runner(model, **settings) as runner:
        assert runner.capabilities.draft.runs_ahead
        runner.submit(StepPlan.of([Chunk(0, [5] * 9, 0, [0, 1], sampled)]))
        for start, read_from, unconfirmed in ((9, 0, None), (13, 10, np.array([3]))):
            reads = table([(0, read_from, start + 1 - read_from, 0, 0, 1, 0)], COLUMNS)
            card.replayed.clear()
            runner.submit(StepPlan(table([(0, start, 4, 3, 0, 1, 0)], COLUMNS), reads=reads, unconfirmed=unconfirmed))
        assert len(card.replayed) >= 4 and sum("_draw" in graph.launches for graph in card.replayed) == (
            4 if method == "eagle3" else 1
        )
