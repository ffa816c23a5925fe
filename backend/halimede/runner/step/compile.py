"""The last of loading's three steps."""

from halimede.runner.model import Model
from halimede.runner.speculation.draft import DraftModel
from halimede.runner.step.base import Step
from halimede.runner.step.generation import GenerationStep
from halimede.runner.step.pooling import PoolingStep


def compile_step(model: Model, draft: DraftModel | None, blocks: int, slots: int, graphs: bool = True) -> Step:
    compiled = model.compile(blocks, draft.target_layers if draft else (), graphs)
    if model.checkpoint.pooling:
        return PoolingStep(model, compiled, slots)
    return GenerationStep(model, compiled, slots, draft.compile(model, compiled, blocks) if draft else None)
