"""How many threads torch's own operations take. Their last bits can depend on it.

torch gives a new thread the count that any thread set last, which may be a passing 1. So the count is kept here.
"""

import torch

from halimede.config.host import cpu_count

_USUAL = min(cpu_count(), torch.get_num_threads())  # torch knows nothing of a container's limit
_count = _USUAL


def limit(count: int | None) -> None:
    global _count
    _count = count or _USUAL
    restore()


def count() -> int:
    return _count


def restore() -> None:
    """For this thread, and for those that start later."""
    torch.set_num_threads(_count)
