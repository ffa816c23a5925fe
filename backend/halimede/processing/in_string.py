"""Rewrites a Lark grammar of texts into the grammar of those texts as they are written between JSON's quotes."""

import json
import re
from graphlib import CycleError, TopologicalSorter

import regex

from halimede.processing.schemas import Unenforceable

_PIECE = re.compile(
    r"""(?P<comment>(?://|\#)[^\n]*)
    | %import[ \t]+common[ \t]*(?:\.(?P<one>\w+)(?:[ \t]*->[ \t]*(?P<alias>\w+))?|\((?P<several>[^)]*)\))
    | (?P<directive>%(?:json|regex|lark|ignore)\b)
    | (?P<first>"(?:\\.|[^"\\])*")[ \t]*\.\.[ \t]*(?P<last>"(?:\\.|[^"\\])*")
    | (?P<literal>"(?:\\.|[^"\\])*")(?P<caseless>i\b)?
    | /(?P<pattern>(?:\\.|[^/\\\n])+)/(?P<flags>[imslux]*)""",
    re.VERBOSE,
)
_ATOM = re.compile(
    r"""(?P<structure>\(\?P?<\w+>|\(\?(?P<flags>[a-zA-Z-]*)[:)]|\{[\d,]+\}|[()|*+?^$])
    | \[\^?\]?(?:\\.|\[:\w+:\]|[^\]\\])*\] | \\[xpPu]\{[^}]*\} | \\x\w\w | \\u\w{4} | \\[pP]\w | \\. | .""",
    re.VERBOSE | re.DOTALL,
)
_WORD = re.compile(
    r"""%import[^\n]* | "(?:\\.|[^"\\])*"i? | /(?:\\.|[^/\\\n])+/[a-z]* | (?P<alias>->[ \t]*\w+) | (?P<ignore>%ignore)
    | ^[ \t]*[?!]?(?P<defined>_?[a-z]\w*)[ \t]*: | (?P<used>\b_?[a-z]\w*)""",
    re.VERBOSE | re.MULTILINE,
)
_ESCAPED = '"\\\n\r\t\b\f'  # other control characters are never written
_COMMON = {  # those of Lark's common terminals that hold such characters
    **{"LF": r"\n", "CR": r"\r", "NEWLINE": r"(\r?\n)+", "WS": r"[ \t\f\r\n]+", "WS_INLINE": r"[ \t]+"},
    **{"ESCAPED_STRING": r'"([^"\\\n]|\\.)*"', "SH_COMMENT": r"#[^\n]*", "SQL_COMMENT": r"--[^\n]*"},
    **{"CPP_COMMENT": r"\/\/[^\n]*", "C_COMMENT": r"\/\*([^*]|\*+[^*\/])*\*+\/"},
}


def in_json_string(grammar: str) -> str:
    """Raises Unenforceable."""
    try:
        return _as_one_terminal(_PIECE.sub(_rewrite, grammar))
    except (ValueError, TypeError, regex.error) as error:
        raise Unenforceable(f"its grammar has a literal or a pattern that cannot be read: {error}") from None


def _as_one_terminal(grammar: str) -> str:
    """If it is regular. llguidance's lexer never goes back, so a terminal that can go on with one escape cannot be
    followed by a terminal that begins with another.
    """
    uses: dict[str, list[str]] = {}
    latest: list[str] = []
    for word in _WORD.finditer(grammar):
        if word["ignore"]:
            return grammar
        if word["defined"]:
            latest = uses.setdefault(word["defined"], [])
        elif word["used"]:
            latest.append(word["used"])
    try:
        TopologicalSorter(uses).prepare()
    except CycleError:
        return grammar

    def rename(word: re.Match[str]) -> str:
        if name := word["defined"] or word["used"]:
            return f"RULE_{name.upper()}" + ":" * bool(word["defined"])
        return "" if word["alias"] else word[0]

    return "start: RULE_START\n" + _WORD.sub(rename, grammar)


def _rewrite(piece: re.Match[str]) -> str:
    if piece["comment"]:
        return ""
    if piece["directive"]:
        if piece["directive"] != "%ignore":
            raise Unenforceable(f"a tool's grammar cannot have {piece['directive']}")
        return piece[0]
    if piece["one"]:
        return _imported(piece["one"], piece["alias"] or piece["one"])
    if piece["several"]:
        return "\n".join(_imported(name, name) for name in re.findall(r"\w+", piece["several"]))
    if piece["first"]:
        first, last = (ord(json.loads(piece[end])) for end in ("first", "last"))
        return _pattern(f"[\\x{{{first:x}}}-\\x{{{last:x}}}]", "")
    if piece["literal"]:
        written = json.dumps(json.loads(piece["literal"], strict=False), ensure_ascii=False)[1:-1]
        return json.dumps(written, ensure_ascii=False) + (piece["caseless"] or "")
    return _pattern(piece["pattern"], piece["flags"])


def _imported(name: str, alias: str) -> str:
    if name in _COMMON:
        return f"{alias}: {_pattern(_COMMON[name], '')}"
    return f"%import common.{name}" + f" -> {alias}" * (alias != name)


def _pattern(pattern: str, flags: str) -> str:
    """Each atom that takes a character which JSON escapes takes the escape instead."""
    if "x" in flags:
        raise Unenforceable("a tool's grammar cannot have a pattern with the flag x")
    dot_takes_all, parts = ["s" in flags], []  # for each open group
    for atom in _ATOM.finditer(pattern):
        text = atom[0]
        if not atom["structure"]:
            parts.append(_atom((r"[\s\S]" if dot_takes_all[-1] else r"[^\n]") if text == "." else text))
            continue
        added, _, removed = (atom["flags"] or "").partition("-")
        now = "s" in added or (dot_takes_all[-1] and "s" not in removed)
        if text == ")":
            del dot_takes_all[max(len(dot_takes_all) - 1, 1) :]
        elif text.endswith(")"):
            dot_takes_all[-1] = now
        elif text.startswith("("):
            dot_takes_all.append(now)
        parts.append(text)
    return f"/{''.join(parts)}/{flags}"


def _atom(text: str) -> str:
    own = re.sub(r"\\[xu]\{(\w+)\}", lambda found: f"\\U{int(found[1], 16):08x}", text)  # as Python writes them
    taken = [each for each in _ESCAPED if regex.fullmatch(own, each)]
    if not taken and not regex.search(own, "".join(map(chr, range(32)))):
        return text
    escapes = (json.dumps(each)[1:-1].replace("\\", r"\\") for each in taken)
    return "(?:" + "|".join([f'[{text}&&[^"\\\\\\x00-\\x1f]]', *escapes]) + ")"
