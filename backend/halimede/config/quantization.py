"""Which quantization a checkpoint has, and whether --quantization agrees with it."""

from dataclasses import dataclass
from typing import Any

from halimede.config.checkpoint import Checkpoint
from halimede.config.engine import AT_LOAD, EngineConfig
from halimede.config.gguf import INDEX
from halimede.config.hub import MODELOPT_CONFIG
from halimede.config.text import read_json
from halimede.protocol.errors import LoadError

_METHODS = ("awq", "gptq", "compressed-tensors", "fp8", "mxfp4", "modelopt")
_COMPRESSED_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mxfp4-pack-quantized",
    "nvfp4-pack-quantized",
)
_MODELOPT_ALGORITHMS = ("fp8", "fp8_per_channel_per_token", "mxfp8", "nvfp4", "w4a16_nvfp4")
_KNOWN = f"{', '.join(_METHODS)} and GGUF are; or use --quantization int4 on the 16-bit model"
_ALSO_NAMES = {"moe_wna16": ("awq", "gptq"), "auto-round": ("awq", "gptq")}


@dataclass(frozen=True)
class Quantization:
    """How a checkpoint is stored. Each layer's own tensors tell its bits, its groups and whether it was left alone."""

    method: str  # one of _METHODS, or gguf
    spans: tuple[int, ...] = ()  # the sizes of groups and blocks that the settings name
    zeros_less_one: bool = False  # as in GPTQ's first format


def stored_quantization(checkpoint: Checkpoint) -> Quantization | None:
    """Raises LoadError for one that is not read."""
    if (checkpoint.path / INDEX).exists():
        return Quantization("gguf")
    if (found := _declaration(checkpoint)) is None:
        return None
    place, settings = found
    try:
        return _read(settings)
    except (ValueError, TypeError, AttributeError) as error:
        raise checkpoint.refusal(f"in its {place}: {error}") from None


def quantization_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """As the checkpoint has them, once `stored_quantization` has passed it."""
    _, settings = _declaration(checkpoint) or ("", {})
    return settings.get("quantization") or settings


def _declaration(checkpoint: Checkpoint) -> tuple[str, dict[str, Any]] | None:
    """Where the settings are, and what they say."""
    for key in ("quantization_config", "quantization", "compression_config"):
        if settings := checkpoint.config.get(key) or checkpoint.text_config.get(key):
            return f"config.json, {key}", settings if isinstance(settings, dict) else {"quant_method": settings}
    if not (file := checkpoint.path / MODELOPT_CONFIG).exists():
        return None
    settings = read_json(file).get("quantization")
    if not isinstance(settings, dict):
        raise checkpoint.refusal(f"in its {file.name}, quantization must be an object (got {settings!r:.80})")
    return (
        (f"{file.name}, quantization", settings | {"quant_method": "modelopt"}) if settings.get("quant_algo") else None
    )


def check_quantization(config: EngineConfig, checkpoint: Checkpoint) -> Quantization | None:
    stored, asked = stored_quantization(checkpoint), config.quantization
    if config.load_format == "gguf" and stored != Quantization("gguf"):
        raise LoadError(f"load_format: gguf was asked for, but {config.model} is no GGUF file")
    if asked is None or (stored is None and asked in AT_LOAD):
        return stored
    if stored is None:
        raise LoadError(
            f"quantization: {asked} names a kind of checkpoint, and {config.model} is not quantized; "
            f"to quantize it at load, give {', '.join(AT_LOAD)}"
        )
    if stored.method not in _ALSO_NAMES.get(asked, (asked.partition("_")[0],)):
        raise LoadError(f"quantization: {asked} contradicts {config.model}, which is {stored.method}; leave it out")
    return stored


def _read(settings: dict[str, Any]) -> Quantization:
    method = str(settings.get("quant_method", "none named")).lower().replace("_", "-")
    if method == "auto-round":  # its own name for one of the other two
        method = str(settings.get("packing_format")).removeprefix("auto_round:auto_")
    if method not in _METHODS:
        raise ValueError(f"the method {method!s:.80} is not read: {_KNOWN}")
    if method == "compressed-tensors":
        return _compressed(settings)
    if method == "modelopt":
        return _modelopt(settings.get("quantization") or settings)
    if method in ("awq", "gptq"):
        _expect(settings, "bits", (4,) if method == "awq" else (4, 8), default=settings.get("w_bit", 4))
    if method == "awq":
        _expect(settings, "version", ("gemm",))
    layout = _expect(settings, "checkpoint_format", ("gptq", "gptq_v2")) if method == "gptq" else None
    if settings.get("rotation"):
        raise ValueError("rotated weights are not read")
    overrides = [each for each in (settings.get("dynamic") or {}).values() if isinstance(each, dict)]
    spans = [each.get("group_size") for each in (settings, *overrides)] + list(settings.get("weight_block_size") or ())
    return Quantization(method, _spans(spans), layout == "gptq")


def _compressed(settings: dict[str, Any]) -> Quantization:
    if settings.get("transform_config"):
        raise ValueError("transform_config: rotated weights are not read")
    _expect(settings.get("sparsity_config") or {}, "format", ("dense",))
    spans = []
    for group in (settings.get("config_groups") or {}).values():
        _expect(group, "format", _COMPRESSED_FORMATS, default=settings.get("format"))
        weights = group.get("weights") or {}
        _expect(weights, "num_bits", (8, 4))
        spans += [weights.get("group_size"), *(weights.get("block_structure") or ())]
    return Quantization("compressed-tensors", _spans(spans))


def _modelopt(settings: dict[str, Any]) -> Quantization:
    """Its other algorithms scale or rotate the inputs too."""
    mixed = _expect(settings, "quant_algo", (*_MODELOPT_ALGORITHMS, "mixed_precision")) == "mixed_precision"
    for layer in (settings.get("quantized_layers") or {}).values() if mixed else ():
        _expect(layer, "quant_algo", _MODELOPT_ALGORITHMS)
    return Quantization("modelopt")


def _expect(settings: dict[str, Any], key: str, choices: tuple[Any, ...], default: Any = None) -> Any:
    value = settings.get(key) or default or choices[0]
    if (value := value.lower() if isinstance(value, str) else value) not in choices:
        raise ValueError(f"{key} {value!r:.80} is not read; the choices are {', '.join(map(str, choices))}")
    return value


def _spans(values: list[Any]) -> tuple[int, ...]:
    return tuple(value for value in values if type(value) is int and value > 0)
