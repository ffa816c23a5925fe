"""halimede tune: search for a model's fastest kernels on this card, for longer than a start does."""

import argparse

from halimede.config.flags import add_engine_flags, engine_config
from halimede.config.layout import plan_layout
from halimede.protocol.errors import LoadError

_SECONDS = 1800


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_flags(parser)


def run(args: argparse.Namespace) -> int:
    from halimede.llm.assemble import start_engine
    from halimede.runner.loading.defaults import accelerator
    from halimede.runner.loading.platform import choose_device

    config = engine_config(args)
    if config.kernels not in ("auto", "gpu") or not (accelerator(config) or config.kernels == "gpu"):
        raise LoadError("only the gpu kernels have candidates to choose from, and these settings do not use them")
    changes: dict[str, object] = {
        "tuning_seconds": _SECONDS if config.tuning_seconds is None else config.tuning_seconds,
        "enforce_eager": True,
    }
    if config.data_parallel_size > 1:  # replicas share one choice
        changes |= {"data_parallel_size": 1, "device_ids": None}
    start_engine(config.model_copy(update=changes)).close()

    from halimede.kernels.gpu.card import find_card
    from halimede.runner.tuning.record import TuningRecord, record_path

    card = find_card(choose_device(config, plan_layout(config).devices[0, 0]))
    record = TuningRecord.read(card)
    if not record.chosen:
        raise LoadError("nothing was tuned: the log above says why")
    print(record.about, *record.lines(), f"Kept in {record_path(card)}", sep="\n")
    return 0
