"""vLLM's syntax of a command line, rewritten into what argparse reads."""

import argparse
import itertools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from halimede.config.flags import Parser, short_number
from halimede.config.text import ENCODING_FLAG, add_encoding_flag, parsing_yaml, read_text, reading
from halimede.protocol.errors import LoadError, did_you_mean

_SEVERAL = {"--served-model-name": "--served-model-aliases", "--api-key": "--api-key"}  # and the flag of the others
# A blank one, as a template leaves it when a secret is missing, must not pass for one that was left out.
_GUARDS = re.compile(r"--(api-key|admin-key|ssl-.*|revision|allowed-(methods|headers)|enable-log-(requests|outputs))")


def plain_words(words: Sequence[str], parser: argparse.ArgumentParser) -> list[str]:
    """Raises LoadError."""
    words = [hyphenated(word, parser) for word in words]
    if "--config" in parser._option_string_actions:
        words = _with_config(words, parser)
    words = _with_dotted_keys(words, parser)
    return _with_several_values(words, parser) if "--config" in parser._option_string_actions else words


def hyphenated(word: str, parser: argparse.ArgumentParser) -> str:
    """A flag in full, from one with underscores or, where the parser takes them, from an abbreviation."""
    if match := re.match(r"--\w[\w-]*(?=[=.]|$)", word):
        flag, known = match[0].replace("_", "-"), parser._option_string_actions
        longer = [name for name in known if name.startswith(flag) and name != "--served-model-aliases"]
        if flag in known or (parser.allow_abbrev and len(longer) == 1):
            return (flag if flag in known else longer[0]) + word[match.end() :]
    return word


def _with_config(words: list[str], parser: argparse.ArgumentParser) -> list[str]:
    """The file's flags come first, so typed ones win."""
    places = [place for place, word in enumerate(words) if word.partition("=")[0] == "--config"]
    if len(places) > 1:
        raise LoadError("--config: is given twice")
    if not places or words[places[0] :] == ["--config"]:
        return words
    name, after = words[places[0]].partition("=")[2], places[0] + 1
    name, after = (name, after) if name else (words[after], after + 1)
    typed, path = words[: places[0]] + words[after:], Path(name).expanduser()
    with reading(path):
        values = _read_yaml(_config_text(path, typed, parser))
        first = list(itertools.takewhile(lambda word: not word.startswith("-"), typed))
        if len(first) == len(_positions(parser)):  # so the model is among them
            values.pop("--model", None)
        saved = [word for pair in values.items() for word in _flag(*pair, parser)]
        return [*first, *without_typed_lists(saved, typed, parser), *typed[len(first) :]]


def without_typed_lists(saved: Sequence[str], typed: Sequence[str], parser: argparse.ArgumentParser) -> list[str]:
    """A file's flags, less those whose values would be added to typed ones and not replaced by them."""
    typed_flags = {hyphenated(word, parser).partition("=")[0] for word in typed}
    kept, overruled = [], False
    for word in saved:
        if word.startswith("-"):
            flag = hyphenated(word, parser).partition("=")[0]
            overruled = flag in typed_flags and (flag in _SEVERAL or _collects(flag, parser))
        if not overruled:
            kept.append(word)
    return kept


def _collects(flag: str, parser: argparse.ArgumentParser) -> bool:
    """Whether the flag adds to its earlier values."""
    return isinstance(parser._option_string_actions.get(flag), argparse._AppendAction)


def _config_text(path: Path, typed: list[str], parser: argparse.ArgumentParser) -> str:
    """Where a command has a file of requests, --encoding is for that."""
    if "--input-file" in parser._option_string_actions:
        return read_text(path)
    add_encoding_flag((own := Parser(prog=parser.prog, add_help=False, allow_abbrev=False)).add_argument)
    return read_text(path, own.parse_known_args(typed)[0].encoding, ENCODING_FLAG)


def _read_yaml(text: str) -> dict[str, Any]:
    with parsing_yaml():
        root, values = yaml.compose(text, yaml.SafeLoader), yaml.safe_load(text)
    if not isinstance(values, dict):
        raise ValueError("must map flags to values, as in `max-model-len: 4096`")
    flags: dict[str, Any] = {}
    for key, node in root.value:
        head, dot, inner = str(key.value).strip().lstrip("-").partition(".")
        if (flag := f"--{head.replace('_', '-')}{dot}{inner}") in flags:
            raise ValueError(f"line {key.start_mark.line + 1}: {key.value!r:.80} is given twice")
        value = values.get(key.value)
        flags[flag] = value if isinstance(value, bool | dict | list | None) else node.value  # 007 stays as written
    return flags


