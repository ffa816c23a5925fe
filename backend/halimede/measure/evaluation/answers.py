"""Reads the answer out of a reply. A reply that names no single answer has none."""

import re
import unicodedata
from decimal import Decimal

_OPEN, _CLOSE = r"""[\s(\[{*_`"'“「【$]*""", r"""[)\]}*_`"'”」】$]*"""
_WORD = r"(?!(?:is|because|since|as)\b)"
# A capital stands alone unless it begins a phrase ("A triangle", "B cells"). A small letter must end its sentence.
_LETTER = (
    rf"(A(?! +{_WORD}[A-Za-z\d])|[B-D](?! +{_WORD}[a-z])|[a-d](?={_CLOSE} *(?:[。\n]|$|\.(?:\s|$))|\)))"
    r"(?![A-Za-z\d]|[-'.][A-Za-z])"
)
_ANOTHER = re.compile(
    rf"{_CLOSE}(?: |,|、|/|&|和|或者?|与|and|or)+{_OPEN}(?:A(?! +[a-z])|[B-D])(?![A-Za-z\d])",
)
_STATED = re.compile(
    rf"(?:(?i:\b(?:answer|correct (?:option|choice)))|\\boxed|答案|正确选项|(?<!不)选择?)"
    rf"(?:{_OPEN}(?:(?i:is|would be|should be|option|choice)\b|应该?|是|为|选项|:))*{_OPEN}{_LETTER}"
)
_LABEL = re.compile(rf"^{_OPEN}(?:(?i:option|choice)|选项)?{_OPEN}{_LETTER}", re.MULTILINE)
_NUMBER = r"(?<![\d.])((?<![\w)])-)?\$?(\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|\.\d+)"


def read_letter(reply: str) -> str | None:
    """The letter that the reply last states as its answer, else the only one that begins a line."""
    text = _final_part(reply)
    found = list(_STATED.finditer(text))[-1:] or list(_LABEL.finditer(text))
    letters = {match[1].upper() for match in found}
    if len(letters) != 1 or any(_ANOTHER.match(text, match.end()) for match in found):
        return None
    return letters.pop()


def read_number(reply: str) -> str | None:
    """The number after "####" or in \\boxed{}, else the last one, spelled plainly."""
    text = _final_part(reply).replace("{,}", ",").replace("\\$", "$").replace("\u2212", "-")
    found = re.findall(rf"(?:####|\\boxed\{{)\s*{_NUMBER}(?!\d|\. +[A-Za-z])", text)[:1] or re.findall(_NUMBER, text)
    if not found:
        return None
    sign, digits = found[-1]
    return f"{Decimal(sign + digits.replace(',', '')).normalize() + 0:f}"


def _final_part(reply: str) -> str:
    """What follows a model's thinking, with full-width characters made plain."""
    return unicodedata.normalize("NFKC", reply.rpartition("</think>")[2].partition("<think>")[0]).strip()
