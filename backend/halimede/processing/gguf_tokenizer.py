"""Builds the tokenizer that a GGUF header describes."""

import re
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from halimede.processing import sentencepiece
from halimede.processing.sentencepiece import NORMAL, SPACE, VocabularyEntry
from halimede.processing.word_patterns import PATTERNS, byte_level_words

# These add a start token unless the header says otherwise.
_STARTED = ("llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "pixtral", "lfm2", "tekken")
# A word that is in their vocabulary is not merged.
_WHOLE_WORDS = (*_STARTED, "glm4", "glm5", "chatglm-bpe", "gpt-4o", "llama4", "kimi-k2", "granite-embed-multi-97m")
_COMPOSED = ("qwen2", "deepseek-r1-qwen", "stablelm2", "modern-bert")  # they take text in NFC
_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")


def build(keys: dict[str, Any]) -> Tokenizer:
    """`keys` are those under `tokenizer.ggml`. Raises ValueError for a kind that is not known."""
    tokens, model, pre = keys["tokens"], keys["model"], keys.get("pre")
    scores, kinds = keys.get("scores") or [0.0] * len(tokens), keys.get("token_type") or [NORMAL] * len(tokens)
    pieces = [VocabularyEntry(*each) for each in zip(tokens, scores, kinds, strict=True)]
    if model == "llama":
        tokenizer = _sentencepiece(pieces, keys.get("add_space_prefix", True), keys["model_name"])
    elif model == "t5":
        tokenizer = _unigram(pieces, keys)
    elif model == "bert":
        tokenizer = _word_pieces(pieces, keys)
    elif model == "gemma4":
        tokenizer = _merged_characters(pieces, keys["merges"])
    elif model == "gpt2" and pre in PATTERNS:
        tokenizer = _byte_level(pieces, keys["merges"], str(pre))
    else:
        raise ValueError(
            f"its kind, {model!r:.40} with {pre!r:.40}, is not known; name the original model with --tokenizer"
        )
    if model in ("bert", "t5") or pre in ("roberta-bpe", "modern-bert"):
        _frame_for_encoder(tokenizer, keys, doubled=model == "t5" or pre == "roberta-bpe")
        return tokenizer
    added = {"bos": keys.get("add_bos_token", model == "llama" or pre in _STARTED), "eos": keys.get("add_eos_token")}
    sentencepiece.surround(tokenizer, *(tokens[keys[f"{name}_token_id"]] if on else None for name, on in added.items()))
    return tokenizer


def _sentencepiece(pieces: list[VocabularyEntry], spaced: bool, model_name: str) -> Tokenizer:
    """As in llama.cpp, each run of text between special tokens gets a space in front, even one that starts with one."""
    tokenizer = sentencepiece.from_pieces(pieces, "always" if spaced else "never")
    tokenizer.pre_tokenizer = None
    steps: list[Any] = [normalizers.Prepend(sentencepiece.SPACE)] if spaced else []
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", sentencepiece.SPACE)])
    if re.search("phi-?3", model_name, re.IGNORECASE):  # its special tokens take the white space after them
        added = [token for token in tokenizer.get_added_tokens_decoder().values() if token.content not in _UNSTRIPPED]
        tokenizer.add_tokens([AddedToken(t.content, rstrip=True, normalized=False, special=t.special) for t in added])
    return tokenizer


def _unigram(pieces: list[VocabularyEntry], keys: dict[str, Any]) -> Tokenizer:
    tokenizer = sentencepiece.from_pieces(pieces, "always" if keys.get("add_space_prefix") else "never", unigram=True)
    table = bytes(value % 256 for value in keys.get("precompiled_charsmap", ()))
    steps: list[Any] = [normalizers.Precompiled(table)] if table else []
    steps += [normalizers.Replace(Regex("^ +| +$| +(?= )"), "")] if keys.get("remove_extra_whitespaces") else []
    tokenizer.normalizer = normalizers.Sequence(steps)
    return tokenizer


def _word_pieces(pieces: list[VocabularyEntry], keys: dict[str, Any]) -> Tokenizer:
    """The file marks the pieces that start a word, where BERT marks the others."""

    def spelt(piece: VocabularyEntry) -> str:
        if piece.text.startswith(SPACE):
            return piece.text[1:]
        return piece.text if piece.kind != NORMAL or re.fullmatch(r"\[\w+]", piece.text) else "##" + piece.text

    pieces = [piece._replace(text=spelt(piece)) for piece in pieces]
    lower = keys.get("normalizer.lowercase", True)
    tokenizer = Tokenizer(models.WordPiece(_ids(pieces), unk_token=pieces[keys["unknown_token_id"]].text))
    tokenizer.normalizer = normalizers.BertNormalizer(
        lowercase=lower, strip_accents=keys.get("normalizer.strip_accents", lower)
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    sentencepiece.add_whole_pieces(tokenizer, pieces)
    return tokenizer


def _merged_characters(pieces: list[VocabularyEntry], merges: list[str]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(_ids(pieces), _pairs(merges), byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", SPACE)
    tokenizer.decoder = decoders.Sequence([decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()])
    sentencepiece.add_whole_pieces(tokenizer, pieces)
    return tokenizer


def _byte_level(pieces: list[VocabularyEntry], merges: list[str], pre: str) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(_ids(pieces), _pairs(merges), ignore_merges=pre in _WHOLE_WORDS))
    tokenizer.pre_tokenizer, tokenizer.decoder = byte_level_words(pre), decoders.ByteLevel()
    if pre in _COMPOSED:
        tokenizer.normalizer = normalizers.NFC()
    sentencepiece.add_whole_pieces(tokenizer, pieces)
    return tokenizer


def _frame_for_encoder(tokenizer: Tokenizer, keys: dict[str, Any], doubled: bool) -> None:
    """RoBERTa has two separators between the texts of a pair."""
    first = keys.get("cls_token_id", keys["bos_token_id"])
    last = keys["seperator_token_id"] if "seperator_token_id" in keys else keys["eos_token_id"]
    marks = [{"id": name, "ids": [token], "tokens": [name]} for name, token in (("first", first), ("last", last))]
    second = "last $B last" if doubled else "$B:1 last:1"
    tokenizer.post_processor = processors.TemplateProcessing("first $A last", f"first $A last {second}", marks)


def _ids(pieces: list[VocabularyEntry]) -> dict[str, int]:
    return {piece.text: index for index, piece in reversed(list(enumerate(pieces)))}


def _pairs(merges: list[str]) -> list[tuple[str, str]]:
    """The first of a pair may itself be a space."""
    return [(merge[: (at := merge.index(" ", 1))], merge[at + 1 :]) for merge in merges]
