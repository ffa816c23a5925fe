"""Which class runs a checkpoint, and under which layouts."""

from halimede.config.checkpoint import Checkpoint
from halimede.config.engine import EngineConfig
from halimede.config.pooling import is_encoder
from halimede.config.quantization import stored_quantization
from halimede.config.vision import VISION_FAMILIES, vision_class
from halimede.models.bert import Bert, MPNet, Roberta
from halimede.models.decoder import Decoder
from halimede.models.deepseek import DeepseekV2, DeepseekV3, Glm4MoeLite
from halimede.models.deepseek_sparse import DeepseekV32, GlmMoeDsa
from halimede.models.deepseek_v4 import DeepseekV4
from halimede.models.gemma import BidirectionalGemma3, Gemma3
from halimede.models.gemma4 import Gemma4
from halimede.models.glm import Glm, Glm4, Glm4Moe
from halimede.models.gpt2 import Gpt2
from halimede.models.gpt_oss import GptOss
from halimede.models.granite_hybrid import GraniteHybrid
from halimede.models.internlm import InternLm3
from halimede.models.llama import Llama
from halimede.models.llama4 import Llama4
from halimede.models.minicpm import Fm9g7b, MiniCpm
from halimede.models.minimax import MiniMaxM2
from halimede.models.mistral import Ministral3, Mistral, Mixtral
from halimede.models.modernbert import ModernBert
from halimede.models.nemotron import NemotronH
from halimede.models.nomic import NomicBert
from halimede.models.phi import Phi3
from halimede.models.qwen import Qwen2, Qwen3, Qwen3Moe
from halimede.models.qwen3_5 import Qwen3_5, Qwen3_5Moe, Qwen3Next
from halimede.protocol.errors import LoadError

FAMILIES: dict[str, type[Decoder]] = {
    "llama": Llama,
    "mistral": Mistral,
    "ministral": Mistral,
    "ministral3": Ministral3,
    "mixtral": Mixtral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "qwen3_5_text": Qwen3_5,
    "qwen3_5_moe_text": Qwen3_5Moe,
    "qwen3_next": Qwen3Next,
    "deepseek_v2": DeepseekV2,
    "deepseek_v3": DeepseekV3,
    "kimi_k2": DeepseekV3,
    "deepseek_v32": DeepseekV32,
    "deepseek_v4": DeepseekV4,
    "glm_moe_dsa": GlmMoeDsa,
    "glm4_moe_lite": Glm4MoeLite,
    "gemma3_text": Gemma3,
    "gemma4_text": Gemma4,
    "llama4_text": Llama4,
    "minimax_m2": MiniMaxM2,
    "nemotron_h": NemotronH,
    "granitemoehybrid": GraniteHybrid,
    "gpt_oss": GptOss,
    "phi3": Phi3,
    "internlm3": InternLm3,
    "gpt2": Gpt2,
    "glm": Glm,
    "glm4": Glm4,
    "glm4_moe": Glm4Moe,
    "minicpm": MiniCpm,
    "fm9g": MiniCpm,
    "fm9g7b": Fm9g7b,
}
TEXT_HALVES: dict[str, type[Decoder]] = {"llama4": Llama4, "kimi_k25": DeepseekV3}
"""Of models whose image encoders are not run."""
ENCODER_FAMILIES: dict[str, type[Decoder]] = {
    "bert": Bert,
    **dict.fromkeys(("roberta", "xlm-roberta", "camembert"), Roberta),
    "mpnet": MPNet,
    "nomic_bert": NomicBert,
    "modernbert": ModernBert,
    "gemma3_text": BidirectionalGemma3,
}
_OTHER_HEADS = ("Classification", "QuestionAnswering", "MaskedLM", "RewardModel")


def check_supported(checkpoint: Checkpoint) -> None:
    """Refuse what no path can run, from config.json alone."""
    config = checkpoint.config
    stored_quantization(checkpoint)
    if config.get("is_encoder_decoder"):
        raise checkpoint.refusal("it has an encoder, and encoder-decoder models are not served")
    if checkpoint.pooling:
        if _find(checkpoint) is None:
            raise checkpoint.refusal(f"pooling needs a native decoder, or one of {', '.join(ENCODER_FAMILIES)}")
        return
    if is_encoder(config):
        raise checkpoint.refusal("it is an encoder, and cannot generate; for its vectors, give --convert embed")
    names = config.get("architectures")
    if isinstance(names, list) and names and all(str(name).endswith(_OTHER_HEADS) for name in names):
        raise checkpoint.refusal("its head does not predict the next token")


def is_native(config: EngineConfig, checkpoint: Checkpoint) -> bool:
    """Trusted code in a checkpoint wins over the family that it names, as in transformers, unless all ship some."""
    found = _find(checkpoint)
    if found is None or config.model_impl == "transformers":
        return False
    if checkpoint.config.get("model_type") in VISION_FAMILIES:  # on transformers' code it would lose its images
        return True
    return found.ships_code or not (config.trust_remote_code and has_own_code(checkpoint))


def has_own_code(checkpoint: Checkpoint) -> bool:
    classes = checkpoint.config.get("auto_map")
    return isinstance(classes, dict) and "AutoModelForCausalLM" in classes


def family(checkpoint: Checkpoint) -> type[Decoder]:
    check_supported(checkpoint)
    if (found := _find(checkpoint)) is None:
        raise checkpoint.refusal(f"it is none of the native families, {', '.join([*FAMILIES, *VISION_FAMILIES])}")
    return found


def check_layout(checkpoint: Checkpoint, tp: int, pp: int) -> None:
    """Refuse a layout that would leave a rank with nothing. No weights are read."""
    config = family(checkpoint).config_class.read(checkpoint.text_config)
    heads, layers = config.most_ranks, len(config.stage_starts)
    if tp > heads:
        raise LoadError(f"tensor_parallel_size: {tp} is too many for {heads} heads; the choices are 1 to {heads}")
    if pp > layers:
        raise LoadError(f"pipeline_parallel_size: {pp} is too many for {layers} layers; the choices are 1 to {layers}")


def _find(checkpoint: Checkpoint) -> type[Decoder] | None:
    kind = checkpoint.config.get("model_type")
    if kind is None and checkpoint.config.get("architectures") == ["MiniCPMForCausalLM"]:  # as MiniCPM4 has it
        kind = "minicpm"
    found = (ENCODER_FAMILIES if is_encoder(checkpoint.config) else FAMILIES | TEXT_HALVES).get(str(kind))
    if str(kind) in VISION_FAMILIES:
        found = vision_class(VISION_FAMILIES[str(kind)].model)
    return found.variant(checkpoint.text_config) if found and found.follows(checkpoint.text_config) else None
