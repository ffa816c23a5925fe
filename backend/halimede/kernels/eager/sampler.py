"""The sampler in torch. Each control is a few operations on all rows, and nothing is read back before the tokens.

Its draw sorts, and is the oracle for the kernels that do not.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from halimede.kernels import sampling as s
from halimede.kernels.sampling import Sampler, SamplerOutput, SamplingRows
from halimede.kernels.staging import download, upload
from halimede.protocol.request import PositionLogprobs


class Controls(NamedTuple):
    """`SamplingRows` on the device. The host's copy of the table says which controls no row uses."""

    host: np.ndarray
    table: Tensor
    masks: Tensor

    def __call__(self, column: int) -> Tensor:
        return (self.table if column < s.INVERSE else self.table.view(torch.float32))[:, column, None]

    def used(self, column: int, idle: float = 0) -> bool:
        return bool(((self.host if column < s.INVERSE else self.host.view(np.float32))[:, column] != idle).any())

    def of(self, rows: np.ndarray, on_device: Tensor) -> "Controls":
        return Controls(self.host[rows], self.table[on_device], self.masks)

    def bits(self, column: int, vocab: int) -> Tensor:
        """Each row's mask, unpacked. That of a row which has none is arbitrary."""
        packed = self.masks[self(column)[:, 0].clamp(min=0)]
        places = torch.arange(8, dtype=torch.uint8, device=packed.device)
        return (packed[:, :, None] >> places & 1).flatten(1)[:, :vocab] > 0


class TorchSampler(Sampler):
    def sample(self, logits: Tensor, rows: SamplingRows) -> SamplerOutput:
        """Queues the sampling on the logits' device."""
        device = logits.device
        given = Controls(rows.table, rows.uploaded(device), upload(rows.masks, device, np.uint8))
        return self.report(logits, rows, given, *self.draw(logits, _edit(logits, rows.state, given), given))

    def report(
        self, logits: Tensor, rows: SamplingRows, given: Controls, tokens: Tensor, normalizers: Tensor
    ) -> SamplerOutput:
        """What follows the draw."""
        device, tops = logits.device, rows.table[:, s.TOP]
        if given.used(s.FORCED):
            known = rows.state.tokens[given(s.SLOT), given(s.POSITION)]
            tokens = torch.where((given(s.FORCED) > 0) & (tokens[:, None] >= 0), known, tokens[:, None])[:, 0]

        columns = [tokens]
        if len(scored := np.flatnonzero(tops >= 0)):
            which = upload(scored, device)
            logprobs = logits[which].float() - normalizers[which, None]
            if given.used(s.MODE):
                logprobs = _in_mode(logits, logprobs, which, tokens, rows.state, given.of(scored, which))
            own = logprobs.gather(1, tokens[which, None].clamp(min=0).long())
            top = logprobs.topk(int(tops.max()))
            columns += [own[:, 0], (logprobs > own).sum(dim=-1) + 1, top.indices, top.values]
        fetch = download(*columns)

        def wait() -> tuple[np.ndarray, dict[int, PositionLogprobs]]:
            chosen, *rest = fetch()
            return chosen, {
                row: PositionLogprobs(int(chosen[row]), logprob, rank, s.alternatives(ids[: tops[row]], values))
                for row, logprob, rank, ids, values in zip(*(each.tolist() for each in (scored, *rest)), strict=True)
            }

        return SamplerOutput(tokens, wait)

    def draw(self, logits: Tensor, scores: Tensor, given: Controls) -> tuple[Tensor, Tensor]:
        """From logits and their edited copy: each row's token, and its log of the sum of exps if TOP asks."""
        if sampled := given.used(s.INVERSE):
            scores = _truncate((scores - scores.amax(dim=-1, keepdim=True)) * _inverse(given), given)
        if given.used(s.GREEN, -1):
            scores = scores + s.WATERMARK_BIAS * (given.bits(s.GREEN, scores.shape[1]) & (given(s.GREEN) >= 0))
        best, tokens = scores.max(dim=-1)
        if sampled:
            odds = scores.softmax(dim=-1)
            cumulative, points = odds.cumsum(dim=-1), given(s.UNIFORM).clamp(max=1 - 2**-23)
            # A parallel sum rounds unevenly, so it can step up even at a token that is ruled out.
            past = (cumulative > points * cumulative[:, -1:]) & (odds > 0) & (given(s.INVERSE) > 0)
            found, drawn = past.to(torch.uint8).max(dim=-1)
            tokens = torch.where(found > 0, drawn, tokens)
        tokens = torch.where(best > -torch.inf, tokens, s.NONE_ALLOWED)
        tokens = torch.where(logits.isfinite().all(dim=-1), tokens, s.NOT_FINITE).int()
        return tokens, logits.float().logsumexp(dim=-1) if given.used(s.TOP, -1) else best


