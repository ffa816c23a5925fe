"""The grammar of a whole reply: free reasoning, then calls or an answer. And the budget for that reasoning."""

import re
from collections.abc import Iterable
from copy import copy

from halimede.processing.lark import Lark
from halimede.processing.replies.formats import ReasoningFormat, ToolFormat
from halimede.processing.replies.parser import Thinking
from halimede.processing.tokenizer import Tokenizer
from halimede.processing.tools import Function
from halimede.protocol.request import Constraint


def calls_rule(
    lark: Lark, style: ToolFormat, functions: Iterable[Function], several: bool, after_text: bool = False
) -> str:
    """With `after_text`, any text may come first, or stand alone. It cannot hold the marker that opens a call."""
    arguments = {function.name: lark.rule(style.arguments.rule(lark, function)) for function in functions}
    trigger = _trigger(lark, style) if after_text and not style.anchored else ""

    def call(before: str, place: int) -> str:
        heads = {name: (before + style.head_of(name, place))[len(trigger) * (not place) :] for name in arguments}
        options = " | ".join(f"{lark.literal(head)} {arguments[name]}" for name, head in heads.items())
        return f"({options}) {lark.literal(style.tail)}"

    more = f"({call(style.separator, 1)})*" if several and not style.single else ""
    calls = f"{call(style.before, 0)} {more} {lark.literal(style.after)}"
    if not after_text:
        return calls
    if style.anchored:
        return f"{calls} | {lark.text(not_from='[' if style.before == '[' else '{')}"
    return f"{lark.text_through(trigger)} {calls} | {lark.text(without=trigger)}"


def _trigger(lark: Lark, style: ToolFormat) -> str:
    """What opens a call: its first special token, or else its text up to the first space or the name."""
    opening = re.split(r"\s|NAME", style.before + style.head)[0]
    return "".join(lark.pieces(opening)[:2])


def after_reasoning(lark: Lark, style: ReasoningFormat, thinking: Thinking, answer: str) -> str:
    if thinking is Thinking.CLOSED:
        return answer
    gap = lark.literal(style.resume) if style.resume else r"/[ \n]{1,2}/?"
    reasoning = f"{lark.text_through(style.closing)} {gap}"
    if thinking is Thinking.MAY_OPEN:
        reasoning = f"({lark.opening(style.opening)} {reasoning})?"
    return f"{reasoning} ({answer})"


class ThinkingBudget:
    """The `Constraint` that closes the reasoning after `tokens`. It adds to a grammar's, if there is one."""

    def __init__(
        self,
        tokens: int,
        style: ReasoningFormat,
        thinking: Thinking,
        ending: str,
        tokenizer: Tokenizer,
        vocab_size: int,
        grammar: Constraint | None,
    ) -> None:
        """`ending` is what the model is then made to write."""
        self._left, self._thinking, self._grammar = tokens, thinking, grammar
        self._opening, self._closing = style.opening.encode(), style.closing.encode()
        self._ending, self._forced = tokenizer.encode(ending, False), 0  # and how many of them have been written
        self._token_bytes = tokenizer.token_bytes
        self._anything = ((1 << vocab_size) - 1).to_bytes((vocab_size + 7) // 8, "little")
        self._seen = b""  # all of it before the reasoning, and then only its end

    @property
    def cost(self) -> float:
        return self._grammar.cost if self._grammar else 0.0

    def mask(self) -> bytes:
        mask = self._grammar.mask() if self._grammar else self._anything
        if self._left <= 0 and self._thinking is Thinking.OPEN:
            token = self._ending[self._forced]
            if mask[token // 8] >> token % 8 & 1:  # a grammar first has the model finish a character
                return (1 << token).to_bytes(len(mask), "little")
        return mask

    def advance(self, token: int) -> None:
        if self._grammar:
            self._grammar.advance(token)
        if self._thinking is Thinking.MAY_OPEN:
            self._seen = (self._seen + self._token_bytes(token)).lstrip()
            if self._seen.startswith(self._opening):
                self._thinking = Thinking.OPEN
            elif not self._opening.startswith(self._seen):
                self._thinking = Thinking.CLOSED
        elif self._thinking is Thinking.OPEN:
            self._seen = self._seen[-len(self._closing) :] + self._token_bytes(token)
            if self._left <= 0 and token == self._ending[self._forced]:
                self._forced += 1
            self._left -= 1
            if self._forced == len(self._ending) or (self._closing in self._seen and not self._forced):
                self._thinking = Thinking.CLOSED

    def fork(self) -> "ThinkingBudget":
        other = copy(self)
        other._grammar = self._grammar and self._grammar.fork()
        return other
