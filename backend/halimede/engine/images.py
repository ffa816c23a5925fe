"""Has a replica's images encoded ahead of the steps that need them, so that no step waits for an encoder."""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from halimede.engine.chunks import ScheduledStep, guarded
from halimede.engine.gate import Gate
from halimede.engine.sequence import Sequence
from halimede.engine.slots import Slots
from halimede.protocol.errors import ErrorKind, RequestError
from halimede.protocol.media import StepMedia
from halimede.protocol.request import EngineOutput, Media
from halimede.protocol.step import PENDING, Chunk, Executor


@dataclass(eq=False)
class _Entry:
    key: bytes  # never used again, so that a late answer cannot be taken for another image's
    tokens: int
    holders: set[Sequence] = field(default_factory=set)
    done: bool = False
    error: str | None = None


class EncoderCache(Gate):
    """Accounts for the features that the executor keeps. Images that no sequence holds stay while there is room."""

    def __init__(
        self,
        executor: Executor,
        slots: Slots,
        timeout: float,
        wake: Callable[[], None],
    ) -> None:
        self._executor, self._timeout, self._wake = executor, timeout, wake
        self._room, self._whole = executor.capabilities.image_tokens, executor.capabilities.whole_images
        self._entries: dict[bytes, _Entry] = {}  # by digest, the least recently used first
        self._slots, self._keys, self._heard_at = slots, itertools.count(), time.monotonic()
        self._pictured: set[Sequence] = set()  # those that have images

    def holds(self, seq: Sequence) -> bool:
        if seq.media:
            self._pictured.add(seq)
        return False

    def ended(self, seq: Sequence, output: EngineOutput) -> None:
        self._pictured.discard(seq)
        seq.media = ()  # its pixels go before its caller hears of the end, and sends more

    def runnable(self, seq: Sequence, start: int, count: int) -> int:
        """How many of `count` tokens from `start` on come before the first image that is not encoded yet."""
        horizon = start + 2 * count  # a step ahead
        for item in seq.media if self._room else ():
            if item.end > start and item.start < horizon:
                entry = self._hold(seq, item)
                if entry and entry.error:
                    seq.abort = RequestError(ErrorKind.INTERNAL, f"an image could not be encoded: {entry.error}")
                if not entry or not entry.done or entry.error:
                    count = min(count, max(item.start - start, 0))
                    if not entry:
                        break
        return count

    def chunk_end(self, seq: Sequence, end: int) -> int:
        """A model may take images whole."""
        return next((item.end for item in seq.media if item.start < end < item.end), end) if self._whole else end

    def complete(self, step: ScheduledStep) -> None:
        """The executor has had the images' pixels, and knows them by key."""
        if not self._pictured:
            return
        step.plan.media = media = _step_media(step)
        if media and self._room:
            for image in media["images"]:
                image["digest"], image["arrays"] = self._entries[image["digest"]].key, {}

    def poll(self) -> list[Sequence]:
        """It raises if the encoder hangs."""
        if self._entries:
            self._trim(self._slots.scheduled)
        return []

    def _trim(self, scheduled: np.ndarray) -> None:
        dropped, total = [], sum(entry.tokens for entry in self._entries.values())
        for digest, entry in list(self._entries.items()):
            entry.holders = {seq for seq in entry.holders if _needs(seq, digest, scheduled)}
            if not entry.holders and (total > self._room or entry.error or not entry.done):
                dropped.append(self._entries.pop(digest).key)
                total -= entry.tokens
        if dropped:
            self._executor.forget(dropped)
        if all(entry.done for entry in self._entries.values()):
            self._heard_at = time.monotonic()
        elif time.monotonic() - self._heard_at > self._timeout:
            raise TimeoutError(f"an image was not encoded within step_timeout ({self._timeout:g} s)")

    def _hold(self, seq: Sequence, item: Media) -> _Entry | None:
        """None while the images of more urgent sequences fill the room."""
        entry = self._entries.pop(item.digest, None)
        if entry and entry.error and seq not in entry.holders:  # an earlier request's failure is not this one's
            self._executor.forget([entry.key])
            entry = None
        if entry is None:
            ahead = (other for other in self._entries.values() if any(holder < seq for holder in other.holders))
            if sum(other.tokens for other in ahead) > self._room:
                return None
            whole = Chunk(seq.id, seq.tokens[item.start : item.end], item.start, (), media=seq.media)
            if (media := _batch_media([seq], [whole])) is None:
                return None
            if all(other.done for other in self._entries.values()):
                self._heard_at = time.monotonic()
            entry = _Entry(b"%d" % next(self._keys), item.end - item.start)
            self._executor.encode(entry.key, media["images"][0], partial(self._finish, entry))
        self._entries[item.digest] = entry
        entry.holders.add(seq)
        return entry

    def _finish(self, entry: _Entry, error: str | None) -> None:
        entry.error, entry.done, self._heard_at = error, True, time.monotonic()
        self._wake()


def _needs(seq: Sequence, digest: bytes, scheduled: np.ndarray) -> bool:
    return bool(seq.tables) and any(item.digest == digest and item.end > scheduled[seq.slot] for item in seq.media)


def _step_media(step: ScheduledStep) -> StepMedia | None:
    chunks = []
    for seq, (_, start, count, drafts, scored, samples, _) in zip(step.seqs, step.plan.chunks.T.tolist(), strict=True):
        tokens = [
            *(seq.tokens[start : start + count - drafts] or [PENDING]),
            *(step.drafts[seq].tokens if drafts else ()),
        ]
        sampling = seq.sampling if samples else None
        chunks.append(Chunk(seq.id, tokens, start, seq.tables[0], sampling, drafts, scored, seq.media))
    return _batch_media(step.seqs.tolist(), chunks)


def _batch_media(seqs: list[Sequence], chunks: list[Chunk]) -> StepMedia | None:
    """A step's images, as the model's processor batches them. If it fails, so do the sequences that have any."""
    batch = next((seq.batch_media for seq in seqs if seq.media), None)
    try:
        return guarded("the image processor", batch, chunks) if batch else None
    except RequestError as error:
        for seq in seqs:
            if seq.media:
                seq.abort = error
        return None
