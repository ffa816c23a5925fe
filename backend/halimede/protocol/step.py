"""What the scheduler asks of the model in one step, and the answer.

The runner keeps each running sequence's tokens, block table and sampling settings in a slot. A plan carries only what
has changed, so its size does not depend on the sequences' lengths.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from halimede.protocol.cache import UNLIMITED, CacheGroup
from halimede.protocol.jobs import Job, JobDone, Result
from halimede.protocol.media import StepImage, StepMedia
from halimede.protocol.params import LogprobsMode, SamplingParams
from halimede.protocol.request import Media, PositionLogprobs

PENDING = -1
"""In `Chunk.tokens`: a token that the runner has sampled, and the scheduler has not yet heard of."""

SLOT, START, COUNT, DRAFTS, SCORED, SAMPLES, MASKED, COLUMNS = range(8)
"""The rows of `StepPlan.chunks`. A chunk is a run of one sequence's tokens to put through the model.

START    the position of its first token; the cache holds all before it
COUNT    its tokens
DRAFTS   this many of its last tokens are drafts, and a token is sampled after each of them too
SCORED   for prompt logprobs: this many of its first tokens score the token that follows them
SAMPLES  1 if the token that follows it is to be sampled, 0 while it ends inside known tokens
MASKED   1 if its tokens are sampled under masks
"""

NO_CELLS = np.zeros((3, 0), np.int32)


@dataclass(slots=True)
class SamplingMetadata:
    """How one sequence picks its tokens."""

    params: SamplingParams
    seed: int  # below 2**64; the random number is a function of this and the position alone
    prompt_length: int
    banned: Sequence[int] = ()  # end tokens, ruled out at each position that falls short of min_tokens
    adapter: int = -1  # the slot of its LoRA adapter
    second: int = 0  # in a pair of texts, the position at which the second starts; else 0
    logprobs_mode: LogprobsMode = "raw_logprobs"


@dataclass(slots=True)
class Chunk:
    """One chunk in full: as a processor's `batch_media` sees it, and as self-tests write a step by hand."""

    request_id: int
    tokens: Sequence[int]
    start: int
    blocks: Sequence[int]  # the request's block tables, as `first_columns` lays them out
    sampling: SamplingMetadata | None = None  # None while the chunk ends inside known tokens
    drafts: int = 0
    scored: int = 0
    media: Sequence[Media] = ()  # all of the request's


@dataclass(slots=True, eq=False)
class StepPlan:
    """The runner takes its parts in this order: released, new, tokens, blocks, the swaps, and then the chunks."""

    chunks: np.ndarray  # int32 [COLUMNS, chunks]
    released: list[int] = field(default_factory=list)  # slots whose sequence ended or was preempted
    new: list[tuple[int, SamplingMetadata]] = field(default_factory=list)  # slots that get a sequence
    tokens: np.ndarray = field(default_factory=lambda: NO_CELLS)  # int32 [3, n]: slot, position, token
    blocks: np.ndarray = field(default_factory=lambda: NO_CELLS)  # int32 [3, n]: slot, column of its tables, block
    swap_out: list[tuple[int, int]] = field(default_factory=list)  # (block, host block)
    swap_in: list[tuple[int, int]] = field(default_factory=list)  # (host block, block)
    media: StepMedia | None = None
    # With `reads`, the runner makes the chunks' drafts itself. They are the chunks of the draft's first pass.
    reads: np.ndarray | None = None
    # For each chunk, the drafts of such a step that is still in flight. Its START counts them as right.
    unconfirmed: np.ndarray | None = None
    draft_pass: int = 0  # in a plan for the draft: how many passes of this step came before

    @classmethod
    def of(cls, chunks: Sequence[Chunk]) -> "StepPlan":
        """A plan that rests on no earlier one. Each chunk's request_id is its slot."""
        columns = [
            (c.request_id, c.start, len(c.tokens), c.drafts, c.scored, c.sampling is not None, 0) for c in chunks
        ]
        tokens = [(c.request_id, at, t) for c in chunks for at, t in enumerate(c.tokens, c.start) if t != PENDING]
        blocks = [(c.request_id, place, block) for c in chunks for place, block in enumerate(c.blocks)]
        new = [(c.request_id, c.sampling or SamplingMetadata(SamplingParams(), 0, 0)) for c in chunks]
        return cls(table(columns, COLUMNS), [], new, table(tokens, 3), table(blocks, 3))

    def __len__(self) -> int:
        return self.chunks.shape[1]

    @property
    def masked(self) -> bool:
        return bool(np.count_nonzero(self.chunks[MASKED]))

    @property
    def logit_counts(self) -> np.ndarray:
        """Each chunk's rows of logits: those that score the prompt, then one for each draft, and its last token's."""
        return self.chunks[SCORED] + self.chunks[DRAFTS] + 1

    def token_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """The slot and the position of every token of the step."""
        slots, starts, counts = self.chunks[:DRAFTS]
        if np.count_nonzero(counts - 1) == 0:
            return slots, starts
        return slots.repeat(counts), starts.repeat(counts) + places_within(counts)


