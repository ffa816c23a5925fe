"""Steps that a device runs before it serves, to find their peak memory and to compile every variant of its kernels.

Each variant is chosen by a threshold on a step's counts of tokens, sequences or rows of logits. So the smallest and
the largest step of each kind meet them all.
"""

from halimede.parallel.state import Communicator, ParallelState
from halimede.protocol.params import SamplingParams
from halimede.protocol.step import Chunk, SamplingMetadata, StepPlan
from halimede.runner.model import Model
from halimede.runner.pooling import stepper_class

_COSTLY = SamplingParams(
    **{"top_k": 50, "top_p": 0.9, "typical_p": 0.9, "logprobs": 20, "prompt_logprobs": 20},
    **{"repetition_penalty": 1.1, "frequency_penalty": 0.1, "logit_bias": {0: 1}},
)


def rehearse(model: Model, parallel: ParallelState, communicator: Communicator | None) -> None:
    """All of them use block 0 of the cache."""
    batch, length = model.kernels.batch, model.checkpoint.max_model_len
    tokens, sequences, lot = len(batch.token_ids), len(batch.lengths), len(batch.logits_indices)
    stepper, sampling = stepper_class(model)(model, sequences, parallel, communicator), SamplingMetadata(_COSTLY, 0, 0)

    def prompts(first: int, total: int) -> list[Chunk]:
        counts = [min(length - 1, total - start) for start in range(0, total, length - 1)][: sequences - first]
        return [
            Chunk(slot, [0] * count, (length - 1 - count) * model.causal, (), sampling, scored=min(count, lot) - 1)
            for slot, count in enumerate(counts, first)
        ]

    decodes = [Chunk(slot, [0], (min(length - 1, 1024) - 1) * model.causal, (), sampling) for slot in range(sequences)]
    mixed = decodes[:-1] + prompts(sequences - 1, tokens - sequences + 1)
    for chunks in (prompts(0, tokens), mixed, decodes, prompts(0, min(tokens, 2)), decodes[:1]):
        stepper.apply(plan := StepPlan.of(chunks))
        stepper.start(model, plan)(None)