def _in_mode(
    logits: Tensor, raw: Tensor, rows: Tensor, tokens: Tensor, state: s.SamplingState, given: Controls
) -> Tensor:
    """What these rows report in place of their `raw` logprobs."""
    logits, mode = logits[rows].float(), given(s.MODE)
    scores = _edit(logits, state, given)
    kept = _truncate((scores - scores.amax(dim=-1, keepdim=True)) * _inverse(given), given) > -torch.inf
    kept.scatter_(1, tokens[rows, None].clamp(min=0).long(), True)  # a kernel may round a cut the other way
    scores = (scores * _inverse(given)).masked_fill(~kept, -torch.inf)
    if given.used(s.GREEN, -1):
        scores = scores + s.WATERMARK_BIAS * (given.bits(s.GREEN, scores.shape[1]) & (given(s.GREEN) >= 0))
    processed = torch.where(mode & s.LOGITS > 0, scores, scores.log_softmax(dim=-1))
    return torch.where(mode & s.PROCESSED > 0, processed, torch.where(mode & s.LOGITS > 0, logits, raw))


def _edit(logits: Tensor, state: s.SamplingState, given: Controls) -> Tensor:
    """The logits after biases, penalties, bans and masks. Spare columns take the edits that a row does not have."""
    vocab, slots = logits.shape[1], given(s.SLOT)[:, 0]
    scores = logits.new_empty(len(logits), vocab // 16 * 16 + 16, dtype=torch.float32)
    scores[:, :vocab] = logits

    def listed(lists: Tensor, count: int, first: int | None = None) -> Tensor:
        places = torch.arange(given.host[:, count].max(), device=scores.device)
        live = places < given(count) if first is None else (places < given(count)) & (places >= given(first))
        return torch.where(live, lists[:, : len(places)][slots], vocab).long()

    if given.used(s.BIASES):
        ids = listed(state.bias_ids, s.BIASES)
        scores.scatter_(1, ids, scores.gather(1, ids) + state.biases[:, : ids.shape[1]][slots])
    if given.used(s.REPETITION, 1):
        ids, by = listed(state.tokens, s.POSITION), given(s.REPETITION)
        seen = scores.gather(1, ids)
        scores.scatter_(1, ids, torch.where(seen < 0, seen * by, seen / by).clamp(-s.HUGE, s.HUGE))
    if given.used(s.FREQUENCY) or given.used(s.PRESENCE):
        ids = listed(state.tokens, s.POSITION, s.PROMPT)
        counts = torch.zeros_like(scores).scatter_add_(1, ids, (ids < vocab).float()).gather(1, ids)
        scores.scatter_(1, ids, scores.gather(1, ids) - (counts * given(s.FREQUENCY) + given(s.PRESENCE)))
    if given.used(s.BANNED):
        scores.scatter_(1, listed(state.banned, s.BANNED), -torch.inf)
    if given.used(s.MASK, -1):
        scores[:, :vocab].masked_fill_(~given.bits(s.MASK, vocab) & (given(s.MASK) >= 0), -torch.inf)
    return scores[:, :vocab]


def _inverse(given: Controls) -> Tensor:
    return torch.where(given(s.INVERSE) > 0, given(s.INVERSE), 1)


def _truncate(scores: Tensor, given: Controls) -> Tensor:
    if given.used(s.TOP_K):
        kept = given(s.TOP_K).long()
        last = scores.topk(int(given.host[:, s.TOP_K].max())).values.gather(1, (kept - 1).clamp(min=0))
        scores = scores.masked_fill((scores < last) & (kept > 0), -torch.inf)
    if given.used(s.TOP_P, 1):
        scores = _keep_mass(scores, scores, given(s.TOP_P))
    if given.used(s.MIN_P):
        scores = scores.masked_fill(scores.exp() < given(s.MIN_P), -torch.inf)
    if given.used(s.TYPICAL_P, 1):
        logprobs = scores.log_softmax(dim=-1)
        entropy = -(logprobs * logprobs.exp()).nansum(dim=-1, keepdim=True)
        scores = _keep_mass(scores, -(logprobs + entropy).abs(), given(s.TYPICAL_P))
    return scores


def _keep_mass(scores: Tensor, keys: Tensor, mass: Tensor) -> Tensor:
    """Keep the tokens with the highest keys until their probability reaches `mass`."""
    ordered, order = keys.sort(dim=-1, descending=True)
    cumulative = scores.softmax(dim=-1).gather(1, order).cumsum(dim=-1)
    last = (cumulative < mass).sum(dim=-1, keepdim=True).clamp(max=scores.shape[1] - 1)
    return scores.masked_fill((keys < ordered.gather(1, last)) & (mass < 1), -torch.inf)
