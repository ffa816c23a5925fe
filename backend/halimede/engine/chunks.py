"""Turns a job's next tokens into a chunk, and the chunk's result into an output.

Per-request features live here, so that the scheduler deals in token counts and blocks alone.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from halimede.engine.job import Job
from halimede.protocol.errors import ErrorKind, RequestError
from halimede.protocol.media import StepMedia
from halimede.protocol.request import Finish, Output
from halimede.protocol.step import PENDING, Chunk, ChunkResult, Draw

T = TypeVar("T")


def make_chunk(job: Job, count: int, drafts: Sequence[int] = ()) -> Chunk:
    """The next `count` tokens that the job has not scheduled, then `drafts`."""
    start, end = job.scheduled, job.scheduled + count
    chunk = Chunk(job.id, job.tokens[start:end] or [PENDING], start, job.blocks, media=job.media)
    if drafts:
        chunk.tokens, chunk.drafts = [*chunk.tokens, *drafts], len(drafts)
    if len(job.tokens) <= end < job.limit:
        chunk.draw = _draw(job, drafts) if job.uses_history or job.constraint else job.draw
    if job.prompt_scores is not None:
        chunk.targets = job.tokens[start + 1 : end + 1]
        chunk.top_targets = job.draw.params.prompt_logprobs or 0
    return chunk


def batch_media(jobs: list[Job], chunks: list[Chunk]) -> StepMedia | None:
    """A step's images, as the model's processor batches them. If it fails, so do the jobs that have any."""
    batch = next((job.batch_media for job in jobs if job.media), None)
    try:
        return _guarded("the image processor", batch, chunks) if batch else None
    except RequestError as error:
        for job in jobs:
            if job.media:
                job.abort = error
        return None


def take_result(job: Job, chunk: Chunk, result: ChunkResult) -> Output | None:
    """Advance the job. None while its prompt is still being read. Raises RequestError."""
    if result.error is not None:
        raise RequestError(ErrorKind.INTERNAL, result.error)
    if result.targets and job.prompt_scores is not None:
        job.prompt_scores[chunk.start :] = result.targets
    job.computed = chunk.start + len(chunk.tokens)
    if chunk.draw is None and job.computed < job.limit:
        return None

    tokens, finish = result.tokens, None
    if not job.ends.isdisjoint(tokens):
        tokens = tokens[: 1 + min(tokens.index(end) for end in job.ends.intersection(tokens))]
        finish = Finish.STOP
    job.tokens += tokens
    if chunk.drafts:  # the cache holds the wrong guesses too, until the next chunk overwrites them
        job.computed = job.scheduled = len(job.tokens) - 1
    if finish is None and len(job.tokens) >= job.limit:
        finish = job.limit_reason
    if finish is None and job.constraint:
        _guarded("the output constraint", job.constraint.advance, tokens[0])
    output = Output(tokens, result.logprobs and result.logprobs[: len(tokens)], job.prompt_scores, finish=finish)
    job.prompt_scores = None
    return output


def _draw(job: Job, drafts: Sequence[int]) -> Draw:
    history = () if not job.uses_history else [*job.tokens, *drafts] if drafts else job.tokens
    mask = None
    if job.constraint:
        try:
            mask = _guarded("the output constraint", job.constraint.mask)
        except RequestError as error:
            job.abort = error  # the chunk still runs, and its token is dropped
    return Draw(job.draw.params, job.draw.seed, job.prompt_length, history, job.draw.banned, mask)


def _guarded(name: str, method: Callable[..., T], *arguments: Any) -> T:
    """Whatever a request's own code raises fails its own request, not the engine."""
    try:
        return method(*arguments)
    except RequestError:
        raise
    except Exception as error:
        raise RequestError(ErrorKind.INTERNAL, f"{name} failed: {error!r}") from error
