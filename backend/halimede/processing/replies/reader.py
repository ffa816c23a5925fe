"""Reads text that is still arriving. Its methods are coroutines, which yield when they need more.

Each decides only on what no later text can change, so the result does not depend on how the text is cut. None looks
at a character more than a bounded number of times, so the time is linear.
"""

import re
from collections.abc import Callable, Generator, Sequence
from functools import cache
from typing import Any, TypeVar

import regex

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]
Pattern = Any  # of the `regex` package, which can say that a text is the beginning of a match

GAP = r"\s{0,32}"
SPACE = re.compile(r"\s*")

_PLACEHOLDERS = {
    "NAME": r"(?P<name>[\w.:-]{1,128})(?=[^\w.-])",
    "KEY": r"(?P<key>[^\n<>]{1,256}?)",
    "WORD": r"(?P<key>[^\s<>(){}\[\]=:,]{1,256})",
    "ID": r"\w{1,64}",
    "RAW": "(?:true|false)",
}
_ATOM = re.compile(rf"<(?:(?!{'|'.join(_PLACEHOLDERS)})[^<>])*>|\[[A-Z_/]+\]|\w+|\S")


def loose(text: str) -> str:
    """A pattern for a piece of a format. Models are careless with spaces, so any may stand between its parts."""
    return GAP.join(_PLACEHOLDERS.get(atom) or re.escape(atom) for atom in _ATOM.findall(text))


@cache
def compiled(pattern: str) -> Pattern:
    return regex.compile(pattern)


class Reader:
    def __init__(self) -> None:
        self.ended = False
        self.taken: list[str] = []  # since its owner last cleared it
        self._text, self._at = "", 0

    @property
    def waiting(self) -> bool:
        """Whether some text is undecided, such as half of a marker."""
        return self._at < len(self._text)

    def add(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while not self.waiting and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def take(self, count: int = 1) -> str:
        self.taken.append(piece := self._text[self._at : self._at + count])
        self._at += len(piece)
        return piece

    def match(self, pattern: str, or_end: bool = False) -> Reading[Any]:
        """Take a match, whose length must be bounded. With `or_end`, so is one that the end cuts short."""
        while found := compiled(pattern).match(self._text, self._at, partial=or_end or not self.ended):
            if not found.partial or self.ended:
                self.take(len(found[0]))
                return found
            yield
        return None

    def first(self, patterns: Sequence[str]) -> Reading[tuple[int, Any] | None]:
        """The first of these that matches here: its place, and the match."""
        for place, pattern in enumerate(patterns):
            if found := (yield from self.match(pattern)):
                return place, found
        return None

    def run(self, characters: re.Pattern[str], sink: Sink = len) -> Reading[None]:
        """Take all that a pattern of the form `[...]*` matches."""
        while (yield from self.peek()):
            found = characters.match(self._text, self._at)
            if not found or not found[0]:
                return
            sink(self.take(len(found[0])))

    def until(self, patterns: Sequence[str], initials: str, sink: Sink) -> Reading[tuple[int, Any] | None]:
        """Hand text to `sink` up to a match, or to the end. A match can begin only with one of `initials`."""
        plain = re.compile(f"[^{re.escape(initials)}]*" if initials else "(?s).*")
        while True:
            yield from self.run(plain, sink)
            if not self.waiting:
                return None
            if found := (yield from self.first(patterns)):
                return found
            sink(self.take())
