"""What a front end gives the engine, and what it gets back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import groupby
from typing import Any, NamedTuple, Protocol

from halimede.protocol.errors import RequestError
from halimede.protocol.media import StepMedia
from halimede.protocol.params import SamplingParams

COSTLY_GRAMMAR_SECONDS = 0.002  # for a token; such a grammar takes turns with the other sequences, and gets no drafts


class Constraint(Protocol):
    """A grammar that follows one request's output. The engine thread calls it."""

    @property
    def cost(self) -> float:
        """The seconds that a token's `mask` and `advance` are expected to take."""

    def mask(self) -> bytes:
        """The tokens allowed next: token t is bit t % 8 of byte t // 8."""

    def advance(self, token: int) -> None:
        """Take the chosen token. A RequestError from either method fails the request."""

    def fork(self) -> "Constraint":
        """A copy, to follow draft tokens with."""


@dataclass(frozen=True, slots=True)
class Media:
    """An image that stands for the prompt's tokens from `start` to `end`."""

    start: int
    end: int
    digest: bytes  # of the content; it enters the prefix-cache key of every block that the span touches
    arrays: dict[str, Any]  # numpy arrays for the model's encoder


@dataclass(frozen=True, slots=True)
class Adapter:
    """A LoRA adapter that has been checked. Caches know it by its digest, and not by its name."""

    name: str
    path: str
    digest: bytes  # of its weights and its settings


@dataclass(frozen=True, slots=True)
class Transfer:
    """A request's part in split prefill. Without a `source`, this server keeps the prompt's blocks for another."""

    id: str
    source: tuple[str, int] | None = None  # the bootstrap server of the prefiller
    ordered: bool = False  # the prefiller has answered already, so blocks that it lacks will not come
    key: bytes = b""  # of the id, the choice, the tenant and the prompt; admission sets it


class Tenancy(NamedTuple):
    """Under load, tenants share the engine by their weights."""

    name: str
    weight: float = 1.0


NO_TENANT = Tenancy("")


@dataclass(slots=True)
class EngineRequest:
    prompt: Sequence[int]
    params: SamplingParams  # defaults already applied; max_tokens=None runs to the end of the context
    priority: int = 0  # lower goes first
    timeout: float | None = None  # seconds from submission to the last token
    cache_salt: str | None = None
    constraint: Constraint | None = None
    media: Sequence[Media] = ()
    batch_media: Callable[[Sequence[Any]], StepMedia] | None = None  # given a step's chunks, on the engine thread
    text: str | None = None  # that the prompt was made from, for its echo
    reply: Any = None  # how the output processor reads what is generated
    ticket: int | None = None  # from Engine.ticket, shared by the choices of one call
    choice: int = 0  # its place among them
    samples: int = 1  # choices of each prompt, which compute that prompt once
    transfer: Transfer | None = None
    adapter: Adapter | None = None
    tenant: Tenancy = NO_TENANT
    second: int = 0  # see SamplingMetadata
    beam_step: int = 0  # from 1, in a beam search that was let in. The limits on what callers ask do not apply to it


class FinishReason(Enum):
    STOP = "stop"  # an end or stop token, which is the last of the output
    OUTPUT_LIMIT = "output_limit"  # wins when both limits are reached at once
    SEQUENCE_LIMIT = "sequence_limit"
    ABORT = "abort"


class PositionLogprobs(NamedTuple):
    """The model's own log-probabilities at one position, before any sampling control."""

    token: int
    logprob: float
    rank: int  # 1 is the most likely
    top: list[tuple[int, float]]  # (token, logprob), most likely first


@dataclass(slots=True)
class EngineOutput:
    """What one step added to a request. Exactly one output of a request is `final`."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[PositionLogprobs] | None = None  # one per token
    prompt_logprobs: list[PositionLogprobs] | None = None  # in the first output only: every prompt token but the first
    prompt_tokens: int = 0  # the prompt's length after truncation
    cached_tokens: int = 0  # prompt tokens that came from the prefix cache
    finish: FinishReason | None = None
    error: RequestError | None = None  # a cancelled request ends with ErrorKind.CANCELLED
    drafted: int = 0  # draft tokens that the step checked. All of `tokens` but the last are those that were right
    vector: Any = None  # of a pooling model: float32, before it is normalised or made into odds
    version: str | None = None  # of the weights that made it. None stands for that of the output before

    @property
    def final(self) -> bool:
        return self.finish is not None or self.error is not None


class Outbox:
    """A request's outputs, in order. The engine's threads put them in, and one reader takes them out.

    Most outputs are one token and nothing else. They lie here as bare ids, which cost the engine no call, and the
    reader hears of them only while it is `listening`. A first or a last output is never bare.
    """

    __slots__ = ("_ended", "listening", "notify", "pending", "preemptions", "scheduled_at")

    def __init__(self, notify: Callable[[EngineOutput | None], None], listening: bool = True) -> None:
        """`notify` is called on an engine thread, with the output or with None for a bare id. It must not block."""
        self.notify, self.listening, self._ended = notify, listening, False
        self.pending: list[Any] = []
        self.scheduled_at = 0.0  # the time.monotonic() at which the request left the queue
        self.preemptions = 0

    def take(self) -> list[EngineOutput]:
        """All that is pending. A run of bare ids becomes one output."""
        items, outputs = self.pending[:], list[EngineOutput]()
        del self.pending[: len(items)]
        for kind, run in groupby(items, type):
            if not self._ended:  # a step that was given up for hung may still end, and add to a request that failed
                alike = list(run)
                outputs += alike if kind is EngineOutput else [EngineOutput(alike)]
                self._ended = outputs[-1].final
        return outputs


@dataclass(slots=True)
class EngineStats:
    """Gauges, then totals since the start, over all replicas."""

    waiting: int = 0
    running: int = 0
    blocks_total: int = 0
    blocks_used: int = 0  # held by requests
    blocks_cached: int = 0  # evictable
    steps: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    restarts: int = 0
    drafts: int = 0
    kv_leases: int = 0  # a gauge too
    kv_leases_expired: int = 0
    kv_transfers: int = 0
    kv_transfer_bytes: int = 0
    kv_transfer_seconds: float = 0
    kv_transfer_failures: int = 0
    stored_pages: int = 0  # these three are of the cache tiers
    fetched_pages: int = 0
    lost_pages: int = 0
    prompt_step_tokens: int = 0  # of the steps that read a prompt
    prompt_step_seconds: float = 0
