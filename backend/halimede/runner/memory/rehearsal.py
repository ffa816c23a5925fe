"""Steps that a device runs before it serves, to find their peak memory and to compile every variant of its kernels.

Each variant serves a range of a step's counts of tokens, sequences or rows of logits, so each range has a step.
"""

from halimede.kernels.gpu.choice import ROW_LIMITS
from halimede.protocol.params import SamplingParams
from halimede.protocol.step import Chunk, SamplingMetadata, StepPlan
from halimede.runner.model import Model
from halimede.runner.step.compile import compile_step

_COSTLY = SamplingParams(
    top_k=50, top_p=0.9, typical_p=0.9, logprobs=20, prompt_logprobs=20, repetition_penalty=1.1, frequency_penalty=0.1,
    logit_bias={0: 1},
)  # fmt: skip


def rehearse(model: Model, briefly: bool = False) -> None:
    """All of them use block 0 of the cache. If `briefly`, only the smallest is run."""
    batch, length = model.kernels.batch, model.checkpoint.max_model_len
    tokens, sequences, sampling = batch.max_tokens, len(batch.lengths), SamplingMetadata(_COSTLY, 0, 0)
    step = compile_step(model, None, blocks=1, slots=sequences, graphs=False)

    def chunk(slot: int, count: int, end: int) -> Chunk:
        start = end - count if model.resumes else 0
        return Chunk(slot, [0] * count, start, (), sampling, scored=min(count, model.logit_rows) - 1)

    def prompts(first: int, total: int) -> list[Chunk]:
        counts = [min(length - 1, total - start) for start in range(0, total, length - 1)][: sequences - first]
        return [chunk(slot, count, length - 1) for slot, count in enumerate(counts, first)]

    decodes = [chunk(slot, 1, min(length - 1, 1024)) for slot in range(sequences)]
    mixed = decodes[:-1] + prompts(sequences - 1, tokens - sequences + 1)
    steps = [prompts(0, tokens), mixed, decodes]
    if model.platform.kind == "gpu":
        steps += [prompts(0, rows) for rows in ROW_LIMITS if rows < tokens]
        steps += [decodes[:rows] for rows in ROW_LIMITS if rows < sequences]
    for chunks in [*([] if briefly else steps), decodes[:1]]:
        step.run(StepPlan.of(chunks))
