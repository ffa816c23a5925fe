"""Loads a model through transformers, and spreads its layers over devices."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn
from torch.utils._pytree import tree_map_only

from halimede.config.checkpoint import Checkpoint
from halimede.config.engine import EngineConfig
from halimede.config.quantization import stored_quantization
from halimede.models.registry import has_own_code
from halimede.models.weights.files import TensorFiles
from halimede.models.weights.idle import is_idle
from halimede.protocol.errors import LoadError

Module = Any
"""A transformers model with a language-model head."""


def read_settings(config: EngineConfig, checkpoint: Checkpoint) -> Any:
    """The model's config in transformers' class. Refuses what can be refused without the weights."""
    kind, trusted = str(checkpoint.config.get("model_type")), config.trust_remote_code
    if kind not in transformers.CONFIG_MAPPING and not (trusted and has_own_code(checkpoint)):
        if has_own_code(checkpoint):
            raise checkpoint.refusal("it needs the checkpoint's own code; read that, then pass --trust-remote-code")
        raise checkpoint.refusal(f"transformers {transformers.__version__} does not know it, and it has no code")
    if method := stored.method if (stored := stored_quantization(checkpoint)) else config.quantization:
        raise checkpoint.refusal(f"quantization {method} is for native families only")
    with _model_code(checkpoint):
        settings = checkpoint.for_transformers(trusted)
    if type(settings) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not has_own_code(checkpoint):
        raise checkpoint.refusal("it is not a decoder-only language model")
    return settings


def load_module(config: EngineConfig, checkpoint: Checkpoint, on_cpu: bool) -> Module:
    settings = read_settings(config, checkpoint)
    # Most CPUs run torch's 16-bit products several times slower than float32.
    dtype = getattr(torch, config.dtype) if config.dtype != "auto" else torch.float32 if on_cpu else "auto"
    if config.load_format != "dummy":
        TensorFiles(checkpoint.path)  # names a damaged file, which transformers does not
    with _model_code(checkpoint):
        load = _random if config.load_format == "dummy" else _stored
        model = load(checkpoint, settings, dtype, config.trust_remote_code)
    _fix_rope(model, checkpoint.max_model_len)
    return model.eval().requires_grad_(False)


@contextmanager
def _model_code(checkpoint: Checkpoint) -> Iterator[None]:
    """The model's own code may raise anything."""
    try:
        yield
    except LoadError:
        raise
    except Exception as error:
        raise checkpoint.refusal(f"transformers could not load it: {type(error).__name__}: {error}") from error


def _stored(checkpoint: Checkpoint, settings: Any, dtype: torch.dtype | str, trusted: bool) -> Module:
    loader: Any = transformers.AutoModelForCausalLM
    model, report = loader.from_pretrained(
        checkpoint.path,
        config=settings,
        dtype=dtype,
        trust_remote_code=trusted,
        weights_only=True,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # so that they can be named below
    )
    if missing := sorted(report["missing_keys"]):
        raise checkpoint.refusal(f"the checkpoint has no tensor {missing[0]} ({len(missing)} are missing)")
    for name, found, expected in sorted(report["mismatched_keys"]):
        raise checkpoint.refusal(f"{name} has shape {list(found)}, but config.json implies {list(expected)}")
    unread = sorted(name for name in report["unexpected_keys"] if not is_idle(name, checkpoint))
    if unread:
        raise checkpoint.refusal(f"config.json describes a model with no place for {unread[0]:.200}")
    return model


def _random(checkpoint: Checkpoint, settings: Any, dtype: torch.dtype | str, trusted: bool) -> Module:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        chosen = (settings.dtype or torch.bfloat16) if dtype == "auto" else dtype
        return transformers.AutoModelForCausalLM.from_config(settings, dtype=chosen, trust_remote_code=trusted)


def _fix_rope(model: Module, length: int) -> None:
    """transformers rescales some RoPEs by the longest position of a call. Fix them, so no request sways another."""
    for module in model.modules():
        if getattr(module, "rope_type", None) in ("dynamic", "longrope") and hasattr(module, "original_inv_freq"):
            module(torch.zeros(1), torch.tensor([[length - 1]]))
            module.rope_type = "default"


def spread(model: Module, devices: Sequence[torch.device]) -> list[int]:
    """Give each device a run of layers, and the first all else. Returns their counts.

    No second real device was at hand: the moves have run only between the CPU and torch's meta device.
    """
    layers = _layers(model)
    if len(devices) > max(len(layers), 1):
        raise LoadError(
            f"tensor and pipeline parallel sizes: {len(devices)} devices are too many for {len(layers)} layers"
        )
    # What is no layer weighs on the first device, which takes fewer layers for it.
    extra = (_size(model) - _size(layers)) * len(layers) / max(_size(layers), 1)
    first = min(max(round((len(layers) + extra) / len(devices) - extra), 1), len(layers) - len(devices) + 1)
    rest = len(layers) - first
    homes = [0] * first + [1 + index * (len(devices) - 1) // rest for index in range(rest)]
    away = {id(module) for layer in layers[first:] for module in layer.modules()}
    for module in model.modules():
        if id(module) not in away:
            module._apply(lambda tensor: tensor.to(devices[0]), recurse=False)
    for layer, home in list(zip(layers, homes, strict=False))[first:]:
        layer.to(devices[home]).register_forward_pre_hook(partial(_move_inputs, devices[home]), with_kwargs=True)
    if rest:
        layers[-1].register_forward_hook(lambda _, inputs, output: _moved(output, devices[0]))
    return [homes.count(index) for index in range(len(devices))]


def _layers(model: Module) -> nn.ModuleList:
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return max(lists, key=_size, default=nn.ModuleList())


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _move_inputs(device: torch.device, layer: nn.Module, args: Any, kwargs: Any) -> Any:
    return _moved((args, kwargs), device)


def _moved(values: Any, device: torch.device) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), values)
