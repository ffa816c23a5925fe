"""Step plans and their results as plain lists, for a link."""

import json
from typing import Any

from halimede.protocol.params import TEXT_FIELDS, SamplingParams
from halimede.protocol.request import PositionLogprobs
from halimede.protocol.step import Chunk, ChunkResult, SamplingMetadata, StepPlan


class PlanWriter:
    """Sends a request's sampling settings once. The `PlanReader` keeps them until the request is released."""

    def __init__(self) -> None:
        self._sent: set[int] = set()

    def write(self, plan: StepPlan) -> list[Any]:
        self._sent.difference_update(plan.released)
        return [[self._chunk(chunk) for chunk in plan.chunks], plan.released, plan.swap_out, plan.swap_in, plan.media]

    def _chunk(self, c: Chunk) -> tuple[Any, ...]:
        sampling = None
        if d := c.sampling:
            params = None
            if c.request_id not in self._sent:
                self._sent.add(c.request_id)
                params = d.params.model_dump_json(exclude_defaults=True, exclude=set(TEXT_FIELDS))
            sampling = params, d.seed, d.prompt_length, d.history, d.banned, d.mask
        return c.request_id, c.tokens, c.start, c.blocks, sampling, c.drafts, c.targets, c.top_targets


class PlanReader:
    def __init__(self) -> None:
        self._params: dict[int, SamplingParams] = {}

    def read(self, values: list[Any]) -> StepPlan:
        chunks, released, swap_out, swap_in, media = values
        for request_id in released:
            self._params.pop(request_id, None)
        out, back = [(block, slot) for block, slot in swap_out], [(slot, block) for slot, block in swap_in]
        return StepPlan([self._chunk(chunk) for chunk in chunks], released, out, back, media)

    def _chunk(self, values: list[Any]) -> Chunk:
        request_id, tokens, start, blocks, sampling, drafts, targets, top_targets = values
        if sampling:
            if sampling[0] is not None:
                self._params[request_id] = SamplingParams(**json.loads(sampling[0]))
            sampling = SamplingMetadata(self._params[request_id], *sampling[1:])
        return Chunk(request_id, tokens, start, blocks, sampling, drafts, targets, top_targets)


def write_results(results: list[ChunkResult]) -> list[Any]:
    return [(result.tokens, result.logprobs, result.targets, result.error) for result in results]


def read_results(values: list[Any]) -> list[ChunkResult]:
    return [
        ChunkResult(tokens, logprobs and _scores(logprobs), targets and _scores(targets), error)
        for tokens, logprobs, targets, error in values
    ]


def _scores(values: list[Any]) -> list[PositionLogprobs]:
    return [
        PositionLogprobs(token, logprob, rank, [(one, its) for one, its in top]) for token, logprob, rank, top in values
    ]
