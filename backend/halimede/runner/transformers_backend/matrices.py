"""Finds a transformers model's matrices, in the checkpoint or in its own parameters, and hands them to our kernels."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, get_args

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from halimede.config.checkpoint import Checkpoint
from halimede.config.progress import Progress
from halimede.kernels.layers import Activation, Linear
from halimede.kernels.linear import Matrix
from halimede.kernels.reference.backend import activate
from halimede.kernels.weights.formats import LazyWeight, stack
from halimede.models.weights.adapter import unwrapped
from halimede.models.weights.base import Weights
from halimede.models.weights.idle import is_idle
from halimede.models.weights.safetensors import CACHE_SCALES
from halimede.runner.transformers_backend.packed import Calls, KernelLinear, LoopedExperts, PackedExperts


def matrix_modules(model: nn.Module) -> Iterator[tuple[str, Any, tuple[str, ...]]]:
    """Plain linear layers, and experts with transformers' own interface: each with the names of its matrices."""
    for name, module in list(model.named_modules()):
        if type(module) is nn.Linear:
            yield name, module, ("weight",)
        elif _is_experts(module):
            yield name, module, ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")


def _is_experts(module: nn.Module) -> bool:
    known = hasattr(module, "_apply_gate") and hasattr(module, "has_gate")
    return known and not getattr(module, "has_post_expert_norm", False)


