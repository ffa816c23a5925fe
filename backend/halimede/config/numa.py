"""Keeps each rank on the cores of one NUMA node.

Linux puts a page on the node whose core first touches it. A rank reads its own weights and writes its own cache, so
both then lie in that node's memory, and spill to another's only when it is full.
"""

import os
from pathlib import Path

Cores = frozenset[int]


def numa_nodes(root: Path = Path("/"), allowed: Cores | None = None) -> list[Cores]:
    """The cores that this process may use, by node. Nodes that have none of them are left out."""
    files = root.glob("sys/devices/system/node/node[0-9]*/cpulist")
    nodes = [_cores(file.read_text()) for file in sorted(files, key=lambda file: int(file.parent.name[4:]))]
    return [own for node in nodes if (own := node & (allowed or os.sched_getaffinity(0)))]


def place_ranks(nodes: list[Cores], ranks: int, cores: int, threads: int | None) -> list[tuple[Cores | None, int]]:
    """For each rank of this machine, the cores to keep it on, and its threads. `cores` is the machine's quota.

    Neighbours share a node, and with fewer ranks than nodes, each has several. Ranks stay free if they do not divide
    evenly, or if `threads` were asked for that would not fit.
    """
    share = max(cores // ranks, 1)
    free: list[tuple[Cores | None, int]] = [(None, threads or share)] * ranks
    if len(nodes) < 2 or ranks < 2 or (ranks % len(nodes) and len(nodes) % ranks):
        return free
    each, sharing = max(len(nodes) // ranks, 1), max(ranks // len(nodes), 1)
    homes = [Cores().union(*nodes[rank * len(nodes) // ranks :][:each]) for rank in range(ranks)]
    rooms = [len(home) // sharing for home in homes]
    if min(rooms) < (threads or max(share // 2, 1)):  # a cpuset may leave a node next to nothing
        return free
    return [(home, threads or min(room, share)) for home, room in zip(homes, rooms, strict=True)]


def suggest_layout(nodes: int, ranks: int, heads: int) -> str | None:
    """For a model with so many attention heads, unless every node has ranks of its own already."""
    if nodes < 2 or ranks % nodes == 0:
        return None
    flag = "-tp" if heads % nodes == 0 else "-dp"
    return f"This host has {nodes} NUMA nodes. With `{flag} {nodes}`, each rank keeps to one node's cores and memory"


def _cores(text: str) -> Cores:
    """Of a list such as 0-15,32-47."""
    spans = [span.split("-") for span in text.strip().split(",") if span]
    return Cores(core for span in spans for core in range(int(span[0]), int(span[-1]) + 1))
