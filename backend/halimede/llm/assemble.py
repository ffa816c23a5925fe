"""Puts an engine together from its settings."""

from halimede.config.checkpoint import open_checkpoint
from halimede.config.engine import EngineConfig
from halimede.engine.engine import Engine
from halimede.engine.replica import Fuse
from halimede.protocol.step import Executor


def start_engine(config: EngineConfig) -> Engine:
    """Load the model, and return once it serves. Raises LoadError."""
    checkpoint = open_checkpoint(config)

    def start_runner(replica: int, fuse: Fuse) -> Executor:
        from halimede.runner.runner import Runner  # it brings in torch

        return Runner(config, checkpoint)

    return Engine(config, checkpoint, start_runner)