def _flag(flag: str, value: Any, parser: argparse.ArgumentParser) -> list[str]:
    known = parser._option_string_actions
    flag = hyphenated(flag, parser)
    if (action := known.get(flag.partition(".")[0])) is None:
        raise ValueError(f"{flag[2:]!r:.80} is not a flag{did_you_mean(flag, known)}")
    if action.nargs == 0 and isinstance(value, str) and value.lower() in ("true", "false"):
        value = value.lower() == "true"
    if value in (None, "", []) and _GUARDS.fullmatch(flag) and not (value == [] and flag.startswith("--allowed-")):
        raise ValueError(f"{flag[2:]} is empty; give it a value, or remove the line")
    if value is None or (value == [] and not _GUARDS.fullmatch(flag)):
        return []
    if action.nargs == 0 and isinstance(value, bool):
        opposite = "--" + flag[5:] if flag.startswith("--no-") else "--no-" + flag[2:]
        return [flag] if value else [opposite] * (opposite in known)
    if isinstance(value, list) and (action.nargs == "+" or flag in _SEVERAL):
        return [flag, *map(str, value)]
    if isinstance(value, list) and _collects(flag, parser):
        return [f"{flag}={each}" for each in value]
    if isinstance(value, list) and flag == "--disable-access-log-for-endpoints":
        return [f"{flag}={','.join(map(str, value))}"]
    return [f"{flag}={value if isinstance(value, str) else json.dumps(value, default=str)}"]


def _with_dotted_keys(words: list[str], parser: argparse.ArgumentParser) -> list[str]:
    """`--flag.a.b 1` adds to the flag's JSON, and `--flag.a+ x,y` to a list in it."""
    known, rest, objects = parser._option_string_actions, [], dict[str, dict[str, Any]]()
    remaining = iter(words)
    for word in remaining:
        match = re.fullmatch(r"(-[\w-]+)((?:\.[^.=+]+)+)(\+?)(?:=(.*))?", word, re.DOTALL)
        if not match or match[1] not in known:
            rest.append(word)
            continue
        if (text := next(remaining, None) if match[4] is None else match[4]) is None:
            raise LoadError(f"{word}: needs a value")
        *path, last = match[2][1:].split(".")
        inner = objects.setdefault(max(known[match[1]].option_strings, key=len), {})
        for key in path:
            inner[key] = inner[key] if isinstance(inner.get(key), dict) else {}
            inner = inner[key]
        earlier = inner[last] if isinstance(inner.get(last), list) else []
        inner[last] = [*earlier, *text.split(",")] if match[3] else _value(text)
    for flag, keys in objects.items():
        whole = [value for value in _values_of(known[flag].option_strings, rest) if isinstance(value, dict)]
        rest.append(f"{flag}={json.dumps(_merged(whole[-1] if whole else {}, keys))}")
    return rest


def _values_of(flags: Sequence[str], words: list[str]) -> list[Any]:
    pairs = (
        word.partition("=")[::2] if "=" in word else (word, after) for word, after in itertools.pairwise([*words, ""])
    )
    return [_value(text) for flag, text in pairs if flag in flags]


def _merged(old: Any, new: Any) -> Any:
    if not isinstance(old, dict) or not isinstance(new, dict):
        return new
    return old | {key: _merged(old.get(key), value) for key, value in new.items()}


def _value(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except (ValueError, RecursionError):
        return short_number(text)


def _with_several_values(words: list[str], parser: argparse.ArgumentParser) -> list[str]:
    """The words after such a flag's value are more values, but for those that the command lacks, such as its model."""
    plain: list[str] = []  # the words that belong to no flag
    runs: dict[int, str] = {}  # the places of those that follow such a flag's value, and the flag that they would get
    takes: Any = 0
    further = None
    for place, word in enumerate(words):
        if action := parser._option_string_actions.get(flag := word.partition("=")[0]):
            takes = 0 if "=" in word else 1 if action.nargs is None else action.nargs
            further, plain = _SEVERAL.get(flag), plain + [word] * (flag == "--model")
        elif takes:
            takes = takes if takes == "+" else 0
        elif further and not word.startswith("-"):
            runs[place] = further
        else:
            plain.append(word)
    spare = list(runs)[: max(len(runs) - max(len(_positions(parser)) - len(plain), 0), 0)]
    return [f"{runs[place]}={word}" if place in spare else word for place, word in enumerate(words)]


def _positions(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    return [action for action in parser._actions if not action.option_strings]
