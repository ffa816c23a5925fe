"""What the tuner has found, kept in a file for each card and set of versions. It can be copied to other machines."""

import hashlib
import json
import re
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import msgspec
import torch
import triton
from loguru import logger

from halimede.config.caches import cache_home, code_digest
from halimede.kernels.gpu.card import CardProperties
from halimede.runner.tuning.outcomes import Outcomes


class TuningRecord(msgspec.Struct):
    about: str
    outcomes: dict[str, Outcomes] = {}  # by case
    chosen: dict[str, dict[str, str]] = {}  # by case and size. It is only shown: a start chooses from the outcomes

    @classmethod
    def read(cls, card: CardProperties) -> "TuningRecord":
        about, path = describe(card), record_path(card)
        try:
            record = msgspec.convert(json.loads(path.read_bytes()), cls)
        except (FileNotFoundError, NotADirectoryError):
            return cls(about)
        except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
            logger.warning("{} is unreadable, so the kernels are chosen afresh: {}", path, error)
            return cls(about)
        return record if record.about == about else cls(about)

    def write(self, card: CardProperties) -> None:
        """Only the holder of the lock may."""
        unfinished = record_path(card).with_suffix(".part")
        unfinished.write_bytes(msgspec.json.format(msgspec.json.encode(self), indent=1))
        unfinished.replace(record_path(card))

    def lines(self) -> Iterator[str]:
        for case, sizes in self.chosen.items():
            yield case
            for size, name in sizes.items():
                known = self.outcomes.get(case, {}).get(size, {})
                own, dropped = known.get(name), sum(bool(outcome.fault) for outcome in known.values())
                state = "checked" if own and own.bits else "unchecked"
                if own and own.seconds:
                    state = f"{own.seconds * 1e6:.1f} µs"
                yield f"  up to {size}: {name} ({state}; {len(known)} tried, {dropped} dropped)"


def describe(card: CardProperties) -> str:
    parts = [card.name, f"{card.processors} processors", f"torch {torch.__version__}", f"triton {triton.__version__}"]
    parts += [f"flash-attn {found.version}" for found in metadata.distributions(name="flash-attn")]
    return ", ".join([*parts, f"kernels {code_digest('kernels/gpu').hex()[:12]}"])


def record_path(card: CardProperties) -> Path:
    name, digest = re.sub(r"\W+", "-", card.name), hashlib.sha256(describe(card).encode()).hexdigest()[:12]
    return cache_home() / "tuning" / f"{name}-{digest}.json"
