"""Kimi's tokenizer from its tiktoken.model alone, against tiktoken."""

import base64
import json

import pytest
import tiktoken
from tiktoken._educational import bpe_train

from halimede import LoadError
from halimede.processing.tokenizer import load_tokenizer
from halimede.processing.word_patterns import PATTERNS

TEXTS = ["The sea's 12345 moonsOfNeptune 海王星的卫星!\n\n  are <|im_end|> there", " é\u0301 \t\r\n", "🌊 the the"]


def write_model(folder, ranks):
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items())
    (folder / "tiktoken.model").write_text("".join(lines))
    added = {str(len(ranks) + 2): {"content": "<|im_end|>", "special": True}}
    settings = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added, "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def test_it_gives_tiktokens_ids(tmp_path):
    ranks = bpe_train(" ".join(TEXTS) * 3, 310, r" ?\S+|\s+", visualise=None)
    write_model(tmp_path, ranks)
    special = {"<|im_end|>": len(ranks) + 2}
    oracle = tiktoken.Encoding("kimi", pat_str=PATTERNS["kimi-k2"][0], mergeable_ranks=ranks, special_tokens=special)
    tokenizer = load_tokenizer(tmp_path, False)
    for text in [*TEXTS, TEXTS[0][::-1]]:
        assert tokenizer.encode(text) == oracle.encode(text, allowed_special="all")


def test_a_damaged_file_is_named(tmp_path):
    write_model(tmp_path, {b"a": 0, b"b": 5})
    with pytest.raises(LoadError, match=r"tiktoken\.model.*ranks must count up"):
        load_tokenizer(tmp_path, False)
