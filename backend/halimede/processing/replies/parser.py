"""Splits a reply into reasoning, text and tool calls, as it arrives."""

import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from enum import Enum
from functools import cache
from typing import Any

from halimede.processing.replies.formats import ReasoningFormat, ToolFormat
from halimede.processing.replies.reader import GAP, SPACE, Reader, Reading, loose
from halimede.processing.tools import Function
from halimede.protocol.schema import ToolCallDelta

HELD_CHARACTERS = 256
"""What has been streamed cannot be taken back. So a call that no grammar holds is kept until it is whole, or its
arguments are this long. If it turns out malformed before then, it is text."""


class Thinking(Enum):
    """Where the prompt leaves the model."""

    MAY_OPEN = "may open"
    OPEN = "open"
    CLOSED = "closed"


class ReplyParser(ABC):
    """Spaces next to reasoning and calls belong to the format, and are dropped."""

    def __init__(self, short_ids: bool) -> None:
        self.calls = 0  # begun
        self.complete = 0
        self.reasoning_tokens = 0  # between the markers
        self._short_ids = short_ids
        self._thought, self._said = Words(), Words()
        self._deltas: list[ToolCallDelta] = []
        self._arguments: list[list[str]] = []  # of each delta

    @abstractmethod
    def feed(self, text: str) -> None:
        """One token's text."""

    @abstractmethod
    def finish(self, cut_off: bool) -> None:
        """`cut_off` says that a limit ended the reply. A call that had begun is then given as far as it got."""

    def take(self) -> tuple[str, str, list[ToolCallDelta]]:
        """The reasoning, the text and the calls since the last take."""
        deltas, pieces, self._deltas, self._arguments = self._deltas, self._arguments, [], []
        for delta, own in zip(deltas, pieces, strict=True):
            delta["arguments"] = "".join(own)
        return self._thought.take(), self._said.take(), deltas

    def _begin_call(self, name: str) -> None:
        identity = secrets.token_hex(5)[:9] if self._short_ids else f"call_{secrets.token_hex(12)}"
        self._deltas.append({"index": self.calls, "id": identity, "name": name})
        self._arguments.append([])
        self.calls += 1
        self._said.trim(next_too=False)

    def _add_arguments(self, text: str) -> None:
        if not self._deltas:
            self._deltas.append({"index": self.calls - 1})
            self._arguments.append([])
        self._arguments[-1].append(text)


class Words:
    """Text whose trailing space is held back, since a marker may follow."""

    def __init__(self) -> None:
        self.begun = False
        self._after_marker = self._unindent = False
        self._ready: list[str] = []
        self._space: list[str] = []

    def add(self, text: str) -> None:
        if words := text.rstrip():
            start = len(words) - len(words.lstrip())
            space = "".join(self._space) + words[:start]
            if self._unindent and not self.begun:
                space = space.rpartition("\n")[2] if "\n" in space else ""
            self._ready.append(space + words[start:])
            self._space, self.begun, self._after_marker = [], True, False
        self._space.append(text[len(words) :])

    def trim(self, next_too: bool = True) -> None:
        """At a marker. With `next_too`, the first words also lose the space before them, but for their indent."""
        self._space, self._after_marker, self._unindent = [], True, next_too

    def flush(self) -> None:
        self._ready += [] if self._after_marker else self._space
        self._space = []

    def take(self) -> str:
        text, self._ready = "".join(self._ready), []
        return text


