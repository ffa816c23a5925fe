"""Whatever a checkpoint's or an adapter's small files hold, they are read or refused with a LoadError."""

import json
import shutil
from contextlib import suppress
from unittest import mock

import pytest
from gguf import GGUFReader
from hypothesis import given
from hypothesis import strategies as st

from halimede.config import gguf
from halimede.config.checkpoint import open_checkpoint
from halimede.config.engine import EngineConfig
from halimede.config.lora import open_adapter
from halimede.config.quantization import check_quantization
from halimede.models.registry import check_layout
from halimede.models.weights.adapter import AdapterWeights
from halimede.models.weights.files import TensorFiles
from halimede.processing.tokenizer import load_tokenizer
from halimede.protocol.errors import LoadError
from halimede.serving.batch.lines import read_lines
from halimede.serving.batch.results import read_results
from tests.adapters import make_adapter
from tests.checkpoints import make_checkpoint
from tests.fuzz.test_settings import CONFIG, files
from tests.fuzz.values import damaged, fuzz, mutants, values
from tests.models.families import CASES, NEWER
from tests.models.quantized.conftest import SHAPE
from tests.models.quantized.producers import write_gguf
from tests.pooling.models import write_modules

GROUP = {"format": "pack-quantized", "weights": {"num_bits": 4, "group_size": 128, "block_structure": [128, 128]}}
QUANTIZED = [
    {"quant_method": "gptq", "bits": 4, "group_size": 128, "checkpoint_format": "gptq", "dynamic": {"x": {"bits": 8}}},
    {"quant_method": "auto-round", "packing_format": "auto_round:auto_awq", "version": "gemm"},
    {"quant_method": "compressed-tensors", "config_groups": {"a": GROUP}, "sparsity_config": {"format": "dense"}},
    {"quant_method": "fp8", "weight_block_size": [128, 128]},
]
LLAMA = CONFIG | {"model_type": "llama"}
POOLING = {
    "config.json": LLAMA | {"model_type": "bert", "rope_scaling": None, "id2label": {"0": "a"}, "num_labels": 1},
    "config_sentence_transformers.json": {"prompts": {"q": "query: "}, "default_prompt_name": "q", "truncate_dim": 4},
    "sentence_bert_config.json": {"max_seq_length": 64, "do_lower_case": True},
    "tokenizer_config.json": {"model_max_length": 1e30},
    "1_Pooling/config.json": {"pooling_mode": ["cls", "mean"], "include_prompt": True},
}


def opened(model, **settings):
    config = EngineConfig(model=str(model), **settings)
    check_layout(checkpoint := open_checkpoint(config), 1, 1)
    check_quantization(config, checkpoint)
    return checkpoint


def refused_or_read(strategy, read, examples):
    @fuzz(examples)
    @given(strategy)
    def check(drawn):
        with suppress(LoadError):
            read(drawn)

    check()


def written(file, read):
    """A function that puts bytes into the file, and reads."""
    return lambda data: (file.write_bytes(data), read())


def test_quantization_settings_and_the_newer_families(tmp_path):
    configs = [LLAMA | {"quantization_config": each} for each in QUANTIZED]
    configs += [CONFIG | {"model_type": kind, "num_hidden_layers": 3} | CASES[kind] for kind in NEWER]
    read = written(tmp_path / "config.json", lambda: opened(tmp_path))
    for config in configs[: len(QUANTIZED) + 1]:
        read(json.dumps(config).encode())
    refused_or_read(files(configs), read, 400)


def test_gguf_headers(tmp_path, monkeypatch):
    monkeypatch.setattr(gguf, "cache_home", lambda: tmp_path / "cache")
    file = write_gguf(make_checkpoint(tmp_path / "source", **SHAPE | {"num_hidden_layers": 1}), tmp_path / "q", "Q8_0")[
        0
    ]
    whole, small_files = file.read_bytes(), gguf.small_files
    keys = sorted(GGUFReader(file).fields) + [f"llama.{key}" for key in ("expert_count", "rope.scaling.type")]

    def read():
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        tokenizer = load_tokenizer(opened(file).path)
        return tokenizer and tokenizer.encode("hello")

    def read_changed(changes):
        with mock.patch.object(gguf, "small_files", lambda metadata, *rest: small_files(metadata | changes, *rest)):
            read()

    assert read()
    held = values.filter(lambda value: not isinstance(value, dict | None))  # what a header can hold
    refused_or_read(st.dictionaries(st.sampled_from(keys), held, min_size=1, max_size=2), read_changed, 100)
    refused_or_read(damaged(whole[:700]).map(lambda head: head + whole[700:]), written(file, read), 60)


def headers(data):
    """A safetensors file with a changed header."""
    end = 8 + int.from_bytes(data[:8], "little")
    return files([json.loads(data[8:end])]).map(lambda head: len(head).to_bytes(8, "little") + head + data[end:])


def test_safetensors_headers_and_indexes(tmp_path):
    make_checkpoint(tmp_path, num_hidden_layers=1)
    file, index = tmp_path / "model.safetensors", {"weight_map": {"a": "model.safetensors"}}
    whole = file.read_bytes()
    refused_or_read(headers(whole), written(file, lambda: TensorFiles(tmp_path)), 60)
    file.write_bytes(whole)
    refused_or_read(files([index]), written(tmp_path / f"{file.name}.index.json", lambda: TensorFiles(tmp_path)), 100)


def test_adapters(tiny_model, tmp_path):
    make_adapter(tmp_path, tiny_model, target_modules=["q_proj"], rank_pattern={"q_proj": 2}, alpha_pattern={"x": 1})
    config, weights = tmp_path / "adapter_config.json", tmp_path / "adapter_model.safetensors"

    def read():
        assert AdapterWeights.read(tmp_path, open_adapter("a", str(tmp_path), 16).digest).pairs

    read()
    whole, usual = weights.read_bytes(), json.loads(config.read_text())
    refused_or_read(headers(whole), written(weights, read), 60)
    weights.write_bytes(whole)
    kept = {key: usual[key] for key in ("r", "lora_alpha", "rank_pattern", "alpha_pattern", "base_model_name_or_path")}
    refused_or_read(files([kept, kept, usual], ["use_rslora", "init_lora_weights"]), written(config, read), 250)


@pytest.mark.parametrize("convert", ["auto", "classify"])
def test_sentence_transformers_files(tmp_path, convert):
    write_modules(tmp_path, {"Pooling": {}, "Normalize": {}})
    documents = POOLING | {"modules.json": json.loads((tmp_path / "modules.json").read_text())}

    def read(changed):
        for name in documents:
            (tmp_path / name).write_text(json.dumps(changed.get(name, {})))
        assert opened(tmp_path, convert=convert).pooling

    read(documents)
    refused_or_read(mutants([documents]), read, 200)


def test_batch_files(tmp_path):
    line = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "hi"}}
    read = written(tmp_path / "in.jsonl", lambda: read_lines(tmp_path / "in.jsonl", None))
    assert read(json.dumps(line).encode())[1]
    refused_or_read(files([line]), read, 150)
    result = {"id": "x", "custom_id": "a", "response": {"status_code": 200, "body": {}}, "error": None}
    lines = read(json.dumps(line).encode())[1]
    resume = written(tmp_path / "out.jsonl", lambda: read_results(tmp_path / "out.jsonl", lines, 0))
    refused_or_read(files([result]), resume, 100)
