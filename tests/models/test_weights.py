"""Older .bin checkpoints."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from halimede.protocol.errors import LoadError
from tests.models.ranks import open_ranks
from tests.runner.driver import all_logits, random_tokens


class Trap:
    """Unpickling it without weights_only would create a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.fixture
def tensors(tiny_model):
    return load_file(tiny_model / "model.safetensors")


@pytest.fixture
def bare(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))


def logits(model, **settings):
    with open_ranks(model, **settings) as ranks:
        return all_logits(ranks, [random_tokens(20)])[0]


@pytest.mark.parametrize("zipped", [True, False])
def test_one_bin_file(tiny_model, tensors, bare, zipped):
    torch.save(tensors, bare / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    assert torch.equal(logits(bare), logits(tiny_model))
    with pytest.raises(LoadError, match="load_format"):
        logits(bare, load_format="safetensors")


def test_bin_shards_on_two_ranks(tiny_model, tensors, bare):
    files = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        torch.save({name: tensor for name, tensor in tensors.items() if files[name] == file}, bare / file)
    (bare / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    assert torch.equal(logits(bare, tp=2), logits(tiny_model, tp=2))
    (bare / "pytorch_model-1.bin").unlink()
    with pytest.raises(LoadError, match=r"pytorch_model-1\.bin: missing"):
        logits(bare)


@pytest.mark.parametrize("model_impl", ["auto", "transformers"])
def test_code_in_a_bin_file_does_not_run(tensors, bare, model_impl):
    torch.save(tensors | {"extra": Trap(bare / "ran")}, bare / "pytorch_model.bin")
    with pytest.raises(LoadError, match=r"pytorch_model\.bin: .*more than tensors"):
        logits(bare, model_impl=model_impl, trust_remote_code=True)
    assert not (bare / "ran").exists()


def test_integer_weights_and_an_empty_gguf_are_refused(tensors, bare):
    (bare / "model.gguf").touch()
    with pytest.raises(LoadError, match="not valid GGUF"):
        logits(bare)
    torch.save(tensors | {"lm_head.weight": tensors["lm_head.weight"].to(torch.int8)}, bare / "pytorch_model.bin")
    with pytest.raises(LoadError, match=r"lm_head\.weight is torch\.int8"):
        logits(bare)
