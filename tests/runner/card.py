"""A stand-in accelerator on torch's meta device. Its graphs check what is captured in them, and run nothing."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime import KernelInterface

from halimede.kernels.gpu.choice import KernelChoice
from halimede.runner.loading import platform
from halimede.runner.tuning import tune

GIB = 1 << 30


class HostUse(AssertionError):
    pass


class NoHost(TorchDispatchMode):
    """Refuses host tensors, and whatever needs a device's values to be known."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        given = tree_leaves((args, kwargs))
        if operation is torch.ops.aten.index.Tensor:
            reads_back = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            reads_back = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
        if reads_back:
            raise HostUse(f"{operation} reads back")
        refuse_host(operation, given)
        result = operation(*args, **kwargs or {})
        refuse_host(operation, tree_leaves(result))
        return result


def refuse_host(what, values):
    for value in values:
        device = value.device if isinstance(value, torch.Tensor) else value
        if isinstance(device, torch.device) and device.type != "meta":
            raise HostUse(f"{what} touches the {device}")


def variant(kernel, named):
    """What Triton compiles a kernel afresh for."""

    def key(parameter, value):
        if isinstance(value, torch.Tensor):
            return value.dtype, value.storage_offset() * value.itemsize % 16 == 0
        if parameter.is_constexpr or value is None:
            return value
        return isinstance(value, int) and not parameter.do_not_specialize and (value == 1, value % 16 == 0)

    return kernel.__name__, *(key(parameter, named[parameter.name]) for parameter in kernel.params)


class Card:
    """What `torch.cuda` offers. `others` is held by other programs, and `own` appears once the model is loaded."""

    Stream, stream, graph_pool_handle = object, contextlib.nullcontext, object

    def __init__(self, total=80 * GIB, others=0, own=16 * GIB, step=2 * GIB):
        self.total, self.step, self.own = total, step, own
        self._free = iter([total - others] + [total - others - own] * 9)
        self.graphs, self.capturing, self.replayed, self.variants = [], None, [], set()
        self.needs = []

    def mem_get_info(self, index):
        return next(self._free), self.total

    def device_count(self):
        return 1

    def get_device_properties(self, index):
        return SimpleNamespace(
            total_memory=self.total,
            name="NVIDIA stand-in",
            major=9,
            minor=0,
            multi_processor_count=132,
            shared_memory_per_block_optin=227 << 10,
        )

    def memory_reserved(self, index):
        return self.own

    def max_memory_reserved(self, index):
        return self.own + self.step

    def synchronize(self, index=None):
        assert not self.capturing

    empty_cache = reset_peak_memory_stats = synchronize

    def CUDAGraph(self):
        self.graphs.append(Graph(self))
        return self.graphs[-1]

    def launch(self, kernel, arguments):
        refuse_host(kernel.__name__, arguments.values())
        self.variants.add(variant(kernel, arguments))
        if self.capturing:
            self.capturing.launches.append(kernel.__name__)


class Graph(contextlib.ExitStack):
    def __init__(self, card):
        super().__init__()
        self.card, self.launches = card, []

    def capture_begin(self, pool, capture_error_mode):
        self.card.capturing = self
        self.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        self.enter_context(NoHost())

    def capture_end(self):
        self.card.capturing = None
        self.close()

    def replay(self):
        self.card.replayed.append(self)


@contextlib.contextmanager
def plugged_in(card, fault=None):
    """Runners land on the card, whose start-up trial ends with `fault`."""
    with (
        mock.patch.object(torch, "get_device_module", lambda device: card),
        mock.patch.object(platform, "choose_device", lambda *_: torch.device("meta")),
        mock.patch.object(platform, "find_fault", lambda *_: fault),
        mock.patch.object(tune, "choose_kernels", lambda _, needs, *rest: card.needs.extend(needs) or KernelChoice()),
        mock.patch.object(tune, "count_workers", lambda device: 1),
        mock.patch.object(KernelInterface, "__getitem__", lambda kernel, grid: lambda **a: card.launch(kernel, a)),
    ):
        yield card
