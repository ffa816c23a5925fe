"""Which class runs a checkpoint, and under which layouts."""

from halimede.config.checkpoint import Checkpoint
from halimede.models.decoder import Decoder
from halimede.models.glm import Glm, Glm4
from halimede.models.gpt2 import Gpt2
from halimede.models.llama import Llama
from halimede.models.minicpm import Fm9g7b, MiniCpm
from halimede.models.mistral import Mistral, Mixtral
from halimede.models.qwen import Qwen2, Qwen3, Qwen3Moe
from halimede.protocol.errors import LoadError

FAMILIES: dict[str, type[Decoder]] = {
    "llama": Llama,
    "mistral": Mistral,
    "ministral": Mistral,
    "mixtral": Mixtral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "gpt2": Gpt2,
    "glm": Glm,
    "glm4": Glm4,
    "minicpm": MiniCpm,
    "fm9g": MiniCpm,
    "fm9g7b": Fm9g7b,
}


def family(checkpoint: Checkpoint) -> type[Decoder]:
    config, file = checkpoint.config, checkpoint.path / "config.json"
    if config.get("quantization_config"):
        raise LoadError(f"{file}: quantization_config is not supported; use --quantization int8 on the 16-bit model")
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise LoadError(
            f"{file}: model_type {kind!r} (architectures {config.get('architectures')}) is not supported; "
            f"the choices are {', '.join(FAMILIES)}"
        )
    return FAMILIES[kind]


def check_layout(checkpoint: Checkpoint, tp: int, pp: int) -> None:
    """Refuse a layout that would leave a rank with nothing. No weights are read."""
    shape = family(checkpoint).shape_type.read(checkpoint.text_config)
    heads, layers = shape.num_attention_heads, shape.num_hidden_layers
    if tp > heads:
        raise LoadError(f"tensor_parallel_size: {tp} is too many for {heads} heads; the choices are 1 to {heads}")
    if pp > layers:
        raise LoadError(f"pipeline_parallel_size: {pp} is too many for {layers} layers; the choices are 1 to {layers}")
