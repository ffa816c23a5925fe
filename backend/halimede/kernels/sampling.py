"""What the samplers are asked, and the one in torch.

The controls apply in transformers' order: logit bias, penalties, banned and masked tokens, temperature, top-k, top-p,
min-p, typical-p, watermark. Tokens that tie at a cut are all kept.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from halimede.protocol.params import SamplingParams
from halimede.protocol.request import Scored

NOT_FINITE = -1
NONE_ALLOWED = -2
WATERMARK_BIAS = 2.0
HUGE = 1e30  # extreme temperatures and penalties saturate here, where float32 still orders them


@dataclass(slots=True)
class Choice:
    """How to pick a token from one row of logits."""

    params: SamplingParams
    uniform: float = 0.0  # in [0, 1): the token is the one at this point of the cumulative distribution
    history: Sequence[int] = ()
    prompt_length: int = 0
    banned: Sequence[int] = ()
    mask: bytes | None = None
    forced: int | None = None  # score this token instead of choosing one
    top: int | None = None  # give logprobs, with this many alternatives


class Chosen(NamedTuple):
    token: int  # or NOT_FINITE, or NONE_ALLOWED
    scored: Scored | None = None


def uniform(seed: int, position: int) -> float:
    """The random number of one position: SplitMix64's output there, from a start that is the seed's own hash."""
    return (_mix(_mix(seed) + position * 0x9E3779B97F4A7C15) >> 11) / 2**53


def _mix(value: int) -> int:
    value = (value + 0x9E3779B97F4A7C15) % 2**64
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
    return value ^ value >> 31


@lru_cache(maxsize=256)
def green_list(previous_token: int, vocab_size: int) -> np.ndarray:
    """The tokens that the watermark favours. Drawn on the CPU on every device, so that one detector finds them."""
    generator = torch.Generator().manual_seed(15485863 * previous_token)
    return torch.randperm(vocab_size, generator=generator)[: vocab_size // 4].numpy().astype(np.int32)


def sample(logits: torch.Tensor, choices: Sequence[Choice]) -> list[Chosen]:
    logits = logits.float()
    scores = final_scores(logits, choices)
    best = scores.max(dim=-1)
    tokens = best.indices
    if any(choice.params.temperature for choice in choices):
        cumulative = scores.softmax(dim=-1).cumsum(dim=-1)
        point = _column([min(choice.uniform, 1 - 2**-23) for choice in choices], logits) * cumulative[:, -1:]
        drawn = (cumulative <= point).sum(dim=-1).clamp(max=logits.shape[1] - 1)
        sampled = _column([choice.params.temperature > 0 for choice in choices], logits)[:, 0] > 0
        tokens = torch.where(sampled, drawn, tokens)
    forced = torch.tensor([-1 if choice.forced is None else choice.forced for choice in choices], device=logits.device)
    tokens = torch.where(forced >= 0, forced, tokens)
    outcome = torch.where(best.values > -torch.inf, tokens, NONE_ALLOWED)
    outcome = torch.where(logits.isfinite().all(dim=-1), outcome, NOT_FINITE)
    if all(choice.top is None for choice in choices):
        return [Chosen(token) for token in outcome.tolist()]

    logprobs = logits.log_softmax(dim=-1)
    own = logprobs.gather(1, tokens[:, None])
    ranks = (logprobs > own).sum(dim=-1) + 1
    top = logprobs.topk(min(max(choice.top or 0 for choice in choices), logits.shape[1]))
    columns = (outcome, own[:, 0], ranks, top.indices, top.values)
    return [
        Chosen(token)
        if choice.top is None
        else Chosen(token, Scored(token, logprob, rank, list(zip(ids, values, strict=True))[: choice.top]))
        for choice, token, logprob, rank, ids, values in zip(choices, *(c.tolist() for c in columns), strict=True)
    ]


def final_scores(logits: torch.Tensor, choices: Sequence[Choice]) -> torch.Tensor:
    """The logits after every control. A token that is ruled out has -inf."""
    scores = logits.clone()
    for row, choice in zip(scores, choices, strict=True):
        _edit(row, choice)
    params = [choice.params for choice in choices]
    if any(p.temperature for p in params):
        inverse = _column([min(max(1 / (p.temperature or 1), 1 / HUGE), HUGE) for p in params], scores)
        scores = (scores - scores.amax(dim=-1, keepdim=True)) * inverse
        scores = _truncate(scores, [p if p.temperature else SamplingParams() for p in params])
    for row, choice in zip(scores, choices, strict=True):
        if choice.params.watermark:
            row[torch.from_numpy(green_list(choice.history[-1], len(row))).to(row.device)] += WATERMARK_BIAS
    return scores


def _edit(row: torch.Tensor, choice: Choice) -> None:
    params, device = choice.params, row.device
    if params.logit_bias:
        row[list(params.logit_bias)] += torch.tensor(list(params.logit_bias.values()), device=device)
    if params.repetition_penalty != 1:
        seen = torch.tensor(choice.history, device=device)
        penalty = min(max(params.repetition_penalty, 1 / HUGE), HUGE)
        row[seen] = torch.where(row[seen] < 0, row[seen] * penalty, row[seen] / penalty).clamp(-HUGE, HUGE)
    if (params.frequency_penalty or params.presence_penalty) and len(choice.history) > choice.prompt_length:
        ids, counts = torch.tensor(choice.history[choice.prompt_length :]).unique(return_counts=True)
        row[ids.to(device)] -= (counts * params.frequency_penalty + params.presence_penalty).to(device)
    if choice.banned:
        row[list(choice.banned)] = -torch.inf
    if choice.mask is not None:
        allowed = np.unpackbits(np.frombuffer(choice.mask, np.uint8), count=len(row), bitorder="little")
        row.masked_fill_(torch.from_numpy(allowed == 0).to(device), -torch.inf)


def _truncate(scores: torch.Tensor, params: list[SamplingParams]) -> torch.Tensor:
    vocab = scores.shape[1]
    if any(p.top_k > 0 for p in params):
        top_k = [min(p.top_k, vocab) if p.top_k > 0 else vocab for p in params]
        last = scores.topk(max(top_k)).values.gather(1, torch.tensor(top_k, device=scores.device)[:, None] - 1)
        scores = scores.masked_fill(scores < last, -torch.inf)
    if any(p.top_p < 1 for p in params):
        scores = _keep_mass(scores, scores, _column([p.top_p for p in params], scores))
    if any(p.min_p for p in params):
        scores = scores.masked_fill(scores.exp() < _column([p.min_p for p in params], scores), -torch.inf)
    if any(p.typical_p < 1 for p in params):
        logprobs = scores.log_softmax(dim=-1)
        entropy = -(logprobs * logprobs.exp()).nansum(dim=-1, keepdim=True)
        scores = _keep_mass(scores, -(logprobs + entropy).abs(), _column([p.typical_p for p in params], scores))
    return scores


def _keep_mass(scores: torch.Tensor, keys: torch.Tensor, mass: torch.Tensor) -> torch.Tensor:
    """Keep the tokens with the highest keys until their probability reaches `mass`."""
    ordered, order = keys.sort(dim=-1, descending=True)
    cumulative = scores.softmax(dim=-1).gather(1, order).cumsum(dim=-1)
    last = (cumulative < mass).sum(dim=-1, keepdim=True).clamp(max=scores.shape[1] - 1)
    return scores.masked_fill((keys < ordered.gather(1, last)) & (mass < 1), -torch.inf)


def _column(values: list[float], like: torch.Tensor) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float32, device=like.device)[:, None]
