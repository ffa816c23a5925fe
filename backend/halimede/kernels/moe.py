"""A mixture of experts, in four steps that a back end can replace one by one."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Generic

from torch import Tensor

from halimede.kernels.linear import Matrix, OpsT, Routes, Rows


@dataclass
class Experts:
    """A mixture of gated MLPs. The matrices come from `MatrixStore.load_experts`."""

    up: Matrix
    down: Matrix
    top_k: int
    normalize: bool  # whether the chosen experts' shares are rescaled to sum to 1
    sigmoid: bool = False  # each expert is scored alone, not by a softmax
    bias: Tensor | None = None  # [experts]: added to the scores for the choice, and not for the shares
    groups: int = 1  # equal runs of experts. A group's score is its best, or with `sigmoid` the sum of its best two
    top_groups: int = 1  # experts are chosen from this many groups
    gains: Tensor | None = None  # [experts]: a last factor on each one's share
    root_softplus: bool = False  # with `sigmoid` and `normalize`: the score is sqrt(softplus(logit)) instead
    by_token: Tensor | None = (
        None  # int32 [vocabulary, top_k]: each token id's experts, all different, in place of a choice
    )
    first: int = 0  # of those that this rank holds. The others add nothing here
    elsewhere: int = 0  # how many it does not hold

    @property
    def held(self) -> int:
        return self.up.segments[0].weights.count

    @property
    def count(self) -> int:
        return self.held + self.elsewhere


class MoeMethod(ABC, Generic[OpsT, Rows, Routes]):
    def __call__(self, ops: OpsT, x: Rows, router_logits: Rows, layer: Experts) -> Rows:
        chosen, shares = self.route(ops, router_logits, layer)
        rows, routes = self.dispatch(ops, x, chosen, shares, layer)
        return self.combine(ops, self.compute(ops, rows, routes, layer), shares, routes)

    @abstractmethod
    def route(self, ops: OpsT, logits: Rows, layer: Experts) -> tuple[Rows, Rows]:
        """Each token's `top_k` experts, the best first, and their shares."""

    @abstractmethod
    def dispatch(self, ops: OpsT, x: Rows, chosen: Rows, shares: Rows, layer: Experts) -> tuple[Rows, Routes]:
        """The rows as the experts read them, and which expert each goes to."""

    @abstractmethod
    def compute(self, ops: OpsT, rows: Rows, routes: Routes, layer: Experts) -> Rows:
        """A row for each pair of a token and an expert."""

    @abstractmethod
    def combine(self, ops: OpsT, results: Rows, shares: Rows, routes: Routes) -> Rows:
        """Adds up each token's rows, in the order of its choices."""
