"""Compares two recordings, and judges the differences by the thresholds of their precision."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from halimede.measure.endpoints.base import LOWEST_LOGPROB, Score
from halimede.measure.verify.recording import Case, Precision, Recording, Reply, coarsest

FORMAT = "halimede-verify-result"
VERSION = 1


class Thresholds(NamedTuple):
    top1_agreement: float  # at least
    mean_error: float  # at most, in nats, like the rest
    p99_error: float
    gap: float


THRESHOLDS: dict[Precision, Thresholds] = {
    "float32": Thresholds(0.995, 0.001, 0.005, 0.005),
    "float16": Thresholds(0.98, 0.015, 0.1, 0.15),
    "bfloat16": Thresholds(0.93, 0.08, 0.5, 0.75),
    "int8": Thresholds(0.90, 0.12, 0.8, 1.0),
    "int4": Thresholds(0.80, 0.4, 3.0, 3.0),
}


@dataclass
class Check:
    name: str
    title: str
    value: float | None  # None: there was nothing to measure it on
    relation: str
    limit: float

    @property
    def passed(self) -> bool | None:
        if self.value is None:
            return None
        return self.value >= self.limit if self.relation == ">=" else self.value <= self.limit


class Parting(NamedTuple):
    """Where a greedy reply first leaves another."""

    position: int  # in the reply, from 0
    gap: float  # how much less likely its token is than the best one, to the side that gave the other reply


def compare(sut: Recording, ref: Recording, precision: Precision | None = None) -> dict[str, Any]:
    """The result, as JSON. A side whose precision is unknown counts as bfloat16."""
    precision = precision or coarsest(*(side.system.precision or "bfloat16" for side in (sut, ref)))
    assert precision is not None
    limits = THRESHOLDS[precision]
    cases = [_compare_case(*each) for each in zip(ref.plan.prompts, sut.cases, ref.cases, strict=True)]
    errors, agreements, decoding = (
        [v for case in cases for v in case[key]] for key in ("errors", "agrees", "decoding")
    )
    replied = [case for case in cases if case["decoding"] or case["divergence"]]
    repeated = [case for case in cases if case["repeats"] is not None]

    def worst_gap(among: list[dict[str, Any]], key: str) -> float | None:
        return max((case[key]["gap"] if case[key] else 0.0 for case in among), default=None)

    same_tokens = [case["same_prompt_tokens"] for case in cases if case["same_prompt_tokens"] is not None]
    p99 = float(np.percentile(errors, 99)) if errors else None
    checks = [
        Check("tokenization", "prompts tokenized alike", _mean(same_tokens), ">=", 1),
        Check("top1_agreement", "top-1 agreement", _mean(agreements), ">=", limits.top1_agreement),
        Check("mean_error", "mean logprob error", _mean(errors), "<=", limits.mean_error),
        Check("p99_error", "99th percentile of logprob error", p99, "<=", limits.p99_error),
        Check("decode_error", "mean logprob error while decoding", _mean(decoding), "<=", limits.mean_error),
        Check(
            "divergence_gap", "largest gap at a first divergence", worst_gap(replied, "divergence"), "<=", limits.gap
        ),
        Check("load_gap", "largest gap at a change under load", worst_gap(repeated, "load_change"), "<=", limits.gap),
    ]

    problems = [
        f"{name}, prompt {number}: {error}"
        for name, side in (("reference", ref), ("system under test", sut))
        for number, case in enumerate(side.cases, 1)
        for error in case.errors
    ]
    problems += [
        f"{name}: stopped early" for name, side in (("reference", ref), ("system under test", sut)) if not side.finished
    ]
    outcomes = [check.passed for check in checks]
    return {
        "format": FORMAT,
        "version": VERSION,
        "created": sut.created,
        "verdict": "fail" if False in outcomes else "incomplete" if problems or None in outcomes else "pass",
        "precision": precision,
        "checks": [asdict(check) | {"passed": check.passed} for check in checks],
        "problems": problems,
        "summary": {
            "prompts": len(cases),
            "scored_tokens": len(errors),
            "max_error": max(errors, default=None),
            "replies": len(replied),
            "identical_replies": sum(not case["divergence"] for case in replied),
            "first_divergence": min(
                (case["divergence"]["position"] for case in replied if case["divergence"]), default=None
            ),
            "repeated_replies": len(repeated),
            "identical_under_load": sum(case["repeats"] for case in repeated),
            "speed_ratio": {
                stage: speed / ref.speed[stage] for stage, speed in sut.speed.items() if ref.speed.get(stage)
            },
        },
        "plan": ref.plan.model_dump(exclude={"prompts"}),
        "sut": sut.system.model_dump() | {"speed": sut.speed, "created": sut.created},
        "ref": ref.system.model_dump() | {"speed": ref.speed, "created": ref.created},
        "cases": cases,
    }


def _compare_case(prompt: str, sut: Case, ref: Case) -> dict[str, Any]:
    scored = list(zip(sut.scores, ref.scores, strict=False))
    both = sut.reply and ref.reply and ref.scores
    # The reference's scores of its whole reply come from one pass, so a fault of the other side's decoding stands out.
    expected = ref.scores[len(ref.prompt_tokens) - 1 :]
    divergence = _parting(sut.reply, expected) if sut.reply and both else None
    decoded = list(zip(sut.reply.scores, expected, strict=False)) if sut.reply and both else []
    load_change = _parting(sut.loaded_reply, sut.reply.scores) if sut.reply and sut.loaded_reply else None
    return {
        "prompt": prompt,
        "prompt_length": len(ref.prompt_tokens),
        "same_prompt_tokens": sut.prompt_tokens == ref.prompt_tokens if sut.prompt_tokens else None,
        "errors": [_error(*pair) for pair in scored],
        "agrees": [_gap(max(own.top, key=own.top.__getitem__), other) == 0 for own, other in scored],
        "decoding": [_error(*pair) for pair in decoded[: divergence.position if divergence else None]],
        "divergence": divergence and divergence._asdict(),
        "repeats": load_change is None if sut.loaded_reply else None,
        "load_change": load_change and load_change._asdict(),
        "sut": _texts(sut),
        "ref": _texts(ref),
    }


def _parting(reply: Reply, others: Sequence[Score]) -> Parting | None:
    for index, (token, other) in enumerate(zip(reply.tokens, others, strict=False)):
        if token != other.token:
            return Parting(index, _gap(token, other))
    if len(reply.scores) != len(others):  # equal tokens, but only one side took the last for an end token
        return Parting(min(len(reply.scores), len(others)), -LOWEST_LOGPROB)
    return None


def _gap(token: int, score: Score) -> float:
    """For a token that is not listed this is a lower bound, and never 0."""
    values = score.top.values() or [score.logprob]
    return max(values) - score.top[token] if token in score.top else max(max(values) - min(values), 1e-9)


def _error(own: Score, other: Score) -> float:
    """Two sides that both overflow do not agree."""
    return -LOWEST_LOGPROB if own.logprob == LOWEST_LOGPROB else abs(own.logprob - other.logprob)


def _mean(values: Sequence[float]) -> float | None:
    return float(np.mean(values)) if values else None


def _texts(case: Case) -> dict[str, str | None]:
    replies = {"greedy": case.reply, "loaded": case.loaded_reply}
    return {name: reply.text if reply else None for name, reply in replies.items()} | {"sampled": case.sampled_text}
