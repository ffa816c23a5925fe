"""The families that see images, by `model_type`."""

from halimede.models.decoder import Decoder
from halimede.models.vision.idefics3 import Idefics3
from halimede.models.vision.qwen3_vl import Qwen3VL

VISION_FAMILIES: dict[str, type[Decoder]] = {
    "idefics3": Idefics3,
    "smolvlm": Idefics3,
    "qwen3_vl": Qwen3VL,
}
