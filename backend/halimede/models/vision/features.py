"""Remembers encoded images, so that each is encoded once however its prompt is cut into chunks."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from halimede.parallel.group import Place
from halimede.protocol.media import StepImage


class FeatureCache:
    """The ranks of a stage take turns to encode. They see the same plans, so they agree on whose turn it is, and on
    what is remembered, without a word."""

    def __init__(self, encode: Callable[[dict[str, Any]], Tensor], place: Place, spare_tokens: int) -> None:
        """Images that a request is in the middle of always stay. Others stay while all fit in `spare_tokens`."""
        self.encoded = 0  # images, by all the ranks of the stage
        self._encode, self._place, self._room = encode, place, spare_tokens
        self._entries: dict[bytes, tuple[int, Tensor | None]] = {}  # least recently used first
        self._unfinished: dict[int, bytes] = {}  # by request

    def get(self, image: StepImage) -> Tensor | None:
        """The image's features, or None if they are another rank's to add."""
        digest, tokens = image["digest"], image["tokens"]
        if (entry := self._entries.pop(digest, None)) is None:
            mine = self.encoded % self._place.tp_size == self._place.tp_rank
            entry = tokens, self._encode(image["arrays"]) if mine else None
            self.encoded, self._room = self.encoded + 1, self._room - tokens
        self._entries[digest] = entry
        for request, _, first, count in image["places"]:
            if first + count < tokens:
                self._unfinished[request] = digest
            elif self._unfinished.get(request) == digest:
                del self._unfinished[request]
        return entry[1]

    def trim(self, released: Iterable[int]) -> None:
        """Forget these requests, and then the oldest images for which there is no room."""
        for request in released:
            self._unfinished.pop(request, None)
        if self._room < 0:
            needed = set(self._unfinished.values())
            for digest in [digest for digest in self._entries if digest not in needed]:
                if self._room < 0:
                    self._room += self._entries.pop(digest)[0]
