"""Loads a draft model, or an MTP head, beside its target on the ranks of the last stage."""

from loguru import logger

from halimede.config.checkpoint import Checkpoint
from halimede.config.engine import EngineConfig
from halimede.config.speculation import Speculation, open_draft, read_speculation
from halimede.models.llama import Llama
from halimede.models.registry import family
from halimede.parallel.state import ParallelState
from halimede.protocol.errors import LoadError
from halimede.runner.loading.native import NativeModel, load_native
from halimede.runner.model import Model, Rank
from halimede.runner.speculation.draft import DraftModel
from halimede.runner.speculation.mtp import MtpDraft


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


def load_draft(config: EngineConfig, target: Model) -> DraftModel | None:
    """None where there is no draft, or this rank has no part in it."""
    speculation, parallel = read_speculation(config), target.rank.parallel
    if parallel.last and speculation.mtp:
        return _load_head(config, target)
    if not (parallel.last and target.capabilities.speculation and speculation.draft):
        return None
    if (checkpoint := open_draft(config, target.checkpoint, speculation)) is None:
        return None
    ranks = draft_ranks(config, speculation, checkpoint)
    shape = family(checkpoint).config_class.read(checkpoint.text_config)
    if any(map(shape.recurrent, range(shape.num_hidden_layers))):
        _warn(parallel, "A model with recurrent layers cannot be a draft")
        return None
    if parallel.tp_rank >= ranks:
        return None
    settings = speculation.draft.model_copy(update={"kernels": target.platform.kind})
    try:
        return DraftModel(load_native(settings, checkpoint, _rank_beside(target, ranks), target))
    except LoadError as error:
        raise LoadError(f"the draft model: {error}") from None


def _load_head(config: EngineConfig, target: Model) -> DraftModel | None:
    parallel = target.rank.parallel
    if not (isinstance(target, NativeModel) and isinstance(target.decoder, Llama) and target.decoder.mtp_names):
        _warn(parallel, "speculative_config.method is mtp, but this checkpoint has no MTP head that can be run")
        return None
    settings = config.model_copy(update={"kernels": target.platform.kind})
    head = load_native(settings, target.checkpoint, _rank_beside(target, parallel.tp_size), target, target.decoder)
    return MtpDraft(head, target)


def _rank_beside(target: Model, ranks: int) -> Rank:
    communicator = target.rank.communicator if ranks > 1 else None
    return Rank(ParallelState(target.rank.parallel.tp_rank, ranks), communicator, target.platform.device.index or 0)


def _warn(parallel: ParallelState, problem: str) -> None:
    if parallel.samples:
        logger.warning("{}, so the model is served without speculation. The tokens are the same", problem)
