"""A tokenizer.model that SentencePiece trained, with SentencePiece as the oracle."""

import json

import pytest
import sentencepiece

from halimede.benchmarks.texts import PASSAGES, QUESTIONS
from halimede.processing.tokenizer import load_tokenizer

LLAMA = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "split_digits": True}
LLAMA |= {"remove_extra_whitespaces": False, "allow_whitespace_only_pieces": True}
TEXTS = [
    "Hello, the server 你好 🙂",
    "a  b\n\tc   1234 ",
    "x<hole>y",
    "| a body | 32 MiB; past it, HTTP 413 | `--max-model-len` × 2 |\n| [a link](page.md#top) | 4,096 |",
    *QUESTIONS,
    *PASSAGES,
]


def train(folder, **options):
    corpus = [*PASSAGES[:3], *QUESTIONS, "1 2 3 4 | ` # 1234 --"]
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(corpus),
            model_writer=file,
            vocab_size=600,
            hard_vocab_limit=False,
            minloglevel=2,
            **options,
        )
    return sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))


@pytest.mark.parametrize(
    "options",
    [LLAMA, LLAMA | {"add_dummy_prefix": False, "user_defined_symbols": ["<hole>"]}, {"byte_fallback": True}],
    ids=["Llama's", "no leading space", "unigram"],
)
@pytest.mark.parametrize(
    "settings", [None, {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}]
)
def test_ids_are_those_of_sentencepiece(tmp_path, options, settings):
    oracle = train(tmp_path, **options)
    if settings:
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = load_tokenizer(tmp_path)
    for text in TEXTS:
        ids = oracle.encode(text)
        assert tokenizer.encode(text) == [oracle.bos_id(), *ids], text
        assert tokenizer.decode(ids) == oracle.decode(ids)
    assert tokenizer.eos_id == oracle.eos_id()


def test_the_settings_add_tokens_and_choose_the_ends(tmp_path):
    oracle = train(tmp_path, **LLAMA)
    last = oracle.vocab_size() + 2
    added = {str(last): {"content": "<|end|>", "special": True}}
    settings = {"add_bos_token": False, "eos_token": "<|end|>", "added_tokens_decoder": added}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode("the<|end|>") == [*oracle.encode("the"), last]
    assert tokenizer.eos_id == last and last in tokenizer.special_ids
