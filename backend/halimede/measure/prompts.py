"""Makes prompts, and goes between text and requests."""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from halimede.measure.endpoints.base import GREEDY
from halimede.measure.trace import LoadRequest

# Common enough to be one token each in the usual vocabularies.
_WORDS = """the of and to in is that for it as with on be at by this from or an they one all their there can when we
more about up out time people year way day man world life hand part child eye place work week case point number group
fact water room mother area money story month book job word side kind head house friend father power hour game line end
law car city name team idea body back face level door health art war party result change reason girl food air force"""


class Tokens(Protocol):
    """A tokenizer, whether it is the server's or a local one."""

    def tokenize(self, texts: Sequence[str], add_special_tokens: bool = True) -> list[list[int]]: ...

    def tokenize_chat(self, conversation: list[dict[str, Any]]) -> list[int]: ...

    def detokenize(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str: ...


def random_text(words: int, rng: random.Random) -> str:
    return " ".join(rng.choices(_WORDS.split(), k=words))


def random_requests(
    count: int, input_len: int, output_len: int, vocab_size: int | None, **sampling: Any
) -> list[LoadRequest]:
    """Greedy requests of exact lengths, or of that many words if the vocabulary is not known.

    The prompts are new at every call, so no cache holds them.
    """
    rng = random.Random()
    sampling = {**GREEDY, "max_tokens": output_len, "ignore_eos": True, **sampling}
    if vocab_size is None:
        return [LoadRequest(random_text(input_len, rng), sampling) for _ in range(count)]
    ordinary = range(vocab_size // 100, vocab_size - vocab_size // 100)  # special tokens sit at either end
    return [LoadRequest(rng.choices(ordinary, k=input_len), sampling) for _ in range(count)]


def cut(texts: Sequence[str], limits: Sequence[int], tokens: Tokens) -> list[str]:
    """Each text, shortened to its limit of tokens."""
    encoded = tokens.tokenize(texts, add_special_tokens=False)
    return [
        text if len(ids) <= limit else tokens.detokenize(ids[:limit])
        for text, ids, limit in zip(texts, encoded, limits, strict=True)
    ]


def text_requests(
    texts: Sequence[str], samplings: Sequence[Mapping[str, Any]], tokens: Tokens | None, chat: bool = False
) -> list[LoadRequest]:
    """Requests of token ids, or of the texts themselves where there is no tokenizer."""
    prompts: Sequence[str | list[int]] = texts
    if tokens and chat:
        prompts = [tokens.tokenize_chat([{"role": "user", "content": text}]) for text in texts]
    elif tokens:
        prompts = tokens.tokenize(texts)
    return [
        LoadRequest(prompt, sampling, len(text))
        for prompt, sampling, text in zip(prompts, samplings, texts, strict=True)
    ]


def stream_text(pieces: Iterable[Sequence[int]], tokens: Tokens) -> Iterator[str]:
    """The text that each piece adds. A character that spans tokens waits for its end."""
    shown: list[int] = []  # the last tokens shown, without which a decoder may drop the next word's leading space
    held: list[int] = []
    shown_length, text = 0, ""
    for piece in pieces:
        held += piece
        text = tokens.detokenize(shown + held, skip_special_tokens=True)[shown_length:]
        if text and not text.endswith("\ufffd"):
            yield text
            shown, held, text = held, [], ""
            shown_length = len(tokens.detokenize(shown, skip_special_tokens=True))
    if text:
        yield text
