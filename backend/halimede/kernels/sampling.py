"""What the samplers are asked, and the one in torch.

The controls apply in transformers' order: logit bias, penalties, banned and masked tokens, temperature, top-k, top-p,
min-p, typical-p, watermark. Tokens that tie at a cut are all kept. Each control is a few operations on the whole batch,
and nothing is read back from the device before the tokens themselves.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from halimede.kernels.transfer import download, upload
from halimede.protocol.params import SamplingParams
from halimede.protocol.request import PositionLogprobs

NOT_FINITE = -1
NONE_ALLOWED = -2
WATERMARK_BIAS = 2.0
HUGE = 1e30  # extreme temperatures and penalties saturate here, where float32 still orders them
_UNCUT = SamplingParams()


@dataclass(slots=True)
class SamplingRow:
    """How to pick a token from one row of logits."""

    params: SamplingParams
    uniform: float = 0.0  # in [0, 1): the token is the one at this point of the cumulative distribution
    history: Sequence[int] = ()
    prompt_length: int = 0
    banned: Sequence[int] = ()
    mask: bytes | None = None
    forced: int | None = None  # score this token instead of choosing one
    top: int | None = None  # give logprobs, with this many alternatives

    @property
    def greedy(self) -> bool:
        """Whether all that it needs of its logits is the place of the largest."""
        p = self.params
        edits = p.logit_bias or self.banned or self.history or self.mask is not None
        return not (p.temperature or edits) and self.top is None and self.forced is None


class SamplerOutput(NamedTuple):
    token: int  # or NOT_FINITE, or NONE_ALLOWED
    scored: PositionLogprobs | None = None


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


def sample(logits: torch.Tensor, choices: Sequence[SamplingRow]) -> list[SamplerOutput]:
    return list(TorchSampler(logits, choices))


class TorchSampler:
    """Queues the sampling on the logits' device. `tokens` can feed the next step at once; iterating waits for them."""

    def __init__(self, logits: torch.Tensor, choices: Sequence[SamplingRow]) -> None:
        logits = logits.float()
        scores = final_scores(logits, choices)
        best, tokens = scores.max(dim=-1)
        if any(choice.params.temperature for choice in choices):
            tokens = _draw(scores, tokens, choices)
        if any(choice.forced is not None for choice in choices):
            forced = upload([-1 if choice.forced is None else choice.forced for choice in choices], logits.device)
            tokens = torch.where(forced >= 0, forced, tokens)
        self.tokens = tokens  # within the vocabulary even where a row failed
        outcome = torch.where(best > -torch.inf, tokens, NONE_ALLOWED)
        columns = [torch.where(logits.isfinite().all(dim=-1), outcome, NOT_FINITE)]

        self._tops = [choice.top for choice in choices]
        if wanted := [top for top in self._tops if top is not None]:
            logprobs = logits.log_softmax(dim=-1)
            own = logprobs.gather(1, tokens[:, None])
            top = logprobs.topk(min(max(wanted), logits.shape[1]))
            columns += [own[:, 0], (logprobs > own).sum(dim=-1) + 1, top.indices, top.values]
        self._wait = download(*columns)

    def __iter__(self) -> Iterator[SamplerOutput]:
        for top, token, *scored in zip(self._tops, *self._wait(), strict=True):
            if top is None:
                yield SamplerOutput(token)
            else:
                logprob, rank, ids, values = scored
                yield SamplerOutput(
                    token, PositionLogprobs(token, logprob, rank, list(zip(ids, values, strict=True))[:top])
                )


def _draw(scores: torch.Tensor, greedy: torch.Tensor, choices: Sequence[SamplingRow]) -> torch.Tensor:
    odds = scores.softmax(dim=-1)
    cumulative = odds.cumsum(dim=-1)
    points = _column([min(c.uniform, 1 - 2**-23) if c.params.temperature else 2 for c in choices], scores)
    # A parallel sum rounds unevenly, so it can step up even at a token that is ruled out.
    found, drawn = ((cumulative > points * cumulative[:, -1:]) & (odds > 0)).to(torch.uint8).max(dim=-1)
    return torch.where(found > 0, drawn, greedy)


