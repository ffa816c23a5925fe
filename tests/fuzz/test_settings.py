"""Whatever a file or a flag holds, its reader gives settings or a LoadError."""

import argparse
import json
from contextlib import suppress

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from halimede import cli
from halimede.cli.launch_line import launch_config
from halimede.config import vllm
from halimede.config.cards import profiles, read_card
from halimede.config.checkpoint import open_checkpoint
from halimede.config.engine import EngineConfig
from halimede.config.flags import add_engine_flags, engine_config
from halimede.config.kv_transfer import read_transfer
from halimede.config.layout import plan_layout
from halimede.config.lora import named_adapters
from halimede.config.repository import read_model
from halimede.config.speculation import read_speculation
from halimede.config.vision import VISION_FAMILIES
from halimede.models.registry import FAMILIES, check_layout
from halimede.processing.input_processor import sampling_defaults
from halimede.protocol.errors import LoadError
from tests.fuzz.values import EDGES, damaged, fuzz, mutants
from tests.servers import ROOT

MODEL_JSON = {"model": "m", "device_ids": [[0, 1]], "tensor_parallel_size": 2, "limit_mm_per_prompt": {"image": 2}}
MINDIE = json.loads((ROOT / "configs/mindie/tritonModels/smollm2/config.json").read_text())
MINDIE_KEYS = ["npuMemSize", "truncation", "npuDeviceIds", "ModelConfig", "inferMode", "prefillPolicyType"]
PARAMETERS = ["engine_config_path", "model_instance_number", "npu_device_ids", "device_ids"]
CARD = {
    "version": 1,
    "max_tokens": 8,
    "top_p": 0.9,
    "sut": {"device": "cpu", "command": ["vllm", "serve", "/model", "--port", 80], "env": {"A": "b"}},
    "ref": {"command": "A=b python -m vllm --model=/model", "env": [{"name": "A", "value": "b"}]},
}
CONFIG = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "eos_token_id": [2],
    "architectures": ["LlamaForCausalLM"],
    "rope_scaling": {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 64},
}
CONFIGS = [CONFIG | {"model_type": family} for family in FAMILIES | VISION_FAMILIES]
CONFIG_KEYS = ["num_key_value_heads", "sliding_window", "layer_types", "quantization_config", "text_config", "n_head"]
GENERATION = {"eos_token_id": 2, "temperature": 0.7, "top_k": 5}

words = st.sampled_from([str(edge) for edge in EDGES]) | st.text(max_size=6)


def files(documents, more_keys=()):
    valid = json.dumps(documents[0]).encode()
    whole = mutants(documents, more_keys).map(lambda document: json.dumps(document).encode())
    return st.one_of(whole, whole, whole, damaged(valid))


def usable(config):
    """The launcher passes settings to Triton's stub, and that to the ranks, as JSON."""
    assert EngineConfig(**json.loads(config.model_dump_json(exclude_unset=True))) == config
    plan_layout(config)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("1")


def test_the_documents_that_are_mutated_are_valid(tmp_path):
    for name, document in {
        "model.json": MODEL_JSON,
        "m.json": MINDIE,
        "c.yaml": CARD,
        "config.json": CONFIGS[0],
    }.items():
        (tmp_path / name).write_text(json.dumps(document))
    usable(read_model(tmp_path, {})[0])
    usable(read_model(tmp_path, {"engine_config_path": str(tmp_path / "m.json")})[0])
    assert read_card(tmp_path / "c.yaml").ref.model == "/model"
    check_layout(open_checkpoint(EngineConfig(model=str(tmp_path))), 2, 2)


@fuzz(200)
@given(files([MODEL_JSON], EngineConfig.model_fields))
def test_model_json(folder, data):
    (folder / "model.json").write_bytes(data)
    with suppress(LoadError):
        usable(read_model(folder, {})[0])


@fuzz(150)
@given(files([MINDIE], MINDIE_KEYS))
def test_mindie_json(folder, data):
    (folder / "mindie.json").write_bytes(data)
    with suppress(LoadError):
        usable(read_model(folder, {"engine_config_path": str(folder / "mindie.json")})[0])


@fuzz(150)
@given(st.dictionaries(st.sampled_from(PARAMETERS), words, min_size=1, max_size=2))
def test_parameters_of_config_pbtxt(folder, parameters):
    (folder / "model.json").write_text('{"model": "m"}')
    with suppress(LoadError):
        usable(read_model(folder, parameters)[0])


_PARSER = argparse.ArgumentParser()
add_engine_flags(_PARSER)
_FLAGS = [name.replace("_", "-") for name, field in EngineConfig.model_fields.items() if field.annotation is not bool]


@fuzz(300)
@given(st.dictionaries(st.sampled_from(_FLAGS), words, min_size=1, max_size=2))
def test_flags(flags):
    with suppress(LoadError):
        usable(engine_config(_PARSER.parse_args(["m", *(f"--{name}={value}" for name, value in flags.items())])))


@fuzz(100)
@given(
    mutants([CARD], ["label", "api", "top_k", "sut_config"]).map(yaml.safe_dump).map(str.encode)
    | damaged(profiles()[0].read_bytes())
)
def test_cards(folder, data):
    (folder / "card.yaml").write_bytes(data)
    with suppress(LoadError):
        launch = read_card(folder / "card.yaml").serving()
        text = "".join([launch.model or "", *launch.flags, *launch.env.values()])
        assert b"\0" not in text.encode()  # they become a process's arguments and environment


@fuzz(250)
@given(files(CONFIGS, CONFIG_KEYS), st.just(GENERATION) | mutants([GENERATION]), st.sampled_from([None, 200]))
def test_config_json(folder, data, generation, length):
    (folder / "config.json").write_bytes(data)
    (folder / "generation_config.json").write_text(json.dumps(generation))
    settings = EngineConfig(model=str(folder), max_model_len=length)
    with suppress(LoadError):
        checkpoint = open_checkpoint(settings)
        assert type(checkpoint.vocab_size) is type(checkpoint.max_model_len) is int
        sampling_defaults(settings, checkpoint)
        check_layout(checkpoint, 2, 2)


LINE = [
    *("m", "--served-model-name", "a", "b", "--max_model_len", "4k", "--limit-mm-per-prompt.image", "2", "-cc.x=y"),
    *("--hf-overrides.architectures+", "A,B", "--lora-modules", "a=/x", "--task", "generate", "--tensor-par", "1"),
    *("--media-io-kwargs", '{"video": {"fps": 1}}', "--spec-method", "ngram", "--allowed-origins", '["*"]'),
]
YAML = {"max-model-len": "4k", "served-model-name": ["a", "b"], "enforce-eager": True, "hf-overrides": {"a": 1}}
_LAUNCH_FLAGS = ["--" + name for name in (*vllm.ARGUMENTS, *EngineConfig.model_fields)]


def launch(words):
    config = launch_config(cli.parse(["serve", *words]))
    usable(config), named_adapters(config), read_speculation(config), read_transfer(config)


@fuzz(150)
@given(mutants([LINE]), st.lists(st.sampled_from(_LAUNCH_FLAGS) | words, max_size=3))
def test_launch_lines(line, more):
    with suppress(LoadError, SystemExit):
        launch([word if isinstance(word, str) else json.dumps(word) for word in line + more])


@fuzz(100)
@given(
    mutants([YAML], [flag[2:] for flag in _LAUNCH_FLAGS[::9]]).map(yaml.safe_dump).map(str.encode)
    | damaged(yaml.safe_dump(YAML).encode())
)
def test_config_files(folder, data):
    (folder / "serve.yaml").write_bytes(data)
    with suppress(LoadError, SystemExit):
        launch(["m", "--config", str(folder / "serve.yaml")])


EXTRA = {"allowed_peers": ["10.0.0.0/8:80", "host"], "bootstrap_port": 1, "num_workers": 2}
OBJECTS = {
    "kv_transfer_config": {"kv_connector": "NixlConnector", "kv_role": "kv_both", "kv_connector_extra_config": EXTRA},
    "speculative_config": {"model": "d", "num_speculative_tokens": 3, "draft_load_config": {"load_format": "auto"}},
    "lora_modules": [{"name": "a", "path": "/x"}, "b=/y"],
}


def test_the_lines_that_are_mutated_are_valid(tmp_path):
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(YAML))
    launch(LINE), launch(["m", "--config", str(tmp_path / "serve.yaml")])
    config = EngineConfig(model="m", **OBJECTS)
    assert named_adapters(config) and read_speculation(config).draft and read_transfer(config)


@fuzz(250)
@given(mutants([OBJECTS]))
def test_settings_that_are_objects(given):
    with suppress(LoadError):
        config = EngineConfig(model="m", **given)
        named_adapters(config), read_speculation(config), read_transfer(config)
