"""Checks a draft model against its target, before any weights are loaded."""

import re
from pathlib import Path

from loguru import logger

from halimede.config.checkpoint import Checkpoint
from halimede.config.engine import EngineConfig
from halimede.config.heads import head_settings
from halimede.config.hub import given_tokenizer
from halimede.config.speculation import open_draft, read_speculation
from halimede.processing.tokenizer import Tokenizer, load_tokenizer
from halimede.protocol.errors import LoadError

_MOST_PADDING = 1024  # between two vocabularies whose tokens are not known
_PADDING = re.compile(r"(\[PAD\d+\])?")  # llama.cpp's converter gives the unused ids such names


def check_draft(config: EngineConfig, target: Checkpoint) -> None:
    """Raises LoadError, and warns of the settings that have no effect."""
    speculation = read_speculation(config)
    draft = open_draft(config, target, speculation, weights=False)
    if draft:
        from halimede.runner.loading.draft import draft_ranks  # it brings in torch

        draft_ranks(config, speculation, draft)
        if not (config.self_draft or head_settings(draft)):
            own = given_tokenizer(config) or target.path
            speculation.notes += _compare_vocabularies(config, own, target, draft)
    for note in speculation.notes:
        logger.warning("{}", note)


def _compare_vocabularies(config: EngineConfig, folder: Path, target: Checkpoint, draft: Checkpoint) -> list[str]:
    ours, theirs = load_tokenizer(folder, config.trust_remote_code), load_tokenizer(draft.path)
    sizes = f"it has {draft.vocab_size} tokens, and the model has {target.vocab_size}"
    if ours and theirs:
        difference = _first_difference(ours, theirs)
    else:
        difference = sizes if abs(draft.vocab_size - target.vocab_size) > _MOST_PADDING else None
    if difference:
        raise LoadError(f"the draft model has another vocabulary: {difference}")
    return [] if theirs or not ours else ["The draft model has no tokenizer, so only its vocabulary's size was checked"]


def _first_difference(ours: Tokenizer, theirs: Tokenizer) -> str | None:
    for token in range(min(ours.size, theirs.size)):
        own, other = ours.piece(token), theirs.piece(token)
        alike = own == other or _PADDING.fullmatch(own) or _PADDING.fullmatch(other)
        if not alike and ours.token_bytes(token) != theirs.token_bytes(token):
            return f"its token {token} is {other!r:.80}, and the model's is {own!r:.80}"
    return None
