import json
from dataclasses import replace

import pytest
from safetensors import safe_open

from halimede.measure.roofline import ModelCost, shares


def test_weight_bytes_are_those_of_the_checkpoints_matrices(tiny_model):
    config = json.loads((tiny_model / "config.json").read_text())
    with safe_open(tiny_model / "model.safetensors", "np") as file:
        shapes = [file.get_slice(name).get_shape() for name in file.keys()]  # noqa: SIM118 (not a dict)
    weights = sum(shape[0] * shape[1] for shape in shapes if len(shape) == 2)
    assert ModelCost.of(config, {"dtype": "auto"}).weight_bytes == 2 * weights
    assert ModelCost.of(config, {"dtype": "float32", "quantization": "int8"}).weight_bytes == weights
    assert ModelCost.of(config, {}, on_cpu=True).compact and not ModelCost.of(config, {}).compact
    assert ModelCost.of(config | {"num_local_experts": 8}, {}) is None


def test_each_step_is_bound_by_the_slower_of_memory_and_arithmetic():
    cost = ModelCost(body=900, head=100, tied=True, attention=5, weight_size=2, kv_bytes=10)
    steps = cost.steps(streams=2, input_len=3, output_len=2)
    prompt_flops = 3 * 2 * 900 + 2 * 100 + 4 * 5 * (1 + 2 + 3)
    assert steps == [(2000, 2 * prompt_flops), (2000 + 2 * 4 * 10, 2 * (2 * 1000 + 4 * 5 * 4))]
    assert replace(cost, compact=True).steps(1, 1, 1)[0][0] == 1500
    assert shares([(10, 400), (30, 100)], limits=(10, 100), seconds=10) == pytest.approx(
        {"bandwidth_share": 0.4, "flop_share": 0.5, "limit_share": 0.7}
    )
