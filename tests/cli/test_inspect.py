"""halimede inspect agrees with the loader, and needs no weights."""

import json
import shutil

import pytest

from halimede import LLM, LoadError
from halimede.cli import main
from tests.checkpoints import edit_json, make_checkpoint
from tests.models.quantized.conftest import SHAPE
from tests.models.quantized.producers import compressed_tensors, write_gguf
from tests.processing.replies.families import FAMILIES
from tests.runner.driver import open_runner


def inspect(capsys, model, *flags):
    status = main(["inspect", str(model), "--json", *flags])
    found = json.loads(capsys.readouterr().out)
    assert status == (not found["runs"])
    return found


def without_weights(model, folder, **changes):
    copy = shutil.copytree(model, folder / "small", ignore=shutil.ignore_patterns("*.safetensors"))
    edit_json(copy / "config.json", **changes)
    return copy


@pytest.mark.parametrize(("stored", "tied"), [("float32", False), ("W4A16", False), ("gguf", False), ("gguf", True)])
def test_its_sizes_are_those_of_the_loaded_model(capsys, tmp_path, stored, tied):
    model = make_checkpoint(tmp_path / "source", **SHAPE | {"tie_word_embeddings": tied})
    if stored == "gguf":
        model = write_gguf(model, tmp_path / "files", "Q8_0")[0]
    elif stored == "W4A16":
        model = compressed_tensors(model, tmp_path, stored)[0]
    found = inspect(capsys, model if stored == "gguf" else without_weights(model, tmp_path))
    assert found["runs"] and found["native"] and found["batched"] and found["layout"]["tensor_parallel_size"] == 1
    assert {"float32": "float32", "W4A16": "int4", "gguf": "Q8_0"}[stored] in found["formats"]
    with open_runner(model, kv_cache_dtype="auto") as runner:
        assert found["weight_bytes"] == pytest.approx(runner.footprint.weight_bytes, rel=0.1)
        assert 16 * found["token_bytes"] == runner.model.kernels.layout.block_bytes


@pytest.mark.parametrize(("kind", "batched"), [("gpt_neox", True), ("bloom", False)])
def test_a_model_on_transformers_code(capsys, tmp_path, kind, batched):
    found = inspect(capsys, without_weights(make_checkpoint(tmp_path / "model", kind), tmp_path))
    assert (found["runs"], found["native"], found["batched"]) == (True, False, batched)


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "nobody"},
        {"quantization_config": {"quant_method": "bitsandbytes"}},
        {"rope_parameters": {"rope_type": "yarn", "factor": "x"}},
        {"num_key_value_heads": 3},
    ],
    ids=range(4),
)
def test_it_refuses_in_the_loaders_words(capsys, tiny_model, tmp_path, changes):
    edit_json((model := shutil.copytree(tiny_model, tmp_path / "model")) / "config.json", **changes)
    with pytest.raises(LoadError) as refusal:
        LLM(model)
    found = inspect(capsys, model)
    assert (found["runs"], found["native"], found["batched"]) == (False, False, False)
    assert found["reason"] == str(refusal.value)


def test_it_names_the_parsers_and_says_when_nothing_fits(capsys, tiny_model, tmp_path):
    model = without_weights(tiny_model, tmp_path, intermediate_size=1 << 32)
    edit_json(model / "tokenizer_config.json", chat_template=FAMILIES["gemma4"].template)
    assert main(["inspect", str(model)]) == 0
    lines = dict(line.split("  ", 1) for line in capsys.readouterr().out.splitlines())
    assert lines["tool calls"].strip() == lines["reasoning"].strip() == "gemma4" and "not on this host" in lines["fits"]


def test_it_knows_the_flags_that_need_a_native_family(capsys, tiny_model):
    found = inspect(capsys, tiny_model, "--model-impl=transformers", "--batch-invariant")
    assert "batch_invariant: needs a native family" in found["reason"]
