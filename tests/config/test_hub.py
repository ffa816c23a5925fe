"""Models and tokenizers by hub name, with the real client and its real cache."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest

from halimede import LLM, LoadError

OPEN = "from halimede.config.checkpoint import *; print(open_checkpoint(EngineConfig(model={!r})).path)"


def open_elsewhere(name, **variables):
    command = [sys.executable, "-c", OPEN.format(name)]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


@pytest.fixture
def other_cache(smollm2, tmp_path):
    """As vLLM leaves it: the files that it read, and the hub's list of all the others."""
    files = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
    real = Path(huggingface_hub.snapshot_download(smollm2, allow_patterns=files))
    copy = tmp_path / real.parents[1].name
    shutil.copytree(real.parents[1], copy, ignore=shutil.ignore_patterns("blobs", "snapshots", ".no_exist"))
    (snapshot := copy / "snapshots" / real.name).mkdir(parents=True)
    for name in files:
        (snapshot / name).symlink_to(real / name)
    return snapshot, {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}


def test_offline_a_cache_needs_only_what_is_read(smollm2, other_cache):
    snapshot, variables = other_cache
    done = open_elsewhere(smollm2, **variables)
    assert (done.stdout.strip(), done.stderr) == (str(snapshot), "")
    (snapshot / "generation_config.json").unlink()  # without it, the defaults would silently be others
    assert "generation_config.json" in open_elsewhere(smollm2, **variables).stderr.splitlines()[-1]


def test_a_cached_model_prints_nothing(smollm2):
    assert open_elsewhere(smollm2).returncode == 0
    assert open_elsewhere(smollm2).stderr == ""


def test_the_tokenizer_may_be_a_hub_name(tiny_model, smollm2):
    with LLM(tiny_model, tokenizer=smollm2) as llm:
        assert llm.tokenize("Hello world") == [19556, 905]


@pytest.mark.parametrize(
    ("with_weights", "cause"), [(True, "has no adapter_model"), (False, "base model cannot be had")]
)
def test_a_folder_with_half_an_adapter_is_refused(tiny_model, tmp_path, with_weights, cause):
    if with_weights:
        shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True)
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(LoadError, match=cause):
        LLM(tmp_path)
