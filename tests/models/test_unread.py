"""A tensor that nothing reads stops the load on every path, unless it is known to be idle."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from halimede import LLM, LoadError
from tests.models.ranks import llm_on_threads
from tests.models.test_loading import edit_tensors, logits, refusal
from tests.pooling.models import make_pooling_model

PATHS = [{}, {"model_impl": "transformers"}]


@pytest.fixture
def model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def with_tensors(model, *names):
    edit_tensors(model, lambda tensors: tensors.update({name: torch.ones(1) for name in names}))
    return model


@pytest.mark.parametrize("settings", PATHS, ids=str)
def test_modelopts_codes_are_never_served_without_their_scales(model, settings):
    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            tensors[f"{name}_scale"] = scale = tensors[name].abs().max().float() / 448
            tensors[name] = (tensors[name].float() / scale).to(torch.float8_e4m3fn)

    before = logits(model, **settings)
    edit_tensors(model, quantize)
    assert "_proj.weight" in refusal(model, **settings)
    about = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": None}}
    (model / "hf_quant_config.json").write_text(json.dumps(about))
    assert torch.cosine_similarity(logits(model, **settings), before, dim=-1).min() > 0.9


@pytest.mark.parametrize("settings", PATHS, ids=str)
@pytest.mark.parametrize(
    "name",
    [
        *("lm_head.bias", "lm_head.weight_scale", "model.norm.bias", "model.embed_tokens.weight_scale"),
        *("model.layers.9.mlp.up_proj.weight", "model.layers.0.self_attn.sinks", "model.embed_norm.weight"),
    ],
)
def test_an_unread_tensor_is_named(model, name, settings):
    assert f"no place for {name}" in refusal(with_tensors(model, name), **settings)


@pytest.mark.parametrize("name", ["model.embed_tokens.weight_scale", "lm_head.bias"])
def test_some_stage_answers_for_each_tensor(model, name):
    with pytest.raises(LoadError, match=f"no place for {name}"), llm_on_threads(with_tensors(model, name), pp=2):
        pass


@pytest.mark.parametrize("settings", PATHS, ids=str)
def test_idle_tensors_change_nothing(model, settings):
    before = logits(model, **settings)
    idle = "model.layers.0.self_attn.rotary_emb.inv_freq", "v_head.summary.weight", "mtp.norm.weight", "visual.x.weight"
    assert torch.equal(logits(with_tensors(model, *idle), **settings), before)


def test_an_encoder_leaves_out_its_other_heads_and_nothing_else(tmp_path):
    make_pooling_model(tmp_path, head="AutoModelForPreTraining", modes=["mean_tokens"])
    LLM(tmp_path, kernels="reference").close()
    assert "no place for bert.embeddings.x" in refusal(with_tensors(tmp_path, "bert.embeddings.x"))


def test_the_files_of_an_earlier_save_are_not_mixed_in(model):
    before, tensors = logits(model), load_file(model / "model.safetensors")
    save_file({name: -each for name, each in tensors.items()}, model / "old.safetensors")
    index = {"weight_map": dict.fromkeys(tensors, "old.safetensors")}
    (model / "model.safetensors.index.json").write_text(json.dumps(index))
    assert torch.equal(logits(model), before)
    (model / "model.safetensors.index.json").unlink()
    (model / "model.safetensors").rename(model / "new.safetensors")
    assert "is in new.safetensors too" in refusal(model)
