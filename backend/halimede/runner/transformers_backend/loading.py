"""Loads a model through transformers, and spreads its layers over devices."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import torch
import transformers
from torch import nn
from torch.utils._pytree import tree_map_only
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from halimede.config.checkpoint import Checkpoint
from halimede.config.engine import EngineConfig
from halimede.config.quantization import Quantization, stored_quantization
from halimede.models.registry import has_own_code
from halimede.models.weights.idle import TOWER, is_idle
from halimede.protocol.errors import LoadError
from halimede.runner.transformers_backend.matrices import Matrices

Module = Any
"""A transformers model with a language-model head."""

_HOOK = "halimede"


def read_settings(config: EngineConfig, checkpoint: Checkpoint) -> Any:
    """The model's config in transformers' class. Refuses what can be refused without the weights."""
    kind, trusted = str(checkpoint.config.get("model_type")), config.trust_remote_code
    if kind not in transformers.CONFIG_MAPPING and not (trusted and has_own_code(checkpoint)):
        if has_own_code(checkpoint):
            raise checkpoint.refusal("it needs the checkpoint's own code; read that, then pass --trust-remote-code")
        raise checkpoint.refusal(f"transformers {transformers.__version__} does not know it, and it has no code")
    if stored_quantization(checkpoint) == Quantization("gguf"):
        raise checkpoint.refusal("GGUF is for native families only")
    with model_code(checkpoint):
        settings = checkpoint.for_transformers(trusted)
        for each in (settings, settings.get_text_config()):
            vars(each).pop("quantization_config", None)  # the reading of those weights is ours
    _auto_class(checkpoint, settings)
    return settings


def _auto_class(checkpoint: Checkpoint, settings: Any) -> Any:
    if type(settings) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or has_own_code(checkpoint):
        return transformers.AutoModelForCausalLM
    if type(settings) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    raise checkpoint.refusal("it is not a decoder-only language model")


def load_module(config: EngineConfig, checkpoint: Checkpoint, matrices: Matrices, dtype: torch.dtype) -> Module:
    settings, trusted = read_settings(config, checkpoint), config.trust_remote_code
    with model_code(checkpoint):
        if config.load_format == "dummy" and not checkpoint.update:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)
                model = build_module(checkpoint, settings, dtype, trusted)
        else:
            model = _stored(checkpoint, settings, dtype, trusted, matrices)
        fix_rope(model, checkpoint.max_model_len)
    return model.eval().requires_grad_(False)


def build_module(checkpoint: Checkpoint, settings: Any, dtype: torch.dtype, trusted: bool) -> Module:
    """With random weights."""
    model = _auto_class(checkpoint, settings).from_config(settings, dtype=dtype, trust_remote_code=trusted)
    _drop_encoders(model)
    return model


@contextmanager
def model_code(checkpoint: Checkpoint) -> Iterator[None]:
    """The model's own code may raise anything."""
    try:
        yield
    except LoadError:
        raise
    except Exception as error:
        raise checkpoint.refusal(f"transformers could not load it: {type(error).__name__}: {error}") from error


def _drop_encoders(model: Module) -> None:
    """Of images and sound. It is given only text."""
    for name in [name for name, _ in model.named_modules() if TOWER.fullmatch(name + ".")]:
        parent, _, own = name.rpartition(".")
        setattr(model.get_submodule(parent), own, nn.Identity())


@register_quantization_config(_HOOK)
class _BeforeLoading(QuantizationConfigMixin):
    """A quantizer is transformers' way to change a model after it is built and before its weights are read."""

    def __init__(self, prepare: Callable[[Module], None]) -> None:
        self.quant_method, self.prepare = cast(Any, _HOOK), prepare

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _HOOK}


@register_quantizer(_HOOK)
class _Preparer(HfQuantizer):
    is_trainable = False

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: Module, **_: Any) -> None:
        cast(_BeforeLoading, self.quantization_config).prepare(model)

    def _process_model_after_weight_loading(self, model: Module, **_: Any) -> None:
        self.remove_quantization_config(model)


def _stored(checkpoint: Checkpoint, settings: Any, dtype: torch.dtype, trusted: bool, matrices: Matrices) -> Module:
    quantized = stored_quantization(checkpoint)

    def prepare(model: Module) -> None:
        _drop_encoders(model)
        if quantized:
            matrices.take_quantized(model)

    hook = {"quantization_config": _BeforeLoading(prepare)} if quantized or "text_config" in checkpoint.config else {}
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it would list every tensor that we read or leave out
    try:
        model, report = _auto_class(checkpoint, settings).from_pretrained(
            checkpoint.weights_path,
            config=settings,
            dtype=dtype,
            trust_remote_code=trusted,
            weights_only=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they can be named below
            **hook,
            **({"generation_config": transformers.GenerationConfig()} if checkpoint.update else {}),  # it has none
        )
    finally:
        transformers.logging.set_verbosity(verbosity)
    if missing := sorted(report["missing_keys"]):
        raise checkpoint.refusal(f"the checkpoint has no tensor {missing[0]} ({len(missing)} are missing)")
    for name, found, expected in sorted(report["mismatched_keys"]):
        raise checkpoint.refusal(f"{name} has shape {list(found)}, but config.json implies {list(expected)}")
    unread = sorted(name for name in report["unexpected_keys"] if not (is_idle(name, checkpoint) or matrices.has(name)))
    if unread:
        raise checkpoint.refusal(f"config.json describes a model with no place for {unread[0]:.200}")
    return model


def widen(model: Module) -> None:
    """To float32, but for plain embeddings, of which only the rows that are looked up are."""
    for module in model.modules():
        if type(module) is nn.Embedding:
            module.register_forward_hook(lambda _, ids, rows: rows.float())
        else:
            for name, values in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                if values.is_floating_point():
                    setattr(
                        module,
                        name,
                        nn.Parameter(values.float(), False) if isinstance(values, nn.Parameter) else values.float(),
                    )


def fix_rope(model: Module, length: int) -> None:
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
    return sum(parameter.numel() for parameter in module.parameters()) + sum(
        getattr(each, "stored_size", 0) for each in module.modules()
    )


def _move_inputs(device: torch.device, layer: nn.Module, args: Any, kwargs: Any) -> Any:
    return _moved((args, kwargs), device)


def _moved(values: Any, device: torch.device) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), values)
