"""Finds out that a text has too many tokens, for work in proportion to the limit and not to the text."""

import re
from typing import Literal

from halimede.processing.tokenizer import Tokenizer

Side = Literal["left", "right"]  # that loses tokens

WINDOW = 16384  # characters that are tokenized at a time
_CHARACTERS_PER_TOKEN = 6  # a text that is no longer than this for its limit is simply tokenized
_CUT_TOKENS = 128  # a cut adds no more. The worst is in a long word, which WordPiece would have taken as one unknown


def excerpt(tokenizer: Tokenizer, text: str, limit: int, side: Side = "right") -> str | None:
    """None if the text may have at most `limit` tokens. Else a part of it that has more.

    The part is from the end that is kept, and runs on for a window, so its cut changes no token that is kept.
    """
    if len(text) <= max(_CHARACTERS_PER_TOKEN * limit, WINDOW):
        return None
    least = 0
    for seen in range(WINDOW, len(text) + WINDOW, WINDOW):
        start = seen - WINDOW if side == "right" else len(text) - seen
        least += max(len(tokenizer.encode(text[max(start, 0) : start + WINDOW], False)) - _CUT_TOKENS, 0)
        if least > limit:
            return text[: seen + WINDOW] if side == "right" else _from_a_word(text, len(text) - seen - WINDOW)
    return None


def _from_a_word(text: str, start: int) -> str:
    """How a run such as a number is cut into tokens depends on where it begins."""
    if start <= 0:
        return text
    boundary = re.compile(r"(?<=\S)\s").search(text, start, start + WINDOW // 2)
    return text[boundary.start() if boundary else start :]
