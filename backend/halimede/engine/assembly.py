"""Puts a replica's scheduler together with what serves it: its pool, its proposers and its gates."""

import time
from collections.abc import Callable

from halimede.config.engine import EngineConfig
from halimede.config.speculation import read_speculation
from halimede.engine.blocks import BlockPool
from halimede.engine.images import EncoderCache
from halimede.engine.queue import RequestQueue
from halimede.engine.scheduler import Scheduler
from halimede.engine.slots import Slots
from halimede.engine.speculation.chain import ChainProposer
from halimede.engine.speculation.draft import Proposer
from halimede.engine.speculation.drafter import Drafter
from halimede.engine.speculation.model import ModelProposer
from halimede.engine.speculation.ngram import NgramProposer
from halimede.protocol.histogram import Histogram
from halimede.protocol.request import EngineStats
from halimede.protocol.step import Executor


def make_scheduler(
    config: EngineConfig,
    executor: Executor,
    queue: RequestQueue,
    totals: EngineStats,
    clock: Callable[[], float] = time.perf_counter,
    gaps: Histogram | None = None,
) -> Scheduler:
    can = executor.capabilities
    pool = BlockPool(can.num_blocks, config.block_size, can.cache_groups(config.block_size), can.host_blocks)
    slots = Slots(min(config.max_num_seqs, can.num_blocks), pool)  # each has a block of its own
    drafter = _make_drafter(config, executor, slots, clock)
    scheduler = Scheduler(config, can, queue, slots, drafter, totals, gaps or Histogram(), clock)
    scheduler.gates.append(EncoderCache(executor, slots, config.step_timeout, scheduler.wake))
    return scheduler


def _make_drafter(config: EngineConfig, executor: Executor, slots: Slots, clock: Callable[[], float]) -> Drafter:
    can, speculation = executor.capabilities, read_speculation(config)
    # A head cannot go on from an n-gram's guess, since it has no state for that token.
    proposers: list[Proposer] = [] if can.draft and can.draft.reads_target else [NgramProposer(*speculation.lookup)]
    if can.draft:
        kind = ChainProposer if can.draft.chains else ModelProposer
        proposers.append(kind(executor, slots, config.max_num_batched_tokens, clock))
    lacks_draft = (speculation.draft or speculation.mtp) and not can.draft
    tokens = speculation.tokens if can.speculation and not lacks_draft else 0
    return Drafter(proposers, tokens, can.free_rows, clock, speculation.adaptive)
