"""Shapes that do not divide evenly, and tied heads across stages. The ranks are threads, which start quickly."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from halimede.config.checkpoint import open_checkpoint
from halimede.config.engine import EngineConfig
from halimede.protocol.errors import LoadError
from tests.checkpoints import make_checkpoint
from tests.engine.fakes import Bench, request
from tests.models.ranks import open_ranks
from tests.runner.driver import all_logits, random_tokens

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def logits(model, **layout):
    with open_ranks(model, **layout) as ranks:
        return torch.cat(all_logits(ranks, [random_tokens(40), random_tokens(3, seed=1)], chunk=17))


def edit_tensors(model, edit):
    tensors = load_file(model / "model.safetensors")
    edit(tensors)
    save_file(tensors, model / "model.safetensors")


@pytest.mark.parametrize("head", ["tied and absent", "tied and present", "untied"])
def test_two_stages_of_five_layers_equal_one_with_every_kind_of_head(tmp_path, head):
    model = make_checkpoint(tmp_path, dtype="bfloat16", tie_word_embeddings=head != "untied")
    if head == "tied and present":
        edit_tensors(model, lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].clone()}))
    assert (HEAD in load_file(model / "model.safetensors")) == (head != "tied and absent")
    assert torch.equal(logits(model, pp=2), logits(model))


def test_a_parameter_that_the_last_stage_lacks_stops_the_load(tmp_path):
    model = make_checkpoint(tmp_path, dtype="bfloat16", tie_word_embeddings=False)
    edit_tensors(model, lambda tensors: tensors.pop(HEAD))
    with pytest.raises(LoadError, match=HEAD):
        logits(model, pp=2)


@pytest.mark.parametrize("tp", [2, 3, 4])
def test_1003_tokens_and_two_kv_heads_on_any_number_of_ranks(tiny_model, tp):
    sharded, whole = logits(tiny_model, tp=tp), logits(tiny_model)
    assert sharded.shape == whole.shape == (43, 1003)
    assert (sharded - whole).abs().max() < 1e-3


def test_flat_sampling_stays_within_the_vocabulary(tiny_model):
    with open_ranks(tiny_model, tp=2) as ranks:
        bench = Bench(ranks, open_checkpoint(EngineConfig(model=str(tiny_model))))
        streams = bench.run(*(request([5], 64, temperature=1e6, ignore_eos=True, seed=seed) for seed in range(16)))
    tokens = [token for stream in streams for token in stream.result[0]]
    assert 990 < max(tokens) < 1003
