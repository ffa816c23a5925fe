"""An FP8 cache under a checkpoint's scales."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from halimede.protocol.errors import LoadError
from tests.gpu.toy import Toy

pytestmark = pytest.mark.gpu
GAIN = 2048.0  # far beyond E4M3's 448


def with_large_keys_and_values(folder, device, names, scale=GAIN):
    """The same model: queries and outputs are smaller by as much."""
    toy = Toy(folder, device)
    weights = load_file(folder / "model.safetensors")
    for layer in (f"model.layers.{index}.self_attn." for index in range(2)):
        for name, factor in ("k", GAIN), ("v", GAIN), ("q", 1 / GAIN), ("o", 1 / GAIN):
            weights[f"{layer}{name}_proj.weight"] *= factor
        weights |= {layer + name: torch.tensor(scale) for name in names}
    save_file(weights, folder / "model.safetensors")
    return toy


@pytest.mark.parametrize(
    ("kernels", "names"),
    [
        ("gpu", ["k_scale", "v_scale"]),  # compressed-tensors
        ("reference", ["k_proj.k_scale", "v_proj.v_scale"]),  # ModelOpt
        ("reference", ["kv_scale"]),
        ("reference", []),
    ],
    ids=str,
)
def test_values_beyond_its_range_survive_only_with_the_scales(device, tmp_path, kernels, names):
    toy = with_large_keys_and_values(tmp_path, device, names)
    error, _ = device.run(toy.error, {"kv_cache_dtype": "fp8", "kernels": kernels})
    assert (error < 0.3) == bool(names)


def test_a_scale_of_zero_is_refused(device, tmp_path):
    toy = with_large_keys_and_values(tmp_path, device, ["kv_scale"], scale=0.0)
    with pytest.raises(LoadError, match="kv_scale must be positive"):
        device.run(toy.error, {"kv_cache_dtype": "fp8"})
