"""Puts one side through the plan, and notes what it does."""

import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from datetime import datetime, timezone
from typing import Any

from tqdm import tqdm

import halimede
from halimede.measure.endpoints.base import GREEDY, Endpoint
from halimede.measure.load import ask_all
from halimede.measure.verify.recording import Case, Plan, Recording, Reply, System
from halimede.protocol.errors import ErrorKind, InvalidRequest, RequestError

TOP = 5  # the most that OpenAI's API lists
_PLAIN_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "repetition_penalty": 1.0}


class Probe:
    """`recording` fills as the work goes on. Given a reference, its tokens are continued and scored."""

    def __init__(self, endpoint: Endpoint, system: System, plan: Plan, reference: Recording | None = None) -> None:
        self._endpoint = endpoint
        self.recording = Recording(
            created=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            halimede_version=halimede.__version__,
            plan=plan.model_copy(update={"api": plan.api or self._best_api()}),
            system=system,
            cases=[Case() for _ in plan.prompts],
        )
        self._plan, self._cases = self.recording.plan, self.recording.cases
        self._guides = reference.cases if reference else self._cases
        self._is_reference = reference is None

    def run(self) -> None:
        wanted = [index for index, guide in enumerate(self._guides) if self._is_reference or guide.scores]
        self._endpoint.generate(self._endpoint.tokenize("Hello"), **GREEDY, max_tokens=2)  # its first step is slow
        self._each("tokenizing", self._tokenize, wanted)
        self._each("alone", self._answer_alone, wanted)
        self._each("scoring", self._score, wanted)
        if self._endpoint.batches:
            self._each("loaded", self._answer_loaded, wanted, copies=2)
        self.recording.finished = True

    def _each(self, stage: str, step: Callable[[int, int], int], indices: Sequence[int], copies: int = 1) -> None:
        """Run `step(case, copy)`, which returns the tokens that it generated, for the cases that have not failed."""
        items = [(index, copy) for index in indices if not self._cases[index].errors for copy in range(copies)]
        concurrency = self._plan.concurrency if copies > 1 else 1
        label = f"{'reference' if self._is_reference else 'system under test'}, {stage}"
        began, tokens, failed = time.perf_counter(), 0, False
        with closing(ask_all(lambda item: step(*item), items, concurrency)) as results:
            for at, result in tqdm(results, label, len(items), leave=False, disable=None, unit="request"):
                if isinstance(result, RequestError):
                    self._cases[items[at][0]].errors.append(f"{stage}: {result}")
                    failed = True
                else:
                    tokens += result
        if tokens and not failed:
            self.recording.speed[stage] = tokens / (time.perf_counter() - began)

    def _best_api(self) -> str:
        try:
            self._endpoint.tokenize("Hello", chat=True)
        except RequestError as error:
            if error.kind is not ErrorKind.INVALID:
                raise
            return "completion"
        return "chat"

    def _tokenize(self, index: int, _: int) -> int:
        case = self._cases[index]
        case.prompt_tokens = self._endpoint.tokenize(self._plan.prompts[index], self._plan.api == "chat")
        case.max_tokens = self._guides[index].max_tokens or self._plan.max_tokens
        if self._is_reference and (context := self._endpoint.max_model_len):
            # Scoring through OpenAI's API generates one token more.
            case.max_tokens = min(case.max_tokens, context - len(case.prompt_tokens) - 1)
            if case.max_tokens < 1:
                raise InvalidRequest("prompt", f"its {len(case.prompt_tokens)} tokens fill the context of {context}")
        return 0

    def _answer_alone(self, index: int, _: int) -> int:
        self._cases[index].reply = reply = self._greedy(index)
        return len(reply.scores)

    def _score(self, index: int, _: int) -> int:
        guide = self._guides[index]
        assert guide.reply is not None
        scores = self._endpoint.score(guide.prompt_tokens + guide.reply.tokens, TOP)
        if not all(score.top for score in scores):
            raise RequestError(ErrorKind.INTERNAL, "the server lists no likeliest tokens for a prompt")
        self._cases[index].scores = scores
        return 0

    def _answer_loaded(self, index: int, copy: int) -> int:
        """The greedy request again, and beside it a sampled one."""
        case, guide = self._cases[index], self._guides[index]
        if copy == 0:
            case.loaded_reply = self._greedy(index)
            return len(case.loaded_reply.scores)
        sampling: dict[str, Any] = _PLAIN_SAMPLING | self._plan.sampling
        sampling |= {"seed": index, "cache_salt": secrets.token_hex(16)}
        sampled = self._endpoint.generate(guide.prompt_tokens, **sampling, max_tokens=guide.max_tokens)
        case.sampled_text = sampled.text
        return sampled.length

    def _greedy(self, index: int) -> Reply:
        """The salt keeps the prefix cache out, so that every run computes its prompt and is timed cold."""
        guide = self._guides[index]
        settings: dict[str, Any] = {
            "max_tokens": guide.max_tokens,
            "logprobs": TOP,
            "cache_salt": secrets.token_hex(16),
        }
        completion = self._endpoint.generate(guide.prompt_tokens, **GREEDY, **settings)
        return Reply(text=completion.text, scores=completion.scores)