class Matrices:
    def __init__(self, weights: Weights, checkpoint: Checkpoint) -> None:
        self.weights, self._checkpoint = weights, checkpoint
        self._stored: dict[str, list[LazyWeight]] = {}  # by parameter, for each expert
        self._modules: set[str] = set()  # that have those
        self._pieces: set[str] = set()  # stored modules that transformers would have joined into one

    def take_quantized(self, model: Any) -> None:
        """Before transformers loads the model: what it could not read leaves its parameters."""
        names = {unwrapped(name): name for name in self.weights.quantized_names()}
        linear = {f"{name}.weight": each.weight for name, each, parts in matrix_modules(model) if parts == ("weight",)}
        saved_as = {id(same): name for name, same in revert_weight_conversion(model, linear).items()}
        for name, module, parts in matrix_modules(model):
            for part in parts:
                own, parameter = f"{name}.{part}", getattr(module, part)
                if own not in linear:
                    found = self._find_experts(model, own, parameter.shape, module.is_transposed, names)
                elif id(parameter) in saved_as:
                    stored = names.get(unwrapped(saved_as[id(parameter)])) or names.get(unwrapped(own))
                    found = [self.weights.matrix(stored, tuple(parameter.shape))] if stored else []
                else:  # transformers changes it on the way in
                    numbers = torch.arange(len(parameter), device="cpu")[:, None]
                    saved = revert_weight_conversion(model, {own: numbers})
                    found = self._join(saved, 1, len(parameter), parameter.shape[1], names)
                    self._pieces |= {f"{name.rpartition('.')[0]}.{each.split('.')[-2]}" for each in saved if found}
                if found:
                    self._stored[own] = found
                    self._modules.add(name)
                    delattr(module, part)
                    module.register_buffer(part, torch.empty(0, device="cpu"), persistent=False)
                    module.stored_size = getattr(module, "stored_size", 0) + parameter.numel()
        quantized = {name.rpartition(".")[0] for name in names.values()}
        self.weights.refuse_unread(
            lambda name: (
                name.rpartition(".")[0] in quantized and not (name.endswith("bias") or is_idle(name, self._checkpoint))
            )
        )

    def has(self, name: str) -> bool:
        """Whether a tensor that transformers found no place for belongs to a matrix here."""
        module = name.rpartition(".")[0]
        taken = name.endswith(CACHE_SCALES) or self.weights.was_read(name) or module in self._pieces
        return taken or any(part in self._modules for part in (module, module.rsplit(".", 2)[0]))

    def replace(self, model: nn.Module, calls: Callable[[torch.device], Calls]) -> None:
        modules = list(matrix_modules(model))
        progress = Progress("Preparing the weights", len(modules), "matrices")
        for name, module, parts in modules:
            own = calls(getattr(module, parts[0]).device)
            layers = [self._layers(module, f"{name}.{part}", part) for part in parts]
            packed = KernelLinear(own, layers[0][0]) if len(parts) == 1 else _experts(own, module, *layers)
            model.set_submodule(name, packed)
            progress.advance()
        self.weights.release()

    def _find_experts(
        self, model: Any, name: str, shape: torch.Size, transposed: bool, names: dict[str, str]
    ) -> list[LazyWeight]:
        """Stacked, or else one by one. Numbering the rows shows which of them transformers saves under each name."""
        count, outputs, inputs = (shape[0], shape[2], shape[1]) if transposed else shape
        if stored := names.get(unwrapped(name)):
            whole = count, outputs, inputs
            return [self.weights.matrix(stored, whole, expert=each, transposed=transposed) for each in range(count)]
        numbers = torch.arange(count * outputs, device="cpu").view(count, outputs, 1)
        saved = {} if transposed else revert_weight_conversion(model, {name: numbers})
        if len(saved) < count:  # as quantizers save the experts that transformers itself keeps stacked
            module, _, own = name.rpartition(".")
            parts = ("gate_proj", "up_proj") if own == "gate_up_proj" else (own,)
            pieces = numbers.view(count, len(parts), -1)
            saved = {f"{module}.{e}.{part}.weight": pieces[e, i] for e in range(count) for i, part in enumerate(parts)}
        return self._join(saved, count, outputs, inputs, names)

    def _join(
        self, saved: dict[str, Tensor], count: int, outputs: int, inputs: int, names: dict[str, str]
    ) -> list[LazyWeight]:
        """`count` matrices, if each stored tensor is a run of their numbered rows."""
        matrices: list[list[LazyWeight]] = [[] for _ in range(count)]
        for each, rows in sorted(saved.items(), key=lambda pair: int(pair[1].min())):
            if unwrapped(each) not in names or len(rows) != rows.numel() or not (rows.flatten().diff() == 1).all():
                return []
            weight = self.weights.matrix(names[unwrapped(each)], (len(rows), inputs))
            matrices[int(rows.min()) // outputs].append(weight)
        return list(map(stack, matrices))

    def _layers(self, module: Any, name: str, part: str) -> list[Linear]:
        """One for each expert."""
        values, bias = (
            getattr(module, part).detach(),
            getattr(module, "bias" if part == "weight" else part + "_bias", None),
        )
        if part == "weight":
            values, bias = values[None], None if bias is None else bias[None]
        weights = self._stored.get(name) or [
            self._held(name, each.T if getattr(module, "is_transposed", False) else each) for each in values
        ]
        return [Linear(each, None if bias is None else bias[at].detach().cpu()) for at, each in enumerate(weights)]

    def _held(self, name: str, values: Tensor) -> LazyWeight:
        """On the host, where transformers has mapped the file, so that keeping it costs no memory."""
        quantize, values = self.weights.quantize, values.cpu()
        shape = values.shape[0], values.shape[1]
        return LazyWeight(name, shape, lambda: [quantize(name, values) if quantize else values])


def _experts(calls: Calls, module: Any, ups: list[Linear], downs: list[Linear]) -> nn.Module:
    """The activation is found by trying ours against the module's."""
    theirs = module._apply_gate if module.has_gate else module.act_fn
    assert isinstance(ups[0].weight, LazyWeight)
    probe = 20 * torch.randn(4, ups[0].weight.shape[0], generator=torch.Generator().manual_seed(0)) ** 3
    limit = getattr(module, "limit", None) or getattr(module, "swiglu_limit", None) or 0
    wanted = theirs(probe.to(calls.kernels.device)).cpu()
    for kind in get_args(Activation):
        if not kind.startswith("swiglu") or module.has_gate:
            ours = activate(probe, Matrix([], kind, module.has_gate, 1, float(limit)))
            if torch.allclose(ours, wanted, rtol=1e-5, atol=1e-5):
                return PackedExperts(
                    calls, [replace(up, activation=kind, gated=module.has_gate, limit=limit) for up in ups], downs
                )
    return LoopedExperts(calls, ups, downs, theirs)