@dataclass(slots=True, eq=False)
class StepResult:
    """By row of logits, in the order of `StepPlan.logit_counts`."""

    tokens: np.ndarray  # negative where the row failed
    logprobs: dict[int, PositionLogprobs] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)  # a row fails its request alone, and no block of it is cached
    open_slots: int = 0  # that hold a sequence, so that a leak cannot go unseen
    vectors: dict[int, np.ndarray] = field(default_factory=dict)  # of a pooling model, for each prompt that has ended
    drafts: dict[int, list[int]] = field(default_factory=dict)  # by slot: those that the runner made


class DraftTokens(NamedTuple):
    """From one pass of a draft model, for each chunk of its plan."""

    tokens: list[int]  # negative where the row failed
    confidences: list[float]  # from 0 to 1


def table(rows: Sequence[Sequence[int]], width: int) -> np.ndarray:
    """The columns of these rows, as int32 [width, rows]."""
    return np.array(rows, np.int32).reshape(-1, width).T


def places_within(counts: np.ndarray) -> np.ndarray:
    """0, 1, 2 and so on, starting again after each count."""
    ends = counts.cumsum()
    return np.arange(ends[-1]) - (ends - counts).repeat(counts)


@dataclass(frozen=True, slots=True)
class DraftShape:
    """What an executor's draft model can do."""

    length: int  # of the longest context that it drafts for
    reads_target: bool = False  # it is a head on the target's hidden states
    block: int = 0  # if its first pass guesses all the tokens at once: the positions that this takes
    tokens: int = UNLIMITED  # in one draft
    sequences: int = UNLIMITED  # in one pass
    chains: bool = False  # it takes `StepPlan.reads`
    runs_ahead: bool = False  # and `StepPlan.unconfirmed`


@dataclass(frozen=True, slots=True)
class Capabilities:
    """What an executor can do. The scheduler obeys."""

    num_blocks: int
    host_blocks: int = 0
    chunking: bool = True
    prefix_reuse: bool = True
    speculation: bool = True
    free_rows: int = 4  # a step of this many tokens is expected to take about as long as a step of one
    depth: int = 1  # plans that may be submitted and not yet collected
    stages: int = 1  # plans that can run at the same time
    pending_tokens: bool = False  # a sampled token reaches its slot on every rank, so a step may run ahead on it
    image_tokens: int = 0  # of encoded images that it has room to keep; 0 if it encodes none
    draft: DraftShape | None = None
    whole_images: bool = False  # an image's tokens see each other, so a chunk runs on to the end of one
    groups: tuple[CacheGroup, ...] = ()  # none stands for one group of full attention

    def cache_groups(self, block_size: int) -> tuple[CacheGroup, ...]:
        return self.groups or (CacheGroup.full(block_size, UNLIMITED),)


@dataclass(frozen=True, slots=True)
class Footprint:
    """What a loaded model runs on and takes up."""

    device: str = "cpu"
    kernels: str = ""
    dtype: str = ""
    cache_dtype: str = ""
    weight_bytes: int = 0
    block_bytes: int = 0  # of one KV block, on one rank
    lazy_block_bytes: int = 0  # of this machine's RAM, that a KV block will take once it is first used
    precision: str = ""  # the type of the weights that are not quantized


Masks = Callable[[], np.ndarray]
"""Gives uint8 [rows, bytes]: a `Constraint.mask` for each row of a plan's masked chunks."""


class Executor(Protocol):
    """Runs plans in order: a runner in this process, or a group of ranks. An exception means that it is dead."""

    capabilities: Capabilities
    footprint: Footprint

    def submit(self, plan: StepPlan, masks: Masks | None = None) -> None:
        """Start a step. If it is masked, `masks` is called while the model runs, and may `collect` earlier steps."""

    def collect(self) -> StepResult:
        """Wait for the oldest submitted step."""

    def propose(self, plan: StepPlan, masks: np.ndarray | None) -> DraftTokens:
        """Run a plan on the draft model, after all submitted steps, and wait for it. It writes no token to a slot.

        The draft's cache has the same blocks as the model's, and the same slots serve both.
        """

    def encode(self, key: bytes, image: StepImage, done: Callable[[str | None], None]) -> None:
        """Encode an image beside the steps. Any thread then calls `done`, with the cause if it failed."""

    def forget(self, keys: list[bytes]) -> None:
        """Drop images, encoded or not, that no later plan will name."""

    def begin(self, job: Job[Result], done: JobDone[Result]) -> None:
        """Start a job on every rank, after the plans so far and beside later ones.

        Any thread calls `done`, once no rank is at it any more.
        """

    def close(self) -> None: ...
