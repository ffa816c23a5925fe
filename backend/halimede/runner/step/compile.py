"""The last of loading's three steps."""

from collections.abc import Sequence

from halimede.runner.model import Model, Taps
from halimede.runner.speculation.draft import DraftModel
from halimede.runner.step.base import Step
from halimede.runner.step.generation import GenerationStep
from halimede.runner.step.pooling import PoolingStep


def compile_step(
    model: Model, draft: DraftModel | None, blocks: int, slots: int, graphs: bool = True, tapped: Sequence[int] = ()
) -> Step:
    """`tapped` are the layers that a draft head reads, whether or not this rank has it."""
    compiled = model.compile(blocks, Taps(tapped, draft.combine if draft else None), graphs)
    if model.checkpoint.pooling:
        return PoolingStep(model, compiled, slots)
    return GenerationStep(model, compiled, slots, draft.compile(model, compiled, blocks) if draft else None)