class FormatParser(ReplyParser):
    """Reads the formats that `formats.py` describes. Whatever is not a call to one of `functions` is text."""

    def __init__(
        self,
        tools: Sequence[ToolFormat],
        functions: Mapping[str, Function],
        reasoning: ReasoningFormat,
        thinking: Thinking = Thinking.MAY_OPEN,
        short_ids: bool = False,
    ) -> None:
        super().__init__(short_ids)
        self.function: Function | None = None  # of the call that is being read
        self._functions, self._reasoning = functions, reasoning
        self._openings = [(style, pattern) for style in tools if functions for pattern in _openings(style)]
        self._initials = "".join({initial for style, _ in self._openings for initial in _initials(style)})
        self._reader = Reader()
        self._thinking, self._cut_off, self._undecided = thinking is Thinking.OPEN, False, 0
        self._held: list[str] | None = None  # the arguments of a call that has not been given out
        self._held_size = self._given = 0  # `_given` counts the pieces of `reader.taken` that the arguments hold
        self._work = self._read(thinking)

    def feed(self, text: str) -> None:
        was_thinking = self._thinking
        self._reader.add(text)
        next(self._work)
        self._undecided = self._undecided + 1 if was_thinking and self._thinking else 0
        if not self._reader.waiting:
            self.reasoning_tokens, self._undecided = self.reasoning_tokens + self._undecided, 0

    def finish(self, cut_off: bool) -> None:
        self._reader.ended, self._cut_off = True, cut_off
        self.reasoning_tokens += self._undecided
        next(self._work, None)
        self._said.flush()

    def begin(self, name: str) -> bool:
        self.function = self._functions.get(name)
        return self.function is not None

    def add(self, text: str) -> None:
        assert self.function
        self._given = len(self._reader.taken)
        if self._held is None:
            return self._add_arguments(text)
        self._held.append(text)
        self._held_size += len(text)
        if self.function.enforced or self._held_size > HELD_CHARACTERS:
            self._give_call()

    def _read(self, thinking: Thinking) -> Reading[None]:
        reader, style = self._reader, self._reasoning
        yield from reader.run(SPACE, self._said.add)
        opened = thinking is not Thinking.CLOSED and (yield from reader.match(re.escape(style.opening)))
        if opened or thinking is Thinking.OPEN:
            yield from self._read_reasoning()
        frames = [style.opening, style.closing, style.resume, style.answer, *style.frames] if style.answer else []
        anywhere = [each for each in self._openings if not each[0].anchored]
        while True:
            yield from reader.run(SPACE, self._said.add)
            openings = self._openings
            found = None if self._said.begun else (yield from reader.first([pattern for _, pattern in openings]))
            if not found:
                openings = anywhere
                patterns = [pattern for _, pattern in openings] + [loose(frame) for frame in frames]
                found = yield from reader.until(patterns, self._initials + "<" * bool(frames), self._said.add)
            if not found:
                return
            if found[0] < len(openings):
                yield from self._read_calls(openings[found[0]][0], found[1])
            elif found[0] == len(openings):
                yield from self._read_reasoning()

    def _read_reasoning(self) -> Reading[None]:
        closing = self._reasoning.closing
        self._thinking = True
        self._said.trim()
        self._thought.add("\n" * self._thought.begun)  # between two runs of it
        yield from self._reader.run(SPACE)
        yield from self._reader.until([re.escape(closing)], closing[0], self._thought.add)
        self._thinking = False

    def _read_calls(self, style: ToolFormat, head: Any) -> Reading[None]:
        reader = self._reader
        while head:
            reader.taken[:], self._given = [head[0]], 0
            self.function, self._held, self._held_size = None, [], 0
            whole = False
            with suppress(ValueError):
                if "NAME" not in style.head or self.begin(head["name"]):
                    whole = yield from style.arguments.read(reader, self)
            cut_off = self._cut_off and not reader.waiting
            if self._held and (whole or cut_off):
                self._give_call()
            if not whole:
                return self._said.add("".join(reader.taken[self._given if self._held is None else 0 :]))
            if style.tail:
                yield from reader.match(GAP + loose(style.tail), or_end=True)
            self.complete += 1
            head = yield from reader.match(f"{GAP}[,;]?{GAP}{_head(style, style.head)}")
        if style.after:
            yield from reader.match(GAP + loose(style.after), or_end=True)

    def _give_call(self) -> None:
        assert self.function and self._held is not None
        self._begin_call(self.function.name)
        self._add_arguments("".join(self._held))
        self._held = None


def _head(style: ToolFormat, head: str) -> str:
    return loose(head) + (f"(?={GAP}{style.arguments.starts})" if style.arguments.starts else "")


@cache
def _openings(style: ToolFormat) -> list[str]:
    return [_head(style, style.before + head) for head in (style.head, *style.other_heads)]


def _initials(style: ToolFormat) -> str:
    return "" if style.anchored else "".join((style.before + head)[0] for head in (style.head, *style.other_heads))
