"""Turns a sequence's next tokens into a chunk, and the chunk's result into an output.

Per-request features live here, so that the scheduler deals in token counts and blocks alone.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from halimede.engine.sequence import Sequence
from halimede.protocol.errors import ErrorKind, RequestError
from halimede.protocol.media import StepMedia
from halimede.protocol.request import EngineOutput, FinishReason
from halimede.protocol.step import PENDING, Chunk, ChunkResult, SamplingMetadata

T = TypeVar("T")


def make_chunk(seq: Sequence, count: int, drafts: tuple[int, ...] = ()) -> Chunk:
    """The next `count` tokens that the sequence has not scheduled, then `drafts`."""
    start, end = seq.scheduled, seq.scheduled + count
    chunk = Chunk(seq.id, seq.tokens[start:end] or [PENDING], start, seq.blocks, media=seq.media)
    if drafts:
        chunk.tokens, chunk.drafts = [*chunk.tokens, *drafts], len(drafts)
    if len(seq.tokens) <= end < seq.limit:
        chunk.sampling = _sampling_metadata(seq, drafts) if seq.uses_history or seq.constraint else seq.sampling
    if seq.prompt_scores is not None:
        chunk.targets = seq.tokens[start + 1 : end + 1]
        chunk.top_targets = seq.sampling.params.prompt_logprobs or 0
    return chunk


def batch_media(seqs: list[Sequence], chunks: list[Chunk]) -> StepMedia | None:
    """A step's images, as the model's processor batches them. If it fails, so do the sequences that have any."""
    batch = next((seq.batch_media for seq in seqs if seq.media), None)
    try:
        return _guarded("the image processor", batch, chunks) if batch else None
    except RequestError as error:
        for seq in seqs:
            if seq.media:
                seq.abort = error
        return None


def take_result(seq: Sequence, chunk: Chunk, result: ChunkResult) -> EngineOutput | None:
    """Advance the sequence. None while its prompt is still being read. Raises RequestError."""
    if result.error is not None:
        raise RequestError(ErrorKind.INTERNAL, result.error)
    if result.targets and seq.prompt_scores is not None:
        seq.prompt_scores[chunk.start :] = result.targets
    seq.computed = chunk.start + len(chunk.tokens)
    if chunk.sampling is None and seq.computed < seq.limit:
        return None

    tokens, finish = result.tokens, None
    if not seq.ends.isdisjoint(tokens):
        tokens = tokens[: 1 + min(tokens.index(end) for end in seq.ends.intersection(tokens))]
        finish = FinishReason.STOP
    seq.tokens += tokens
    if chunk.drafts:  # the cache holds the wrong draft tokens too, until the next chunk overwrites them
        seq.computed = seq.scheduled = len(seq.tokens) - 1
    if finish is None and len(seq.tokens) >= seq.limit:
        finish = seq.limit_reason
    if finish is None and seq.constraint:
        _guarded("the output constraint", seq.constraint.advance, tokens[0])
    output = EngineOutput(tokens, result.logprobs and result.logprobs[: len(tokens)], seq.prompt_scores, finish=finish)
    seq.prompt_scores = None
    return output


def _sampling_metadata(seq: Sequence, drafts: tuple[int, ...]) -> SamplingMetadata:
    history = () if not seq.uses_history else [*seq.tokens, *drafts] if drafts else seq.tokens
    mask = None
    if seq.constraint:
        try:
            mask = _guarded("the output constraint", seq.constraint.mask)
        except RequestError as error:
            seq.abort = error  # the chunk still runs, and its token is dropped
    return SamplingMetadata(
        seq.sampling.params, seq.sampling.seed, seq.prompt_length, history, seq.sampling.banned, mask
    )


def _guarded(name: str, method: Callable[..., T], *arguments: Any) -> T:
    """Whatever a request's own code raises fails its own request, not the engine."""
    try:
        return method(*arguments)
    except RequestError:
        raise
    except Exception as error:
        raise RequestError(ErrorKind.INTERNAL, f"{name} failed: {error!r}") from error
