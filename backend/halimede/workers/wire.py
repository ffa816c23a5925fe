"""Step plans and their results as plain lists, for a link."""

import json
from dataclasses import fields
from operator import attrgetter
from typing import Any

import numpy as np

from halimede.protocol.params import TEXT_FIELDS, SamplingParams
from halimede.protocol.request import PositionLogprobs
from halimede.protocol.step import COLUMNS, SamplingMetadata, StepPlan, StepResult

_INTEGERS = np.dtype("<i4")
_REST = attrgetter(*(field.name for field in fields(SamplingMetadata)[1:]))


def write_plan(plan: StepPlan) -> list[Any]:
    new = [
        (slot, s.params.model_dump_json(exclude_defaults=True, exclude={*TEXT_FIELDS}), *_REST(s))
        for slot, s in plan.new
    ]
    tables = map(_packed, (plan.chunks, plan.tokens, plan.blocks))
    return [*tables, plan.released, new, plan.swap_out, plan.swap_in, plan.media]


def read_plan(values: list[Any]) -> StepPlan:
    chunks, tokens, blocks, released, new, swap_out, swap_in, media = values
    return StepPlan(
        _table(chunks, COLUMNS),
        released,
        [
            (slot, SamplingMetadata(SamplingParams(**json.loads(params)), seed, length, tuple(banned), *rest))
            for slot, params, seed, length, banned, *rest in new
        ],
        _table(tokens, 3),
        _table(blocks, 3),
        [(block, slot) for block, slot in swap_out],
        [(slot, block) for slot, block in swap_in],
        media,
    )


def write_result(result: StepResult) -> list[Any]:
    by_row = (list(values.items()) for values in (result.logprobs, result.errors, result.vectors))
    return [_packed(result.tokens), *by_row, result.open_slots]


def read_result(values: list[Any]) -> StepResult:
    tokens, logprobs, errors, vectors, open_slots = values
    scores = {
        row: PositionLogprobs(token, logprob, rank, [(one, its) for one, its in top])
        for row, (token, logprob, rank, top) in logprobs
    }
    return StepResult(np.frombuffer(tokens, _INTEGERS), scores, dict(errors), open_slots, dict(vectors))


def _packed(values: np.ndarray) -> bytes:
    return values.astype(_INTEGERS, copy=False).tobytes()


def _table(data: bytes, rows: int) -> np.ndarray:
    return np.frombuffer(data, _INTEGERS).reshape(rows, len(data) // (4 * rows))
