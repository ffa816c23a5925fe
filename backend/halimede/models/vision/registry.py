"""The families that see images, by `model_type`."""

from halimede.models.decoder import Decoder
from halimede.models.vision.gemma3 import Gemma3VL
from halimede.models.vision.idefics3 import Idefics3
from halimede.models.vision.mistral3 import Mistral3
from halimede.models.vision.qwen2_5_vl import Qwen2_5VL
from halimede.models.vision.qwen3_5 import Qwen3_5VL, Qwen3_5VLMoe
from halimede.models.vision.qwen3_vl import Qwen3VL, Qwen3VLMoe

VISION_FAMILIES: dict[str, type[Decoder]] = {
    "idefics3": Idefics3,
    "smolvlm": Idefics3,
    "qwen2_5_vl": Qwen2_5VL,
    "qwen3_vl": Qwen3VL,
    "qwen3_vl_moe": Qwen3VLMoe,
    "qwen3_5": Qwen3_5VL,
    "qwen3_5_moe": Qwen3_5VLMoe,
    "mistral3": Mistral3,
    "gemma3": Gemma3VL,
}
