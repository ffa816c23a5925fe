"""Which rows of a step need logits, and what their tokens mean for each chunk."""

from collections.abc import Iterator, Sequence

from halimede.kernels.sampling import NONE_ALLOWED, NOT_FINITE, SamplerOutput, SamplingRow, uniform
from halimede.protocol.params import SamplingParams
from halimede.protocol.step import Chunk, ChunkResult

_PLAIN = SamplingParams(temperature=0)


def step_rows(chunks: Sequence[Chunk]) -> tuple[list[int], list[SamplingRow], list[int]]:
    """A step's `logits_indices`, how to sample each, and where each chunk's begin and end among them."""
    indices: list[int] = []
    rows: list[SamplingRow] = []
    first, bounds = 0, [0]
    for chunk in chunks:
        for index, row in _chunk_rows(chunk):
            indices.append(first + index)
            rows.append(row)
        first += len(chunk.tokens)
        bounds.append(len(rows))
    return indices, rows, bounds


def _chunk_rows(chunk: Chunk) -> Iterator[tuple[int, SamplingRow]]:
    """By their place in the chunk: first the prompt tokens to score, then each draft's row and the last."""
    for row, target in enumerate(chunk.targets):
        yield row, SamplingRow(_PLAIN, forced=target, top=chunk.top_targets)
    sampling, count = chunk.sampling, len(chunk.tokens)
    if sampling is None:
        yield count - 1, SamplingRow(_PLAIN)  # only to find an overflow before the chunk's blocks are cached
        return
    params = sampling.params
    for row in range(count - 1 - chunk.drafts, count):
        position = chunk.start + row + 1
        yield (
            row,
            SamplingRow(
                params,
                uniform(sampling.seed, position) if params.temperature else 0.0,
                sampling.history[:position],
                sampling.prompt_length,
                sampling.banned if position - sampling.prompt_length < params.min_tokens else (),
                sampling.mask,
                top=params.logprobs,
            ),
        )


def result_of(chunk: Chunk, chosen: Sequence[SamplerOutput], overflow: str) -> ChunkResult:
    """A draft stands if it is the token that its position would have drawn anyway, so drafting changes no output."""
    targets, drawn = chosen[: len(chunk.targets)], chosen[len(chunk.targets) :]
    drafts = chunk.tokens[len(chunk.tokens) - chunk.drafts :]
    right = next((index for index, draft in enumerate(drafts) if drawn[index].token != draft), len(drafts))
    drawn = drawn[: right + 1]
    if drawn[-1].token == NOT_FINITE or any(target.token == NOT_FINITE for target in targets):
        return ChunkResult(error=overflow)
    if drawn[-1].token == NONE_ALLOWED:
        return ChunkResult(error="min_tokens and the output constraint together rule out every token")
    return ChunkResult(
        [one.token for one in drawn] if chunk.sampling else [],
        [one.scored for one in drawn if one.scored] or None,
        [one.scored for one in targets if one.scored] or None,
    )
