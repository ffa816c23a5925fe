"""Builds Kimi's tokenizer from its `tiktoken.model`, which lists each token's bytes in the order of their merging."""

import base64
from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models

from halimede.processing.word_patterns import byte_level_words

CLASS_NAME = "TikTokenTokenizer"  # the file does not say how text is cut into words, so only this one's is known
_RESERVED = 256  # ids after the vocabulary


def read_model(text: str, letters: Mapping[int, str], added: Mapping[str, Any]) -> Tokenizer:
    """`letters` stand for the bytes. `added` is `added_tokens_decoder`. Raises ValueError."""
    ranks = {}
    for line in filter(str.strip, text.splitlines()):
        token, rank = line.split()
        ranks[base64.b64decode(token, validate=True).decode("latin-1").translate(letters)] = int(rank)
    if sorted(ranks.values()) != list(range(len(ranks))):
        raise ValueError("its ranks must count up from 0")
    cuts = ((token[:at], token[at:]) for token in sorted(ranks, key=ranks.__getitem__) for at in range(1, len(token)))
    merges = [(left, right) for left, right in cuts if left in ranks and right in ranks]
    tokenizer = Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = byte_level_words("kimi-k2"), decoders.ByteLevel()
    for token_id in range(len(ranks), len(ranks) + _RESERVED):
        listed = added.get(str(token_id), {"content": f"<|reserved_token_{token_id}|>"})
        tokenizer.add_tokens([AddedToken(listed["content"], normalized=False, special=listed.get("special", True))])
    return tokenizer
