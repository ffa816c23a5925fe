"""`--quantization` for a 16-bit checkpoint: the format that each named matrix gets."""

import re

import torch

from halimede.kernels.weights.formats import Part
from halimede.kernels.weights.quantize import to_fp8, to_int8, to_searched, to_zero_points

# Few weights, and each matters: routers, gates, positions, and what expands a latent.
SMALL = re.compile(
    r"(\.gate|router|router\.(proj|layer)|weights_proj|shared_expert_gate|in_proj_(a|b|ba)|wpe|kv_b_proj|compressor\.w\w+)\.weight$|hc_\w*fn$"
)
TABLES = re.compile(r"embed_tokens|backbone\.embeddings|lm_head|wte|^(embed|head)\.weight")


def quantize(method: str, dtype: torch.dtype, layers: int, tied: bool, name: str, weight: torch.Tensor) -> Part:
    weight = weight.to(dtype)
    if name.endswith("_embeddings.weight"):  # an encoder's tables are only looked up
        return weight
    if method == "int8":
        return to_int8(weight)
    if SMALL.search(name):
        return weight
    if method == "fp8":
        return to_fp8(weight)
    if method == "awq":  # for dummy weights
        return to_zero_points(weight)
    bits = _bits(name, layers, tied)
    return to_searched(weight, bits, mins=bits == 4)


def _bits(name: str, layers: int, tied: bool) -> int:
    if TABLES.search(name):
        return 6 if tied or "head" in name else 4
    layer = int(found[1]) if (found := re.search(r"\.(\d+)\.", name)) else 0
    if "v_proj" in name:
        return 6
    return 5 if re.search(r"down_proj|\.w2\.|mlp\.c_proj", name) and not layers / 4 <= layer < layers * 7 / 8 else 4
