"""Which machine and device each rank runs on."""

from dataclasses import dataclass

from halimede.config.engine import EngineConfig
from halimede.protocol.errors import LoadError


@dataclass(frozen=True)
class Layout:
    """A replica's ranks are numbered stage by stage: rank = stage * tensor_parallel_size + its place in the stage."""

    nodes: tuple[tuple[int, ...], ...]  # [replica][rank]: its machine
    node: int  # this machine
    devices: dict[tuple[int, int], int]  # (replica, rank): device, for the ranks of this machine

    @property
    def nnodes(self) -> int:
        return self.nodes[-1][-1] + 1

    @property
    def sharded(self) -> bool:
        """Whether there are several ranks, so that each is a process of its own."""
        return len(self.nodes) * len(self.nodes[0]) > 1

    def ranks(self, replica: int, node: int) -> list[int]:
        return [rank for rank, home in enumerate(self.nodes[replica]) if home == node]


def plan_layout(config: EngineConfig) -> Layout:
    """Raises LoadError, with the valid choices, for a node count or device list that cannot work."""
    tp, stages, replicas = config.tensor_parallel_size, config.pipeline_parallel_size, config.data_parallel_size
    size, node = tp * stages, config.node_rank or 0
    total, nnodes = size * replicas, config.nnodes or (1 if config.node_rank is None else stages)
    if total > 4096:
        raise LoadError(f"tensor, pipeline and data parallel sizes: they make {total} ranks, and the limit is 4096")
    if total % nnodes:
        choices = ", ".join(str(count) for count in range(1, total + 1) if total % count == 0)
        raise LoadError(f"nnodes: {total} ranks do not divide evenly over {nnodes} nodes; the choices are {choices}")
    if node >= nnodes:
        raise LoadError(f"node_rank: {node} is too high for {nnodes} nodes (nnodes); the choices are 0 to {nnodes - 1}")

    # A stage's ranks talk far more than stages do, so machines take whole stages where they can.
    def home(replica: int, rank: int) -> int:
        return rank * nnodes // size if stages % nnodes == 0 else (replica * size + rank) * nnodes // total

    nodes = tuple(tuple(home(replica, rank) for rank in range(size)) for replica in range(replicas))
    groups = [[(replica, rank) for rank in range(size) if nodes[replica][rank] == node] for replica in range(replicas)]
    here = [rank for group in groups for rank in group]
    ids = _device_ids(config, [len(group) for group in groups if group])
    return Layout(nodes, node, dict(zip(here, ids, strict=True)))


def _device_ids(config: EngineConfig, sizes: list[int]) -> list[int]:
    if config.device_ids is None:
        return list(range(sum(sizes)))
    ids = [device for group in config.device_ids for device in group]
    if [len(group) for group in config.device_ids] != sizes:
        example = ";".join(",".join(str(sum(sizes[:i]) + n) for n in range(size)) for i, size in enumerate(sizes))
        raise LoadError(
            f"device_ids: {[list(group) for group in config.device_ids]} does not fit tensor_parallel_size (worldSize) "
            f"{config.tensor_parallel_size}, pipeline_parallel_size {config.pipeline_parallel_size} and "
            f"data_parallel_size (model_instance_number) {config.data_parallel_size}: this machine needs a group for "
            f"each replica and a device for each rank, such as {example};"
        )
    if min(ids) < 0 or len(set(ids)) < len(ids):
        raise LoadError(f"device_ids: each rank needs a device of its own, numbered from 0 (got {ids})")
    return ids
