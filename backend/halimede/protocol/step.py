"""What the scheduler asks of the model in one step, and the answer.

A plan is complete in itself: whoever runs it keeps nothing between steps but the KV cache.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from halimede.protocol.media import StepImage, StepMedia
from halimede.protocol.params import SamplingParams
from halimede.protocol.request import Media, PositionLogprobs

PENDING = -1
"""In `Chunk.tokens`: the token that the previous step samples for this request, not yet known to the scheduler."""


@dataclass(slots=True)
class SamplingMetadata:
    """Asks for the token that follows a chunk."""

    params: SamplingParams
    seed: int  # below 2**64; the random number is a function of this and the position alone
    prompt_length: int
    history: Sequence[int] = ()  # every token up to the chunk's end, drafts included; only if `needs_history`
    banned: Sequence[int] = ()  # end tokens, ruled out at each position that falls short of min_tokens
    mask: bytes | None = None  # from Constraint.mask


def needs_history(params: SamplingParams) -> bool:
    return (
        params.watermark
        or params.repetition_penalty != 1
        or params.frequency_penalty != 0
        or params.presence_penalty != 0
    )


@dataclass(slots=True)
class Chunk:
    """Consecutive tokens of one request to run through the model."""

    request_id: int
    tokens: Sequence[int]
    start: int  # the position of tokens[0]; the cache holds all before it
    blocks: Sequence[int]  # the request's block table, covering at least start + len(tokens)
    sampling: SamplingMetadata | None = None  # None while the chunk ends inside known tokens
    drafts: int = 0  # this many of the last tokens are guesses to check
    targets: Sequence[int] = ()  # for prompt logprobs: the token that follows each of the first len(targets)
    top_targets: int = 0  # alternatives to list beside each target
    media: Sequence[Media] = ()  # all of the request's, for EngineRequest.batch_media; a runner reads StepPlan.media


@dataclass(slots=True)
class StepPlan:
    chunks: list[Chunk]
    released: list[int] = field(default_factory=list)  # requests that ended or were preempted since the last plan
    swap_out: list[tuple[int, int]] = field(default_factory=list)  # (block, host block): copied first
    swap_in: list[tuple[int, int]] = field(default_factory=list)  # (host block, block): copied next
    media: StepMedia | None = None


@dataclass(slots=True)
class ChunkResult:
    tokens: list[int] = field(default_factory=list)  # with a draw: the drafts that were right, then one more token
    logprobs: list[PositionLogprobs] | None = None  # one per token, if params.logprobs is set
    targets: list[PositionLogprobs] | None = None  # one per Chunk.targets
    error: str | None = None  # this request alone failed; its blocks must not be cached


@dataclass(frozen=True, slots=True)
class Capabilities:
    """What an executor can do. The scheduler obeys."""

    num_blocks: int
    host_blocks: int = 0
    chunking: bool = True
    prefix_reuse: bool = True
    speculation: bool = True
    free_rows: int = 4  # a step of this many tokens takes about as long as a step of one; beyond, time grows with them
    depth: int = 1  # plans that may be submitted and not yet collected
    stages: int = 1  # plans that can run at the same time
    pending_tokens: bool = False  # takes PENDING, for a draw with no history, mask or drafts
    image_tokens: int = 0  # of encoded images that it has room to keep; 0 if it encodes none


@dataclass(frozen=True, slots=True)
class Footprint:
    """What a loaded model runs on and takes up."""

    device: str = "cpu"
    kernels: str = ""
    dtype: str = ""
    cache_dtype: str = ""
    weight_bytes: int = 0
    lazy_block_bytes: int = 0  # of this machine's RAM, that a KV block will take once it is first used


class Executor(Protocol):
    """Runs plans in order: a runner in this process, or a group of ranks. An exception means that it is dead."""

    capabilities: Capabilities
    footprint: Footprint

    def submit(self, plan: StepPlan) -> None:
        """Start a step. The plan's sequences are read before this returns, so the caller may then change them."""

    def collect(self) -> list[ChunkResult]:
        """Wait for the oldest submitted step: a result for each of its chunks."""

    def encode(self, key: bytes, image: StepImage, done: Callable[[str | None], None]) -> None:
        """Encode an image beside the steps. Any thread then calls `done`, with the cause if it failed."""

    def forget(self, keys: list[bytes]) -> None:
        """Drop images, encoded or not, that no later plan will name."""

    def close(self) -> None: ...
