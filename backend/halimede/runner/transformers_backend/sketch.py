"""A model on transformers' code with next to no weights, which shows how its tokens meet."""

from typing import Any

import torch
from torch import Tensor, nn

from halimede.config.checkpoint import Checkpoint
from halimede.config.engine import EngineConfig
from halimede.runner.transformers_backend.loading import Module, build_module, fix_rope, model_code, read_settings
from halimede.runner.transformers_backend.matrices import matrix_modules

_LARGE = 1 << 20  # values


def sketch_module(config: EngineConfig, checkpoint: Checkpoint) -> tuple[Module, dict[str, int]]:
    """Also gives the size of each of the real model's parameters."""
    settings = read_settings(config, checkpoint)
    with model_code(checkpoint), torch.random.fork_rng(devices=[]):
        with torch.device("meta"):
            model = build_module(checkpoint, settings, torch.float32, config.trust_remote_code)
        sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
        for name, module, parts in matrix_modules(model):
            model.set_submodule(name, _SomeInputs(module) if parts == ("weight",) else _PassingExperts())
        for module in model.modules():
            for name, values in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                setattr(module, name, _stand_in(values))
        for module in model.modules():  # this fills the buffers that are derived from the config
            if any(True for _ in module.buffers(recurse=False)):
                model._init_weights(module)
        fix_rope(model, checkpoint.max_model_len)
    return model.eval().requires_grad_(False), sizes


def _stand_in(values: Tensor) -> Tensor:
    """The rows of a large one are overlapping windows of one short run."""
    if not isinstance(values, nn.Parameter):
        return torch.ones_like(values, device="cpu")
    run = (
        torch.randn(sum(values.shape) + 1) / values.shape[-1] ** 0.5 if values.dim() > 1 else torch.ones(values.numel())
    )
    own = run.as_strided(values.shape, [1] * values.dim())
    found: Any = nn.Parameter(own if values.numel() > _LARGE else own.clone(), requires_grad=False)
    found._is_hf_initialized = True
    return found


class _SomeInputs(nn.Module):
    """Each output is one of the inputs."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.in_features, self.out_features, self.bias = layer.in_features, layer.out_features, None
        self.weight = torch.full((), 1 / layer.in_features).expand(layer.weight.shape)
        self._picks = torch.randint(layer.in_features, (layer.out_features,))

    def forward(self, x: Tensor) -> Tensor:
        return x.index_select(-1, self._picks).tanh() / 2


class _PassingExperts(nn.Module):
    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        return hidden_states.tanh()
