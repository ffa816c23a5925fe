"""Models and tokenizers by hub name, with the real client and its real cache."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from halimede import LLM, LoadError
from tests.checkpoints import edit_json, make_checkpoint
from tests.mirror import mirror
from tests.models.quantized.conftest import SHAPE
from tests.models.quantized.producers import write_gguf

OPEN = "from halimede.config.checkpoint import *; print(open_checkpoint(EngineConfig(model={!r}, **{})).path)"
NAME, OFFLINE = "some/model", {"HF_HUB_OFFLINE": "1"}


def run_elsewhere(code, variables):
    """The hub's client reads its variables when it is imported."""
    return subprocess.run([sys.executable, "-c", code], env=os.environ | variables, capture_output=True, text=True)


def open_elsewhere(name, variables=None, **settings):
    return run_elsewhere(OPEN.format(name, settings), variables or {})


@pytest.fixture
def hub(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "repository")
    with mirror(folder, tmp_path / "cache") as served:
        served.folder, served.variables["HALIMEDE_CACHE"] = folder, str(tmp_path / "own")
        yield served


def fetched(hub, name=NAME, **settings):
    done = open_elsewhere(name, hub.variables, **settings)
    assert done.returncode == 0, done.stderr
    return Path(done.stdout.strip())


def cause(hub, name=NAME, **variables):
    return open_elsewhere(name, hub.variables | variables).stderr.splitlines()[-1]


SMALL = {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"}
INDEX = json.dumps({"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}})
OWN_CODE = {"own.py": "from .part import x", "part.py": "", "unused.py": ""}


@pytest.mark.parametrize(
    ("stored", "settings", "wanted"),
    [
        ({"model.safetensors": "", "pytorch_model.bin": "", "own.py": ""}, {}, {"model.safetensors"}),
        ({"pytorch_model.bin": "", "training_args.bin": ""}, {}, {"pytorch_model.bin"}),
        (
            {"model.safetensors.index.json": INDEX} | {f"model-{number}.safetensors": "" for number in (1, 2, 3)},
            {},
            {"model.safetensors.index.json", "model-1.safetensors", "model-2.safetensors"},
        ),
        (OWN_CODE, {"trust_remote_code": True, "load_format": "dummy"}, {"own.py", "part.py"}),
    ],
    ids=["single", "pickle", "shards", "code"],
)
def test_only_what_is_needed_is_fetched_and_without_a_listing(hub, stored, settings, wanted):
    (hub.folder / "model.safetensors").unlink()
    edit_json(hub.folder / "config.json", auto_map={"AutoModelForCausalLM": "own.Model"})
    for name, text in stored.items():
        (hub.folder / name).write_text(text or name)
    assert {file.name for file in fetched(hub, **settings).iterdir()} == SMALL | wanted


def test_offline_a_cache_needs_only_what_is_read(hub):
    snapshot = fetched(hub)
    shutil.rmtree(marks := snapshot.parents[1] / ".no_exist")  # as another program leaves it
    done = open_elsewhere(NAME, hub.variables | OFFLINE)
    assert (done.stdout.strip(), done.stderr) == (str(snapshot), "")
    (snapshot / "generation_config.json").unlink()  # without it, the defaults would silently be others
    assert "generation_config.json is not in the cache" in cause(hub, **OFFLINE)
    (hub.folder / "generation_config.json").unlink()
    assert fetched(hub) == snapshot and (marks / snapshot.name / "generation_config.json").exists()
    assert open_elsewhere(NAME, hub.variables | OFFLINE).returncode == 0


def test_a_file_that_could_not_be_fetched_is_reported_with_the_cause(hub):
    hub.failing = {"generation_config.json": 403}
    assert re.search("generation_config.json .* could not be fetched: 403", cause(hub))
    hub.failing = {"model.safetensors": 403}  # the small files are in the cache by now
    assert re.search("model.safetensors .* could not be fetched: 403", cause(hub))


def test_a_model_is_refused_from_its_config_or_header_before_its_weights_come(hub, tmp_path):
    edit_json(hub.folder / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    source = make_checkpoint(tmp_path / "source", **SHAPE)
    file, _ = write_gguf(source, hub.folder, "F32", more=lambda writer: writer.add_causal_attention(False))
    with file.open("ab") as padded:
        padded.truncate(64 << 20)
    code = f"from halimede import *\nfor name in {[NAME, f'{NAME}/{file.name}']}:\n try: LLM(name)\n"
    first, second = run_elsewhere(code + " except LoadError as error: print(error)", hub.variables).stdout.splitlines()
    assert "bitsandbytes" in first and "model.safetensors" not in hub.sent
    assert "attention.causal" in second and hub.sent[file.name] < 32 << 20


def test_only_a_gguf_type_needs_the_listing(hub, tmp_path):
    source = make_checkpoint(tmp_path / "source", **SHAPE)
    first, _ = write_gguf(source, hub.folder, "Q4_0", most_tensors=10)
    write_gguf(source, hub.folder, "Q8_0")
    assert re.search("could not be listed.*404.*name the file itself", cause(hub, f"{NAME}:Q4_0"))
    hub.lists = True
    header = fetched(hub, f"{NAME}:q4_0")
    assert {name for name in hub.sent if name} == {first.name.replace("1-of", f"{n}-of") for n in (1, 2, 3)}
    hub.lists = False
    assert fetched(hub, f"{NAME}/{first.name}") == fetched(hub, f"{NAME}:Q4_0") == header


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
