"""What a step does for the sequences that need more than a count: grammars, logprobs, drafts and endings.

These features live here, so that the scheduler deals in token counts and blocks alone.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from halimede.engine.sequence import Sequence
from halimede.engine.speculation.draft import Draft
from halimede.protocol.errors import ErrorKind, RequestError
from halimede.protocol.request import EngineOutput, FinishReason
from halimede.protocol.step import MASKED, StepPlan, StepResult

if TYPE_CHECKING:
    from halimede.engine.speculation.chain import Chain

T = TypeVar("T")


@dataclass(slots=True)
class ScheduledStep:
    """A plan, with what the scheduler needs to take its result."""

    plan: StepPlan
    seqs: np.ndarray  # one per chunk
    generation: np.ndarray  # of each one's slot
    open_slots: int
    drafts: dict[Sequence, Draft]
    began: float
    decodes: bool  # it reads no prompt
    chain: "Chain | None" = None
    ahead: bool = False  # a grammar of it needs the token of an earlier step, which is still in flight


def fill_masks(step: ScheduledStep) -> np.ndarray:
    """A sequence that has failed or ended gets an empty mask, and its token is dropped."""
    masks: list[bytes] = []
    for seq in step.seqs[step.plan.chunks[MASKED] > 0]:
        if seq in step.drafts:
            masks += step.drafts[seq].masks
            continue
        try:
            masks.append(b"" if seq.abort or seq.ended else guarded("the output constraint", seq.constraint.mask))
        except RequestError as error:
            seq.abort = error
            masks.append(b"")
    return mask_table(masks)


def mask_table(masks: list[bytes]) -> np.ndarray:
    width = max(1, *map(len, masks))
    return np.frombuffer(b"".join(mask.ljust(width, b"\0") for mask in masks), np.uint8).reshape(-1, width)


def take_result(
    seq: Sequence, chunk: list[int], drafts: list[int], result: StepResult, end: int
) -> EngineOutput | None:
    """Advance the sequence by its chunk, whose rows of logits lie before `end`. Raises RequestError.

    None while its prompt is still being read. A draft stands if it is the token that its position drew anyway, so
    drafting changes no output.
    """
    _, start, count, _, scored, samples, _ = chunk
    first = end - 1 - len(drafts)
    tokens = result.tokens[first:end].tolist()
    del tokens[1 + next((index for index, draft in enumerate(drafts) if tokens[index] != draft), len(drafts)) :]
    finish = None
    if samples and not seq.ends.isdisjoint(tokens):
        del tokens[1 + min(map(tokens.index, seq.ends.intersection(tokens))) :]
        finish = FinishReason.STOP
    for row in result.errors:
        if first - scored <= row < first + len(tokens):
            raise RequestError(ErrorKind.INTERNAL, result.errors[row])
    if scored and seq.prompt_scores is not None:
        seq.prompt_scores[start:] = map(result.logprobs.__getitem__, range(first - scored, first))
    if not samples:
        if start + count < seq.limit:
            return None
        tokens = []

    seq.tokens += tokens
    if finish is None and len(seq.tokens) >= seq.limit:
        finish = seq.limit_reason
    if finish is None and seq.constraint:
        for token in tokens:
            guarded("the output constraint", seq.constraint.advance, token)
    wanted = samples and seq.sampling.params.logprobs is not None
    logprobs = [result.logprobs[first + index] for index in range(len(tokens))] if wanted else None
    output, seq.prompt_scores = EngineOutput(tokens, logprobs, seq.prompt_scores, finish=finish), None
    output.drafted, output.vector = len(drafts), result.vectors.get(first)
    return output


def guarded(name: str, method: Callable[..., T], *arguments: Any) -> T:
    """Whatever a request's own code raises fails its own request, not the engine."""
    try:
        return method(*arguments)
    except RequestError:
        raise
    except Exception as error:
        raise RequestError(ErrorKind.INTERNAL, f"{name} failed: {error!r}") from error