def final_scores(logits: torch.Tensor, choices: Sequence[SamplingRow]) -> torch.Tensor:
    """The logits after every control. A token that is ruled out has -inf."""
    scores = logits.clone(memory_format=torch.contiguous_format)
    _edit(scores, choices, _biased, torch.add)
    _edit(scores, choices, _repeated, lambda x, by: torch.where(x < 0, x * by, x / by).clamp(-HUGE, HUGE))
    _edit(scores, choices, _frequent, torch.sub)
    _edit(scores, choices, lambda choice: (choice.banned, -np.inf), lambda _, value: value)
    _mask(scores, choices)
    params = [choice.params for choice in choices]
    if any(p.temperature for p in params):
        inverse = _column([min(max(1 / (p.temperature or 1), 1 / HUGE), HUGE) for p in params], scores)
        scores = (scores - scores.amax(dim=-1, keepdim=True)) * inverse
        scores = _truncate(scores, [p if p.temperature else _UNCUT for p in params])

    def green(choice: SamplingRow) -> _Edit:
        return green_list(choice.history[-1], logits.shape[1]) if choice.params.watermark else (), WATERMARK_BIAS

    _edit(scores, choices, green, torch.add)
    return scores


_Edit = tuple[Sequence[int] | np.ndarray, float | list[float] | np.ndarray]  # tokens, and a value for all or for each


def _edit(
    scores: torch.Tensor,
    choices: Sequence[SamplingRow],
    which: Callable[[SamplingRow], _Edit],
    change: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
) -> None:
    """Replace the score of each row's named tokens by change(score, value)."""
    edits = [(row, ids, value) for row, (ids, value) in enumerate(map(which, choices)) if len(ids)]
    if edits:
        places = np.concatenate([np.asarray(ids, np.int64) + row * scores.shape[1] for row, ids, _ in edits])
        values = np.concatenate([np.broadcast_to(value, len(ids)) for _, ids, value in edits])
        flat, index = scores.view(-1), upload(places, scores.device)
        flat[index] = change(flat[index], upload(values, scores.device, np.float32))


def _biased(choice: SamplingRow) -> _Edit:
    bias = choice.params.logit_bias or {}
    return list(bias), list(bias.values())


def _repeated(choice: SamplingRow) -> _Edit:
    penalty = choice.params.repetition_penalty
    return ((), 1) if penalty == 1 else (choice.history, min(max(penalty, 1 / HUGE), HUGE))


def _frequent(choice: SamplingRow) -> _Edit:
    params = choice.params
    if not params.frequency_penalty and not params.presence_penalty:
        return (), 0
    ids, counts = np.unique(choice.history[choice.prompt_length :], return_counts=True)
    return ids, counts * params.frequency_penalty + params.presence_penalty


def _mask(scores: torch.Tensor, choices: Sequence[SamplingRow]) -> None:
    """Masks cross to the device as bits, and are unpacked there."""
    masks = {row: choice.mask for row, choice in enumerate(choices) if choice.mask is not None}
    if masks:
        device, vocab = scores.device, scores.shape[1]
        size = -(-vocab // 8)
        packed = [np.frombuffer(mask[:size].ljust(size, b"\0"), np.uint8) for mask in masks.values()]
        bits = upload(packed, device, np.uint8)[:, :, None] & upload(1 << np.arange(8), device, np.uint8)
        rows = upload(list(masks), device)
        scores[rows] = scores[rows].masked_fill(bits.flatten(1)[:, :vocab] == 0, -torch.inf)


def _truncate(scores: torch.Tensor, params: list[SamplingParams]) -> torch.Tensor:
    top_k = [p.top_k if 0 < p.top_k < scores.shape[1] else 0 for p in params]
    if any(top_k):
        kept = upload(top_k, scores.device)[:, None]
        last = scores.topk(max(top_k)).values.gather(1, (kept - 1).clamp(min=0))
        scores = scores.masked_fill((scores < last) & (kept > 0), -torch.inf)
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
    return upload(values, like.device, np.float32)[:, None]
