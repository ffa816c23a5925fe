"""A model to talk to, wherever it runs. Load tests, `bench`, `eval` and `verify` know nothing else of it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from halimede.measure.trace import LoadRequest, Trace
from halimede.protocol import schema
from halimede.protocol.errors import ErrorKind, RequestError

Prompt = str | list[int]

LOWEST_LOGPROB = -9999.0  # stands for minus infinity, and for a value that is not a number
# Every request sets these, because a server's or a checkpoint's defaults would change the answers.
GREEDY: dict[str, Any] = {"temperature": 0, "repetition_penalty": 1.0}


class Score(NamedTuple):
    token: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens at this position


@dataclass
class Completion:
    text: str
    length: int  # in tokens
    scores: list[Score] = field(default_factory=list)  # one a token, if `logprobs` was asked for


class Endpoint(ABC):
    """Many threads use one at once. Every failure is a RequestError."""

    batches = True

    @property
    @abstractmethod
    def model(self) -> str: ...

    @property
    def max_model_len(self) -> int | None:
        return None

    @property
    def description(self) -> schema.Description | None:
        return None

    def send(self, request: LoadRequest, trace: Trace, timeout: float) -> None:
        """Stream a load test's request to its end, adding each response to the trace."""
        raise RequestError(ErrorKind.INVALID, f"{type(self).__name__} cannot be load-tested")

    def counters(self) -> dict[str, int] | None:
        """The server's totals, by the names in EngineStats, if it tells them."""
        return None

    @abstractmethod
    def tokenize(self, text: str, chat: bool = False) -> list[int]:
        """With `chat`, the text is a user's message."""

    @abstractmethod
    def generate(self, prompt: Prompt, chat: bool = False, **sampling: Any) -> Completion:
        """`sampling` has SamplingParams' names, and `cache_salt`."""

    @abstractmethod
    def score(self, tokens: list[int], top: int = 0) -> list[Score]:
        """A score for each token after the first."""

    def choose(self, prompt: str, endings: Sequence[str]) -> int:
        """The index of the likeliest ending."""
        first, *others = sequences = [self.tokenize(prompt + ending) for ending in endings]
        lasts = [tokens[-1] for tokens in sequences]
        if all(tokens[:-1] == first[:-1] for tokens in others):  # one pass: an equal bias keeps their order
            bias = dict.fromkeys(lasts, 100.0)
            (score,) = self.generate(first[:-1], **GREEDY, max_tokens=1, logprobs=0, logit_bias=bias).scores
            if score.token in lasts:
                return lasts.index(score.token)
        return likeliest([[score[:2] for score in self.score(tokens)] for tokens in sequences])

    def close(self) -> None:  # noqa: B027 (most hold nothing)
        """Ends the requests that are still open, where that is possible."""


def finite(logprob: float | None) -> float:
    return LOWEST_LOGPROB if logprob is None or not math.isfinite(logprob) else max(logprob, LOWEST_LOGPROB)


def likeliest(sequences: Sequence[Sequence[tuple[Any, float]]]) -> int:
    """Of lists of (token, logprob). The tokens that all begin with are left out, and with them their rounding."""
    columns = list(zip(*sequences, strict=False))
    shared = next((at for at, column in enumerate(columns) if len({token for token, _ in column}) > 1), len(columns))
    totals = [sum(logprob for _, logprob in sequence[shared:]) for sequence in sequences]
    return totals.index(max(totals))


def source(prompt: Prompt, chat: bool) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": prompt}]} if chat else {"prompts": [prompt]}
