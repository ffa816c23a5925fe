import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, processors

from halimede.processing.tokenizer import Tokenizer, load_tokenizer
from tests.llm.scripted import write_folder


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path)


@pytest.fixture(scope="session")
def byte_level(tmp_path_factory):
    return load_tokenizer(write_folder(tmp_path_factory.mktemp("byte_level")))


@pytest.fixture(scope="session")
def sentencepiece():
    """Built as Llama 2's is: ▁ for a space, bytes for what the vocabulary lacks, and a start token."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *"abcdehilotw"]
    merges = [("▁", letter) for letter in "ahtw"]
    vocabulary = {piece: index for index, piece in enumerate(pieces + [a + b for a, b in merges])}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    backend.add_special_tokens(pieces[:3])
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return Tokenizer(backend, {"bos_token": {"content": "<s>"}, "eos_token": "</s>"})
