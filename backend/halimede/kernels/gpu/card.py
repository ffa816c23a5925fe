"""What the order of candidates is guessed from, before any has been timed."""

from typing import NamedTuple

import torch


class CardProperties(NamedTuple):
    name: str
    capability: int  # of an NVIDIA card, such as 90; else 0
    processors: int
    shared_bytes: int  # that one program may use
    interpreted: bool = False

    @property
    def fp8(self) -> bool:
        """Whether it multiplies and converts E4M3. AMD's MI300 has another format under that name."""
        return self.capability >= 89 or self.interpreted

    @property
    def ptx(self) -> bool:
        """Whether our inline assembly runs on it."""
        return self.capability >= 80


INTERPRETER = CardProperties("Triton's interpreter", 0, 2, 1 << 20, interpreted=True)


def find_card(device: torch.device) -> CardProperties:
    """Other vendors' cards appear as cuda too, and state capabilities that mean something else."""
    if device.type == "cpu":
        return INTERPRETER
    about = torch.get_device_module(device).get_device_properties(device.index or 0)
    nvidia = about.name.startswith(("NVIDIA", "Tesla"))
    return CardProperties(
        about.name,
        10 * about.major + about.minor if nvidia else 0,
        getattr(about, "multi_processor_count", 32),
        getattr(about, "shared_memory_per_block_optin", 0) or 64 << 10,
    )
