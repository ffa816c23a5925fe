"""GGUF files alone: their blocks, their settings, their tokenizer, and what is wrong with bad ones."""

import random
import struct

import gguf
import numpy as np
import pytest
import torch

from halimede import LLM, SamplingParams
from halimede.models.weights.gguf_blocks import TYPES
from halimede.protocol.errors import LoadError
from tests.checkpoints import make_checkpoint
from tests.models.quantized.conftest import SHAPE
from tests.models.quantized.producers import write_gguf
from tests.models.quantized.test_dialects import check
from tests.models.test_loading import refusal
from tests.runner.driver import open_runner


@pytest.fixture(autouse=True)
def own_headers(tmp_path, monkeypatch):
    monkeypatch.setattr("halimede.config.gguf.cache_home", lambda: tmp_path / "cache")


@pytest.mark.parametrize("name", sorted({"Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K"} | {*TYPES}))
def test_any_block_has_the_librarys_values(name):
    kind = gguf.GGMLQuantizationType[name]
    blocks = np.random.default_rng(0).integers(0, 256, (64, 3, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    if name == "NVFP4":
        blocks[..., :4] &= 127  # its scales have no sign
    with np.errstate(all="ignore"):
        expected = torch.from_numpy(gguf.quants.dequantize(blocks.reshape(64, -1), kind))
    found, finite = TYPES[name](torch.from_numpy(blocks)).dequantize(), expected.isfinite().all(dim=1)
    assert finite.sum() > 32 and torch.equal(found[finite], expected[finite])


@pytest.mark.parametrize("kind", ["Q4_0", "Q5_1", "Q8_0", "F16"])
def test_a_file_gives_transformers_logits(source, tmp_path, kind):
    check(*write_gguf(source, tmp_path / "files", kind))


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_other_families_in_split_files(tmp_path, family):
    source = make_checkpoint(tmp_path / "source", family, tie_word_embeddings=True, **SHAPE)
    first, twin = write_gguf(source, tmp_path / "files", "Q4_0", most_tensors=10)
    assert first.name.endswith("-00001-of-00003.gguf")
    check(first, twin)
    (second := first.with_name(first.name.replace("00001", "00002"))).unlink()
    assert f"{second}: there is no such file" in refusal(first)


def test_a_folder_and_a_type_name_a_file_which_has_the_tokenizer_and_the_template(source, tmp_path):
    write_gguf(source, tmp_path / "files", "Q4_0")
    _, twin = write_gguf(source, tmp_path / "files", "Q8_0")
    chat, results = [{"role": "user", "content": "Zoë's 12 cats, <b> and 你好"}], []
    for model in (f"{tmp_path / 'files'}:q8_0", twin):
        with LLM(str(model), kernels="reference", dtype="float32", num_blocks=64) as llm:
            (result,) = llm.chat(chat, SamplingParams(max_tokens=8, temperature=0, ignore_eos=True))
            results.append((result.prompt_token_ids, result.outputs[0].text))
    assert results[0] == results[1]
    assert "tiny-Q4_0.gguf, tiny-Q8_0.gguf" in refusal(tmp_path / "files")
    assert "0 GGUF models of type Q6_K" in refusal(f"{tmp_path / 'files'}:Q6_K")


def test_two_bits_stay_packed(tmp_path):
    shape = SHAPE | {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
    file, twin = write_gguf(make_checkpoint(tmp_path / "source", **shape), tmp_path / "files", "TQ2_0")
    check(file, twin)
    with open_runner(file, max_model_len=64) as runner:
        assert runner.footprint.weight_bytes < 1.3 * file.stat().st_size


@pytest.fixture
def file(source, tmp_path):
    return write_gguf(source, tmp_path / "files", "Q4_0")[0]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda data: data[:-100], "weight ends at byte"),
        (lambda data: data[:3000], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "not valid GGUF"),
        (lambda data: data[:8] + struct.pack("<Q", 1 << 60) + data[16:], "tensors"),
        (lambda data: data.replace(struct.pack("<IQ", 8, 1000), struct.pack("<IQ", 8, 1 << 40), 1), "entries"),
        (lambda data: data.replace(b"llama", b"mamba"), "architecture 'mamba'"),
        (lambda data: data.replace(b"block_count", b"block_kount"), "has no 'block_count'"),
        (lambda data: data.replace(b"blk.1.ffn_up", b"blk.1.ffn_uq"), "no tensor model.layers.1.mlp.up_proj"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(file, change, named):
    file.write_bytes(change(file.read_bytes()))
    assert named in (message := refusal(file)) and file.name in message


def test_a_damaged_header_loads_or_is_refused_and_never_crashes(file):
    data, generator = file.read_bytes(), random.Random(0)
    end, refused = gguf.GGUFReader(file).data_offset, 0
    for _ in range(30):
        at = generator.choice([generator.randrange(500), end - generator.randrange(1200)])
        file.write_bytes(data[:at] + generator.randbytes(1) + data[at + 1 :])
        try:
            with open_runner(file, kernels="reference", max_model_len=64):
                pass
        except LoadError:
            refused += 1
    assert refused > 15


def test_a_file_that_was_replaced_is_read_afresh(file):
    with open_runner(file, kernels="reference"):
        file.write_bytes(file.read_bytes().replace(b"llama", b"mamba"))
    assert "mamba" in refusal(file)
