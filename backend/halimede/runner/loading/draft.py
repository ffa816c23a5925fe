"""Loads a draft model, or a head, beside its target on the ranks of the last stage."""

from collections.abc import Sequence
from typing import NamedTuple

from loguru import logger

from halimede.config.checkpoint import Checkpoint
from halimede.config.engine import EngineConfig
from halimede.config.heads import head_settings
from halimede.config.speculation import Speculation, open_draft, read_speculation
from halimede.kernels.weights.formats import dtype_name
from halimede.models.dflash import DFlash
from halimede.models.draft_head import DraftHead
from halimede.models.eagle3 import Eagle3
from halimede.models.llama import Llama
from halimede.models.mtp import MtpHead
from halimede.models.registry import family
from halimede.parallel.state import ParallelState
from halimede.protocol.errors import LoadError
from halimede.protocol.step import DraftShape
from halimede.runner.loading.native import BLOCK_SEQUENCES, NativeModel, load_native
from halimede.runner.model import Model, Rank
from halimede.runner.speculation.draft import DraftModel
from halimede.runner.speculation.head import HeadDraft

_HEADS: dict[str, type[DraftHead]] = {"eagle3": Eagle3, "dflash": DFlash}


def draft_ranks(config: EngineConfig, speculation: Speculation, checkpoint: Checkpoint) -> int:
    """How many ranks share the draft. Raises LoadError if it cannot run."""
    try:
        heads = family(checkpoint).config_class.read(checkpoint.text_config).most_ranks
    except LoadError as error:
        raise LoadError(f"the draft model: {error}") from None
    ranks = speculation.draft_ranks or (config.tensor_parallel_size if config.tensor_parallel_size <= heads else 1)
    if ranks > heads:
        raise LoadError(f"speculative_config.draft_tensor_parallel_size: {ranks} is too many for {heads} heads; give 1")
    return ranks


class Drafting(NamedTuple):
    """All ranks have the same, but for `draft`, which is None on those that have no part in it."""

    shape: DraftShape | None = None
    tapped: Sequence[int] = ()  # see `Taps`
    draft: DraftModel | None = None


def load_draft(config: EngineConfig, target: Model) -> Drafting:
    speculation, parallel = read_speculation(config), target.rank.parallel
    if speculation.mtp:
        return _load_mtp(config, target, speculation.tokens)
    if not (target.capabilities.speculation and speculation.draft):
        return Drafting()
    if (checkpoint := open_draft(config, target.checkpoint, speculation)) is None:
        return Drafting()
    ranks, head = draft_ranks(config, speculation, checkpoint), head_settings(checkpoint)
    shape = family(checkpoint).config_class.read(checkpoint.text_config)
    if any(map(shape.recurrent, range(shape.num_hidden_layers))):
        return _without(parallel, "A model with recurrent layers cannot be a draft")
    if head and not (isinstance(target, NativeModel) and target.decoder.config.hidden_width == head.target_hidden_size):
        return _without(parallel, "A draft head needs a native family with one stream of hidden states")
    found = Drafting(DraftShape(checkpoint.max_model_len, bool(head)), head.taps if head else ())
    if head and head.block_tokens:
        block, length = head.block_size, checkpoint.max_model_len - head.block_size + 1
        found = found._replace(shape=DraftShape(length, True, block, head.block_tokens, BLOCK_SEQUENCES))
    if not parallel.last or parallel.tp_rank >= ranks:
        return found
    settings = speculation.draft.model_copy(update={"kernels": target.platform.kind})
    try:
        if head is None:
            return found._replace(
                draft=DraftModel(load_native(settings, checkpoint, _rank_beside(target, ranks), target))
            )
        assert isinstance(target, NativeModel)
        model = load_native(
            _like(target, settings), checkpoint, _rank_beside(target, ranks), target, _HEADS[head.method]
        )
        return found._replace(draft=HeadDraft(model, target, speculation.tokens))
    except LoadError as error:
        raise LoadError(f"the draft model: {error}") from None


def _load_mtp(config: EngineConfig, target: Model, tokens: int) -> Drafting:
    parallel = target.rank.parallel
    if not (isinstance(target, NativeModel) and isinstance(target.decoder, Llama) and target.decoder.mtp_names):
        return _without(
            parallel, "speculative_config.method is mtp, but this checkpoint has no MTP head that can be run"
        )
    found = Drafting(DraftShape(target.checkpoint.max_model_len, True), [target.decoder.config.num_hidden_layers])
    if not parallel.last:
        return found
    settings = config.model_copy(update={"kernels": target.platform.kind})
    head = load_native(settings, target.checkpoint, _rank_beside(target, parallel.tp_size), target, MtpHead)
    return found._replace(draft=HeadDraft(head, target, tokens))


def _like(target: Model, settings: EngineConfig) -> EngineConfig:
    """A head and its target run each other's matrices, so they have one precision."""
    precision = target.platform.precision
    products = "bfloat16" if precision.bfloat16_products else "float32"
    return settings.model_copy(update={"dtype": dtype_name(precision.weights), "cpu_products": products})


def _rank_beside(target: Model, ranks: int) -> Rank:
    communicator = target.rank.communicator if ranks > 1 else None
    return Rank(ParallelState(target.rank.parallel.tp_rank, ranks), communicator, target.platform.device.index or 0)


def _without(parallel: ParallelState, problem: str) -> Drafting:
    if parallel.samples:
        logger.warning("{}, so the model is served without speculation. The tokens are the same", problem)
    return Drafting()
