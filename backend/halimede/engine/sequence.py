"""A request's state inside the engine."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from loguru import logger

from halimede.engine.shares import Share
from halimede.protocol.errors import ErrorKind, RequestError
from halimede.protocol.media import StepMedia
from halimede.protocol.request import (
    NO_TENANT,
    Adapter,
    Constraint,
    EngineOutput,
    FinishReason,
    Media,
    Outbox,
    PositionLogprobs,
    Tenancy,
    Transfer,
)
from halimede.protocol.step import Chunk, SamplingMetadata


@dataclass(slots=True, eq=False)
class Sequence:
    """While it runs, its counts of tokens scheduled and computed lie in its slot: see engine/slots.py."""

    id: int
    priority: int
    turn: int  # choice i of a call queues as if it had come i calls later, so that it holds back no other call
    outbox: Outbox
    tokens: list[int]  # the prompt, then the output
    prompt_length: int
    limit: int  # the sequence ends when it has this many tokens
    limit_reason: FinishReason
    ends: frozenset[int]  # tokens that stop it
    sampling: SamplingMetadata
    constraint: Constraint | None = None
    media: tuple[Media, ...] = ()
    batch_media: Callable[[list[Chunk]], StepMedia] | None = None
    salt: Hashable = None  # only sequences with equal salts share blocks
    shares_blocks: bool = True
    ticket: int = 0  # of its call
    tenant: Tenancy = NO_TENANT
    transfer: Transfer | None = None
    adapter: Adapter | None = None
    prompt_scores: list[PositionLogprobs] | None = None  # gathered chunk by chunk, until the first output carries them

    tables: list[list[int]] = field(default_factory=list)  # while it runs: its pages in each cache group
    unsent: list[int] = field(default_factory=list)  # column, block, column, block: what the runner lacks of them
    hashes: list[bytes] = field(default_factory=list)  # of its tokens up to the end of each block, as far as asked for
    published: int = 0  # tokens whose full pages have been offered to the cache
    slot: int = -1
    cached_tokens: int = 0
    speculates: bool = True

    share: Share = field(default_factory=Share)  # its tenant's, once it is in the queue
    owner: object = None  # the scheduler that claimed it
    started: bool = False
    abort: RequestError | None = None  # set by any thread; whoever holds the sequence then ends it
    ended: bool = False

    def __lt__(self, other: "Sequence") -> bool:
        """The more urgent sequence is the smaller."""
        return (self.priority, self.turn, self.id) < (other.priority, other.turn, other.id)

    def outranks(self, other: "Sequence") -> bool:
        """Whether it may preempt `other`: for a worse priority, an unfair share, or a later choice of another call."""
        if self.priority == other.priority and self.share is not other.share:
            return self.deserves_more_than(other)
        extra = other.turn > other.ticket and other.ticket != self.ticket
        return self.priority < other.priority or (extra and self < other)

    def deserves_more_than(self, other: "Sequence") -> bool:
        """Whether it would be fairer if its tenant ran one sequence more, and the other's one less."""
        return self.share.load(1) <= other.share.load(-1)

    def send(self, output: EngineOutput) -> None:
        output.prompt_tokens, output.cached_tokens = self.prompt_length, self.cached_tokens
        self.outbox.pending.append(output)
        self.notify(output)

    def notify(self, output: EngineOutput | None = None) -> None:
        """A reader that raises ends its own request and no other."""
        try:
            self.outbox.notify(output)
        except Exception as error:
            logger.error("The receiver of request {} raised {}", self.id, type(error).__name__)
            self.abort = RequestError(ErrorKind.INTERNAL, "the output could not be delivered")
