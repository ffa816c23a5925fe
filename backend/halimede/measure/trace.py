"""A request of a load test, and what it saw."""

import itertools
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

_EPOCH = time.time() - time.perf_counter()


def now() -> float:
    """Epoch time that never jumps."""
    return _EPOCH + time.perf_counter()


@dataclass(frozen=True, slots=True)
class LoadRequest:
    prompt: Sequence[int] | str  # text only for an OpenAI server
    sampling: Mapping[str, Any]  # SamplingParams' names
    characters: int = 0


@dataclass(slots=True)
class Trace:
    """What one request saw. Times are in seconds."""

    client_id: int | str = 0
    characters: int = 0
    prompt_tokens: int = 0
    cached_tokens: int | None = None  # None where the server does not say
    sent: float = field(default_factory=now)
    times: list[float] = field(default_factory=list)  # of each response
    counts: list[int] = field(default_factory=list)  # the tokens in each response, which may be none
    error: str | None = None

    def add(self, tokens: int) -> None:
        self.times.append(now())
        self.counts.append(tokens)

    @property
    def tokens(self) -> int:
        return sum(self.counts)

    def metrics(self) -> dict[str, float | None]:
        """The measures of a request, with None for any that it had too few tokens to show."""
        arrivals = [(at, count) for at, count in zip(self.times, self.counts, strict=True) if count]
        gaps = [(at - before) / count for (before, _), (at, count) in itertools.pairwise(arrivals)]
        duration = self.times[-1] - self.sent if self.times else None
        return {
            "FirstTokenTime": arrivals[0][0] - self.sent if arrivals else None,
            "DecodeTime": (arrivals[-1][0] - arrivals[0][0]) / (self.tokens - 1) if self.tokens > 1 else None,
            "MaxDecodeTime": max(gaps, default=0.0) if self.tokens > 1 else None,
            "GenerateTime": duration,
            "InputCharacters": self.characters,
            "InputTokens": self.prompt_tokens,
            "GeneratedTokens": self.tokens,
            "GenerateTokenSpeed": self.tokens / duration if duration else None,
        }

    def format(self) -> dict[str, Any]:
        """The request's record in a trace file."""
        return {name: value or 0 for name, value in self.metrics().items()} | {
            "NotEmpty": self.error is None and self.tokens > 0,
            "CostTimestampList": [self.sent, *self.times],
            "ClientID": self.client_id,
            "Error": self.error,
        }
