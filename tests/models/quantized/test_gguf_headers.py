"""Every key of a GGUF header that changes results is applied or refused, and the tokenizer is llama.cpp's."""

import os
import re
import shutil
from pathlib import Path

import gguf
import pytest
import torch

from halimede import LLM, LoadError
from halimede.config import gguf as folders
from halimede.config.checkpoint import open_checkpoint
from halimede.config.engine import EngineConfig
from halimede.config.gguf_header import Header
from halimede.config.gguf_settings import TOKENIZER, small_files
from halimede.processing import gguf_tokenizer
from tests.checkpoints import edit_json, load_oracle, make_checkpoint
from tests.models.quantized import llama_cpp
from tests.models.quantized.conftest import SHAPE
from tests.models.quantized.producers import write_gguf
from tests.models.quantized.test_dialects import check
from tests.models.test_loading import refusal
from tests.processing.test_sentencepiece import LLAMA, train

SEPARATOR = "\n__ggml_vocab_test__\n"


@pytest.fixture(autouse=True)
def own_headers(tmp_path, monkeypatch):
    monkeypatch.setattr("halimede.config.gguf.cache_home", lambda: tmp_path / "cache")


@pytest.mark.parametrize(
    ("kind", "pool"), [("MEAN", lambda x: x.mean(0)), ("CLS", lambda x: x[0]), ("LAST", lambda x: x[-1])]
)
def test_the_header_says_how_to_pool(source, tmp_path, kind, pool):
    file, twin = write_gguf(
        source, tmp_path / "files", "F32", more=lambda w: w.add_pooling_type(gguf.PoolingType[kind])
    )
    with LLM(file, kernels="reference", kv_cache_dtype="float32") as llm:
        (output,) = llm.embed("the quick brown fox")
    wanted = pool(load_oracle(twin).model(torch.tensor([output.prompt_token_ids]))[0][0])
    assert torch.allclose(torch.tensor(output.outputs.embedding), wanted / wanted.norm(), atol=1e-4)


@pytest.mark.parametrize("key", ["llama.rope.scale_linear", "llama.rope.scaling.factor"])
def test_a_rope_factor_with_no_type_is_linear(source, tmp_path, key):
    file, twin = write_gguf(source, tmp_path / "files", "F32", more=lambda writer: writer.add_float32(key, 4))
    edit_json(twin / "config.json", rope_parameters={"rope_type": "linear", "factor": 4.0, "rope_theta": 10000.0})
    check(file, twin)


@pytest.mark.parametrize(
    ("more", "named"),
    [
        (lambda writer: writer.add_pooling_type(gguf.PoolingType.RANK), "pooling_type"),
        (lambda writer: writer.add_causal_attention(False), "llama.attention.causal"),
        (lambda writer: writer.add_sliding_window(16), "llama.attention.sliding_window"),
        (lambda writer: writer.add_logit_scale(8.0), "llama.logit_scale"),
        (lambda writer: writer.add_value_length(8), "llama.attention.value_length"),
        (lambda writer: writer.add_rope_scaling_attn_factors(1.5), "rope.scaling.attn_factor"),
        (lambda writer: writer.add_uint32("llama.invented_tomorrow", 3), "llama.invented_tomorrow"),
        (lambda writer: writer.add_array("tokenizer.ggml.suppress_tokens", [5]), "suppress_tokens"),
        (lambda writer: writer.add_int32("general.sampling.mirostat", 2), "mirostat.*--generation-config vllm"),
    ],
)
def test_a_key_that_is_not_applied_is_refused_by_name(source, tmp_path, more, named):
    with pytest.raises(LoadError, match=named):
        LLM(write_gguf(source, tmp_path / "files", "F32", more=more)[0], kernels="reference")


def test_a_part_under_anothers_name_is_refused(tmp_path):
    source = make_checkpoint(tmp_path / "source", **SHAPE)
    first, _ = write_gguf(source, tmp_path / "files", "Q4_0", most_tensors=10, last="output.weight")
    second, third = (first.with_name(first.name.replace("00001", number)) for number in ("00002", "00003"))
    assert [tensor.name for tensor in gguf.GGUFReader(third).tensors] == ["output.weight"]
    whole = third.read_bytes()
    shutil.copy(second, third)
    assert f"{third}: its header says that it is part 2" in refusal(first)
    third.write_bytes(whole[:8] + bytes(8) + whole[16:])  # its count of tensors
    assert "should have 21 tensors, and its files have 20" in refusal(first)


def test_only_our_own_folders_leave_the_cache(source, tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "_KEPT_FOLDERS", 1)
    (own := tmp_path / "cache/gguf/mine-0123456789abcdef").mkdir(parents=True)
    for name in ("model.gguf", "config.json", "sha256"):
        (own / name).write_text("a user's")
    os.utime(own, (0, 0))
    kinds = ("Q4_0", "Q8_0", "F16")
    made = [open_checkpoint(EngineConfig(model=str(write_gguf(source, tmp_path / k, k)[0]))).path for k in kinds]
    assert [folder.exists() for folder in made] == [False, True, True] and len(list(own.iterdir())) == 3


def test_each_run_of_text_gets_a_space_as_in_llama_cpp(tmp_path):
    oracle = train(tmp_path, **LLAMA)
    ids = range(oracle.vocab_size())
    kinds = [2 if oracle.is_unknown(i) else 3 if oracle.is_control(i) else 6 if oracle.is_byte(i) else 1 for i in ids]
    keys = {"model": "llama", "tokens": list(map(oracle.id_to_piece, ids)), "scores": list(map(oracle.get_score, ids))}
    tokenizer = gguf_tokenizer.build(keys | {"token_type": kinds, "bos_token_id": 1, "model_name": ""})
    for first, second in [(" the server", "the"), ("the", " a  b"), ("  ", "\n")]:
        wanted = [1, *oracle.encode(first), 2, *oracle.encode(second)]
        assert tokenizer.encode(f"{first}</s>{second}").ids == wanted


@llama_cpp.needs_source
@pytest.mark.parametrize("file", sorted(llama_cpp.SOURCE.glob("models/*.gguf.inp")), ids=lambda file: file.stem[11:-5])
def test_llama_cpps_own_cases(file):
    file, read = file.with_suffix(""), Header(1)
    read.add_file(file)
    fields = {key: value for key, value in read.metadata.items() if key.startswith(("tokenizer.", "general.name"))}
    model = {"embedding_length": 8, "block_count": 1, "attention.head_count": 1}
    header = fields | {"general.architecture": "llama"} | {f"llama.{key}": value for key, value in model.items()}
    tokenizer = gguf_tokenizer.build(small_files(header, {"token_embd.weight": [1]}, {})[TOKENIZER])
    texts = Path(f"{file}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    wanted = [list(map(int, re.findall(r"\d+", line))) for line in Path(f"{file}.out").read_text().split("\n")[:-1]]
    assert len(texts) > 40 and [tokenizer.encode(text, add_special_tokens=False).ids for text in texts] == wanted
