"""Builds a tokenizer from a SentencePiece vocabulary, whatever class the checkpoint names for it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # kinds of piece
_UNIGRAM, _BPE = 1, 2
SPACE = "\u2581"


class VocabularyEntry(NamedTuple):
    text: str
    score: float
    kind: int


def from_pieces(pieces: Sequence[VocabularyEntry], prefix: str, unigram: bool = False) -> Tokenizer:
    """`prefix` says which runs of text get a space in front: "always", "first" or "never"."""
    ids = {piece.text: index for index, piece in reversed(list(enumerate(pieces)))}
    unknown = next((index for index, piece in enumerate(pieces) if piece.kind == UNKNOWN), None)
    has_bytes = any(piece.kind == BYTE for piece in pieces)
    if unigram:
        tokenizer = Tokenizer(models.Unigram([piece[:2] for piece in pieces], unknown, has_bytes))
    else:  # SentencePiece joins the neighbours whose union scores best
        normal = sorted((piece for piece in pieces if piece.kind == NORMAL), key=lambda piece: -piece.score)
        cuts = ((text[:at], text[at:]) for text, _, _ in normal for at in range(len(text) - 1, 0, -1))
        merges = [(left, right) for left, right in cuts if left in ids and right in ids]
        name = None if unknown is None else pieces[unknown].text
        tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=name, fuse_unk=True, byte_fallback=has_bytes))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prefix, split=False)
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps if prefix == "never" else [*steps, decoders.Strip(" ", 1, 0)])
    add_whole_pieces(tokenizer, pieces)
    return tokenizer


def add_whole_pieces(tokenizer: Tokenizer, pieces: Sequence[VocabularyEntry]) -> None:
    whole = (piece for piece in pieces if piece.kind in (UNKNOWN, CONTROL, USER_DEFINED))
    tokenizer.add_tokens([AddedToken(text, normalized=False, special=kind != USER_DEFINED) for text, _, kind in whole])


def surround(tokenizer: Tokenizer, first: str | None, last: str | None) -> None:
    """Have `add_special_tokens` put these around a text."""
    ends = {name: token for name, token in (("first", first), ("last", last)) if token}
    special = [{"id": name, "ids": [tokenizer.token_to_id(token)], "tokens": [token]} for name, token in ends.items()]
    template = [name for name in ("first", "$A", "last") if name in ends or name == "$A"]
    tokenizer.post_processor = processors.TemplateProcessing(single=template, special_tokens=special)


def read_model(file: Path, settings: Mapping[str, Any]) -> tuple[Tokenizer, dict[str, str]] | None:
    """A tokenizer.model under its tokenizer_config.json, with its named tokens. None if it is no SentencePiece file."""
    from google.protobuf.message import DecodeError
    from transformers.utils import sentencepiece_model_pb2_new as schema

    try:
        model = vars(schema)["ModelProto"].FromString(file.read_bytes())
    except DecodeError:
        return None
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    if not model.pieces or trainer.model_type not in (_UNIGRAM, _BPE):
        return None
    pieces = [VocabularyEntry(piece.piece, piece.score, piece.type) for piece in model.pieces]
    added = {int(index): token for index, token in settings.get("added_tokens_decoder", {}).items()}
    for index, token in sorted(added.items()):  # it may rename a spare piece, or follow a gap
        pieces += [VocabularyEntry(f"<unused {gap}>", 0, UNUSED) for gap in range(len(pieces), index + 1)]
        pieces[index] = VocabularyEntry(token["content"], 0, CONTROL if token.get("special") else USER_DEFINED)
    if 0 <= trainer.unk_id < len(pieces):
        pieces[trainer.unk_id] = pieces[trainer.unk_id]._replace(kind=UNKNOWN)

    spaced = settings.get("add_prefix_space", normalizer.add_dummy_prefix)
    prefix = "never" if not spaced else "always" if settings.get("legacy") else "first"
    tokenizer = from_pieces(pieces, prefix, trainer.model_type == _UNIGRAM)
    steps: list[Any] = (
        [normalizers.Precompiled(normalizer.precompiled_charsmap)] if normalizer.precompiled_charsmap else []
    )
    steps += [normalizers.Replace(Regex("^ +| +$| +(?= )"), "")] if normalizer.remove_extra_whitespaces else []
    tokenizer.normalizer = normalizers.Sequence(steps)
    own = {"bos_token": trainer.bos_id, "eos_token": trainer.eos_id, "unk_token": trainer.unk_id}
    return tokenizer, {name: pieces[index].text for name, index in own.items() if 0 <= index < len(pieces)}
