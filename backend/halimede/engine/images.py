"""Has a replica's images encoded ahead of the steps that need them, so that no step waits for an encoder."""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from halimede.engine.chunks import batch_media
from halimede.engine.sequence import Sequence
from halimede.protocol.errors import ErrorKind, RequestError
from halimede.protocol.media import StepMedia
from halimede.protocol.request import Media
from halimede.protocol.step import Chunk, Executor


@dataclass(eq=False)
class _Entry:
    key: bytes  # never used again, so that a late answer cannot be taken for another image's
    tokens: int
    holders: set[Sequence] = field(default_factory=set)
    done: bool = False
    error: str | None = None


class EncoderCache:
    """Accounts for the features that the executor keeps. Images that no sequence holds stay while there is room."""

    def __init__(
        self, executor: Executor, timeout: float, wake: Callable[[], None], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._executor, self._timeout, self._wake, self._clock = executor, timeout, wake, clock
        self._room, self._whole = executor.capabilities.image_tokens, executor.capabilities.whole_images
        self._entries: dict[bytes, _Entry] = {}  # by digest, the least recently used first
        self._keys = itertools.count()
        self._heard_at = clock()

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

    def whole(self, seq: Sequence, end: int) -> int:
        """Where a chunk must end instead, if the model takes images whole."""
        return next((item.end for item in seq.media if item.start < end < item.end), end) if self._whole else end

    def by_key(self, media: StepMedia | None) -> StepMedia | None:
        """A step's images as the executor knows them. It has had their pixels."""
        for image in media["images"] if media and self._room else ():
            image["digest"], image["arrays"] = self._entries[image["digest"]].key, {}
        return media

    def trim(self, scheduled: np.ndarray) -> None:
        """Call it between steps, with the tokens scheduled in each slot. It raises if the encoder hangs."""
        if not self._entries:
            return
        dropped, total = [], sum(entry.tokens for entry in self._entries.values())
        for digest, entry in list(self._entries.items()):
            entry.holders = {seq for seq in entry.holders if _needs(seq, digest, scheduled)}
            if not entry.holders and (total > self._room or entry.error or not entry.done):
                dropped.append(self._entries.pop(digest).key)
                total -= entry.tokens
        if dropped:
            self._executor.forget(dropped)
        if all(entry.done for entry in self._entries.values()):
            self._heard_at = self._clock()
        elif self._clock() - self._heard_at > self._timeout:
            raise TimeoutError(f"an image was not encoded within step_timeout ({self._timeout:g} s)")

    def _hold(self, seq: Sequence, item: Media) -> _Entry | None:
        """None while the images of more urgent sequences fill the room."""
        entry = self._entries.pop(item.digest, None)
        if entry is None:
            ahead = (other for other in self._entries.values() if any(holder < seq for holder in other.holders))
            if sum(other.tokens for other in ahead) > self._room:
                return None
            whole = Chunk(seq.id, seq.tokens[item.start : item.end], item.start, (), media=seq.media)
            if (media := batch_media([seq], [whole])) is None:
                return None
            if all(other.done for other in self._entries.values()):
                self._heard_at = self._clock()
            entry = _Entry(b"%d" % next(self._keys), item.end - item.start)
            self._executor.encode(entry.key, media["images"][0], partial(self._finish, entry))
        self._entries[item.digest] = entry
        entry.holders.add(seq)
        return entry

    def _finish(self, entry: _Entry, error: str | None) -> None:
        entry.error, entry.done, self._heard_at = error, True, self._clock()
        self._wake()


def _needs(seq: Sequence, digest: bytes, scheduled: np.ndarray) -> bool:
    return bool(seq.tables) and any(item.digest == digest and item.end > scheduled[seq.slot] for item in seq.media)
