"""Turns one output's tokens into text as they arrive, and finds its stop strings."""

import codecs
from collections.abc import Collection
from itertools import filterfalse

from halimede.processing.tokenizer import Tokenizer
from halimede.protocol.params import SamplingParams

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """The text and the point where it stops do not depend on how tokens are grouped.

    Text is held back while it ends inside a character or could be the start of a stop string.
    """

    def __init__(self, tokenizer: Tokenizer, params: SamplingParams, keep: Collection[int] = ()) -> None:
        """`keep` lists special tokens that show even under skip_special_tokens."""
        self.stopped_by: str | None = None
        self._token_bytes = tokenizer.token_bytes
        self._hidden = tokenizer.special_ids if params.skip_special_tokens else frozenset()
        self._keep = keep
        self._params = params
        self._utf8 = _Utf8Decoder(errors="replace")
        self._held = ""
        self._count = 0
        shows_spaced = tokenizer.spaces_tokens and not params.skip_special_tokens
        self._spaced = tokenizer.added_tokens if shows_spaced else {}
        self._after_spaced = False
        self.plain = not (params.stop or keep or self._spaced)  # so `add_all` will do

    def add(self, token: int) -> str:
        """The text that this token releases. Check `stopped_by` afterwards."""
        self._count += 1
        if token in self._hidden and token not in self._keep:
            return ""
        text = self._utf8.decode(self._token_bytes(token))
        if self._spaced:
            adjoins, self._after_spaced = self._after_spaced, token in self._spaced
            if self._after_spaced and (self._params.spaces_between_special_tokens or not adjoins):
                text = " " + text
        stops = self._params.stop
        if not stops:
            return text

        text, self._held = self._held + text, ""
        found = [(text.find(stop), len(stop), stop) for stop in stops if stop in text]
        if found and self._count > self._params.min_tokens:
            start, length, self.stopped_by = min(found)
            return text[: start + length if self._params.include_stop_str_in_output else start]
        for start in range(len(text)):
            tail = text[start:]
            if any(stop.startswith(tail) and stop != tail for stop in stops):
                self._held = tail
                return text[:start]
        return text

    def add_all(self, tokens: list[int]) -> str:
        """The same for several tokens, in an output that is `plain`."""
        return self._utf8.decode(b"".join(map(self._token_bytes, filterfalse(self._hidden.__contains__, tokens))))

    def flush(self) -> str:
        """What was held back, once the output has ended."""
        return "" if self.stopped_by is not None else self._held + self._utf8.decode(b"", final=True)
