"""Text to ids and back, from `tokenizer.json` read directly, or else from a checkpoint's older files.

The class that `tokenizer_config.json` names is not loaded beside `tokenizer.json`: it is often missing or wrong, and a
wrong class gives wrong ids without complaint.
"""

import re
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import tokenizers

from halimede.config.gguf_settings import TOKENIZER
from halimede.config.hub import OLDER_TOKENIZER_FILES, TIKTOKEN_FILE
from halimede.config.text import read_json, read_text
from halimede.processing import gguf_tokenizer, sentencepiece, tiktoken_model
from halimede.protocol.errors import LoadError

_ADDED_TOKEN_OPTIONS = {"single_word", "lstrip", "rstrip", "normalized", "special"}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level vocabularies write a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Tokenizer:
    """Thread-safe. An id that the tokenizer lacks, as in a model with a padded vocabulary, decodes to nothing."""

    def __init__(self, backend: tokenizers.Tokenizer, settings: dict[str, Any] | None = None) -> None:
        backend.no_truncation()
        backend.no_padding()
        self.backend = backend
        self.settings = settings or {}  # tokenizer_config.json
        self.size = backend.get_vocab_size()
        added = backend.get_added_tokens_decoder()
        self.added_tokens: dict[int, str] = {token: each.content for token, each in added.items()}
        self.special_ids = frozenset(token for token, each in added.items() if each.special)
        # Without a decoder, or with WordPiece's, even a special token follows a space.
        self.spaces_tokens = backend.decoder is None or backend.decoder.decode(["a", "<s>"]) == "a <s>"
        self.named_tokens = _named_tokens(self.settings)
        self.bos_id = self.token_id(self.named_tokens.get("bos_token", ""))
        self.eos_id = self.token_id(self.named_tokens.get("eos_token", ""))
        self._byte_level = backend.decoder is not None and backend.decoder.decode(["Ġa", "Ċ"]) == " a\n"
        self.token_bytes: Callable[[int], bytes] = cache(self._spell)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Batch calls release the GIL; single ones do not.
        return self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return self.backend.decode_batch([list(ids)], skip_special_tokens=skip_special_tokens)[0]

    def token_id(self, piece: str) -> int | None:
        return self.backend.token_to_id(piece) if piece else None

    def piece(self, token: int) -> str:
        """The token as the vocabulary spells it."""
        return self.backend.id_to_token(token) or ""

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that it puts before every text, and after it."""
        probe = self.backend.encode("a")
        ids, added = probe.ids, probe.special_tokens_mask
        first = added.index(0) if 0 in added else len(ids)
        return ids[:first], [token for token, mark in zip(ids[first:], added[first:], strict=True) if mark]

    def _spell(self, token: int) -> bytes:
        """What the token adds to a text that has already begun. It may be part of a character."""
        piece = self.piece(token)
        if not piece or token in self.added_tokens:
            return piece.encode()
        if self._byte_level:
            return bytes(map(_BYTE_OF.__getitem__, piece)) if _BYTE_OF.keys() >= set(piece) else piece.encode()
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        if self.backend.decoder is None:
            return f" {piece}".encode()
        return self.backend.decoder.decode(["a", piece])[1:].encode()  # decoders drop a text's leading space


def load_tokenizer(folder: Path, trust_remote_code: bool = False) -> Tokenizer | None:
    """The folder's tokenizer, or None if it has no tokenizer files."""
    settings: dict[str, Any] = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        if (folder / name).exists():
            settings |= {key: value for key, value in read_json(folder / name).items() if value is not None}
    if (folder / TOKENIZER).exists():
        try:
            return Tokenizer(gguf_tokenizer.build(read_json(folder / TOKENIZER)), settings)
        except Exception as error:  # the library raises the bare type
            raise LoadError(f"the tokenizer of the GGUF model {folder.name}: {error}") from None
    file = folder / "tokenizer.json"
    if file.exists():
        try:
            return Tokenizer(_with_added_tokens(tokenizers.Tokenizer.from_str(read_text(file)), settings), settings)
        except Exception as error:  # the library raises the bare type
            raise LoadError(f"{file}: not a readable tokenizer: {error}") from None
    if not any(any(folder.glob(pattern)) for pattern in ("*.model", *OLDER_TOKENIZER_FILES)):
        return None

    if (folder / TIKTOKEN_FILE).exists() and settings.get("tokenizer_class") == tiktoken_model.CLASS_NAME:
        return _from_tiktoken(folder / TIKTOKEN_FILE, settings)
    try:
        return _from_sentencepiece(folder, settings) or _through_transformers(folder, settings, trust_remote_code)
    except Exception as error:  # both libraries raise whatever they meet
        raise LoadError(f"{file} is missing, and the older tokenizer files could not be converted: {error}") from None


def _with_added_tokens(backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> tokenizers.Tokenizer:
    """A fine-tune may list its new tokens only in tokenizer_config.json. As in transformers, they take the next ids."""
    known = {each.content for each in backend.get_added_tokens_decoder().values()}
    for _, listed in sorted(settings.get("added_tokens_decoder", {}).items(), key=lambda entry: int(entry[0])):
        if listed["content"] not in known:
            options = {key: listed[key] for key in listed.keys() & _ADDED_TOKEN_OPTIONS}
            backend.add_tokens([tokenizers.AddedToken(listed["content"], **options)])
    return backend


def _from_tiktoken(file: Path, settings: dict[str, Any]) -> Tokenizer:
    letters, added = {byte: letter for letter, byte in _BYTE_OF.items()}, settings.get("added_tokens_decoder", {})
    try:
        return Tokenizer(tiktoken_model.read_model(read_text(file), letters, added), settings)
    except Exception as error:  # the library raises the bare type
        raise LoadError(f"{file}: not a readable tokenizer: {error}") from None


def _from_sentencepiece(folder: Path, settings: dict[str, Any]) -> Tokenizer | None:
    if (folder / "added_tokens.json").exists():
        listed = read_json(folder / "added_tokens.json").items()
        settings = {"added_tokens_decoder": {i: {"content": text, "special": True} for text, i in listed}} | settings
    file = folder / "tokenizer.model"
    if not file.exists() or (found := sentencepiece.read_model(file, settings)) is None:
        return None
    backend, named = found[0], found[1] | _named_tokens(settings)
    wanted = {"bos_token": settings.get("add_bos_token", True), "eos_token": settings.get("add_eos_token")}
    sentencepiece.surround(backend, *(named.get(name) if added else None for name, added in wanted.items()))
    return Tokenizer(backend, named | settings)


def _through_transformers(folder: Path, settings: dict[str, Any], trust_remote_code: bool) -> Tokenizer:
    from transformers import AutoTokenizer

    converted: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    return Tokenizer(converted.backend_tokenizer, converted.special_tokens_map | settings)


def _named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """bos_token, eos_token and their like, which chat templates read."""
    extra = settings.get("extra_special_tokens")
    values = settings | extra if isinstance(extra, dict) else settings  # as a list, it names nothing
    named = {name: v.get("content") if isinstance(v, dict) else v for name, v in values.items()}
    return {name: text for name, text in named.items() if name.endswith("_token") and isinstance(text, str)}
