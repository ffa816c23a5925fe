"""Puts an engine together from its settings."""

import sys
import threading
from contextlib import nullcontext
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakSet

from loguru import logger

from halimede.config.checkpoint import Checkpoint, open_checkpoint
from halimede.config.engine import EngineConfig
from halimede.config.extras import MissingExtra, require_torch
from halimede.config.host import available_memory
from halimede.config.kv_transfer import read_transfer
from halimede.config.layout import Layout, plan_layout
from halimede.config.lora import named_adapters
from halimede.config.numa import numa_nodes, suggest_layout
from halimede.config.speculation import open_draft, read_speculation, with_verifier
from halimede.engine.control import Control
from halimede.engine.engine import Engine
from halimede.engine.fuse import Fuse
from halimede.llm.draft import check_draft
from halimede.processing.input_processor import sampling_defaults
from halimede.processing.replies.formats import check_parser_names
from halimede.protocol.errors import LoadError
from halimede.protocol.step import Executor
from halimede.protocol.weights import WeightUpdate
from halimede.workers.group import RankGroup
from halimede.workers.identity import cache_identity, identity
from halimede.workers.rendezvous import Rendezvous

if TYPE_CHECKING:
    from halimede.engine.kv_transfer.connector import Connector

_engines: WeakSet[Engine] = WeakSet()  # of this process, which share its memory
_loading = threading.Lock()


def start_engine(config: EngineConfig, in_process: bool = False) -> Engine:
    """Load the model, and return once it serves. Raises LoadError.

    A single rank on the CPU runs in this process. Several are each a process of their own, and so is one on an
    accelerator, unless `in_process`: a fault that spoils the device's context then ends with that process.
    """
    require_torch()
    logger.info("Loading {}", config.model)
    layout = check_settings(config := with_verifier(config))
    checkpoint = open_checkpoint(config)
    open_draft(config, checkpoint, read_speculation(config))  # downloads it, so that no rank has to
    with _loading if layout.nnodes == 1 else nullcontext():  # other nodes may keep it waiting for any time
        _engines.add(engine := _start(config, checkpoint, layout, in_process))
    return engine


def check_settings(config: EngineConfig) -> Layout:
    """Raises LoadError for all that is wrong in the settings or the model's small files. It downloads no weights."""
    require_torch()
    check_parser_names(config)
    named_adapters(config)
    if read_transfer(config) and not find_spec("mooncake"):
        raise LoadError(f"kv_transfer_config: {MissingExtra('mooncake', 'mooncake')}")
    layout = plan_layout(config)
    if layout.node:
        raise LoadError(f"node_rank: only node 0 takes requests; start node {layout.node} with `halimede serve`")
    checkpoint = open_checkpoint(config, weights=False)
    if checkpoint.pooling and (config.kv_transfer_config or read_speculation(config).tokens):
        feature = "kv_transfer_config" if config.kv_transfer_config else "speculation"
        raise LoadError(f"{feature}: is for a model that generates, and this one pools")
    sampling_defaults(config, checkpoint)
    check_draft(config, checkpoint)

    from halimede.runner.loading.select import check_loadable, needs_ranks  # it brings in torch

    check_loadable(config, checkpoint)
    needs_ranks(config, checkpoint, layout)
    if config.kv_offloading_size * 2**30 > (memory := available_memory()):
        raise LoadError(f"kv_offloading_size: is more than the {memory / 2**30:.1f} GiB of memory that are free")
    return layout


def _start(config: EngineConfig, checkpoint: Checkpoint, layout: Layout, in_process: bool) -> Engine:
    from halimede.models.registry import is_native
    from halimede.models.weights.files import fingerprints
    from halimede.runner.loading.defaults import accelerator, with_device_defaults
    from halimede.runner.loading.platform import check_context, choose_device
    from halimede.runner.loading.select import needs_ranks
    from halimede.runner.runner import ModelRunner  # these bring in torch

    if not is_native(config, checkpoint):  # transformers' code is given no images
        checkpoint = replace(checkpoint, text_only=True)
    config, accelerated = with_device_defaults(config, checkpoint, layout), accelerator(config) is not None
    heads = checkpoint.text_config.get("num_attention_heads") or 1
    if not accelerated and (advice := suggest_layout(len(numa_nodes()), len(layout.devices), heads)):
        logger.info(advice)

    def promised() -> int:
        return sum(engine.promised_bytes for engine in _engines.copy() if engine.config is not config)

    def check_source(update: WeightUpdate | None) -> None:
        folder, earlier = (Path(update.folder), update.fingerprints) if update else (checkpoint.path, first_files)
        if fingerprints(folder) != earlier:
            raise LoadError(f"{folder}: its weights have been changed or removed since they were loaded; update them")

    def wanted() -> Checkpoint:
        """A replica that restarts takes the latest weights."""
        if update := control.wanted.residency.update:
            check_source(update)
        return replace(checkpoint, update=update)

    def start_runner(replica: int, fuse: Fuse) -> Executor:
        for index in layout.devices.values() if accelerated else ():
            check_context(choose_device(config, index))
        return ModelRunner(config, wanted(), device_index=layout.devices[0, 0], promised=promised())

    def start_ranks(replica: int, fuse: Fuse) -> Executor:
        return RankGroup(config, wanted(), layout, rendezvous, promised, replica, fuse)

    control, first_files = Control(check_source), fingerprints(checkpoint.path)
    if not needs_ranks(config, checkpoint, layout, accelerated and not in_process and sys.platform == "linux"):
        return Engine(config, checkpoint, start_runner, None, _connector(config, checkpoint), control)
    if sys.platform != "linux":
        raise LoadError("tensor, pipeline and data parallel sizes: more than one rank needs Linux")
    rendezvous = Rendezvous(config, layout, identity(config, checkpoint, layout)) if layout.nnodes > 1 else None
    stop = rendezvous.close if rendezvous else None
    return Engine(config, checkpoint, start_ranks, stop, _connector(config, checkpoint), control)


def _connector(config: EngineConfig, checkpoint: Checkpoint) -> "Connector | None":
    if (settings := read_transfer(config)) is None:
        return None
    from halimede.engine.kv_transfer.connector import Connector

    return Connector(settings, cache_identity(config, checkpoint))
