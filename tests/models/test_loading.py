"""A bad checkpoint stops the load, and the error names the key or file."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from halimede import LLM, SamplingParams
from halimede.protocol.errors import LoadError
from tests.checkpoints import edit_json, make_checkpoint
from tests.runner.driver import all_logits, open_runner, random_tokens


@pytest.fixture
def model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def refusal(model, **settings):
    with pytest.raises(LoadError) as caught, open_runner(model, **settings):
        pass
    return str(caught.value)


def edit_tensors(model, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, model / "model.safetensors")


def logits(model, **settings):
    with open_runner(model, **settings) as runner:
        return all_logits(runner, [random_tokens(20)])[0]


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"rope_parameters": {"rope_type": "spiral", "rope_theta": 1e4}}, "spiral"),
        ({"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4}}, "factor"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"vocab_size": None}, "vocab_size"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"intermediate_size": 128}, "down_proj.weight has shape"),
        ({"num_hidden_layers": 6}, "no tensor model.layers.5."),
        ({"num_hidden_layers": 4}, "no place for model.layers.4."),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
    ],
)
def test_a_bad_config_is_named(model, changes, named):
    edit_json(model / "config.json", **changes)
    assert named in refusal(model)


def test_an_unfilled_parameter_stops_the_load(model):
    edit_tensors(model, lambda tensors: tensors.pop("lm_head.weight"))
    assert "lm_head.weight" in refusal(model)


def test_a_bias_that_the_config_denies_is_not_dropped(model):
    edit_tensors(model, lambda tensors: tensors.update({"model.layers.1.self_attn.q_proj.bias": torch.ones(64)}))
    assert "q_proj.bias" in refusal(model)


@pytest.mark.parametrize("damage", ["truncate", "remove"])
def test_a_damaged_shard_is_named(tmp_path, damage):
    model = make_checkpoint(tmp_path, shard_size="300KB")
    shard = model / max(json.loads((model / "model.safetensors.index.json").read_text())["weight_map"].values())
    if damage == "truncate":
        shard.write_bytes(shard.read_bytes()[:-100])
    else:
        shard.unlink()
    assert shard.name in refusal(model)


def test_a_tied_table_may_be_stored_under_either_name_or_both(tmp_path):
    model = make_checkpoint(tmp_path, tie_word_embeddings=True, dtype="bfloat16")
    expected = logits(model)
    edit_tensors(model, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"].clone()}))
    assert torch.equal(logits(model), expected)
    edit_tensors(model, lambda t: t.pop("model.embed_tokens.weight"))
    assert torch.equal(logits(model), expected)


def test_a_length_past_the_models_limit_needs_permission(model):
    assert "VLLM_ALLOW_LONG_MAX_MODEL_LEN" in refusal(model, max_model_len=2000)
    assert torch.equal(logits(model, max_model_len=2000, allow_long_max_model_len=True), logits(model))


def test_dummy_weights_need_no_file_and_repeat(model):
    (model / "model.safetensors").unlink()
    assert "safetensors" in refusal(model)
    first = logits(model, load_format="dummy")
    assert first.std() > 0 and torch.equal(first, logits(model, load_format="dummy"))


def test_an_end_token_listed_only_in_the_generation_config_stops(model):
    def generate():
        with LLM(str(model), num_blocks=64) as llm:
            return llm.generate([{"prompt_token_ids": [5, 6]}], SamplingParams(temperature=0, max_tokens=8))[0].outputs[
                0
            ]

    tokens = list(generate().token_ids)
    edit_json(model / "generation_config.json", eos_token_id=[2, tokens[3]])
    stopped = generate()
    assert list(stopped.token_ids) == tokens[: tokens.index(tokens[3]) + 1] and stopped.finish_reason == "stop"
