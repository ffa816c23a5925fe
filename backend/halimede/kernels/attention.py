"""Attention over the paged cache. Each layer has a backend of its own."""

from abc import ABC, abstractmethod
from typing import ClassVar, Generic, TypeVar

from halimede.kernels.layers import Attention
from halimede.kernels.linear import OpsT, Rows

Plan = TypeVar("Plan")


class AttentionBackend(ABC, Generic[OpsT, Rows, Plan]):
    """A back end lists these, and each layer goes to the first that supports it. They only read the cache."""

    name: ClassVar[str]

    @abstractmethod
    def supports(self, layer: Attention) -> bool: ...

    @abstractmethod
    def plan(self, ops: OpsT, layer: Attention) -> Plan:
        """Worked out once a step, for all the layers with these heads and this window."""

    @abstractmethod
    def run(self, ops: OpsT, queries: Rows, layer: Attention, plan: Plan) -> Rows:
        """`queries` come from `Ops.store_kv`. Each row of the result is [heads, value_dim]."""
