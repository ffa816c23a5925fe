"""Packed weights are kept for the next start, and never served stale or damaged."""

import os
import shutil

import pytest
import torch

from halimede.kernels.cpu.linear import weight_cache
from tests.models.test_loading import edit_tensors, logits, refusal


@pytest.fixture
def kept(tmp_path, monkeypatch):
    """Lists the cache's files."""
    monkeypatch.setattr(weight_cache, "cache_home", lambda: tmp_path)
    monkeypatch.setattr(weight_cache, "SMALLEST_BYTES", 0)
    return lambda: sorted((tmp_path / "weights").glob("*"))


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_a_second_start_packs_nothing_and_gives_the_same_bits(tiny_model, kept, monkeypatch, quantization):
    first = logits(tiny_model, quantization=quantization)
    monkeypatch.setattr("halimede.kernels.matrices.MatrixStore.pack", None)
    assert torch.equal(logits(tiny_model, quantization=quantization), first) and len(kept()) == 1


def test_changed_weights_and_settings_are_packed_again(tiny_model, tmp_path, kept):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    first = logits(model)
    assert not torch.equal(logits(model, quantization="int8"), first)
    edit_tensors(model, lambda tensors: tensors["lm_head.weight"].neg_())
    assert torch.allclose(logits(model), -first, atol=1e-5) and len(kept()) == 3


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-5], lambda data: b"", lambda data: data[:200_000] + bytes(4096) + data[204_096:]],
    ids=["cut short", "empty", "a zeroed page"],
)
def test_a_damaged_file_changes_nothing_and_is_replaced(tiny_model, kept, damage):
    first = logits(tiny_model)
    (file,) = kept()
    whole = file.read_bytes()
    file.write_bytes(damage(whole))
    assert torch.equal(logits(tiny_model), first) and torch.equal(logits(tiny_model), first)
    assert file.read_bytes() == whole


def test_the_oldest_file_makes_room_and_a_model_past_the_limit_is_not_kept(tiny_model, kept, monkeypatch):
    logits(tiny_model)
    (old,) = kept()
    monkeypatch.setenv(weight_cache.LIMIT_VARIABLE, str(old.stat().st_size / 2**30))
    logits(tiny_model, quantization="int8")
    (new,) = kept()
    logits(tiny_model, dtype="float32")
    assert kept() == [new] and new != old


def test_a_load_that_fails_leaves_nothing(tiny_model, tmp_path, kept):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    edit_tensors(model, lambda tensors: tensors.pop("model.layers.4.mlp.up_proj.weight"))
    refusal(model)
    assert not kept()


def test_a_cache_that_cannot_be_written_does_not_stop_the_start(tiny_model, tmp_path, kept):
    (tmp_path / "weights").write_text("")
    assert logits(tiny_model).isfinite().all()


def test_only_its_own_files_are_evicted(tiny_model, tmp_path, kept, monkeypatch):
    logits(tiny_model)
    (old,) = kept()
    theirs = [old.with_name(name) for name in ("model.safetensors", "0" * 32, "download.part")]
    for file in theirs:
        file.write_bytes(bytes(100_000))
        os.utime(file, (0, 0))
    monkeypatch.setenv(weight_cache.LIMIT_VARIABLE, str(1.1 * old.stat().st_size / 2**30))
    logits(tiny_model, quantization="int8")
    assert not old.exists() and all(file.exists() for file in theirs) and len(kept()) == 4


def test_settings_that_need_other_matrices_never_get_those_that_are_kept(family, kept, monkeypatch):
    model, _ = family("glm_moe_dsa")  # up to a context of 40, it loads no indexer
    found = [logits(model, max_model_len=length) for length in (32, 64, 64, 32)]
    monkeypatch.setenv(weight_cache.LIMIT_VARIABLE, "0")
    short, long = (logits(model, max_model_len=length) for length in (32, 64))
    assert all(map(torch.equal, found, (short, long, long, short)))


def test_a_model_that_cannot_fit_is_not_written_at_all(tiny_model, kept, monkeypatch):
    monkeypatch.setenv(weight_cache.LIMIT_VARIABLE, "0.00001")
    monkeypatch.setattr(weight_cache.WeightCache, "_write", None)
    assert logits(tiny_model).isfinite().all() and not kept()
