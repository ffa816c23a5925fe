"""Builds the tokenizer that a GGUF header describes."""

import re
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from halimede.processing import sentencepiece
from halimede.processing.sentencepiece import NORMAL, VocabularyEntry

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_QWEN = rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_LLAMA3 = _QWEN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"

# A header only names how text is cut into words. None stands for GPT-2's way, which ByteLevel has built in.
_PATTERNS = {
    **dict.fromkeys(("gpt-2", "olmo", "smollm", "starcoder", "refact")),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "smaug-bpe", "dbrx", "glm4", "chatglm-bpe"), _LLAMA3),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen", "stablelm2"), _QWEN),
    "tekken": _TEKKEN,
}
_SINGLE_DIGITS = ("smollm", "starcoder", "refact")
_WHOLE_WORDS = (
    "llama-bpe",
    "llama3",
    "llama-v3",
    "tekken",
    "glm4",
    "chatglm-bpe",
)  # one in the vocabulary is not merged
_STARTED = ("llama-bpe", "llama3", "llama-v3", "tekken")  # they add a start token unless the header says otherwise
_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")


def build(keys: dict[str, Any]) -> Tokenizer:
    """`keys` are those under `tokenizer.ggml`. Raises ValueError for a kind that is not known."""
    tokens, model, pre = keys["tokens"], keys["model"], keys.get("pre")
    scores, kinds = keys.get("scores") or [0.0] * len(tokens), keys.get("token_type") or [NORMAL] * len(tokens)
    pieces = [VocabularyEntry(*each) for each in zip(tokens, scores, kinds, strict=True)]
    if model == "llama":
        tokenizer = _sentencepiece(pieces, keys.get("add_space_prefix", True), keys["model_name"])
    elif model == "gpt2" and pre in _PATTERNS:
        tokenizer = _byte_level(tokens, keys["merges"], pre)
        sentencepiece.add_whole_pieces(tokenizer, pieces)
    else:
        raise ValueError(
            f"its kind, {model!r:.40} with {pre!r:.40}, is not known; name the original model with --tokenizer"
        )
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


def _byte_level(tokens: list[str], merges: list[str], pre: str) -> Tokenizer:
    ids = {token: index for index, token in reversed(list(enumerate(tokens)))}
    pairs = [(left, right) for left, _, right in (merge.partition(" ") for merge in merges)]
    tokenizer = Tokenizer(models.BPE(ids, pairs, ignore_merges=pre in _WHOLE_WORDS))
    steps: list[Any] = [pre_tokenizers.Digits(individual_digits=True)] if pre in _SINGLE_DIGITS else []
    if pattern := _PATTERNS[pre]:
        steps.append(pre_tokenizers.Split(Regex(pattern), "isolated"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(False, use_regex=not pattern)])
    tokenizer.decoder = decoders.ByteLevel()
    if pattern == _QWEN:
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer
