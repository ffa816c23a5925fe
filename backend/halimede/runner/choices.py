"""Which rows of a step need logits, and what their tokens mean for each chunk."""

from collections.abc import Iterator, Sequence

from halimede.kernels.sampling import NONE_ALLOWED, NOT_FINITE, Choice, Chosen, uniform
from halimede.protocol.params import SamplingParams
from halimede.protocol.step import Chunk, ChunkResult

_PLAIN = SamplingParams(temperature=0)


def choices_of(chunk: Chunk) -> Iterator[tuple[int, Choice]]:
    """(row within the chunk, choice): first the prompt tokens to score, then each draft's row and the last."""
    for row, target in enumerate(chunk.targets):
        yield row, Choice(_PLAIN, forced=target, top=chunk.top_targets)
    draw, count = chunk.draw, len(chunk.tokens)
    if draw is None:
        yield count - 1, Choice(_PLAIN)  # only to find an overflow before the chunk's blocks are cached
        return
    params = draw.params
    for row in range(count - 1 - chunk.drafts, count):
        position = chunk.start + row + 1
        yield (
            row,
            Choice(
                params,
                uniform(draw.seed, position) if params.temperature else 0.0,
                draw.history[:position],
                draw.prompt_length,
                draw.banned if position - draw.prompt_length < params.min_tokens else (),
                draw.mask,
                top=params.logprobs,
            ),
        )


def result_of(chunk: Chunk, chosen: Sequence[Chosen], overflow: str) -> ChunkResult:
    """A draft stands if it is the token that its position would have drawn anyway, so guessing changes no output."""
    targets, drawn = chosen[: len(chunk.targets)], chosen[len(chunk.targets) :]
    drafts = chunk.tokens[len(chunk.tokens) - chunk.drafts :]
    right = next((index for index, draft in enumerate(drafts) if drawn[index].token != draft), len(drafts))
    drawn = drawn[: right + 1]
    if drawn[-1].token == NOT_FINITE or any(target.token == NOT_FINITE for target in targets):
        return ChunkResult(error=overflow)
    if drawn[-1].token == NONE_ALLOWED:
        return ChunkResult(error="min_tokens and the output constraint together rule out every token")
    return ChunkResult(
        [one.token for one in drawn] if chunk.draw else [],
        [one.scored for one in drawn if one.scored] or None,
        [one.scored for one in targets if one.scored] or None,
    )
