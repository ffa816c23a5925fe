"""A generating model's step: it gives logits, the sampler picks tokens, and they go back into their slots."""

from collections.abc import Mapping

import numpy as np
import torch

from halimede.kernels.sampling import NOT_FINITE, POSITION, SamplerOutput
from halimede.protocol.step import DraftTokens, Masks, StepPlan, StepResult
from halimede.runner.model import CompiledModel, Model
from halimede.runner.speculation.chain import check_drafts, make_drafts
from halimede.runner.speculation.draft import CompiledDraft
from halimede.runner.step.base import Step, Wait
from halimede.runner.step.sampling import NO_PICKS, SamplingSettings

_NO_TOKENS = np.zeros(0, np.int32)
_NONE_ALLOWED = "min_tokens and the output constraint together rule out every token"


class GenerationStep(Step):
    def __init__(self, model: Model, compiled: CompiledModel, slots: int, draft: CompiledDraft | None = None) -> None:
        super().__init__(model, compiled, slots)
        self._settings, self._draft = SamplingSettings(self.state, model.checkpoint.vocab_size), draft

    def run(self, plan: StepPlan, masks: Masks | None = None) -> Wait:
        model, state, samples = self.model, self.state, self.parallel.samples
        self._apply(plan)
        open_slots = len(state.open)
        if plan.reads is not None:
            make_drafts(plan, self._guess)
        rows = self._settings.rows(plan) if self.parallel.last and len(plan) else None
        output = self.compiled.forward(plan, state, rows.picks if rows else NO_PICKS)
        if rows is None:
            return lambda: StepResult(_NO_TOKENS, open_slots=open_slots)
        if self._draft:
            self._draft.observe(plan, state, output.hidden_states)
        if samples:
            rows.add_masks(masks() if masks and plan.masked else None, model.checkpoint.vocab_size)

        parts: list[SamplerOutput] = []
        first = 0
        for logits in output.logits:  # the other ranks of the stage take part in the head
            if samples:
                own = rows.sampling[first : first + len(logits)]
                parts.append(output.sampled or model.kernels.sampler.sample(logits, own))
            first += len(logits)
        drafts = None
        if samples or self._peers:
            tokens = self._shared([part.tokens for part in parts], first)
            drafts = None if plan.reads is None else check_drafts(plan, state, tokens)
            state.write_tokens(rows.targets, rows.sampling.table[:, POSITION], tokens)
        failures = output.failures
        return lambda: _result(parts, failures, model.platform.overflow, open_slots, drafts() if drafts else {})

    def propose(self, plan: StepPlan, masks: np.ndarray | None) -> DraftTokens:
        self._apply(plan)
        if self._draft is None:
            return DraftTokens([], [])
        return self._draft.propose(plan, self.state, self._settings.rows(plan), masks)

    def _apply(self, plan: StepPlan) -> None:
        self.state.apply(plan)
        if self.parallel.last:
            self._settings.apply(plan)

    def _guess(self, plan: StepPlan) -> None:
        """One pass of the draft, whose tokens go into their slots on every rank."""
        rows = self._settings.rows(plan)
        tokens = self._shared(self._draft.draw(plan, self.state, rows) if self._draft else [], len(plan))
        self.state.write_tokens(rows.targets, rows.sampling.table[:, POSITION], tokens)

    def _shared(self, parts: list[torch.Tensor], count: int) -> torch.Tensor:
        if parts:
            tokens = parts[0] if len(parts) == 1 else torch.cat(parts)
        else:
            tokens = torch.zeros(count, dtype=torch.int32, device=self.state.device)
        if self._peers:  # as floats, which every collective adds, and which hold any id exactly
            self._peers.all_reduce(total := tokens.float()[None])
            return total[0].int()
        return tokens


def _result(
    parts: list[SamplerOutput],
    failures: Mapping[int, str],
    overflow: str,
    open_slots: int,
    drafts: dict[int, list[int]],
) -> StepResult:
    result = StepResult(_NO_TOKENS, open_slots=open_slots, drafts=drafts)
    for part in parts:
        tokens, logprobs = part.wait()
        result.logprobs |= {len(result.tokens) + row: scored for row, scored in logprobs.items()}
        result.tokens = np.concatenate([result.tokens, tokens])
    for row in failures:
        result.tokens[row] = NOT_FINITE
    for row in (result.tokens < 0).nonzero()[0].tolist():
        result.errors[row] = failures.get(row, overflow if result.tokens[row] == NOT_FINITE else _NONE_ALLOWED)
    return result
